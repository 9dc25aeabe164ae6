"""The tuning of a shift among groups, beside holding out rows by hand."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold, KFold

from drmle_jax.estimators import RobustGLM
from drmle_jax.estimators.tuning.folds import folds_within_groups
from drmle_jax.estimators.tuning.tune import standardised_model
from tests.cases import slow

SIZES = (130, 40, 30)


def draw(seed, sizes=SIZES, last_slope=-1.0):
    """Sites whose first slope is 1, but for the last site's."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(site), 3))
    slope = np.where(site == site[-1], last_slope, 1)
    return x, slope * x[:, 0] + 0.5 * x[:, 1] + rng.normal(size=len(site)), site


def tuned(**arguments):
    return RobustGLM("gaussian", **{"shift": "cv", "shift_among": "groups"} | arguments)


def worst_deviance(y, predicted, site):
    return pd.Series((y - predicted) ** 2).groupby(site).mean().max()


@pytest.mark.parametrize("splitter", [KFold(3, shuffle=True, random_state=0), GroupKFold(3)])
def test_the_table_has_the_worst_groups_held_out_deviance(splitter):
    x, y, site = draw(0)
    table = tuned(radius=0, cv=splitter).fit(x, y, groups=site).cv_results_
    splits = list(splitter.split(x, y, site if isinstance(splitter, GroupKFold) else None))
    for shift, found in table[["value", "deviance"]].to_numpy()[[0, 4]]:
        predicted = np.empty(len(y))
        for train, test in splits:
            fit = tuned(radius=0, shift=shift).fit(x[train], y[train], groups=site[train])
            predicted[test] = fit.predict(x[test])
        assert found == pytest.approx(worst_deviance(y, predicted, site), rel=1e-4)


def test_a_splitter_scores_proportions_as_their_trials():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2))
    site = np.arange(40) % 2
    successes = rng.binomial(4, np.where(site, 0.1, 0.5))
    row = np.repeat(np.arange(40), 4)
    labels = np.tile(np.arange(4), 40) < successes[row]
    splits = list(KFold(4).split(x))
    splits_of_trials = [[np.flatnonzero(np.isin(row, part)) for part in split] for split in splits]

    model = RobustGLM("bernoulli", radius=0, shift="cv", shift_among="groups")
    expected = model.set_params(cv=splits_of_trials).fit(x[row], labels, groups=site[row]).cv_results_["deviance"]
    model.set_params(cv=splits, weights_are="trials").fit(x, successes / 4, np.full(40, 4), groups=site)
    assert_allclose(model.cv_results_["deviance"], expected, rtol=1e-5)


def test_every_fold_has_its_share_of_every_group():
    x, y, site = draw(0, sizes=(160, 30, 5, 5))
    model = tuned(shift=0).fit(x, y, groups=site)._model
    _, glm = standardised_model(model.sample, model.response, model.settings)
    tests = folds_within_groups(5, glm).test
    for weight in tests.weight:
        assert_allclose(np.bincount(tests.observations.group, weight), [32, 6, 1, 1])


@pytest.mark.parametrize(("last_slope", "limit"), [(-1, 0.7), (1, 1.01)])
def test_the_worst_group_gains_on_new_rows_if_it_differs_and_else_loses_little(last_slope, limit):
    new_x, new_y, new_site = draw(99, (5000, 5000, 5000), last_slope)
    ratios = []
    shifts = []
    for seed in range(8):
        x, y, site = draw(seed, last_slope=last_slope)
        models = [tuned().fit(x, y, groups=site), RobustGLM("gaussian").fit(x, y)]
        ours, plain = (worst_deviance(new_y, model.predict(new_x), new_site) for model in models)
        ratios.append(ours / plain)
        shifts.append(models[0].shift_)
    assert np.mean(ratios) < limit
    assert np.median(shifts) > 0.2 if last_slope < 0 else np.median(shifts) < 0.05


def test_the_fit_is_that_of_the_values_it_reports():
    x, y, site = draw(0)
    model = tuned().fit(x, y, groups=site)
    given = tuned(shift=model.shift_, radius=0, l2=model.l2_).fit(x, y, groups=site)
    assert_allclose(model.coef_, given.coef_, atol=1e-5)
    assert tuned(shift=model.shift_).fit(x, y, groups=site).l2_ == pytest.approx(model.l2_)
    assert list(model.cv_results_["parameter"].unique()) == ["l2", "shift", "shifted l2", "radius"]
    assert_allclose(model.coef_path_.iloc[0, 1:], model.coef_, atol=1e-5)
    plain = RobustGLM("gaussian").fit(x, y)
    assert model.group_results_["unshifted_deviance"].max() == pytest.approx(worst_deviance(y, plain.predict(x), site))


@pytest.mark.parametrize("rounding", [8, 0])
def test_the_order_the_labels_the_unit_and_repeats_for_weights_do_not_matter(rounding):
    x, y, site = draw(0)
    x = x.round(rounding)
    rng = np.random.default_rng(1)
    weights = rng.integers(1, 4, len(y))
    model = tuned().fit(x, y, weights, groups=site)
    rows = rng.permutation(np.repeat(np.arange(len(y)), weights))
    other = tuned().fit(x[rows, ::-1], 1e4 * y[rows] + 1e7, groups=np.array(["z", "a", "m"])[site[rows]])
    assert other.shift_ == pytest.approx(model.shift_, rel=1e-4)
    assert other.l2_ == pytest.approx(model.l2_, rel=1e-4)
    assert_allclose(other.coef_[::-1] / 1e4, model.coef_, atol=1e-5)
    assert_allclose(other.group_results_["deviance"][["z", "a", "m"]] / 1e8, model.group_results_["deviance"], 1e-4)


@pytest.mark.parametrize("shift", ["cv", 0.3])
def test_a_single_group_gets_the_fit_with_no_shift(shift):
    x, y, _ = draw(0)
    model = tuned(shift=shift).fit(x, y, groups=np.zeros(len(y)))
    assert_allclose(model.coef_, RobustGLM("gaussian").fit(x, y).coef_, atol=1e-5)
    assert_allclose(model.group_results_[["share", "worst_case_share"]], 1)


@pytest.mark.parametrize("sizes", [(150, 48, 1, 1), slow((1,) * 200), slow((3,) * 300)])
def test_tiny_groups_that_are_alike_get_little_shift(sizes):
    x, y, site = draw(0, sizes, last_slope=1)
    model = tuned().fit(x, y, groups=site)
    assert model.converged_
    assert model.shift_ < 0.1
    assert len(model.group_results_) == len(sizes)
    assert model.score(x, y) > RobustGLM("gaussian").fit(x, y).score(x, y) - 0.01
