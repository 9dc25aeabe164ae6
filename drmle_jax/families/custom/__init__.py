"""Families that users define by a formula for Psi."""

from drmle_jax.families.custom.constructor import from_log_partition
from drmle_jax.families.custom.log_partition import CustomScalar
from drmle_jax.families.custom.vector import CustomVector

__all__ = ["CustomScalar", "CustomVector", "from_log_partition"]
