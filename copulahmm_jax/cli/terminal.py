"""What a command prints, and how it ends. Only warnings and errors go to standard error."""

import contextlib
import functools
import os
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator

from copulahmm_jax.cli.cache import is_cache_fault, keep_compiled_code
from copulahmm_jax.errors import DataError, ModelError, for_command

_WIDTH = 96
_SECONDS_BETWEEN_LINES = 15
_is_quiet = False
FAILED, MISUSED, UNCONVERGED, CRASHED = 1, 2, 3, 70


class Exit(Exception):
    """An error that ends the command with one line on standard error, and with an exit code."""

    def __init__(self, message: str, code: int = FAILED):
        super().__init__(message)
        self.code = code


class Misuse(Exit):
    """An error in the options, whatever the file holds."""

    def __init__(self, message: str):
        super().__init__(message, MISUSED)


def write(text: str) -> None:
    """Print text as it is, unless the command is quiet."""
    if _is_quiet:
        return
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. The files are still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def heading(title: str) -> None:
    write(f"\n{title}\n{'-' * len(title)}")


def say(paragraph: str) -> None:
    """Print a paragraph, wrapped to the width of a terminal."""
    write(textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False, break_long_words=False))


def show(table: str) -> None:
    write(f"\n{table}\n")


def warn(message: str) -> None:
    print("copulahmm: warning:", *message.split(), file=sys.stderr, flush=True)


def progress() -> bool | Callable[[float, str], None]:
    """Return the `progress` of `select`: a bar on a terminal, and in a log an occasional line."""
    if _is_quiet or sys.stderr.isatty():
        return not _is_quiet
    last = time.monotonic()

    def report(done: float, text: str) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            write(f"{done:4.0%}  {text}")

    return report


@contextlib.contextmanager
def working(*, quiet: bool, cache: bool) -> Iterator[None]:
    """Surround a command's work: cache compiled code, and word warnings and errors for it."""
    global _is_quiet
    warn_once = functools.cache(warn)

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if not is_cache_fault(str(message)):
            warn_once(for_command(str(message)))

    before, _is_quiet = _is_quiet, quiet
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            if cache:
                keep_compiled_code()
            yield
    except (DataError, ModelError) as error:
        raise Exit(for_command(str(error))) from error
    finally:
        _is_quiet = before
