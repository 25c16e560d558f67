"""Which columns of text are numbers, and whether they have a decimal point or a decimal comma."""

import re
from typing import Any, NamedTuple

import numpy as np

from copulahmm_jax.errors import DataError

_SPACES = " '’\u00a0\u202f\u2009"
_PLAIN = r"[-+]?\d*\.?\d+"
_WHOLE = r"0|-?[1-9]\d{0,17}"
# A leading zero, or more digits than a float holds.
_CODE = r"0\d+|\d{16,}"
OTHER = {".": ",", ",": "."}


def _pattern(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{OTHER[decimal]}{_SPACES}]\d{{3}})+"
    return rf"[-+−]?((\d+|{grouped})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"


def mark_of_text_cells(rows: list[list[Any]], first_row: int) -> str:
    """The decimal mark of the numbers that a workbook holds as text. Its others prove nothing."""
    patterns = {mark: re.compile(_pattern(mark)) for mark in OTHER}
    proved, doubt = set(), None
    for number, row in enumerate(rows, first_row):
        for cell in row:
            if isinstance(cell, str) and ("." in cell or "," in cell):
                marks = [mark for mark in OTHER if patterns[mark].fullmatch(cell.strip())]
                if len(marks) == 1:
                    proved.update(marks)
                elif marks and "," in cell:
                    doubt = doubt or f"row {number} has the text {cell!r}"
    if doubt and len(proved) != 1:
        raise DataError(
            f"{doubt}, whose comma may be a decimal one or may separate thousands. Set "
            "decimal=',' or decimal='.'."
        )
    return "," if proved == {","} else "."


def literal(text: str) -> str:
    """Text as an SQL constant."""
    return "'" + text.replace("'", "''") + "'"


def _matches(cell: str, pattern: str) -> str:
    return f"regexp_full_match({cell}, {literal(pattern)})"


class Census(NamedTuple):
    """How many of a column's cells are of each form."""

    filled: int
    whole: int
    codes: int
    with_point: int
    """Cells that are numbers if the decimal mark is a point."""
    with_comma: int
    either: int
    like_1_point_234: int
    like_1_comma_234: int

    @staticmethod
    def of(database: Any, cell: str) -> "Census":
        forms = [_WHOLE, _CODE, _pattern("."), _pattern(",")]
        flags = ", ".join(f"{_matches(cell, form)} AS f{i}" for i, form in enumerate(forms))
        tests = ["f0", "f1", "f2", "f3", "f2 AND f3"]
        tests += [f"f2 AND f3 AND contains(cell, '{mark}')" for mark in ".,"]
        counts = ", ".join(f"count(*) FILTER ({test})" for test in tests)
        query = f"SELECT count(cell), {counts} FROM (SELECT {cell} AS cell, {flags} FROM rows)"
        return Census(*database.execute(query).fetchone())

    @property
    def is_numeric(self) -> bool:
        """Stray words leave a column numeric, so that the error is about them."""
        return 2 * max(self.with_point, self.with_comma) > self.filled or not self.filled

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some cell proves."""
        counts = {".": self.with_point, ",": self.with_comma}
        return {mark for mark, count in counts.items() if count > self.either and self.is_numeric}

    def decimal(self, in_file: set[str], separator: str | None) -> str | None:
        """The column's decimal mark, or None if its values depend on a guess."""
        if self.marks:
            return "," if self.with_comma > self.with_point else "."
        if not self.is_numeric or not (self.like_1_point_234 or self.like_1_comma_234):
            return "."
        if in_file == {","}:
            return None if self.like_1_point_234 else ","
        is_plain = not in_file and not self.like_1_comma_234 and separator != ";"
        return "." if in_file == {"."} or is_plain else None

    def values(self, database: Any, cell: str, decimal: str) -> np.ndarray:
        """Integers, floats, or text in which any number is written as 1234.5."""
        if not self.is_numeric:
            return fetch(database, cell)
        marks, plain = literal(f"−{decimal}{OTHER[decimal]}{_SPACES}"), literal("-.")
        number = f"translate({cell}, {marks}, {plain})"
        if decimal == ".":  # Most cells need no rewriting, which is slow.
            number = f"IF({_matches(cell, _PLAIN)}, {cell}, {number})"
        readable = self.with_point if decimal == "." else self.with_comma
        if readable < self.filled or self.codes:
            return fetch(database, f"IF({_matches(cell, _pattern(decimal))}, {number}, {cell})")
        if self.whole == self.filled:
            return fetch(database, f"{cell}::BIGINT")
        return fetch(database, f"({number})::DOUBLE")


def fetch(database: Any, expression: str) -> np.ndarray:
    """One value for each of `rows`, with None or NaN for NULL."""
    values = database.execute(f"SELECT {expression} AS v FROM rows").fetchnumpy()["v"]
    if not np.ma.is_masked(values):
        return np.asarray(values)
    return np.where(values.mask, np.array(None) if values.dtype == object else np.nan, values.data)
