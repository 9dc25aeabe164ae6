"""A given shift among groups, beside minimax fits by SciPy and CVXPY, and in every way that its data can be written."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.base import clone
from sklearn.metrics import mean_tweedie_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from tests.cases import slow, slow_except

RNG = np.random.default_rng(0)
SITE = np.repeat(["north", "east", "south"], [120, 50, 30])
# Few distinct rows, so that every cell would mix the sites.
X = RNG.integers(-2, 3, (200, 2)) / 2
ETA = 0.5 + np.where(SITE == "south", -0.6, 0.6) * X[:, 0] + 0.3 * X[:, 1]
Y = ETA + 0.5 * RNG.normal(size=200)
COUNTS = RNG.poisson(np.exp(ETA))
AMOUNTS = RNG.gamma(5, np.exp(ETA) / 5)
SUCCESSES = RNG.binomial(4, special.expit(2 * ETA - 1))
LABELS = (SUCCESSES > 2).astype(int)
CLASSES = np.digitize(Y, [0.2, 0.9])
WEIGHTS = RNG.integers(1, 4, 200)
DESIGN = np.column_stack([np.ones(200), X])
MEMBERS = np.unique(SITE)[:, None] == SITE
SHIFT = 0.05


def among_groups(family="gaussian", **arguments):
    arguments = {"shift": SHIFT, "shift_among": "groups"} | arguments
    return RobustLogisticRegression(**arguments) if family is None else RobustGLM(family, **arguments)


def coefficients(model):
    return np.append(model.intercept_, model.coef_)


def minimax(deviances, start, weights=1.0):
    """Minimise the dual of the worst mean of the groups' deviances. Return w, those deviances, and the worst shares."""
    weighted = MEMBERS * weights
    share = weighted.sum(axis=1) / weighted.sum()

    def by_group(w):
        return weighted @ deviances(w) / weighted.sum(axis=1)

    def dual(point):
        beta = np.exp(point[-1])
        return beta * (SHIFT + special.logsumexp(by_group(point[:-1]) / beta, b=share))

    point = optimize.minimize(dual, np.append(start, 0), jac="3-point", options={"gtol": 1e-9}).x
    w = point[:-1]
    return w, by_group(w), special.softmax(np.log(share) + by_group(w) / np.exp(point[-1]))


def assert_is_minimax(model, deviances, start, weights=1.0):
    w, deviance, worst_share = minimax(deviances, start, weights)
    assert model.converged_
    assert_allclose(model.group_results_["deviance"], deviance, rtol=2e-4)
    assert_allclose(model.group_results_["worst_case_share"], worst_share, atol=5e-4)
    assert_allclose(MEMBERS @ model.worst_weight_, worst_share, atol=5e-4)
    return w


def poisson_deviance(y, mean):
    return 2 * special.kl_div(y, mean)


def binomial_deviance(y, trials, probability):
    return poisson_deviance(y, trials * probability) + poisson_deviance(trials - y, trials * (1 - probability))


def negative_binomial_deviance(y, eta):
    return 2 * (special.rel_entr(y, np.exp(eta)) - special.rel_entr(y + 2, np.exp(eta) + 2))


def gamma_deviance(y, eta):
    return 2 * (y / np.exp(eta) - 1 - np.log(y) + eta)


def tweedie_deviance(y, eta):
    return 4 * (np.sqrt(y) - np.exp(eta / 2)) ** 2 / np.exp(eta / 2)


FAMILIES = {
    "gaussian": ({}, Y, lambda y, eta: (y - eta) ** 2),
    "poisson": ({}, COUNTS, lambda y, eta: poisson_deviance(y, np.exp(eta))),
    "bernoulli": ({"link": "probit"}, LABELS, lambda y, eta: binomial_deviance(y, 1, stats.norm.cdf(eta))),
    "binomial": ({"trials": 4}, SUCCESSES, lambda y, eta: binomial_deviance(y, 4, special.expit(eta))),
    "exponential": ({}, AMOUNTS, gamma_deviance),
    "gamma": ({}, AMOUNTS, gamma_deviance),
    "negative_binomial": ({"dispersion": 0.5}, COUNTS, negative_binomial_deviance),
    "tweedie": ({}, AMOUNTS * LABELS, tweedie_deviance),
    "inverse_gaussian": ({}, 3 + AMOUNTS, lambda y, eta: (y - abs(eta) ** -0.5) ** 2 * abs(eta) / y),
}


@pytest.mark.parametrize("shrink_to", ["baseline", slow("zero")])
@pytest.mark.parametrize("family", slow_except(FAMILIES, "gaussian", "poisson"))
def test_the_fit_minimises_the_worst_mean_of_the_groups_deviances(family, shrink_to):
    arguments, y, deviance = FAMILIES[family]
    model = among_groups(family, radius=0, shrink_to=shrink_to, **arguments).fit(X, y, groups=SITE)
    plain = RobustGLM(family, radius=0, **arguments).fit(X, y)
    w = assert_is_minimax(model, lambda w: deviance(y, DESIGN @ w), coefficients(plain))
    assert_allclose(coefficients(model), w, atol=2e-4)
    unshifted = MEMBERS @ deviance(y, DESIGN @ coefficients(plain)) / MEMBERS.sum(axis=1)
    assert_allclose(model.group_results_["unshifted_deviance"], unshifted, rtol=1e-4)


@pytest.mark.slow
def test_three_classes():
    def deviances(w):
        logits = np.column_stack([DESIGN @ w.reshape(3, 2), np.zeros(200)])
        return -2 * special.log_softmax(logits, axis=1)[np.arange(200), CLASSES]

    model = among_groups(None, radius=0).fit(X, CLASSES, groups=SITE)
    w = assert_is_minimax(model, deviances, np.zeros(6))
    assert_allclose(-2 * model.predict_log_proba(X)[np.arange(200), CLASSES], deviances(w), atol=1e-3)


@pytest.mark.parametrize(("kind", "weights"), [("frequency", WEIGHTS), ("survey", WEIGHTS / 7), ("trials", WEIGHTS)])
def test_weights_count_in_the_shares_and_in_the_means(kind, weights):
    model = among_groups(radius=0, weights_are=kind).fit(X, Y, weights, groups=SITE)
    assert_is_minimax(model, lambda w: (Y - DESIGN @ w) ** 2, np.zeros(3), weights)
    assert_allclose(model.group_results_["share"], MEMBERS @ weights / weights.sum())
    assert model.group_results_["rows"].to_dict() == {"east": 50, "north": 120, "south": 30}


def test_an_exposure_is_the_same_as_a_column_an_offset_or_the_weight_of_a_rate():
    years = WEIGHTS / 2
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "years": years})
    for model in (
        among_groups("poisson", radius=0, exposure="years").fit(frame, COUNTS, groups=SITE),
        among_groups("poisson", radius=0).fit(X, COUNTS, offset=np.log(years), groups=SITE),
        among_groups("poisson", radius=0, weights_are="exposure").fit(X, COUNTS / years, years, groups=SITE),
    ):
        assert_is_minimax(model, lambda w: poisson_deviance(COUNTS, years * np.exp(DESIGN @ w)), np.zeros(3))


def test_a_poisson_y_that_is_not_a_count_has_its_deviance_in_its_own_unit():
    model = among_groups("poisson").fit(X, 1000 * AMOUNTS, groups=SITE)
    expected = [mean_tweedie_deviance(1000 * AMOUNTS[rows], model.predict(X[rows]), power=1) for rows in MEMBERS]
    assert_allclose(model.group_results_["deviance"], expected)


@pytest.mark.slow
def test_proportions_give_the_fit_of_their_trials():
    shares = among_groups("bernoulli", shift="cv").fit(X, SUCCESSES / 4, np.full(200, 4), groups=SITE)
    labels = (np.arange(4) < SUCCESSES[:, None]).ravel()
    trials = among_groups(None, shift="cv").fit(X.repeat(4, axis=0), labels, groups=SITE.repeat(4))
    assert shares.shift_ > 0
    assert_allclose(coefficients(shares), coefficients(trials), atol=1e-6)
    assert_allclose(shares.group_results_["deviance"], trials.group_results_["deviance"], rtol=1e-6)


@pytest.mark.parametrize("l1", [0, slow(0.1)])
def test_a_large_shift_minimises_the_largest_deviance_beside_the_penalties(l1):
    model = among_groups(shift=10, radius=0, l1=l1, l2=0.05).fit(X, Y, groups=SITE)
    w = cp.Variable(3)
    largest = cp.maximum(*(cp.sum_squares(Y[rows] - DESIGN[rows] @ w) / rows.sum() for rows in MEMBERS))
    slopes = cp.multiply(X.std(axis=0), w[1:])
    penalty = 0.05 * cp.sum_squares(slopes) + l1 * Y.std() * cp.norm1(slopes)
    cp.Problem(cp.Minimize(largest / 2 + penalty)).solve(solver=cp.CLARABEL)
    assert_allclose(coefficients(model), w.value, atol=1e-4)


def test_a_radius_lets_the_mean_of_each_groups_own_cells_move():
    radius = 0.02
    model = among_groups(radius=radius, dispersion=1.0).fit(X, Y, groups=SITE)
    cells = pd.DataFrame({"site": SITE, "a": X[:, 0], "b": X[:, 1], "y": Y}).groupby(["site", "a", "b"])["y"]
    rho = radius / cells.transform("size").to_numpy()
    sizes = MEMBERS.sum(axis=1)
    share = special.softmax(np.log(sizes) - MEMBERS @ rho / sizes)

    def worst_deviances(w):
        return (Y - DESIGN @ w) ** 2 + 2 * np.sqrt(2 * rho) * np.abs(DESIGN @ w - Y.mean())

    def worst_mean(w):
        by_group = MEMBERS @ worst_deviances(w) / sizes
        return optimize.minimize_scalar(
            lambda beta: beta * (SHIFT + special.logsumexp(by_group / beta, b=share)), bounds=(1e-4, 10)
        ).fun

    best = optimize.minimize(worst_mean, np.zeros(3), method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-10})
    assert_allclose(coefficients(model), best.x, atol=2e-4)


def test_groups_that_are_also_a_term_of_a_formula():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "site": SITE})
    model = among_groups(radius=0, formula="site + a * b").fit(frame, Y, groups=frame["site"])
    design = np.column_stack([MEMBERS.T, X, X.prod(axis=1)])
    w = assert_is_minimax(model, lambda w: (Y - design @ w) ** 2, np.zeros(6))
    assert_allclose(model.predict(frame), design @ w, atol=5e-4)
    assert model.group_results_.index.name == "site"


@pytest.mark.slow
def test_bad_rows_do_not_make_their_group_the_worst_with_corruption():
    y = Y + 30 * (np.arange(200) < 5)
    fooled = among_groups().fit(X, y, groups=SITE)
    screened = among_groups(corruption=0.1).fit(X, y, groups=SITE)
    assert fooled.group_results_["deviance"].idxmax() == "north"
    assert screened.group_results_["deviance"].idxmax() == "south"
    assert_allclose(screened.coef_, among_groups().fit(X[5:], Y[5:], groups=SITE[5:]).coef_, atol=0.05)


@pytest.mark.parametrize(
    ("groups", "labels"),
    [
        (list(SITE), ["east", "north", "south"]),
        (pd.Categorical(SITE, ["south", "west", "north", "east"]), ["south", "north", "east"]),
        (pd.Series(SITE).map({"south": 2.5, "north": -7, "east": 1e9}), [-7, 2.5, 1e9]),
        (pd.Series(SITE).map({"south": 1, "north": "b", "east": "a"}), [1, "a", "b"]),
        (pd.to_datetime(np.where(SITE == "east", "2004", "2005")), pd.to_datetime(["2004", "2005"])),
    ],
)
def test_the_table_has_the_users_labels(groups, labels):
    model = among_groups(radius=0).fit(X, Y, groups=groups)
    assert list(model.group_results_.index) == list(labels)
    squares = pd.Series((Y - model.predict(X)) ** 2)
    expected = [squares[pd.Series(groups) == label].mean() for label in labels]
    assert_allclose(model.group_results_["deviance"], expected)


def test_a_group_with_no_weight_is_left_out():
    kept = SITE != "east"
    model = among_groups().fit(X, Y, kept.astype(int), groups=SITE)
    without = among_groups().fit(X[kept], Y[kept], groups=SITE[kept])
    pd.testing.assert_frame_equal(model.group_results_, without.group_results_)


def test_the_errors_are_those_of_independent_rows():
    model = among_groups().fit(X, Y, groups=SITE)
    plain = RobustGLM("gaussian").fit(X, Y)
    assert plain.group_results_ is None
    pd.testing.assert_frame_equal(model.conf_int(), plain.conf_int(), rtol=1e-6)
    assert "200 independent rows" in model.summary()
    widths = [table["upper"] - table["lower"] for table in (model.bootstrap(X, Y, groups=SITE), plain.conf_int())]
    assert_allclose(*widths, rtol=0.15)


def test_a_pipeline_a_clone_and_a_pickle_give_the_same_fit():
    model = among_groups().fit(X, Y, groups=SITE)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), clone(model).set_fit_request(groups=True)).fit(X, Y, groups=SITE)
        assert_allclose(pipeline.predict(X), model.predict(X), atol=1e-6)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).group_results_, model.group_results_)


@pytest.mark.parametrize(
    ("arguments", "groups", "cause"),
    [
        ({}, None, "needs groups="),
        ({"shift": "cv"}, None, 'shift_among="groups" needs groups='),
        ({"shift_among": "sites"}, SITE, "'shift_among' parameter .* 'rows', 'groups', but is 'sites'"),
        ({}, [None, *SITE[1:]], "groups .*missing"),
        ({}, [np.nan, *SITE[1:]], "groups .*missing"),
        ({}, SITE[1:], "groups must have shape"),
    ],
)
def test_a_mistake_is_named(arguments, groups, cause):
    with pytest.raises(ValueError, match=cause):
        among_groups(**arguments).fit(X, Y, groups=groups)
