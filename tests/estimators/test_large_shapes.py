"""What keeps a tuned fit quick and small on wide tables and many classes, and what the user sees of it."""

import inspect
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import linalg
from sklearn.base import clone
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import KFold
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import check_is_fitted

from drmle_jax.batching import tiles
from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from drmle_jax.estimators.inputs.standardising import standardise
from drmle_jax.estimators.tuning import radius, solver
from drmle_jax.estimators.tuning.footprint import check_room_for_classes
from tests.cases import slow
from tests.estimators.test_memory import four_gigabytes, refused_within_100_megabytes  # noqa: F401
from tests.estimators.test_ridge_fits import glm_of
from tests.estimators.test_tuning import ROWS, VARIANCE, X, Y, fit, held_out_log_likelihood, ridge_fit, tried


@pytest.fixture
def sweeps(monkeypatch):
    calls = []
    sweep = solver.sweep
    monkeypatch.setattr(solver, "sweep", lambda *args, **kwargs: calls.append(1) or sweep(*args, **kwargs))
    return calls


def test_if_no_radius_might_help_they_are_tried_only_when_read(sweeps, monkeypatch):
    model = fit(cv=KFold(4))
    inspect.getmembers(model)
    check_is_fitted(model)
    assert repr(model) == repr(clone(model))
    assert estimator_html_repr(model)
    assert model.summary()
    copy = pickle.loads(pickle.dumps(model))
    assert len(sweeps) == 1

    table = model.cv_results_
    made = len(sweeps)
    assert made > 1
    assert model.coef_path_.index[-1] == model.collapse_radius_
    assert len(sweeps) == made
    assert_frame_equal(copy.cv_results_, table)
    assert_frame_equal(fit(cv=KFold(4).split(X)).cv_results_, table)

    monkeypatch.setattr("drmle_jax.estimators.tuning.tune.radius_might_help", lambda *_: True)
    at_once = fit(cv=KFold(4))
    assert_frame_equal(at_once.cv_results_, table)
    assert_frame_equal(at_once.coef_path_, model.coef_path_)


def test_the_results_of_the_tuning_belong_to_the_last_fit():
    model = RobustGLM("gaussian")
    assert not hasattr(model, "cv_results_")
    first = model.fit(X, Y).cv_results_["deviance"]
    assert_allclose(model.fit(X, 3 * Y).cv_results_["deviance"], 9 * first, rtol=1e-5)
    assert model.set_params(radius=0).fit(X, Y).cv_results_ is None


@pytest.mark.parametrize("held_out", [6, 12, 20])
def test_the_estimated_gain_of_a_radius_is_close_to_that_of_the_robust_fits(monkeypatch, held_out):
    estimates = []
    estimate = radius.gain_from_shrinking
    monkeypatch.setattr(radius, "gain_from_shrinking", lambda *args: estimates.append(estimate(*args)) or estimates[0])
    rows = np.argsort((Y - Y.mean()) * (ridge_fit(0.01) - Y.mean()))
    model = fit(cv=3 * [(rows[held_out:], rows[:held_out])])
    likelihood = held_out_log_likelihood(tried(model, "radius")) * 3 * held_out / ROWS
    assert estimates == [pytest.approx(likelihood.max() - likelihood[0], rel=0.3)]


@pytest.mark.parametrize(("seconds", "progress", "shown"), [(0, True, True), (0, False, False), (1e6, True, False)])
def test_only_a_long_fit_shows_its_progress(monkeypatch, capsys, seconds, progress, shown):
    monkeypatch.setattr(tiles, "_SECONDS_BEFORE_BAR", seconds)
    fit(progress=progress)
    printed = capsys.readouterr()
    assert ("fits" in printed.err) == shown
    assert not printed.out


@pytest.mark.usefixtures("four_gigabytes")
@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize(
    ("shape", "classes", "cause"),
    [((30_000, 4), 30_000, "30,000 classes.*not ids"), ((1000, 400), 50, "400 coded columns and 50 classes")],
)
def test_too_many_classes_are_refused_at_once(shape, classes, cause):
    x = np.random.default_rng(0).normal(size=shape)
    with refused_within_100_megabytes(cause):
        RobustLogisticRegression().fit(x, np.arange(len(x)) % classes)


@pytest.mark.usefixtures("four_gigabytes")
def test_many_rows_of_a_few_classes_are_not_refused_before_they_are_pooled():
    check_room_for_classes(rows=1_500_000, classes=10)


def test_what_a_wide_table_identifies_is_found_with_no_square_array():
    rng = np.random.default_rng(0)
    level = np.eye(3)[np.arange(ROWS) % 3]
    # These 6,000 columns span only five directions, so the category and the last column are still identified.
    x = np.column_stack([rng.normal(size=(ROWS, 5)) @ rng.normal(size=(5, 6000)), level, X[:, 0]])
    sample = glm_of(RobustGLM("gaussian"), x, Y).sample
    tracemalloc.start()
    design = standardise(sample, fit_intercept=True, rotate=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * x.nbytes
    assert_array_equal(np.flatnonzero(design.identified), [0, 6001, 6002, 6003, 6004])
    (level_set,) = design.level_sets
    assert_array_equal(level_set.members, [6001, 6002, 6003])
    w = rng.normal(size=6005)
    coefficients = design.in_user_units(w)
    assert_allclose(coefficients[0] + sample.x @ coefficients[1:], design.x @ w, atol=1e-9)


def test_a_long_table_gets_uncorrelated_columns_from_all_its_blocks():
    x = np.random.default_rng(0).normal(size=(40_000, 30))
    x[:-5, 0] = x[:-5, 1]
    design = glm_of(RobustGLM("gaussian"), x, x[:, 2]).x
    assert_allclose(
        design.T @ design / len(x), linalg.block_diag(1, np.diag(linalg.eigvalsh(np.corrcoef(x.T))[::-1])), atol=1e-12
    )


@slow
def test_a_wide_tuned_fit_with_a_1_norm_is_the_elastic_net_at_its_ridge_weight():
    x = np.column_stack([X, np.random.default_rng(1).normal(size=(ROWS, 1600))])
    model = RobustGLM("gaussian", radius=0, nominal="ridge", l1=0.2, dispersion=VARIANCE).fit(x, Y)
    l1 = 0.2 * VARIANCE**0.5
    peer = ElasticNet(alpha=l1 + 2 * model.l2_, l1_ratio=l1 / (l1 + 2 * model.l2_), tol=1e-12, max_iter=10**5)
    assert model.converged_
    assert_allclose(model.coef_ * x.std(axis=0), peer.fit((x - x.mean(axis=0)) / x.std(axis=0), Y).coef_, atol=1e-5)
