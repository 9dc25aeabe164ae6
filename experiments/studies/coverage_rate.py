"""Test Theorem 2.8 of the second paper: the chance that the KL-TV set misses the truth falls at least as exp(-r n).

The set misses the truth when the resolution there is above r. That chance is found at growing n in two ways:

1. by simulation, for the smoothed set on normal samples under two attacks; and
2. exactly, for a corrupted coin, which needs no smoothing.
"""

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from scipy import special, stats

from drmle_jax import kltv
from experiments.common.figures import MARKERS, panels
from experiments.common.study import Finding, Study, Table
from experiments.common.verdicts import Paper, Source, Verdict

# Arbitrary: the corrupted fraction, the rate r, the smoothing, and the value to which bad points are sent.
EPS = 0.1
RATE = 0.01
DELTA = 0.05
FAR = 50.0
# Arbitrary: the sample sizes, the numbers of repeats and the seed.
NORMAL_SIZES = (10, 20, 40, 80, 160, 240)
COIN_SIZES = (10, 40, 160, 320, 640, 1280)
REPEATS = 1000
FULL_REPEATS = 20_000
_SEED = 28

_Curve = dict[int, float]
"""The chance of a miss at each n."""


def run(study: Study) -> None:
    repeats = FULL_REPEATS if study.full else REPEATS
    simulate = study.resumable(smoothed_misses)
    curves: dict[str, _Curve] = {
        "normal, random points sent far": {n: simulate(n, repeats, "far") for n in NORMAL_SIZES},
        "normal, lower tail sent far": {n: simulate(n, repeats, "tail") for n in NORMAL_SIZES},
        "a coin, exact": {n: np.exp(exact_log_miss(n)) for n in COIN_SIZES},
    }
    finding = Finding(
        source=Source(paper=Paper.KL_TV, statement="Theorem 2.8"),
        title="the rate of coverage",
        claim="For any delta > 0, the smoothed set misses the truth with a chance that falls at least at the rate r.",
        measured=f"r = {RATE} and eps = {EPS}. The normal samples have delta = {DELTA} and {repeats:,} repeats. "
        "Smoothing makes their rate far better than r, but the claim is asymptotic: small samples miss more often "
        "than exp(-r n). A coin needs no smoothing, and its rate tends to r itself.",
        verdict=_verdict(curves, repeats),
        table=[row for name, curve in curves.items() for row in _rows(name, curve)],
        figure=study.save(_plot(curves), "coverage_rate"),
    )
    study.findings.append(finding)


def smoothed_misses(n: int, repeats: int, attack: str) -> float:
    """Return the share of corrupted normal samples whose smoothed set lacks the true mean.

    The attack "tail" sends the points below the eps-quantile far away, and "far" sends each point with chance eps.
    """
    rng = np.random.default_rng([_SEED, n])
    data = rng.normal(size=(repeats, n))
    bad = data < stats.norm.ppf(EPS) if attack == "tail" else rng.random(data.shape) < EPS
    data[bad] = FAR
    return float(np.mean(np.asarray(_resolutions_at_truth(data)) > RATE))


@jax.jit
def _resolutions_at_truth(data: Array) -> Array:
    return jax.lax.map(lambda sample: kltv.smoothed_resolution(sample, 0.0, EPS, DELTA), data)


def exact_log_miss(n: int) -> float:
    """Return the log of the chance that the set lacks a fair coin, if corruption raises its chance of heads by eps."""
    heads = np.arange(n + 1)
    outcomes = np.column_stack([heads, n - heads])
    missed = np.asarray(kltv.resolution(outcomes, [0.5, 0.5], EPS)) > RATE
    log_chances = stats.binom.logpmf(heads[missed], n, 0.5 + EPS)
    return float(np.asarray(special.logsumexp(log_chances)))


def _verdict(curves: dict[str, _Curve], repeats: int) -> Verdict:
    passes = []
    outcomes = []
    for name, curve in curves.items():
        *_, (previous_n, previous_chance), (n, chance) = curve.items()
        passes.append(chance <= previous_chance * np.exp(-RATE * (n - previous_n)))
        outcomes.append(f"from {previous_chance:.2g} to {chance:.2g} ({name})")
    return Verdict.of(
        passes,
        summary=f"Between the two largest n, the chance of a miss goes {', '.join(outcomes)}. A simulated chance has a "
        f"standard error of at most {0.5 / repeats**0.5:.3f}.",
        rule="for one kind of data, that chance falls at least as fast as exp(-r n) there",
    )


def _rows(name: str, curve: _Curve) -> Table:
    rows: Table = []
    previous_n = None
    for n, chance in curve.items():
        rate = ""
        if previous_n is not None and curve[previous_n] > 0 and chance > 0:
            rate = f"{np.log(curve[previous_n] / chance) / (n - previous_n):.4f}"
        rows.append(
            {
                "data": name,
                "n": n,
                "chance of a miss": f"{chance:.2g}",
                "exp(-r n)": f"{np.exp(-RATE * n):.2g}",
                "rate since the last n": rate,
            }
        )
        previous_n = n
    return rows


def _plot(curves: dict[str, _Curve]) -> Figure:
    figure, (ax,) = panels(height=3.8)
    for (name, curve), marker in zip(curves.items(), MARKERS, strict=False):
        sizes = [n for n, chance in curve.items() if chance > 0]
        ax.semilogy(sizes, [curve[n] for n in sizes], marker=marker, label=name)
    ends = np.array([0, 640])
    ax.semilogy(ends, np.exp(-RATE * ends), "k--", label="exp(-r n)")
    ax.set(xlabel="n", ylabel="chance that the set misses the truth", xlim=(0, 660), ylim=(1e-4, 1.2))
    ax.legend()
    return figure
