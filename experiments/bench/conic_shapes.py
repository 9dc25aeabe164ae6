"""Robust fits with more columns than rows, with many classes, and with groups, beside Clarabel."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import drmle_jax as dr
from experiments.bench.conic_race import SlopePenalty, race
from experiments.common.arrays import device_nominal, with_intercept
from experiments.common.study import Table

# Arbitrary: the conditional radii. Each eps is twice its rho.
_RADII = np.geomspace(1e-3, 3e-2, 4)
# Arbitrary: this many columns carry the signal.
_INFORMATIVE = 4


class _Job(NamedTuple):
    rows: int
    columns: int
    classes: int
    penalty: SlopePenalty


# Arbitrary: the penalties leave the fits well away from both 0 and interpolation.
_JOBS = {
    "Ridge logistic": _Job(rows=100, columns=1000, classes=2, penalty=SlopePenalty(l2=0.05)),
    "Lasso logistic": _Job(rows=100, columns=1000, classes=2, penalty=SlopePenalty(l1=0.03)),
    "10 classes": _Job(rows=500, columns=10, classes=10, penalty=SlopePenalty(l2=1e-3)),
    "30 classes": _Job(rows=300, columns=5, classes=30, penalty=SlopePenalty(l2=1e-3)),
}
# Arbitrary: each row's nominal gives this share to all classes alike, so that its ball holds more than its label.
_SMOOTHING = 0.1
# Arbitrary: the grouped fit's rows, columns and groups; and its shifts, of which the last leave only the worst groups.
_GROUPED_ROWS = 500
_GROUPED_COLUMNS = 10
_GROUPS = 8
_GROUP_SHIFTS = np.geomspace(1e-2, 2, 10)


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(0)
    table: Table = []
    for name, job in _JOBS.items():
        is_binary = job.classes == 2
        family = dr.families.bernoulli() if is_binary else dr.families.categorical(job.classes)
        table += race(
            work=f"{name}, {job.rows:,} by {job.columns:,}",
            family_name="bernoulli" if is_binary else "categorical",
            family=family,
            nominal=_draw_nominal(job, rng),
            eps=2 * _RADII,
            rho=_RADII[:, None],
            penalty=job.penalty,
        )
    return table + _race_with_groups(np.random.default_rng(0))


def _race_with_groups(rng: np.random.Generator) -> Table:
    """Race on a grid of shifts and radii, for counts whose coefficients differ from group to group."""
    x = with_intercept(rng.normal(size=(_GROUPED_ROWS, _GROUPED_COLUMNS - 1)))
    labels = rng.integers(_GROUPS, size=_GROUPED_ROWS)
    w = 0.3 * rng.normal(size=_GROUPED_COLUMNS) + 0.1 * rng.normal(size=(_GROUPS, _GROUPED_COLUMNS))
    y = rng.poisson(np.exp(1 + np.sum(x * w[labels], axis=1)))
    family = dr.families.poisson()
    nominal = dr.empirical_nominal(family, x, y, groups=labels)
    work = f"Poisson in {_GROUPS} groups, {_GROUPED_ROWS:,} by {_GROUPED_COLUMNS}"
    return race(work, "poisson", family, nominal, eps=_GROUP_SHIFTS[:, None] + _RADII, rho=_RADII[:, None])


def _draw_nominal(job: _Job, rng: np.random.Generator) -> dr.Nominal:
    features = rng.normal(size=(job.rows, job.columns - 1))
    logits = features[:, :_INFORMATIVE] @ rng.normal(size=(_INFORMATIVE, job.classes))
    labels = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    masses = (1 - _SMOOTHING) * np.eye(job.classes)[labels] + _SMOOTHING / job.classes
    mean = masses[:, 0] if job.classes == 2 else masses[:, :-1]
    return device_nominal(x=with_intercept(features), p=np.full(job.rows, 1 / job.rows), mean=mean)
