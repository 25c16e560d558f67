"""When each subject's follow-up closes: at death, or at the end of the study."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.places import show
from copulahmm_jax.data.stays import Clock
from copulahmm_jax.data.table import Table
from copulahmm_jax.data.times import read_time
from copulahmm_jax.errors import DataError


class Admissions(NamedTuple):
    """The user's rows, with their times as ticks of `clock`."""

    table: Table
    clock: Clock
    subject: Int[np.ndarray, " rows"]
    start: Float[np.ndarray, " rows"]
    stop: Float[np.ndarray, " rows"]
    start_column: Column
    stop_column: Column


def death_times(admissions: Admissions, column: Column) -> Float[np.ndarray, " subjects"]:
    """Each subject's recorded time of death, NaN for survivors."""
    clock, subject = admissions.clock, admissions.subject
    if _is_yes_or_no(column, clock):
        flagged = np.where(column.flags() == 1, admissions.stop, np.nan)
        # Several parts of the last stay may be flagged, so no admission may follow the earliest.
        deaths, latest = np.full((2, subject.max() + 1), np.nan)
        np.fmax.at(deaths, subject, flagged)
        np.fmin.at(latest, subject, flagged)
        way_out = "Flag only the admission that ended in death, or give dates of death."
    else:
        times = clock.read(column)
        ticks = clock.ticks(times)
        rows = column.one_per_subject(
            ticks,
            subject,
            "this time of death conflicts with the one on an earlier row of the subject. Give "
            "each subject one time of death.",
        )
        deaths, latest = ticks[rows], clock.latest_ticks(times)[rows]
        way_out = "Correct one of the two times, or remove the admission."
    admissions.start_column.refuse(
        admissions.start > latest[subject],
        f"this admission starts after the subject's death in column {column.name!r}. {way_out}",
    )
    return deaths


def end_times(
    admissions: Admissions, end: Any, deaths: Float[np.ndarray, " subjects"]
) -> Float[np.ndarray, " subjects"]:
    """Each subject's end of study, from a column's name or one time for all."""
    table, clock, subject = admissions.table, admissions.clock, admissions.subject
    survives = np.isnan(deaths)
    if names_column(end, table):
        column = table[end]
        times = clock.read(column)
        rows = column.one_per_subject(
            clock.ticks(times),
            subject,
            "this end of study conflicts with the one on an earlier row of the subject. Give "
            "each subject one end.",
        )
        column.refuse(
            (survives & column.blank[rows])[subject],
            "this survivor has no end of study. Fill it in on at least one of the subject's rows.",
        )
        source = f"column {column.name!r}"
    else:
        times, rows = read_time(end, "end"), np.zeros(len(deaths), int)
        if problem := clock.mismatch(times):
            raise DataError(f"`end` is {show(end)}: {problem}")
        source = show(end)

    latest = clock.latest_ticks(times)[rows]
    admissions.stop_column.refuse(
        survives[subject] & (admissions.stop > latest[subject]),
        f"this discharge is after the end of study ({source}). Give a later `end`, or remove the "
        "admissions that were not over by then.",
    )
    if (late := deaths > latest).any():
        first_rows = np.unique(subject, return_index=True)[1]
        raise table.places.error(
            first_rows[late],
            f"the subject died after the end of study ({source}). Give a later `end`, or blank "
            "the death, so that the subject is censored at the end.",
        )
    return clock.ticks(times)[rows]


def names_column(end: Any, table: Table) -> bool:
    """Text that cannot begin a time is taken as a name, so that a typo gets the near match."""
    return isinstance(end, str) and (end in table.sources or not end.strip()[:1].isdigit())


def _is_yes_or_no(column: Column, clock: Clock) -> bool:
    if column.values.dtype.kind in "Mm":
        return False
    is_flag = column.is_flag[~column.blank]
    # Beside dates, a few stray cells are bad flags; beside numbers, they are times.
    return bool(is_flag.all() or (clock.start.are_dates and is_flag.mean() >= 0.5))
