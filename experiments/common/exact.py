"""Linear algebra in twice float64's digits, by Dekker's and Knuth's error-free steps: the stress test's judge."""

import numpy as np

_Pair = tuple[np.ndarray, np.ndarray]


def _halves(a: np.ndarray) -> _Pair:
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def _add_product(total: _Pair, a: np.ndarray, b: np.ndarray) -> _Pair:
    """total + a b, where a total is the sum of its two parts."""
    (a1, a2), (b1, b2), product = _halves(a), _halves(b), a * b
    lost = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    high = total[0] + product
    taken = high - total[0]
    return high, total[1] + lost + (total[0] - (high - taken)) + (product - taken)


def product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """x w for each problem, with x (P, C, d) and w (P, d, ...)."""
    x = x.reshape(x.shape + (1,) * (w.ndim - 2))
    total = np.zeros(()), np.zeros(())
    with np.errstate(all="ignore"):
        for j in range(x.shape[2]):
            total = _add_product(total, x[:, :, j], w[:, None, j])
        return total[0] + total[1]


def well_scaled(x: np.ndarray) -> _Pair:
    """Orthogonal columns (P, C, d), of mean square 1 or 0, that span those of x; and the map from their w to x's."""
    done, change = [], np.tile(np.eye(x.shape[2]), (len(x), 1, 1))
    for j in range(x.shape[2]):
        column = x[:, :, j], np.zeros(x.shape[:2])
        for _ in range(3):
            for k, (high, low) in enumerate(done):
                share = np.sum(high * sum(column), 1, keepdims=True) / np.sum(high**2, 1, keepdims=True).clip(1e-300)
                column = _add_product(_add_product(column, high, -share), low, -share)
                change[:, :, j] -= share * change[:, :, k]
        column = _add_product((column[0], np.zeros(())), column[1], np.ones(()))
        real = np.abs(column[0]).max(axis=1, keepdims=True) > 1e-24 * np.abs(x[:, :, j]).max(axis=1, keepdims=True)
        done.append((column[0] * real, column[1] * real))
    columns = np.stack([high for high, _ in done], axis=2)
    size = np.sqrt(np.mean(columns**2, axis=1, keepdims=True))
    scale = (size > 0) / np.where(size > 0, size, 1)
    return columns * scale, change * scale
