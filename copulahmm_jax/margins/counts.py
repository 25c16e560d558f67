"""Counts."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.margins.base import AbstractMargin, PerState, Tails, weighted_mean_and_variance
from copulahmm_jax.margins.exponential_family import AbstractExponentialFamily
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.beta import beta_log_tails, log_beta_kernel
from copulahmm_jax.numerics.gamma import gamma_log_tails
from copulahmm_jax.numerics.sums import ratio
from copulahmm_jax.parameters.constraints import positive, smallest_probability
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import Prior, no_data


def _lifted(mean: PerState, spread: Spread) -> PerState:
    """A cluster is often all zeros, and EM would not leave a mean of 0."""
    return jnp.maximum(mean, 0.1 * jnp.clip(spread.quantiles.mean(), 0.01, 1))


class Poisson(AbstractExponentialFamily):
    """Counts whose mean and variance are `rate`."""

    support = (0, np.inf)

    rate: Learned[PerState] = parameter(positive)

    @property
    def spacing(self) -> float:
        return 1.0

    def log_prob(self, y: Scalar) -> Scalar:
        return self.expected_log_prob(jnp.ones(()), [y]) - lax.lgamma(y + 1.0)

    def log_tails(self, y: Scalar) -> Tails:
        log_survival, log_cdf = gamma_log_tails(jnp.floor(lax.stop_gradient(y)) + 1, self.rate)
        return log_cdf, log_survival

    def location(self) -> PerState:
        return self.rate

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        return self.started(rate=_lifted(weights @ y, spread))

    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        return (y,)

    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState:
        return totals[0] * self.coordinates("rate") - weight * self.rate

    def maximise(self, weight: PerState, totals: Sequence[PerState], prior: Prior) -> Self:
        rate = self.stored("rate")
        rows = rate.pool(weight)
        mean = jnp.maximum(ratio(rate.pool(totals[0]), rows), smallest_probability())
        return self.replace(rate=rate.with_value(mean, rows > no_data()))


class NegativeBinomial(AbstractMargin):
    """Counts with this `mean` and the variance mean + mean² / `concentration`.

    As the concentration grows it tends to the Poisson law.
    """

    support = (0, np.inf)

    mean: Learned[PerState] = parameter(positive)
    concentration: Learned[PerState] = parameter(positive)

    @property
    def spacing(self) -> float:
        return 1.0

    @property
    def _logit(self) -> Scalar:
        return self.coordinates("concentration") - self.coordinates("mean")

    def log_prob(self, y: Scalar) -> Scalar:
        kernel = log_beta_kernel(self.concentration, y + 1.0, self._logit)
        return kernel - jnp.log(self.concentration + y) - jax.nn.log_sigmoid(-self._logit)

    def log_tails(self, y: Scalar) -> Tails:
        return beta_log_tails(self.concentration, jnp.floor(y) + 1, self._logit)

    def location(self) -> PerState:
        return self.mean

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        mean, variance = weighted_mean_and_variance(y, weights, spread)
        mean = _lifted(mean, spread)
        # Clustering cuts off the tails, so start with at least half again Poisson's variance.
        return self.started(mean=mean, concentration=mean / jnp.maximum(variance / mean - 1, 0.5))
