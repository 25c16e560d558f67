"""A private copy of the user's table, whose columns become NumPy arrays when first used."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import narwhals as nw
import numpy as np
from jaxtyping import Int, Shaped
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series
from narwhals.exceptions import DuplicateError
from numpy.typing import ArrayLike

from copulahmm_jax.data.column import Coded, Column, Zone
from copulahmm_jax.data.cores import in_slices
from copulahmm_jax.data.places import Places, file_rows, show, show_some
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.errors import DataError, Message

if TYPE_CHECKING:
    import pandas as pd
    from narwhals.typing import IntoDataFrame

Cells = nw.Series[Any] | np.ndarray
Source = Cells | Coded
Frame: TypeAlias = "IntoDataFrame | Mapping[str, object]"
"""A pandas, polars or Arrow table, or a dict of columns."""
_CACHED_CELLS = 32_768


class Table:
    """Named columns in the user's row order, each converted to NumPy when it is first used.

    `places` says which rows of `sources` belong to it. `index` has those rows' labels in the user's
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
    def from_frame(cls, frame: Frame) -> "Table":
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
            n_rows, rows = len(column.values), self.places.rows
            if n_rows != len(rows) or (rows[1:] <= rows[:-1]).any():
                whole = replace(column, places=Places(np.arange(n_rows), None))
                column = replace(whole.take(self.places.rows), places=self.places)
            self._columns[name] = column
        return self._columns[name]

    def take(self, rows: Int[np.ndarray, " kept"]) -> "Table":
        """Return the table of these ascending rows. Errors still give the user's row numbers."""
        index = None if self.index is None else self.index.take(rows)
        return Table(self.sources, self.places.take(rows), index)

    def with_cells_from(self, name: str, rows: Int[np.ndarray, " rows"]) -> "Table":
        """Return the table in which one column has, on each row, its cell of one of `rows`."""
        source = self.sources[name := self[name].name]
        origins = np.arange(len(source))
        origins[self.places.rows] = self.places.rows[rows]
        is_coded = isinstance(source, Coded)
        moved = Coded(source.texts, source.of_row[origins]) if is_coded else source[origins]
        return Table({**self.sources, name: moved}, self.places, self.index)


def table_from_arrays(
    x: ArrayLike, lengths: ArrayLike | None, columns: Sequence[str] | None
) -> tuple[Table, Int[np.ndarray, " rows"]]:
    """Return arrays laid out as for hmmlearn or dynamax as a table, and each row's subject."""
    x = copy_to_array(x, copy=None)
    if not 1 <= x.ndim <= 3 or not x.size:
        raise DataError(
            f"`x` has shape {x.shape}. Give a non-empty array of [rows], [rows, columns] or "
            "[subjects, visits, columns]."
        )
    if np.ndim(x.flat[0]):
        raise DataError(
            "`x` is not a rectangular array. Join sequences of different lengths end to end and "
            "give their `lengths`."
        )
    if x.ndim == 3:
        n_subjects, n_visits, _ = x.shape
        lengths = _checked_lengths(np.full(n_subjects, n_visits) if lengths is None else lengths)
        if len(lengths) != n_subjects or lengths.max() > n_visits:
            raise DataError(
                f"`x` holds {n_subjects} subjects of {n_visits} visits, but `lengths` has "
                f"{len(lengths)} entries of up to {lengths.max()}. Give one length a subject, "
                f"of at most {n_visits}."
            )
        x = x.reshape(n_subjects * n_visits, -1)
        if lengths.min() < n_visits:
            x = x.compress((np.arange(n_visits) < lengths[:, None]).ravel(), 0)
    else:
        lengths = _checked_lengths([len(x)] if lengths is None else lengths)
        if lengths.sum() != len(x):
            raise DataError(
                f"`lengths` add up to {lengths.sum()}, but `x` has {len(x)} rows. Give lengths "
                "that cover every row, or, for padded sequences, an `x` of "
                "[subjects, visits, columns]."
            )
        x = x.reshape(len(x), -1)

    if columns is None:
        columns = [f"x{position}" for position in range(x.shape[1])]
    names = unique_names([columns] if isinstance(columns, str) else columns)
    if len(names) != x.shape[1]:
        raise DataError(
            f"`x` has {x.shape[1]} columns, but `columns` names {len(names)}. Give one name for "
            "each entry along the last axis of `x`."
        )
    subject = np.repeat(np.arange(len(lengths)), lengths)
    sources = dict(zip(names, _by_column(x), strict=True))
    return Table(sources, Places(np.arange(len(x)), subject)), subject


def _by_column(x: Shaped[np.ndarray, "rows columns"]) -> Shaped[np.ndarray, "columns rows"]:
    """Return a transposed copy, made in pieces that stay in the cache."""
    copy, size = np.empty(x.shape[::-1], x.dtype), max(_CACHED_CELLS // x.shape[1], 64)

    def transpose(part: slice) -> None:
        for start in range(0, len(x[part]), size):
            copy[:, part][:, start : start + size] = x[part][start : start + size].T

    in_slices(transpose, len(x), x.size)
    return copy


def _checked_lengths(lengths: ArrayLike) -> Int[np.ndarray, " subjects"]:
    lengths = np.asarray(lengths)
    if lengths.ndim != 1 or not lengths.size or lengths.dtype.kind not in "iuf":
        raise DataError("`lengths` must be a list of whole numbers, one for each subject.")
    valid = np.isfinite(lengths) & (lengths >= 1) & (lengths == np.floor(lengths))
    if not valid.all():
        subject = np.argmin(valid)
        raise DataError(
            f"`lengths` gives subject {subject} the length {show(lengths[subject])}. Give whole "
            "numbers of at least 1, and leave out subjects who have no rows."
        )
    return lengths.astype(np.int64)


def find_column(name: str, known: Collection[str], any_case: bool) -> str:
    """Return the known name that `name` stands for, or raise with the nearest match."""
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
    """Return advice on reshaping if the table seems to have a column for each visit, or ""."""
    numbered = [match for other in known if (match := re.fullmatch(r"(\D+?)([ _.-]?)\d+", other))]
    stems = [stem for stem, count in Counter(match[1] for match in numbered).items() if count > 1]
    if not stems or (has_near_match and folded(name) not in map(folded, stems)):
        return ""
    separator = next(match[2] for match in numbered if match[1] in stems)
    return (
        " If the table is wide, with a column for each visit, reshape it to one row a visit"
        + Message(
            f": pandas.wide_to_long(table, {stems}, i=<the id column>, j='visit', "
            f"sep={separator!r}).reset_index().",
            f", with the id, the visit's number and one column for each of {show_some(stems)}.",
        )
    )


def copy_to_array(values: object, copy: bool | None = True) -> Shaped[np.ndarray, "..."]:
    """Return an array or nested list in NumPy, with `copy` as there. Numbers stay numbers."""
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.array(None), values)
    try:
        array = np.array(values, copy=copy)
    except ValueError:  # Ragged lists become cells that hold lists.
        return np.fromiter(cast(Iterable[object], values), object)
    return np.array(values, object) if array.dtype.kind in "SUT" else array


def unique_names(names: Iterable[object]) -> list[str]:
    """Return the column names as text, having checked that none is repeated."""
    texts = [str(name) for name in names]
    if repeated := [name for name, count in Counter(texts).items() if count > 1]:
        raise DataError(
            f"The table has duplicate column names: {show_some(repeated)}. "
            "Rename or remove the extra columns.",
            column=repeated[0],
        )
    return texts


def _from_dataframe(frame: "IntoDataFrame") -> dict[str, Cells]:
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
    if series.dtype.is_numeric() or series.dtype.is_temporal():
        # A clone of Arrow's memory shares it, and it may be a NumPy array that the user changes.
        native = series.to_native()
        if not series.implementation.is_pandas():
            return series[np.arange(len(series))]
        if hasattr(native.dtype, "pyarrow_dtype"):
            cells = native.array.take(np.arange(len(series)))
            return nw.from_native(type(native)(cells), series_only=True)
    return series.alias("cells").to_frame().clone().get_column("cells")


def _from_mapping(columns: Mapping[str, object]) -> dict[str, Cells]:
    _refuse_misaligned(columns)
    sources: dict[str, Cells] = {}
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


def _refuse_misaligned(columns: Mapping[str, object]) -> None:
    """Refuse pandas series that hold the same rows in different orders."""
    indexes = {name: v.index for name, v in columns.items() if is_pandas_series(v)}
    for (first, index), (name, other) in itertools.pairwise(indexes.items()):
        if not index.equals(other) and index.isin(other).all():
            raise DataError(
                f"The series {first!r} and {name!r} have their rows in different orders. Align "
                "them with pandas.DataFrame(columns)."
            )


def _to_column(name: str, source: Source, places: Places) -> Column:
    if isinstance(source, Coded):
        return Column.of_texts(name, source, places)
    if isinstance(source, nw.Series) and source.implementation.is_pandas():
        native = source.to_native()
        if native.dtype != object and source.dtype == nw.String:
            # pandas finds the distinct texts without making a Python object of every cell.
            of_row, texts = native.factorize()
            return Column.of_texts(name, Coded(np.asarray(texts, object), of_row), places)
    return Column(name, *_to_numpy(source), places, *_categories(source))


def _categories(source: Cells) -> tuple[tuple[Hashable, ...] | None, bool]:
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


def _to_numpy(source: Cells) -> tuple[Shaped[np.ndarray, " rows"], Zone]:
    """Return a column's values, and its time zone if it has one."""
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
