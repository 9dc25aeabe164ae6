"""The robust fit of any model, by gradient descent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius, as_single_radii
from drmle_jax.ambiguity.worst_case import find_balls, worst_law
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_single, clean
from drmle_jax.numerics.arrays import nan_unless, select
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault

Model = Callable[[Any, Array], Array]


class Trained(NamedTuple):
    """The best parameters seen, their exact worst-case risk, and the risk before each step.

    Unlike `solve`, training proves no minimum, so `status` is never CONVERGED. It is RAN_ALL_STEPS; or DIVERGED if
    the last risk is not finite, or is above the first by more than max(1, its size). If an input is faulty, or the
    model starts outside the family's domain, it names that, and the numbers are NaN.
    """

    params: Any
    value: Array
    history: Array
    status: Array


def train(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None,
    rho: Numbers,
    model: Model,
    params: Any,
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
    family, nominal = as_single(family, nominal, linear=False)
    leaves, structure = jax.tree.flatten((params, model))
    arrays: Any = [leaf if isinstance(leaf, Array | np.ndarray | np.generic | float) else None for leaf in leaves]
    others = tuple(leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True))
    found = _train(
        family, nominal, *as_single_radii(nominal, eps, rho, shift), arrays, structure, others, optimizer, steps
    )
    return found._replace(params=_join(found.params, structure.unflatten(leaves)[0]))


def _join(trained: Any, params: Any) -> Any:
    """`trained`, which has None in place of the leaves that are kept, with those from `params`."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, trained, params, is_leaf=lambda leaf: leaf is None
    )


@program(static=("structure", "others", "optimizer", "steps"))
def _train(
    family: Family,
    nominal: Nominal,
    radius: MarginalRadius,
    rho: Array,
    arrays: list[Array | None],
    structure: Any,
    others: tuple[Any, ...],
    optimizer: optax.GradientTransformation | None,
    steps: int,
) -> Trained:
    given, model = structure.unflatten(other if a is None else a for a, other in zip(arrays, others, strict=True))
    params = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if _is_float(leaf) else None, given)
    updater = optax.with_extra_args_support(optimizer or optax.adam(optax.cosine_decay_schedule(0.03, steps)))
    cells = clean(family, nominal)
    balls = find_balls(family, cells, rho)
    shift, status = balls.shift(radius)

    def risk(params: Any) -> Array:
        predictor = with_shape(
            "The model's output", model(_join(params, given), cells.x), cells.mean.shape, cells.p.dtype
        )
        natural = cells.pad(family, family.natural_at(predictor if cells.offset is None else predictor + cells.offset))
        worst = worst_law(family, cells, balls, shift, jax.lax.stop_gradient(natural))
        return jnp.sum(worst.q * cells.loss(family, natural, worst.mean))

    def update(state: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], Array]:
        params, memory, best, least = state
        value, gradient = jax.value_and_grad(risk)(params)
        best, least = select(jnp.isfinite(value) & (value < least), (params, value), (best, least))
        change, memory = updater.update(gradient, memory, params, value=value, grad=gradient, value_fn=risk)
        return (optax.apply_updates(params, change), memory, best, least), value

    start = (params, updater.init(params), params, jnp.asarray(jnp.inf, cells.p.dtype))
    (_, _, best, least), history = scan(update, start, length=steps + 1)
    fault = first_fault(status, (~jnp.isfinite(history[0]), Status.MODEL_OUTSIDE_DOMAIN))
    held = jnp.isfinite(history[-1]) & (history[-1] <= history[0] + jnp.maximum(1, jnp.abs(history[0])))
    status = first_fault(fault, (~held, Status.DIVERGED), (held, Status.RAN_ALL_STEPS))
    return nan_unless(fault == Status.VALID, Trained(best, least, history, status))


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
