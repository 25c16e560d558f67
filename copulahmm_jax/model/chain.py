"""The chain's part in one block: its laws, and what the endpoints' flags say."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from copulahmm_jax.emissions.base import OnRows
from copulahmm_jax.inference.blocks import best_path
from copulahmm_jax.inference.log_space import Lane, finite
from copulahmm_jax.inference.scaled import Matrices
from copulahmm_jax.model.blocks import density_reader, read_emissions
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.layout import Block, Group
from copulahmm_jax.numerics.logspace import logsumexp, safe_log

OnCells = Float[Array, "steps states lanes"]


class Chain(NamedTuple):
    """`log_first` is the initial law where it differs by row; `log_initial` is then flat."""

    block: Block
    leaving: Bool[Array, "kinds states"] | None
    n_hidden: int
    log_initial: Float[Array, " states"]
    log_first: OnCells | None
    # One matrix of logs, or `Matrices`.
    moves: Float[Array, "states states *cells"]
    # From the posterior weights and the likelihood's gradient in `moves`, two terms' statistics.
    summarise: Callable[[OnRows, Array], list[Any]]

    @staticmethod
    def of(model: HMM, group: Group, block: Block) -> "Chain":
        first_cells, step_cells = block.chain
        initial, transitions, hidden = model.initial_law, model.transitions, model.n_states
        log_law, summarise_first = initial.term().read(first_cells, transitions)
        moves, summarise_moves = transitions.term().read(step_cells)
        shape, size = moves.shape, len(moves)

        def summarise(weights: OnRows, slope: Array) -> list[Any]:
            first = summarise_first(weights[:hidden] * block.starts)
            return [first, initial.chain_statistics(first, summarise_moves(slope.reshape(shape)))]

        log_initial, log_first = (
            jnp.pad(log_law, _padding(log_law, size), constant_values=-jnp.inf),
            None,
        )
        if moves.ndim > 2:
            moves = moves.reshape(size, size, *block.weight.shape)
        elif group.is_open is not None:
            log_initial, moves = (
                jnp.where(group.is_open, a, -jnp.inf) for a in (log_initial, moves)
            )
        if log_law.ndim > 1:
            log_initial, log_first = jnp.zeros(size), _by_step(log_initial, block)
        elif group.is_cut:
            log_initial, log_first = jnp.zeros(size), log_initial[:, None]
        return Chain(block, group.leaving, hidden, log_initial, log_first, moves, summarise)

    @property
    def matrices(self) -> Matrices:
        return None if self.moves.ndim == 2 else self.moves

    def lanes(self, log_density: OnRows) -> Lane:
        """What each row says by itself, without its `after_visit` flags."""
        block = self.block
        if block.allowed is not None:
            log_density = jnp.where(block.allowed, log_density, -jnp.inf)
        # Padding borrows its values, which must not make it impossible.
        by_state = jnp.where(block.weight > 0, log_density.reshape(-1, *block.weight.shape), 0)
        log_emissions, first = by_state.swapaxes(0, 1), block.first
        if self.log_first is not None:
            log_emissions, first = log_emissions + self.initial_terms(), first.at[0].set(True)
        lanes = Lane(self.log_initial, self.moves, log_emissions, first)
        return lanes if self.matrices is None else lanes.with_matrices(self.matrices)

    def initial_terms(self) -> OnCells | float:
        """What stands in for the initial law, where that differs by row or a sequence is cut."""
        if self.log_first is None:
            return 0.0
        first, ends = self.block.first[:, None], self.block.ends
        terms = jnp.where(first & (self.block.weight[:, None] > 0), self.log_first, 0)
        if ends is None:
            return terms
        rows = jnp.arange(len(first))[:, None, None]
        return terms + jnp.where(rows == 0, ends[0], jnp.where(rows == len(rows) - 1, ends[1], 0))

    def in_hindsight(self, lanes: Lane) -> Lane:
        """`lanes` with all that is known once a subject's rows are over."""
        log_emissions = lanes.log_emissions
        if self.block.records is not None:
            log_emissions += self.barring_endpoints(self.block.records[:, 1])
        if self.leaving is not None:
            # Before the last row, the next row already shows how the visit ended.
            log_emissions += jnp.where(lanes.last[:, None], self.exit_terms(), 0)
        return lanes._replace(log_emissions=log_emissions)

    def summing_unfinished(self, lanes: Lane) -> Lane:
        """Return `lanes` in which the best path sums over the ends of a step that is under way."""
        if self.block.unfinished is None:
            return lanes
        moves = lanes.log_transitions
        onward = jnp.roll(lanes.log_emissions, -1, 0)[:, None]
        onward += moves[..., None] if moves.ndim == 2 else moves
        # The recursion adds the best end, so the row before takes the excess of the sum over it.
        excess = finite(logsumexp(onward, axis=2)) - finite(onward.max(2))
        is_before = jnp.roll(self.block.unfinished, -1, 0)[:, None]
        return lanes._replace(log_emissions=lanes.log_emissions + jnp.where(is_before, excess, 0))

    def on_best_path(self, lanes: Lane) -> Lane:
        """Return `lanes` held to the best path, but for the ends of steps that are under way."""
        assert self.block.unfinished is not None
        path, _ = best_path(self.summing_unfinished(lanes))
        is_kept = path[:, None] == jnp.arange(len(self.log_initial))[:, None]
        is_kept |= self.block.unfinished[:, None]
        return lanes._replace(log_emissions=jnp.where(is_kept, lanes.log_emissions, -jnp.inf))

    def barring_endpoints(self, where: Bool[Array, "steps lanes"]) -> OnCells:
        is_endpoint = jnp.arange(len(self.log_initial)) >= self.n_hidden
        return jnp.where(where[:, None] & is_endpoint[:, None], -jnp.inf, 0)

    def exit_terms(self) -> OnCells:
        """The log probability, in each state, of each row's `after_visit` flags."""
        leaving, exits = self.leaving, self.block.exits
        assert leaving is not None and exits is not None
        if self.matrices is None:
            total = logsumexp(jnp.where(leaving[:, None], self.moves, -jnp.inf), axis=2)
            return jnp.where(leaving.all(1, keepdims=True), 0, total)[exits].swapaxes(1, 2)
        total = safe_log((self.moves * leaving.T[:, exits]).sum(1))
        return jnp.where(leaving.all(1)[exits], 0, total).swapaxes(0, 1)

    def exit_slope(self, weights: OnRows) -> Array:
        """The gradient in `moves` of the last rows' weighted exit terms."""
        _, pull_back = jax.vjp(lambda moves: self._replace(moves=moves).exit_terms(), self.moves)
        last = jnp.roll(self.block.first, -1, 0)
        return pull_back(_by_step(weights, self.block) * last[:, None])[0]


def lane_reader(
    model: HMM, group: Group, hindsight: bool = True
) -> Callable[[Block], tuple[Chain, Lane]]:
    readers = [density_reader(*each) for each in zip(model.factors(), group.shared, strict=True)]

    def read(block: Block) -> tuple[Chain, Lane]:
        chain = Chain.of(model, group, block)
        lanes = chain.lanes(read_emissions(model, readers, block.encoded)[0])
        return chain, chain.in_hindsight(lanes) if hindsight else lanes

    return read


def _padding(log_law: Array, size: int) -> list[tuple[int, int]]:
    return [(0, size - len(log_law))] + [(0, 0)] * (log_law.ndim - 1)


def _by_step(by_row: OnRows, block: Block) -> OnCells:
    return by_row.reshape(-1, *block.weight.shape).swapaxes(0, 1)
