"""Sharing work among the cores: by threads outside a trace, and by plain JAX inside one."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import TypeVar

import jax
from jax import lax
from jaxtyping import ArrayLike, Bool

from copulahmm_jax.numerics.compiling import is_tracing, rehearsal
from copulahmm_jax.numerics.hardware import platform

Item = TypeVar("Item")
Result = TypeVar("Result")
_thread = threading.local()
# A thread does not inherit these from the one that gives it work.
_CONTEXTS = (
    jax.default_device,
    jax.enable_x64,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
    jax.debug_nans,
    jax.log_compiles,
)


def n_workers() -> int:
    """Return how many threads share the work: one a core, or one that drives an accelerator."""
    return _n_cores() if platform() == "cpu" else 1


@functools.cache
def _n_cores() -> int:
    # Unlike the standard library's count, joblib's heeds a container's quota.
    from joblib import cpu_count

    return cpu_count()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_n_cores(), "copulahmm")


def is_in_parallel() -> bool:
    """Return whether this thread is running a job of `in_parallel`."""
    return getattr(_thread, "failed", None) is not None


def stop_if_cancelled() -> None:
    """End a job of `in_parallel` once another has failed, or the user has interrupted."""
    if is_in_parallel() and _thread.failed.is_set():
        raise CancelledError


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, computed on all cores. A nested call stays on its thread."""
    stop_if_cancelled()
    if is_in_parallel() or len(items) <= 1 or n_workers() == 1:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    numbers, failed, errors = itertools.count(), threading.Event(), []

    @_in_present_settings
    def work() -> None:
        _thread.failed = failed
        try:
            while (number := next(numbers)) < len(items) and not failed.is_set():
                results[number] = jax.block_until_ready(function(items[number]))
        except BaseException as error:
            errors.append(error)
            failed.set()
        finally:
            _thread.failed = None

    helpers = [_pool().submit(work) for _ in range(min(n_workers(), len(items)) - 1)]
    try:
        work()
        if not errors:
            wait([helper for helper in helpers if not helper.cancel()])
    finally:
        # After an error or an interrupt, the other threads stop at their next pass over the data.
        failed.set()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Make the calls inside a `rehearsal`, whose programs have been compiled when it ends.

    A program that fails to compile does so again at its first real call, which handles that.
    """
    pool, jobs = ThreadPoolExecutor(_n_cores(), "copulahmm_compiler"), []
    try:
        with rehearsal(lambda job: jobs.append(pool.submit(_in_present_settings(job)))):
            yield
        wait(jobs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _in_present_settings(job: Callable[[], Result]) -> Callable[[], Result]:
    """Return the job, to run on any thread under the settings that this one has now."""
    settings = [(context, context.value) for context in _CONTEXTS]

    def run() -> Result:
        with contextlib.ExitStack() as stack:
            for context, value in settings:
                stack.enter_context(context(value))
            return job()

    return run


def while_loop(
    goes_on: Callable[[Item], Bool[ArrayLike, ""]], body: Callable[[Item], Item], state: Item
) -> Item:
    """Run `lax.while_loop` under a trace, and else a Python loop, whose body can use all cores."""
    if is_tracing():
        return lax.while_loop(goes_on, body, state)
    while goes_on(state):
        state = body(state)
    return state
