"""Work in other threads, which XLA allows while it compiles and while a program runs.

Each call starts its own threads. A standing `ThreadPoolExecutor` refuses work once the main thread has ended, and a
task that submits tasks to its own pool can wait for ever.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

import jax
import joblib

from drmle_jax.runtime.devices import on_cpu

_Parameters = ParamSpec("_Parameters")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# These are local to a thread, and change what a program computes or reports.
_JAX_SETTINGS = (
    jax.enable_x64,
    jax.default_device,
    jax.debug_nans,
    jax.debug_infs,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
    jax.log_compiles,
)
# Derived: one thread keeps an accelerator busy, while a second queues its next program.
_THREADS_FOR_AN_ACCELERATOR = 2

_usable_cores = functools.cache(joblib.cpu_count)


def thread_count() -> int:
    """Return how many programs to run at once. On a CPU it is the number of cores that this process may use."""
    return _usable_cores() if on_cpu() else _THREADS_FOR_AN_ACCELERATOR


def in_background(task: Callable[[], _Result]) -> Future[_Result]:
    """Start `task` in a new thread that has the caller's JAX settings."""
    future: Future[_Result] = Future()
    threading.Thread(target=_resolve, args=(future, _with_callers_settings(task))).start()
    return future


def map_in_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> Generator[_Result, None, None]:
    """Yield `function(item)` for each item in order, while `thread_count()` threads compute the next ones.

    Once the generator has raised an error or been closed, no further item is started.
    """
    function = _with_callers_settings(function)
    results: collections.deque[Future[_Result]] = collections.deque(Future() for _ in items)
    waiting = collections.deque(zip(items, results, strict=True))

    def work() -> None:
        # The threads share the queue, and each ends when it finds it empty.
        with contextlib.suppress(IndexError):
            while True:
                item, future = waiting.popleft()
                _resolve(future, functools.partial(function, item))

    try:
        for _ in range(min(thread_count(), len(items))):
            threading.Thread(target=work).start()
        while results:
            yield results.popleft().result()
    finally:
        waiting.clear()


def _with_callers_settings(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Return a function that computes in any thread as `function` would in this one."""
    settings = [(setting, setting.value) for setting in _JAX_SETTINGS]
    mesh = jax.sharding.get_mesh()

    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            if not mesh.empty:
                stack.enter_context(jax.set_mesh(mesh))
            return function(*args, **kwargs)

    return call


def _resolve(future: Future[_Result], task: Callable[[], _Result]) -> None:
    """Run the task, and hand its result or its error to whoever waits for the future."""
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
