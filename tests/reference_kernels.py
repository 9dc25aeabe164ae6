"""The cases of kernels.json, which were computed at 50 digits from the primal definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.cases import FAMILIES, reference

NAMED = FAMILIES | {"categorical3": FAMILIES["categorical"], "gaussian2": FAMILIES["gaussian_mean_variance"]}


def cases(kind):
    return pytest.mark.parametrize(
        "case", [c for c in reference("kernels") if c["kind"] == kind], ids=lambda c: c["id"]
    )


def check(got, case, field, tolerance="rtol"):
    if case["tolerance"][tolerance] is not None:
        expected = np.inf if case["expected"][field] is None else case["expected"][field]
        assert_allclose(got, expected, rtol=case["tolerance"][tolerance], atol=case["tolerance"]["atol"])
