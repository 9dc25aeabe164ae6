"""The search for the minimum (u, tau) of the dual in `expected_loss`, by a few passes over the outcomes and no sort.

For a given tau, the best u is that of a plain KL ball and the losses clipped at tau. With s = tau/u and
m = min(g/tau, 1), the law Q proportional to p_hat / (1 + s m) must then use up the rate:

    KL(p_hat, Q) = sum p_hat log(1 + s m) + log sum p_hat / (1 + s m) = r.

Newton's method solves that. The dual's slope in tau is eps less the mass of Q on the clipped outcomes, and jumps at
each g. So the outer search tries only those values, and keeps a bracket. It takes the one nearest to the secant's root,
or to the mean of those in the bracket while the secant gains little.

If the bracket empties, tau lies inside it. The clipped outcomes then have the mass eps under Q, and the others form a
plain KL ball with the rest of the rate. Nothing here has derivatives.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import rel_entr

from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.numerics.long_vectors import greatest_and_least, long_sums
from drmle_jax.numerics.roots import step_to_divergence
from drmle_jax.numerics.stable import log1p
from drmle_jax.runtime.loops import while_any

# Derived: the divergence grows about as s^2, or more slowly. A slope above this power's is rounding, and would stall.
_LARGEST_POWER = 4
# Arbitrary: the log of 1/u is at most this share of that of the largest float.
_SHARE_OF_EXPONENTS = 0.9


class DualMinimum(NamedTuple):
    """Where the dual is least.

    Attributes:
        below, above: the values of g on either side of tau. They are equal if tau is one. If `below` is 0, the whole
            mass can reach the top outcomes.
        log_u: the log of u. At r = 0 there is none, and this is a placeholder.
        u_is_zero: whether u only stands for 0.
    """

    below: Array
    above: Array
    log_u: Array
    u_is_zero: Array


class _TauBracket(NamedTuple):
    """The state of the search for tau.

    Attributes:
        below, above: tau is between these values of g.
        trial: the next value to try. It is not finite if there is none in the bracket.
        last_trial, last_excess: the last one, and the log of the clipped mass over eps there.
        u: the best u there.
    """

    below: Array
    above: Array
    trial: Array
    last_trial: Array
    last_excess: Array
    u: Array


def minimise_dual(p: Array, g: Array, r: Array, eps: Array) -> DualMinimum:
    """Return the minimum for masses p that sum to 1, and distances g from the top loss that are at most 1."""
    top_mass, other_mass = long_sums(jnp.where(g == 0, p, 0), jnp.where(g > 0, p, 0))
    reaches_top = (other_mass <= eps) | ((r > 0) & (_divergence_of_split(top_mass, other_mass, eps) <= r))
    r = rate_in_range(r)
    is_candidate = (p > 0) & (g > 0)
    greatest_g, least_g = greatest_and_least(g, is_candidate, is_candidate)
    least_u = _least_u(jnp.minimum(least_g, 1), top_mass, r)

    def nearest_inside(below: Array, above: Array, target: Array) -> Array:
        """Return the candidate in the bracket that is nearest to the target, or to their mean if that is outside."""
        is_inside = (p > 0) & (g > below) & (g < above)
        total, count = long_sums(jnp.where(is_inside, g, 0), is_inside.astype(g.dtype))
        target = jnp.where((target >= below) & (target <= above), target, total / count)
        lower, upper = greatest_and_least(g, is_inside & (g <= target), is_inside & (g > target))
        return jnp.where(target - lower <= upper - target, lower, upper)

    def is_unfinished(bracket: _TauBracket) -> Array:
        return jnp.isfinite(bracket.trial)

    def narrow(bracket: _TauBracket) -> _TauBracket:
        is_going = is_unfinished(bracket)
        tau = jnp.where(is_going, bracket.trial, 1)
        u = _best_u(p, g, tau, r, bracket.u, least_u, skip=~is_going)
        mass_beyond, mass_from = _clipped_masses(p, g, tau, r, u)
        below = jnp.where(is_going & ((mass_from > eps) | (eps == 0)), tau, bracket.below)
        above = jnp.where(is_going & ~(mass_beyond > eps), tau, bracket.above)

        excess = jnp.log((mass_beyond + mass_from) / (2 * eps))
        secant_root = tau - excess * (tau - bracket.last_trial) / (excess - bracket.last_excess)
        gains = jnp.abs(excess) < jnp.abs(bracket.last_excess) / 2
        trial = nearest_inside(below, above, jnp.where(gains, secant_root, jnp.nan))
        return _TauBracket(
            below=below,
            above=above,
            trial=jnp.where(is_going, trial, jnp.nan),
            last_trial=tau,
            last_excess=excess,
            u=jnp.where(is_going, u, bracket.u),
        )

    zero = jnp.zeros_like(r)
    # With eps = 0 nothing is clipped.
    first_trial = jnp.where(eps > 0, nearest_inside(zero, zero + jnp.inf, zero + jnp.nan), greatest_g)
    start = _TauBracket(
        below=zero,
        above=zero + jnp.inf,
        trial=jnp.where(reaches_top, jnp.nan, first_trial),
        last_trial=zero,
        last_excess=zero,
        u=jnp.where(reaches_top, 1, first_trial) / jnp.sqrt(jnp.where(r > 0, r, 1)),
    )
    end = while_any(is_unfinished, narrow, start)

    is_between = (r > 0) & (end.below > 0) & (end.below < end.above)
    is_kept = g <= end.below
    kept_mass, clipped_mass = long_sums(jnp.where(is_kept, p, 0), jnp.where(is_kept, 0, p))
    rest_of_rate = (r - _divergence_of_split(kept_mass, clipped_mass, eps)) / kept_mass
    u = _best_u(jnp.where(is_kept, p, 0) / kept_mass, g, end.below, rest_of_rate, end.u, least_u, skip=~is_between)
    log_u = jnp.log(jnp.where(is_between, u, end.u))
    # The floor changes the divergence by (least_u / u)^2 of itself, which below this u is more than rounding.
    u_is_zero = (r > 0) & (log_u < jnp.log(least_u / machine_eps(r) ** 0.5))
    return DualMinimum(below=end.below, above=end.above, log_u=log_u, u_is_zero=u_is_zero)


def rate_in_range(r: Array) -> Array:
    """Return r, or less if it would overflow. The ball is by then the whole simplex to within rounding."""
    return jnp.minimum(r, jnp.finfo(r.dtype).maxexp / 4)


def _least_u(least_g: Array, top_mass: Array, r: Array) -> Array:
    """Return a u that acts as 0. The less mass p_hat has on the top outcomes, the smaller the best u can be."""
    log_u = jnp.log(least_g) + jnp.log(jnp.where(top_mass > 0, top_mass, 1)) - r + jnp.log(machine_eps(r))
    return jnp.exp(jnp.maximum(log_u, -_SHARE_OF_EXPONENTS * jnp.log(jnp.finfo(r.dtype).max)))


def _divergence_of_split(kept_mass: Array, clipped_mass: Array, eps: Array) -> Array:
    """Return the least rate at which Q gives exactly the mass eps to the clipped outcomes."""
    return rel_entr(kept_mass, 1 - eps) + rel_entr(clipped_mass, eps)


def _best_u(p: Array, g: Array, tau: Array, r: Array, guess: Array, least_u: Array, skip: Array) -> Array:
    """Return the u at which Q uses up the rate r, or about `least_u` if there is none above that."""

    def divergence(inverse_u: Array) -> tuple[Array, Array]:
        x = inverse_u * jnp.minimum(g, tau)
        kept = 1 / (1 + x)
        lost = x * kept
        mean_log, mean_kept, mean_lost, mean_product = long_sums(p * log1p(x), p * kept, p * lost, p * kept * lost)
        log_mean_kept = jnp.where(mean_lost < 0.5, jnp.log1p(-mean_lost), jnp.log(mean_kept))
        # If the top outcome was never seen, the divergence may stay below r. This term then gives it a root.
        barrier = r * (inverse_u * least_u) ** 2
        value = mean_log + log_mean_kept + barrier
        slope = mean_lost - mean_product / mean_kept + 2 * barrier
        return value, jnp.minimum(slope, _LARGEST_POWER * value)

    return 1 / step_to_divergence(divergence, r, 1 / guess, skip)


def _clipped_masses(p: Array, g: Array, tau: Array, r: Array, u: Array) -> tuple[Array, Array]:
    """Return the masses under Q of the outcomes whose g is above tau, and of those whose g is at least tau."""
    mean_log, beyond, at_tau = long_sums(
        p * log1p(jnp.minimum(g, tau) / u), jnp.where(g > tau, p, 0), jnp.where(g == tau, p, 0)
    )
    ratio = jnp.where(r > 0, jnp.exp(mean_log - r - jnp.log1p(tau / u)), 1)
    return ratio * beyond, ratio * (beyond + at_tau)
