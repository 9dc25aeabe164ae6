"""Linear algebra in double-double arithmetic, which has twice the digits of float64. The stress test judges with it.

A number is held as the unevaluated sum high + low of two floats. Dekker's product and Knuth's two-sum give the
rounding error of a b and of a + b exactly, and those errors are collected in `low`.
"""

from typing import NamedTuple

import numpy as np

# Derived: Veltkamp's factor, which splits the 53 bits of a float64 into halves whose products are exact.
_SPLITTER = 2.0**27 + 1
# Arbitrary: each pass of Gram-Schmidt leaves the rounding of its float64 coefficients, which the next pass removes.
_GRAM_SCHMIDT_PASSES = 3
# Arbitrary: a residual this much smaller than its column is rounding, so the column depends on the earlier ones.
_DEPENDENT_BELOW = 1e-24
# Arbitrary: this keeps a column of zeros from giving 0 / 0.
_LEAST_SQUARED_NORM = 1e-300


class _DoubleDouble(NamedTuple):
    high: np.ndarray
    low: np.ndarray


class Orthogonalised(NamedTuple):
    """Orthogonal columns with the same span as x, for each of P problems.

    Attributes:
        columns: shape (P, C, d). Each has a mean square of 1, or is 0 if its column of x depends on earlier ones.
        basis: shape (P, d, d), with columns = x basis. It maps coefficients on `columns` to coefficients on x.
    """

    columns: np.ndarray
    basis: np.ndarray


def product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Return x w for each problem, rounded only at the end. x has shape (P, C, d), and w has shape (P, d, ...)."""
    x = x.reshape(x.shape + (1,) * (w.ndim - 2))
    total = _DoubleDouble(high=np.zeros(()), low=np.zeros(()))
    with np.errstate(all="ignore"):
        for j in range(x.shape[2]):
            total = _add_product(total, x[:, :, j], w[:, None, j])
        return total.high + total.low


def well_scaled(x: np.ndarray) -> Orthogonalised:
    """Orthogonalise the columns of x, shape (P, C, d), by repeated Gram-Schmidt."""
    problems, cells, d = x.shape
    basis = np.tile(np.eye(d), (problems, 1, 1))
    finished: list[_DoubleDouble] = []
    for j in range(d):
        residual = _DoubleDouble(high=x[:, :, j], low=np.zeros((problems, cells)))
        for _ in range(_GRAM_SCHMIDT_PASSES):
            for k, earlier in enumerate(finished):
                coefficient = _projection_coefficient(residual, earlier)
                residual = _add_product(residual, earlier.high, -coefficient)
                residual = _add_product(residual, earlier.low, -coefficient)
                basis[:, :, j] -= coefficient * basis[:, :, k]
        finished.append(_zero_if_dependent(_renormalised(residual), x[:, :, j]))

    columns = np.stack([column.high for column in finished], axis=2)
    root_mean_square = np.sqrt(np.mean(columns**2, axis=1, keepdims=True))
    scale = np.divide(1, root_mean_square, out=np.zeros_like(root_mean_square), where=root_mean_square > 0)
    return Orthogonalised(columns=columns * scale, basis=basis * scale)


def _projection_coefficient(column: _DoubleDouble, onto: _DoubleDouble) -> np.ndarray:
    inner_product = np.sum(onto.high * (column.high + column.low), axis=1, keepdims=True)
    squared_norm = np.sum(onto.high**2, axis=1, keepdims=True)
    return inner_product / squared_norm.clip(_LEAST_SQUARED_NORM)


def _zero_if_dependent(residual: _DoubleDouble, original: np.ndarray) -> _DoubleDouble:
    residual_size = np.abs(residual.high).max(axis=1, keepdims=True)
    original_size = np.abs(original).max(axis=1, keepdims=True)
    independent = residual_size > _DEPENDENT_BELOW * original_size
    return _DoubleDouble(high=np.where(independent, residual.high, 0), low=np.where(independent, residual.low, 0))


def _renormalised(number: _DoubleDouble) -> _DoubleDouble:
    """Return the same number, with as much of it as possible in `high`."""
    high_alone = _DoubleDouble(high=number.high, low=np.zeros(()))
    return _add_product(high_alone, number.low, np.ones(()))


def _add_product(total: _DoubleDouble, a: np.ndarray, b: np.ndarray) -> _DoubleDouble:
    """Return total + a b."""
    rounded = a * b
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    product_error = ((a_high * b_high - rounded) + a_high * b_low + a_low * b_high) + a_low * b_low

    high = total.high + rounded
    added = high - total.high
    lost_from_total = total.high - (high - added)
    lost_from_product = rounded - added
    return _DoubleDouble(high=high, low=total.low + product_error + lost_from_total + lost_from_product)


def _split(a: np.ndarray) -> _DoubleDouble:
    """Return the leading and the trailing half of the bits of a."""
    scaled = a * _SPLITTER
    high = scaled - (scaled - a)
    return _DoubleDouble(high=high, low=a - high)
