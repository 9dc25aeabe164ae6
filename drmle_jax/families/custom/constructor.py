"""`from_log_partition`, which checks a user's formulas and builds their family."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.families.custom.log_partition import CustomScalar, CustomVector
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Shape


def from_log_partition(
    psi: Callable[[Array], Array],
    *,
    dim: int | None = None,
    domain: tuple[float | Sequence[float], float | Sequence[float]] = (-math.inf, math.inf),
    statistic: Callable[[Array], Array] | None = None,
    sample_mean: Callable[[Array, Array, Array], Array] | None = None,
    cdf: Callable[[Array, Array], Array] | None = None,
) -> Family:
    """Return the family with log-partition function `psi`, which must be strictly convex and steep.

    The mean and covariance are its gradient and Hessian, and `natural` and phi come from Newton's method
    (Lemma B.2). Parameters of `psi` may be traced. Pass a `jax.tree_util.Partial` to make them leaves of the
    family, so that new values do not recompile.

    Args:
        psi: maps one natural parameter, shape () or (dim,), to a scalar.
        dim: K, or None for a scalar family.
        domain: open lower and upper bounds on theta, as numbers or one per coordinate. Points at which
            `psi` is not finite are outside the domain as well.
        statistic: maps an array of y to T(y). By default y is T.
        sample_mean: `(key, theta, count)` to the average of T over `count` draws, for simulations.
        cdf: `(y, theta)` to P(Y <= y).
    """
    if dim is not None and dim < 1:
        raise ValueError(f"dim must be at least 1, or None for a scalar family, but is {dim}.")
    shape = () if dim is None else (dim,)
    lower, upper = (np.broadcast_to(np.asarray(bound, float), math.prod(shape)) for bound in domain)
    if not np.all(lower < upper):
        raise ValueError(f"domain must be (lower, upper) with lower < upper, but is {domain}.")
    returned = jax.eval_shape(psi, jax.ShapeDtypeStruct(shape, jnp.result_type(float))).shape
    if returned != ():
        raise ValueError(f"psi must map a parameter of shape {shape} to a scalar, but returns shape {returned}.")

    kind = CustomScalar if dim is None else CustomVector
    family = kind(
        psi_fn=_as_pytree(_with_traced_values_as_leaves(psi, shape)),
        statistic_fn=None if statistic is None else _as_pytree(statistic),
        sample_mean_fn=None if sample_mean is None else _as_pytree(sample_mean),
        cdf_fn=None if cdf is None else _as_pytree(cdf),
        lower=tuple(lower.tolist()),
        upper=tuple(upper.tolist()),
    )
    _check_strictly_convex(family)
    return family


def _check_strictly_convex(family: Family) -> None:
    """Raise a ValueError unless Hess Psi is positive definite at the family's centre. Under a trace, do nothing."""
    hessian = _covariance_at_centre(family)
    if is_traced(hessian):
        return
    hessian = np.atleast_2d(hessian)
    if not np.all(np.isfinite(hessian)) or np.linalg.eigvalsh(hessian).min() <= 0:
        raise ValueError(
            "psi is not finite and strictly convex at the points tried. Pass domain=(lower, upper), "
            "and make sure that no coordinate of T is determined by the others."
        )


@program(work=little_work)
def _covariance_at_centre(family: Family) -> Array:
    return family.covariance(family.centre(jnp.result_type(float)))


def _with_traced_values_as_leaves(psi: Callable[[Array], Array], shape: Shape) -> Callable[[Array], Array]:
    """Return `psi` as a pytree whose leaves are the traced values that it closes over, if there are any.

    The derivatives of a fit see only the family's leaves. Under `shard_map` the values stay where they are, since the
    converted function would fix the axes along which they vary.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        return psi
    example = np.zeros(shape, jnp.result_type(float))
    # `closure_convert` caches by function, so it is given a new one.
    converted, traced_values = jax.closure_convert(lambda theta: psi(theta), example)
    if not traced_values:
        return psi
    dtypes = [argument.dtype for argument in (example, *traced_values)]

    def psi_of_leaves(values: list[Array], theta: Array) -> Array:
        # The converted function takes only the dtypes with which it was traced.
        return converted(*map(jnp.astype, (theta, *values), dtypes))

    return jax.tree_util.Partial(psi_of_leaves, traced_values)


def _as_pytree(function: Callable[..., Array]) -> jax.tree_util.Partial:
    if isinstance(function, jax.tree_util.Partial):
        return function
    return jax.tree_util.Partial(function)
