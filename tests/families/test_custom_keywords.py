"""The optional arguments of `from_log_partition`, and the errors that faulty formulas get."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax.scipy.special import log_ndtr
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import random_problem, slow

build = dr.families.from_log_partition
NEGATIVE = (-np.inf, 0)


def gamma_psi(theta):
    return -2.5 * jnp.log(-theta)


def gamma_phi(mean):
    return -2.5 - 2.5 * jnp.log(mean / 2.5)


LINKED = {
    "log by name": lambda: build(gamma_psi, phi=gamma_phi, domain=NEGATIVE, link="log"),
    "log by name, without phi": lambda: build(gamma_psi, domain=NEGATIVE, link="log"),
    "log": lambda: build(gamma_psi, domain=NEGATIVE, link=lambda eta: -2.5 * jnp.exp(-eta)),
    "probit": lambda: build(jax.nn.softplus, link=lambda eta: log_ndtr(eta) - log_ndtr(-eta)),
}


def built_in_twin(name):
    return dr.families.bernoulli(link="probit") if name == "probit" else dr.families.gamma(2.5, link="log")


def test_a_given_phi_takes_the_place_of_newtons_method():
    family = build(jnp.exp, phi=lambda mean: mean * jnp.log(mean) - mean)
    mean = np.array([0, 1e-200, 0.3, 1e9])
    assert_allclose(jax.jit(family.phi)(mean), scipy.special.xlogy(mean, mean) - mean, atol=1e-14)
    assert_allclose(jax.jit(family.natural)(mean[1:]), np.log(mean[1:]))
    assert "while" not in str(jax.make_jaxpr(family.natural)(mean))


def test_single_draws_give_averages_with_the_right_moments_at_a_traced_count():
    family = build(
        lambda theta: -jnp.log(-theta) / 2,
        domain=NEGATIVE,
        statistic=jnp.square,
        sample=lambda key, theta: jax.random.normal(key) / jnp.sqrt(-2 * theta),
    )
    repeats = 1500
    theta = np.full((repeats, 3), -0.125)
    counts = np.array([1, 7, 300])
    means = np.asarray(jax.jit(family.sample_mean)(jax.random.key(0), theta, counts))
    # Each T is 4 times a chi-squared variable with one degree of freedom.
    for column, count in zip(means.T, counts, strict=True):
        assert scipy.stats.kstest(column * count / 4, "chi2", args=(count,)).pvalue > 1e-3
    y = np.asarray(jax.jit(family.sample)(jax.random.key(1), theta))
    assert scipy.stats.kstest(y.ravel() / 2, "norm").pvalue > 1e-3


@pytest.mark.parametrize("name", ["log", *map(slow, ["log by name", "log by name, without phi", "probit"])])
def test_a_link_has_the_values_and_slopes_of_the_built_in_one(name):
    @jax.jit
    def describe(family, predictor):
        theta = family.natural_at(predictor)
        inverse = jax.jvp(family.predictor_at, (theta,), (jnp.ones_like(theta),))
        return theta, *family.link_slopes(predictor), *inverse

    predictor = np.array([-6, -0.4, 0.2, 5])
    assert_allclose(describe(LINKED[name](), predictor), describe(built_in_twin(name), predictor), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log by name", "probit"])
def test_a_fit_with_a_link_is_that_of_the_built_in_one(name):
    twin = built_in_twin(name)
    problem = random_problem(twin, 0)
    own = dr.solve(LINKED[name](), *problem)
    expected = dr.solve(twin, *problem)
    assert own.converged
    assert_allclose(own.value, expected.value, rtol=1e-8)
    assert_allclose(own.w, expected.w, atol=1e-4)


@pytest.mark.parametrize(
    ("psi", "keywords", "cause"),
    [
        (np.exp, {}, "jax.numpy"),
        (math.exp, {}, "jax.numpy"),
        (scipy.special.gammaln, {}, "jax.scipy"),
        (lambda theta: theta**2 if theta > 0 else theta**2 / 2, {}, "jnp.where"),
        (lambda theta: theta[0] ** 2 + theta[1] ** 2, {}, "pass dim=K"),
        (lambda theta: theta @ theta, {}, "pass dim=K"),
        (jnp.exp, {"domain": ((0, 0), (1, 1))}, "dim=1 coordinates"),
        (jnp.exp, {"phi": lambda mean: mean * jnp.log(mean)}, "not the conjugate"),
        (jnp.exp, {"phi": lambda mean: mean * np.log(mean)}, "cannot trace phi"),
        (jnp.exp, {"sample": lambda key, theta: jax.random.poisson(key, jnp.exp(theta), (5,))}, "one y"),
        (jnp.exp, {"link": "sqrt"}, "or a function"),
        (jnp.exp, {"link": jnp.log}, "in the domain"),
        (jnp.exp, {"link": jnp.negative}, "increasing"),
        (jax.nn.softplus, {"link": jnp.arcsinh}, "convex"),
        (lambda theta: theta @ theta, {"dim": 2, "link": "log"}, "Only a scalar family"),
    ],
)
def test_a_faulty_formula_is_named(psi, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        build(psi, **keywords)


def test_a_psi_that_is_convex_only_in_places_is_refused():
    with pytest.raises(ValueError, match="strictly convex"):
        dr.families.from_log_partition(lambda theta: theta**4 - theta**2)
