"""Test Theorem 4.3: if rho and eps tend to 0 with eps >= p'rho, the robust estimate tends to the truth.

For four populations, four schedules of radii and N from 1e2 to 1e8, simulate many samples and fit each around its
empirical nominal. There are three findings:

1. The rate at which the root mean square error falls under each schedule.
2. The bias of sqrt(N) (w - w0) under the recommended schedule rho = 1 / N_c, beside its predicted limit.
3. The coverage of Wald intervals under that schedule, with and without a correction for the bias.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

import drmle_jax as dr
from experiments.common.figures import MARKERS, mark_level, panels
from experiments.common.populations import POPULATIONS, Population
from experiments.common.study import Finding, Row, Study, Table, standard_error, with_error
from experiments.common.verdicts import Paper, Source, Verdict, chance_limit, marked, reaches_level

# Arbitrary: the sample sizes, the numbers of repeats and the seed.
SIZES = tuple(10**power for power in range(2, 9))
REPEATS = 10_000
FULL_REPEATS = 100_000
_SEED = 43
# Arbitrary: the rate is fitted from this N on, and the tables show these.
_LEAST_SIZE_FOR_RATE = 10**4
_SIZE_FOR_BIAS = 10**6
_SIZES_FOR_COVERAGE = (100, 10**4, 10**6)
# Arbitrary: an error is taken to vanish if it falls at least this fast in N. A bias that stays has a rate of 0.
SLOWEST_RATE = -0.1
# Derived: the level of `wald_interval` by default.
_LEVEL = 0.95


class _Radii(NamedTuple):
    """The radii at one N, as `simulate` takes them. rho may depend on the counts, and eps on p and rho."""

    rho: float | Callable[[Array], Array]
    eps: float | Callable[[Array, Array], Array]


RECOMMENDED = "rho = 1/N_c, eps = 6/N"
FIXED = "rho = 0.01, eps = 0.02"
SCHEDULES: dict[str, Callable[[int], _Radii]] = {
    RECOMMENDED: lambda n: _Radii(rho=lambda counts: 1 / counts, eps=6 / n),
    "rho = 1/N_c², eps = 1/√N": lambda n: _Radii(rho=lambda counts: counts**-2, eps=n**-0.5),
    "rho = 1/√N_c, eps = p'rho": lambda _: _Radii(rho=lambda counts: counts**-0.5, eps=lambda p, rho: p @ rho),
    FIXED: lambda _: _Radii(rho=0.01, eps=0.02),
}
# Derived: the recommended schedule has a = 1 in rho = a / N_c.
_RECOMMENDED_A = 1.0
# Each kind of Wald interval, and the a whose bias it subtracts.
_INTERVALS = {"usual": 0.0, "corrected": _RECOMMENDED_A}


class Estimates(NamedTuple):
    """The outcome for one population, schedule and N.

    Attributes:
        status: the status of every fit.
        errors: w - w0, flattened, with a row for each fit that converged.
        covers: for each kind of interval, whether those fits' cover the true slope. Only `RECOMMENDED` has any.
    """

    status: np.ndarray
    errors: np.ndarray
    covers: dict[str, np.ndarray]


_Results = dict[tuple[str, str, int], Estimates]


def run(study: Study) -> None:
    repeats = FULL_REPEATS if study.full else REPEATS
    cases = [(name, schedule, n) for name in POPULATIONS for schedule in SCHEDULES for n in SIZES]
    results: _Results = {}
    for name, schedule, n in tqdm(cases, "Theorem 4.3", leave=False):
        results[name, schedule, n] = study.resumable(measure)(name, schedule, n, repeats)
    study.findings += [_rates(study, results, repeats), _bias(study, results), _coverage(study, results)]


def measure(name: str, schedule: str, n: int, repeats: int) -> Estimates:
    """Simulate and fit `repeats` samples of size n."""
    population = POPULATIONS[name]
    key = jax.random.fold_in(jax.random.key(_SEED), int(np.log10(n)))
    radii = SCHEDULES[schedule](n)
    simulation = dr.consistency.simulate(key, *population, n, repeats, rho=radii.rho, eps=radii.eps, progress=False)
    converged = np.asarray(simulation.converged)
    errors = (np.asarray(simulation.w) - population.w0).reshape(repeats, -1)
    covers = {}
    if schedule == RECOMMENDED:
        for kind, a in _INTERVALS.items():
            covers[kind] = np.asarray(_covers_slope(population, simulation, a))[converged]
    return Estimates(status=np.asarray(simulation.status), errors=errors[converged], covers=covers)


@jax.jit
def _covers_slope(population: Population, simulation: dr.consistency.Simulation, a: float) -> Array:
    """Return whether each repeat's 95% interval holds the true slope of the first coordinate of lambda."""
    family, x, _, w0 = population

    def covers(w: Array, counts: Array) -> Array:
        fitted = dr.Nominal(x=jnp.asarray(x), p=counts, mean=family.mean(x @ w), count=counts)
        lower, upper = dr.theory.wald_interval(family, fitted, w, radius=a)
        _, covers_slopes = (lower <= w0) & (w0 <= upper)
        return covers_slopes.ravel()[0]

    return jax.vmap(covers)(simulation.w, simulation.counts)


def _rates(study: Study, results: _Results, repeats: int) -> Finding:
    table: Table = []
    vanishing_rates = []
    fixed_rates = []
    figure, axes = panels(len(POPULATIONS), height=3.8, sharey=True)
    for name, ax in zip(POPULATIONS, axes, strict=True):
        for schedule, marker in zip(SCHEDULES, MARKERS, strict=False):
            by_size = [results[name, schedule, n] for n in SIZES]
            squared_errors = [np.sum(estimates.errors**2, axis=1) for estimates in by_size]
            rms_errors = np.sqrt([squares.mean() for squares in squared_errors])
            ax.loglog(SIZES, rms_errors, marker=marker, label=schedule)
            rate = _fitted_rate(rms_errors)
            (fixed_rates if schedule == FIXED else vanishing_rates).append(rate)
            table.append(
                {
                    "family": name,
                    "radii": schedule,
                    "error at N = 1e8": _root_of_mean_with_error(squared_errors[-1]),
                    "fitted rate": marked(f"{rate:.3f}", schedule == FIXED or rate <= SLOWEST_RATE),
                    **study.count(*(estimates.status for estimates in by_size)),
                }
            )
        ax.set(title=name, xlabel="N")
    axes[0].set_ylabel("root mean square of w - w0")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return Finding(
        source=Source(paper=Paper.ROBUST_MLE, statement="Theorem 4.3"),
        title="consistency",
        claim="If rho and eps tend to 0 with eps >= p'rho, the robust estimate tends to the truth. No rate is given.",
        measured=f"{repeats:,} repeats at each N from 1e2 to 1e8, with the empirical nominal. The rate is the slope of "
        f"log error against log N from N = 1e4 on. The schedule {FIXED} breaks the theorem's conditions. A sample "
        "with no finite minimiser is left out of the errors.",
        verdict=Verdict.of(
            np.array(vanishing_rates) <= SLOWEST_RATE,
            summary=f"The error falls as N^{max(vanishing_rates):.2f} to N^{min(vanishing_rates):.2f}, and with fixed "
            f"radii at best as N^{min(fixed_rates):z.2f}. Each error is known to about {(2 * repeats) ** -0.5:.1%}.",
            rule=f"the error of one family, under one schedule that meets the conditions, falls at least as "
            f"N^{SLOWEST_RATE}",
        ),
        table=table,
        figure=study.save(figure, "consistency_rates"),
    )


def _root_of_mean_with_error(squares: np.ndarray) -> str:
    """Return the root of the mean as text, with its standard error by the delta method."""
    root = np.sqrt(squares.mean())
    error_of_mean = squares.std() / np.sqrt(len(squares))
    return f"{root:.3g} ± {error_of_mean / (2 * root):.1g}"


def _fitted_rate(rms_errors: np.ndarray) -> float:
    """Return the slope of log error against log N, over the larger sizes."""
    first = SIZES.index(_LEAST_SIZE_FOR_RATE)
    slope, _ = np.polyfit(np.log(SIZES[first:]), np.log(rms_errors[first:]), deg=1)
    return slope


def _bias(study: Study, results: _Results) -> Finding:
    table: Table = []
    misses = []
    limit = chance_limit(sum(np.size(population.w0) for population in POPULATIONS.values()))
    figure, axes = panels(len(POPULATIONS), sharey=True)
    for (name, population), ax in zip(POPULATIONS.items(), axes, strict=True):
        bias, covariance = dr.theory.asymptotics(*population, _RECOMMENDED_A)
        scaled_errors = {n: np.sqrt(n) * results[name, RECOMMENDED, n].errors for n in SIZES}
        labels = ["intercept", "slope"] if bias.ndim == 1 else ["intercept 1", "intercept 2", "slope 1", "slope 2"]
        for j, (label, predicted) in enumerate(zip(labels, np.ravel(bias), strict=True)):
            (line,) = ax.semilogx(SIZES, [scaled_errors[n][:, j].mean() for n in SIZES], MARKERS[j], label=label)
            ax.axhline(predicted, color=line.get_color(), linewidth=1)
            simulated = scaled_errors[_SIZE_FOR_BIAS][:, j]
            misses.append(simulated - float(predicted))
            table.append(
                {
                    "family": name,
                    "coefficient": label,
                    "predicted bias": round(float(predicted), 3),
                    "simulated": marked(with_error(simulated), _standard_errors(misses[-1]) <= limit),
                    "predicted sd": round(float(covariance[j, j]) ** 0.5, 3),
                    "simulated sd": round(simulated.std(), 3),
                }
            )
        ax.set(title=name, xlabel="N", ylim=(-10.5, 3.5))
        ax.legend(loc="lower right", ncols=2, fontsize="small", columnspacing=0.5, handletextpad=0.1)
    axes[0].set_ylabel("mean of √N (w - w0)")
    return Finding(
        source=Source(paper=Paper.OURS, statement="Limit law"),
        title="the bias of rho = a / N_c",
        claim="With the radii that the first paper recommends, √N (w - w0) keeps a bias, which theory.asymptotics "
        "predicts.",
        measured=f"The radii are {RECOMMENDED}. The table is at N = 1e6, with one standard error; in the figure, lines "
        "are the predicted limits.",
        verdict=Verdict.of(
            [_standard_errors(miss) <= limit for miss in misses],
            summary=f"The simulated bias less the predicted one is {with_error(max(misses, key=_standard_errors))} at "
            "worst.",
            rule=f"one coefficient's simulated bias is within {limit:.1f} standard errors of the prediction",
        ),
        table=table,
        figure=study.save(figure, "consistency_bias"),
    )


def _standard_errors(draws: np.ndarray) -> float:
    """Return how many standard errors the mean of these draws is from 0."""
    return abs(draws.mean()) / standard_error(draws)


def _coverage(study: Study, results: _Results) -> Finding:
    table: Table = []
    passes = []
    cases = len(POPULATIONS) * len(_SIZES_FOR_COVERAGE)
    figure, axes = panels(len(POPULATIONS), sharey=True)
    for name, ax in zip(POPULATIONS, axes, strict=True):
        covers = {n: results[name, RECOMMENDED, n].covers for n in SIZES}
        for kind, marker in zip(_INTERVALS, MARKERS, strict=False):
            ax.semilogx(SIZES, [covers[n][kind].mean() for n in SIZES], marker=marker, label=kind)
        mark_level(ax, _LEVEL)
        ax.set(title=name, xlabel="N")
        for n in _SIZES_FOR_COVERAGE:
            corrected = covers[n]["corrected"]
            passes.append(reaches_level(corrected.mean(), _LEVEL, len(corrected), cases))
            row: Row = {"family": name, "N": n, "usual": with_error(covers[n]["usual"])}
            table.append(row | {"corrected": marked(with_error(corrected), passes[-1])})
    axes[0].set_ylabel("coverage of the 95% interval")
    axes[0].legend()
    at_largest_n = [results[name, RECOMMENDED, max(_SIZES_FOR_COVERAGE)].covers for name in POPULATIONS]
    least = {kind: with_error(min((each[kind] for each in at_largest_n), key=np.mean)) for kind in _INTERVALS}
    return Finding(
        source=Source(paper=Paper.OURS, statement="Limit law"),
        title="Wald intervals around a robust fit",
        claim="A 95% Wald interval around the robust estimate covers the truth, once that bias is subtracted.",
        measured="Coverage of the true slope, with one standard error. The corrected interval subtracts the predicted "
        "bias, taken at the estimate. It is a large-sample interval: at N = 100 the estimate often sits on a kink.",
        verdict=Verdict.of(
            passes,
            summary=f"At N = 1e6 the least coverage is {least['corrected']}, and {least['usual']} without the "
            "correction.",
            rule=f"for one family and N, the coverage is at most {chance_limit(cases):.1f} standard errors below 0.95",
        ),
        table=table,
        figure=study.save(figure, "consistency_coverage"),
    )
