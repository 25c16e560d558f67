"""A model beside its data: what several figures need, each computed once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.analysis import summaries
from copulahmm_jax.analysis.prevalence import Cohort
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show_some
from copulahmm_jax.data.times import read_times, time_unit
from copulahmm_jax.emissions.base import AbstractEmission, Visits
from copulahmm_jax.emissions.gated import Gated
from copulahmm_jax.engine.decoding import posteriors, smoothed, viterbi
from copulahmm_jax.engine.prepared import (
    Data,
    Prepared,
    check_one_host,
    for_prediction,
    panel_of,
)
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.model.at_covariates import emission_by_row
from copulahmm_jax.model.covariates import with_designs
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import holds_visit
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.plot import style
from copulahmm_jax.plot.durations import Unit, unit_of
from copulahmm_jax.plot.variables import Variable, variables_of

Mask = Bool[np.ndarray, " rows"]
Source: TypeAlias = "HMM | Fit | Fitted"

# A quantile can be slow, so only many rows, whose histogram is smooth, get the most draws.
_DRAWS_PER_STATE, _MIN_DRAWS, _MAX_DRAWS, _MANY_ROWS = 2**13, 2**15, 2**17, 20_000
_MAX_DRAWN_CELLS = 2**22


class Draws(NamedTuple):
    """Rows drawn from the emission, equally many in each state, each at a visit's covariates."""

    table: Panel
    states: Int[np.ndarray, " draws"]
    is_kept: Bool[np.ndarray, " draws"]

    def of(self, variable: Variable) -> Float[np.ndarray, " draws"]:
        """Return a column's draws, with NaN for one not kept or whose branch lacks the column."""
        if variable.name not in self.table.columns:
            return np.full(len(self.states), np.nan)
        return np.where(self.is_kept, variable.read(self.table), np.nan)


@dataclass(frozen=True, eq=False)
class Fitted:
    """A model with its data. Arrays by row are in the panel's order, by subject and time."""

    model: HMM
    data: Prepared
    fit: Fit | None = None
    """The fit whose standard errors give the bands, if there is one."""
    method: Method = "auto"
    """How the bands are found, as in `Fit.parameters`."""
    tables: dict[Hashable, Any] = field(default_factory=dict)
    """A cache of the results that two figures share."""

    def __post_init__(self) -> None:
        check_one_host(self.data, "A figure or a report")

    @staticmethod
    def of(source: Source, data: Data | None) -> "Fitted":
        """Return the model of `source` beside `data`, or beside a fit's own data."""
        if isinstance(source, Fitted):
            return source
        model, fit = model_of(source), source if isinstance(source, Fit) else None
        model, data = for_prediction(model, data_of(source, data))
        return Fitted(with_designs(model, data.designs), data, fit)

    @property
    def panel(self) -> Panel:
        return panel_of(self.data)

    @cached_property
    def probabilities(self) -> Float[np.ndarray, "rows states"]:
        """The smoothed probability of each state on each row."""
        return np.asarray(smoothed(self.model, self.data), float)[self.panel.order]

    @cached_property
    def path(self) -> Int[np.ndarray, " rows"]:
        """The state of each row on the Viterbi path."""
        return np.asarray(viterbi(self.model, self.data))[self.panel.order]

    @cached_property
    def weights(self) -> Float[np.ndarray, "rows hidden"]:
        """How much each row counts towards each state's emission."""
        panel = self.panel
        counted = panel.weight[panel.subject] * (1 if panel.given is None else ~panel.given)
        states = self.probabilities
        if self.data.objective.has_unfinished_rows:
            states = np.asarray(posteriors(self.model, self.data), float)[panel.order]
        return states[:, : self.model.n_states] * counted[:, None]

    @cached_property
    def is_visit(self) -> Mask:
        """Where a row is a visit: in a hidden state, and not just the close of follow-up."""
        is_bare = self.panel.is_closing & ~holds_visit(self.model, self.panel)
        return (self.path < self.model.n_states) & ~is_bare

    @cached_property
    def cohort(self) -> Cohort:
        return Cohort(self.model, self.data)

    @cached_property
    def endings(self) -> Int[np.ndarray, " subjects"]:
        """The endpoint flagged on each subject's last row, or -1."""
        panel, model = self.panel, self.model
        endings = np.full(panel.n_subjects, -1)
        for state, endpoint in enumerate(model.endpoints, model.n_states):
            endings[panel.flags(endpoint.column)[panel.lasts] == 1] = state
        return endings

    @cached_property
    def variables(self) -> dict[str, Variable]:
        return variables_of(self.model.template.emission)

    @cached_property
    def measured(self) -> list[Variable]:
        """The variables that have a value on some scored visit."""
        is_scored, variables = self.weights.any(1), self.variables.values()
        return [v for v in variables if (is_scored & ~self.panel.is_blank(v.name)).any()]

    def chosen(self, columns: Sequence[str] | str | None, most: int) -> list[Variable]:
        """Return the variables of these columns, or the first `most` that have values."""
        known = self.variables
        if columns is None:
            columns = [variable.name for variable in self.measured[:most]]
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not 0 < len(columns) <= style.MAX_PANELS or not set(columns) <= set(known):
            raise ModelError(
                f"Choose 1 to {style.MAX_PANELS} of the columns that the model's states emit "
                f"({show_some(known) or 'none'}), not {columns}."
            )
        return [known[name] for name in columns]

    def draws(self, rows: Mask, by: str | None = None) -> Draws:
        """Draw from the model at visits like these `rows`, which share one level of `by`.

        Drawing serves every emission alike, whatever its gates, copulas and covariates.
        """
        emission = self.emission
        if by not in self.variables:
            # Only covariates tell one row from another.
            return self._draw(emission, rows) if regressions_of(emission) else self._plain_draws
        variable = self.variables[str(by)]
        level = variable.read(self.panel)[rows.argmax()]

        def branch(node: object) -> object:
            if isinstance(node, Gated) and node.column == by:
                return [*node.branches.values()][int(level)]
            return node

        # A rare branch would get few of the whole emission's draws.
        emission = jax.tree.map(branch, emission, is_leaf=lambda node: isinstance(node, Gated))
        if by not in emission.value_columns:
            return self._draw(emission, rows)
        # Each draw has its own level of `by`, so draw at all visits and keep those that match.
        draws = self.draws(np.ones_like(rows))
        return draws._replace(is_kept=draws.of(variable) == level)

    @cached_property
    def _plain_draws(self) -> Draws:
        return self._draw(self.emission, np.ones(self.panel.n_rows, bool))

    @property
    def has_one_emission(self) -> bool:
        """Whether each state has one distribution, whatever the subject's class."""
        return not isinstance(self.model.emission, tuple)

    @property
    def emission(self) -> AbstractEmission:
        """The emission of all subjects."""
        if not self.has_one_emission:
            raise ModelError(
                "Each latent class has its own emission, so there is no one to draw. Pass one of "
                "`model.classes`, with the subjects for whom class_probabilities() favours it."
            )
        return self.model.emission

    def _draw(self, emission: AbstractEmission, like: Mask) -> Draws:
        """Draw from an emission, at visits resampled from `like` by their weight in each state."""
        panel, n_states = self.panel, self.model.n_states
        regressions, rng = regressions_of(emission), np.random.default_rng(0)
        row_size = max(len(emission.columns), 1) ** (2 if regressions else 1)
        count = np.clip(_DRAWS_PER_STATE * n_states, _MIN_DRAWS, _MAX_DRAWS)
        count = _MAX_DRAWS if panel.n_rows > _MANY_ROWS else count
        states = np.arange(np.clip(_MAX_DRAWN_CELLS // row_size, 2**12, count)) % n_states
        rows, weights = np.empty_like(states), self.weights * like[:, None]
        for state, in_state in enumerate(weights.T):
            edges = np.cumsum(in_state if in_state.any() else weights.sum(1))
            ranks = np.sort(rng.random((states == state).sum()))
            rows[states == state] = np.searchsorted(edges, ranks * edges[-1], "right")
        index, firsts = states, panel.starts[panel.subject[rows]]
        if regressions:
            # Each visit draws its own random effects, so the draws are of the population.
            terms = [
                np.hstack(
                    [
                        r.design.matrix(panel, np.unique(rows))[rows],
                        rng.normal(size=(len(rows), r.n_effects)),
                    ]
                )
                for r in regressions
            ]
            emission, index = emission_by_row(emission, states, terms), np.arange(len(states))
        visits = Visits(index, rows - firsts, panel.time[rows] - panel.time[firsts])
        drawn = {k: v for k, v in emission.draw(rng, visits).items() if isinstance(k, str)}
        return Draws(Panel.from_frame(drawn), states, np.ones(len(states), bool))

    @cached_property
    def clock(self) -> Float[np.ndarray, " rows"]:
        """The running total of the columns of the model's `clock`."""
        return np.nansum([self.panel.numbers(column) for column in self.model.clock], 0).cumsum()

    def unit(self, labels: style.Labels = None) -> Unit:
        """Return the unit of the panel's time."""
        column = self.panel.time_column
        if column is not None and time_unit(self.panel.time_cells) == "days":
            return Unit("days")
        return unit_of(self.model, column, labels)

    @cached_property
    def times(self) -> tuple[Float[np.ndarray, " rows"], str]:
        """The time since each subject's first row, and what to call it."""
        panel = self.panel
        if panel.time_column is not None:
            are_dates = read_times(panel.cells(panel.time_column, np.arange(1))).are_dates
            time, name = panel.time, "days" if are_dates else panel.time_column
        elif self.model.clock:
            time, name = self.clock, " + ".join(self.model.clock)
        else:
            return panel.time, "Visit, counted from 0"
        unit = f" ({name})" * (name.lower() != "time")
        return time - time[panel.starts][panel.subject], f"Time since the first visit{unit}"


def model_of(source: Source) -> HMM:
    """Return the model of a fit, or the model itself."""
    return source.model if isinstance(source, Fitted) else summaries.model_of(source)


def data_of(source: Source, data: Data | None) -> Data:
    """Return `data`, or by default the data that the fit holds."""
    if data is None and isinstance(source, Fit | Fitted):
        data = source.data
    if data is None:
        raise DataError(
            "This needs data, which a model or a fit loaded from a file does not hold. Pass a "
            "Panel as `data`."
        )
    return data
