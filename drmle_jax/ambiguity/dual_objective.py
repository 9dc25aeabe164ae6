"""The objective of Theorem 3.3, with its limits where a multiplier is 0 or infinite.

With a = alpha + beta (1 + eps_min), it has a form that does not cancel at large multipliers:

    F = a + beta (shift + sum_c centre_c expm1((G_c - a) / beta)),
    G_c = the nominal loss + gamma_c (rho_c + cumulant_c(u_c / gamma_c)).

The last term of G_c is the cell's premium. A fit often has u_c and gamma_c both near 0, or G_c - a and beta. Rounding
alone could then make a quotient, and so F, infinite. So each numerator is first shrunk by its rounding error.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall, SimplexBall
from drmle_jax.ambiguity.marginal import MarginalCentre, MarginalRadius, as_single_radii
from drmle_jax.ambiguity.worst_case import find_balls
from drmle_jax.families import Family, ScalarFamily
from drmle_jax.nominal.cells import Cells, Nominal, as_single_nominal, clean, model_natural
from drmle_jax.numerics.arrays import divide_or_zero, expand, machine_eps, nan_unless, weigh
from drmle_jax.numerics.slopes import infinite_slope, undefined_slope
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status

# Arbitrary: two ways of computing u may differ by this many units in the last place of its terms.
_ROUNDING_OF_U_ULPS = 4
# Arbitrary: the same for G, which takes more operations.
_ROUNDING_OF_G_ULPS = 16
# Derived: when a ray's length is squared, a cumulant's average slope stays level if it has a limit, and doubles if it
# grows as slowly as a logarithm. This lies between the two.
_GROWTH_WITHOUT_LIMIT = 1.5


def dual_objective(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None = None,
    rho: Numbers | None = None,
    w: Numbers | None = None,
    alpha: Numbers | None = None,
    beta: Numbers | None = None,
    gamma: Numbers | None = None,
    *,
    shift: Numbers | None = None,
) -> Array:
    """Return the objective of Theorem 3.3: an upper bound on R(w), which a fit's own multipliers make tight.

        F = alpha + beta eps + beta sum_c p_c exp((G_c - alpha)/beta - rho_c - 1)
        G_c = gamma_c (rho_c - Psi(th_c)) + gamma_c Psi(th_c - lambda_c/gamma_c) + Psi(lambda_c)

    Here th_c is the nominal's natural parameter and lambda = link(offset + x w). `w` has shape (d, K) and `gamma`
    (C,). `shift` is eps - min_eps(nominal, rho), in place of eps. At the ends of a multiplier's range, F is its limit:

    - At gamma_c = 0, G_c is the greatest loss of any y that the cell can have, which may be infinite.
    - At gamma_c = inf with rho_c = 0, G_c is the nominal's expected loss.
    - At beta = 0, F is alpha if no G_c is above alpha, and otherwise +inf.
    - At beta = inf and alpha = -inf with a shift of 0, F is the mean of G under weights proportional to p exp(-rho).

    A `loss_offset` is added to G_c. With groups the sum is over them, and each has its cells' total p, and their
    p-weighted means of G and rho. In the limits in beta, G is then a group's.

    F is +inf if a multiplier is negative or lambda is outside the domain, and NaN for an empty set or a faulty
    nominal. Its derivatives are NaN there, and at beta = 0, and at gamma_c = 0 unless that cell has only one y.
    """
    missing = [name for name, value in {"w": w, "alpha": alpha, "beta": beta, "gamma": gamma}.items() if value is None]
    if w is None or alpha is None or beta is None or gamma is None:
        raise ValueError(f"dual_objective needs w, alpha, beta and gamma, but was given no {' or '.join(missing)}.")
    family, nominal = as_single_nominal(family, nominal)
    radius, rho = as_single_radii(nominal, eps, rho, shift)
    dtype = nominal.p.dtype
    return _dual_objective(
        family=family,
        nominal=nominal,
        radius=radius,
        rho=rho,
        w=with_shape("w", w, (nominal.x.shape[1], *family.shape_of_statistic), dtype),
        alpha=with_shape("alpha", alpha, (), dtype),
        beta=with_shape("beta", beta, (), dtype),
        gamma=with_shape("gamma", gamma, nominal.p.shape, dtype),
    )


@program()
def _dual_objective(
    family: Family,
    nominal: Nominal,
    radius: MarginalRadius,
    rho: Array,
    w: Array,
    alpha: Array,
    beta: Array,
    gamma: Array,
) -> Array:
    inputs = (family, nominal, radius, rho, w, alpha, beta, gamma)
    cells = clean(family, nominal)
    balls = find_balls(family, cells, rho)
    shift, status = balls.shift(radius)
    used = cells.p > 0
    gamma = jnp.where(used, gamma, jnp.inf)
    natural = cells.fill_unused(family, model_natural(family, cells.x, w, cells.offset, cells.p))

    u = cells.u(natural)
    u_error = _rounding_of_u(*jax.lax.stop_gradient((family, cells, w, natural)))
    shrunk_u = u - jax.lax.stop_gradient(jnp.clip(u, -u_error, u_error))
    has_one_y = _has_one_y(family, cells, balls.conditional)
    premium = _premium(family, balls.conditional, shrunk_u, gamma, has_one_y)
    G = cells.loss(family, natural, cells.mean) + premium
    G_error = _rounding_of_G(*jax.lax.stop_gradient((family, cells, natural, u_error, premium)))
    if cells.groups is not None:
        G = cells.groups.average(jnp.where(used, G, 0))
        G_error = cells.groups.average(G_error)
    value = _over_weights(balls.centre, shift, jnp.where(cells.group_p > 0, G, -jnp.inf), G_error, alpha, beta)

    outside_domain = (beta < 0) | jnp.any(gamma < 0) | jnp.any(jnp.isinf(family.psi(natural)))
    value = nan_unless(status == Status.VALID, jnp.where(outside_domain, jnp.inf, value))

    # The two terms added below are 0. A mean that leaves the boundary gains a premium, which autodiff cannot see.
    on_edge = ~jnp.isfinite(value) | (beta == 0) | jnp.any((gamma == 0) & ~has_one_y)
    value += undefined_slope(on_edge, inputs, jax.tree.map(jnp.ndim, inputs))
    may_gain_premium = _is_on_boundary(family, cells) & jnp.isfinite(gamma)
    return value + jnp.sum(undefined_slope(may_gain_premium, cells.mean, cells.mean.ndim - 1))


def _premium(family: Family, ball: ConditionalBall, u: Array, gamma: Array, has_one_y: Array) -> Array:
    """Return gamma (rho + cumulant(u / gamma)), shape (C,), with its limits at gamma = 0 and at gamma = inf."""
    is_infinite = gamma == jnp.inf
    at_limit = (gamma == 0) | is_infinite
    cumulant = ball.cumulant(family, weigh(~at_limit, u) / expand(jnp.where(at_limit, 1, gamma), u))
    regular = jnp.where(is_infinite, 0, gamma) * (ball.rho + cumulant)
    at_zero = _greatest_rise(*jax.lax.stop_gradient((family, ball, u)))
    at_infinity = jnp.where(ball.rho == 0, infinite_slope(ball.rho, is_infinite), jnp.inf)
    return jnp.select([is_infinite, (gamma == 0) & ~has_one_y], [at_infinity, at_zero], regular)


def _greatest_rise(family: Family, ball: ConditionalBall, u: Array) -> Array:
    """Return the supremum of <T(y) - mu_c, u>, shape (C,). It is the limit of cumulant(s u) / s as s grows."""
    if isinstance(ball, IntervalBall):
        assert isinstance(family, ScalarFamily)
        lower, upper = family.mean_bounds(u.dtype)
        return jnp.where(u == 0, 0, u * (jnp.where(u < 0, lower, upper) - ball.mean))

    # A vector family does not state the edge of its means, so go out along u until the slope is level to rounding.
    size = jnp.max(jnp.abs(u), axis=1)
    direction = divide_or_zero(u, size[:, None])
    lengths = jnp.array([1 / machine_eps(u), 1 / machine_eps(u) ** 2], u.dtype)
    near, far = jax.vmap(lambda length: ball.cumulant(family, length * direction) / length)(lengths)
    return jnp.where(far <= _GROWTH_WITHOUT_LIMIT * near, size * far, jnp.inf)


def _over_weights(centre: MarginalCentre, shift: Array, G: Array, G_error: Array, alpha: Array, beta: Array) -> Array:
    """Return F from the G of each cell or group, which is -inf in those of weight 0, with its limits in beta."""
    weights = jnp.exp(centre.log_p)
    is_infinite = beta == jnp.inf
    at_limit = (beta == 0) | is_infinite
    scale = jnp.where(at_limit, 1, beta)
    a = jnp.where(at_limit, 0, alpha) + scale * (1 + centre.eps_min)

    # An error in G that is smaller than beta does no harm, and is left alone.
    lowered = G - jax.lax.stop_gradient(jnp.maximum(G_error - beta, 0))
    exponent = jnp.where(at_limit | jnp.isneginf(G), 0, lowered - a) / scale
    regular = a + scale * (shift + jnp.sum(weights * jnp.expm1(exponent)))
    regular = jnp.where(jnp.isinf(alpha) | jnp.any(jnp.isposinf(G)), jnp.inf, regular)

    at_zero = jnp.where(jnp.any(lowered > alpha), jnp.inf, alpha)
    at_centre = jnp.sum(weights * jnp.where(jnp.isneginf(G), 0, G)) + infinite_slope(shift, is_infinite)
    at_infinity = jnp.where((shift == 0) & (alpha == -jnp.inf), at_centre, jnp.inf)
    value = jnp.select([beta == 0, is_infinite], [at_zero, at_infinity], regular)
    return nan_unless(~jnp.any(jnp.isnan(G)) & ~jnp.isnan(alpha), value)


def _is_on_boundary(family: Family, cells: Cells) -> Array:
    """Return the mask of the cells whose nominal mean is on the boundary of the family's means."""
    _, interior = family.natural_inside(jax.lax.stop_gradient(cells.mean))
    return ~interior


def _has_one_y(family: Family, cells: Cells, ball: ConditionalBall) -> Array:
    """Return the mask of the cells whose nominal law is a point mass, so that their cumulant is 0 for every u."""
    if isinstance(ball, SimplexBall):
        return jnp.count_nonzero(ball.masses, axis=0) == 1
    return _is_on_boundary(family, cells)


def _rounding_of_u(family: Family, cells: Cells, w: Array, natural: Array) -> Array:
    """Return how far rounding may have moved u = b - link(offset + x w), shape (C, K)."""
    predictor = family.predictor_at(natural)
    offset = jnp.zeros_like(predictor) if cells.offset is None else cells.offset
    # Where the terms of x w nearly cancel, it is found in higher precision. It then errs as its largest entry does.
    largest_product = jnp.max(weigh(cells.p > 0, jnp.abs(predictor - offset)))
    terms = jnp.minimum(jnp.abs(cells.x) @ jnp.abs(w), largest_product) + jnp.abs(offset)
    size = jnp.abs(family.times_link_slope(predictor, terms)) + jnp.abs(natural)
    return _ROUNDING_OF_U_ULPS * machine_eps(w) * jnp.where(jnp.isfinite(size), size, 0)


def _rounding_of_G(family: Family, cells: Cells, natural: Array, u_error: Array, premium: Array) -> Array:
    """Return how far rounding may have moved G, shape (C,). It is 0 where G is not finite."""
    means = jnp.abs(family.mean(natural)) + jnp.abs(cells.mean)
    terms = jnp.abs(family.psi(natural)) + family.inner(means, jnp.abs(natural)) + premium
    if cells.loss_offset is not None:
        terms += jnp.abs(cells.loss_offset)
    error = _ROUNDING_OF_G_ULPS * machine_eps(natural) * terms + family.inner(means, u_error)
    return jnp.where(jnp.isfinite(error), error, 0)
