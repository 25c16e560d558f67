"""The columns that have a role in a panel: ids, times, weights, exact and given rows."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.cores import at_index
from copulahmm_jax.data.places import show
from copulahmm_jax.data.spelling import PADDING
from copulahmm_jax.data.times import read_times
from copulahmm_jax.errors import Message, argument

_BLANK_WORDS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "#ref!", "#value!"}
# A spreadsheet's 1.23E+11, or a program's float that has more digits than it holds.
_ROUNDED = re.compile(r"\d([.,]\d+)?(E\+\d+|e\+(1[5-9]|[2-9]\d))|\d{16,}\.0")
_WHOLE = re.compile(r"(-?\d+)[.,]0+")


def read_subjects(
    column: Column,
) -> tuple[Shaped[np.ndarray, " subjects"], Int[np.ndarray, " rows"]]:
    """Return the sorted ids, and each row's position among them.

    Raise where a spelling or a rounded number could invent, split or merge subjects.
    """
    column.refuse(column.blank, "the id is blank. Fill it in, or remove the row.")
    if not column.holds_objects:
        _refuse_rounded_floats(column, column.values)
        # A subject's rows usually follow one another, so only the first of them is sorted.
        starts = np.flatnonzero(np.append(True, column.values[1:] != column.values[:-1]))
        ids, of_run = np.unique(column.values[starts], return_inverse=True)
        return ids, np.repeat(of_run, np.diff(starts, append=len(column.values)))
    ids, of_row = column.distinct.values[:-1], column.distinct.of_row
    kinds = set(map(type, ids))
    if kinds == {Decimal} and all(id == int(id) and abs(id) < 2**63 for id in ids):
        ids = ids.astype(np.int64)
    if any(issubclass(kind, float) for kind in kinds):
        floats = np.array([id if isinstance(id, float) else 0.0 for id in ids])
        _refuse_rounded_floats(column, floats[of_row])
    if any(issubclass(kind, str) for kind in kinds):
        ids, of_row = _by_text(column)
    try:
        ascending = np.array(sorted(range(len(ids)), key=ids.tolist().__getitem__))
    except TypeError:  # Ids of several types have no order of their own.
        ascending = np.argsort(np.frompyfunc(repr, 1, 1)(ids))
    return ids[ascending], np.argsort(ascending)[of_row]


def _refuse_rounded_floats(column: Column, values: Shaped[np.ndarray, " rows"]) -> None:
    if values.dtype.kind == "f":
        _unnamed(column).refuse(
            np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1),
            "this id is a float too large to be exact, which may have merged subjects. Get the "
            "ids again from their source, as text or integers.",
        )


def _by_text(column: Column) -> tuple[Shaped[np.ndarray, " ids"], Int[np.ndarray, " rows"]]:
    """Return one id for each text, whatever its padding or type, and each row's position."""
    import pandas as pd

    values, texts, of_row = column.distinct
    texts = [unicodedata.normalize("NFC", text).strip(PADDING) for text in texts[:-1].tolist()]
    keys = [text.casefold() for text in texts]

    def refuse(is_faulty: Callable[[int], object], problem: str) -> None:
        faulty = np.array([bool(is_faulty(i)) for i in range(len(texts))])
        _unnamed(column).refuse(faulty[of_row], problem)

    # Searching all the ids at once spares the usual ones a pattern each.
    joined = "\n".join(texts) + "\n"
    if "+" in joined or re.search(r"[.,](?<=\d.)0+\n", joined):
        refuse(
            lambda i: _ROUNDED.fullmatch(texts[i]),
            "a spreadsheet or a program has rounded this id, which may have merged subjects. "
            "Export the ids again as text.",
        )
        keys = [whole[1] if (whole := _WHOLE.fullmatch(key)) else key for key in keys]
    distinct_keys, heading = set(keys), column.name.casefold()
    blanks = distinct_keys & _BLANK_WORDS
    declare = "make the column categorical"
    if column.places.in_file is not None:
        declare = "read the file with " + argument("text", [column.name])
    if column.categories is None and blanks:
        refuse(
            lambda i: keys[i] in blanks,
            "this id stands for a blank, and its rows would become one subject. Fill it in, or "
            "remove the row. If it is a real id, " + declare + ".",
        )
    if heading in distinct_keys and len(heading) > 1:
        refuse(lambda i: keys[i] == heading, "this row repeats the header. Remove it.")
    if len(distinct_keys) == len(keys):
        return values[:-1], of_row

    first: dict[str, str] = {}
    differs = [first.setdefault(key, text) != text for key, text in zip(keys, texts, strict=True)]
    if column.categories is None and any(differs):
        refuse(
            differs.__getitem__,
            f"this id is also written as {show(first[keys[differs.index(True)]])}. Write each "
            "subject's id in one way. If they are two subjects, " + declare + ".",
        )
    of_value, ids = pd.factorize(np.array(texts, object))
    return np.asarray(ids), of_value[of_row]


def _unnamed(column: Column) -> Column:
    """Return the column with errors that name no subject, since its id is what is in doubt."""
    return replace(column, places=column.places._replace(ids=None))


def visit_numbers(sorted_subject: Int[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """Return 0, 1, 2, ... along each subject's rows."""
    lengths = np.bincount(sorted_subject)
    starts = np.cumsum(lengths) - lengths
    return np.arange(len(sorted_subject), dtype=np.float64) - starts[sorted_subject]


def sort_by_time(
    column: Column, subject: Int[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Return the rows' order by subject and time, and those two in that order. Raise on a tie."""
    column.refuse(column.blank, "the time is blank. Fill it in, or remove the row.")
    days, order = read_times(column).days, np.arange(len(subject))
    if (subject[1:] >= subject[:-1]).all() and (
        (subject[1:] > subject[:-1]) | (days[1:] > days[:-1])
    ).all():
        return order, subject, days
    # Sorting one integer key is several times faster than lexsort.
    by_time, bits = np.argsort(days), len(subject).bit_length()
    keys = np.sort(at_index(subject, by_time) << bits | order)
    order, subject = at_index(by_time, keys & ((1 << bits) - 1)), keys >> bits
    days = at_index(days, order)
    tied = np.flatnonzero((days[1:] == days[:-1]) & (subject[1:] == subject[:-1]))
    if len(tied):
        positions = np.union1d(tied, tied + 1)
        first = positions[np.argmin(order[positions])]
        tied_rows = np.sort(order[(days == days[first]) & (subject == subject[first])])
        raise column.error(
            order[positions],
            f"this time is tied with that of row {column.places.label(tied_rows[1])}, so their "
            "order is unknown. Merge or remove repeated rows, use finer times, or leave out "
            + argument("time")
            + " to keep the table's order.",
        )
    return order, subject, days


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


def exact_rows(
    column: Column, order: Int[np.ndarray, " rows"], is_end: Bool[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Return which sorted rows are at exact times. `is_end` marks closing rows and deaths."""
    flags = column.flags()[order]
    if (is_unsaid := is_end & np.isnan(flags) & (np.roll(flags, 1) == 1)).any():
        raise column.error(
            order[is_unsaid],
            "the row before is at an exact time, and this one ends the follow-up without saying "
            "whether the state lasted until then. Write yes or no, or "
            + Message("pass exact=True.", "give --exact all."),
        )
    return flags == 1


def leading_rows(
    column: Column, subject: Int[np.ndarray, " rows"], order: Int[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Return which sorted rows are given. Raise unless they are their subject's first rows."""
    given = (column.flags() == 1)[order]
    late = given[1:] & ~given[:-1] & (np.diff(subject[order]) == 0)
    if late.any():
        raise column.error(
            order[1:][late],
            "this row is given, but the subject's row before it is not. Only leading rows can "
            "be conditioned on: mark the earlier rows too, or unmark this one.",
        )
    return given
