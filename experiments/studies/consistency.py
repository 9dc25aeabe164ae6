"""Theorem 4.3: the error of the robust fit against N, its bias, and what that does to Wald intervals."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.populations import POPULATIONS, Population
from experiments.common.study import MARKERS, Finding, Study, panels, with_error

SIZES = 10 ** np.arange(2, 9)
STANDARD, FIXED = "rho = 1/N_c, eps = 6/N", "rho = 0.01, eps = 0.02"
SCHEDULES = {
    STANDARD: lambda n: (lambda counts: 1 / counts, 6 / n),
    "rho = 1/N_c², eps = 1/√N": lambda n: (lambda counts: counts**-2, n**-0.5),
    "rho = 1/√N_c, eps = p'rho": lambda n: (lambda counts: counts**-0.5, lambda p, rho: p @ rho),
    FIXED: lambda n: (0.01, 0.02),
}


def measure(name: str, schedule: str, n: int, repeats: int) -> dict[str, Any]:
    """The errors of the fits that converged and, for the standard schedule, whether their intervals cover."""
    population = POPULATIONS[name]
    key = jax.random.fold_in(jax.random.key(43), int(np.log10(n)))
    found = dr.consistency.simulate(key, *population, n, repeats, *SCHEDULES[schedule](n), progress=False)
    good = np.asarray(found.converged)
    result = {
        "status": np.asarray(found.status),
        "errors": (np.asarray(found.w) - population.w0).reshape(repeats, -1)[good],
    }
    if schedule == STANDARD:
        result |= {
            kind: np.asarray(_covers(population, found, a))[good] for kind, a in (("usual", 0.0), ("corrected", 1.0))
        }
    return result


@jax.jit
def _covers(population: Population, found: dr.consistency.Simulation, radius: float) -> Any:
    """Whether each repeat's 95% interval holds the slope of the first coordinate of lambda."""
    family, x, _, w0 = population

    def covers(w: Any, counts: Any) -> Any:
        lower, upper = dr.theory.wald_interval(
            family, dr.Nominal(jnp.asarray(x), counts, family.mean(x @ w), counts), w, radius
        )
        return ((lower <= w0) & (w0 <= upper))[1].ravel()[0]

    return jax.vmap(covers)(found.w, found.counts)


def run(study: Study) -> None:
    repeats = 100_000 if study.full else 10_000
    runs = [(name, schedule, int(n)) for name in POPULATIONS for schedule in SCHEDULES for n in SIZES]
    results = {at: study.resumable(measure)(*at, repeats) for at in tqdm(runs, "Theorem 4.3", leave=False)}
    study.findings += [_rates(study, results, repeats), _bias(study, results), _coverage(study, results)]


def _rates(study: Study, results: dict[Any, Any], repeats: int) -> Finding:
    table, (figure, axes) = [], panels(3, height=3.8, sharey=True)
    for name, ax in zip(POPULATIONS, axes, strict=True):
        for schedule, marker in zip(SCHEDULES, MARKERS, strict=False):
            runs = [results[name, schedule, n] for n in SIZES]
            squares = [np.sum(run["errors"] ** 2, axis=1) for run in runs]
            error = np.sqrt([square.mean() for square in squares])
            noise = squares[-1].std() / np.sqrt(len(squares[-1])) / (2 * error[-1])
            ax.loglog(SIZES, error, marker=marker, label=schedule)
            table.append(
                {
                    "family": name,
                    "radii": schedule,
                    "error at N = 1e8": f"{error[-1]:.3g} ± {noise:.1g}",
                    "fitted rate": round(np.polyfit(np.log(SIZES[2:]), np.log(error[2:]), 1)[0], 3),
                    **study.count(*(run["status"] for run in runs)),
                }
            )
        ax.set(title=name, xlabel="N")
    axes[0].set_ylabel("root mean square of w - w0")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return Finding(
        "Theorem 4.3: consistency",
        "If rho and eps tend to 0 with eps >= p'rho, the robust estimate tends to the truth. No rate is given.",
        f"{repeats:,} repeats at each N from 1e2 to 1e8, with the empirical nominal. The rate is the slope of log "
        f"error against log N from N = 1e4 on. The schedule {FIXED} breaks the theorem's conditions. A sample with no "
        "finite minimiser is left out of the errors.",
        table,
        study.save(figure, "consistency_rates"),
    )


def _bias(study: Study, results: dict[Any, Any]) -> Finding:
    table, (figure, axes) = [], panels(3, sharey=True)
    for (name, population), ax in zip(POPULATIONS.items(), axes, strict=True):
        bias, covariance = dr.theory.asymptotics(*population, 1.0)
        scaled = {int(n): np.sqrt(n) * results[name, STANDARD, n]["errors"] for n in SIZES}
        labels = ["intercept", "slope"] if bias.ndim == 1 else ["intercept 1", "intercept 2", "slope 1", "slope 2"]
        for j, (label, predicted) in enumerate(zip(labels, np.ravel(bias), strict=True)):
            (line,) = ax.semilogx(SIZES, [errors[:, j].mean() for errors in scaled.values()], MARKERS[j], label=label)
            ax.axhline(predicted, color=line.get_color(), linewidth=1)
            table.append(
                {
                    "family": name,
                    "coefficient": label,
                    "predicted bias": round(float(predicted), 3),
                    "simulated": with_error(scaled[10**6][:, j]),
                    "predicted sd": round(float(covariance[j, j]) ** 0.5, 3),
                    "simulated sd": round(scaled[10**6][:, j].std(), 3),
                }
            )
        ax.set(title=name, xlabel="N", ylim=(-10.5, 3.5))
        ax.legend(loc="lower right", ncols=2, fontsize="small", columnspacing=0.5, handletextpad=0.1)
    axes[0].set_ylabel("mean of √N (w - w0)")
    return Finding(
        "The bias of rho = a / N_c",
        "The paper recommends radii of order 1 / N_c, and says nothing of the estimate's limit law.",
        f"With {STANDARD}, √N (w - w0) has a bias that does not vanish. The table is at N = 1e6, with one standard "
        "error; in the figure, lines are the predicted limits.",
        table,
        study.save(figure, "consistency_bias"),
    )


def _coverage(study: Study, results: dict[Any, Any]) -> Finding:
    figure, axes = panels(3, sharey=True)
    kinds = ("usual", "corrected")
    for name, ax in zip(POPULATIONS, axes, strict=True):
        for kind, marker in zip(kinds, MARKERS, strict=False):
            ax.semilogx(SIZES, [results[name, STANDARD, n][kind].mean() for n in SIZES], marker=marker, label=kind)
        ax.axhline(0.95, color="black", linestyle="--", linewidth=1)
        ax.set(title=name, xlabel="N")
    axes[0].set_ylabel("coverage of the 95% interval")
    axes[0].legend()
    return Finding(
        "Wald intervals around a robust fit",
        "The paper offers no interval. A user might put the MLE's around the robust estimate.",
        "Coverage of the true slope, with one standard error. The corrected interval subtracts the predicted bias, "
        "taken at the estimate. It is a large-sample interval: at N = 100 the estimate often sits on a kink.",
        [
            {"family": name, "N": n} | {kind: with_error(results[name, STANDARD, n][kind]) for kind in kinds}
            for name in POPULATIONS
            for n in (100, 10**4, 10**6)
        ],
        study.save(figure, "consistency_coverage"),
    )
