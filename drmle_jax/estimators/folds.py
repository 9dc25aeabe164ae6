"""Cross-validation folds of observations, not of rows: a weighted row is many observations."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv

from drmle_jax.estimators.ordering import canonical_order, places_of_labels
from drmle_jax.estimators.response import Response
from drmle_jax.estimators.rows import Rows
from drmle_jax.estimators.sample import Observations, Sample

_SEED, _MOST_GROUP_FOLDS = 0, 12


class Part(NamedTuple):
    """F parts of a sample: the weight (F, A) that each takes from every entry, and that share's mean (F, A, K)."""

    observations: Observations
    weight: np.ndarray
    statistic: np.ndarray

    @staticmethod
    def of(observations: Observations, share: np.ndarray) -> "Part":
        statistic = np.broadcast_to(observations.statistic, (len(share), *observations.statistic.shape))
        return Part(observations, share * observations.weight, statistic)

    def cells(self, response: Response) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's count (F, C) and mean (F, C, K). Empty cells get the pooled mean."""
        count = self.observations.by_cell(self.weight)
        sums = self.observations.by_cell((self.weight.T * self.statistic.T).T)
        size = count.reshape(count.shape + (1,) * (sums.ndim - 2))
        pooled = np.average(self.observations.statistic, 0, self.observations.weight)
        # Rounding must not carry an average past the family's range.
        return count, np.where(size > 0, sums / np.where(size > 0, size, 1), pooled).clip(*response.bounds)


class Folds(NamedTuple):
    """What each fold trains and is tested on, and the number of `pieces` in which one observation is tested."""

    train: Part
    test: Part
    pieces: int = 1


def users_folds(cv: Any, rows: Rows, sample: Sample, groups: Any) -> Folds:
    """The folds of a splitter or a list of splits, which refer to all rows, those of weight 0 too."""
    splitter: Any = check_cv(cv)
    index = np.arange(len(rows.y))
    splits = splitter.split(index, rows.y, None if groups is None else np.asarray(groups))
    masks = np.array([[np.bincount(index[part], minlength=len(index)) for part in split] for split in splits])
    if not len(masks):
        raise ValueError("cv gave no splits. If it is a generator that was used up, pass a list.")
    train, test = (Part.of(sample.rows, masks[:, side][:, rows.weights > 0]) for side in (0, 1))
    return Folds(train, test)


def dealt_folds(folds: int, sample: Sample, x: np.ndarray, response: Response, by_event: bool) -> Folds:
    """Deal the groups, or else the observations, to folds at random; or, `by_event`, the events in each count."""
    observations = sample.observations
    if by_event and response.name == "binomial":
        observations = observations.as_trials(response.size)
    rng = np.random.default_rng(_SEED)
    order = rng.permutation(canonical_order(sample, x, observations))
    observations = observations.take(order)
    if by_event and response.name == "poisson":
        return _thinned(folds, observations, rng)

    copies = observations.copies
    if sample.grouped:
        group = places_of_labels(observations.group)
        folds = _at_most(folds, group.max() + 1, "group")
        test = 1.0 * (group % folds == np.arange(folds)[:, None])
    else:
        # One copy of each entry goes to the folds in turn, class by class, which keeps them even. The other copies
        # must fall at random: if each fold had its exact share, it would look like the rest, and show no noise.
        folds, turn = _at_most(folds, int(copies.sum()), "sample"), np.arange(len(copies))
        if response.has_classes and sample.least_dispersion:
            turn = np.argsort(np.argsort(places_of_labels(observations.statistic), kind="stable"))
        test = (_scattered(folds, copies - 1, rng) + (turn % folds == np.arange(folds)[:, None])) / copies
    return Folds(Part.of(observations, 1 - test), Part.of(observations, test))


def group_folds(sample: Sample, x: np.ndarray) -> Folds:
    """Leave out each group in turn, or several at a time if they are many. Every group counts alike in the tests.

    The tests' weights sum to the size of an unweighted sample that is as precise.
    """
    order = np.random.default_rng(_SEED).permutation(canonical_order(sample, x, sample.observations))
    observations = sample.observations.take(order)
    group = places_of_labels(observations.group)
    sizes = np.bincount(group, observations.weight)
    test = 1.0 * (group % _MOST_GROUP_FOLDS == np.arange(min(len(sizes), _MOST_GROUP_FOLDS))[:, None])
    return Folds(Part.of(observations, 1 - test), Part.of(observations, test / (sizes[group] * np.mean(1 / sizes))))


def _thinned(folds: int, observations: Observations, rng: np.random.Generator) -> Folds:
    """Every fold takes an equal share of the exposure. Its events are then an independent Poisson count."""
    events = np.round(observations.weight * observations.statistic)
    share = np.where(events > 0, _scattered(folds, events, rng) / np.maximum(events, 1), 1 / folds)
    weight = np.broadcast_to(observations.weight / folds, share.shape)
    train = Part(observations, (folds - 1) * weight, observations.statistic * (1 - share) * folds / (folds - 1))
    return Folds(train, Part(observations, weight, observations.statistic * share * folds), folds)


def _scattered(folds: int, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.multinomial(counts.astype(np.int64), np.full(folds, 1 / folds)).T


def _at_most(folds: int, units: int, name: str) -> int:
    if units < 2:
        raise ValueError(f"Cross-validation needs more than 1 {name}. Pass a number as radius.")
    return min(folds, units)
