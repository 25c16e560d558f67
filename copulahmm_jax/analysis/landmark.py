"""All that a forecast takes from the past: each subject's state and covariates on the last row."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from copulahmm_jax.analysis.passage import Dynamics, Probabilities
from copulahmm_jax.analysis.summaries import checked_values
from copulahmm_jax.data.column import Column
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import Places, show
from copulahmm_jax.data.table import copy_to_array
from copulahmm_jax.errors import DataError
from copulahmm_jax.margins import Censored
from copulahmm_jax.model.covariates import terms_on
from copulahmm_jax.model.decoding import filtered, smoothed
from copulahmm_jax.model.fates import read_fates
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.laws import Terms, distinct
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
    laws: Pairs, leaving: Bool[np.ndarray, "rows states"]
) -> tuple[Pairs, Probabilities]:
    """Steps that are known to lead into `leaving`, and the chance of that from each state."""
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
    """`now` holds each subject's state probabilities, and `laws` its place among `dynamics`."""

    def __init__(self, model: HMM, data: Prepared, covariates: Any):
        self.model, self.data, self.panel = model, data, data.source.panel
        panel = self.panel
        self.last = panel.lasts
        self._values = _by_subject(model, data, covariates)
        # On a last row, smoothing adds nothing to filtering but the row's own flags.
        self.now: Probabilities = np.asarray(smoothed(model, data), float)[panel.order[self.last]]
        self.leaving = leaving_on(model, panel, self.last)
        self.now = np.where(self.leaving[:, :1], self.now, self.leaving)
        terms, self.laws = distinct(self.terms(model.transitions), panel.n_subjects)
        self.dynamics = Dynamics.of(model, terms)

    def terms(self, part: Any) -> Terms:
        """Each subject's terms from now on, for each regression of a part."""
        return [each.design.of_cells(self._cells, len(self.last)) for each in regressions_of(part)]

    def _cells(self, name: str) -> Column:
        panel = self.panel
        if name in self._values:
            return _Passed(name, self._values[name], None, Places(self.last, None))
        filled = np.where(panel.is_blank(name), -1, np.arange(panel.n_rows))
        return panel.cells(
            name, np.maximum(np.maximum.reduceat(filled, panel.starts), panel.starts)
        )

    def pairs(self, subjects: np.ndarray) -> Pairs:
        """The joint law of the present state and the next, given how the last visit ended."""
        laws = restricted(self.dynamics.laws[self.laws[subjects]], self.leaving[subjects])[0]
        return self.now[subjects, :, None] * laws

    def alive_at(self, time: Any) -> None:
        """Move on to a time on the panel's scale, by which no further endpoint was reached."""
        panel, hidden = self.panel, self.model.n_states
        waited = panel.read_time(time, "since") - panel.time[self.last]
        if (waited < 0).any():
            problem = "this row comes after `since`. Pass data.until(since), or a later time."
            raise panel.error(self.last[waited < 0], panel.time_column, problem)
        alive = np.flatnonzero(self.now[:, :hidden].any(1))
        moved = self.dynamics.advance(self.now[alive], self.laws[alive], waited[alive])
        moved[:, hidden:] = 0
        if not (possible := moved.any(1)).all():
            problem = "under the model nobody survives from here to `since`. Check its units."
            raise panel.error(self.last[alive[~possible]], panel.time_column, problem)
        self.now[alive] = moved / moved.sum(1, keepdims=True)

    def open_step(self) -> tuple[str, Float[np.ndarray, " subjects"]]:
        """The clock's column that follow-up ends in, and its bound where it does; else NaN."""
        panel, clock = self.panel, self.model.clock

        def is_censored(node: Any) -> bool:
            return isinstance(node, Censored)

        flags = {
            column: margin.right_flag
            for emission in self.model.emissions()
            for joint in jax.tree.leaves(emission, lambda node: hasattr(node, "margins"))
            for column, wrapped in getattr(joint, "margins", {}).items()
            for margin in jax.tree.leaves(wrapped, is_censored)
            if column in clock and is_censored(margin) and margin.right_flag
        }
        bounds = {
            column: np.where(panel.flags(flag) == 1, panel.numbers(column), np.nan)[self.last]
            for column, flag in flags.items()
        }
        bounds = {column: each for column, each in bounds.items() if not np.isnan(each).all()}
        if len(bounds) > 1:
            raise DataError(
                f"Follow-up ends inside several of the clock's columns, {list(bounds)}, and a "
                "forecast by time can resume only one. Forecast those subjects separately."
            )
        return next(iter(bounds.items()), (clock[0], np.full(len(self.last), np.nan)))

    def open_pairs(self, subjects: np.ndarray) -> Pairs:
        """The joint law of the states of the last finished row and the open one."""
        model, panel, now = self.model, self.panel, self.now[subjects]
        pairs = now[:, None] * np.eye(now.shape[1])
        if (is_later := panel.lengths[subjects] > 1).any():
            rows = self.last[subjects[is_later]] - 1
            before = np.asarray(filtered(model, self.data), float)[panel.order[rows]]
            joint = (
                before[..., None]
                * Dynamics.of(model, terms_on(model.transitions, panel, rows)).laws
            )
            joint[:, model.n_states :] = 0
            totals = joint.sum(1, keepdims=True)
            pairs[is_later] = joint / np.where(totals > 0, totals, 1) * now[is_later, None]
        return pairs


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
