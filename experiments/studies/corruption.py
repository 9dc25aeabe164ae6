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
    study.findings += [_under_attack(study, results), _real_measurements(study)]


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
            row[method] = f"{coverage:.3f} / {width:.3f}"
        table.append(row)

    least_coverages = []
    for method in METHODS:
        least = min(by_method[method].coverage for by_method in results.values())
        least_coverages.append(f"{least:.3f} ({method})")
    width_ratios = [by_method["default"].width / by_method["Huber"].width for by_method in results.values()]
    return Finding(
        title="KL-TV intervals under attack",
        claim="The KL-TV set covers the truth when a fraction eps is corrupted, and at the same rate it is the "
        "smallest set that does. The guarantee is asymptotic.",
        measured=f"Coverage / mean width of 95% intervals, over {RUNS:,} runs each (standard error at most 0.011). "
        f"Far: each point goes to {FAR:g} with chance eps. Tail: the points below the eps-quantile do. Replace: the "
        "lowest n eps do. Inlier: the points below that quantile go just past Huber's clipping point. The least "
        f"coverage is {', '.join(least_coverages)}. At finite n the default can lose: its width is "
        f"{min(width_ratios):.2f} to {max(width_ratios):.2f} times Huber's.",
        table=table,
        figure=study.save(_plot_attacks(results), "corruption"),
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
    figure, axes = panels(len(samples), height=2.8)
    for (name, data), ax in zip(samples.items(), axes, strict=True):
        sign = kltv.location_interval(data, _EXAMPLE_EPS)
        t = _t_interval(data)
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
                f"eps = {_EXAMPLE_EPS}, unknown scale": f"[{sign.lower:g}, {sign.upper:g}]",
                "t": f"[{t.lower:.2f}, {t.upper:.2f}]",
            }
        )
    axes[1].legend(loc="upper left")
    return Finding(
        title="Real measurements",
        claim="The paper has no example on real data.",
        measured=f"Anderson's 50 petal lengths of Iris versicolor have mean {versicolor.mean():.2f} cm. Replacing five "
        "by another species' drags the t interval off that mean, which the robust interval keeps. Brownlee's stack "
        "loss has a few high readings of its own. The robust interval is for the median, and is the wider on clean "
        "data.",
        table=table,
        figure=study.save(figure, "corruption_example"),
    )
