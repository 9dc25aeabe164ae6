"""Test Lemma 4.4: the statistics N_c KL(truth||nominal) of the cells tend to independent quadratic forms of normals.

For four populations, simulate many samples and compute the statistic in each cell. There are two findings:

1. Its distance from the limit law as N grows, for the empirical nominal and also for the MLE nominal.
2. How often a ball whose radius comes from that law holds the truth, when the cell has few rows.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from scipy import stats
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.figures import MARKERS, mark_diagonal, mark_level, panels
from experiments.common.populations import POPULATIONS
from experiments.common.study import Finding, Row, Study, Table
from experiments.common.verdicts import (
    Paper,
    Source,
    Verdict,
    chance_limit,
    coverage_error,
    distance_by_chance,
    marked,
    reaches_level,
)

NOMINALS = ("empirical", "mle")
# Arbitrary: the sample sizes for each finding, the numbers of repeats, the seed, and the quantiles that are plotted.
SIZES = (100, 10**4, 10**6)
SMALL_SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 1024)
REPEATS = 10_000
FULL_REPEATS = 100_000
_SEED = 44
_PLOTTED_LEVELS = 1 - np.geomspace(0.98, 0.002, 25)
# Arbitrary: coverage is measured in this cell, which has half of the probability.
_MIDDLE_CELL = 1
# Derived: the level of `coverage_radii` by default.
_LEVEL = 0.95


class CellStatistics(NamedTuple):
    """N_c KL by repeat and cell, which is NaN in an empty cell, and the statuses of the repeats' fits."""

    statistic: np.ndarray
    status: np.ndarray


_Results = dict[tuple[str, str, int], CellStatistics]


def run(study: Study) -> None:
    repeats = FULL_REPEATS if study.full else REPEATS
    cases = [(name, nominal, n) for name in POPULATIONS for nominal in NOMINALS for n in SIZES]
    cases += [(name, "empirical", n) for name in POPULATIONS for n in SMALL_SIZES]
    results: _Results = {}
    for name, nominal, n in tqdm(cases, "Lemma 4.4", leave=False):
        results[name, nominal, n] = study.resumable(measure)(name, nominal, n, repeats)
    study.findings += [_distance_from_limit(study, results, repeats), _coverage(study, results)]


def measure(name: str, nominal: str, n: int, repeats: int) -> CellStatistics:
    """Simulate `repeats` samples of size n."""
    key = jax.random.fold_in(jax.random.key(_SEED), n)
    simulation = dr.consistency.simulate(
        key, *POPULATIONS[name], n, repeats, rho=0.0, eps=0.0, nominal=nominal, progress=False
    )
    return CellStatistics(statistic=np.asarray(simulation.counts * simulation.kl), status=np.asarray(simulation.status))


def _distance_from_limit(study: Study, results: _Results, repeats: int) -> Finding:
    table: Table = []
    distances = []
    correlations = []
    passes = []
    cell_counts = [len(population.p) for population in POPULATIONS.values()]
    distance_limit = distance_by_chance(repeats, sum(cell_counts))
    correlation_limit = chance_limit(sum(math.comb(count, 2) for count in cell_counts)) / repeats**0.5
    figure, axes = panels(columns=len(POPULATIONS), rows=len(NOMINALS), height=2.8)
    cases = [(name, nominal) for nominal in NOMINALS for name in POPULATIONS]
    for (name, nominal), ax in zip(cases, axes, strict=True):
        law = dr.theory.limit_law(*POPULATIONS[name], nominal=nominal)
        by_size = {n: results[name, nominal, n] for n in SIZES}
        at_largest_n = by_size[max(SIZES)].statistic

        row: Row = {"family": name, "nominal": nominal}
        for n, result in by_size.items():
            row[f"distance, N = {n:.0e}"] = f"{_worst_kolmogorov_distance(law, result.statistic):.4f}"
        correlation = _largest_correlation(at_largest_n)
        row["largest correlation"] = f"{correlation:.3f}"
        if nominal == "empirical":
            distances.append(_worst_kolmogorov_distance(law, at_largest_n))
            correlations.append(correlation)
            passes.append(distances[-1] <= distance_limit and correlation <= correlation_limit)
            row["nominal"] = marked(nominal, passes[-1])
        table.append(row | study.count(*(result.status for result in by_size.values())))

        _plot_quantiles(ax, law, at_largest_n)
        ax.set_title(f"{name},\n{nominal} nominal")
    axes[0].legend()
    return Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Lemma 4.4"),
        title="the limit law",
        claim="For the empirical nominal, the N_c KL(truth||nominal) tend jointly to independent quadratic forms of "
        "normals.",
        measured="The limit of 2 N_c KL is chi-squared with the dimension of T. The MLE nominal, which the lemma does "
        "not cover, has leverage-weighted limits and dependent cells. The table gives the worst cell's Kolmogorov "
        f"distance and, at N = 1e6, the largest correlation between cells, over {repeats:,} repeats.",
        verdict=Verdict.of(
            passes,
            summary=f"At N = 1e6 the worst cell's Kolmogorov distance is {max(distances):.4f}, and the largest "
            f"correlation is {max(correlations):.3f} ± {repeats**-0.5:.3f}.",
            rule=f"one family's distances are below {distance_limit:.4f} and its correlations below "
            f"{correlation_limit:.3f}, which is what chance allows",
        ),
        table=table,
        figure=study.save(figure, "limit_law_quantiles"),
    )


def _worst_kolmogorov_distance(law: dr.theory.LimitLaw, statistic: np.ndarray) -> float:
    """Return the largest distance over the cells. A statistic that is not finite counts as beyond every quantile."""
    is_finite = np.isfinite(statistic)
    cdf = np.where(is_finite, law.cdf(np.where(is_finite, statistic, 0)), 1)
    distances, _ = stats.kstest(cdf, "uniform")
    return np.asarray(distances).max()


def _largest_correlation(statistic: np.ndarray) -> float:
    correlations = np.corrcoef(statistic.T)
    return np.abs(correlations - np.eye(len(correlations))).max()


def _plot_quantiles(ax: Axes, law: dr.theory.LimitLaw, statistic: np.ndarray) -> None:
    predicted = 2 * np.array([law.quantile(level) for level in _PLOTTED_LEVELS])
    simulated = 2 * np.quantile(statistic, _PLOTTED_LEVELS, axis=0)
    for cell in range(statistic.shape[1]):
        ax.plot(predicted[:, cell], simulated[:, cell], MARKERS[cell], markersize=4, label=f"cell {cell + 1}")
    mark_diagonal(ax)
    ax.set(xlabel="quantile of the limit law", ylabel="quantile of 2 N_c KL")


class _Coverage(NamedTuple):
    """The share of the balls that hold the truth, and their number."""

    share: float
    runs: int

    def is_enough(self, cases: int) -> bool:
        """Return whether this one of so many cases reaches the level, as far as chance can tell."""
        return reaches_level(self.share, _LEVEL, self.runs, cases)


def _coverage(study: Study, results: _Results) -> Finding:
    table: Table = []
    judged: list[_Coverage] = []
    cases = len(POPULATIONS) * len(SMALL_SIZES[::2])
    figure, (ax,) = panels(height=3.6)
    for (name, population), marker in zip(POPULATIONS.items(), MARKERS, strict=False):
        # The radius for a cell of one row is the quantile of N_c KL itself.
        (quantile,) = dr.theory.coverage_radii(population.family, [1.0])
        by_size = [results[name, "empirical", n] for n in SMALL_SIZES]
        coverage = [_share_at_most(result.statistic[:, _MIDDLE_CELL], float(quantile)) for result in by_size]
        expected_rows = np.array(SMALL_SIZES) * population.p[_MIDDLE_CELL]
        ax.semilogx(expected_rows, [each.share for each in coverage], marker=marker, label=name)

        row: Row = {"family": name}
        for rows, each in zip(expected_rows[::2], coverage[::2], strict=True):
            row[f"{rows:.0f} rows"] = marked(f"{each.share:.3f}", each.is_enough(cases))
            judged.append(each)
        table.append(row | study.count(*(result.status for result in by_size)))
    mark_level(ax, _LEVEL)
    ax.set(xlabel="expected rows in the cell", ylabel="coverage of the 95% ball")
    ax.legend()
    least = min(judged)
    return Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Lemma 4.4, in small cells"),
        title="coverage",
        claim="A ball of radius (the 95% point of that limit) / N_c holds the truth 95% of the time. The lemma says so "
        "only of large cells.",
        measured="The figures are for the middle cell when it is not empty. The ball around a mean on the boundary is "
        "a point, which is the chief loss in small cells. Many samples this small have no finite MLE, but their balls "
        "are still measured.",
        verdict=Verdict.of(
            [each.is_enough(cases) for each in judged],
            summary=f"The least coverage is {least.share:.3f} ± {coverage_error(least.share, least.runs):.3f}, and the "
            f"median is {np.median([each.share for each in judged]):.3f}.",
            rule=f"for one family and size of cell, the coverage is at most {chance_limit(cases):.1f} standard errors "
            "below 0.95",
        ),
        table=table,
        figure=study.save(figure, "limit_law_coverage"),
    )


def _share_at_most(statistic: np.ndarray, limit: float) -> _Coverage:
    """Return the share of the statistics that are at most `limit`, leaving out those of empty cells."""
    measured = statistic[~np.isnan(statistic)]
    return _Coverage(share=float(np.mean(measured <= limit)), runs=len(measured))
