"""A long table of visits, checked and held in order of subject and time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt
from numpy.typing import ArrayLike

from copulahmm_jax.data.closing import (
    Closing,
    closing_rows,
    deaths,
    instant,
    optional_column,
    waits,
)
from copulahmm_jax.data.column import Column
from copulahmm_jax.data.cores import at_index
from copulahmm_jax.data.deferred import Deferred, Later
from copulahmm_jax.data.faults import checked_table
from copulahmm_jax.data.known_states import Sets, read_states
from copulahmm_jax.data.places import show, show_some
from copulahmm_jax.data.provenance import ReadingRecord, recorded_reading
from copulahmm_jax.data.roles import (
    exact_rows,
    leading_rows,
    read_subjects,
    sort_by_time,
    subject_weights,
    visit_numbers,
)
from copulahmm_jax.data.table import Frame, Table, copy_to_array, table_from_arrays
from copulahmm_jax.data.times import TimeLike, Times, read_time, read_times
from copulahmm_jax.errors import DataError, argument

if TYPE_CHECKING:
    import pandas as pd

TIME = "_time"
"""In a formula, the panel's time, whatever its column is called."""

# The names under which a formula reads the standard normal variables behind random effects.
EFFECTS = ("(effect 0)", "(effect 1)", "(effect 2)")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Panel:
    """Visits of one or more subjects. Build one with `from_frame` or `from_arrays`.

    Per-row arrays are sorted by subject and then time, and `order` leads back to the user's
    table. Per-subject arrays follow `ids`, which is sorted. All of them are read-only.
    """

    ids: Shaped[np.ndarray, " subjects"]
    subject: Int[np.ndarray, " rows"]
    """Each row's position in `ids`."""
    order: Int[np.ndarray, " rows"]
    """Each row's position in the user's table; after `subset` or `until`, among the rows kept."""
    time: Deferred[Float[np.ndarray, " rows"]] = Deferred()  # noqa: RUF009
    """Dates are days since 1970-01-01. Without a time column, 0, 1, 2, ... in each subject."""
    weight: Float[np.ndarray, " subjects"]
    state: Int[np.ndarray, " rows"] | None
    """Known states, -1 where unknown, and -2 - k where the state lies in `state_sets[k]`."""
    state_sets: Sets = ()
    given: Bool[np.ndarray, " rows"] | None
    """The leading rows that are conditioned on and not scored."""
    censored: Bool[np.ndarray, " rows"] | None = None
    """The closing rows: the subject was alive then, and nothing later is known."""
    closing: Closing | None = None
    """With the `censored` role, how the table's follow-up ended."""
    outlived: Bool[np.ndarray, " rows"] | None = None
    """After `until` has cut off closing rows, the last visits that had ended by its time."""
    exact: Bool[np.ndarray, " rows"] | None = None
    """The rows until whose time the subject was in the previous row's state. No first row is."""
    stays_until: Float[np.ndarray, " rows"] | None = None
    """After `until` has cut off exact rows, how long each last row's state is known to last."""
    reading: ReadingRecord = field(default_factory=ReadingRecord)
    """The options with which the table was read from its file, and its follow-up closed."""
    id_column: str | None
    time_column: str | None
    state_column: str | None
    weight_column: str | None
    given_column: str | None
    exact_column: str | None = None
    _table: Table
    # The closing rows and entries to endpoints, whose blank covariates are carried forward.
    _ends: Bool[np.ndarray, " rows"] | None = None
    # What is added to the cells of some columns, in a panel that is `repeating` rows.
    _growth: Mapping[str, Float[np.ndarray, " rows"]] = field(default_factory=dict)
    # The hidden covariates `EFFECTS`, in a panel that is `with_effects`.
    _effects: Float[np.ndarray, "rows effects"] | None = None
    _cache: dict[Hashable, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        per_row = (self.subject, self.order, self.state, self.given, self.censored, self.outlived)
        per_row += (self.exact, self.stays_until)
        for array in (self.ids, self.weight, *per_row, vars(self)["time"]):
            if isinstance(array, np.ndarray):
                _read_only(array)

    def __getstate__(self) -> Mapping[str, object]:
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)} | {
            "_cache": {}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # Copied arrays are writeable until this runs.

    @classmethod
    def from_frame(
        cls,
        frame: "Frame | Table",
        *,
        id: str | None = None,
        time: str | None = None,
        state: str | None = None,
        weight: str | None = None,
        given: str | None = None,
        censored: str | Literal[False] | None = None,
        exact: str | bool | None = None,
    ) -> "Panel":
        """Return the panel of a long table with one row a visit, in any row order.

        Args:
            frame: A pandas, polars or Arrow table, or a dict of columns. It is copied.
            id: The column of subjects. Without it the table is one sequence.
            time: The column of numbers, dates, durations or ISO date text; the last three
                count in days. Without it each subject's rows are taken to be in order.
            state: A column of known states, blank where unknown. "1|2" is state 1 or state 2.
            weight: A column of positive weights, the same on all of a subject's rows.
            given: A yes/no column (blank is no) that marks each subject's leading rows, which
                are conditioned on and not scored.
            censored: A yes/no column that marks a closing row: the subject was alive then, and
                nothing later is known. By default it is the column `censored`, if the table also
                has `died` and marks only last rows without a death, as those of `episodes` and
                `follow_up` do. False declines that.
            exact: True, or a yes/no column (blank is no): the subject was in the previous row's
                state until this row's time, so a change of state is at exactly that time.
        """
        table = checked_table(frame, id, [] if time is None else [time])
        if id is None:
            ids, subject = np.arange(1), np.zeros(len(table), np.int64)
        else:
            ids, subject = read_subjects(table[id])
        if time is None:
            order = np.argsort(subject, kind="stable")
            in_order = subject[order]
            times = _counting_visits(in_order)
        else:
            order, in_order, times = sort_by_time(table[time], subject)
        codes, state_sets = (None, ()) if state is None else read_states(table[state])
        reading = recorded_reading(frame)
        if censored is False:
            reading["censored"] = False
        panel = cls(
            ids=ids,
            subject=in_order,
            order=order,
            time=times,
            weight=np.ones(len(ids)),
            state=None if codes is None else codes[order],
            state_sets=state_sets,
            given=None if given is None else leading_rows(table[given], subject, order),
            id_column=None if id is None else table[id].name,
            time_column=None if time is None else table[time].name,
            state_column=None if state is None else table[state].name,
            weight_column=None if weight is None else table[weight].name,
            given_column=None if given is None else table[given].name,
            reading=reading,
            _table=table,
        )._with_closing(censored)
        panel = panel if exact is None else panel._with_exact(exact)
        if weight is None:
            return panel
        may_be_blank = order[panel._is_added_end]
        return replace(panel, weight=subject_weights(table[weight], subject, may_be_blank))

    @property
    def _is_added_end(self) -> Bool[np.ndarray, " rows"]:
        """Whether each row is a death or a closing row that follows its subject's other rows."""
        return (self.deaths | self.is_closing) & ~self.goes_on & np.roll(self.goes_on, 1)

    def _with_exact(self, exact: str | bool) -> "Panel":
        """Return the panel with the `exact` role, unless that is False."""
        if not isinstance(exact, str | bool | np.bool_):
            raise DataError(
                f"exact must be True or the name of a yes/no column, but is {exact!r:.60}."
            )
        if not (isinstance(exact, str) or exact):
            return self
        if self.time_column is None:
            raise DataError(
                "`exact` says that moves are at the rows' times, and this panel has none. Name "
                "their column, as in Panel.from_frame(table, id=..., time=..., exact=True)."
            )
        follows = np.roll(self.goes_on, 1)
        if not isinstance(exact, str):
            return replace(self, exact=follows)
        column = self._table[exact]
        rows = follows & exact_rows(column, self.order, self._is_added_end)
        return replace(self, exact=rows, exact_column=column.name)

    def _with_closing(self, censored: str | Literal[False] | None) -> "Panel":
        """Return the panel with the `censored` role, if a column has it."""
        if censored is False:
            return self
        column_and_rows = closing_rows(self._table, censored, self.order, self.goes_on)
        if column_and_rows is None:
            return self
        column, marked = column_and_rows
        at_once, lasts = self.waits == 0, self.lasts[~marked[self.lasts]]
        lasts = lasts[np.argsort(self.order[lasts])]
        closing = Closing(
            column.name,
            has_end=not (marked.any() and at_once[marked].all()),
            last_rows=self._table.take(self.order[lasts]),
            is_at_once=at_once[lasts],
        )
        return replace(self, censored=marked, closing=closing, _ends=marked | self.deaths)

    @classmethod
    def from_arrays(
        cls, x: ArrayLike, lengths: ArrayLike | None = None, columns: Sequence[str] | None = None
    ) -> "Panel":
        """Return the panel of a NumPy or JAX array, or of lists. Subjects are numbered from 0.

        Args:
            x: `[rows]` or `[rows, columns]`, with the sequences end to end, or
                `[subjects, visits, columns]`.
            lengths: Each subject's number of rows. Without it, rows are one sequence. For a
                three-axis `x`, later visits are padding and are not rows of the panel.
            columns: The columns' names, by default "x0", "x1", ...
        """
        table, subject = table_from_arrays(x, lengths, columns)
        return cls(
            ids=np.arange(subject[-1] + 1),
            subject=subject,
            order=table.places.rows,
            time=_counting_visits(subject),
            weight=np.ones(subject[-1] + 1),
            state=None,
            given=None,
            id_column=None,
            time_column=None,
            state_column=None,
            weight_column=None,
            given_column=None,
            _table=table,
        )

    @property
    def n_subjects(self) -> int:
        return len(self.ids)

    @property
    def n_rows(self) -> int:
        return len(self.order)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self._table.sources)

    @property
    def roles(self) -> dict[str, Any]:
        """The keyword arguments of `from_frame` that made this panel."""
        roles = {
            "id": self.id_column,
            "time": self.time_column,
            "state": self.state_column,
            "weight": self.weight_column,
            "given": self.given_column,
            "censored": self.closing and self.closing.column,
            "exact": None if self.exact is None else self.exact_column or True,
        }
        return {role: name for role, name in roles.items() if name is not None}

    @property
    def declines_closing(self) -> bool:
        return "censored" in self.reading

    @cached_property
    def lengths(self) -> Int[np.ndarray, " subjects"]:
        lasts, lengths = np.flatnonzero(~self.goes_on), np.zeros(self.subject[-1] + 1, int)
        lengths[self.subject[lasts]] = np.diff(lasts, prepend=-1)
        return _read_only(lengths)

    @cached_property
    def starts(self) -> Int[np.ndarray, " subjects"]:
        return _read_only(np.cumsum(self.lengths) - self.lengths)

    @cached_property
    def lasts(self) -> Int[np.ndarray, " subjects"]:
        return _read_only(self.starts + self.lengths - 1)

    @cached_property
    def goes_on(self) -> Bool[np.ndarray, " rows"]:
        """Whether the subject has another row after this one."""
        return _read_only(np.append(self.subject[1:] == self.subject[:-1], False))

    @property
    def is_closing(self) -> Bool[np.ndarray, " rows"]:
        """Whether each row is a closing row. Without the `censored` role, none is."""
        return np.zeros(self.n_rows, bool) if self.censored is None else self.censored

    @property
    def has_state(self) -> Bool[np.ndarray, " rows"]:
        """Whether each row's state is known, or known to lie in a set."""
        return np.zeros(self.n_rows, bool) if self.state is None else self.state != -1

    @property
    def has_cut_stays(self) -> bool:
        """Whether `until` has cut off time at risk, which only a later exact row showed."""
        return self.stays_until is not None and bool((self.stays_until > self.time).any())

    @property
    def deaths(self) -> Bool[np.ndarray, " rows"]:
        """The rows on which a yes/no column `died`, if there is one, says yes."""
        return self.cached("deaths", lambda: deaths(self._table, self.order))

    @property
    def waits(self) -> Float[np.ndarray, " rows"]:
        """The time from the end of the visit before to each row, NaN where it is unknown."""
        time = None if self.time_column is None else self.time
        return self.cached("waits", lambda: waits(self._table, self.order, self.goes_on, time))

    @property
    def index(self) -> "pd.Index | None":
        """The rows' labels in the user's pandas frame, for tables of results by row."""
        return self._table.index

    @property
    def time_cells(self) -> Column:
        """The column of times as it was given, in a panel that has one."""
        return self._table[str(self.time_column)]

    def has_column(self, name: str) -> bool:
        is_effect = self._effects is not None and name in EFFECTS
        return is_effect or optional_column(self._table, name) is not None

    def numbers(self, column: str) -> Float[np.ndarray, " rows"]:
        """Return a column as finite floats, with NaN where missing. Durations count in days."""
        return self._sorted(("numbers", column), self._table[column].numbers)

    def parsed(self, column: str) -> Float[np.ndarray, " table"]:
        """Return a column in the order of the user's table, with NaN for all but its numbers."""
        return self._table[column].parsed

    def flags(self, column: str) -> Float[np.ndarray, " rows"]:
        """Return a column of 0/1, true/false or yes/no as 0.0 and 1.0, with NaN where missing."""
        return self._sorted(("flags", column), self._table[column].flags)

    def codes(self, column: str, levels: Sequence[Hashable]) -> Int[np.ndarray, " rows"]:
        """Return each cell's position in `levels`, or -1 where it is missing."""
        levels = tuple(levels)
        return self._sorted(("codes", column, levels), lambda: self._table[column].codes(levels))

    def is_blank(self, column: str) -> Bool[np.ndarray, " rows"]:
        """Return whether each cell of a column is missing: a null, a NaN or only spaces."""
        if column == TIME or column in EFFECTS:
            return np.zeros(self.n_rows, bool)
        return self._sorted(("blank", column), lambda: self._table[column].blank)

    def cells(self, column: str, positions: Int[np.ndarray, " cells"]) -> Column:
        """Return a column's cells at these sorted positions. Its other rows are not checked.

        A blank on a row that ends a follow-up takes the subject's last value.
        """
        if column == TIME:
            places = self._table.places.take(self.order[positions])
            return Column(self.time_column or TIME, self.time[positions], None, places)
        if self._effects is not None and column in EFFECTS:
            places = self._table.places.take(self.order[positions])
            return Column(column, self._effects[positions, EFFECTS.index(column)], None, places)
        if self._ends is not None and self._ends[positions].any():
            positions = np.where(
                self._ends[positions], self.last_filled(column)[self.subject[positions]], positions
            )
        cells = self._table[column].take(self.order[positions])
        if column not in self._growth:
            return cells
        return Column(
            cells.name, cells.numbers() + self._growth[column][positions], None, cells.places
        )

    def last_filled(self, column: str) -> Int[np.ndarray, " subjects"]:
        """Return each subject's last row with a value in the column, or else its first row."""
        filled = np.where(self.is_blank(column), -1, np.arange(self.n_rows))
        return np.maximum(np.maximum.reduceat(filled, self.starts), self.starts)

    def ending_at(self, rows: Bool[np.ndarray, " rows"]) -> "Panel":
        """Return the same panel, in which these last rows end a follow-up too."""
        known = self.is_closing if self._ends is None else self._ends
        return replace(self, _ends=known | rows, _cache={}) if (rows & ~known).any() else self

    def with_zeros(self, columns: Iterable[str]) -> "Panel":
        """Return the panel with further columns of zeros, which may give it the `censored` role."""
        table = self._table
        zeros = np.zeros(len(next(iter(table.sources.values()))), np.int8)
        sources = {**table.sources, **dict.fromkeys(columns, zeros)}
        panel = replace(self, _table=Table(sources, table.places, table.index), _cache={})
        return panel if self.closing or self.declines_closing else panel._with_closing(None)

    def cached(self, key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the read-only result of `compute`, which is called once for this panel and key."""
        if key not in self._cache:
            self._cache[key] = _read_only(compute())
        return self._cache[key]

    def to_frame(self, columns: Iterable[str] | None = None) -> "pd.DataFrame":
        """Return a copy of the rows as they were given, in the order of the user's table."""
        import pandas as pd

        names = self.columns if columns is None else columns
        cells = {name: self._table[name].to_pandas() for name in names}
        return pd.DataFrame(cells, pd.RangeIndex(len(self._table)))

    def error(
        self, positions: Int[np.ndarray, " faults"], column: str | None, problem: str
    ) -> DataError:
        """Build the error for the faulty rows at these sorted positions.

        It points to the one that is first in the user's table and counts the others.
        `problem` states the fault and the way out.
        """
        where = self._table.places if column is None else self._table[column]
        return where.error(self.order[np.atleast_1d(positions)], problem)

    def subset(self, ids: Iterable[Hashable]) -> "Panel":
        """Return the panel of these subjects."""
        import pandas as pd

        wanted = np.atleast_1d(copy_to_array(list(ids) if isinstance(ids, Set | Iterator) else ids))
        if not wanted.size:
            raise DataError("`ids` is empty. Give at least one of `panel.ids`.")
        positions = pd.Index(self.ids).get_indexer(pd.Index(wanted))
        if (positions < 0).any():
            raise DataError(
                f"The panel has no subject {show_some(wanted[positions < 0], 5)}. Give ids as they "
                f"are written in `panel.ids` ({show_some(self.ids, 5)})."
            )
        times_wanted = np.bincount(positions, minlength=self.n_subjects)
        if (times_wanted > 1).any():
            raise DataError(
                f"`ids` repeats {show_some(self.ids[times_wanted > 1], 5)}. Give each id once; "
                "to count a subject several times, use a `weight` column."
            )
        return self.keeping(times_wanted[self.subject] > 0)

    def carry_forward(self, columns: str | Iterable[str]) -> "Panel":
        """Return the panel in which a blank of these covariates has the subject's last value.

        A blank before the subject's first value stays. A fit remembers the columns, and its
        `read_panel` fills them in a new file too. Measurements need no filling, and a model that
        scores one of these columns is refused.
        """
        table, carried = self._table, [*self.reading.get("carry_forward", [])]
        for column in [columns] if isinstance(columns, str) else columns:
            if (name := table[column].name) in self.roles.values():
                raise DataError(f"Column {name!r} has a role, so it cannot be carried forward.")
            # A row that ends a follow-up reads the last value already, and must stay blank.
            is_own = ~self.is_blank(name) | self._is_added_end
            is_own[self.starts] = True
            last = np.maximum.accumulate(np.where(is_own, np.arange(self.n_rows), 0))
            rows = np.empty_like(self.order)
            rows[self.order] = self.order[last]
            table, carried = table.with_cells_from(name, rows), [*carried, name]
        if not carried:
            return self
        reading = self.reading | ReadingRecord(carry_forward=[*dict.fromkeys(carried)])
        return replace(self, _table=table, reading=reading, _cache={})

    def hold_back(self, rows: int) -> "Panel":
        """Return the panel in which each subject's first so many `rows` only supply lags.

        A model with lags holds back what it needs by itself. Use this to score the same rows
        under models whose lags differ. Results by row still cover the whole table.
        """
        from copulahmm_jax.data.held_back import HeldBack

        if not isinstance(rows, int | np.integer) or rows < 0:
            raise DataError(f"hold_back takes a whole number of rows from 0, but got {rows!r}.")
        return HeldBack.of(self, int(rows))

    def until(self, time: TimeLike) -> "Panel":
        """Return the panel of the rows at or before `time`, without subjects who have none."""
        limit = self.read_time(time, "time")
        kept, times = self.time <= limit, self._times_as_given
        if not kept.any():
            raise DataError(
                f"No row is at or before {show(time)}: the earliest time is "
                f"{show(times.values.min())}. Give a later {'date' if times.are_dates else 'time'}."
            )
        if self.closing is None or kept.all():
            return self.cut(kept, limit)
        # A death that ended such a visit would have been kept.
        is_over = np.roll(self.time - self.waits, -1) <= limit + instant(self.time)
        outlived = is_over & (self.time < limit) & np.roll(~kept, -1)
        if self.outlived is not None:
            outlived |= self.outlived
        return replace(self, outlived=outlived).cut(kept, limit)

    def cut(
        self, kept: Bool[np.ndarray, " rows"], limit: float | Float[np.ndarray, " rows"]
    ) -> "Panel":
        """Return the panel of the leading rows that are `kept`, as known at the time `limit`.

        An exact row that is cut off shows that the state before it lasted until then.
        """
        if self.exact is None:
            return self.keeping(kept)
        earlier = self.time if self.stays_until is None else self.stays_until
        ends = np.minimum(np.where(np.roll(self.exact & ~kept, -1), limit, earlier), limit)
        return replace(self, stays_until=ends).keeping(kept)

    def read_time(self, time: TimeLike, name: str) -> float:
        """Return a number or date, which the user passed as `name`, on the scale of `time`."""
        passed, times = read_time(time, name), self._times_as_given
        if passed.are_dates and not times.are_dates:
            raise DataError(
                argument(name) + f" is the date {show(time)}, but the panel's times are not dates. "
                "Give a number."
            )
        return float(passed.in_zone(times.zone).days[0])

    def write_times(self, times: Float[np.ndarray, " times"]) -> "np.ndarray | pd.DatetimeIndex":
        """Return values on the scale of `self.time` as dates if the panel's times are dates."""
        return self._times_as_given.like(times)

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        shortest, longest = self.lengths.min(), self.lengths.max()
        lengths = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        named = "".join(f"{role}={name!r}, " for role, name in self.roles.items())
        return (
            f"Panel(subjects={self.n_subjects:,}, rows={self.n_rows:,} ({lengths} each), "
            f"{named}columns=[{', '.join(map(repr, self.columns[:20]))}"
            f"{', ...' if len(self.columns) > 20 else ''}])"
        )

    @cached_property
    def _times_as_given(self) -> Times:
        if self.time_column is None:
            return Times(self.time)
        return read_times(self._table[self.time_column])

    def _sorted(self, key: Hashable, read: Callable[[], np.ndarray]) -> np.ndarray:
        # A table that is already in order needs no second copy.
        return self.cached(
            key, lambda: read()[:] if self.is_in_order else at_index(read(), self.order)
        )

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the user's table was sorted by subject and time already."""
        return len(self._table) == self.n_rows and bool((self.order[1:] > self.order[:-1]).all())

    def repeating(
        self,
        rows: Int[np.ndarray, " plan"],
        time: Float[np.ndarray, " plan"],
        exact: Bool[np.ndarray, " plan"] | None,
        paces: Mapping[str, float],
    ) -> "Panel":
        """Return a design for `simulate` that has the `cells` of these sorted rows at other times.

        Each column in `paces` has meanwhile grown by its pace in each unit of time.
        """
        growth = {name: pace * (time - self.time[rows]) for name, pace in paces.items()}
        growth |= {name: growth.get(name, 0) + grown[rows] for name, grown in self._growth.items()}
        unset = ["state", "given", "censored", "closing", "outlived", "stays_until", "_ends"]
        by_row = {"subject": self.subject[rows], "order": self.order[rows], "time": time}
        by_row |= {} if self._effects is None else {"_effects": self._effects[rows]}
        return replace(
            self, exact=exact, _growth=growth, _cache={}, **by_row, **dict.fromkeys(unset)
        )

    def with_effects(self, z: Float[np.ndarray, "subjects effects"]) -> "Panel":
        """Return the panel in which each subject has these values of the covariates `EFFECTS`."""
        return replace(self, _effects=z[self.subject], _cache={})

    def copying(self, subjects: Int[np.ndarray, " copies"]) -> "Panel":
        """Return a panel with a copy of each of these subjects, who may come often."""
        rows, table = self.rows_of(subjects), self._table
        by_subject = {"ids": self.ids[subjects], "weight": self.weight[subjects]}
        subject = np.arange(len(subjects)).repeat(self.lengths[subjects])
        by_row = {"subject": subject, "order": np.arange(len(rows))} | self._roles_at(rows)
        return replace(self, _table=table.take(self.order[rows]), _cache={}, **by_subject, **by_row)

    def rows_of(self, subjects: Int[np.ndarray, " chosen"]) -> Int[np.ndarray, " rows"]:
        """Return the sorted rows of each of these subjects in turn."""
        lengths = self.lengths[subjects]
        shifts = self.starts[subjects] - lengths.cumsum() + lengths
        return np.arange(lengths.sum()) + shifts.repeat(lengths)

    def content_keys(self, columns: Iterable[str], seed: int = 0) -> UInt[np.ndarray, " subjects"]:
        """Return a random number for each subject, from its roles and these columns but not its id.

        Subjects with equal rows get equal numbers. Columns that the panel lacks are passed over.
        """
        rng = np.random.default_rng(seed)
        roles = self.time, self.weight[self.subject], self.given, self.censored, self.exact
        ranks = [np.unique(role, return_inverse=True)[1] for role in roles if role is not None]
        names = sorted({*columns, *filter(None, [self.state_column])} & {*self.columns})
        ranks += [self._table[name].ranks()[self.order] for name in names]

        def odd(count: int) -> np.ndarray:
            return rng.integers(2**63, size=count, dtype=np.uint64) * 2 + 1

        by_row = odd(len(ranks)) @ (np.array(ranks, np.uint64) + 1)
        by_row *= odd(self.lengths.max())[np.arange(self.n_rows) - self.starts[self.subject]]
        return np.add.reduceat(by_row, self.starts)

    def sorted_by(self, keys: Shaped[np.ndarray, " subjects"]) -> "Panel":
        """Return the panel with its subjects in the order of these keys, and not of their ids."""
        subjects = np.argsort(keys, kind="stable")
        subject = np.argsort(subjects)[self.subject]
        rows = np.argsort(subject, kind="stable")
        by_subject = {"ids": self.ids[subjects], "weight": self.weight[subjects]}
        by_row = {"subject": subject[rows], "order": self.order[rows]} | self._roles_at(rows)
        return replace(self, _cache={}, **by_subject, **by_row)

    def _roles_at(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the time and each other role that the rows have, at these sorted rows."""
        names = "time", "state", "given", "censored", "outlived", "exact", "stays_until"
        names += "_ends", "_effects"
        roles = {name: getattr(self, name) for name in names}
        return {name: role[rows] for name, role in roles.items() if role is not None}

    def keeping(self, kept: Bool[np.ndarray, " rows"]) -> "Panel":
        """Return the panel of the sorted rows that are `kept`, without subjects who have none."""
        kept_in_table = np.empty_like(kept)
        kept_in_table[self.order] = kept
        has_rows = np.bincount(self.subject[kept], minlength=self.n_subjects) > 0
        return replace(
            self,
            ids=self.ids[has_rows],
            subject=(np.cumsum(has_rows) - 1)[self.subject[kept]],
            order=(np.cumsum(kept_in_table) - 1)[self.order[kept]],
            weight=self.weight[has_rows],
            **self._roles_at(kept),
            _table=self._table.take(np.flatnonzero(kept_in_table)),
            _cache={},
        )


def _counting_visits(subject: Int[np.ndarray, " rows"]) -> Later[Float[np.ndarray, " rows"]]:
    """Return the times of a panel that has none, which few models read."""
    return Later(lambda: _read_only(visit_numbers(subject)))


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
