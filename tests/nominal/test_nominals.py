import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from tests.cases import BERNOULLI, CELLS, FAMILIES, POISSON, random_rows, stack


def test_cells_are_those_of_a_pandas_group_by():
    x, y = random_rows(0)
    rng = np.random.default_rng(0)
    weights, offset = rng.integers(0, 4, len(y)).astype(float), rng.integers(2, size=len(y)) * 0.5
    nominal = dr.empirical_nominal(POISSON, x, y, weights=weights, offset=offset)
    frame = pd.DataFrame(x).assign(offset=offset, weights=weights, total=weights * y)[weights > 0]
    groups = frame.groupby([0, 1, 2, "offset"], sort=False).sum()
    assert_array_equal(np.column_stack([nominal.x, nominal.offset]), groups.index.tolist())
    assert_allclose(nominal.count, groups.weights)
    assert_allclose(nominal.p, groups.weights / weights.sum())
    assert_allclose(nominal.mean, groups.total / groups.weights)


def test_boundary_means_are_exact_and_zero_has_one_sign():
    x, weights = np.array([[0.0], [-0.0], [0.0], [1.0]]), [0.1, 0.7, 0.3, 1]
    assert_array_equal(dr.empirical_nominal(FAMILIES["binomial"], x, [5, 5, 5, 0], weights=weights).mean, [5, 0])
    nominal = dr.empirical_nominal(FAMILIES["categorical"], x, [0, 1, 1, 2], weights=weights)
    assert_array_equal(FAMILIES["categorical"].masses(nominal.mean)[:, 2], [0, 1])


def test_mle_nominal_has_statsmodels_fitted_means():
    x, y = random_rows(1)
    nominal = dr.mle_nominal(POISSON, x, y, cells=CELLS)
    fitted = sm.GLM(y, x, sm.families.Poisson()).fit(tol=1e-13).predict(np.asarray(nominal.x))
    assert_allclose(nominal.mean, fitted, rtol=1e-9)


@pytest.mark.slow
def test_a_batch_is_built_and_fitted_under_vmap_and_a_bad_data_set_stays_in_its_lane():
    x, y = stack([random_rows(seed, distinct=5 + seed) for seed in range(3)] + [random_rows(3, distinct=40)])
    y[2, 7] = -1

    def fit(x, y):
        return dr.solve(POISSON, dr.empirical_nominal(POISSON, x, y, cells=CELLS), 0.1, 0.01)

    batch = jax.jit(jax.vmap(fit))(x, y)
    assert_array_equal(batch.status, [0, 0, dr.Status.NOT_FINITE, dr.Status.NOT_FINITE])
    assert_allclose(batch.value[:2], [fit(x[i], y[i]).value for i in range(2)], atol=1e-9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y": [1, np.nan, 2]}, r"y holds NaN.*row 1"),
        ({"y": [1, 2, -1]}, r"Poisson cannot produce.*row 2"),
        ({"y": [1, 2]}, "each of the 3 rows"),
        ({"y": ["a", "b", "c"]}, "y must be an array of numbers"),
        ({"x": [[1], [np.inf], [0]]}, "x holds NaN or infinity"),
        ({"x": [1, 2, 3]}, r"shape \(rows, columns\)"),
        ({"weights": [1, -1, 1]}, "weights must be"),
        ({"weights": [0, 0, 0]}, "all 0"),
        ({"offset": [0, -np.inf, 0]}, "offset holds"),
        ({"cells": 2}, "3 distinct rows"),
    ],
)
def test_bad_rows_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        dr.empirical_nominal(POISSON, **({"x": [[1.0], [2.0], [3.0]], "y": [0, 1, 2]} | change))


def test_separated_classes_have_no_mle_nominal():
    x, _ = random_rows(0)
    with pytest.raises(ValueError, match=r"no MLE.*separated"):
        dr.mle_nominal(BERNOULLI, x, x[:, 1] > 0, cells=CELLS)
