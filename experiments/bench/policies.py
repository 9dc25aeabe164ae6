"""A tuned `RobustGLM` on 500,000 simulated policies by 60 coded columns, beside glum's cross-validated ridge."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance

from drmle_jax.estimators import RobustGLM
from experiments.bench.timing import figures, timed

ROWS = 500_000
_LEVELS = {"region": 22, "brand": 11, "power": 12, "area": 6, "payment": 4, "fuel": 2}


def draw(rows: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Columns, claims and exposure. The levels are unequally common, and about one policy in twenty has a claim."""
    rng, table, eta = np.random.default_rng(0), {}, np.full(rows, -2.4)
    for name, levels in _LEVELS.items():
        codes = rng.choice(levels, rows, p=rng.dirichlet(np.full(levels, 1.5)))
        table[name], eta = pd.Categorical(codes), eta + rng.normal(0, 0.15, levels)[codes]
    numbers = {
        "age": rng.integers(18, 90, rows),
        "car_age": rng.poisson(7, rows),
        "bonus": 50 + rng.geometric(0.1, rows),
        "log_density": rng.normal(6, 2, rows),
        "mileage": rng.lognormal(9, 0.5, rows),
        "value": rng.lognormal(10, 0.6, rows),
        "year": rng.integers(2010, 2024, rows),
        "seats": rng.integers(2, 8, rows),
        "licence": rng.integers(0, 40, rows),
    }
    eta += sum(rng.normal(0, 0.12) * (column - column.mean()) / column.std() for column in numbers.values())
    exposure = rng.uniform(0.02, 1, rows)
    return pd.DataFrame(table | numbers), rng.poisson(exposure * np.exp(eta)), exposure


def run(_: Path | None) -> list[dict[str, Any]]:
    glum, (x, y, exposure), seen, new = importlib.import_module("glum"), draw(2 * ROWS), np.s_[:ROWS], np.s_[ROWS:]
    models = {
        "RobustGLM": RobustGLM(family="poisson"),
        "glum": glum.GeneralizedLinearRegressorCV(family="poisson", l1_ratio=0, scale_predictors=True, drop_first=True),
    }
    table = []
    for name, model in models.items():
        first = timed(lambda model=model: model.fit(x[seen], y[seen], offset=np.log(exposure[seen])), 0)
        deviance = mean_poisson_deviance(y[new], model.predict(x[new], offset=np.log(exposure[new])))
        table.append({"work": name, "first fit, s": figures(first.seconds), "test deviance": figures(deviance, 6)})
    ours, theirs = table
    race = {"peer": "glum", "peer / ours": figures(theirs["first fit, s"] / ours["first fit, s"])}
    return [ours | {"work": "tuned RobustGLM, 500,000 by 60"} | race, theirs]
