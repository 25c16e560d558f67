"""The commands' files: the user's table on the way in, and results on the way out.

Results are written whole or not at all, and never over an input.
"""

import contextlib
import csv
import functools
import io
import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Int

import copulahmm_jax as ch
from copulahmm_jax.cli.options import Reading
from copulahmm_jax.cli.terminal import Exit
from copulahmm_jax.data.files.numbers import literal
from copulahmm_jax.data.provenance import Precedent
from copulahmm_jax.data.visits import Roles, panel_with_roles, read_with_roles
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.storage.files import drafts as staged_drafts

if TYPE_CHECKING:
    import pandas as pd

_Result = TypeVar("_Result")
_FEW_ROWS, _VERY_FEW_ROWS = 100_000, 5_000
_WRITTEN_TIME = "\0time as written"
# A spreadsheet would run a cell that starts like this, unless it is just a signed number.
_FORMULA = re.compile(r"(?![-+]([0-9][0-9.,]*|[.,][0-9]+)([eE][-+]?[0-9]+)?\Z)\s*[-+=@]")
FIT_FILES = ("model.json", "parameters.csv", "states.csv", "report.html")
VALIDATION_FILES = ("scores.csv", "calibration.csv", "risks.csv", "validation.png")
DEMO_FILES = {
    "scatter.png": "stay against gap, without and with intensive care",
    "selection.png": "AIC and BIC against the number of hidden states",
    "selection.csv": "the criteria of every candidate",
    "comparison.csv": "the five-state fit beside Table 2",
    "cohort.csv": "the simulated rows, with their true and decoded states",
    "model.json": "the five-state fit, for copulahmm_jax.load",
}


class Visits(NamedTuple):
    """A file of visits as a panel, with what is needed to write results in the file's row order."""

    keys: "pd.DataFrame"
    """The id and the time of the file's rows, as they were written."""
    panel: ch.Panel
    rows: Int[np.ndarray, " file"] | slice
    """The place of each of the file's rows in the panel's table, to which --death adds rows."""

    def until(self, time: str) -> "Visits":
        """Return the visits at or before the time of --as-of."""
        limit = self.panel.read_time(time, "as_of")
        past, is_kept = self.panel.until(time), np.empty(self.panel.n_rows, bool)
        is_kept[self.panel.order] = self.panel.time <= limit
        in_file = is_kept[self.rows]
        return Visits(self.keys.loc[in_file], past, (is_kept.cumsum() - 1)[self.rows][in_file])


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


def run_jobs(data: Prepared, *jobs: Callable[[], _Result]) -> list[_Result]:
    """Return the jobs' results, computed in parallel if the table is small.

    On few rows a job is mostly compiling, on one core. On many, each uses all cores itself.
    """
    if data.source.panel.n_rows > _FEW_ROWS:
        return [job() for job in jobs]
    return data.map(operator.call, jobs)


@contextlib.contextmanager
def compiling_quickly(panel: ch.Panel) -> Iterator[None]:
    """On a small table, compile in half the time to slower code, which suits work done once."""
    flag = "jax_disable_most_optimizations"
    before = jax.config.read(flag)
    jax.config.update(flag, before or panel.n_rows <= _VERY_FEW_ROWS)
    try:
        yield
    finally:
        jax.config.update(flag, before)


def state_table(model: ch.HMM, data: Prepared, visits: Visits) -> "pd.DataFrame":
    """Return each row's keys, Viterbi state, state probabilities, and its subject's results."""
    jobs = (functools.partial(f, model, data) for f in (ch.viterbi, ch.smoothed, ch.filtered))
    path, smoothed, filtered = (np.asarray(result)[visits.rows] for result in run_jobs(data, *jobs))
    names = [f"{kind}_{name}" for kind in ("smoothed", "filtered") for name in model.state_names]
    table = visits.keys.reset_index(drop=True)
    for name, values in zip(["state", *names], [path, *smoothed.T, *filtered.T], strict=True):
        table[unused_name(name, table.columns)] = values
    for name, values in _by_subject(model, data, visits.panel).items():
        by_row = np.empty(visits.panel.n_rows)
        by_row[visits.panel.order] = values[visits.panel.subject]
        table[unused_name(name, table.columns)] = by_row[visits.rows]
    return table


def _by_subject(model: ch.HMM, data: Prepared, panel: ch.Panel) -> dict[str, np.ndarray]:
    """Return the columns that hold one value for each subject of the panel, by name."""
    if isinstance(model, ch.LatentClasses):
        # Prepared data lack the subjects whose rows all just supply lags.
        probs = np.asarray(ch.class_probabilities(model, panel if model.lags else data))
        return {f"class_{number}": column for number, column in enumerate(probs.T)}
    if not model.n_effects:
        return {}
    table, columns = ch.random_effects(model, panel), {}
    for (parameter, term), rows in table.groupby(["parameter", "term"], sort=False):  # pyright: ignore[reportGeneralTypeIssues]
        name = parameter if term == "1" else f"{parameter} {term}"
        columns |= {f"random_{kind} {name}": np.asarray(rows[kind]) for kind in ("mean", "sd")}
    return columns


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Return `name`, with underscores added until it differs from the user's columns."""
    taken = {*map(str.casefold, taken)}
    while name.casefold() in taken:
        name += "_"
    return name


def write_csv(table: "pd.DataFrame", path: Path) -> None:
    """Write a table in UTF-8, with the byte-order mark that Excel needs if it is not all ASCII."""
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
    """Return the cell, after a quote if a spreadsheet would otherwise run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path] = ()) -> None:
    """Raise unless these files can be written, so that a long fit does not fail at its end."""
    way_out = "Choose another place with --out."
    for place, path in enumerate(outputs):
        if same := [other for other in (*inputs, *outputs[:place]) if _is_same_file(path, other)]:
            role = "input" if same[0] in inputs else "output"
            raise Exit(f"{path} would be written over the {role} {same[0]}. {way_out}")
        if folders := [source for source in inputs if _resolved(source) in _resolved(path).parents]:
            raise Exit(f"{path} would be written into the input {folders[0]}. {way_out}")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise Exit(f"Cannot replace {path}: it is not a file that can be written. {way_out}")
        folder = next(parent for parent in _resolved(path).parents if parent.exists())
        if not folder.is_dir():
            raise Exit(f"Cannot write {path}: {folder} is a file, not a folder. {way_out}")
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise Exit(f"Cannot write to {folder}: {error.strerror}. {way_out}") from None


def drafts(
    outputs: Sequence[Path], superseded: Sequence[Path] = (), inputs: Sequence[Path] = ()
) -> AbstractContextManager[list[Path]]:
    """Return `storage.files.drafts` of the outputs, in folders made for them. Inputs are kept."""
    for path in outputs:
        _resolved(path).parent.mkdir(parents=True, exist_ok=True)
    older = [
        path for path in superseded if not any(_is_same_file(path, source) for source in inputs)
    ]
    return staged_drafts(outputs, older)


def older_results(folder: Path) -> list[Path]:
    """Return the files that `fit` or `demo` wrote about the model that is in the folder.

    They count only as a whole set: a lone cohort.csv may be the user's own.
    """
    sets = ([folder / name for name in names] for names in (FIT_FILES, DEMO_FILES))
    return [path for paths in sets if all(map(Path.is_file, paths)) for path in paths]


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_same_file(path: Path, other: Path) -> bool:
    path, other = _resolved(path), _resolved(other)
    return path == other or (path.exists() and other.exists() and path.samefile(other))
