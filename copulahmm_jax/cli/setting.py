"""What surrounds every command's work: the compilation cache, warnings and errors."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from copulahmm_jax.cli import terminal
from copulahmm_jax.cli.cache import is_cache_fault, keep_compiled_code
from copulahmm_jax.cli.exits import Exit
from copulahmm_jax.cli.wording import in_options
from copulahmm_jax.errors import DataError, ModelError


@contextlib.contextmanager
def working(*, quiet: bool, cache: bool) -> Iterator[None]:
    warn_once = functools.cache(terminal.warn)

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if not is_cache_fault(str(message)):
            warn_once(in_options(str(message)))

    before, terminal.is_quiet = terminal.is_quiet, quiet
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            if cache:
                keep_compiled_code()
            yield
    except (DataError, ModelError) as error:
        raise Exit(in_options(str(error))) from error
    finally:
        terminal.is_quiet = before
