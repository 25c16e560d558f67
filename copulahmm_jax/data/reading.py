"""CSV, TSV, Parquet and Excel files, as people save them."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from copulahmm_jax.data.files.grid import load_text, load_workbook
from copulahmm_jax.data.files.numbers import fetch
from copulahmm_jax.data.files.values import Spelling, keep_filled_rows, read_values
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import Places, record_file_rows
from copulahmm_jax.data.table import find_column, folded, unique_names
from copulahmm_jax.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
MISSING = ("NA", "N/A", "#N/A", "NaN", "NULL")
_FOLLOW_UP = ("died", "censored")


def read_panel(
    path: str | os.PathLike[str],
    *,
    id: str | None = None,
    time: str | None = None,
    state: str | None = None,
    weight: str | None = None,
    given: str | None = None,
    censored: str | Literal[False] | None = None,
    columns: Iterable[str] | None = None,
    **options: Any,
) -> Panel:
    """A panel from a CSV, TSV, Parquet or Excel file with one row a visit.

    `id`, `time`, `state`, `weight`, `given` and `censored` are as in `Panel.from_frame`. `columns`
    and the other options are those of `read_table`. Errors give rows as a spreadsheet numbers them.
    """
    roles: dict[str, Any] = {"state": state, "weight": weight, "given": given, "censored": censored}
    roles = {role: name for role, name in roles.items() if name is not None}
    named = [name for name in roles.values() if isinstance(name, str)]
    table = _read(path, id, time, [*named, *_names(columns)], columns is None, **options)
    return Panel.from_frame(table, id=id, time=time, **roles)


def read_table(
    path: str | os.PathLike[str],
    *,
    id: str | None = None,
    time: str | None = None,
    columns: Iterable[str] | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    missing: Iterable[str] = MISSING,
    sheet: str | None = None,
    encoding: str | None = None,
    text: Iterable[str] | bool = False,
    verbatim: Mapping[str, str] | None = None,
) -> "pd.DataFrame":
    """The table in a CSV, TSV, Parquet or Excel file, with its numbers and dates read.

    The header is the row that holds the columns named here, in any letter case; they take the
    spelling given here. The frame's index counts from 0. While it is kept, `Panel.from_frame` and
    `episodes` give the file's row numbers in their errors.

    Args:
        path: A local file. Its extension tells Parquet and workbooks from delimited text.
        id: The column of subjects, which stay as written.
        time: The column of times. An ambiguous date in it is an error.
        columns: The other columns to read; by default, all. `died` and `censored`, which say how
            follow-up ended, are read whenever the file has them.
        decimal: The decimal mark, where the file's numbers do not settle it.
        date_order: The order of day, month and year, where the file's dates do not settle it.
        missing: The words that stand for a blank, in any letter case, outside the `id` column.
        sheet: The workbook's sheet, where several hold the columns.
        encoding: The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        text: Columns to carry as written, with no number or date read in them. True carries every
            column that `id`, `time` and `columns` do not name. Only spaces around a cell are
            removed, and the words of `missing` are still blank.
        verbatim: Maps a new name to a column that is read. The new column holds its cells as the
            text in the file, for results that are to be joined back to it.
    """
    options = decimal, date_order, missing, sheet, encoding, text, verbatim
    return _read(path, id, time, _names(columns), columns is None, *options)


def _read(
    path: str | os.PathLike[str],
    id: str | None,
    time: str | None,
    columns: list[str],
    keep_all: bool,
    decimal: str | None = None,
    date_order: str | None = None,
    missing: Iterable[str] = MISSING,
    sheet: str | None = None,
    encoding: str | None = None,
    text: Iterable[str] | bool = False,
    verbatim: Mapping[str, str] | None = None,
) -> "pd.DataFrame":
    import duckdb
    import pandas as pd

    path = Path(path).expanduser()
    columns = columns if isinstance(text, bool) else [*columns, *(text := _names(text))]
    keep_all = keep_all or text is True
    wanted = list(dict.fromkeys(name for name in (id, time, *columns) if name is not None))
    spelling = Spelling(decimal, date_order, tuple(_names(missing)))
    with (
        tempfile.TemporaryDirectory() as scratch,
        duckdb.connect(
            config={"temp_directory": scratch, "autoinstall_known_extensions": False}
        ) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        try:
            if path.suffix.lower() in PARQUET:
                frame = _read_parquet(database, path, Path(scratch))
                chosen = _choose(list(frame.columns), wanted, keep_all)
                chosen |= _copies(chosen, verbatim)
                frame = frame.iloc[:, list(chosen.values())].set_axis(list(chosen), axis=1)
                record_file_rows(frame, np.arange(1, len(frame) + 1))
                return frame
            if path.suffix.lower() in WORKBOOKS:
                grid = load_workbook(database, path, wanted, sheet, decimal)
                spelling = replace(spelling, decimal=grid.decimal)
            else:
                grid = load_text(database, path, Path(scratch), wanted, encoding)
            rows = keep_filled_rows(database, grid)
            header = [
                name or f"column {i + 1}" * bool(fetch(database, f"c{i} NOT NULL").any())
                for i, name in enumerate(grid.header)
            ]
            cells = {name: f"c{i}" for name, i in _choose(header, wanted, keep_all).items()}
            texts = {name: fetch(database, cell) for name, cell in _copies(cells, verbatim).items()}
        except OSError as error:
            raise DataError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
        except DataError as error:
            problem = str(error)[0].lower() + str(error)[1:]
            raise DataError(f"Cannot read {str(path)!r}: {problem}") from error
        places = Places(np.arange(len(rows)), None, rows)
        carried = cells.keys() - wanted if text is True else set(text or ())
        values = read_values(database, cells, places, id, time, carried, spelling, grid.separator)
    # With its dtype named, pandas keeps text as it is and does not convert it there and back.
    series = {name: pd.Series(v, None, v.dtype, copy=False) for name, v in (values | texts).items()}
    frame = pd.DataFrame(series, copy=False)
    record_file_rows(frame, rows)
    return frame


def _read_parquet(database: Any, path: Path, scratch: Path) -> "pd.DataFrame":
    import duckdb

    # DuckDB would take brackets or a star in the user's path for a pattern.
    copy = shutil.copyfile(path, scratch / "cells.parquet")
    try:
        return database.execute("SET TimeZone = 'UTC'; FROM read_parquet(?)", [str(copy)]).df()
    except duckdb.Error as error:
        raise DataError("it is not a whole Parquet file. Export it again.") from error


def _choose(header: Sequence[str], wanted: Sequence[str], keep_all: bool) -> dict[str, int]:
    """The position of each column to read, under the user's spelling if it was named."""
    spelled = {find_column(name, [*filter(None, header)], any_case=True): name for name in wanted}
    kept = [
        i
        for i, name in enumerate(header)
        if name in spelled or folded(name) in _FOLLOW_UP or (keep_all and name)
    ]
    names = unique_names(spelled.get(header[i], header[i]) for i in kept)
    return dict(zip(names, kept, strict=True))


def _copies(places: dict[str, Any], verbatim: Mapping[str, str] | None) -> dict[str, Any]:
    verbatim = verbatim or {}
    unique_names([*places, *verbatim])
    return {new: places[find_column(old, places, any_case=True)] for new, old in verbatim.items()}


def _names(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, () if names is None else names))
