"""Margins whose M-step needs only sums over the rows."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.margins.base import AbstractMargin, PerState
from copulahmm_jax.numerics.sums import weighted_sums
from copulahmm_jax.parameters.term import Prior, ascend, no_data


class AbstractExponentialFamily(AbstractMargin):
    """A margin whose M-step needs only weighted sums of a few features."""

    @abc.abstractmethod
    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        """Arrays that broadcast to [states, rows]."""

    def sums(self, y: Float[Array, " rows"], weights: Float[Array, "states rows"]) -> list[Array]:
        """The weight in each state, then the total of each feature."""
        return list(weighted_sums(weights, [1, *self.features(y)]).T)

    @abc.abstractmethod
    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState: ...

    def maximise(self, weight: PerState, totals: Sequence[PerState], prior: Prior) -> Self:
        """By Newton's method, unless the family has a closed form."""
        weight, *totals = (jnp.where(weight > no_data(), sums, 0) for sums in (weight, *totals))

        def objective(margin: Self) -> Scalar:
            penalty = prior.rows * margin.penalty(prior.spread)
            return (margin.expected_log_prob(weight, totals) + penalty).sum()

        return ascend(self, objective)
