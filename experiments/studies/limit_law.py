"""Test Lemma 4.4: the statistics N_c KL(truth||nominal) of the cells tend to independent quadratic forms of normals.

For four populations, simulate many samples and compute the statistic in each cell. There are two findings:

1. Its distance from the limit law as N grows, for the empirical nominal and also for the MLE nominal.
2. How often a ball whose radius comes from that law holds the truth, when the cell has few rows.
"""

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
# Derived: the 99% point of Kolmogorov's law, and of the absolute value of a standard normal.
_KOLMOGOROV_99 = 1.63
_NORMAL_99 = 2.58
# Arbitrary: a round bound on sqrt(repeats) times the standard error of a coverage. That is at most 1/2 if no cell is
# empty, and the empty ones are left out.
_COVERAGE_ERROR_BOUND = 0.6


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
    study.findings += [_distance_from_limit(study, results, repeats), _coverage(study, results, repeats)]


def measure(name: str, nominal: str, n: int, repeats: int) -> CellStatistics:
    """Simulate `repeats` samples of size n."""
    key = jax.random.fold_in(jax.random.key(_SEED), n)
    simulation = dr.consistency.simulate(
        key, *POPULATIONS[name], n, repeats, rho=0.0, eps=0.0, nominal=nominal, progress=False
    )
    return CellStatistics(statistic=np.asarray(simulation.counts * simulation.kl), status=np.asarray(simulation.status))


def _distance_from_limit(study: Study, results: _Results, repeats: int) -> Finding:
    table: Table = []
    figure, axes = panels(columns=len(POPULATIONS), rows=len(NOMINALS), height=2.8)
    cases = [(name, nominal) for nominal in NOMINALS for name in POPULATIONS]
    for (name, nominal), ax in zip(cases, axes, strict=True):
        law = dr.theory.limit_law(*POPULATIONS[name], nominal=nominal)
        by_size = {n: results[name, nominal, n] for n in SIZES}
        at_largest_n = by_size[max(SIZES)].statistic

        row: Row = {"family": name, "nominal": nominal}
        for n, result in by_size.items():
            row[f"distance, N = {n:.0e}"] = f"{_worst_kolmogorov_distance(law, result.statistic):.4f}"
        row["largest correlation"] = f"{_largest_correlation(at_largest_n):.3f}"
        table.append(row | study.count(*(result.status for result in by_size.values())))

        _plot_quantiles(ax, law, at_largest_n)
        ax.set_title(f"{name},\n{nominal} nominal")
    axes[0].legend()
    return Finding(
        title="Lemma 4.4: the limit law",
        claim="For the empirical nominal, the N_c KL(truth||nominal) tend jointly to independent quadratic forms of "
        "normals.",
        measured="The limit of 2 N_c KL is chi-squared with the dimension of T. The MLE nominal, which the lemma does "
        "not cover, has leverage-weighted limits and dependent cells. The table gives the worst cell's Kolmogorov "
        f"distance and, at N = 1e6, the largest correlation between cells. With {repeats:,} repeats, chance alone "
        f"gives distances up to {_KOLMOGOROV_99 / repeats**0.5:.4f} and correlations up to "
        f"{_NORMAL_99 / repeats**0.5:.3f} (99% points).",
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


def _coverage(study: Study, results: _Results, repeats: int) -> Finding:
    table: Table = []
    figure, (ax,) = panels(height=3.6)
    for (name, population), marker in zip(POPULATIONS.items(), MARKERS, strict=False):
        # The radius for a cell of one row is the quantile of N_c KL itself.
        (quantile,) = dr.theory.coverage_radii(population.family, [1.0])
        by_size = [results[name, "empirical", n] for n in SMALL_SIZES]
        coverage = [_share_at_most(result.statistic[:, _MIDDLE_CELL], float(quantile)) for result in by_size]
        expected_rows = np.array(SMALL_SIZES) * population.p[_MIDDLE_CELL]
        ax.semilogx(expected_rows, coverage, marker=marker, label=name)

        row: Row = {"family": name}
        for rows, share in zip(expected_rows[::2], coverage[::2], strict=True):
            row[f"{rows:.0f} rows"] = f"{share:.3f}"
        table.append(row | study.count(*(result.status for result in by_size)))
    mark_level(ax, 0.95)
    ax.set(xlabel="expected rows in the cell", ylabel="coverage of the 95% ball")
    ax.legend()
    return Finding(
        title="Lemma 4.4: coverage in small cells",
        claim="The limit law suggests rho_c = (a chi-squared quantile) / (2 N_c).",
        measured="Those radii under-cover in small cells, chiefly because the ball around a mean on the boundary is a "
        "point. The figures are for the middle cell when it is not empty, with standard errors below "
        f"{_COVERAGE_ERROR_BOUND / repeats**0.5:.3f}. Many samples this small have no finite MLE, but their balls are "
        "still measured.",
        table=table,
        figure=study.save(figure, "limit_law_coverage"),
    )


def _share_at_most(statistic: np.ndarray, limit: float) -> float:
    """Return the share of the statistics that are at most `limit`, leaving out those of empty cells."""
    measured = statistic[~np.isnan(statistic)]
    return float(np.mean(measured <= limit))
