"""Theorem 3.3's dual, as a smooth function of z = (w, log beta).

With alpha and each gamma at their best for z, `dual_objective` plus a ridge becomes

    F = beta shift + beta log sum_c p_c exp(t_c / beta) + w' ridge w

Here p is the centre of the marginal ball, and t_c is cell c's worst loss, whose kinks are rounded as `rounding.py`
says. At a shift of 0, F is the limit sum p t, whatever z says of beta. With groups the sum is over them, and
a group's t is the p-weighted mean of its cells'.

The minimum may also lie at beta = 0, or next to an end of the family's domain. F can have a barrier against each:

    barrier^2 / (4 shift beta) - barrier (the cells' average of the log of lambda's distance from the end)
"""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.arrays import expand, weigh
from drmle_jax.numerics.cell_matrices import CellMatrices, weigh_matrices
from drmle_jax.numerics.gram import gram
from drmle_jax.numerics.linalg import matmul, transpose_apply, transpose_apply_each
from drmle_jax.numerics.reductions import add_up, largest, sums
from drmle_jax.numerics.stable import expm1
from drmle_jax.solver.dual.rounding import RoundedBalls

_Balls = TypeVar("_Balls", bound=RoundedBalls, covariant=True)


class CellTerms(NamedTuple):
    """What a model gives in each cell.

    Attributes:
        eta: the predictor, shape (C, K).
        mu: the worst mean, shape (C, K). Within a rounded kink it lies inside the ball.
        g: grad Psi(lambda) - mu, the slope of t in lambda, shape (C, K).
        t: the worst loss, shape (C,).
        kink_curvature: what the ball adds to the curvature of t in lambda, a matrix for each cell.
    """

    eta: Array
    mu: Array
    g: Array
    t: Array
    kink_curvature: CellMatrices


class _Reweighting(NamedTuple):
    """F's first two terms, the weights q that are proportional to p exp(t / beta), and log(q / p), for each group."""

    risk: Array
    q: Array
    log_ratio: Array


class _DomainBarrier(NamedTuple):
    """The barrier's value, and its first and second derivatives in each entry of lambda, shape (C, K)."""

    value: Array
    slope: Array
    curvature: Array


def centred(cells: Cells, weights: Array) -> Cells:
    """Return the cells with these `weights` (G,) in place of their groups' own. The shares within each are kept."""
    groups = None if cells.groups is None else cells.groups._replace(p=weights)
    return cells._replace(p=cells.cell_weights(weights), groups=groups)


class JointDual(NamedTuple, Generic[_Balls]):
    """The function F.

    Attributes:
        family: the exponential family.
        cells: the nominal, `centred` on the marginal ball. Its x fixes the coordinates of w.
        balls: the conditional balls.
        shift: the radius of the marginal ball.
        ridge: the matrix of the penalty, shape (d K, d K).
        barrier: the weight of the barriers, in units of the loss, or None if F has none.
    """

    family: Family
    cells: Cells
    balls: _Balls
    shift: Array
    ridge: Array
    barrier: Array | None = None

    def w_of(self, z: Array) -> Array:
        """Return the coefficients in z, shape (d, K)."""
        return z[:-1].reshape(-1, *self.family.shape_of_statistic)

    def inverse_beta(self, z: Array) -> Array:
        """Return 1 / beta, which is 0 at a shift of 0. The formulas below call it k."""
        log_beta = z[-1]
        return jnp.where(self.shift > 0, jnp.exp(-log_beta), 0)

    def terms(self, w: Array) -> CellTerms:
        """Return each cell's worst loss at w, and what goes with it."""
        eta = self.cells.predictor(self.family, w)
        lam = self.family.natural_at(eta)
        mu, rise, curvature = self.balls.worst(self.family, self.cells.u(lam))
        t = self.cells.loss(self.family, lam, mu) + rise
        return CellTerms(eta=eta, mu=mu, g=self.family.mean(lam) - mu, t=t, kink_curvature=curvature)

    def penalty(self, w: Array) -> Array:
        return matmul(w.ravel(), matmul(self.ridge, w.ravel()))

    def reference_loss(self, z: Array, t: Array) -> Array:
        """Return an a for which sum p exp((t - a) / beta) neither overflows nor underflows near z.

        F does not depend on a. It is the a that makes the sum 1, or the mean of t if no t is more than beta above that.
        """
        return self._level(z, self.cells.group_means(t))

    def _level(self, z: Array, t: Array) -> Array:
        """Return the `reference_loss`, given each group's t."""
        p = self.cells.group_p
        k = self.inverse_beta(z)
        top = largest(jnp.where(p > 0, t, -jnp.inf))
        mean, mass = sums(p * t, p * jnp.exp(jnp.minimum(t - top, 0) * k))
        return jnp.where((top - mean) * k > 1, top + jnp.log(mass) / k, mean)

    def value_and_gradient(self, z: Array, a: Array | None = None) -> tuple[Array, Array]:
        """Return F and its gradient in z. The `reference_loss` a of a nearby point saves two passes over the cells."""
        w = self.w_of(z)
        k = self.inverse_beta(z)
        terms = self.terms(w)
        risk, q, log_ratio = self._reweighting(z, terms.t, a)
        for_beta = self._barrier_for_beta(k)
        value = risk + self.penalty(w) + for_beta
        in_w = self.gradient_in_w(w, terms, self.cells.cell_weights(q))
        in_log_beta = jnp.where(k > 0, (self.shift - add_up(q * log_ratio)) / k, 0) - for_beta
        for end in self._barriers_for_domain(terms.eta):
            value += end.value
            in_w += transpose_apply(self.cells.x, end.slope)
        return value, jnp.append(in_w, in_log_beta)

    def gradient_in_w(self, w: Array, terms: CellTerms, q: Array) -> Array:
        """Return the gradient of sum q t + the penalty, for fixed weights q (C,)."""
        of_risk = transpose_apply(self.cells.x, self.family.times_link_slope(terms.eta, weigh(q, terms.g)))
        return of_risk + 2 * matmul(self.ridge, w.ravel()).reshape(w.shape)

    def gram_in_w(self, eta: Array, curvatures: CellMatrices) -> Array:
        """Return the matrix (d K, d K) in w that each cell's curvature in lambda gives, at the predictor eta."""
        return gram(self.cells.x, self.family.times_squared_link_slope(eta, curvatures))

    def hessian(self, z: Array, rows: np.ndarray | None = None) -> Array:
        """Return F's Hessian in (w, beta), in the units of z.

        With groups, a sample of `rows` may stand for the cells' own curvatures. The groups' terms need every cell.
        """
        family = self.family
        k = self.inverse_beta(z)
        terms = self.terms(self.w_of(z))
        eta, _, g, t, kink_curvature = terms
        _, q, log_ratio = self._reweighting(z, t, a=None)

        cell_q = self.cells.cell_weights(q)
        curvatures = weigh_matrices(cell_q, family.loss_curvature(eta, g) + kink_curvature)
        for end in self._barriers_for_domain(eta):
            curvatures += family.cell_diagonal(end.curvature)
        weighted_slopes = family.times_link_slope(eta, weigh(cell_q, g))
        centred_log_ratio = log_ratio - add_up(q * log_ratio)
        tilted_slopes = -weigh(self.cells.of_own_group(centred_log_ratio), weighted_slopes)
        products = transpose_apply_each(self.cells.x, [weighted_slopes, tilted_slopes])
        gradient, mixed = (product.ravel() for product in products)
        if rows is not None:
            curvatures = weigh_matrices(jnp.full_like(cell_q, 1 / add_up(cell_q[rows])), curvatures)
        # The weights follow the losses, which adds the covariance under q of the losses' gradients, over beta.
        in_w = self._gram_with_gradients(terms, curvatures, k * q, rows)
        in_w = in_w + 2 * self.ridge - k * gradient[:, None] * gradient[None, :]

        if self.barrier is not None:
            in_w += self._damping(terms, k, log_ratio, gradient)

        # Far from its optimum beta hardly moves q. The floor then holds the step in log beta to about 1.
        in_beta = add_up(q * centred_log_ratio**2) / k + 2 * self._barrier_for_beta(k)
        in_beta = jnp.where(k > 0, jnp.maximum(in_beta, self.shift / k), 1)
        return jnp.block([[in_w, mixed[:, None]], [mixed[None, :], in_beta[None, None]]])

    def _gram_with_gradients(
        self, terms: CellTerms, curvatures: CellMatrices, weights: Array, rows: np.ndarray | None = None
    ) -> Array:
        """Return `gram_in_w` over the `rows`, plus the sum of weight m m', where m is the gradient of a group's t."""
        family = self.family
        groups = self.cells.groups
        if groups is None:
            return self.gram_in_w(terms.eta, curvatures + weigh_matrices(weights, family.cell_outer(terms.g)))
        x = self.cells.x
        gradients = groups.average_products(x, family.times_link_slope(terms.eta, terms.g)).reshape(len(weights), -1)
        in_eta = family.times_squared_link_slope(terms.eta, curvatures)
        if rows is not None:
            x, in_eta = jax.tree.map(lambda leaf: leaf[rows], (x, in_eta))
        return gram(x, in_eta) + gram(gradients, weights)

    def _damping(self, terms: CellTerms, k: Array, log_ratio: Array, gradient: Array) -> Array:
        """Return a curvature (d K, d K) for the groups whose q has all but vanished.

        F's own Hessian is blind to them, and a step could lift their losses far above the rest. This is what a log
        barrier would give, on the `slack` by which each loss is below the others. It fades with the width.
        """
        assert self.barrier is not None
        family = self.family
        eta, _, g, _, kink_curvature = terms
        used = (self.cells.group_p > 0).astype(k.dtype)
        # The slack is in units of beta. Where it is below 1, F's own curvature takes over.
        slack = jnp.maximum(-log_ratio, 0)
        inverse_slack = k * slack / (1 + slack) ** 2
        weights = self.barrier * inverse_slack * used / add_up(used)
        own = weigh_matrices(self.cells.cell_weights(weights), family.loss_curvature(eta, g) + kink_curvature)
        squared = weights * inverse_slack
        pulling_slopes = family.times_link_slope(eta, weigh(self.cells.cell_weights(squared), g))
        pull = transpose_apply(self.cells.x, pulling_slopes).ravel()
        mixed = jnp.outer(pull - add_up(squared) * gradient / 2, gradient)
        return self._gram_with_gradients(terms, own, squared) - mixed - mixed.T

    def _reweighting(self, z: Array, cell_losses: Array, a: Array | None) -> _Reweighting:
        p = self.cells.group_p
        k = self.inverse_beta(z)
        t = self.cells.group_means(cell_losses)
        if a is None:
            a = self._level(z, t)
        exponent = jnp.where(p > 0, (t - a) * k, 0)
        # Summed as 1 + (exp(y) - 1), the mass keeps its digits when beta is large.
        mean_excess, excess_mass = sums(p * (t - a), p * expm1(exponent))
        log_mass = jnp.log1p(excess_mass)
        return _Reweighting(
            risk=a + jnp.where(k > 0, (self.shift + log_mass) / k, mean_excess),
            q=p * jnp.exp(exponent) * jnp.exp(-log_mass),
            log_ratio=exponent - log_mass,
        )

    def _barrier_for_beta(self, k: Array) -> Array | float:
        if self.barrier is None:
            return 0.0
        return jnp.where(k > 0, self.barrier * (self.barrier * k) / (4 * self.shift), 0)

    def _barriers_for_domain(self, eta: Array) -> list[_DomainBarrier]:
        """Return a barrier for each side on which the domain ends. Psi alone acts too late in a cell of small q."""
        if self.barrier is None or self.family.is_unconstrained:
            return []
        used = (self.cells.p > 0).astype(eta.dtype)
        cell_weights = expand(self.barrier * used / add_up(used), eta)
        barriers = []
        for sign, end in zip((1, -1), self.family.box, strict=True):
            is_finite = np.isfinite(end)
            if is_finite.any():
                weights = jnp.where(is_finite, cell_weights, 0)
                distance = jnp.where(is_finite, sign * (eta - jnp.asarray(end, eta.dtype)), 1)
                barrier = _DomainBarrier(
                    value=-jnp.sum(weights * jnp.log(distance)),
                    slope=-sign * weights / distance,
                    curvature=weights / distance**2,
                )
                barriers.append(barrier)
        return barriers
