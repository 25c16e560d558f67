"""Spikes of the likelihood: finding them, ranking fits near them, and naming them.

A *unit* is one factor in one state, such as one branch's copula block in state 2.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.objective import Priors
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.linear import Slope
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import (
    is_parameter,
    layouts_of,
    named_parameters,
    stored_in,
)
from copulahmm_jax.parameters.term import Prior

# A pseudo-row costs this many nats in a unit some thirty times narrower than the data.
NARROW = 500.0
# With this many rows to a parameter, a narrow unit is no accident.
ROWS_PER_PARAMETER = 10
EMPTY = 0.5
# In logs or logits, for about one standard deviation of a term.
RUNAWAY = 10.0


class Health(NamedTuple):
    """By unit, factor after factor. `handicap` is what a pseudo-row would cost a thin unit."""

    collapsed: Bool[Array, " units"]
    narrow: Bool[Array, " units"]
    rows: Float[Array, " units"]
    handicap: Float[Array, " units"]


@compiled
def examine(model: HMM, statistics: Statistics | None, priors: Priors) -> Health:
    factors = model.factors()
    sums = [None] * len(factors) if statistics is None else statistics.emission
    each = [_examine(*row) for row in zip(factors, sums, priors.emission, strict=True)]
    return jax.tree.map(lambda *by_factor: jnp.concatenate(by_factor), *each)


def _examine(factor: AbstractFactor, statistics: Any, prior: Prior) -> Health:
    layouts = layouts_of(factor)
    size = sum(len(layout.active) for layout in layouts)
    cost = jnp.zeros(factor.n_states) - factor.penalty(prior.spread)
    own = jnp.full_like(cost, jnp.inf) if statistics is None else factor.occupancy(statistics)
    # A width that the states share rests on all their rows.
    widths = [each for each in layouts if each.constraint.dimensionless and each.n_free]
    rows = own if any(0 not in each.ties for each in widths) else own.sum()

    # So few rows can be fitted exactly. A scoring step would take long to get all the way there.
    handful = len(factor.columns) if factor.is_exact else size + 1
    on_a_handful = (cost > NARROW) & (rows > EMPTY) & (rows < handful + 0.5)
    is_thin = (rows < ROWS_PER_PARAMETER * size) & (prior.rows == 0)
    # What is lost once the unit has widened to take the pseudo-row in.
    refitted = (rows + 1) / 2 * jnp.log1p(2 * cost / (rows + 1))
    return Health(
        on_a_handful | factor.collapsed(prior.spread),
        (cost > NARROW) & (is_thin | (statistics is None)),
        own,
        jnp.where(is_thin, refitted, 0),
    )


def unit_states(model: HMM) -> np.ndarray:
    """The state of each unit."""
    hidden = np.tile(np.arange(model.n_states), len(model.emission.factors()))
    ends = [
        state
        for state, endpoint in enumerate(model.endpoints, model.n_states)
        for _ in (endpoint.emission.factors() if endpoint.emission else ())
    ]
    return np.concatenate([hidden, np.array(ends, int)])


def by_factor(model: HMM, by_unit: np.ndarray) -> list[np.ndarray]:
    return np.split(by_unit, np.cumsum([factor.n_states for factor in model.factors()])[:-1])


@functools.partial(compiled, static_argnames="has_given")
def rewound(model: HMM, start: HMM, units: list[np.ndarray], has_given: bool = False) -> HMM:
    """`model` with the widths and correlations of these units back at their starting values.

    On a spike the pseudo-row costs so much that a line search would accept any damage elsewhere.
    A closed form leaves the spike in one step, so it needs no help, but given rows rule it out.
    """

    def rewind(now: Parameter, then: Parameter, states: Any) -> Parameter:
        if not now.layout.constraint.dimensionless:
            return now
        chosen = now.pool(states.reshape(-1, *[1] * (len(now.layout.shape) - 1))) > 0
        return now.with_coordinates(jnp.where(chosen, then.coordinates, now.coordinates))

    factors = [
        now
        if now.is_exact and not has_given
        else jax.tree.map(functools.partial(rewind, states=states), now, then, is_leaf=is_parameter)
        for now, then, states in zip(model.factors(), start.factors(), units, strict=True)
    ]
    return model.with_factors(factors)


def lost_states(model: HMM, statistics: Statistics, health: Health, spiked: np.ndarray) -> int:
    """How many states are empty, or have most of their rows in a spiked unit."""
    visits, states = np.asarray(statistics.visits), unit_states(model)
    is_lost = visits < EMPTY
    is_lost[states[spiked & (np.asarray(health.rows) > visits[states] / 2)]] = True
    return int(is_lost[: model.n_states].sum())


def describe(
    model: HMM,
    statistics: Statistics,
    health: Health,
    penalised: np.ndarray,
    collapsed: np.ndarray,
    order: np.ndarray,
) -> list[str]:
    """Warnings, on the states in `order`, of which `order[i]` is called i."""
    names = {state: f"State {number}" for number, state in enumerate(order)}
    names |= {i: f"Endpoint {e.column!r}" for i, e in enumerate(model.endpoints, model.n_states)}
    visits = np.asarray(statistics.visits)
    moves: Any = model.initial_law.chain_term(model.transitions)
    departures = np.asarray(moves.departures(statistics.transitions))
    can_move = np.zeros(len(visits), bool)
    if model.transitions.has_state_axes:
        can_move = stored_in(model.transitions)[0].layout.slots.max(1) >= 0
    notes = []
    for state in order:
        if visits[state] < EMPTY:
            notes.append(
                f"{names[state]} is empty ({visits[state]:.2g} expected visits), so its parameters "
                "mean nothing. Fit fewer states."
            )
        if departures[state] < 1e-3 and can_move[state]:
            notes.append(
                f"{names[state]} is never followed by another row, so its row of the transition "
                "matrix has no data and is not an estimate."
            )
    contexts = [context for emission in model.emissions() for context in emission.contexts()]
    units = [
        (", ".join(map(repr, factor.columns)) + (f" where {context}" if context else ""), live)
        for factor, context in zip(model.factors(), contexts, strict=True)
        for live in _has_free(factor)
    ]
    each = zip(
        units, unit_states(model), np.asarray(health.rows), penalised, collapsed, strict=True
    )
    for (what, is_live), state, rows, is_penalised, is_collapsed in each:
        if state not in names:
            continue
        subject = f"{names[state]} collapsed in {what} ({rows:.3g} expected rows)"
        if is_collapsed:
            notes.append(
                f"{subject}: the likelihood grows without bound there, and the fit stopped. Leave "
                "`penalty` at its default, or raise it."
            )
        elif is_penalised:
            notes.append(
                f"{subject} and has no interior maximum, so it keeps a penalty of one pseudo-row. "
                "Fit fewer states or, if the values are tied by rounding, use Rounded."
            )
        elif is_live and rows < EMPTY and (visits[state] >= EMPTY or state >= model.n_states):
            notes.append(f"{names[state]} has no rows of {what}, so those parameters mean nothing.")
    return notes


def describe_runaways(model: HMM) -> list[str]:
    """Warnings on the coefficients that may be why a fit has no maximum to converge to."""
    return [
        f"The coefficient {name} is running to infinity: its term separates the outcomes, or the "
        "data say next to nothing about it. Take the term out, or hold it with fixed()."
        for name, p in named_parameters(model).items()
        if isinstance(p.layout.constraint, Slope)
        and p.layout.constraint.dimensionless
        and (abs(np.asarray(p.free)) > RUNAWAY).any()
    ]


def _has_free(factor: object) -> np.ndarray:
    """By state: whether the factor has a parameter of that state's own."""
    layouts = layouts_of(factor)
    own = [(each.slots >= 0) & (0 not in each.ties) for each in layouts]
    return np.any([entries.reshape(len(entries), -1).any(1) for entries in own], 0)
