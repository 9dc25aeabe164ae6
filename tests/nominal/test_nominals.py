import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from drmle_jax.nominal.narrowing import check_narrowing
from drmle_jax.nominal.pooling import cell_means
from tests.cases import BERNOULLI, CELLS, FAMILIES, POISSON, random_rows, stack


def test_cells_are_those_of_a_pandas_group_by():
    x, y = random_rows(0)
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 4, len(y)).astype(float)
    offset = rng.integers(2, size=len(y)) * 0.5
    baseline = rng.integers(2, size=len(y)) * 0.25
    nominal = dr.empirical_nominal(POISSON, x, y, weights=weights, offset=offset, baseline=baseline)
    frame = pd.DataFrame(x).assign(offset=offset, baseline=baseline, weights=weights, total=weights * y)[weights > 0]
    groups = frame.groupby([0, 1, 2, "offset", "baseline"], sort=False).sum()
    assert_array_equal(np.column_stack([nominal.x, nominal.offset, nominal.baseline]), groups.index.tolist())
    assert_allclose(nominal.count, groups.weights)
    assert_allclose(nominal.p, groups.weights / weights.sum())
    assert_allclose(nominal.mean, groups.total / groups.weights)


def test_boundary_means_are_exact_and_zero_has_one_sign():
    x = np.array([[0.0], [-0.0], [0.0], [1.0]])
    weights = [0.1, 0.7, 0.3, 1]
    assert_array_equal(dr.empirical_nominal(FAMILIES["binomial"], x, [5, 5, 5, 0], weights=weights).mean, [5, 0])
    nominal = dr.empirical_nominal(FAMILIES["categorical"], x, [0, 1, 1, 2], weights=weights)
    assert_array_equal(FAMILIES["categorical"].masses(nominal.mean)[:, 2], [0, 1])


def test_traced_rows_are_pooled_alike_and_too_few_cells_give_nan():
    pool = jax.jit(lambda x, y: dr.empirical_nominal(POISSON, x, y, cells=3))
    y = np.array([1.0, 2, 3, 6])
    nominal = pool(np.array([[2.0], [0.0], [2.0], [-0.0]]), y)
    assert_array_equal(nominal.x[:2, 0], [2, 0])
    assert_array_equal(nominal.mean[:2], [2, 4])
    assert_array_equal(nominal.count, [2, 2, 0])
    assert np.isnan(pool(np.arange(4.0)[:, None], y).mean).all()


def test_rows_with_their_own_numbers_of_trials_are_not_pooled():
    nominal = dr.empirical_nominal(dr.families.binomial([2, 5]), np.ones((2, 1)), [1, 4], weights=[1, 3])
    assert_array_equal([nominal.p, nominal.mean, nominal.count], [[0.25, 0.75], [1, 4], [1, 3]])


def test_cell_means_in_numpy_are_weighted_averages_and_0_in_an_empty_cell():
    values = np.array([[1.0, 10], [2, 20], [5, 50]])
    count, mean = cell_means(values, weights=np.array([1.0, 2, 3]), cell=np.array([2, 0, 2]), cells=4)
    assert_array_equal(count, [2, 0, 4, 0])
    assert_array_equal(mean, [[2, 20], [0, 0], [4, 40], [0, 0]])


def test_float32_refuses_columns_that_rounding_would_change_unless_their_rows_have_no_weight():
    time = 1.7e9 + np.arange(20.0)
    x = np.column_stack([np.ones(20), time])
    with pytest.raises(ValueError, match="float32 cannot hold x: rounding column 1"):
        check_narrowing(x, None, np.dtype(np.float32))
    check_narrowing(x, np.arange(20) == 0, np.dtype(np.float32))
    check_narrowing(x - [0, time[0] + 0.1], None, np.dtype(np.float32))


def test_a_variance_that_rounds_to_0_is_refused():
    family = FAMILIES["gaussian_mean_variance"]
    x = np.ones((2, 1), np.float32)
    with pytest.raises(ValueError, match="float32 cannot hold the variance"):
        dr.empirical_nominal(family, x, np.float32([10_000, 10_001]))
    assert_array_equal(dr.empirical_nominal(family, x, np.float32([0, 1])).mean, [[0.5, 0.5]])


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
        ({"baseline": [0, np.nan, 0]}, "baseline must hold"),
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
