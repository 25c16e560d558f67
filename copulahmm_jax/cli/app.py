"""The commands' signatures and help. Each imports its work, and so JAX, only when it runs."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

from copulahmm_jax.cli import options
from copulahmm_jax.cli.options import FORECASTS, OUTPUT, NoCache, Quiet, Seed
from copulahmm_jax.cli.plan import horizons, lengths_of_time, listed, make_plan
from copulahmm_jax.cli.terminal import CRASHED, FAILED, MISUSED, Exit, Misuse, working


def _version() -> str:
    from importlib.metadata import version

    return version("copulahmm_jax")


app = App(
    name="copulahmm",
    help="Hidden Markov models with copula emissions, for patient histories.",
    version=_version,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_SHOWN = Parameter(group=OUTPUT, show_default=True)


@app.command(sort_key=0)
def fit(
    file: Path,
    /,
    *,
    roles: options.Roles = options.Roles(),  # noqa: B008
    measures: options.Measures = options.Measures(),  # noqa: B008
    chain: options.Chain = options.Chain(),  # noqa: B008
    covariates: options.Covariates = options.Covariates(),  # noqa: B008
    subjects: options.Subjects = options.Subjects(),  # noqa: B008
    search: options.Search = options.Search(),  # noqa: B008
    reading: options.Reading = options.Reading(),  # noqa: B008
    out: Annotated[Path, _SHOWN] = Path("results"),
    intervals: Annotated[options.Method, _SHOWN] = "auto",
    quiet: Quiet = False,
    no_cache: NoCache = False,
) -> None:
    """Fit models to a table of visits, choose one, and write a report.

    ```
    copulahmm fit visits.csv --id patient --time day \\
        --margin gap=exponential --margin stay=gamma --copula gaussian \\
        --gate icu --states 2:6 --out results
    ```

    An interrupted search goes on when you repeat the command. The exit code is 1 for a fault in
    the file or the model, 2 for one in the options, and 3 if the chosen fit did not converge.

    Args:
        file: A table with one row a visit: text, Excel, Parquet (or a folder of it), Feather,
            Stata, SPSS or SAS, which may be compressed.
        out: The folder for model.json, parameters.csv, states.csv and report.html. Files of
            these names are replaced.
        intervals: How intervals are found. auto takes the cheapest way that is valid for the fit.
    """
    plan = make_plan(roles, measures, chain, covariates, subjects)
    _check_exists(file)
    from copulahmm_jax.cli.fit import run_fit

    with working(quiet=quiet, cache=not no_cache):
        run_fit(file, plan, search, reading, out, intervals)


@app.command(sort_key=1)
def predict(
    model: Path,
    file: Path,
    /,
    *,
    keys: options.Keys = options.Keys(),  # noqa: B008
    forecasts: options.Forecasts = options.Forecasts(),  # noqa: B008
    forecast_out: Annotated[Path | None, Parameter(group=FORECASTS)] = None,
    reading: options.Reading = options.Reading(),  # noqa: B008
    out: Annotated[Path, _SHOWN] = Path("predictions.csv"),
    quiet: Quiet = False,
    no_cache: NoCache = False,
) -> None:
    """Give each visit in a new file its most likely state and its state probabilities.

    ```
    copulahmm predict results/model.json new.csv --out predictions.csv
    copulahmm predict results/model.json new.csv --as-of 2024-06-30 \\
        --forecast-times 365 --fitted-to visits.csv
    ```

    The file is read with the options of the fit, such as --id, --time, --missing and --death,
    unless you give others. In a file that records no deaths, everyone is alive. Values far outside
    those of the fit's data get a warning, and are named in a column out_of_range.

    Args:
        model: A model.json that fit wrote.
        file: A table with the model's columns, in any format that fit reads.
        forecast_out: The CSV file for forecasts. By default, --out with _forecast in its name.
        out: The CSV file to write, with one row a visit. An older forecast beside it is removed.
    """
    if not horizons(forecasts) and forecast_out is not None:
        raise Misuse("--forecast-out needs --forecast-steps or --forecast-times.")
    _check_csv(out, forecast_out or out)
    _check_exists(model, file, forecasts.fitted_to or file)
    from copulahmm_jax.cli.predict import run_predict

    with working(quiet=quiet, cache=not no_cache):
        run_predict(model, file, keys, forecasts, reading, out, forecast_out)


@app.command(sort_key=2)
def validate(
    model: Path,
    file: Path,
    /,
    *,
    scoring: options.Landmarks,
    roles: options.Roles = options.Roles(),  # noqa: B008
    reading: options.Reading = options.Reading(),  # noqa: B008
    out: Annotated[Path, _SHOWN] = Path("validation"),
    quiet: Quiet = False,
    no_cache: NoCache = False,
) -> None:
    """Score a model's risks against what happened, by AUC, Brier score and calibration.

    ```
    copulahmm validate results/model.json others.csv --landmarks 365,730 --horizons 365
    ```

    The model needs an endpoint, and continuous time or a clock. The file is read with the options
    of the fit, unless you give others. For the subjects of the fit, add --folds 5.

    Args:
        model: A model.json that fit wrote.
        file: A table of visits with all their follow-up, in any format that fit reads.
        out: The folder for scores.csv, calibration.csv, risks.csv and validation.png.
    """
    listed("--landmarks", scoring.landmarks)
    lengths_of_time("--horizons", scoring.horizons)
    _check_exists(model, file)
    from copulahmm_jax.cli.validate import run_validate

    with working(quiet=quiet, cache=not no_cache):
        run_validate(model, file, roles, scoring, reading, out)


@app.command(sort_key=3)
def episodes(
    file: Path,
    /,
    *,
    admissions: options.Admissions,
    reading: options.Reading = options.Reading(),  # noqa: B008
    out: Annotated[Path, _SHOWN] = Path("visits.csv"),
    quiet: Quiet = False,
) -> None:
    """Turn raw admissions into a table of visits, with each stay and the gap before it.

    ```
    copulahmm episodes export.csv --id patient --start admitted \\
        --stop discharged --death death_date --end 2021-12-31 --out visits.csv
    ```

    Transfers and overlaps are merged. The result has the columns day, gap and stay, in days, died
    and censored with --death or --end, and the file's other columns as they were written.

    Args:
        file: A table with one row an admission, in any format that fit reads.
        out: The CSV file to write.
    """
    _check_csv(out)
    _check_exists(file)
    from copulahmm_jax.cli.episodes import run_episodes

    with working(quiet=quiet, cache=False):
        run_episodes(file, admissions, reading, out)


@app.command(sort_key=4)
def demo(
    *,
    seed: Seed = 0,
    out: Annotated[Path, _SHOWN] = Path("results"),
    quiet: Quiet = False,
    no_cache: NoCache = False,
) -> None:
    """Repeat the copula paper's heart-failure study on a simulated cohort, in about a minute.

    Args:
        seed: Fixes the cohort and the starting values.
        out: The folder for the figures, tables and model. Files of the same names are replaced.
    """
    from copulahmm_jax.cli.study import run_study

    with working(quiet=quiet, cache=not no_cache):
        run_study(out, seed)


def _check_csv(*paths: Path) -> None:
    for path in paths:
        if path.suffix.lower() not in (".csv", ".txt"):
            raise Misuse(f"The output is a CSV file, so its name ends in .csv: not {str(path)!r}.")


def _check_exists(*paths: Path) -> None:
    for path in paths:
        if not path.exists():
            raise Exit(f"There is no file {str(path)!r}.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. An error is one line on standard error.

    Without `arguments` the process is taken to be the command's own.
    """
    if arguments is None:
        # JAX would take three quarters of a GPU's memory at once, which fails on a shared one.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # Imports and traces make a million objects that last, so looking for garbage among them
        # often, or at the exit, would take a sixth of a small command's time.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        signal.signal(signal.SIGTERM, _interrupt)
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(errors="backslashreplace")  # pyright: ignore[reportAttributeAccessIssue]
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        command = " ".join(["copulahmm", *(error.command_chain or ())])
        return _fail(f"{error} See {command} --help.", MISUSED)
    except Exit as error:
        return _fail(str(error), error.code)
    except OSError as error:
        detail = f"Cannot use {str(error.filename)!r}: " if error.filename else ""
        return _fail(f"{detail}{error.strerror or error}.", FAILED)
    except KeyboardInterrupt as error:
        message = ". ".join(["interrupted", *getattr(error, "__notes__", ())])
        code = _fail(message, 128 + next(iter(error.args), signal.SIGINT))
        if arguments is None:
            # A normal exit would wait for other threads to end their fits.
            os._exit(code)
        return code
    except MemoryError:
        return _fail("There is not enough memory. Use fewer rows or states.", FAILED)
    except Exception as error:
        # It is known by its name, since importing JAX for its class would slow --help.
        if type(error).__name__ == "JaxRuntimeError" and "RESOURCE_EXHAUSTED" in str(error):
            way_out = "Use fewer rows or states, or set JAX_PLATFORMS=cpu if a GPU is too full."
            return _fail(f"There is not enough memory. {way_out}", FAILED)
        if os.environ.get("COPULAHMM_TRACEBACK"):
            raise
        detail = f"{type(error).__name__}: {str(error)[:300]}"
        return _fail(f"internal error ({detail}). Set COPULAHMM_TRACEBACK=1 to see where.", CRASHED)
    return 0


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _fail(message: str, code: int) -> int:
    print("copulahmm:", *map(str.strip, message.splitlines()), file=sys.stderr, flush=True)
    return code
