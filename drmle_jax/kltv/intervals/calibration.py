"""The constants that make Huber's interval and the sign interval valid at every sample size.

They depend only on the sample size n, the corrupted fraction eps and the error level beta, and each is cached. They
hold whether the data are draws from a law within TV eps of the model, or floor(n eps) clean points were replaced.
"""

import bisect
import functools
import math

import numpy as np
from scipy import fft, optimize, special

from drmle_jax.kltv.huber import huber_threshold, worst_case_radius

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

    def excess_chance(radius: float) -> float:
        return _chance_of_a_miss(radius, n, eps) - beta / 2

    largest = min(closed_form, _LARGEST_RADIUS)
    if excess_chance(largest) > 0:
        return closed_form
    least = float(special.ndtri(0.5 + eps)) + _ABOVE_LEAST_RADIUS
    if excess_chance(least) <= 0:
        return least
    root, _ = optimize.brentq(excess_chance, least, largest, xtol=_RADIUS_TOLERANCE, full_output=True)
    return root + _RADIUS_TOLERANCE


def _chance_of_a_miss(radius: float, n: int, eps: float) -> float:
    """Return the chance, under the worse kind of corruption, that the estimate is above the truth plus `radius`.

    It is so if the clipped scores about that point sum to 0 or more. Each is counted in bins above its least value -h.
    """
    h, _ = huber_threshold(radius, eps)
    bin_ends = np.linspace(-float(h), float(h), _BINS + 1)
    clean_cdf = special.ndtr(bin_ends[:-1] + radius)
    zero_sum = n * _BINS // 2

    # The worst law moves its lowest mass eps to the top.
    corrupted_masses = np.diff(np.maximum(clean_cdf - eps, 0), prepend=0, append=1)
    if_law_is_corrupted = _tail_of_sum(corrupted_masses, n, least=zero_sum)

    # Each replaced point raises the clean sum by at most the score's whole range.
    clean_masses = np.diff(clean_cdf, prepend=0, append=1)
    if_sample_is_corrupted = _tail_of_sum(clean_masses, n, least=zero_sum - _BINS * replaced_points(n, eps))
    return max(if_law_is_corrupted, if_sample_is_corrupted)


def _tail_of_sum(masses: np.ndarray, n: int, least: int) -> float:
    """Return the chance that the sum of n draws from `masses` on 0, 1, ... is at least `least`.

    Nearly all of the sum's law lies in a window around its mean, so a circular convolution of that length will do.
    """
    window_length = 2 ** math.ceil(math.log2(_WINDOW_IN_RANGES * _BINS * math.sqrt(n)))
    mean_of_sum = n * float(masses @ np.arange(len(masses)))
    window_start = round(mean_of_sum) - window_length // 2

    spectrum = np.asarray(fft.rfft(masses, window_length))
    matters = np.abs(spectrum) > _NEGLIGIBLE_TERM ** (1 / n)
    spectrum_of_sum = np.power(spectrum, n, out=np.zeros_like(spectrum), where=matters)
    window = np.roll(np.asarray(fft.irfft(spectrum_of_sum, window_length)), -window_start)
    return float(window[max(least - window_start, 0) :].sum())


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
