"""The keywords `groups` and `deviance` of the functions that build a nominal from rows."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from tests.cases import FAMILIES, POISSON, random_naturals, random_rows, slow_except

SITES = np.array(["west", "east", "north", "south"])


def labelled_rows():
    """Rows in which the site "north" has no weight."""
    x, y = random_rows(0)
    rng = np.random.default_rng(0)
    site = rng.choice(SITES, len(y))
    weights = np.where(site == "north", 0, rng.integers(0, 4, len(y))).astype(float)
    return x, y, site, weights


def assert_same_nominals(actual, expected):
    jax.tree.map(lambda one, other: assert_allclose(one, other, rtol=1e-12), actual, expected)


def test_cells_are_those_of_a_pandas_group_by_and_are_numbered_as_their_labels_sort():
    x, y, site, weights = labelled_rows()
    nominal = dr.empirical_nominal(POISSON, x, y, weights=weights, groups=site)
    frame = pd.DataFrame(x).assign(site=site, weights=weights, total=weights * y)[weights > 0]
    cells = frame.groupby([0, 1, 2, "site"], sort=False).sum().reset_index()
    assert_array_equal(nominal.x, cells[[0, 1, 2]])
    assert_array_equal(np.array(["east", "south", "west"])[nominal.group], cells.site)
    assert_allclose(nominal.count, cells.weights)
    assert_allclose(nominal.mean, cells.total / cells.weights)
    assert dr.empirical_nominal(POISSON, x, y, groups=site, deviance=False).loss_offset is None


def test_any_labels_in_the_same_order_give_the_same_nominal_under_a_trace_too():
    x, y, site, weights = labelled_rows()
    rank = np.unique(site, return_inverse=True)[1]

    def pool(groups, weights):
        return dr.empirical_nominal(POISSON, x, y, weights=weights, groups=groups, deviance=True, cells=40)

    expected = pool(site, weights)
    dates = np.datetime64("2020-01-01") + rank
    missing_without_weight = np.where(weights > 0, rank / 3, np.nan)
    for labels in (list(site), pd.Series(site, dtype="category"), 2**60 + rank, dates, missing_without_weight):
        assert_same_nominals(pool(labels, weights), expected)
    assert_same_nominals(jax.jit(pool)(1000 * rank - 7, weights), expected)
    assert_same_nominals(jax.jit(lambda weights: pool(site, weights))(weights), expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b"], "one label for each of the 3 rows"),
        ("abc", "one label for each of the 3 rows"),
        (["a", np.nan, "b"], "miss none"),
        (["a", None, "b"], "miss none"),
        (pd.array(["a", None, "b"], dtype="string"), "miss none"),
        (["a", 1, "b"], "of one kind"),
        ([1, np.nan, 2], "missing labels"),
        (np.array([1, np.nan, 2]), "missing labels"),
        (np.ma.array([1, 1, 2], mask=[0, 1, 0]), "missing labels"),
    ],
)
def test_faulty_labels_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        dr.empirical_nominal(POISSON, np.ones((3, 1)), [1, 2, 3], groups=labels)


def test_traced_labels_must_be_integers():
    with pytest.raises(ValueError, match="must hold integers"):
        jax.jit(lambda groups: dr.empirical_nominal(POISSON, np.ones((3, 1)), [1, 2, 3], groups=groups))(np.zeros(3))


@pytest.mark.parametrize("baseline", [None, 0.4])
def test_by_default_a_group_s_loss_is_half_of_statsmodels_mean_deviance(baseline):
    x, y, site, weights = labelled_rows()
    spoilt_y = np.where(weights > 0, y, np.nan)
    nominal = dr.empirical_nominal(POISSON, x, spoilt_y, weights=weights, baseline=baseline, groups=site)
    w = np.array([0.3, 0.2, -0.1])
    loss = dr.worst_case(POISSON, nominal, 0.0, 0.0, nominal.x @ w).loss
    for number, label in enumerate(["east", "south", "west"]):
        rows = site == label
        deviance = sm.families.Poisson().deviance(y[rows], np.exp(x[rows] @ w), weights[rows]) / weights[rows].sum()
        assert_allclose(2 * np.average(loss, weights=nominal.p * (nominal.group == number)), deviance, rtol=1e-12)


@pytest.mark.parametrize("has_baseline", [False, True])
@pytest.mark.parametrize("name", slow_except([*FAMILIES, "own trials"], "own trials"))
def test_with_deviance_the_nominal_risk_is_half_the_score(name, has_baseline):
    rng = np.random.default_rng(0)
    x = np.eye(3)[rng.integers(3, size=60)]
    family = dr.families.binomial(rng.integers(1, 9, 60)) if name == "own trials" else FAMILIES[name]
    w = random_naturals(family, rng, 3)
    y = family.sample(jax.random.key(0), x @ w)
    baseline = w[0] if has_baseline else None
    nominal = dr.empirical_nominal(family, x, y, baseline=baseline, groups=np.arange(60) % 2, deviance=True)
    risk = dr.worst_case(family, nominal, 0.0, 0.0, nominal.x @ w).value
    assert_allclose(2 * risk, dr.score(family, w, x, y), rtol=1e-10)


def test_an_mle_nominal_has_the_groups_cells_and_statsmodels_fitted_means():
    x, y, site, _ = labelled_rows()
    nominal = dr.mle_nominal(POISSON, x, y, groups=site)
    assert_array_equal(nominal.group, dr.empirical_nominal(POISSON, x, y, groups=site).group)
    assert_allclose(nominal.mean, sm.GLM(y, x, sm.families.Poisson()).fit().predict(np.asarray(nominal.x)), rtol=1e-6)
