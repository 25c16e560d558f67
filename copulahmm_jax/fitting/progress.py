"""A progress bar on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

# Called with the share of the work that is done, and a line of status.
Report = Callable[[float, str], None]


def silent(done: float, text: str) -> None:
    """Reports nothing."""


@contextlib.contextmanager
def reporting(progress: bool | Report | None, title: str) -> Iterator[Report]:
    """`progress` is the user's callback, a switch, or None for a bar when there is a terminal."""
    if callable(progress):
        yield progress
    elif progress or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        status = TextColumn("{task.description}", markup=False)
        columns = (TextColumn(title), BarColumn(), TimeElapsedColumn(), status)
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("compiling", total=1)
            yield lambda done, text: bar.update(task, completed=done, description=text)
    else:
        yield silent
