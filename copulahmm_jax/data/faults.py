"""Every kind of fault in a file's cells, so that one error can name them all."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.levels import levels_seen
from copulahmm_jax.data.places import Places
from copulahmm_jax.data.roles import sort_by_time
from copulahmm_jax.data.table import Table
from copulahmm_jax.data.times import read_times
from copulahmm_jax.errors import DataError

_MOST_LISTED = 20
_COLUMN_AND_PROBLEM = re.compile(r", column (.*?) \(.*?\): (.{0,20})")


class _Fault(DataError):
    """An error that also holds the positions of its rows in the table."""

    rows: Int[np.ndarray, " faults"]


class _Probe(Places):
    """Places whose errors say which rows they are about."""

    def error(self, rows: Int[np.ndarray, " faults"], problem: str, cell: str = "") -> _Fault:
        fault = _Fault(str(super().error(rows, problem, cell)))
        fault.rows = self.rows[rows]
        return fault


def other_faults(table: Table, id: str | None, times: Sequence[str], message: str) -> str:
    """Return the lines to add to `message`, for the faults of the file that it does not name."""
    named = _COLUMN_AND_PROBLEM.findall(message)
    faults = [f for f in table_faults(table, id, times) if _COLUMN_AND_PROBLEM.findall(f) != named]
    heading = "\nThe file has other faults, which matter if their columns are used:"
    return "\n- ".join([heading, *faults]) if faults else ""


def table_faults(table: Table, id: str | None, times: Sequence[str]) -> list[str]:
    """Return a message for each kind of fault in each column of a whole table.

    Beyond the ids and the times, a column is checked as what most of its cells are.
    """
    import pandas as pd

    def find(name: str | None) -> Column | None:
        with contextlib.suppress(DataError):
            return None if name is None else table[name]

    ids, subject = find(id), np.zeros(len(table), np.int64)
    checks: dict[str, Callable[[Column], object]] = {}
    if ids is not None:
        checks[ids.name] = Column.subjects
        subject = pd.factorize(ids.values)[0]
    if id is not None:  # A row without an id ties with no other.
        unknown = np.ones(len(table), bool) if ids is None else ids.blank
        subject = np.where(unknown, len(table) + np.arange(len(table)), subject)
    for column in filter(None, map(find, times)):
        # Visits have one column of times, and admissions, which may tie, have two.
        rank = subject if len(times) == 1 else np.arange(len(table))
        checks[column.name] = functools.partial(_check_times, subject=rank)
    places = _Probe(*table.places)._replace(ids=None if ids is None else ids.values)
    faults = [
        fault
        for name in dict.fromkeys([*checks, *table.sources])
        for fault in _faults(replace(table[name], places=places), checks.get(name))
    ]
    more = len(faults) - _MOST_LISTED
    return faults if more <= 0 else [*faults[:_MOST_LISTED], f"And {more} more."]


def _check_times(column: Column, subject: Int[np.ndarray, " table"]) -> None:
    sort_by_time(column, subject[column.places.rows])


def _usual_check(column: Column) -> Callable[[Column], object] | None:
    """Return the check for what most of the filled cells are."""
    filled = ~column.blank
    if not column.holds_objects or not filled.any():
        return Column.numbers if column.values.dtype.kind == "f" else None
    if np.mean(~np.isnan(column.parsed[filled])) > 0.5:
        return Column.numbers
    if np.mean(column.is_flag[filled]) > 0.5:
        return Column.flags
    texts = column.distinct.text[:-1]
    if np.mean([bool(re.match(r"\d{4}-\d\d-", text)) for text in texts[:200]]) > 0.5:
        return read_times
    return (lambda c: levels_seen(c.take(np.flatnonzero(~c.blank)))) if len(texts) <= 200 else None


def _faults(column: Column, check: Callable[[Column], object] | None) -> Iterator[str]:
    """Yield the errors of a check, which is repeated without the rows that it has refused."""
    check = check or _usual_check(column)
    for _ in range(5):
        if check is None or not len(column.values):
            return
        try:
            check(column)
            return
        except _Fault as fault:
            yield str(fault)
            column = column.take(np.flatnonzero(~np.isin(column.places.rows, fault.rows)))
