"""What a table says of how follow-up ended: its closing rows, and when its deaths came."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.data.table import Table
from copulahmm_jax.errors import DataError

# The columns that `episodes` and `follow_up` write.
DIED, CENSORED, DAY, GAP, STAY = "died", "censored", "day", "gap", "stay"
SECOND = 1 / 86_400
# A share of the largest time. A spreadsheet keeps 15 digits, so it preserves a step of this size.
_RELATIVE_STEP = 1e-10

Mask = Bool[np.ndarray, " rows"]
Rows = Int[np.ndarray, " rows"]


class Closing(NamedTuple):
    """How follow-up ended in the whole table. A panel keeps this when rows are left out of it."""

    column: str
    has_end: bool
    """Whether some subject was followed beyond the last visit."""
    last_rows: Table
    """The subjects' last rows that are not closing rows."""
    is_at_once: Mask
    """Which of `last_rows` follow the visit before without a wait."""

    def follows_at_once(self, endpoint: str) -> bool:
        """Return whether the column `endpoint` marks some last rows, and all without a wait."""
        if (column := optional_column(self.last_rows, endpoint)) is None:
            return False
        flagged = column.parsed_with_words == 1
        return bool(flagged.any() and self.is_at_once[flagged].all())


def instant(times: Float[np.ndarray, " rows"]) -> float:
    """Return a time step that separates two tied rows, and is negligible in any unit."""
    return _RELATIVE_STEP * max(np.abs(times).max(), 1)


def negligible(times: Float[np.ndarray, " rows"]) -> float:
    """Return a tolerance above the step by which `episodes` and `follow_up` separate a tie."""
    return 2 * max(SECOND, instant(times))


def optional_column(table: Table, name: str) -> Column | None:
    """Return the table's column of this name, or None if it has none."""
    # Wording the error for an absent column would import pandas.
    if folded(name) not in map(folded, table.sources):
        return None
    try:
        return table[name]
    except DataError:
        return None


def deaths(table: Table, order: Rows) -> Mask:
    """Return the sorted rows on which a yes/no column `died` says yes."""
    died = optional_column(table, DIED)
    if died is None or not died.is_flag.all():
        return np.zeros(len(order), bool)
    return died.flags()[order] == 1


def closing_rows(
    table: Table, name: str | None, order: Rows, goes_on: Mask
) -> tuple[Column, Mask] | None:
    """Return the column that has the `censored` role, if any, and the sorted rows that it marks."""
    if name is None and optional_column(table, DIED) is None:
        return None
    column = optional_column(table, CENSORED) if name is None else table[name]
    if column is None or (name is None and not column.is_flag.all()):
        return None
    marked = column.flags()[order] == 1
    faults = {
        "a closing row must be its subject's last. Remove the later rows, or unmark this one.": (
            marked & goes_on
        ),
        f"a closing row says that the subject was alive, but {DIED!r} is set. Clear one of them.": (
            marked & deaths(table, order)
        ),
    }
    for problem, is_faulty in faults.items():
        if is_faulty.any():
            if name is None:
                return None
            raise column.error(order[is_faulty], problem)
    return column, marked


def waits(
    table: Table, order: Rows, goes_on: Mask, time: Float[np.ndarray, " rows"] | None
) -> Float[np.ndarray, " rows"]:
    """Return the time from the end of the visit before to each sorted row; NaN where unknown.

    That is the table's `gap`, or else the difference of the times, less the visit's `stay`.
    """
    is_later = np.roll(goes_on, 1)
    by_time = _waits_by_time(table, order, goes_on, time)
    if (column := optional_column(table, GAP)) is None:
        return by_time
    gaps = np.where(is_later, column.parsed[order], np.nan)
    # A last row without a gap has no wait, unless times that agree with the other gaps show one.
    if (lacks_gap := is_later & ~goes_on & np.isnan(gaps)).any():
        agree = time is not None and not (abs(gaps - by_time) > negligible(time)).any()
        if (stay := optional_column(table, STAY)) is not None:
            by_time[np.roll(stay.blank[order], 1)] = np.nan
        gaps[lacks_gap] = np.nan_to_num(by_time[lacks_gap]) * agree
    return gaps


def _waits_by_time(
    table: Table, order: Rows, goes_on: Mask, time: Float[np.ndarray, " rows"] | None
) -> Float[np.ndarray, " rows"]:
    """Return the differences of the times, less the stay before where that fits between them."""
    is_later = np.roll(goes_on, 1)
    # Times that go up by 1 on every row, even on those that end a follow-up, only number the rows.
    if time is None or (np.diff(time)[is_later[1:]] == 1).all():
        return np.full(len(order), np.nan)
    elapsed, tolerance = np.where(is_later, np.diff(time, prepend=np.nan), np.nan), negligible(time)
    if (stay := optional_column(table, STAY)) is not None:
        without_stays = elapsed - np.roll(np.nan_to_num(stay.parsed[order]), 1)
        # Stays that do not fit between visits are in other units. A last row may come within one.
        between = without_stays[is_later & (goes_on | ~(is_later & goes_on).any())]
        elapsed = elapsed if (between < -tolerance).any() else without_stays
    return np.where(elapsed < tolerance, 0, elapsed)
