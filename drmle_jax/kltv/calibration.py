"""Constants that make intervals valid at every sample size. Each is computed once, in float64, and cached.

"A fraction eps is corrupted" has two readings, and all of these hold under both: the data are independent
draws from a law within TV eps of the model; or someone saw a clean sample and replaced floor(n eps) points.
"""

import bisect
import functools
import math

import numpy as np
from scipy import fft, optimize, special

from drmle_jax.kltv.huber import huber_threshold, worst_case_radius

_BINS, _NEGLIGIBLE = 256, 1e-30
_LARGEST_RADIUS = 10
# Beyond these, rounding the score or the FFT's own rounding outweighs what the convolution gains.
_LARGEST_CONVOLUTION, _SMALLEST_ERROR = 100_000, 1e-9


def replaced_points(n: int, eps: float) -> int:
    """floor(n eps), for an eps such as 0.29 whose float is a little too small."""
    return math.floor(n * eps * (1 + 1e-12))


def check_levels(n: int, eps: float, beta: float) -> None:
    if not (n >= 1 and 0 <= eps < 0.5 and 0 < beta < 1):
        raise ValueError(
            f"n must be at least 1, eps in [0, 1/2) and beta in (0, 1), but they are {n}, {eps} and {beta}."
        )


@functools.cache
def partition_rate(n: int, cells: int, beta: float) -> float:
    """A rate r with P(KL(frequencies, truth) > r) <= beta, for n draws from any law on `cells` cells.

        r = min over t in (0, 1] of (log W(t) + log(1/beta)) / (t n)
        W(t) = sum_{j=0..n} n! / ((n - j)! n^j) binom(j + cells - 2, j) t^j

    W bounds E exp(t n KL). It takes the place of the paper's asymptotic rate (Section 2.2).
    """
    check_levels(n, 0, beta)
    if cells < 2:
        raise ValueError(f"cells must be at least 2, but is {cells}.")
    j = np.arange(1.0, n + 1)
    logs = np.append(0, np.cumsum(np.log1p((1 - j) / n) + np.log1p((cells - 2) / j)))

    def rate(t: float) -> float:
        return float(np.asarray(special.logsumexp(logs + np.arange(n + 1) * math.log(t))) - math.log(beta)) / (t * n)

    return min(rate(optimize.fminbound(rate, 0, 1, xtol=1e-9)), rate(1))  # pyright: ignore


@functools.cache
def huber_radius(n: int, eps: float, beta: float) -> float:
    """A D for which Huber's estimate, clipped at h(D), misses a normal mean by more than D with chance <= beta.

    It is the smaller of two valid radii: `worst_case_radius` at r = log(2/beta)/n (Section 3); and the D at which
    the n-fold convolution of the clipped score, rounded up to 257 values, leaves beta/2 on each side. The scale
    is 1, and D is infinite for the smallest samples.
    """
    check_levels(n, eps, beta)
    if eps == 0:
        return float(-special.ndtri(beta / 2)) / math.sqrt(n)
    closed_form = float(worst_case_radius(math.log(2 / beta) / n, eps))
    largest, least = min(closed_form, _LARGEST_RADIUS), float(special.ndtri(0.5 + eps)) + 1e-9

    def excess(radius: float) -> float:
        return _chance_of_a_miss(radius, n, eps) - beta / 2

    if n > _LARGEST_CONVOLUTION or beta < _SMALLEST_ERROR or excess(largest) > 0:
        return closed_form
    return least if excess(least) <= 0 else optimize.brentq(excess, least, largest, xtol=1e-10) + 1e-10  # pyright: ignore


def _chance_of_a_miss(radius: float, n: int, eps: float) -> float:
    """The chance, under the worse reading, that the clipped scores about truth + radius sum to 0 or more."""
    h = float(huber_threshold(radius, eps)[0])
    cumulative = special.ndtr(np.linspace(-h, h, _BINS + 1)[:-1] + radius)
    clean, corrupted = (np.diff(np.maximum(cumulative - moved, 0), prepend=0, append=1) for moved in (0, eps))
    middle = n * _BINS // 2
    return max(_tail_of_sum(corrupted, n, middle), _tail_of_sum(clean, n, middle - _BINS * replaced_points(n, eps)))


def _tail_of_sum(masses: np.ndarray, n: int, least: int) -> float:
    """P(the sum of n draws from `masses` on 0, 1, ... is at least `least`).

    By Hoeffding's inequality all but 1e-17 of the sum lies in a window of 9 sqrt(n) ranges, so a circular
    convolution of that length will do.
    """
    size = 2 ** math.ceil(math.log2(9 * _BINS * math.sqrt(n)))
    start = round(n * float(masses @ np.arange(len(masses)))) - size // 2
    spectrum = np.asarray(fft.rfft(masses, size))
    spectrum = np.power(spectrum, n, out=np.zeros_like(spectrum), where=np.abs(spectrum) > _NEGLIGIBLE ** (1 / n))
    window = np.roll(np.asarray(fft.irfft(spectrum, size)), -start)
    return float(window[max(least - start, 0) :].sum())


@functools.cache
def sign_rank(n: int, eps: float, beta: float) -> int:
    """The largest j for which the j-th smallest and j-th largest points miss the median with chance <= beta.

    j = min(J(1/2 - eps), J(1/2) - floor(n eps)), where J(p) counts the i >= 0 with BinomialCDF(i; n, p) <= beta/2.
    It holds for any law, and 0 stands for the whole line. This is the paper's limit r -> 0, the median (Section 3).
    """
    check_levels(n, eps, beta)

    def rank(p: float) -> int:
        return bisect.bisect_right(range(n), beta / 2, key=lambda i: special.betainc(n - i, i + 1, 1 - p))

    return max(0, min(rank(0.5 - eps), rank(0.5) - replaced_points(n, eps)))
