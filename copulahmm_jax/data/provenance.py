"""How a table was read, which a fit remembers so that a new file can be read alike."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypedDict

from narwhals.dependencies import is_pandas_dataframe

if TYPE_CHECKING:
    import pandas as pd

_ATTRIBUTE = "copulahmm reading"


class ReadingRecord(TypedDict, total=False):
    """The options with which a table was read. Those left at their defaults are absent."""

    # What the cells mean, which holds for every file of the same data.
    missing: list[str]
    text: list[str]
    value_labels: bool
    death: str
    end: str | float
    censored: Literal[False]
    carry_forward: list[str]
    # How one file was saved. For another file they settle only what it leaves open.
    encoding: str
    sheet: str
    decimal: str
    date_order: str
    # Another file inherits `decimal` and `date_order` only if it has the same `separator`, and
    # `date_order` only if its times also have the same `date_form`, such as "n/n/year".
    separator: str
    date_form: str


@dataclass(frozen=True)
class Precedent:
    """The roles, reading options and codes of a fit's data, by which a new file is read."""

    roles: Mapping[str, str] = field(default_factory=dict)
    reading: ReadingRecord = field(default_factory=ReadingRecord)
    codes: Collection[str] = ()
    """The columns whose levels are text, even where a file has only those that look numeric."""


def record_reading(frame: "pd.DataFrame", reading: ReadingRecord) -> None:
    """Note on a frame how it was read. pandas passes the note on to copies and selections."""
    if reading:
        frame.attrs[_ATTRIBUTE] = reading


def recorded_reading(frame: object) -> ReadingRecord:
    """Return a copy of what `record_reading` noted on a table, which may be nothing."""
    noted = frame.attrs.get(_ATTRIBUTE) if is_pandas_dataframe(frame) else None
    return ReadingRecord(**noted or {})
