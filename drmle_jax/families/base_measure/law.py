"""One law on finitely many points, with masses proportional to exp(log weight + <theta, T>), in forms that keep digits.

Everything is measured from the law's mode. So no exponential overflows, a large constant in T costs few digits, and a
mean that nears a point of the support keeps its distance from it. Each formula holds whichever point is taken for the
mode, so its derivatives are right too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from drmle_jax.numerics.arrays import weigh
from drmle_jax.numerics.stable import mass_divergence

# Arbitrary: the plain formula for a divergence loses few digits above this value.
_LARGE_DIVERGENCE = 1


class DiscreteLaw(NamedTuple):
    """The law at one theta, on M points.

    Attributes:
        mode, mode_log_weight: T at the likeliest point, shape (K,), and that point's log weight.
        offsets, relative_log_weight: each point's T and log weight less the mode's, shapes (M, K) and (M,).
        log_masses: the log of each point's probability, shape (M,).
        log_total: minus the log of the mode's probability.
    """

    mode: Array
    mode_log_weight: Array
    offsets: Array
    relative_log_weight: Array
    log_masses: Array
    log_total: Array

    @staticmethod
    def of(values: Array, log_weight: Array, theta: Array) -> "DiscreteLaw":
        """Return the law on points whose T are `values`, shape (M, K), at theta, shape (K,)."""
        index = jnp.argmax(log_weight + project(values - values[:1], theta))
        offsets = values - values[index][None]
        relative_log_weight = log_weight - log_weight[index]
        logits = relative_log_weight + project(offsets, theta)
        is_mode = jnp.arange(len(values)) == index
        # Rounding in the search for the mode may leave a logit above 0, if theta is huge.
        top = jax.lax.stop_gradient(jnp.max(logits))
        log_total = top + jnp.log1p(jnp.expm1(-top) + jnp.sum(jnp.where(is_mode, 0, jnp.exp(logits - top))))
        return DiscreteLaw(
            mode=values[index],
            mode_log_weight=log_weight[index],
            offsets=offsets,
            relative_log_weight=relative_log_weight,
            log_masses=logits - log_total,
            log_total=log_total,
        )

    @property
    def masses(self) -> Array:
        """The probabilities, shape (M,)."""
        return jnp.exp(self.log_masses)

    @property
    def mean(self) -> Array:
        """E[T], shape (K,)."""
        return self.mode + self.expect(self.offsets)

    @property
    def deviations(self) -> Array:
        """T - E[T] at each point, shape (M, K)."""
        return self.offsets - self.expect(self.offsets)[None]

    def expect(self, values: Array) -> Array:
        """Return the expectation of a quantity that has these values at the points, shape (M, ...)."""
        return jnp.sum(weigh(self.masses, values), axis=0)

    def loss(self, theta: Array, mean: Array | int, log_scale: Array | int = 0) -> Array:
        """Return Psi(theta) - <mean, theta> at the law's own theta, with `log_scale` added to every log weight."""
        log_weight = self.mode_log_weight + jnp.asarray(log_scale, theta.dtype)
        return log_weight + self.log_total + jnp.sum(theta * (self.mode - mean))

    def divergence_to(self, theta: Array, step: Array) -> Array:
        """Return the KL divergence from this law to that at `theta`, which is this law's own plus `step`.

        It is log E exp(c), with c = <step, T - E[T]>. Since E[c] = 0, a small one is log1p E[exp(c) - 1 - c], in which
        no term is negative.
        """
        # This is log_masses + c, written so that nothing cancels if the law's own theta is huge.
        constant = self.log_total + jnp.sum(step * self.expect(self.offsets))
        log_terms = self.relative_log_weight + project(self.offsets, theta) - constant
        plain = jax.nn.logsumexp(log_terms)
        bounded_terms = jnp.exp(jnp.minimum(log_terms, _LARGE_DIVERGENCE))
        remainders = mass_divergence(self.masses, bounded_terms, log_ratio=project(self.deviations, step))
        is_small = plain < _LARGE_DIVERGENCE
        return jnp.where(is_small, jnp.log1p(jnp.where(is_small, jnp.sum(remainders), 0)), plain)


def project(vectors: Array, direction: Array) -> Array:
    """Return the inner product of each of M vectors, shape (M, K), with a direction, shape (K,)."""
    return jnp.sum((vectors * direction[None]).reshape(len(vectors), -1), axis=1)
