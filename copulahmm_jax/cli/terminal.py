"""What a command prints. Results go to standard output, and only warnings to standard error."""

import os
import sys
import textwrap
import time
from collections.abc import Callable

_WIDTH = 96
_SECONDS_BETWEEN_LINES = 15
is_quiet = False


def write(text: str) -> None:
    if is_quiet:
        return
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. The files are still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def heading(title: str) -> None:
    write(f"\n{title}\n{'-' * len(title)}")


def say(paragraph: str) -> None:
    write(textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False, break_long_words=False))


def show(table: str) -> None:
    write(f"\n{table}\n")


def warn(message: str) -> None:
    print("copulahmm: warning:", *message.split(), file=sys.stderr, flush=True)


def progress() -> bool | Callable[[float, str], None]:
    """A bar on a terminal, and in a log a line now and then."""
    if is_quiet or sys.stderr.isatty():
        return not is_quiet
    last = time.monotonic()

    def report(done: float, text: str) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            write(f"{done:4.0%}  {text}")

    return report
