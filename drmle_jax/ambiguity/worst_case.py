"""The worst law for a given model.

The worst case splits into two steps (Proposition 3.1). First each cell finds its worst mean, within its conditional
ball, and with it a worst expected loss t_c. Then the weights tilt towards the large t_c, within the marginal ball.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.ambiguity.conditional import ConditionalBall, balls_of_cells
from drmle_jax.ambiguity.formula_error import formula_status
from drmle_jax.ambiguity.marginal import MarginalCentre, MarginalRadius, as_single_radii, centre_of_cells, clean_rho
from drmle_jax.ambiguity.tilt import tilt
from drmle_jax.ambiguity.zero_radii import varies_among_groups, varies_within_cells, zero_radius_slopes
from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells, Nominal, as_single_nominal, clean, padded_family
from drmle_jax.numerics.arrays import nan_unless
from drmle_jax.numerics.slopes import nan_with_slopes_unless, spoil_slopes
from drmle_jax.runtime.compiling import program
from drmle_jax.runtime.conversion import with_shape
from drmle_jax.runtime.padding import Padding
from drmle_jax.runtime.tracing import is_traced
from drmle_jax.runtime.types import Numbers
from drmle_jax.status import Status, first_fault


class WorstCase(NamedTuple):
    """The worst law for a model, with the multipliers of Theorem 3.3.

    Attributes:
        value: the worst-case risk R.
        q: the worst cell weights, shape (C,).
        mean: the worst mean of T in each cell, shape (C, K).
        loss: the worst expected loss t_c in each cell, shape (C,).
        alpha: the multiplier of sum q = 1; -inf where beta is infinite.
        beta: the multiplier of eps: infinite at eps_min, and 0 once q sits on the worst cells alone.
        gamma: the multipliers of rho, shape (C,): infinite at rho = 0, and 0 where more radius adds nothing.
        status: a `Status` code. Unless it is VALID, which equals CONVERGED, the other fields are NaN.
    """

    value: Array
    q: Array
    mean: Array
    loss: Array
    alpha: Array
    beta: Array
    gamma: Array
    status: Array


jax.export.register_namedtuple_serialization(WorstCase, serialized_name="drmle_jax.WorstCase")


class Balls(NamedTuple):
    """The part of the ambiguity set that the nominal and rho settle, whatever eps and the model are.

    Attributes:
        conditional: each cell's ball of means.
        centre: the centre of the ball of weights, and eps_min.
        status: the first fault of the nominal and rho, or VALID.
    """

    conditional: ConditionalBall
    centre: MarginalCentre
    status: Array

    def shift(self, radius: MarginalRadius) -> tuple[Array, Array]:
        """Return eps - eps_min, and the first fault of the nominal, rho and `radius`."""
        shift, status = radius.as_shift(self.centre.eps_min)
        return shift, first_fault(self.status, status)


def find_balls(family: Family, cells: Cells, rho: Array) -> Balls:
    """Return the conditional balls, and the centre of the marginal one."""
    rho, status = clean_rho(cells, rho)
    conditional, ball_status = balls_of_cells(family, cells, rho)
    centre = centre_of_cells(cells, rho)
    return Balls(conditional=conditional, centre=centre, status=first_fault(status, ball_status))


def worst_law(
    family: Family, cells: Cells, balls: Balls, shift: Array, natural: Array, near_beta: Array | None = None
) -> WorstCase:
    """Return the worst case over a set that is known to be valid. The status reports only a fault of the model.

    The search for the weights starts from `near_beta`, if that is given.
    """
    mean, gamma = balls.conditional.worst(family, cells.u(natural))
    loss = cells.loss(family, natural, mean)
    tilted = tilt(balls.centre.log_p, cells.group_means(loss), shift, near_beta)
    q = cells.cell_weights(tilted.q)
    # An infinite beta is kept out of the product, where it would make every derivative NaN.
    is_finite = tilted.beta != jnp.inf
    alpha = tilted.a - tilted.beta - jnp.where(is_finite, tilted.beta, 0) * balls.centre.eps_min
    status = first_fault((~jnp.all(jnp.isfinite(loss), axis=0), Status.MODEL_OUTSIDE_DOMAIN))
    return WorstCase(
        value=tilted.value, q=q, mean=mean, loss=loss, alpha=alpha, beta=tilted.beta, gamma=gamma, status=status
    )


def worst_case(
    family: Family,
    nominal: Nominal,
    eps: Numbers | None = None,
    rho: Numbers | None = None,
    natural: Numbers | None = None,
    *,
    shift: Numbers | None = None,
) -> WorstCase:
    """Return the worst-case risk of any model, and the law that attains it (Propositions 3.1, 3.2, Theorem 4.5).

        R = max over q in Q of sum_c q_c t_c,    t_c = max over mu in S_c of Psi(lambda_c) - <mu, lambda_c>

    Every float field is differentiable in every input, so the value can be the loss of any training loop.

    Args:
        family: the exponential family.
        nominal: the centre of the set. Its x and offset are not used; its baseline, group and loss_offset are.
        eps: the radius of the whole law, a number.
        rho: the radius of each conditional law, a number or shape (C,).
        natural: the model's natural parameters lambda_c, shape (C, K), after any offset and link.
        shift: eps - min_eps(nominal, rho), in place of eps.
    """
    family, nominal = as_single_nominal(family, nominal, linear=False)
    natural = with_shape("natural", natural, nominal.mean.shape, nominal.p.dtype)
    radius, rho = as_single_radii(nominal, eps, rho, shift)

    inputs = (family, nominal, radius, rho, natural)
    padding = Padding.of(len(rho), inputs)
    nominal, rho, natural = padding.pad((nominal, rho, natural))
    worst = _worst_case(padded_family(family, padding), radius, nominal, rho, natural, is_traced(inputs))
    q, mean, loss, gamma = padding.cut((worst.q, worst.mean, worst.loss, worst.gamma))
    return worst._replace(q=q, mean=mean, loss=loss, gamma=gamma)


@program(static=("traced",), work=lambda nominal, **_: nominal.mean.size)
def _worst_case(
    family: Family, radius: MarginalRadius, nominal: Nominal, rho: Array, natural: Array, traced: bool
) -> WorstCase:
    inputs = (family, nominal, radius, rho, natural)
    cells = clean(family, nominal)
    balls = find_balls(family, cells, rho)
    shift, set_status = balls.shift(radius)
    natural = cells.fill_unused(family, natural)
    worst = worst_law(family, cells, balls, shift, natural)
    of_formula = formula_status(family, cells, balls.conditional, natural, worst.gamma)
    status = first_fault(set_status, (~jnp.all(jnp.isfinite(natural)), Status.NOT_FINITE), of_formula, worst.status)
    if not traced:
        # Nothing can ask for derivatives, and their marks would slow the first call.
        return nan_unless(status == Status.VALID, worst._replace(status=status))

    ball = balls.conditional
    slopes = zero_radius_slopes(
        family,
        cells,
        ball,
        radius,
        steep_cells=(ball.rho == 0) & varies_within_cells(family, ball, cells.u(natural)),
        steep_weights=(shift == 0) & varies_among_groups(cells, worst.loss),
        has_weight=worst.q > 0,
    )
    mean, loss, gamma = spoil_slopes((worst.mean, worst.loss, worst.gamma), slopes.each_cell)
    q, alpha, beta = spoil_slopes((worst.q, worst.alpha, worst.beta), slopes.all_cells)
    worst = WorstCase(
        value=worst.value + slopes.risk, q=q, mean=mean, loss=loss, alpha=alpha, beta=beta, gamma=gamma, status=status
    )

    return nan_with_slopes_unless(status == Status.VALID, worst, inputs)
