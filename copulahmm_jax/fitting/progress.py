"""A progress bar on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

# Called with the share of the work that is done, and a line of status.
Report = Callable[[float, str], None]


def silent(done: float, text: str) -> None:
    """Report nothing."""


@contextlib.contextmanager
def reporting(progress: bool | Report | None, title: str) -> Iterator[Report]:
    """Yield the function to report progress to.

    `progress` is the user's own function, a switch for a bar, or None for a bar on a terminal.
    """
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
