"""Data padded to one of a few lengths, so that new data seldom compile anew."""

import math

import numpy as np


def padded_rows(rows: int) -> int:
    """64, 256, 1024, and from there powers of 2."""
    return max(64, 4 ** math.ceil(math.log(rows, 4) - 1e-9)) if rows <= 1024 else 2 ** math.ceil(math.log2(rows))


def pad(values: np.ndarray, axis: int, size: int) -> np.ndarray:
    """`values` with zeros appended along an axis."""
    shape = list(values.shape)
    shape[axis] = size - shape[axis]
    return np.concatenate([values, np.zeros(shape)], axis)
