"""Test the second paper's claim that the KL-TV set covers a location under corruption, and is the smallest that does.

1. Draw standard normal samples, and corrupt a fraction eps of each by one of four attacks, or leave it clean.
2. Compute our three 95% intervals, Huber's with a MAD scale, and Student's. Report their coverage and mean width.
3. As an example, compare our interval with Student's on real measurements.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.datasets.stackloss as stackloss
from matplotlib.figure import Figure
from scipy import stats
from sklearn.datasets import load_iris
from statsmodels.robust import mad, norms
from tqdm.auto import tqdm

from drmle_jax import kltv
from experiments.common.figures import COLOURS, MARKERS, mark_level, panels
from experiments.common.study import Finding, Row, Study, Table
from experiments.common.verdicts import Paper, Source, Verdict, chance_limit, coverage_error, marked, reaches_level

ATTACKS = ("clean", "far", "tail", "replace", "inlier")
_OUR_METHODS = ("default", "Huber", "sign")
METHODS = (*_OUR_METHODS, "Huber with MAD", "t")
# Arbitrary: the pairs of n and eps, and the pair that the figure shows.
SETTINGS = ((200, 0.1), (1000, 0.1), (200, 0.2), (1000, 0.2))
_PLOTTED_SETTING = (1000, 0.2)
# Arbitrary: the number of samples, the value to which bad points are sent, and the intervals' level.
RUNS = 2000
FAR = 50.0
LEVEL = 0.95
# Arbitrary: when statsmodels stops its iteration for Huber's estimate.
_HUBER_STEPS = 1000
_HUBER_TOLERANCE = 1e-4
# Arbitrary: the real samples' eps, and the number of the 50 petals that are replaced, which is that share.
_EXAMPLE_EPS = 0.1
_REPLACED_PETALS = 5
# Derived: the codes and the column in scikit-learn's iris data.
_SETOSA = 0
_VERSICOLOR = 1
_PETAL_LENGTH = 2


class _Ends(NamedTuple):
    """The ends of an interval, or of one for each run. Both are NaN if it is empty."""

    lower: np.ndarray
    upper: np.ndarray


class Performance(NamedTuple):
    """A method's coverage, and its mean width over the runs in which its interval is not empty."""

    coverage: float
    width: float


_Results = dict[tuple[int, float, str], dict[str, Performance]]


def run(study: Study) -> None:
    cases = [(n, eps, attack) for n, eps in SETTINGS for attack in ATTACKS]
    results: _Results = {}
    for n, eps, attack in tqdm(cases, "attacks", leave=False):
        results[n, eps, attack] = study.resumable(measure)(n, eps, attack)
    study.findings += [_under_attack(study, results), _widths(results), _real_measurements(study)]


def measure(n: int, eps: float, attack: str) -> dict[str, Performance]:
    """Return each method's performance on `RUNS` attacked samples, whose true mean is 0."""
    rng = np.random.default_rng([n, ATTACKS.index(attack)])
    data = corrupt(attack, rng, RUNS, n, eps)
    return {
        method: Performance(
            coverage=float(np.mean((lower <= 0) & (upper >= 0))), width=float(np.nanmean(upper - lower))
        )
        for method, (lower, upper) in _intervals(data, eps).items()
    }


def corrupt(attack: str, rng: np.random.Generator, runs: int, n: int, eps: float) -> np.ndarray:
    """Return standard normal samples, shape (runs, n), after one of `ATTACKS`."""
    data = rng.normal(size=(runs, n))
    if attack == "far":
        data[rng.random(data.shape) < eps] = FAR
    elif attack == "tail":
        data[data < stats.norm.ppf(eps)] = FAR
    elif attack == "replace":
        data.sort(axis=1)
        data[:, : round(n * eps)] = FAR
    elif attack == "inlier":
        # The lower tail goes just past the point at which Huber's score is clipped.
        h, _ = kltv.huber_threshold(kltv.huber_radius(n, eps, 1 - LEVEL), eps)
        data[data < stats.norm.ppf(eps)] = stats.norm.ppf(0.5 + eps) + 2 * h
    return data


def _intervals(data: np.ndarray, eps: float) -> dict[str, _Ends]:
    """Return each method's intervals for data of shape (runs, n). Only the first two methods use the true scale."""
    intervals = {}
    for method in _OUR_METHODS:
        found = kltv.location_interval(data, eps, LEVEL, scale=1.0, method=method.lower())
        intervals[method] = _Ends(lower=np.asarray(found.lower), upper=np.asarray(found.upper))
    intervals["Huber with MAD"] = _huber_with_mad(data, eps)
    intervals["t"] = _t_interval(data)
    return intervals


def _huber_with_mad(data: np.ndarray, eps: float) -> _Ends:
    """Return Huber's interval with the median absolute deviation in place of the true scale."""
    radius = kltv.huber_radius(data.shape[1], eps, 1 - LEVEL)
    h, _ = kltv.huber_threshold(radius, eps)
    scale = np.asarray(mad(data, axis=1))
    centre = norms.estimate_location(data.T, scale, norms.HuberT(float(h)), maxiter=_HUBER_STEPS, tol=_HUBER_TOLERANCE)
    half_width = float(radius) * scale
    return _Ends(lower=centre - half_width, upper=centre + half_width)


def _t_interval(data: np.ndarray) -> _Ends:
    """Return Student's interval for the mean along the last axis."""
    n = data.shape[-1]
    lower, upper = stats.t.interval(LEVEL, df=n - 1, loc=data.mean(axis=-1), scale=stats.sem(data, axis=-1))
    return _Ends(lower=lower, upper=upper)


def _under_attack(study: Study, results: _Results) -> Finding:
    table: Table = []
    for (n, eps, attack), by_method in results.items():
        row: Row = {"n": n, "eps": eps, "attack": attack}
        for method, (coverage, width) in by_method.items():
            row[method] = marked(f"{coverage:.3f} / {width:.3f}", reaches_level(coverage, LEVEL, RUNS, len(results)))
        table.append(row)

    coverages = [by_method["default"].coverage for by_method in results.values()]
    least = min(coverages)
    return Finding(
        source=Source(paper=Paper.KL_TV, statement="Theorem 2.8, at finite n"),
        title="coverage under attack",
        claim="The KL-TV set covers the truth when a fraction eps is corrupted. The theorem is asymptotic, and our "
        "default interval takes a rate that is valid at finite n.",
        measured=f"Coverage / mean width of 95% intervals, over {RUNS:,} runs each (standard error at most 0.011). "
        f"Far: each point goes to {FAR:g} with chance eps. Tail: the points below the eps-quantile do. Replace: the "
        "lowest n eps do. Inlier: the points below that quantile go just past Huber's clipping point. Only the default "
        "is judged, but any interval that covers too little is marked.",
        verdict=Verdict.of(
            [reaches_level(coverage, LEVEL, RUNS, len(results)) for coverage in coverages],
            summary=f"The least coverage of the 95% interval is {least:.3f} ± {coverage_error(least, RUNS):.3f}.",
            rule=f"under one attack, at one n and eps, the coverage is at most {chance_limit(len(results)):.1f} "
            f"standard errors below {LEVEL}",
        ),
        table=table,
        figure=study.save(_plot_attacks(results), "corruption"),
    )


def _widths(results: _Results) -> Finding:
    ratios = {case: by_method["default"].width / by_method["Huber"].width for case, by_method in results.items()}
    table: Table = []
    for n, eps in SETTINGS:
        by_attack = {attack: ratios[n, eps, attack] for attack in ATTACKS}
        row: Row = {"n": n, "eps": eps}
        table.append(row | {attack: marked(f"{ratio:.3f}", ratio <= 1) for attack, ratio in by_attack.items()})
    values = np.array(list(ratios.values()))
    return Finding(
        source=Source(paper=Paper.KL_TV, statement="Theorem 2.7, at finite n"),
        title="width beside Huber's interval",
        claim="No set that covers at the same rate is smaller, so neither is Huber's interval. The theorem is "
        "asymptotic.",
        measured=f"The mean width of our default 95% interval over that of Huber's, in {RUNS:,} runs under each attack "
        "of the next section. At finite n the default pays for its validity with a larger rate, so it can lose.",
        verdict=Verdict.of(
            values <= 1,
            summary=f"Its width is {values.min():.2f} to {values.max():.2f} times Huber's, and {np.median(values):.2f} "
            f"at the median, each a mean of {RUNS:,} runs.",
            rule="under one attack, at one n and eps, that ratio is at most 1",
        ),
        table=table,
    )


def _plot_attacks(results: _Results) -> Figure:
    n, eps = _PLOTTED_SETTING
    figure, (left, right) = panels(2, height=3.8)
    for k, method in enumerate(METHODS):
        by_attack = [results[n, eps, attack][method] for attack in ATTACKS]
        positions = np.arange(len(ATTACKS)) + 0.13 * (k - len(METHODS) // 2)
        left.plot(positions, [each.coverage for each in by_attack], MARKERS[k], label=method)
        right.plot(positions, [each.width for each in by_attack], MARKERS[k], label=method)
    for ax in (left, right):
        ax.set_xticks(range(len(ATTACKS)), ATTACKS)
        ax.set(xlabel=f"attack, at n = {n} and eps = {eps}")
    mark_level(left, LEVEL)
    left.set_ylabel("coverage")
    right.set(ylabel="mean width", ylim=(0, None))
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=len(METHODS))
    return figure


def _real_measurements(study: Study) -> Finding:
    measurements, species = map(np.asarray, load_iris(return_X_y=True))
    versicolor = measurements[species == _VERSICOLOR, _PETAL_LENGTH]
    setosa = measurements[species == _SETOSA, _PETAL_LENGTH]
    mixed = np.append(versicolor[_REPLACED_PETALS:], setosa[:_REPLACED_PETALS])
    stack_loss = pd.DataFrame(stackloss.load_pandas().data)["STACKLOSS"].to_numpy(float)
    samples = {
        "versicolor petals, cm": versicolor,
        f"with {_REPLACED_PETALS} setosa mixed in": mixed,
        "stack loss": stack_loss,
    }

    table: Table = []
    holds_clean_mean = {}
    robust_column = f"eps = {_EXAMPLE_EPS}, unknown scale"
    figure, axes = panels(len(samples), height=2.8)
    for (name, data), ax in zip(samples.items(), axes, strict=True):
        sign = kltv.location_interval(data, _EXAMPLE_EPS)
        t = _t_interval(data)
        holds_clean_mean[name] = sign.lower <= versicolor.mean() <= sign.upper
        ax.hist(data, bins=14, color="0.75")
        for k, (label, interval) in enumerate({"sign interval": sign, "t interval": t}.items()):
            height = -0.8 * (k + 1)
            ends = np.array([interval.lower, interval.upper])
            ax.plot(ends, [height, height], marker=MARKERS[k], color=COLOURS[k], label=label)
        ax.set(xlabel=name, ylabel="count", yticks=range(0, 13, 4))
        table.append(
            {
                "data": name,
                "n": len(data),
                robust_column: f"[{sign.lower:g}, {sign.upper:g}]",
                "t": f"[{t.lower:.2f}, {t.upper:.2f}]",
            }
        )
    axes[1].legend(loc="upper left")
    clean_name, mixed_name, _ = samples
    _, mixed_row, _ = table
    return Finding(
        source=Source(paper=Paper.OURS, statement="Real measurements"),
        title="petal lengths",
        claim="The robust interval keeps the mean of a real sample when a tenth of it is replaced.",
        measured="Five of Anderson's 50 petal lengths of Iris versicolor are replaced by another species'. Brownlee's "
        "stack loss has a few high readings of its own, and is not judged. The robust interval is for the median, and "
        "is the wider on clean data.",
        verdict=Verdict.of(
            [holds_clean_mean[clean_name], holds_clean_mean[mixed_name]],
            summary=f"The clean mean is {versicolor.mean():.2f} cm. After the replacement the interval is "
            f"{mixed_row[robust_column]}, and Student's is {mixed_row['t']}.",
            rule="the interval from one sample, the clean or the mixed, holds the clean mean",
        ),
        table=table,
        figure=study.save(figure, "corruption_example"),
    )
