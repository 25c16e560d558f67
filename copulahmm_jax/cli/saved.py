"""A saved model, and new files read for it as the data of its fit were."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

import copulahmm_jax as ch
from copulahmm_jax.cli.files import Visits, read_visits
from copulahmm_jax.cli.options import Reading
from copulahmm_jax.cli.terminal import Exit, say, warn
from copulahmm_jax.data.closing import CENSORED, DIED
from copulahmm_jax.data.provenance import Precedent
from copulahmm_jax.data.visits import Roles
from copulahmm_jax.engine.prepared import optional_flags
from copulahmm_jax.fitting.codes import coded_columns
from copulahmm_jax.margins import Censored

_MEANINGS = ("missing", "text", "value_labels", "death", "end", "censored", "carry_forward")
_WAYS_OF_SAVING = ("encoding", "sheet", "decimal", "date_order")


class Saved(NamedTuple):
    """What a model file holds, and how to read a table for it."""

    path: Path
    model: ch.HMM
    fit: ch.Fit | None
    precedent: Precedent

    @staticmethod
    def load(path: Path) -> "Saved":
        """Return the content of a file. Without a fit, roles are as in `simulate`."""
        loaded = ch.load(path)
        model, fit = (loaded.model, loaded) if isinstance(loaded, ch.Fit) else (loaded, None)
        if fit and not fit.converged:
            warn(f"The fit in {path} did not converge, so its predictions may be poor.")
        if not model.is_complete:
            raise Exit(f"The model in {path} has not been fitted: it lacks values.")
        roles = {"id": "id", "time": "time"} if fit is None or fit.roles is None else fit.roles
        reading = (fit and fit.reading) or {}
        return Saved(path, model, fit, Precedent(roles, reading, coded_columns(model)))

    def read(self, file: Path, roles: Roles, reading: Reading) -> Visits:
        """Return a file's visits, and say which of the fit's options they were read with."""
        visits = read_visits(file, roles, _columns_of(self.model), reading, self.precedent)
        given = roles | reading.keywords
        inherited = {name: v for name, v in visits.panel.reading.items() if name not in given}
        if options := _as_options(inherited, _MEANINGS):
            say(f"{file} is read as for the fit, with {options}.")
        if options := _as_options(inherited, _WAYS_OF_SAVING):
            say(f"What {file} leaves open is settled as for the fit, by {options}.")
        return visits

    def with_data(self, file: Path) -> ch.Fit:
        """Return the fit with the data that it was made on, which must be those in `file`."""
        if self.fit is None:
            raise Exit(f"{self.path} holds a model and no fit, so its values have no intervals.")
        columns = _columns_of(self.model)
        return self.fit.with_data(read_visits(file, {}, columns, Reading(), self.precedent).panel)


def _as_options(reading: Mapping[str, object], names: Iterable[str]) -> str:
    """Return these entries of a `ReadingRecord` as one would type them."""
    switches = {"value_labels": ["--no-value-labels"], "censored": ["--censored", ""]}
    words = []
    for name in filter(reading.__contains__, names):
        values = entry if isinstance(entry := reading[name], list) else [entry]
        for value in values or [""]:
            words += switches.get(name, [f"--{name.replace('_', '-')}", str(value)])
    return shlex.join(words)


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
