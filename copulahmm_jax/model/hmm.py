"""An initial law, a transition law and an emission, put together."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.chains.discrete import Initial, Transitions
from copulahmm_jax.chains.stationary import Stationary
from copulahmm_jax.emissions.base import AbstractEmission, check_distinct, check_emission
from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.part import (
    Part,
    for_states,
    named_parameters,
    parameters_of,
    with_parameters,
)
from copulahmm_jax.parameters.term import AbstractTerm

MAX_STATES = 1000


class Endpoint(Part):
    """An observed absorbing state, such as death, flagged in the yes/no `column`.

    By default a flagged row is the entry, and holds only what `emission` scores. With
    `after_visit=True` the flag says how a living visit ended, as in a discharge record.
    """

    column: str = eqx.field(static=True)
    after_visit: bool = eqx.field(static=True)
    emission: AbstractEmission | None

    def __init__(
        self, column: str, after_visit: bool = False, emission: AbstractEmission | None = None
    ):
        if not isinstance(after_visit, bool | np.bool_):
            raise ModelError(f"after_visit must be True or False, but is {after_visit!r}.")
        if emission is not None:
            check_emission(emission, f"The emission of endpoint {column!r}")
            if after_visit:
                raise ModelError(
                    f"Endpoint {column!r} has no row of its own under after_visit=True, so it "
                    "cannot have an emission. Use one or the other."
                )
        self.column, self.after_visit = column, bool(after_visit)
        self.emission = for_states(emission, 1, f"Endpoint {column!r}: emission")


class HMM(Part):
    """A hidden Markov model with `n_states` hidden states, followed by its `endpoints`.

    A parameter left out is estimated from a start found in the data; a parameter given is the
    start. An array for `initial` or `transitions` is short for `Initial(array)` or
    `Transitions(array)`, and a name in `endpoints` for `Endpoint(name)`. With
    `initial="stationary"` the chain starts in its stationary law. The model's leaves are
    exactly its `n_parameters` free, unconstrained coordinates.
    """

    initial: Initial | Stationary
    transitions: Transitions
    emission: AbstractEmission
    endpoints: tuple[Endpoint, ...]
    n_states: int = eqx.field(static=True)

    def __init__(
        self,
        emission: AbstractEmission,
        n_states: int | None = None,
        initial: Any = None,
        transitions: Any = None,
        endpoints: Sequence[str | Endpoint] | str | Endpoint = (),
    ):
        check_emission(emission, "HMM's first argument")
        listed = [endpoints] if isinstance(endpoints, str | Endpoint) else endpoints
        self.endpoints = tuple(e if isinstance(e, Endpoint) else Endpoint(e) for e in listed)
        if not isinstance(initial, Initial | Stationary):
            is_stationary = isinstance(initial, str) and initial == "stationary"
            initial = Stationary() if is_stationary else Initial(initial)
        if not isinstance(transitions, Transitions):
            transitions = Transitions(transitions)

        if n_states is None:
            n_states = _implied_states(emission, initial, transitions, len(self.endpoints))
        if not isinstance(n_states, numbers.Integral) or not 1 <= n_states <= MAX_STATES:
            raise ModelError(f"n_states must be a whole number from 1 to {MAX_STATES}: {n_states}.")
        self.n_states = int(n_states)
        self.emission = for_states(emission, self.n_states, "emission")
        self.transitions = transitions.for_states(self.n_states, len(self.endpoints))
        self.initial = initial.for_chain(self.transitions, self.n_states)
        columns = (*self.measured_columns, *(e.column for e in self.endpoints))
        check_distinct(columns, "This HMM", may_be_empty=True)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            found = super().__getattribute__(name)
            if name == "initial" and type(found) is Stationary and self.is_complete:
                return found.replace(probs=_stationary_law(self.transitions))
            return found

    @property
    def initial_law(self) -> Initial | Stationary:
        """`initial` as it is stored, without the stationary probabilities."""
        return vars(self)["initial"]

    @property
    def n_parameters(self) -> int:
        return sum(p.layout.n_free for p in parameters_of(self))

    @property
    def is_complete(self) -> bool:
        """Whether every parameter has a value, so that the model can score, decode and simulate."""
        return all(p.free is not None for p in parameters_of(self))

    @property
    def measured_columns(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(c for emission in self.emissions() for c in emission.value_columns)
        )

    @property
    def state_names(self) -> list[str]:
        return [*map(str, range(self.n_states)), *(e.column for e in self.endpoints)]

    def emissions(self) -> list[AbstractEmission]:
        """The hidden states' emission, then those of the endpoints that have one."""
        return [self.emission, *(e.emission for e in self.endpoints if e.emission is not None)]

    def factors(self) -> list[AbstractFactor]:
        return [factor for emission in self.emissions() for factor in emission.factors()]

    def terms(self) -> list[AbstractTerm]:
        """The parts of EM's objective. They hold all the parameters, in the leaves' order."""
        return [self.initial_law, self.initial_law.chain_term(self.transitions), *self.factors()]

    def with_terms(self, terms: Sequence[Any]) -> Self:
        return with_parameters(self, parameters_of(terms))

    def log_chain(self) -> tuple[Float[Array, " states"], Float[Array, "states states"]]:
        """The log initial law and transition matrix, over hidden states and endpoints."""
        initial = jnp.pad(
            self.initial_law.log_law(self.transitions),
            (0, len(self.endpoints)),
            constant_values=-jnp.inf,
        )
        return initial, self.transitions.log_probs


@compiled
def _stationary_law(transitions: Transitions) -> Float[Array, " states"]:
    return jnp.exp(Stationary().log_law(transitions))


def check_model(model: Any) -> None:
    if not isinstance(model, HMM):
        raise ModelError(f"Expected an HMM, but got a {type(model).__name__}. A Fit's is `.model`.")


def check_complete(model: HMM) -> None:
    check_model(model)
    if missing := [name for name, p in named_parameters(model).items() if p.free is None]:
        raise ModelError(
            f"The model has no value for {', '.join(missing)}. Give them, use the `.model` of a "
            "fit, or call initialize()."
        )


def _implied_states(
    emission: AbstractEmission,
    initial: Initial | Stationary,
    transitions: Transitions,
    n_endpoints: int,
) -> int:
    if size := transitions.implied_states():
        return size - n_endpoints
    sizes = [initial.implied_states(), *(p.n_states for p in parameters_of(emission))]
    if not any(sizes):
        raise ModelError("Nothing given says how many states there are. Pass n_states.")
    return max(filter(None, sizes))
