"""Work in other threads, which XLA allows while it compiles and while a program runs.

These are plain threads, because a `ThreadPoolExecutor` refuses work once the main thread has ended.
"""

import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

import jax
import joblib

from drmle_jax.runtime.devices import on_cpu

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
    """Yield `function(item)` for each item in order. `thread_count()` threads compute them, the caller's among them.

    The caller never waits for an item that no thread has started, so calls can be nested. Once the generator has raised
    an error or been closed, no further item is started.
    """
    results: collections.deque[Future[_Result]] = collections.deque(Future() for _ in items)
    waiting = collections.deque(zip(items, results, strict=True))

    def compute_next() -> bool:
        """Compute the first item that no thread has taken, and return whether there was one."""
        try:
            item, future = waiting.popleft()
        except IndexError:
            return False
        _resolve(future, functools.partial(function, item))
        return True

    def compute_all() -> None:
        while compute_next():
            pass

    try:
        for _ in range(min(thread_count(), len(items)) - 1):
            _standing_threads(thread_count() - 1).put(_with_callers_settings(compute_all))
        while results:
            while not results[0].done() and compute_next():
                pass
            yield results[0].result()
            results.popleft()
    finally:
        waiting.clear()
        # A standing thread must not be inside XLA when the interpreter exits.
        wait([future for future in results if future.running()])


@functools.cache
def _standing_threads(count: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Start threads that run whatever is put in the returned queue. They are kept, since a new one is slow to start."""
    tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    for _ in range(count):
        threading.Thread(target=serve, daemon=True).start()
    return tasks


def _with_callers_settings(task: Callable[[], _Result]) -> Callable[[], _Result]:
    """Return a function that computes in any thread as `task` would in this one."""
    settings = [(setting, setting.value) for setting in _JAX_SETTINGS]
    mesh = _callers_mesh()

    def call() -> _Result:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            if mesh is not None and not mesh.empty:
                stack.enter_context(jax.set_mesh(mesh))
            return task()

    return call


def _callers_mesh() -> jax.sharding.Mesh | None:
    """Return the mesh that the caller has set, or None within an eager `grad` or `vmap`, where JAX will not say."""
    try:
        return jax.sharding.get_mesh()
    except ValueError:
        return None


def _resolve(future: Future[_Result], task: Callable[[], _Result]) -> None:
    """Run the task, and hand its result or its error to whoever waits for the future."""
    future.set_running_or_notify_cancel()
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
