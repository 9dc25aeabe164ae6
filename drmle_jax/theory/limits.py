"""Large-sample laws: of the nominal's distance from the truth, and of the robust estimate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single, clean, model_natural
from drmle_jax.numerics.arrays import divide_or_zero, nan_unless, weigh
from drmle_jax.numerics.chi_squared import weighted_cdf
from drmle_jax.numerics.linalg import Factor, apply, factorise, gram, matmul, transpose_apply
from drmle_jax.numerics.precise import precise_product
from drmle_jax.numerics.whitening import Whitening, whiten
from drmle_jax.runtime.compiling import much_work, numpy_promotion, program
from drmle_jax.runtime.conversion import as_count, as_float, as_input, as_level, with_shape
from drmle_jax.runtime.loops import scan
from drmle_jax.runtime.row_blocks import numbers_per_block
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault


class LimitLaw(NamedTuple):
    """The law of Z_c = sum_k weights_ck chi2_1 / 2 in each cell. `weights` has shape (C, K), even if K = 1."""

    weights: Array

    def cdf(self, z: Numbers) -> Array:
        """P(Z_c <= z), for z that broadcasts to shape (..., C)."""
        z = as_float(z, self.weights.dtype, "z")
        z = jnp.broadcast_to(z, jnp.broadcast_shapes(z.shape, self.weights.shape[:1]))
        return jax.vmap(_cdf, in_axes=(0, -1), out_axes=-1)(self.weights, z)

    def quantile(self, level: Numbers) -> Array:
        """The z with P(Z_c <= z) = level, shape (C,)."""
        return _quantile(self, as_level(level, self.weights.dtype))


@program(work=much_work)
def _cdf(weights: Array, z: Array) -> Array:
    return jax.vmap(weighted_cdf, (None, 0))(weights, z.ravel()).reshape(z.shape)


@program(work=much_work)
def _quantile(law: LimitLaw, level: Array) -> Array:
    def narrow(low: Array, width: Array) -> tuple[Array, None]:
        return jnp.where(law.cdf(jnp.exp(low + width)) < level, low + width, low), None

    low = jnp.log(jnp.sum(law.weights, axis=1)) - 58
    low, _ = scan(narrow, low, 32 / 2 ** jnp.arange(56, dtype=low.dtype))
    return jnp.where(level < 1, jnp.exp(low), jnp.nan)


class Asymptotics(NamedTuple):
    """sqrt(N) (w - w0) tends to the normal law with this `bias` (d, K) and `covariance` (dK, dK)."""

    bias: Array
    covariance: Array


@numpy_promotion()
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
    family, cells, natural, _ = _population(family, x, p, w0, offset, None)
    covariance, factor = _information(family, cells, natural)
    leverage = jnp.ones((len(natural), natural[0].size), natural.dtype)
    if nominal == "mle":
        dim = leverage.shape[1]
        root = factor.root.reshape(-1, cells.x.shape[1], dim)

        def weights(cell: tuple[Array, Array]) -> Array:
            half = matmul(jnp.einsum("ijk,j->ik", root, cell[0], precision="highest"), cell[1])
            return matmul(half.T, half)

        # With V = R R', the leverage has the eigenvalues of p R' x' H^-1 x R.
        roots = jax.vmap(lambda v: matmul(v, factorise(v).root.T))(covariance.reshape(-1, dim, dim))
        products = jax.lax.map(weights, (cells.x, roots), batch_size=max(1, numbers_per_block() // root[:, 0].size))
        leverage = jnp.maximum(jnp.linalg.eigvalsh(weigh(cells.p, products)), 0)
    return LimitLaw(nan_unless(cells.status == Status.VALID, leverage))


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
    count = as_count(count)
    law = law or LimitLaw(jnp.ones((len(count), *(family.shape_of_statistic or (1,))), count.dtype))
    level = as_level(level)
    each = 1 - (1 - level) / jnp.maximum(jnp.sum(count > 0), 1) if simultaneous else level
    return divide_or_zero(law.quantile(each), count)


@numpy_promotion()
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
    this first-order expansion holds for either nominal in a correct model. If some u_c = 0 the limit is of lasso
    type, and the bias is NaN. So are the entries of a coefficient that collinear columns leave open.
    """
    family, cells, natural, whitening = _population(family, x, p, w0, offset, baseline)
    covariance, factor = _information(family, cells, natural)
    u, radius = -cells.u(natural), as_float(radius, natural.dtype, "radius")
    pull = family.times(covariance, u)
    share = jnp.where(cells.p * radius == 0, 0, jnp.sqrt(2 * radius * cells.p / family.inner(u, pull)))
    basis = jnp.where(whitening.identified[:, None], whitening.basis, jnp.nan)
    bias = -apply(basis, factor.solve(transpose_apply(cells.x, weigh(share, pull))))
    root = jax.vmap(lambda row: apply(basis, row).ravel())(factor.root.reshape(len(factor.root), -1, *u.shape[1:]))
    return nan_unless(cells.status == Status.VALID, Asymptotics(bias, matmul(root.T, root)))


@numpy_promotion()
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
    root = jnp.sqrt(jnp.sum(as_count(nominal.count, bias.dtype)))
    centre = as_float(w, bias.dtype) - bias / root
    reach = ndtri((1 + as_level(level, bias.dtype)) / 2) * jnp.sqrt(jnp.diagonal(covariance)).reshape(bias.shape) / root
    return centre - reach, centre + reach


@numpy_promotion()
def population(
    family: Family, x: Numbers, p: Numbers, w0: Numbers, offset: Numbers | None, baseline: Numbers | None
) -> tuple[Family, Nominal, Array]:
    """The true law as a nominal, and its natural parameters."""
    x = as_input(x, "x")
    fields: Any = (x, p, np.zeros((*np.shape(x)[:1], *family.shape_of_statistic), int), None, offset, baseline)
    family, truth = as_single(family, Nominal(*fields))
    w0 = with_shape("w0", w0, (truth.x.shape[1], *family.shape_of_statistic), truth.p.dtype)
    natural = model_natural(family, truth.x, w0, truth.offset, jnp.isfinite(truth.x).all(axis=1))
    return family, truth._replace(mean=family.mean(natural)), natural


def _population(family: Family, *args: Any) -> tuple[Family, Cells, Array, Whitening]:
    """The true law in well-conditioned coordinates, and those."""
    return _whitened(*population(family, *args))


@program(work=much_work)
def _whitened(family: Family, truth: Nominal, natural: Array) -> tuple[Family, Cells, Array, Whitening]:
    cells = clean(family, truth)
    natural, whitening = cells.pad(family, natural), whiten(jax.lax.stop_gradient(cells.x), cells.p > 0)
    x = precise_product(cells.x, whitening.basis, whitening.peaks)
    if not family.is_canonical:
        # To first order a link only rescales each cell's covariate.
        x = weigh(family.link_slopes(family.predictor_at(natural))[0], x)
    status = first_fault(cells.status, (~whitening.resolved, Status.STALLED))
    return family, cells._replace(x=x, status=status), natural, whitening


def _information(family: Family, cells: Cells, natural: Array) -> tuple[Array, Factor]:
    covariance = family.covariance(natural)
    return covariance, factorise(gram(cells.x, weigh(cells.p, covariance)))
