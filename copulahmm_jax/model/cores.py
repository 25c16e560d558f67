"""All cores, with no global setting: threads outside a trace, and plain JAX inside one."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jax import lax
from jax.core import Tracer

Item = TypeVar("Item")
Result = TypeVar("Result")
_thread = threading.local()


@functools.cache
def n_workers() -> int:
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_workers(), "copulahmm")


_probe = jax.jit(lambda: False)


def is_traced(*trees: Any) -> bool:
    """Whether a computation on `trees` would be traced rather than run."""
    return any(isinstance(leaf, Tracer) for leaf in (_probe(), *jax.tree.leaves(trees)))


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on all cores. A call from inside another stays on its thread."""
    if len(items) == 1 or n_workers() == 1 or getattr(_thread, "is_busy", False):
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = list(enumerate(items))[::-1]

    def work() -> None:
        _thread.is_busy = True
        try:
            while pending:
                try:
                    place, item = pending.pop()
                except IndexError:  # Another thread took the last one.
                    return
                results[place] = jax.block_until_ready(function(item))
        finally:
            pending.clear()  # After an error or an interrupt, the others start nothing new.
            _thread.is_busy = False

    helpers = [_pool().submit(work) for _ in range(min(n_workers(), len(items)) - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def while_loop(goes_on: Callable[[Item], Any], body: Callable[[Item], Item], state: Item) -> Item:
    """`lax.while_loop` under a trace; otherwise a Python loop, whose body can use all cores."""
    if is_traced(state):
        return lax.while_loop(goes_on, body, state)
    while goes_on(state):
        state = body(state)
    return state
