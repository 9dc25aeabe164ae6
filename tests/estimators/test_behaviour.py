"""What the estimators compute, against statsmodels and the kernels."""

import re

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from sklearn.metrics import d2_tweedie_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import drmle_jax as dr
from drmle_jax.estimators import CollapseWarning, RobustGLM, RobustLogisticRegression
from experiments.studies.defaults import hidden_minority
from tests.cases import POISSON, CompileCounter, slow

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
OFFSET = RNG.normal(size=60) / 3
WEIGHTS = RNG.integers(1, 4, 60)
MEAN = np.exp(0.5 + X @ [0.6, -0.4, 0] + OFFSET)
COUNTS = 1.0 * RNG.poisson(MEAN * RNG.gamma(3, 1 / 3, 60))
AMOUNTS = RNG.gamma(3, MEAN / 3)
LABELS = np.digitize(np.log(AMOUNTS), [0, 1])
LOG = sm.families.links.Log()


@pytest.mark.parametrize(
    ("options", "peer", "y"),
    [
        ({"family": "poisson"}, sm.families.Poisson(), COUNTS),
        ({"family": POISSON}, sm.families.Poisson(), COUNTS),
        ({"family": "gaussian"}, sm.families.Gaussian(), AMOUNTS + 1e6),
        slow({"family": "gamma"}, sm.families.Gamma(LOG), AMOUNTS),
        ({"family": "bernoulli"}, sm.families.Binomial(), np.minimum(COUNTS, 4) / 4),
        slow({"family": "tweedie"}, sm.families.Tweedie(LOG, 1.5), COUNTS * AMOUNTS),
        ({"family": "negative_binomial", "dispersion": 0.3}, sm.families.NegativeBinomial(alpha=0.3), COUNTS),
    ],
    ids=["poisson", "a family object", "gaussian", "gamma", "bernoulli", "tweedie", "negative_binomial"],
)
def test_zero_radii_agree_with_statsmodels(options, peer, y):
    with jax.enable_x64(False):
        model = RobustGLM(radius=0, **options).fit(X, y, WEIGHTS, OFFSET)
        assert not jax.config.jax_enable_x64
    expected = sm.GLM(y, sm.add_constant(X), peer, offset=OFFSET, freq_weights=WEIGHTS).fit(
        tol=1e-12, tol_criterion="params"
    )
    assert_allclose(np.append(model.intercept_, model.coef_), expected.params, rtol=0, atol=1e-6)
    assert_allclose(model.predict(X, OFFSET), expected.fittedvalues, rtol=1e-6)
    assert_allclose(model.dispersion_, options.get("dispersion", expected.scale), rtol=1e-6)


def test_the_negative_binomials_dispersion_is_that_of_statsmodels():
    model = RobustGLM("negative_binomial", radius=0).fit(X, COUNTS)
    expected = sm.NegativeBinomial(COUNTS, sm.add_constant(X)).fit(method="newton", disp=0, tol=1e-12)
    assert_allclose([model.intercept_, *model.coef_, model.dispersion_], expected.params, atol=1e-6)


def test_the_multinomial_is_that_of_statsmodels():
    expected = sm.MNLogit(LABELS, sm.add_constant(X)).fit(disp=0, tol=1e-12).predict()
    model = RobustLogisticRegression(radius=0).fit(X, LABELS)
    assert_allclose(model.predict_proba(X), expected, atol=1e-6)
    assert_allclose(model.predict_log_proba(X), np.log(expected), atol=1e-5)
    centred_logits = np.log(expected) - np.log(expected).mean(axis=1, keepdims=True)
    assert_allclose(model.decision_function(X), centred_logits, atol=1e-5)
    assert_allclose(model.intercept_ + X @ model.coef_.T, centred_logits, atol=1e-5)


@pytest.mark.parametrize("shift", [0, 0.02])
def test_a_given_radius_is_the_kernels_fit(shift):
    x = sm.add_constant(X)
    nominal = (dr.empirical_nominal if shift else dr.mle_nominal)(POISSON, x, COUNTS, baseline=np.log(COUNTS.mean()))
    model, fit = RobustGLM(radius=0.01, shift=shift).fit(X, COUNTS), dr.solve(POISSON, nominal, shift=shift, rho=0.01)
    assert_allclose(np.append(model.intercept_, model.coef_), fit.w, atol=1e-6)
    assert_allclose([model.worst_weight_, model.worst_mean_], [fit.q, fit.mean], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"radius": 0.02}, {"shift": 0.02}])
@pytest.mark.parametrize(
    ("family", "y", "unit"), [("poisson", COUNTS, 1), ("gaussian", AMOUNTS, 1e5), slow("gamma", AMOUNTS, 1e-5)]
)
def test_units_and_origins_do_not_matter(family, y, unit, options):
    offset, moved = OFFSET * (family != "gaussian"), X * [1e6, -1e-6, 1] + [0, 0, 2000]
    expected = RobustGLM(family, **options).fit(X, y, offset=offset).predict(X, offset)
    offset = offset + np.log(365) * (family != "gaussian")
    assert_allclose(
        RobustGLM(family, **options).fit(moved, unit * y, offset=offset).predict(moved, offset) / unit,
        expected,
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("labels", [slow(LABELS), LABELS > 0])
def test_the_order_of_the_classes_does_not_matter(labels):
    first, second = (RobustLogisticRegression().fit(X, y).predict_proba(X) for y in (labels * 1, -1 * labels))
    assert_allclose(first, second[:, ::-1], atol=1e-6)


@pytest.mark.parametrize("name", ["radius", "shift"])
def test_a_collapse_warns_with_the_largest_value_that_avoids_it(name):
    with pytest.warns(CollapseWarning, match=f"largest {name}") as caught:
        assert not RobustGLM(**({"radius": 0} | {name: 50})).fit(X, COUNTS).coef_.any()
    limit = float(re.search(r"about (\S+)\.$", str(caught[0].message))[1])
    assert RobustGLM(**({"radius": 0} | {name: limit})).fit(X, COUNTS).coef_.any()
    with pytest.warns(CollapseWarning):
        RobustGLM(**({"radius": 0} | {name: 1.02 * limit})).fit(X, COUNTS)


@pytest.mark.slow
def test_a_shift_protects_against_a_hidden_minority():
    ((shifted, mle, *_),) = hidden_minority("poisson", 1)
    assert shifted < 0.95 * mle


def test_a_one_norm_selects_columns():
    model = RobustGLM(l1=0.2, l2=0).fit(X, COUNTS, offset=OFFSET)
    assert list(model.coef_ == 0) == [False, False, True]


def test_the_coverage_radius_is_chi_squared():
    model = RobustGLM(radius="coverage", weights_are="frequency").fit(X, COUNTS, 100 * WEIGHTS)
    assert_allclose(model.radius_, 1.920729, rtol=1e-6)


def test_data_sets_of_other_sizes_compile_nothing():
    RobustGLM().fit(X, COUNTS).predict(X)
    with CompileCounter() as compiled:
        for rows, columns in ((30, 2), (41, 3), (57, 1)):
            RobustGLM().fit(X[:rows, :columns], COUNTS[:rows]).predict(X[:rows, :columns])
    assert compiled.count == 0


def test_a_grid_search_over_a_pipeline_scores_each_radius_and_takes_the_best():
    radii = [0.1, 0.0, 0.05]

    def held_out_score(radius, train, test):
        predicted = RobustGLM(radius=radius).fit(X[train], COUNTS[train]).predict(X[test])
        return d2_tweedie_score(COUNTS[test], predicted, power=1)

    by_hand = [np.mean([held_out_score(radius, *split) for split in KFold(3).split(X)]) for radius in radii]
    assert np.min(np.diff(np.sort(by_hand))) > 1e-3
    best = radii[np.argmax(by_hand)]

    pipeline = make_pipeline(StandardScaler(), RobustGLM())
    search = GridSearchCV(pipeline, {"robustglm__radius": radii}, cv=KFold(3)).fit(X, COUNTS)
    assert_allclose(search.cv_results_["mean_test_score"], by_hand, atol=1e-6)
    assert search.best_estimator_[-1].radius_ == best
    assert_allclose(search.predict(X), RobustGLM(radius=best).fit(X, COUNTS).predict(X), rtol=1e-6)
    assert_allclose(search.score(X, COUNTS), d2_tweedie_score(COUNTS, search.predict(X), power=1))


def test_ways_to_see_a_fit():
    frame = pd.DataFrame(X, columns=["age", "dose", "noise"])
    model = RobustGLM().fit(frame, COUNTS)
    assert f"observed {COUNTS.sum():.0f}" in model.summary() and "age" in model.summary()
    assert set(model.cv_results_["parameter"]) == {"l2", "radius"}
    curve = model.stress_curve(frame, COUNTS)
    assert np.all(np.diff(curve["deviance"]) > 0)
    assert_allclose(curve["deviance"][0], sm.families.Poisson().deviance(COUNTS, model.predict(frame)) / 60)


def test_the_validation_surface_is_the_tuning_of_the_radius_at_each_shift():
    surface = RobustGLM(radius=0).validation_surface(X, COUNTS, shifts=[0, 0.01])
    assert list(surface["shift"].unique()) == [0, 0.01]
    for shift, found in surface.groupby("shift"):
        model = RobustGLM(shift=shift).fit(X, COUNTS)
        expected = model.cv_results_.query("parameter == 'radius'")
        assert_allclose(found[["radius", "deviance"]], expected[["value", "deviance"]])
        assert_allclose(found["fraction"] * model.collapse_radius_, found["radius"])


def test_a_warning_points_to_the_line_that_called_the_estimator():
    with pytest.warns(CollapseWarning) as caught:
        RobustGLM(radius=50).fit(X, COUNTS)
    assert caught[0].filename == __file__


def test_a_users_splits_are_scored_as_they_are():
    splits = list(GroupKFold(3).split(X, groups=np.arange(60) // 12))
    found = RobustGLM(l2=0, cv=splits).fit(X, COUNTS, WEIGHTS).cv_results_
    poisson, total = sm.families.Poisson(), 0
    for train, test in splits:
        fit = sm.GLM(COUNTS[train], sm.add_constant(X[train]), poisson, freq_weights=WEIGHTS[train]).fit()
        total += poisson.deviance(COUNTS[test], fit.predict(sm.add_constant(X[test])), freq_weights=WEIGHTS[test])
    assert_allclose(found["deviance"][0], total / WEIGHTS.sum(), rtol=1e-6)


def test_groups_keep_the_tuning_from_learning_their_noise():
    rng, group = np.random.default_rng(0), np.arange(60) // 5
    x, y = rng.normal(size=(12, 10))[group], rng.normal(size=12)[group] + rng.normal(size=60) / 10
    plain, grouped = (RobustGLM("gaussian").fit(x, y, groups=groups).coef_ for groups in (None, group))
    assert np.linalg.norm(grouped) < np.linalg.norm(plain) / 3


@pytest.mark.parametrize(
    ("model", "y"),
    [(RobustGLM(), COUNTS), (RobustGLM("bernoulli"), COUNTS > 1), slow(RobustLogisticRegression(), LABELS)],
)
def test_a_tuned_radius_keeps_the_total(model, y):
    model.set_params(l2=0.01).fit(X, y, WEIGHTS)
    fitted = getattr(model, "predict_proba", model.predict)(X)
    assert model.radius_ > 0
    assert_allclose(WEIGHTS @ fitted, WEIGHTS @ (y if fitted.ndim == 1 else np.eye(3)[y]), rtol=1e-9)


@pytest.mark.parametrize("radius", ["cv", 0])
@pytest.mark.parametrize("family", ["gaussian", slow("gamma"), "poisson", slow("tweedie")])
def test_a_y_with_no_noise_is_fitted(family, radius):
    plane = 3 + X @ [0.5, -0.3, 0]
    for y in (np.full(60, 2.7), np.full(60, 3), plane if family == "gaussian" else np.exp(plane)):
        assert_allclose(RobustGLM(family, radius).fit(X, y).predict(X), y, rtol=1e-5)


def test_the_default_finds_a_bend_in_raw_years():
    year = np.arange(1960.0, 2020)
    mean = 20 * np.exp(-(((year - 1990) / 20) ** 2))
    x = np.column_stack([year, year**2])
    assert_allclose(RobustGLM().fit(x, np.random.default_rng(0).poisson(mean)).predict(x), mean, rtol=0.3)


@pytest.mark.slow
def test_the_default_fits_iris_without_a_warning():
    x, y = load_iris(return_X_y=True)
    assert RobustLogisticRegression().fit(x, y).score(x, y) > 0.95


def test_the_score_compares_with_a_null_model_that_keeps_the_offset():
    model = RobustGLM(radius=0).fit(X, COUNTS, offset=5 * OFFSET)
    expected = sm.GLM(COUNTS, sm.add_constant(X), sm.families.Poisson(), offset=5 * OFFSET).fit()
    assert_allclose(model.score(X, COUNTS, offset=5 * OFFSET), 1 - expected.deviance / expected.null_deviance)
    classifier = RobustLogisticRegression(0).fit(X, COUNTS > 1, offset=OFFSET)
    for method in (model.score, model.stress_curve, model.bootstrap, model.validation_surface, classifier.score):
        with pytest.raises(ValueError, match="fitted with an offset"):
            method(X, COUNTS > 1)
