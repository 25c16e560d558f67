"""Checks that a model reads the end of follow-up rightly. Each error gives the line to write."""

from collections.abc import Iterable

import numpy as np

from copulahmm_jax.data.closing import CENSORED, DIED, GAP, STAY, negligible
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError, Message, argument
from copulahmm_jax.model.exact_times import check_stays_kept
from copulahmm_jax.model.hmm import HMM, Endpoint, on_template
from copulahmm_jax.model.open_gaps import (
    Mask,
    are_entries,
    closing_visits,
    follows_at_once,
    has_bare_closing_rows,
    holds_visit,
    margins_of,
    open_cells,
    right_flag,
    time_columns,
    visit_columns,
)

# Rounding to whole days gives fewer entries than this share a gap of 0.
_FEW_ZEROS = 0.05
_END = argument("end")
_CONTINUOUS_TIME = Message("ContinuousTime", "--continuous-time")


@on_template
def check_rows(model: HMM, panel: Panel) -> None:
    """Raise if the model would take a death for a visit, or an open gap for a finished one."""
    after_visit = [endpoint.column for endpoint in model.endpoints if endpoint.after_visit]
    for column in [DIED, *(after_visit if panel.closing else [])]:
        if (rows := np.flatnonzero(unread_deaths(model, panel, column))).size:
            way_out = Message(
                f"Add the endpoint, as in HMM(..., endpoints=[{column!r}]).",
                f"Fit with --endpoint {column}.",
            )
            if column in after_visit:
                way_out = "It has a row of its own, so leave out " + Message(
                    f"after_visit=True for {column!r}.", f"--after-visit {column!r}."
                )
            problem = "this row is a death, which the model would take for a visit. " + way_out
            raise panel.error(rows, column, problem)
    if panel.closing is not None and panel.is_closing.any():
        _check_repeated_values(model, panel, panel.closing.column)
        _check_open_gaps(model, panel, panel.closing.column)


@on_template
def check_unbiased(model: HMM, panel: Panel) -> None:
    """Raise if the model can score the panel, but its estimates from it would be biased."""
    if not (model.emission.n_factors or model.endpoints):
        _check_has_states(panel)
    check_stays_kept(panel)
    if panel.outlived is not None:
        _check_truncated(model, panel)
    if model.transitions.is_timed and model.endpoints:
        _check_time_at_risk(model, panel)
        _check_no_open_gap(model, panel)
    if panel.closing is None:
        _check_unmarked_closing_rows(model, panel)
        return
    # The closing rows that come, or may come, some time after the last visit.
    is_open = panel.is_closing & (panel.waits != 0) & ~holds_visit(model, panel)
    is_open[panel.starts] = False
    _check_gaps_continue(model, panel, is_open)
    for endpoint in model.endpoints:
        _check_zeros(panel, endpoint, panel.closing.column)
        if not model.transitions.is_timed:
            _check_open_steps(model, panel, endpoint, is_open)


@on_template
def gap_note(model: HMM, panel: Panel) -> str | None:
    """Return the warning `recorded_gaps_only` if the model has gaps and none is open, or None."""
    columns = [c for c in _gap_columns(model, panel) if panel.is_blank(c)[panel.starts].all()]
    if not columns or any(cells.any() for cells in open_cells(model, panel).values()):
        return None
    return recorded_gaps_only(columns[0])


def recorded_gaps_only(column: str) -> str:
    """Return the sentence that says what a column of gaps describes if none of them is open."""
    return (
        f"With no end of follow-up, {column!r} describes only the readmissions that were recorded, "
        "and understates the time to readmission; to estimate that, give --end (end= in Python)."
    )


def unread_deaths(model: HMM, panel: Panel, column: str = DIED) -> Mask:
    """Return the death rows that the model would take for visits."""
    deaths = panel.deaths if column == DIED else panel.flags(column) == 1
    if not are_entries(model, panel, deaths):
        return np.zeros(panel.n_rows, bool)
    # A death may also end a gap as censoring does, or be a known state.
    unread = deaths & ~np.any([*open_cells(model, panel).values()], 0)
    unread &= ~panel.has_state
    # Where no visit records anything, only the model can say that a flagged row is one.
    is_bare = not (model.factors() or panel.has_column(STAY) or panel.closing or panel.state_column)
    for endpoint in model.endpoints:
        if not endpoint.after_visit or is_bare or follows_at_once(model, endpoint, panel):
            unread &= panel.flags(endpoint.column) != 1
    return unread


def _gap_columns(model: HMM, panel: Panel) -> list[str]:
    """Return the measured columns that hold time between visits, by name or by their values."""
    named = [column for column in time_columns(model) if column != STAY]
    if named or panel.time_column is None or np.isnan(panel.waits).all():
        return named
    intervals = np.where(np.roll(panel.goes_on, 1), np.diff(panel.time, prepend=np.nan), np.nan)

    def holds_gaps(column: str) -> bool:
        rows = np.flatnonzero(~panel.is_blank(column) & ~np.isnan(intervals))
        values, tolerance = panel.cells(column, rows).parsed, negligible(panel.time)
        matches = (abs(values - gaps[rows]) < tolerance for gaps in (intervals, panel.waits))
        return rows.size > 0 and any(match.all() for match in matches)

    return [*filter(holds_gaps, model.measured_columns)]


def _check_repeated_values(model: HMM, panel: Panel, flag: str) -> None:
    """Raise if closing rows that are no visits repeat a measurement, as they do after a merge."""
    # A stay that is still open belongs to a visit.
    added = panel.is_closing & np.roll(panel.goes_on, 1)
    added &= ~open_cells(model, panel).get(STAY, np.False_)
    for column in model.measured_columns:
        if column in time_columns(model):
            continue
        rows = np.flatnonzero(added & ~panel.is_blank(column))
        values, earlier = (panel.cells(column, positions).values for positions in (rows, rows - 1))
        if rows.size and (values == earlier).all() and has_bare_closing_rows(panel):
            flags = [*_endpoint_columns(model, panel), flag]
            problem = (
                "a closing row is no visit, and only repeats this value. Make the column a "
                "covariate, or blank it on the rows that end a follow-up"
                + Message(
                    f", as in table.loc[table[{flags}].eq(1).any(axis=1), {column!r}] = None.", "."
                )
            )
            raise panel.error(rows, column, problem)


def _endpoint_columns(model: HMM, panel: Panel) -> list[str]:
    """Return the columns of the model's endpoints, or else `died` if the table has it."""
    return [endpoint.column for endpoint in model.endpoints] or [DIED] * panel.has_column(DIED)


def _check_open_gaps(model: HMM, panel: Panel, flag: str) -> None:
    """Raise if a closing row holds a value that is only a bound, and some margin ignores that."""
    is_open, times = open_cells(model, panel), time_columns(model)
    # Where a cell is open, the others may be finished parts of the same step.
    is_explained = np.any([closing_visits(model, panel), *is_open.values()], 0)
    for column in sorted(model.measured_columns, key=lambda column: column not in times):
        filled = panel.is_closing & ~panel.is_blank(column)
        is_bound = filled & (is_open.get(column, False) | ~is_explained)
        margins = [m for emission in model.emissions() for m in margins_of(emission, column)]
        if not is_bound.any() or (
            all(map(right_flag, margins)) and is_open[column][is_bound].all()
        ):
            continue
        problem, marker = "follow-up closed on this row, so the true value is larger. ", flag
        if (filled & ~is_bound).any():
            marker = "open"
            problem += (
                "Other closing rows are visits, so mark those that are not in a column 'open'. "
            )
        problem += Message(
            f"Wrap each margin of the column, as in Censored(Exponential(), {marker!r})",
            f"Fit with --right-censored COLUMN={marker}",
        )
        if any(margin is None for margin in margins):
            problem += Message(", in a Joint of its own", " and --independent COLUMN")
        problem += ". If the row is a visit, " + Message(
            "pass censored=False to Panel.from_frame.", "give --censored ''."
        )
        raise panel.error(np.flatnonzero(is_bound), column, problem)


def _check_unmarked_closing_rows(model: HMM, panel: Panel) -> None:
    """Raise if the model misreads closing rows that lost their role with a column or its name."""
    flags, times = _endpoint_columns(model, panel), time_columns(model)
    if panel.declines_closing or not (model.endpoints or times):
        return
    lacks_flag = _in_any(panel, map(panel.is_blank, flags))
    if panel.has_column(CENSORED) and not panel.has_column(DIED):
        column = CENSORED
        marked = panel.cells(CENSORED, np.arange(panel.n_rows)).parsed_with_words == 1
        problem = (
            f"this looks like a closing row, but the table has no column {DIED!r}. If the subject "
            "was alive then, "
            + Message(
                f"pass censored={CENSORED!r} to Panel.from_frame", f"give --censored {CENSORED}"
            )
        )
    elif flags and (lacks_flag == _survivors_last_rows(model, panel)).all():
        column, marked = flags[0], lacks_flag
        problem = (
            "only each survivor's last row leaves this blank, as a closing row does. If the "
            f"subject was alive then, keep the column {CENSORED!r}"
            + Message(f", or write it as table[{CENSORED!r}] = table[{column!r}].isna()", "")
        )
    else:
        return
    if (marked & panel.goes_on).any():
        return
    is_open = _in_any(panel, open_cells(model, panel).values())
    is_misread = _in_any(panel, (~panel.is_blank(name) for name in times)) & ~is_open
    if model.endpoints:
        is_misread |= lacks_flag if model.transitions.is_timed else ~is_open
    is_visit = _in_any(panel, (~panel.is_blank(name) for name in visit_columns(model, panel)))
    if (rows := np.flatnonzero(marked & is_misread & ~is_visit)).size:
        problem += "; if not, " + Message("pass censored=False.", "give --censored ''.")
        raise panel.error(rows, column, problem)


def _in_any(panel: Panel, masks: Iterable[Mask]) -> Mask:
    return np.any([np.zeros(panel.n_rows, bool), *masks], 0)


def _survivors_last_rows(model: HMM, panel: Panel) -> Mask:
    flagged = (panel.flags(endpoint.column) == 1 for endpoint in model.endpoints)
    return ~(panel.goes_on | panel.deaths | _in_any(panel, flagged))


def _check_has_states(panel: Panel) -> None:
    """Raise if no state is known, for a model that has nothing else to read."""
    if not panel.has_state.any():
        raise DataError(
            "This model has no measurements and no endpoints, and no row has a known state, so "
            "there is nothing to fit. Name the column of states, as in "
            "Panel.from_frame(table, id=..., time=..., state=...), or give the model `endpoints`."
        )


def _check_time_at_risk(model: HMM, panel: Panel) -> None:
    """Raise if rates would be fitted to survivors who were followed only to their last visit."""
    at_once = [e.after_visit or follows_at_once(model, e, panel) for e in model.endpoints]
    is_unknown = panel.closing is not None and not panel.closing.has_end and any(at_once)
    # A stay is an event, so a table of stays does not end with one by plan, as one of visits may.
    if panel.has_column(STAY) and panel.has_column(GAP) and panel.is_blank(GAP)[panel.starts].all():
        lasts = _survivors_last_rows(model, panel)
        is_unknown |= lasts.any() and not panel.is_blank(STAY)[lasts].any()
    if is_unknown:
        raise DataError(
            "Every survivor's follow-up ends with the last visit, so the time at risk is unknown "
            "and a rate of death would be too high. Give "
            + argument("death")
            + " and "
            + _END
            + ", the time until which deaths were recorded, "
            + Message(
                f"to episodes() or follow_up(), and use the endpoint {DIED!r}",
                "to episodes, or to fit if the rows are visits",
            )
            + ". Or leave out "
            + _CONTINUOUS_TIME
            + " to estimate the risk at each visit."
        )


def _check_truncated(model: HMM, panel: Panel) -> None:
    """Raise if the model needs to know how long the survivors of `Panel.until` were followed."""
    is_by_visit = not model.transitions.is_timed and all(e.after_visit for e in model.endpoints)
    has_end = panel.closing is not None and panel.closing.has_end
    if (model.endpoints and not is_by_visit) or (has_end and _gap_columns(model, panel)):
        at_once = [e.column for e in model.endpoints if follows_at_once(model, e, panel)]
        raise DataError(
            "until() has cut off closing rows, so nothing says how long the survivors were "
            "followed. To fit the data up to a time, give it as `end` to episodes() or "
            "follow_up(), with the rows and deaths before it."
            + "".join(
                f" For the risk at each visit, use Endpoint({name!r}, after_visit=True)."
                for name in at_once
                if not (is_by_visit or model.transitions.is_timed)
            )
        )


def _check_gaps_continue(model: HMM, panel: Panel, is_open: Mask) -> None:
    """Raise if the model measures the time between visits, and open steps have none."""
    if is_open.any() and (columns := _gap_columns(model, panel)):
        is_blank = np.all([is_open, *map(panel.is_blank, columns)], 0)
        way_out = f"Rename it to {GAP!r} in the table of visits, so that " + Message(
            "follow_up() continues it.", "--end continues it."
        )
        if GAP in columns:
            way_out = "Fill in the time since the last visit."
        if is_blank.any():
            problem = (
                "this is the time between visits, and without its open value on a closing row the "
                "gaps would come out too short. " + way_out
            )
            raise panel.error(np.flatnonzero(is_blank), columns[0], problem)


def _check_zeros(panel: Panel, endpoint: Endpoint, flag: str) -> None:
    """Raise if many entries have a gap of 0, and the endpoint's margin has no mass there."""
    if all(m.has_zero_mass for m in filter(None, margins_of(endpoint.emission, GAP))):
        return
    flagged = panel.flags(endpoint.column) == 1
    zeros = np.flatnonzero(flagged & (panel.numbers(GAP) == 0))
    if len(zeros) > max(_FEW_ZEROS * flagged.sum(), 2):
        problem = (
            f"many entries to {endpoint.column!r} follow a stay at once, and the endpoint's margin "
            "gives that no probability of its own. "
            + Message(
                f"Write Censored(ZeroInflated(Exponential()), {flag!r}) there.",
                "Leave out --at-entry gap.",
            )
        )
        raise panel.error(zeros, GAP, problem)


def _check_open_steps(model: HMM, panel: Panel, endpoint: Endpoint, is_open: Mask) -> None:
    """Raise if an open step may end in the endpoint, and its length is not scored.

    Such a step would be taken to end there as often as any other, however long it has lasted.
    """
    name, flag = endpoint.column, panel.roles["censored"]
    if endpoint.after_visit or follows_at_once(model, endpoint, panel):
        return
    for column, cells in open_cells(model, panel).items():
        if endpoint.emission is not None and column in endpoint.emission.value_columns:
            is_open = is_open & ~cells
    if not (is_open.any() and (panel.flags(name) == 1).any()):
        return
    if np.isnan(panel.waits[is_open]).all():
        way_out = (
            "If it only says how a visit ended, "
            + Message(
                f"use Endpoint({name!r}, after_visit=True)", f"fit with --after-visit {name!r}"
            )
            + ". If not, the rows need times: name their column"
            + Message(", as in Panel.from_frame(table, id=..., time=...).", " with --time.")
        )
    else:
        add_gap = Message(f"Add a margin for {GAP!r}", f"Add --margin {GAP}=weibull")
        way_out = (
            (add_gap + ", or model" if panel.has_column(GAP) else "Model")
            + " the time with "
            + Message("transitions=ContinuousTime()", "--continuous-time")
            + ". For visits on a fixed schedule, give as "
            + _END
            + " the time of each subject's last planned visit, and blank later deaths."
        )
    # An endpoint that ends a visit needs the closing rows, which say that it did not.
    if not any(e.after_visit or follows_at_once(model, e, panel) for e in model.endpoints):
        way_out += (
            f" To assume that the time until {name!r} is distributed like that until the next "
            "visit, leave out the closing rows"
            + Message(
                f", as in table[table[{flag!r}] != 1].",
                ": remove them from the file or, with --death, give --censored ''.",
            )
        )
    raise DataError(
        f"Follow-up closes in the middle of steps that may still end in {name!r}, so a chain that "
        "only counts steps would misjudge its risk. " + way_out,
        column=name,
    )


def _check_no_open_gap(model: HMM, panel: Panel) -> None:
    """Raise if a chain in continuous time would take an open gap to end in a visit."""
    for column, cells in open_cells(model, panel).items():
        if cells.any() and (cells & ~holds_visit(model, panel)).any():
            raise DataError(
                "Under "
                + _CONTINUOUS_TIME
                + f" an open {column!r} cannot end in an endpoint, so the gaps would come out too "
                "long. Take the column out of the model, which reads the time between rows itself, "
                "or leave out " + _CONTINUOUS_TIME + ".",
                column=column,
            )
