"""With the lanes last, a function gives what plain `vmap` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from drmle_jax.numerics.lanes import FEWEST_LANES, in_any_lane, lanes_last
from drmle_jax.numerics.linalg import factorise


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))


def medley(matrix, vector, cube):
    halved = jax.lax.while_loop(lambda v: jnp.max(jnp.abs(v)) > 0.3, lambda v: v / 2, vector)
    together = jax.lax.while_loop(lambda v: in_any_lane(v[0] > 0.3), lambda v: jnp.where(v[0] > 0.3, v / 2, v), vector)
    return {
        "loops": (halved, together, jax.lax.scan(lambda sum_, row: (sum_ + row, sum_ @ row), vector, matrix)),
        "products": (matrix @ vector, matrix.T @ matrix, jnp.einsum("ijk,lj->ikl", cube, matrix), vector @ vector),
        "paired": jnp.einsum("ijk,j->ij", cube, vector) + jnp.einsum("ijk,ijk->i", cube, cube)[:, None],
        "shapes": (jax.lax.reshape(cube, (6, 4), (2, 0, 1)), matrix[None, 1:, ::2].squeeze(0), jnp.append(vector, 1)),
        "indices": (vector[jnp.argmax(vector)], jnp.sort(vector), jnp.cumsum(matrix, axis=0), jnp.diagonal(matrix)),
        "branches": jax.lax.cond(vector[0] > 0, jnp.sin, doubled, matrix * vector[None]),
        "reductions": (jnp.max(cube, axis=(0, 2)), jnp.any(matrix > 1, axis=1), jax.nn.softplus(matrix).sum()),
        "solve": factorise(matrix.T @ matrix).solve(vector),
    }


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, 0), (0, None, None), (None, None, 0)])
def test_a_medley_of_operations(axes):
    rng = np.random.default_rng(0)
    shapes = [(5, 3), (3,), (2, 3, 4)]
    args = [
        jnp.array(rng.normal(size=s if a is None else (FEWEST_LANES, *s))) for s, a in zip(shapes, axes, strict=True)
    ]
    ours = jax.jit(jax.vmap(lanes_last(medley, lambda matrix, *_: matrix), axes))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-10), ours(*args), jax.jit(jax.vmap(medley, axes))(*args))
    assert f"3x{FEWEST_LANES}xf64" in ours.lower(*args).as_text()


def test_a_second_batch_axis():
    rng = np.random.default_rng(0)
    args = [jnp.array(rng.normal(size=(2, FEWEST_LANES, *shape))) for shape in [(5, 3), (3,), (2, 3, 4)]]
    ours, plain = (
        jax.jit(jax.vmap(jax.vmap(fn)))(*args) for fn in (lanes_last(medley, lambda matrix, *_: matrix), medley)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-10), ours, plain)
