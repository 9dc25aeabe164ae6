"""A tuned `RobustGLM` on 500,000 simulated policies by 60 coded columns, beside glum's cross-validated ridge."""

import importlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance

from drmle_jax.estimators import RobustGLM
from experiments.bench.timing import significant, timed
from experiments.common.study import Row, Table

# Arbitrary: this many policies are fitted, and as many more are scored.
ROWS = 500_000
# Arbitrary: the number of levels of each category, which a Dirichlet law of this concentration makes unequally common.
_LEVELS = {"region": 22, "brand": 11, "power": 12, "area": 6, "payment": 4, "fuel": 2}
_CONCENTRATION = 1.5
# Arbitrary: about one policy in twenty has a claim, and the levels' and standardised numbers' effects are small.
_INTERCEPT = -2.4
_LEVEL_EFFECT_DEVIATION = 0.15
_SLOPE_DEVIATION = 0.12


class Policies(NamedTuple):
    """Each policy's columns, number of claims and years of exposure."""

    columns: pd.DataFrame
    claims: np.ndarray
    exposure: np.ndarray

    def take(self, rows: slice) -> "Policies":
        """Return some of the policies."""
        return Policies(columns=self.columns.iloc[rows], claims=self.claims[rows], exposure=self.exposure[rows])


def run(_: Path | None) -> Table:
    # Only `make bench` installs glum.
    glum = importlib.import_module("glum")
    policies = draw(2 * ROWS)
    seen = policies.take(slice(None, ROWS))
    new = policies.take(slice(ROWS, None))

    ridge = glum.GeneralizedLinearRegressorCV(family="poisson", l1_ratio=0, scale_predictors=True, drop_first=True)
    our_seconds, our_deviance = _fit_and_score(RobustGLM(family="poisson"), seen, new)
    glum_seconds, glum_deviance = _fit_and_score(ridge, seen, new)
    ours: Row = {
        "work": "tuned RobustGLM, 500,000 by 60",
        "first fit, s": our_seconds,
        "test deviance": our_deviance,
        "peer": "glum",
        "peer / ours": significant(glum_seconds / our_seconds),
    }
    return [ours, {"work": "glum", "first fit, s": glum_seconds, "test deviance": glum_deviance}]


def draw(rows: int) -> Policies:
    """Draw motor insurance policies with six categories and nine numbers, whose laws are arbitrary."""
    rng = np.random.default_rng(0)
    eta = np.full(rows, _INTERCEPT)
    categories = {}
    for name, levels in _LEVELS.items():
        shares = rng.dirichlet(np.full(levels, _CONCENTRATION))
        codes = rng.choice(levels, rows, p=shares)
        effects = rng.normal(0, _LEVEL_EFFECT_DEVIATION, levels)
        categories[name] = pd.Categorical(codes)
        eta += effects[codes]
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
    eta += sum(rng.normal(0, _SLOPE_DEVIATION) * (column - column.mean()) / column.std() for column in numbers.values())
    exposure = rng.uniform(0.02, 1, rows)
    claims = rng.poisson(exposure * np.exp(eta))
    return Policies(columns=pd.DataFrame(categories | numbers), claims=claims, exposure=exposure)


def _fit_and_score(model: RobustGLM, seen: Policies, new: Policies) -> tuple[float, float]:
    """Return the seconds of a first fit and the mean deviance on new policies, rounded. glum's methods match ours."""
    first = timed(lambda: model.fit(seen.columns, seen.claims, offset=np.log(seen.exposure)), repeats=0)
    predicted = model.predict(new.columns, offset=np.log(new.exposure))
    return significant(first.seconds), significant(mean_poisson_deviance(new.claims, predicted), digits=6)
