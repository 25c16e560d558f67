"""Columns of numbers, durations, dates or ISO date text, read as times."""

from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from copulahmm_jax.data.column import ONE_DAY, Column, parse_numbers
from copulahmm_jax.data.places import Places, show
from copulahmm_jax.data.table import Table
from copulahmm_jax.errors import DataError, Message, argument

_EPOCH = np.datetime64(0, "us")
_YEAR_FIRST = r"\d{4}[-/]\d"
_YEAR_LAST = r"\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}"
# By their number of digits: 20210331, 202103311430 and 20210331143059.
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_UTC_OFFSET = r"[T ]\d.*(?:Z|[+-]\d\d(?::?\d\d)?)$"
_OR_CONVERT = Message(", or convert the column with pandas.to_datetime(..., format=...).", ".")

TimeUnit = Literal["days", "numbers"]
"""Dates and durations count in days. Plain numbers have a unit that only the user knows."""


class Times(NamedTuple):
    """Floats, or `datetime64[us]` dates that are in UTC if they have a `zone`."""

    values: Shaped[np.ndarray, " rows"]
    zone: Any = None

    @property
    def are_dates(self) -> bool:
        return self.values.dtype.kind == "M"

    @property
    def days(self) -> Float[np.ndarray, " rows"]:
        """Dates as days since 1970-01-01; numbers as they are."""
        return (self.values - _EPOCH) / ONE_DAY if self.are_dates else self.values

    @property
    def wall_clock(self) -> Shaped[np.ndarray, " rows"]:
        """The values as a clock in `zone` shows them."""
        if self.zone is None:
            return self.values
        import pandas as pd

        local = pd.DatetimeIndex(self.values, tz="UTC").tz_convert(self.zone)
        return local.tz_localize(None).to_numpy(_EPOCH.dtype)

    def like(self, days: Float[np.ndarray, " rows"]) -> Any:
        """The inverse of `days`, for other values."""
        if not self.are_dates:
            return days
        import pandas as pd

        dates = pd.DatetimeIndex(_EPOCH + np.round(days * 86_400e6).astype("timedelta64[us]"))
        return dates if self.zone is None else dates.tz_localize("UTC").tz_convert(self.zone)

    def in_zone(self, zone: Any) -> "Times":
        """Comparable with times in `zone`: dates without a zone are taken as local to it."""
        if not self.are_dates or zone is None or self.zone is not None:
            return self
        import pandas as pd

        summer_time = np.ones(len(self.values), bool)
        local = pd.DatetimeIndex(self.values).tz_localize(zone, summer_time, "shift_forward")
        return Times(local.tz_convert(None).to_numpy(_EPOCH.dtype), zone)


def read_times(column: Column) -> Times:
    if column.values.dtype.kind == "M":
        return Times(column.values.astype(_EPOCH.dtype), column.zone)
    if column.holds_objects and _mostly_dates(column):
        return _parse_dates(column)
    numbers = column.numbers()
    return _compact_dates(column, numbers) or Times(numbers)


def read_time(value: Any, name: str) -> Times:
    """One time that the user passed as the argument `name`."""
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
    """Return the unit of a column of times, which must suit rates `fitted` in a unit, if any."""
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
    """Whether to read text as dates. A stray cell of the other kind then gets the error."""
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
