"""The searches in one variable, on functions whose roots and peaks are known."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from drmle_jax.numerics.newton import damped_step
from drmle_jax.numerics.roots import highest_point, increasing_root, step_to_divergence


def test_the_step_to_a_divergence_is_found_from_any_guess():
    def divergence(s):
        # It is NaN beyond s = 1, as a divergence is outside its family's domain.
        return -jnp.log1p(-(s**2)), 2 * s**2 / (1 - s**2)

    radius = np.array([1e-12, 0.5, 5.0, 0.5])
    guess = np.array([0.9, 1e-9, 1e6, 0.125])
    skip = np.array([False, False, False, True])
    found = jax.jit(lambda *arrays: step_to_divergence(divergence, *arrays))(radius, guess, skip)
    assert_allclose(found, np.where(skip, guess, np.sqrt(-np.expm1(-radius))), rtol=1e-12)


def test_an_increasing_root_has_its_implicit_derivative():
    def cube_root(value):
        return increasing_root(lambda x: x**3 - value, jnp.zeros_like(value), value)

    assert_allclose(jax.jit(jax.value_and_grad(cube_root))(8.0), [2, 1 / 12], rtol=1e-14)


def test_the_highest_point_of_a_segment():
    point, height = jax.jit(lambda start, end: highest_point(jnp.sin, start, end))(0.0, 3.0)
    assert_allclose([point, height], [np.pi / 2, 1], rtol=1e-6)


def test_a_damped_step_is_halved_until_it_passes_and_otherwise_not_taken():
    move = jax.jit(lambda point, step: damped_step(lambda length: length * step < 3, point, step))
    assert move(1.0, 8.0) == (3, 0.25)
    assert move(1.0, np.nan) == (1, 0)
