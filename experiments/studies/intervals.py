"""Test whether the estimators' 95% intervals cover the true slopes 95% of the time. Neither paper does this.

For seven kinds of data and two sample sizes:

1. Draw six slopes and a sample, many times over.
2. Compute our `conf_int` and `bootstrap` intervals, and the Wald interval of statsmodels.
3. Report the share of the slopes that each covers, and the width of ours over Wald's.
"""

from typing import NamedTuple

import numpy as np
import statsmodels.api as sm
from matplotlib.figure import Figure
from scipy.special import expit
from tqdm.auto import tqdm

from drmle_jax.estimators import RobustGLM
from experiments.common.figures import MARKERS, panels
from experiments.common.study import Finding, Row, Study, with_error

# The family that is fitted to each kind of data.
KINDS = {
    "Poisson": "poisson",
    "overdispersed counts": "poisson",
    "logistic": "bernoulli",
    "gamma": "gamma",
    "rates": "poisson",
    "proportions": "bernoulli",
    "clustered counts": "poisson",
}
_STATSMODELS_FAMILIES = {
    "poisson": sm.families.Poisson(),
    "bernoulli": sm.families.Binomial(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}

# Arbitrary: the sample sizes, the numbers of repeats and the seed.
SIZES = (50, 500)
REPEATS = 400
FULL_REPEATS = 2000
_SEED = 10
# Arbitrary: the true model has this intercept, and this many normal slopes of this standard deviation.
_INTERCEPT = 0.3
SLOPES = 6
_SLOPE_DEVIATION = 0.35
# Arbitrary: the gamma shape of a continuous response, and that of a cluster's effect.
_RESPONSE_SHAPE = 2
_CLUSTER_SHAPE = 3
# Arbitrary: the ranges of the trials behind a proportion and of the exposure behind a rate, and the unit of exposure.
_TRIALS_RANGE = (5, 40)
_EXPOSURE_RANGE = (50, 500)
_EXPOSURE_UNIT = 50
# Arbitrary: the rows in a cluster, which are fewer in a small sample.
_SMALL_SAMPLE_BELOW = 100
_SMALL_CLUSTER = 5
_LARGE_CLUSTER = 10
# Arbitrary: the intervals do not depend on the shrinkage, so a fixed ridge spares the tuning.
_RIDGE = 0.01


class _FitArguments(NamedTuple):
    """The arguments of `fit`."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None


class IntervalTrial(NamedTuple):
    """The share of the slopes that each method's intervals cover in one sample, and their mean widths."""

    conf_int_coverage: float
    bootstrap_coverage: float
    wald_coverage: float
    conf_int_width: float
    bootstrap_width: float
    wald_width: float


_Results = dict[tuple[str, int], list[IntervalTrial]]


def run(study: Study) -> None:
    repeats = FULL_REPEATS if study.full else REPEATS
    cases = [(kind, n) for kind in KINDS for n in SIZES]
    results: _Results = {}
    for kind, n in tqdm(cases, "intervals", leave=False):
        results[kind, n] = study.resumable(measure)(kind, n, repeats)
        study.count_flags(np.isfinite(results[kind, n]).all(axis=1))
    finding = Finding(
        title="The estimators' intervals",
        claim="Not in the paper: 95% intervals should cover the true slopes 95% of the time, and on clean data be "
        "about as narrow as Wald's.",
        measured=f"Coverage of {SLOPES} normal slopes over {repeats} repeats, with one standard error. Wald's interval "
        "is that of statsmodels, which takes the family's variance and independent rows for granted.",
        table=[_row(kind, n, trials) for (kind, n), trials in results.items()],
        figure=study.save(_plot(results), "intervals"),
    )
    study.findings.append(finding)


def measure(kind: str, n: int, repeats: int) -> list[IntervalTrial]:
    """Return the trials for one kind of data and sample size."""
    return [covered(kind, n, repeat) for repeat in range(repeats)]


def covered(kind: str, n: int, repeat: int, resamples: int = 400) -> IntervalTrial:
    """Draw one sample, and compare each method's intervals with its true slopes."""
    rng = np.random.default_rng([_SEED, n, repeat])
    slopes = _SLOPE_DEVIATION * rng.normal(size=SLOPES)
    x, y, weights, groups = _draw(kind, n, slopes, rng)

    model = RobustGLM(KINDS[kind], radius=0, l2=_RIDGE).fit(x, y, sample_weight=weights, groups=groups)
    conf_int = model.conf_int()
    bootstrap = model.bootstrap(x, y, sample_weight=weights, groups=groups, repeats=resamples)
    wald = sm.GLM(y, sm.add_constant(x), _STATSMODELS_FAMILIES[KINDS[kind]], var_weights=weights).fit().conf_int()

    conf_int_coverage, conf_int_width = _coverage_and_width(conf_int[["lower", "upper"]].to_numpy(), slopes)
    bootstrap_coverage, bootstrap_width = _coverage_and_width(bootstrap[["lower", "upper"]].to_numpy(), slopes)
    wald_coverage, wald_width = _coverage_and_width(np.asarray(wald), slopes)
    return IntervalTrial(
        conf_int_coverage=conf_int_coverage,
        bootstrap_coverage=bootstrap_coverage,
        wald_coverage=wald_coverage,
        conf_int_width=conf_int_width,
        bootstrap_width=bootstrap_width,
        wald_width=wald_width,
    )


def _draw(kind: str, n: int, slopes: np.ndarray, rng: np.random.Generator) -> _FitArguments:
    """Draw n rows of one of `KINDS`, with normal columns."""
    x = rng.normal(size=(n, SLOPES))
    cluster_size = _SMALL_CLUSTER if n < _SMALL_SAMPLE_BELOW else _LARGE_CLUSTER
    cluster = np.arange(n) // cluster_size
    if kind == "clustered counts":
        # The rows of a cluster share half of their columns with its first row.
        x[:, : SLOPES // 2] = x[cluster * cluster_size, : SLOPES // 2]
    eta = _INTERCEPT + x @ slopes
    mean = np.exp(eta)
    exposure = rng.uniform(*_EXPOSURE_RANGE, size=n)
    trials = rng.integers(*_TRIALS_RANGE, size=n)

    match kind:
        case "Poisson":
            return _FitArguments(x=x, y=rng.poisson(mean))
        case "overdispersed counts":
            return _FitArguments(x=x, y=rng.poisson(mean * rng.exponential(size=n)))
        case "logistic":
            return _FitArguments(x=x, y=rng.binomial(1, expit(eta)))
        case "gamma":
            return _FitArguments(x=x, y=rng.gamma(_RESPONSE_SHAPE, mean / _RESPONSE_SHAPE))
        case "rates":
            return _FitArguments(x=x, y=rng.poisson(exposure * mean / _EXPOSURE_UNIT) / exposure, weights=exposure)
        case "proportions":
            return _FitArguments(x=x, y=rng.binomial(trials, expit(eta)) / trials, weights=trials)
        case "clustered counts":
            effects = rng.gamma(_CLUSTER_SHAPE, 1 / _CLUSTER_SHAPE, size=n)
            return _FitArguments(x=x, y=rng.poisson(mean * effects[cluster]), groups=cluster)
        case _:
            raise KeyError(kind)


def _coverage_and_width(ends: np.ndarray, slopes: np.ndarray) -> tuple[float, float]:
    """Summarise the slopes' intervals. `ends` has a row for each coefficient, and the intercept's is first."""
    lower, upper = ends[1:].T
    return float(np.mean((lower <= slopes) & (slopes <= upper))), float(np.mean(upper - lower))


def _coverages(trials: list[IntervalTrial]) -> dict[str, list[float]]:
    return {
        "conf_int": [trial.conf_int_coverage for trial in trials],
        "bootstrap": [trial.bootstrap_coverage for trial in trials],
        "Wald": [trial.wald_coverage for trial in trials],
    }


def _row(kind: str, n: int, trials: list[IntervalTrial]) -> Row:
    wald_widths = np.array([trial.wald_width for trial in trials])
    conf_int_widths = np.array([trial.conf_int_width for trial in trials])
    bootstrap_widths = np.array([trial.bootstrap_width for trial in trials])
    return {
        "data": kind,
        "N": n,
        **{method: with_error(shares) for method, shares in _coverages(trials).items()},
        "conf_int width / Wald's": f"{np.mean(conf_int_widths / wald_widths):.2f}",
        "bootstrap width / Wald's": f"{np.mean(bootstrap_widths / wald_widths):.2f}",
    }


def _plot(results: _Results) -> Figure:
    figure, (ax,) = panels(height=4.6)
    by_case = [_coverages(trials) for trials in results.values()]
    for method, marker in zip(by_case[0], MARKERS, strict=False):
        ax.plot([np.mean(coverages[method]) for coverages in by_case], range(len(results)), marker, label=method)
    ax.axvline(0.95, color="black", linewidth=1)
    ax.set_yticks(range(len(results)), [f"{kind}, N = {n}" for kind, n in results])
    ax.set(xlabel="coverage of 95% intervals", ylim=(len(results), -1))
    figure.legend(loc="outside upper center", ncols=3)
    return figure
