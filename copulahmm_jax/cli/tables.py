"""The user's file on the way in, and CSV files on the way out."""

import csv
import functools
import io
import operator
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

import copulahmm_jax as ch
from copulahmm_jax.cli.options import Reading
from copulahmm_jax.data.files.numbers import literal
from copulahmm_jax.data.provenance import Precedent
from copulahmm_jax.data.visits import Roles, panel_with_roles, read_with_roles
from copulahmm_jax.model.prepared import Prepared

if TYPE_CHECKING:
    import pandas as pd

_FEW_ROWS = 100_000
_WRITTEN_TIME = "\0time as written"
# A spreadsheet would run a cell that starts like this, unless it is just a signed number.
_FORMULA = re.compile(r"(?![-+]([0-9][0-9.,]*|[.,][0-9]+)([eE][-+]?[0-9]+)?\Z)\s*[-+=@]")


class Visits(NamedTuple):
    keys: "pd.DataFrame"
    """The id and the time of the file's rows, as they were written."""
    panel: ch.Panel
    rows: Int[np.ndarray, " file"] | slice
    """The place of each of the file's rows in the panel's table, to which --death adds rows."""


def read_visits(
    file: Path, roles: Roles, columns: Iterable[str], reading: Reading, precedent: Precedent
) -> Visits:
    """Return the file's visits, read with these roles and options, and otherwise as before."""
    id, time = (roles.get(role, precedent.roles.get(role)) for role in ("id", "time"))
    written = {} if time is None else {_WRITTEN_TIME: time}
    table, roles = read_with_roles(
        file, roles, columns, precedent, verbatim=written, **reading.keywords
    )
    keys = table.filter([*filter(None, [id]), *written]).rename(columns=written)
    return Visits(keys, *panel_with_roles(table.drop(columns=list(written)), roles))


def side_by_side(data: Prepared, *jobs: Callable[[], Any]) -> list[Any]:
    """On few rows a job is mostly compiling, on one core. On many, each uses all cores itself."""
    if data.source.panel.n_rows > _FEW_ROWS:
        return [job() for job in jobs]
    return data.map(operator.call, jobs)


def state_table(model: ch.HMM, data: Prepared, visits: Visits) -> "pd.DataFrame":
    """Each row's state on its subject's most likely path, and each state's probability."""
    jobs = (functools.partial(f, model, data) for f in (ch.viterbi, ch.smoothed, ch.filtered))
    path, smoothed, filtered = (np.asarray(each)[visits.rows] for each in side_by_side(data, *jobs))
    names = [f"{kind}_{name}" for kind in ("smoothed", "filtered") for name in model.state_names]
    table = visits.keys.reset_index(drop=True)
    for name, values in zip(["state", *names], [path, *smoothed.T, *filtered.T], strict=True):
        table[_unused(name, table.columns)] = values
    return table


def _unused(name: str, taken: Iterable[str]) -> str:
    """The user's columns keep their names, and ours give way."""
    taken = {*map(str.casefold, taken)}
    while name.casefold() in taken:
        name += "_"
    return name


def write_csv(table: "pd.DataFrame", path: Path) -> None:
    """In UTF-8. Excel reads that only after a byte-order mark, so accented text gets one."""
    import duckdb
    import pandas as pd

    texts, columns = [_as_text(str(name)) for name in table.columns], {}
    csv.writer(header := io.StringIO(), lineterminator="\r\n").writerow(texts)
    for place, (_, column) in enumerate(table.items()):
        if column.dtype.kind == "O":
            codes, values = pd.factorize(column)
            cells = [_as_text(str(value)) for value in values]
            texts += cells
            column = pd.Series(np.array([*cells, None], object)[codes], column.index, object)
        columns[f"c{place}"] = column
    mark = "" if all(map(str.isascii, texts)) else "\ufeff"
    first_line, end = mark + header.getvalue().removesuffix("\r\n") + "\n", "\n"
    # DuckDB writes ten times as fast as pandas, but would rename columns that differ only in case.
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register("cells", pd.DataFrame(columns, copy=False))
        try:
            database.execute(
                f"SET enable_progress_bar = false; COPY cells TO {literal(str(path.absolute()))} "
                f"(FORMAT csv, HEADER false, PREFIX {literal(first_line)}, "
                f"SUFFIX {literal(end)})"
            )
        except duckdb.IOException as error:
            raise OSError(f"Cannot write {path.name} ({error})") from error


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
