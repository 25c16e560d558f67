"""A chain that takes one step a row."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import namespace, simplex, stochastic
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.specs import fixed
from copulahmm_jax.parameters.term import AbstractCounts

_MATRIX = "The transition matrix"


class Initial(AbstractCounts):
    """The law of each subject's first hidden state. A zero in `probs` stays zero."""

    probs: Learned[Float[Array, " states"]] = parameter(simplex)

    def implied_states(self) -> int | None:
        shape = self.stored("probs").layout.shape
        return shape[-1] if shape else None

    def for_chain(self, transitions: "Transitions", n_states: int) -> Self:
        probs, name = self.stored("probs"), "The initial law"
        if probs.layout.ties:  # Equal across states, so uniform.
            uniform = np.full(n_states, 1 / n_states)
            if probs.free is not None and not np.allclose(np.ravel(self.probs), uniform, 0, 1e-3):
                raise ModelError(f"{name} is shared, so it must be uniform.")
            probs = Parameter.of(fixed(uniform), simplex, name)
        return self.replace(probs=probs.broadcast((n_states,), name))

    def log_law(self, transitions: "Transitions") -> Float[Array, " states"]:
        return self.log_probs

    def chain_term(self, transitions: "Transitions") -> "Transitions":
        """The term of EM's objective that holds the transitions' parameters."""
        return transitions

    def chain_counts(self, first: Array, moves: Array) -> Float[Array, "states states"]:
        """The statistics of `chain_term`."""
        return moves

    def start(self) -> Self:
        return self.started(probs=jnp.ones(()))


class Transitions(AbstractCounts):
    """`matrix[i, j]` is the probability that state i is followed by state j.

    A zero in `matrix`, or a False in `allowed`, stays exactly zero. Both cover the hidden states
    and then the endpoints; the endpoints' own rows may be left out.
    """

    matrix: Learned[Float[Array, "states states"]] = parameter(stochastic)

    def __init__(self, matrix: Any = None, allowed: Any = None):
        stored = Parameter.of(matrix, stochastic, _MATRIX)
        self.matrix = stored if allowed is None else _restricted(stored, allowed)

    @property
    def allowed(self) -> Bool[np.ndarray, "states states"] | None:
        held = self.stored("matrix").layout.held
        return held != 0 if held.ndim else None

    def implied_states(self) -> int | None:
        """Hidden states and endpoints together."""
        shape = self.stored("matrix").layout.shape
        return shape[-1] if shape else None

    def for_states(self, n_states: int, n_endpoints: int) -> Self:
        matrix, size = self.stored("matrix"), n_states + n_endpoints
        is_square = matrix.layout.shape == (size, size)
        if matrix.layout.shape[-1:] not in ((), (size,)):
            raise ModelError(
                f"{_MATRIX} has shape {matrix.layout.shape}, but {n_states} hidden states and "
                f"{n_endpoints} endpoints need ({size}, {size})."
            )
        is_concrete = _is_concrete(matrix)
        matrix = matrix.broadcast((size if is_square else n_states, size), _MATRIX)
        held, absorbing = matrix.layout.held, np.eye(size)[n_states:]
        exits = held[n_states:][absorbing == 0] if is_square else np.zeros(0)
        if is_concrete and (exits != 0).any():
            raise ModelError(f"{_MATRIX} must keep each endpoint in place: nobody leaves one.")
        if (stuck := np.flatnonzero((held[:n_states] == 0).all(1))).size:
            raise ModelError(f"State {stuck[0]} has no allowed move. Allow it to stay, at least.")
        if matrix.layout.ties and not (np.isnan(held[:n_states]) == np.isnan(held[0])).all():
            raise ModelError(f"{_MATRIX} is shared, so every state must have the same moves.")

        def with_endpoint_rows(rows: Any) -> Any:
            return namespace(rows).pad(rows[:n_states], ((0, n_endpoints), (0, 0)))

        held = np.concatenate([held[:n_states], absorbing])
        bound = matrix.restructured(held, matrix.layout.ties, _MATRIX, with_endpoint_rows)
        return self.replace(matrix=bound)

    def start(self, is_open: Bool[Array, " hidden"], uniforms: Float[Array, " moves"]) -> Self:
        """Sticky and a little uneven, so that states with one emission can still part."""
        size = len(self.is_live("matrix"))
        odds = 1 + is_open.sum() * np.eye(size) - 0.5 * (np.arange(size) >= len(is_open))
        return self.started(matrix=odds * (0.5 + uniforms.reshape(odds.shape)))


def _is_concrete(matrix: Parameter) -> bool:
    return matrix.free is not None and not isinstance(matrix.free, Tracer)


def _restricted(matrix: Parameter, allowed: Any) -> Parameter:
    allowed = np.asarray(allowed)
    if allowed.ndim != 2 or not np.isin(allowed, (0, 1)).all():
        raise ModelError(f"allowed must be a matrix of True and False, but is {allowed.tolist()}.")
    is_concrete = _is_concrete(matrix)
    matrix = matrix.broadcast(allowed.shape, _MATRIX)
    clashes = np.argwhere((allowed == 0) & (matrix.layout.held != 0))
    if is_concrete and clashes.size:
        raise ModelError(
            f"{_MATRIX} gives the move {clashes[0, 0]} to {clashes[0, 1]} a probability, but it "
            "is not allowed. Set it to 0."
        )
    held = np.where(allowed == 0, 0, matrix.layout.held)
    restricted = matrix.restructured(held, matrix.layout.ties, _MATRIX)
    return restricted if matrix.free is not None else Parameter(None, restricted.layout)
