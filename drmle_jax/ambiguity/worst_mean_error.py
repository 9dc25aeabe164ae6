"""How far the noise in a user's formula for Psi can move a worst mean, and with it the term <mean, u> of a loss.

The worst mean is that of theta = th + u / gamma, where KL(theta||th) = rho. So that term has two sources of error: the
means at th and theta, times u; and that equation, times gamma. The two roots th and theta are judged by their
residuals, so a search that an overflow cut short shows as a large error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.families import ScalarFamily
from drmle_jax.families.custom import FromLogPartition
from drmle_jax.families.custom.noise import Noise, measure_noise
from drmle_jax.numerics.arrays import expand, machine_eps, select

# Derived: near an atom the mean decays exponentially in theta, and this many of its decay lengths hold 98% of the KL.
_DECAY_LENGTHS = 6


class Centres(NamedTuple):
    """The balls' means (C, K) and radii (C,), with the two results of `Family.natural_inside` for those means."""

    mean: Array
    rho: Array
    natural: Array
    interior: Array

    def beyond_reach(self, family: FromLogPartition) -> Array:
        """Return the cells for whose mean no theta was found, so that their ball has been taken for a point."""
        return jnp.isnan(family.phi_given(self.mean, self.natural, self.interior))


class TiltedMean(NamedTuple):
    """The worst law of each ball for u. If it is not tilted, its mean is the nominal's or an end of the range."""

    centres: Centres
    u: Array
    gamma: Array

    @property
    def is_tilted(self) -> Array:
        return self.centres.interior & (self.gamma != 0) & (self.gamma != jnp.inf)

    @property
    def step(self) -> Array:
        return select(self.is_tilted, self.u / expand(self.gamma, self.u), jnp.zeros_like(self.u))

    @property
    def worst_natural(self) -> Array:
        return self.centres.natural + self.step

    def error(self, family: FromLogPartition, at_centre: Noise, at_worst: Noise) -> Array:
        """Return the error in <worst mean, u>, shape (C,), given the noise at th and at `worst_natural`."""
        mean, rho, natural, _ = self.centres
        mean_error = jnp.abs(family.mean(natural) - mean) + at_centre.mean + at_worst.mean
        divergence, is_plain = family.kl_and_whether_plain(rho, self.worst_natural, natural, -self.step)
        radius_error = jnp.abs(divergence - rho) + jnp.where(is_plain, at_centre.psi + at_worst.psi, 0)
        return jnp.where(self.is_tilted, family.inner(mean_error, jnp.abs(self.u)) + self.gamma * radius_error, 0)


class EndErrors(NamedTuple):
    """The errors of a scalar family's intervals, each of shape (C,). They serve every model, since they scale with |u|.

    Attributes:
        lower, upper: the `TiltedMean.error` of each end, for |u| = 1.
        beyond_reach: as in `Centres`; or the formula has too few digits to tell whether the ball reaches an edge.
    """

    lower: Array
    upper: Array
    beyond_reach: Array

    @staticmethod
    def measure(family: FromLogPartition, mean: Array, rho: Array, unit_gammas: Array) -> "EndErrors":
        """Return the errors of the intervals whose lower and upper ends have these `unit_gammas`, shape (2, C)."""
        family, mean, rho, unit_gammas = jax.lax.stop_gradient((family, mean, rho, unit_gammas))
        natural, interior = family.natural_inside(mean)
        centres = Centres(mean=mean, rho=rho, natural=natural, interior=interior)
        signs = jnp.stack([-jnp.ones_like(mean), jnp.ones_like(mean)])
        ends = jax.vmap(lambda u, gamma: TiltedMean(centres=centres, u=u, gamma=gamma).worst_natural)(
            signs, unit_gammas
        )
        # The noise at all points is measured in one call, which is quicker to compile.
        noise = measure_noise(family, jnp.concatenate([natural[None], ends]))
        at_centre = Noise(psi=noise.psi[0], mean=noise.mean[0])
        at_ends = Noise(psi=noise.psi[1:], mean=noise.mean[1:])

        def error_of_end(u: Array, gamma: Array, at_end: Noise) -> Array:
            return TiltedMean(centres=centres, u=u, gamma=gamma).error(family, at_centre, at_end)

        lower, upper = jax.vmap(error_of_end)(signs, unit_gammas, at_ends)
        beyond_reach = centres.beyond_reach(family) | _is_falsely_saturated(family, centres, unit_gammas)
        return EndErrors(lower=lower, upper=upper, beyond_reach=beyond_reach)

    def at(self, u: Array) -> Array:
        """Return the error in <worst mean, u>, shape (C,)."""
        return jnp.where(u == 0, 0, jnp.abs(u) * jnp.where(u < 0, self.lower, self.upper))


def _is_falsely_saturated(family: FromLogPartition, centres: Centres, unit_gammas: Array) -> Array:
    """Return the cells (C,) whose ball was wrongly taken to reach an edge of the means.

    That was decided from Psi, which may have no digits near the edge. The divergence of a law on the way there comes
    from the derivatives of Psi, and must be within the radius.
    """
    assert isinstance(family, ScalarFamily)
    mean, rho, natural, interior = jax.tree.map(lambda field: jnp.stack([field, field]), centres)
    to_edge = family.mean_bounds(mean.dtype)[:, None] - mean
    step = _DECAY_LENGTHS * to_edge / family.covariance(natural)
    is_saturated = interior & (rho > 0) & (unit_gammas == 0) & jnp.isfinite(step)
    step = jnp.where(is_saturated, step, 0)
    divergence = family.kl(natural + step, natural, step=-step)
    is_too_far = jnp.isfinite(divergence) & (divergence > rho * (1 + machine_eps(rho) ** 0.5))
    return jnp.any(is_too_far, axis=0)
