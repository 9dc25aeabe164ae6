"""Slips that users make, and odd models, get a clear answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression

RNG = np.random.default_rng(0)
X = pd.DataFrame({"arm": np.repeat(["a", "b", "c"], 10), "years": RNG.uniform(1, 3, 30)})
Y = RNG.poisson(4 * X["years"])


def fit(table=X, y=Y, **arguments):
    return RobustGLM(exposure="years", radius=0).fit(table, y, **arguments)


@pytest.mark.parametrize("method", ["bootstrap", "residuals", "log_likelihood"])
def test_forgotten_weights_are_refused(method):
    model = fit(sample_weight=1 + np.arange(30) % 3)
    with pytest.raises(ValueError, match="fitted with weights"):
        getattr(model, method)(X, Y)


@pytest.mark.parametrize("argument", ["groups", "sample_weight"])
def test_the_name_of_a_column_is_no_column(argument):
    with pytest.raises(ValueError, match=r"Pass X\['arm'\]"):
        fit(**{argument: "arm"})


def test_a_level_of_significance_is_noticed():
    with pytest.warns(UserWarning, match="asks for a 5% interval"):
        fit().conf_int(0.05)


def test_a_level_with_no_exposure_is_left_out():
    is_exposed = X["arm"] != "a"
    with_those_rows = fit(X.assign(years=X["years"] * is_exposed), Y * is_exposed).conf_int()
    without = fit(X[is_exposed], Y[is_exposed]).conf_int()
    assert list(with_those_rows.index) == list(without.index)
    assert_allclose(with_those_rows, without)


def test_an_intercept_alone_has_no_term_to_test():
    with pytest.raises(ValueError, match="only an intercept"):
        fit(X[["years"]]).test_terms()


def test_labels_are_printed_as_plain_text():
    labels = np.array([np.str_("no"), np.str_("yes")], object)[np.arange(30) % 2]
    assert "modelled class: 'yes'" in RobustLogisticRegression(radius=0).fit(X, labels).summary()
