"""An initial or transition law with covariates, as a term of EM's objective.

Given the expected counts, both kinds of chain are Poisson regressions: of the moves that were made
on those that the law expects. So one scoring step serves all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.chains.base import Reading
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.linear import Linear, linear
from copulahmm_jax.parameters.part import expand
from copulahmm_jax.parameters.regression import AbstractRegression, regressions_of, structure
from copulahmm_jax.parameters.scoring import AbstractScoredTerm, Scores
from copulahmm_jax.parameters.specs import AbstractDependence
from copulahmm_jax.parameters.vectors import along_coordinates, moved, stack

ByRow = Float[Array, "states outcomes rows"]
Terms = Float[Array, "terms rows"]
# A law by row, and the map from the likelihood's gradient in it to observed and expected counts.
Events = tuple[Array, Callable[[Array], tuple[Array, Array]]]


class LawCells(NamedTuple):
    own: Any
    terms: Terms


def with_formula(value: Any, formula: str | None) -> Any:
    if formula is not None and isinstance(value, AbstractDependence):
        raise ModelError("Give `formula`, or linear() in place of the value, but not both.")
    return value if formula is None else linear(formula, value)


def formula_of(stored: Any) -> str | None:
    return stored.formula if isinstance(stored, Linear) else None


class RegressedLaw(AbstractScoredTerm):
    ridge = 1e-8

    law: Any

    def read(self, cells: LawCells, *_: Any) -> Reading:
        (regression,) = regressions_of(expand(self.law))
        table, count = self.law.events(regression.at_rows(cells.terms), cells.own)
        sums = _linear_sums if isinstance(regression, Linear) else _sums

        def summarise(slope: Array) -> Scores:
            observed, expected = (c.reshape(len(c), -1, c.shape[-1]) for c in count(slope))
            # With this curvature a step is near log(observed / expected), however far they differ.
            curvature = (observed + expected) / 2
            weight, *rest = sums(regression, cells.terms, observed - expected, curvature)
            return Scores(weight, weight[:, None] * self.position(), *rest)

        return table, summarise

    def departures(self, statistics: Scores) -> Float[Array, " states"]:
        return statistics.weight


def _sums(regression: AbstractRegression, terms: Terms, residual: ByRow, curvature: ByRow) -> tuple:
    """Each state's weight, gradient and information."""
    live = np.nonzero(structure(regression.layout).live.reshape(residual.shape[:2]))
    _, slopes = along_coordinates(
        lambda step: moved(regression, step).predictors(terms).reshape(residual.shape)[live],
        jnp.zeros_like(stack(regression)),
    )
    # With the entries first, these are batched matrix products, several times faster than einsum.
    slopes, by_state = slopes.swapaxes(0, 1), 1.0 * (np.arange(len(residual))[:, None] == live[0])
    information = jnp.tensordot(by_state, (slopes * curvature[live][:, None]) @ slopes.mT, 1)
    gradient = by_state @ (slopes * residual[live][:, None]).sum(-1)
    return curvature.sum((1, 2)), gradient, information


def _linear_sums(regression: Linear, terms: Terms, residual: ByRow, curvature: ByRow) -> tuple:
    """The same, where each coefficient moves one outcome by its own term."""
    features = jnp.concatenate([jnp.ones((1, terms.shape[1])), regression.standardised(terms.T).T])
    size, shape = len(features), residual.shape[:2]
    products = (features[:, None] * features).reshape(size**2, -1)
    squares = (curvature @ products.T).reshape(*shape, size, size)
    numbers = np.arange(size * shape[1]).reshape(size, 1, -1)
    feature, outcome = np.divmod(np.asarray(stack(regression, list(numbers)))[0], shape[1])
    information = squares[:, outcome[:, None], feature[:, None], feature]
    gradient = (residual @ features.T)[:, outcome, feature]
    return squares[..., 0, 0].sum(1), gradient, information * (outcome[:, None] == outcome)
