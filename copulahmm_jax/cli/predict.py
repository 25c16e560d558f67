"""`copulahmm predict`."""

from pathlib import Path
from typing import Any

import jax

import copulahmm_jax as ch
from copulahmm_cli.exits import Exit
from copulahmm_cli.options import Forecasts, Keys, Reading
from copulahmm_cli.plan import assigned, horizons
from copulahmm_jax.cli.output import check_outputs, drafts
from copulahmm_jax.cli.tables import read_visits, state_table, write_csv
from copulahmm_jax.cli.terminal import say, warn
from copulahmm_jax.data.closing import CENSORED, DIED
from copulahmm_jax.data.places import counted
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.margins import Censored
from copulahmm_jax.model.prepared import for_prediction, optional_flags


def run_predict(
    source: Path,
    file: Path,
    keys: Keys,
    forecasts: Forecasts,
    reading: Reading,
    out: Path,
    forecast_out: Path | None,
) -> None:
    ahead, outputs = horizons(forecasts), [out]
    if ahead:
        outputs.append(forecast_out or out.with_stem(f"{out.stem}_forecast"))
    check_outputs(outputs, [source, file])
    model, fitted_roles = _load(source)
    future = assigned("--at", forecasts.at, model.covariates)
    if "times" in ahead and not (model.transitions.is_timed or model.clock):
        raise Exit(
            "--forecast-times needs a model that was fitted with --continuous-time or --clock. "
            "Use --forecast-steps."
        )

    roles = _roles(file, fitted_roles, keys, reading)
    visits = read_visits(file, roles, _columns_of(model), reading)
    if "state" in fitted_roles and not roles.get("state"):
        say(f"No known states are used. To use them, give --known-state {fitted_roles['state']}.")
    if absent := [e.column for e in model.endpoints if not visits.panel.has_column(e.column)]:
        say(f"{file} has no column {absent[0]!r}, so nobody has reached that endpoint.")
    model, data = for_prediction(model, visits.panel)
    tables = [state_table(model, data, visits)]
    if ahead:
        tables.append(ch.forecast(model, data, covariates=future or None, **ahead))
    with drafts(outputs) as paths:
        for table, path in zip(tables, paths, strict=True):
            write_csv(table, path)
    rows, subjects = counted(len(tables[0]), "row"), counted(len(data.ids), "subject")
    say(f"Wrote {' and '.join(map(str, outputs))} for {rows} of {subjects}.")


def _load(source: Path) -> tuple[ch.HMM, dict[str, str]]:
    """The model, and its columns' roles. Without a record, they are those of `simulate`."""
    loaded, roles = ch.load(source), None
    if isinstance(loaded, ch.Fit):
        if not loaded.converged:
            warn(f"The fit in {source} did not converge, so its predictions may be poor.")
        loaded, roles = loaded.model, loaded.roles
    if not loaded.is_complete:
        raise Exit(f"The model in {source} has not been fitted: it lacks values.")
    return loaded, {"id": "id", "time": "time"} if roles is None else roles


def _roles(file: Path, fitted: dict[str, str], keys: Keys, reading: Reading) -> dict[str, str]:
    """Return the options' roles, over those of the fit that hold for a new file."""
    roles = {role: name for role, name in fitted.items() if role in ("id", "time")}
    if fitted.get("censored", CENSORED) != CENSORED:
        roles["censored"] = fitted["censored"]
    if "death" in fitted and keys.death is None:
        id = keys.id or roles.get("id")
        names = ch.read_table(file, id=id, text=True, **reading.keywords).columns
        if folded(fitted["death"]) in map(folded, names):
            roles |= {role: name for role, name in fitted.items() if role in ("death", "end")}
    return roles | keys.keywords


def _columns_of(model: ch.HMM) -> list[str]:
    """Return the columns that the file must have. It need not have `died` and `censored`."""

    def is_censored(node: Any) -> bool:
        return isinstance(node, Censored)

    censored = filter(is_censored, jax.tree.leaves(model, is_censored))
    flags = [flag for each in censored for flag in (each.right_flag, each.left_flag) if flag]
    ends = [endpoint.column for endpoint in model.endpoints]
    optional = {DIED, CENSORED} & {*optional_flags(model)}
    names = [*model.measured_columns, *model.covariates, *ends, *flags]
    return [name for name in names if name not in optional]
