"""The stress test's own tools. Its verdicts on the solver are tested with the solver."""

from fractions import Fraction

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from experiments.common import exact
from experiments.stress.judge import recession_direction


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
