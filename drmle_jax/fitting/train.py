"""The robust fit of any model, by gradient descent.

Each step finds the worst law (q, mu) for the current model, and then moves the parameters against the gradient of

    sum_c q_c loss(lambda_c(params), mu_c),

with that law held fixed. By Theorem 4.5 this is a subgradient of the worst-case risk. The law is not hidden from a
caller's own differentiation, which therefore gives the derivatives of the steps that were taken.
"""

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from drmle_jax.ambiguity.marginal import MarginalRadius, as_single_radii
from drmle_jax.ambiguity.worst_case import WorstCase, find_balls, worst_law
from drmle_jax.ambiguity.zero_radii import zero_radius_slopes
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal, as_single_nominal, clean
from drmle_jax.numerics.arrays import nan_unless, select
from drmle_jax.numerics.slopes import nan_with_slopes_unless, spoil_slopes
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers, PyTree
from drmle_jax.status import Status, first_fault

Params = PyTree
"""The parameters of a user's model, in any pytree."""

State = PyTree
"""What a model keeps from one call to the next and is not trained, such as running statistics, in any pytree."""

Model = Callable[[Params, Array], Array] | Callable[[Params, Array, State], tuple[Array, State]]
"""A user's model. It maps its parameters and x (C, d) to the predictor (C, K), and its state, if any, to the next."""

# Arbitrary: the first learning rate of the default optimizer, for parameters whose size is about 1.
_DEFAULT_LEARNING_RATE = 0.03


class Trained(NamedTuple):
    """The best parameters seen, their exact worst-case risk, and the risk before each step.

    Unlike `solve`, training proves no minimum, so `status` is never CONVERGED. It is RAN_ALL_STEPS; or DIVERGED if
    the last risk is not finite, or is above the first by more than max(1, its size). If an input is faulty, or the
    model starts outside the family's domain, it names that, and the numbers are NaN.

    `state` is the one with which the model was called for `value`, or None for a model that has no state.
    """

    params: Params
    value: Array
    history: Array
    status: Array
    state: State = None


def train(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None,
    rho: Numbers,
    model: Model,
    params: Params,
    *,
    shift: Numbers | None = None,
    state: State = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 2000,
) -> Trained:
    """Minimise `worst_case` over the parameters of lambda = link(offset + model(params, x)), on all cells at once.

    Theorem 4.5 gives the gradient: that of the expected loss under the current worst law.

    Args:
        family, nominal, eps, rho, shift: as in `solve`. For a family with a bounded theta, use a link.
        model: maps a pytree of parameters and x (C, d) to the predictor, shape (C, K).
        params: where to start. All its floats are trained, and any other leaf, as in an equinox module, is kept.
        state: arrays that must not be trained, such as a batch norm's running statistics. With it, the model is called
            as `predictor, state = model(params, x, state)`. Each step passes on the state that the model returned;
            the optimizer never sees it, and a line search's trials do not advance it.
        optimizer: by default Adam, with a rate that falls from 0.03 to 0 along a cosine. The risk has kinks,
            so a rate that does not fall will not settle. One with a line search, such as `optax.lbfgs()`, works too.
        steps: the number of updates.

    Raises:
        ValueError: if `params` holds what its library declares to be state: an `equinox.nn.State`, or flax's
            collection "batch_stats".
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, but is {steps}.")
    _refuse_state_in(params)
    family, nominal = as_single_nominal(family, nominal, linear=False)
    radius, rho = as_single_radii(nominal, eps, rho, shift)
    # The model may be a pytree too, as an equinox module or a `jax.tree_util.Partial` is.
    arrays, static_part = _partition((params, model))
    inputs = (family, nominal, radius, rho, arrays, state)
    trained = _train(*inputs, static_part, optimizer, steps, traced=is_traced(inputs))
    return trained._replace(params=_with_untrained_leaves(trained.params, params))


def _refuse_state_in(params: Params) -> None:
    """Raise a ValueError if some node of the parameters is declared to be state."""
    # A program that has not imported equinox holds none of its classes.
    equinox = sys.modules.get("equinox")

    def is_state(node: object) -> bool:
        of_equinox = equinox is not None and isinstance(node, equinox.nn.State)
        return of_equinox or (isinstance(node, Mapping) and "batch_stats" in node)

    if any(is_state(node) for node in jax.tree.leaves(params, is_leaf=is_state)):
        raise ValueError(
            "params holds a model's running statistics, and every float in params is trained. Pass them as state=, "
            "with a model that maps (params, x, state) to (predictor, state)."
        )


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


@program(static=("static_part", "optimizer", "steps", "traced"))
def _train(
    family: Family,
    nominal: Nominal,
    radius: MarginalRadius,
    rho: Array,
    arrays: list[Array | None],
    state: State,
    static_part: _StaticPart,
    optimizer: optax.GradientTransformation | None,
    steps: int,
    traced: bool,
) -> Trained:
    """Do the work of `train`. The result's parameters have None in place of the leaves that are not trained."""
    params, model = static_part.combine(arrays)
    cells = clean(family, nominal)
    balls = find_balls(family, cells, rho)
    shift, set_status = balls.shift(radius)

    def natural_of(trainable: Params, state: State) -> tuple[Array, State]:
        whole = _with_untrained_leaves(trainable, params)
        output, state = _call(model, whole, cells.x, state)
        predictor = with_shape("The model's output", output, cells.mean.shape, cells.p.dtype)
        if cells.offset is not None:
            predictor = predictor + cells.offset
        return cells.fill_unused(family, family.natural_at(predictor)), state

    def expected_loss(natural: Array, law: WorstCase) -> Array:
        return jnp.sum(law.q * cells.loss(family, natural, law.mean))

    def evaluate(trainable: Params, state: State) -> _Evaluation:
        natural, pull_back, state = jax.vjp(lambda trainable: natural_of(trainable, state), trainable, has_aux=True)
        law = worst_law(family, cells, balls, shift, natural)
        risk, in_natural = jax.value_and_grad(expected_loss)(natural, law)
        (gradient,) = pull_back(in_natural)
        return _Evaluation(risk=risk, gradient=gradient, state=state)

    if optimizer is None:
        optimizer = optax.adam(optax.cosine_decay_schedule(_DEFAULT_LEARNING_RATE, steps))
    start = _Point(params=_trainable_leaves(params), state=state)
    end, history = _descend(evaluate, start, optimizer, steps, cells.p.dtype)

    input_status = first_fault(set_status, (~jnp.isfinite(history[0]), Status.MODEL_OUTSIDE_DOMAIN))
    diverged = _has_diverged(history)
    status = first_fault(input_status, (diverged, Status.DIVERGED), (~diverged, Status.RAN_ALL_STEPS))
    trained = Trained(
        params=end.best.params, value=end.least_risk, history=history, status=status, state=end.best.state
    )
    if not traced:
        # Nothing can ask for derivatives, and their marks would slow the first call.
        return nan_unless(input_status == Status.VALID, trained)

    ball = balls.conditional
    slopes = zero_radius_slopes(
        family, cells, ball, radius, steep_cells=ball.rho == 0, steep_weights=shift == 0, has_weight=cells.p > 0
    )
    inputs = (family, nominal, radius, rho, arrays, state)
    return nan_with_slopes_unless(input_status == Status.VALID, spoil_slopes(trained, slopes.all_cells), inputs)


def _call(model: Callable[..., PyTree], params: Params, x: Array, state: State) -> tuple[Array, State]:
    """Return the model's predictor, and its next state in the dtypes of the last one."""
    if state is None:
        return model(params, x), None
    output = model(params, x, state)
    is_pair = isinstance(output, tuple) and len(output) == 2
    if not is_pair or jax.tree.structure(output[1]) != jax.tree.structure(state):
        raise ValueError("With state=, the model must return (predictor, state), and keep the structure of the state.")
    predictor, next_state = output
    return predictor, jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), next_state, state)


class _Point(NamedTuple):
    """All that decides the model's output: the leaves that are trained, and the state."""

    params: Params
    state: State


class _Evaluation(NamedTuple):
    """The worst-case risk at a point, its subgradient in the parameters, and the state that the model returned."""

    risk: Array
    gradient: Params
    state: State


class _Descent(NamedTuple):
    """Where the descent is, and the best point that it has seen."""

    point: _Point
    optimizer_state: optax.OptState
    best: _Point
    least_risk: Array


def _descend(
    evaluate: Callable[[Params, State], _Evaluation],
    start: _Point,
    optimizer: optax.GradientTransformation,
    steps: int,
    dtype: np.dtype,
) -> tuple[_Descent, Array]:
    """Return the descent after so many updates, and the risk at the start and after each, shape (steps + 1,)."""
    # A line search needs the value and the function too. This lets the other optimizers ignore them.
    updater = optax.with_extra_args_support(optimizer)

    def step(last: _Descent, _: None) -> tuple[_Descent, Array]:
        params, state = last.point
        risk, gradient, next_state = evaluate(params, state)
        improved = jnp.isfinite(risk) & (risk < last.least_risk)
        updates, optimizer_state = updater.update(
            gradient,
            last.optimizer_state,
            params,
            value=risk,
            grad=gradient,
            value_fn=lambda trial: evaluate(trial, state).risk,
        )
        descent = _Descent(
            point=_Point(params=optax.apply_updates(params, updates), state=next_state),
            optimizer_state=optimizer_state,
            best=select(improved, last.point, last.best),
            least_risk=jnp.where(improved, risk, last.least_risk),
        )
        return descent, risk

    first = _Descent(
        point=start, optimizer_state=updater.init(start.params), best=start, least_risk=jnp.asarray(jnp.inf, dtype)
    )
    # One more round measures the risk after the last update.
    return scan(step, first, length=steps + 1)


def _has_diverged(history: Array) -> Array:
    """Return whether the last risk is not finite, or is above the first by more than max(1, |first|)."""
    first = history[0]
    last = history[-1]
    return ~(jnp.isfinite(last) & (last <= first + jnp.maximum(1, jnp.abs(first))))
