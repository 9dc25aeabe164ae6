"""Test the first paper's claim that, in small Poisson samples, the robust fit is nearer the truth than its baselines.

The protocol is the authors', and makes 120,000 robust fits:

1. Draw one population of 100 cells in 10 dimensions, and 100 samples from it at each size.
2. Fit each sample at 400 pairs of radii around its MLE nominal, and fit each penalised baseline at 20 weights.
3. Score every fit by its expected KL divergence from the truth, and keep each method's best score in each sample.
"""

import math

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.baselines import BASELINES, baseline_paths
from experiments.common.figures import panels
from experiments.common.poisson_design import (
    CELLS,
    FAMILY,
    RADII,
    SAMPLE_SIZES,
    TRUTH_SEED,
    Truth,
    draw_truth,
    paper_grid,
)
from experiments.common.study import Z_95, Finding, Row, Study, Table, is_clearly_positive, with_error
from experiments.common.verdicts import Paper, Source, Verdict, marked

# Derived: from the authors' protocol.
REPEATS = 100
# Arbitrary: the CVaR is the mean of this percentage of the scores, the worst ones.
_CVAR_PERCENT = 5


def run(study: Study) -> None:
    rng = np.random.default_rng(TRUTH_SEED)
    truth = draw_truth(rng)
    table: Table = []
    all_gains = []
    figure, axes = panels(len(SAMPLE_SIZES), sharey=True)
    for n, ax in zip(tqdm(SAMPLE_SIZES, "sample sizes", leave=False), axes, strict=True):
        scores, failures = _score_methods(study, truth, draw_nominals(truth, rng, n, REPEATS))
        best = {method: np.nanmin(score.reshape(-1, REPEATS), axis=0) for method, score in scores.items()}

        row: Row = {"N": n}
        for baseline in BASELINES:
            gains = 100 * (1 - best["robust"] / best[baseline])
            row[f"% better than {baseline}"] = marked(_percent(gains), is_clearly_positive(gains))
            all_gains.append(gains)
        for method, score in best.items():
            row[f"CVaR {method}"] = round(_cvar(score), 4)
        table.append(row | failures)
        _plot_scores(ax, n, robust_at_eps_1=scores["robust"][:, -1], mle=best["MLE"])
    axes[0].set_ylabel("expected KL from the truth")
    axes[-1].legend(loc="upper left")

    finding = Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Poisson experiment"),
        title="tuned by the true score",
        claim="In small samples the robust fit is nearer the truth than the MLE and its penalised forms.",
        measured=f"{REPEATS} repeats per N, with 95% intervals; CVaR is the mean of the worst {_CVAR_PERCENT}% of "
        "scores. Every method gets the best point of its grid by the true score, which no user can do, and the "
        "robust fit has 400 points to the others' 20.",
        verdict=verdict_on_gains(all_gains),
        table=table,
        figure=study.save(figure, "poisson"),
    )
    study.findings.append(finding)


def verdict_on_gains(gains: list[np.ndarray]) -> Verdict:
    """Judge the claim that the robust fit wins, from the draws of its percentage gain in each comparison."""
    ordered = sorted(gains, key=np.mean)
    clear_losses = sum(is_clearly_positive(-draws) for draws in gains)
    return Verdict.of(
        [is_clearly_positive(draws) for draws in gains],
        summary=f"The gain runs from {_percent(ordered[0])}% to {_percent(ordered[-1])}%, with 95% intervals, and its "
        f"median is {np.median([draws.mean() for draws in gains]):.0f}%. Of {len(gains)} comparisons, "
        f"{clear_losses or 'none'} show a clear loss.",
        rule="the 95% interval of the gain over one baseline, in one setting, lies above 0",
    )


def draw_nominals(truth: Truth, rng: np.random.Generator, n: int, repeats: int) -> dr.Nominal:
    """Return the MLE nominals of `repeats` samples of n rows, padded to the number of cells in the population."""
    x, y = truth.padded_samples(rng, n, repeats)
    is_real_row = np.arange(y.shape[-1]) < n
    return _mle_nominals(x, y, is_real_row.astype(float))


@jax.jit
def _mle_nominals(x: Array, y: Array, weights: Array) -> dr.Nominal:
    return jax.vmap(lambda x, y: dr.mle_nominal(FAMILY, x, y, weights=weights, cells=CELLS))(x, y)


def _score_methods(study: Study, truth: Truth, nominal: dr.Nominal) -> tuple[dict[str, np.ndarray], Row]:
    """Return each method's true scores by grid point and sample, NaN where a fit failed, and the failures' counts."""
    robust = dr.sweep(FAMILY, nominal, *paper_grid(nominal))
    # The MLE nominal has the same score equations as the data, so the baselines are fits to the data.
    fits = {"robust": robust, **baseline_paths(FAMILY, nominal, RADII)}
    failures = study.count(*(fit.status for fit in fits.values()))
    scores = {method: np.where(fit.converged, truth.divergence(fit.w), np.nan) for method, fit in fits.items()}
    return scores, failures


def _percent(gains: np.ndarray) -> str:
    return with_error(gains, digits=1, standard_errors=Z_95)


def _cvar(scores: np.ndarray) -> float:
    worst_count = math.ceil(len(scores) * _CVAR_PERCENT / 100)
    return float(np.sort(scores)[-worst_count:].mean())


def _plot_scores(ax: Axes, n: int, robust_at_eps_1: np.ndarray, mle: np.ndarray) -> None:
    low, median, high = np.nanpercentile(robust_at_eps_1, [10, 50, 90], axis=-1)
    ax.fill_between(RADII, low, high, alpha=0.25, label="robust, 10-90%")
    ax.plot(RADII, median, label="robust, median")
    ax.axhline(float(np.median(mle)), color="black", linestyle="--", label="MLE, median")
    ax.set(xscale="log", yscale="log", xlabel="a, in rho = a / N_c", title=f"N = {n}, eps = 1")
