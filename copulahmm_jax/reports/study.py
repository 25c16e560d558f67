"""What the sections of a report share: the fit, a typical subject and the units to speak in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from copulahmm_jax.analysis.curves import Observed
from copulahmm_jax.analysis.uncertainty import point_estimates
from copulahmm_jax.data.panel import TIME
from copulahmm_jax.engine.membership import class_probabilities
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.model.classes import CLASS, LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import has_random_effects, regressions_of
from copulahmm_jax.plot.durations import VISITS, Unit
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.plot.variables import level_text
from copulahmm_jax.reports.blocks import Cell, Record, listed, state_cells

if TYPE_CHECKING:
    import pandas as pd

# Horizons are shares of the follow-up that a quarter of the subjects exceed.
_LONG_FOLLOW_UP, _HORIZONS = 0.75, (0.25, 0.6)


class Version(NamedTuple):
    """One part of a model, as one latent class has it or as all subjects do."""

    model: HMM
    """A model without classes that has this version of the part."""
    path: str
    """How the names of its parameters begin."""
    number: int | None = None

    @property
    def where(self) -> str:
        """The words to add to a caption."""
        return "" if self.number is None else f" in {CLASS} {self.number}"


@dataclass(frozen=True, eq=False)
class Study:
    """A fit beside its data, and the choices of how to present it."""

    fit: Fit
    fitted: Fitted
    labels: Mapping[str, str]
    intervals: Method | None

    @property
    def model(self) -> HMM:
        return self.fit.model

    def named(self, column: str) -> str:
        return self.labels.get(column, column)

    def quoted(self, state: int) -> str:
        """Return a state's name as it stands in a sentence, where an endpoint's needs quotes."""
        name = self.states[state].text
        return name if state < self.model.n_states else f"“{name}”"

    @cached_property
    def states(self) -> list[Cell]:
        """A cell for each state and endpoint."""
        return state_cells(self.model, self.labels)

    @cached_property
    def class_probabilities(self) -> Float[np.ndarray, "subjects classes"]:
        """Each subject's probability of each latent class, given its data."""
        return np.asarray(class_probabilities(self.model, self.fitted.data), float)

    def versions(self, part: str) -> list[Version]:
        """Return the "initial", "transitions" or "emission" of each class, or the only one."""
        if not (isinstance(self.model, LatentClasses) and part in self.model.varying):
            return [Version(self.model.template, part)]
        return [Version(one, f"{part}[{n}]", n) for n, one in enumerate(self.model.classes)]

    @cached_property
    def parameters(self) -> tuple["pd.DataFrame", str]:
        """The table of `Fit.parameters`, or the estimates alone and any reason for that."""
        if self.intervals is None:
            return point_estimates(self.fit), ""
        try:
            return self.fit.parameters(self.intervals), ""
        except ModelError as error:
            return point_estimates(self.fit), str(error)

    @property
    def method(self) -> Method | None:
        """How intervals are found, or None if there are none."""
        return self.intervals if "std_error" in self.parameters[0] else None

    def estimate(self, function: Callable[[HMM], np.ndarray], low: Any, high: Any) -> list[Record]:
        """Return a row for each result of a function of the model, which lie in this range."""

        def flat(model: HMM) -> np.ndarray:
            return np.clip(np.ravel(function(model)), low, high)

        if self.method is None:
            return [{"estimate": value} for value in flat(self.model)]
        return [*self.fit.estimate(flat, self.method, bounds=(low, high)).to_dict("records")]

    @cached_property
    def observed(self) -> Observed:
        return Observed(self.fit, None)

    @cached_property
    def typical(self) -> dict[str, Any]:
        """Each covariate's commonest level or rounded median and, under cuts, the usual start."""
        typical = {}
        for column in self.model.predictors:
            if not any(column in r.design.columns for r in regressions_of(self.model)):
                continue
            values, typical[column] = self.observed.values(column), self.observed.typical(column)
            if values.dtype != object and values.std() > 0:
                rounded = round(typical[column], 1 - int(np.floor(np.log10(values.std()))))
                # A formula may take the logarithm of a skewed column, which must not round to 0.
                is_near = abs(rounded - typical[column]) <= 0.02 * abs(typical[column])
                is_free = is_near and (values % 1).any()
                typical[column] = rounded if is_free else float(f"{typical[column]:.6g}")
        if self.model.template.transitions.cuts:
            panel = self.fitted.panel
            typical[TIME] = float(np.quantile(panel.time[panel.starts], 0.5, method="lower"))
        return typical

    def for_whom(self, part: object, what: str = "These") -> str:
        """Return a sentence on the subject that a part's numbers are for, if subjects differ."""
        regressions = regressions_of(part)
        read = {column for regression in regressions for column in regression.design.columns}
        facts = [
            f"{self.named(column)} = {level_text(value)}"
            for column, value in self.typical.items()
            if column in read and column != TIME
        ]
        if TIME in read:
            (start,) = self.fitted.panel.write_times(np.array([self.typical[TIME]]))
            facts.append(f"a start at {level_text(start)}")
        has_effects = has_random_effects(part)
        facts += ["random effects of 0"] * has_effects
        sentence = f"{what} are for a typical subject, with {listed(facts, 20)}." * bool(facts)
        return sentence + " They are not averages over the population." * has_effects

    @cached_property
    def step(self) -> Unit:
        """What the chain counts: the panel's time, or visits."""
        return self.fitted.unit(self.labels) if self.model.template.transitions.is_timed else VISITS

    def horizons(self, follow_up: np.ndarray, unit: Unit) -> list[float]:
        """Return a short and a long round horizon that suit these lengths of follow-up."""
        if not (follow_up > 0).any():
            return []
        long = float(np.quantile(follow_up[follow_up > 0], _LONG_FOLLOW_UP))
        lengths = [unit.rounded(share * long) for share in _HORIZONS]
        return sorted({max(length, 1) if unit == VISITS else length for length in lengths})
