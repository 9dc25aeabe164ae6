"""Inputs that have tripped other GLM libraries, from hard_inputs.json, and more of their kind."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import PredefinedSplit

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from drmle_jax.estimators.tuning.radius import draw_cells
from tests.cases import reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
CASES = {case["id"]: case for case in reference("hard_inputs")}


def data(name):
    return np.array(CASES[name]["X"]), np.array(CASES[name]["y"])


def build(case, **options):
    if case["family"] in ("logistic", "multinomial"):
        return RobustLogisticRegression(**options)
    return RobustGLM(case["family"], link=case.get("link", "auto"), **options)


@pytest.mark.parametrize("radius", [0, "cv"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if len(case["expect"]) > 1])
@pytest.mark.slow
def test_plain_fits_are_the_known_ones_and_tuned_fits_are_finite(name, radius):
    case, (x, y) = CASES[name], data(name)
    offset = np.array(case["offset"], float) if "offset" in case else None
    cv = PredefinedSplit(case["fold"]) if "fold" in case else 5
    model = build(case, radius=radius, cv=cv).fit(x, y, case.get("sample_weight"), offset)
    assert model.converged_ and np.isfinite(model.coef_).all()
    if radius == 0 and "mle_coef" in case["expect"]:
        assert_allclose(
            np.append(model.intercept_, model.coef_),
            [case["expect"]["mle_intercept"], *case["expect"]["mle_coef"]],
            rtol=1e-6,
        )
    if radius == 0 and "mle_mean" in case["expect"]:
        mean = getattr(model, "predict_proba", model.predict)(x, offset)
        assert_allclose(mean[:, 1] if case["family"] == "logistic" else mean, case["expect"]["mle_mean"], rtol=1e-6)


@pytest.mark.parametrize("radius", [0, 1e-3])
def test_quasi_separation_warns_unless_the_fit_is_tuned(radius):
    with pytest.warns(ConvergenceWarning, match="separated"):
        model = RobustLogisticRegression(radius).fit(*data("quasi-separation"))
    assert not model.converged_ and np.isfinite(model.coef_).all()
    assert RobustLogisticRegression().fit(*data("quasi-separation")).converged_


@pytest.mark.parametrize("shift", [0, 0.03])
def test_separated_classes_get_finite_useful_probabilities(shift):
    x = np.random.default_rng(0).normal(size=(60, 2))
    model = RobustLogisticRegression(shift=shift).fit(x, x[:, 0] > 0)
    low, high = model.predict_proba([[-0.5, 0], [0.5, 0]])[:, 1]
    assert 0 < low < 0.1 and 0.9 < high < 1


@pytest.mark.slow
def test_a_class_missing_from_a_training_fold():
    x, y = data("rare-class-missing-from-fold")
    model = RobustLogisticRegression(cv=PredefinedSplit(CASES["rare-class-missing-from-fold"]["fold"])).fit(x, y)
    assert np.isfinite(model.cv_results_["deviance"]).all()
    assert_allclose(model.predict_proba(x).mean(axis=0), np.bincount(y) / len(y), atol=0.02)


def test_any_labels_give_one_fit():
    x, y = data("boolean-labels")
    expected = RobustLogisticRegression().fit(x, y).predict_proba(x)
    for labels in (np.array([-1, 1]), np.array(["no", "yes"]), np.array([False, True])):
        model = RobustLogisticRegression().fit(x, labels[y * 1])
        assert_allclose(model.predict_proba(x), expected)
        assert model.predict(x).dtype == labels.dtype


def test_reordered_columns_are_refused():
    case, (x, y) = CASES["reordered-columns"], data("reordered-columns")
    frame = pd.DataFrame(x, columns=case["columns"])
    with pytest.raises(ValueError, match="feature names"):
        RobustGLM("gaussian").fit(frame, y).predict(frame[case["predict_columns"]])


@pytest.mark.parametrize("radius", [0.01, "cv"])
def test_rows_of_weight_zero_are_as_good_as_deleted(radius):
    (x, y), weights = data("zero-weight-rows"), np.array(CASES["zero-weight-rows"]["sample_weight"])
    weighted, deleted = (
        RobustGLM(radius=radius).fit(x, y, weights),
        RobustGLM(radius=radius).fit(x[weights > 0], y[weights > 0]),
    )
    assert_array_equal(weighted.coef_, deleted.coef_)
    assert_array_equal(weighted.worst_weight_[weights == 0], 0)


X, Y = data("constant-columns")


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (RobustGLM(), data("all-zero-counts"), "Every y is 0"),
        (RobustGLM(), (X * np.nan, Y), "NaN"),
        (RobustGLM(), (X, Y - 1), "non-negative"),
        (RobustGLM("gamma"), (X, Y), "positive"),
        (RobustGLM(), (X[:1], Y[:1]), "1 sample"),
        (RobustGLM(), (X, Y, -Y), "Negative"),
        (RobustGLM(), (X, Y, None, np.full(len(Y), -np.inf)), "needs some exposure"),
        (RobustGLM(), (X, Y, None, [1.0]), "offset must have shape"),
        (RobustGLM(link="probit"), (X, Y), "link must be"),
        (RobustGLM(radius=-1), (X, Y), "'radius' parameter"),
        (RobustGLM(shift=0.1, nominal="mle"), (X, Y), "cannot protect"),
        (RobustLogisticRegression(), (X, 0 * Y), "one class"),
        (
            RobustLogisticRegression(),
            (X, np.arange(len(Y)) % 3, None, np.tile([0, 0, -np.inf], (len(Y), 1))),
            "must be finite",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(model, arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        model.fit(*arguments)


def test_a_subset_of_a_large_table_keeps_its_rare_level_and_its_sums():
    rng, cells = np.random.default_rng(0), 100_000
    x = np.column_stack([np.ones(cells), rng.normal(size=cells), np.arange(cells) < 5])
    count, mean = np.where(np.arange(cells) % 20_000 == 9, 1e4, 1), np.exp(x @ [0, 0.5, 1])
    kept, count_factor = draw_cells(x, count, mean)
    assert len(kept) < cells / 10
    assert_allclose((count[kept] * count_factor * mean[kept]) @ x[kept], (count * mean) @ x, rtol=0.02)
    order = rng.permutation(cells)
    assert set(order[draw_cells(x[order], count[order], mean[order]).cells]) == set(kept)
