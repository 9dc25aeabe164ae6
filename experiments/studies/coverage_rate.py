"""Theorem 2.8: the chance that the KL-TV set misses the truth falls at least as fast as exp(-r n)."""

import jax
import numpy as np
from scipy import special, stats

from drmle_jax import kltv
from experiments.common.study import MARKERS, Finding, Study, panels

EPS, RATE, DELTA, FAR = 0.1, 0.01, 0.05, 50.0
SIZES, EXACT_SIZES = (10, 20, 40, 80, 160, 240), (10, 40, 160, 320, 640, 1280)


def smoothed_misses(n: int, repeats: int, attack: str) -> float:
    """The share of corrupted normal samples whose smoothed set lacks the true mean."""
    rng = np.random.default_rng([28, n])
    data = rng.normal(size=(repeats, n))
    data[data < stats.norm.ppf(EPS) if attack == "tail" else rng.random(data.shape) < EPS] = FAR
    return float(np.mean(np.asarray(_resolutions(data)) > RATE))


@jax.jit
def _resolutions(data: np.ndarray) -> jax.Array:
    return jax.lax.map(lambda sample: kltv.smoothed_resolution(sample, 0.0, EPS, DELTA), data)


def exact_log_miss(n: int) -> float:
    """The log of that chance for a fair coin whose chance of heads is raised by eps, where delta may be 0."""
    heads = np.arange(n + 1)
    missed = np.asarray(kltv.resolution(np.column_stack([heads, n - heads]), [0.5, 0.5], EPS)) > RATE
    return float(np.asarray(special.logsumexp(stats.binom.logpmf(heads[missed], n, 0.5 + EPS))))


def run(study: Study) -> None:
    repeats, table, (figure, (ax,)) = 20_000 if study.full else 1000, [], panels(height=3.8)
    curves = {
        f"normal, {name}": {n: study.resumable(smoothed_misses)(n, repeats, attack) for n in SIZES}
        for name, attack in (("random points sent far", "far"), ("lower tail sent far", "tail"))
    } | {"a coin, exact": {n: np.exp(exact_log_miss(n)) for n in EXACT_SIZES}}
    for (name, misses), marker in zip(curves.items(), MARKERS, strict=False):
        sizes = [n for n, miss in misses.items() if miss > 0]
        ax.semilogy(sizes, [misses[n] for n in sizes], marker=marker, label=name)
        for last, n in zip([None, *misses], misses, strict=False):
            slope = f"{np.log(misses[last] / misses[n]) / (n - last):.4f}" if last and misses[n] * misses[last] else ""
            row = {"data": name, "n": n, "chance of a miss": f"{misses[n]:.2g}"}
            table.append(row | {"exp(-r n)": f"{np.exp(-RATE * n):.2g}", "rate since the last n": slope})
    ax.semilogy([0, 640], np.exp([0, -RATE * 640]), "k--", label="exp(-r n)")
    ax.set(xlabel="n", ylabel="chance that the set misses the truth", xlim=(0, 660), ylim=(1e-4, 1.2))
    ax.legend()
    study.findings.append(
        Finding(
            "Theorem 2.8: the rate of coverage",
            "For any delta > 0, the smoothed set misses the truth with a chance that falls at least at the rate r.",
            f"r = {RATE} and eps = {EPS}. The normal samples have delta = {DELTA} and {repeats:,} repeats. Smoothing "
            "makes their rate far better than r, but the claim is asymptotic: small samples miss more often than "
            "exp(-r n). A coin needs no smoothing, and its rate tends to r itself.",
            table,
            study.save(figure, "coverage_rate"),
        )
    )
