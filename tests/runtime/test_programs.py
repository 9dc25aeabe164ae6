"""Compiling, padding and conversion."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from drmle_jax.runtime import xla_options
from drmle_jax.runtime.compiling import little_work, once_per_shape, program
from drmle_jax.runtime.conversion import as_array
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_KERNEL, CHEAP_ROWS_IN_A_PIPELINE, Padding, padded_length
from tests.cases import CompileCounter


def test_a_kernel_runs_if_xla_has_dropped_one_of_our_options(monkeypatch):
    known = xla_options.options_for(1)
    monkeypatch.setattr(xla_options, "CPU_OPTIONS", (("xla_cpu_long_gone", True), *xla_options.CPU_OPTIONS))
    assert xla_options.options_for(1) == known
    assert dict(known)["xla_backend_optimization_level"] == 0
    assert_allclose(dr.robust_mean(np.arange(5.0), 0), 2)


def test_a_program_compiled_ahead_is_not_compiled_again():
    outer = program(work=little_work)(lambda values: values[:, None] * values[None, :])
    result = outer.compile_ahead(jax.ShapeDtypeStruct((3,), np.float32))
    assert (result.shape, result.dtype) == ((3, 3), np.float32)
    with CompileCounter() as programs:
        assert_array_equal(outer(np.arange(3, dtype=np.float32)), np.outer(range(3), range(3)))
    assert programs.count == 0


def test_compiling_ahead_happens_once_for_each_shape_and_never_under_a_trace():
    seen = []
    note_shape = once_per_shape(lambda shapes: seen.append(shapes.shape))
    for length in (2, 3, 2):
        note_shape(np.ones(length))
    jax.jit(note_shape)(np.ones(4))
    assert seen == [(2,), (3,)]


def test_padded_lengths_are_few_and_waste_little_where_rows_cost():
    lengths = np.arange(1, 100_000)
    for cheap_rows in (0, CHEAP_ROWS_IN_A_KERNEL, CHEAP_ROWS_IN_A_PIPELINE):
        padded = np.array([padded_length(int(length), cheap_rows) for length in lengths])
        assert np.all(padded >= lengths)
        assert np.all(padded <= np.maximum(cheap_rows, 1.125 * lengths))
        assert len(set(padded)) <= 8 * np.log2(len(lengths))
        assert all(padded_length(int(length), cheap_rows) == length for length in set(padded))


def test_cutting_undoes_padding_and_a_placed_array_is_not_padded():
    values = np.arange(10.0).reshape(2, 5)
    padding = Padding.of(5, values)
    assert_array_equal(padding.pad(values, axis=-1, value=7)[:, 5:], np.full((2, 59), 7))
    assert_array_equal(padding.cut(padding.pad(values, axis=-1), axis=-1), values)
    assert Padding.of(5, jax.device_put(values, jax.devices()[0])).padded == 5


def test_a_users_array_is_copied_because_jax_reads_it_later():
    values = np.ones(2**14)
    assert not np.shares_memory(as_array(values, values.dtype), values)
