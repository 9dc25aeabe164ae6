import jax
import numpy as np
from numpy.testing import assert_allclose

from drmle_jax.numerics.segments import segment_sums


def test_long_sums_in_float32_keep_their_digits_at_any_scale():
    rng = np.random.default_rng(0)
    index = rng.choice(4, 300_000, p=[0.9, 0.0999, 0.0001, 0]).astype(np.int32)
    scales = np.array([1e-20, 1e20, 1, 1])[index]
    equal_terms = 0.1 * scales
    varied_terms = (1 + rng.normal(size=len(index))) * scales
    values = np.column_stack([equal_terms, varied_terms]).astype(np.float32)
    expected = np.column_stack([np.bincount(index, column, minlength=4) for column in values.T])
    assert_allclose(jax.jit(segment_sums, static_argnums=2)(values, index, 4), expected, rtol=3e-7)
