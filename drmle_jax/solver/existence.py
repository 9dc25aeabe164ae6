"""Whether a fit is held in place by more than rounding, for a family that does not know the faces of its boundary.

Such a family shows separation only in the certificate's Newton step, which then takes a mean off the boundary. But a
model that has run on until its means are within rounding of the data's has no gradient left, and no step. So the
direction in which rounding holds the fit least is probed, just far enough that the Hessian promises a change in the
risk's slope that is clear of rounding. Around a minimiser that is a very short way, and the promise holds. Along a
direction of recession the curvature is itself rounding, or dies away within the probe.
"""

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import machine_eps, select, weigh
from drmle_jax.numerics.cell_matrices import written_out
from drmle_jax.numerics.linalg import transpose_apply
from drmle_jax.numerics.normal_matrix import Factored, PenaltyHessian, factorise_normal
from drmle_jax.solver.interior_point.kkt import Iterate, KKTConditions

# Arbitrary: the slope is to change by this many times its rounding.
_PROBE_ULPS = 32
# Arbitrary: the change may be off by this share. In an exponential tail, that is a probe of length about 1.
_MOST_MISMATCH = 1 / 3


def is_held_in_place(conditions: KKTConditions, point: Iterate, eta: Array, q: Array) -> Array:
    """Return whether the probe, to both sides of the predictor eta, finds the curvature that the Hessian promises.

    The cells have the weights q, shape (C,).
    """
    family = conditions.family
    x = conditions.cells.x
    eta = select(q > 0, eta, jnp.broadcast_to(family.centre(eta.dtype), eta.shape))
    mean = family.mean(eta)
    covariance = written_out(family.cell_covariance(eta))
    penalty = None if conditions.regulariser is None else conditions.regulariser.curvature(point.y)
    factor = factorise_normal(conditions.prepared_x, weigh(q, covariance), penalty)

    # A mean is rounded itself, and follows the rounding of eta.
    mean_size = weigh(q, jnp.abs(mean) + family.times(jnp.abs(covariance), jnp.abs(eta)))
    gradient_size = transpose_apply(jnp.abs(x), mean_size)
    deviation = weigh(q, jnp.sqrt(jnp.abs(family.entries_on_diagonal(covariance))))
    least_size = jnp.finfo(eta.dtype).tiny ** 0.25
    dv, curvature = _loosest_direction(factor, gradient_size + transpose_apply(jnp.abs(x), deviation + least_size))
    d_eta = conditions.prepared_x.apply(dv)
    length = _PROBE_ULPS * machine_eps(eta) * jnp.sum(gradient_size * jnp.abs(dv)) / curvature

    def curvature_found(length: Array) -> Array:
        return jnp.sum(weigh(q, (family.mean(eta + length * d_eta) - mean) * d_eta)) / length

    found = jax.vmap(curvature_found)(jnp.stack([-length, length]))
    if penalty is not None:
        found += _quadratic_form(penalty, dv)
    nothing_moves = jnp.all(d_eta == 0)
    return nothing_moves | jnp.all(jnp.abs(found - curvature) <= _MOST_MISMATCH * curvature)


def _loosest_direction(factor: Factored, sizes: Array) -> tuple[Array, Array]:
    """Return about the furthest that a gradient with entries of these sizes moves v, and the curvature that way.

    This is Hager's estimate of a norm of the inverse. It starts from signs that have no pattern.
    """
    dv = factor.solve(sizes * jnp.cos(jnp.arange(sizes.size, dtype=sizes.dtype)).reshape(sizes.shape))
    gradient = sizes * jnp.sign(dv)
    dv = factor.solve(gradient)
    return dv, jnp.sum(gradient * dv)


def _quadratic_form(penalty: PenaltyHessian, dv: Array) -> Array:
    """Return dv' P dv."""
    on_leading = dv.ravel()[: len(penalty.leading)]
    form = jnp.sum(on_leading[:, None] * penalty.leading * on_leading[None, :])
    if penalty.others is None:
        return form
    on_others = dv[len(dv) - len(penalty.others) :]
    return form + jnp.sum(on_others[:, :, None] * penalty.others * on_others[:, None, :])
