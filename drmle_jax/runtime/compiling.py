"""How the package's programs are compiled, and how many are kept.

A job made of several programs starts sooner if they compile at the same time. Such a job has a function under
`once_per_shape`, which calls each program's `compile_ahead` on the shapes that the one before will give.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from drmle_jax.runtime.devices import on_automatic_axes
from drmle_jax.runtime.loops import vary_alike
from drmle_jax.runtime.threads import in_background
from drmle_jax.runtime.tracing import can_use_numpy, runs_eagerly
from drmle_jax.runtime.types import PyTree, Shape, Tree
from drmle_jax.runtime.xla_options import LEAST_WORK_TO_OPTIMISE, Option, options_for

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Arguments = dict[str, PyTree]

Work = Callable[..., int]
"""A function of a program's arguments, which it gets by keyword. It returns the rough size of the job, such as
the number of cells in all its lanes, to be compared with `LEAST_WORK_TO_OPTIMISE`.
"""

# Arbitrary: each function keeps the programs of only this many shapes. There must be a limit, because the largest
# programs hold a thousand memory maps each, and Linux ends a process that has 65,530.
PROGRAMS_KEPT = 24


def little_work(**_: PyTree) -> int:
    """The `work` of a program that is quick whatever its arguments, and so is never worth optimising."""
    return 1


def much_work(**_: PyTree) -> int:
    """The `work` of a program whose loops do much even with small arguments, and so is always worth optimising."""
    return LEAST_WORK_TO_OPTIMISE


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Set the rules for mixing dtypes and ranks for which our formulas are written, whatever the caller's are."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class _Signature(NamedTuple):
    """What a compiled program depends on: the structure of its arguments, and each leaf's shape and dtype."""

    structure: PyTree  # It is a `PyTreeDef`, which JAX does not expose to type checkers.
    leaves: tuple[tuple[Shape, np.dtype | None], ...]

    @staticmethod
    def of(tree: PyTree) -> "_Signature":
        leaves, structure = jax.tree.flatten(tree)
        types = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves)
        return _Signature(structure=structure, leaves=types)

    def shapes(self) -> PyTree:
        return self.structure.unflatten(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in self.leaves)


@dataclasses.dataclass
class _Variant:
    """A function under `jax.jit` for one signature, and the compilation that `compile_ahead` started, if any."""

    jitted: jax.stages.Wrapped
    compiling: Future[jax.stages.Compiled] | None = None


class Program(Generic[_Parameters, _Result]):
    """A function under `jax.jit`. See `program`."""

    def __init__(
        self,
        function: Callable[_Parameters, _Result],
        static: tuple[str, ...],
        donate: tuple[str, ...],
        work: Work | None,
    ) -> None:
        functools.update_wrapper(self, function)
        self.function: Callable[..., _Result] = function
        self._names = tuple(inspect.signature(function).parameters)
        self._static = static
        self._donate = donate
        self._work = work
        self._variant = functools.lru_cache(PROGRAMS_KEPT)(self._new_variant)

    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        variant, donated, arrays = self._select_variant(args, kwargs)
        if variant.compiling is not None:
            # This only waits. If compiling failed, the call below tries again and raises the error itself.
            variant.compiling.exception()
        return variant.jitted(donated, arrays)

    def compile_ahead(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        """Trace the function, start compiling it in the background, and return the shapes of its result.

        The arguments may be arrays or `jax.ShapeDtypeStruct`s. Each leaf of the result is one of the latter.
        """
        variant, donated, arrays = self._select_variant(args, kwargs)
        lowered = variant.jitted.lower(donated, arrays)
        variant.compiling = in_background(lowered.compile)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), lowered.out_info)

    def _select_variant(self, args: tuple[PyTree, ...], kwargs: _Arguments) -> tuple[_Variant, _Arguments, _Arguments]:
        """Return the variant for these arguments, those that it may overwrite, and its other arrays."""
        arguments = dict(zip(self._names[: len(args)], args, strict=True), **kwargs)
        static = tuple((name, arguments[name]) for name in self._static if name in arguments)
        arrays = {name: value for name, value in arguments.items() if name not in self._static}
        options: tuple[Option, ...] = ()
        # JAX allows options only on an outermost call.
        if self._work is not None and runs_eagerly(arrays):
            options = options_for(self._work(**arguments))
        variant = self._variant(static, options, _Signature.of(arrays))
        donated = {name: arrays.pop(name) for name in self._donate}
        return variant, donated, arrays

    def _new_variant(
        self, static: tuple[tuple[str, Hashable], ...], options: tuple[Option, ...], _: _Signature
    ) -> _Variant:
        """Each signature gets a `jax.jit` of its own, so that dropping it from the cache frees its program."""

        def of_arrays(arrays: _Arguments) -> _Result:
            return self.function(**dict(static), **arrays)

        def run(donated: _Arguments, arrays: _Arguments) -> _Result:
            with numpy_promotion():
                return on_automatic_axes(of_arrays, vary_alike(donated | arrays))

        run.__name__ = self.function.__name__
        return _Variant(jax.jit(run, compiler_options=dict(options), donate_argnums=0))


def program(
    *, static: tuple[str, ...] = (), donate: tuple[str, ...] = (), work: Work | None = None
) -> Callable[[Callable[_Parameters, _Result]], Program[_Parameters, _Result]]:
    """Like `jax.jit`, but keep the programs of only the latest shapes, and work under any of the caller's settings.

    Args:
        static: the names of the arguments that are not arrays. Each new value compiles again.
        donate: the names of the arguments whose memory the result may reuse.
        work: sets the compiler's effort, as in `work=lambda rho, **_: rho.size`. Without it, XLA's defaults hold.
    """
    return functools.partial(Program, static=static, donate=donate, work=work)


def once_per_shape(
    compile_programs: Callable[Concatenate[Tree, _Parameters], None],
) -> Callable[Concatenate[Tree, _Parameters], None]:
    """Make a function run only when its first argument has new shapes, and give it those shapes for the arrays.

    Its other arguments must be hashable. It does not run under a trace, where the programs become part of the
    caller's, nor for arrays that were placed on a device, whose programs depend on more than shapes.
    """
    # Threads that meet a new shape together would otherwise each compile it.
    lock = threading.Lock()

    @functools.lru_cache(PROGRAMS_KEPT)
    def for_signature(signature: _Signature, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        compile_programs(signature.shapes(), *args, **kwargs)

    def for_arrays(arrays: Tree, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        if can_use_numpy(arrays):
            with lock:
                for_signature(_Signature.of(arrays), *args, **kwargs)

    return for_arrays
