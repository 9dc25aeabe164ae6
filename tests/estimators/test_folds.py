"""No fold holds all the observations of a level, so the tuning keeps effects that new rows will need."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg, sparse

from drmle_jax.estimators import RobustGLM

UNITS = 10
ROWS = 60
UNIT = np.arange(ROWS) // 6
INDICATORS = np.eye(UNITS)[UNIT]


def panel(unit=UNIT):
    """Within a unit y falls with x, at a slope of -1. Across the units it rises."""
    rng = np.random.default_rng(0)
    effect = rng.normal(size=unit.max() + 1)[unit]
    x = effect + 0.3 * rng.normal(size=len(unit))
    return x, 3 * effect - x + 0.1 * rng.normal(size=len(unit))


def within_slope(x, y, unit=UNIT):
    return sm.OLS(y, np.column_stack([x, np.eye(unit.max() + 1)[unit]])).fit().params[0]


CODINGS = {
    "category": lambda x: pd.DataFrame({"x": x, "unit": pd.Categorical(UNIT)}),
    "dummies less one": lambda x: np.column_stack([x, INDICATORS[:, 1:]]),
    "rescaled dummies": lambda x: np.column_stack([x, 1e6 + INDICATORS[:, 1:] * np.geomspace(1e-3, 1e3, UNITS - 1)]),
    "sparse dummies": lambda x: sparse.csr_array(np.column_stack([x, INDICATORS])),
    "sum contrasts": lambda x: np.column_stack([x, INDICATORS[:, :-1] - INDICATORS[:, -1:]]),
    "Helmert contrasts": lambda x: np.column_stack([x, linalg.helmert(UNITS).T[UNIT]]),
}


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("groups", [UNIT, UNIT // 2], ids=["the units", "pairs of units"])
def test_groups_that_are_also_levels_do_not_change_the_fit(coding, groups):
    x, y = panel()
    table = CODINGS[coding](x)
    grouped = RobustGLM("gaussian").fit(table, y, groups=groups)
    assert grouped.coef_[0] == pytest.approx(within_slope(x, y), abs=0.1)
    assert_allclose(grouped.coef_, RobustGLM("gaussian").fit(table, y).coef_, rtol=1e-9)


@pytest.mark.parametrize("shift", [0, "cv"])
@pytest.mark.parametrize("rows_per_group", [3, 6, 12])
def test_levels_that_are_nested_with_the_groups_keep_their_effects(shift, rows_per_group):
    x, y = panel()
    model = RobustGLM("gaussian", shift=shift).fit(CODINGS["category"](x), y, groups=np.arange(ROWS) // rows_per_group)
    assert model.coef_[0] == pytest.approx(within_slope(x, y), abs=0.1)
    assert model.cv_results_.groupby("parameter")["deviance"].min().max() < 3 * 0.1**2


@pytest.mark.parametrize("grouped", [False, True])
def test_two_rows_of_a_level_are_never_held_out_together(grouped):
    unit = np.arange(44) // 2
    x, y = panel(unit)
    table = pd.DataFrame({"x": x, "unit": pd.Categorical(unit)})
    model = RobustGLM("gaussian").fit(table, y, groups=unit if grouped else None)
    assert model.coef_[0] == pytest.approx(within_slope(x, y, unit), abs=0.2)


def test_only_the_groups_that_have_a_level_are_split():
    """The measurements are noise that is constant in each group. One group has a dummy."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(UNITS, 8))[UNIT], INDICATORS[:, 0]])
    y = rng.normal(size=UNITS)[UNIT] + 0.1 * rng.normal(size=ROWS)
    plain, grouped = (RobustGLM("gaussian").fit(x, y, groups=groups) for groups in (None, UNIT))
    assert np.linalg.norm(grouped.coef_[:8]) < np.linalg.norm(plain.coef_[:8]) / 3


def test_the_order_of_the_rows_and_the_names_of_the_levels_do_not_matter():
    x, y = panel()
    groups = np.arange(ROWS) // 3
    order = np.random.default_rng(1).permutation(ROWS)
    model = RobustGLM("gaussian").fit(np.column_stack([x, INDICATORS]), y, groups=groups)
    other = RobustGLM("gaussian").fit(np.column_stack([x, INDICATORS[:, ::-1]])[order], y[order], groups=-groups[order])
    assert other.l2_ == pytest.approx(model.l2_, rel=1e-6)


def test_a_level_of_two_equal_rows_is_always_predicted():
    y = np.random.default_rng(0).normal(size=22)
    model = RobustGLM("gaussian", cv=2).fit(np.eye(22), y, sample_weight=np.full(22, 2))
    assert model.cv_results_["deviance"].min() < 1e-4 * y.var()
