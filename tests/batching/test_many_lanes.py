"""A tile of many lanes must give what a tile of few lanes gives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import drmle_jax as dr
from tests.cases import FAMILIES, OWN, POISSON, random_problem, stack

pytestmark = pytest.mark.slow
SHIFTS = np.concatenate([[0, -1, np.nan], np.geomspace(1e-6, 5, 45)])
CASES = {
    "categorical": (FAMILIES["categorical"], {}),
    "own smooth family": (OWN["gaussian_mean_variance"], {}),
    "penalised, with a link": (dr.families.gamma(2.5, link="log"), {"l1": 0.02, "l2": 0.01, "lower": -0.3}),
}


def assert_alike(many, few):
    assert_array_equal(many.status, few.status)
    assert_allclose(many.value, few.value, atol=1e-8)
    assert_allclose(many.w, few.w, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_radii_as_lanes(case):
    family, options = CASES[case]
    nominal, _, rho = random_problem(family, 0)
    many, few = (dr.sweep(family, nominal, shift=SHIFTS, rho=rho, chunk_size=size, **options) for size in (48, 1))
    assert many.converged.sum() == len(SHIFTS) - 2
    assert_alike(many, few)


def test_data_sets_as_lanes_and_their_gradients():
    nominals = stack([random_problem(POISSON, seed)[0] for seed in range(48)])

    def fit(nominals, size):
        found = dr.sweep(POISSON, nominals, shift=0.02, rho=0.01, chunk_size=size)
        return found.value.sum() + found.w.sum(), found

    (many, many_fits), (few, few_fits) = (
        jax.jit(jax.grad(fit, has_aux=True), static_argnums=1)(nominals, n) for n in (48, 1)
    )
    assert many_fits.converged.all()
    assert_alike(many_fits, few_fits)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, equal_nan=False), many, few)
