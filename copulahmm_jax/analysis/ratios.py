"""The coefficients of `linear`, as hazard ratios and odds ratios."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.analysis.entries import ODDS_RATIO, Place, Regressed, places_of, regressed_in
from copulahmm_jax.analysis.posterior import Estimated
from copulahmm_jax.analysis.summaries import POSITIVE, model_of, with_intervals
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Method
from copulahmm_jax.model.classes import CLASS
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.regression import AbstractRegression, regressions_of, structure

if TYPE_CHECKING:
    import pandas as pd

Per = Mapping[str, float] | None
INSTEAD = "A parameter's .coefficients can be traced."


class Contrast(NamedTuple):
    """One entry of a term's coefficients, less that of the reference outcome if there is one."""

    source: Regressed
    term: str
    weights: Mapping[str, float]
    """The coefficients that it adds up: the term's own, or all those of a penalised spline."""
    place: Place
    reference: Place | None

    @property
    def labels(self) -> dict[str, str]:
        labels = self.source.labels(self.place, self.reference)
        return {"parameter": self.source.name, "term": self.term} | labels


def hazard_ratios(
    fit: Estimated | HMM, *, per: Per = None, method: Method = "auto", level: float = 0.95
) -> "pd.DataFrame":
    """Return, for each `term` and each move `from` a state `to` another, the factor on its rate.

    A ratio is for one unit of its term, or for as many as `per` says: `per={"age": 10}`. That of
    `s(x)` compares the quartiles of `x`. A `Fit` gives intervals. A chain that moves in steps has
    no rates, and is refused: use `odds_ratios`.
    """
    model = model_of(fit)
    check_not_traced("hazard_ratios", model, per, instead=INSTEAD)
    if model.template.transitions.has_state_axes and not model.template.transitions.is_timed:
        raise ModelError(
            "This chain moves in steps, so it has no hazards. Use odds_ratios() for the odds of "
            "each move at a step. Those say nothing of time: where a drug makes steps rarer, each "
            "step holds more deaths. For hazard ratios, fit ContinuousTime(formula=...)."
        )
    return move_ratios(fit, per=per, method=method, level=level)


def move_ratios(
    fit: Estimated | HMM, *, per: Per = None, method: Method = "auto", level: float = 0.95
) -> "pd.DataFrame":
    """Return the table of `hazard_ratios` or, in steps, of the odds of each move `against` one."""
    model = model_of(fit)
    if regressions_of(model.template.transitions) and not model.template.transitions.has_state_axes:
        raise ModelError(
            "The parameters of your own chain are not moves, so they have no hazard ratios. Use "
            "odds_ratios() for its probabilities, or effects()."
        )
    contrasts = [contrast for contrast in contrasts_of(model) if contrast.source.is_chain]
    if not contrasts:
        raise ModelError(
            'Hazard ratios need a formula on the chain, as in ContinuousTime(formula="age + sex"). '
            "Effects that are fixed at 0 have none. For a network, use effect_curve()."
        )
    columns = {"term": "term", "state": "from", "outcome": "to"}
    columns |= {} if model.template.transitions.is_timed else {"against": "against"}
    labels = [{new: c.labels[old] for old, new in columns.items()} for c in contrasts]
    if contrasts[0].source.in_class is not None:
        pairs = zip(contrasts, labels, strict=True)
        labels = [{CLASS: c.source.in_class} | row for c, row in pairs]
    return _ratios(fit, contrasts, labels, per, method, level)


def odds_ratios(
    fit: Estimated | HMM, *, per: Per = None, method: Method = "auto", level: float = 0.95
) -> "pd.DataFrame":
    """Return, for every probability with a formula, each term's factor on each outcome's odds.

    It covers the initial distribution, a transition matrix, gates and margins. The columns are
    `parameter`, `term`, `state`, `outcome`, `against` and the estimate. Options are those of
    `hazard_ratios`.
    """
    model = model_of(fit)
    check_not_traced("odds_ratios", model, per, instead=INSTEAD)
    contrasts = [contrast for contrast in contrasts_of(model) if contrast.source.kind == ODDS_RATIO]
    if not contrasts:
        raise ModelError(
            'No probability of this model has a formula. Give one: Transitions(formula="age").'
            " Effects that are fixed at 0 have no odds ratio. For the rates of ContinuousTime, use "
            "hazard_ratios()."
        )
    return _ratios(fit, contrasts, [c.labels for c in contrasts], per, method, level)


def contrasts_of(model: HMM) -> Iterator[Contrast]:
    """Yield a contrast for each term and each entry on which its effect is not fixed at 0."""
    for source in regressed_in(model):
        if not isinstance(regression := source.regression, Linear):
            continue
        zeros = structure(regression.layout)
        is_shown = (
            model.state_map.first_of_moves(zeros.is_free) if source.is_chain else zeros.is_free
        )
        for term, weights in _terms(regression).items():
            slope = regression.slopes[next(iter(weights))]
            for place in places_of(is_shown):
                # Tied slopes have a reference of their own, and pinned ones have none.
                tied = slope.layout.references[place[:-1]]
                against = np.flatnonzero(tied if tied.any() else zeros.references[place[:-1]])
                reference = (*place[:-1], int(against[0])) if against.size else None
                is_zero = all(slope.layout.pattern[p] == 0 for p in (place, reference or place))
                if place != reference and not is_zero:
                    yield Contrast(source, term, weights, place, reference)


def _terms(regression: Linear) -> dict[str, dict[str, float]]:
    """Return the weights of each term, where a penalised spline is one: between its quartiles."""
    splines = {name: smooth for smooth in regression.design.smooths for name in smooth.names}
    terms = {}
    for name in regression.slopes:
        if (smooth := splines.get(name)) is None:
            terms[name] = {name: 1.0}
        elif name == smooth.names[0]:
            low, high = ends = np.array(smooth.basis.quartiles)
            change = np.diff(np.asarray(smooth.basis(ends)), axis=0)[0].tolist()
            label = f"{smooth.label}, {high:.15g} against {low:.15g}"
            terms[label] = dict(zip(smooth.names, change, strict=True))
    return terms


@compiled
def _coefficients(regressions: list[AbstractRegression]) -> list[dict[str, Array] | None]:
    return [r.coefficients if isinstance(r, Linear) else None for r in regressions]


def evaluator(
    contrasts: Sequence[Contrast], per: Per
) -> Callable[[HMM], Float[np.ndarray, " contrasts"]]:
    """Return the function that gives a model's contrasts, each for `per` units of its term."""
    terms = list(dict.fromkeys(c.term for c in contrasts if c.term in c.weights))
    per = {} if per is None else per
    is_valid = isinstance(per, Mapping) and all(
        term in terms and isinstance(size, int | float | np.number) and np.isfinite(size)
        for term, size in per.items()
    )
    if not is_valid:
        raise ModelError(f"per must map terms among {terms} to numbers, but is {per!r:.80}.")

    def values(model: HMM) -> np.ndarray:
        coefficients, results = jax.device_get(_coefficients(regressions_of(model))), []
        for source, term, weights, place, reference in contrasts:
            by_name = coefficients[source.number]
            slopes = np.asarray(sum(weight * by_name[name] for name, weight in weights.items()))
            results.append(
                (slopes[place] - (slopes[reference] if reference else 0)) * per.get(term, 1)
            )
        return np.array(results, float)

    return values


def _ratios(
    source: Estimated | HMM,
    contrasts: list[Contrast],
    labels: Sequence[Mapping[str, object]],
    per: Per,
    method: Method,
    level: float,
) -> "pd.DataFrame":
    """Return each row's labels beside the exponential of its contrast."""
    import pandas as pd

    table, logs = pd.DataFrame(labels), evaluator(contrasts, per)

    def ratios(model: HMM) -> np.ndarray:
        return np.exp(logs(model))

    if isinstance(source, Estimated):
        return with_intervals(source, table, ratios, POSITIVE, method, level, are_effects=True)
    return table.assign(estimate=ratios(source))
