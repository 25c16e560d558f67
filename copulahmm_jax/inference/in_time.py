"""Parallel in time: long sequences, cut into pieces that then stand alone.

Each piece is a lane, whose last row is a *ghost* of the next piece's first. Its transfer matrix
costs K forward passes, but all pieces find theirs at once. Joining the matrices tells each piece
what the rows before and after it say. With that written into its first row and its ghost, any
recursion for independent lanes gives the whole sequence's answer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from copulahmm_jax.inference import scaled
from copulahmm_jax.inference.log_space import Lane, finite
from copulahmm_jax.numerics.logspace import logsumexp, safe_log

# The log probabilities with which a piece is entered, and those of all that follows its ghost.
Ends = Float[Array, "pieces 2 states"]
Starts = Bool[Array, " pieces"]


class Transfers(NamedTuple):
    """Given row 0's state, and up to one constant for each piece: the log probability of its rows
    and the ghost's state, and that of its rows alone."""

    passed: Float[Array, "states states pieces"]
    total: Float[Array, "states pieces"]


def transfers(pieces: Lane, matrices: scaled.Matrices) -> Transfers:
    passed, total, is_exact = scaled.transfers(pieces, matrices)
    return lax.cond(
        is_exact,
        lambda: Transfers(safe_log(passed), safe_log(total)),
        lambda: _in_log_space(pieces, lambda terms: logsumexp(jnp.stack(terms), 0)),
    )


def best_transfers(pieces: Lane, matrices: scaled.Matrices) -> Transfers:
    """The same along the best paths."""
    return _in_log_space(pieces, functools.partial(functools.reduce, jnp.maximum))


def _in_log_space(pieces: Lane, add: Callable[[list[Array]], Array]) -> Transfers:
    steps, states, _ = pieces.log_emissions.shape

    def move(seen: Array, row: Array | int) -> Array:
        moves = pieces.log_transitions
        moves = moves[..., None] if moves.ndim == 2 else moves[row]
        moves = jnp.where(pieces.first[row + 1], 0, moves)
        return add([seen[:, k, None] + moves[k] for k in range(states)])

    start = jnp.log(jnp.eye(states))[..., None] + pieces.log_emissions[0]
    seen = lax.fori_loop(
        0, steps - 2, lambda row, seen: move(seen, row) + pieces.log_emissions[row + 1], start
    )
    return Transfers(move(seen, steps - 2), add(list(jnp.unstack(seen, axis=1))))


def _entering(by_piece: Transfers, starts: Starts, add: Callable) -> Float[Array, "pieces states"]:
    def step(before: Array, piece: tuple[Transfers, Array]) -> tuple[Array, Array]:
        (passed, total), is_start = piece
        before = jnp.where(is_start, 0, before)
        return add(before[:, None] + passed, 0) - finite(add(before + total, 0)), before

    return lax.scan(step, jnp.zeros_like(by_piece.total[0]), (by_piece, starts))[1]


def informed(by_piece: Transfers, starts: Starts) -> Ends:
    """Ends under which the posteriors and each row's likelihood are the whole sequence's."""

    def step(after: Array, piece: tuple[Array, Array]) -> tuple[Array, Array]:
        earlier = logsumexp(piece[0] + after, 1)
        return jnp.where(piece[1], 0, earlier - finite(earlier.max())), after

    flat = jnp.zeros_like(by_piece.total[0])
    _, after = lax.scan(step, flat, (by_piece.passed, starts), reverse=True)
    return jnp.stack([_entering(by_piece, starts, logsumexp), after], 1)


def pinned(by_piece: Transfers, starts: Starts, key: PRNGKeyArray | None = None) -> Ends:
    """Ends that hold the pieces to one path: the best, or with a `key` a posterior draw."""
    before = _entering(by_piece, starts, jnp.max if key is None else logsumexp)
    before += 0 if key is None else jax.random.gumbel(key, before.shape)

    def trace_back(end: Array, piece: tuple[Array, Transfers]) -> tuple[Array, tuple[Array, ...]]:
        before, (passed, total) = piece
        start = lax.argmax(before + passed[:, end], 0, jnp.int32)
        return start, (start, end, passed[start, end] - finite(total[start]))

    _, (start, end, onward) = lax.scan(trace_back, jnp.int32(0), (before, by_piece), reverse=True)
    # What the move into a ghost costs is counted on the row that the ghost stands for.
    entry = jnp.where(starts, 0, jnp.roll(onward, 1))
    is_chosen = jnp.stack([start, end], 1)[..., None] == jnp.arange(before.shape[1])
    return jnp.where(is_chosen, jnp.stack([entry, jnp.zeros_like(entry)], 1)[..., None], -jnp.inf)
