"""The indexing of a sweep, checked against NumPy's broadcasting with a stage that needs no solver."""

import itertools
import time

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from drmle_jax.batching.grid import Grid, entry_at
from drmle_jax.batching.runner import TileRunner
from drmle_jax.batching.tiles import fill, tile_shape
from drmle_jax.solver.stages import Stage

SHAPE = (2, 3, 4, 5)
DIGITS = Stage(
    function=lambda scale, nominal, rho, eps: scale * (10_000 * nominal + 100 * rho + eps[:, None]),
    per_dataset=("nominal",),
    per_lane=("rho", "eps"),
    work=lambda **_: 1,
    dominates=True,
)


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=float).reshape(shape)


def by_tiles(nominal, rho, eps, in_numpy=False, mesh=None):
    grid = Grid.of(SHAPE, nominal.shape[:-1], rho.shape[:-1])
    datasets = grid.table_shape[0]
    tile = tile_shape((datasets, grid.size // datasets), 7)
    runner = TileRunner(tile=tile, cells=1, in_numpy=in_numpy, mesh=mesh, progress=False)
    tables = {name: grid.to_table(1, array) for name, array in {"nominal": nominal, "rho": rho, "eps": eps}.items()}
    return grid.from_table(runner.run(DIGITS, scale=np.array(2.0), **tables))


def by_broadcasting(nominal, rho, eps):
    return 2 * (10_000 * nominal[..., None, :] + 100 * rho[..., None, :] + eps[..., None])


def inputs_varying_along(nominal_axes, rho_axes):
    def leading(axes):
        return [length if axis in axes else 1 for axis, length in enumerate(SHAPE)]

    other_axes = set(range(4)) - set(nominal_axes) - set(rho_axes)
    return numbered(*leading(nominal_axes), 2), numbered(*leading(rho_axes), 2), numbered(*leading(other_axes), 3)


def test_any_order_of_axes_gives_what_broadcasting_does():
    subsets = [axes for size in range(3) for axes in itertools.combinations(range(4), size)]
    for nominal_axes, rho_axes in itertools.product(subsets, subsets):
        inputs = inputs_varying_along(nominal_axes, rho_axes)
        assert_array_equal(by_tiles(*inputs, in_numpy=True), by_broadcasting(*inputs))


@pytest.mark.parametrize("way", ["on the device", "under jit", "on a mesh"])
def test_every_way_to_fill_the_tables_gives_the_same(way):
    inputs = inputs_varying_along((3, 1), (1, 0))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "lanes")
    run = {
        "on the device": by_tiles,
        "under jit": jax.jit(by_tiles),
        "on a mesh": jax.jit(lambda *inputs: by_tiles(*inputs, mesh=mesh)),
    }[way]
    assert_array_equal(run(*inputs), by_broadcasting(*inputs))


def test_one_entry_is_that_of_the_broadcast_array():
    array = numbered(3, 1, 5, 2)
    assert_array_equal(entry_at((1, 2, 3, 4), 1, array), np.broadcast_to(array, (*SHAPE, 2))[1, 2, 3, 4])


def test_tiles_may_fill_tables_of_their_own():
    def row(_, rows, columns):
        return fill(lambda _, __, own: (10 * rows + own)[None], None, shape=(1, len(columns)), tile=(1, 1))

    assert_array_equal(fill(row, None, shape=(40, 3), tile=(1, 3)), 10 * np.arange(40)[:, None] + np.arange(3))


def test_an_error_while_the_table_is_written_stops_the_other_tiles():
    started = []

    def misshapen_after_the_first(_, rows, columns):
        started.append(rows)
        time.sleep(0.01)
        return np.zeros((1, 1, 2 if rows[0] == 0 else 3))

    with pytest.raises(ValueError, match="broadcast") as error:
        fill(misshapen_after_the_first, None, shape=(2000, 1), tile=(1, 1), in_numpy=True)
    time.sleep(0.1)
    so_far = len(started)
    time.sleep(0.1)
    # The traceback is still held, as it is in a notebook.
    assert error.traceback and len(started) == so_far < 2000
