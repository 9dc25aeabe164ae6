"""The first call in a new process, with no cache on disk: beside version 0.2.0, and beside CVXPY or scikit-learn."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import drmle_jax as dr
from experiments.bench.release import ROOT, printed_by, released_tree
from experiments.bench.timing import figures

TURNS = 2

_SETUP = """
import time, jax, numpy as np
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_enable_compilation_cache", False)
import drmle_jax as dr
from drmle_jax.estimators import RobustGLM
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV
from experiments.common.conic import Programme
rng, family, radii = np.random.default_rng(0), dr.families.poisson(), np.geomspace(1e-4, 1, 20)
x = np.column_stack([np.ones(50), rng.normal(size=(50, 3))])
mean = np.exp(x @ [0.5, 0.4, -0.3, 0.0])
y, nominal, rho = rng.poisson(mean), dr.Nominal(x, np.full(50, 0.02), mean), np.ones(50)
jax.devices()
start = time.perf_counter()
"""
_WORK = {
    "mle_nominal and solve, 50 by 4": (
        "assert dr.solve(family, dr.mle_nominal(family, x, y), 0.05, 0.01).converged",
        "CVXPY",
        "Programme('poisson', nominal).solve(0.05, 0.01 * rho)",
    ),
    "a sweep of 400 radii": (
        "assert np.all(np.array(dr.sweep(family, nominal, shift=radii, rho=radii[:, None, None]).converged))",
        "CVXPY",
        "conic = Programme('poisson', nominal); [conic.solve(r + s, r * rho) for r in radii for s in radii]",
    ),
    "RobustGLM().fit": (
        "RobustGLM().fit(x[:, 1:], y)",
        "ridge search",
        "GridSearchCV(PoissonRegressor(solver='newton-cholesky'), {'alpha': np.logspace(-4, 1, 15)}).fit(x[:, 1:], y)",
    ),
    "a custom family with a logsumexp": (
        "own = dr.families.from_log_partition(lambda t: jax.nn.logsumexp(t * jax.numpy.arange(4.0)))\n"
        "assert dr.solve(own, dr.empirical_nominal(own, x, np.minimum(y, 3)), 0.05, 0.01).converged",
    ),
}


def run(_: Path | None) -> list[dict[str, Any]]:
    table = []
    with released_tree() as release:
        for work, (call, *peer) in _WORK.items():
            runs = [(call, ROOT), (call, release), *((peer_call, ROOT) for peer_call in peer[1:])]
            ours, old, *theirs = np.median([[_seconds(*each) for each in runs] for _ in range(TURNS)], axis=0)
            row = {"work": work, "seconds": figures(ours), "0.2.0": figures(old), "0.2.0 / ours": figures(old / ours)}
            table.append(row | ({"rival": peer[0], "rival's seconds": figures(theirs[0])} if peer else {}))
    return [*table, {"work": "a Poisson fit under jit", "fusions": _fusions()}]


def _seconds(call: str, folder: Path | str) -> float:
    return float(printed_by(f"{_SETUP}{call}\nprint(time.perf_counter() - start)", folder))


def _fusions() -> int:
    """With all four stages, and the compiler's default settings."""
    nominal: Any = (np.ones((50, 4)), np.ones(50), np.ones(50))
    compiled = jax.jit(dr.solve).lower(dr.families.poisson(), dr.Nominal(*nominal), 0.05, 0.01).compile()
    return str(compiled.as_text()).count(" fusion(")
