"""The cases of kernels.json, which were computed at 50 digits from the primal definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmle_jax as dr
from tests.cases import FAMILIES, GAUSSIAN, reference

NAMED = FAMILIES | {"categorical3": FAMILIES["categorical"], "gaussian2": FAMILIES["gaussian_mean_variance"]}


def cases(kind):
    return pytest.mark.parametrize(
        "case", [c for c in reference("kernels") if c["kind"] == kind], ids=lambda c: c["id"]
    )


def check(got, case, field, tolerance="rtol"):
    if case["tolerance"][tolerance] is not None:
        expected = np.inf if case["expected"][field] is None else case["expected"][field]
        assert_allclose(got, expected, rtol=case["tolerance"][tolerance], atol=case["tolerance"]["atol"])


@cases("kl")
def test_kl(case):
    inputs = case["inputs"]
    check(NAMED[inputs["family"]].kl(inputs["theta1"], inputs["theta2"]), case, "value")


@cases("conditional")
def test_conditional(case):
    inputs = case["inputs"]
    nominal = dr.Nominal(np.ones((1, 1)), np.ones(1), np.array([inputs["nominal_mean"]]))
    worst = dr.worst_case(NAMED[inputs["family"]], nominal, inputs["rho"], inputs["rho"], [inputs["lambda"]])
    check(worst.value, case, "value")
    check(worst.mean[0], case, "worst_mean")
    check(worst.gamma[0], case, "gamma", "multiplier_rtol")


@cases("support")
def test_support(case):
    t, p, rho = (np.array(case["inputs"][key], float) for key in ("t", "p", "rho"))
    # A Poisson cell with mean 0 has a point for a ball and loses exp(lambda), whatever its rho.
    lift = 1 - t.min() if t.min() <= 0 else 0
    nominal = dr.Nominal(np.ones((len(p), 1)), p, np.zeros(len(p)))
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
    nominal = dr.Nominal(np.ones((1, 1)), np.ones(1), np.array([0.3]))
    assert_allclose(dr.worst_case(GAUSSIAN, nominal, 1 / 8, 1 / 8, [2.0]).value, 2 - (0.3 - 0.5) * 2)
