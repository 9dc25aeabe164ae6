"""Test whether the first paper's Poisson result survives cross-validation, and a true intercept other than 0.

The authors tune by the true score, which no user can do. Their true intercept is 0, towards which their fit shrinks.

1. Draw samples from the authors' population, at three intercepts and three sizes.
2. Fit every method's whole grid to each sample, once without each of five folds and once whole.
3. Choose a grid point by the true score, and another by the held-out deviance. Report the true score of each.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.baselines import BASELINES, FitPath, baseline_paths
from experiments.common.figures import MARKERS, panels
from experiments.common.poisson_design import CELLS, FAMILY, RADII, SAMPLE_SIZES, TRUTH_SEED, draw_truth, paper_grid
from experiments.common.study import Z_95, Finding, Row, Study, Table, is_clearly_positive, ratio_draws, with_error
from experiments.common.verdicts import Paper, Source, marked
from experiments.studies.poisson import verdict_on_gains

# Arbitrary: the true intercepts, the number of folds, and the numbers of repeats.
INTERCEPTS = (-1, 0, 2)
FOLDS = 5
REPEATS = 20
FULL_REPEATS = 50
# Arbitrary: this many repeats make one sweep, and one checkpoint.
BATCH = 10

METHODS = ("robust", *BASELINES)
_BY_TRUE_SCORE = "true score"
_BY_CROSS_VALIDATION = "cross-validation"

Scores = dict[tuple[str, str], np.ndarray]
"""The true score in each repeat, by method and way of tuning. It is NaN where the chosen fit failed."""


class Batch(NamedTuple):
    """The scores of `BATCH` repeats, and the statuses of all the fits behind them."""

    scores: Scores
    status: np.ndarray


def run(study: Study) -> None:
    batches = _measure_all(study)
    table: Table = []
    gains = []
    figure, axes = panels(len(INTERCEPTS), height=3.6)
    for intercept, ax in zip(INTERCEPTS, axes, strict=True):
        scores_by_size = []
        for n in SAMPLE_SIZES:
            failures = study.count(*(batch.status for batch in batches[intercept, n]))
            scores = _complete_repeats(batches[intercept, n])
            scores_by_size.append(scores)
            table.append(_row(intercept, n, scores, _BY_TRUE_SCORE) | failures)
            table.append(_row(intercept, n, scores, _BY_CROSS_VALIDATION))
            gains += [_percent_gains(scores, baseline, _BY_CROSS_VALIDATION) for baseline in BASELINES]
        _plot_scores(ax, intercept, scores_by_size)
    axes[0].set_ylabel("mean KL from the truth, cross-validated")
    axes[-1].legend()

    finding = Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Poisson experiment"),
        title="tuned by cross-validation",
        claim="The robust fit beats the MLE and its penalised forms, also when it is tuned as a user must tune it, and "
        "when the true intercept is not 0.",
        measured="The fall in mean score against each baseline, with 95% intervals, under the authors' tuning and "
        f"under {FOLDS}-fold cross-validation, which alone is judged. The paper's fit shrinks lambda towards 0, "
        "which the authors' intercept of 0 flatters. A sample with no MLE has no robust fit either, and that fold or "
        "repeat is left out.",
        verdict=verdict_on_gains(gains),
        table=table,
        figure=study.save(figure, "poisson_cv"),
    )
    study.findings.append(finding)


def _measure_all(study: Study) -> dict[tuple[int, int], list[Batch]]:
    """Return the batches for each intercept and sample size."""
    batch_count = (FULL_REPEATS if study.full else REPEATS) // BATCH
    batches = {(intercept, n): [] for intercept in INTERCEPTS for n in SAMPLE_SIZES}
    cases = [(intercept, n, index) for intercept, n in batches for index in range(batch_count)]
    for intercept, n, index in tqdm(cases, "cross-validation", leave=False):
        batches[intercept, n].append(study.resumable(measure)(intercept, n, index))
    return batches


def measure(intercept: float, n: int, batch_index: int) -> Batch:
    """Draw, fit and tune one batch of samples."""
    truth = draw_truth(np.random.default_rng(TRUTH_SEED), intercept)
    samples = truth.padded_samples(np.random.default_rng([n, batch_index]), n, BATCH)
    # Each sample makes FOLDS + 1 data sets: one without each fold, and then the whole sample.
    x = np.repeat(samples.x, FOLDS + 1, axis=0)
    y = np.repeat(samples.y, FOLDS + 1, axis=0)
    training_weights, held_out_weights = _fold_weights(n, padded_rows=y.shape[-1])
    paths = _fit_methods(x, y, training_weights)

    scores: Scores = {}
    for method, path in paths.items():
        true_score = _by_sample(path, truth.divergence(path.w))[..., FOLDS]
        deviance = _by_sample(path, _held_out_deviance(path.w, x, y, held_out_weights))[..., :FOLDS]
        scores[method, _BY_CROSS_VALIDATION] = true_score[_cross_validate(deviance), np.arange(BATCH)]
        scores[method, _BY_TRUE_SCORE] = np.fmin.reduce(true_score, axis=0)
    return Batch(scores=scores, status=np.concatenate([np.ravel(path.status) for path in paths.values()]))


def _fold_weights(n: int, padded_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' weights in each data set, for training and for scoring. The first n rows are real."""
    row = np.arange(padded_rows)
    fold_of_row = row % FOLDS
    left_out = np.tile(np.arange(FOLDS + 1), BATCH)[:, None]
    training = (row < n) & (fold_of_row != left_out)
    # The whole sample leaves nothing out. It is scored on the first fold, and that score is never used.
    held_out = (row < n) & (fold_of_row == left_out % FOLDS)
    return training.astype(float), held_out.astype(float)


def _fit_methods(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> dict[str, FitPath]:
    """Return each method's fits, by grid point and data set."""
    empirical, fitted = _nominals(x, y, weights)
    robust = dr.sweep(FAMILY, fitted, *paper_grid(fitted), progress=False)
    baselines = baseline_paths(FAMILY, empirical, RADII)

    data_sets, _, columns = x.shape
    w = np.asarray(robust.w).reshape(-1, data_sets, columns)
    status = np.asarray(robust.status).reshape(-1, data_sets)
    # With no MLE there is no nominal to be robust around.
    mle = baselines["MLE"]
    return {"robust": FitPath(w=w, status=np.where(mle.converged, status, mle.status)), **baselines}


@jax.jit
@jax.vmap
def _nominals(x: Array, y: Array, weights: Array) -> tuple[dr.Nominal, dr.Nominal]:
    empirical = dr.empirical_nominal(FAMILY, x, y, weights=weights, cells=CELLS)
    fitted = dr.mle_nominal(FAMILY, x, y, weights=weights, cells=CELLS)
    return empirical, fitted


@jax.jit
def _held_out_deviance(w: Array, x: Array, y: Array, weights: Array) -> Array:
    def for_one_data_set(w: Array, x: Array, y: Array, weights: Array) -> Array:
        return dr.score(FAMILY, w, x, y, weights=weights)

    return jax.vmap(for_one_data_set, in_axes=(1, 0, 0, 0), out_axes=1)(w, x, y, weights)


def _by_sample(path: FitPath, values: Array) -> np.ndarray:
    """Return a value for each fit in the shape (grid, BATCH, FOLDS + 1), with NaN where the fit failed."""
    return np.where(path.converged, values, np.nan).reshape(-1, BATCH, FOLDS + 1)


def _cross_validate(deviance: np.ndarray) -> np.ndarray:
    """Return each sample's grid point of least total deviance. The shape of `deviance` is (grid, BATCH, FOLDS)."""
    # A fold with no fit at all says nothing. A grid point that failed where others did not is ruled out.
    fold_has_no_fit = np.isnan(deviance).all(axis=0)
    loss = np.where(fold_has_no_fit, 0, np.nan_to_num(deviance, nan=np.inf))
    return loss.sum(axis=-1).argmin(axis=0)


def _complete_repeats(batches: list[Batch]) -> Scores:
    """Join the batches, and keep only the repeats in which every method has a score under both ways of tuning."""
    joined = {key: np.concatenate([batch.scores[key] for batch in batches]) for key in batches[0].scores}
    is_complete = np.isfinite(list(joined.values())).all(axis=0)
    return {key: scores[is_complete] for key, scores in joined.items()}


def _percent_gains(scores: Scores, baseline: str, tuning: str) -> np.ndarray:
    """Return draws whose mean is the percentage by which the robust fit's mean score is below the baseline's."""
    return 100 * (1 - ratio_draws(scores["robust", tuning], scores[baseline, tuning]))


def _row(intercept: int, n: int, scores: Scores, tuning: str) -> Row:
    row: Row = {"intercept": intercept, "N": n, "tuned by": tuning, "repeats": len(scores["robust", tuning])}
    for baseline in BASELINES:
        gains = _percent_gains(scores, baseline, tuning)
        passes = tuning == _BY_TRUE_SCORE or is_clearly_positive(gains)
        row[f"% better than {baseline}"] = marked(with_error(gains, digits=0, standard_errors=Z_95), passes)
    return row


def _plot_scores(ax: Axes, intercept: int, scores_by_size: list[Scores]) -> None:
    for method, marker in zip(METHODS, MARKERS, strict=False):
        means = [scores[method, _BY_CROSS_VALIDATION].mean() for scores in scores_by_size]
        ax.loglog(SAMPLE_SIZES, means, marker=marker, label=method)
    ax.set_xticks(SAMPLE_SIZES, [str(n) for n in SAMPLE_SIZES])
    ax.set_xticks([], minor=True)
    decades = np.ptp(np.log10(ax.get_ylim()))
    ax.yaxis.set_major_locator(LogLocator(subs=(1,) if decades > 2 else (1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter("")
    ax.set(title=f"true intercept {intercept}", xlabel="N")
