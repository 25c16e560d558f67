"""The folder that a command writes to, and its text on the terminal."""

import os
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path

_WIDTH = 96


def prepare_folder(folder: Path, names: Iterable[str]) -> None:
    """Make sure now that these files can be written, and not after a long fit."""
    way_out = "Choose another folder with --out."
    if folder.exists() and not folder.is_dir():
        raise OSError(f"{folder} is a file, not a folder. {way_out}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write to {folder}: {error.strerror}. {way_out}") from None
    for path in (folder / name for name in names):
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OSError(f"Cannot replace {path}. {way_out}")


def heading(title: str) -> None:
    print(f"\n{title}\n{'-' * len(title)}", flush=True)


def say(paragraph: str) -> None:
    print(textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False), flush=True)


def show(table: str) -> None:
    print(f"\n{table}\n", flush=True)
