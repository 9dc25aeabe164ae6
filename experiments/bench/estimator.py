"""The default estimator: its first fit in a process, and later ones, beside scikit-learn's cross-validated ridge."""

from pathlib import Path

import jax
import numpy as np
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

from drmle_jax.estimators import RobustGLM
from experiments.bench.timing import significant, timed
from experiments.common.poisson_design import Counts, draw_truth
from experiments.common.study import Row, Table
from experiments.studies import doctor_visits

# Arbitrary: the peer's grid.
_RIDGE_WEIGHTS = np.logspace(-4, 1, 15)


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(0)
    small = draw_truth(rng).sample(rng, 50)
    jax.clear_caches()
    return [_compare("50 by 10", small), _compare("randhie, 20,190 by 9", doctor_visits.load())]


def _compare(name: str, data: Counts) -> Row:
    features = data.x[:, 1:]
    ours = timed(lambda: RobustGLM().fit(features, data.y), repeats=3)
    search = GridSearchCV(PoissonRegressor(solver="newton-cholesky"), {"alpha": _RIDGE_WEIGHTS})
    peer = timed(lambda: search.fit(scale(features), data.y), repeats=1)
    return {
        "data": name,
        "first fit s": round(ours.first_call_seconds, 1),
        "later fits s": significant(ours.seconds),
        "ridge search s": significant(peer.seconds),
    }
