"""Coverage and width of location intervals under attack, and one example on real measurements."""

from typing import Any

import numpy as np
import statsmodels.datasets.stackloss as stackloss
from scipy import stats
from sklearn.datasets import load_iris
from statsmodels.robust import mad, norms
from tqdm.auto import tqdm

from drmle_jax import kltv
from experiments.common.study import COLOURS, MARKERS, Finding, Study, panels

ATTACKS = ("clean", "far", "tail", "replace", "inlier")
SETTINGS = ((200, 0.1), (1000, 0.1), (200, 0.2), (1000, 0.2))
METHODS = ("default", "Huber", "sign", "Huber with MAD", "t")
RUNS, FAR, LEVEL = 2000, 50.0, 0.95


def corrupt(attack: str, rng: np.random.Generator, runs: int, n: int, eps: float) -> np.ndarray:
    """Standard normal samples, shape (runs, n), after one of the attacks."""
    data = rng.normal(size=(runs, n))
    if attack == "far":
        data[rng.random(data.shape) < eps] = FAR
    elif attack == "tail":
        data[data < stats.norm.ppf(eps)] = FAR
    elif attack == "replace":
        data.sort(axis=1)
        data[:, : round(n * eps)] = FAR
    elif attack == "inlier":
        h, _ = kltv.huber_threshold(kltv.huber_radius(n, eps, 1 - LEVEL), eps)
        data[data < stats.norm.ppf(eps)] = stats.norm.ppf(0.5 + eps) + 2 * h
    return data


def intervals(data: np.ndarray, eps: float, scale: float) -> dict[str, tuple[Any, Any]]:
    """Each method's (lower, upper) for data of shape (runs, n). The first two are told the scale."""
    n = data.shape[1]
    ours = {name: kltv.location_interval(data, eps, LEVEL, scale, method=name.lower()) for name in METHODS[:3]}
    radius, spread = kltv.huber_radius(n, eps, 1 - LEVEL), np.asarray(mad(data, axis=1))
    score = norms.HuberT(float(kltv.huber_threshold(radius, eps)[0]))
    centre = norms.estimate_location(data.T, spread, score, maxiter=1000, tol=1e-4)
    return {name: (found.lower, found.upper) for name, found in ours.items()} | {
        "Huber with MAD": (centre - radius * spread, centre + radius * spread),
        "t": tuple(stats.t.interval(LEVEL, n - 1, data.mean(axis=1), stats.sem(data, axis=1))),
    }


def measure(n: int, eps: float, attack: str) -> dict[str, tuple[float, float]]:
    """Each method's coverage, and its mean width over the runs in which it is not empty."""
    found = intervals(corrupt(attack, np.random.default_rng([n, ATTACKS.index(attack)]), RUNS, n, eps), eps, 1.0)
    return {name: (np.mean((low <= 0) & (high >= 0)), np.nanmean(high - low)) for name, (low, high) in found.items()}


def run(study: Study) -> None:
    runs = [(n, eps, attack) for n, eps in SETTINGS for attack in ATTACKS]
    results = {at: study.resumable(measure)(*at) for at in tqdm(runs, "attacks", leave=False)}
    figure, axes = panels(2, height=3.8)
    for k, name in enumerate(METHODS):
        for ax, values in zip(
            axes, np.transpose([results[1000, 0.2, attack][name] for attack in ATTACKS]), strict=True
        ):
            ax.plot(np.arange(len(ATTACKS)) + 0.13 * (k - 2), values, MARKERS[k], label=name)
            ax.set_xticks(range(len(ATTACKS)), ATTACKS)
            ax.set(xlabel="attack, at n = 1000 and eps = 0.2")
    axes[0].axhline(LEVEL, color="black", linestyle="--", linewidth=1)
    axes[0].set_ylabel("coverage")
    axes[1].set(ylabel="mean width", ylim=(0, None))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    least = {name: min(result[name][0] for result in results.values()) for name in METHODS}
    ratios = {at: result["default"][1] / result["Huber"][1] for at, result in results.items()}
    study.findings.append(
        Finding(
            "KL-TV intervals under attack",
            "The KL-TV set covers the truth when a fraction eps is corrupted, and at the same rate it is the smallest "
            "set that does. The guarantee is asymptotic.",
            f"Coverage / mean width of 95% intervals, over {RUNS:,} runs each (standard error at most 0.011). Far: "
            f"each point goes to {FAR:g} with chance eps. Tail: the points below the eps-quantile do. Replace: the "
            "lowest n eps do. Inlier: the points below that quantile go just past Huber's clipping point. The "
            "least coverage is "
            + ", ".join(f"{value:.3f} ({name})" for name, value in least.items())
            + f". At finite n the default can lose: its width is {min(ratios.values()):.2f} to "
            f"{max(ratios.values()):.2f} times Huber's.",
            [
                {"n": n, "eps": eps, "attack": attack}
                | {name: "{:.3f} / {:.3f}".format(*result[name]) for name in METHODS}
                for (n, eps, attack), result in results.items()
            ],
            study.save(figure, "corruption"),
        )
    )
    study.findings.append(_real_measurements(study))


def _real_measurements(study: Study) -> Finding:
    iris: Any = load_iris()
    plant: Any = stackloss.load_pandas().data
    own, other = iris.data[iris.target == 1, 2], iris.data[iris.target == 0, 2]
    samples = {
        "versicolor petals, cm": own,
        "with 5 setosa mixed in": np.append(own[5:], other[:5]),
        "stack loss": plant["STACKLOSS"].to_numpy(float),
    }
    table, (figure, axes) = [], panels(3, height=2.8)
    for (name, data), ax in zip(samples.items(), axes, strict=True):
        found = kltv.location_interval(data, 0.1)
        t = stats.t.interval(LEVEL, len(data) - 1, data.mean(), stats.sem(data))
        ax.hist(data, 14, color="0.75")
        for k, (label, ends) in enumerate({"sign interval": (found.lower, found.upper), "t interval": t}.items()):
            ax.plot(ends, [-0.8 * (k + 1)] * 2, marker=MARKERS[k], color=COLOURS[k], label=label)
        ax.set(xlabel=name, ylabel="count", yticks=range(0, 13, 4))
        table.append(
            {
                "data": name,
                "n": len(data),
                "eps = 0.1, unknown scale": f"[{found.lower:g}, {found.upper:g}]",
                "t": "[{:.2f}, {:.2f}]".format(*t),
            }
        )
    axes[1].legend(loc="upper left")
    return Finding(
        "Real measurements",
        "The paper has no example on real data.",
        f"Anderson's 50 petal lengths of Iris versicolor have mean {own.mean():.2f} cm. Replacing five by another "
        "species' drags the t interval off that mean, which the robust interval keeps. Brownlee's stack loss has a "
        "few high readings of its own. The robust interval is for the median, and is the wider on clean data.",
        table,
        study.save(figure, "corruption_example"),
    )
