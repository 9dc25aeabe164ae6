"""Families on weighted points, against their built-in twins and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import drmle_jax as dr
from tests.cases import FAMILIES, CompileCounter, central_difference, random_naturals, random_problem, slow

KEY = jax.random.key(0)
SUCCESSES = np.arange(6.0)
LOG_WAYS = np.log(special.comb(5, SUCCESSES))
TWINS = {
    "binomial": dr.families.from_base_measure(SUCCESSES, LOG_WAYS),
    "categorical": dr.families.from_base_measure(np.arange(3), 0.0, statistic=FAMILIES["categorical"].statistic),
}
BINOMIAL = TWINS["binomial"]


@jax.jit
def kernels(family, theta, other):
    mean = family.mean(theta)
    return {
        "psi": family.psi(theta),
        "mean": mean,
        "covariance": family.covariance(theta),
        "far": family.kl(theta, 20 * other),
        "kl": family.kl(theta, other),
        "near": family.kl(theta, theta + 1e-9 * other, step=1e-9 * other),
        "natural": family.natural(mean),
        "phi": family.phi(mean),
        "cdf": family.cdf(jnp.arange(-1, 7) * 0.9, theta),
    }


def naturals(name, dtype=np.float64):
    return random_naturals(FAMILIES[name], np.random.default_rng(0), 2, 8).astype(dtype)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-12), slow(np.float32, 5e-5)])
@pytest.mark.parametrize("name", TWINS)
def test_every_formula_matches_the_built_in_twin(name, dtype, rtol):
    expected = kernels(FAMILIES[name], *naturals(name, dtype).astype(float))
    for kernel, found in kernels(TWINS[name], *naturals(name, dtype)).items():
        assert found.dtype == dtype or kernel == "cdf"
        assert_allclose(found, expected[kernel], rtol=rtol, err_msg=kernel)


def test_the_tails_keep_their_digits():
    theta = np.array([-600, -300, -100, -40, -20, -10, -5, 0.0])
    expected = kernels(FAMILIES["binomial"], theta, theta[::-1])
    for kernel, found in kernels(BINOMIAL, theta, theta[::-1]).items():
        # The twin's phi rounds 1 - mean / 5.
        atol = 1e-14 if kernel in ("phi", "natural") else 0
        assert_allclose(found, expected[kernel], rtol=1e-11, atol=atol, err_msg=kernel)


def test_the_ends_are_atoms_and_nothing_lies_beyond():
    family = dr.families.from_base_measure([2, 0, 1, 2, 7, 0], [0.3, -1, 5, 0.1, -np.inf, -np.inf])
    means = np.array([0, 2, -0.1, 2.1, np.nan])
    assert_allclose(family.phi(means), [1, -np.logaddexp(0.3, 0.1), np.inf, np.inf, np.nan])
    assert_array_equal(family.natural(means), [-np.inf, np.inf, np.nan, np.nan, np.nan])


def test_a_vector_mean_is_inside_the_hull_on_a_face_or_beyond():
    inside = [[1e-9, 0.4], [0.3, 0.699]]
    on_faces = [[0.3, 0.7], [0.5, 0.5], [1 / 3, 2 / 3], [0, 0.4], [1, 0]]
    beyond = [[0.6, 0.6], [-0.01, 0.4]]
    found = TWINS["categorical"].locate(jnp.array(inside + on_faces + beyond))
    assert_array_equal(found.interior, [True] * 2 + [False] * 7)
    assert_array_equal(found.contained, [True] * 7 + [False] * 2)


@pytest.mark.slow
def test_the_mle_of_one_label_to_a_cell_matches_the_twin():
    x = random_problem(FAMILIES["categorical"], 0)[0].x
    labels = np.arange(len(x)) % 3
    found, expected = (dr.mle_nominal(each["categorical"], x, labels) for each in (TWINS, FAMILIES))
    assert_allclose(found.mean, expected.mean, atol=1e-5)


def test_order_duplicates_absent_points_and_a_constant_do_not_matter():
    y = np.concatenate([SUCCESSES[::-1], SUCCESSES, [np.nan, 99]])
    log_weight = np.concatenate([LOG_WAYS + np.log(0.3), LOG_WAYS + np.log(0.7), [-np.inf, -np.inf]])
    expected = kernels(BINOMIAL, *naturals("binomial"))
    expected["psi"] += 1000
    expected["phi"] -= 1000
    for kernel, found in kernels(dr.families.from_base_measure(y, log_weight + 1000), *naturals("binomial")).items():
        assert_allclose(found, expected[kernel], rtol=1e-11, err_msg=kernel)


@pytest.mark.parametrize(("origin", "unit"), [(1e6, 1), (0, 1e-8), (-3e5, 1e5)])
def test_the_origin_and_unit_of_y_do_not_matter(origin, unit):
    theta = naturals("binomial")
    expected = kernels(BINOMIAL, *theta)
    found = kernels(dr.families.from_base_measure(origin + unit * SUCCESSES, LOG_WAYS), *(theta / unit))
    assert_allclose(found["covariance"] / unit**2, expected["covariance"], rtol=1e-12)
    assert_allclose(found["near"], expected["near"], rtol=1e-12)
    assert_allclose(found["natural"] * unit, theta[0], atol=1e-9)


@pytest.mark.parametrize("n", [1, 7, 1e9])
def test_the_average_of_n_draws_has_the_exact_law(n):
    totals = np.round(n * np.asarray(BINOMIAL.sample_mean(KEY, np.full(4000, 0.4), n)))
    law = stats.binom(5 * n, special.expit(0.4))
    uniform = law.cdf(totals) - np.random.default_rng(0).uniform(size=4000) * law.pmf(totals)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3


def test_a_draw_is_a_point_and_not_its_statistic():
    theta = np.array([0.5, -1.0])
    labels = TWINS["categorical"].sample(KEY, np.tile(theta, (4000, 1)))
    counts = np.bincount(np.asarray(labels, int))
    assert stats.chisquare(counts, 4000 * special.softmax([*theta, 0])).pvalue > 1e-3


@pytest.mark.parametrize("name", ["binomial", slow("categorical")])
def test_fits_match_the_twin_from_no_radius_to_saturated_balls(name):
    nominal, _, _ = random_problem(FAMILIES[name], 0)
    if name == "binomial":
        nominal = nominal._replace(mean=np.concatenate([[0, 5], nominal.mean[2:]]))
    # In the last row every other ball is the whole range of the mean.
    rho = np.array([np.zeros(14), np.full(14, 0.02), np.tile([30, 1e-3], 7)])
    nominal = nominal._replace(p=nominal.p * np.tile([0.1, 1], 7))
    found = dr.sweep(TWINS[name], nominal, rho=rho, shift=0.01)
    expected = dr.sweep(FAMILIES[name], nominal, rho=rho, shift=0.01)
    assert found.converged.all()
    assert_allclose(found.value, expected.value, rtol=1e-8)
    assert_allclose(found.w, expected.w, atol=1e-4)


@pytest.mark.slow
def test_a_fit_is_differentiable_in_the_points_and_weights_and_new_ones_do_not_recompile():
    problem = random_problem(FAMILIES["binomial"], 0)
    inputs = (np.append(SUCCESSES, 9), np.append(LOG_WAYS, -np.inf))
    direction = tuple(np.random.default_rng(0).normal(size=(2, 7)))

    def summary(y, log_weight):
        fit = dr.solve(dr.families.from_base_measure(y, log_weight), *problem, tol=1e-13)
        return fit.value + fit.w.sum()

    slope = np.vdot(jax.grad(summary, (0, 1))(*inputs), direction)
    assert_allclose(slope, central_difference(summary, inputs, direction), rtol=1e-5)
    with CompileCounter() as compiled:
        summary(1.1 * inputs[0], np.zeros(7))
    assert compiled.count == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", TWINS)
def test_curvature_matches_the_twin(name):
    mean = FAMILIES[name].mean(naturals(name)[0, 0])
    for rho in (0.05, 30) if name == "binomial" else (0.05,):
        expected = dr.theory.curvature(FAMILIES[name], mean, rho)
        assert_allclose(dr.theory.curvature(TWINS[name], mean, rho), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("trials", [5, 40])
def test_the_confidence_set_matches_the_twin_in_any_units_of_the_statistic(trials):
    y = np.arange(trials + 1)
    family = dr.families.from_base_measure(y, np.log(special.comb(trials, y)), statistic=lambda y: y / 1e4)
    data = np.random.default_rng(0).binomial(trials, [[0.3], [0]], size=(2, 400)).astype(float)
    data[0, :10] = trials
    data[0, 10:15] = 99
    expected = dr.kltv.mean_set(dr.families.binomial(trials), data, 0.05)
    found = dr.kltv.mean_set(family, data, 0.05)
    assert np.all(expected.lower < expected.upper)
    assert_allclose(1e4 * found.lower, expected.lower, rtol=1e-6)
    assert_allclose(1e4 * found.upper, expected.upper, rtol=1e-6)


@pytest.mark.parametrize(
    ("y", "log_weight", "statistic", "cause"),
    [
        ([1], [0], None, "at least 2 points"),
        ([0, 1], [0, 0, 0], None, "log_weight must have shape"),
        (["a", "b"], 0, None, "y must be an array of numbers"),
        ([0, np.inf], 0, None, "y holds NaN or infinity"),
        ([0, 1], [0, np.nan], None, r"NaN or \+inf"),
        ([0, 1], [0, np.inf], None, r"NaN or \+inf"),
        ([0, 1], -np.inf, None, "-inf at every point"),
        ([0, 1], [0, -np.inf], None, "At least two must differ"),
        ([-1, 1], 0, jnp.square, "At least two must differ"),
        ([0, 1], 0, jnp.log, r"statistic\(y\) is NaN or infinite"),
        ([1, 2], 0, np.log, "jax.numpy"),
        ([1, 2, 3], 0, lambda y: jnp.stack([y, y**2]), "last axis"),
        (np.eye(3), 0, None, "linear function of the others"),
    ],
)
def test_bad_input_is_named(y, log_weight, statistic, cause):
    with pytest.raises(ValueError, match=cause):
        dr.families.from_base_measure(y, log_weight, statistic=statistic)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_faulty_traced_weight_gives_nan(fault):
    mean = jax.jit(lambda log_weight: dr.families.from_base_measure([0, 1, 2], log_weight).mean(0.0))
    assert np.isnan(mean(np.array([0, fault, 0])))
