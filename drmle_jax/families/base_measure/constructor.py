"""`from_base_measure`, which checks a user's points and weights and builds their family."""

import typing
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.families.base_measure.family import DiscreteScalar, DiscreteVector
from drmle_jax.runtime.conversion import as_float, as_input, broadcast
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers


def from_base_measure(y: Numbers, log_weight: Numbers, *, statistic: Callable[[Array], Array] | None = None) -> Family:
    """Return the family on the points y, in which P(y_m) is proportional to exp(log_weight_m + <theta, T(y_m)>).

    So Psi = logsumexp(log_weight + <theta, T(y)>). It has a cdf, and the average of any number of draws is one
    multinomial draw. Cut a series where its terms have become negligible at every theta that matters, or take the nodes
    and weights of a quadrature rule for a continuous law. Time and memory grow with the number M of points.

    The points and weights may be traced, and a fit is differentiable in them. Points may repeat, and come in any order.
    A constant added to the log weights is added to Psi and to a fit's `value`, and changes no law.

    With a scalar T, a nominal mean may be anywhere from the least T to the greatest. With a vector T it may be
    anywhere in their convex hull, but on the hull's boundary it needs rho = 0.

    Args:
        y: the points, shape (M,), or (M, D) if each is a vector.
        log_weight: the log of the base measure at each, shape (M,), or one number for all. -inf leaves a point out.
        statistic: a JAX function from an array of y to T(y), shape (M,) or (M, K). By default y is T.

    Raises:
        ValueError: for a wrong shape and, outside a trace, for a faulty value. Under a trace that gives NaN.
    """
    points = _as_floats(y, "y")
    log_weight = _as_floats(log_weight, "log_weight")
    _check_shapes(points, log_weight)
    _check_values(points, log_weight)
    points, log_weight = _heaviest_first(points, log_weight)
    values = points if statistic is None else _apply(statistic, points)
    _check_span(values)

    log_scale = log_weight.max()
    kind = DiscreteScalar if values.ndim == 1 else DiscreteVector
    return kind(
        values=values,
        log_weight=log_weight - log_scale,
        log_scale=log_scale,
        points=None if statistic is None else points,
        statistic_fn=None if statistic is None else jax.tree_util.Partial(statistic),
    )


def _as_floats(values: Numbers, name: str) -> Array:
    """Return floats. Unless traced they are in NumPy, and keep float64 until the dtype of a computation is known."""
    if is_traced(values):
        return as_float(values, name=name)
    return typing.cast(Array, np.asarray(as_input(values, name), np.float64))


def _heaviest_first(points: Array, log_weight: Array) -> tuple[Array, Array]:
    """Return both in one order, whatever the user's was. A point of weight 0 becomes a copy of the first."""
    xp = jnp if is_traced(points, log_weight) else np
    log_weight = broadcast(log_weight, (len(points),))
    keys = jax.lax.stop_gradient([*points.reshape(len(points), -1).T, -log_weight])
    order = xp.lexsort(keys)
    ordered_weight = xp.asarray(log_weight)[order]
    ordered_points = xp.asarray(points)[xp.where(ordered_weight == -np.inf, order[0], order)]
    return typing.cast(tuple[Array, Array], (ordered_points, ordered_weight))


def _apply(statistic: Callable[[Array], Array], points: Array) -> Array:
    """Return T at each point, or raise a ValueError if the function cannot serve in a fit."""
    points = as_float(points)
    try:
        shape = jax.eval_shape(lambda y: jnp.asarray(statistic(y)), points).shape
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError("statistic must be written with jax.numpy, and not with NumPy, SciPy or `if`.") from error
    if len(shape) not in (1, 2) or shape[0] != len(points) or 0 in shape:
        raise ValueError(
            f"statistic must map the {len(points)} points to shape ({len(points)},) or ({len(points)}, K), but "
            f"returns shape {shape}. Stack the coordinates of T along the last axis."
        )
    return _as_floats(statistic(points), "statistic(y)")


def _check_shapes(points: Array, log_weight: Array) -> None:
    if points.ndim not in (1, 2) or 0 in points.shape or len(points) < 2:
        raise ValueError(f"y must have shape (M,) or (M, D), with at least 2 points, but has shape {points.shape}.")
    if log_weight.shape not in ((), (len(points),)):
        raise ValueError(f"log_weight must have shape ({len(points)},), as y has, but has shape {log_weight.shape}.")


def _check_values(points: Array, log_weight: Array) -> None:
    """Outside a trace, raise a ValueError unless some point has a weight, and all that have one are finite."""
    if is_traced(log_weight):
        return
    if not np.all(log_weight < np.inf):
        raise ValueError("log_weight holds NaN or +inf. It must be finite, or -inf to leave a point out.")
    if np.all(log_weight == -np.inf):
        raise ValueError("log_weight is -inf at every point. At least two points need a weight.")
    if not is_traced(points) and not np.all(np.isfinite(points.T) | (log_weight == -np.inf)):
        raise ValueError("y holds NaN or infinity. Drop those points, or give them a log_weight of -inf.")


def _check_span(values: Array) -> None:
    """Outside a trace, raise a ValueError unless T is finite and spans its space, so that Psi is strictly convex."""
    if is_traced(values):
        return
    if not np.all(np.isfinite(values)):
        raise ValueError("statistic(y) is NaN or infinite at a point. Drop it, or give it a log_weight of -inf.")
    offsets = np.reshape(values - values[:1], (len(values), -1))
    widths = np.abs(offsets).max(axis=0)
    if not widths.any():
        raise ValueError("T(y) is the same at all points that have a weight. At least two must differ.")
    # A statistic is computed in JAX's default dtype, whose rounding must not pass for a dimension.
    rounding = len(values) * np.finfo(jnp.result_type(float)).eps
    if not widths.all() or np.linalg.matrix_rank(offsets / widths, rtol=rounding) < len(widths):
        raise ValueError(
            "A coordinate of T(y) is constant, or a linear function of the others, at the points that have a weight. "
            "Leave it out, as the indicator of a last class is left out."
        )
