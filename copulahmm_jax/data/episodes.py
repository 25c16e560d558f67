"""Raw admissions to a table of gaps and stays."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.follow_up import Admissions, death_times, end_times, names_column
from copulahmm_jax.data.places import show_some
from copulahmm_jax.data.stays import Clock, Stays, merge_admissions, to_series
from copulahmm_jax.data.table import Table
from copulahmm_jax.data.times import read_times
from copulahmm_jax.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

_logger = logging.getLogger("copulahmm_jax")
_SECONDS_PER_DAY = 86_400


def episodes(
    frame: Any,
    *,
    id: str,
    start: str,
    stop: str,
    death: str | None = None,
    end: Any = None,
    tolerance: float = 0.0,
) -> "pd.DataFrame":
    """Merge admissions into stays, with the gap before each and the close of follow-up.

    Args:
        frame: A pandas, polars or Arrow table, or a dict of columns, with one row an admission,
            in any order.
        id: The column of subjects.
        start: The column of admission times: dates, ISO text, or numbers of days.
        stop: The column of discharge times.
        death: A column of times of death (blank for survivors), or a yes/no column (died at
            that discharge). Each death adds a row with `died` = 1.
        end: The end of the study, as one time or a column. Each survivor gets a last row with
            the open `gap` and `censored` = 1, and death rows get their `gap` too. Without it,
            nothing says that survivors outlived their last stay, so a fit overstates deaths.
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
        raise DataError(f"`tolerance` is {tolerance}. Give a number of days, 0 or more.")
    table = Table.from_frame(frame, id=id, keys=[start, stop])
    ids, subject = table[id].subjects()
    admissions = _read_admissions(table, subject, table[start], table[stop])
    clock, per_day = admissions.clock, admissions.clock.ticks_per_day
    stays = merge_admissions(subject, admissions.start, admissions.stop, tolerance * per_day)

    deaths = np.full(len(ids), np.nan) if death is None else death_times(admissions, table[death])
    dies = ~np.isnan(deaths)
    recorded = deaths if end is None else np.where(dies, deaths, end_times(admissions, end, deaths))
    closed = np.flatnonzero(~np.isnan(recorded))
    last_stay = np.flatnonzero(stays.is_last)[closed]
    closes_at = np.maximum(recorded[closed], stays.stop[last_stay])
    last_gap = np.nan if end is None else closes_at - stays.stop[last_stay]
    closes_at += (closes_at == stays.start[last_stay]) * per_day / _SECONDS_PER_DAY

    def by_row(of_stays: np.ndarray, of_last_rows: Any) -> np.ndarray:
        return np.insert(of_stays, last_stay + 1, of_last_rows)

    row_subject, time = by_row(stays.subject, closed), by_row(stays.start, closes_at)
    gap = np.where(stays.is_first, np.nan, stays.start - np.roll(stays.stop, 1))
    no = np.zeros(len(gap), int)
    added = {
        "day": (time - stays.start[stays.is_first][row_subject]) / per_day,
        "gap": by_row(gap, last_gap) / per_day,
        "stay": by_row(stays.stop - stays.start, np.nan) / per_day,
    }
    if death is not None:
        added["died"] = by_row(no.astype(float), np.where(dies[closed], 1, np.nan))
    if end is not None:
        added["censored"] = by_row(no, ~dies[closed])

    used = (id, start, stop, death, end if names_column(end, table) else None)
    used_names = {table[name].name for name in used if name is not None}
    carried = [name for name in table.sources if name not in used_names]
    if clashes := [name for name in (id, start, *carried) if name in added]:
        raise DataError(
            f"The table's column {show_some(clashes)} would clash with a column of the result "
            f"({show_some(added)}). Rename or drop it."
        )
    row_stay = by_row(np.arange(len(gap)), -1)
    result = pd.DataFrame(
        {id: ids[row_subject], start: clock.to_series(time)}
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
        "open_gaps": len(closed) - int(dies.sum()),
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
) -> Admissions:
    start.refuse(start.blank, "the admission's start is blank. Fill it in, or remove the row.")
    stop.refuse(
        stop.blank,
        "the admission's stop is blank. Fill it in, or remove the row if the stay is not over.",
    )
    clock = Clock(read_times(start))
    starts, stops = clock.ticks(clock.start), clock.ticks(clock.read(stop))
    stop.refuse(
        stops < starts,
        f"the admission stops before it starts in column {start.name!r}. Correct one of the two "
        "times, or remove the row.",
    )
    return Admissions(table, clock, subject, starts, stops, start, stop)


def _carry(column: Column, stays: Stays, row_stay: Int[np.ndarray, " result"]) -> "pd.Series":
    """The column's value for each row of the result; blank where `row_stay` is -1."""
    if column.values.dtype.kind not in "Mm" and column.is_flag.all() and not column.blank.all():
        values = _any_part(column.flags(), stays)
    else:
        values = column.values[stays.parts[stays.first_part]]
    series = to_series(values, column.zone)
    if values.dtype.kind in "iu" and (row_stay < 0).any():
        series = series.convert_dtypes()  # As floats, long record numbers would lose digits.
    return series.reindex(row_stay).reset_index(drop=True)


def _any_part(flags: Float[np.ndarray, " rows"], stays: Stays) -> Float[np.ndarray, " stays"]:
    """1 if any part is 1, 0 if all are 0, and otherwise unknown."""
    flags = flags[stays.parts]
    any_yes = np.logical_or.reduceat(flags == 1, stays.first_part)
    return np.where(any_yes, 1.0, np.maximum.reduceat(flags, stays.first_part))
