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
from copulahmm_jax.data.places import counted
from copulahmm_jax.margins import Censored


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

    roles = {role: name for role, name in fitted_roles.items() if role in ("id", "time")}
    roles |= keys.keywords
    visits = read_visits(file, roles, _columns_of(model), reading)
    if "state" in fitted_roles and not roles.get("state"):
        say(f"No known states are used. To use them, give --known-state {fitted_roles['state']}.")
    data = ch.prepare(model, visits.panel)
    tables = [state_table(model, data, visits.keys)]
    if ahead:
        tables.append(ch.forecast(model, data, covariates=future or None, **ahead))
    with drafts(outputs) as paths:
        for table, path in zip(tables, paths, strict=True):
            write_csv(table, path)
    rows, subjects = counted(len(visits.panel), "row"), counted(len(data.ids), "subject")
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


def _columns_of(model: ch.HMM) -> list[str]:
    def is_censored(node: Any) -> bool:
        return isinstance(node, Censored)

    censored = filter(is_censored, jax.tree.leaves(model, is_censored))
    flags = [flag for each in censored for flag in (each.right_flag, each.left_flag) if flag]
    ends = [endpoint.column for endpoint in model.endpoints]
    return [*model.measured_columns, *model.covariates, *ends, *flags]
