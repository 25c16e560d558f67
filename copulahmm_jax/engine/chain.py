"""The hidden chain on one block: its arrays, and what the endpoints' flags say about its states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.emissions.base import OnRows
from copulahmm_jax.engine.blocks import Block, Group
from copulahmm_jax.inference.log_space import Lane, finite
from copulahmm_jax.inference.paths import Path, Terms, best_path, sample_path
from copulahmm_jax.inference.scaled import Matrices, Smoothing
from copulahmm_jax.inference.smoothing import (
    evidence,
    evidence_in_log_space,
    follow_best_path,
    likelihood,
    likelihood_in_log_space,
    smooth,
    smooth_in_log_space,
)
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.logspace import logsumexp, safe_log

ByStep = Float[Array, "steps states lanes"]


class Chain(NamedTuple):
    """The initial and transition arrays of one block, and the emission state of each chain state.

    Where the initial distribution differs by row, or sequences are cut in time, it is `log_first`,
    which is added to the first rows' log densities. `log_initial` is then flat.
    """

    block: Block
    log_initial: Float[Array, " states"]
    log_first: ByStep | None
    # One matrix of logs or, for each row, the probabilities of the step out of it.
    transitions: Float[Array, "states states *cells"]
    # For each state of the chain, the model's state that it stands for; None if they are the same.
    emission_states: Int[np.ndarray, " states"] | None
    is_endpoint: Bool[np.ndarray, " states"]
    # As in `StateMasks`, over the chain's states.
    leaving: Bool[Array, "kinds states"] | None
    # What the initial distribution and the transitions kept for their statistics.
    saved: tuple[PyTree, PyTree]
    # The number of states over which the initial distribution is: the model's or the chain's.
    n_initial: int
    temperature: Scalar | None = None

    @staticmethod
    def moves_of(model: HMM, group: Group, block: Block) -> tuple[Array, PyTree]:
        """Return the block's `transitions`, and what they save."""
        return model.transitions.term().forward(block.transitions)

    @classmethod
    def of(
        cls, model: HMM, group: Group, block: Block, temperature: Scalar | None = None
    ) -> "Chain":
        """Return the chain of `model` at the block's covariates and times."""
        log_initial, for_initial = model.stored_initial.term().forward(
            block.initial, model.transitions
        )
        transitions, for_transitions = cls.moves_of(model, group, block)
        size, log_first, leaving, is_open = len(transitions), None, group.leaving, group.is_open
        states = model.transitions.emission_states
        states = None if states is None else np.array(states)
        if states is not None:
            leaving, is_open = jax.tree.map(lambda mask: mask[..., states], (leaving, is_open))
        n_initial, log_initial = len(log_initial), model.state_map.entered(log_initial.T, -np.inf).T
        padding = [(0, size - len(log_initial))] + [(0, 0)] * (log_initial.ndim - 1)
        log_initial = jnp.pad(log_initial, padding, constant_values=-jnp.inf)
        if transitions.ndim > 2:
            transitions = transitions.reshape(size, size, *block.weight.shape)
        elif is_open is not None:
            log_initial = jnp.where(is_open, log_initial, -jnp.inf)
            transitions = jnp.where(is_open[None], transitions, -jnp.inf)
        if log_initial.ndim > 1:
            log_initial, log_first = jnp.zeros(size), by_step(log_initial, block)
        elif group.is_cut:
            log_initial, log_first = jnp.zeros(size), log_initial[None, :, None]
        is_endpoint = (np.arange(size) if states is None else states) >= model.n_states
        saved = for_initial, for_transitions
        return cls(
            block,
            log_initial,
            log_first,
            transitions,
            states,
            is_endpoint,
            leaving,
            saved,
            n_initial,
            temperature,
        )

    @property
    def matrices(self) -> Matrices:
        """Each row's transition probabilities, or None if one matrix serves all rows."""
        return None if self.transitions.ndim == 2 else self.transitions

    def tempered(self, log_values: Array) -> Array:
        """Return log probabilities divided by the temperature, if there is one."""
        if self.temperature is None:
            return log_values
        is_possible = log_values > -jnp.inf
        divided = jnp.where(is_possible, log_values, 0) / self.temperature
        return jnp.where(is_possible, divided, log_values)

    def lanes(self, log_density: OnRows, hindsight: bool = True) -> Lane:
        """Return the input of the recursions, given the log density in each of the model's states.

        Without `hindsight`, a row holds only what it says by itself, and no `after_visit` flag.
        """
        block = self.block
        if block.allowed is not None:
            log_density = jnp.where(block.allowed, log_density, -jnp.inf)
        if self.emission_states is not None:
            log_density = log_density[self.emission_states]
        # Padding borrows its values, which must not make it impossible.
        by_state = jnp.where(
            block.is_present[None], log_density.reshape(-1, *block.weight.shape), 0
        )
        log_emissions, first = self.tempered(by_state.swapaxes(0, 1)), block.first
        if self.log_first is not None:
            log_emissions, first = log_emissions + self.initial_terms(), first.at[0].set(True)
        if hindsight and block.records is not None:
            log_emissions += self.barring_endpoints(block.records[:, 1])
        lanes = Lane(self.tempered(self.log_initial), self.transitions, log_emissions, first)
        if hindsight and self.leaving is not None:
            # Before the last row, the next row already shows how the visit ended.
            flags = jnp.where(lanes.last[:, None], self.tempered(self.exit_terms()), 0)
            lanes = lanes._replace(log_emissions=log_emissions + flags)
        lanes = lanes if self.matrices is None else lanes.with_matrices(self.matrices)
        return lanes._replace(log_transitions=self.tempered(lanes.log_transitions))

    def likelihood(self, lanes: Lane, in_log_space: bool = False) -> Scalar:
        """Return the log-likelihood. `in_log_space`, it can be differentiated in all its inputs."""
        if in_log_space:
            return likelihood_in_log_space(lanes, self.block.weight)
        return likelihood(lanes, self.block.weight, self.matrices)

    def evidence(self, lanes: Lane, in_log_space: bool = False) -> Terms:
        """Return terms that add up to each sequence's `likelihood`, without its weight."""
        return evidence_in_log_space(lanes) if in_log_space else evidence(lanes, self.matrices)

    def smooth(self, lanes: Lane, hard: bool = False, falls_back: bool = True) -> Smoothing:
        """Return what `statistics` reads: the posteriors or, if `hard`, the Viterbi paths."""
        weights, matrices = self.block.weight, self.matrices
        if hard and self.block.unfinished is None:
            return follow_best_path(lanes, weights, matrices)
        if hard:  # The likeliest end of an open step would count every one as survived.
            lanes = self.on_best_path(lanes)
        if self.temperature is not None and matrices is not None:
            return smooth_in_log_space(lanes, weights, matrices)  # A power of them may underflow.
        return smooth(lanes, weights, matrices, falls_back)

    def smoothed(self, lanes: Lane, falls_back: bool = True) -> tuple[ByStep, Terms]:
        """Return the state probabilities given all rows, and terms that are finite if those are."""
        total, probs, *_ = self.smooth(lanes, falls_back=falls_back)
        probs = probs if falls_back else jnp.where(jnp.isnan(total), jnp.nan, probs)
        return probs, jnp.full(self.block.weight.shape, total)

    def best_path(self, lanes: Lane) -> tuple[Path, Terms]:
        """Return the Viterbi paths, and terms that sum to their log joint probability."""
        return best_path(self.summing_unfinished(lanes))

    def sample_path(self, lanes: Lane, key: PRNGKeyArray) -> tuple[Path, Terms]:
        """Return a draw from the joint posterior, and terms that sum to the log-likelihood."""
        return sample_path(lanes, jax.random.gumbel(key, lanes.log_emissions.shape))

    def as_markov(self, lanes: Lane) -> tuple["Chain", Lane]:
        """Return a Markov chain that has this one's filtered probabilities, and its input."""
        return self, lanes

    def initial_terms(self) -> ByStep | float:
        """Return what is added to the log densities in place of the initial distribution."""
        if self.log_first is None:
            return 0.0
        is_first, ends = (self.block.first & self.block.is_present)[:, None], self.block.ends
        terms = jnp.where(is_first, self.tempered(self.log_first), 0)
        if ends is None:
            return terms
        steps = jnp.arange(len(is_first))[:, None, None]
        after = jnp.where(steps == len(steps) - 1, ends[1:], 0)
        return terms + jnp.where(steps == 0, ends[:1], after)

    def by_emission_state(self, probs: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
        """Return probabilities over the chain's states as probabilities over the model's."""
        if self.emission_states is None:
            return probs
        states = self.emission_states
        summed = jax.ops.segment_sum(jnp.moveaxis(probs, axis, 0), states, int(states.max()) + 1)
        return jnp.moveaxis(summed, 0, axis)

    def as_emission_states(self, path: Int[Array, "steps lanes"]) -> Int[Array, "steps lanes"]:
        """Return a path through the chain's states as one through the model's."""
        states = self.emission_states
        return path if states is None else jnp.asarray(states, path.dtype)[path]

    def statistics(self, model: HMM, posterior: Smoothing) -> tuple[PyTree, PyTree]:
        """Return the sufficient statistics of the initial distribution and of the transitions."""
        block, weights, gradient = self.block, posterior.weighted, posterior.gradient
        is_left = ~jnp.roll(block.starts, -block.weight.shape[1])
        if self.leaving is not None:
            # The expected moves behind the flags are the gradient of their log probability.
            _, to_moves = jax.vjp(
                lambda a: self._replace(transitions=a).exit_terms(), self.transitions
            )
            gradient += to_moves(by_step(weights * ~is_left[None], block))[0]
            is_left |= ~self.leaving.all(1)[block.exits].ravel()
        if gradient.ndim > 2:
            gradient = lax.collapse(gradient, 2)
        first = self.initial_statistics(model, weights)
        leaving = jnp.where(is_left[None], weights, 0)
        moves = model.transitions.term().statistics(self.saved[1], gradient, leaving)
        return first, model.stored_initial.chain_statistics(first, moves)

    def initial_statistics(self, model: HMM, weights: OnRows) -> PyTree:
        """Return the initial distribution's statistics, given the weighted posteriors."""
        is_by_state = self.n_initial == model.n_states
        first_rows = self.by_emission_state(weights, 0) if is_by_state else weights
        first_rows = first_rows[: self.n_initial] * self.block.starts[None]
        starts = first_rows.sum(0, keepdims=True)
        return model.stored_initial.term().statistics(self.saved[0], first_rows, starts)

    def as_shown(self, by_row: Array, instead: Array | None = None) -> Array:
        """Return results by row, in which an unfinished row has those of the row before.

        Its subject is still in that row's state. They are taken from `instead`, if it is given.
        """
        if self.block.unfinished is None:
            return by_row
        is_unfinished = jnp.expand_dims(self.block.unfinished, range(1, by_row.ndim - 1))
        return jnp.where(
            is_unfinished, jnp.roll(by_row if instead is None else instead, 1, 0), by_row
        )

    def summing_unfinished(self, lanes: Lane) -> Lane:
        """Return `lanes` in which the best path sums over the ends of a step that is under way."""
        if self.block.unfinished is None:
            return lanes
        onward = onward_terms(lanes)
        # The recursion adds the best end, so the row before takes the excess of the sum over it.
        excess = finite(logsumexp(onward, axis=2)) - finite(onward.max(2))
        is_before = jnp.roll(self.block.unfinished, -1, 0)[:, None]
        return lanes._replace(log_emissions=lanes.log_emissions + jnp.where(is_before, excess, 0))

    def on_best_path(self, lanes: Lane) -> Lane:
        """Return `lanes` held to the best path, but for the ends of steps that are under way."""
        assert self.block.unfinished is not None
        path, _ = best_path(self.summing_unfinished(lanes))
        is_kept = path[:, None] == jnp.arange(len(self.log_initial))[None, :, None]
        is_kept |= self.block.unfinished[:, None]
        return lanes._replace(log_emissions=jnp.where(is_kept, lanes.log_emissions, -jnp.inf))

    def barring_endpoints(self, where: Bool[Array, "steps lanes"]) -> ByStep:
        """Return -inf for the endpoints in these cells, and 0 elsewhere."""
        return jnp.where(where[:, None] & self.is_endpoint[None, :, None], -jnp.inf, 0)

    def exit_terms(self) -> ByStep:
        """Return the log probability, in each state, of each row's `after_visit` flags."""
        leaving, exits = self.leaving, self.block.exits
        assert leaving is not None and exits is not None
        if self.matrices is None:
            total = logsumexp(jnp.where(leaving[:, None], self.transitions[None], -jnp.inf), axis=2)
            return jnp.where(leaving.all(1, keepdims=True), 0, total)[exits].swapaxes(1, 2)
        total = safe_log((self.transitions * leaving.T[None, :, exits]).sum(1))
        return jnp.where(leaving.all(1)[None, exits], 0, total).swapaxes(0, 1)


def onward_terms(lanes: Lane) -> Float[Array, "steps states states lanes"]:
    """Return the log probability of each move out of a row, jointly with the next row."""
    moves = lanes.log_transitions
    moves = moves[None, ..., None] if moves.ndim == 2 else moves
    return jnp.roll(lanes.log_emissions, -1, 0)[:, None] + moves


def by_step(by_row: OnRows, block: Block) -> ByStep:
    """Return an array over states and rows in the layout of the recursions."""
    return by_row.reshape(-1, *block.weight.shape).swapaxes(0, 1)
