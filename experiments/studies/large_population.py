"""Test Theorem 4.3 and Lemma 4.4 on a Poisson population of 200 cells by 20 columns.

For N from 1e4 to 1e8, simulate many samples, and fit each with rho = 1 / N_c and eps = 2 C / N. Then compare:

1. the mean and the root mean square of the error in w with their predicted limits; and
2. the law of 2 N_c KL(truth||nominal) in each cell with the chi-squared law of one degree of freedom.
"""

from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.figures import mark_diagonal, panels
from experiments.common.populations import large_population
from experiments.common.study import Finding, Row, Study, Table
from experiments.common.verdicts import Paper, Source, Verdict, distance_by_chance
from experiments.studies.consistency import SLOWEST_RATE

# Arbitrary: the sample sizes and the numbers of repeats. A full run keeps a checkpoint for each batch.
SIZES = 10 ** np.arange(4, 9)
REPEATS = 1000
FULL_BATCHES = 10
FULL_BATCH_REPEATS = 20_000
# Arbitrary: a histogram with this many bins stands for each cell's statistics, which are too many to keep.
_BINS = 1000
# Derived: this bin ends at the 95% point.
_BIN_OF_95_PERCENT = _BINS * 95 // 100 - 1


class Repeats(NamedTuple):
    """The outcome of some repeats at one N.

    Attributes:
        scaled_errors: sqrt(N) (w - w0), with a row for each fit that converged.
        status: the status of every fit.
        histograms: for each cell, the histogram on [0, 1] of the chi-squared cdf of 2 N_c KL.
    """

    scaled_errors: np.ndarray
    status: np.ndarray
    histograms: np.ndarray

    def rms_error(self, n: int) -> float:
        """Return the root mean square of |w - w0|, given that N is n."""
        return np.sqrt(np.mean(np.sum(self.scaled_errors**2, axis=1)) / n)

    def empirical_cdfs(self) -> np.ndarray:
        """Return each cell's share of the repeats up to the end of each bin."""
        cumulative = np.cumsum(self.histograms, axis=1)
        return cumulative / cumulative[:, -1:]

    def worst_distance(self) -> float:
        """Return the largest Kolmogorov distance of a cell's 2 N_c KL from the chi-squared law."""
        uniform_cdf = np.arange(1, _BINS + 1) / _BINS
        return np.abs(self.empirical_cdfs() - uniform_cdf).max()


def run(study: Study) -> None:
    batches = FULL_BATCHES if study.full else 1
    batch_repeats = FULL_BATCH_REPEATS if study.full else REPEATS
    bias, covariance = map(np.asarray, dr.theory.asymptotics(*large_population(), radius=1.0))

    table: Table = []
    results: dict[int, Repeats] = {}
    for n in tqdm(SIZES.tolist(), "200 cells", leave=False):
        results[n] = _join([study.resumable(measure)(n, batch, batch_repeats) for batch in range(batches)])
        table.append(_row(n, results[n], bias) | study.count(results[n].status))

    rms_errors = [result.rms_error(n) for n, result in results.items()]
    rate, _ = np.polyfit(np.log(SIZES), np.log(rms_errors), deg=1)
    simulated_bias = results[SIZES[-1]].scaled_errors.mean(axis=0)
    repeats = batches * batch_repeats
    largest_standard_error = np.sqrt(np.diag(covariance).max() / repeats)
    distance = results[SIZES[-1]].worst_distance()
    distance_limit = distance_by_chance(repeats, len(large_population().p))
    finding = Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Theorem 4.3 and Lemma 4.4"),
        title="200 cells by 20 columns",
        claim="The estimate tends to the truth, and each cell's 2 N_c KL to a chi-squared law, for any number of "
        "cells.",
        measured=f"{repeats:,} repeats at each N, with rho = 1/N_c and eps = 400/N. The largest predicted bias is "
        f"{np.abs(bias).max():.1f}, and each simulated one has a standard error of up to {largest_standard_error:.3f}.",
        verdict=Verdict.of(
            [rate <= SLOWEST_RATE, distance <= distance_limit],
            summary=f"The error falls as N^{rate:.2f}. At N = 1e8 the worst cell's Kolmogorov distance is "
            f"{distance:.4f}.",
            rule=f"for the theorem, the error falls at least as N^{SLOWEST_RATE}; and for the lemma, that distance is "
            f"below {distance_limit:.4f}, which is what chance allows",
        ),
        table=table,
        figure=study.save(_plot(rms_errors, simulated_bias, bias, covariance), "large_population"),
    )
    study.findings.append(finding)


def measure(n: int, batch: int, repeats: int) -> Repeats:
    """Simulate and fit one batch of samples of size n."""
    population = large_population()
    key = jax.random.fold_in(jax.random.key(int(np.log10(n))), batch)
    eps = 2 * len(population.p) / n
    simulation = dr.consistency.simulate(
        key, *population, n, repeats, rho=lambda counts: 1 / counts, eps=eps, progress=False
    )
    simulation = jax.device_get(simulation)

    cdf = stats.chi2.cdf(2 * simulation.counts * simulation.kl, df=1)
    histograms = []
    for cell in cdf.T:
        frequencies, _ = np.histogram(cell, bins=_BINS, range=(0, 1))
        histograms.append(frequencies)
    errors = (simulation.w - population.w0)[simulation.converged]
    return Repeats(scaled_errors=np.sqrt(n) * errors, status=simulation.status, histograms=np.array(histograms))


def _join(batches: list[Repeats]) -> Repeats:
    return Repeats(
        scaled_errors=np.concatenate([batch.scaled_errors for batch in batches]),
        status=np.concatenate([batch.status for batch in batches]),
        histograms=np.sum([batch.histograms for batch in batches], axis=0),
    )


def _row(n: int, result: Repeats, predicted_bias: np.ndarray) -> Row:
    simulated_bias = result.scaled_errors.mean(axis=0)
    return {
        "N": f"{n:.0e}",
        "root mean square error": f"{result.rms_error(n):.3g}",
        "largest error of the predicted bias": f"{np.abs(simulated_bias - predicted_bias).max():.3f}",
        "worst cell's distance from chi-squared": f"{result.worst_distance():.4f}",
        "coverage of 95% balls": f"{result.empirical_cdfs()[:, _BIN_OF_95_PERCENT].mean():.4f}",
    }


def _plot(rms_errors: list[float], simulated_bias: np.ndarray, bias: np.ndarray, covariance: np.ndarray) -> Figure:
    figure, (left, right) = panels(2)
    predicted_rms_errors = np.sqrt((bias @ bias + np.trace(covariance)) / SIZES)
    left.loglog(SIZES, rms_errors, "o", label="simulated")
    left.loglog(SIZES, predicted_rms_errors, color="black", label="predicted")
    left.set(xlabel="N", ylabel="root mean square of w - w0")
    left.legend()
    right.plot(bias, simulated_bias, "o")
    mark_diagonal(right)
    right.set(xlabel="predicted bias of √N (w - w0)", ylabel="simulated, at N = 1e8")
    return figure
