"""How the package's programs are compiled, and how many are kept."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
import numpy as np

from drmle_jax.numerics.arrays import is_movable, on_cpu, under_trace
from drmle_jax.numerics.loops import vary_alike

_Function = TypeVar("_Function", bound=Callable[..., Any])

PROGRAMS_KEPT = 24
"""For each function. A program holds up to a thousand memory maps, and Linux ends a process that has 65,530."""
LEAST_WORK_TO_OPTIMISE = 512
"""Cells times lanes. Less work runs in a millisecond or two unoptimised, and compiles in a third of the time."""
_SETTINGS = (
    jax.enable_x64,
    jax.default_device,
    jax.debug_nans,
    jax.debug_infs,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.log_compiles,
)
_ON_HOST = contextvars.ContextVar("on_host", default=False)
_COMPILER: contextvars.ContextVar[ThreadPoolExecutor | None] = contextvars.ContextVar("compiler", default=None)


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """The rules for mixing dtypes and ranks for which our formulas are written, whatever the caller's are."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def program(
    *, static: tuple[str, ...] = (), donate: tuple[str, ...] = (), work: Callable[..., int] | None = None
) -> Callable[[_Function], _Function]:
    """`jax.jit`, keeping the programs of only the most recent shapes, and working under any of the caller's meshes.

    `work` maps the arguments to the number of cells in all their lanes, from which the compiler's effort follows.
    """

    def decorate(fn: _Function) -> _Function:
        names = list(inspect.signature(fn).parameters)

        @functools.lru_cache(PROGRAMS_KEPT)
        def jitted(fixed: tuple[Any, ...], options: tuple[Any, ...], _: Any) -> Any:
            def run(donated: Any, arrays: Any) -> Any:
                with numpy_promotion(), _setting(_ON_HOST, False), _setting(_COMPILER, None):
                    return _on_automatic_axes(lambda arrays: fn(**dict(fixed), **arrays), vary_alike(donated | arrays))

            run.__name__ = fn.__name__
            return jax.jit(run, compiler_options=dict(options), donate_argnums=0)

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            arrays = dict(zip(names, args, strict=False)) | kwargs
            fixed = tuple((name, arrays.pop(name)) for name in static if name in arrays)
            # Only an outermost call may pass options.
            options = _options(work(*args, **kwargs)) if work and (is_on_host() or not under_trace(arrays)) else ()
            run, donated = jitted(fixed, options, _signature(arrays)), {name: arrays.pop(name) for name in donate}
            if (compiler := _COMPILER.get()) is None:
                return run(donated, arrays)
            lowered = run.lower(donated, arrays)
            compiler.submit(with_callers_settings(lowered.compile))
            return jax.tree.map(lambda out: np.broadcast_to(np.zeros((), out.dtype), out.shape), lowered.out_info)

        return cast(_Function, call)

    return decorate


def some_work(*_: Any, **__: Any) -> int:
    """The `work` of a program whose loops do much with small arguments."""
    return LEAST_WORK_TO_OPTIMISE


def staged(fn: _Function) -> _Function:
    """`fn`, which calls several programs in turn. On a CPU and outside a trace it runs `is_on_host`.

    For a new shape, its programs then all compile at once. That takes a rehearsal, in which each is only traced and
    sent to a compiling thread, and gives zeros.
    """
    rehearsals = functools.lru_cache(PROGRAMS_KEPT)(lambda _: [])

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        if not on_cpu() or not is_movable(args):
            return fn(*args)
        with _setting(_ON_HOST, True):
            if done := rehearsals(_signature(args)):
                return fn(*args)
            with ThreadPoolExecutor() as compiler:
                with _setting(_COMPILER, compiler):
                    fn(*args)
                done.append(True)
                return fn(*args)

    return cast(_Function, call)


def is_on_host() -> bool:
    """Whether NumPy can read every array without a transfer. See `staged`."""
    return _ON_HOST.get()


def is_rehearsal() -> bool:
    """Whether programs give zeros for now. See `staged`."""
    return _COMPILER.get() is not None


def with_callers_settings(fn: _Function) -> _Function:
    """`fn`, for another thread. JAX's settings are local to a thread, and a worker must compute as its caller would."""
    settings: list[Any] = [(setting, setting.value) for setting in _SETTINGS]
    settings += [(functools.partial(_setting, _ON_HOST), is_on_host())]
    settings += [] if (mesh := jax.sharding.get_mesh()).empty else [(jax.set_mesh, mesh)]

    def run(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return fn(*args)

    return cast(_Function, run)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves)


def _options(work: int) -> tuple[tuple[str, Any], ...]:
    if not on_cpu():
        return ()
    options = {
        "xla_backend_optimization_level": int(work >= LEAST_WORK_TO_OPTIMISE),
        "xla_cpu_prefer_vector_width": 512,
        # Left to the library that does the products, sums over a few classes make a sweep 1.6 times as slow.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    }
    # jax 0.10 still has XLA's older code generator, which compiles these small kernels in a third of the time.
    return tuple((options | ({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {})).items())


def _on_automatic_axes(fn: Callable[[Any], Any], arrays: Any) -> Any:
    """`fn(arrays)`, with XLA choosing how to divide the work along any explicit mesh axes. Results are replicated."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=jax.P())(arrays)
