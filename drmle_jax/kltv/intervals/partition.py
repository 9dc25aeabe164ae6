"""The test behind the finite-sample sets: the data's counts in a few cells against the model's probabilities.

The cells may depend on the parameter that is tested, but never on the data. With s the frequencies of n points, of
which m may have been replaced, and p the model's probabilities, the parameter is accepted if

    min(resolution(s, p, eps), resolution(s, p, eps=0, eta=m/n)) <= partition_rate.

The first term allows for a corrupted law, and the second for a corrupted sample. At the true parameter the minimum is
at most the KL divergence of an honest multinomial sample from its own law, which `partition_rate` bounds.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize

from drmle_jax.kltv.intervals.calibration import check_levels
from drmle_jax.kltv.resolution import resolution
from drmle_jax.runtime.compiling import much_work, program
from drmle_jax.runtime.padding import Padding, round_up
from drmle_jax.runtime.types import AnyArray

# Measured: these edges, in standard deviations from the model's centre, were the best of five candidates under attack.
# The thin tail cells make gross outliers use up eps, where eight equally likely cells gained nothing.
EDGES = np.array([-3, -1.5, -0.6, 0, 0.6, 1.5, 3])
# Derived: a difference of cdfs may round a smaller mass to 0, which must not make an observation impossible.
LEAST_MASS = 1e-15
# Arbitrary: any t gives a valid rate, so this tolerance affects only how small it is.
_EXPONENT_TOLERANCE = 1e-9


@functools.cache
def partition_rate(n: int, cells: int, beta: float) -> float:
    """Return a rate r with P(KL(frequencies, truth) > r) <= beta, for n draws from any law on `cells` cells.

        r = min over t in (0, 1] of (log W(t) + log(1/beta)) / (t n)
        W(t) = sum_{j=0..n} n! / ((n - j)! n^j) binom(j + cells - 2, j) t^j

    W bounds E exp(t n KL). It takes the place of the paper's asymptotic rate (Section 2.2).
    """
    check_levels(n, 0, beta)
    if cells < 2:
        raise ValueError(f"cells must be at least 2, but is {cells}.")
    j = np.arange(1.0, n + 1)
    log_ratios_of_coefficients = np.log1p((1 - j) / n) + np.log1p((cells - 2) / j)
    log_coefficients = np.append(0, np.cumsum(log_ratios_of_coefficients))

    def chernoff_rate(t: float) -> float:
        log_terms = log_coefficients + np.arange(n + 1) * math.log(t)
        largest = log_terms.max()
        log_w = largest + np.log(np.exp(log_terms - largest).sum())
        return float(log_w - math.log(beta)) / (t * n)

    best_t, *_ = optimize.fminbound(chernoff_rate, 0, 1, xtol=_EXPONENT_TOLERANCE, full_output=True)
    # The search never tries the end of its range.
    return min(chernoff_rate(best_t), chernoff_rate(1))


@program(work=much_work)
def partition_statistic(
    counts: AnyArray, p: AnyArray, eps: Array | float, replaced: Array | int, frequencies: Array | None = None
) -> Array:
    """Return the smaller of the resolutions for a corrupted law, and for a sample with `replaced` corrupted points.

    `counts` and `p` have shape (..., cells). If `frequencies` is given, it takes the place of the counts in the first.
    """
    if_law_is_corrupted = resolution(counts if frequencies is None else frequencies, p, eps)
    if_sample_is_corrupted = resolution(counts, p, eps=0, eta=replaced / jnp.sum(counts, axis=-1))
    return jnp.minimum(if_law_is_corrupted, if_sample_is_corrupted)


def statistics_in_batches(counts: np.ndarray, p: np.ndarray, eps: float, replaced: int, batch_size: int) -> np.ndarray:
    """Return `partition_statistic` in float64 for each row of `counts`, by a program that sees `batch_size` rows.

    `p` has a row for each row of the counts, or is one vector for them all.
    """
    tests = len(counts)
    padding = Padding(length=tests, padded=round_up(tests, batch_size))
    counts = padding.pad(counts, value=1)
    p_is_shared = p.ndim == 1
    if not p_is_shared:
        p = padding.pad(p, value=1)

    statistics = []
    with jax.enable_x64(True):
        for start in range(0, tests, batch_size):
            batch = slice(start, start + batch_size)
            statistics.append(partition_statistic(counts[batch], p if p_is_shared else p[batch], eps, replaced))
    return np.concatenate(statistics)[:tests]
