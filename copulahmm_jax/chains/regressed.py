"""A built-in initial distribution or chain with covariates, as a term of EM's objective.

Given the expected counts, both kinds of chain are Poisson regressions: of the moves that were made
on those that the part expects. So one scoring step serves all.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from copulahmm_jax.chains.base import Leaving, Terms, WithCovariates
from copulahmm_jax.chains.changing import Gaps, changing_steps
from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.sums import (
    cross_sums,
    distinct_pairs,
    ratio,
    weighted_moments,
    weighted_sums,
)
from copulahmm_jax.parameters.constraints import Rates
from copulahmm_jax.parameters.linear import Linear, features_and_predictors, is_plain_linear, linear
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import expand, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import AbstractRegression, regressions_of, structure
from copulahmm_jax.parameters.scoring import AbstractScoredTerm, DiagonalScores, diagonal_scores
from copulahmm_jax.parameters.specs import AbstractDependence
from copulahmm_jax.parameters.vectors import along_coordinates, moved, stack

ByRow = Float[Array, "states outcomes rows"]
# Probabilities by row, and the map from `statistics`' arguments to observed and expected counts.
Events = tuple[Array, Callable[[Array, Leaving], tuple[Array, Array]]]
# One formula for all moves, or one for each.
Formulas = str | Mapping[str, str] | None
_POWER = 16


def with_formula(value: object, formula: Formulas) -> object:
    """Return the value that the user gave, as the baseline of `linear` if there is a formula."""
    if formula is not None and isinstance(value, AbstractDependence):
        raise ModelError("Give `formula`, or linear() in place of the value, but not both.")
    return value if formula is None else linear(formula, value)


def formula_of(stored: object) -> Formulas:
    """Return the formula of a stored parameter, if it has one."""
    return stored.formula if isinstance(stored, Linear) else None


class Counted(NamedTuple):
    """The fields of `Scores` and, for a linear regression, two that bound the gain of a step.

    `expected` is Σ E f fᵀ, for the expected counts E and the features f: 1, and the terms. `powers`
    is Σ z^`_POWER` for each term z, which bounds its largest value.
    """

    weight: Float[Array, " states"]
    anchors: Float[Array, "states p"]
    gradient: Float[Array, "states p"]
    information: Float[Array, "states p p"]
    expected: Float[Array, "states outcomes features features"] | None = None
    powers: Float[Array, " terms"] | None = None


class RegressedChain(AbstractScoredTerm):
    """An `Initial`, `Transitions` or `ContinuousTime` whose parameter depends on covariates."""

    ridge = 1e-8

    part: PyTree

    def forward(self, cells: WithCovariates | Gaps, *_: object) -> tuple[Array, Callable]:
        (regression,) = regressions_of(expand(self.part))
        if isinstance(cells, Gaps):
            matrices, add_up = changing_steps(regression, cells, self.part.emission_states)
            return matrices, lambda gradient, _: add_up(gradient, self._summed)
        features, predictors = features_and_predictors(regression, *cells.terms)
        table, count = self.part.events(predictors, cells.encoded)
        return table, lambda gradient, leaving: self._summed(features, *count(gradient, leaving))

    def statistics(
        self, saved: Callable, gradient: Array, leaving: Leaving
    ) -> Counted | DiagonalScores:
        return saved(gradient, leaving)

    def _summed(self, terms: Terms, observed: Array, expected: Array) -> Counted | DiagonalScores:
        """Return the statistics of the moves that were made and expected at these features."""
        (regression,) = regressions_of(expand(self.part))
        observed, expected = (c.reshape(len(c), -1, c.shape[-1]) for c in (observed, expected))
        if self.is_large:
            _, scores = diagonal_scores(
                regression, lambda moved: moved.predictors(terms).reshape(observed.shape)
            )
            return scores(*_contrast(observed, expected))
        if isinstance(regression, Linear) and is_plain_linear(regression):
            weight, *rest = _linear_sums(regression, terms, observed, expected)
        else:
            weight, *rest = _sums(regression, terms, observed, expected)
        return Counted(weight, weight[:, None] * self.position(), *rest)

    def is_sure(self, following: PyTree, statistics: Counted) -> Bool[Array, ""] | bool:
        # A predictor's move x gains O x - E (eˣ - 1). With a the intercept's part of x and u the
        # rest, eˣ = eᵃ (1 + u + u² φ(u)), where φ(u) = (eᵘ - 1 - u) / u² rises.
        if self.is_large or statistics.expected is None or statistics.powers is None:
            return False
        (regression,) = regressions_of(expand(self.part))
        feature, outcome = _places(regression)
        step, expected = following.position() - self.position(), statistics.expected
        places = outcome[:, None, None] == np.arange(expected.shape[1])[None, :, None]
        places = places & (feature[:, None, None] == np.arange(expected.shape[2])[None, None])
        move = jnp.tensordot(step, 1.0 * places, 1)
        level, slopes = move[..., 0], move[..., 1:]
        reach = jnp.maximum(abs(slopes) @ statistics.powers ** (1 / _POWER), 0.01)
        phi = (jnp.expm1(reach) - reach) / reach**2
        first = (expected[..., 0, 1:] * slopes).sum(-1)
        second = jnp.einsum("kop,kopq,koq->ko", slopes, expected[..., 1:, 1:], slopes)
        loss = expected[..., 0, 0] * (jnp.expm1(level) - level) + first * jnp.expm1(level)
        return (step * statistics.gradient).sum() >= (loss + jnp.exp(level) * phi * second).sum()

    def revived(
        self, statistics: Counted | DiagonalScores, slopes: list[Array]
    ) -> tuple[Self, Bool[Array, ""] | bool]:
        intercept, *others = parameters_of(self)
        is_linear = isinstance(statistics, Counted) and statistics.expected is not None
        if not (is_linear and isinstance(intercept.layout.constraint, Rates)):
            return self, False
        # The slope in an intercept is the observed less the expected count.
        counts = statistics.expected[..., 0, 0] + slopes[0]  # pyright: ignore
        intercept, was_stuck = revived_rates(intercept, counts, slopes[0])
        return with_parameters(self, [intercept, *others]), was_stuck

    def observed(self, statistics: Counted) -> Float[np.ndarray, "states outcomes"] | None:
        """Return the expected number of each move given the data, if the statistics hold it."""
        if statistics.expected is None:
            return None
        # The gradient in an intercept is the observed less the expected count.
        feature, outcome = _places(regressions_of(expand(self.part))[0])
        counts = np.array(statistics.expected, float)[..., 0, 0]
        counts[:, outcome[feature == 0]] += np.asarray(statistics.gradient)[:, feature == 0]
        return counts

    def departures(self, statistics: Counted) -> Float[Array, " states"]:
        return statistics.weight


def revived_rates(
    rates: Parameter, counts: Float[Array, "states states"], slopes: Float[Array, "states states"]
) -> tuple[Parameter, Bool[Array, ""]]:
    """Return the rates with those raised that are all but 0 and should grow, and if any were.

    `counts` are the expected jumps, and `slopes` the gradient in the log rates. Raised from 0 to n
    expected jumps, a rate gains at least n (excess - n / 2).
    """
    counts = rates.pool(counts)
    excess = jnp.minimum(ratio(rates.pool(slopes), counts), 1)
    growth = ratio(excess / 100, counts)
    is_stuck = (excess > 0.05) & (growth > 2)
    return rates.with_value(jnp.exp(rates.coordinates) * growth, is_stuck), is_stuck.any()


def _contrast(observed: Array, expected: Array) -> tuple[Array, Array]:
    """Return the residuals of a Poisson regression, and the curvature that its step uses."""
    # With this curvature a step is near log(observed / expected), however far they differ.
    return observed - expected, (observed + expected) / 2


def _sums(regression: AbstractRegression, terms: Terms, observed: ByRow, expected: ByRow) -> tuple:
    """Return each state's weight, gradient and information."""
    residual, curvature = _contrast(observed, expected)
    free = np.nonzero(structure(regression.layout).is_free.reshape(residual.shape[:2]))
    _, slopes = along_coordinates(
        lambda step: moved(regression, step).predictors(terms).reshape(residual.shape)[free],
        jnp.zeros_like(stack(regression)),
    )
    by_state = 1.0 * (np.arange(len(residual))[:, None] == free[0])
    information = jnp.tensordot(by_state, weighted_moments(curvature[free], slopes)[2], 1)
    gradient = by_state @ weighted_sums(residual[free], [*slopes])
    return curvature.sum((1, 2)), gradient, information


def _linear_sums(regression: Linear, features: Terms, observed: ByRow, expected: ByRow) -> tuple:
    """Return what `_sums` does and the bounds of `Counted`, for a linear regression."""
    first, second, place = distinct_pairs(len(features))
    counts = [c.reshape(-1, c.shape[-1]) for c in (observed, expected)]
    sums = cross_sums(counts, features[first] * features[second])
    observed, expected = (s.reshape(*observed.shape[:-1], -1)[..., place] for s in sums)
    (feature, outcome), (residual, curvature) = _places(regression), _contrast(observed, expected)

    def by_coordinate(squares: Array) -> Float[Array, "states p p"]:
        pairs = squares[:, outcome[:, None], feature[:, None], feature[None]]
        return pairs * (outcome[:, None] == outcome[None])[None]

    weight, gradient = curvature[..., 0, 0].sum(1), residual[:, outcome, 0, feature]
    return weight, gradient, by_coordinate(curvature), expected, (features[1:] ** _POWER).sum(1)


def _places(regression: PyTree) -> tuple[np.ndarray, np.ndarray]:
    """Return the term (0 is the intercept) and the outcome of each coordinate of a regression."""
    n_outcomes = math.prod(regression.layout.shape[1:])
    numbers = np.arange((1 + len(regression.slopes)) * n_outcomes).reshape(-1, 1, n_outcomes)
    return np.divmod(np.asarray(stack(regression, list(numbers)))[0], n_outcomes)
