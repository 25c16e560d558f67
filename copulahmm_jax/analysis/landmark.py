"""All that a forecast takes from the past: each subject's state and covariates on the last row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from copulahmm_jax.analysis.passage import Dynamics, Probabilities
from copulahmm_jax.analysis.summaries import checked_values
from copulahmm_jax.data.column import Column
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import Places, show
from copulahmm_jax.data.table import copy_to_array
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.covariates import terms_on
from copulahmm_jax.model.decoding import filtered, posteriors
from copulahmm_jax.model.fates import read_fates
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.laws import Terms, distinct
from copulahmm_jax.model.open_gaps import open_cells
from copulahmm_jax.model.prepared import Prepared
from copulahmm_jax.parameters.regression import regressions_of

Pairs = Float[np.ndarray, "subjects states states"]


def leaving_on(model: HMM, panel: Panel, rows: np.ndarray) -> Bool[np.ndarray, "rows states"]:
    """The states that these visits may lead to, according to their `after_visit` flags."""
    fates = read_fates(model, panel)
    if fates.leaving is None or fates.exits is None:
        return np.ones((len(rows), len(model.state_names)), bool)
    return fates.leaving[fates.exits[rows]]


def restricted(
    laws: Pairs, leaving: Shaped[np.ndarray, "rows states"]
) -> tuple[Pairs, Probabilities]:
    """Return steps given a likelihood, `leaving`, of where they lead, and its mean by state."""
    laws = laws * leaving[:, None]
    chances = laws.sum(2, keepdims=True)
    stays = np.broadcast_to(np.eye(laws.shape[-1]), laws.shape).copy()
    return np.divide(laws, chances, out=stays, where=chances > 0), chances[..., 0]


class _Passed(Column):
    """Values from the `covariates` argument. Their faults are not the table's."""

    def error(self, rows: np.ndarray, problem: str) -> DataError:
        value = show(self.values[np.min(rows)])
        fault = problem.rsplit(". ", 1)[0].rstrip(".")  # The way out is about a table's cell.
        return DataError(f"The value given for the covariate {self.name!r} ({value}): {fault}.")


class Landmark:
    """`now` holds each subject's state probabilities, and `laws` its place among `dynamics`.

    `leaving` is the likelihood of each next state, from how the last visit ended or from a gap
    that is still open.
    """

    def __init__(self, model: HMM, data: Prepared, covariates: Any):
        self.model, self.data, self.panel = model, data, data.source.panel
        panel = self.panel
        self.last = panel.lasts
        self._values = _by_subject(model, data, covariates)
        # On a last row, smoothing adds nothing to filtering but the row's own flags.
        self._posteriors = np.asarray(posteriors(model, data), float)
        leaving = leaving_on(model, panel, self.last)
        now = self._posteriors[panel.order[self.last]]
        self.now: Probabilities = np.where(leaving[:, :1], now, leaving)
        self.leaving = leaving.astype(float)
        if (unfinished := read_fates(model, panel).unfinished) is not None:
            self.step_back(np.flatnonzero(unfinished[self.last]))
        terms, self.laws = distinct(self.terms(model.transitions), panel.n_subjects)
        self.dynamics = Dynamics.of(model, terms)

    def terms(self, part: Any) -> Terms:
        """Each subject's terms from now on, for each regression of a part."""
        return [each.design.of_cells(self._cells, len(self.last)) for each in regressions_of(part)]

    def _cells(self, name: str) -> Column:
        panel = self.panel
        if name in self._values:
            return _Passed(name, self._values[name], None, Places(self.last, None))
        return panel.cells(name, panel.last_filled(name))

    def step_back(self, subjects: np.ndarray) -> None:
        """Put these subjects in the state of the row before their last, whose step is not over."""
        model, panel, hidden = self.model, self.panel, self.model.n_states
        rows = self.last[subjects] - 1
        before = np.asarray(filtered(model, self.data), float)[panel.order[rows], :hidden]
        laws = Dynamics.of(model, terms_on(model.transitions, panel, rows)).laws[:, :hidden]
        predicted = (before[..., None] * laws).sum(1)
        following = self._posteriors[panel.order[rows + 1]]
        self.leaving[subjects] = following / np.where(predicted > 0, predicted, np.inf)
        self.now[subjects] = self._posteriors[panel.order[rows]]

    def pairs(self, subjects: np.ndarray) -> Pairs:
        """The joint law of the present state and the next, given how the last visit ended."""
        laws = restricted(self.dynamics.laws[self.laws[subjects]], self.leaving[subjects])[0]
        return self.now[subjects, :, None] * laws

    def alive_at(self, time: Any) -> None:
        """Move on to a time on the panel's scale, by which no further endpoint was reached.

        Of a subject whose follow-up closed before then, that is not known.
        """
        panel, hidden = self.panel, self.model.n_states
        waited = panel.read_time(time, "since") - panel.time[self.last]
        if (waited < 0).any():
            problem = "this row comes after `since`. Pass data.until(since), or a later time."
            raise panel.error(self.last[waited < 0], panel.time_column, problem)
        alive = np.flatnonzero(self.now[:, :hidden].any(1))
        moved = self.dynamics.advance(self.now[alive], self.laws[alive], waited[alive])
        moved[~panel.is_closing[self.last[alive]], hidden:] = 0
        if not (possible := moved.any(1)).all():
            problem = "under the model nobody survives from here to `since`. Check its units."
            raise panel.error(self.last[alive[~possible]], panel.time_column, problem)
        self.now[alive] = moved / moved.sum(1, keepdims=True)

    def open_step(self) -> tuple[str, Float[np.ndarray, " subjects"]]:
        """Return the clock's column that follow-up ends in, and its bound where it does, or NaN."""
        panel, clock = self.panel, self.model.clock
        bounds = {
            column: np.where(is_open, panel.numbers(column), np.nan)[self.last]
            for column, is_open in open_cells(self.model, panel).items()
            if column in clock and is_open.any()
        }
        if len(bounds) > 1:
            raise DataError(
                f"Follow-up ends inside several of the clock's columns, {list(bounds)}, and a "
                "forecast by time can resume only one. Forecast those subjects separately."
            )
        return next(iter(bounds.items()), (clock[0], np.full(len(self.last), np.nan)))


def _by_subject(model: HMM, data: Prepared, covariates: Any) -> dict[str, np.ndarray]:
    """The user's values for the future, with one for each subject."""
    import pandas as pd

    panel, found = data.source.panel, {}
    if isinstance(covariates, pd.DataFrame):
        has_ids = panel.id_column in covariates
        table = covariates.set_index(panel.id_column) if has_ids else covariates
        covariates = {name: table[name] for name in table}
    values: Mapping[str, Any] = checked_values(model, covariates)
    for name, given in values.items():
        if isinstance(given, pd.Series):
            if not (given.index.is_unique and pd.Index(panel.ids).isin(given.index).all()):
                raise DataError(f"covariates needs one row of {name!r} for each id of the data.")
            given = given.loc[panel.ids].to_numpy()
        array = copy_to_array(given)
        if array.shape not in ((), (panel.n_subjects,)):
            raise DataError(
                f"Give {name!r} one value, or one for each of the {panel.n_subjects:,} subjects in "
                f"the order of data.ids, not an array of shape {array.shape}."
            )
        array = array if array.dtype.kind in "biufmM" else array.astype(object)
        found[name] = np.broadcast_to(array, panel.n_subjects)
    return found
