"""Lemma 4.4: the limit law of the nominal's divergence from the truth, and the radii whose balls cover the truth."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import Family
from drmle_jax.numerics.arrays import divide_or_zero, nan_unless, weigh
from drmle_jax.numerics.chi_squared import weighted_cdf
from drmle_jax.numerics.linalg import factorise, matmul
from drmle_jax.numerics.roots import increasing_root
from drmle_jax.numerics.slopes import nan_slope, nan_with_slopes_unless
from drmle_jax.runtime.compiling import much_work, numpy_promotion, program
from drmle_jax.runtime.conversion import as_count, as_float, as_level
from drmle_jax.runtime.row_blocks import numbers_per_block
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status
from drmle_jax.theory.population import WhitenedModel, as_true_model, check_nominal_kind, whiten_model

# Arbitrary: the bracket of a quantile starts at exp(-58) times the sum of the weights, where the cdf is below 1e-12.
_LOG_BRACKET_START = -58
# Arbitrary: the bracket then ends at exp(6) times that sum, where the cdf rounds to 1.
_LOG_BRACKET_WIDTH = 64


class LimitLaw(NamedTuple):
    """The law of Z_c = sum_k weights_ck chi2_1 / 2 in each cell. `weights` has shape (C, K), even if K = 1."""

    weights: Array

    def cdf(self, z: Numbers) -> Array:
        """Return P(Z_c <= z), for z that broadcasts to shape (..., C)."""
        z = as_float(z, self.weights.dtype, "z")
        z = jnp.broadcast_to(z, jnp.broadcast_shapes(z.shape, self.weights.shape[:1]))
        return jax.vmap(_cdf_of_one_cell, in_axes=(0, -1), out_axes=-1)(self.weights, z)

    def quantile(self, level: Numbers) -> Array:
        """Return the z with P(Z_c <= z) = level, shape (C,)."""
        return _quantile(self, as_level(level, self.weights.dtype))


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
    """Return Lemma 4.4's limit law of N_c KL(truth_c||nominal_c), for cells x (C, d) of probability p (C,).

    For the "empirical" nominal it is chi2_K / 2, independently across cells. The lemma does not cover the "mle"
    nominal. There the cells are dependent, and the weights are the eigenvalues of the leverage
    p_c V_c x_c' H^-1 x_c, with V_c = Hess Psi(lambda_c(w0)) and H = sum p_c V_c x_c x_c'.
    """
    check_nominal_kind(nominal)
    truth = as_true_model(family, x, p, w0, offset, baseline=None)
    model = whiten_model(truth)
    if nominal == "mle":
        weights = _leverage_eigenvalues(model)
    else:
        weights = jnp.ones((len(model.natural), model.natural[0].size), model.natural.dtype)
    return nan_with_slopes_unless(model.cells.status == Status.VALID, LimitLaw(weights=weights), inputs=truth)


def coverage_radii(
    family: Family,
    count: Numbers,
    level: Numbers = 0.95,
    *,
    law: LimitLaw | None = None,
    simultaneous: bool = False,
) -> Array:
    """Return rho_c = (the `level` quantile of Lemma 4.4's law) / N_c, so that large cells' balls cover the truth.

    For a scalar family at 95% that is 1.92 / N_c. Cells with few rows cover less than `level`.

    Args:
        family: gives K.
        count: the rows in each cell, shape (C,). An empty cell gets radius 0.
        level: the chance that a ball covers.
        law: from `limit_law`, for the MLE nominal. By default, that of the empirical one.
        simultaneous: whether `level` is the chance that all balls cover at once (by Bonferroni's inequality).
    """
    count = as_count(count)
    if law is None:
        dimension = family.shape_of_statistic[0] if family.shape_of_statistic else 1
        law = LimitLaw(weights=jnp.ones((len(count), dimension), count.dtype))
    level = as_level(level)
    if simultaneous:
        balls = jnp.maximum(jnp.sum(count > 0), 1)
        level = 1 - (1 - level) / balls
    return divide_or_zero(law.quantile(level), count)


def _leverage_eigenvalues(model: WhitenedModel) -> Array:
    """Return the eigenvalues (C, K) of each cell's leverage p V x' H^-1 x.

    With V = R R' and H^-1 = L'L, they are those of the symmetric matrix p (L x R)' (L x R).
    """
    covariance, information = model.information()
    dimension = model.natural[0].size
    inverse_root = information.inverse_root.reshape(-1, model.cells.x.shape[1], dimension)

    def covariance_root(matrix: Array) -> Array:
        # A factor holds a root of the inverse, and V times that is a root of V.
        return matmul(matrix, factorise(matrix).inverse_root.T)

    def unweighted_leverage(cell: tuple[Array, Array]) -> Array:
        x, root = cell
        half = matmul(jnp.einsum("ijk,j->ik", inverse_root, x, precision="highest"), root)
        return matmul(half.T, half)

    roots = jax.vmap(covariance_root)(covariance.reshape(-1, dimension, dimension))
    numbers_per_cell = len(inverse_root) * dimension
    cells_per_batch = max(1, numbers_per_block() // numbers_per_cell)
    unweighted = jax.lax.map(unweighted_leverage, (model.cells.x, roots), batch_size=cells_per_batch)
    return jnp.maximum(jnp.linalg.eigvalsh(weigh(model.cells.p, unweighted)), 0)


@program(work=much_work)
def _cdf_of_one_cell(weights: Array, z: Array) -> Array:
    return jax.vmap(weighted_cdf, in_axes=(None, 0))(weights, z.ravel()).reshape(z.shape)


@program(work=much_work)
def _quantile(law: LimitLaw, level: Array) -> Array:
    """Invert each cell's cdf by bisection on log z."""
    low = jnp.log(jnp.sum(law.weights, axis=1)) + _LOG_BRACKET_START
    log_z = increasing_root(lambda log_z: law.cdf(jnp.exp(log_z)) - level, low, low + _LOG_BRACKET_WIDTH)
    # A faulty level is NaN, and so fails this test.
    return nan_unless(level < 1, jnp.exp(log_z)) + nan_slope(level, ~(level < 1))
