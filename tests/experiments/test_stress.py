"""The stress test's own tools. Its verdicts on the solver are tested with the solver."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drmle_jax import Status
from experiments.common import exact
from experiments.stress import judge, routes
from experiments.stress.geometry import recession_direction
from experiments.stress.hard_problems import FAMILIES, draw
from experiments.stress.textbook import TEXTBOOK
from tests.cases import random_naturals


def test_the_exact_product_keeps_the_digits_that_float64_cancels():
    timestamps = 1.7e9 + np.arange(5.0)
    x = np.column_stack([np.ones(5), timestamps, timestamps**2])
    w = np.array([1.7e9**2, -2 * 1.7e9, 1]) / 3
    expected = [float(sum(Fraction(a) * Fraction(b) for a, b in zip(row, w, strict=True))) for row in x]
    assert not np.allclose(x @ w, expected, rtol=1e-3)
    assert_allclose(exact.product(x[None], w[None]), [expected], rtol=1e-12)


def test_raw_powers_become_orthogonal_polynomials_and_a_dependent_column_becomes_zero():
    steps = np.arange(-2.0, 3.0)
    dates = 19_000 + steps
    x = np.column_stack([np.ones(5), dates, dates**2, 3 * dates - 7])
    (columns,) = exact.well_scaled(x[None]).columns
    expected = np.column_stack([np.ones(5), steps / np.sqrt(2), (steps**2 - 2) / np.sqrt(2.8), np.zeros(5)])
    assert_allclose(columns, expected, atol=1e-14)


def test_a_direction_of_recession_is_found_only_if_the_labels_separate():
    x = np.array([[1.0, -1.0], [1.0, 0.0], [1.0, 1.0]])
    assert_allclose(recession_direction("bernoulli", x, mean=np.array([0, 0.5, 1])), [0, 1], atol=1e-9)
    assert_array_equal(recession_direction("bernoulli", x, mean=np.array([0.0, 1.0, 0.0])), [0, 0])


@pytest.mark.parametrize("name", TEXTBOOK)
def test_a_textbook_formula_is_the_psi_of_its_twin(name):
    twin = FAMILIES[TEXTBOOK[name].twin]
    for theta in random_naturals(twin, np.random.default_rng(0), 3):
        assert_allclose(TEXTBOOK[name].psi(theta), twin.psi(theta), rtol=1e-12)


@pytest.mark.slow
def test_the_judge_tells_a_false_certificate_from_a_failure(monkeypatch):
    problems = draw("poisson", "plain", "float64", 60, seed=0)
    right = routes.by_sweep(FAMILIES["poisson"], problems)
    misstated, stalled, refused, denied = np.flatnonzero(right.converged & problems.mean.all(axis=1))[:4]
    spoilt = jax.tree.map(np.copy, right)
    spoilt.value[misstated] += 1e-5 * (1 + abs(right.value[misstated]))
    spoilt.status[[stalled, refused, denied]] = Status.STALLED, Status.MEAN_OUTSIDE_DOMAIN, Status.NO_MINIMISER
    spoilt.converged[[stalled, refused, denied]] = False
    monkeypatch.setattr(judge, "_solve", lambda *_, **__: spoilt)

    rows = judge.check_textbook("poisson", "float64", problems, np.random.default_rng(0))
    assert_array_equal(np.flatnonzero(rows["wrong"]), [misstated, denied])
    assert_array_equal(np.flatnonzero(rows["failed honestly"]), [stalled])
    assert_array_equal(np.flatnonzero(rows["blamed the input"]), [refused])
