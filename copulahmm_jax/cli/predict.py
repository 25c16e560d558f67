"""The command `copulahmm predict`."""

import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax

import copulahmm_jax as ch
from copulahmm_jax.cli.files import (
    check_outputs,
    compiling_quickly,
    drafts,
    read_visits,
    state_table,
    write_csv,
)
from copulahmm_jax.cli.options import Forecasts, Keys, Reading
from copulahmm_jax.cli.plan import assigned, horizons
from copulahmm_jax.cli.terminal import Exit, say, warn
from copulahmm_jax.data.closing import CENSORED, DIED
from copulahmm_jax.data.places import counted
from copulahmm_jax.data.provenance import Precedent
from copulahmm_jax.engine.prepared import for_prediction, optional_flags
from copulahmm_jax.fitting.codes import coded_columns
from copulahmm_jax.margins import Censored

_MEANINGS = ("missing", "text", "value_labels", "death", "end", "censored")
_WAYS_OF_SAVING = ("encoding", "sheet", "decimal", "date_order")


def run_predict(
    source: Path,
    file: Path,
    keys: Keys,
    forecasts: Forecasts,
    reading: Reading,
    out: Path,
    forecast_out: Path | None,
) -> None:
    """Write the states of a file's visits under a saved model, and any forecasts."""
    ahead, beside = horizons(forecasts), out.with_stem(f"{out.stem}_forecast")
    outputs = [out, forecast_out or beside] if ahead else [out]
    check_outputs(outputs, [source, file])
    model, precedent = _load(source)
    future = assigned("--at", forecasts.at, model.covariates)
    if "times" in ahead and not (model.template.transitions.is_timed or model.clock):
        raise Exit(
            "--forecast-times needs a model that was fitted with --continuous-time or --clock. "
            "Use --forecast-steps."
        )

    roles = dict.fromkeys(["state", "weight", "given"]) | keys.keywords
    if not (roles["state"] or model.factors()):
        del roles["state"]  # Without measurements, the known states are the data.
    visits = read_visits(file, roles, _columns_of(model), reading, precedent)
    given = roles | reading.keywords
    inherited = {name: v for name, v in visits.panel.reading.items() if name not in given}
    if options := _as_options(inherited, _MEANINGS):
        say(f"{file} is read as for the fit, with {options}.")
    if options := _as_options(inherited, _WAYS_OF_SAVING):
        say(f"What {file} leaves open is settled as for the fit, by {options}.")
    if (state := precedent.roles.get("state")) and not roles.get("state", state):
        say(f"No known states are used. To use them, give --known-state {state}.")
    if absent := [e.column for e in model.endpoints if not visits.panel.has_column(e.column)]:
        say(f"{file} has no column {absent[0]!r}, so nobody has reached that endpoint.")
    model, data = for_prediction(model, visits.panel)
    with compiling_quickly(visits.panel):
        tables = [state_table(model, data, visits)]
    if ahead:
        tables.append(ch.forecast(model, data, covariates=future or None, **ahead))
    with drafts(outputs, [beside] if _is_forecast(beside) else [], [source, file]) as paths:
        for table, path in zip(tables, paths, strict=True):
            write_csv(table, path)
    rows, subjects = counted(len(tables[0]), "row"), counted(len(data.ids), "subject")
    say(f"Wrote {' and '.join(map(str, outputs))} for {rows} of {subjects}.")


def _load(source: Path) -> tuple[ch.HMM, Precedent]:
    """Return the model, and how to read a file for it. By default, roles are as in `simulate`."""
    loaded, roles, reading = ch.load(source), None, None
    if isinstance(loaded, ch.Fit):
        if not loaded.converged:
            warn(f"The fit in {source} did not converge, so its predictions may be poor.")
        loaded, roles, reading = loaded.model, loaded.roles, loaded.reading
    if not loaded.is_complete:
        raise Exit(f"The model in {source} has not been fitted: it lacks values.")
    roles = {"id": "id", "time": "time"} if roles is None else roles
    return loaded, Precedent(roles, reading or {}, coded_columns(loaded))


def _as_options(reading: Mapping[str, object], names: Iterable[str]) -> str:
    """Return these entries of a `ReadingRecord` as one would type them."""
    switches = {"value_labels": ["--no-value-labels"], "censored": ["--censored", ""]}
    words = []
    for name in filter(reading.__contains__, names):
        values = entry if isinstance(entry := reading[name], list) else [entry]
        for value in values or [""]:
            words += switches.get(name, [f"--{name.replace('_', '-')}", str(value)])
    return shlex.join(words)


def _is_forecast(path: Path) -> bool:
    """Return whether the file begins as a forecast does, and so is not one of the user's own."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return b",horizon,state_0" in file.readline(10_000)


def _columns_of(model: ch.HMM) -> list[str]:
    """Return the columns that the file must have. It need not have `died` and `censored`."""

    def is_censored(node: object) -> bool:
        return isinstance(node, Censored)

    censored = filter(is_censored, jax.tree.leaves(model, is_censored))
    flags = [flag for margin in censored for flag in (margin.right_flag, margin.left_flag) if flag]
    ends = [endpoint.column for endpoint in model.endpoints]
    optional = {DIED, CENSORED} & {*optional_flags(model)}
    names = [*model.measured_columns, *model.covariates, *ends, *flags]
    return [name for name in names if name not in optional]
