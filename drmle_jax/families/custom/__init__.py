"""Families that users define by a formula for Psi."""

from drmle_jax.families.custom.constructor import from_log_partition
from drmle_jax.families.custom.log_partition import FromLogPartition
from drmle_jax.families.custom.scalar import CustomScalar
from drmle_jax.families.custom.vector import CustomVector

__all__ = ["CustomScalar", "CustomVector", "FromLogPartition", "from_log_partition"]
