"""The line search of Newton's method."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from drmle_jax.numerics.newton import damped_step


def test_a_step_that_is_not_finite_is_not_tried():
    def move(step):
        return damped_step(lambda length: length <= 1, jnp.ones(()), step)

    moved = jax.vmap(move)(jnp.array([np.nan, 2]))
    assert_array_equal(moved.point, [1, 3])
    assert_array_equal(moved.length, [0, 1])
