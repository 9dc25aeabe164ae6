"""Tuned fits to wide tables and many classes, beside scikit-learn's cross-validated ridge, with their loss on new rows.

Each row is the mean over a few data sets, because one on which a radius might help costs many more fits.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, mean_squared_error

from drmle_jax.estimators import RobustGLM, RobustLogisticRegression
from experiments.bench.timing import significant, timed
from experiments.common.study import Row, Table

# Arbitrary: the number of data sets of each shape, and of the rows on which each fit is scored.
_DATA_SETS = 4
_NEW_ROWS = 2000
# Arbitrary: the standard deviation of each true predictor.
_SIGNAL = 2
# Arbitrary: the columns share this many factors, so that even a wide table can be learnt from.
_FACTORS = 5
# Arbitrary: the Gaussian peer tries as many weights as we do.
_RIDGE_WEIGHTS = np.logspace(-2, 5, 16)


_Ours = RobustGLM | RobustLogisticRegression
_Peer = LogisticRegressionCV | RidgeCV


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    new_x: np.ndarray
    new_y: np.ndarray


def run(_: Path | None) -> Table:
    logistic = RobustLogisticRegression(progress=False)
    return [
        _digits(logistic),
        _race("logistic, 100 by 3,000", logistic, LogisticRegressionCV(), lambda seed: _draw(seed, 100, 3000, 2)),
        _race("1,500 by 5, 30 classes", logistic, LogisticRegressionCV(), lambda seed: _draw(seed, 1500, 5, 30)),
        _race(
            "Gaussian, 10,000 by 20",
            RobustGLM("gaussian", progress=False),
            RidgeCV(_RIDGE_WEIGHTS, cv=5),
            lambda seed: _draw(seed, 10_000, 20, classes=None),
        ),
    ]


def _draw(seed: int, rows: int, columns: int, classes: int | None) -> Split:
    """Draw correlated normal columns, and labels from a logistic model, or a Gaussian y if there are no classes."""
    rng = np.random.default_rng(seed)
    total = rows + _NEW_ROWS
    factors = rng.normal(size=(total, _FACTORS)) @ rng.normal(size=(_FACTORS, columns)) / np.sqrt(_FACTORS)
    x = (factors + rng.normal(size=(total, columns))) / np.sqrt(2)
    eta = x @ rng.normal(size=(columns, classes or 1))
    eta *= _SIGNAL / eta.std(axis=0)
    y = eta[:, 0] + rng.normal(size=total) if classes is None else np.argmax(eta + rng.gumbel(size=eta.shape), axis=1)
    return Split(x=x[:rows], y=y[:rows], new_x=x[rows:], new_y=y[rows:])


def _seconds(model: _Ours | _Peer, x: np.ndarray, y: np.ndarray) -> float:
    with warnings.catch_warnings():
        # The peer warns of its coming defaults, and on the digits that it did not converge.
        warnings.filterwarnings("ignore", module="sklearn")
        return timed(lambda: model.fit(x, y), repeats=0).seconds


def _new_loss(model: _Ours | _Peer, data: Split) -> float:
    if isinstance(model, RobustLogisticRegression | LogisticRegressionCV):
        return log_loss(data.new_y, model.predict_proba(data.new_x), labels=model.classes_)
    return mean_squared_error(data.new_y, model.predict(data.new_x))


def _race(work: str, ours: _Ours, peer: _Peer, draw: Callable[[int], Split]) -> Row:
    results = []
    for seed in range(_DATA_SETS):
        data = draw(seed)
        # This compiles whatever the data set needs.
        ours.fit(data.x, data.y)
        seconds = [_seconds(model, data.x, data.y) for model in (ours, peer)]
        results.append([*seconds, _new_loss(ours, data), _new_loss(peer, data), ours.converged_])
    our_seconds, peer_seconds, our_loss, peer_loss, converged = np.mean(results, axis=0)
    losses = {"new loss": significant(our_loss, 4), "peer's new loss": significant(peer_loss, 4)}
    extremes = {
        "quickest s": significant(np.min(results, axis=0)[0]),
        "slowest s": significant(np.max(results, axis=0)[0]),
    }
    return _row(work, peer, our_seconds, peer_seconds, converged=converged == 1) | extremes | losses


def _digits(ours: _Ours) -> Row:
    x, y = map(np.asarray, load_digits(return_X_y=True))
    jax.clear_caches()
    our_seconds = _seconds(ours, x, y)
    peer = LogisticRegressionCV()
    return _row("digits, first call", peer, our_seconds, _seconds(peer, x, y), converged=ours.converged_)


def _row(work: str, peer: _Peer, our_seconds: float, peer_seconds: float, *, converged: bool) -> Row:
    return {
        "work": f"tuned, {work}",
        "seconds": significant(our_seconds),
        "converged": bool(converged),
        "peer": type(peer).__name__,
        "peer's seconds": significant(peer_seconds),
        "peer / ours": significant(peer_seconds / our_seconds),
    }
