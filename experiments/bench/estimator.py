"""The default estimator: its first fit in a process, and later ones, beside scikit-learn's cross-validated ridge."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

from drmle_jax.estimators import RobustGLM
from experiments.bench.timing import figures, timed
from experiments.common.poisson_design import draw_truth
from experiments.studies.doctor_visits import load


def run(_: Path | None) -> list[dict[str, Any]]:
    rng, table = np.random.default_rng(0), []
    jax.clear_caches()
    for name, (x, y) in {"50 by 10": draw_truth(rng).sample(rng, 50), "randhie, 20,190 by 9": load()}.items():
        ours = timed(lambda x=x, y=y: RobustGLM().fit(x[:, 1:], y), 3)
        search = GridSearchCV(PoissonRegressor(solver="newton-cholesky"), {"alpha": np.logspace(-4, 1, 15)})
        peer = timed(lambda x=x, y=y, search=search: search.fit(scale(x[:, 1:]), y), 1)
        first = round(ours.seconds + ours.compile_seconds, 1)
        table.append(
            {
                "data": name,
                "first fit s": first,
                "later fits s": figures(ours.seconds),
                "ridge search s": figures(peer.seconds),
            }
        )
    return table
