"""`worst_case` and `robust_mean` as losses."""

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
    inputs = (
        nominal,
        factor * (eps + rho.max()),
        factor * rho,
        random_naturals(family, np.random.default_rng(0), CELLS),
    )
    direction, (_, gradient) = (
        jax.tree.map(lambda d: d / 10, relative_direction(inputs)),
        risk_and_gradient(family, *inputs),
    )
    found = sum(np.sum(g * d) for g, d in zip(*map(jax.tree.leaves, (gradient, direction)), strict=True))
    assert_allclose(
        found, central_difference(lambda *v: risk_and_gradient(family, *v)[0], inputs, direction), rtol=1e-6
    )


def test_float32_keeps_a_tiny_balls_premium_and_its_gradient():
    inputs = (
        dr.Nominal(np.ones((1, 1)), np.ones(1), np.array([100.0])),
        1.0,
        np.array([1e-8]),
        np.array([4.5]),
    )
    value, gradient = risk_and_gradient(POISSON, *jax.tree.map(np.float32, inputs))
    assert value.dtype == gradient[3].dtype == np.float32
    assert_allclose([value, gradient[3][0]], [-359.9765, np.exp(4.5) - 100 + np.sqrt(2e-6)], atol=1e-4)


def test_robust_means_gradient_is_the_worst_weights_and_masks_hide_anything():
    losses, weights, mask = (
        np.array([1.0, np.nan, 2, 4], np.float32),
        np.array([2, 5, 1, 1]),
        np.array([1, 0, 1, 1], bool),
    )
    gradient = jax.grad(lambda losses: dr.robust_mean(losses, 0.1, weights=weights, where=mask))(losses)
    q, p = np.asarray(gradient)[mask], weights[mask] / 4
    assert gradient.dtype == np.float32 and gradient[1] == 0
    assert_allclose([q.sum(), q @ np.log(q / p)], [1, 0.1], rtol=1e-5)
    assert_allclose(np.diff(np.log(q / p)) / np.diff(losses[mask]), np.log(q[1] / p[1] * p[0] / q[0]), rtol=1e-4)
    assert_allclose(jax.grad(dr.robust_mean)(np.ones(4), 0.1), 0.25)
