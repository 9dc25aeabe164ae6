"""One large logistic fit, beside `dro`'s KLDRO, SciPy's BFGS on the smooth dual and scikit-learn's plain Newton fit.

At rho = 0, the first two peers solve the same problem as we do. The third solves the MLE, so it shows the price of
robustness. The last rows give the memory that a fit to a million rows adds, as a multiple of the size of x.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import drmle_jax as dr
from experiments.bench.timing import PRINT_PEAK, in_turns, peak_megabytes, significant, timed
from experiments.common.arrays import AnyArray, device_nominal
from experiments.common.baselines import minimise_smooth_dual
from experiments.common.labelled_data import Labelled
from experiments.common.study import Row, Table

FAMILY = dr.families.bernoulli()
# Arbitrary: the radii.
EPS = 0.01
RHO = 0.001
# Arbitrary: the rows and columns for the peers that solve our problem, and for the Newton fit.
SHAPE = (20_000, 20)
HUGE_SHAPE = (10**6, 50)
# Arbitrary: the standard deviation of the true predictor, for uncorrelated columns.
_SIGNAL = 2
# Arbitrary.
_TURNS = 5

# The script prints the peak memory before the fit. Its argument is the ridge weight, or None.
_FIT_A_MILLION = f"""
import ast, sys
import jax
jax.config.update("jax_enable_x64", True)
import numpy as np
import drmle_jax as dr
from experiments.bench.large import EPS, FAMILY, HUGE_SHAPE, RHO, sample
x, y = sample(*HUGE_SHAPE)
l2 = ast.literal_eval(sys.argv[1])
# A first fit wakes the compiler, whose own memory does not depend on the data.
dr.solve(FAMILY, dr.Nominal(x=x[:20_000], p=np.ones(20_000), mean=y[:20_000]), EPS, RHO, l2=l2)
{PRINT_PEAK}
assert dr.solve(FAMILY, dr.Nominal(x=x, p=np.ones(len(y)), mean=y), EPS, RHO, l2=l2).converged
"""


def run(_: Path | None) -> Table:
    return [*_without_rho(correlation=0), *_without_rho(correlation=0.9), *_beside_newton()]


def sample(rows: int, columns: int, correlation: float = 0) -> Labelled:
    """Draw equally correlated normal columns, and labels from a logistic model."""
    rng = np.random.default_rng(0)
    # x is changed in place, so that making it does not raise the peak memory.
    x = rng.normal(size=(rows, columns))
    x += rng.normal(size=(rows, 1)) * np.sqrt(correlation / (1 - correlation))
    x *= np.sqrt(1 - correlation)
    uniforms = rng.random(rows)
    eta = x @ rng.normal(size=columns) * _SIGNAL / np.sqrt(columns)
    return Labelled(x=x, y=(uniforms < expit(eta)).astype(float))


def on_device(x: np.ndarray, y: np.ndarray) -> dr.Nominal:
    """Return the nominal in which each row is a cell, with its arrays on JAX's device."""
    return device_nominal(x=x, p=np.ones(len(y)), mean=y)


def _race(
    work: str, ours: Callable[[], dr.Fit], peer: str, theirs: Callable[[], object], calls: int
) -> tuple[Row, float]:
    """Time two fits in turns of `calls` warm calls, and return the table's row and our rounded seconds."""
    first = timed(ours, repeats=1)
    our_seconds, peer_seconds = in_turns(ours, theirs, turns=_TURNS, calls=calls)
    row: Row = {
        "work": work,
        "seconds": significant(our_seconds),
        "converged": bool(first.result.converged),
        "compile s": round(first.compile_seconds, 1),
        **_peer_columns(peer, peer_seconds, our_seconds),
    }
    return row, significant(our_seconds)


def _peer_columns(peer: str, peer_seconds: float, our_seconds: float) -> Row:
    return {
        "peer": peer,
        "peer's seconds": significant(peer_seconds),
        "peer / ours": significant(peer_seconds / our_seconds),
    }


def _without_rho(correlation: float) -> Table:
    rows, columns = SHAPE
    x, y = sample(rows, columns, correlation)
    nominal = on_device(x, y)

    def ours() -> dr.Fit:
        return dr.solve(FAMILY, nominal, EPS, 0.0)

    def bfgs() -> np.ndarray:
        w_and_log_beta = minimise_smooth_dual(x, y, EPS).x
        return w_and_log_beta[:-1]

    def excess_risk(w: np.ndarray) -> float:
        return significant(dr.worst_case(FAMILY, nominal, EPS, 0.0, x @ w).value - ours().value, digits=2)

    bfgs_row, our_seconds = _race(f"{rows:,} by {columns}, correlation {correlation}", ours, "BFGS", bfgs, calls=5)
    bfgs_row["peer's excess risk"] = excess_risk(bfgs())

    # KLDRO is so slow that it is run only once.
    kl_dro = timed(lambda: _fit_kl_dro(x, y), repeats=0)
    kl_dro_row = bfgs_row | _peer_columns("KLDRO", kl_dro.seconds, our_seconds)
    kl_dro_row["peer's excess risk"] = excess_risk(kl_dro.result)
    return [bfgs_row, kl_dro_row]


def _fit_kl_dro(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return KLDRO's coefficients, or NaN if it fails. Its default solver, Clarabel, fails on both of these designs."""
    # The package's own __init__ files import PyTorch and more, which this model does not use, so they are not run.
    for name in ("dro", "dro.linear_model"):
        spec = importlib.util.find_spec(name)
        assert spec is not None, "`make bench` installs dro."
        sys.modules[name] = importlib.util.module_from_spec(spec)
    module = importlib.import_module("dro.linear_model.kl_dro")
    columns = x.shape[1]
    signs = 2 * y - 1
    try:
        model = module.KLDRO(columns, "logistic", fit_intercept=False, solver="ECOS", eps=EPS)
        return np.array(model.fit(x, signs)["theta"])
    except module.KLDROError:
        return np.full(columns, np.nan)


def _beside_newton() -> Table:
    rows, columns = HUGE_SHAPE
    x, y = sample(rows, columns)
    newton = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False)
    (newton_w,) = newton.fit(x, y).coef_

    def race_around(name: str, mean: np.ndarray) -> Row:
        ours = functools.partial(dr.solve, FAMILY, on_device(x, mean), EPS, RHO)
        row, _ = _race(f"{rows:,} by {columns}, {name}", ours, "Newton", lambda: newton.fit(x, y), calls=0)
        return row

    def log_loss(w: AnyArray) -> float:
        eta = x @ w
        return float(np.mean(np.logaddexp(0, eta) - y * eta))

    # A ball around a label is a point. Around a fitted mean it has two ends to find.
    labels_row = race_around("labels", y)
    fitted_row = race_around("fitted means", expit(x @ newton_w))
    mle = dr.solve(FAMILY, on_device(x, y), eps=0, rho=0)
    labels_row["peer's excess risk"] = significant(log_loss(newton_w) - log_loss(mle.w), digits=2)
    return [labels_row, fitted_row, _memory_row(x.nbytes, l2=None), _memory_row(x.nbytes, l2=0.001)]


def _memory_row(bytes_of_x: int, l2: float | None) -> Row:
    peak, (peak_before,) = peak_megabytes(_FIT_A_MILLION, str(l2))
    added_bytes = (peak - float(peak_before)) * 2**20
    return {"work": f"its memory, l2 = {l2}", "rise / x": significant(added_bytes / bytes_of_x)}
