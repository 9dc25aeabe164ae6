"""Lemma 4.4: the law of N_c KL(truth||nominal), and the coverage of the balls that it sizes."""

from typing import Any

import jax
import numpy as np
from scipy import stats
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.populations import POPULATIONS
from experiments.common.study import MARKERS, Finding, Study, panels

NOMINALS = ("empirical", "mle")
SIZES = (100, 10**4, 10**6)
SMALL_SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 1024)


def measure(name: str, nominal: str, n: int, repeats: int) -> tuple[np.ndarray, np.ndarray]:
    """N_c KL in each repeat and cell, and the fits' statuses."""
    key = jax.random.fold_in(jax.random.key(44), n)
    found = dr.consistency.simulate(key, *POPULATIONS[name], n, repeats, 0.0, 0.0, nominal=nominal, progress=False)
    return np.asarray(found.counts * found.kl), np.asarray(found.status)


def run(study: Study) -> None:
    repeats = 100_000 if study.full else 10_000
    runs = [(name, nominal, n) for name in POPULATIONS for nominal in NOMINALS for n in SIZES]
    runs += [(name, "empirical", n) for name in POPULATIONS for n in SMALL_SIZES]
    results = {at: study.resumable(measure)(*at, repeats) for at in tqdm(runs, "Lemma 4.4", leave=False)}
    study.findings += [_shape(study, results, repeats), _coverage(study, results, repeats)]


def _shape(study: Study, results: dict[Any, Any], repeats: int) -> Finding:
    table, (figure, axes) = [], panels(3, 2, height=2.8)
    levels = 1 - np.geomspace(0.98, 0.002, 25)
    for (nominal, name), ax in zip([(k, name) for k in NOMINALS for name in POPULATIONS], axes, strict=True):
        law, row = (
            dr.theory.limit_law(*POPULATIONS[name], nominal=nominal),
            {"family": name, "nominal": nominal},
        )
        for n in SIZES:
            uniform = np.where(np.isfinite(z := results[name, nominal, n][0]), law.cdf(np.nan_to_num(z, posinf=0)), 1)
            row[f"distance, N = {n:.0e}"] = f"{stats.kstest(uniform, 'uniform').statistic.max():.4f}"  # pyright: ignore
        z = results[name, nominal, SIZES[-1]][0]
        row["largest correlation"] = f"{np.abs(np.corrcoef(z.T) - np.eye(3)).max():.3f}"
        table.append(row | study.count(*(results[name, nominal, n][1] for n in SIZES)))
        expected, found = (
            2 * np.array([law.quantile(level) for level in levels]),
            2 * np.quantile(z, levels, axis=0),
        )
        for cell in range(3):
            ax.plot(expected[:, cell], found[:, cell], MARKERS[cell], markersize=4, label=f"cell {cell + 1}")
        ax.axline((0, 0), slope=1, color="black", linewidth=1)
        ax.set(
            title=f"{name}, {nominal} nominal",
            xlabel="quantile of the limit law",
            ylabel="quantile of 2 N_c KL",
        )
    axes[0].legend()
    return Finding(
        "Lemma 4.4: the limit law",
        "For the empirical nominal, the N_c KL(truth||nominal) tend jointly to independent quadratic forms of normals.",
        "The limit of 2 N_c KL is chi-squared with the dimension of T. The MLE nominal, which the lemma does not "
        "cover, has leverage-weighted limits and dependent cells. The table gives the worst cell's Kolmogorov "
        f"distance and, at N = 1e6, the largest correlation between cells. With {repeats:,} repeats, chance alone "
        f"gives distances up to {1.63 / repeats**0.5:.4f} and correlations up to {2.58 / repeats**0.5:.3f} (99% "
        "points).",
        table,
        study.save(figure, "limit_law_quantiles"),
    )


def _coverage(study: Study, results: dict[Any, Any], repeats: int) -> Finding:
    table, (figure, (ax,)) = [], panels(height=3.6)
    for (name, population), marker in zip(POPULATIONS.items(), MARKERS, strict=False):
        threshold = float(dr.theory.coverage_radii(population.family, [1.0])[0])
        middle = [results[name, "empirical", n][0][:, 1] for n in SMALL_SIZES]
        coverage = [np.mean(z[~np.isnan(z)] <= threshold) for z in middle]
        ax.semilogx(np.array(SMALL_SIZES) / 2, coverage, marker=marker, label=name)
        shown = {f"{n // 2} rows": f"{value:.3f}" for n, value in zip(SMALL_SIZES[::2], coverage[::2], strict=True)}
        table.append({"family": name} | shown | study.count(*(results[name, "empirical", n][1] for n in SMALL_SIZES)))
    ax.axhline(0.95, color="black", linestyle="--", linewidth=1)
    ax.set(xlabel="expected rows in the cell", ylabel="coverage of the 95% ball")
    ax.legend()
    return Finding(
        "Lemma 4.4: coverage in small cells",
        "The limit law suggests rho_c = (a chi-squared quantile) / (2 N_c).",
        "Those radii under-cover in small cells, chiefly because the ball around a mean on the boundary is a "
        "point. The figures are for the middle cell when it is not empty, with standard errors below "
        f"{0.6 / repeats**0.5:.3f}. Many samples this small have no finite MLE, but "
        "their balls are still measured.",
        table,
        study.save(figure, "limit_law_coverage"),
    )
