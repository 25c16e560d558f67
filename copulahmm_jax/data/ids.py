"""A column of ids as subjects, of whom none is invented, split or merged."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

import numpy as np
from jaxtyping import Int, Shaped

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.places import show
from copulahmm_jax.data.spelling import PADDING
from copulahmm_jax.errors import argument

_BLANK_WORDS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "#ref!", "#value!"}
# A spreadsheet's 1.23E+11, or a program's float that has more digits than it holds.
_ROUNDED = re.compile(r"\d([.,]\d+)?(E\+\d+|e\+(1[5-9]|[2-9]\d))|\d{16,}\.0")
_WHOLE = re.compile(r"(-?\d+)[.,]0+")


def read_subjects(
    column: Column,
) -> tuple[Shaped[np.ndarray, " subjects"], Int[np.ndarray, " rows"]]:
    """Return the sorted ids, and each row's position among them."""
    column.refuse(column.blank, "the id is blank. Fill it in, or remove the row.")
    if not column.holds_objects:
        _refuse_rounded_floats(column, column.values)
        return np.unique(column.values, return_inverse=True)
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
