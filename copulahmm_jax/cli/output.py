"""Files that are written whole or not at all, and never over an input."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from copulahmm_jax.cli.exits import Exit
from copulahmm_jax.storage import files

FIT_FILES = ("model.json", "parameters.csv", "states.csv", "report.html")
DEMO_FILES = {
    "scatter.png": "stay against gap, without and with intensive care",
    "selection.png": "AIC and BIC against the number of hidden states",
    "selection.csv": "the criteria of every candidate",
    "comparison.csv": "the five-state fit beside Table 2",
    "cohort.csv": "the simulated rows, with their true and decoded states",
    "model.json": "the five-state fit, for copulahmm_jax.load",
}


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path] = ()) -> None:
    """Make sure now that these files can be written, and not after a long fit."""
    way_out = "Choose another place with --out."
    for place, path in enumerate(outputs):
        if same := [other for other in (*inputs, *outputs[:place]) if _are_one(path, other)]:
            role = "input" if same[0] in inputs else "output"
            raise Exit(f"{path} would be written over the {role} {same[0]}. {way_out}")
        if folders := [each for each in inputs if _resolved(each) in _resolved(path).parents]:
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
    """As `storage.files.drafts`, in folders that are made if need be. No input is superseded."""
    for path in outputs:
        _resolved(path).parent.mkdir(parents=True, exist_ok=True)
    older = [path for path in superseded if not any(_are_one(path, each) for each in inputs)]
    return files.drafts(outputs, older)


def older_results(folder: Path) -> list[Path]:
    """Return the files that `fit` or `demo` wrote about the model that is in the folder.

    They count only as a whole set: a lone cohort.csv may be the user's own.
    """
    sets = ([folder / name for name in names] for names in (FIT_FILES, DEMO_FILES))
    return [path for paths in sets if all(map(Path.is_file, paths)) for path in paths]


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _are_one(path: Path, other: Path) -> bool:
    path, other = _resolved(path), _resolved(other)
    return path == other or (path.exists() and other.exists() and path.samefile(other))
