"""How the solver's programs are compiled."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from drmle_jax.numerics.arrays import under_trace

_Function = TypeVar("_Function", bound=Callable[..., Any])


def wide_jit(fn: _Function) -> _Function:
    """`jax.jit`, with a CPU's 512-bit vectors, which XLA leaves unused. Only an outermost call can ask for them."""
    inner, outermost = jax.jit(fn), jax.jit(fn, compiler_options={"xla_cpu_prefer_vector_width": 512})
    return cast(_Function, functools.wraps(fn)(lambda *args: (inner if under_trace(args) else outermost)(*args)))
