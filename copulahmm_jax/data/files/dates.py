"""Dates in their many spellings, rewritten as ISO text."""

import datetime
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from copulahmm_jax.data.column import Column

ORDERS = ("dmy", "mdy", "ymd")
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in range(3, len(name) + 1)
}
_PART = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_GAP = r"(?:[-/., ]+|(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d))"
_DATE = re.compile(rf"{_PART}{_GAP}{_PART}{_GAP}(\d{{1,4}})\.?")
_CLOCK = re.compile(r"(\d\d?):(\d\d)(:\d\d(?:\.\d+)?)? ?([ap]m)? ?(z|utc|[-+]\d\d(?::?\d\d)?)?")
_DAY_AND_CLOCK = re.compile(r"(.*?)(?:(?:[, ]+|(?<=\d)[t:])(\d\d?:\d\d.*))?", re.DOTALL)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[-+:.\dZ]*)?")


class Spelled(NamedTuple):
    """A column of dates: each distinct cell's day and clock, and each day in every order."""

    column: Column
    cells: list[tuple[str, str]]
    days: dict[str, dict[str, str | None]]
    """By order, the ISO form of each day as written, or None."""

    @staticmethod
    def of(column: Column) -> "Spelled | None":
        """None unless the column holds dates, of which some are not yet ISO."""
        if not column.holds_objects:
            return None
        sample = column.values[:: max(len(column.values) // 200, 1)]
        sample = [text for text in sample if text] or column.distinct.text[:-1][:200].tolist()
        dated = sum(any(_iso_day(_split(text)[0], order) for order in ORDERS) for text in sample)
        texts = column.distinct.text[:-1].tolist() if 2 * dated > len(sample) else []
        if all(map(_ISO.fullmatch, texts)):
            return None
        cells = list(map(_split, texts))
        written = {day for day, _ in cells}
        return Spelled(column, cells, {o: {d: _iso_day(d, o) for d in written} for o in ORDERS})

    @property
    def orders(self) -> set[str]:
        """The orders that read the most days."""
        read = {order: sum(map(bool, days.values())) for order, days in self.days.items()}
        return {order for order in ORDERS if read[order] == max(read.values())}

    def in_doubt(self, orders: Iterable[str]) -> np.ndarray:
        """The rows whose day differs between these orders."""
        readings = [self.days[order] for order in orders]
        doubtful = {day for day in readings[0] if len({days[day] for days in readings}) > 1}
        flags = np.array([day in doubtful for day, _ in self.cells] + [False])
        return flags[self.column.distinct.of_row]

    def iso(self, order: str) -> Shaped[np.ndarray, " rows"]:
        """What is no date in this order stays as it was written."""
        days, distinct = self.days[order], self.column.distinct
        clocks = {clock: _iso_clock(clock) for clock in {clock for _, clock in self.cells}}
        texts = [
            written if days[day] is None or clocks[clock] is None else f"{days[day]}{clocks[clock]}"
            for (day, clock), written in zip(self.cells, distinct.values, strict=False)
        ]
        return np.array([*texts, None], object)[distinct.of_row]


def from_compact(values: np.ndarray) -> np.ndarray:
    """Times that are all dates like 20210331, as ISO text. As numbers their gaps are wrong."""
    if values.dtype.kind != "i" or not 1900_00_00 < values.min() <= values.max() < 2300_00_00:
        return values
    distinct, of_row = np.unique(values, return_inverse=True)
    days = [_valid_day(n // 10_000, n // 100 % 100, n % 100) for n in distinct.tolist()]
    if 10 * sum(map(bool, days)) < 9 * len(days):
        return values
    # A mistyped date keeps the form of one, so that the error is about it.
    texts = [f"{n // 10_000}-{n // 100 % 100:02}-{n % 100:02}" for n in distinct.tolist()]
    return np.array(texts, object)[of_row]


def _split(text: str) -> tuple[str, str]:
    found = _DAY_AND_CLOCK.fullmatch(text.lower())
    assert found is not None
    return found[1], found[2] or ""


def _iso_day(text: str, order: str) -> str | None:
    """A year of four digits or a month's name settles what it can; `order` settles the rest."""
    if not (found := _DATE.fullmatch(text)):
        return None
    first, second, third = found.groups()
    if len(first) == 4 and first.isdigit():
        order = "ymd"
    elif first.isalpha():
        order = "mdy"
    elif second.isalpha() and (len(third) == 4 or order == "mdy"):
        order = "dmy"
    year, month, day = (found[1 + order.index(part)] for part in "ymd")
    if not (year.isdigit() and day.isdigit() and len(year) in (2, 4) and len(day) <= 2):
        return None
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    number = int(month) if month.isdigit() else _MONTHS.get(month, 0)
    return _valid_day(century + int(year), number, int(day))


def _valid_day(year: int, month: int, day: int) -> str | None:
    try:
        return datetime.date(year, month, day).isoformat()
    except ValueError:
        return None


def _iso_clock(text: str) -> str | None:
    if not (found := _CLOCK.fullmatch(text)):
        return None if text else ""
    hour, minute, seconds, half, zone = found.groups("")
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    return f" {hours:02}:{minute}{seconds}{'Z' if zone.isalpha() else zone}"
