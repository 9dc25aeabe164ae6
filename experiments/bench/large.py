"""One large logistic fit, beside `dro`'s KLDRO, SciPy's BFGS on the smooth dual and scikit-learn's plain Newton fit."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import drmle_jax as dr
from experiments.bench.timing import figures, in_turns, peak_megabytes, timed
from experiments.common.baselines import minimise_smooth_dual

FAMILY, EPS, RHO = dr.families.bernoulli(), 0.01, 0.001

_FIT_A_MILLION = """
import ast, resource, sys, jax
jax.config.update("jax_enable_x64", True)
from experiments.bench.large import *
x, y = sample(10**6, 50)
l2 = ast.literal_eval(sys.argv[1])
# A first fit wakes the compiler, whose own memory does not depend on the data.
dr.solve(FAMILY, dr.Nominal(x[:20_000], np.ones(20_000), y[:20_000]), EPS, RHO, l2=l2)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
assert dr.solve(FAMILY, dr.Nominal(x, np.ones(len(y)), y), EPS, RHO, l2=l2).converged
"""


def run(_: Path | None) -> list[dict[str, Any]]:
    return [*_without_rho(0), *_without_rho(0.9), *_beside_newton()]


def sample(rows: int, columns: int, correlation: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Normal columns of one correlation, and labels from a logistic model."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    x += rng.normal(size=(rows, 1)) * np.sqrt(correlation / (1 - correlation))
    x *= np.sqrt(1 - correlation)
    return x, 1.0 * (rng.random(rows) < expit(x @ rng.normal(size=columns) * 2 / np.sqrt(columns)))


def on_device(x: np.ndarray, y: np.ndarray) -> dr.Nominal:
    """Each row as a cell."""
    return dr.Nominal(*jax.device_put((x, np.ones(len(y)), y)))


def _row(work: str, ours: Callable[[], dr.Fit], peer: str, theirs: Callable[[], Any], calls: int) -> dict[str, Any]:
    first = timed(ours, 1)
    own_seconds, peer_seconds = in_turns(ours, theirs, turns=5, calls=calls)
    return {
        "work": work,
        "seconds": figures(own_seconds),
        "converged": bool(first.result.converged),
        "compile s": round(first.compile_seconds, 1),
        "peer": peer,
        "peer's seconds": figures(peer_seconds),
        "peer / ours": figures(peer_seconds / own_seconds),
    }


def _without_rho(correlation: float) -> list[dict[str, Any]]:
    x, y = sample(20_000, 20, correlation)
    nominal, work = on_device(x, y), f"20,000 by 20, correlation {correlation}"

    def ours() -> dr.Fit:
        return dr.solve(FAMILY, nominal, EPS, 0.0)

    def excess(w: np.ndarray) -> dict[str, float]:
        return {"peer's excess risk": figures(dr.worst_case(FAMILY, nominal, EPS, 0.0, x @ w).value - ours().value, 2)}

    def bfgs() -> np.ndarray:
        return minimise_smooth_dual(x, y, EPS).x[:-1]

    smooth, conic = _row(work, ours, "BFGS", bfgs, 5) | excess(bfgs()), timed(lambda: _kl_dro(x, y), 0)
    ratio = {"peer's seconds": figures(conic.seconds), "peer / ours": figures(conic.seconds / smooth["seconds"])}
    return [smooth, smooth | {"peer": "KLDRO"} | ratio | excess(conic.result)]


def _kl_dro(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """KLDRO's coefficients, or NaN if it fails. Its default solver, Clarabel, fails on both of these designs."""
    # The package's own __init__ files import PyTorch and more, which this model does not use.
    for name in ("dro", "dro.linear_model"):
        spec: Any = importlib.util.find_spec(name)
        sys.modules[name] = importlib.util.module_from_spec(spec)
    module = importlib.import_module("dro.linear_model.kl_dro")
    try:
        return np.array(
            module.KLDRO(x.shape[1], "logistic", fit_intercept=False, solver="ECOS", eps=EPS).fit(x, 2 * y - 1)["theta"]
        )
    except module.KLDROError:
        return np.full(x.shape[1], np.nan)


def _beside_newton() -> list[dict[str, Any]]:
    x, y = sample(10**6, 50)
    peer, table = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False), []
    # A ball around a label is a point. Around a fitted mean it has two ends to find.
    for name, mean in {"labels": y, "fitted means": expit(x @ peer.fit(x, y).coef_[0])}.items():
        ours = functools.partial(dr.solve, FAMILY, on_device(x, mean), EPS, RHO)
        table.append(_row(f"1,000,000 by 50, {name}", ours, "Newton", lambda: peer.fit(x, y), 0))
    risks = [
        np.mean(np.logaddexp(0, x @ w) - y * (x @ w))
        for w in (peer.coef_[0], dr.solve(FAMILY, on_device(x, y), 0, 0).w)
    ]
    table[0]["peer's excess risk"] = figures(risks[0] - risks[1], 2)
    for penalty in ("None", "0.001"):
        peak, (before,) = peak_megabytes(_FIT_A_MILLION, penalty)
        table.append(
            {"work": f"its memory, l2 = {penalty}", "rise / x": figures((peak - float(before)) * 2**20 / x.nbytes)}
        )
    return table
