"""The screening kernel against SciPy's laws, the clean rows' MLE, and changes that must not matter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import drmle_jax as dr
from drmle_jax.numerics.quantiles import median
from drmle_jax.outliers.weighted_law import weighted_moments
from drmle_jax.outliers.working_law import WorkingLaw
from experiments.common.outlier_designs import DESIGNS, Cluster
from tests.cases import BERNOULLI, GAUSSIAN, POISSON, slow

PEERS = {
    "gaussian": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "bernoulli": sm.families.Binomial(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def resistant_fit(name, family, x, y):
    found = dr.outliers.screen(family, x, y, 0.1)
    kept = np.asarray(found.weights) > 0
    return sm.GLM(np.asarray(found.y)[kept], x[kept], PEERS[name], var_weights=np.asarray(found.weights)[kept]).fit()


@pytest.mark.parametrize(
    ("family", "dispersion", "law"),
    [
        (GAUSSIAN, 4.0, stats.norm(3, 2)),
        (dr.families.gamma(1, "log"), 0.5, stats.gamma(2, scale=1.5)),
        (POISSON, 0.0, stats.poisson(0.15)),
        slow(POISSON, 0.0, stats.poisson(60)),
        (POISSON, 2.0, stats.nbinom(0.5, 0.5 / 20.5)),
        (dr.families.binomial(10), 0.0, stats.binom(10, 0.9)),
        (BERNOULLI, 0.0, stats.bernoulli(0.02)),
    ],
)
def test_the_weighted_law_is_scipys_law_times_the_weight(family, dispersion, law):
    @jax.jit
    def ours(family, y):
        working = WorkingLaw(family=family, dispersion=jnp.asarray(dispersion), flatness=jnp.zeros(()))
        mean = jnp.array([law.mean()])
        moments = weighted_moments(working, mean)
        return working.weight(working.deviance(y, mean)), family.mean_at(moments.predictor), moments.variance_ratio

    y = law.ppf((np.arange(200_000) + 0.5) / 200_000)
    with jax.numpy_rank_promotion("allow"):
        weight, mean, ratio = ours(family.astype(np.dtype(float)), y)
    expected = np.average(y, weights=weight)
    assert abs(mean[0] - expected) < 0.01 * law.std()
    assert_allclose(ratio, np.average((y - expected) ** 2, weights=weight) / law.var(), rtol=0.03)


def test_a_weighted_median_is_that_of_the_repeats():
    rng = np.random.default_rng(0)
    values, repeats = rng.integers(-3, 4, (200, 6)) * 0.7, rng.integers(0, 3, (200, 6)) + np.eye(6, dtype=int)[:1]
    expected = [np.median(np.repeat(*pair)) for pair in zip(values, repeats, strict=True)]
    with jax.numpy_rank_promotion("allow"):
        assert_allclose(jax.jit(median)(values, 1.0 * repeats)[:, 0], expected, atol=1e-15)


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize(("attack", "limit"), [(None, 1.2), ("lever", 1.2), (Cluster(3, 4, 0.1), 16)])
@pytest.mark.slow
def test_it_is_near_the_mle_of_the_clean_rows(name, attack, limit):
    design, losses = DESIGNS[name], []
    for seed in range(25):
        x, y, clean = design.sample(250, 3, attack, seed)
        fits = resistant_fit(design.name, design.family, x, y), sm.GLM(y[clean], x[clean], PEERS[design.name]).fit()
        losses.append(design.divergence(np.array([fit.params for fit in fits])))
    ours, oracle = np.mean(losses, axis=0)
    assert ours < limit * oracle


@pytest.mark.parametrize("mean", [0.15, 2, 60])
@pytest.mark.parametrize("size", [0.5, 2, 20])
@pytest.mark.slow
def test_clean_overdispersed_counts_keep_their_mean(mean, size):
    rng, totals = np.random.default_rng(0), []
    for _ in range(60):
        x = np.column_stack([np.ones(250), rng.normal(size=(250, 3))])
        y = rng.poisson(mean * np.exp(0.4 * x[:, 1]) * rng.gamma(size, 1 / size, 250))
        totals.append([resistant_fit("poisson", POISSON, x, y).predict(x).sum(), y.sum()])
    assert np.divide(*np.sum(totals, axis=0)) == pytest.approx(1, abs=0.04)


def test_order_units_and_repeats_do_not_matter():
    rng = np.random.default_rng(1)
    x, y, _ = DESIGNS["Poisson near 2"].sample(100, 3, "gross", 1)
    x = np.round(x)
    repeats = rng.integers(0, 4, 100)
    rows = rng.permutation(np.repeat(np.arange(100), repeats))
    # With an offset, these share the program of the other Poisson tests.
    weighted = dr.outliers.screen(POISSON, x, y, 0.1, weights=repeats, offset=0.0)
    other_units = 2000 + x[rows, ::-1] * [[1e-3, -7, 1e6, 1]]
    repeated = dr.outliers.screen(POISSON, other_units, y[rows], 0.1, offset=0.0)
    assert weighted.distrusted.any()
    assert_allclose(repeated.row_weight, weighted.row_weight[rows], atol=1e-6)
    assert_allclose(repeated.y, weighted.y[rows], rtol=1e-6)


def test_the_screened_nominal_of_counts_with_exposures_gives_nearly_the_mle_of_the_clean_rows():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(250), rng.normal(size=(250, 3))])
    offset = rng.uniform(0, 5, 250)
    y = rng.poisson(np.exp(offset + x @ [0.5, 0.3, -0.3, 0])).astype(float)
    # These counts are ordinary among all rows, and far too large for their own exposures.
    bad = offset < 0.4
    y[bad] = 40

    nominal = jax.device_get(dr.outliers.screened_nominal(POISSON, x, y, 0.15, offset=offset))
    fit = sm.GLM(nominal.mean, nominal.x, PEERS["poisson"], offset=nominal.offset, var_weights=nominal.count).fit()
    oracle = sm.GLM(y[~bad], x[~bad], PEERS["poisson"], offset=offset[~bad]).fit()
    assert np.all(np.abs(fit.params - oracle.params) < oracle.bse)
    assert_allclose(fit.bse, oracle.bse, rtol=0.2)


def test_corruption_beyond_the_stated_share_is_reported_and_wild_values_do_no_harm():
    x, y, clean = DESIGNS["Gaussian"].sample(250, 3, "gross", 0, share=0.25)
    x[0, 1] = 1e300
    y[1] = -1e300
    screen_at_each_share = jax.jit(jax.vmap(dr.outliers.screen, in_axes=(None, None, None, 0)))
    found = screen_at_each_share(GAUSSIAN, x, y, np.array([0.3, 0.1, 0.7]))
    stated, understated, impossible = range(3)
    assert np.array_equal(found.distrusted[stated], ~clean) and not found.too_many[stated]
    assert np.array_equal(found.distrusted[understated], ~clean) and found.too_many[understated]
    assert np.isnan(found.weights[impossible]).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_under_jit_and_vmap_a_faulty_lane_fails_alone(dtype):
    design = DESIGNS["Poisson near 60"]
    x, y, _ = (np.array(part) for part in zip(*(design.sample(100, 3, "gross", s) for s in range(3)), strict=True))
    y[2, 0] = np.nan
    nominals = jax.jit(jax.vmap(lambda x, y: dr.outliers.screened_nominal(POISSON, x, y, 0.1)))(dtype(x), dtype(y))
    fit = dr.sweep(POISSON, nominals, 0, 0)
    assert fit.w.dtype == dtype and list(fit.converged) == [True, True, False]
    for lane in range(2):
        expected = resistant_fit("poisson", POISSON, x[lane], y[lane]).params
        assert_allclose(fit.w[lane], expected, atol=1e-6 if dtype == np.float64 else 2e-3)


def test_refusals_name_their_cause():
    x, y, _ = DESIGNS["Gaussian"].sample(250, 3, None, 0)
    with pytest.raises(ValueError, match="log link"):
        dr.outliers.screen(dr.families.gamma(2), x, np.exp(y), 0.1)
    with pytest.raises(ValueError, match="a share of the rows"):
        dr.outliers.screen(GAUSSIAN, x, y, 10)
    with pytest.raises(ValueError, match="there are 7 for 4"):
        dr.outliers.screen(POISSON, x, np.ones(250), 0.1, weights=1.0 * (np.arange(250) < 7), offset=0.0)
