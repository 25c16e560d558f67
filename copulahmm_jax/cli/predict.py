"""The command `copulahmm predict`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

import copulahmm_jax as ch
from copulahmm_jax.cli.files import (
    Visits,
    check_outputs,
    compiling_quickly,
    drafts,
    state_table,
    unused_name,
    write_csv,
)
from copulahmm_jax.cli.marks import MARKS, marks
from copulahmm_jax.cli.options import Forecasts, Keys, Reading
from copulahmm_jax.cli.plan import assigned, horizons
from copulahmm_jax.cli.saved import Saved
from copulahmm_jax.cli.terminal import Exit, say, warn
from copulahmm_jax.data.places import counted
from copulahmm_jax.engine.prepared import for_prediction

LEVEL = 0.95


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
    beside = out.with_stem(f"{out.stem}_forecast")
    outputs = [out, forecast_out or beside] if horizons(forecasts) else [out]
    inputs = [source, file, *filter(None, [forecasts.fitted_to])]
    check_outputs(outputs, inputs)
    saved = Saved.load(source)
    ahead = _forecast_options(saved.model, forecasts)
    visits = _read(saved, file, keys, reading)
    if forecasts.as_of is not None:
        visits = _as_of(visits, forecasts.as_of, "since" in ahead)
    fit = forecasts.fitted_to and saved.with_data(forecasts.fitted_to)
    # Such values may be what stops the work below, so the warnings come first.
    by_row, by_subject = marks(fit or saved.fit, visits, ahead.get("covariates") or {})

    model, data = for_prediction(saved.model, visits.panel)
    with compiling_quickly(visits.panel):
        tables = [state_table(model, data, visits)]
    if ahead:
        past, is_scored = visits.panel, np.ones(visits.panel.n_subjects, bool)
        if n_short := past.n_subjects - len(data.ids):
            warn(
                f"There is no forecast for {counted(n_short, 'subject')} whose rows only give lags."
            )
            past, is_scored = past.subset(data.ids), np.isin(past.ids, data.ids)
        tables.append(ch.forecast(fit or model, past if fit else data, **ahead))
        by_subject = None if by_subject is None else by_subject[is_scored]
    for table, texts in zip(tables, (by_row, by_subject), strict=False):
        if texts is not None:
            table[unused_name(MARKS, table)] = texts.repeat(len(table) // len(texts))
    with drafts(outputs, [beside] if _is_forecast(beside) else [], inputs) as paths:
        for table, path in zip(tables, paths, strict=True):
            write_csv(table, path)
    rows, subjects = counted(len(tables[0]), "row"), counted(visits.panel.n_subjects, "subject")
    say(f"Wrote {' and '.join(map(str, outputs))} for {rows} of {subjects}.")
    if ahead and model.endpoints and saved.fit and not fit:
        say("For intervals on the risks, add --fitted-to FILE, with the table of the fit.")


def _forecast_options(model: ch.HMM, forecasts: Forecasts) -> dict[str, Any]:
    """Return the keyword arguments of `forecast`, or {} if no forecast is wanted."""
    if not (ahead := horizons(forecasts)):
        return {}
    is_timed, has_intervals = model.template.transitions.is_timed, forecasts.fitted_to is not None
    by_clock = "times" in ahead and not is_timed
    faults = {
        "--forecast-times needs a model that was fitted with --continuous-time or --clock. Use "
        "--forecast-steps.": by_clock and not model.clock,
        "A model in continuous time has no steps. Use --forecast-times.": (
            is_timed and "steps" in ahead
        ),
        "Under --clock, times count from the end of each subject's follow-up, and not from "
        "--as-of. Close the follow-up on that date instead, with episodes --end.": (
            by_clock and forecasts.as_of is not None
        ),
        "--fitted-to gives intervals for risks, and this model has no endpoint.": (
            has_intervals and not model.endpoints
        ),
        "Times by a --clock come from random draws, so their intervals need --intervals "
        "bootstrap.": by_clock and forecasts.intervals not in (None, "auto", "bootstrap"),
    }
    if fault := next((message for message, holds in faults.items() if holds), None):
        raise Exit(fault)
    options = {**ahead, "covariates": assigned("--at", forecasts.at, model.covariates) or None}
    if is_timed and forecasts.as_of is not None:
        options["since"] = forecasts.as_of
    if has_intervals:
        options |= {"level": LEVEL, "method": forecasts.intervals or "auto"}
    return options


def _read(saved: Saved, file: Path, keys: Keys, reading: Reading) -> Visits:
    model, roles = saved.model, dict.fromkeys(["state", "weight", "given"]) | keys.keywords
    if not (roles["state"] or model.measured_columns):
        del roles["state"]  # Without measurements, the known states are the data.
    visits = saved.read(file, roles, reading)
    if (state := saved.precedent.roles.get("state")) and not roles.get("state", state):
        say(f"No known states are used. To use them, give --known-state {state}.")
    if absent := [e.column for e in model.endpoints if not visits.panel.has_column(e.column)]:
        say(f"{file} has no column {absent[0]!r}, so nobody has reached that endpoint.")
    return visits


def _as_of(visits: Visits, time: str, is_origin: bool) -> Visits:
    """Return the visits until `time`, and say what that leaves out."""
    if visits.panel.time_column is None:
        raise Exit("--as-of needs the rows' times. Name their column with --time.")
    past = visits.until(time)
    say(
        f"As of {time}, {len(past.keys):,} of the {counted(len(visits.keys), 'row')} are used."
        + " Horizons count from then. Whoever has no endpoint or closing row by then is taken to "
        "be alive." * is_origin
    )
    return past


def _is_forecast(path: Path) -> bool:
    """Return whether the file begins as a forecast does, and so is not one of the user's own."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return b",horizon,state_0" in file.readline(10_000)
