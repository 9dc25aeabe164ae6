"""Cross-validation folds of observations, not of rows: a weighted row is many observations."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import check_cv

from drmle_jax.estimators.inputs.ordering import canonical_order, number_by_first_appearance
from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.inputs.sample import split_into_trials
from drmle_jax.estimators.interface import SplitsLike
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import DispersionFloor, Observations, Subsamples

# Arbitrary: a fixed seed gives the same data the same fit.
_SEED = 0
# Arbitrary: this is scikit-learn's number of folds for cv=None.
_DEFAULT_FOLDS = 5
# Arbitrary: each fold costs a fit at every shift, so beyond this many groups several are left out at a time.
_MOST_GROUP_FOLDS = 12


class Folds(NamedTuple):
    """What each fold is trained and tested on, and the number of pieces in which one observation is tested."""

    train: Subsamples
    test: Subsamples
    pieces_per_observation: int = 1


def make_folds(cv: SplitsLike, glm: Glm, rows: InputRows, *, split_events: bool) -> Folds:
    """Return the user's own folds, or else as many random ones as `cv` asks for.

    The units that are assigned at random are the groups if there are any, the events in each count if
    `split_events`, and otherwise the observations.
    """
    if cv is not None and not isinstance(cv, Integral):
        return _folds_of_splitter(cv, glm, rows)
    folds = _DEFAULT_FOLDS if cv is None else int(cv)
    rng = np.random.default_rng(_SEED)
    observations = glm.sample.observations
    if split_events and glm.response.name == "binomial":
        observations = split_into_trials(observations, glm.response.size)
    observations = _shuffle(observations, glm, rng)

    if split_events and glm.response.name == "poisson":
        return _thin_counts(folds, observations, rng)
    if glm.sample.grouped:
        group = number_by_first_appearance(observations.group)
        test_share = _assign_in_turn(group, _limit_folds(folds, group.max() + 1, "group"))
    else:
        test_share = _assign_observations(folds, observations, glm, rng)
    return Folds(train=Subsamples.of(observations, 1 - test_share), test=Subsamples.of(observations, test_share))


def leave_groups_out(glm: Glm) -> Folds:
    """Leave out each group in turn, or several at a time if they are many. Every group counts alike in the tests.

    The tests' weights sum to the size of an unweighted sample that is as precise.
    """
    observations = _shuffle(glm.sample.observations, glm, np.random.default_rng(_SEED))
    group = number_by_first_appearance(observations.group)
    sizes = np.bincount(group, observations.weight)
    held_out = _assign_in_turn(group, min(len(sizes), _MOST_GROUP_FOLDS))
    test_share = held_out / (sizes[group] * np.mean(1 / sizes))
    return Folds(train=Subsamples.of(observations, 1 - held_out), test=Subsamples.of(observations, test_share))


def _folds_of_splitter(cv: SplitsLike, glm: Glm, rows: InputRows) -> Folds:
    """Return the folds of a splitter or a list of splits. They refer to all rows, even those that are not used."""
    sample = glm.sample
    index = np.arange(len(sample.used))
    splitter: SplitsLike = check_cv(cv)
    splits = list(splitter.split(index, rows.target.y, rows.groups))
    if not splits:
        raise ValueError("cv gave no splits. If it is a generator that was used up, pass a list.")

    def subsamples(selections: list[np.ndarray]) -> Subsamples:
        times_selected = np.array([np.bincount(index[selection], minlength=len(index)) for selection in selections])
        return Subsamples.of(sample.rows, times_selected[:, sample.used])

    return Folds(train=subsamples([train for train, _ in splits]), test=subsamples([test for _, test in splits]))


def _shuffle(observations: Observations, glm: Glm, rng: np.random.Generator) -> Observations:
    """Return the entries in a random order that does not depend on the order in which they came."""
    return observations.take(rng.permutation(canonical_order(glm.sample, glm.x, observations)))


def _assign_observations(folds: int, observations: Observations, glm: Glm, rng: np.random.Generator) -> np.ndarray:
    """Return the share (F, A) of each entry that each fold holds out.

    One copy of each entry goes to the folds in turn, class by class, which keeps them even. The other copies must fall
    at random: if each fold had its exact share, it would look like the rest, and show no noise.
    """
    copies = observations.copies
    folds = _limit_folds(folds, int(copies.sum()), "sample")
    if glm.response.has_classes and glm.sample.dispersion_floor is not DispersionFloor.NONE:
        order_by_class = np.argsort(number_by_first_appearance(observations.statistic), kind="stable")
        turn = np.argsort(order_by_class)
    else:
        turn = np.arange(len(copies))
    return (_assign_at_random(copies - 1, folds, rng) + _assign_in_turn(turn, folds)) / copies


def _thin_counts(folds: int, observations: Observations, rng: np.random.Generator) -> Folds:
    """Give every fold an equal share of each count's exposure. Its events are then an independent Poisson count."""
    events = np.round(observations.weight * observations.statistic)
    share = np.where(events > 0, _assign_at_random(events, folds, rng) / np.maximum(events, 1), 1 / folds)
    weight = np.broadcast_to(observations.weight / folds, share.shape)
    train_rate = observations.statistic * (1 - share) * folds / (folds - 1)
    test_rate = observations.statistic * share * folds
    return Folds(
        train=Subsamples(observations=observations, weight=(folds - 1) * weight, statistic=train_rate),
        test=Subsamples(observations=observations, weight=weight, statistic=test_rate),
        pieces_per_observation=folds,
    )


def _assign_in_turn(turn: np.ndarray, folds: int) -> np.ndarray:
    """Return indicators (F, A) that give turn 0 to fold 0, turn 1 to fold 1, and so on around the folds."""
    return (turn % folds == np.arange(folds)[:, None]).astype(float)


def _assign_at_random(counts: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return how many (F, A) of each count fall in each fold."""
    return rng.multinomial(counts.astype(np.int64), np.full(folds, 1 / folds)).T


def _limit_folds(folds: int, units: int, name_of_unit: str) -> int:
    if units < 2:
        raise ValueError(f"Cross-validation needs more than 1 {name_of_unit}. Pass a number as radius.")
    return min(folds, units)
