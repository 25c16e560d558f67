"""Parallel in time: a few long lanes, cut into many short ones that stand alone.

Each piece's transfer matrix is found at K times the cost of a forward pass, but for all pieces at
once. Joining the matrices tells each piece what the rows before and after it say. With that written
into its first and last emissions, any recursion for independent lanes gives the whole answer.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from copulahmm_jax.inference.log_space import Lane, finite
from copulahmm_jax.numerics.logspace import logsumexp

Transfers = Float[Array, "states states pieces"]
Messages = Float[Array, "states pieces"]

# The fewest steps, and the most lanes and states, for which cutting pays.
_CPU_LIMITS = 2048, 7, 8
_ACCELERATOR_LIMITS = 256, 255, 32


def is_worth_cutting(block: Lane) -> bool:
    steps, states, lanes = block.log_emissions.shape
    is_cpu = jax.default_backend() == "cpu"
    fewest_steps, most_lanes, most_states = _CPU_LIMITS if is_cpu else _ACCELERATOR_LIMITS
    return steps >= fewest_steps and lanes <= most_lanes and states <= most_states


class Cut(NamedTuple):
    """Row 0 of each piece repeats the last row of the piece before it."""

    steps: int
    lanes: int

    @property
    def n_pieces(self) -> int:
        return 8 * max(math.isqrt(self.steps * self.lanes) // 16, 1)

    def pieces(self, array: Float[Array, "... steps lanes"], padding: float = 0) -> Array:
        stream = array.swapaxes(-1, -2).reshape(*array.shape[:-2], -1)
        widths = [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % self.n_pieces)]
        stream = jnp.pad(stream, widths, constant_values=padding)
        own = stream.reshape(*stream.shape[:-1], self.n_pieces, -1).swapaxes(-1, -2)
        return jnp.concatenate([jnp.roll(own[..., -1:, :], 1, -1), own], -2)

    def joined(self, pieces: Float[Array, "... rows pieces"], lag: int = 0) -> Array:
        """The inverse of `pieces`, on rows without row 0 or, with a `lag` of 1, without the last."""
        stream = pieces.swapaxes(-1, -2).reshape(*pieces.shape[:-2], -1)
        stream = jnp.roll(stream, -lag, -1)[..., : self.steps * self.lanes]
        return stream.reshape(*stream.shape[:-1], self.lanes, self.steps).swapaxes(-1, -2)

    def block(self, block: Lane) -> Lane:
        """The pieces, with the initial law moved into the emissions."""
        first = self.pieces(block.first, True)
        emissions = self.pieces(block.log_emissions.swapaxes(0, 1))
        emissions += jnp.where(first, block.log_initial[:, None, None], 0)
        moves = block.log_transitions
        if moves.ndim > 2:
            moves = jnp.moveaxis(self.pieces(jnp.moveaxis(moves, 0, 2)), 2, 0)
        flat = jnp.zeros_like(block.log_initial)
        return Lane(flat, moves, emissions.swapaxes(0, 1), first.at[0].set(True))


def with_ends(pieces: Lane, before: Messages, after: Messages) -> Lane:
    by_state = pieces.log_emissions.swapaxes(0, 1)
    rows = pieces.rows[:, None]
    by_state += jnp.where(rows == len(rows) - 1, after[:, None], 0)
    by_state = jnp.where(rows == 0, before[:, None], by_state)
    return pieces._replace(log_emissions=by_state.swapaxes(0, 1))


def _sweep(transfers: Transfers, total: Callable, reverse: bool) -> tuple[Messages, Messages]:
    """The normalised message on entering and on leaving each piece."""

    def step(entering: Array, transfer: Array) -> tuple[Array, tuple[Array, Array]]:
        leaving = total(entering[:, None] + (transfer.T if reverse else transfer), 0)
        leaving -= finite(total(leaving, 0))
        return leaving, (entering, leaving)

    start = jnp.full(len(transfers), -math.log(len(transfers)), transfers.dtype)
    entering, leaving = lax.scan(step, start, jnp.moveaxis(transfers, -1, 0), reverse=reverse)[1]
    return entering.T, leaving.T


def informed(pieces: Lane, transfers: Transfers) -> Lane:
    """The pieces, such that their posteriors and their likelihoods' sum are the whole's."""
    before, filtered = _sweep(transfers, logsumexp, reverse=False)
    after, _ = _sweep(transfers, logsumexp, reverse=True)
    return with_ends(pieces, before, after - finite(logsumexp(filtered + after, 0)))


def pinned_to_best_path(pieces: Lane) -> Lane:
    """The pieces, with their ends held to one best path of the whole."""

    def advance(scores: Transfers, row: Int[Array, ""]) -> tuple[Transfers, None]:
        moves = pieces.log_transitions
        moves = moves[..., None] if moves.ndim == 2 else moves[row - 1]
        moves = jnp.where(pieces.first[row], 0, moves)
        moved = jnp.stack([scores[:, k, None] + moves[k] for k in range(len(moves))]).max(0)
        return moved + pieces.log_emissions[row], None

    _, size, n_pieces = pieces.log_emissions.shape
    identity = jnp.broadcast_to(jnp.log(jnp.eye(size))[..., None], (size, size, n_pieces))
    transfers, _ = lax.scan(advance, identity, pieces.rows[1:])
    before, best = _sweep(transfers, jnp.max, reverse=False)

    def trace_back(end: Array, piece: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        start = (piece[0] + piece[1][:, end]).argmax()
        return start, (start, end)

    each = before.T, jnp.moveaxis(transfers, -1, 0)
    _, ends = lax.scan(trace_back, best[:, -1].argmax(), each, reverse=True)
    start, end = (jnp.where(jnp.arange(size)[:, None] == own, 0, -jnp.inf) for own in ends)
    return with_ends(pieces, start, end)
