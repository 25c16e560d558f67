"""What an initial law and a transition law provide."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Scalar

from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.sums import row_totals
from copulahmm_jax.parameters.part import map_parameters, parameters_of
from copulahmm_jax.parameters.term import AbstractTerm, Preconditioner, Prior, ascend


class Steps(NamedTuple):
    """For each row of a panel, the step that leaves it."""

    is_taken: Bool[np.ndarray, "*rows"]
    gap: Float[np.ndarray, "*rows"]
    is_entry: Bool[np.ndarray, "*rows"]
    """Whether it enters an endpoint at a known time."""
    n_hidden: int

    def at(self, index: Int[np.ndarray, "blocks rows"]) -> "Steps":
        """Return the steps out of the rows at `index`. None leaves the padding, which is at -1."""
        is_row = index >= 0
        is_taken, is_entry = self.is_taken[index] & is_row, self.is_entry[index] & is_row
        return Steps(is_taken, np.where(is_row, self.gap[index], 0), is_entry, self.n_hidden)


class AbstractChainLaw(AbstractTerm):
    """By default its statistics are expected counts, to which Newton's method fits it."""

    # Whether its parameters have one axis (initial) or two (transitions) over the states.
    has_state_axes: ClassVar[bool] = False

    def term(self) -> Any:
        """The term of EM's objective that reads it."""
        return self

    def maximise(self, statistics: Any, prior: Prior) -> Self:
        return ascend(self, lambda law: law.objective(statistics, prior))

    def preconditioner(self, statistics: Any, prior: Prior) -> Preconditioner:
        information, parameters = 1 + statistics.sum() / 4, parameters_of(self)
        return lambda arrays: [
            p.pool(array) / information for p, array in zip(parameters, arrays, strict=True)
        ]

    def at_origin(self) -> Self:
        """With coordinates of 0 for whatever was left out."""
        return map_parameters(lambda p: p.at_origin(), self)


def expected_log(counts: Array, log_probs: Array) -> Scalar:
    return (counts * jnp.where(log_probs > -jnp.inf, log_probs, 0)).sum()


class AbstractTransitions(AbstractChainLaw):
    """The law of the next state. One of your own needs only `log_matrix`."""

    # Whether a step takes the time between its rows, and not one tick.
    is_timed: ClassVar[bool] = False

    @property
    def emission_states(self) -> tuple[int, ...] | None:
        """For each state of the chain, the model's state whose emission it has.

        A chain with phases or classes has more states than the model. None means the same ones.
        """
        return None

    @abc.abstractmethod
    def log_matrix(self) -> Float[Array, "states states"]:
        """Log probabilities of one step, over the hidden states and then the endpoints."""

    @property
    def allowed(self) -> Bool[np.ndarray, "states states"] | None:
        origin = map_parameters(lambda p: p.forgotten(), self)
        with jax.ensure_compile_time_eval():
            return np.asarray(origin.at_origin().log_matrix()) > -np.inf

    def implied_states(self) -> int | None:
        """Hidden states and endpoints together."""
        return None if self.allowed is None else self.allowed.shape[-1]

    def for_states(self, n_states: int, n_endpoints: int) -> Self:
        allowed, size = np.asarray(self.allowed), n_states + n_endpoints
        if allowed.shape != (size, size) or (allowed != np.eye(size))[n_states:].any():
            raise ModelError(
                f"{self.label('log_matrix')} must have shape ({size}, {size}), for {n_states} "
                f"hidden states and {n_endpoints} endpoints, and keep each endpoint in place."
            )
        return self

    def survey(self, steps: Steps) -> Any:
        """What `start` needs to know of the data."""
        return None

    def start(self, is_open: Bool[Array, " hidden"], uniforms: Array, spread: Any) -> Self:
        return self.at_origin()

    def encode(self, steps: Steps) -> PyTree:
        """Return the arrays that `forward` reads, given steps of shape [blocks, rows]."""
        return None

    def forward(self, cells: PyTree) -> tuple[Float[Array, "states states *rows"], PyTree]:
        """Return one block's transitions, and whatever `statistics` will need.

        They are one matrix of logs or, for each row, the probabilities of the step out of it.
        """
        return self.log_matrix(), None

    def statistics(self, saved: PyTree, gradient: Float[Array, "states states *rows"]) -> PyTree:
        """Return the sufficient statistics, given the log-likelihood's gradient in `forward`.

        The gradient in a matrix of logs is the expected number of each move.
        """
        return gradient

    def objective(self, statistics: Any, prior: Prior) -> Scalar:
        return expected_log(statistics, self.log_matrix())

    def departures(self, statistics: Any) -> Float[Array, " states"]:
        """About how many steps leave each state."""
        return statistics.sum(1)


class AbstractInitial(AbstractChainLaw):
    """The law of each subject's first hidden state. One of your own needs only `log_initial`."""

    @abc.abstractmethod
    def log_initial(self) -> Float[Array, " hidden"]: ...

    def implied_states(self) -> int | None:
        return jax.eval_shape(lambda: self.at_origin().log_initial()).shape[-1]

    def for_chain(self, transitions: AbstractTransitions, n_states: int) -> Self:
        if self.implied_states() != n_states:
            raise ModelError(f"{self.label('log_initial')} must have {n_states} entries.")
        return self

    def start(self) -> Self:
        return self.at_origin()

    def forward(
        self, cells: PyTree, transitions: AbstractTransitions
    ) -> tuple[Float[Array, "hidden *rows"], PyTree]:
        """Return a block's log initial probabilities, and whatever `statistics` will need."""
        return self.log_initial(), None

    def statistics(self, saved: PyTree, weights: Float[Array, "hidden rows"]) -> PyTree:
        """Return the sufficient statistics, given the posterior weights of the first rows."""
        return row_totals(weights)

    def objective(self, statistics: Any, prior: Prior) -> Scalar:
        return expected_log(statistics, self.log_initial())

    def chain_term(self, transitions: AbstractTransitions) -> Any:
        """The term of EM's objective that holds the transitions' parameters."""
        return transitions.term()

    def chain_statistics(self, first: Any, moves: Any) -> Any:
        """Those of `chain_term`."""
        return moves
