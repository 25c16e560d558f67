"""Loops of unknown length that can be differentiated in reverse."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

State = TypeVar("State")
Condition = Callable[[Array, PyTree, State], Bool[Array, ""]]
Body = Callable[[Array, PyTree, State], State]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def bounded_while(
    goes_on: Condition[State], body: Body[State], limit: int, arguments: PyTree, state: State
) -> State:
    """Return the state after `body` has run while `goes_on`, and at most `limit` times.

    Both take the number of trips so far, `arguments` and the state. They close over no tracer.
    """
    return lax.while_loop(
        lambda carry: (carry[0] < limit) & goes_on(carry[0], arguments, carry[1]),
        lambda carry: (carry[0] + 1, body(carry[0], arguments, carry[1])),
        (jnp.zeros((), np.int32), state),
    )[1]


@bounded_while.defjvp
def _(
    goes_on: Condition[State], body: Body[State], limit: int, primals: PyTree, tangents: PyTree
) -> tuple[State, State]:
    def scanned(arguments: PyTree, state: State) -> State:
        return _scanned(
            lambda n, s: goes_on(n, arguments, s), lambda n, s: body(n, arguments, s), limit, state
        )

    return jax.jvp(scanned, primals, tangents)


def fold_up_to(
    step: Callable[[State, Array], State], start: State, count: Int[Array, ""], limit: int
) -> State:
    """Return the state after `step` has run on each number below `count`, at most `limit`."""
    return _scanned(lambda n, _: n < count, lambda n, state: step(state, n), limit, start)


def _scanned(
    goes_on: Callable[[Array, State], Bool[Array, ""]],
    body: Callable[[Array, State], State],
    limit: int,
    state: State,
) -> State:
    # Two nested scans skip the spare trips in groups, and store only √limit states each.
    size = math.isqrt(limit - 1) + 1
    trips = np.arange(size, dtype=np.int32)

    def repeated(inner: Callable[[Array, State], State], numbers: ArrayLike, state: State) -> State:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def trip(state: State, number: Array) -> tuple[State, None]:
            is_due = (number < limit) & goes_on(number, state)
            return lax.cond(is_due, inner, lambda _, state: state, number, state), None

        return lax.scan(trip, state, jnp.asarray(numbers))[0]

    return repeated(lambda first, state: repeated(body, first + trips, state), size * trips, state)
