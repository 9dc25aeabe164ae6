"""Test whether the estimators' 95% intervals cover the true slopes 95% of the time. Neither paper does this.

For each of eleven kinds of data, at one or two sample sizes:

1. Draw up to six slopes and a sample, many times over.
2. Compute our `conf_int` and `bootstrap` intervals, and two of statsmodels: Wald's, which is its default, and the one
   that an expert would ask it for.
3. Report the share of the slopes that each covers, and our standard error over the expert's.
"""

from typing import NamedTuple

import numpy as np
import statsmodels.api as sm
from matplotlib.figure import Figure
from scipy.special import expit
from tqdm.auto import tqdm

from drmle_jax.estimators import RobustGLM
from experiments.common.figures import MARKERS, panels
from experiments.common.study import Finding, Row, Study, ratio_draws, standard_error, with_error
from experiments.common.verdicts import Paper, Source, Verdict, chance_limit, marked


class Kind(NamedTuple):
    """The family that is fitted to a kind of data, the errors of statsmodels that suit it, and its sample sizes."""

    family: str
    expert_errors: str
    sizes: tuple[int, ...] = (50, 500)
    weights_are: str | None = None


# Arbitrary: the kinds of data and their sizes.
KINDS = {
    "Poisson": Kind("poisson", "model"),
    "overdispersed counts": Kind("poisson", "HC0"),
    "logistic": Kind("bernoulli", "model"),
    "gamma": Kind("gamma", "model"),
    "rates": Kind("poisson", "model"),
    "proportions": Kind("bernoulli", "model"),
    "clustered counts": Kind("poisson", "clustered"),
    "equal rows, curved effect": Kind("bernoulli", "HC0", sizes=(500, 8000)),
    "overdispersed proportions": Kind("bernoulli", "HC0", sizes=(60, 500)),
    "whole survey weights": Kind("bernoulli", "HC0", sizes=(500,), weights_are="survey"),
    "table of overdispersed counts": Kind("poisson", "Pearson", sizes=(10,)),
}
_STATSMODELS_FAMILIES = {
    "poisson": sm.families.Poisson(),
    "bernoulli": sm.families.Binomial(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}

# Arbitrary: the numbers of repeats and of bootstrap resamples, and the seed.
REPEATS = 400
FULL_REPEATS = 2000
_RESAMPLES = 200
_SEED = 10
# Derived: the level of `conf_int` by default.
_LEVEL = 0.95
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
# Arbitrary: the ages in a trial are whole years in this range, and the log odds fall by this much towards its ends.
_AGE_RANGE = (20, 80)
_FALL_WITH_AGE = 2
# Arbitrary: the sum of the two parameters of the beta law of a row's own probability.
_BETA_CONCENTRATION = 5
# Arbitrary: the range of the number of people for whom a respondent stands.
_SURVEY_WEIGHT_RANGE = (2000, 20000)
# Arbitrary: the small table has this exposure in each row, and counts with this many times Poisson's variance.
_TABLE_EXPOSURE = 50
_TABLE_DISPERSION = 3
# Arbitrary: the intervals do not depend on the shrinkage, so a fixed ridge spares the tuning.
_RIDGE = 0.01


class _Draw(NamedTuple):
    """The arguments of `fit`, and the true values of the first few slopes, which are those that count."""

    x: np.ndarray
    y: np.ndarray
    slopes: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None


class IntervalTrial(NamedTuple):
    """The share of the slopes that each method's intervals cover in one sample, and their mean errors and widths."""

    conf_int_coverage: float
    bootstrap_coverage: float
    wald_coverage: float
    expert_coverage: float
    conf_int_error: float
    expert_error: float
    conf_int_width: float
    wald_width: float


_Results = dict[tuple[str, int], list[IntervalTrial]]


def run(study: Study) -> None:
    repeats = FULL_REPEATS if study.full else REPEATS
    cases = [(kind, n) for kind in KINDS for n in KINDS[kind].sizes]
    results: _Results = {}
    for kind, n in tqdm(cases, "intervals", leave=False):
        results[kind, n] = study.resumable(measure)(kind, n, repeats)
        study.count_flags(np.isfinite(results[kind, n]).all(axis=1))
    coverages = [np.array(_coverages(trials)["conf_int"]) for trials in results.values()]
    least, *_, greatest = sorted(coverages, key=np.mean)
    limit = chance_limit(len(cases))
    passes = [shares.mean() >= _LEVEL - limit * standard_error(shares) for shares in coverages]
    table = [_row(kind, n, trials) for (kind, n), trials in results.items()]
    for row, case_passes in zip(table, passes, strict=True):
        row["conf_int"] = marked(str(row["conf_int"]), case_passes)
    finding = Finding(
        source=Source(paper=Paper.OURS, statement="Estimators"),
        title="their intervals",
        claim="The 95% intervals of conf_int cover the true slopes 95% of the time.",
        measured=f"Coverage of up to {SLOPES} normal slopes over {repeats} repeats, with one standard error. Wald's "
        "interval is that of statsmodels, which takes the family's variance and independent trials for granted. The "
        "expert's is the one that it offers for that kind of data.",
        verdict=Verdict.of(
            passes,
            summary=f"They cover {with_error(least)} to {with_error(greatest)}.",
            rule=f"for one kind of data and N, the coverage is at most {limit:.1f} standard errors below {_LEVEL}",
        ),
        table=table,
        figure=study.save(_plot(results), "intervals"),
    )
    study.findings.append(finding)


def measure(kind: str, n: int, repeats: int) -> list[IntervalTrial]:
    """Return the trials for one kind of data and sample size."""
    return [covered(kind, n, repeat) for repeat in range(repeats)]


def covered(kind: str, n: int, repeat: int, resamples: int = _RESAMPLES) -> IntervalTrial:
    """Draw one sample, and compare each method's intervals with its true slopes."""
    rng = np.random.default_rng([_SEED, n, repeat])
    draw = _draw(kind, n, _SLOPE_DEVIATION * rng.normal(size=SLOPES), rng)
    counted = slice(1, 1 + len(draw.slopes))

    def coverage(ends: np.ndarray) -> float:
        lower, upper = ends[counted].T
        return float(np.mean((lower <= draw.slopes) & (draw.slopes <= upper)))

    def width(ends: np.ndarray) -> float:
        return float(np.mean(np.ptp(ends[counted], axis=1)))

    model = RobustGLM(KINDS[kind].family, radius=0, l2=_RIDGE, weights_are=KINDS[kind].weights_are)
    model.fit(draw.x, draw.y, sample_weight=draw.weights, groups=draw.groups)
    conf_int = model.conf_int()
    ends = conf_int[["lower", "upper"]].to_numpy()
    bootstrap = model.bootstrap(draw.x, draw.y, sample_weight=draw.weights, groups=draw.groups, repeats=resamples)
    peer = _statsmodels_intervals(KINDS[kind], draw)
    return IntervalTrial(
        conf_int_coverage=coverage(ends),
        bootstrap_coverage=coverage(bootstrap[["lower", "upper"]].to_numpy()),
        wald_coverage=coverage(peer.wald_ends),
        expert_coverage=coverage(peer.expert_ends),
        conf_int_error=float(conf_int["std_error"].to_numpy()[counted].mean()),
        expert_error=float(peer.expert_errors[counted].mean()),
        conf_int_width=width(ends),
        wald_width=width(peer.wald_ends),
    )


class _PeerIntervals(NamedTuple):
    """The ends (1 + d, 2) of statsmodels' default intervals and of the expert's, and the latter's standard errors."""

    wald_ends: np.ndarray
    expert_ends: np.ndarray
    expert_errors: np.ndarray


def _statsmodels_intervals(kind: Kind, draw: _Draw) -> _PeerIntervals:
    glm = sm.GLM(draw.y, sm.add_constant(draw.x), _STATSMODELS_FAMILIES[kind.family], var_weights=draw.weights)
    wald = glm.fit()
    wald_ends = wald.conf_int()
    match kind.expert_errors:
        case "model":
            expert = wald
        case "Pearson":
            expert = glm.fit(scale="X2", use_t=True)
        case "clustered":
            expert = glm.fit(cov_type="cluster", cov_kwds={"groups": draw.groups}, use_t=True)
        case _:
            expert = glm.fit(cov_type=kind.expert_errors)
    return _PeerIntervals(wald_ends=wald_ends, expert_ends=expert.conf_int(), expert_errors=expert.bse)


def _draw(kind: str, n: int, slopes: np.ndarray, rng: np.random.Generator) -> _Draw:
    """Draw n rows of one of `KINDS`."""
    match kind:
        case "equal rows, curved effect":
            return _draw_trial(n, rng)
        case "overdispersed proportions":
            return _draw_litters(n, slopes[:3], rng)
        case "table of overdispersed counts":
            return _draw_table(n, slopes[: n // 2], rng)
        case _:
            return _draw_with_normal_columns(kind, n, slopes, rng)


def _draw_trial(n: int, rng: np.random.Generator) -> _Draw:
    """Draw an arm and an age. The arm has no effect, and by symmetry the best straight line in age has no slope."""
    youngest, oldest = _AGE_RANGE
    age = rng.integers(youngest, oldest, size=n, endpoint=True)
    from_middle = (2 * age - youngest - oldest) / (oldest - youngest)
    y = rng.binomial(1, expit(_INTERCEPT - _FALL_WITH_AGE * from_middle**2))
    return _Draw(x=np.column_stack([rng.integers(2, size=n), from_middle]), y=y, slopes=np.zeros(2))


def _draw_litters(n: int, slopes: np.ndarray, rng: np.random.Generator) -> _Draw:
    """Draw proportions in the few cells of binary columns. Each row has a probability of its own."""
    x = rng.integers(2, size=(n, len(slopes)))
    mean = expit(_INTERCEPT + x @ slopes)
    trials = rng.integers(*_TRIALS_RANGE, size=n)
    probability = rng.beta(_BETA_CONCENTRATION * mean, _BETA_CONCENTRATION * (1 - mean))
    return _Draw(x=x, y=rng.binomial(trials, probability) / trials, slopes=slopes, weights=trials)


def _draw_table(n: int, slopes: np.ndarray, rng: np.random.Generator) -> _Draw:
    """Draw a count for each pair of a level of two and a level of n / 2."""
    levels = n // 2
    x = np.column_stack([np.arange(n) // levels, np.tile(np.eye(levels)[:, 1:], (2, 1))])
    mean = _TABLE_EXPOSURE * np.exp(_INTERCEPT + x @ slopes)
    excess = _TABLE_DISPERSION - 1
    return _Draw(x=x, y=rng.poisson(rng.gamma(mean / excess, excess)), slopes=slopes)


def _draw_with_normal_columns(kind: str, n: int, slopes: np.ndarray, rng: np.random.Generator) -> _Draw:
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
            return _Draw(x=x, slopes=slopes, y=rng.poisson(mean))
        case "overdispersed counts":
            return _Draw(x=x, slopes=slopes, y=rng.poisson(mean * rng.exponential(size=n)))
        case "logistic":
            return _Draw(x=x, slopes=slopes, y=rng.binomial(1, expit(eta)))
        case "gamma":
            return _Draw(x=x, slopes=slopes, y=rng.gamma(_RESPONSE_SHAPE, mean / _RESPONSE_SHAPE))
        case "rates":
            return _Draw(
                x=x, slopes=slopes, y=rng.poisson(exposure * mean / _EXPOSURE_UNIT) / exposure, weights=exposure
            )
        case "proportions":
            return _Draw(x=x, slopes=slopes, y=rng.binomial(trials, expit(eta)) / trials, weights=trials)
        case "clustered counts":
            effects = rng.gamma(_CLUSTER_SHAPE, 1 / _CLUSTER_SHAPE, size=n)
            return _Draw(x=x, slopes=slopes, y=rng.poisson(mean * effects[cluster]), groups=cluster)
        case "whole survey weights":
            weights = rng.integers(*_SURVEY_WEIGHT_RANGE, size=n)
            return _Draw(x=x, slopes=slopes, y=rng.binomial(1, expit(eta)), weights=weights)
        case _:
            raise KeyError(kind)


def _coverages(trials: list[IntervalTrial]) -> dict[str, list[float]]:
    return {
        "conf_int": [trial.conf_int_coverage for trial in trials],
        "bootstrap": [trial.bootstrap_coverage for trial in trials],
        "Wald": [trial.wald_coverage for trial in trials],
        "expert": [trial.expert_coverage for trial in trials],
    }


def _row(kind: str, n: int, trials: list[IntervalTrial]) -> Row:
    errors = ratio_draws([trial.conf_int_error for trial in trials], [trial.expert_error for trial in trials])
    widths = [trial.conf_int_width / trial.wald_width for trial in trials]
    return {
        "data": kind,
        "N": n,
        **{method: with_error(shares) for method, shares in _coverages(trials).items()},
        "expert's errors": KINDS[kind].expert_errors,
        "our error / expert's": f"{errors.mean():.2f}",
        "our width / Wald's": f"{np.mean(widths):.2f}",
    }


def _plot(results: _Results) -> Figure:
    figure, (ax,) = panels(height=6.4)
    by_case = [_coverages(trials) for trials in results.values()]
    for method, marker in zip(by_case[0], MARKERS, strict=False):
        ax.plot([np.mean(coverages[method]) for coverages in by_case], range(len(results)), marker, label=method)
    ax.axvline(_LEVEL, color="black", linewidth=1)
    ax.set_yticks(range(len(results)), [f"{kind}, N = {n}" for kind, n in results])
    ax.set(xlabel="coverage of 95% intervals", ylim=(len(results), -1))
    figure.legend(loc="outside upper center", ncols=4)
    return figure
