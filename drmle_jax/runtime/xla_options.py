"""The options with which XLA compiles our programs on a CPU. Without them, a warm sweep takes 48% longer."""

import functools

import jax

from drmle_jax.runtime.devices import on_cpu

Option = tuple[str, int | bool | str]

# Measured: with fewer cells in all its lanes, a program runs in a millisecond or two even unoptimised, and then
# compiles in a third of the time.
LEAST_WORK_TO_OPTIMISE = 512

_OPTIMISED: tuple[Option, ...] = (("xla_backend_optimization_level", 1),)
_UNOPTIMISED: tuple[Option, ...] = (
    ("xla_backend_optimization_level", 0),
    # Measured: hoisting code out of nested loops takes 40% of the first fit of a user's vector family.
    ("xla_disable_hlo_passes", "while-loop-invariant-code-motion"),
)

CPU_OPTIONS: tuple[Option, ...] = (
    ("xla_cpu_prefer_vector_width", 512),
    # Measured: if the library that does the matrix products also sums over a few classes, a sweep is 1.6 times as slow.
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
)
if jax.__version_info__ < (0, 11):
    # Measured: XLA's older code generator, which later versions lack, compiles small kernels in a third of the time.
    CPU_OPTIONS += (("xla_cpu_use_fusion_emitters", False),)


def options_for(work: int) -> tuple[Option, ...]:
    """Return the options for a program that passes over `work` cells in all its lanes."""
    if not on_cpu():
        return ()
    effort = _OPTIMISED if work >= LEAST_WORK_TO_OPTIMISE else _UNOPTIMISED
    return _accepted(effort + CPU_OPTIONS)


@functools.cache
def _accepted(options: tuple[Option, ...]) -> tuple[Option, ...]:
    """Return those options that this XLA knows. They affect only speed, and any release may drop one."""
    return tuple(option for option in options if _is_accepted(option))


@functools.cache
def _is_accepted(option: Option) -> bool:
    try:
        jax.jit(_empty_program, compiler_options=dict([option])).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _empty_program() -> None:
    return None
