"""Coxian stays in continuous time, as an ordinary matrix of rates over the states' phases.

A stay begins in its state's first phase. From each phase the chain goes on to the next, or makes
one of the state's moves. Each phase has its own rates, and a covariate has one effect on a move.
"""

import numbers
from collections import OrderedDict
from collections.abc import Sequence
from typing import cast

import numpy as np
from jax.core import Tracer
from jaxtyping import Bool, Int

from copulahmm_jax.chains.state_map import StateMap
from copulahmm_jax.errors import ModelError, argument
from copulahmm_jax.parameters.constraints import AnyArray, namespace, rates
from copulahmm_jax.parameters.layout import Layout, Rearrangement
from copulahmm_jax.parameters.linear import Linear, Slope
from copulahmm_jax.parameters.moves import move_name
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.regression import is_regression

_PHASES = argument("phases")
MAX_PHASES = 100
Mask = Bool[np.ndarray, "phases phases"]
_NAME = "The matrix of rates"


def checked_phases(phases: Sequence[int] | None) -> tuple[int, ...]:
    """Return the argument `phases` as a tuple, which is empty if it was left out."""
    if phases is None:
        return ()
    is_list = isinstance(phases, list | tuple | range | np.ndarray) and np.ndim(phases) == 1
    if not is_list or not all(isinstance(n, numbers.Integral) and n >= 1 for n in phases):
        raise ModelError(
            "phases must list a whole number from 1 for each hidden state, such as [2, 1, 1], but "
            f"is {phases!r:.80}."
        )
    if sum(phases) > MAX_PHASES:
        raise ModelError(f"phases may add up to {MAX_PHASES}, but they add up to {sum(phases):,}.")
    return tuple(map(int, phases))


def map_of(phases: tuple[int, ...], n_endpoints: int) -> StateMap:
    """Return the model's state for each phase, and then for each endpoint."""
    counts = phases + (1,) * n_endpoints
    return StateMap(tuple(np.arange(len(counts)).repeat(counts).tolist()), len(phases))


def is_by_phase(matrix: Parameter, states: StateMap) -> bool:
    """Return whether the rates were written over the phases, or raise if they suit no states."""
    shape, size = matrix.layout.shape, len(states.entries)
    if shape[-1:] not in ((), (size,), (states.size,)):
        raise ModelError(
            f"{_NAME} has shape {shape}, but needs ({size}, {size}) for the hidden states and "
            f"endpoints, or ({states.size}, {states.size}) to give each phase its own rates."
        )
    return shape[-1:] == (states.size,)


def spread_over_phases(matrix: Parameter, states: StateMap) -> Parameter:
    """Return the rates over the phases, given those over the model's states.

    Each phase takes its state's values, priors and ties, so that stays start out exponential.
    """

    def spread(array: AnyArray) -> AnyArray:
        return array[states.states][:, states.states]

    if not is_regression(matrix):
        return _spread_baseline(matrix, states, spread)
    linear = _as_linear(matrix)
    slopes = OrderedDict((term, p.rearranged(spread, _NAME)) for term, p in linear.slopes.items())
    baseline = _spread_baseline(linear.intercept, states, spread)
    return cast(Parameter, linear.replace(slopes=slopes).around(baseline))


def _spread_baseline(matrix: Parameter, states: StateMap, spread: Rearrangement) -> Parameter:
    layout, is_onward = matrix.layout, _onward(states)
    fixed = np.where(is_onward, np.nan, np.where(_moves(states), spread(layout.fixed), 0))
    groups = None if layout.tie_numbers is None else spread(layout.tie_numbers) * _moves(states)
    wide = Layout.of(rates, fixed, layout.ties, cast(np.ndarray | None, groups))
    wide = wide.with_prior(layout.prior and layout.prior.rearranged(spread), _NAME)
    if matrix.free is None:
        return Parameter(None, wide)
    free = matrix.free if isinstance(matrix.free, Tracer) else np.asarray(matrix.free)
    xp, logs = namespace(free), matrix._scatter(free)
    exits = xp.where(layout.is_free, xp.exp(logs), np.nan_to_num(layout.fixed)).sum(1)
    # At this pace most stays reach the last phase. No rate leaves an endpoint.
    pace = (exits * np.bincount(states.states) + (layout.pattern == 0).all(1))[states.states, None]
    return Parameter(None, wide).with_coordinates(xp.where(is_onward, xp.log(pace), spread(logs)))


def as_coxian(matrix: Parameter, states: StateMap, is_drawn: bool) -> Parameter:
    """Return rates over the phases without the moves that no Coxian stay has.

    If the user has said which moves exist, so that the matrix `is_drawn`, those are an error.
    """
    exists, is_onward = matrix.layout.pattern != 0, _onward(states)
    is_extra = exists & ~(is_onward | _moves(states))
    names = states.names([*map(str, range(len(states.entries)))])
    if is_drawn and is_extra.any():
        raise ModelError(
            f"{_NAME} has the move {move_name(np.argwhere(is_extra)[0], names)!r}. A phase leads "
            "only to the next one, or to the first of another state. Set that rate to 0."
        )
    if (skipped := np.argwhere(is_onward & ~exists)).size:
        raise ModelError(
            f"{_NAME} lacks the move {move_name(skipped[0], names)!r}, so that phase is never "
            "reached. Allow the move, or lower `phases`."
        )
    has_exit = states.summed((exists & _moves(states)).sum(1)) > 0
    if (final := np.flatnonzero(~has_exit & (np.bincount(states.states) > 1))).size:
        raise ModelError(f"State {final[0]} is never left, so " + _PHASES + " must be 1 there.")
    if not is_extra.any():
        return matrix
    fixed = np.where(is_extra, 0, matrix.layout.fixed)
    return matrix.restructured(fixed, matrix.layout.ties, _NAME)


def with_effects_by_move(matrix: Parameter, states: StateMap) -> Parameter:
    """Return the rates with one coefficient a move, and none on going to the next phase."""
    if not is_regression(matrix):
        return matrix
    linear, exists = _as_linear(matrix), (matrix.layout.pattern != 0) & _moves(states)
    size = len(states.entries)
    moves = (1 + states.states[:, None] * size + states.states[None]) * exists
    slopes = ((term, _by_move(p, term, moves, states)) for term, p in linear.slopes.items())
    return cast(Parameter, linear.replace(slopes=OrderedDict(slopes)))


def _by_move(
    slope: Parameter, term: str, moves: Int[np.ndarray, "phases phases"], states: StateMap
) -> Parameter:
    """Return the slope tied within each of the numbered `moves`, and 0 elsewhere."""
    layout, is_onward = slope.layout, _onward(states)
    written = np.zeros(moves.shape, int) if layout.tie_numbers is None else layout.tie_numbers
    values = np.nan_to_num(layout.fixed)
    if slope.free is not None and not isinstance(slope.free, Tracer):
        values = np.where(layout.is_free, slope._scatter(np.asarray(slope.free)), values)
    # One number stands for every move, and says nothing of the phases.
    has_onward = values[is_onward].any() and np.ptp(values[layout.pattern != 0])
    alike = (values, written, 1 * layout.is_free)
    if has_onward or any(np.ptp(a[moves == m]) for m in {*moves[moves > 0]} for a in alike):
        raise ModelError(
            f"{f'The coefficient of {term!r}' if term else 'Each coefficient'} must be the same in "
            "all phases of a state, and 0 from one phase to the next. Write it, and the rates, "
            "over the model's states."
        )
    is_free = layout.is_free & (moves > 0)
    groups = np.where(written > 0, written + moves.max(), moves) * is_free
    # `shared` has tied the phases already, and a group of one would bind nothing.
    groups *= (np.bincount(groups.ravel())[groups] > 1) & (0 not in layout.ties)
    tied = Layout.of(Slope(rates, True), np.where(moves > 0, layout.fixed, 0), layout.ties, groups)
    empty = Parameter(None, tied.with_prior(layout.prior, _NAME))
    if slope.free is None:
        return empty.reset()
    free = slope.free if isinstance(slope.free, Tracer) else np.asarray(slope.free)
    return empty.with_coordinates(slope._scatter(free))


def _as_linear(matrix: object) -> Linear:
    if not isinstance(matrix, Linear):
        raise ModelError(
            "Rates with `phases` take a formula, and no network(). Use s() for curves."
        )
    if matrix.random is not None:
        raise ModelError(
            "Rates with " + _PHASES + " take no random effects. Leave out one or the other."
        )
    return matrix


def _onward(states: StateMap) -> Mask:
    """Return the moves from a phase to the next."""
    return states.is_within & np.eye(states.size, k=1, dtype=bool)


def _moves(states: StateMap) -> Mask:
    """Return the moves from a phase into another state."""
    return ~states.is_within & np.isin(np.arange(states.size), states.entries)[None]
