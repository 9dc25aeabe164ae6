"""The derivatives of a fit, against central differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from tests.cases import (
    CELLS,
    FAMILIES,
    GAUSSIAN,
    POISSON,
    CompileCounter,
    central_difference,
    random_problem,
    reference,
    reference_problem,
    relative_direction,
    stack,
)

# At the smallest eps the value has no finite derivative, and under the largest loss w need not be unique.
SMOOTH = [case for case in reference("fits") if case["id"].split("/")[1] not in ("smallest-eps", "largest-loss")]
CHECKED = ("gaussian", "poisson", "bernoulli", "gamma", "categorical", "gaussian_mean_variance")


def outputs(family, nominal, eps, rho, **options):
    fit = dr.solve(family, nominal, eps, rho, **options)
    return jnp.append(fit.w, fit.value)


@jax.jit
def along(family, inputs, direction):
    return jax.jvp(lambda *inputs: outputs(family, *inputs), inputs, direction)[1]


def outputs_with_law(nominal, eps, rho, **options):
    fit = dr.solve(POISSON, nominal, eps, rho, **options)
    return {"value": fit.value, "w": fit.w, "q": fit.q, "mean": fit.mean}


# The quick tests share this one program. Reverse mode runs the forward rule and transposes it, so it tests both.
_jacobians = jax.jit(jax.jacrev(outputs_with_law, argnums=(0, 1, 2)))


def jacobians(nominal, eps, rho):
    """Return, for each output by name, its derivatives in (nominal, eps, rho)."""
    return _jacobians(nominal, np.float64(eps), rho)


def contract(jacobian, direction):
    """Return one output's derivative along a direction in the inputs."""
    leaves = zip(jax.tree.leaves(jacobian), jax.tree.leaves(direction), strict=True)
    return sum(np.tensordot(derivative, change, np.ndim(change)) for derivative, change in leaves)


@pytest.mark.parametrize("output", ["value", "w", "q", "mean"])
def test_each_output_matches_central_differences_in_every_input(output):
    inputs = random_problem(POISSON, 0)
    direction = relative_direction(inputs)
    expected = central_difference(lambda *v: outputs_with_law(*v, tol=1e-12)[output], inputs, direction)
    assert_allclose(contract(jacobians(*inputs)[output], direction), expected, rtol=1e-4, atol=1e-8)


def test_a_failed_fit_has_nan_derivatives():
    nominal, eps, rho = random_problem(POISSON, 0)
    empty_set = (nominal, 0.0, rho)
    no_minimiser = (nominal._replace(mean=0 * nominal.mean), eps, rho)
    for problem in (empty_set, no_minimiser):
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(jacobians(*problem)))


def test_the_value_has_an_infinite_slope_at_zero_radii():
    nominal, _, rho = random_problem(POISSON, 0)
    _, in_eps, in_rho = jacobians(nominal, 0.0, 0 * rho)["value"]
    assert in_eps == np.inf and np.all(in_rho == np.inf)


@pytest.mark.parametrize("output", ["w", "q", "mean"])
def test_one_radius_of_zero_has_a_nan_slope_and_spoils_no_other(output):
    nominal, eps, rho = random_problem(POISSON, 0)
    inputs = (nominal, eps, np.append(0, rho[1:]))
    in_nominal, in_eps, in_rho = jacobians(*inputs)[output]
    assert np.isnan(in_rho[:, 0]).all()

    direction = relative_direction(inputs)
    expected = central_difference(lambda *v: outputs_with_law(*v, tol=1e-12)[output], inputs, direction)
    found = contract((in_nominal, in_eps, in_rho.at[:, 0].set(0)), direction)
    assert_allclose(found, expected, rtol=1e-4, atol=1e-8)


def test_the_mle_has_nan_slopes_in_both_radii():
    nominal, _, rho = random_problem(POISSON, 0)
    in_nominal, in_eps, in_rho = jacobians(nominal, 0.0, 0 * rho)["w"]
    assert np.isnan(in_eps).all() and np.isnan(in_rho).all()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(in_nominal))


def test_a_collapsed_fit_does_not_move_with_a_radius_of_zero():
    nominal, _, rho = random_problem(POISSON, 0)
    assert dr.solve(POISSON, nominal, 2.0, 0 * rho).collapsed
    slopes = jacobians(nominal, 2.0, 0 * rho)
    assert_allclose(np.append(slopes["w"][2], slopes["value"][2]), 0, atol=1e-7)
    # Many laws are worst for the baseline.
    assert np.isnan(slopes["q"][1]).all()


def test_a_w_that_is_not_unique_has_nan_slopes_and_its_value_has_true_ones():
    # All the weight moves to the few cells of largest loss, which cannot fix three coefficients.
    nominal, _, rho = random_problem(POISSON, 0)
    inputs = (nominal._replace(mean=nominal.mean + 3), 5.0, rho)
    assert np.sum(dr.solve(POISSON, *inputs).q > 1e-6) < 3
    slopes = jacobians(*inputs)
    assert np.isnan(slopes["w"][0].mean).any(axis=1).all()

    direction = relative_direction(inputs)
    expected = central_difference(lambda *v: outputs_with_law(*v, tol=1e-12)["value"], inputs, direction)
    assert_allclose(contract(slopes["value"], direction), expected, rtol=1e-4)


@pytest.mark.parametrize("case", [case for case in SMOOTH if case["family"] in CHECKED], ids=lambda case: case["id"])
@pytest.mark.slow
def test_reference_problems_match_central_differences_in_every_input(case):
    family, nominal, eps, rho = reference_problem(case)
    inputs = (nominal, np.float64(eps), rho)
    d_nominal, d_eps, d_rho = relative_direction(inputs)
    # A mean on the boundary cannot move both ways, so it stays.
    _, is_interior = family.natural_inside(jnp.asarray(nominal.mean))
    d_mean = (d_nominal.mean.T * np.asarray(is_interior)[None]).T.reshape(nominal.mean.shape)
    direction = (d_nominal._replace(mean=d_mean), d_eps, d_rho)
    expected = central_difference(lambda *v: outputs(family, *v, tol=1e-12), inputs, direction)
    assert_allclose(along(family, inputs, direction), expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max() + 1e-9)


def test_columns_with_condition_number_1e8():
    nominal, eps, rho = random_problem(POISSON, 0)
    inputs = (nominal._replace(x=nominal.x * [1e-4, 1, 1e4]), eps, rho)
    direction = relative_direction(inputs)
    expected = central_difference(lambda *v: outputs(POISSON, *v, tol=1e-12), inputs, direction)
    found = jacobians(*inputs)
    assert_allclose(
        np.append(contract(found["w"], direction), contract(found["value"], direction)), expected, rtol=1e-4
    )


@pytest.mark.parametrize(("mean", "slope"), [(0.3, 0), (10.3, 1)])
@pytest.mark.slow
def test_soft_thresholding_on_and_off_its_kink(mean, slope):
    nominal = dr.Nominal(np.eye(1, 3).repeat(CELLS, 0), np.eye(CELLS)[0], np.full(CELLS, mean))
    inputs = (nominal, np.float64(1), np.full(CELLS, 1 / 8))
    same_nominal, same_eps, same_rho = jax.tree.map(np.zeros_like, inputs)
    in_mean = (same_nominal._replace(mean=np.ones(CELLS)), same_eps, same_rho)
    in_rho = (same_nominal, same_eps, np.ones(CELLS))
    assert_allclose(along(GAUSSIAN, inputs, in_mean)[0], slope, atol=1e-8)
    assert_allclose(along(GAUSSIAN, inputs, in_rho)[0], -2 * slope, atol=1e-8)


@jax.jit
@jax.vmap
def gradients(nominal, eps, rho):
    return jax.jacrev(lambda *inputs: outputs(POISSON, *inputs), (0, 1, 2))(nominal, eps, rho)


@pytest.mark.slow
def test_reverse_mode_under_vmap_with_zero_radii_and_failed_lanes():
    nominal, eps, rho = random_problem(POISSON, 0)
    lanes = [
        (nominal, eps, rho),
        (nominal, 0.0, 0 * rho),
        (nominal, 0.0, rho),
        (nominal._replace(mean=0 * nominal.mean), eps, rho),
    ]
    found = gradients(*stack(lanes))
    good, mle, *failed = (jax.tree.map(lambda leaf, i=i: np.asarray(leaf[i]), found) for i in range(4))
    direction = relative_direction(lanes[0])
    assert_allclose(contract(good, direction), along(POISSON, lanes[0], direction), rtol=1e-6)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(failed))

    fitted = np.exp(nominal.x @ dr.solve(POISSON, *lanes[1]).w)
    assert_allclose(
        mle[0].mean[:3],
        np.linalg.solve((nominal.x.T * nominal.p * fitted) @ nominal.x, nominal.x.T * nominal.p),
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(mle[0]))
    assert mle[1][3] == np.inf and np.all(mle[2][3] == np.inf)

    with CompileCounter() as compiled:
        gradients(*stack(lanes[::-1]))
    assert compiled.count == 0


@pytest.mark.slow
def test_a_sweep_can_be_differentiated_with_its_failed_lanes_masked():
    nominal, _, _ = random_problem(POISSON, 0)

    def total(rho):
        fit = dr.sweep(POISSON, nominal, np.array([0.0, 0.1, 0.2]), rho, chunk_size=2)
        return jnp.sum(jnp.where(fit.converged, fit.value, 0))

    def one_by_one(rho):
        return sum(dr.solve(POISSON, nominal, eps, rho, tol=1e-12).value for eps in (0.1, 0.2))

    assert_allclose(jax.jit(jax.grad(total))(0.01), central_difference(one_by_one, (0.01,), (0.01,)) / 0.01, rtol=1e-5)


@pytest.mark.slow
def test_the_second_derivative_of_the_value_in_float64_and_the_first_in_float32():
    nominal, eps, rho = random_problem(POISSON, 0)
    slope = jax.grad(lambda eps, nominal: dr.solve(POISSON, nominal, eps, rho).value)
    both = jax.jit(lambda eps: jax.jvp(lambda eps: slope(eps, nominal), (eps,), (1.0,)))
    assert_allclose(both(eps)[1], central_difference(lambda eps: both(eps)[0], (eps,), (1.0,), 1e-6), rtol=1e-4)
    single = slope(np.float32(eps), jax.tree.map(np.float32, nominal))
    assert single.dtype == np.float32
    assert_allclose(single, both(eps)[0], rtol=1e-3)


@pytest.mark.slow
def test_penalties_bounds_and_a_links_parameter():
    nominal, eps, rho = random_problem(FAMILIES["gamma"], 0)

    def fit(shape, l1, l2, lower, **options):
        return outputs(dr.families.gamma(shape, "log"), nominal, eps, rho, l1=l1, l2=l2, lower=lower, **options)

    inputs = (np.float64(2), np.array([0.01, 0.01, 5]), np.full(3, 0.1), np.array([-9, 0.5, -9]))
    direction = relative_direction(inputs)
    value, found = jax.jit(lambda: jax.jvp(fit, inputs, direction))()
    assert_array_equal(value[1:3], [0.5, 0])
    assert_allclose(found, central_difference(lambda *v: fit(*v, tol=1e-12), inputs, direction), rtol=1e-4, atol=1e-8)


@pytest.mark.slow
def test_float32_keeps_three_digits_of_the_derivatives_on_kinks():
    for seed in (4, 6):
        nominal, _, _ = random_problem(POISSON, seed)
        inputs = (nominal, np.float64(0.52), np.full(CELLS, 0.5))
        assert np.sum(np.abs(nominal.x @ dr.solve(POISSON, *inputs).w) < 1e-6) == 2
        direction = relative_direction(inputs)
        expected = central_difference(lambda *v: outputs(POISSON, *v, tol=1e-12), inputs, direction)
        found = along(POISSON, *jax.tree.map(np.float32, (inputs, direction)))
        assert_allclose(found, expected, rtol=0, atol=1e-3 * np.abs(expected).max())
