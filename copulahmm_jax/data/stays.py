"""Admissions put in order and merged into stays that do not touch."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from copulahmm_jax.data.column import ONE_DAY, Column
from copulahmm_jax.data.times import Times, read_times

if TYPE_CHECKING:
    import pandas as pd

_MICROSECOND, _SECOND = np.timedelta64(1, "us"), np.timedelta64(1, "s")
_HOUR = np.timedelta64(1, "h")
_OFFSET = r"([+-]\d\d):?(\d\d)?$"


class Offsets(NamedTuple):
    """A time zone as far as text such as 2021-03-28 00:00+01:00 shows it: by ascending instant."""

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
    """The start column's time scale, on which every other time is laid as float ticks.

    Dates tick in microseconds of the local clock, so that differences of whole days come out
    exact, also across a change to or from summer time.
    """

    start: Times
    offsets: Offsets | None = None

    @property
    def ticks_per_day(self) -> float:
        return float(ONE_DAY / _MICROSECOND) if self.start.are_dates else 1.0

    def mismatch(self, times: Times) -> str | None:
        """Why `times` cannot be laid on this scale, if they cannot."""
        if np.isnan(times.values).all():
            return None
        if times.are_dates != self.start.are_dates:
            these, starts = ("date", "numbers") if times.are_dates else ("number", "dates")
            return f"this is a {these}, but the rows' times are {starts}. Use one kind for all."
        if times.zone is not None and self.start.zone is None:
            return "this has a time zone, but the rows' times have none. Give them one."
        return None

    def read(self, column: Column) -> Times:
        times = read_times(column)
        if problem := self.mismatch(times):
            column.refuse(~column.blank, problem)
        return times

    def ticks(self, times: Times) -> Float[np.ndarray, " rows"]:
        if not times.are_dates:
            return times.values
        local = times.values
        if times.zone is not None and self.offsets is not None:
            local = local + self.offsets.at(local)
        elif times.zone is not None:
            local = Times(local, self.start.zone).wall_clock
        return (local - np.datetime64(0, "us")) / _MICROSECOND

    def latest_ticks(self, times: Times) -> Float[np.ndarray, " rows"]:
        """The last moment that each time can stand for: a bare date covers its whole day."""
        if not times.are_dates:
            return times.values
        local = times.wall_clock
        is_bare_date = local == local.astype("datetime64[D]")
        return self.ticks(times) + is_bare_date * (self.ticks_per_day - 1)

    def to_series(
        self,
        rows: Int[np.ndarray, " visits"],
        places: Int[np.ndarray, " added"],
        ticks: Float[np.ndarray, " added"],
    ) -> "pd.Series":
        """Return the start times of `rows`, with the later times `ticks` inserted at `places`."""
        import pandas as pd

        starts, zone = self.start.values[rows], self.start.zone
        if not self.start.are_dates:
            return pd.Series(np.insert(starts, places, ticks))
        added = Times(ticks.round().astype(np.int64).astype(starts.dtype)).in_zone(zone).values
        if self.offsets is not None:
            added = added - self.offsets.at(added)
        # The hour that autumn repeats could otherwise put a row before the one that it follows.
        added = np.where(added > starts[places - 1], added, starts[places - 1] + _SECOND)
        series = pd.Series(np.insert(starts, places, added))
        return series if zone is None else series.dt.tz_localize("UTC").dt.tz_convert(zone)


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
