"""The chain of one block where moves depend on a stay's age, and the choice between the kinds."""

from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.chains.semi_markov import SemiMarkov
from copulahmm_jax.emissions.base import OnRows
from copulahmm_jax.engine.blocks import Block, Group
from copulahmm_jax.engine.chain import Chain
from copulahmm_jax.inference import semi_markov
from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.inference.scaled import Smoothing, weighted_by_state
from copulahmm_jax.inference.semi_markov import Moves, Problem, Rows, Terms
from copulahmm_jax.inference.smoothing import weighted
from copulahmm_jax.model.hmm import HMM


def chain_of(model: HMM, group: Group, block: Block, temperature: Scalar | None = None) -> Chain:
    """Return the chain of `model` on the block, with the recursions that suit it."""
    kind = SemiMarkovChain if model.transitions.counts_ages else Chain
    return kind.of(model, group, block, temperature)


class SemiMarkovChain(Chain):
    """A chain whose `transitions` are of the state after a stay. It has saved its `Moves`."""

    @staticmethod
    def moves_of(model: HMM, group: Group, block: Block) -> tuple[Array, Moves]:
        assert group.n_ages is not None
        moves = Moves(*cast(SemiMarkov, model.transitions).log_moves(group.n_ages))
        return moves.following, moves

    def lanes(self, log_density: OnRows, hindsight: bool = True) -> Lane:
        # What a visit's flags say depends on the age, so the recursion adds that itself.
        return Chain.lanes(self._replace(leaving=None), log_density, hindsight)

    def problem(self, lanes: Lane) -> Problem:
        """Return the input of the recursions over states and ages."""
        exits = None
        if self.leaving is not None:
            exits = self.leaving[self.block.exits].swapaxes(1, 2) | ~lanes.last[:, None]
        moves = Moves(*map(self.tempered, self.saved[1]))
        rows = Rows(lanes.log_emissions, lanes.first, exits)
        return Problem(lanes.log_initial, moves, rows, self.temperature)

    def _for_best_path(self, lanes: Lane) -> Problem:
        problem = self.problem(lanes)
        return problem._replace(rows=problem.rows._replace(unfinished=self.block.unfinished))

    def likelihood(self, lanes: Lane, in_log_space: bool = False) -> Scalar:
        return semi_markov.likelihood(self.problem(lanes), self.block.weight)

    def evidence(self, lanes: Lane, in_log_space: bool = False) -> Terms:
        return semi_markov.evidence(self.problem(lanes))

    def smooth(self, lanes: Lane, hard: bool = False, falls_back: bool = True) -> Smoothing:
        """Return the posteriors, which have the rows' weights even in `smoothed`."""
        weights = self.block.weight
        if hard:
            posterior = semi_markov.smooth(self._for_best_path(lanes), weights, semi_markov.best)
        else:
            posterior = semi_markov.smooth(self.problem(lanes), weights)
        by_state = weighted_by_state(posterior.states, jnp.ones_like(weights))
        total = weighted(posterior.terms, weights).sum()
        return Smoothing(total, posterior.states, by_state, cast(Array, posterior.counts))

    def smoothed(
        self, lanes: Lane, falls_back: bool = True
    ) -> tuple[Float[Array, "steps states lanes"], Terms]:
        terms, states, _ = semi_markov.smooth(self.problem(lanes), self.block.is_present)
        return states, weighted(terms, self.block.weight)

    def best_path(self, lanes: Lane) -> tuple[Int[Array, "steps lanes"], Terms]:
        problem = self._for_best_path(lanes)
        terms, states, _ = semi_markov.smooth(problem, self.block.is_present, semi_markov.best)
        return states.argmax(1).astype(jnp.int32), terms

    def sample_path(
        self, lanes: Lane, key: PRNGKeyArray
    ) -> tuple[Int[Array, "steps lanes"], Terms]:
        problem, weights = self.problem(lanes), self.block.is_present
        terms, states, _ = semi_markov.smooth(problem, weights, semi_markov.drawn, key)
        return states.argmax(1).astype(jnp.int32), terms

    def as_markov(self, lanes: Lane) -> tuple[Chain, Lane]:
        ahead = lanes
        if self.block.records is not None:  # This changes no hidden state's ages.
            barred = self.barring_endpoints(self.block.records[:, 1])
            ahead = lanes._replace(log_emissions=lanes.log_emissions + barred)
        moves = semi_markov.filtering_moves(self.problem(ahead))
        chain = Chain(*self._replace(transitions=jnp.moveaxis(jnp.exp(moves), 0, 2)))
        by_state = lanes.log_initial
        by_state = by_state if by_state.ndim == 1 else semi_markov.summed(by_state, 1)
        return chain, lanes._replace(log_initial=by_state, log_transitions=moves)

    def next_ages(self, lanes: Lane) -> Float[Array, "states ages"]:
        """Return the log probability of each age given the state, on the first lane's last row."""
        return semi_markov.forward(self.problem(lanes)).ages[-1, ..., 0]

    def statistics(self, model: HMM, posterior: Smoothing) -> tuple[PyTree, PyTree]:
        moves = cast(SemiMarkov, model.transitions).stay_statistics(*posterior.gradient)
        return self.initial_statistics(model, posterior.weighted), moves
