"""Theorem 3.3's dual for a scalar family, as a smooth function of z = (w, log beta).

With alpha and gamma at their best, which have closed forms, `dual_objective` plus a ridge becomes

    F = beta shift + beta log sum_c p_c exp(t_c / beta) + sum l2 w^2
    t_c = (the loss at the mean middle_c) + half_length_c |u_c|,    u = b - lambda

Here p is the centre of the marginal ball, and cell c's ball of means is the interval middle_c +- half_length_c. The
kink of |u| is rounded as in Huber's loss: within `width` of 0, it gives way to the parabola that touches it there. At a
shift of 0, F is the limit sum p t, whatever z says of beta.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import ScalarFamily
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.linalg import gram, transpose_apply, transpose_apply_each
from drmle_jax.numerics.reductions import add_up, largest, sums
from drmle_jax.numerics.stable import exp_remainder
from drmle_jax.runtime.types import Tree

# Measured: from the Hessian of a sample with this many cells for each column, two to seven steps of BFGS were enough.
_SAMPLE_PER_COLUMN = 200
# Arbitrary: a sample is at least this many times smaller than the whole.
_LEAST_CELLS_PER_SAMPLED_CELL = 8


class CellTerms(NamedTuple):
    """What a model gives in each cell. All have shape (C,).

    Attributes:
        eta: the predictor.
        mu: the worst mean, which within a rounded kink lies between the ends of the ball.
        g: grad Psi(lambda) - mu, the slope of t in lambda.
        t: the worst loss.
    """

    eta: Array
    mu: Array
    g: Array
    t: Array


class _Reweighting(NamedTuple):
    """F, the weights q that are proportional to p exp(t / beta), and log(q / p)."""

    value: Array
    q: Array
    log_ratio: Array


def w_of(z: Array) -> Array:
    """Return the coefficients in z = (w, log beta)."""
    return z[:-1]


class JointDual(NamedTuple):
    """The function F.

    Attributes:
        family: the exponential family.
        cells: the nominal, with the user's own x, and with the centre of the marginal ball as p.
        lower, upper: the ends of each cell's ball of means, shape (C,).
        shift: the radius of the marginal ball.
        l2: the ridge weights, shape (d,).
        width: the half-width in u over which each kink is rounded.
    """

    family: ScalarFamily
    cells: Cells
    lower: Array
    upper: Array
    shift: Array
    l2: Array
    width: Array

    @property
    def half_length(self) -> Array:
        return (self.upper - self.lower) / 2

    @property
    def middle(self) -> Array:
        return self.lower + self.half_length

    def with_x(self, x: Array) -> "JointDual":
        return self._replace(cells=self.cells._replace(x=x))

    @property
    def sample_rows(self) -> np.ndarray:
        """The indices of evenly spread cells. As multiples of the golden ratio, they follow no period of the rows."""
        count, columns = self.cells.x.shape
        size = max(1, min(_SAMPLE_PER_COLUMN * columns, count // _LEAST_CELLS_PER_SAMPLED_CELL))
        fractions = np.arange(size) * (5**0.5 - 1) / 2 % 1
        return np.unique((fractions * count).astype(np.int32))

    def sample(self) -> "JointDual":
        """Return the dual of the `sample_rows` alone. They keep their weights, which then sum to less than 1."""
        rows = self.sample_rows

        def sampled(tree: Tree) -> Tree:
            return jax.tree.map(lambda leaf: leaf[rows], tree)

        cells = self.cells
        return self._replace(
            family=sampled(self.family) if self.family.has_per_cell_parameters else self.family,
            cells=cells._replace(
                x=cells.x[rows],
                p=cells.p[rows],
                mean=cells.mean[rows],
                offset=sampled(cells.offset),
                baseline=sampled(cells.baseline),
            ),
            lower=self.lower[rows],
            upper=self.upper[rows],
        )

    def normalised(self) -> "JointDual":
        """Return the dual with weights that sum to 1."""
        return self._replace(cells=self.cells._replace(p=self.cells.p / add_up(self.cells.p)))

    def terms(self, w: Array) -> CellTerms:
        """Return each cell's worst loss at w, and what goes with it."""
        eta = self.cells.predictor(self.family, w)
        lam = self.family.natural_at(eta)
        # This is the slope of the rounded |u|, and so the sign of u outside the kink.
        slope = jnp.clip(self.cells.u(lam) / self.width, -1, 1)
        mu = self.middle + self.half_length * slope
        t = self.cells.loss(self.family, lam, mu) + self.half_length * self.width * (1 - slope**2) / 2
        return CellTerms(eta=eta, mu=mu, g=self.family.mean(lam) - mu, t=t)

    def distance_from_baseline(self, w: Array) -> Array:
        """Return the root mean square of u, or 1 if that is 0."""
        u = self.cells.u(self.cells.natural(self.family, w))
        mean_square = add_up(self.cells.p * u**2)
        return jnp.where(mean_square > 0, jnp.sqrt(mean_square), 1)

    def inverse_beta(self, z: Array) -> Array:
        """Return 1 / beta, which is 0 at a shift of 0. The formulas below call it k."""
        log_beta = z[-1]
        return jnp.where(self.shift > 0, jnp.exp(-log_beta), 0)

    def reference_loss(self, z: Array, t: Array) -> Array:
        """Return an a for which sum p exp((t - a) / beta) neither overflows nor underflows near z.

        F does not depend on a. It is the a that makes the sum 1, or the mean of t if no t is more than beta above that.
        """
        p = self.cells.p
        k = self.inverse_beta(z)
        top = largest(jnp.where(p > 0, t, -jnp.inf))
        mean, mass = sums(p * t, p * jnp.exp(jnp.minimum(t - top, 0) * k))
        return jnp.where((top - mean) * k > 1, top + jnp.log(mass) / k, mean)

    def value_and_gradient(self, z: Array, a: Array) -> tuple[Array, Array]:
        """Return F and its gradient in z, given a `reference_loss`. The slope in beta is shift - KL(q||p)."""
        w = w_of(z)
        k = self.inverse_beta(z)
        terms = self.terms(w)
        value, q, log_ratio = self._reweighting(z, terms.t, a)
        in_log_beta = jnp.where(k > 0, (self.shift - add_up(q * log_ratio)) / k, 0)
        return value, jnp.append(self.gradient_in_w(w, terms, q), in_log_beta)

    def gradient_in_w(self, w: Array, terms: CellTerms, q: Array) -> Array:
        """Return the gradient of sum q t + sum l2 w^2, for fixed weights q."""
        return transpose_apply(self.cells.x, self.family.times_link_slope(terms.eta, q * terms.g)) + 2 * self.l2 * w

    def gram_in_w(self, eta: Array, curvatures: Array) -> Array:
        """Return the matrix (d, d) in w that second derivatives (C,) in lambda give, at the predictor eta."""
        return gram(self.cells.x, self.family.times_link_slope(eta, self.family.times_link_slope(eta, curvatures)))

    def hessian(self, z: Array, kink_width: Array) -> Array:
        """Return F's Hessian in (w, beta), in the units of z, with each kink's curvature spread over `kink_width`."""
        family = self.family
        k = self.inverse_beta(z)
        eta, _, g, t = self.terms(w_of(z))
        _, q, log_ratio = self._reweighting(z, t, self.reference_loss(z, t))

        near_kink = jnp.abs(self.cells.u(family.natural_at(eta))) < kink_width
        kink_curvature = jnp.where(near_kink, self.half_length / kink_width, 0)
        # The weights follow the losses, which adds the covariance under q of the cells' gradients, over beta.
        curvature = family.loss_curvature(eta, g) + kink_curvature + k * g**2
        weighted_slopes = family.times_link_slope(eta, q * g)
        centred_log_ratio = log_ratio - add_up(q * log_ratio)
        gradient, mixed = transpose_apply_each(self.cells.x, [weighted_slopes, -weighted_slopes * centred_log_ratio])
        in_w = self.gram_in_w(eta, q * curvature)
        in_w += jnp.diag(2 * self.l2) - k * gradient[:, None] * gradient[None, :]

        # Far from its optimum beta hardly moves q. The floor then holds the step in log beta to about 1.
        in_beta = jnp.where(k > 0, jnp.maximum(add_up(q * centred_log_ratio**2), self.shift) / k, 1)
        return jnp.block([[in_w, mixed[:, None]], [mixed[None, :], in_beta[None, None]]])

    def _reweighting(self, z: Array, t: Array, a: Array) -> _Reweighting:
        p = self.cells.p
        k = self.inverse_beta(z)
        exponent = jnp.where(p > 0, (t - a) * k, 0)
        # Summed as 1 + y + (exp(y) - 1 - y), the mass keeps its digits when beta is large.
        mean_excess, remainder = sums(p * (t - a), p * exp_remainder(exponent))
        log_mass = jnp.log1p(k * mean_excess + remainder)
        risk = a + jnp.where(k > 0, (self.shift + log_mass) / k, mean_excess)
        return _Reweighting(
            value=risk + jnp.sum(self.l2 * w_of(z) ** 2),
            q=p * jnp.exp(exponent) * jnp.exp(-log_mass),
            log_ratio=exponent - log_mass,
        )
