"""The cells of a delimited file or a workbook, as text in a DuckDB table."""

import csv
import datetime
import itertools
import posixpath
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from copulahmm_jax.data.files.numbers import mark_of_text_cells
from copulahmm_jax.data.places import show_some
from copulahmm_jax.data.table import folded
from copulahmm_jax.errors import DataError

HEADER_WITHIN = 100
SEPARATORS = (",", ";", "\t", "|")
_END = "(the end of the file)"
_ERROR_CELL = re.compile(r'<c (?=[^>]*\bt="e")[^>]*\br="([A-Z]+)(\d+)"[^>/]*>.*?<v>([^<]*)</v>')


class Grid(NamedTuple):
    """Describes the table `cells`, of the rows below the header.

    Its columns are `c0`, `c1`, ...; a cell is NULL where its row had no such field.
    """

    header: list[str]
    width: int
    first_row: int
    """The number of the first row of `cells`, counting from 1 as a spreadsheet does."""
    separator: str | None
    decimal: str | None = None
    """The mark with which a workbook's numbers were written here."""


class _Header(NamedTuple):
    matches: int
    """How many of the wanted columns it has."""
    row: int
    cells: list[str]


def load_text(
    database: Any, path: Path, scratch: Path, wanted: Sequence[str], encoding: str | None
) -> Grid:
    import duckdb

    text = unicodedata.normalize("NFC", _decode(path.read_bytes(), encoding))
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    top = text[:1_000_000].splitlines(keepends=True)[: 2 * HEADER_WITHIN]
    separator, header, skipped = max(
        (_split(top, separator, wanted) for separator in SEPARATORS), key=lambda found: found[0]
    )[1:]
    # DuckDB skips empty lines, which would shift the numbers of the rows after them.
    # It also drops all that follows an unclosed quote, which a last row of our own reveals.
    body = re.sub("\n(?=\n)", "\n ", f"\n{text[skipped:]}\n{_END}\n")[1:]
    del text
    (copy := scratch / "cells.csv").write_bytes(body.encode())
    del body
    width = len(header.cells) + 1
    try:
        database.execute(
            """CREATE TABLE cells AS FROM read_csv(
                $path, columns = $columns, delim = $separator, quote = '"', escape = '"',
                new_line = '\\n', header = false, auto_detect = false, null_padding = true,
                parallel = false, nullstr = $never, store_rejects = true, rejects_limit = 1)""",
            {
                "path": str(copy),
                "columns": {f"c{i}": "VARCHAR" for i in range(width)},
                "separator": separator,
                "never": "\n",
            },
        )
    except duckdb.Error as error:
        raise DataError(f"it is not a table: {str(error).splitlines()[0]}") from error
    if fault := database.execute("SELECT line, error_type FROM reject_errors").fetchone():
        row, kind = header.row + 1 + fault[0], fault[1]
        if kind == "TOO MANY COLUMNS":
            raise wrong_length(row, "more", len(header.cells), separator)
        raise _open_quote(row)
    n_rows = database.execute("SELECT count(*) FROM cells").fetchone()[0]
    deletion = "DELETE FROM cells WHERE rowid = ? AND c0 = ?"
    if not database.execute(deletion, [n_rows - 1, _END]).fetchone()[0]:
        raise _open_quote(header.row + 2 + n_rows)
    return Grid(header.cells, width, header.row + 2, separator)


def _open_quote(row: int) -> DataError:
    return DataError(
        f"row {row} has a quotation mark that is not closed where its cell ends. Close it, and "
        'write a quotation mark inside a cell as "".'
    )


def wrong_length(row: int, count: int | str, expected: int, separator: str | None) -> DataError:
    return DataError(
        f"row {row} has {count} field{'s' * (count != 1)} where the table has {expected}. Remove "
        f"the row if it is a note, complete it if it is cut short, or quote any cell that holds "
        f"{separator!r}."
    )


def load_workbook(
    database: Any, path: Path, wanted: Sequence[str], sheet: str | None, decimal: str | None
) -> Grid:
    import pandas as pd
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise DataError(f"it has no sheet {sheet!r}, only {show_some(book.sheet_names)}.")
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in (book.sheet_names if sheet is None else [sheet])
            }
    except CalamineError as error:
        raise DataError(f"it is not a workbook ({error}). Save it again as .xlsx.") from error

    def as_text(rows: list[list[Any]], decimal: str = ".") -> list[list[str]]:
        return [[_cell_text(cell, decimal) for cell in row] for row in rows]

    headers = {
        name: _find_header(as_text(rows[: 2 * HEADER_WITHIN]), wanted)
        for name, rows in sheets.items()
        if rows
    }
    if not headers:
        raise DataError("it is empty.")
    most = max(header.matches for header in headers.values())
    name, *others = (name for name, header in headers.items() if header.matches == most)
    if others and most == len(wanted):
        raise DataError(
            f"the table may be on any of the sheets {show_some([name, *others])}. Choose one "
            "with sheet=."
        )
    header = headers[name]
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        _restore_errors(path, name, sheets[name])
    columns = [f"c{i}" for i in range(len(header.cells))]
    body = sheets[name][header.row + 1 :]
    decimal = decimal or mark_of_text_cells(body, header.row + 2)
    rows = as_text(body, decimal)
    database.register("sheet", pd.DataFrame(rows, columns=pd.Index(columns), dtype=object))
    database.execute("CREATE TABLE cells AS SELECT COLUMNS(*)::VARCHAR FROM sheet")
    return Grid(header.cells, len(columns), header.row + 2, None, decimal)


def _restore_errors(path: Path, sheet: str, rows: list[list[Any]]) -> None:
    """calamine gives #REF! and its like as empty cells, which would pass for missing values."""
    with zipfile.ZipFile(path) as archive:
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        link = next(each for each in sheets if each.get("name") == sheet).attrib
        link_id = next(value for key, value in link.items() if key.endswith("}id"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(each.attrib["Target"] for each in links if each.get("Id") == link_id)
        content = archive.read(posixpath.join("/xl", target)[1:]).decode()
    for letters, number, error in _ERROR_CELL.findall(content) if 't="e"' in content else ():
        column = sum(26**place * (ord(c) - ord("A") + 1) for place, c in enumerate(letters[::-1]))
        rows[int(number) - 1][column - 1] = error


def _decode(content: bytes, encoding: str | None) -> str:
    from charset_normalizer import from_bytes

    if encoding is not None:
        try:
            return content.decode(encoding)
        except (UnicodeError, LookupError) as error:
            raise DataError(f"it cannot be read with encoding={encoding!r} ({error}).") from error
    best = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if best is None or "\0" in str(best)[:1000].partition("\n")[0]:
        raise DataError(
            "it is not text in UTF-8, UTF-16 or Windows-1252. Name its encoding with encoding=, "
            "or give a workbook or a Parquet file its usual extension."
        )
    return str(best)


def _split(
    lines: list[str], separator: str, wanted: Sequence[str]
) -> tuple[tuple[int, int, int], str, _Header, int]:
    """How well `separator` suits these lines, their header, and the characters up to its end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, ends = [], [0, *itertools.accumulate(map(len, lines))]
    try:
        rows.extend((row, ends[reader.line_num]) for row in reader)
    except csv.Error as error:
        raise DataError(f"its first rows are not a table ({error}).") from error
    header = _find_header([row for row, _ in rows], wanted)
    width = len(header.cells)
    alike = sum(len(row) == width > 1 for row, _ in rows[header.row :])
    return (header.matches, alike, width), separator, header, rows[header.row][1]


def _find_header(rows: list[list[str]], wanted: Sequence[str]) -> _Header:
    """The first row with the most wanted columns; failing that, the first that is nearly full."""
    filled = np.array([sum(bool(cell.strip()) for cell in row) for row in rows], int)
    if not filled.any():
        raise DataError("it is empty.")
    usual = max(Counter(filled[filled > 0]).items(), key=lambda item: item[::-1])[0]
    names = set(map(folded, wanted))
    ranks = [
        (len(names & set(map(folded, row))), bool(count >= max(0.75 * usual, min(usual, 2))))
        for row, count in zip(rows[:HEADER_WITHIN], filled, strict=False)
    ]
    row = ranks.index(max(ranks))
    return _Header(ranks[row][0], row, [cell.strip() for cell in rows[row]])


def _cell_text(cell: Any, decimal: str) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell / datetime.timedelta(days=1)
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", decimal)
    return unicodedata.normalize("NFC", str(cell))
