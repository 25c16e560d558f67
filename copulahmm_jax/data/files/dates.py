"""Dates in their many spellings, rewritten as ISO text."""

import datetime
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from copulahmm_jax.data.files.grid import Texts, matches
from copulahmm_jax.errors import argument, join_messages

ORDERS: tuple[str, ...] = ("dmy", "mdy", "ymd")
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
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[-+:.\dZ]*)?"


class WrittenDates(NamedTuple):
    """The distinct texts of a column of dates, as days and clocks, read in every order."""

    texts: list[str]
    cells: list[tuple[str, str]]
    days: dict[str, dict[str, str | None]]
    """By order, the ISO form of each day as written, or None."""
    form: str
    """How most days are written, such as "n/n/year" or "n-month-n"."""

    @staticmethod
    def of(distinct: Texts) -> "WrittenDates | None":
        """Return the texts as dates, or None if they are not dates or are all ISO already."""
        sample = distinct.take(np.arange(0, len(distinct), len(distinct) // 200 + 1)).to_pylist()
        days = [_split(text)[0] for text in sample]
        days = [day for day in days if any(_iso_day(day, order) for order in ORDERS)]
        if 2 * len(days) < len(sample) or matches(distinct, _ISO).all():
            return None
        texts = distinct.to_pylist()
        cells = list(map(_split, texts))
        written = {day for day, _ in cells}
        readings = {order: {day: _iso_day(day, order) for day in written} for order in ORDERS}
        return WrittenDates(texts, cells, readings, Counter(map(_form, days)).most_common(1)[0][0])

    def is_dated_like(self, time: "WrittenDates | None") -> bool:
        """Return whether these are surely dates. 10-10-20 is one only if the times look so."""
        return "year" in self.form or "month" in self.form or bool(time and time.form == self.form)

    @property
    def orders(self) -> set[str]:
        """The orders that read the most days."""
        read = {order: sum(map(bool, days.values())) for order, days in self.days.items()}
        return {order for order in ORDERS if read[order] == max(read.values())}

    def in_doubt(self, orders: Iterable[str]) -> Bool[np.ndarray, " texts"]:
        """Return where the day differs between these orders."""
        readings = [self.days[order] for order in orders]
        return self._where({day for day in readings[0] if len({r[day] for r in readings}) > 1})

    def doubts(self, orders: list[str]) -> Iterator[tuple[Bool[np.ndarray, " texts"], str]]:
        """Yield, for each kind of ambiguity, the texts that have it and the message for them."""
        choices = join_messages(" or ", (argument("date_order", order) for order in orders))
        yield (
            self.in_doubt(orders),
            "this date is ambiguous, as no row settles the order of day, month and year. Set "
            + choices
            + ".",
        )
        far_ahead = str(datetime.date.today().year + 2)
        days = self.days[orders[0]].items()
        yield (
            self._where(
                {d for d, iso in days if (iso or "") > far_ahead and "year" not in _form(d)}
            ),
            "the century of this date is unknown. Export the dates with years of four digits.",
        )

    def iso(self, order: str) -> Shaped[np.ndarray, " texts"]:
        """Return ISO text. What is no date in this order stays as it was written."""
        days = self.days[order]
        clocks = {clock: _iso_clock(clock) for clock in {clock for _, clock in self.cells}}
        texts = [
            written if days[day] is None or clocks[clock] is None else f"{days[day]}{clocks[clock]}"
            for (day, clock), written in zip(self.cells, self.texts, strict=True)
        ]
        return np.array(texts, object)

    def _where(self, days: set[str]) -> Bool[np.ndarray, " texts"]:
        return np.array([day in days for day, _ in self.cells])


def _form(day: str) -> str:
    return re.sub(r"\d+", "n", re.sub(r"\d{4}", "year", re.sub("[a-z]+", "month", day)))


def _split(text: str) -> tuple[str, str]:
    """Return a text's day and its clock, which may be empty, in lower case."""
    match = _DAY_AND_CLOCK.fullmatch(text.lower())
    assert match is not None
    return match[1], match[2] or ""


def _iso_day(text: str, order: str) -> str | None:
    """Return a day in ISO form, or None if it is not a valid one.

    A year of four digits or a month's name settles what it can, and `order` settles the rest.
    """
    if not (match := _DATE.fullmatch(text)):
        return None
    first, second, third = match.groups()
    if len(first) == 4 and first.isdigit():
        order = "ymd"
    elif first.isalpha():
        order = "mdy"
    elif second.isalpha() and (len(third) == 4 or order == "mdy"):
        order = "dmy"
    year, month, day = (match[1 + order.index(part)] for part in "ymd")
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
    if not (match := _CLOCK.fullmatch(text)):
        return None if text else ""
    hour, minute, seconds, half, zone = match.groups("")
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    return f" {hours:02}:{minute}{seconds}{'Z' if zone.isalpha() else zone}"
