"""The command `copulahmm fit`, and the checkpoint from which an interrupted search goes on."""

import dataclasses
import hashlib
import json
import shutil
import warnings
from collections.abc import Hashable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import copulahmm_jax as ch
from copulahmm_jax.analysis.quantities import Estimates
from copulahmm_jax.analysis.uncertainty import point_estimates
from copulahmm_jax.cli.candidates import candidates, columns_of
from copulahmm_jax.cli.files import FIT_FILES as FILES
from copulahmm_jax.cli.files import (
    Visits,
    check_outputs,
    compiling_quickly,
    drafts,
    older_results,
    read_visits,
    run_jobs,
    state_table,
    write_csv,
)
from copulahmm_jax.cli.options import Method, Reading, Search
from copulahmm_jax.cli.plan import Plan
from copulahmm_jax.cli.terminal import UNCONVERGED, Exit, progress, say, show, warn, write
from copulahmm_jax.data.levels import are_codes
from copulahmm_jax.data.places import counted
from copulahmm_jax.data.provenance import Precedent
from copulahmm_jax.errors import for_command
from copulahmm_jax.model.follow_up import gap_note
from copulahmm_jax.storage.parameters import precision

if TYPE_CHECKING:
    import pandas as pd
_PREFIX = ".unfinished-"
_NOT_SHOWN = ["n_states", "n_classes", "delta", "error"]


class Unfinished:
    """A `Checkpoint` that keeps a search's finished fits on disk until its results are written.

    Its folder is named by a hash of the table's values and the options.
    """

    def __init__(self, out: Path, panel: ch.Panel, options: object):
        import pandas as pd

        # As text, ids and dates would take ten times as long to hash as all the rest.
        others = [
            name for name in panel.columns if name not in (panel.id_column, panel.time_column)
        ]
        cells = pd.util.hash_pandas_object(panel.to_frame(others)).to_numpy()  # pyright: ignore[reportAttributeAccessIssue]
        values = b"".join(a.tobytes() for a in (cells, panel.order, panel.subject, panel.time))
        settings = (options, panel.columns, version("copulahmm_jax"), precision())
        self.folder = out / f"{_PREFIX}{_digest(repr(settings).encode() + values)}"

    @property
    def exists(self) -> bool:
        return any(self.folder.glob("*.json"))

    @property
    def others_exist(self) -> bool:
        return any(other != self.folder for other in self.folder.parent.glob(f"{_PREFIX}*"))

    def get(self, key: str) -> object:
        """Return what was kept under `key`, or None if it is not there or its file is damaged."""
        try:
            digest, content = json.loads(self._path(key).read_bytes())
        except (OSError, ValueError, TypeError):
            return None
        return content if digest == self._checksum(key, content) else None

    def __setitem__(self, key: str, content: object) -> None:
        with drafts([self._path(key)]) as (draft,):
            draft.write_text(json.dumps([self._checksum(key, content), content]))

    def remove(self) -> None:
        """Delete this search's folder, and those of the searches that its results supersede."""
        for folder in self.folder.parent.glob(f"{_PREFIX}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(key.encode())}.json"

    def _checksum(self, key: str, content: object) -> str:
        return _digest(json.dumps([self.folder.name, key, content]).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def run_fit(
    file: Path, plan: Plan, search: Search, reading: Reading, out: Path, intervals: Method
) -> None:
    """Fit the plan's models to a file, print the chosen one, and write `FILES` to `out`."""
    outputs = [out / name for name in FILES]
    check_outputs(outputs, [file])
    declared = Precedent(codes=[name for name, levels in plan.levels.items() if are_codes(levels)])
    visits = read_visits(file, plan.roles.keywords, columns_of(plan), reading, declared)
    models = candidates(plan, visits.panel)
    _announce(file, visits, len(models))

    unfinished = Unfinished(out, visits.panel, (plan, search))
    if unfinished.exists:
        say("Resuming: the fits that an earlier run finished are not repeated.")
    elif unfinished.others_exist:
        say(f"The unfinished search in {out} had other data or options, so this one starts anew.")
    try:
        options = _options(search) | {"checkpoint": unfinished, "progress": progress()}
        selection = _worded_for_command(ch.select(models, visits.panel, **options))
        with compiling_quickly(visits.panel):
            _print_results(selection, visits.panel)
            _write(selection, visits, file, outputs, intervals)
    except KeyboardInterrupt as interrupt:
        if unfinished.exists:
            interrupt.add_note("The finished fits are kept: repeat the command to go on.")
        raise
    unfinished.remove()
    say(f"Wrote {', '.join(FILES)} to {out}.")
    if not selection.best.converged:
        raise Exit(
            f"{selection.best.warnings[0]} The files in {out} hold where it stopped, which is not "
            "a maximum.",
            UNCONVERGED,
        )


def _options(search: Search) -> dict[str, Any]:
    """Return the keyword arguments of `select` that were given."""
    given = {name: value for name, value in vars(search).items() if value is not None}
    return {"n": given.pop("count")} | given


def _announce(file: Path, visits: Visits, n_models: int) -> None:
    panel = visits.panel
    whose = counted(panel.n_subjects, "subject")
    if panel.id_column is None:
        whose = "one sequence, since there is no --id"
    say(f"{file} has {counted(len(panel.order[visits.rows]), 'row')} of {whose}.")
    if panel.closing is not None:
        deaths, alive = counted(int(panel.deaths.sum()), "death"), int(panel.is_closing.sum())
        say(f"Follow-up ends with {deaths}, and with {counted(alive, 'subject')} alive.")
    say(f"Fitting {counted(n_models, 'model')}.")


def _worded_for_command(selection: ch.Selection) -> ch.Selection:
    """Return the selection with its warnings and errors worded for the command and its report."""
    for fit in selection.fits.values():
        fit.warnings[:] = map(for_command, fit.warnings)
    table = selection.table.assign(error=[*map(for_command, selection.table["error"])])
    return dataclasses.replace(selection, table=table)


def _print_results(selection: ch.Selection, panel: ch.Panel) -> None:
    table, best = selection.table, selection.best
    names = [*map(_in_words, table.index)]
    if len(table) > 1:
        shown = table.drop(columns=table.columns.intersection(_NOT_SHOWN)).set_axis(names)
        show(shown.to_string(float_format="%.1f", na_rep=""))
        say(f"{selection.criterion.upper()} chooses {_in_words(selection.best_name)}.")
    write(f"\n{dataclasses.replace(best, warnings=[]).summary()}\n")
    if note := gap_note(best.model, panel):
        say(note)
    for name, words, error in zip(table.index, names, table["error"], strict=True):
        if error:
            warn(f"The model with {words} failed: {error}")
        elif name != selection.best_name and not selection.fits[name].converged:
            warn(f"The model with {words} did not converge, so its criteria may be too high.")
    # That the chosen fit did not converge is its first warning, and is the command's last line.
    for warning in best.warnings[not best.converged :]:
        warn(warning)


def _in_words(name: Hashable) -> str:
    """Return a candidate's name as text, such as "gaussian, 3 states"."""
    *kind, n_states = name if isinstance(name, tuple) else [name]
    return ", ".join([*map(str, kind), counted(cast(int, n_states), "state")])


def _write(
    selection: ch.Selection, visits: Visits, file: Path, outputs: list[Path], intervals: Method
) -> None:
    best, data = selection.best, selection.best.own_data()
    say("Computing the intervals, the states and the report.")
    staged = drafts(outputs, older_results(outputs[0].parent), [file])
    with staged as (model, parameters, states, page), warnings.catch_warnings():
        if not best.converged:
            warnings.simplefilter("ignore")  # They would all follow from that.
        ch.save(best, model)
        run_jobs(
            data,
            lambda: write_csv(_parameters(best, intervals), parameters),
            lambda: write_csv(state_table(best.model, data, visits), states),
        )
        choice = selection if len(selection.table) > 1 else None
        ch.report(best, page, choice, title=file.name, intervals=intervals)


def _parameters(fit: ch.Fit, method: Method) -> "pd.DataFrame":
    """Return the parameters' table, which has no errors if the fit is not at a maximum."""
    try:
        table = fit.parameters(method)
    except ch.ModelError as error:
        warnings.warn(str(error), stacklevel=1)
        blanks = dict.fromkeys(Estimates._fields[1:], np.nan)
        table = point_estimates(fit).assign(**blanks)
    return table.assign(converged=fit.converged)
