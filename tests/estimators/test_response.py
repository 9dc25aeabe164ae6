"""Each family and link, as the estimators state them, against statsmodels. No solver is compiled for these."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from drmle_jax.estimators.model.response import LINKS, ResponseDistribution

DISPERSION = 0.3
POWER = 1.3
ETA = np.array([0.2, 0.7, 1.5])
Y = np.array([0.9, 0.4, 0.25])
STATSMODELS_LINKS = {
    "identity": sm.families.links.Identity,
    "log": sm.families.links.Log,
    "logit": sm.families.links.Logit,
    "probit": sm.families.links.Probit,
    "inverse": sm.families.links.InversePower,
    "inverse_squared": sm.families.links.InverseSquared,
}
# For each family, statsmodels' own and its scale.
PEERS = {
    "gaussian": (sm.families.Gaussian, DISPERSION),
    "poisson": (sm.families.Poisson, 1),
    "bernoulli": (sm.families.Binomial, 1),
    "binomial": (sm.families.Binomial, 1),
    "exponential": (sm.families.Gamma, 1),
    "gamma": (sm.families.Gamma, DISPERSION),
    "negative_binomial": (lambda link: sm.families.NegativeBinomial(link, alpha=DISPERSION), 1),
    "tweedie": (lambda link: sm.families.Tweedie(link, var_power=POWER), DISPERSION),
    "inverse_gaussian": (sm.families.InverseGaussian, DISPERSION),
}


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(("name", "link"), [(name, link) for name, links in LINKS.items() for link in links])
def test_means_information_and_deviances_are_those_of_statsmodels(name, link):
    make_peer, scale = PEERS[name]
    peer = make_peer(STATSMODELS_LINKS[link]())
    trials = 4 if name == "binomial" else 1
    response = ResponseDistribution(name, link, DISPERSION if name != "exponential" else 1.0, POWER, trials)
    mean = peer.fitted(ETA)

    assert_allclose(response.mean(ETA), trials * mean)
    assert_allclose(response.moments(ETA).information.ravel(), trials * peer.weights(mean) / scale)
    assert_allclose(response.deviance(trials * Y, ETA), trials * peer.resid_dev(Y, mean, scale=scale) ** 2)
