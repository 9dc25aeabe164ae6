"""Cross-validation folds of observations, not of rows: a weighted row is many observations."""

import dataclasses
from numbers import Integral
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from drmle_jax.estimators.inputs.ordering import canonical_order, number_by_first_appearance
from drmle_jax.estimators.inputs.rows import InputRows
from drmle_jax.estimators.inputs.sample import split_into_trials
from drmle_jax.estimators.interface import SplitsLike
from drmle_jax.estimators.model.dispersion import has_independent_events
from drmle_jax.estimators.model.glm import Glm
from drmle_jax.estimators.model.observations import DispersionFloor, Observations, Subsamples, WeightKind
from drmle_jax.estimators.tuning.levels import UnseenLevels, find_unseen_levels

# Arbitrary: a fixed seed gives the same data the same fit.
_SEED = 0
# Arbitrary: this is scikit-learn's number of folds for cv=None.
_DEFAULT_FOLDS = 5
# Arbitrary: each fold costs a fit at every shift, so beyond this many groups several are left out at a time.
_MOST_GROUP_FOLDS = 12


class Folds(NamedTuple):
    """What each fold is trained and tested on.

    Attributes:
        train, test: F data sets each.
        hold_out_groups: whether the units are groups, within which the observations may depend on one another.
        pieces_per_observation: the number of pieces in which one observation is tested.
    """

    train: Subsamples
    test: Subsamples
    hold_out_groups: bool
    pieces_per_observation: int = 1


def list_splits(cv: SplitsLike, rows: InputRows) -> SplitsLike:
    """Return a number of folds as it is, and a user's splitter or splits as a list, which can be used again."""
    if cv is None or isinstance(cv, Integral):
        return cv
    splitter: SplitsLike = check_cv(cv)
    splits = list(splitter.split(np.arange(len(rows.weights)), rows.target.y, _groups_for(splitter, rows)))
    if not splits:
        raise ValueError("cv gave no splits. If it is a generator that was used up, pass a list.")
    return splits


def _groups_for(splitter: SplitsLike, rows: InputRows) -> np.ndarray | None:
    """Return each row's label, unless the splitter is one of scikit-learn's that would warn of not using them."""
    is_sklearns = type(splitter).__module__.startswith("sklearn.")
    if rows.groups is None or (is_sklearns and not get_routing_for_object(splitter).consumes("split", ["groups"])):
        return None
    return np.asarray(rows.groups.labels)[rows.groups.codes]


def make_folds(cv: SplitsLike, glm: Glm, chi_squared: float, residual_dof: float) -> Folds:
    """Return the folds of a list of splits, or else as many random ones as `cv` asks for.

    They hold out whole groups, if there are any. But a model that has a level for every group predicts for those same
    groups, and its levels take up what the observations of a group share. It gets the folds of a sample with no groups.
    Pearson's statistic and its degrees of freedom are those of the least penalised fit.
    """
    if cv is not None and not isinstance(cv, Integral):
        return _folds_of_splits(cv, glm)
    folds = _DEFAULT_FOLDS if cv is None else int(cv)
    if glm.sample.grouped:
        rng = np.random.default_rng(_SEED)
        observations = _shuffle(glm.sample.observations, glm, rng)
        by_group = _assign_groups(folds, observations)
        unseen = find_unseen_levels(glm, observations, by_group)
        if not _groups_are_levels(unseen, observations):
            held_out = _spread_levels(by_group, unseen, observations, rng)
            return _folds_of_shares(observations, held_out, hold_out_groups=True)
        glm = _without_groups(glm)
    return _independent_folds(folds, glm, split_events=has_independent_events(glm, chi_squared, residual_dof))


def folds_within_groups(cv: SplitsLike, glm: Glm) -> Folds:
    """Return the folds of a list of splits, or else random ones, to which each group's observations go in turn."""
    if cv is not None and not isinstance(cv, Integral):
        return _folds_of_splits(cv, glm)
    rng = np.random.default_rng(_SEED)
    observations = _shuffle(glm.sample.observations, glm, rng)
    folds = _DEFAULT_FOLDS if cv is None else int(cv)
    return _folds_of_observations(folds, observations, number_by_first_appearance(observations.group), glm, rng)


def leave_groups_out(glm: Glm) -> Folds:
    """Leave out each group in turn, or several at a time if they are many. Every group counts alike in the tests.

    A group that has a level of its own cannot be predicted from the others, so a part of it is left out each time.
    The tests' weights sum to the size of an unweighted sample that is as precise.
    """
    rng = np.random.default_rng(_SEED)
    observations = _shuffle(glm.sample.observations, glm, rng)
    by_group = _assign_groups(_MOST_GROUP_FOLDS, observations)
    held_out = _spread_levels(by_group, find_unseen_levels(glm, observations, by_group), observations, rng)
    group = number_by_first_appearance(observations.group)
    sizes = np.bincount(group, observations.weight)
    test_share = held_out / (sizes[group] * np.mean(1 / sizes))
    return Folds(
        train=Subsamples.of(observations, 1 - held_out),
        test=Subsamples.of(observations, test_share),
        hold_out_groups=True,
    )


def _independent_folds(folds: int, glm: Glm, *, split_events: bool) -> Folds:
    """Assign the events in each count at random if `split_events`, and otherwise the observations."""
    rng = np.random.default_rng(_SEED)
    observations = glm.sample.observations
    if split_events and glm.response.name == "binomial":
        observations = split_into_trials(observations, glm.response.size)
    observations = _shuffle(observations, glm, rng)
    if split_events and glm.response.name == "poisson":
        return _thin_counts(folds, observations, rng)
    return _folds_of_observations(folds, observations, np.zeros_like(observations.group), glm, rng)


def _folds_of_observations(
    folds: int, observations: Observations, stratum: np.ndarray, glm: Glm, rng: np.random.Generator
) -> Folds:
    at_random = _assign_observations(folds, observations, stratum, glm, rng)
    held_out = _spread_levels(at_random, find_unseen_levels(glm, observations, at_random), observations, rng)
    return _folds_of_shares(observations, held_out, hold_out_groups=False)


def _folds_of_shares(observations: Observations, held_out: np.ndarray, *, hold_out_groups: bool) -> Folds:
    return Folds(
        train=Subsamples.of(observations, 1 - held_out),
        test=Subsamples.of(observations, held_out),
        hold_out_groups=hold_out_groups,
    )


def _without_groups(glm: Glm) -> Glm:
    observations = glm.sample.observations
    in_one_group = observations._replace(group=np.zeros_like(observations.group)).merge_equal()
    return dataclasses.replace(glm, sample=glm.sample._replace(observations=in_one_group, grouped=False))


def _assign_groups(folds: int, observations: Observations) -> np.ndarray:
    """Return indicators (F, A) that give whole groups to the folds in turn."""
    group = number_by_first_appearance(observations.group)
    return _assign_in_turn(group, _limit_folds(folds, group.max() + 1, "group"))


def _groups_are_levels(unseen: UnseenLevels, observations: Observations) -> bool:
    """Return whether folds of whole groups hide a level of every observation, and mostly without need.

    With more indicators than rows they hide as much, but so would any folds.
    """
    return bool(unseen.in_fold.all() and np.average(unseen.avoidable, weights=observations.copies) > 0.5)


def _spread_levels(
    held_out: np.ndarray, unseen: UnseenLevels, observations: Observations, rng: np.random.Generator
) -> np.ndarray:
    """Return the shares (F, A), with the observations of each level that lay all in one fold dealt out anew.

    Otherwise the tuning would see no use in that level's coefficient, and would shrink it away.
    """
    moved = unseen.avoidable
    if not moved.any():
        return held_out
    turn = _turn_by_label(number_by_first_appearance(unseen.label[moved]))
    folds = len(held_out)
    copies = observations.copies[moved]
    # An entry's second copy goes to the next fold, since the entry may be all that there is of its level.
    has_second = copies > 1
    first_two = _assign_in_turn(turn, folds) + has_second * _assign_in_turn(turn + 1, folds)
    held_out = held_out.copy()
    held_out[:, moved] = (first_two + _assign_at_random(copies - 1 - has_second, folds, rng)) / copies
    return held_out


def _folds_of_splits(splits: SplitsLike, glm: Glm) -> Folds:
    """Return the folds of a list of splits. They refer to all rows, even those that are not used."""
    sample = glm.sample
    index = np.arange(len(sample.used))
    entries, row_of_entry = _entries_by_row(glm)

    def subsamples(selections: list[np.ndarray]) -> Subsamples:
        times_selected = np.array([np.bincount(index[selection], minlength=len(index)) for selection in selections])
        return Subsamples.of(entries, times_selected[:, sample.used][:, row_of_entry])

    return Folds(
        train=subsamples([train for train, _ in splits]),
        test=subsamples([test for _, test in splits]),
        hold_out_groups=sample.grouped,
    )


def _entries_by_row(glm: Glm) -> tuple[Observations, np.ndarray]:
    """Return the observations with each row's kept apart, and the row of each. A proportion is its 0/1 trials."""
    rows = glm.sample.rows
    row_numbers = np.arange(len(rows.cell))
    if glm.response.name != "bernoulli" or glm.sample.weight_kind is not WeightKind.TRIALS:
        return rows, row_numbers
    # With its number in the place of its group, no row is merged with another.
    trials = split_into_trials(rows._replace(copies=rows.weight, group=row_numbers), trials=1)
    return trials._replace(group=rows.group[trials.group]), trials.group


def _shuffle(observations: Observations, glm: Glm, rng: np.random.Generator) -> Observations:
    """Return the entries in a random order that does not depend on the order in which they came."""
    return observations.take(rng.permutation(canonical_order(glm.sample, glm.x, observations)))


def _assign_observations(
    folds: int, observations: Observations, stratum: np.ndarray, glm: Glm, rng: np.random.Generator
) -> np.ndarray:
    """Return the share (F, A) of each entry that each fold holds out.

    One copy of each entry goes to the folds in turn, by its `stratum` (A,) and then by class, which keeps them even.
    The other copies must fall at random: if each fold had its exact share, it would look like the rest, and show no
    noise.
    """
    copies = observations.copies
    folds = _limit_folds(folds, int(copies.sum()), "sample")
    if glm.response.has_classes and glm.sample.dispersion_floor is not DispersionFloor.NONE:
        label = number_by_first_appearance(observations.statistic)
        stratum = stratum * (label.max() + 1) + label
    turn = _turn_by_label(stratum)
    return (_assign_at_random(copies - 1, folds, rng) + _assign_in_turn(turn, folds)) / copies


def _turn_by_label(label: np.ndarray) -> np.ndarray:
    """Return each entry's place when they are sorted by their labels."""
    return np.argsort(np.argsort(label, kind="stable"))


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
        hold_out_groups=False,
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
        raise ValueError(f"Cross-validation needs more than 1 {name_of_unit}. Pass numbers as radius and shift.")
    return min(folds, units)
