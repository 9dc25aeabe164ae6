"""Theorem 4.3 and Lemma 4.4 on a Poisson population of 200 cells by 20 columns."""

from typing import Any

import jax
import numpy as np
from scipy import stats
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.populations import large_population
from experiments.common.study import Finding, Study, panels

SIZES, BATCH = 10 ** np.arange(4, 9), 20_000


def measure(n: int, batch: int, repeats: int) -> dict[str, Any]:
    """A batch's scaled errors and statuses; and in each cell, the histogram of the chi-squared cdf of 2 N_c KL."""
    population, key = large_population(), jax.random.fold_in(jax.random.key(int(np.log10(n))), batch)
    eps = 2 * len(population.p) / n
    found = jax.device_get(dr.consistency.simulate(key, *population, n, repeats, lambda c: 1 / c, eps, progress=False))
    uniform = stats.chi2.cdf(2 * found.counts * found.kl, 1)
    histograms = np.array([np.histogram(cell, 1000, (0, 1))[0] for cell in uniform.T])
    errors = np.sqrt(n) * (found.w - population.w0)[found.converged]
    return {"errors": errors, "status": found.status, "histograms": histograms}


def run(study: Study) -> None:
    batches, repeats = (10, BATCH) if study.full else (1, 1000)
    bias, covariance = map(np.asarray, dr.theory.asymptotics(*large_population(), 1.0))
    table, roots, errors, (figure, axes) = [], [], np.zeros(0), panels(2)
    for n in tqdm(SIZES.tolist(), "200 cells", leave=False):
        parts = [study.resumable(measure)(n, batch, repeats) for batch in range(batches)]
        errors, status = (np.concatenate([part[key] for part in parts]) for key in ("errors", "status"))
        below = np.cumsum(np.sum([part["histograms"] for part in parts], axis=0), axis=1)
        below = below / below[:, -1:]
        roots.append(np.sqrt(np.mean(np.sum(errors**2, axis=1)) / n))
        table.append(
            {
                "N": f"{n:.0e}",
                "root mean square error": f"{roots[-1]:.3g}",
                "largest error of the predicted bias": f"{np.abs(errors.mean(axis=0) - bias).max():.3f}",
                "worst cell's distance from chi-squared": f"{np.abs(below - np.arange(1, 1001) / 1000).max():.4f}",
                "coverage of 95% balls": f"{below[:, 949].mean():.4f}",
                **study.count(status),
            }
        )
    axes[0].loglog(SIZES, roots, "o", label="simulated")
    axes[0].loglog(SIZES, np.sqrt((bias @ bias + np.trace(covariance)) / SIZES), color="black", label="predicted")
    axes[0].set(xlabel="N", ylabel="root mean square of w - w0")
    axes[0].legend()
    axes[1].plot(bias, errors.mean(axis=0), "o")
    axes[1].axline((0, 0), slope=1, color="black", linewidth=1)
    axes[1].set(xlabel="predicted bias of √N (w - w0)", ylabel="simulated, at N = 1e8")
    total = batches * repeats
    study.findings.append(
        Finding(
            "Theorem 4.3 and Lemma 4.4 on 200 cells by 20 columns",
            "The estimate tends to the truth, and each cell's 2 N_c KL to a chi-squared law, for any number of cells.",
            f"{total:,} repeats at each N, with rho = 1/N_c and eps = 400/N. The error falls as "
            f"N^{np.polyfit(np.log(SIZES), np.log(roots), 1)[0]:.2f}. The largest predicted bias is "
            f"{np.abs(bias).max():.1f}, and each simulated one has a standard error of up to "
            f"{np.sqrt(np.diag(covariance).max() / total):.3f}. Chance alone gives the worst of 200 cells a distance "
            f"of up to {2.3 / total**0.5:.4f} (99% point).",
            table,
            study.save(figure, "large_population"),
        )
    )
