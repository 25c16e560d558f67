"""What a table says of how follow-up ended: its closing rows, and when its deaths came."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.table import Table
from copulahmm_jax.errors import DataError

# The columns that `episodes` and `follow_up` write.
DIED, CENSORED, GAP, STAY = "died", "censored", "gap", "stay"
SECOND = 1 / 86_400
# Of the largest time. A spreadsheet keeps 15 digits, so a step of this size survives in one.
_SLIVER = 1e-10

Mask = Bool[np.ndarray, " rows"]
Rows = Int[np.ndarray, " rows"]


class Closing(NamedTuple):
    """Facts about the whole table, which a panel keeps when rows are left out of it."""

    column: str
    deaths_at_once: bool
    """Whether there are deaths, and each has a row that follows its last visit at once."""
    has_end: bool
    """Whether some subject was followed beyond the last visit."""
    is_whole: bool = True
    """False once `Panel.until` has cut off rows that end a follow-up."""


def instant(times: Float[np.ndarray, " rows"]) -> float:
    """Return a step that parts two rows of the same time, and is negligible in any unit."""
    return _SLIVER * max(np.abs(times).max(), 1)


def optional_column(table: Table, name: str) -> Column | None:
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
    if (gap := optional_column(table, GAP)) is not None:
        found = gap.parsed[order]
        # A last row without a gap has no time of its own.
        return np.where(is_later, np.where(goes_on, found, np.nan_to_num(found)), np.nan)
    if time is None:
        return np.full(len(order), np.nan)
    found = np.where(is_later, np.diff(time, prepend=np.nan), np.nan)
    negligible = 2 * max(SECOND, instant(time))
    if (stay := optional_column(table, STAY)) is not None:
        without_stays = found - np.roll(np.nan_to_num(stay.parsed[order]), 1)
        # Stays that do not fit between the rows are in other units.
        found = found if (without_stays < -negligible).any() else without_stays
    return np.where(found < negligible, 0, found)
