"""`worst_case` as a loss to differentiate."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import (
    CELLS,
    FAMILIES,
    POISSON,
    central_difference,
    random_naturals,
    random_problem,
    relative_direction,
)


@jax.jit
def risk_and_gradient(family, *inputs):
    return jax.value_and_grad(lambda *inputs: dr.worst_case(family, *inputs).value, (0, 1, 2, 3))(*inputs)


@pytest.mark.parametrize("name", ["poisson", "gamma", "categorical", "gaussian_mean_variance"])
@pytest.mark.parametrize("factor", [1e-6, 1, 300])
@pytest.mark.slow
def test_the_gradient_in_every_input_also_with_padding_and_saturated_balls(name, factor):
    family = FAMILIES[name]
    nominal, eps, rho = random_problem(family, 1)
    nominal = nominal._replace(p=nominal.p * (np.arange(CELLS) > 0))
    natural = random_naturals(family, np.random.default_rng(0), CELLS)
    inputs = (nominal, factor * (eps + rho.max()), factor * rho, natural)
    direction = jax.tree.map(lambda leaf: leaf / 10, relative_direction(inputs))

    _, gradient = risk_and_gradient(family, *inputs)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    expected = central_difference(lambda *moved: risk_and_gradient(family, *moved)[0], inputs, direction)
    assert_allclose(slope, expected, rtol=1e-6)


def one_float32_cell(rho):
    """Return the risk and its gradient for a Poisson cell with mean 100, at lambda = 4.5 and eps = 1."""
    nominal = dr.Nominal(np.ones((1, 1)), np.ones(1), np.array([100.0]))
    inputs = (nominal, 1.0, np.array([rho]), np.array([4.5]))
    return risk_and_gradient(POISSON, *jax.tree.map(np.float32, inputs))


def test_float32_keeps_a_tiny_balls_premium_and_its_gradient():
    value, (_, _, _, slope_in_natural) = one_float32_cell(rho=1e-8)
    assert value.dtype == slope_in_natural.dtype == np.float32
    assert_allclose([value, slope_in_natural[0]], [-359.9765, np.exp(4.5) - 100 + np.sqrt(2e-6)], atol=1e-4)


def test_the_slope_is_infinite_at_rho_0_and_nan_after_a_fault():
    _, (_, _, slope_in_rho, slope_in_natural) = one_float32_cell(rho=0)
    assert slope_in_rho[0] == np.inf
    assert_allclose(slope_in_natural, np.exp(4.5) - 100, atol=1e-4)

    _, (_, *slopes) = one_float32_cell(rho=-1)
    assert all(np.isnan(slope).all() for slope in slopes)
