import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import CELLS, GAUSSIAN, POISSON, random_problem


@pytest.mark.slow
def test_the_collapse_shift_is_the_nearest_reweighting_whose_mle_is_the_baseline():
    nominal, _, _ = random_problem(POISSON, 0)
    level, q = nominal.p @ nominal.mean, cp.Variable(CELLS)
    balanced = [cp.sum(q) == 1, (nominal.x.T * (nominal.mean - level)) @ q == 0]
    expected = cp.Problem(cp.Minimize(cp.sum(cp.rel_entr(q, nominal.p))), balanced).solve("CLARABEL")
    assert_allclose(dr.collapse_shift(POISSON, nominal._replace(baseline=np.log(level))), expected, rtol=1e-3)


def test_one_gaussian_cell_collapses_when_its_ball_reaches_zero():
    def radius(mean, offset=0.0):
        return dr.collapse_radius(
            GAUSSIAN, dr.Nominal(np.ones((1, 1)), np.ones(1), np.array([mean]), np.array([40.0]), offset)
        )

    assert_allclose(radius(0.3), 40 * 0.3**2 / 2, rtol=1e-3)
    assert (radius(0.0), radius(1e3)) == (0, np.inf)
    assert np.isnan(radius(np.nan))
