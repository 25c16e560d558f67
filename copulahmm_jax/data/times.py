"""Times read from numbers, durations, dates or ISO text, and a common scale for several columns."""

import datetime
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from copulahmm_jax.data.column import ONE_DAY, Column, Zone, parse_numbers
from copulahmm_jax.data.places import Places, show
from copulahmm_jax.data.table import Table
from copulahmm_jax.errors import DataError, Message, argument

if TYPE_CHECKING:
    import pandas as pd

_EPOCH = np.datetime64(0, "us")
_MICROSECOND, _SECOND = np.timedelta64(1, "us"), np.timedelta64(1, "s")
_HOUR = np.timedelta64(1, "h")
_OFFSET = r"([+-]\d\d):?(\d\d)?$"
_YEAR_FIRST = r"\d{4}[-/]\d"
_YEAR_LAST = r"\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}"
# By their number of digits: 20210331, 202103311430 and 20210331143059.
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_UTC_OFFSET = r"[T ]\d.*(?:Z|[+-]\d\d(?::?\d\d)?)$"
_OR_CONVERT = Message(", or convert the column with pandas.to_datetime(..., format=...).", ".")

TimeLike = float | str | datetime.date | datetime.timedelta | np.generic
"""One time: a number, a duration, a date or ISO text."""
TimeUnit = Literal["days", "numbers"]
"""Dates and durations count in days. Plain numbers have a unit that only the user knows."""


class Times(NamedTuple):
    """A column's times: floats, or `datetime64[us]` dates, which are in UTC if `zone` is set."""

    values: Shaped[np.ndarray, " rows"]
    zone: Zone = None

    @property
    def are_dates(self) -> bool:
        return self.values.dtype.kind == "M"

    @property
    def days(self) -> Float[np.ndarray, " rows"]:
        """The times as floats: dates in days since 1970-01-01, and numbers as they are."""
        return (self.values - _EPOCH) / ONE_DAY if self.are_dates else self.values

    @property
    def wall_clock(self) -> Shaped[np.ndarray, " rows"]:
        """The values as a clock in `zone` shows them."""
        if self.zone is None:
            return self.values
        import pandas as pd

        local = pd.DatetimeIndex(self.values, tz="UTC").tz_convert(self.zone)
        return local.tz_localize(None).to_numpy(_EPOCH.dtype)

    def like(self, days: Float[np.ndarray, " rows"]) -> "np.ndarray | pd.DatetimeIndex":
        """Return values on the scale of `days` as times of this kind: dates, or else numbers."""
        if not self.are_dates:
            return days
        import pandas as pd

        dates = pd.DatetimeIndex(_EPOCH + np.round(days * 86_400e6).astype("timedelta64[us]"))
        return dates if self.zone is None else dates.tz_localize("UTC").tz_convert(self.zone)

    def in_zone(self, zone: Zone) -> "Times":
        """Return the times made comparable with those in `zone`. Dates with none are local."""
        if not self.are_dates or zone is None or self.zone is not None:
            return self
        import pandas as pd

        summer_time = np.ones(len(self.values), bool)
        local = pd.DatetimeIndex(self.values).tz_localize(zone, summer_time, "shift_forward")
        return Times(local.tz_convert(None).to_numpy(_EPOCH.dtype), zone)


class Offsets(NamedTuple):
    """The offsets from UTC that text such as 2021-03-28 00:00+01:00 shows, in order of time.

    They stand in for a time zone, which such text does not name.
    """

    instants: Shaped[np.ndarray, " known"]
    offsets: Shaped[np.ndarray, " known"]

    @staticmethod
    def of(*columns: Column) -> "Offsets | None":
        """Return the columns' offsets from UTC, if they could be those of one zone."""
        import pandas as pd

        instants, offsets = [], []
        for column in columns:
            if not column.holds_objects or (times := read_times(column)).zone is None:
                return None
            parts = (
                pd.Series(column.distinct.text.astype(object)).str.extract(_OFFSET).astype(float)
            )
            hours, minutes = parts.fillna(0).to_numpy().T
            minutes = 60 * hours + np.copysign(minutes, hours)
            instants.append(times.values)
            offsets.append(minutes.astype("timedelta64[m]")[column.distinct.of_row])
        order = np.argsort(instants := np.concatenate(instants))
        instants, offsets = instants[order], np.concatenate(offsets)[order]
        n_years = (instants[-1] - instants[0]) / ONE_DAY / 365
        is_one_zone = np.count_nonzero(np.diff(offsets)) <= 2 * n_years + 2
        return Offsets(instants, offsets) if is_one_zone and np.ptp(offsets) <= _HOUR else None

    def at(self, instants: Shaped[np.ndarray, " rows"]) -> Shaped[np.ndarray, " rows"]:
        """Return the offset at the nearest known instant."""
        middles = self.instants[:-1] + np.diff(self.instants) / 2
        return self.offsets[middles.searchsorted(instants)]


class Clock(NamedTuple):
    """The scale of a column of start times, on which any other time is a float number of ticks.

    Dates tick in microseconds of the local clock, so that differences of whole days come out
    exact, also across a change to or from summer time.
    """

    start: Times
    offsets: Offsets | None = None

    @property
    def ticks_per_day(self) -> float:
        return float(ONE_DAY / _MICROSECOND) if self.start.are_dates else 1.0

    def mismatch(self, times: Times) -> str | None:
        """Return why `times` cannot be put on this scale, or None if they can."""
        if np.isnan(times.values).all():
            return None
        if times.are_dates != self.start.are_dates:
            these, starts = ("date", "numbers") if times.are_dates else ("number", "dates")
            return f"this is a {these}, but the rows' times are {starts}. Use one kind for all."
        if times.zone is not None and self.start.zone is None:
            return "this has a time zone, but the rows' times have none. Give them one."
        return None

    def read(self, column: Column) -> Times:
        """Return a column's times, having checked that they can be put on this scale."""
        times = read_times(column)
        if problem := self.mismatch(times):
            column.refuse(~column.blank, problem)
        return times

    def ticks(self, times: Times) -> Float[np.ndarray, " rows"]:
        """Return the times on this scale."""
        if not times.are_dates:
            return times.values
        local = times.values
        if times.zone is not None and self.offsets is not None:
            local = local + self.offsets.at(local)
        elif times.zone is not None:
            local = Times(local, self.start.zone).wall_clock
        return (local - np.datetime64(0, "us")) / _MICROSECOND

    def latest_ticks(self, times: Times) -> Float[np.ndarray, " rows"]:
        """Return the last tick that each time can stand for: a bare date covers its whole day."""
        if not times.are_dates:
            return times.values
        local = times.wall_clock
        is_bare_date = local == local.astype("datetime64[D]")
        return self.ticks(times) + is_bare_date * (self.ticks_per_day - 1)

    def to_series(
        self,
        rows: Int[np.ndarray, " visits"],
        insert_at: Int[np.ndarray, " added"],
        ticks: Float[np.ndarray, " added"],
    ) -> "pd.Series":
        """Return the start times of `rows`, with the later times `ticks` put in at `insert_at`."""
        import pandas as pd

        starts, zone = self.start.values[rows], self.start.zone
        if not self.start.are_dates:
            return pd.Series(np.insert(starts, insert_at, ticks))
        added = Times(ticks.round().astype(np.int64).astype(starts.dtype)).in_zone(zone).values
        if self.offsets is not None:
            added = added - self.offsets.at(added)
        # The hour that autumn repeats could otherwise put a row before the one that it follows.
        added = np.where(added > starts[insert_at - 1], added, starts[insert_at - 1] + _SECOND)
        series = pd.Series(np.insert(starts, insert_at, added))
        return series if zone is None else series.dt.tz_localize("UTC").dt.tz_convert(zone)


def read_times(column: Column) -> Times:
    """Return a column's cells as times. Raise for a cell that is not one."""
    if column.values.dtype.kind == "M":
        return Times(column.values.astype(_EPOCH.dtype), column.zone)
    if column.holds_objects and _mostly_dates(column):
        return _parse_dates(column)
    numbers = column.numbers()
    return _compact_dates(column, numbers) or Times(numbers)


def read_time(value: TimeLike, name: str) -> Times:
    """Return the single time that the user passed as the argument `name`."""
    values = np.array([value], object if isinstance(value, str) else None)
    problem = argument(name) + (
        f" is {show(value)}, which is not a time. Give a number, a date, or ISO "
        "text such as '2021-03-31'."
    )
    if values.shape != (1,):
        raise DataError(problem)
    try:
        time = read_times(Table({name: values}, Places(np.arange(1), None))[name])
    except DataError as error:
        raise DataError(problem) from error
    if np.isnan(time.values[0]):
        raise DataError(problem)
    return time


def time_unit(column: Column, fitted: TimeUnit | None = None) -> TimeUnit:
    """Return the unit of a column of times. Raise if rates `fitted` in another cannot use it."""
    sample = column.take(np.arange(min(len(column.values), 1000)))
    unit = "days" if column.values.dtype.kind == "m" or read_times(sample).are_dates else "numbers"
    if (fitted, unit) == ("numbers", "days"):
        raise DataError(
            f"Column {column.name!r} holds dates or durations, which count in days, but the "
            "model's rates were fitted to times in plain numbers. Give these times as numbers in "
            "the same unit"
            + Message("; for years, (dates - dates.min()) / pandas.Timedelta(days=365.25).", "."),
            column=column.name,
        )
    return unit


def _compact_dates(column: Column, numbers: Float[np.ndarray, " rows"]) -> Times | None:
    """Return the dates if most of the numbers are written like 20210331, and otherwise None."""
    if not (numbers > 1900_00_00).any() or column.values.dtype.kind == "m":
        return None
    import pandas as pd

    n_filled = np.sum(~np.isnan(numbers))
    for n_digits, layout in _COMPACT.items():
        year = numbers / 10 ** (n_digits - 4)
        may_be_date = (year >= 1900) & (year < 2260) & (numbers == np.floor(numbers))
        if 2 * may_be_date.sum() < n_filled:
            continue
        of_row, distinct = pd.factorize(np.where(may_be_date, numbers, 0).astype(np.int64))
        parsed = pd.to_datetime(distinct.astype(str), format=layout, errors="coerce")
        dates = parsed.to_numpy(_EPOCH.dtype)[of_row]
        if 2 * np.sum(~np.isnat(dates)) >= n_filled:
            column.refuse(
                np.isnat(dates) & ~column.blank,
                "this is not a valid date, while the other times are dates written like "
                "20210331. Correct it, or, if they are not dates, count them from a nearer origin.",
            )
            return Times(dates)
    return None


def _mostly_dates(column: Column) -> bool:
    """Return whether to read text as dates. A stray cell of the other kind then gets the error."""
    sample = column.distinct.text[column.distinct.text != ""][:101].astype(object)
    numbers = parse_numbers(sample)
    commas = np.strings.find(sample.astype(str), ",") >= 0
    return 2 * int(np.sum(np.isnan(numbers) & ~commas)) > len(sample)


def _parse_dates(column: Column) -> Times:
    import pandas as pd

    text, of_row = pd.Series(column.distinct.text.astype(object)), column.distinct.of_row
    year_first = text.where(text.str.match(_YEAR_FIRST))
    dates = pd.to_datetime(year_first, format="ISO8601", errors="coerce", utc=True)
    values = dates.dt.tz_convert(None).to_numpy(_EPOCH.dtype)[of_row]
    unread = np.isnat(values) & ~column.blank
    if unread.any():
        column.refuse(
            text.str.match(_YEAR_LAST).to_numpy(bool)[of_row],
            "this date is ambiguous, as the day or the month may come first. Write dates as "
            "2021-03-31, read the file with the right "
            + Message("date_order=", "--date-order")
            + _OR_CONVERT,
        )
        column.refuse(
            unread,
            "this is neither a number nor a valid ISO date such as 2021-03-31 or 2021-03-31 "
            "14:30. Correct it" + _OR_CONVERT,
        )
    has_offset = text.str.contains(_UTC_OFFSET).to_numpy(bool)[of_row]
    if not has_offset.any():
        return Times(values)
    column.refuse(
        ~has_offset & ~column.blank,
        "this date has no time zone, while others in the column have one. Give one to all of "
        "them or to none.",
    )
    return Times(values, "UTC")
