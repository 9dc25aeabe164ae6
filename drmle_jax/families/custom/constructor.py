"""`from_log_partition`, which checks a user's formulas and builds their family."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families.base import Family
from drmle_jax.families.custom.checks import (
    check_conjugate,
    check_link,
    check_sampler,
    check_signature,
    check_strictly_convex,
)
from drmle_jax.families.custom.log_partition import FromLogPartition
from drmle_jax.families.custom.mending import mended, needs_mending
from drmle_jax.families.custom.scalar import CustomScalar
from drmle_jax.families.custom.vector import CustomVector
from drmle_jax.runtime.compiling import little_work, program
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Shape


def from_log_partition(
    psi: Callable[[Array], Array],
    *,
    phi: Callable[[Array], Array] | None = None,
    dim: int | None = None,
    domain: tuple[float | Sequence[float], float | Sequence[float]] = (-math.inf, math.inf),
    link: str | Callable[[Array], Array] = "canonical",
    statistic: Callable[[Array], Array] | None = None,
    sample: Callable[[Array, Array], Array] | None = None,
    sample_mean: Callable[[Array, Array, Array], Array] | None = None,
    cdf: Callable[[Array, Array], Array] | None = None,
) -> Family:
    """Return the family with log-partition function `psi`, which must be strictly convex and steep.

    The mean and covariance are its gradient and Hessian, and `natural` and phi come from Newton's method
    (Lemma B.2). Write every function with `jax.numpy`. Parameters of `psi`, `phi` and `link` may be traced. Pass a
    `jax.tree_util.Partial` to make them leaves of the family, so that new values do not recompile.

    Args:
        psi: maps one natural parameter, shape () or (dim,), to a scalar.
        phi: the conjugate of `psi`, which maps one interior mean to a scalar. It is checked against `psi`, and its
            gradient then takes the place of Newton's method.
        dim: K, or None for a scalar family.
        domain: open lower and upper bounds on theta, as numbers or one per coordinate. Points at which
            `psi` is not finite are outside the domain as well.
        link: for a scalar family, "canonical"; "log", for a mean of exp(predictor); or an increasing function from
            the predictor to theta. It is checked to keep the loss convex in the predictor, for every mean.
        statistic: maps an array of y to T(y). By default y is T.
        sample: `(key, theta)` to one draw of y, for one theta. A simulation then costs in proportion to its N.
        sample_mean: `(key, theta, count)` to the average of T over `count` draws, for arrays of theta and count.
            A simulation prefers it to `sample`.
        cdf: `(y, theta)` to P(Y <= y).

    Raises:
        ValueError: if `psi`, `phi`, `link` or `sample` cannot be traced, or has the wrong shape; and outside a trace,
            if a check fails.
    """
    if dim is not None and dim < 1:
        raise ValueError(f"dim must be at least 1, or None for a scalar family, but is {dim}.")
    shape = () if dim is None else (dim,)
    lower, upper = _bounds(domain, shape)
    kind = CustomScalar if dim is None else CustomVector
    family = kind(
        psi_fn=_formula("psi", psi, shape),
        phi_fn=None if phi is None else _formula("phi", phi, shape),
        statistic_fn=None if statistic is None else _as_pytree(statistic),
        sample_fn=None if sample is None else _as_pytree(sample),
        sample_mean_fn=None if sample_mean is None else _as_pytree(sample_mean),
        cdf_fn=None if cdf is None else _as_pytree(cdf),
        lower=lower,
        upper=upper,
    )
    if sample is not None:
        check_sampler(family, sample)
    check_strictly_convex(family)
    if dim is None:
        family = _mended_if_needed(family)
    if family.phi_fn is not None:
        check_conjugate(family, family.phi_fn)
    return family if link == "canonical" else _with_link(family, link)


def _bounds(domain: Sequence[float | Sequence[float]], shape: Shape) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the lower and the upper bound of each coordinate of theta."""
    size = math.prod(shape)
    if len(domain) != 2 or any(np.size(bound) not in (1, size) for bound in domain):
        raise ValueError(
            f"domain must be (lower, upper), each a number or one for each of dim={size} coordinates, but is {domain}."
        )
    lower, upper = (np.broadcast_to(np.asarray(bound, float), size) for bound in domain)
    if not np.all(lower < upper):
        raise ValueError(f"domain must be (lower, upper) with lower < upper, but is {domain}.")
    return tuple(lower.tolist()), tuple(upper.tolist())


def _mended_if_needed(family: FromLogPartition) -> FromLogPartition:
    """Return a scalar family with its Hessian mended, unless that is known to be needless. Mending takes time.

    A rule for derivatives cannot use traced values that are not leaves. A formula that keeps some in its closure, as
    under `shard_map`, stays as it is, and the measure of its noise reports a Hessian that has been lost.
    """
    if _closes_over_traced_values(family.psi_fn):
        return family
    is_needed = _needs_mending(family)
    if not is_traced(is_needed) and not is_needed:
        return family
    return dataclasses.replace(family, psi_fn=jax.tree_util.Partial(mended, family.psi_fn))


def _closes_over_traced_values(psi: Callable[[Array], Array]) -> bool:
    """Return whether a scalar Psi, which is a pytree, uses traced values other than its leaves."""
    traced = jax.make_jaxpr(lambda psi, theta: psi(theta))(psi, np.zeros((), jnp.result_type(float)))
    return is_traced(traced.consts)


@program(work=little_work)
def _needs_mending(family: FromLogPartition) -> Array:
    family = jax.lax.stop_gradient(family)
    return needs_mending(family.psi_fn, family.centre(jnp.result_type(float)))


def _with_link(family: Family, link: str | Callable[[Array], Array]) -> CustomScalar:
    if not isinstance(family, CustomScalar):
        raise ValueError(f"Only a scalar family can have a link, but dim is {family.shape_of_statistic[0]}.")
    if callable(link):
        family = dataclasses.replace(family, link="custom", link_fn=_formula("link", link, ()))
    elif link == "log":
        family = dataclasses.replace(family, link="log")
    else:
        raise ValueError(f'link must be "canonical", "log" or a function from the predictor to theta, but is {link!r}.')
    check_link(family)
    return family


def _formula(name: str, function: Callable[[Array], Array], shape: Shape) -> jax.tree_util.Partial:
    """Return a user's function from an array of this shape to a scalar, checked and as a pytree."""
    check_signature(name, function, shape)
    return _as_pytree(_with_traced_values_as_leaves(function, shape))


def _with_traced_values_as_leaves(function: Callable[[Array], Array], shape: Shape) -> Callable[[Array], Array]:
    """Return `function` as a pytree whose leaves are the traced values that it closes over, if there are any.

    The derivatives of a fit see only the family's leaves. Under `shard_map` the values stay where they are, since the
    converted function would fix the axes along which they vary.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        return function
    example = np.zeros(shape, jnp.result_type(float))
    # `closure_convert` caches by function, so it is given a new one.
    converted, traced_values = jax.closure_convert(lambda theta: function(theta), example)
    if not traced_values:
        return function
    dtypes = [argument.dtype for argument in (example, *traced_values)]

    def of_leaves(values: list[Array], theta: Array) -> Array:
        # The converted function takes only the dtypes with which it was traced.
        return converted(*map(jnp.astype, (theta, *values), dtypes))

    return jax.tree_util.Partial(of_leaves, traced_values)


def _as_pytree(function: Callable[..., Array]) -> jax.tree_util.Partial:
    if isinstance(function, jax.tree_util.Partial):
        return function
    return jax.tree_util.Partial(function)
