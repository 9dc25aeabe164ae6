"""The limit laws against SciPy, statsmodels and the known values of a three-cell design."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import integrate, stats

import drmle_jax as dr
from experiments.common.populations import POPULATIONS
from tests.cases import FAMILIES, POISSON, random_rows


def test_the_three_cell_design_has_its_known_bias_spread_and_leverages():
    bias, covariance = jax.jit(dr.theory.asymptotics)(*POPULATIONS["Poisson"], 1.0)
    assert_allclose([bias, np.sqrt(np.diag(covariance))], [[-0.494, -1.234], [0.858, 1.101]], atol=5e-4)
    assert_allclose(
        dr.theory.limit_law(*POPULATIONS["Poisson"], nominal="mle").weights[:, 0],
        [0.466, 0.607, 0.928],
        atol=5e-4,
    )


@pytest.mark.slow
def test_the_leverages_of_three_classes_sum_to_the_number_of_coefficients():
    assert_allclose(dr.theory.limit_law(*POPULATIONS["categorical"], nominal="mle").weights.sum(), 4)


def test_the_interval_corrects_for_a_bias_towards_the_baseline():
    family, x, p, w0 = POPULATIONS["Poisson"]
    # The offset holds the whole of the true model. A baseline at twice that reverses the design's known bias.
    natural = x @ w0
    nominal = dr.Nominal(x=x, p=p, mean=np.exp(natural), count=100 * p, offset=natural, baseline=2 * natural)
    lower, upper = jax.jit(dr.theory.wald_interval)(family, nominal, np.zeros(2), radius=1.0, level=0.9)
    assert_allclose((lower + upper) / 2, [-0.0494, -0.1234], atol=5e-5)
    assert_allclose((upper - lower) / 2 / stats.norm.ppf(0.95), [0.0858, 0.1101], atol=5e-5)


def test_a_true_lambda_of_zero_has_no_normal_limit():
    assert np.isnan(dr.theory.asymptotics(*POPULATIONS["Poisson"][:3], [0.0, 1.0], 1.0).bias).all()


def test_unequal_weights_match_a_convolution():
    law = dr.theory.LimitLaw(np.array([[0.9, 0.2]]))
    for z in (0.05, 0.5, 4.0):
        expected = integrate.quad(
            lambda t, z=z: stats.chi2.pdf(t, 1) * stats.chi2.cdf((2 * z - 0.2 * t) / 0.9, 1), 0, 10 * z
        )[0]
        assert_allclose(law.cdf(z), expected, atol=1e-7)
        assert_allclose(law.quantile(expected), z, rtol=1e-4)


def test_coverage_radii_are_chi_squared_quantiles():
    count = np.array([10.0, 0, 40])
    assert_allclose(
        jax.jit(dr.theory.coverage_radii)(POISSON, count),
        stats.chi2.ppf(0.95, 1) / np.array([20, np.inf, 80]),
    )
    together = dr.theory.coverage_radii(FAMILIES["categorical"], count, 0.9, simultaneous=True)
    assert_allclose(together[0], stats.chi2.ppf(0.95, 2) / 20)


def test_the_uncorrected_interval_is_statsmodels():
    x, y = random_rows(0)
    peer = sm.GLM(y, x, sm.families.Poisson()).fit(tol=1e-13)
    interval = dr.theory.wald_interval(POISSON, dr.empirical_nominal(POISSON, x, y), peer.params)
    assert_allclose(np.transpose(interval), peer.conf_int(), atol=1e-7)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 2e-5), (np.float64, 1e-11)])
@pytest.mark.parametrize("terms", [1, 2, 7, 199, 5000])
@pytest.mark.slow
def test_the_law_of_many_terms_is_chi_squared(terms, dtype, error):
    levels = np.array([1e-6, 0.05, 0.5, 0.95, 1 - 1e-6])
    z = (stats.chi2.ppf(levels, terms) / 2).astype(dtype)
    law = dr.theory.LimitLaw(np.append(np.ones(terms, dtype), dtype(0))[None])
    assert_allclose(law.cdf(z[:, None])[:, 0], stats.chi2.cdf(2 * z.astype(float), terms), atol=error)
    assert_allclose(law.quantile(0.95), z[3], rtol=100 * error)


@pytest.mark.slow
def test_the_mle_nominal_of_200_classes_in_float32():
    arguments = np.ones((1, 1), np.float32), np.ones(1, np.float32), np.zeros((1, 199), np.float32)
    law = dr.theory.limit_law(dr.families.categorical(200), *arguments, nominal="mle")
    assert_allclose(law.quantile(0.95), stats.chi2.ppf(0.95, 199) / 2, rtol=1e-4)


@pytest.mark.slow
def test_a_raw_year_in_float32_has_statsmodels_interval_and_a_copy_has_none():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(500), rng.integers(2021, 2025, 500), rng.integers(3, size=500)])
    y = rng.poisson(3, 500)
    peer = sm.GLM(y, x, sm.families.Poisson()).fit()
    nominal = dr.empirical_nominal(POISSON, x[:, [0, 1, 2, 2]].astype(np.float32), y)
    lower, upper = dr.theory.wald_interval(POISSON, nominal, np.append(peer.params, 0))
    assert_allclose(np.transpose([lower, upper])[:2], peer.conf_int()[:2], rtol=1e-3)
    assert np.isnan(lower[2:]).all()
