"""The constants that make Huber's interval and the sign interval valid at every sample size.

They depend only on the sample size n, the corrupted fraction eps and the error level beta, and each is cached. They
hold whether the data are draws from a law within TV eps of the model, or floor(n eps) clean points were replaced.
"""

import bisect
import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import fft, optimize, special

from drmle_jax.kltv.huber import huber_threshold, worst_case_radius

_ChanceOfAMiss = Callable[[np.ndarray, int, float], float]

# Arbitrary: the clipped score is rounded up to the ends of this many equal bins.
_BINS = 256
# Arbitrary: the convolution is not tried at a radius above this.
_LARGEST_RADIUS = 10
# Arbitrary: with more points, rounding the score outweighs what the convolution gains over the closed form.
_MOST_POINTS_TO_CONVOLVE = 100_000
# Arbitrary: at a smaller error level, so does the rounding of the FFT.
_SMALLEST_BETA_TO_CONVOLVE = 1e-9
# Arbitrary: the search starts this far above the least radius, at which the threshold h is 0.
_ABOVE_LEAST_RADIUS = 1e-9
# Arbitrary: the radius is found to this tolerance, which is then added so that it errs on the safe side.
_RADIUS_TOLERANCE = 1e-10
# Derived: by Hoeffding's inequality, all but 1e-17 of a sum of n terms lies in a window of 9 sqrt(n) times their range.
_WINDOW_IN_RANGES = 9
# Arbitrary: a smaller term of the sum's spectrum is far below the rounding of the FFT, and is not computed.
_NEGLIGIBLE_TERM = 1e-30
# Derived: a smaller chance is lost in that rounding.
_NEGLIGIBLE_CHANCE = 1e-15
# Arbitrary: this relative margin is far above the rounding of eps, and far below one point.
_ROUNDING_MARGIN = 1e-12


def replaced_points(n: int, eps: float) -> int:
    """Return floor(n eps), also for an eps such as 0.29 whose float is a little too small."""
    return math.floor(n * eps * (1 + _ROUNDING_MARGIN))


def check_levels(n: int, eps: float, beta: float) -> None:
    """Raise a ValueError unless a calibration exists for this sample size, corrupted fraction and error level."""
    if not (n >= 1 and 0 <= eps < 0.5 and 0 < beta < 1):
        raise ValueError(
            f"n must be at least 1, eps in [0, 1/2) and beta in (0, 1), but they are {n}, {eps} and {beta}."
        )


@functools.cache
def huber_radius(n: int, eps: float, beta: float) -> float:
    """Return a D for which Huber's estimate, clipped at h(D), misses a normal mean by more than D with chance <= beta.

    It is the smaller of two valid radii: `worst_case_radius` at r = log(2/beta)/n (Section 3); and the D at which
    the n-fold convolution of the clipped score, rounded up to 257 values, leaves beta/2 on each side. The scale
    is 1, and D is infinite for the smallest samples.
    """
    check_levels(n, eps, beta)
    if eps == 0:
        return float(-special.ndtri(beta / 2)) / math.sqrt(n)
    closed_form = float(worst_case_radius(math.log(2 / beta) / n, eps))
    if n > _MOST_POINTS_TO_CONVOLVE or beta < _SMALLEST_BETA_TO_CONVOLVE:
        return closed_form

    @functools.cache
    def excess(radius: float, chance_fn: _ChanceOfAMiss) -> float:
        # On the scale of normal quantiles the chance is nearly linear, so that few radii are tried.
        chance = np.clip(chance_fn(_clean_cdf(radius, eps), n, eps), _NEGLIGIBLE_CHANCE, 1 - _NEGLIGIBLE_CHANCE)
        return float(special.ndtri(chance) - special.ndtri(beta / 2))

    largest = min(closed_form, _LARGEST_RADIUS)
    radius = float(special.ndtri(0.5 + eps)) + _ABOVE_LEAST_RADIUS
    kinds = (_miss_if_sample_is_corrupted, _miss_if_law_is_corrupted)
    while too_likely := next((kind for kind in kinds if excess(radius, kind) > 0), None):
        if excess(largest, too_likely) > 0:
            return closed_form
        root, _ = optimize.brentq(excess, radius, largest, (too_likely,), xtol=_RADIUS_TOLERANCE, full_output=True)
        radius = root + _RADIUS_TOLERANCE
    return radius


def _clean_cdf(radius: float, eps: float) -> np.ndarray:
    """Return the cdf of a clean point's clipped score about the truth plus `radius`, in bins above its least value.

    The estimate misses on that side if these scores sum to 0 or more.
    """
    h, _ = huber_threshold(radius, eps)
    return special.ndtr(np.linspace(-float(h), float(h), _BINS + 1)[:-1] + radius)


def _miss_if_law_is_corrupted(clean_cdf: np.ndarray, n: int, eps: float) -> float:
    # The worst law moves its lowest mass eps to the top.
    masses = np.diff(np.maximum(clean_cdf - eps, 0), prepend=0, append=1)
    return _tail_of_sum(masses, n, least=n * _BINS // 2)


def _miss_if_sample_is_corrupted(clean_cdf: np.ndarray, n: int, eps: float) -> float:
    # Each replaced point raises the clean sum by at most the score's whole range.
    masses = np.diff(clean_cdf, prepend=0, append=1)
    return _tail_of_sum(masses, n, least=n * _BINS // 2 - _BINS * replaced_points(n, eps))


def _tail_of_sum(masses: np.ndarray, n: int, least: int) -> float:
    """Return the chance that the sum of n draws from `masses` on 0, 1, ... is at least `least`.

    Nearly all of the sum's law lies in a window around its mean, so a circular convolution of that length will do.
    """
    window_length = fft.next_fast_len(math.ceil(_WINDOW_IN_RANGES * _BINS * math.sqrt(n)), real=True)
    assert window_length is not None
    mean_of_sum = n * float(masses @ np.arange(len(masses)))
    window_start = round(mean_of_sum) - window_length // 2
    first = min(max(least, window_start), window_start + window_length)

    # Few frequencies matter, and the sum of each one's wave over the tail is a geometric series.
    spectrum = np.asarray(fft.rfft(masses, window_length))
    power = np.real(spectrum * np.conj(spectrum))
    frequencies = np.flatnonzero(power > _NEGLIGIBLE_TERM ** (2 / n))[1:]

    def wave_at(place: int) -> np.ndarray:
        return np.exp(2j * np.pi / window_length * (frequencies * place % window_length))

    sums_over_tail = (wave_at(window_start) - wave_at(first)) / (wave_at(1) - 1)
    # Each frequency has a mirror image, unless it is its own.
    copies = np.where(2 * frequencies == window_length, 1, 2)
    of_waves = np.sum(copies * (spectrum[frequencies] ** n * sums_over_tail).real)
    return float(window_start + window_length - first + of_waves) / window_length


@functools.cache
def sign_rank(n: int, eps: float, beta: float) -> int:
    """Return the largest j for which the j-th smallest and j-th largest points miss the median with chance <= beta.

    j = min(J(1/2 - eps), J(1/2) - floor(n eps)), where J(p) counts the i >= 0 with BinomialCDF(i; n, p) <= beta/2.
    It holds for any law, and 0 stands for the whole line. This is the paper's limit r -> 0, the median (Section 3).
    """
    check_levels(n, eps, beta)

    def rank(p: float) -> int:
        def binomial_cdf(i: int) -> float:
            return special.betainc(n - i, i + 1, 1 - p)

        return bisect.bisect_right(range(n), beta / 2, key=binomial_cdf)

    if_law_is_corrupted = rank(0.5 - eps)
    if_sample_is_corrupted = rank(0.5) - replaced_points(n, eps)
    return max(0, min(if_law_is_corrupted, if_sample_is_corrupted))
