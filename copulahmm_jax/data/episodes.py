"""Raw admissions, merged into stays that do not touch, as a table of gaps and stays."""

import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.data.closing import DAY, GAP, SECOND, STAY
from copulahmm_jax.data.column import Column
from copulahmm_jax.data.faults import checked_table
from copulahmm_jax.data.follow_up import (
    Records,
    carry,
    end_flags,
    id_cells,
    last_times,
    other_columns,
)
from copulahmm_jax.data.roles import read_subjects
from copulahmm_jax.data.table import Frame, Table
from copulahmm_jax.data.times import Clock, Offsets, TimeLike, read_times
from copulahmm_jax.errors import DataError, argument

if TYPE_CHECKING:
    import pandas as pd

_logger = logging.getLogger("copulahmm_jax")


class Stays(NamedTuple):
    """Merged stays in order of subject and time, and the admissions that are their parts."""

    subject: Int[np.ndarray, " stays"]
    start: Float[np.ndarray, " stays"]
    stop: Float[np.ndarray, " stays"]
    parts: Int[np.ndarray, " rows"]
    """The rows of the user's table, sorted so that each stay's are together."""
    first_part: Int[np.ndarray, " stays"]
    """Where in `parts` each stay begins."""
    n_overlaps: int

    @property
    def is_first(self) -> Bool[np.ndarray, " stays"]:
        return np.diff(self.subject, prepend=-1) > 0

    @property
    def is_last(self) -> Bool[np.ndarray, " stays"]:
        return np.roll(self.is_first, -1)


def merge_admissions(
    subject: Int[np.ndarray, " rows"],
    start: Float[np.ndarray, " rows"],
    stop: Float[np.ndarray, " rows"],
    tolerance: float,
) -> Stays:
    """Return the stays. An admission within `tolerance` of the latest stop before it joins that."""
    parts = np.lexsort((stop, start, subject))
    subject, start, stop = subject[parts], start[parts], stop[parts]
    # Offsetting ranks by subject makes one running maximum restart at each subject.
    stops, rank = np.unique(stop, return_inverse=True)
    latest_stop = stops[np.maximum.accumulate(subject * len(stops) + rank) % len(stops)]
    same_subject = subject[1:] == subject[:-1]
    wait = start[1:] - latest_stop[:-1]
    joins = same_subject & (wait <= tolerance)
    overlaps = same_subject & ((wait < 0) | (start[1:] == start[:-1]))
    first_part = np.flatnonzero(np.concatenate([[True], ~joins]))
    return Stays(
        subject=subject[first_part],
        start=start[first_part],
        stop=np.maximum.reduceat(stop, first_part),
        parts=parts,
        first_part=first_part,
        n_overlaps=int(overlaps.sum()),
    )


def episodes(
    frame: Frame,
    *,
    id: str,
    start: str,
    stop: str,
    death: str | None = None,
    end: TimeLike | None = None,
    tolerance: float = 0.0,
) -> "pd.DataFrame":
    """Merge admissions into stays, with the gap before each and the close of follow-up.

    Args:
        frame: A pandas, polars or Arrow table, or a dict of columns, with one row an admission,
            in any order.
        id: The column of subjects.
        start: The column of admission times: dates, ISO text, or numbers of days.
        stop: The column of discharge times.
        death: A column of times of death, blank for survivors, which needs `end`. Or a yes/no
            column that marks a stay as having ended in death. Each death adds a row with
            `died` = 1, and each survivor gets a closing row with `censored` = 1.
        end: The time until which admissions and deaths were recorded, as one time or a column.
            Closing rows then hold the open `gap`, and death rows their `gap` too. Without it, a
            survivor's follow-up closes at the last discharge.
        tolerance: An admission up to this many days after a discharge is a transfer.

    Returns:
        A table sorted by subject and time, with the `id` and `start` columns, `day` (since the
        first admission), `gap` (since the last discharge), `stay` and the other columns. In a
        merged stay a yes/no column is 1 if any part is; other columns come from the first part.
        A last row is never before the last discharge, and is a second after an admission that
        it would tie with. `attrs["counts"]` says what was merged, added and moved.
    """
    import pandas as pd

    if not 0 <= tolerance < np.inf:
        raise DataError(
            argument("tolerance") + f" is {tolerance}. Give a number of days, 0 or more."
        )
    table = checked_table(frame, id, [start, stop])
    ids, subject = read_subjects(table[id])
    admissions = _read_admissions(table, subject, table[start], table[stop])
    clock, per_day = admissions.clock, admissions.clock.ticks_per_day
    stays = merge_admissions(subject, admissions.start, admissions.stop, tolerance * per_day)

    dies, recorded = last_times(admissions, death, end)
    is_followed = death is not None or end is not None
    closed = np.arange(len(ids) * is_followed)
    last_stay = np.flatnonzero(stays.is_last)[closed]
    closes_at = np.maximum(recorded[closed], stays.stop[last_stay])
    last_gap = np.nan if end is None else closes_at - stays.stop[last_stay]
    closes_at += (closes_at == stays.start[last_stay]) * per_day * SECOND

    def by_row(of_stays: np.ndarray, of_last_rows: np.ndarray | float) -> np.ndarray:
        return np.insert(of_stays, last_stay + 1, of_last_rows)

    row_subject, time = by_row(stays.subject, closed), by_row(stays.start, closes_at)
    gap = np.where(stays.is_first, np.nan, stays.start - np.roll(stays.stop, 1))
    added = {
        DAY: (time - stays.start[stays.is_first][row_subject]) / per_day,
        GAP: by_row(gap, last_gap) / per_day,
        STAY: by_row(stays.stop - stays.start, np.nan) / per_day,
    }
    if is_followed:
        added |= end_flags(dies, last_stay + 1)
    carried = other_columns(table, added, kept=(id, start), used=(stop, death, end))
    row_stay = by_row(np.arange(len(gap)), -1)
    starts = clock.to_series(stays.parts[stays.first_part], last_stay + 1, closes_at)
    result = pd.DataFrame(
        {id: id_cells(table[id], ids, row_subject), start: starts}
        | added
        | {name: _carry(table[name], stays, row_stay) for name in carried}
    )
    counts = {
        "admissions": len(table),
        "transfers_merged": len(table) - len(gap) - stays.n_overlaps,
        "overlaps_merged": stays.n_overlaps,
        "episodes": len(gap),
        "subjects": len(ids),
        "deaths": int(dies.sum()),
        "open_gaps": 0 if end is None else int(np.sum(~dies)),
        "zero_length_stays": int(np.sum(stays.stop == stays.start)),
        "last_rows_moved": int(np.sum(closes_at != recorded[closed])),
    }
    result.attrs["counts"] = counts
    _logger.info(
        "episodes: %s", ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items())
    )
    return result


def _read_admissions(
    table: Table, subject: Int[np.ndarray, " rows"], start: Column, stop: Column
) -> Records:
    """Return the admissions' times on one scale. Raise if one stops before it starts."""
    start.refuse(start.blank, "the admission's start is blank. Fill it in, or remove the row.")
    stop.refuse(
        stop.blank,
        "the admission's stop is blank. Fill it in, or remove the row if the stay is not over.",
    )
    clock = Clock(read_times(start), Offsets.of(start, stop))
    discharges = clock.read(stop)
    stop.refuse(
        discharges.in_zone(clock.start.zone).values < clock.start.values,
        f"the admission stops before it starts in column {start.name!r}. Correct one of the two "
        "times, or remove the row.",
    )
    starts = clock.ticks(clock.start)
    # In the hour that autumn repeats, the local clock runs backwards.
    stops = np.maximum(clock.ticks(discharges), starts)
    return Records("admission", table, clock, subject, starts, stops, start, stop)


def _carry(column: Column, stays: Stays, row_stay: Int[np.ndarray, " result"]) -> "pd.Series":
    """Return the column's value for each row of the result, and blanks where `row_stay` is -1."""
    import pandas as pd

    if column.values.dtype.kind not in "Mm" and column.is_flag.all() and not column.blank.all():
        return pd.Series(np.append(_any_part(column.flags(), stays), np.nan)[row_stay])
    return carry(column, np.append(stays.parts[stays.first_part], -1)[row_stay])


def _any_part(flags: Float[np.ndarray, " rows"], stays: Stays) -> Float[np.ndarray, " stays"]:
    """Return each stay's flag: 1 if any of its parts is 1, 0 if all are 0, and otherwise NaN."""
    flags = flags[stays.parts]
    any_yes = np.logical_or.reduceat(flags == 1, stays.first_part)
    return np.where(any_yes, 1.0, np.maximum.reduceat(flags, stays.first_part))
