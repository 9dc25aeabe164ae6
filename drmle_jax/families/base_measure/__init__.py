"""Families that users define by a list of points and their weights."""

from drmle_jax.families.base_measure.constructor import from_base_measure
from drmle_jax.families.base_measure.family import DiscreteScalar, DiscreteVector

__all__ = ["DiscreteScalar", "DiscreteVector", "from_base_measure"]
