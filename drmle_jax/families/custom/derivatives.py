"""A user's formula, evaluated so that its higher derivatives are right as far as its value is.

JAX differentiates 1/u as -du u^-2, and u^-2 underflows when u is only the square root of the largest float. So the
second derivative of log(u) silently loses a term: for log(expm1(exp(theta))) in float32, from a mean of 44. Here the
formula is traced and run again, with quotients and logarithms whose derivatives take one factor of 1/u at a time.
The values stay the same.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal, Var, primitives


def evaluate(formula: Callable[[Array], Array], argument: Array) -> Array:
    """Return `formula(argument)` in the argument's dtype. The formula must be a pytree."""
    traced = jax.make_jaxpr(lambda value: jnp.asarray(formula(value), value.dtype))(argument)
    (result,) = _run(traced, [argument])
    return result


def _run(traced: ClosedJaxpr, arguments: Sequence[Array]) -> list[Array]:
    """Return the results of a traced function, with the operations in `_REPLACEMENTS` replaced."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def read(atom: Var | Literal) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        inputs = [read(atom) for atom in equation.invars]
        if primitive is primitives.jit_p:
            results = _run(equation.params["jaxpr"], inputs)
        elif primitive in _REPLACEMENTS and jnp.issubdtype(jnp.result_type(*inputs), jnp.floating):
            results = [_REPLACEMENTS[primitive](*inputs)]
        else:
            result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


@jax.custom_jvp
def _divide(numerator: Array, denominator: Array) -> Array:
    return numerator / denominator


@_divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    numerator, denominator = primals
    d_numerator, d_denominator = tangents
    quotient = _divide(numerator, denominator)
    reciprocal = _reciprocal(denominator)
    return quotient, d_numerator * reciprocal - d_denominator * reciprocal * quotient


@jax.custom_jvp
def _reciprocal(u: Array) -> Array:
    return 1 / u


_reciprocal.defjvps(lambda du, reciprocal, _: -(du * reciprocal) * reciprocal)

_log = jax.custom_jvp(jnp.log)
_log.defjvps(lambda du, _, u: du * _reciprocal(u))

_log1p = jax.custom_jvp(jnp.log1p)
_log1p.defjvps(lambda du, _, u: du * _reciprocal(1 + u))

_REPLACEMENTS = {primitives.div_p: _divide, primitives.log_p: _log, primitives.log1p_p: _log1p}
