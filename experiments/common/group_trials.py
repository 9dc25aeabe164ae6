"""What each kind of shift does to the held-out deviance of real groups, as a ratio to that with no shift."""

from typing import NamedTuple

import numpy as np
from sklearn import metrics
from sklearn.model_selection import StratifiedShuffleSplit

from drmle_jax.estimators import RobustGLM
from experiments.common.grouped_data import GroupedTable
from experiments.common.study import ratio_draws

# Arbitrary: a fit sees half of a table's rows, or this many if that is fewer.
MOST_TRAINING_ROWS = 2000
# Arbitrary: the seed of the splits.
_SEED = 26
# Arbitrary: the shift among rows, which held-out rows cannot tune. It lets a tenth of them grow to about 18%.
SHIFT_AMONG_ROWS = 0.03
# Derived: with fewer, one group is left when another is held out, and its share cannot move.
LEAST_GROUPS_TO_HOLD_ONE_OUT = 3

_TWEEDIE_POWER = {"gaussian": 0, "poisson": 1, "gamma": 2}


class Trial(NamedTuple):
    """One fit's held-out deviance in its worst group and over all rows; its shift; and whether it converged."""

    worst: float
    mean: float
    shift: float
    converged: bool


class Comparison(NamedTuple):
    """Trials on the same splits with no shift, with a tuned shift among the groups, and with one among the rows."""

    unshifted: list[Trial]
    among_groups: list[Trial]
    among_rows: list[Trial]

    def worst_ratio(self, trials: list[Trial]) -> np.ndarray:
        """Return the `ratio_draws` of these trials' worst deviance over that with no shift."""
        return ratio_draws([trial.worst for trial in trials], [trial.worst for trial in self.unshifted])

    def mean_ratio(self, trials: list[Trial]) -> np.ndarray:
        """Return the `ratio_draws` of these trials' mean deviance over that with no shift."""
        return ratio_draws([trial.mean for trial in trials], [trial.mean for trial in self.unshifted])


class _Split(NamedTuple):
    training: GroupedTable
    held_out: GroupedTable


def on_seen_groups(table: GroupedTable, splits: int) -> Comparison:
    """Fit to a part of every group, and score on the rest."""
    rows = min(len(table.y) // 2, MOST_TRAINING_ROWS)
    splitter = StratifiedShuffleSplit(splits, train_size=rows, test_size=len(table.y) - rows, random_state=_SEED)
    parts = splitter.split(table.columns, table.group)
    return _compare([_Split(training=table.take(train), held_out=table.take(test)) for train, test in parts])


def on_new_groups(table: GroupedTable) -> Comparison:
    """Hold out each group in turn, and fit to the others."""
    order = np.random.default_rng(_SEED).permutation(len(table.y))
    splits = []
    for label in np.unique(table.group):
        is_new = table.group[order] == label
        training = table.take(order[~is_new][:MOST_TRAINING_ROWS])
        splits.append(_Split(training=training, held_out=table.take(order[is_new])))
    return _compare(splits)


def geometric_mean(ratios: list[np.ndarray]) -> float:
    """Return the geometric mean of several ratios, each given by its draws."""
    return float(np.exp(np.mean([np.log(draws.mean()) for draws in ratios])))


def _compare(splits: list[_Split]) -> Comparison:
    family = splits[0].training.family
    unshifted = RobustGLM(family, progress=False)
    among_groups = RobustGLM(family, shift="cv", shift_among="groups", progress=False)
    among_rows = RobustGLM(family, shift=SHIFT_AMONG_ROWS, progress=False)
    return Comparison(
        unshifted=[_trial(unshifted, split, groups=None) for split in splits],
        among_groups=[_trial(among_groups, split, groups=split.training.group) for split in splits],
        among_rows=[_trial(among_rows, split, groups=None) for split in splits],
    )


def _trial(model: RobustGLM, split: _Split, groups: np.ndarray | None) -> Trial:
    model.fit(split.training.columns, split.training.y, groups=groups)
    new = split.held_out
    predicted = np.asarray(model.predict(new.columns))
    members = [new.group == label for label in np.unique(new.group)]
    return Trial(
        worst=max(_mean_deviance(new.family, new.y[rows], predicted[rows]) for rows in members),
        mean=_mean_deviance(new.family, new.y, predicted),
        shift=model.shift_,
        converged=model.converged_,
    )


def _mean_deviance(family: str, y: np.ndarray, predicted: np.ndarray) -> float:
    if family == "bernoulli":
        return 2 * float(metrics.log_loss(y, predicted, labels=[0, 1]))
    return float(metrics.mean_tweedie_deviance(y, predicted, power=_TWEEDIE_POWER[family]))
