"""Distributionally robust maximum likelihood for exponential families, in JAX."""

from drmle_jax import consistency, families, kltv, outliers, theory
from drmle_jax.ambiguity.dual_objective import dual_objective
from drmle_jax.ambiguity.marginal import min_eps
from drmle_jax.ambiguity.robust_mean import robust_mean
from drmle_jax.ambiguity.worst_case import WorstCase, worst_case
from drmle_jax.batching.score import score
from drmle_jax.batching.sweep import sweep
from drmle_jax.fitting.collapse import collapse_radius, collapse_shift
from drmle_jax.fitting.mle import mle_nominal
from drmle_jax.fitting.train import Trained, train
from drmle_jax.nominal.cells import Nominal
from drmle_jax.nominal.empirical import empirical_nominal
from drmle_jax.solver.result import Fit, Method
from drmle_jax.solver.solve import solve
from drmle_jax.status import Status

__all__ = [
    "Fit",
    "Method",
    "Nominal",
    "Status",
    "Trained",
    "WorstCase",
    "collapse_radius",
    "collapse_shift",
    "consistency",
    "dual_objective",
    "empirical_nominal",
    "families",
    "kltv",
    "min_eps",
    "mle_nominal",
    "outliers",
    "robust_mean",
    "score",
    "solve",
    "sweep",
    "theory",
    "train",
    "worst_case",
]
