"""The states that each row may be in, given its endpoint flags and any known state."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.chains.base import Exact, Steps
from copulahmm_jax.data.closing import CENSORED, GAP
from copulahmm_jax.data.known_states import highest_states, named_states
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.times import time_unit
from copulahmm_jax.errors import DataError, Message
from copulahmm_jax.model.exact_times import check_takes_exact
from copulahmm_jax.model.hmm import HMM, on_template
from copulahmm_jax.model.open_gaps import (
    Mask,
    are_entries,
    follows_at_once,
    holds_visit,
    open_cells,
    open_columns,
    right_flags,
    time_columns,
)
from copulahmm_jax.parameters.constraints import AnyArray, namespace

Rows = Bool[Array, " rows"]


class StateMasks(NamedTuple):
    """What the endpoint flags and known states of a panel say about each row.

    `allowed` holds the states that a row may be in.

    `exits` numbers each row's line of `leaving`, the states that the visit may lead to according
    to its `after_visit` flags. Both are None without such flags.

    Nothing is recorded after an entry. So where a missing flag leaves an entry open, `records` says
    which rows record something (line 0) and which have such a row after them (line 1).

    In a chain of steps, a closing row that holds no visit is `unfinished`. The recursion gives it
    the state in which its step will end, which may be an endpoint, while the subject is still in
    the state of the row before. None stands for no such row.
    """

    allowed: Bool[np.ndarray, "rows states"] | None
    exits: Int[np.ndarray, " rows"] | None
    leaving: Bool[np.ndarray, "kinds states"] | None
    records: Bool[np.ndarray, "rows 2"] | None
    steps: Steps
    unfinished: Mask | None


@on_template
def check_times(model: HMM, panel: Panel) -> None:
    """Raise if the model needs times that the panel lacks, or times in another unit."""
    if panel.exact is not None:
        check_takes_exact(model)
    if model.transitions.is_timed and panel.time_column is None and panel.n_rows > panel.n_subjects:
        raise DataError(
            f"{type(model.transitions).__name__} needs the time of each row, and this "
            "panel has none. Name their column"
            + Message(", as in Panel.from_frame(table, id=..., time=...).", " with --time.")
        )
    if model.time_unit == "numbers" and panel.time_column is not None:
        time_unit(panel.time_cells, model.time_unit)


class Evidence(NamedTuple):
    """What the rows say of their states, in NumPy arrays from a panel or JAX's from a `Batch`."""

    # For each endpoint 1, 0, or NaN if it is missing.
    flags: Float[Array, "rows endpoints"]
    # For each measured column, the rows that have a value.
    measured: dict[str, Rows]
    # The states among which each row's is known to lie. A row that names none may be in any.
    named: Bool[Array, "rows states"] | None
    goes_on: Rows
    last_row: Int[Array, " rows"]
    time: Float[Array, " rows"]
    is_closing: Rows
    # The rows with a value that is right-censored by the end of follow-up, and those with others.
    has_open_value: Rows
    holds_visit: Rows
    # Whether an endpoint has rows of its own that only say how the visit before ended.
    follows_at_once: Bool[Array, "#rows endpoints"]
    outlived: Rows | None
    is_exact: Rows | None


class Inferred(NamedTuple):
    """The fields of `StateMasks` in full, whether or not any row needs them."""

    allowed: Bool[Array, "rows states"]
    # For each `after_visit` flag: 1 if the visit ended in the endpoint, 0 if not, 2 if unknown.
    endings: Int[Array, "rows endpoints"]
    records: Bool[Array, "rows 2"]
    steps: Steps
    unfinished: Rows
    is_entry: Rows


def infer_states(model: HMM, rows: Evidence) -> Inferred:
    """Return what the evidence allows. Nothing is checked: a contradiction allows no state."""
    xp, hidden, is_timed = namespace(rows.time), model.n_states, model.transitions.is_timed
    after_visit = np.array([[endpoint.after_visit for endpoint in model.endpoints]], bool)
    on_visit = after_visit & ~rows.follows_at_once
    is_bare = rows.is_closing & ~rows.holds_visit
    flags = xp.where(is_bare[:, None], np.nan, rows.flags)
    is_flagged, is_entry = (flags == 1).any(1), ((flags == 1) & ~on_visit).any(1)

    def any_of(masks: Iterable[Rows]) -> Rows:
        return functools.reduce(operator.or_, masks, xp.zeros_like(is_bare))

    is_recorded = any_of([is_flagged, rows.is_closing, *rows.measured.values()])
    n_recorded = xp.cumsum(is_recorded)
    is_followed = n_recorded[rows.last_row] > n_recorded
    in_endpoints = []
    for e, endpoint in enumerate(model.endpoints):
        scored = () if endpoint.emission is None else endpoint.emission.columns
        has_other = any_of(seen for name, seen in rows.measured.items() if name not in scored)
        has_scored = any_of(seen for name, seen in rows.measured.items() if name in scored)
        is_open = xp.isnan(flags[:, e]) & ~is_flagged & ~has_other
        # An endpoint that would have followed the last visit at once cannot end an open step.
        may_end = is_bare & (not (is_timed or endpoint.after_visit))
        may_end &= has_scored | ~rows.follows_at_once[:, e]
        may_enter = (flags[:, e] == 1) | (is_open & (may_end | ~rows.is_closing))
        in_endpoints.append(may_enter & ~on_visit[:, e])
    allowed = xp.stack([~is_entry] * hidden + in_endpoints, 1)
    if rows.named is not None:
        allowed &= rows.named | ~rows.named.any(1, keepdims=True)

    # A flag tells how its visit ended, and so does the lack of an entry by the time of a cut.
    is_told = on_visit & ~is_entry[:, None] & ~xp.isnan(flags)
    if rows.outlived is not None:
        is_told |= rows.outlived[:, None] & after_visit
    steps = Steps(
        is_taken=rows.goes_on | is_told.any(1),
        gap=xp.where(rows.goes_on, xp.roll(rows.time, -1) - rows.time, 0),
        is_entry=xp.where(rows.goes_on, xp.roll(is_entry, -1), is_flagged & ~is_entry),
        n_hidden=hidden,
    )
    if rows.is_exact is not None:
        # A move is there only if the row records something, and an entry is its moment's only one.
        may_move = is_entry | (rows.holds_visit & ~is_flagged)
        is_stay = rows.goes_on & xp.roll(rows.is_exact, -1)
        steps = steps._replace(exact=Exact(is_stay, is_stay & xp.roll(may_move, -1)))
    # An open gap shows that the subject was alive, even in a table without closing rows.
    may_end = allowed[:, hidden:].any(1) & ~is_flagged
    is_bare |= may_end & rows.has_open_value & ~rows.holds_visit
    unfinished = is_bare & xp.roll(rows.goes_on, 1) & (not is_timed)
    endings, records = xp.where(is_told, flags == 1, 2), xp.stack([is_recorded, is_followed], 1)
    return Inferred(allowed, endings, records, steps, unfinished, is_entry)


def leaving_states(
    endings: Int[Array, "kinds endpoints"], n_hidden: int
) -> Bool[Array, "1+kinds states"]:
    """Return the states to which each kind of visit may lead, below a line that rules none out."""
    xp = namespace(endings)
    endings = xp.pad(endings, ((1, 0), (n_hidden, 0)), constant_values=2)
    return xp.where((endings == 1).any(1, keepdims=True), endings == 1, endings != 0)


@on_template
def allowed_states(model: HMM, panel: Panel) -> StateMasks:
    """Return the masks of a panel's rows, or raise if its flags and values disagree."""
    check_times(model, panel)
    has_roles = panel.state is not None or panel.exact is not None
    if not (model.endpoints or has_roles or panel.is_closing.any()):
        goes_on, gap = panel.goes_on, np.broadcast_to(0.0, panel.n_rows)
        if model.transitions.is_timed:
            gap = np.diff(panel.time, append=0) * goes_on
        steps = Steps(goes_on, gap, np.zeros_like(goes_on), model.n_states)
        return StateMasks(None, None, None, None, steps, None)
    evidence = _evidence(model, panel)
    _check_flags(model, panel, evidence)
    inferred, hidden = infer_states(model, evidence), model.n_states
    allowed, endings, records, unfinished = (
        np.asarray(array)
        for array in (inferred.allowed, inferred.endings, inferred.records, inferred.unfinished)
    )
    if panel.state is not None:
        _check_known(panel, allowed, records[:, 1], hidden)
    exits = leaving = None
    if flags_visits(model, panel).any() or (endings < 2).any():
        _, first, kinds = np.unique(endings @ 3 ** np.arange(endings.shape[1]), True, True)
        exits, leaving = kinds + 1, np.asarray(leaving_states(inferred.endings[first], hidden))
    return StateMasks(
        allowed=allowed if model.endpoints or panel.state is not None else None,
        exits=exits,
        leaving=leaving,
        records=records if (records[:, 1] & allowed[:, hidden:].any(1)).any() else None,
        steps=inferred.steps,
        unfinished=unfinished if unfinished.any() else None,
    )


def states_named(model: HMM, panel: Panel) -> Bool[np.ndarray, "rows states"] | None:
    """Return the states that each row's `state` cell names, or raise if the model lacks one."""
    if panel.state is None:
        return None
    size = len(model.state_names)
    if (rows := np.flatnonzero(highest_states(panel.state, panel.state_sets) >= size)).size:
        problem = f"the model's states are 0 to {size - 1}. Recode this one, or add states."
        raise panel.error(rows, panel.state_column, problem)
    named = named_states(panel.state, panel.state_sets, size)
    if panel.state_sets and (rows := np.flatnonzero(names_only_endpoints(model, named))).size:
        problem = (
            "this set holds only endpoints, so the entry would count towards no endpoint's risk. "
            "Name one of them, or give entries of unknown kind an endpoint of their own."
        )
        raise panel.error(rows, panel.state_column, problem)
    return named


def names_only_endpoints(
    model: HMM, named: Bool[AnyArray, "rows states"]
) -> Bool[AnyArray, " rows"]:
    """Return the rows whose set of states holds several endpoints, and no hidden state."""
    return (named.sum(1) > 1) & ~named[:, : model.n_states].any(1)


def _evidence(model: HMM, panel: Panel) -> Evidence:
    flags = np.array([panel.flags(endpoint.column) for endpoint in model.endpoints], float)
    at_once = [[follows_at_once(model, endpoint, panel) for endpoint in model.endpoints]]
    open_values = [np.zeros(panel.n_rows, bool), *open_cells(model, panel).values()]
    fields = {
        "flags": flags.reshape(-1, panel.n_rows).T,
        "measured": {column: ~panel.is_blank(column) for column in model.measured_columns},
        "named": states_named(model, panel),
        "goes_on": panel.goes_on,
        "last_row": panel.lasts[panel.subject],
        "time": panel.time,
        "is_closing": panel.is_closing,
        "has_open_value": np.logical_or.reduce(open_values),
        "holds_visit": holds_visit(model, panel),
        "follows_at_once": np.array(at_once, bool),
        "outlived": panel.outlived,
        "is_exact": panel.exact,
    }
    return Evidence(**fields)


def _check_flags(model: HMM, panel: Panel, rows: Evidence) -> None:
    """Raise if an endpoint's flag contradicts another flag, a value or a later row."""
    is_flagged = np.asarray(rows.flags) == 1
    for flagged, endpoint in zip(is_flagged.T, model.endpoints, strict=True):
        if (faults := np.flatnonzero(panel.is_closing & flagged)).size:
            problem = "a closing row says that the subject has reached no endpoint. Clear one flag."
            raise panel.error(faults, endpoint.column, problem)
    is_double, on_visits = is_flagged.sum(1) > 1, flags_visits(model, panel)
    for flagged, endpoint, on_visit in zip(is_flagged.T, model.endpoints, on_visits, strict=True):
        _check_final(panel, endpoint.column, flagged, is_double, np.asarray(rows.last_row))
        if not on_visit:
            scored = () if endpoint.emission is None else endpoint.emission.columns
            unscored = {c: np.asarray(seen) for c, seen in rows.measured.items() if c not in scored}
            _check_entry(model, panel, endpoint.column, flagged, unscored)


@on_template
def flags_visits(model: HMM, panel: Panel) -> Bool[np.ndarray, " endpoints"]:
    """Return for each endpoint whether the panel flags it on a living visit, and not on an entry.

    An `after_visit` endpoint also reads a table in which each entry follows its visit at once.
    """
    on_visits = [e.after_visit and not follows_at_once(model, e, panel) for e in model.endpoints]
    return np.array(on_visits, bool)


def _check_final(
    panel: Panel, column: str, is_flagged: Mask, is_double: Mask, last_row: np.ndarray
) -> None:
    """Raise unless the endpoint is flagged only on last rows, and alone."""
    rows = np.flatnonzero(is_flagged)
    if (early := rows[last_row[rows] != rows]).size:
        problem = (
            f"this row comes after the subject reached the endpoint {column!r}. Remove it, correct "
            "the times, or set the flag on the subject's last row only."
        )
        raise panel.error(early + 1, column, problem)
    if (double := rows[is_double[rows]]).size:
        raise panel.error(double, column, "another endpoint is flagged here too. Keep the first.")


def _check_entry(
    model: HMM, panel: Panel, column: str, is_flagged: Mask, unscored: dict[str, Mask]
) -> None:
    """Raise if an entry holds a value that nothing scores, or is a first row."""
    way_out = "If the flag says how this visit ended, " + Message(
        f"use Endpoint({column!r}, after_visit=True)", f"fit with --after-visit {column!r}"
    )
    for name, is_seen in unscored.items():
        rows = np.flatnonzero(is_flagged & is_seen)
        if panel.closing is not None and name in open_columns(model, panel):
            if name == GAP:  # An endpoint without a gap of its own follows the visit at once.
                rows = rows[panel.numbers(GAP)[rows] != 0]
            if rows.size and are_entries(model, panel, is_flagged):
                problem = f"this gap ends in {column!r}, which has no margin for it. " + Message(
                    f"Write Endpoint({column!r}, emission=Joint({{{name!r}: "
                    f"Censored(Exponential(), {panel.closing.column!r})}})).",
                    f"Fit with --endpoint {column} --at-entry {name}.",
                )
                raise panel.error(rows, name, problem)
        if rows.size:
            problem = (
                f"this row is the entry to {column!r}, which does not score this value. "
                + way_out
                + "; otherwise leave the cell blank, or "
                + Message("give the endpoint an emission.", "name its column with --at-entry.")
            )
            raise panel.error(rows, name, problem)
    if (rows := panel.starts[is_flagged[panel.starts]]).size:
        problem = (
            "a subject cannot begin in an endpoint. "
            + way_out
            + "; otherwise give every subject a first row for the start of follow-up, with "
            "a flag of 0 and blank measurements."
        )
        raise panel.error(rows, column, problem)


def _check_known(panel: Panel, allowed: np.ndarray, is_followed: Mask, n_hidden: int) -> None:
    """Raise if a known state is one that its row rules out."""
    is_possible = allowed[:, :n_hidden].any(1) | (allowed.any(1) & ~is_followed)
    if (rows := np.flatnonzero(~is_possible)).size:
        problem = "this state contradicts the row's endpoint flags or values. Correct one of them."
        raise panel.error(rows, panel.state_column, problem)


def optional_flags(model: HMM) -> list[str]:
    """Return the yes/no columns that a table of living subjects has no need of."""
    times = time_columns(model)
    open_flags = [f for column, f in right_flags(model).items() if column in times or f == CENSORED]
    return list(dict.fromkeys([*(endpoint.column for endpoint in model.endpoints), *open_flags]))
