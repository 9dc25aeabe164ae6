"""One set of tests for every family."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logit, ndtr, softmax
from sklearn.metrics import mean_tweedie_deviance

import drmle_jax as dr
from tests.cases import FAMILIES, OWN, POISSON, CompileCounter, random_naturals, slow, slow_except

TWEEDIE = dr.families.tweedie(1.5, 0.7)
EVERY = FAMILIES | {f"own {name}": family for name, family in OWN.items()}
# The other two families that are built from Psi compile slowly.
QUICK = [*FAMILIES, "own poisson"]
LAWS = {
    "gaussian": lambda t: stats.norm(t),
    "poisson": lambda t: stats.poisson(np.exp(t)),
    "bernoulli": lambda t: stats.bernoulli(expit(t)),
    "binomial": lambda t: stats.binom(5, expit(t)),
    "exponential": lambda t: stats.expon(scale=-1 / t),
    "gamma": lambda t: stats.gamma(2.5, scale=-1 / t),
    "negative_binomial": lambda t: stats.nbinom(3, 1 - np.exp(t)),
    "inverse_gaussian": lambda t: stats.invgauss(np.sqrt(-1 / t) / 2, scale=2),
    "categorical": lambda t: stats.rv_discrete(values=(range(3), softmax([*t, 0]))),
    "gaussian_mean_variance": lambda t: stats.norm(-t[0] / (2 * t[1]), np.sqrt(-0.5 / t[1])),
}


@pytest.mark.parametrize("name", slow_except([*EVERY, "tweedie"], *QUICK, "tweedie"))
def test_psi_and_phi_are_conjugate(name):
    family = EVERY.get(name, TWEEDIE)
    theta = random_naturals(family, np.random.default_rng(0), 6)

    @jax.jit
    def both_sides(theta):
        mean = family.mean(theta)
        return [
            (mean, jax.vmap(jax.grad(family.psi))(theta)),
            (family.covariance(theta), jax.vmap(jax.hessian(family.psi))(theta)),
            (family.natural(mean), theta),
            (family.phi(mean), family.inner(mean, theta) - family.psi(theta)),
            (jax.vmap(jax.grad(family.phi))(mean), theta),
        ]

    for got, expected in both_sides(theta):
        assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", slow_except(EVERY, *QUICK))
def test_kl_is_scipys_expected_log_ratio(name):
    first, second = random_naturals(EVERY[name], np.random.default_rng(1), 2)
    law_at = LAWS[name.removeprefix("own ")]
    first_law = law_at(first)
    second_law = law_at(second)
    expected = first_law.expect(lambda y: log_density(first_law, y) - log_density(second_law, y))
    assert_allclose(jax.jit(EVERY[name].kl)(first, second), expected, rtol=1e-6)


def log_density(law, y):
    return law.logpmf(y) if hasattr(law, "logpmf") else law.logpdf(y)


@pytest.mark.parametrize("name", [*FAMILIES, "tweedie"])
def test_kl_keeps_its_digits_between_close_arguments(name):
    family = FAMILIES.get(name, TWEEDIE)
    theta = random_naturals(family, np.random.default_rng(1))
    nearby = theta * (1 + 1e-11)
    kl, covariance = jax.jit(lambda theta, nearby: (family.kl(theta, nearby), family.covariance(theta)))(theta, nearby)
    step = np.atleast_1d(nearby - theta)
    assert_allclose(kl, step @ np.atleast_2d(covariance) @ step / 2, rtol=1e-8)


# Bernoulli and exponential laws run the code of binomial and gamma ones.
@pytest.mark.parametrize("name", slow_except(FAMILIES, *FAMILIES.keys() - {"bernoulli", "exponential"}))
def test_cdf_and_sampler_follow_scipy(name):
    family = FAMILIES[name]
    draws = 20_000
    theta = random_naturals(family, np.random.default_rng(2))
    law = LAWS[name](theta)
    y = np.concatenate([law.ppf(np.linspace(0.05, 0.95, 7)), [-1.5, 0.5]])
    repeated = np.broadcast_to(theta, (draws, *theta.shape))
    assert_allclose(jax.jit(family.cdf)(y, repeated[: len(y)]), law.cdf(y), atol=1e-9)
    sample = np.asarray(jax.jit(family.sample)(jax.random.key(0), repeated))
    assert_allclose((sample[:, None] <= y).mean(axis=0), law.cdf(y), atol=2 / np.sqrt(draws))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gaussian_mean_variance", [3.0]),
        ("tweedie", [1e4]),
        *(slow(name, [3.0, 1e4, 1e8]) for name in [*FAMILIES, "tweedie"]),
    ],
)
def test_sample_means_have_the_right_moments_up_to_the_largest_count(name, counts):
    family = FAMILIES.get(name, TWEEDIE)
    draws = 40_000
    theta = random_naturals(family, np.random.default_rng(3))
    sample_mean = jax.jit(family.sample_mean)
    mean = np.asarray(jax.jit(family.mean)(theta))
    whitening = np.linalg.inv(np.linalg.cholesky(np.atleast_2d(jax.jit(family.covariance)(theta))))
    for count in counts:
        means = sample_mean(jax.random.key(1), np.broadcast_to(theta, (draws, *theta.shape)), count)
        errors = (np.asarray(means) - mean).reshape(draws, -1) * np.sqrt(count)
        white = errors @ whitening.T
        assert_allclose(white.mean(axis=0), 0, atol=4 / np.sqrt(draws))
        squares = white**2
        assert np.all(np.abs(squares.mean(axis=0) - 1) < 4 * squares.std(axis=0) / np.sqrt(draws))


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("mean", [1.1e4, 1e5, 1e9])
def test_cdfs_at_large_counts(name, mean):
    theta = float(jax.jit(FAMILIES[name].natural)(mean))
    law = stats.poisson(mean) if name == "poisson" else stats.nbinom(3, -np.expm1(theta))
    y = law.ppf([1e-3, 0.3, 0.5, 0.999])
    assert_allclose(jax.jit(FAMILIES[name].cdf)(y, theta), law.cdf(y), rtol=1e-6)


def test_tweedie_has_scikit_learns_deviance_and_a_skellam_cdf():
    theta = float(jax.jit(TWEEDIE.natural)(2.0))
    y = np.array([0.0, 0.5, 2.0, 7.0])
    expected = mean_tweedie_deviance(y, np.full(4, 2.0), power=1.5) / TWEEDIE.dispersion
    assert_allclose(2 * np.asarray(jax.jit(TWEEDIE.kl_from_mean)(y, theta)).mean(), expected)
    assert_allclose(np.asarray(jax.jit(TWEEDIE.deviance)(y, theta)).mean(), expected)
    # At power 3/2 the amounts are exponential, and the number that fit below y is Poisson.
    skellam_cdf = stats.skellam.cdf(0, jax.jit(TWEEDIE.psi)(theta), -theta * y + 1e-12)
    assert_allclose(jax.jit(TWEEDIE.cdf)(y, theta), skellam_cdf, rtol=1e-8)


@pytest.mark.parametrize(
    ("family", "inverse_link", "its_slope", "variance_function"),
    [
        (dr.families.bernoulli(link="probit"), ndtr, stats.norm.pdf, lambda mean: mean * (1 - mean)),
        (dr.families.gamma(2.5, link="log"), np.exp, np.exp, lambda mean: mean**2 / 2.5),
        (POISSON, np.exp, np.exp, lambda mean: mean),
    ],
    ids=["probit", "log", "canonical"],
)
def test_a_link_gives_the_mean_and_information_of_glm_theory(family, inverse_link, its_slope, variance_function):
    predictor = np.array([-1.5, 0.2, 2.0])
    mean = inverse_link(predictor)
    slope = its_slope(predictor)
    variance = variance_function(mean)

    @jax.jit
    def both_sides(predictor, mean):
        return [
            (family.mean_and_slope_at(predictor), (mean, slope)),
            (family.predictor_of_mean(mean), predictor),
            (family.variance_function(mean), variance),
            (family.information(family.natural_at(predictor)), slope**2 / variance),
        ]

    for got, expected in both_sides(predictor, mean):
        assert_allclose(got, expected, rtol=1e-8)


def test_each_cell_may_have_its_own_number_of_trials():
    trials = np.array([1.0, 4.0, 9.0])
    family = dr.families.binomial(trials)
    assert family.cells == 3
    assert family.is_binary.tolist() == [True, False, False]
    assert_allclose(jax.jit(family.mean)(np.full(3, logit(0.3))), 0.3 * trials)
    # Two successes in fourteen trials.
    assert_allclose(jax.jit(family.pooled)(np.full(3, 1 / 3), np.array([1.0, 0.0, 1.0])), trials / 7)


def test_a_custom_family_may_have_a_vector_statistic_a_sampler_and_a_cdf():
    family = dr.families.from_log_partition(
        lambda theta: jnp.sum(jnp.exp(theta)),
        dim=2,
        domain=(-np.inf, (np.inf, 3)),
        statistic=lambda y: jnp.stack([y, 2 * y], axis=-1),
        sample_mean=lambda key, theta, count: theta * count,
        cdf=lambda y, theta: y * theta[0],
    )
    theta = np.array([0.5, -1.0])
    assert_allclose(jax.jit(family.natural)(np.exp(theta)), theta)
    assert jax.jit(family.psi)(np.array([0.0, 4.0])) == np.inf
    assert_allclose(jax.jit(family.statistic)(3.0), [3, 6])
    assert_allclose(family.sample_mean(jax.random.key(0), theta, 4), 4 * theta)
    assert_allclose(jax.jit(family.cdf)(0.5, theta), 0.25)
    with pytest.raises(ValueError, match="its own statistic"):
        family.sample(jax.random.key(0), theta)


def test_boundaries_and_domains():
    assert jax.jit(POISSON.phi)(0.0) == 0
    assert jax.jit(POISSON.phi)(-1.0) == np.inf
    assert FAMILIES["gamma"].psi(0.5) == np.inf
    assert jax.jit(FAMILIES["categorical"].phi)([1.0, 0.0]) == 0
    assert jax.jit(OWN["poisson"].phi)(0.0) == pytest.approx(0, abs=1e-12)


def test_families_of_different_kinds_never_share_a_compiled_program():
    kinds = {type(family): jax.tree.structure(family) for family in [*EVERY.values(), TWEEDIE]}
    assert all((a == b) == (i == j) for i, a in kinds.items() for j, b in kinds.items())


def test_a_new_parameter_does_not_recompile():
    psi = jax.jit(lambda family: family.psi(-1.0))
    with CompileCounter() as compiled:
        values = [psi(dr.families.negative_binomial(r)) for r in (2, 3.5)]
    assert compiled.count == 1
    assert_allclose(values, -np.array([2, 3.5]) * np.log1p(-np.exp(-1)))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: dr.families.gamma(-1), "shape must be positive"),
        (lambda: dr.families.binomial(2.5), "whole number"),
        (lambda: dr.families.tweedie(2.0), "between 1 and 2"),
        (lambda: dr.families.bernoulli(link="log"), '"canonical" or "probit"'),
        (lambda: dr.families.categorical(1), "at least 2"),
        (lambda: dr.families.from_log_partition(jnp.exp, dim=2), "to a scalar"),
        (lambda: dr.families.from_log_partition(lambda t: -(t**2)), "strictly convex"),
    ],
)
def test_bad_parameters_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.slow
def test_a_custom_familys_sampler_and_cdf_serve_the_simulation_and_the_sets():
    family = dr.families.from_log_partition(
        jax.numpy.exp,
        sample_mean=lambda key, theta, count: jax.random.poisson(key, count * jax.numpy.exp(theta)) / count,
        cdf=lambda y, theta: jax.scipy.stats.poisson.cdf(y, jax.numpy.exp(theta)),
    )
    assert_allclose(family.cdf(np.arange(5.0), np.log(3)), stats.poisson.cdf(np.arange(5), 3), rtol=1e-9)
    counts = np.asarray(family.sample(jax.random.key(0), np.full(500, np.log(3))))
    assert_allclose([counts.mean(), counts.var()], 3, rtol=0.2)
    own, built_in = (dr.kltv.mean_set(each, counts, 0.05) for each in (family, FAMILIES["poisson"]))
    assert own.lower < 3 < own.upper
    assert_allclose([own.lower, own.upper], [built_in.lower, built_in.upper], rtol=1e-4)
    x = np.array([[1.0, -1], [1, 0], [1, 1]])
    w0 = np.array([0.5, 1])
    found = dr.consistency.simulate(jax.random.key(1), family, x, np.ones(3) / 3, w0, 10**4, 200)
    information = x.T @ (np.exp(x @ w0)[:, None] * x) * 10**4 / 3
    assert_allclose(np.std(found.w, axis=0), np.sqrt(np.diag(np.linalg.inv(information))), rtol=0.2)
    with pytest.raises((ValueError, NotImplementedError), match="sample_mean"):
        OWN["poisson"].sample(jax.random.key(0), 0.0)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "binomial", "categorical"])
def test_psi_is_near_its_quadratic_model_within_the_stated_range(name):
    family = FAMILIES[name]
    rng = np.random.default_rng(0)
    theta = 4 * rng.normal(size=(2000, *family.shape_of_statistic))
    step = min(family.quadratic_range, 100) * rng.choice([-1, 1], theta.shape)
    rise = jax.jit(family.kl)(theta, theta + step)
    quadratic_model = jax.jit(lambda theta, step: family.quadratic(family.covariance(theta), step) / 2)(theta, step)
    assert np.all(np.asarray(rise) <= 1.5 * np.asarray(quadratic_model))
