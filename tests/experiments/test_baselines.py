import cvxpy as cp
import numpy as np
import pytest

from experiments.common.baselines import one_norm_path, two_norm_path
from tests.cases import POISSON, random_problem


@pytest.mark.parametrize(("path", "norm"), [(one_norm_path, 1), (two_norm_path, 2)])
def test_penalised_paths_agree_with_cvxpy(path, norm):
    nominal, _, _ = random_problem(POISSON, 0)
    weights = np.array([1e-4, 0.1, 1, 30])
    fits = path(POISSON, nominal, weights)
    assert fits.converged.all()

    w = cp.Variable(3)
    risk = nominal.p @ (cp.exp(nominal.x @ w) - cp.multiply(nominal.mean, nominal.x @ w))
    for weight, found in zip(weights, fits.w, strict=True):
        objective = risk + weight * cp.norm(w[1:], norm)
        best = cp.Problem(cp.Minimize(objective)).solve("CLARABEL")
        w.value = found
        assert objective.value == pytest.approx(best, abs=1e-6)
