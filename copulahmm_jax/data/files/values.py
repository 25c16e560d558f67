"""From a grid of text to named columns of numbers, ISO dates and text."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.files import dates
from copulahmm_jax.data.files.grid import Grid, wrong_length
from copulahmm_jax.data.files.numbers import Census, fetch, literal
from copulahmm_jax.data.places import Places
from copulahmm_jax.errors import DataError

_PADDING = " \t\n\0\u00a0\u200b\u202f\ufeff"
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average|gesamt|summe|totale):?", re.IGNORECASE)
_ROUNDED_ID = r"\d([.,]\d+)?E\+\d+"
_AMBIGUOUS_NUMBER = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"


@dataclass(frozen=True)
class Spelling:
    """What the user said of how the file writes its values."""

    decimal: str | None
    date_order: str | None
    missing: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DataError(f"decimal must be '.' or ',', but is {self.decimal!r}.")
        if self.date_order not in (None, *dates.ORDERS):
            raise DataError(f"date_order must be 'dmy', 'mdy' or 'ymd', not {self.date_order!r}.")


def keep_filled_rows(database: Any, grid: Grid) -> Int[np.ndarray, " rows"]:
    """Make `rows`: the cells without padding, in the rows that hold any. Gives their numbers."""
    cells = [f"c{i}" for i in range(grid.width)]
    is_padded = literal(f"^[{_PADDING}]|[{_PADDING}]$".replace("\0", r"\x00"))
    padding = literal(f"^[{_PADDING}]+|[{_PADDING}]+$".replace("\0", r"\x00"))
    trimmed = ", ".join(
        f"nullif(IF(regexp_matches({c}, {is_padded}), regexp_replace({c}, {padding}, '', 'g'), "
        f"{c}), '') AS {c}"
        for c in cells
    )
    fields = f"list_sum([{', '.join(f'({c} NOT NULL)::INT' for c in cells)}])"
    database.execute(
        f"CREATE TABLE rows AS FROM (SELECT rowid + {grid.first_row} AS number, {fields} AS fields,"
        f" {trimmed} FROM cells) WHERE coalesce({', '.join(cells)}) NOT NULL; DROP TABLE cells"
    )
    numbers = fetch(database, "number")
    if not len(numbers):
        raise DataError("it has no rows below its header.")
    _check_lengths(database, grid, numbers)
    last = database.execute(
        f"SELECT coalesce({', '.join(cells)}) FROM rows WHERE number = {numbers[-1]}"
    ).fetchone()[0]
    if _TOTAL.fullmatch(last):
        raise DataError(f"row {numbers[-1]} ({last!r}) is a summary and not a visit. Remove it.")
    return numbers


def _check_lengths(database: Any, grid: Grid, numbers: Int[np.ndarray, " rows"]) -> None:
    """A row of another length has its cells under the wrong names, or has lost some."""
    fields, expected = fetch(database, "fields::INT"), len(grid.header)
    usual = int(np.bincount(fields).argmax())
    is_named = any(grid.header[usual:])
    overflows = usual > expected and fetch(database, f"c{expected} NOT NULL").any()
    if not is_named and not overflows:  # Every row may end on a separator, or the header may.
        expected = usual
    if (fields != expected).any():
        row = np.argmax(fields != expected)
        raise wrong_length(numbers[row], int(fields[row]), expected, grid.separator)


def read_values(
    database: Any,
    cells: dict[str, str],
    places: Places,
    id: str | None,
    time: str | None,
    carried: Collection[str],
    spelling: Spelling,
    separator: str | None,
) -> dict[str, np.ndarray]:
    """The values of these columns of `rows`, by name."""
    values: dict[str, np.ndarray] = {}
    if id is not None:
        values[id] = _identifiers(database, id, cells[id], places)
        places = places._replace(ids=values[id])
    others = {name: cell for name, cell in cells.items() if name != id}
    _blank_out(database, others.values(), spelling.missing)
    values |= {name: fetch(database, others.pop(name)) for name in carried if name in others}
    censuses = {name: Census.of(database, cell) for name, cell in others.items()}
    in_file = {mark for census in censuses.values() for mark in census.marks}
    for name, census in censuses.items():
        decimal = spelling.decimal or census.decimal(in_file, separator)
        is_mixed = decimal == "," and "." in census.marks and census.like_1_point_234
        if decimal is None or is_mixed:
            _refuse_like(
                database,
                Column(name, fetch(database, cells[name]), None, places),
                cells[name],
                _AMBIGUOUS_NUMBER,
                "this number is ambiguous, as its mark may be a decimal one or may separate "
                "thousands. Set decimal='.' or decimal=',', and write the whole column that way.",
            )
        values[name] = census.values(database, cells[name], decimal or ".")
    if time is not None:
        values[time] = dates.from_compact(values[time])
    columns = [Column(name, values[name], None, places) for name in others]
    values |= _iso_dates(columns, time, spelling.date_order)
    return {name: values[name] for name in cells}


def _blank_out(database: Any, cells: Iterable[str], missing: Sequence[str]) -> None:
    words = [word.strip().lower() for word in missing]
    for cell in cells:
        database.execute(f"UPDATE rows SET {cell} = NULL WHERE lower({cell}) IN ?", [words])


def _identifiers(database: Any, name: str, cell: str, places: Places) -> np.ndarray:
    """Integers if that changes the writing of none, and otherwise text."""
    is_integer = f"coalesce(TRY_CAST({cell} AS BIGINT)::VARCHAR = {cell}, false)"
    if fetch(database, is_integer).all():
        return fetch(database, f"{cell}::BIGINT")
    column = Column(name, fetch(database, cell), None, places)
    _refuse_like(
        database,
        column,
        cell,
        _ROUNDED_ID,
        "a spreadsheet has rounded this id, which may have merged subjects. Export the ids again "
        "as text.",
    )
    return column.values


def _refuse_like(database: Any, column: Column, cell: str, pattern: str, problem: str) -> None:
    matches = f"coalesce(regexp_full_match({cell}, {literal(pattern)}), false)"
    column.refuse(fetch(database, matches), problem)


def _iso_dates(columns: list[Column], time: str | None, order: str | None) -> dict[str, np.ndarray]:
    """A file has one order of day and month, so any of its columns may settle it."""
    spelled = [found for found in map(dates.Spelled.of, columns) if found is not None]
    common = set(dates.ORDERS).intersection(*(found.orders for found in spelled))
    values = {}
    for found in spelled:
        orders = sorted({order} if order else common or found.orders)
        in_doubt = found.in_doubt(orders)
        if found.column.name == time:
            choices = " or ".join(f"date_order={order!r}" for order in orders)
            found.column.refuse(
                in_doubt,
                f"this date is ambiguous, as no row settles the order of day, month and year. "
                f"Set {choices}.",
            )
        if not in_doubt.any():
            values[found.column.name] = found.iso(orders[0])
    return values
