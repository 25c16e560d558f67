"""The warnings of a fit: the reasons to distrust its best run, in words."""

import itertools
from typing import cast

import jax
import numpy as np
from jaxtyping import Int

from copulahmm_jax.chains.base import AbstractTransitions
from copulahmm_jax.chains.changing import MOST_MOVES, Gaps
from copulahmm_jax.engine.blocks import items_of
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.decoding import posteriors
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.errors import Message
from copulahmm_jax.fitting import ridges
from copulahmm_jax.fitting.advice import prior_advice
from copulahmm_jax.fitting.degeneracy import (
    EMPTY,
    Diagnostics,
    by_factor,
    has_own_parameters,
    unit_states,
)
from copulahmm_jax.fitting.multistart import MultiStart
from copulahmm_jax.fitting.run import Run, Status
from copulahmm_jax.model.advancing import moments_read
from copulahmm_jax.model.at_covariates import distinct, transition_matrices
from copulahmm_jax.model.class_order import class_sizes
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.covariates import terms_on
from copulahmm_jax.model.exact_times import may_have_stayed
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import state_moves
from copulahmm_jax.model.state_masks import allowed_states
from copulahmm_jax.parameters.part import parameters_of, reported, stored_in

Order = Int[np.ndarray, " states"]
MAX_NAMED = 6
# Classes whose coordinates differ by less than this are the same.
SAME_CLASS = 1e-3
_UNFINISHED = {
    Status.MAX_ITER: "The fit did not converge in {steps} steps. "
    + Message("Raise max_iter, or refit its model.", "Raise --max-iter."),
    Status.STALLED: "The fit did not converge: it stalled before a maximum. "
    + Message("Try more starts, or fewer states.", "Raise --restarts, or lower --states."),
}


def describe(search: MultiStart, order: Order) -> list[str]:
    """Return the warnings on the search's best run, in which state `order[i]` is called i."""
    run = search.best
    assert run.statistics is not None and run.diagnostics is not None
    unfinished = _UNFINISHED.get(run.status)
    classes = run.model.classes if isinstance(run.model, LatentClasses) else [run.model]
    return [
        *([unfinished.format(steps=run.steps)] if unfinished else []),
        *_on_states(run, run.statistics, run.diagnostics, order),
        *_on_classes(run),
        *_on_ridges(run, run.statistics, run.diagnostics, search.runs[0].start, order),
        *_on_exact_times(run.model, run.data),
        *next(filter(None, (_on_fast_rates(one, run.data) for one in classes)), []),
    ]


def _on_classes(run: Run) -> list[str]:
    """Return the warnings on latent classes that are empty, or are one and the same."""
    model, data = run.model, run.data
    if not isinstance(model, LatentClasses):
        return []
    sizes = run.weight_scale * data.executor.over_hosts(class_sizes(model, data.source.panel))
    notes = [
        f"Class {number} is empty ({size:.2g} expected subjects), so its parameters mean nothing. "
        "Fit fewer classes."
        for number, size in enumerate(sizes)
        if size < EMPTY
    ]
    points = [Coordinates(one).centre for one in model.classes]
    return notes + [
        f"Classes {first} and {second} are the same, so their probabilities mean nothing. Fit "
        "fewer classes or, if they started alike, leave their values or `probs` out."
        for first, second in itertools.combinations(range(model.n_classes), 2)
        if np.allclose(points[first], points[second], SAME_CLASS, SAME_CLASS)
    ]


def _on_fast_rates(model: HMM, data: Prepared) -> list[str]:
    """Return the warning on gaps with more moves than the steps of changing rates can follow."""
    panel, gaps = data.source.panel, data.likelihood.groups[0].blocks.transitions
    if not isinstance(gaps, Gaps) or gaps.course.is_stepwise:
        return []
    rows = np.flatnonzero(panel.goes_on)
    terms = terms_on(model.transitions, *moments_read(panel, rows, dict(gaps.course.paces)))
    terms, places = distinct(terms, len(terms[0]))
    fastest = transition_matrices(model, terms).sum(2).max(1)[places].reshape(len(rows), -1).mean(1)
    if not (count := (fastest * np.diff(panel.time)[rows] > MOST_MOVES).sum()):
        return []
    return [
        f"In {count:,} gaps some state's mean stay is under 1/{MOST_MOVES} of the gap. "
        "Changing rates are followed less accurately there. Merge such a state with its "
        "neighbour, or give the rate a prior."
    ]


def _on_exact_times(model: HMM, data: Prepared) -> list[str]:
    """Return the warning on rows at exact times that may be moves and may be none, if any."""
    panel = data.source.panel
    if panel.exact is None or data.executor.spans_hosts:
        return []
    masks = allowed_states(model, panel)
    assert masks.steps.exact is not None
    if masks.allowed is not None and (masks.allowed.sum(1) == 1).all():
        return []
    is_open = may_have_stayed(np.asarray(posteriors(model, data), float)[panel.order])
    if not (count := (is_open & masks.steps.exact.may_move).sum()):
        return []
    return [
        f"On {count:,} of the `exact` rows it is open whether the state changed. Each adds the "
        "density of a move to the probability of none, so the estimates depend on the unit of "
        "time. Mark as exact only rows whose state and that of the row before settle it."
    ]


def _on_states(
    run: Run, statistics: Statistics, diagnostics: Diagnostics, order: Order
) -> list[str]:
    """Return the warnings on empty and collapsed states."""
    whole, model, weight_scale = run.model, run.model.template, run.weight_scale
    names = {state: f"State {number}" for number, state in enumerate(order)}
    names |= {i: f"Endpoint {e.column!r}" for i, e in enumerate(model.endpoints, model.n_states)}
    visits = weight_scale * np.asarray(statistics.visits)
    chain = cast(AbstractTransitions, model.stored_initial.chain_term(model.transitions))
    by_class = [
        np.asarray(chain.departures(sums))
        for sums in jax.device_get(items_of(statistics.transitions))
    ]
    departures = weight_scale * np.sum(by_class, 0)
    can_move, states = np.zeros(len(departures), bool), model.state_map
    if model.transitions.has_state_axes:
        can_move = stored_in(model.transitions)[0].layout.slots.max(1) >= 0
    if model.transitions.is_timed:
        # A state that is entered within a gap is at risk for the rest of it.
        can_move &= ~np.asarray(model.transitions.allowed).any(0)
    if len(departures) == states.size:
        departures, can_move = states.summed(departures), states.summed(~can_move) == 0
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
    n_own = len(whole.emission) if isinstance(whole.emission, tuple) else 0
    contexts = [
        (f" where {context}" if context else "") + f" of class {number}" * (number < n_own)
        for number, emission in enumerate(whole.emissions())
        for context in emission.contexts()
    ]
    units = [
        (", ".join(map(repr, factor.columns)) + context, has_free)
        for factor, context in zip(whole.factors(), contexts, strict=True)
        for has_free in has_own_parameters(factor)
    ]
    places = unit_states(whole), np.asarray(diagnostics.rows)
    by_unit = zip(units, *places, run.penalised, run.collapsed, strict=True)
    for (columns, has_free), state, rows, is_penalised, is_collapsed in by_unit:
        if state not in names:
            continue
        subject = f"{names[state]} collapsed in {columns} ({rows:.3g} expected rows)"
        if is_collapsed:
            notes.append(
                f"{subject}: the likelihood grows without bound there, and the fit "
                "stopped. "
                + Message("Leave `penalty`", "Leave --penalty")
                + " at its default, or raise it."
            )
        elif is_penalised:
            notes.append(
                f"{subject} and has no interior maximum, so it keeps a penalty of one "
                "pseudo-row. Fit fewer states or, if the values are tied by rounding, "
                + Message("use Rounded.", "fit with --rounded.")
            )
        elif has_free and rows < EMPTY and (visits[state] >= EMPTY or state >= model.n_states):
            notes.append(
                f"{names[state]} has no rows of {columns}, so those parameters mean nothing."
            )
    return notes


def _on_ridges(
    run: Run, statistics: Statistics, diagnostics: Diagnostics, start: HMM, order: Order
) -> list[str]:
    """Return the warning on parameters that run to infinity, if any. They lay near `start`."""
    model, data = run.model, run.plain_data
    if not ridges.can_judge(model) or run.status is Status.COLLAPSED:
        return []
    is_far = ridges.saturated(model, statistics)
    if run.status in _UNFINISHED:
        is_far |= ridges.extremes(model, data)
    if not (runaway := run.runaway | {*np.flatnonzero(is_far).tolist()}):
        return []
    blocks, moves = [*ridges.blocks_of(model)], state_moves(model, order)
    masks = [
        np.isin(block.parameter.layout.slots, [n - block.place.start for n in runaway])
        & (block.parameter.layout.slots >= 0)
        for block in blocks
    ]
    # A unit without rows has a warning of its own.
    has_rows = by_factor(model, np.asarray(diagnostics.rows) >= EMPTY)
    pairs = zip(model.factors(), has_rows, strict=True)
    used = [rows for factor, rows in pairs for _ in parameters_of(factor)]
    for mask, rows in zip(masks[len(masks) - len(used) :], used, strict=True):
        mask[~rows] = False
    # An intercept follows a coefficient that runs away, and stops when that does.
    followers = [b.intercept for b, mask in zip(blocks, masks, strict=True) if mask.any()]
    paths, names = [], []
    for path, block, mask, move in zip(reported(model), blocks, masks, moves, strict=True):
        if mask.any() and block.place not in followers:
            paths.append(path)
            names += [f"{path}{entry.tolist()}" for entry in np.argwhere(move(mask))]
    if not names:
        return []
    shown = ", ".join(names[:MAX_NAMED])
    shown += f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return [
        f"The fit runs to infinity in {shown}: values far from these fit as well, so they are not "
        "estimates. Simplify the model" + Message(prior_advice(model, paths, data, start), ".")
    ]
