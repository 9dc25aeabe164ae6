"""The cases of kernels.json, which were computed at 50 digits from the primal definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.cases import FAMILIES, reference

NAMED = FAMILIES | {"categorical3": FAMILIES["categorical"], "gaussian2": FAMILIES["gaussian_mean_variance"]}


def cases(kind):
    """Parametrise a test over the reference cases of one kind."""
    chosen = [case for case in reference("kernels") if case["kind"] == kind]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def check(got, case, field, tolerance="rtol"):
    """Compare with one field of a case. In the file, a null value is +inf, and a null tolerance means no comparison."""
    rtol = case["tolerance"][tolerance]
    if rtol is None:
        return
    expected = case["expected"][field]
    assert_allclose(got, np.inf if expected is None else expected, rtol=rtol, atol=case["tolerance"]["atol"])
