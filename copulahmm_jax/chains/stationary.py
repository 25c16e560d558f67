"""A chain that starts in its own stationary law."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Scalar

from copulahmm_jax.chains.discrete import Transitions
from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.logspace import logsumexp
from copulahmm_jax.parameters.term import AbstractTerm, Preconditioner, Prior, ascend

# The transition counts, and below them the first-row counts.
Counts = Float[Array, "states+1 states"]


class Stationary(AbstractTerm):
    """The initial law δ with δA = δ, for `initial="stationary"`. It has no parameter of its own.

    `probs` is filled in when the law is read from a complete model.
    """

    probs: Float[Array, " states"] | None = None

    def implied_states(self) -> None:
        return None

    def for_chain(self, transitions: Transitions, n_states: int) -> Self:
        if len(transitions.is_live("matrix")) > n_states:
            raise ModelError(
                'With an endpoint the stationary law has everyone in it, so initial="stationary" '
                "cannot be used. Leave `initial` out to estimate it."
            )
        if not _recurrent(transitions).any():
            raise ModelError(
                "The allowed moves leave several closed classes of states, so there is no one "
                "stationary law. Allow a move between them, or leave `initial` out."
            )
        return self.replace(probs=None)

    def log_law(self, transitions: Transitions) -> Float[Array, " states"]:
        """By the Grassmann-Taksar-Heyman elimination, which subtracts nothing."""
        recurrent = np.flatnonzero(_recurrent(transitions))
        states = jnp.arange(len(recurrent))

        def eliminate(moves: Array, state: Array) -> tuple[Array, Array]:
            earlier = states < state
            leaving = jnp.where(earlier, moves[state], -jnp.inf)
            entering = jnp.where(earlier, moves[:, state], -jnp.inf) - logsumexp(leaving, axis=0)
            return logsumexp(jnp.stack([moves, entering[:, None] + leaving]), axis=0), entering

        def restore(law: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            state, entering = step
            return jnp.where(states == state, logsumexp(law + entering, axis=0), law), None

        closed = transitions.log_probs[recurrent][:, recurrent]
        _, entering = lax.scan(eliminate, closed, states[1:], reverse=True)
        law, _ = lax.scan(restore, jnp.zeros_like(closed[0]), (states[1:], entering))
        full = jnp.full(len(transitions.log_probs), -jnp.inf)
        return full.at[recurrent].set(law - logsumexp(law, axis=0))

    def chain_term(self, transitions: Transitions) -> "StationaryChain":
        return StationaryChain(transitions)

    def chain_counts(self, first: Array, moves: Array) -> Counts:
        return jnp.concatenate([moves, first[None]])

    def start(self) -> Self:
        return self

    def objective(self, statistics: Any, prior: Prior) -> Scalar:
        return jnp.zeros(())

    def maximise(self, statistics: Any, prior: Prior) -> Self:
        return self

    def preconditioner(self, statistics: Any, prior: Prior) -> Preconditioner:
        return lambda arrays: arrays


class StationaryChain(AbstractTerm):
    """The matrix answers for the first rows too, so normalised counts do not maximise it."""

    transitions: Transitions

    def objective(self, statistics: Counts, prior: Prior) -> Scalar:
        log_law = Stationary().log_law(self.transitions)
        first = statistics[-1] @ jnp.where(log_law > -jnp.inf, log_law, 0)
        return first + self.transitions.objective(statistics[:-1], prior)

    def maximise(self, statistics: Counts, prior: Prior) -> Self:
        counted = StationaryChain(self.transitions.maximise(statistics[:-1], prior))
        is_better = counted.objective(statistics, prior) > self.objective(statistics, prior)
        start: Any = lax.cond(is_better, lambda: counted, lambda: self)
        return ascend(start, lambda chain: chain.objective(statistics, prior))

    def preconditioner(self, statistics: Counts, prior: Prior) -> Preconditioner:
        return self.transitions.preconditioner(statistics[:-1], prior)


def _recurrent(transitions: Transitions) -> Bool[np.ndarray, " states"]:
    """The states that every state leads to: the one closed class, or none if there are several."""
    reach = np.asarray(transitions.allowed) | np.eye(len(transitions.is_live("matrix")), dtype=bool)
    for _ in range(len(reach).bit_length()):
        reach = reach @ reach
    return np.logical_and.reduce(reach)
