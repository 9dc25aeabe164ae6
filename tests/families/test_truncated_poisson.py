"""A family that is not built in, the zero-truncated Poisson, defined in both ways and judged by SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import drmle_jax as dr
from experiments.common.populations import POPULATIONS
from tests.cases import random_rows

pytestmark = pytest.mark.slow


def psi(theta):
    return jnp.exp(theta) + jnp.log(-jnp.expm1(-jnp.exp(theta)))


def draw(key, theta):
    """Draw the first arrival of a Poisson process, given that it comes in time, and count those that follow."""
    first_key, rest_key = jax.random.split(key)
    rate = jnp.exp(theta)
    first = -jnp.log1p(jax.random.uniform(first_key) * jnp.expm1(-rate))
    return 1 + jax.random.poisson(rest_key, rate - first)


POPULATION = POPULATIONS["truncated Poisson"]
DEFINITIONS = {"psi": dr.families.from_log_partition(psi, sample=draw), "base measure": POPULATION.family}


def log_pmf(y, theta):
    return stats.poisson.logpmf(y, np.exp(theta)) - stats.poisson.logsf(0, np.exp(theta))


def ball_ends(mean, rho):
    """The least and greatest mean within KL rho, by sums over the law's values."""
    if mean == 1:
        return 1, 1
    y = np.arange(1, 100)
    centre = optimize.brentq(lambda theta: y @ np.exp(log_pmf(y, theta)) - mean, -20, 4, xtol=1e-14)

    def excess(theta):
        return np.exp(log_pmf(y, theta)) @ (log_pmf(y, theta) - log_pmf(y, centre)) - rho

    thetas = [optimize.brentq(excess, centre, end, xtol=1e-14) for end in (-20, 4)]
    return [y @ np.exp(log_pmf(y, theta)) for theta in thetas]


@pytest.fixture(scope="module")
def rows():
    x, y = random_rows(0, n=80)
    return x[y > 0], y[y > 0]


@pytest.mark.parametrize("how", DEFINITIONS)
def test_the_mle_agrees_with_scipy(how, rows):
    x, y = rows
    expected = optimize.minimize(lambda w: -log_pmf(y, x @ w).mean(), np.zeros(3), jac="3-point", tol=1e-10)
    fit = dr.solve(DEFINITIONS[how], dr.empirical_nominal(DEFINITIONS[how], x, y), 0.0, 0.0, tol=1e-12)
    assert fit.converged
    assert_allclose(fit.w, expected.x, atol=1e-6)
    assert_allclose(fit.value, expected.fun - special.gammaln(y + 1).mean(), rtol=1e-9)


@pytest.mark.parametrize("how", DEFINITIONS)
def test_a_robust_fit_agrees_with_scipy(how, rows):
    rho, shift = 0.01, 0.05
    nominal = jax.device_get(dr.empirical_nominal(DEFINITIONS[how], *rows))
    ends = np.array([ball_ends(mean, rho) for mean in nominal.mean])

    def dual(unknowns):
        theta = nominal.x @ unknowns[:3]
        beta = np.exp(unknowns[3])
        losses = np.log(np.expm1(np.exp(theta))) - np.min(ends * theta[:, None], axis=1)
        return beta * (shift + special.logsumexp(losses / beta, b=nominal.p))

    expected = optimize.minimize(dual, np.full(4, 0.1), method="Nelder-Mead", tol=1e-12, options={"maxiter": 5000})
    fit = dr.solve(DEFINITIONS[how], nominal, rho=rho, shift=shift, tol=1e-12)
    assert fit.converged
    assert_allclose(fit.value, expected.fun, rtol=1e-9)
    assert_allclose(fit.w, expected.x[:3], atol=1e-5)


@pytest.mark.parametrize(("how", "n"), [("psi", 4000), ("base measure", 1e9)])
def test_simulations_follow_both_limit_laws(how, n):
    """The variance of the MLE, and Lemma 4.4, from a sampler of single draws and from multinomial draws."""
    _, x, p, w0 = POPULATION
    repeats = 500
    found = jax.device_get(dr.consistency.simulate(jax.random.key(0), DEFINITIONS[how], x, p, w0, n, repeats))
    assert found.converged.all()

    y = np.arange(1, 100)
    masses = np.exp(log_pmf(y, (x @ w0)[:, None]))
    variances = masses @ y**2 - (masses @ y) ** 2
    whitened = np.sqrt(n) * (found.w - w0) @ np.linalg.cholesky(x.T @ (x * (p * variances)[:, None]))
    assert np.all(stats.kstest(whitened, "norm").pvalue > 1e-3)
    assert np.all(stats.kstest(2 * found.counts * found.kl, stats.chi2(1).cdf).pvalue > 1e-3)
