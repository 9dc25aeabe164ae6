"""An order of the observations that does not depend on how they were written down.

Random folds and resamples are drawn in this order. It is found by colour refinement, as for the vertices of a graph:

1. Describe each entry by its standardised columns, y, offset, weight and number of copies.
2. Rank the entries by the squared length of that description.
3. Split ties by each entry's inner products with all the others, weighted by a hash of their ranks.
4. If that splits none, the tied entries are images of one another under a symmetry of the data, so it does not matter
   which comes first. Put one first, and go back to step 3.

Only inner products are used, so the order is the same for any order, sign or unit of the columns, of y and of the
classes.
"""

import numpy as np

from drmle_jax.estimators.model.observations import Observations, Sample
from drmle_jax.nominal.pooling import distinct_rows

# Arbitrary: ties that outlast this many rounds keep the order of the entries.
_MAX_ROUNDS = 12
# Arbitrary: keys that differ by less than this share of their size differ only by rounding, and tie.
_TIE_TOLERANCE = 1e-9
# Arbitrary: values that vary by less than this share of their size are constant.
_CONSTANT_TOLERANCE = 1e-12
# Arbitrary: unequal factors keep one kind of value from standing in for another.
_STATISTIC_FACTOR = 1.3
_OFFSET_FACTOR = 1.7
_WEIGHT_FACTOR = 1.9
_COPIES_FACTOR = 2.3


def canonical_order(sample: Sample, x: np.ndarray, observations: Observations) -> np.ndarray:
    """Return the indices that sort the entries of `observations`, given the cells' standardised design x (C, D)."""
    entries = len(observations.cell)
    features = _describe(sample, observations)
    squared_length = np.sum(x**2, axis=1)[observations.cell] + np.sum(features**2, axis=1)
    rank = _split_ties(np.zeros(entries, int), squared_length)
    for _ in range(_MAX_ROUNDS):
        if _count_ranks(rank) == entries:
            break
        refined = _split_ties(rank, _relation_to_others(rank, x, features, observations))
        made_progress = _count_ranks(refined) > _count_ranks(rank)
        rank = refined if made_progress else _single_out_first_tie(rank)
    return np.argsort(rank, kind="stable")


def number_by_first_appearance(labels: np.ndarray) -> np.ndarray:
    """Return labels (A, ...) as 0, 1, 2, ... in the order in which they appear, so that their names do not matter."""
    first_appearance, label = distinct_rows(labels)
    return np.argsort(np.argsort(first_appearance))[label]


def _describe(sample: Sample, observations: Observations) -> np.ndarray:
    """Return each entry's values other than its columns, free of their units; shape (A, features)."""
    statistic = observations.statistic
    offset = sample.offset[observations.cell]
    if statistic.ndim == 2:
        statistic = _centred_over_classes(statistic, 1 - statistic.sum(axis=1))
        offset = _centred_over_classes(offset, np.zeros(len(offset)))
    mean_weight = observations.weight.sum() / observations.copies.sum()
    return np.column_stack(
        [
            _STATISTIC_FACTOR * _centre_and_scale(statistic),
            _OFFSET_FACTOR * _centre_and_scale(offset),
            _WEIGHT_FACTOR * np.log(observations.weight / observations.copies / mean_weight),
            _COPIES_FACTOR * np.log(observations.copies),
        ]
    )


def _centred_over_classes(values: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return the values of all classes less their average, so that no class is special."""
    values = np.column_stack([values, last])
    return values - values.mean(axis=1, keepdims=True)


def _centre_and_scale(values: np.ndarray) -> np.ndarray:
    """Return the values less their mean, over the largest such difference; or zeros if they are constant."""
    centred = values - values.mean(axis=0)
    largest = np.abs(centred).max()
    if largest > _CONSTANT_TOLERANCE * np.abs(values).max():
        return centred / largest
    return np.zeros_like(centred)


def _relation_to_others(
    rank: np.ndarray, x: np.ndarray, features: np.ndarray, observations: Observations
) -> np.ndarray:
    """Return sum_j hash(rank_j) (<entry i, entry j> + [i and j share a group]) for each entry i."""
    hashed_rank = np.sin((1.0 + rank) ** 2)
    through_columns = (x @ (observations.sum_by_cell(hashed_rank) @ x))[observations.cell]
    through_features = features @ (hashed_rank @ features)
    through_group = np.bincount(observations.group, hashed_rank)[observations.group]
    return through_columns + through_features + through_group


def _single_out_first_tie(rank: np.ndarray) -> np.ndarray:
    """Return ranks in which one entry of the lowest tied rank comes before the others."""
    lowest_tied_rank = np.argmax(np.bincount(rank) > 1)
    key = np.ones(len(rank))
    key[np.argmax(rank == lowest_tied_rank)] = 0
    return _split_ties(rank, key)


def _split_ties(rank: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Return ranks 0, 1, 2, ... by `rank` and then by `key`, whose rounding errors break no tie."""
    order = np.lexsort([key, rank])
    rank_rises = np.diff(rank[order]) > 0
    key_rises = np.diff(key[order]) > _TIE_TOLERANCE * (1 + np.abs(key).mean())
    refined = np.empty_like(rank)
    refined[order] = np.cumsum(np.append(0, rank_rises | key_rises))
    return refined


def _count_ranks(rank: np.ndarray) -> int:
    return int(rank.max()) + 1
