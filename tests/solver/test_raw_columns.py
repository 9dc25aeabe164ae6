"""In JAX's default float32, a fit on raw columns is right, or it does not say that it converged."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import drmle_jax as dr
from experiments.common import exact
from tests.cases import BERNOULLI, FAMILIES, GAUSSIAN, POISSON

Status = dr.Status
PEER = sm.families.Poisson()
STEPS = np.arange(25.0)
BUMP = np.round(10 * np.exp(-(((STEPS - 12) / 7) ** 2)))
ONES = np.ones(25)


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield


def powers(values):
    return np.column_stack([ONES, values, values**2])


def plain_fit(x, y=BUMP, family=POISSON, **options):
    return dr.solve(family, dr.Nominal(x, ONES, y), 0.0, 0.0, **options)


def fitted(x, fit):
    """Return the fit's means, from a product x w that is free of rounding."""
    return np.exp(exact.product(np.asarray(x, float)[None], np.asarray(fit.w, float)[None])[0])


MLE = sm.GLM(BUMP, powers(STEPS), PEER).fit().predict()


def test_a_year_and_its_square_are_the_centred_fit():
    raw, centred = (
        dr.solve(POISSON, dr.mle_nominal(POISSON, powers(column), BUMP), 0.05, 0.01) for column in (2000 + STEPS, STEPS)
    )
    assert raw.converged
    assert_allclose(raw.value, centred.value, rtol=3e-5)
    assert_allclose(fitted(powers(2000 + STEPS), raw)[[0, 12, 24]], [0.641, 9.13, 0.641], rtol=5e-3)


def test_a_small_penalty_does_not_hide_the_square():
    x = powers(2000 + STEPS)
    l2 = np.array([0, 1e-9, 1e-9])
    fit = plain_fit(x, l2=l2)
    slopes = sm.GLM(BUMP, x, PEER).fit().params
    assert fit.converged
    assert_allclose(fit.value, np.mean(MLE - BUMP * np.log(MLE)) + l2 @ slopes**2, rtol=3e-5)


@pytest.mark.slow
def test_timestamps_and_their_squares():
    x = powers(1.7e9 + 256 * STEPS)
    for call in (lambda: dr.empirical_nominal(POISSON, x, BUMP), lambda: plain_fit(x)):
        with pytest.raises(ValueError, match=r"float32 cannot hold x.*column 2.*Centre"):
            call()
    rounded = x.astype(np.float32)
    narrow = plain_fit(rounded)
    (well_scaled,), _ = exact.well_scaled(rounded[None].astype(float))
    posed = sm.GLM(BUMP, well_scaled, PEER).fit().predict()
    assert narrow.status == Status.STALLED or np.isclose(narrow.value, np.mean(posed - BUMP * np.log(posed)), rtol=3e-5)
    line = plain_fit(x * [1, 1, 0], STEPS)
    assert_allclose(fitted(x, line), sm.GLM(STEPS, powers(STEPS)[:, :2], PEER).fit().predict(), rtol=0.05)
    with jax.enable_x64(True):
        wide = plain_fit(x)
    assert wide.converged
    assert_allclose(fitted(x, wide), MLE, rtol=1e-3)


def test_exactly_collinear_columns_converge_wherever_they_lie():
    born = 1950 + STEPS % 7
    halves = STEPS % 2
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], 25)
    for columns in ([halves, 1 - halves, STEPS], [2000 + STEPS, born, 2000 + STEPS - born], list(shares.T)):
        x = np.column_stack([ONES, *columns])
        fit = plain_fit(x)
        assert fit.converged
        assert_allclose(fitted(x, fit), sm.GLM(BUMP, x[:, [0, 2, 3]], PEER).fit().predict(), rtol=1e-3)


def test_large_integers_do_not_wrap():
    x = powers(20_000 + 4000 * STEPS).astype(np.int64)
    for nominal in (dr.Nominal(x, np.full(25, 2**32), BUMP), dr.empirical_nominal(POISSON, x, BUMP, weights=2**32)):
        assert_allclose(fitted(x, dr.solve(POISSON, nominal, 0, 0)), MLE, rtol=1e-4)
    large = np.array([1, 2, 3, 6]) * 10**9
    assert_allclose(dr.empirical_nominal(POISSON, np.eye(4), large).mean, large)
    assert_allclose(dr.robust_mean(large, 0), 3e9, rtol=1e-6)
    assert_allclose(dr.robust_mean([1, 0, 0, 0], 0, weights=large), 1 / 12, rtol=1e-6)
    assert_allclose(dr.kltv.resolution(large, [1, 1, 1, 1], 0), dr.kltv.resolution(large / 1e9, [1, 1, 1, 1], 0), 1e-5)


def test_rows_that_round_to_one_keep_their_cells():
    x = powers(STEPS // 2 + 1e-10 * STEPS)
    assert len(np.unique(x.astype(np.float32), axis=0)) < len(dr.empirical_nominal(POISSON, x, BUMP).p) == 25


@pytest.mark.parametrize("family", [POISSON, BERNOULLI])
@pytest.mark.parametrize("rows", [3000, 30_000])
@pytest.mark.slow
def test_one_row_that_has_a_level_to_itself_and_no_event_leaves_no_minimiser(rows, family):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(30_000), rng.normal(size=(30_000, 2)), np.arange(30_000) > 0])
    y = np.append(0, rng.poisson(3, 29_999))
    if family is BERNOULLI:
        y %= 2
    used = np.arange(30_000) < rows
    assert dr.solve(family, dr.Nominal(x, used, y), 0, 0).status == Status.NO_MINIMISER
    # A second row of that level has an event.
    x[1, -1] = 0
    y[1] = 1
    assert dr.solve(family, dr.Nominal(x, used, y), 0, 0).converged


@pytest.mark.slow
def test_a_variance_that_is_lost_beside_its_mean():
    family = FAMILIES["gaussian_mean_variance"]
    x = np.column_stack([np.ones(500), np.arange(500) % 2])
    noise = np.random.default_rng(0).normal(size=500)
    near, far = (dr.solve(family, dr.empirical_nominal(family, x, level + noise), 0, 0) for level in (0, 500))
    assert_allclose(near.value, 0.5 + np.log(noise.reshape(-1, 2).var(axis=0)).mean() / 2, rtol=3e-5)
    assert near.converged and far.status == Status.STALLED
    with pytest.raises(ValueError, match="Centre y"):
        dr.empirical_nominal(family, x, 1e5 + noise)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.slow
def test_tiny_values_are_solved_as_exactly_as_others(wide):
    x = powers(STEPS / 12 - 1)
    with jax.enable_x64(wide):
        for family, unit, rho in ((POISSON, 1e-12, 1e-12), (GAUSSIAN, 1e-8, 1e-16)):
            fits = []
            for size, radius in ((1, 0.01), (unit, 0.01 * rho)):
                level = np.asarray(family.natural(size * BUMP.mean()))
                fits.append(dr.solve(family, dr.Nominal(x, ONES, size * BUMP, baseline=level), shift=0.02, rho=radius))
            assert fits[1].converged
            assert_allclose(fits[1].value / rho, fits[0].value, rtol=1e-8 if wide else 1e-4)
            assert_allclose(
                fits[1].w[1:] / (unit if family is GAUSSIAN else 1), fits[0].w[1:], atol=1e-6 if wide else 3e-3
            )


@pytest.mark.slow
def test_tiny_differences_from_a_baseline_are_fitted():
    x = powers(STEPS / 12 - 1)
    with jax.enable_x64(True):
        fits = [
            dr.solve(GAUSSIAN, dr.Nominal(x, ONES, 5 + size * BUMP, baseline=5.0), shift=0.02, rho=0.01 * size**2)
            for size in (1, 1e-7)
        ]
    assert fits[1].converged
    assert_allclose(np.asarray(fits[1].value) * 1e14, fits[0].value, rtol=1e-6)


@pytest.mark.slow
def test_a_bound_on_one_side_of_a_full_set_of_dummies_and_bounds_that_meet():
    x = np.column_stack([ONES, STEPS < 12, STEPS >= 12]).astype(float)
    fit = plain_fit(x, lower=[-np.inf, 0, 0])
    assert fit.converged
    assert_allclose(fitted(x, fit)[[0, -1]], [BUMP[:12].mean(), BUMP[12:].mean()], rtol=1e-3)
    fit = plain_fit(x, lower=[-np.inf, 0.5, 0], upper=[np.inf, 0.5, 0])
    assert fit.converged and list(fit.w[1:]) == [0.5, 0]
    assert_allclose(fitted(x, fit).sum(), BUMP.sum(), rtol=1e-4)
