"""The lines of code that answer a fault in the residuals, for the user's column and family."""

import json
from typing import NamedTuple

from copulahmm_jax import margins
from copulahmm_jax.data.lags import Lag, deepest
from copulahmm_jax.emissions import Gated, MultivariateNormal
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.part import Part
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.reports.naming import places

Remedies = list[tuple[str, str]]
_INTERCEPT = "(1 | id)"
# Each family's location, and the form in which an earlier value is on that parameter's scale.
_LOCATIONS: dict[type, tuple[str, str]] = {
    margins.Normal: ("loc", "{}"),
    margins.StudentT: ("loc", "{}"),
    margins.LogNormal: ("loc", "log({})"),
    margins.Exponential: ("rate", "log({})"),
    margins.Gamma: ("rate", "log({})"),
    margins.Weibull: ("scale", "log({})"),
    margins.Beta: ("concentration1", "{}"),
    margins.Bernoulli: ("probs", "{}"),
    margins.Poisson: ("rate", "log({})"),
    margins.NegativeBinomial: ("mean", "log({})"),
    margins.Categorical: ("probs", "C({})"),
    margins.Ordinal: ("loc", "C({})"),
    MultivariateNormal: ("loc", "{}"),
    Gated: ("probs", "C({})"),
}


class _Location(NamedTuple):
    """The parameter that moves a column's values up and down."""

    part: Part
    field: str
    form: str

    @staticmethod
    def of(fitted: Fitted, column: str) -> "_Location | None":
        """Return the column's location, or None if its family has none that is known."""
        for place in places(fitted.model, {}).values():
            part, known = place.part, _LOCATIONS.get(type(place.part))
            owners = [part.column] if isinstance(part, Gated) else [place.column]
            owners = part.columns if isinstance(part, MultivariateNormal) else owners
            if known and known[0] == place.field and column in owners:
                return _Location(part, *known)
        return None

    @property
    def formula(self) -> str:
        stored = self.part.stored(self.field)
        return (
            stored.formula if isinstance(stored, Linear) and isinstance(stored.formula, str) else ""
        )

    def line(self, term: str, options: str = "") -> str:
        """Return the part's constructor, with the term added to any formula that it has."""
        formula = _quoted(" + ".join(filter(None, [self.formula, term])))
        if isinstance(stored := self.part.stored(self.field), Linear):
            # Without its ties, the line would be another model than the one that was fitted.
            slopes = [slope.layout.ties for slope in stored.slopes.values()]
            options += ", coefficients=ch.shared()" * (bool(slopes) and all(slopes))
            options += ", random=ch.shared()" * bool(
                stored.random and stored.random.scale.layout.ties
            )
        first = ""
        if isinstance(self.part, Gated):
            first = f"{_quoted(self.part.column)}, branches, "
        elif isinstance(self.part, MultivariateNormal):
            first = f"{_quoted(self.part.columns)}, {_quoted(self.part.structure)}, "
        return f"ch.{type(self.part).__name__}({first}{self.field}=ch.linear({formula}{options}))"


def for_levels(fitted: Fitted, column: str) -> Remedies:
    """Return the ways to let subjects differ in this column."""
    if isinstance(model := fitted.model, LatentClasses):
        count, varying = model.n_classes + model.has_own_emissions, {*model.varying, "emission"}
        words = "Add a class:" if model.has_own_emissions else "Give each class its own emission:"
        return [(words, f"ch.LatentClasses(model, {count}, varying={_quoted(sorted(varying))})")]
    location, remedies = _Location.of(fitted, column), []
    # Probabilities of several levels have no one direction in which a subject could lie.
    has_direction = location and not isinstance(location.part, Gated | margins.Categorical)
    if location and has_direction and "|" not in location.formula:
        words = f"Give each subject its own level of {column}, keeping any other arguments:"
        remedies.append((words, location.line(_INTERCEPT, ", random=ch.shared()")))
    # With one state, classes that share the emission would all be the same.
    varying = ', varying="emission"' * (fitted.model.n_states == 1)
    words = f"{'Or sort' if remedies else 'Sort'} the subjects into classes:"
    return [*remedies, (words, f"ch.LatentClasses(model, 2{varying})")]


def for_memory(fitted: Fitted, column: str) -> Remedies:
    """Return the way to let this column depend on its earlier values."""
    own = [lag for lag in fitted.model.lags if lag.source == column]
    lag, location = Lag(column, deepest(own) + 1).name, _Location.of(fitted, column)
    words = f"Let {column} depend on its earlier value, keeping any other arguments"
    if (fitted.panel.is_blank(column) & fitted.is_visit).any():
        words += (
            ". A lag cannot be blank, so carry values forward or leave out the visits that lack one"
        )
    if location is None:
        return [(f"{words}. In place of its location, write:", f"ch.linear({_quoted(lag)})")]
    form = location.form
    if form == "log({})" and (fitted.panel.numbers(column) <= 0).any():
        form = "log1p({})"
    return [(f"{words}:", location.line(form.format(lag)))]


def _quoted(value: object) -> str:
    """Return text, or a list of texts, as Python reads it."""
    return json.dumps(value, ensure_ascii=False)
