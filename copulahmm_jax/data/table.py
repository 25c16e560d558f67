"""A private copy of the user's table, whose columns become NumPy arrays when first used."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
from jaxtyping import Int, Shaped
from narwhals.dependencies import is_pandas_dataframe
from narwhals.exceptions import DuplicateError

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.places import Places, file_rows, show_some
from copulahmm_jax.errors import DataError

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
    def from_frame(cls, frame: Any, *, id: str | None, keys: Iterable[str | None] = ()) -> "Table":
        """Copy `frame`. `keys` are the columns, beside `id`, that no row may leave blank."""
        sources = _from_mapping(frame) if isinstance(frame, Mapping) else _from_dataframe(frame)
        n_rows = len(next(iter(sources.values()), ()))
        if not n_rows:
            raise DataError("The table is empty. It needs at least one row and one column.")
        index = in_file = None
        if is_pandas_dataframe(frame):
            index, in_file = frame.index.copy(), file_rows(frame)
        table = cls(sources, Places(np.arange(n_rows), None, in_file), index)
        if id is not None:
            table.places = table.places._replace(ids=table[id].values)
        table._refuse_blank_rows([key for key in (id, *keys) if key is not None])
        return table

    def __len__(self) -> int:
        return len(self.places.rows)

    def __getitem__(self, name: str) -> Column:
        name = find_column(str(name), self.sources, any_case=self.places.in_file is not None)
        if name not in self._columns:
            values, zone = _to_numpy(self.sources[name])
            if len(values) != len(self):
                values = values[self.places.rows]
            self._columns[name] = Column(
                name, values, zone, self.places, _categories(self.sources[name])
            )
        return self._columns[name]

    def take(self, rows: Int[np.ndarray, " kept"]) -> "Table":
        """The table of these ascending rows. Errors still give the user's row numbers."""
        index = None if self.index is None else self.index.take(rows)
        return Table(self.sources, self.places.take(rows), index)

    def _refuse_blank_rows(self, keys: list[str]) -> None:
        if not keys:
            return
        blank = np.ones(len(self), bool)
        for name in (*keys, *self.sources):
            blank &= self[name].blank
            if not blank.any():
                return
        raise self.places.error(
            np.flatnonzero(blank),
            "the row is blank in every column, like the padding at the end of a spreadsheet. "
            "Remove such rows, for example with frame.dropna(how='all').",
        )


def folded(name: str) -> str:
    """A column's name without its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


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
    raise DataError(f"The table has no column {name!r}.{hint} Its columns are {show_some(known)}.")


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
            "Rename or remove the extra columns."
        )
    return texts


def _from_dataframe(frame: Any) -> dict[str, Source]:
    try:
        copy = nw.from_native(frame, eager_only=True).clone()
    except DuplicateError:
        unique_names(getattr(frame, "column_names", frame.columns))
        raise
    except TypeError as error:
        raise DataError(
            f"Expected a pandas, polars or Arrow table, or a dict of columns, but got "
            f"{type(frame).__name__}. Read a file or collect a lazy frame first; for arrays, "
            "use Panel.from_arrays."
        ) from error
    return dict(zip(unique_names(copy.columns), copy.iter_columns(), strict=True))


def _from_mapping(columns: Mapping[Any, Any]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for name, values in zip(unique_names(columns), columns.values(), strict=True):
        series = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            sources[name] = series.alias(name).to_frame().clone().get_column(name)
        else:
            sources[name] = copy_to_array(values)
        shape, first = sources[name].shape, next(iter(sources))
        if len(shape) != 1 or shape != sources[first].shape:
            beside = "" if name == first else f" and {first!r} has {sources[first].shape}"
            raise DataError(
                f"Column {name!r} has shape {shape}{beside}. Give every column one value a row."
            )
    return sources


def _categories(source: Source) -> tuple[Any, ...] | None:
    """Levels in an order that the user chose: a pandas categorical or a polars enum."""
    if isinstance(source, np.ndarray):
        return None
    if source.implementation.is_pandas_like():
        declared = getattr(source.to_native().dtype, "categories", None)
    else:
        declared = source.dtype.categories if isinstance(source.dtype, nw.Enum) else None
    return None if declared is None else tuple(declared)


def _to_numpy(source: Source) -> tuple[Shaped[np.ndarray, " rows"], Any]:
    """A column's values, and its time zone if it has one."""
    zone = None
    if isinstance(source, np.ndarray):
        values = source
    elif source.implementation.is_pyarrow() and source.dtype == nw.Categorical:
        # Converted directly, the nulls of an Arrow dictionary turn into one of its values.
        encoded = source.to_native()
        return _to_numpy(nw.from_native(encoded.cast(encoded.type.value_type), series_only=True))
    elif source.dtype.is_nested():
        values = np.fromiter(source.to_list(), object)
    else:
        zone = getattr(source.dtype, "time_zone", None)
        values = source.to_numpy()
    if values.dtype.kind in "SUT":
        values = values.astype(object)
    if values.dtype.kind == "O":
        import pandas as pd

        if pd.api.types.infer_dtype(values) in ("timedelta", "timedelta64"):
            values = pd.to_timedelta(values).to_numpy()
    return values, zone
