"""The first paper's bounds and limit laws, as functions that work under `jit` and `vmap`."""

from drmle_jax.theory.bounds import divergence_bound, gap_bounds, reweighting_bound
from drmle_jax.theory.coverage import LimitLaw, coverage_radii, limit_law
from drmle_jax.theory.curvature import curvature, curvature_over_box
from drmle_jax.theory.normal_limit import Asymptotics, asymptotics, wald_interval
from drmle_jax.theory.surrogate import SurrogateFit, minimise_surrogate, surrogate

__all__ = [
    "Asymptotics",
    "LimitLaw",
    "SurrogateFit",
    "asymptotics",
    "coverage_radii",
    "curvature",
    "curvature_over_box",
    "divergence_bound",
    "gap_bounds",
    "limit_law",
    "minimise_surrogate",
    "reweighting_bound",
    "surrogate",
    "wald_interval",
]
