"""Estimates and worst losses on a million points beside their peers, and calls on many small groups."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import drmle_jax as dr
from drmle_jax import kltv
from experiments.bench.timing import in_turns, significant, timed
from experiments.common.study import Row, Table

# Arbitrary: the size of the samples, the corrupted fraction and the rate.
POINTS = 10**6
EPS = 0.1
RATE = 0.1
# Arbitrary: rivals take this many turns, of this many calls each.
TURNS = 2
CALLS = 3

# The script prints the seconds of a first call, and of all the calls on 100 groups of 20 to 2,000 points.
_GROUPS = """
import sys, time
import jax, numpy as np
import drmle_jax as dr
call = {
    "location_interval": lambda data: dr.kltv.location_interval(data, 0.1, scale=1.0),
    "robust_mean": lambda data: dr.robust_mean(data, 0.1),
    "resolution": lambda data: dr.kltv.resolution(data**2, np.ones(len(data)), 0.1),
}[sys.argv[1]]
rng = np.random.default_rng(0)
seconds = []
for size in rng.choice(np.arange(20, 2001), 100, replace=False):
    data = rng.normal(size=size)
    start = time.perf_counter()
    jax.block_until_ready(call(data))
    seconds.append(time.perf_counter() - start)
print(seconds[0], sum(seconds))
"""


def run(_: Path | None) -> Table:
    rng = np.random.default_rng(0)
    normal = rng.normal(size=POINTS)
    samples = {
        "a tenth sent far": np.where(rng.random(POINTS) < EPS, 50, normal),
        "log-normal": np.exp(2 * normal),
        "tied": rng.poisson(1, POINTS).astype(float),
    }
    counts = rng.poisson(3, 500)
    rows = []
    for name, data in samples.items():
        rows.append(_estimate(f"huber_estimate, {name}", data, _huber_estimate, lambda r: np.clip(r, -1, 1)))
        rows.append(_estimate(f"m_estimate, tanh, {name}", data, lambda x: kltv.m_estimate(x, jnp.tanh), np.tanh))
        rows.append(_worst_loss(name, data))
    rows += [_groups(name) for name in ("location_interval", "robust_mean", "resolution")]
    rows.append(_alone("mean_set, 500 counts", lambda: kltv.mean_set(dr.families.poisson(), counts, EPS)))
    rows.append(_alone("almost_sure_radius", lambda: kltv.almost_sure_radius(0.9, EPS)))
    return rows


def _huber_estimate(data: np.ndarray) -> object:
    return kltv.huber_estimate(data, 1.0)


def _estimate(
    work: str, data: np.ndarray, estimate: Callable[[np.ndarray], object], score: Callable[[np.ndarray], np.ndarray]
) -> Row:
    def score_sum(t: object) -> float:
        return score(data - t).sum()

    def by_scipy() -> object:
        return optimize.brentq(score_sum, data.min(), data.max())

    ours, theirs = in_turns(lambda: estimate(data), by_scipy, turns=TURNS, calls=CALLS)
    return {
        "work": work,
        "seconds": significant(ours),
        "peer": "brentq",
        "this / peer": significant(ours / theirs),
        "error": significant(abs(score_sum(estimate(data))) / POINTS, digits=2),
        "peer's error": significant(abs(score_sum(by_scipy())) / POINTS, digits=2),
    }


def _worst_loss(name: str, losses: np.ndarray) -> Row:
    """The error is how far the worst law is from the edge of the set."""
    masses = np.ones(POINTS)
    ours, theirs = in_turns(
        lambda: kltv.worst_case_loss(losses, masses, RATE, EPS),
        lambda: dr.robust_mean(losses, RATE),
        turns=TURNS,
        calls=CALLS,
    )
    law = kltv.worst_case_distribution(losses, masses, RATE, EPS)
    return {
        "work": f"worst_case_loss, {name}",
        "seconds": significant(ours),
        "peer": "robust_mean",
        "this / peer": significant(ours / theirs),
        "error": significant(abs(kltv.resolution(masses, law, EPS) - RATE), digits=2),
    }


def _groups(name: str) -> Row:
    printed = subprocess.run([sys.executable, "-c", _GROUPS, name], stdout=subprocess.PIPE, text=True, check=True)
    first, total = map(float, printed.stdout.split())
    return {
        "work": f"{name}, 100 groups",
        "seconds": significant(total),
        "peer": "its first call",
        "this / peer": significant(total / first),
    }


def _alone(work: str, call: Callable[[], object]) -> Row:
    return {"work": work, "seconds": significant(timed(call, repeats=CALLS).seconds)}
