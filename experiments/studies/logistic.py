"""Test the first paper's claim that the robust logistic fit classifies as well as or better than its baselines.

The protocol is the authors', on the installed data sets or on the user's folder of CSV files:

1. Split the rows 100 times, stratified by label: half to train, a quarter to tune and a quarter to test.
2. Make each training row a cell, whose nominal mean comes from a fit with a small 1-norm penalty.
3. Fit at rho = a and eps = 2 a for ten values of a, and fit each penalised baseline with those values as weights.
4. For each metric, choose the best fit on the tuning rows, and score it on the test rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit
from scipy.stats import rankdata
from sklearn.model_selection import train_test_split
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common import labelled_data
from experiments.common.arrays import numpy_nominal, with_intercept
from experiments.common.baselines import BASELINES, FitPath, baseline_paths, one_norm_path, robust_path
from experiments.common.figures import COLOURS, MARKERS, panels
from experiments.common.study import Finding, Row, Study, Table, is_clearly_positive, with_error
from experiments.common.verdicts import Paper, Source, Verdict, marked

FAMILY = dr.families.bernoulli()
# Derived: from the authors' protocol.
RADII = np.logspace(-4, 1, 10)
NOMINAL_PENALTY = 1e-3
SPLITS = 100

METHODS = ("robust", *BASELINES)


def auc(predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the area under the ROC curve along the last axis. A constant predictor gets exactly 1/2."""
    positives = y.sum(axis=-1)
    negatives = y.shape[-1] - positives
    rank_sum = (rankdata(predictor, axis=-1) * y).sum(axis=-1)
    return (rank_sum - positives * (positives + 1) / 2) / (positives * negatives)


def accuracy(predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the share classified correctly along the last axis. A predictor of 0 is half right."""
    return (1 + np.sign(predictor) * (2 * y - 1)).mean(axis=-1) / 2


_Metric = Callable[[np.ndarray, np.ndarray], np.ndarray]
_METRICS: dict[str, _Metric] = {"AUC": auc, "% correct": accuracy}


class _Splits(NamedTuple):
    """The row numbers of each part, with one row of each array for each split."""

    train: np.ndarray
    tune: np.ndarray
    test: np.ndarray


class SplitScores(NamedTuple):
    """One data set's test scores in every split, by method and metric, and the statuses of its fits."""

    scores: dict[tuple[str, str], np.ndarray]
    statuses: list[np.ndarray]

    def gains(self, baseline: str, metric: str) -> np.ndarray:
        """Return the robust fit's lead over a baseline in each split, in percentage points."""
        return 100 * (self.scores["robust", metric] - self.scores[baseline, metric])


def run(study: Study) -> None:
    data_sets = labelled_data.load(study.data)
    results = {
        name: study.resumable(measure)(data.x, data.y)
        for name, data in tqdm(data_sets.items(), "data sets", leave=False)
    }

    table: Table = []
    for name, result in results.items():
        table.append(_row(name, result, "AUC") | study.count(*result.statuses))
        table.append(_row(name, result, "% correct"))

    figure, axes = panels(len(_METRICS), height=1.6 + 0.45 * len(results), sharey=True)
    for metric, ax in zip(_METRICS, axes, strict=True):
        _plot_gains(ax, list(results.values()), metric)
    axes[0].set_yticks(range(len(results)), list(results), parse_math=False)
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)

    finding = Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Logistic experiment"),
        title="AUC and accuracy",
        claim="The robust fit classifies as well as or better than the MLE and its penalised forms.",
        measured=f"The authors' protocol, on {SPLITS} stratified splits: half to train, a quarter to tune, a quarter "
        "to test. Scores are percentages, with one standard error over splits that share their rows. Where the "
        "classes separate there is no MLE, and its last iterate is scored. A mark is on a baseline that clearly wins.",
        verdict=_verdict(list(results.values())),
        table=table,
        figure=study.save(figure, "logistic"),
    )
    study.findings.append(finding)


def measure(features: np.ndarray, y: np.ndarray) -> SplitScores:
    """Fit, tune and test every method on every split of one data set."""
    x = with_intercept(features)
    splits = _split_rows(y)
    training = training_nominal(x[splits.train], y[splits.train])
    robust = robust_path(FAMILY, fitted_nominal(training), eps=2 * RADII, rho=RADII)
    paths = {"robust": robust, **baseline_paths(FAMILY, training, RADII)}
    scores = {
        (method, name): _tuned_test_scores(metric, path, x, y, splits)
        for method, path in paths.items()
        for name, metric in _METRICS.items()
    }
    return SplitScores(scores=scores, statuses=[path.status for path in paths.values()])


def training_nominal(x: np.ndarray, y: np.ndarray) -> dr.Nominal:
    """Return the nominal in which each row is a cell of its own."""
    return numpy_nominal(x=x, p=np.ones(y.shape), mean=y)


def fitted_nominal(training: dr.Nominal) -> dr.Nominal:
    """Return the authors' nominal, whose means are those of a fit with a small 1-norm penalty."""
    # The one fit is repeated to the length of the other paths, so that it needs no program of its own.
    w = one_norm_path(FAMILY, training, np.full(len(RADII), NOMINAL_PENALTY)).w[0]
    return training._replace(mean=expit(np.einsum("...cd,...d->...c", training.x, w)))


def _split_rows(y: np.ndarray) -> _Splits:
    trains = []
    tunes = []
    tests = []
    for seed in range(SPLITS):
        train, rest = train_test_split(np.arange(len(y)), test_size=0.5, stratify=y, random_state=seed)
        tune, test = train_test_split(rest, test_size=0.5, stratify=y[rest], random_state=seed)
        trains.append(train)
        tunes.append(tune)
        tests.append(test)
    return _Splits(train=np.array(trains), tune=np.array(tunes), test=np.array(tests))


def _tuned_test_scores(metric: _Metric, path: FitPath, x: np.ndarray, y: np.ndarray, splits: _Splits) -> np.ndarray:
    """Return each split's test score, for the converged fit that is best on its tuning rows."""

    def score_on(rows: np.ndarray) -> np.ndarray:
        # The axes are the split s, the row n, the column d and the grid point g.
        return metric(np.einsum("snd,gsd->gsn", x[rows], path.w), y[rows])

    chosen = np.where(path.converged, score_on(splits.tune), -np.inf).argmax(axis=0)
    return score_on(splits.test)[chosen, np.arange(SPLITS)]


def _row(name: str, result: SplitScores, metric: str) -> Row:
    scores = {method: with_error(100 * result.scores[method, metric], digits=2) for method in METHODS}
    for baseline in BASELINES:
        scores[baseline] = marked(scores[baseline], _keeps_up(result.gains(baseline, metric)))
    return {"data": name, "score": metric, **scores}


def _keeps_up(gains: np.ndarray) -> bool:
    return not is_clearly_positive(-gains)


def _verdict(results: list[SplitScores]) -> Verdict:
    gains = [result.gains(baseline, metric) for result in results for baseline in BASELINES for metric in _METRICS]
    least, *_, greatest = sorted(gains, key=np.mean)
    return Verdict.of(
        [_keeps_up(draws) for draws in gains],
        summary=f"The robust fit leads by {with_error(least, digits=2)} to {with_error(greatest, digits=2)} points, "
        f"and by {np.median([draws.mean() for draws in gains]):.2f} at the median.",
        rule="the 95% interval of the lead over one baseline, in one score on one data set, does not lie below 0",
    )


def _plot_gains(ax: Axes, results: list[SplitScores], metric: str) -> None:
    for position, result in enumerate(results):
        for k, baseline in enumerate(BASELINES):
            gains = result.gains(baseline, metric)
            ax.errorbar(
                gains.mean(),
                position + 0.22 * (k - 1),
                xerr=gains.std() / SPLITS**0.5,
                marker=MARKERS[k],
                color=COLOURS[k],
                label=baseline if position == 0 else None,
            )
    ax.set_xlabel(f"robust minus baseline, points of {metric}")
    ax.axvline(0, color="black", linewidth=1)
