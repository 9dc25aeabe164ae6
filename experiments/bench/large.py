"""One large logistic fit, beside SciPy's BFGS on the smooth dual and beside scikit-learn's plain Newton fit."""

from typing import Any

import jax
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp
from sklearn.linear_model import LogisticRegression

import drmle_jax as dr
from experiments.bench.timing import figures, timed

FAMILY, EPS = dr.families.bernoulli(), 0.01


def run() -> list[dict[str, Any]]:
    return [_beside_bfgs(0), _beside_bfgs(0.9), _beside_newton(100_000), _beside_newton(1_000_000)]


def _sample(rows: int, columns: int, correlation: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) * np.sqrt(1 - correlation) + rng.normal(size=(rows, 1)) * np.sqrt(correlation)
    return x, 1.0 * (rng.random(rows) < expit(x @ rng.normal(size=columns) * 2 / np.sqrt(columns)))


def _row(
    x: np.ndarray, y: np.ndarray, label: str, peer: str, peer_seconds: float, repeats: int
) -> tuple[dict[str, Any], dr.Fit]:
    nominal = dr.Nominal(*jax.device_put((x, np.ones(len(y)), y)))
    solve = jax.jit(dr.solve).lower(FAMILY, nominal, EPS, 0.0).compile()
    ours, memory = timed(lambda: solve(FAMILY, nominal, EPS, 0.0), repeats), solve.memory_analysis()
    row = {
        "work": f"{len(y):,} by {x.shape[1]}{label}",
        "seconds": figures(ours.seconds),
        "converged": bool(ours.result.converged),
        "scratch / data": figures(getattr(memory, "temp_size_in_bytes", np.nan) / x.nbytes, 2),
        "peer": peer,
        "this / peer": figures(ours.seconds / peer_seconds),
    }
    return row, ours.result


def _beside_bfgs(correlation: float) -> dict[str, Any]:
    x, y = _sample(20_000, 20, correlation)

    def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
        natural, beta = x @ point[:-1], np.exp(point[-1])
        scaled = (np.logaddexp(0, natural) - y * natural) / beta
        level: Any = logsumexp(scaled)
        q, value = np.exp(scaled - level), beta * (EPS + level - np.log(len(y)))
        return value, np.append(x.T @ (q * (expit(natural) - y)), value - beta * q @ scaled)

    peer = timed(lambda: minimize(dual, np.zeros(x.shape[1] + 1), jac=True, method="BFGS"), 5)
    row, fit = _row(x, y, f", correlation {correlation}", "BFGS", peer.seconds, 5)
    return row | {"peer's excess risk": figures(peer.result.fun - fit.value, 2)}


def _beside_newton(rows: int) -> dict[str, Any]:
    x, y = _sample(rows, 50, 0)
    peer = timed(
        lambda: LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=1e-8).fit(x, y), 1
    )
    return _row(x, y, "", "scikit-learn", peer.seconds, 1)[0]
