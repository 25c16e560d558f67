"""Choosing among models by an information criterion, or by cross-validation."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.cross_validation import assign_folds, cross_validate
from copulahmm_jax.analysis.replicates import copies_of
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.prepared import Data, Prepared, check_one_host, for_fitting, panel_of
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.related import fit_together
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import settings_seed
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM, check_model, on_template
from copulahmm_jax.model.lags import n_leading_rows
from copulahmm_jax.model.tracing import check_not_traced

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CRITERIA = ("aic", "bic", "icl")
Name = TypeVar("Name", bound=Hashable)
# Each subject's held-out log-likelihood, or the error of some fold.
Scores = Float[np.ndarray, " subjects"] | ValueError


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The result of `select`. `table` has a row for each candidate, in the order given."""

    table: "pd.DataFrame"
    fits: dict[Hashable, Fit]
    """The fits by name, without the candidates that failed."""
    criterion: str
    n: str
    """What the table's BIC and ICL count. Those of the fits themselves always count visits."""
    best_name: Hashable

    @property
    def best(self) -> Fit:
        """The fit with the smallest `criterion`."""
        return self.fits[self.best_name]

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the criteria against the number of states."""
        from copulahmm_jax.plot.selection import selection

        return selection(self, ax=ax)

    def __repr__(self) -> str:
        return f"Best by {self.criterion.upper()}: {self.best_name!r}\n{self.table.to_string()}"


def select(
    models: Mapping[Name, HMM],
    data: Data,
    *,
    criterion: str = "bic",
    n: str = "visits",
    folds: "int | ArrayLike | pd.Series | Mapping[Hashable, Hashable]" = 5,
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

    check_not_traced("select", models, data, fit_options)
    if criterion not in (*CRITERIA, "cv") or n not in ("visits", "subjects"):
        raise ModelError(
            f'criterion must be "cv" or one of {CRITERIA}, and n "visits" or "subjects".'
        )
    _check_comparable(models)
    check_one_host(data, "select()")
    panel = panel_of(data)
    _check_same_rows(models, panel)
    candidates: dict[Hashable, HMM] = {k: for_fitting(model, panel) for k, model in models.items()}
    seed = fit_options["seed"] = settings_seed(fit_options.get("seed", 0))
    if isinstance(data, Prepared):
        fit_options.setdefault("devices", data.executor.devices or None)
    groups = assign_folds(panel, folds, seed, candidates.values()) if criterion == "cv" else None
    outcomes = fit_together(candidates, panel, **fit_options)
    fits = {name: fit for name, fit in outcomes.items() if isinstance(fit, Fit)}
    if not fits:
        raise next(error for error in outcomes.values() if isinstance(error, ValueError))

    rows = [_row(candidates[name], outcome, n) for name, outcome in outcomes.items()]
    table = pd.DataFrame(rows, pd.Index(list(models), name="name", tupleize_cols=False))
    if any(isinstance(model, LatentClasses) for model in models.values()):
        table.insert(1, "n_classes", [getattr(model, "n_classes", 1) for model in models.values()])
    # A column of objects keeps each message's wording for the command.
    table["error"] = pd.Series([row["error"] for row in rows], table.index, object)
    scores: dict[Hashable, Scores] = {}
    if groups is not None:
        scores, unconverged = cross_validate(candidates, fits, panel, groups, fit_options)
        _add_scores(table, scores, unconverged)
    best = list(models)[int(table[criterion].argmin())]
    table.insert(table.columns.size - 3, "delta", table[criterion] - table[criterion].min())
    if groups is not None:
        errors = [_delta_error(scores.get(name), scores[best], copies_of(panel)) for name in models]
        table.insert(table.columns.size - 3, "delta_error", errors)
    return Selection(table, fits, criterion, n, best)


def _add_scores(
    table: "pd.DataFrame", scores: dict[Hashable, Scores], unconverged: set[Hashable]
) -> None:
    """Add the column "cv" to `table`, and note in it the folds that failed or did not converge."""
    errors = [error for error in scores.values() if isinstance(error, ValueError)]
    if len(errors) == len(scores):
        raise errors[0]
    by_row = [scores.get(name) for name in table.index]
    totals = [-2 * row.sum() if isinstance(row, np.ndarray) else math.nan for row in by_row]
    table.insert(table.columns.size - 3, "cv", totals)
    table["converged"] &= np.array([name not in unconverged for name in table.index])
    table["error"] += [str(row) if isinstance(row, ValueError) else "" for row in by_row]


def _delta_error(
    scores: Scores | None, best: Scores, copies: Int[np.ndarray, " subjects"]
) -> float:
    """Return the standard error of a difference in "cv", if each subject stands for `copies`."""
    if not (isinstance(scores, np.ndarray) and isinstance(best, np.ndarray)):
        return math.nan
    differences = 2 * (best - scores) / copies
    return math.sqrt(copies @ (differences - np.average(differences, weights=copies)) ** 2)


def _row(model: HMM, outcome: Fit | ValueError, n: str) -> dict[str, object]:
    """Return a candidate's row of the table."""
    row: dict[str, object] = {"n_states": model.n_states, "n_parameters": model.n_parameters}
    if isinstance(outcome, ValueError):
        row |= dict.fromkeys(("log_likelihood", *CRITERIA), math.nan)
        return row | {"converged": False, "warnings": 0, "error": str(outcome)}
    row["n_parameters"] = size = outcome.effective_parameters
    shift = 0 if n == "visits" else math.log(outcome.n_subjects / outcome.n) * size
    row |= {"log_likelihood": outcome.log_likelihood, "aic": outcome.aic}
    row |= {"bic": outcome.bic + shift, "icl": outcome.icl + shift}
    return row | {"converged": outcome.converged, "warnings": len(outcome.warnings), "error": ""}


@on_template
def _scored(model: HMM) -> dict[str, set[str]]:
    """Return, for each column and in words, how it enters the likelihood."""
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


def _check_same_rows(models: Mapping[Name, HMM], panel: Panel) -> None:
    """Raise if the models' lags leave different rows to be scored."""
    counts = {name: n_leading_rows(model, panel) for name, model in models.items()}
    if len({*counts.values()}) > 1:
        raise ModelError(
            f"The models leave out different numbers of leading rows for their lags, {counts}, so "
            "their likelihoods cannot be compared. Score the same rows, with "
            f"select(models, panel.hold_back({max(counts.values())}))."
        )


def _check_comparable(models: Mapping[Name, HMM]) -> None:
    """Raise unless all the models score the same columns in the same way."""
    if not isinstance(models, Mapping) or not models:
        raise ModelError("select() takes a dict from names to models, with at least one.")
    for model in models.values():
        check_model(model)
    (first, wanted), *others = ((name, _scored(model)) for name, model in models.items())
    for name, ways in others:
        for column in wanted | ways:
            if wanted.get(column) != ways.get(column):
                one, other = (
                    " and ".join(sorted(scored.get(column, ["not at all"])))
                    for scored in (wanted, ways)
                )
                raise ModelError(
                    f"Column {column!r} is scored {one} by {first!r}, but {other} by {name!r}, so "
                    "their likelihoods cannot be compared. Score the same columns in the same way."
                )
