"""The robust fit of any model, by gradient descent.

Each step finds the worst law (q, mu) for the current model, and then moves the parameters against the gradient of

    sum_c q_c loss(lambda_c(params), mu_c),

with that law held fixed. By Theorem 4.5 this is a subgradient of the worst-case risk.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius, as_single_radii
from drmle_jax.ambiguity.worst_case import find_balls, worst_law
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_single_nominal, clean
from drmle_jax.numerics.arrays import nan_unless, select
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import Numbers, PyTree
from drmle_jax.status import Status, first_fault

Params = PyTree
"""The parameters of a user's model, in any pytree."""

Model = Callable[[Params, Array], Array]
"""A user's model. It maps its parameters and x (C, d) to the predictor (C, K)."""

# Arbitrary: the first learning rate of the default optimizer, for parameters whose size is about 1.
_DEFAULT_LEARNING_RATE = 0.03


class Trained(NamedTuple):
    """The best parameters seen, their exact worst-case risk, and the risk before each step.

    Unlike `solve`, training proves no minimum, so `status` is never CONVERGED. It is RAN_ALL_STEPS; or DIVERGED if
    the last risk is not finite, or is above the first by more than max(1, its size). If an input is faulty, or the
    model starts outside the family's domain, it names that, and the numbers are NaN.
    """

    params: Params
    value: Array
    history: Array
    status: Array


def train(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None,
    rho: Numbers,
    model: Model,
    params: Params,
    *,
    shift: Numbers | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 2000,
) -> Trained:
    """Minimise `worst_case` over the parameters of lambda = link(offset + model(params, x)), on all cells at once.

    Theorem 4.5 gives the gradient: that of the expected loss under the current worst law.

    Args:
        family, nominal, eps, rho, shift: as in `solve`. For a family with a bounded theta, use a link.
        model: maps a pytree of parameters and x (C, d) to the predictor, shape (C, K).
        params: where to start. Its floats are trained, and any other leaf, as in an equinox module, is kept.
        optimizer: by default Adam, with a rate that falls from 0.03 to 0 along a cosine. The risk has kinks,
            so a rate that does not fall will not settle. One with a line search, such as `optax.lbfgs()`, works too.
        steps: the number of updates.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, but is {steps}.")
    family, nominal = as_single_nominal(family, nominal, linear=False)
    radius, rho = as_single_radii(nominal, eps, rho, shift)
    # The model may be a pytree too, as an equinox module or a `jax.tree_util.Partial` is.
    arrays, static_part = _partition((params, model))
    trained = _train(family, nominal, radius, rho, arrays, static_part, optimizer, steps)
    return trained._replace(params=_with_untrained_leaves(trained.params, params))


class _StaticPart(NamedTuple):
    """All of a pytree but its arrays: its structure, and its leaves with None in place of each array."""

    structure: PyTree  # It is a `PyTreeDef`, which JAX does not expose to type checkers.
    leaves: tuple[Hashable, ...]

    def combine(self, arrays: list[Array | None]) -> PyTree:
        """Return the whole pytree, given the arrays that `_partition` took from it."""
        pairs = zip(arrays, self.leaves, strict=True)
        return self.structure.unflatten(leaf if array is None else array for array, leaf in pairs)


def _partition(tree: PyTree) -> tuple[list[Array | None], _StaticPart]:
    """Return the leaves that a program can take as arguments, with None in place of the others; and the rest."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
    static_leaves = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
    return arrays, _StaticPart(structure=structure, leaves=static_leaves)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic | float)


def _trainable_leaves(params: Params) -> Params:
    """Return the parameters with None in place of each leaf that is not an array of floats."""

    def keep_if_float(leaf: object) -> Array | None:
        if isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.floating):
            # The cast fixes the weak type of a Python number, which would change after the first update.
            return leaf.astype(leaf.dtype)
        return None

    return jax.tree.map(keep_if_float, params)


def _with_untrained_leaves(trainable: Params, params: Params) -> Params:
    """Return `trainable`, with each None replaced by the leaf that `params` has in its place."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, trainable, params, is_leaf=lambda leaf: leaf is None
    )


@program(static=("static_part", "optimizer", "steps"))
def _train(
    family: Family,
    nominal: Nominal,
    radius: MarginalRadius,
    rho: Array,
    arrays: list[Array | None],
    static_part: _StaticPart,
    optimizer: optax.GradientTransformation | None,
    steps: int,
) -> Trained:
    """Do the work of `train`. The result's parameters have None in place of the leaves that are not trained."""
    params, model = static_part.combine(arrays)
    cells = clean(family, nominal)
    balls = find_balls(family, cells, rho)
    shift, set_status = balls.shift(radius)

    def risk(trainable: Params) -> Array:
        output = model(_with_untrained_leaves(trainable, params), cells.x)
        predictor = with_shape("The model's output", output, cells.mean.shape, cells.p.dtype)
        if cells.offset is not None:
            predictor = predictor + cells.offset
        natural = cells.fill_unused(family, family.natural_at(predictor))
        worst = worst_law(family, cells, balls, shift, jax.lax.stop_gradient(natural))
        return jnp.sum(worst.q * cells.loss(family, natural, worst.mean))

    if optimizer is None:
        optimizer = optax.adam(optax.cosine_decay_schedule(_DEFAULT_LEARNING_RATE, steps))
    end, history = _descend(risk, _trainable_leaves(params), optimizer, steps, cells.p.dtype)

    input_status = first_fault(set_status, (~jnp.isfinite(history[0]), Status.MODEL_OUTSIDE_DOMAIN))
    diverged = _has_diverged(history)
    status = first_fault(input_status, (diverged, Status.DIVERGED), (~diverged, Status.RAN_ALL_STEPS))
    trained = Trained(params=end.best_params, value=end.least_risk, history=history, status=status)
    return nan_unless(input_status == Status.VALID, trained)


class _Descent(NamedTuple):
    """The state of the descent, with the best point that it has seen."""

    params: Params
    optimizer_state: optax.OptState
    best_params: Params
    least_risk: Array


def _descend(
    risk: Callable[[Params], Array],
    params: Params,
    optimizer: optax.GradientTransformation,
    steps: int,
    dtype: np.dtype,
) -> tuple[_Descent, Array]:
    """Return the state after so many updates, and the risk at the start and after each, shape (steps + 1,)."""
    # A line search needs the value and the function too. This lets the other optimizers ignore them.
    updater = optax.with_extra_args_support(optimizer)

    def step(state: _Descent, _: None) -> tuple[_Descent, Array]:
        value, gradient = jax.value_and_grad(risk)(state.params)
        improved = jnp.isfinite(value) & (value < state.least_risk)
        updates, optimizer_state = updater.update(
            gradient, state.optimizer_state, state.params, value=value, grad=gradient, value_fn=risk
        )
        next_state = _Descent(
            params=optax.apply_updates(state.params, updates),
            optimizer_state=optimizer_state,
            best_params=select(improved, state.params, state.best_params),
            least_risk=jnp.where(improved, value, state.least_risk),
        )
        return next_state, value

    start = _Descent(
        params=params, optimizer_state=updater.init(params), best_params=params, least_risk=jnp.asarray(jnp.inf, dtype)
    )
    # One more round measures the risk after the last update.
    return scan(step, start, length=steps + 1)


def _has_diverged(history: Array) -> Array:
    """Return whether the last risk is not finite, or is above the first by more than max(1, |first|)."""
    first = history[0]
    last = history[-1]
    return ~(jnp.isfinite(last) & (last <= first + jnp.maximum(1, jnp.abs(first))))
