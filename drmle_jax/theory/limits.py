"""Large-sample laws: of the nominal's distance from the truth, and of the robust estimate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc, ndtri

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single, clean
from drmle_jax.numerics.arrays import (
    Numbers,
    as_float,
    cell_apply,
    cell_dot,
    divide_or_zero,
    nan_unless,
    weigh,
    with_shape,
)
from drmle_jax.numerics.linalg import Factor, factorise, gram, matmul, transpose_apply
from drmle_jax.status import Status


class LimitLaw(NamedTuple):
    """The law of Z_c = sum_k weights_ck chi2_1 / 2 in each cell. `weights` has shape (C, K), even if K = 1."""

    weights: Array

    def cdf(self, z: Numbers) -> Array:
        """P(Z_c <= z), for z that broadcasts to shape (..., C)."""
        z = jnp.asarray(z, self.weights.dtype)
        z = jnp.broadcast_to(z, jnp.broadcast_shapes(z.shape, self.weights.shape[:1]))
        return jax.vmap(_cdf, in_axes=(0, -1), out_axes=-1)(self.weights, z)

    def quantile(self, level: Numbers) -> Array:
        """The z with P(Z_c <= z) = level, shape (C,). NaN unless 0 < level < 1."""
        return _quantile(self, jnp.asarray(level, self.weights.dtype))


@jax.jit
def _cdf(weights: Array, z: Array) -> Array:
    top = jnp.max(weights)
    equal = gammainc(len(weights) / 2, jnp.maximum(z, 0) / top)
    # Unequal weights: invert the Laplace transform prod (1 + weight s)^(-1/2) / s along Talbot's contour.
    nodes = 24 if z.dtype == jnp.float64 else 9
    angle = np.pi * np.arange(1, nodes) / nodes
    cotangent = 1 / np.tan(angle)
    path = np.append(1, angle * (cotangent + 1j)) * 2 * nodes / 5
    rule = np.append(0.5, 1 + 1j * (angle + (angle * cotangent - 1) * cotangent)) * np.exp(path) / path * 2 / 5
    path, rule = (jnp.asarray(v, jnp.result_type(z, 1j)) for v in (path, rule))
    logs = jax.vmap(lambda at: jnp.sum(jnp.log1p(weights[:, None] * path[None, :] / at), axis=0))(z.ravel())
    unequal = jnp.clip(jnp.sum(rule[None, :] * jnp.exp(-logs / 2), axis=1).real, 0, 1).reshape(z.shape)
    return jnp.where(z <= 0, 0, jnp.where(jnp.min(weights) == top, equal, unequal))


@jax.jit
def _quantile(law: LimitLaw, level: Array) -> Array:
    def narrow(low: Array, width: Array) -> tuple[Array, None]:
        return jnp.where(law.cdf(jnp.exp(low + width)) < level, low + width, low), None

    low = jnp.log(jnp.sum(law.weights, axis=1)) - 58
    low, _ = jax.lax.scan(narrow, low, 32 / 2 ** jnp.arange(56, dtype=low.dtype))
    return jnp.where((level > 0) & (level < 1), jnp.exp(low), jnp.nan)


class Asymptotics(NamedTuple):
    """sqrt(N) (w - w0) tends to the normal law with this `bias` (d, K) and `covariance` (dK, dK)."""

    bias: Array
    covariance: Array


def limit_law(
    family: Family,
    x: Numbers,
    p: Numbers,
    w0: Numbers,
    *,
    nominal: str = "empirical",
    offset: Numbers | None = None,
) -> LimitLaw:
    """Lemma 4.4: the limit law of N_c KL(truth_c||nominal_c), for cells x (C, d) of probability p (C,).

    For the "empirical" nominal it is chi2_K / 2, independently across cells. The lemma does not cover the "mle"
    nominal. There the cells are dependent, and the weights are the eigenvalues of the leverage
    p_c V_c x_c' H^-1 x_c, with V_c = Hess Psi(lambda_c(w0)) and H = sum p_c V_c x_c x_c'.
    """
    check_nominal_kind(nominal)
    family, cells, natural = _population(family, x, p, w0, offset, None)
    covariance, factor = _information(family, cells, natural)
    dim = natural[0].size
    covariance = covariance.reshape(-1, dim, dim)
    whitened = jnp.einsum("ijk,cj->cik", factor.root.reshape(-1, cells.x.shape[1], dim), cells.x, precision="highest")
    halves = jax.vmap(lambda w, v: matmul(w, matmul(v, factorise(v).root.T)))(whitened, covariance)
    leverage = jnp.maximum(jnp.linalg.eigvalsh(weigh(cells.p, matmul(halves.mT, halves))), 0)
    return LimitLaw(
        nan_unless(cells.status == Status.CONVERGED, leverage if nominal == "mle" else jnp.ones_like(leverage))
    )


def check_nominal_kind(nominal: str) -> None:
    if nominal not in ("empirical", "mle"):
        raise ValueError(f'nominal must be "empirical" or "mle", but is {nominal!r}.')


def coverage_radii(
    family: Family,
    count: Numbers,
    level: Numbers = 0.95,
    *,
    law: LimitLaw | None = None,
    simultaneous: bool = False,
) -> Array:
    """rho_c = (the `level` quantile of Lemma 4.4's law) / N_c, so that large cells' balls cover the truth.

    For a scalar family at 95% that is 1.92 / N_c. Cells with few rows cover less than `level`.

    Args:
        family: gives K.
        count: the rows in each cell, shape (C,). An empty cell gets radius 0.
        level: the chance that a ball covers.
        law: from `limit_law`, for the MLE nominal. By default, that of the empirical one.
        simultaneous: whether `level` is the chance that all balls cover at once (by Bonferroni's inequality).
    """
    count = as_float(count)
    law = law or LimitLaw(jnp.ones((len(count), *(family.shape_of_statistic or (1,))), count.dtype))
    level = as_float(level)
    each = 1 - (1 - level) / jnp.sum(count > 0) if simultaneous else level
    return divide_or_zero(law.quantile(jnp.where(level > 0, each, jnp.nan)), count)


def asymptotics(
    family: Family,
    x: Numbers,
    p: Numbers,
    w0: Numbers,
    radius: Numbers,
    *,
    offset: Numbers | None = None,
    baseline: Numbers | None = None,
) -> Asymptotics:
    """The limit law of the robust estimate with rho_c = a / N_c and eps -> 0, where a = `radius`.

        bias = -sqrt(2a) H^-1 sum_c sqrt(p_c) x_c V_c u_c / sqrt(u_c' V_c u_c),    covariance = H^-1

    with u_c = lambda_c(w0) - baseline_c, and V_c and H as in `limit_law`. Theorem 4.3 gives consistency only;
    this first-order expansion holds for either nominal in a correct model whose x (C, d) has full rank.
    If some u_c = 0 the limit is of lasso type, and the bias is NaN.
    """
    family, cells, natural = _population(family, x, p, w0, offset, baseline)
    covariance, factor = _information(family, cells, natural)
    u, radius = cells.displacement(natural), jnp.asarray(radius, natural.dtype)
    pull = cell_apply(covariance, u)
    share = jnp.where(cells.p * radius == 0, 0, jnp.sqrt(2 * radius * cells.p / cell_dot(u, pull)))
    bias = -factor.solve(transpose_apply(cells.x, weigh(share, pull)))
    return nan_unless(cells.status == Status.CONVERGED, Asymptotics(bias, matmul(factor.root.T, factor.root)))


def wald_interval(
    family: Family, nominal: Nominal, w: Numbers, radius: Numbers = 0.0, level: Numbers = 0.95
) -> tuple[Array, Array]:
    """w - bias / sqrt(N) -+ z sqrt(diag(covariance) / N), with `asymptotics` taken at w; each of shape (d, K).

    Pass the a of rho_c = a / N_c as `radius`. Leaving it at 0 gives the usual interval, which under-covers
    around a robust fit. N is the sum of `nominal.count`.
    """
    if nominal.count is None:
        raise ValueError("wald_interval needs nominal.count, the number of rows in each cell.")
    bias, covariance = asymptotics(
        family, nominal.x, nominal.p, w, radius, offset=nominal.offset, baseline=nominal.baseline
    )
    root = jnp.sqrt(jnp.sum(jnp.asarray(nominal.count, bias.dtype)))
    centre = jnp.asarray(w, bias.dtype) - bias / root
    reach = (
        ndtri((1 + jnp.asarray(level, bias.dtype)) / 2) * jnp.sqrt(jnp.diagonal(covariance)).reshape(bias.shape) / root
    )
    return centre - reach, centre + reach


def population(
    family: Family, x: Numbers, p: Numbers, w0: Numbers, offset: Numbers | None, baseline: Numbers | None
) -> tuple[Family, Nominal, Array]:
    """The true law as a nominal, and its natural parameters."""
    x = as_float(x)
    fields = [None if field is None else jnp.asarray(field) for field in (offset, baseline)]
    shape = (*x.shape[:1], *family.shape_of_statistic)
    family, truth = as_single(family, Nominal(x, jnp.asarray(p), jnp.zeros(shape, x.dtype), None, *fields))
    w0 = with_shape("w0", w0, (x.shape[1], *family.shape_of_statistic), truth.p.dtype)
    natural = family.natural_at(matmul(truth.x, w0) + (0 if truth.offset is None else truth.offset))
    return family, truth._replace(mean=family.mean(natural)), natural


def _population(family: Family, *args: Any) -> tuple[Family, Cells, Array]:
    family, truth, natural = population(family, *args)
    cells = clean(family, truth)
    natural = cells.pad(family, natural)
    if not family.is_canonical:
        # To first order a link only rescales each cell's covariate.
        cells = cells._replace(x=weigh(family.link_slopes(family.predictor_at(natural))[0], cells.x))
    return family, cells, natural


def _information(family: Family, cells: Cells, natural: Array) -> tuple[Array, Factor]:
    covariance = family.covariance(natural)
    return covariance, factorise(gram(cells.x, weigh(cells.p, covariance)))
