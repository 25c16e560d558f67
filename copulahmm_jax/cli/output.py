"""Files that are written whole or not at all, and never over an input."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from copulahmm_cli.exits import Exit
from copulahmm_jax.storage import files


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path] = ()) -> None:
    """Make sure now that these files can be written, and not after a long fit."""
    way_out = "Choose another place with --out."
    for place, path in enumerate(outputs):
        if same := [other for other in (*inputs, *outputs[:place]) if _are_one(path, other)]:
            role = "input" if same[0] in inputs else "output"
            raise Exit(f"{path} would be written over the {role} {same[0]}. {way_out}")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise Exit(f"Cannot replace {path}: it is not a file that can be written. {way_out}")
        folder = next(parent for parent in _resolved(path).parents if parent.exists())
        if not folder.is_dir():
            raise Exit(f"Cannot write {path}: {folder} is a file, not a folder. {way_out}")
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise Exit(f"Cannot write to {folder}: {error.strerror}. {way_out}") from None


def drafts(outputs: Sequence[Path]) -> AbstractContextManager[list[Path]]:
    """As `storage.files.drafts`, in folders that are made if need be."""
    for path in outputs:
        _resolved(path).parent.mkdir(parents=True, exist_ok=True)
    return files.drafts(outputs)


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _are_one(path: Path, other: Path) -> bool:
    path, other = _resolved(path), _resolved(other)
    return path == other or (path.exists() and other.exists() and path.samefile(other))
