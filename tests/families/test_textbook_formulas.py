"""A family from a textbook's formula for Psi gives the right value, or says that the formula has lost its digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import drmle_jax as dr
from tests.cases import FAMILIES, POISSON, slow

build = dr.families.from_log_partition
NEGATIVE = (-np.inf, 0)
BERNOULLI = build(lambda theta: jnp.log(1 + jnp.exp(theta)))
# From a mean of 20 on, this law is the Poisson's to within 1e-8.
TRUNCATED_POISSON = build(lambda theta: jnp.log(jnp.expm1(jnp.exp(theta))))
LOGARITHMIC = build(lambda theta: jnp.log(-jnp.log(1 - jnp.exp(theta))), domain=NEGATIVE)
X = np.column_stack([np.ones(6), np.linspace(-1, 1, 6)])
MEANS = np.array([20, 25, 30, 40, 50, 60.0])
# Each dtype, with the factor that takes `MEANS` to where the square of exp(mean) overflows.
DTYPES = [(np.float32, 1), slow(np.float64, 8)]


def nominal_of(means, dtype):
    return dr.Nominal(X.astype(dtype), np.ones(6, dtype), np.asarray(means, dtype))


@pytest.mark.parametrize(("dtype", "factor"), [(np.float32, 1), (np.float64, 8)])
def test_the_hessian_of_a_logarithm_does_not_underflow(dtype, factor):
    mean = (factor * MEANS).astype(dtype)
    natural, variance = jax.jit(lambda f: (f.natural(mean), f.variance_function(mean)))(TRUNCATED_POISSON)
    assert_allclose(natural, np.log(mean), rtol=4 * np.finfo(dtype).eps, atol=1e-12)
    # It comes from a central difference, which keeps about half of the digits.
    assert_allclose(variance, mean, rtol=np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize(("dtype", "factor"), DTYPES)
def test_a_fit_is_right_until_psi_overflows_and_then_says_so(dtype, factor):
    def solve(family, scale):
        return dr.solve(family, nominal_of(scale * factor * MEANS, dtype), shift=0.01, rho=0.5)

    for scale in (1, 1.3):
        fit = solve(TRUNCATED_POISSON, scale)
        assert fit.converged
        assert_allclose(fit.value, solve(POISSON, scale).value, rtol=3e-5 if dtype == np.float32 else 1e-8)
    # First one mean is beyond the overflow, and then most are.
    for scale in (1.6, 3):
        fit = solve(TRUNCATED_POISSON, scale)
        assert fit.status == dr.Status.UNSTABLE_PSI
        assert np.isnan(fit.value)
    assert "Write Psi stably" in dr.Status.UNSTABLE_PSI.message


@pytest.mark.slow
def test_a_worst_case_whose_ball_an_overflow_cuts_short_says_so():
    nominal = nominal_of(MEANS, np.float32)
    # Against a negative lambda the worst mean is the upper end, which for the last cell is 98.
    cut_short = dr.worst_case(TRUNCATED_POISSON, nominal, shift=0.01, rho=10.0, natural=np.full(6, -1, np.float32))
    assert cut_short.status == dr.Status.UNSTABLE_PSI
    natural = np.log(nominal.mean) - 0.01
    own, twin = (dr.worst_case(f, nominal, shift=0.01, rho=0.5, natural=natural) for f in (TRUNCATED_POISSON, POISSON))
    assert own.status == dr.Status.VALID
    assert_allclose(own.value, twin.value, rtol=1e-5)


@pytest.mark.slow
def test_lemma_c2s_constants_are_right_or_refused():
    own, twin = (dr.theory.curvature(family, np.float32(50), 0.02) for family in (TRUNCATED_POISSON, POISSON))
    assert_allclose(own, twin, rtol=np.finfo(np.float32).eps ** 0.5)
    for mean, rho in ((200, 0.02), (80, 2.0)):
        with pytest.raises(ValueError, match="Write Psi stably"):
            dr.theory.curvature(TRUNCATED_POISSON, np.float32(mean), rho)
    assert np.isnan(dr.theory.curvature(TRUNCATED_POISSON, np.float32(0.5), 0.02)).all()


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
@pytest.mark.parametrize(
    ("family", "atoms", "phi", "outside"),
    [
        (BERNOULLI, [0, 1], [0, 0], [-1e-9, 1.001]),
        (LOGARITHMIC, [1, 1], [0, 0], [0, 0.999]),
        slow(build(lambda theta: jnp.log((3 + jnp.exp(theta / 10)) ** 3)), [0, 0.3], [-np.log(27), 0], [-1, 0.301]),
    ],
    ids=["bernoulli", "logarithmic series", "ends that are not whole"],
)
def test_data_may_lie_at_the_ends_of_the_support(family, atoms, phi, outside, dtype):
    found = np.asarray(jax.jit(family.astype(dtype).phi)(np.array([*atoms, *outside], dtype)))
    assert_allclose(found[:2], phi, atol=3 * np.finfo(dtype).eps ** 0.5)
    assert np.all(found[2:] == np.inf)


def test_a_mean_that_rests_and_then_moves_on_has_not_reached_its_end():
    family = build(lambda theta: jax.nn.logsumexp(theta * jnp.arange(3.0) + jnp.array([0, 0, -150.0])))
    assert_allclose(family.mean_bounds(np.float64), [0, 2])


@pytest.mark.slow
def test_labels_fit_a_textbook_bernoulli_family():
    def solve(family, y):
        return dr.solve(family, dr.empirical_nominal(family, X, np.array(y)), 0.001, 0.0)

    own, twin = (solve(family, [0, 1, 0, 1, 0, 1]) for family in (BERNOULLI, FAMILIES["bernoulli"]))
    assert own.converged
    assert_allclose(own.value, twin.value, rtol=1e-8)
    assert solve(BERNOULLI, [0, 0, 0, 1, 1, 1]).status == dr.Status.NO_MINIMISER


@pytest.mark.slow
def test_cancellation_in_psi_is_never_certified():
    # Rounding takes 6e-8 from each Psi, beside losses of 1e-5.
    nominal = nominal_of(expit(-14 + X[:, 1] ** 2), np.float32)
    assert dr.solve(FAMILIES["bernoulli"], nominal, shift=0.01, rho=0.0).converged
    assert dr.solve(BERNOULLI, nominal, shift=0.01, rho=0.0).status == dr.Status.UNSTABLE_PSI


@pytest.mark.slow
def test_a_ball_is_not_taken_to_reach_the_edge_where_psi_has_no_digits():
    # In float32, log(1 + exp(theta)) is exactly 0 at these means.
    mean = np.float32([1e-8, 2e-8, 3e-8])
    x = np.float32([[1, -1], [1, 0], [1, 1]])
    nominal = dr.Nominal(x, np.ones(3, np.float32), mean, baseline=np.log(np.float32([2e-8] * 3)))
    own, twin = (dr.solve(family, nominal, shift=0.1, rho=4e-11) for family in (BERNOULLI, dr.families.bernoulli()))
    assert twin.converged
    assert own.status == dr.Status.UNSTABLE_PSI or np.isclose(own.value, twin.value, rtol=1e-3, atol=0)
