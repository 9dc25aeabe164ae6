"""Regressions with users' vector families on a continuous covariate, against SciPy.

Every row is a cell of its own, so every empirical mean lies on the boundary. All fits share one shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, i0e
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import drmle_jax as dr
from experiments.stress.hard_problems import draw
from experiments.stress.textbook import TEXTBOOK
from tests.cases import CELLS, COLUMNS, FAMILIES, OWN

pytestmark = pytest.mark.slow


class Regression(NamedTuple):
    """A family, the true coefficients, and SciPy's versions of its law, its Psi and the gradient of that."""

    family: dr.families.Family
    w: np.ndarray
    law: Callable
    psi: Callable
    mean: Callable


def von_mises_psi(theta):
    concentration = jnp.sqrt(theta @ theta + 1e-12**2)
    return jnp.log(i0e(concentration)) + concentration


def von_mises_mean(theta):
    concentration = np.hypot(*theta.T)[:, None]
    return special.i1(concentration) / special.i0(concentration) * theta / concentration


REGRESSIONS = {
    "von Mises": Regression(
        family=dr.families.from_log_partition(
            von_mises_psi, dim=2, statistic=lambda y: jnp.stack([jnp.cos(y), jnp.sin(y)], axis=-1)
        ),
        w=np.array([[2.0, 1.0], [0.5, -1.0], [-0.5, 0.3]]),
        law=lambda theta: stats.vonmises(np.hypot(*theta.T), loc=np.arctan2(theta[:, 1], theta[:, 0])),
        psi=lambda theta: np.log(special.i0(np.hypot(*theta.T))),
        mean=von_mises_mean,
    ),
    "beta": Regression(
        family=dr.families.from_log_partition(
            lambda theta: jnp.sum(gammaln(theta)) - gammaln(jnp.sum(theta)),
            dim=2,
            domain=(0, np.inf),
            statistic=lambda y: jnp.stack([jnp.log(y), jnp.log1p(-y)], axis=-1),
        ),
        w=np.array([[3.0, 4.0], [1.0, -1.0], [-0.5, 0.5]]),
        law=lambda theta: stats.beta(*theta.T),
        psi=lambda theta: special.betaln(*theta.T),
        mean=lambda theta: special.digamma(theta) - special.digamma(theta.sum(axis=1, keepdims=True)),
    ),
}
ROWS = 4 * CELLS
# Three classes, of which the last is the reference.
OWN_CATEGORICAL = dr.families.from_log_partition(
    lambda theta: jax.nn.logsumexp(jnp.append(theta, 0)), dim=2, statistic=FAMILIES["categorical"].statistic
)


def covariates():
    return np.column_stack([np.ones(ROWS), np.random.default_rng(0).uniform(-1, 1, (ROWS, COLUMNS - 1))])


def rows_of(regression):
    x = covariates()
    return x, regression.law(x @ regression.w).rvs(random_state=np.random.default_rng(1))


def minimise(objective, start, **options):
    found = optimize.minimize(lambda w: objective(w.reshape(start.shape)), start.ravel(), method="SLSQP", **options)
    assert found.success
    return found.x.reshape(start.shape), found.fun


def worst_means(regression, natural, lam, rho):
    """Maximise <mu, -lambda> over each ball, by bisection along the line on which Proposition 3.2 puts the answer."""
    low = np.zeros((len(lam), 1))
    high = np.full((len(lam), 1), 0.5)
    for _ in range(55):
        middle = (low + high) / 2
        theta = natural - middle * lam
        mean = regression.mean(theta)
        divergence = regression.psi(natural) - regression.psi(theta) - np.sum(mean * (natural - theta), axis=1)
        is_inside = divergence <= rho
        low = np.where(is_inside[:, None], middle, low)
        high = np.where(is_inside[:, None], high, middle)
    assert_allclose(divergence, rho, rtol=1e-9)
    return mean


@pytest.mark.parametrize("name", REGRESSIONS)
def test_the_mle_of_rows_on_the_boundary_is_scipys(name):
    regression = REGRESSIONS[name]
    x, y = rows_of(regression)
    w, _ = minimise(lambda w: -regression.law(x @ w).logpdf(y).mean(), regression.w, tol=1e-14)

    fit = dr.solve(regression.family, dr.empirical_nominal(regression.family, x, y), eps=0.0, rho=0.0)
    assert fit.converged
    assert_allclose(fit.w, w, atol=1e-4)
    assert_allclose(dr.mle_nominal(regression.family, x, y).mean, regression.mean(x @ w), atol=1e-5)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_robust_fit_minimises_scipys_worst_case(name):
    regression = REGRESSIONS[name]
    family = regression.family
    x, y = rows_of(regression)
    rho = 0.01
    shift = 0.02
    natural = x @ np.asarray(dr.solve(family, dr.empirical_nominal(family, x, y), eps=0.0, rho=0.0).w)

    def risk(w):
        lam = x @ w
        loss = regression.psi(lam) - np.sum(worst_means(regression, natural, lam, rho) * lam, axis=1)
        return optimize.minimize_scalar(
            lambda beta: beta * (shift + special.logsumexp(loss / beta, b=1 / ROWS)),
            bounds=(1e-3, 100),
            options={"xatol": 1e-9},
        ).fun

    fit = dr.solve(family, dr.mle_nominal(family, x, y), rho=rho, shift=shift)
    w, value = minimise(risk, regression.w, tol=1e-13)
    assert fit.converged
    assert_allclose(fit.value, value, atol=1e-8)
    assert_allclose(fit.w, w, atol=1e-3)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_ball_around_one_row_is_refused_with_its_cure(name):
    regression = REGRESSIONS[name]
    nominal = dr.empirical_nominal(regression.family, *rows_of(regression))
    fit = dr.solve(regression.family, nominal, rho=0.01, shift=0.02)
    assert fit.status == dr.Status.MEAN_ON_BOUNDARY
    assert np.isnan(fit.value)
    assert "mle_nominal" in dr.Status(int(fit.status)).message


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_row_with_a_column_of_its_own_has_no_mle(name):
    regression = REGRESSIONS[name]
    x, y = rows_of(regression)
    x[:, -1] = np.arange(ROWS) == 0
    with pytest.raises(ValueError, match=r"no MLE.*keeps falling"):
        dr.mle_nominal(regression.family, x, y)


@pytest.mark.parametrize("shift", [0.0, 0.05])
def test_rows_of_classes_give_the_built_in_familys_fit(shift):
    x = covariates()
    y = np.random.default_rng(2).integers(3, size=ROWS)
    y[x[:, 1] > 0.5] = 0
    own, built_in = (
        dr.solve(family, dr.empirical_nominal(family, x, y), rho=0.0, shift=shift)
        for family in (OWN_CATEGORICAL, FAMILIES["categorical"])
    )
    assert own.converged
    assert_allclose(own.value, built_in.value, atol=1e-8)
    assert_allclose(own.w, built_in.w, atol=1e-4)


@pytest.mark.parametrize("absent", range(3))
def test_a_group_that_lacks_a_class_has_no_mle(absent):
    x = covariates()
    x[:, -1] = x[:, -1] > 0
    y = np.arange(ROWS) % 3
    y[(x[:, -1] == 1) & (y == absent)] = (absent + 1) % 3
    fit = dr.solve(OWN_CATEGORICAL, dr.empirical_nominal(OWN_CATEGORICAL, x, y), eps=0.0, rho=0.0)
    assert fit.status == dr.Status.NO_MINIMISER


def test_a_model_that_has_run_off_until_rounding_stops_it_has_not_converged():
    x = covariates()
    x[:, -1] = x[:, -1] > 0
    y = np.arange(ROWS) % 3
    y[(x[:, -1] == 1) & (y == 2)] = 0
    # The group's chance of the class that it lacks is far below rounding, so the gradient that way is exactly 0.
    init = np.zeros((COLUMNS, 2))
    init[-1] = 45
    fit = dr.solve(OWN_CATEGORICAL, dr.empirical_nominal(OWN_CATEGORICAL, x, y), eps=0.0, rho=0.0, init=init)
    assert fit.status in (dr.Status.NO_MINIMISER, dr.Status.STALLED)


def test_a_minimiser_is_not_denied_for_a_cell_that_the_worst_law_leaves_out():
    problems = draw("categorical", "plain", "float64", count=60, seed=0)
    nominal, shift, rho = jax.tree.map(lambda field: field[26], (problems.nominal, problems.shift, problems.rho))
    assert dr.solve(FAMILIES["categorical"], nominal, shift=shift, rho=rho).converged
    assert dr.solve(TEXTBOOK["categorical"].family(), nominal, shift=shift, rho=rho).status != dr.Status.NO_MINIMISER


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_means_are_placed_inside_on_or_beyond_the_boundary(dtype):
    location = np.linspace(-3, 3, 25)[None]
    variance = np.array([[100], [1], [0.1], [0], [-0.5], [-100]])
    means = np.stack(np.broadcast_arrays(location, location**2 + variance), axis=-1).astype(dtype)
    found = jax.jit(OWN["gaussian_mean_variance"].locate)(means)
    assert np.all(np.asarray(found.interior) == (variance > 0))
    assert np.all(np.asarray(found.contained) == (variance >= 0))
    expected = np.stack(np.broadcast_arrays(location, -0.5), axis=-1) / variance[:3, :, None]
    assert_allclose(found.natural[:3], expected, rtol=1e3 * np.finfo(dtype).eps, atol=10 * np.finfo(dtype).eps)
