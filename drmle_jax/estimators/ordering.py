"""An order of the observations that does not depend on how they were written down."""

from typing import Any

import numpy as np

from drmle_jax.estimators.sample import Observations, Sample
from drmle_jax.nominal.pooling import distinct_rows

_ROUNDS = 12
_TIE = 1e-9


def canonical_order(sample: Sample, x: np.ndarray, observations: Observations) -> np.ndarray:
    """The entries of `observations`, sorted by keys that only use inner products of standardised values.

    So the order is the same for any order, sign or unit of the columns of `x` (C, D), of y and of the classes.
    Entries that tie are told apart by how they relate to those that do not. If that stalls, they are images of one
    another under a symmetry of the data, and it does not matter which is put first.
    """
    cell, statistic, weight, copies, group = observations
    sizes = np.log(np.column_stack([weight / copies, copies]))
    # Unequal multiples keep one kind of value from standing in for another.
    own = np.hstack(
        [1.3 * _standardised(statistic, 1), 1.7 * _standardised(sample.offset[cell], 0), sizes * [[1.9, 2.3]]]
    )
    rank: Any = _refined(np.zeros(len(cell), int), np.sum(x**2, axis=1)[cell] + np.sum(own**2, axis=1))
    for _ in range(_ROUNDS):
        if rank.max() + 1 == len(rank):
            break
        signal = np.sin((1.0 + rank) ** 2)
        key = (x @ (np.bincount(cell, signal, len(x)) @ x))[cell] + own @ (signal @ own)
        finer = _refined(rank, key + np.bincount(group, signal)[group])
        if finer.max() == rank.max():
            finer = _refined(rank, 1.0 * (np.arange(len(rank)) != np.argmax(rank == np.argmax(np.bincount(rank) > 1))))
        rank = finer
    return np.argsort(rank, kind="stable")


def _standardised(values: np.ndarray, class_total: float) -> np.ndarray:
    """Shape (A, columns). Vectors get back their last class, so that no class is special."""
    if values.ndim == 2:
        values = np.column_stack([values, class_total * (1 - values.sum(axis=1))])
        values = values - values.mean(axis=1, keepdims=True)
    centred = (values - values.mean(axis=0)).reshape(len(values), -1)
    spread = np.abs(centred).max()
    return centred / spread if spread > 1e-12 * np.abs(values).max() else 0 * centred


def _refined(rank: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Dense ranks by `rank` and then by `key`, whose rounding errors break no tie."""
    order = np.lexsort([key, rank])
    steps = (np.diff(rank[order]) > 0) | (np.diff(key[order]) > _TIE * (1 + np.abs(key).mean()))
    finer = np.empty_like(rank)
    finer[order] = np.cumsum(np.append(0, steps))
    return finer


def places_of_labels(labels: np.ndarray) -> np.ndarray:
    """Labels (A, ...) as 0, 1, 2, ... in order of first appearance, so that their names do not matter."""
    first, label = distinct_rows(labels)
    return np.argsort(np.argsort(first))[label]
