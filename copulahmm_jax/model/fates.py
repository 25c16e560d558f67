"""What endpoint flags and known states say about each row."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from copulahmm_jax.chains.base import Steps
from copulahmm_jax.data.closing import GAP
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.times import time_unit
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import (
    Mask,
    are_entries,
    follows_at_once,
    holds_visit,
    open_cells,
    open_columns,
)


class Fates(NamedTuple):
    """`allowed` holds the states that a row may be in.

    `exits` numbers each row's line of `leaving`, the states that the visit may lead to according
    to its `after_visit` flags. Both are None without such flags.

    Nothing is recorded after an entry. So where a blank flag leaves an entry open, `records` says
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


def check_times(model: HMM, panel: Panel) -> None:
    if model.transitions.is_timed and panel.time_column is None and panel.n_rows > panel.n_subjects:
        raise DataError(
            f"{type(model.transitions).__name__} needs the time of each row, and this panel has "
            "none. Name their column, as in Panel.from_frame(table, id=..., time=...)."
        )
    if model.time_unit == "numbers" and panel.time_column is not None:
        time_unit(panel.time_cells, model.time_unit)


def read_fates(model: HMM, panel: Panel) -> Fates:
    check_times(model, panel)
    goes_on = panel.goes_on
    gap = np.diff(panel.time, append=0) * goes_on
    steps = Steps(goes_on, gap, np.zeros_like(goes_on), model.n_states)
    closing = panel.is_closing
    is_bare = closing & ~holds_visit(model, panel) if closing.any() else closing
    if not model.endpoints and panel.state is None:
        return Fates(None, None, None, None, steps, _unfinished(model, panel, is_bare, None))
    hidden, size = model.n_states, len(model.state_names)
    flags = np.zeros((panel.n_rows, len(model.endpoints)))
    for e, endpoint in enumerate(model.endpoints):
        flags[:, e] = panel.flags(endpoint.column)
        if (rows := np.flatnonzero(closing & (flags[:, e] == 1))).size:
            problem = "a closing row says that the subject has reached no endpoint. Clear one flag."
            raise panel.error(rows, endpoint.column, problem)
    flags[is_bare] = np.nan
    is_after = flags_visits(model, panel)
    is_flagged = (flags == 1).any(1)
    is_entry = (flags[:, ~is_after] == 1).any(1)
    last_row = panel.lasts[panel.subject]

    measured = {column: ~panel.is_blank(column) for column in model.measured_columns}
    is_recorded = np.logical_or.reduce([is_flagged, closing, *measured.values()])
    n_recorded = np.cumsum(is_recorded)
    is_followed = n_recorded[last_row] > n_recorded

    allowed = np.zeros((panel.n_rows, size), bool)
    allowed[:, :hidden] = ~is_entry[:, None]
    for e, endpoint in enumerate(model.endpoints):
        _check_final(panel, endpoint.column, flags[:, e] == 1, (flags == 1).sum(1) > 1, last_row)
        if not is_after[e]:
            scored = () if endpoint.emission is None else endpoint.emission.columns
            unscored = {name: seen for name, seen in measured.items() if name not in scored}
            _check_entry(model, panel, endpoint.column, flags[:, e] == 1, unscored)
            is_open = np.isnan(flags[:, e]) & ~is_flagged & ~np.any([*unscored.values()], 0)
            # An endpoint that would have followed the last visit at once cannot end an open step.
            may_end = is_bare & (not (model.transitions.is_timed or endpoint.after_visit))
            if follows_at_once(model, endpoint, panel):
                may_end &= np.any([measured[name] for name in scored], 0)
            allowed[:, hidden + e] = (flags[:, e] == 1) | (is_open & (may_end | ~closing))
    if panel.state is not None:
        is_hidden = np.arange(size) < hidden
        allowed &= _known(panel, panel.state, allowed & (is_hidden | ~is_followed[:, None]))
    is_overruled = is_followed & np.any(allowed[:, hidden:], 1)
    records = np.stack([is_recorded, is_followed], 1) if is_overruled.any() else None
    # A flag tells how its visit ended, and so does the lack of an entry by the time of a cut.
    is_told = is_after & ~is_entry[:, None] & ~np.isnan(flags)
    if panel.outlived is not None:
        is_told[panel.outlived] |= [endpoint.after_visit for endpoint in model.endpoints]
    steps = steps._replace(
        is_taken=goes_on | is_told.any(1),
        is_entry=np.where(goes_on, np.roll(is_entry, -1), is_flagged & ~is_entry),
    )
    unfinished = _unfinished(model, panel, is_bare, allowed[:, hidden:].any(1) & ~is_flagged)
    if not (is_after.any() or is_told.any()):
        return Fates(allowed, None, None, records, steps, unfinished)

    said = np.where(is_told, flags == 1, 2)
    _, first, exits = np.unique(said @ 3 ** np.arange(len(is_after)), True, True)
    said = np.pad(said[first], ((0, 0), (hidden, 0)), constant_values=2)
    leaving = np.where((said == 1).any(1, keepdims=True), said == 1, said != 0)
    # Line 0 rules nothing out.
    leaving = np.concatenate([np.ones((1, size), bool), leaving])
    return Fates(allowed, exits + 1, leaving, records, steps, unfinished)


def flags_visits(model: HMM, panel: Panel) -> Bool[np.ndarray, " endpoints"]:
    """Return for each endpoint whether the panel flags it on a living visit, and not on an entry.

    An `after_visit` endpoint also reads a table in which each entry follows its visit at once.
    """
    each = [e.after_visit and not follows_at_once(model, e, panel) for e in model.endpoints]
    return np.array(each, bool)


def _unfinished(model: HMM, panel: Panel, is_bare: Mask, may_end: Mask | None) -> Mask | None:
    """An open gap shows that the subject was alive, even in a panel without closing rows."""
    if model.transitions.is_timed:
        return None
    if may_end is not None and may_end.any():
        is_open = np.any([*open_cells(model, panel).values()], 0)
        is_bare = is_bare | (may_end & is_open & ~holds_visit(model, panel))
    found = is_bare & np.roll(panel.goes_on, 1)
    return found if found.any() else None


def _check_final(
    panel: Panel, column: str, is_flagged: Mask, is_double: Mask, last_row: np.ndarray
) -> None:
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
    way_out = f"If the flag says how this visit ended, use Endpoint({column!r}, after_visit=True)"
    for name, is_seen in unscored.items():
        rows = np.flatnonzero(is_flagged & is_seen)
        if panel.closing is not None and name in open_columns(model, panel):
            if name == GAP:  # An endpoint without a gap of its own follows the visit at once.
                rows = rows[panel.numbers(GAP)[rows] != 0]
            if rows.size and are_entries(model, panel, is_flagged):
                problem = (
                    f"this gap ends in {column!r}, which has no margin for it. Write "
                    f"Endpoint({column!r}, emission=Joint({{{name!r}: Censored(Exponential(), "
                    f"{panel.closing.column!r})}}))."
                )
                raise panel.error(rows, name, problem)
        if rows.size:
            problem = (
                f"this row is the entry to {column!r}, which does not score this value. {way_out}; "
                "otherwise leave the cell blank, or give the endpoint an emission."
            )
            raise panel.error(rows, name, problem)
    if (rows := panel.starts[is_flagged[panel.starts]]).size:
        problem = (
            f"a subject cannot begin in an endpoint. {way_out}; otherwise give every subject a "
            "first row for the start of follow-up, with a flag of 0 and blank measurements."
        )
        raise panel.error(rows, column, problem)


def _known(panel: Panel, state: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    size = allowed.shape[1]
    if (rows := np.flatnonzero(state >= size)).size:
        problem = f"the model's states are 0 to {size - 1}. Recode this one, or add states."
        raise panel.error(rows, panel.state_column, problem)
    known = (state[:, None] == np.arange(size)) | (state[:, None] < 0)
    if (rows := np.flatnonzero(~(known & allowed).any(1))).size:
        problem = "this state contradicts the row's endpoint flags or values. Correct one of them."
        raise panel.error(rows, panel.state_column, problem)
    return known
