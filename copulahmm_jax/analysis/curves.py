"""How the parameters of a model change with one covariate."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.entries import Regressed, places_of, regressed_in, rows_read
from copulahmm_jax.analysis.posterior import Estimated, Posterior
from copulahmm_jax.analysis.quantities import range_of
from copulahmm_jax.analysis.summaries import checked_covariates, model_of, with_intervals
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.prepared import Data, for_prediction
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.result import Method
from copulahmm_jax.model.covariates import with_designs
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import Simplex
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.moves import may_read
from copulahmm_jax.parameters.regression import AbstractRegression, regressions_of, structure

if TYPE_CHECKING:
    import pandas as pd

# A curve has so many points, and leaves out this share of the rows at each end, where few lie.
N_POINTS, TAIL = 50, 0.005
# A covariate with no more distinct values than this is shown at each of them.
FEW_VALUES = 6


def effect_curve(
    source: Estimated | HMM,
    covariate: str,
    values: ArrayLike | None = None,
    *,
    at: Mapping[str, ArrayLike] | None = None,
    parameter: str | None = None,
    data: Data | None = None,
    method: Method = "auto",
    level: float = 0.95,
) -> "pd.DataFrame":
    """Return every parameter that reads `covariate`, in natural units, at each `value` of it.

    The other columns are `parameter`, `state`, `outcome` and `estimate`. A `Fit` adds pointwise
    intervals. `table.attrs["at"]` has the values at which the other covariates were held.

    Args:
        source: A fit, a posterior or a complete model.
        covariate: A column that some formula or network reads.
        values: By default its levels, or 50 points over the central 99% of the data.
        at: The other covariates. By default each is at its median or its commonest level.
        parameter: Only the parameters whose names hold this text, such as "transitions".
        data: Where those defaults come from, if not from the fit's own data.
        method: As in `Fit.parameters`.
        level: The intervals' confidence.
    """
    import pandas as pd

    model = model_of(source)
    check_not_traced("effect_curve", model, values, at, instead="model.at() can be traced.")
    held = dict(checked_covariates(model, at))
    checked_covariates(model, {covariate: None})
    if covariate in held:
        raise ModelError(f"`at` holds the other covariates. Give those of {covariate!r} as values.")
    observed = Observed(source, data)
    sources = _reading(observed.model, covariate, parameter)
    others = dict.fromkeys(name for s in sources for name in s.regression.design.columns)
    del others[covariate]
    held = {name: held[name] if name in held else observed.typical(name) for name in others}
    grid = observed.grid(covariate) if values is None else np.ravel(values).tolist()
    if not grid or len(set(grid)) < len(grid):
        raise ModelError(f"values must list some values of {covariate!r}, each once.")

    terms = [
        np.stack([s.regression.terms_at(held | {covariate: x}) for x in grid]) for s in sources
    ]
    masks, rows, bounds = [_shown(s, covariate) for s in sources], [], []
    for entry, mask in zip(sources, masks, strict=True):
        ends = [
            np.broadcast_to(end, mask.shape) for end in range_of(structure(entry.regression.layout))
        ]
        for place in places_of(mask):
            labels = {"parameter": entry.name} | entry.labels(place, by_phase=True)
            rows += [labels | {"value": x} for x in grid]
            bounds += [[end[place] for end in ends]] * len(grid)

    def curves(model: HMM) -> np.ndarray:
        regressions = regressions_of(model)
        arrays = jax.device_get(values_at_terms([regressions[s.number] for s in sources], terms))
        return np.concatenate([a[mask].ravel() for a, mask in zip(arrays, masks, strict=True)])

    table = pd.DataFrame(rows).drop(columns="against")
    if isinstance(source, Estimated):
        low, high = np.transpose(bounds)
        table = with_intervals(source, table, curves, (low, high), method, level)
    else:
        table = table.assign(estimate=curves(observed.model))
    table.attrs["at"] = held
    return table


class Observed:
    """The values of a model's covariates, on the rows that read them."""

    def __init__(self, source: Estimated | HMM, data: Data | None):
        self.model, self.panel, self.rows = model_of(source), None, []
        if data is None and not isinstance(source, HMM):
            data = (source.fit if isinstance(source, Posterior) else source).data
        if data is not None:
            model, prepared = for_prediction(self.model, data)
            self.model, self.panel = with_designs(model, prepared.designs), prepared.source.panel
            self.rows = rows_read(self.model, prepared)

    def values(self, column: str) -> np.ndarray:
        """Return the column's numbers or, for a factor, its levels as objects."""
        if self.panel is None:
            raise DataError(
                f"Without data, nothing says which values {column!r} takes. Pass `data`, or give "
                "`values` for the covariate and `at` for the others."
            )
        designs = [regression.design for regression in regressions_of(self.model)]
        read = [rows for d, rows in zip(designs, self.rows, strict=True) if column in d.columns]
        levels = [known for d in designs for name, known in d.column_levels() if name == column]
        return _cells(self.panel, column, np.unique(np.concatenate(read)), *levels[:1])

    def grid(self, column: str) -> list:
        """Return the values at which to show the column."""
        values = self.values(column)
        if values.dtype == object:
            return sorted(set(values), key=str)
        if len(distinct := np.unique(values)) <= FEW_VALUES:
            return distinct.tolist()
        ends = np.quantile(values, [TAIL, 1 - TAIL])
        low, high = ends if np.ptp(ends) else distinct[[0, -1]]
        return np.linspace(low, high, N_POINTS).tolist()

    def typical(self, column: str) -> ArrayLike:
        """Return the column's commonest level, or a median that it takes."""
        values = self.values(column)
        if values.dtype != object:
            return float(np.quantile(values, 0.5, method="lower"))
        return max(self.grid(column), key=lambda level: (values == level).sum())


def _cells(
    panel: Panel, column: str, rows: Int[np.ndarray, " read"], levels: tuple | None = None
) -> np.ndarray:
    cells = panel.cells(column, rows)
    return (
        cells.parsed_with_words if levels is None else np.array(levels, object)[cells.match(levels)]
    )


def _reading(model: HMM, covariate: str, parameter: str | None) -> list[Regressed]:
    """Return the parameters that read the covariate, and whose names hold the text `parameter`."""
    sources = [s for s in regressed_in(model) if covariate in s.regression.design.columns]
    if not (chosen := [s for s in sources if str(parameter or "") in s.name]):
        raise ModelError(
            f"parameter must be part of a name among {[s.name for s in sources]}, which read "
            f"{covariate!r}, but is {parameter!r}."
        )
    if not any(_shown(s, covariate).any() for s in chosen):
        raise ModelError(
            f"{covariate!r} has no effect: {chosen[0].name} has only one outcome, or coefficients "
            "that are fixed at 0."
        )
    return chosen


def _shown(source: Regressed, covariate: str) -> Bool[np.ndarray, "*shape"]:
    """Return the entries that the covariate moves, but not staying, or the first of two."""
    regression, zeros = source.regression, structure(source.regression.layout)
    has_effect = zeros.is_free
    if isinstance(regression, Linear) and not zeros.constraint.is_whole:
        formula, slopes = str(regression.design.formula), regression.slopes.items()
        own = [p.layout.pattern != 0 for term, p in slopes if may_read(term, formula, covariate)]
        has_effect = has_effect & np.any(own, 0)
    if not isinstance(zeros.constraint, Simplex):
        return has_effect
    # An effect on one probability moves all those of its row.
    is_moved = zeros.is_free & has_effect.any(-1, keepdims=True)
    if source.is_chain:
        return is_moved & ~np.eye(*zeros.shape, dtype=bool)
    return is_moved & ~(zeros.references & (zeros.is_free.sum(-1, keepdims=True) == 2))


@compiled
def values_at_terms(
    regressions: list[AbstractRegression], terms: list[Float[np.ndarray, "rows terms"]]
) -> list[Float[Array, "*shape rows"]]:
    """Return each regression's parameter, in natural units, at each row of its terms."""
    pairs = zip(regressions, terms, strict=True)
    return [jax.vmap(lambda row, r=r: r.at(row).value, out_axes=-1)(rows) for r, rows in pairs]
