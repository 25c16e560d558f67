"""One table of all the coefficients of a fit, with p-values that agree with their intervals."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from copulahmm_jax.analysis.posterior import Estimated
from copulahmm_jax.analysis.ratios import INSTEAD, Contrast, Per, contrasts_of, evaluator
from copulahmm_jax.analysis.summaries import model_of, with_intervals
from copulahmm_jax.analysis.uncertainty import quantities_of
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.parameters.linear import Linear

if TYPE_CHECKING:
    import pandas as pd

Rows = Float[np.ndarray, " rows"]


def effects(
    fit: Estimated | HMM, per: Per = None, *, method: Method = "auto", level: float = 0.95
) -> "pd.DataFrame":
    """Return every estimated coefficient on its usual scale, with its interval and p-value.

    `parameter`, `term`, `state`, `outcome` and `against` say which coefficient a row is for, and
    `kind` what it is: a hazard ratio, an odds ratio, a difference and so on. The columns of
    `Fit.parameters` follow. `pvalue` is two-sided, for no effect, and is below 1 - `level` exactly
    where the interval excludes that. A posterior has no p-values, and a model only estimates.

    Args:
        fit: A fit whose model has a formula.
        per: For how many units of a term its effect is, as `{"age": 10}`; by default for one. That
            of `s(x)` compares the quartiles of `x`.
        method: As in `Fit.parameters`.
        level: The intervals' confidence.
    """
    import pandas as pd

    model = model_of(fit)
    check_not_traced("effects", model, per, instead=INSTEAD)
    if not (rows := list(estimated_contrasts(model))):
        raise ModelError(
            "This model estimates no coefficient. Give a part a formula, as in "
            'Normal(linear("age")). For a network, use effect_curve().'
        )
    contrasts, labels = [row[0] for row in rows], pd.DataFrame([row[1] for row in rows])
    is_ratio = np.array([contrast.source.kind.endswith("ratio") for contrast in contrasts])
    coefficients = evaluator(contrasts, per)

    def values(model: HMM) -> Rows:
        logs = coefficients(model)
        return np.where(is_ratio, np.exp(np.where(is_ratio, logs, 0)), logs)

    if isinstance(fit, HMM):
        return labels.assign(estimate=values(model))
    bounds = np.where(is_ratio, 0, -np.inf), np.full(len(rows), np.inf)
    # Warnings name the rows by their labels, which should be short.
    names = [f"of {c.term} on {c.source.name}{list(c.place)}" for c in contrasts]
    named = pd.DataFrame({"the effect": names})
    table = with_intervals(fit, named, values, bounds, method, level, are_effects=True)
    table = labels.join(table.drop(columns="the effect"))
    if not isinstance(fit, Fit):
        return table
    with np.errstate(divide="ignore"):
        ends = table[["estimate", "lower", "upper"]].to_numpy(float, copy=True)
        ends[is_ratio] = np.log(ends[is_ratio])
    on_own_scale = table.assign(estimate=ends[:, 0], lower=ends[:, 1], upper=ends[:, 2])
    found = pvalues(fit, coefficients, on_own_scale, method, level)
    table.insert(list(table).index("upper") + 1, "pvalue", found)
    return table


def estimated_contrasts(model: HMM) -> Iterator[tuple[Contrast, dict[str, str]]]:
    """Yield each contrast that is not fixed, and its labels. One that is tied comes once."""
    groups: dict[tuple, list[Contrast]] = {}
    for contrast in contrasts_of(model):
        source, term, weights, place, reference = contrast
        assert isinstance(source.regression, Linear)
        layouts = [source.regression.slopes[name].layout for name in weights]
        slots = [int(x.slots[p]) for x in layouts for p in (place, reference) if p is not None]
        if max(slots) >= 0:
            labels = contrast.labels
            ends = (labels["outcome"], labels["against"]) * (layouts[0].tie_numbers is None)
            key = source.number, term, *slots, *ends
            groups.setdefault(key, []).append(contrast)
    for first, *others in groups.values():
        rows, labels = [contrast.labels for contrast in (first, *others)], first.labels
        differing = [key for key in labels if any(row[key] != labels[key] for row in rows)]
        labels |= {key: ", ".join(row[key] for row in rows) for key in differing}
        if differing == ["state"] and len(rows) == model.n_states:
            labels["state"] = "all"
        yield first, labels | {"kind": first.source.kind}


def pvalues(
    fit: Fit, function: Callable[[HMM], Rows], table: "pd.DataFrame", method: Method, level: float
) -> Rows:
    """Return the two-sided p-value of 0 for each result of `function`, given its intervals.

    A Wald or percentile interval gives the normal deviate by proportion, from its limit on the
    side of 0. A profile is followed to 0 itself, since it may be far from a parabola.
    """
    from scipy.special import ndtr, ndtri

    estimate, lower, upper = table[["estimate", "lower", "upper"]].to_numpy(float).T
    critical, is_excluded = ndtri((1 + level) / 2), (lower > 0) | (upper < 0)
    with np.errstate(all="ignore"):
        deviates = critical * np.abs(estimate / (estimate - np.where(estimate > 0, lower, upper)))
    deviates = np.where(table["identified"], deviates, 0)
    is_profiled = ((table["method"] == "profile") | table["boundary"]).to_numpy(bool)
    if is_profiled.any() and not isinstance(fit.information, str):
        quantities = quantities_of(fit, function, (-np.inf, np.inf))
        roots = fit.intervals.profile_statistic(quantities, np.where(is_profiled, 0, np.nan))
        deviates = np.where(is_profiled, roots, deviates)
    deviates = np.nan_to_num(deviates)
    # On a boundary "auto" takes the chance that all events lie in one group, as its interval does.
    is_separated = table["boundary"].to_numpy(bool) & (method == "auto")
    found = np.where(is_separated, np.exp(-(deviates**2) / 2), 2 * ndtr(-deviates))
    # Beside the limit, the error of a search must not put the two on different sides.
    alpha = round(1 - level, 15)
    return np.where(
        is_excluded, np.minimum(found, 0.999 * alpha), np.maximum(found, 1.001 * alpha).clip(0, 1)
    )
