"""The coefficients of `linear`, as hazard ratios and odds ratios."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from copulahmm_jax.analysis.summaries import POSITIVE, model_of, with_intervals
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import Simplex, UnitInterval
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.regression import (
    AbstractRegression,
    is_regression,
    regressions_of,
    structure,
)

if TYPE_CHECKING:
    import pandas as pd

Place = tuple[int, ...]
_INSTEAD = "A parameter's .coefficients can be traced."


class Contrast(NamedTuple):
    """One entry of a term's coefficients, less that of the reference outcome if there is one."""

    regression: int
    term: str
    place: Place
    reference: Place | None


def hazard_ratios(
    fit: Fit | HMM,
    *,
    per: Mapping[str, float] | None = None,
    method: Method = "delta",
    level: float = 0.95,
) -> "pd.DataFrame":
    """For each `term` and each move `from` a state `to` another, the factor on its hazard.

    A ratio is for one unit of its term, or for as many as `per` says: `per={"age": 10}`. A `Fit`
    gives intervals. A chain that moves in steps has no rates: its ratios are those of the odds of
    the move against the one in the column `against`, which is staying wherever that is allowed.
    """
    model = model_of(fit)
    check_not_traced("hazard_ratios", model, per, instead=_INSTEAD)
    names, first = model.state_names, len(regressions_of(model.stored_initial))
    regression = next(iter(regressions_of(model.transitions)), None)
    if regression is not None and not model.transitions.has_state_axes:
        raise ModelError(
            "The parameters of your own chain are not moves, so they have no hazard ratios. Use "
            "odds_ratios() for its probabilities, or fit.parameters()."
        )
    if not isinstance(regression, Linear):
        raise ModelError(
            'Hazard ratios need a formula on the chain, as in ContinuousTime(formula="age + sex"). '
            "For a network, compare transition_probabilities() at different covariates."
        )
    rows = [
        (c, {"term": c.term, "from": names[c.place[0]], "to": names[c.place[1]]})
        for c in _contrasts(first, regression)
    ]
    rows = [
        (c, row | {"against": names[c.reference[1]]} if c.reference else row) for c, row in rows
    ]
    return _table(fit, rows, per, method, level)


def odds_ratios(
    fit: Fit | HMM,
    *,
    per: Mapping[str, float] | None = None,
    method: Method = "delta",
    level: float = 0.95,
) -> "pd.DataFrame":
    """For every probability with a formula, each term's factor on the odds of each outcome.

    It covers the initial distribution, a transition matrix, gates and margins. The columns are
    `parameter`, `term`, `state`, `outcome`, `against` and the estimate. Options are those of
    `hazard_ratios`.
    """
    model, rows = model_of(fit), []
    check_not_traced("odds_ratios", model, per, instead=_INSTEAD)
    names = model.state_names
    nodes = jax.tree.leaves_with_path(model, is_leaf=is_regression)
    for number, (path, regression) in enumerate(pair for pair in nodes if is_regression(pair[1])):
        is_probability = isinstance(regression.layout.constraint, Simplex | UnitInterval)
        if not (is_probability and isinstance(regression, Linear)):
            continue
        parameter, (outcomes, states) = jax.tree_util.keystr(path)[1:], _labels(model, path)
        for contrast in _contrasts(number, regression):
            place, reference = contrast.place, contrast.reference
            row = {"parameter": parameter, "term": contrast.term}
            if not getattr(getattr(model, path[0].name), "has_state_axes", True):
                against = "no" if reference is None else str(list(reference))
                row |= {"state": "", "outcome": str(list(place) or "yes"), "against": against}
            elif reference is None:
                outcome = f"yes{list(place[1:]) or ''}"
                row |= {"state": states[place[0]], "outcome": outcome, "against": "no"}
            else:
                levels = outcomes or names
                row["state"] = states[place[0]] if place[1:] else ""
                row |= {"outcome": levels[place[-1]], "against": levels[reference[-1]]}
            rows.append((contrast, row))
    if not rows:
        raise ModelError(
            'No probability of this model has a formula. Give one: Transitions(formula="age").'
            " For the rates of ContinuousTime, use hazard_ratios()."
        )
    return _table(fit, rows, per, method, level)


def _labels(model: HMM, path: KeyPath) -> tuple[list[str], list[str]]:
    """Return any levels of the part that holds the parameter at `path`, and its states."""
    parts: list[PyTree] = [model]
    for key in path[:-1]:
        is_attribute = hasattr(key, "name")
        index = key.name if is_attribute else key.key if hasattr(key, "key") else key.idx
        parts.append((vars(parts[-1]) if is_attribute else parts[-1])[index])
    levels = getattr(parts[-1], "branches", None) or getattr(parts[-1], "levels", None) or ()
    states = [parts[2].column] if path[0].name == "endpoints" else model.state_names
    return list(map(str, levels)), states


def _contrasts(number: int, regression: Linear) -> Iterator[Contrast]:
    """Yield a contrast for each term and each entry of the parameter that a covariate can move."""
    zeros = structure(regression.layout)
    for term, slope in regression.slopes.items():
        for place in map(tuple, np.argwhere(zeros.is_free).tolist()):
            # Tied slopes have a reference of their own, and pinned ones have none.
            tied = slope.layout.references[place[:-1]]
            against = np.flatnonzero(tied if tied.any() else zeros.references[place[:-1]])
            reference = (*place[:-1], int(against[0])) if against.size else None
            if place != reference:
                yield Contrast(number, term, place, reference)


@compiled
def _coefficients(regressions: list[AbstractRegression]) -> list[dict[str, Array] | None]:
    return [r.coefficients if isinstance(r, Linear) else None for r in regressions]


def _table(
    source: Fit | HMM,
    rows: list[tuple[Contrast, dict[str, str]]],
    per: Mapping[str, float] | None,
    method: Method,
    level: float,
) -> "pd.DataFrame":
    """Return each row's labels beside the exponential of its contrast."""
    import pandas as pd

    contrasts, labels = [contrast for contrast, _ in rows], pd.DataFrame([row for _, row in rows])
    terms, per = list(dict.fromkeys(c.term for c in contrasts)), {} if per is None else per
    is_valid = isinstance(per, Mapping) and all(
        term in terms and isinstance(size, int | float | np.number) and np.isfinite(size)
        for term, size in per.items()
    )
    if not is_valid:
        raise ModelError(f"per must map terms among {terms} to numbers, but is {per!r:.80}.")

    def ratios(model: HMM) -> np.ndarray:
        coefficients, logs = jax.device_get(_coefficients(regressions_of(model))), []
        for regression, term, place, reference in contrasts:
            slopes = coefficients[regression][term]
            logs.append(
                (slopes[place] - (slopes[reference] if reference else 0)) * per.get(term, 1)
            )
        return np.exp(np.array(logs, float))

    if isinstance(source, Fit):
        return with_intervals(source, labels, ratios, POSITIVE, method, level)
    return labels.assign(estimate=ratios(source))
