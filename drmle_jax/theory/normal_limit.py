"""The normal limit of the robust estimate, which refines Theorem 4.3, and the Wald interval that follows from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Nominal
from drmle_jax.numerics.arrays import weigh
from drmle_jax.numerics.linalg import apply, matmul, transpose_apply
from drmle_jax.numerics.slopes import nan_slope, nan_with_slopes_unless, spoil_slopes
from drmle_jax.runtime.compiling import numpy_promotion
from drmle_jax.runtime.conversion import as_count, as_float, as_level
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status
from drmle_jax.theory.population import WhitenedModel, as_true_model, whiten_model


class Asymptotics(NamedTuple):
    """sqrt(N) (w - w0) tends to the normal law with this `bias` (d, K) and `covariance` (dK, dK)."""

    bias: Array
    covariance: Array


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
    """Return the limit law of the robust estimate with rho_c = a / N_c and eps -> 0, where a = `radius`.

        bias = -sqrt(2a) H^-1 sum_c sqrt(p_c) x_c V_c u_c / sqrt(u_c' V_c u_c),    covariance = H^-1

    The cells x (C, d) have probabilities p (C,), and u_c = lambda_c(w0) - baseline_c, V_c = Hess Psi(lambda_c(w0))
    and H = sum p_c V_c x_c x_c'. Theorem 4.3 gives consistency only; this first-order expansion holds for either
    nominal in a correct model. If some u_c = 0 the limit is of lasso type, and the bias is NaN. So are the entries of
    a coefficient that collinear columns leave open.
    """
    truth = as_true_model(family, x, p, w0, offset, baseline)
    model = whiten_model(truth)
    radius = as_float(radius, model.natural.dtype, "radius")
    cell_covariance, information = model.information()
    basis = jnp.where(model.whitening.identified[:, None], model.whitening.basis, jnp.nan)

    bias = -apply(basis, information.solve(_robustness_gradient(model, cell_covariance, radius)))
    # In the whitened coordinates H^-1 = L'L, and each row of L maps to the user's coordinates as a coefficient does.
    whitened_root = information.inverse_root.reshape(
        len(information.inverse_root), -1, *model.family.shape_of_statistic
    )
    root = jax.vmap(lambda row: apply(basis, row).ravel())(whitened_root)
    # The bias moves as the square root of the radius.
    limit = Asymptotics(bias=spoil_slopes(bias, nan_slope(radius, radius == 0)), covariance=matmul(root.T, root))
    return nan_with_slopes_unless(model.cells.status == Status.VALID, limit, inputs=(truth, radius))


@numpy_promotion()
def wald_interval(
    family: Family, nominal: Nominal, w: Numbers, radius: Numbers = 0.0, level: Numbers = 0.95
) -> tuple[Array, Array]:
    """Return the lower and upper ends, each of shape (d, K), of the Wald interval corrected for the robust fit's bias.

        w - bias / sqrt(N) -+ z sqrt(diag(covariance) / N)

    The bias and covariance are those of `asymptotics` at w, and N is the sum of `nominal.count`. Pass the a of
    rho_c = a / N_c as `radius`. Leaving it at 0 gives the usual interval, which under-covers around a robust fit.

    In that limit the weights do not move. So the interval does not allow for a shift, and is the same whatever the
    nominal's `group` and `loss_offset` are.
    """
    if nominal.count is None:
        raise ValueError("wald_interval needs nominal.count, the number of rows in each cell.")
    bias, covariance = asymptotics(
        family, nominal.x, nominal.p, w, radius, offset=nominal.offset, baseline=nominal.baseline
    )
    root_n = jnp.sqrt(jnp.sum(as_count(nominal.count, bias.dtype)))
    centre = as_float(w, bias.dtype) - bias / root_n
    z = ndtri((1 + as_level(level, bias.dtype)) / 2)
    half_width = z * jnp.sqrt(jnp.diagonal(covariance)).reshape(bias.shape) / root_n
    return centre - half_width, centre + half_width


def _robustness_gradient(model: WhitenedModel, cell_covariance: Array, radius: Array) -> Array:
    """Return the gradient of sum_c sqrt(2 a p_c u_c' V_c u_c) in the whitened coefficients, with each V_c fixed.

    To first order, that sum is sqrt(N) times what the conditional balls add to the risk.
    """
    family = model.family
    cells = model.cells
    # `Cells.u` is baseline - lambda, which has the opposite sign.
    u = -cells.u(model.natural)
    v_times_u = family.times(cell_covariance, u)
    # A cell with no ball or no weight adds nothing, even if its u is 0.
    has_ball = cells.p * radius != 0
    squared_factor = 2 * radius * cells.p / jnp.where(has_ball, family.inner(u, v_times_u), 1)
    factor = jnp.where(has_ball, jnp.sqrt(jnp.where(has_ball, squared_factor, 1)), 0)
    return transpose_apply(cells.x, weigh(factor, v_times_u))
