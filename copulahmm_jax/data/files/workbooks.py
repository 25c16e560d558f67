"""A sheet of an Excel or OpenDocument workbook as a grid of cells."""

import datetime
import posixpath
import re
import string
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError

from copulahmm_jax.data.files.grid import HEADER_WITHIN, Grid, find_header
from copulahmm_jax.data.files.numbers import mark_of_text_cells
from copulahmm_jax.data.places import and_others, show_some
from copulahmm_jax.data.provenance import ReadingRecord
from copulahmm_jax.errors import DataError, Message

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def load_workbook(
    path: Path,
    wanted: Sequence[str],
    sheet: str | None,
    decimal: str | None,
    usual: ReadingRecord,
    faults: list[DataError],
) -> Grid:
    """Return the grid of the sheet that holds the wanted columns."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise DataError(f"it has no sheet {sheet!r}, only {show_some(book.sheet_names)}.")
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False, preserve_errors=True
                )
                for name in (book.sheet_names if sheet is None else [sheet])
            }
    except CalamineError as error:
        raise DataError(f"it is not a workbook ({error}). Save it again as .xlsx.") from error

    headers = {
        name: find_header([[*map(_cell_text, row)] for row in rows[: 2 * HEADER_WITHIN]], wanted)
        for name, rows in sheets.items()
        if rows
    }
    if not headers:
        raise DataError("it is empty.")
    most = max(header.matches for header in headers.values())
    best = [name for name, header in headers.items() if header.matches == most]
    name, *others = [name for name in best if name == usual.get("sheet")] or best
    if others and most == len(wanted):
        raise DataError(
            f"the table may be on any of the sheets {show_some([name, *others])}. Choose one with "
            + Message("sheet=.", "--sheet.")
        )
    header = headers[name]
    body, first_row = sheets[name][header.row + 1 :], header.row + 2
    usual_mark = None if "separator" in usual else usual.get("decimal")
    decimal = decimal or mark_of_text_cells(body, first_row, usual_mark, faults)
    columns = [[row[i] for row in body] for i in range(len(header.cells))]
    text_columns = [i for i, cells in enumerate(columns) if all(type(c) is str for c in cells)]
    is_xml = path.suffix.lower() in (".xlsx", ".xlsm")
    return Grid(
        header.cells,
        [pa.array([_cell_text(c, decimal) for c in cells], pa.large_string()) for cells in columns],
        first_row + np.arange(len(body)),
        None,
        decimal,
        # Where no cell is a number, text says nothing of a column's type.
        text_columns if any(type(c) in (int, float) for row in body for c in row) else (),
        _formula_faults(_uncomputed(path, name), first_row) if is_xml else {},
    )


def _cell_text(cell: object, decimal: str = ".") -> str:
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, datetime.timedelta):
        cell = cell / datetime.timedelta(days=1)
    if isinstance(cell, int | float) and abs(cell) >= 1e15:  # A spreadsheet keeps 15 digits.
        return f"{cell:.16E}".replace(".", decimal)
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", decimal)
    return unicodedata.normalize("NFC", str(cell))


def _uncomputed(path: Path, sheet: str) -> Iterator[str]:
    """Yield the cells, such as "C2", of formulas that were never computed.

    calamine gives them as blanks, or as the 0 that their writer stored in place of a value.
    """
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        link = next(
            element for element in book.iterfind(".//{*}sheet") if element.get("name") == sheet
        )
        link_id = next(value for key, value in link.items() if key.endswith("}id"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(element.attrib["Target"] for element in links if element.get("Id") == link_id)
        content = archive.read(posixpath.join("/xl", target)[1:])
    if not re.search(rb"[<:]f[ >]", content):
        return
    awaits_calculation = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    for cell in ElementTree.fromstring(content).iterfind(".//{*}c[{*}f][@r]"):
        value = cell.findtext("{*}v")
        is_empty = value is None or (not value and cell.get("t") != "str")
        if is_empty or (awaits_calculation and value == "0"):
            yield cell.attrib["r"]


def _formula_faults(cells: Iterator[str], first_row: int) -> dict[int, DataError]:
    """Return an error for each column, by position, that has such cells below the header."""
    by_column: dict[int, list[str]] = {}
    for cell in cells:
        letters = cell.rstrip(string.digits)
        column = sum(26**place * (ord(c) - ord("A") + 1) for place, c in enumerate(letters[::-1]))
        if int(cell.removeprefix(letters)) >= first_row:
            by_column.setdefault(column - 1, []).append(cell)
    return {
        column: DataError(
            f"cell {addresses[0]} holds a formula with no stored value. Open the workbook in a "
            f"spreadsheet program and save it again.{and_others(len(addresses) - 1, 'cell')}",
            row=int(addresses[0].lstrip(string.ascii_uppercase)),
        )
        for column, addresses in by_column.items()
    }
