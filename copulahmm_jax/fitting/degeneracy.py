"""Singularities of the likelihood: detecting a collapse, and undoing it.

The likelihood grows without bound where a scale goes to 0 on a few rows, or a correlation to 1.
A *unit* is one factor in one state, such as one branch's copula block in state 2.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.objective import Priors
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import (
    is_parameter,
    layouts_of,
)
from copulahmm_jax.parameters.term import PseudoRows

# A pseudo-row costs this many nats in a unit some thirty times narrower than the data.
NARROW = 500.0
# With this many rows to a parameter, a narrow unit is no accident.
ROWS_PER_PARAMETER = 10
# A state or unit with fewer expected rows than this is empty.
EMPTY = 0.5


class Diagnostics(NamedTuple):
    """How near each unit is to a singularity. The units are in order of factor, then of state."""

    collapsed: Bool[Array, " units"]
    # Much narrower than the data and on few rows, which counts as a collapse once a run stalls.
    narrow: Bool[Array, " units"]
    # With under `ROWS_PER_PARAMETER` rows to a parameter.
    has_few_rows: Bool[Array, " units"]
    # The expected number of rows.
    rows: Float[Array, " units"]
    # The nats that one pseudo-row would cost a unit with few rows, and 0 for any other.
    penalty_cost: Float[Array, " units"]


@functools.partial(compiled, is_light=True)
def diagnose(
    model: HMM, statistics: Statistics | None, priors: Priors, weight_scale: float
) -> Diagnostics:
    """Return the diagnostics of every unit. Without statistics, each counts as having many rows.

    A weight times `weight_scale` is a number of rows.
    """
    factors = model.factors()
    sums = [None] * len(factors) if statistics is None else statistics.emission
    rows = zip(factors, sums, priors.emission, strict=True)
    by_factor = [_diagnose(*row, weight_scale) for row in rows]
    if not by_factor:
        no_flags, no_numbers = jnp.zeros(0, bool), jnp.zeros(0)
        return Diagnostics(no_flags, no_flags, no_flags, no_numbers, no_numbers)
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *by_factor)


def _diagnose(
    factor: AbstractFactor, statistics: PyTree, prior: PseudoRows, weight_scale: float
) -> Diagnostics:
    layouts = layouts_of(factor)
    size = sum(len(layout.active) for layout in layouts)
    cost = jnp.zeros(factor.n_states) - factor.penalty(prior.spread)
    by_state = jnp.full_like(cost, jnp.inf) if statistics is None else factor.occupancy(statistics)
    by_state *= weight_scale
    # A scale that the states share rests on all their rows.
    scales = [layout for layout in layouts if layout.constraint.dimensionless and layout.n_free]
    pooled = [jnp.where(layout.partners, by_state[None], 0).sum(1) for layout in scales]
    rows = jnp.stack(pooled).min(0) if pooled else by_state.sum()

    # So few rows can be fitted exactly. A scoring step would take long to get all the way there.
    exact_rows = len(factor.columns) if factor.is_exact else size + 1
    fits_exactly = (cost > NARROW) & (rows > EMPTY) & (rows < exact_rows + 0.5)
    has_few_rows = rows < ROWS_PER_PARAMETER * size
    is_exposed = has_few_rows & (prior.rows == 0)
    # A pseudo-row that costs c widens a normal variance on n rows by about 1 + 2c / (n + 1).
    cost_after_refit = (rows + 1) / 2 * jnp.log1p(2 * cost / (rows + 1))
    return Diagnostics(
        collapsed=fits_exactly | factor.collapsed(prior.spread),
        narrow=(cost > NARROW) & (is_exposed | (statistics is None)),
        has_few_rows=jnp.broadcast_to(has_few_rows, cost.shape),
        rows=by_state,
        penalty_cost=jnp.where(is_exposed, cost_after_refit, 0),
    )


def unit_states(model: HMM) -> Int[np.ndarray, " units"]:
    """Return the state of each unit."""
    states = np.arange(len(model.state_names))
    pairs = zip(model.emissions(), model.emitting_states(), strict=True)
    by_factor = [states[covered] for emission, covered in pairs for _ in emission.factors()]
    return np.concatenate([states[:0], *by_factor])


def by_factor(
    model: HMM, by_unit: Shaped[np.ndarray, " units"]
) -> list[Shaped[np.ndarray, " states"]]:
    """Split an array by unit into one array for each factor."""
    return np.split(by_unit, np.cumsum([factor.n_states for factor in model.factors()], dtype=int))[
        :-1
    ]


@functools.partial(compiled, static_argnames="has_given")
def reset_scales(
    model: HMM, start: HMM, units: list[Bool[np.ndarray, " states"]], has_given: bool = False
) -> HMM:
    """Return `model` with the scales and correlations of these units back at those of `start`.

    Near a singularity a pseudo-row costs so much that a line search would accept any damage
    elsewhere. A factor with a closed-form M-step gets away in one step, so it is left as it is,
    unless `given` rows rule the closed form out.
    """

    def reset(now: Parameter, then: Parameter, states: Bool[np.ndarray, " states"]) -> Parameter:
        if not now.layout.constraint.dimensionless:
            return now
        chosen = now.pool(jnp.expand_dims(states, range(1, len(now.layout.shape)))) > 0
        return now.with_coordinates(jnp.where(chosen, then.coordinates, now.coordinates))

    factors = [
        now
        if now.is_exact and not has_given
        else jax.tree.map(functools.partial(reset, states=states), now, then, is_leaf=is_parameter)
        for now, then, states in zip(model.factors(), start.factors(), units, strict=True)
    ]
    return model.with_factors(factors)


def minor_units(
    model: HMM, visits: Float[np.ndarray, " states"], diagnostics: Diagnostics
) -> Bool[np.ndarray, " units"]:
    """Return the units that hold under half of their state's rows, as a rare branch does."""
    rows, totals = np.asarray(diagnostics.rows), visits[unit_states(model)]
    if isinstance(model, LatentClasses) and model.has_own_emissions and len(rows):
        # A state's rows in one class are about those of its fullest unit there.
        shape = model.n_classes, model.template.emission.n_factors, model.n_states
        fullest = rows[: np.prod(shape)].reshape(shape).max(1, keepdims=True, initial=0)
        totals[: np.prod(shape)] = np.broadcast_to(fullest, shape).ravel()
    return rows < totals / 2


def lost_states(
    model: HMM, visits: Float[np.ndarray, " states"], units: Bool[np.ndarray, " units"]
) -> int:
    """Return how many hidden states are empty, or have one of these units."""
    is_lost = visits < EMPTY
    is_lost[unit_states(model)[units]] = True
    return int(is_lost[: model.n_states].sum())


def has_own_parameters(factor: AbstractFactor) -> Bool[np.ndarray, " states"]:
    """Return, for each state, whether the factor has a free parameter of that state alone."""
    is_free = [
        (x.slots >= 0).reshape(x.shape[0], -1).any(1) & (x.partners.sum(1) == 1) & (0 not in x.ties)
        for x in layouts_of(factor)
    ]
    return np.any(is_free, 0)
