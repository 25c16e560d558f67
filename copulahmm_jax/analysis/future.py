"""Each subject's covariates from the moment at which a forecast starts."""

import numbers
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, Shaped
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.first_passage import read_horizons
from copulahmm_jax.analysis.summaries import checked_covariates
from copulahmm_jax.chains.course import Course
from copulahmm_jax.data.column import Column
from copulahmm_jax.data.held_back import HeldBack
from copulahmm_jax.data.lags import Lag
from copulahmm_jax.data.panel import TIME, Panel
from copulahmm_jax.data.places import Places, show
from copulahmm_jax.data.table import copy_to_array
from copulahmm_jax.errors import DataError, Message
from copulahmm_jax.model.advancing import paces_of
from copulahmm_jax.model.at_covariates import Terms
from copulahmm_jax.model.covariates import covariate_codes
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.lags import lags_of, last_visits
from copulahmm_jax.parameters.linear import term_names
from copulahmm_jax.parameters.regression import regressions_of

Subjects = Int[np.ndarray, " rows"]


class _Argument(Column):
    """Values from the argument `covariates`, whose errors name no row of the table."""

    def error(self, rows: np.ndarray, problem: str) -> DataError:
        value = show(self.values[np.min(rows)])
        fault = problem.rsplit(". ", 1)[0].rstrip(".")  # The way out is about a table's cell.
        return DataError(
            Message(
                f"The value given for the covariate {self.name!r} ({value})",
                f"--at {self.name}={self.values[np.min(rows)]}",
            )
            + f": {fault}."
        )


class _Path(NamedTuple):
    """The values that a covariate takes from each of some horizons on."""

    horizons: Float[np.ndarray, " changes"]
    values: Shaped[np.ndarray, "changes subjects"]


class Paths(NamedTuple):
    """The argument `covariates`, with a path for each column that it names."""

    by_column: dict[str, _Path]

    @staticmethod
    def of(model: HMM, panel: Panel, covariates: object, in_steps: bool) -> "Paths":
        paths = _read_paths(model, panel, covariates, in_steps)
        if given := [name for name in paths if Lag.named(name)]:
            raise DataError(f"A forecast takes {given} from each subject's rows. Leave it out.")
        if given := [name for name in paths if name not in model.template.predictors]:
            raise DataError(
                f"{given} bear only on the class, which a subject keeps, so later values change "
                "nothing. Leave them out, or change them in the data."
            )
        return Paths(paths)

    def among(self, subjects: Subjects) -> "Paths":
        """Return the paths of these subjects."""
        paths = self.by_column.items()
        return Paths({name: _Path(horizons, x[:, subjects]) for name, (horizons, x) in paths})


class Future:
    """The covariates at any time ahead: as the user gave them, or else from the last known values.

    Attributes:
        paces: How much each advancing covariate grows in a unit of time, or in a step.
        waited: The time from each subject's last row to the start of the forecast.
    """

    def __init__(
        self,
        model: HMM,
        panel: Panel,
        paths: Paths,
        in_steps: bool,
        is_unfinished: Bool[np.ndarray, " subjects"] | bool,
    ):
        self.model, self.panel, self._is_unfinished = model, panel, is_unfinished
        self.paces, self.waited = paces_of(model, panel.time_column), np.zeros(panel.n_subjects)
        self._paths, self._in_steps = paths.by_column, in_steps

    def changes(self, part: PyTree) -> Float[np.ndarray, " changes"]:
        """Return the horizons after 0 at which the user gave the part's covariates new values."""
        paths = (self._paths[name].horizons for name in _read_by(part) if name in self._paths)
        return np.unique(np.concatenate([[0], *paths]))[1:]

    def advances(self, part: PyTree) -> bool:
        """Return whether the part reads a covariate that advances, or a lag at each step."""
        has_lags = self._in_steps and bool(lags_of(part))
        return has_lags or any(name in self.paces for name in _read_by(part))

    def moves(self, part: PyTree) -> bool:
        """Return whether any of the part's covariates differs from one horizon to another."""
        return self.advances(part) or bool(self.changes(part).size or lags_of(part))

    def terms(self, part: PyTree, ahead: ArrayLike = 0, subjects: Subjects | None = None) -> Terms:
        """Return the terms of each of a part's regressions, for these subjects so far ahead."""
        rows = np.arange(self.panel.n_subjects) if subjects is None else subjects
        designs = (regression.design for regression in regressions_of(part))
        return [d.of_cells(lambda c: self._read(part, c, rows, ahead), len(rows)) for d in designs]

    def course(self, ahead: ArrayLike) -> Course:
        """Return the course of the chain's covariates for all subjects, from so far ahead."""
        (regression,), codes = regressions_of(self.model.transitions), covariate_codes(self.model)
        design, subjects = regression.design, np.arange(self.panel.n_subjects)
        self.terms(chain := self.model.transitions, ahead)  # It checks them.
        columns = {
            name: design.coded(
                name, self._read(chain, name, subjects, ahead), term_names(regression), codes
            )
            for name in design.columns
        }
        return Course.of(regression, columns, self.paces, codes)

    def _read(self, part: PyTree, name: str, subjects: Subjects, ahead: ArrayLike) -> Column:
        """Return a covariate or a lag, as a part reads it so far ahead.

        In continuous time the emission is that of the next visit, and the rates those before it.
        """
        if (lag := Lag.named(name)) is None:
            return self.cells(name, subjects, ahead)
        assert isinstance(self.panel, HeldBack)
        n_rows = np.broadcast_to(ahead, len(subjects))
        if not self._in_steps:
            n_rows = (n_rows + self.waited[subjects] > 0) * (part is not self.model.transitions)
        if n_rows.max() > lag.order:
            assert lag.source not in self.model.measured_columns, "It would have to be drawn."
            return self.cells(lag.source, subjects, n_rows - lag.order)
        visits = self.panel.in_whole[last_visits(self.model, self.panel)[subjects]]
        return self.panel.whole.cells(lag.source, visits + n_rows.astype(int) - lag.order)

    def cells(self, name: str, subjects: Subjects, ahead: ArrayLike) -> Column:
        """Return a covariate's values for these subjects so far ahead."""
        ahead, pace = np.broadcast_to(ahead, len(subjects)), self.paces.get(name)
        if (path := self._paths.get(name)) is None:
            return self._own_cells(name, subjects, ahead)
        latest = path.horizons.searchsorted(np.maximum(ahead, 0), "right") - 1
        places = Places(self.panel.lasts[subjects], None)
        cells = _Argument(name, path.values[latest, subjects], None, places)
        values = (
            cells.values
            if pace is None
            else cells.numbers() + pace * (ahead - path.horizons[latest])
        )
        if (is_early := latest < 0).any():
            own = self._own_cells(name, subjects, ahead)
            own.refuse(
                own.blank & is_early, "it has no value. Give its path one for the horizon 0."
            )
            are_numbers = {own.values.dtype.kind, values.dtype.kind} <= set("biuf")
            values = np.where(is_early, own.values, values.astype(float if are_numbers else object))
        return _Argument(name, values, None, places)

    def _own_cells(self, name: str, subjects: Subjects, ahead: np.ndarray) -> Column:
        """Return each subject's last known value, which has grown since if it advances."""
        panel = self.panel
        known = panel.last_filled(name)
        if name not in self.paces:
            return panel.cells(name, known[subjects])
        if name != TIME and (is_closing := panel.is_closing[known] & (known > panel.starts)).any():
            # A closing row that repeats the last visit's value was filled in from it.
            known = known - (is_closing & (np.diff(panel.numbers(name), prepend=0)[known] == 0))
        cells = panel.cells(name, known[subjects])
        if self.model.transitions.is_timed or (self.model.clock and panel.time_column):
            since = panel.time[panel.lasts] - panel.time[known]
        else:
            since = np.maximum(panel.lasts - known - self._is_unfinished, 0) * (
                not self.model.clock
            )
        grown = cells.numbers() + self.paces[name] * ((since + self.waited)[subjects] + ahead)
        return Column(cells.name, grown, None, cells.places)


def _read_by(part: PyTree) -> list[str]:
    return [name for regression in regressions_of(part) for name in regression.design.columns]


def _read_paths(model: HMM, panel: Panel, covariates: object, in_steps: bool) -> dict[str, _Path]:
    """Return the argument `covariates` as a path for each column that it names."""
    import pandas as pd

    if isinstance(covariates, pd.DataFrame):
        has_ids = panel.id_column in covariates
        table = covariates.set_index(panel.id_column) if has_ids else covariates
        covariates = {name: table[name] for name in table}
    paths = {}
    for name, given in checked_covariates(model, covariates).items():
        by_horizon = given if isinstance(given, Mapping) else {0: given}
        if not all(isinstance(key, numbers.Real) for key in by_horizon):
            raise DataError(f"The path of {name!r} must map horizons to values, as {{0: 1, 5: 0}}.")
        horizons = read_horizons(sorted(by_horizon), f"The horizons of {name!r}", in_steps)
        values = [_by_subject(name, by_horizon[key], panel) for key in sorted(by_horizon)]
        paths[name] = _Path(horizons.astype(float), np.stack(values))
    return paths


def _by_subject(name: str, values: ArrayLike, panel: Panel) -> Shaped[np.ndarray, " subjects"]:
    """Return a covariate's value, or its values, with one for each subject."""
    import pandas as pd

    if isinstance(values, pd.Series):
        if not (values.index.is_unique and pd.Index(panel.ids).isin(values.index).all()):
            raise DataError(f"covariates needs one row of {name!r} for each id of the data.")
        values = values.loc[panel.ids].to_numpy()
    array = copy_to_array(values)
    if array.shape not in ((), (panel.n_subjects,)):
        raise DataError(
            f"Give {name!r} one value, or one for each of the {panel.n_subjects:,} subjects in "
            f"the order of data.ids, not an array of shape {array.shape}."
        )
    array = array if array.dtype.kind in "biufmM" else array.astype(object)
    return np.broadcast_to(array, panel.n_subjects)
