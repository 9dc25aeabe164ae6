"""The log density of y with all its constants, which the fit itself never needs.

In every family log f(y; mu) = log f(y; y) - deviance / 2, with the scaled deviance. The family has the second term.
This module has the first, the log density of the saturated model. A y may be the average of `size` observations,
which divides its dispersion by that number. For a discrete family the density is then the probability of their total.
"""

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, xlog1py, xlogy

from drmle_jax.estimators.model.response import ResponseDistribution

# Derived: a sum over every h-th term of a bell of deviation s errs by exp(-2 pi^2 s^2 / h^2), which is 1e-34 here.
_STRIDES_PER_DEVIATION = 2
# Derived: a stride is at least a quarter of a deviation, so this many reach 10 deviations from the largest term.
_STRIDES_EACH_WAY = 40


def log_density(response: ResponseDistribution, statistic: np.ndarray, eta: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return log f(y; eta), shape (N,), for rows whose `statistic` is the average of T over `size` observations."""
    return _saturated_log_density(response, statistic, size) - size * response.deviance(statistic, eta) / 2


def _saturated_log_density(response: ResponseDistribution, y: np.ndarray, size: np.ndarray) -> np.ndarray:
    dispersion = response.dispersion / size
    match response.name:
        case "gaussian":
            return -np.log(2 * np.pi * dispersion) / 2
        case "inverse_gaussian":
            return -(np.log(2 * np.pi * dispersion) + 3 * np.log(y)) / 2
        case "exponential" | "gamma":
            return stats.gamma.logpdf(1, 1 / dispersion, scale=dispersion) - np.log(y)
        case "tweedie":
            return _saturated_tweedie(y, dispersion, response.power)
        case "poisson":
            total = size * y
            return xlogy(total, total) - total - gammaln(total + 1)
        case "negative_binomial":
            return _saturated_negative_binomial(size * y, shape=1 / dispersion)
        case "bernoulli" | "binomial":
            return _saturated_binomial(size * y, trials=size * response.size)
        case "categorical":
            return np.zeros(len(y))
    raise ValueError(
        "A family given as an object does not say what its density's constant is, so its log likelihood is not "
        "known. Give the family by name, or compare fits by their deviance residuals."
    )


def _saturated_binomial(successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    share = successes / trials
    failures = trials - successes
    log_coefficient = -np.log1p(trials) - betaln(successes + 1, failures + 1)
    return log_coefficient + xlogy(successes, share) + xlog1py(failures, -share)


def _saturated_negative_binomial(count: np.ndarray, shape: np.ndarray) -> np.ndarray:
    log_coefficient = -np.log(count + shape) - betaln(shape, count + 1)
    return log_coefficient - shape * np.log1p(count / shape) + xlogy(count, count / (count + shape))


def _saturated_tweedie(y: np.ndarray, dispersion: np.ndarray, power: float) -> np.ndarray:
    """Return the log density of a Poisson number of gamma jumps, at its own mean y. A mean of 0 makes y = 0 certain.

    The series over the number of jumps is a bell about their expected number. A wide bell is summed in strides.
    """
    positive = y > 0
    expected_jumps = y[positive] ** (2 - power) / (dispersion[positive] * (2 - power))
    shape_of_jump = (2 - power) / (power - 1)
    # Jumps are measured in units of y, so that their expected sum is 1.
    scale_of_jump = 1 / (expected_jumps * shape_of_jump)
    deviation = np.sqrt(expected_jumps / (1 + shape_of_jump))
    stride = np.maximum(deviation // _STRIDES_PER_DEVIATION, 1)

    log_sum = np.full(len(stride), -np.inf)
    for step in range(-_STRIDES_EACH_WAY, _STRIDES_EACH_WAY + 1):
        jumps = np.round(expected_jumps) + step * stride
        log_probability = stats.poisson.logpmf(jumps, expected_jumps)
        log_term = log_probability + stats.gamma.logpdf(1, jumps * shape_of_jump, scale=scale_of_jump)
        log_sum = np.logaddexp(log_sum, np.where(jumps >= 1, log_term, -np.inf))

    result = np.zeros(len(y))
    result[positive] = log_sum + np.log(stride) - np.log(y[positive])
    return result
