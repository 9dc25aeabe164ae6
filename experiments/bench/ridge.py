"""One plain ridge fit to a tall table, beside scikit-learn's `LogisticRegression`.

Each table has two peers. The first is a named solver with its default tolerance. The second is the fastest of
scikit-learn's solvers that, with a tighter tolerance, reaches our objective. A positive excess means that our objective
is the lower one.
"""

import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import drmle_jax as dr
from experiments.bench.timing import in_turns, significant, timed
from experiments.common.labelled_data import Labelled
from experiments.common.study import Row, Table


class _Work(NamedTuple):
    """The shape of a table, the correlation between its columns, and the solver that is its first peer."""

    rows: int
    columns: int
    classes: int
    correlation: float
    solver: str


# Arbitrary: many columns, and then many rows and several classes.
_WORKS = (
    _Work(rows=2000, columns=500, classes=2, correlation=0, solver="newton-cholesky"),
    _Work(rows=2000, columns=500, classes=2, correlation=0.9, solver="newton-cholesky"),
    _Work(rows=50_000, columns=30, classes=5, correlation=0, solver="lbfgs"),
    _Work(rows=50_000, columns=30, classes=5, correlation=0.9, solver="lbfgs"),
)
_SOLVERS = ("lbfgs", "newton-cg", "newton-cholesky")
# Arbitrary: a peer reaches our objective if it comes this near. It runs with the loosest of the tolerances that does.
_SAME_OBJECTIVE = 1e-12
_TOLERANCES = (1e-6, 1e-7, 1e-8, 1e-10)
# Arbitrary: the standard deviation of each class's true logit.
_SIGNAL = 1.5
# Arbitrary.
_TURNS = 3
_MOST_ITERATIONS = 1000


def run(_: Path | None) -> Table:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return [row for work in _WORKS for row in _race(work)]


def _sample(work: _Work) -> Labelled:
    """Draw equally correlated normal columns, and labels from a multinomial logistic model."""
    rng = np.random.default_rng(0)
    x = np.sqrt(1 - work.correlation) * rng.normal(size=(work.rows, work.columns))
    x += np.sqrt(work.correlation) * rng.normal(size=(work.rows, 1))
    logits = x @ rng.normal(size=(work.columns, work.classes))
    logits *= _SIGNAL / logits.std()
    return Labelled(x=x, y=np.argmax(logits + rng.gumbel(size=logits.shape), axis=1))


def _objective(data: Labelled, w: np.ndarray) -> float:
    """Return the mean log loss plus the ridge of scikit-learn's C = 1. w has one column, or one for each class."""
    logits = data.x @ w
    if w.shape[1] == 1:
        logits = np.pad(logits, [(0, 0), (1, 0)])
    losses = logsumexp(logits, axis=1) - logits[np.arange(len(logits)), data.y]
    return float(np.mean(losses) + np.sum(w**2) / (2 * len(losses)))


def _in_their_form(w: np.ndarray) -> np.ndarray:
    """Return our coefficients as one column, or else as the centred logits of all classes."""
    if w.ndim == 1:
        return w[:, None]
    logits = np.pad(w, [(0, 0), (0, 1)])
    return logits - logits.mean(axis=1, keepdims=True)


def _race(work: _Work) -> Table:
    data = _sample(work)
    family = dr.families.bernoulli() if work.classes == 2 else dr.families.categorical(work.classes)
    nominal = timed(lambda: dr.empirical_nominal(family, data.x, data.y), repeats=3)
    ours = functools.partial(dr.solve, family, nominal.result, eps=0, rho=0, l2=1 / (2 * work.rows))
    first = timed(ours, repeats=1)
    our_objective = _objective(data, _in_their_form(np.asarray(first.result.w)))

    def excess(model: LogisticRegression) -> float:
        return _objective(data, model.fit(data.x, data.y).coef_.T) - our_objective

    def row_beside(model: LogisticRegression) -> Row:
        our_seconds, peer_seconds = in_turns(ours, lambda: model.fit(data.x, data.y), turns=_TURNS, calls=1)
        return {
            "work": f"{work.rows:,} by {work.columns}, {work.classes} classes, correlation {work.correlation}",
            "seconds": significant(our_seconds),
            "converged": bool(first.result.converged),
            "compile s": round(first.compile_seconds, 1),
            "nominal s": significant(nominal.seconds),
            "peer": f"{model.solver}, tol {model.tol:g}",
            "peer's seconds": significant(peer_seconds),
            "ours / peer": significant(our_seconds / peer_seconds),
            "peer's excess": significant(excess(model), digits=2),
        }

    peer = functools.partial(LogisticRegression, fit_intercept=False, max_iter=_MOST_ITERATIONS)
    exact_peers = []
    for solver in _SOLVERS:
        models = (peer(solver=solver, tol=tol) for tol in _TOLERANCES)
        exact = next((model for model in models if excess(model) <= _SAME_OBJECTIVE), None)
        if exact is not None:
            exact_peers.append(exact)
    fastest = min(exact_peers, key=lambda model: timed(lambda: model.fit(data.x, data.y), repeats=0).seconds)
    return [row_beside(peer(solver=work.solver)), row_beside(fastest)]
