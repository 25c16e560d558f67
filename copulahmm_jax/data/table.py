"""A private copy of the user's table, whose columns become NumPy arrays when first used."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
from jaxtyping import Int, Shaped
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series
from narwhals.exceptions import DuplicateError

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.places import Places, file_rows, show_some
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.errors import DataError, Message

if TYPE_CHECKING:
    import pandas as pd

Source = nw.Series[Any] | np.ndarray


class Table:
    """Named columns in the user's row order.

    `places` says which of their rows are held. `index` holds those rows' labels in the user's
    pandas frame, and is None for any other kind of table.
    """

    def __init__(
        self, sources: Mapping[str, Source], places: Places, index: "pd.Index | None" = None
    ):
        self.sources = sources
        self.places = places
        self.index = index
        self._columns: dict[str, Column] = {}

    @classmethod
    def from_frame(cls, frame: Any) -> "Table":
        """Return a copy of a pandas, polars or Arrow table, or of a dict of columns."""
        sources = _from_mapping(frame) if isinstance(frame, Mapping) else _from_dataframe(frame)
        n_rows = len(next(iter(sources.values()), ()))
        if not n_rows:
            raise DataError("The table is empty. It needs at least one row and one column.")
        index = in_file = None
        if is_pandas_dataframe(frame):
            index, in_file = frame.index.copy(), file_rows(frame)
        return cls(sources, Places(np.arange(n_rows), None, in_file), index)

    def __len__(self) -> int:
        return len(self.places.rows)

    def __getitem__(self, name: str) -> Column:
        name = find_column(str(name), self.sources, any_case=self.places.in_file is not None)
        if name not in self._columns:
            column = _to_column(name, self.sources[name], self.places)
            if (n_rows := len(column.values)) != len(self):
                whole = replace(column, places=Places(np.arange(n_rows), None))
                column = replace(whole.take(self.places.rows), places=self.places)
            self._columns[name] = column
        return self._columns[name]

    def take(self, rows: Int[np.ndarray, " kept"]) -> "Table":
        """The table of these ascending rows. Errors still give the user's row numbers."""
        index = None if self.index is None else self.index.take(rows)
        return Table(self.sources, self.places.take(rows), index)


def find_column(name: str, known: Collection[str], any_case: bool) -> str:
    """The known name that `name` stands for."""
    if name in known:
        return name
    alike = {other for other in known if folded(other) == folded(name)}
    if any_case and len(alike) == 1:
        return alike.pop()
    by_folded = {folded(other): other for other in known}
    near = difflib.get_close_matches(folded(name), by_folded, n=1)
    hint = f" Did you mean {by_folded[near[0]]!r}?" if near else ""
    raise DataError(
        f"The table has no column {name!r}."
        + (_wide_hint(name, known, bool(near)) or hint)
        + f" Its columns are {show_some(known)}.",
        column=name,
    )


def _wide_hint(name: str, known: Collection[str], has_near_match: bool) -> str:
    """Say how to reshape a table that has `name`, or anything, in numbered columns."""
    numbered = [found for other in known if (found := re.fullmatch(r"(\D+?)([ _.-]?)\d+", other))]
    stems = [stem for stem, count in Counter(found[1] for found in numbered).items() if count > 1]
    if not stems or (has_near_match and folded(name) not in map(folded, stems)):
        return ""
    separator = next(found[2] for found in numbered if found[1] in stems)
    return (
        " If the table is wide, with a column for each visit, reshape it to one row a visit"
        + Message(
            f": pandas.wide_to_long(table, {stems}, i=<the id column>, j='visit', "
            f"sep={separator!r}).reset_index().",
            f", with the id, the visit's number and one column for each of {show_some(stems)}.",
        )
    )


def copy_to_array(values: Any) -> Shaped[np.ndarray, "..."]:
    """A NumPy copy of an array or nested list, in which numbers beside text stay numbers."""
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), values)
    try:
        array = np.array(values)
    except ValueError:  # Ragged lists become cells that hold lists.
        return np.fromiter(values, object)
    return np.array(values, object) if array.dtype.kind in "SUT" else array


def unique_names(names: Iterable[Any]) -> list[str]:
    texts = [str(name) for name in names]
    if repeated := [name for name, count in Counter(texts).items() if count > 1]:
        raise DataError(
            f"The table has duplicate column names: {show_some(repeated)}. "
            "Rename or remove the extra columns.",
            column=repeated[0],
        )
    return texts


def _from_dataframe(frame: Any) -> dict[str, Source]:
    try:
        table = nw.from_native(frame, eager_only=True)
    except DuplicateError:
        unique_names(getattr(frame, "column_names", frame.columns))
        raise
    except TypeError as error:
        raise DataError(
            f"Expected a pandas, polars or Arrow table, or a dict of columns, but got "
            f"{type(frame).__name__}. Read a file or collect a lazy frame first; for arrays, "
            "use Panel.from_arrays."
        ) from error
    names = unique_names(table.columns)
    return dict(zip(names, map(_copy, table.iter_columns()), strict=True))


def _copy(series: nw.Series[Any]) -> nw.Series[Any]:
    """Copy one column. Copying a whole pandas frame would also merge its blocks, slowly."""
    return series.alias("cells").to_frame().clone().get_column("cells")


def _from_mapping(columns: Mapping[Any, Any]) -> dict[str, Source]:
    _refuse_misaligned(columns)
    sources: dict[str, Source] = {}
    for name, values in zip(unique_names(columns), columns.values(), strict=True):
        series = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            sources[name] = _copy(series)
        else:
            sources[name] = copy_to_array(values)
        shape, first = sources[name].shape, next(iter(sources))
        if len(shape) != 1 or shape != sources[first].shape:
            beside = "" if name == first else f" and {first!r} has {sources[first].shape}"
            raise DataError(
                f"Column {name!r} has shape {shape}{beside}. Give every column one value a row.",
                column=name,
            )
    return sources


def _refuse_misaligned(columns: Mapping[Any, Any]) -> None:
    """Refuse pandas series that hold the same rows in different orders."""
    indexes = {name: v.index for name, v in columns.items() if is_pandas_series(v)}
    for (first, index), (name, other) in itertools.pairwise(indexes.items()):
        if not index.equals(other) and index.isin(other).all():
            raise DataError(
                f"The series {first!r} and {name!r} have their rows in different orders. Align "
                "them with pandas.DataFrame(columns)."
            )


def _to_column(name: str, source: Source, places: Places) -> Column:
    if isinstance(source, nw.Series) and source.implementation.is_pandas():
        native = source.to_native()
        if native.dtype != object and source.dtype == nw.String:
            # pandas finds the distinct texts without making a Python object of every cell.
            of_row, texts = native.factorize()
            return Column.of_texts(name, np.asarray(texts, object), of_row, places)
    return Column(name, *_to_numpy(source), places, *_categories(source))


def _categories(source: Source) -> tuple[tuple[Any, ...] | None, bool]:
    """Return the levels that the table declares for a column, and whether they are ordered."""
    if isinstance(source, np.ndarray):
        return None, False
    native = source.to_native()
    if source.implementation.is_pandas_like() and hasattr(native.dtype, "categories"):
        return tuple(native.dtype.categories), bool(native.dtype.ordered)
    if source.implementation.is_pyarrow() and getattr(native.type, "ordered", False):
        return tuple(native.combine_chunks().dictionary.to_pylist()), True
    if isinstance(source.dtype, nw.Enum):
        return tuple(source.dtype.categories), True
    return None, False


def _to_numpy(source: Source) -> tuple[Shaped[np.ndarray, " rows"], Any]:
    """A column's values, and its time zone if it has one."""
    zone = None
    if isinstance(source, np.ndarray):
        values = source
    elif source.implementation.is_pyarrow() and source.dtype == nw.Categorical:
        # Converted directly, the nulls of an Arrow dictionary turn into one of its values.
        encoded = source.to_native()
        return _to_numpy(nw.from_native(encoded.cast(encoded.type.value_type), series_only=True))
    elif source.dtype.is_nested() or source.dtype in (nw.Int128, nw.UInt128):
        values = np.fromiter(source.to_list(), object)
    else:
        zone = getattr(source.dtype, "time_zone", None)
        values = source.to_numpy()
        if source.dtype.is_integer() and values.dtype.kind == "f" and (abs(values) >= 2**53).any():
            values = np.fromiter(source.to_list(), object)  # Its blanks had made it floats.
    if values.dtype.kind in "SUT":
        values = values.astype(object)
    if values.dtype.kind == "O":
        import pandas as pd

        if pd.api.types.infer_dtype(values) in ("timedelta", "timedelta64"):
            values = pd.to_timedelta(values).to_numpy()
    return values, zone
