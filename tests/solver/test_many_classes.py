"""Fits with so many classes that each cell's matrices are compact."""

import math
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from experiments.common.conic import Programme

pytestmark = pytest.mark.slow


def test_a_robust_fit_to_small_counts_is_clarabels():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(20), rng.normal(size=20)])
    # Most cells lack some of the six classes, and some have only one.
    counts = rng.multinomial(rng.integers(1, 8, size=20), np.full(6, 1 / 6)) + 9 * np.eye(6)[np.digitize(x[:, 1], [0])]
    totals = counts.sum(axis=1)
    nominal = dr.Nominal(x=x, p=totals / totals.sum(), mean=counts[:, :-1] / totals[:, None])
    rho = np.full(20, 0.01)

    fit = dr.solve(dr.families.categorical(6), nominal, eps=0.03, rho=rho)
    assert fit.converged
    assert not fit.collapsed
    assert_allclose(fit.w, Programme("categorical", nominal).solve(0.03, rho).w, atol=1e-3)


def test_neither_a_fit_nor_its_gradient_holds_a_matrix_for_each_cell():
    cells = 3000
    dim = 99
    x, p, mean = (jax.ShapeDtypeStruct(shape, float) for shape in ((cells, 3), (cells,), (cells, dim)))

    def size_of_w(nominal):
        return (dr.solve(dr.families.categorical(dim + 1), nominal, shift=0.1, rho=0.01, l2=0.01).w ** 2).sum()

    program = jax.jit(jax.grad(size_of_w)).lower(dr.Nominal(x=x, p=p, mean=mean)).as_text()
    sizes = [math.prod(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", program))]
    assert cells * dim <= max(sizes) < cells * dim**2 / 10
