"""Admissions put in order and merged into stays that do not touch."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from copulahmm_jax.data.column import ONE_DAY, Column
from copulahmm_jax.data.times import Times, read_times

if TYPE_CHECKING:
    import pandas as pd

_MICROSECOND = np.timedelta64(1, "us")


class Clock(NamedTuple):
    """The start column's time scale, on which every other time is laid as float ticks.

    Dates tick in microseconds, so that differences of whole days come out exact.
    """

    start: Times

    @property
    def ticks_per_day(self) -> float:
        return float(ONE_DAY / _MICROSECOND) if self.start.are_dates else 1.0

    def mismatch(self, times: Times) -> str | None:
        """Why `times` cannot be laid on this scale, if they cannot."""
        if np.isnan(times.values).all():
            return None
        if times.are_dates != self.start.are_dates:
            these, starts = ("date", "numbers") if times.are_dates else ("number", "dates")
            return f"this is a {these}, but the admissions start at {starts}. Use one kind for all."
        if times.zone is not None and self.start.zone is None:
            return "this has a time zone, but the admissions' starts have none. Give them one."
        return None

    def read(self, column: Column) -> Times:
        times = read_times(column)
        if problem := self.mismatch(times):
            column.refuse(~column.blank, problem)
        return times

    def ticks(self, times: Times) -> Float[np.ndarray, " rows"]:
        if not times.are_dates:
            return times.values
        return (times.in_zone(self.start.zone).values - np.datetime64(0, "us")) / _MICROSECOND

    def latest_ticks(self, times: Times) -> Float[np.ndarray, " rows"]:
        """The last moment that each time can stand for: a bare date covers its whole day."""
        if not times.are_dates:
            return times.values
        local = times.wall_clock
        is_bare_date = local == local.astype("datetime64[D]")
        return self.ticks(times) + is_bare_date * (self.ticks_per_day - 1)

    def to_series(self, ticks: Float[np.ndarray, " rows"]) -> "pd.Series":
        if not self.start.are_dates:
            return to_series(ticks)
        return to_series(ticks.astype(np.int64).astype("datetime64[us]"), self.start.zone)


class Stays(NamedTuple):
    """Merged stays in order of subject and time, and the admissions that are their parts."""

    subject: Int[np.ndarray, " stays"]
    start: Float[np.ndarray, " stays"]
    stop: Float[np.ndarray, " stays"]
    parts: Int[np.ndarray, " rows"]
    """Rows of the user's table, stay after stay."""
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
    """Join each admission that starts within `tolerance` of the latest stop before it."""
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


def to_series(values: Shaped[np.ndarray, " rows"], zone: Any = None) -> "pd.Series":
    """A pandas column, in which dates held in UTC are back in their `zone`."""
    import pandas as pd

    series = pd.Series(values)
    return series if zone is None else series.dt.tz_localize("UTC").dt.tz_convert(zone)
