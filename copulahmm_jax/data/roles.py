"""The columns that have a role in a panel: times, weights, known states and given rows."""

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.times import read_times
from copulahmm_jax.errors import argument


def visit_numbers(sorted_subject: Int[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    lengths = np.bincount(sorted_subject)
    starts = np.cumsum(lengths) - lengths
    return np.arange(len(sorted_subject), dtype=np.float64) - starts[sorted_subject]


def sort_by_time(
    column: Column, subject: Int[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    column.refuse(column.blank, "the time is blank. Fill it in, or remove the row.")
    days, n_rows = read_times(column).days, len(subject)
    # Sorting one integer key is several times faster than lexsort.
    by_time = np.argsort(days)
    order = by_time[np.sort(subject[by_time] * n_rows + np.arange(n_rows)) % n_rows]
    days = days[order]
    tied = np.flatnonzero((np.diff(days) == 0) & (np.diff(subject[order]) == 0))
    if len(tied):
        positions = np.union1d(tied, tied + 1)
        first = positions[np.argmin(order[positions])]
        twins = np.sort(order[(days == days[first]) & (subject[order] == subject[order[first]])])
        raise column.error(
            order[positions],
            f"this time is tied with that of row {column.places.label(twins[1])}, so their order "
            "is unknown. Merge or remove repeated rows, use finer times, or leave out "
            + argument("time")
            + " to keep the table's order.",
        )
    return order, days


def subject_weights(
    column: Column, subject: Int[np.ndarray, " rows"], may_be_blank: Int[np.ndarray, " ends"]
) -> Float[np.ndarray, " subjects"]:
    """Return each subject's weight, which the rows that end a follow-up need not repeat."""
    values = column.numbers()
    is_faulty = ~(values > 0)
    is_faulty[may_be_blank] &= ~column.blank[may_be_blank]
    column.refuse(
        is_faulty,
        "a weight must be a positive number. Correct it, or remove the subject's rows.",
    )
    rows = column.one_per_subject(
        values,
        subject,
        "this weight differs from the one on the subject's first row. Give all of a subject's "
        "rows the same weight.",
    )
    return values[rows]


def known_states(column: Column) -> Int[np.ndarray, " rows"]:
    values = column.parsed
    is_state = (values >= 0) & (values < 2**31) & (values == np.floor(values))
    column.refuse(
        ~is_state & ~column.blank,
        "a known state must be a whole number, counting from 0. Recode it, or leave the cell "
        "blank if the state is unknown.",
    )
    return np.where(is_state, values, -1).astype(np.int64)


def leading_rows(
    column: Column, subject: Int[np.ndarray, " rows"], order: Int[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """The flags in sorted order. Within a subject no yes may follow a no."""
    given = (column.flags() == 1)[order]
    late = given[1:] & ~given[:-1] & (np.diff(subject[order]) == 0)
    if late.any():
        raise column.error(
            order[1:][late],
            "this row is given, but the subject's row before it is not. Only leading rows can "
            "be conditioned on: mark the earlier rows too, or unmark this one.",
        )
    return given
