"""Theorem 3.3's dual for a scalar family, with alpha and gamma in closed form and its kinks rounded."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from drmle_jax.families import Family
from drmle_jax.nominal.cells import Cells
from drmle_jax.numerics.linalg import gram, transpose_apply, transpose_apply_each
from drmle_jax.numerics.reductions import add_up, largest, sums
from drmle_jax.numerics.stable import exp_remainder

_SAMPLE_PER_COLUMN, _LEAST_STRIDE = 200, 8


class Terms(NamedTuple):
    """In each cell: the predictor, the worst mean, g = grad Psi(lambda) - mu and the worst loss; all (C,)."""

    eta: Array
    mu: Array
    g: Array
    t: Array


class JointDual(NamedTuple):
    """A function of z = (w, log beta), which is `dual_objective` at the best alpha and gamma, plus a ridge:

        F = beta shift + beta log sum_c p_c exp(t_c / beta) + sum l2 w^2
        t_c = the loss at middle_c, + half_c |u_c|,    u = b - lambda

    Each ball is [lower, upper], or middle +- half, and `cells.p` is the centre of Q. Within `width` of 0, |u| gives
    way to the parabola that touches it. At a shift of 0, F is the limit sum p t, whatever z says of beta.
    """

    family: Family
    cells: Cells
    lower: Array
    upper: Array
    shift: Array
    l2: Array
    width: Array

    @property
    def half(self) -> Array:
        return (self.upper - self.lower) / 2

    @property
    def middle(self) -> Array:
        return self.lower + self.half

    def sample(self) -> "JointDual":
        """The terms of evenly spread cells, which keep their weights."""
        cells = self.cells._replace(status=None)
        per_cell = {"cells": cells, "lower": self.lower, "upper": self.upper}
        per_cell |= {"family": self.family} if self.family.cells else {}
        return self._replace(**jax.tree.map(lambda leaf: leaf[self.sample_rows], per_cell))

    @property
    def sample_rows(self) -> np.ndarray:
        """Multiples of the golden ratio, which fall in step with no period of the rows."""
        count, columns = self.cells.x.shape
        size = max(1, min(_SAMPLE_PER_COLUMN * columns, count // _LEAST_STRIDE))
        return np.unique((np.arange(size) * (5**0.5 - 1) / 2 % 1 * count).astype(np.int32))

    def normalised(self) -> "JointDual":
        return self._replace(cells=self.cells._replace(p=self.cells.p / add_up(self.cells.p)))

    def terms(self, w: Array) -> Terms:
        eta = self.cells.predictor(self.family, w)
        lam = self.family.natural_at(eta)
        side = jnp.clip(self.cells.u(lam) / self.width, -1, 1)
        mu = self.middle + self.half * side
        t = self.cells.loss(self.family, lam, mu) + self.half * self.width * (1 - side**2) / 2
        return Terms(eta, mu, self.family.mean(lam) - mu, t)

    def over_beta(self, z: Array) -> Array:
        """1 / beta."""
        return jnp.where(self.shift > 0, jnp.exp(-z[-1]), 0)

    def level(self, z: Array, t: Array) -> Array:
        """An a from which to measure t, so that sum p exp((t - a) / beta) neither overflows nor underflows near z."""
        p, k = self.cells.p, self.over_beta(z)
        top = largest(jnp.where(p > 0, t, -jnp.inf))
        mean, mass = sums(p * t, p * jnp.exp(jnp.minimum(t - top, 0) * k))
        return jnp.where((top - mean) * k > 1, top + jnp.log(mass) / k, mean)

    def tilted(self, z: Array, t: Array, a: Array) -> tuple[Array, Array, Array]:
        """F; the weights q; and their log ratio to p."""
        p, k = self.cells.p, self.over_beta(z)
        y = jnp.where(p > 0, (t - a) * k, 0)
        mean, excess = sums(p * (t - a), p * exp_remainder(y))
        log_mass = jnp.log1p(k * mean + excess)
        value = a + jnp.where(k > 0, (self.shift + log_mass) / k, mean) + jnp.sum(self.l2 * z[:-1] ** 2)
        return value, p * jnp.exp(y) * jnp.exp(-log_mass), y - log_mass

    def value_and_gradient(self, z: Array, a: Array) -> tuple[Array, Array]:
        """The slope in log beta is beta (shift - KL(q||p))."""
        at, k = self.terms(z[:-1]), self.over_beta(z)
        value, q, log_ratio = self.tilted(z, at.t, a)
        in_w = transpose_apply(self.cells.x, self.family.chain(at.eta, q * at.g)) + 2 * self.l2 * z[:-1]
        return value, jnp.append(in_w, jnp.where(k > 0, (self.shift - add_up(q * log_ratio)) / k, 0))

    def metric(self, z: Array, width: Array) -> Array:
        """F's Hessian in (w, beta), in the units of z, with each kink's curvature spread over a larger `width`."""
        family, x, at, k = self.family, self.cells.x, self.terms(z[:-1]), self.over_beta(z)
        _, q, log_ratio = self.tilted(z, at.t, self.level(z, at.t))
        near = jnp.abs(self.cells.u(family.natural_at(at.eta))) < width
        curvature = family.loss_curvature(at.eta, at.g) + jnp.where(near, self.half / width, 0) + k * at.g**2
        pull, centred = family.chain(at.eta, q * at.g), log_ratio - add_up(q * log_ratio)
        mean, mixed = transpose_apply_each(x, [pull, -pull * centred])
        in_w = gram(x, family.chain(at.eta, family.chain(at.eta, q * curvature)))
        in_w += jnp.diag(2 * self.l2) - k * mean[:, None] * mean[None, :]
        # Far from its optimum beta hardly moves q. The floor then holds its step to about 1.
        in_beta = jnp.where(k > 0, jnp.maximum(add_up(q * centred**2), self.shift) / k, 1)
        return jnp.block([[in_w, mixed[:, None]], [mixed[None, :], in_beta[None, None]]])
