"""A Gaussian fit to 10,000 rows by 20, a tenth of them corrupted, beside R's `lmrob` if it is installed."""

from pathlib import Path
from typing import Any

import numpy as np

from drmle_jax.estimators import RobustGLM
from experiments.bench.timing import figures, timed
from experiments.common import robustbase
from experiments.common.outlier_designs import DESIGNS


def run(_: Path | None) -> list[dict[str, Any]]:
    design, table, peer = DESIGNS["Gaussian"], [], None
    x, y = design.sample(10_000, 20, "lever", 0, 0.09)[:2]
    if robustbase.is_installed():
        w, seconds = robustbase.fit_each(design.name, *(np.repeat(part[None], 6, axis=0) for part in (x, y)))
        peer = np.median(seconds[1:])
        table.append({"work": "lmrob", "seconds": figures(peer), "test KL": figures(design.divergence(w[0]))})
    for name, radius in (("radius=0", 0), ("tuned", "cv")):
        model, seconds, first = timed(lambda r=radius: RobustGLM("gaussian", r, corruption=0.1).fit(x[:, 1:], y), 5)
        row = {"work": f"corruption, {name}, 10,000 by 20", "seconds": figures(seconds), "compile s": round(first, 1)}
        row["test KL"] = figures(design.divergence(np.append(model.intercept_, model.coef_)))
        table.append(row | ({"peer": "lmrob", "peer / ours": figures(peer / seconds)} if peer else {}))
    return table
