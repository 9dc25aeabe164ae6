"""`shift="cv"`, beside leaving out each group by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import KFold

from drmle_jax.estimators import RobustGLM
from experiments.studies.new_sites import SIZES, draw_sites, simulated
from tests.cases import slow


def small_sites():
    """One large site, and four small ones in which the first slope is reversed."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(5), [40, 4, 5, 5, 6])
    x = rng.normal(size=(60, 2))
    first_slope = np.where(site == 0, 0.5, -0.5)
    return x, rng.poisson(np.exp(3 + first_slope * x[:, 0] + x[:, 1])), site


def large_sites():
    return draw_sites(np.random.default_rng(0), SIZES, True)


@pytest.mark.parametrize("sites", [small_sites, slow(large_sites)])
def test_each_group_counts_alike_in_the_held_out_deviance(sites):
    x, y, site = sites()
    model = RobustGLM(radius=0, shift="cv").fit(x, y, groups=site)
    assert model.shift_ > 0
    assert model.shift_ == model.cv_results_["value"][model.cv_results_["deviance"].argmin()]
    for shift, found in model.cv_results_[["value", "deviance"]].to_numpy()[[0, 4]]:
        fits = [RobustGLM(radius=0, shift=shift).fit(x[site != k], y[site != k]) for k in range(5)]
        by_hand = [mean_poisson_deviance(y[site == k], fit.predict(x[site == k])) for k, fit in enumerate(fits)]
        assert found == pytest.approx(np.mean(by_hand), rel=1e-5)
    order = np.random.default_rng(1).permutation(len(y))
    given = RobustGLM(radius=0, shift=model.shift_).fit(x[order], y[order], groups=site[order])
    assert_allclose(model.coef_, given.coef_, rtol=1e-8)


@pytest.mark.parametrize(("differ", "limit"), [(True, 0.92), (False, 1.01)])
@pytest.mark.slow
def test_a_new_site_gains_only_if_sites_differ(differ, limit):
    ours, plain, _, _ = np.mean([simulated(differ, repeat) for repeat in range(3)], axis=0)
    assert ours <= limit * plain


@pytest.mark.parametrize(("groups", "cause"), [(None, "same population"), (np.zeros(30), "more than 1 group")])
def test_it_needs_groups(groups, cause):
    with pytest.raises(ValueError, match=cause):
        RobustGLM(shift="cv").fit(np.arange(30.0)[:, None], np.arange(30) % 4, groups=groups)


def test_a_generator_of_splits_serves_both_rounds_of_tuning():
    x, y, site = small_sites()
    splits = list(KFold(3, shuffle=True, random_state=0).split(x))
    model = RobustGLM(shift="cv", cv=iter(splits)).fit(x, y, groups=site)
    assert model.shift_ > 0
    assert_allclose(model.coef_, RobustGLM(shift="cv", cv=splits).fit(x, y, groups=site).coef_)
