"""What changes only how a program runs must change no number."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from drmle_jax.numerics.reductions import reduce_together, together
from drmle_jax.numerics.roots import backtrack
from drmle_jax.runtime.row_blocks import map_blocks


def test_joint_reductions_are_plain_sums_and_maxima():
    short = -np.arange(1.0, 7).reshape(2, 3)
    long = np.arange(12.0).reshape(4, 3)

    def reduce(short, long):
        return reduce_together(1, sums=[[short, long, long]], maxima=[[short], [short, long]])

    results, slopes = jax.jit(lambda *arrays: jax.jvp(reduce, arrays, arrays))(short, long)
    summed = short.sum(axis=0) + 2 * long.sum(axis=0)
    assert_array_equal(results, [summed, short.max(axis=0), long.max(axis=0)])
    assert_array_equal(slopes, [summed, np.zeros(3), np.zeros(3)])


def test_arrays_computed_together_keep_their_values_and_derivatives():
    values = np.array([-np.inf, -2.5, 0, 1e-300, np.inf, np.nan])
    tree = {"floats": (values, -values), "counts": np.arange(6) - 2, "flags": values > 0, "alone": np.ones(2)}
    for given in (tree, values):
        jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), jax.jit(together)(given), given)
    slope = jax.grad(lambda x: jnp.subtract(*together((x**2, 3 * x))))
    assert_array_equal(jax.vmap(slope)(np.arange(3.0)), [-3, -1, 1])


def test_blocks_cover_every_row_of_every_result():
    rows = np.arange(100_003.0)
    doubled, large = jax.jit(lambda rows: map_blocks(lambda x: (2 * x, x > 50_000), (rows,), copies=32))(rows)
    assert_array_equal(doubled, 2 * rows)
    assert_array_equal(large, rows > 50_000)


def test_a_length_that_is_known_to_pass_is_not_halved():
    assert_array_equal(backtrack(lambda length: length < 0.3, jnp.ones(2), jnp.array([True, False])), [1, 0.25])
