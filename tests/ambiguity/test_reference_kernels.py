"""The ambiguity kernels on their reference cases.

`worst_case` does not use x, so it has the usual number of columns here, and other tests share the programs.
"""

import numpy as np
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import COLUMNS, FAMILIES, GAUSSIAN
from tests.reference_kernels import NAMED, cases, check


@cases("kl")
def test_kl(case):
    inputs = case["inputs"]
    check(NAMED[inputs["family"]].kl(inputs["theta1"], inputs["theta2"]), case, "value")


@cases("conditional")
def test_conditional(case):
    inputs = case["inputs"]
    nominal = dr.Nominal(np.ones((1, COLUMNS)), np.ones(1), np.array([inputs["nominal_mean"]]))
    worst = dr.worst_case(NAMED[inputs["family"]], nominal, inputs["rho"], inputs["rho"], [inputs["lambda"]])
    check(worst.value, case, "value")
    check(worst.mean[0], case, "worst_mean")
    check(worst.gamma[0], case, "gamma", "multiplier_rtol")


@cases("support")
def test_support(case):
    t, p, rho = (np.array(case["inputs"][key], float) for key in ("t", "p", "rho"))
    # A Poisson cell with mean 0 has a point for a ball and loses exp(lambda), whatever its rho.
    lift = 1 - t.min() if t.min() <= 0 else 0
    nominal = dr.Nominal(np.ones((len(p), COLUMNS)), p, np.zeros(len(p)))
    worst = dr.worst_case(FAMILIES["poisson"], nominal, case["inputs"]["eps"], rho, np.log(t + lift))
    check(dr.min_eps(nominal, rho), case, "eps_min")
    if case["expected"]["regime"] == "empty":
        assert worst.status == dr.Status.EMPTY_SET
        assert np.isnan(worst.value)
    else:
        check(worst.value - lift, case, "value")
        check(worst.q, case, "q")
        check(worst.beta, case, "beta", "multiplier_rtol")


def test_one_gaussian_cell_has_a_closed_form():
    nominal = dr.Nominal(np.ones((1, COLUMNS)), np.ones(1), np.array([0.3]))
    assert_allclose(dr.worst_case(GAUSSIAN, nominal, 1 / 8, 1 / 8, [2.0]).value, 2 - (0.3 - 0.5) * 2)
