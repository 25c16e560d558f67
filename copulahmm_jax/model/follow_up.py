"""Refusing a model that would misread how follow-up ended, with the line to write instead."""

from typing import Any

import numpy as np
from jaxtyping import Float

from copulahmm_jax.data.closing import CENSORED, DIED, GAP
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import (
    Mask,
    are_entries,
    holds_visit,
    margins_of,
    open_cells,
    right_flag,
    time_columns,
)

# Deaths and visits are taken to come after different times if chance explains it less often.
_SIGNIFICANCE = 1e-3
# Rounding to whole days gives fewer entries than this share a gap of 0.
_FEW_ZEROS = 0.05


def check_rows(model: HMM, panel: Panel) -> None:
    """Raise if the model would take a death for a visit, or an open gap for a finished one."""
    if (rows := np.flatnonzero(unread_deaths(model, panel))).size:
        way_out = f"Add the endpoint, as in HMM(..., endpoints=[{DIED!r}])."
        if any(endpoint.column == DIED for endpoint in model.endpoints):
            way_out = f"It has a row of its own, so leave out after_visit=True for {DIED!r}."
        problem = f"this row is a death, which the model would take for a visit. {way_out}"
        raise panel.error(rows, DIED, problem)
    if panel.closing is not None:
        _check_open_gaps(model, panel, panel.closing.column)


def check_unbiased(model: HMM, panel: Panel) -> None:
    """Raise if the model can score the panel, but its estimates from it would be biased."""
    closing, is_timed = panel.closing, model.transitions.is_timed
    if not (model.endpoints or time_columns(model)):
        return
    if closing is None:
        _check_unclaimed(model, panel)
        return
    if not closing.is_whole:
        raise DataError(
            "until() has cut off closing rows, so nothing says how long the survivors were "
            "followed. To fit the data up to a time, give it as `end` to episodes() or "
            "follow_up(), with the rows and deaths before it."
        )
    if is_timed and model.endpoints and closing.deaths_at_once and not closing.has_end:
        raise DataError(
            "Every subject's follow-up ends with the last visit, so the time at risk is unknown "
            "and a rate of death would be too high. Give `end`, the time until which deaths were "
            "recorded, or leave out ContinuousTime to estimate the risk at each visit."
        )
    entries = np.zeros(panel.n_rows, bool)
    for endpoint in model.endpoints:
        if not endpoint.after_visit:
            entries |= (flagged := panel.flags(endpoint.column) == 1)
            for margin in filter(None, margins_of(endpoint.emission, GAP)):
                if not margin.has_zero_mass:
                    _check_zeros(panel, endpoint.column, flagged, closing.column)
    is_open = panel.is_closing & (panel.waits > 0) & ~holds_visit(model, panel)
    is_scored = any((cells & is_open).any() for cells in open_cells(model, panel).values())
    if is_open.any() and entries.any() and not closing.deaths_at_once:
        if is_timed and is_scored:
            _check_gaps_in_continuous_time(panel, entries, is_open)
        elif not (is_timed or is_scored):
            _check_unmeasured_gaps(panel, entries, is_open)


def unread_deaths(model: HMM, panel: Panel) -> Mask:
    """Return the rows of deaths, if they have their own, that the model would take for visits."""
    if not are_entries(model, panel, panel.deaths):
        return np.zeros(panel.n_rows, bool)
    # A death may also end a gap as censoring does, or be a known state.
    unread = panel.deaths & ~np.any([*open_cells(model, panel).values()], 0)
    if panel.state is not None:
        unread &= panel.state < 0
    for endpoint in model.endpoints:
        if not endpoint.after_visit or follows_at_once(endpoint.column, panel):
            unread &= panel.flags(endpoint.column) != 1
    return unread


def follows_at_once(column: str, panel: Panel) -> bool:
    """Return whether the endpoint has rows of its own that only say how a visit ended."""
    return column == DIED and panel.closing is not None and panel.closing.deaths_at_once


def _check_open_gaps(model: HMM, panel: Panel, flag: str) -> None:
    closing, is_open = panel.is_closing, open_cells(model, panel)
    is_explained = np.any([*is_open.values()], 0)
    times = time_columns(model)
    for column in sorted(model.measured_columns, key=lambda column: column not in times):
        # Where another cell is open, this one may be a finished part of the same step.
        held = closing & ~panel.is_blank(column) & (is_open.get(column, False) | ~is_explained)
        if not held.any():
            continue
        margins = [m for emission in model.emissions() for m in margins_of(emission, column)]
        if all(map(right_flag, margins)) and is_open[column][held].all():
            continue
        if column in times or column in is_open or _has_bare_closing_rows(panel):
            problem = (
                "follow-up closed on this row, so the true value is larger. Wrap each margin of "
                f"the column, as in Censored(Exponential(), {flag!r})"
                + (", in a Joint of its own" if any(m is None for m in margins) else "")
                + ". If the row is a visit, pass censored=False to Panel.from_frame."
            )
            raise panel.error(np.flatnonzero(held), column, problem)


def _has_bare_closing_rows(panel: Panel) -> bool:
    """Return whether some column that every first visit fills is blank on every closing row."""
    blanks = map(panel.is_blank, panel.columns)
    return any(blank[panel.is_closing].all() and not blank[panel.starts].any() for blank in blanks)


def _check_unclaimed(model: HMM, panel: Panel) -> None:
    """Without `died`, as after renaming it, a column `censored` gets no role by itself."""
    if panel.declines_closing or panel.has_column(DIED) or not panel.has_column(CENSORED):
        return
    marked = panel.cells(CENSORED, np.arange(panel.n_rows)).parsed_with_words == 1
    is_open = np.any([*open_cells(model, panel).values()], 0)
    is_misread = np.zeros(panel.n_rows, bool)
    for column in time_columns(model):
        is_misread |= ~panel.is_blank(column) & ~is_open
    for endpoint in model.endpoints:
        is_misread |= panel.is_blank(endpoint.column) & (model.transitions.is_timed | ~is_open)
    if not (marked & panel.goes_on).any() and (rows := np.flatnonzero(marked & is_misread)).size:
        problem = (
            f"this looks like a closing row, but the table has no column {DIED!r}. If the subject "
            f"was alive then, pass censored={CENSORED!r} to Panel.from_frame; if not, pass "
            "censored=False."
        )
        raise panel.error(rows, CENSORED, problem)


def _check_zeros(panel: Panel, endpoint: str, flagged: Mask, flag: str) -> None:
    zeros = np.flatnonzero(flagged & (panel.numbers(GAP) == 0))
    if len(zeros) > max(_FEW_ZEROS * flagged.sum(), 2):
        problem = (
            f"many entries to {endpoint!r} follow a stay at once, and the endpoint's margin gives "
            f"that no probability of its own. Write Censored(ZeroInflated(Exponential()), {flag!r})"
            " there."
        )
        raise panel.error(zeros, GAP, problem)


def _finished_steps(panel: Panel, entries: Mask) -> tuple[Float[np.ndarray, " steps"], Mask]:
    """Return the lengths of the steps that were seen to end, in order, and which were entries."""
    rows = np.flatnonzero(~panel.is_closing & ~np.isnan(panel.waits))
    rows = rows[np.argsort(panel.waits[rows])]
    return panel.waits[rows], entries[rows]


def _check_unmeasured_gaps(panel: Panel, entries: Mask, is_open: Mask) -> None:
    """Without its length, an open step is taken to end in an entry as often as any other.

    That is refused if entries clearly come sooner or later than visits, by enough to move the
    estimated risk by more than its standard error.
    """
    from scipy.stats import mannwhitneyu

    lengths, is_entry = _finished_steps(panel, entries)
    if is_entry.all() or not is_entry.any():
        return
    risk = is_entry.mean()
    among_longer = is_entry[::-1].cumsum()[::-1] / np.arange(len(lengths), 0, -1)
    open_risks = np.append(among_longer, risk)[lengths.searchsorted(panel.waits[is_open], "right")]
    corrected = (is_entry.sum() + open_risks.sum()) / (len(lengths) + len(open_risks))
    if abs(corrected - risk) <= np.sqrt(risk * (1 - risk) / len(lengths)):
        return
    test: Any = mannwhitneyu(lengths[is_entry], lengths[~is_entry])
    if test.pvalue < _SIGNIFICANCE:
        by_gap = f"Add a margin for {GAP!r}, or model" if panel.has_column(GAP) else "Model"
        raise DataError(
            f"Endpoints come {'sooner' if corrected < risk else 'later'} after a visit than the "
            f"next visit does, so a chain that only counts steps would put their risk at "
            f"{risk:.1%} a step, for about {corrected:.1%}. {by_gap} the time with "
            "transitions=ContinuousTime()."
        )


def _check_gaps_in_continuous_time(panel: Panel, entries: Mask, is_open: Mask) -> None:
    """A chain in continuous time takes every open gap to end in a visit, which lengthens them.

    That is refused where it moves the mean gap by more than two standard errors.
    """
    lengths, is_entry = _finished_steps(panel, entries)
    open_time = panel.waits[is_open].sum()
    excess = lengths[is_entry].sum() / lengths.sum() * open_time / (open_time + lengths.sum())
    if excess * np.sqrt((~is_entry).sum()) > 2 * (1 - is_entry.mean()):
        raise DataError(
            f"Under ContinuousTime an open {GAP!r} cannot end in an endpoint, so the gaps would "
            "come out too long. Take the column out of the model, which reads the time between "
            "rows itself, or leave out ContinuousTime."
        )
