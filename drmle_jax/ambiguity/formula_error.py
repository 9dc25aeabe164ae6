"""How far the noise in a user's formula for Psi can move each cell's worst loss.

The loss t = Psi(lambda) + <mean, u> has the error of Psi at lambda, and that of the worst mean, which is found in
`worst_mean_error.py`.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, IntervalBall, SmoothBall
from drmle_jax.ambiguity.worst_mean_error import Centres, TiltedMean
from drmle_jax.families import Family
from drmle_jax.families.custom import FromLogPartition
from drmle_jax.families.custom.noise import Noise, measure_noise
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import machine_eps
from drmle_jax.status import Status, first_fault

# Arbitrary: where no gap is reported, a result must keep this share of the dtype's digits.
_LEAST_SHARE_OF_DIGITS = 0.6


def is_accurate(error: Array, size: Array) -> Array:
    """Return whether a result of this size is good enough to be given with no word of its error."""
    return jnp.isfinite(error) & (error <= machine_eps(error) ** _LEAST_SHARE_OF_DIGITS * size)


def is_sound_at(family: FromLogPartition, mean: Array) -> Array:
    """Return whether the formula has the digits of each mean's theta and covariance. The boundary needs none."""
    family, mean = jax.lax.stop_gradient((family, mean))
    natural, interior = family.natural_inside(mean)
    size = jnp.abs(mean) + jnp.sqrt(family.entries_on_diagonal(family.covariance(natural)))
    has_digits = family.total(is_accurate(measure_noise(family, natural).mean, size), jnp.all)
    return jnp.where(interior, has_digits, ~jnp.isnan(family.phi_given(mean, natural, interior) + family.total(mean)))


def formula_status(family: Family, cells: Cells, ball: ConditionalBall, natural: Array, gamma: Array) -> Array:
    """Return UNSTABLE_PSI unless each cell's `formula_error` is small beside its loss's terms, and otherwise VALID."""
    errors = formula_error(family, cells, ball, natural, gamma)
    if errors is None:
        return first_fault()
    sizes = jnp.abs(family.psi(natural)) + family.inner(jnp.abs(cells.mean), jnp.abs(natural))
    sizes = jax.lax.stop_gradient(jnp.maximum(sizes, jnp.sum(cells.p * sizes)))
    return first_fault((jnp.any((errors > 0) & ~is_accurate(errors, sizes)), Status.UNSTABLE_PSI))


def formula_error(family: Family, cells: Cells, ball: ConditionalBall, natural: Array, gamma: Array) -> Array | None:
    """Return the error in each cell's worst loss, shape (C,), which may be infinite; or None for a built-in family.

    `natural` is the model's lambda, and `gamma` has the multipliers of its worst case.
    """
    if not isinstance(family, FromLogPartition):
        return None
    family, cells, ball, natural, gamma = jax.lax.stop_gradient((family, cells, ball, natural, gamma))
    u = cells.u(natural)
    models = [natural] if cells.baseline is None else [natural, cells.baseline]
    if isinstance(ball, IntervalBall) and ball.errors is not None:
        at_model, *at_baseline = _noise_at_each(family, models)
        error = ball.errors.at(u)
        is_beyond_reach = ball.errors.beyond_reach
    else:
        tilt = TiltedMean(centres=_centres_of(family, ball), u=u, gamma=gamma)
        points = [tilt.centres.natural, tilt.worst_natural, *models]
        at_centre, at_worst, at_model, *at_baseline = _noise_at_each(family, points)
        error = tilt.error(family, at_centre, at_worst)
        is_beyond_reach = tilt.centres.beyond_reach(family)

    # The certificate also relies on the model's mean.
    error += family.inner(at_model.mean, jnp.abs(u))
    if cells.baseline is None:
        error += at_model.psi
    else:
        _, is_plain = family.kl_and_whether_plain(jnp.zeros_like(gamma), cells.baseline, natural, -u)
        error += jnp.where(is_plain, at_model.psi + at_baseline[0].psi, 0)
        error += family.inner(at_baseline[0].mean, jnp.abs(u))

    # A model outside the domain is a fault of its own, unless it was led there by a mean beyond the formula's reach.
    has_model = jnp.all(jnp.isfinite(family.psi(natural)))
    error = jnp.where(has_model, jnp.where(jnp.isnan(error), jnp.inf, error), 0)
    error = jnp.where(is_beyond_reach & ((ball.rho > 0) | ~has_model), jnp.inf, error)
    return jnp.where(cells.p > 0, error, 0)


def _noise_at_each(family: FromLogPartition, points: list[Array]) -> list[Noise]:
    """Return the noise at each array of thetas. It is measured in one call, which is quicker to compile."""
    noise = measure_noise(family, jnp.stack(points))
    return list(map(Noise, noise.psi, noise.mean))


def _centres_of(family: FromLogPartition, ball: ConditionalBall) -> Centres:
    if isinstance(ball, SmoothBall):
        return Centres(mean=ball.mean, rho=ball.rho, natural=ball.natural, interior=ball.interior)
    assert isinstance(ball, IntervalBall)
    natural, interior = family.natural_inside(ball.mean)
    return Centres(mean=ball.mean, rho=ball.rho, natural=natural, interior=interior)
