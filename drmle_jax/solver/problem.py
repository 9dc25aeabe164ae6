"""The inputs of a fit, as arrays of one dtype."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from drmle_jax.ambiguity.marginal import MarginalRadius
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, core_shapes, padded_family
from drmle_jax.runtime.conversion import as_array, broadcast, with_shape
from drmle_jax.runtime.padding import CHEAP_ROWS_IN_A_KERNEL, Padding
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers
from drmle_jax.solver.dual.jaxopt_solver import JaxoptSolver
from drmle_jax.solver.penalty import Penalty, penalty_shape

# Arbitrary: most fits take 4 to 12 steps.
_MAX_STEPS = 100
# Arbitrary: with a solver that the user names, most fits take 20 to 100 steps, each of which is cheaper.
_MAX_STEPS_ON_THE_DUAL = 1000
# Arbitrary: about half of the digits of float64, and as many of float32's as most fits reach.
_FLOAT64_TOLERANCE = 1e-8
_FLOAT32_TOLERANCE = 3e-5
# Arbitrary: the steps aim this many times below the tolerance, because the certificate adds rounding to their gap.
_TOLERANCE_PER_TARGET = 10
# Arbitrary: up to 32 columns, a cell costs little more than it does with one.
_CHEAP_ENTRIES_OF_X = 32 * CHEAP_ROWS_IN_A_KERNEL


class Limits(NamedTuple):
    """When a solver stops.

    Attributes:
        tol: the largest relative gap that the certificate accepts.
        target: the smaller relative gap at which the steps aim.
        max_steps: the limit on the number of steps.
        for_derivatives: whether the steps must reach `target` even if the fit collapses. A collapse can be certified
            much sooner, but derivatives need the optimal point itself.
    """

    tol: Array
    target: Array
    max_steps: Array
    for_derivatives: Array


class Problem(NamedTuple):
    """One instance of Theorem 3.3, with the options for solving it.

    In a sweep it holds a grid of them. Then `nominal`, `radius`, `rho` and `penalty` have leading axes.

    Attributes:
        family: the exponential family.
        nominal: the law at the centre of the ambiguity set.
        radius: eps or shift, a number.
        rho: the radius of each cell's conditional ball, shape (C,).
        penalty: the penalties and bounds on w, if there are any.
        limits: when to stop.
        init: a w to start from, shape (d, K), if the user gave one.
        solver: the solver for the joint dual, if the user named one.
    """

    family: Family
    nominal: Nominal
    radius: MarginalRadius
    rho: Array
    penalty: Penalty | None
    limits: Limits
    init: Array | None
    solver: JaxoptSolver | None = None

    def map_grid_arrays(self, function: Callable[[int, Array], Array]) -> "Problem":
        """Replace each array that may have a grid's axes by `function(rank, array)`.

        `rank` is the number of trailing axes that belong to one problem.
        """

        def for_rank(rank: int) -> Callable[[Array], Array]:
            return functools.partial(function, rank)

        return self._replace(
            nominal=self._map_nominal(function),
            radius=jax.tree.map(for_rank(0), self.radius),
            rho=function(1, self.rho),
            penalty=jax.tree.map(for_rank(len(penalty_shape(self.family, 1))), self.penalty),
        )

    def padding(self, lanes: int = 1, *, costly: bool = False) -> Padding:
        """Return `Padding.of` the cells. The more columns they have, the fewer of them are cheap."""
        cells, columns = self.nominal.x.shape[-2:]
        cheap_rows = min(CHEAP_ROWS_IN_A_KERNEL, _CHEAP_ENTRIES_OF_X // columns)
        return Padding.of(cells, self, lanes=lanes, cheap_rows=cheap_rows, costly=costly)

    def padded(self, padding: Padding) -> "Problem":
        """Append cells of weight 0. A rho that ends in an axis of length 1 is repeated for every cell."""
        rho = self.rho if self.rho.shape[-1] == 1 else padding.pad(self.rho, axis=-1)
        return self._replace(
            family=padded_family(self.family, padding),
            nominal=self._map_nominal(lambda rank, field: padding.pad(field, axis=-rank)),
            rho=broadcast(rho, (*rho.shape[:-1], padding.padded)),
        )

    def _map_nominal(self, function: Callable[[int, Array], Array]) -> Nominal:
        shapes = core_shapes(self.family, self.nominal.x)
        given = {name: field for name, field in self.nominal._asdict().items() if field is not None}
        functions = {name: functools.partial(function, len(shape)) for name, shape in shapes.items()}
        return Nominal(**{name: jax.tree.map(functions[name], field) for name, field in given.items()})


def as_limits(
    dtype: DTypeLike,
    tol: float | Array | None = None,
    max_steps: int | Array | None = None,
    solver: JaxoptSolver | None = None,
) -> Limits:
    """Return the stopping rule for the user's options. The default tolerance depends on the dtype."""
    if max_steps is None:
        max_steps = _MAX_STEPS if solver is None else _MAX_STEPS_ON_THE_DUAL
    if tol is None:
        tol = _FLOAT64_TOLERANCE if dtype == jnp.float64 else _FLOAT32_TOLERANCE
    if not is_traced(tol, max_steps) and not (tol > 0 and max_steps >= 0):
        raise ValueError(f"tol must be positive and max_steps at least 0, but they are {tol} and {max_steps}.")
    return Limits(
        tol=as_array(tol, dtype),
        target=as_array(tol / _TOLERANCE_PER_TARGET, dtype),
        max_steps=as_array(max_steps, np.int32),
        for_derivatives=as_array(False, bool),
    )


def as_init(family: Family, nominal: Nominal, init: Numbers | None) -> Array | None:
    """Return the user's starting w as an array of shape (d, K), or None if there is none."""
    if init is None:
        return None
    shape = (nominal.x.shape[-1], *family.shape_of_statistic)
    return with_shape("init", init, shape, nominal.p.dtype)
