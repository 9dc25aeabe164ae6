"""The four readings of the weights, and the refusal of weights whose reading is not plain."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 3))
DESIGN = sm.add_constant(X)
LARGE = RNG.integers(1000, 9000, 240)
SMALL = RNG.integers(4, 30, 240)
LABELS = RNG.integers(0, 2, 240)
COUNTS = RNG.poisson(np.exp(0.5 + 0.3 * X[:, 0]))
AVERAGES = X[:, 0] + RNG.normal(size=240) / np.sqrt(SMALL)
CHOICES = '"frequency".*"trials".*"exposure".*"survey"'


def unshrunken(family, **options):
    return RobustGLM(family, radius=0, l2=0.01, **options)


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (RobustLogisticRegression(), X, LABELS),
        (RobustLogisticRegression(), X > 0, LABELS),
        (RobustGLM("poisson"), X, COUNTS),
        (RobustGLM("gaussian"), X > 0, AVERAGES),
        (RobustGLM("tweedie"), X, COUNTS * np.exp(AVERAGES)),
    ],
    ids=["labels", "labels by category", "counts", "measurements by category", "premiums"],
)
def test_large_whole_weights_are_refused_with_the_choices(model, x, y):
    with pytest.raises(ValueError, match=CHOICES):
        model.fit(x, y, LARGE)


def test_smaller_unclear_weights_get_a_fit_but_no_errors():
    model = unshrunken("gaussian").fit(X, AVERAGES, SMALL)
    assert_allclose(model.coef_, unshrunken("gaussian", weights_are="frequency").fit(X, AVERAGES, SMALL).coef_)
    with pytest.raises(ValueError, match=CHOICES):
        model.conf_int()
    with pytest.raises(ValueError, match=CHOICES):
        model.bootstrap(X, AVERAGES, SMALL)
    assert "weights_are" in model.summary()


@pytest.mark.parametrize(("cells", "kept_columns"), [(120, 3), (8, 1)], ids=["whole", "less two factors"])
def test_a_frequency_table_is_plain_however_large_its_counts(cells, kept_columns):
    x = np.tile(X[:cells] if kept_columns == 3 else X[:cells, :1] > 0, (2, 1)).astype(float)
    y = np.repeat([0, 1], cells)
    counts = LARGE[: 2 * cells]
    expected = sm.GLM(y, sm.add_constant(x), sm.families.Binomial(), freq_weights=counts).fit()
    assert_allclose(unshrunken("bernoulli").fit(x, y, counts).conf_int()["std_error"], expected.bse, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "y", "peer"),
    [("bernoulli", LABELS, sm.families.Binomial()), ("poisson", COUNTS, sm.families.Poisson())],
    ids=["labels", "counts"],
)
@pytest.mark.parametrize("design", ["unrelated", "by a column", "by the outcome"])
def test_survey_weights_count_by_their_ratios(family, y, peer, design):
    weights = LARGE * {"unrelated": 1, "by a column": 1 + 9 * (X[:, 0] > 0), "by the outcome": 1 + 4 * (y == 0)}[design]
    found = unshrunken(family, weights_are="survey").fit(X, y, weights).conf_int()
    mle = sm.GLM(y, DESIGN, peer, var_weights=weights).fit()
    # A GLM's HC2 is that of the last step of its reweighted least squares.
    expected = sm.WLS(mle.resid_working, DESIGN, weights * peer.weights(mle.mu)).fit().HC2_se
    assert_allclose(found["std_error"], expected, rtol=0.1)
    assert_allclose(found, unshrunken(family).fit(X, y, weights / weights.sum()).conf_int(), atol=1e-7)


def test_a_gaussian_survey_has_the_errors_hc2():
    found = unshrunken("gaussian", weights_are="survey").fit(X, AVERAGES, LARGE).conf_int()
    assert_allclose(found["std_error"], sm.WLS(AVERAGES, DESIGN, LARGE).fit().HC2_se)


def test_an_average_is_one_unit():
    model = RobustGLM("gaussian", weights_are="trials").fit(X, AVERAGES, SMALL)
    expected = sm.WLS(AVERAGES, DESIGN, SMALL).fit()
    assert_allclose(model.conf_int()["estimate"], expected.params)
    assert_allclose(model.conf_int()["std_error"], expected.HC2_se, rtol=0.02)
    assert model.dispersion_ == pytest.approx(expected.scale, rel=0.02)


def test_stated_frequencies_are_repeated_rows():
    rows = np.repeat(np.arange(240), SMALL)
    for family, y in (("gaussian", AVERAGES), ("poisson", np.exp(AVERAGES)), ("bernoulli", 1 / (1 + COUNTS))):
        found = unshrunken(family, weights_are="frequency").fit(X, y, SMALL).conf_int()
        assert_allclose(found, unshrunken(family).fit(X[rows], y[rows]).conf_int(), atol=1e-7)


@pytest.mark.parametrize("reading", ["exposure", "trials"])
def test_whole_rates_need_their_reading_stated(reading):
    found = unshrunken("poisson", weights_are=reading).fit(X, COUNTS, SMALL).conf_int()
    assert_allclose(found, unshrunken("poisson").fit(X, COUNTS * SMALL, offset=np.log(SMALL)).conf_int(), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tweedie", "gamma"])
def test_the_unit_of_an_amounts_exposure_does_not_matter(family):
    y = np.exp(AVERAGES) * (COUNTS if family == "tweedie" else 1)
    first, *others = (RobustGLM(family, weights_are="exposure").fit(X, y, LARGE * unit) for unit in (1, 1e-7, 1e4))
    link = sm.families.links.Log()
    peer = sm.families.Tweedie(link, 1.5) if family == "tweedie" else sm.families.Gamma(link)
    expected = sm.GLM(y, DESIGN, peer, var_weights=LARGE).fit(cov_type="HC0")
    assert_allclose(first.conf_int()["std_error"], expected.bse, rtol=0.06)
    for other in others:
        assert_allclose(other.predict(X), first.predict(X), rtol=1e-4)
        assert_allclose(other.conf_int(), first.conf_int(), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "y", "weights", "message"),
    [
        (RobustGLM(weights_are="frequency"), COUNTS, SMALL / 2, "needs whole numbers.*holds [0-9]+.5"),
        (RobustGLM("bernoulli", weights_are="trials"), LABELS, SMALL / 2, "needs whole numbers"),
        (RobustGLM("bernoulli", weights_are="trials"), LABELS / 2, None, "0.5 of 1 is not a whole number"),
        (RobustGLM("gaussian", weights_are="exposure"), AVERAGES, SMALL, "the log link"),
        (RobustLogisticRegression(weights_are="exposure"), LABELS, SMALL, "the log link"),
        (RobustLogisticRegression(weights_are="trials"), LABELS, SMALL, "holds labels"),
    ],
)
def test_a_reading_that_does_not_suit_is_refused(model, y, weights, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, weights)
