"""A model beside its data: what several figures need, each computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show_some
from copulahmm_jax.emissions.base import Visits
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.decoding import smoothed, viterbi
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.model.prepared import Data, Prepared, panel_of, prepare
from copulahmm_jax.model.simulation import _by_row
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.plot import style
from copulahmm_jax.plot.variables import Variable, variables_of

Mask = Bool[np.ndarray, " rows"]
Source: TypeAlias = "HMM | Fit | Fitted"

_DRAWS = 2**17
_MAX_DRAWN_CELLS = 2**24


class Draws(NamedTuple):
    """Rows drawn from the emission, as many in each state, each at the covariates of a visit."""

    table: Panel
    states: Int[np.ndarray, " draws"]
    visits: Int[np.ndarray, " draws"]


@dataclass(frozen=True, eq=False)
class Fitted:
    """Arrays by row are in the panel's order, by subject and time."""

    model: HMM
    data: Prepared

    @staticmethod
    def of(source: Source, data: Data | None) -> "Fitted":
        if isinstance(source, Fitted):
            return source
        model, data = model_of(source), data_of(source, data)
        return Fitted(model, prepare(model, data))

    @property
    def panel(self) -> Panel:
        return panel_of(self.data)

    @cached_property
    def probabilities(self) -> Float[np.ndarray, "rows states"]:
        return np.asarray(smoothed(self.model, self.data))[self.panel.order]

    @cached_property
    def path(self) -> Int[np.ndarray, " rows"]:
        return np.asarray(viterbi(self.model, self.data))[self.panel.order]

    @cached_property
    def weights(self) -> Float[np.ndarray, "rows hidden"]:
        """How much each row counts towards each state's emission."""
        panel = self.panel
        counted = panel.weight[panel.subject] * (1 if panel.given is None else ~panel.given)
        return self.probabilities[:, : self.model.n_states] * counted[:, None]

    @cached_property
    def endings(self) -> Int[np.ndarray, " subjects"]:
        """The endpoint flagged on each subject's last row, or -1."""
        panel, model = self.panel, self.model
        endings = np.full(panel.n_subjects, -1)
        for state, endpoint in enumerate(model.endpoints, model.n_states):
            endings[panel.flags(endpoint.column)[panel.starts + panel.lengths - 1] == 1] = state
        return endings

    @cached_property
    def variables(self) -> dict[str, Variable]:
        return variables_of(self.model.emission)

    def chosen(self, columns: Sequence[str] | str | None, most: int) -> list[Variable]:
        """These columns, or the first `most` of those that have values."""
        known = self.variables
        if columns is None:
            columns = [name for name in known if not self.panel.is_blank(name).all()][:most]
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not 0 < len(columns) <= style.MAX_PANELS or not set(columns) <= set(known):
            raise ModelError(
                f"Choose 1 to {style.MAX_PANELS} of the columns that the model's states emit "
                f"({show_some(known) or 'none'}), not {columns}."
            )
        return [known[name] for name in columns]

    @cached_property
    def draws(self) -> Draws:
        """Drawing serves every emission alike, whatever its gates, copulas and covariates."""
        panel, emission, n_states = self.panel, self.model.emission, self.model.n_states
        regressions, rng = regressions_of(emission), np.random.default_rng(0)
        row_size = len(emission.columns) ** (2 if regressions else 1)
        states = np.arange(np.clip(_MAX_DRAWN_CELLS // row_size, 2**10, _DRAWS)) % n_states
        rows = np.empty_like(states)
        for state, weights in enumerate(self.weights.T):
            edges = np.cumsum(weights if weights.any() else self.weights.sum(1))
            ranks = np.sort(rng.random((states == state).sum()))
            rows[states == state] = np.searchsorted(edges, ranks * edges[-1], "right")
        own, firsts = states, panel.starts[panel.subject[rows]]
        if regressions:
            terms = [each.design.matrix(panel, np.unique(rows))[rows] for each in regressions]
            emission, own = _by_row(emission, states, terms), np.arange(len(states))
        drawn = emission.draw(
            rng, Visits(own, rows - firsts, panel.time[rows] - panel.time[firsts])
        )
        return Draws(Panel.from_frame({name: drawn[name] for name in self.variables}), states, rows)

    def draws_like(self, rows: Mask) -> Bool[np.ndarray, " draws"]:
        """The draws that stand for these rows. Only covariates tell one row from another."""
        return rows[self.draws.visits] | (not regressions_of(self.model.emission))

    @cached_property
    def times(self) -> tuple[Float[np.ndarray, " rows"], str]:
        """The time since each subject's first row, and what to call it."""
        panel, clock = self.panel, self.model.clock
        if panel.time_column is not None:
            time, name = panel.time, panel.time_column
        elif clock:
            time, name = np.nansum([panel.numbers(c) for c in clock], 0).cumsum(), " + ".join(clock)
        else:
            return panel.time, "Visit, counted from 0"
        return time - time[panel.starts][panel.subject], f"Time since the first visit ({name})"


def model_of(source: Source) -> HMM:
    model = source.model if isinstance(source, Fit | Fitted) else source
    check_complete(model)
    return model


def data_of(source: Source, data: Data | None) -> Data:
    if data is None and isinstance(source, Fit | Fitted):
        data = source.data
    if data is None:
        raise DataError(
            "This needs data, which a model or a fit loaded from a file does not hold. Pass a "
            "Panel as `data`."
        )
    return data
