"""An initial or transition law with covariates, as a term of EM's objective.

Given the expected counts, both kinds of chain are Poisson regressions: of the moves that were made
on those that the law expects. So one scoring step serves all.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.sums import distinct_pairs
from copulahmm_jax.parameters.linear import Linear, linear
from copulahmm_jax.parameters.part import expand
from copulahmm_jax.parameters.regression import AbstractRegression, regressions_of, structure
from copulahmm_jax.parameters.scoring import AbstractScoredTerm
from copulahmm_jax.parameters.specs import AbstractDependence
from copulahmm_jax.parameters.vectors import along_coordinates, moved, stack

ByRow = Float[Array, "states outcomes rows"]
Terms = Float[Array, "terms rows"]
# A law by row, and the map from the likelihood's gradient in it to observed and expected counts.
Events = tuple[Array, Callable[[Array], tuple[Array, Array]]]
_POWER = 16


class LawCells(NamedTuple):
    own: Any
    terms: Terms


def with_formula(value: Any, formula: str | None) -> Any:
    if formula is not None and isinstance(value, AbstractDependence):
        raise ModelError("Give `formula`, or linear() in place of the value, but not both.")
    return value if formula is None else linear(formula, value)


def formula_of(stored: Any) -> str | None:
    return stored.formula if isinstance(stored, Linear) else None


class Counted(NamedTuple):
    """`Scores` and, for a linear law, what bounds the gain of a step: the expected counts' part of
    the information, and for each term Σ z^`_POWER`, which bounds its largest value."""

    weight: Float[Array, " states"]
    anchors: Float[Array, "states p"]
    gradient: Float[Array, "states p"]
    information: Float[Array, "states p p"]
    expected: Float[Array, "states p p"] | None = None
    powers: Float[Array, " terms"] | None = None


class RegressedLaw(AbstractScoredTerm):
    ridge = 1e-8

    law: Any

    def forward(self, cells: LawCells, *_: object) -> tuple[Array, tuple[Terms, Callable]]:
        (regression,) = regressions_of(expand(self.law))
        is_possible = (regression.layout.held != 0)[..., None]
        predictors = jnp.where(is_possible, regression.predictors(cells.terms), -jnp.inf)
        table, count = self.law.events(predictors, cells.own)
        return table, (cells.terms, count)

    def statistics(self, saved: tuple[Terms, Callable], gradient: Array) -> Counted:
        (regression,), (terms, count) = regressions_of(expand(self.law)), saved
        observed, expected = (c.reshape(len(c), -1, c.shape[-1]) for c in count(gradient))
        if isinstance(regression, Linear):
            weight, *rest = _linear_sums(regression, terms, observed, expected)
        else:
            weight, *rest = _sums(regression, terms, observed, expected)
        return Counted(weight, weight[:, None] * self.position(), *rest)

    def is_sure(self, following: Any, statistics: Counted) -> Bool[Array, ""] | bool:
        # A predictor's move x gains (O - E)x - E x² φ(x), where φ(x) = (eˣ - 1 - x) / x² rises.
        if statistics.expected is None or statistics.powers is None:
            return False
        (regression,) = regressions_of(expand(self.law))
        feature, outcome = _places(regression)
        step = following.position() - self.position()
        reach = abs(step) * statistics.powers[feature] ** (1 / _POWER)
        largest = (reach @ (outcome[:, None] == outcome)).max(1, initial=0.01)
        phi = (jnp.expm1(largest) - largest) / largest**2
        loss = jnp.einsum("kp,kpq,kq->k", step, statistics.expected, step) * phi
        return (step * statistics.gradient).sum() >= loss.sum()

    def departures(self, statistics: Counted) -> Float[Array, " states"]:
        return statistics.weight


def _contrast(observed: Array, expected: Array) -> tuple[Array, Array]:
    # With this curvature a step is near log(observed / expected), however far they differ.
    return observed - expected, (observed + expected) / 2


def _sums(regression: AbstractRegression, terms: Terms, observed: ByRow, expected: ByRow) -> tuple:
    """Each state's weight, gradient and information."""
    residual, curvature = _contrast(observed, expected)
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


def _linear_sums(regression: Linear, terms: Terms, observed: ByRow, expected: ByRow) -> tuple:
    """The same, where each coefficient moves one outcome by its own term."""
    features = jnp.concatenate([jnp.ones((1, terms.shape[1])), regression.standardised(terms.T).T])
    first, second, place = distinct_pairs(len(features))
    products = features[first] * features[second]
    observed, expected = (_against(n, products)[..., place] for n in (observed, expected))
    (feature, outcome), (residual, curvature) = _places(regression), _contrast(observed, expected)

    def by_coordinate(squares: Array) -> Float[Array, "states p p"]:
        pairs = squares[:, outcome[:, None], feature[:, None], feature]
        return pairs * (outcome[:, None] == outcome)

    weight, gradient = curvature[..., 0, 0].sum(1), residual[:, outcome, 0, feature]
    bound = by_coordinate(expected), (features**_POWER).sum(1)
    return weight, gradient, by_coordinate(curvature), *bound


def _places(regression: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate of a linear law, its term (0 is the intercept) and its outcome."""
    n_outcomes = math.prod(regression.layout.shape[1:])
    numbers = np.arange((1 + len(regression.slopes)) * n_outcomes).reshape(-1, 1, n_outcomes)
    return np.divmod(np.asarray(stack(regression, list(numbers)))[0], n_outcomes)


def _against(by_row: ByRow, features: Terms) -> Float[Array, "states outcomes terms"]:
    """One plain product, which a CPU makes several times faster than a batch of them."""
    return (by_row.reshape(-1, by_row.shape[-1]) @ features.T).reshape(*by_row.shape[:2], -1)
