"""Products over the axis of T, which a scalar family lacks."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array


class StatisticAlgebra(abc.ABC):
    """Vectors have shape (..., K) and matrices (..., K, K). For a scalar family both are plain numbers, (...)."""

    @property
    @abc.abstractmethod
    def shape_of_statistic(self) -> tuple[int, ...]:
        """The shape of T(y)."""

    def total(self, values: Array, reduce: Callable[..., Array] = jnp.sum) -> Array:
        """The sum of each vector, or another reduction."""
        return reduce(values, axis=-1) if self.shape_of_statistic else values

    def inner(self, a: Array, b: Array) -> Array:
        """<a, b>."""
        return self.total(a * b)

    def outer(self, a: Array, b: Array) -> Array:
        """a b'."""
        return a[..., :, None] * b[..., None, :] if self.shape_of_statistic else a * b

    def times(self, matrix: Array, vector: Array) -> Array:
        """matrix vector."""
        return self.inner(matrix, vector[..., None, :] if self.shape_of_statistic else vector)

    def quadratic(self, matrix: Array, vector: Array) -> Array:
        """vector' matrix vector."""
        return self.inner(vector, self.times(matrix, vector))

    def diagonal(self, entries: Array) -> Array:
        """The diagonal matrix with these entries."""
        if not self.shape_of_statistic:
            return entries
        return entries[..., None] * jnp.eye(entries.shape[-1], dtype=entries.dtype)
