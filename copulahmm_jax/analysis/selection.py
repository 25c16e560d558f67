"""Choosing among models by an information criterion, or by cross-validation."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from copulahmm_jax.analysis.validation import assign_folds, held_out
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.neighbours import fit_together
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.prepared import Data, Prepared, check_one_host, for_fitting, panel_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CRITERIA = ("aic", "bic", "icl")


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """`table` has a row for each candidate, by name and in the order given."""

    table: "pd.DataFrame"
    fits: dict[Hashable, Fit]
    """By name, without the candidates that failed."""
    criterion: str
    n: str
    """What the table's BIC and ICL count. Those of the fits themselves always count visits."""
    best_name: Hashable

    @property
    def best(self) -> Fit:
        """The fit with the smallest `criterion`."""
        return self.fits[self.best_name]

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """The criteria against the number of states."""
        from copulahmm_jax.plot.selection import selection

        return selection(self, ax=ax)

    def __repr__(self) -> str:
        return f"Best by {self.criterion.upper()}: {self.best_name!r}\n{self.table.to_string()}"


def select(
    models: Mapping[Any, HMM],
    data: Data,
    *,
    criterion: str = "bic",
    n: str = "visits",
    folds: Any = 5,
    **fit_options: Any,
) -> Selection:
    """Fit every model, and choose by the smallest `criterion`: "aic", "bic", "icl" or "cv".

    `n` is what BIC and ICL count: "visits" or "subjects". A candidate that fails is reported in the
    table's `error` column, and the search goes on. Other options are those of `fit`.

    "cv" is minus twice the log-likelihood of subjects held out of the fit. `folds` is their number
    of groups, or a label for each of `data.ids`; a pandas Series is read by id. The table then has
    `delta_error`, the standard error of `delta` over subjects; `fits` are still those to all the
    data.

    Candidates that differ only in their number of states or in their constraints also start from
    each other's fits, so a richer model does not score below one that is nested in it, unless it
    has collapsed and keeps a penalty.
    """
    import pandas as pd

    if criterion not in (*CRITERIA, "cv") or n not in ("visits", "subjects"):
        raise ModelError(
            f'criterion must be "cv" or one of {CRITERIA}, and n "visits" or "subjects".'
        )
    _check_comparable(models)
    check_one_host(data, "select()")
    panel = panel_of(data)
    models = {name: for_fitting(model, panel) for name, model in models.items()}
    if isinstance(data, Prepared):
        fit_options.setdefault("devices", data.executor.devices or None)
    groups = assign_folds(panel, folds, fit_options.get("seed", 0)) if criterion == "cv" else None
    outcomes = fit_together(models, panel, **fit_options)
    fits = {name: each for name, each in outcomes.items() if isinstance(each, Fit)}
    if not fits:
        raise next(each for each in outcomes.values() if isinstance(each, ValueError))

    rows = [_row(models[name], outcome, n) for name, outcome in outcomes.items()]
    table = pd.DataFrame(rows, pd.Index(list(models), name="name", tupleize_cols=False))
    scores: dict[Hashable, Any] = {}
    if groups is not None:
        scores, unconverged = held_out(models, fits, panel, groups, fit_options)
        _add_scores(table, scores, unconverged)
    best = list(models)[int(table[criterion].argmin())]
    table.insert(table.columns.size - 3, "delta", table[criterion] - table[criterion].min())
    if groups is not None:
        errors = [_error(scores.get(name), scores[best], panel.weight) for name in models]
        table.insert(table.columns.size - 3, "delta_error", errors)
    return Selection(table, fits, criterion, n, best)


def _add_scores(table: "pd.DataFrame", scores: dict[Hashable, Any], unconverged: set) -> None:
    if all(isinstance(each, ValueError) for each in scores.values()):
        raise next(iter(scores.values()))
    found = [scores.get(name) for name in table.index]
    totals = [-2 * each.sum() if isinstance(each, np.ndarray) else math.nan for each in found]
    table.insert(table.columns.size - 3, "cv", totals)
    table["converged"] &= np.array([name not in unconverged for name in table.index])
    table["error"] += [str(each) if isinstance(each, ValueError) else "" for each in found]


def _error(own: Any, best: Any, weights: np.ndarray) -> float:
    """Of the difference in "cv". A weight counts as that many subjects."""
    if not isinstance(own, np.ndarray):
        return math.nan
    differences = 2 * (best - own) / weights
    return math.sqrt(weights @ (differences - np.average(differences, weights=weights)) ** 2)


def _row(model: HMM, outcome: Fit | ValueError, n: str) -> dict[str, Any]:
    row: dict[str, Any] = {"n_states": model.n_states, "n_parameters": model.n_parameters}
    if isinstance(outcome, ValueError):
        row |= dict.fromkeys(("log_likelihood", *CRITERIA), math.nan)
        return row | {"converged": False, "warnings": 0, "error": str(outcome)}
    row["n_parameters"] = outcome.n_parameters
    shift = 0 if n == "visits" else math.log(outcome.n_subjects / outcome.n) * outcome.n_parameters
    row |= {"log_likelihood": outcome.log_likelihood, "aic": outcome.aic}
    row |= {"bic": outcome.bic + shift, "icl": outcome.icl + shift}
    return row | {"converged": outcome.converged, "warnings": len(outcome.warnings), "error": ""}


def _scored(model: HMM) -> dict[str, set[str]]:
    """For each column, in words, how it enters the likelihood."""
    ways: dict[str, set[str]] = {
        e.column: {"as the end of a visit" if e.after_visit else "as an endpoint's entry"}
        for e in model.endpoints
    }
    for emission in model.emissions():
        where = "" if emission is model.emission else " at an endpoint"
        for factor in emission.factors():
            for column, unit in factor.measures().items():
                way = "as a density" if unit is None else f"as a mass in steps of {unit:g}"
                ways.setdefault(column, set()).add(way + where)
    return ways


def _check_comparable(models: Mapping[Any, HMM]) -> None:
    if not isinstance(models, Mapping) or not models:
        raise ModelError("select() takes a dict from names to models, with at least one.")
    for model in models.values():
        check_model(model)
    (first, wanted), *others = ((name, _scored(model)) for name, model in models.items())
    for name, ways in others:
        for column in wanted | ways:
            if wanted.get(column) != ways.get(column):
                one, other = (
                    " and ".join(sorted(each.get(column, ["not at all"])))
                    for each in (wanted, ways)
                )
                raise ModelError(
                    f"Column {column!r} is scored {one} by {first!r}, but {other} by {name!r}, so "
                    "their likelihoods cannot be compared. Score the same columns in the same way."
                )
