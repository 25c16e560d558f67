"""The model: an initial distribution, transitions and an emission, with any endpoints."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, cast, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from copulahmm_jax.chains.base import AbstractInitial, AbstractTransitions
from copulahmm_jax.chains.discrete import Initial, Transitions
from copulahmm_jax.chains.matrix import AbstractMatrixTransitions
from copulahmm_jax.chains.state_map import StateMap
from copulahmm_jax.chains.stationary import Stationary
from copulahmm_jax.data.advancing import why_held
from copulahmm_jax.data.formula import parse
from copulahmm_jax.data.lags import Lag, lags_among, source_of
from copulahmm_jax.data.panel import EFFECTS, TIME
from copulahmm_jax.data.times import TimeUnit
from copulahmm_jax.emissions.base import AbstractEmission, check_distinct, check_emission
from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.emissions.missingness import Missingness
from copulahmm_jax.emissions.regressed import as_term
from copulahmm_jax.emissions.unmeasured import Unmeasured
from copulahmm_jax.errors import Message, ModelError
from copulahmm_jax.margins.levels import AbstractOverLevels
from copulahmm_jax.margins.mixture import mixtures_of
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.linear import EVERY_TERM, Linear
from copulahmm_jax.parameters.part import (
    Part,
    check_ties,
    for_states,
    is_stored,
    named_parameters,
    parameters_of,
    stored_in,
    with_parameters,
)
from copulahmm_jax.parameters.regression import has_random_effects, map_regressions, regressions_of
from copulahmm_jax.parameters.term import AbstractTerm
from copulahmm_jax.parameters.ties import is_rebuilding

MAX_STATES = 1000
Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable)
# The nodes that integrate a subject's random effects grow twentyfold with each further one.
MAX_EFFECTS = len(EFFECTS)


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
        check_distinct((column,), "Endpoint")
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


class _InitialField:
    """The descriptor of `HMM.initial`, which fills in a stationary distribution when it is read."""

    def __get__(self, model: "HMM | None", owner: type) -> AbstractInitial:
        if model is None or "initial" not in vars(model):
            raise AttributeError("initial")
        initial = model.stored_initial
        if type(initial) is Stationary and model.is_complete:
            return initial.replace(probs=_stationary_probs(model.transitions))
        return initial

    def __set__(self, model: "HMM", initial: AbstractInitial) -> None:
        vars(model)["initial"] = initial


class HMM(Part):
    """A hidden Markov model with `n_states` hidden states, followed by its `endpoints`.

    With None for the `emission` nothing is measured: the data are known states and endpoints.
    A parameter left out is estimated from a start found in the data; a parameter given is the
    start. An array for `initial` or `transitions` is short for `Initial(array)` or
    `Transitions(array)`, and a name in `endpoints` for `Endpoint(name)`. With
    `initial="stationary"` the chain starts in its stationary distribution. `clock` names the
    columns that add up to the time since the row before, for forecasts by time. `fit` sets
    `time_unit` if a parameter is per unit of time: "days" for dates, durations and a column `day`,
    or else "numbers", after which dates are refused. The model's leaves are exactly its
    `n_parameters` free, unconstrained coordinates.
    """

    initial: AbstractInitial
    transitions: AbstractTransitions
    emission: AbstractEmission
    endpoints: tuple[Endpoint, ...]
    n_states: int = eqx.field(static=True)
    clock: tuple[str, ...] = eqx.field(static=True, default=(), metadata={"optional": True})
    time_unit: TimeUnit | None = eqx.field(static=True, default=None, metadata={"optional": True})

    def __init__(
        self,
        emission: AbstractEmission | None,
        n_states: int | None = None,
        initial: object = None,
        transitions: object = None,
        endpoints: Sequence[str | Endpoint] | str | Endpoint = (),
        clock: Sequence[str] | str | None = None,
        time_unit: TimeUnit | None = None,
    ):
        emission = Unmeasured() if emission is None else emission
        check_emission(emission, "HMM's first argument")
        listed = [endpoints] if isinstance(endpoints, str | Endpoint) else endpoints
        self.endpoints = tuple(e if isinstance(e, Endpoint) else Endpoint(e) for e in listed)
        if not isinstance(initial, AbstractInitial):
            is_stationary = isinstance(initial, str) and initial == "stationary"
            initial = Stationary() if is_stationary else Initial(initial)
        if not isinstance(transitions, AbstractTransitions):
            transitions = Transitions(transitions)

        _check_leaves((emission, initial, transitions, self.endpoints))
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
        if time_unit not in (None, *get_args(TimeUnit)):
            raise ModelError(f'time_unit must be "days", "numbers" or None, but is {time_unit!r}.')
        self.time_unit = time_unit
        self.clock = (clock,) if isinstance(clock, str) else tuple(clock or ())
        check_distinct(self.clock, "The clock", may_be_empty=True)
        if self.clock and (
            self.transitions.is_timed or not {*self.clock} <= {*self.measured_columns}
        ):
            raise ModelError(
                f"clock must name columns among {list(self.measured_columns)} that add up to the "
                "time between rows. ContinuousTime reads the rows' times, and takes no clock."
            )
        self.transitions = self.transitions.with_moves_named(self.state_names)
        for name in () if is_rebuilding() else self.transitions.advancing or ():
            if name not in self.covariates:
                raise ModelError(
                    f"advancing names {name!r}, but the covariates are {list(self.covariates)}."
                )
            if reason := self.why_held(name):
                raise ModelError(f"{name!r} cannot advance, since {reason}. Compare it with >=.")

    def __check_init__(self) -> None:
        check_ties(self)
        check_effects(self)

    def __repr__(self) -> str:
        if isinstance(self.transitions, AbstractMatrixTransitions):
            return self.as_call(transitions=self.transitions.among(self.n_states))
        return self.as_call()

    @property
    def stored_initial(self) -> AbstractInitial:
        """`initial` as it is stored, without the stationary probabilities."""
        return vars(self)["initial"]

    @property
    def has_members(self) -> bool:
        """Whether a subject's likelihood is a weighted sum over plain HMMs, such as classes."""
        return self.n_effects > 0

    @property
    def template(self) -> "HMM":
        """The HMM for which data are encoded. Of classes it has the structure, not the values."""
        return self

    def map_classes(self, function: Callable[["HMM"], "HMM"]) -> "HMM":
        """Return the model with `function` applied to it or, if it has classes, to each."""
        return function(self)

    def by_chain_term(self, initial: Item, transitions: Item) -> tuple[list[Item], list[Item]]:
        """Return an item for each of `chain_terms()`: those that read first rows, and the rest."""
        return [initial], [transitions]

    def by_factor(self, of_template: Sequence[Item]) -> list[Item]:
        """Return an item for each of `factors()`, given one for each of the template's."""
        return [*of_template]

    def by_term(self, initial: Item, transitions: Item, factors: Sequence[Item]) -> list[Item]:
        """Return an item for each of `terms()`, given one for each of the template's."""
        first, moves = self.by_chain_term(initial, transitions)
        return [*first, *moves, *self.by_factor(factors)]

    @property
    def n_parameters(self) -> int | Any:
        """The number of free parameters, which leaves out zeros, fixed values and tied copies.

        It is None while the data have yet to give levels, a formula's terms or a number of visits.
        """
        if _awaits_size(self):
            return None
        return sum(p.layout.n_free for p in parameters_of(self))

    @property
    def is_complete(self) -> bool:
        """Whether every parameter has a value, so that the model can score, decode and simulate."""
        return all(p.free is not None for p in parameters_of(self))

    @property
    def measured_columns(self) -> tuple[str, ...]:
        """The columns whose values the emissions score."""
        return tuple(
            dict.fromkeys(c for emission in self.emissions() for c in emission.value_columns)
        )

    @property
    def covariates(self) -> tuple[str, ...]:
        """The columns that the formulas read, apart from measurements of which they read lags."""
        read = [column for r in regressions_of(self) for column in r.design.columns]
        columns = (source_of(c) for c in read if not self._is_fed_back(c))
        return tuple(column for column in dict.fromkeys(columns) if column != TIME)

    def _is_fed_back(self, column: str) -> bool:
        return (lag := Lag.named(column)) is not None and lag.source in self.measured_columns

    @property
    def lags(self) -> tuple[Lag, ...]:
        """The lags that the formulas read."""
        return lags_among(column for r in regressions_of(self) for column in r.design.columns)

    @property
    def predictors(self) -> tuple[str, ...]:
        """The covariates and the names of the lags, which are what `at` takes."""
        return *self.covariates, *(lag.name for lag in self.lags)

    @property
    def n_effects(self) -> int:
        """The number of random effects that each subject has."""
        return sum(regression.n_effects for regression in regressions_of(self))

    def why_held(self, covariate: str) -> str | None:
        """Return why a covariate cannot advance with time, or None if it can."""
        designs = (r.design for r in regressions_of(self) if r.design.formula is not None)
        reasons = (why_held(parse(d.formula), dict(d.levels), covariate) for d in designs)
        return next(filter(None, reasons), None)

    @property
    def state_names(self) -> list[str]:
        """The hidden states' numbers as text, and then the endpoints' columns."""
        return [*map(str, range(self.n_states)), *(e.column for e in self.endpoints)]

    @property
    def state_map(self) -> StateMap:
        """The model's state for each of the chain's, of which a chain with phases has more."""
        states = self.transitions.emission_states or range(len(self.state_names))
        return StateMap(tuple(states), self.n_states)

    def emissions(self) -> list[AbstractEmission]:
        """Return the hidden states' emission, and then those of the endpoints that have one."""
        return [self.emission, *(e.emission for e in self.endpoints if e.emission is not None)]

    def emitting_states(self) -> list[slice]:
        """Return the states that each of `emissions()` covers."""
        endpoints = enumerate(self.endpoints, self.n_states)
        scored = [slice(state, state + 1) for state, e in endpoints if e.emission is not None]
        return [slice(self.n_states), *scored]

    def factors(self) -> list[AbstractFactor]:
        """Return the factors of all the emissions: the parts that each have their own M-step."""
        return [as_term(f) for emission in self.emissions() for f in emission.factors()]

    def chain_terms(self) -> list[AbstractTerm]:
        """Return the terms of EM's objective for the initial distribution and the transitions."""
        initial = self.stored_initial
        return [initial.term(), initial.chain_term(self.transitions)]

    def terms(self) -> list[AbstractTerm]:
        """Return the terms of EM's objective. They hold all parameters, in the leaves' order."""
        return [*self.chain_terms(), *self.factors()]

    def with_factors(self, factors: Sequence[AbstractFactor]) -> Self:
        """Return the model with the parameters of these factors, and its own chain."""
        return self.with_terms([*self.chain_terms(), *factors])

    def with_terms(self, terms: Sequence[Part]) -> Self:
        """Return the model with the parameters of these terms, which are as in `terms()`."""
        return with_parameters(self, parameters_of(terms))

    def at(self, **values: object) -> Self:
        """Return the model without covariates that this one is at these values of them.

        Any random effects are 0, so it is the model of a typical subject.
        """
        if unknown := sorted(set(values) - {*self.predictors, TIME}):
            raise ModelError(f"The model's covariates are {list(self.predictors)}, not {unknown}.")
        check_complete(self)
        return map_regressions(lambda r: r.parameter_at(r.terms_at(values)), self)


HMM.initial = cast(AbstractInitial, _InitialField())


def on_template(function: Function) -> Function:
    """Mark a function that reads only the structure of a model, which its classes share."""
    return cast(
        Function,
        functools.wraps(function)(lambda model, *a, **k: function(model.template, *a, **k)),
    )


def for_each_class(function: Function) -> Function:
    """Mark a function that returns a model with another structure, which each class must get."""

    @functools.wraps(function)
    def mapped(model: HMM, *arguments: object, **options: object) -> HMM:
        return model.map_classes(lambda one: function(one, *arguments, **options))

    return cast(Function, mapped)


@compiled
def _stationary_probs(transitions: AbstractTransitions) -> Float[Array, " states"]:
    return jnp.exp(Stationary().log_stationary(transitions))


def _awaits_size(tree: PyTree) -> bool:
    """Return whether some part or regression in `tree` leaves its size to the data."""

    def awaits(node: object) -> bool:
        if isinstance(node, AbstractOverLevels):
            return node.levels is None
        if isinstance(node, Missingness) and node.time == "visit":
            chances = node.stored("chances")
            return chances.free is None and chances.layout.shape[-1] == 1
        return isinstance(node, Linear) and EVERY_TERM in node.slopes

    return any(map(awaits, jax.tree.leaves(tree, is_leaf=awaits)))


def _check_leaves(parts: PyTree) -> None:
    """Raise if a part holds an array that is no parameter."""
    for path, leaf in jax.tree.leaves_with_path(parts, is_leaf=is_stored):
        if not is_stored(leaf) and path[1:] != (jax.tree_util.GetAttrKey("probs"),):
            name = jax.tree_util.keystr(path[1:]).lstrip(".")
            raise ModelError(
                f"The field {name} of one of your parts holds "
                f"{leaf!r:.40}. Declare it with parameter(constraint), module() or "
                "eqx.field(static=True)."
            )


def check_effects(model: HMM) -> None:
    """Raise unless the model's random effects can be estimated and integrated."""
    if has_random_effects(model.stored_initial):
        raise ModelError(
            "A subject has one first state, which cannot show a random effect on the initial "
            "distribution. Leave it out, or use " + Message("LatentClasses.", "--classes.")
        )
    if model.n_effects > MAX_EFFECTS:
        raise ModelError(
            f"This model gives each subject {model.n_effects} random effects, and at most "
            f"{MAX_EFFECTS} can be integrated well. "
            + Message(
                'Each state or move has its own: for one in all, write linear("(1 | id)", '
                "random=shared()).",
                "Give fewer formulas a random term, and leave out any --random-by-state.",
            )
        )
    whole = mixtures_of(model.factors()) if model.n_effects else []
    if any(has_random_effects(mixture.components) for mixture in whole):
        raise ModelError(
            "Under a copula or a wrapper, the components of a Mixture take no random effects. Put "
            "the Mixture outside, as in Mixture(Joint(...), 2)."
        )


def check_model(model: object) -> None:
    """Raise unless `model` is an `HMM`."""
    if not isinstance(model, HMM):
        raise ModelError(f"Expected an HMM, but got a {type(model).__name__}. A Fit's is `.model`.")


def check_complete(model: HMM) -> None:
    """Raise unless `model` is an `HMM` whose parameters all have values."""
    check_model(model)
    if missing := [name for name, p in named_parameters(model).items() if p.free is None]:
        raise ModelError(
            f"The model has no value for {', '.join(missing)}. Give them, use the `.model` of a "
            "fit, or call initialize()."
        )


def _implied_states(
    emission: AbstractEmission,
    initial: AbstractInitial,
    transitions: AbstractTransitions,
    n_endpoints: int,
) -> int:
    """Return the number of hidden states that the given values imply."""
    if size := transitions.implied_states():
        return size - n_endpoints
    if size := transitions.implied_hidden_states():
        return size
    sizes = [initial.implied_states(), *(p.n_states for p in stored_in(emission))]
    if not any(sizes):
        raise ModelError("Nothing given says how many states there are. Pass n_states.")
    return max(filter(None, sizes))
