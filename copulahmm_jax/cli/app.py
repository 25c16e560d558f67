"""Commands, options and exit codes."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter, validators

from copulahmm_jax.cli.study import run_study
from copulahmm_jax.errors import DataError, ModelError

FAILED, MISUSED, INTERRUPTED = 1, 2, 130

app = App(
    name="copulahmm",
    help="Hidden Markov models with copula emissions, for patient histories.",
    version=lambda: version("copulahmm_jax"),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)


@app.command
def demo(
    *,
    out: Path = Path("results"),
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
) -> None:
    """Repeat the copula paper's heart-failure study on a simulated cohort, in about a minute.

    Args:
        out: The folder for the figures, tables and model. Files of the same names are replaced.
        seed: Fixes the cohort and the starting values.
    """
    run_study(out, seed)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. An error is one line on standard error."""
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        return _fail(f"{error} See copulahmm --help.", MISUSED)
    except (DataError, ModelError, OSError) as error:
        return _fail(str(error), FAILED)
    except KeyboardInterrupt:
        _fail("interrupted", INTERRUPTED)
        if arguments is None:
            # The process is ours, and a normal exit would wait for other threads to end their fits.
            os._exit(INTERRUPTED)
        return INTERRUPTED
    return 0


def _fail(message: str, code: int) -> int:
    print("copulahmm:", *message.split(), file=sys.stderr, flush=True)
    return code
