"""Waiting times."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.margins.base import Fault, Flags, PerState, outside_support
from copulahmm_jax.margins.exponential_family import AbstractExponentialFamily
from copulahmm_jax.margins.spread import (
    COLLAPSED_WIDTH,
    SMALLEST_WIDTH,
    Spread,
    narrowest_concentrated,
)
from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.gamma import gamma_log_tails, gamma_quantile
from copulahmm_jax.numerics.logspace import log1mexp
from copulahmm_jax.numerics.sums import ratio
from copulahmm_jax.parameters.constraints import AnyArray, positive
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import Prior, no_data


class Exponential(AbstractExponentialFamily):
    r"""$F(y) = 1 - e^{-\lambda y}$, with $\lambda$ the `rate`; the mean is 1 / rate."""

    support = (0, np.inf)

    rate: Learned[PerState] = parameter(positive)

    def log_prob(self, y: Scalar) -> Scalar:
        return self.coordinates("rate") - self.rate * y

    def log_tails(self, y: Scalar) -> tuple[Scalar, Scalar]:
        return log1mexp(-self.rate * y), -self.rate * y

    def quantile(self, u: Scalar) -> Scalar:
        return -jnp.log1p(-u) / self.rate

    def faults(self, values: Float[np.ndarray, " rows"], in_copula: bool) -> Sequence[Fault]:
        # A zero has a density, but its rank is exactly 0, where a copula has none.
        return super().faults(values, True) if in_copula else [outside_support(values, self)]

    def working_scale(self, values: AnyArray) -> AnyArray:
        return values

    def location(self) -> PerState:
        return 1 / self.rate

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        return self.started(rate=1 / jnp.maximum(weights @ y, spread.smallest_positive))

    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        return (y,)

    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState:
        return weight * self.coordinates("rate") - self.rate * totals[0]

    def maximise(self, weight: PerState, totals: Sequence[PerState], prior: Prior) -> Self:
        rate, smallest = self.stored("rate"), prior.spread.smallest_positive
        rows = rate.pool(weight)
        mean = ratio(rate.pool(totals[0] + prior.rows * smallest), rows)
        mean = jnp.maximum(mean, SMALLEST_WIDTH * smallest)
        return self.replace(rate=rate.with_value(1 / mean, rows > no_data()))

    def penalty(self, spread: Spread) -> PerState:
        # Only exact zeros make this likelihood unbounded: add the least exposure that was seen.
        return jnp.where(self.is_live("rate"), -self.rate * spread.smallest_positive, 0)

    def collapsed(self, spread: Spread) -> Flags:
        return self.is_live("rate") & (self.location() < COLLAPSED_WIDTH * spread.smallest_positive)


class Gamma(AbstractExponentialFamily):
    r"""Density $\propto y^{\alpha - 1} e^{-\beta y}$, with `concentration` α and `rate` β."""

    support = (0, np.inf)
    width_parameter = "concentration"

    concentration: Learned[PerState] = parameter(positive)
    rate: Learned[PerState] = parameter(positive)

    def log_prob(self, y: Scalar) -> Scalar:
        return self.expected_log_prob(jnp.ones(()), self.features(y))

    def log_tails(self, y: Scalar) -> tuple[Scalar, Scalar]:
        return gamma_log_tails(self.concentration, self.rate * y)

    def quantile(self, u: Scalar) -> Scalar:
        return gamma_quantile(self.concentration, u) / self.rate

    def location(self) -> PerState:
        return self.concentration / self.rate

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        mean = weights @ y
        gap = jnp.maximum(jnp.log(mean) - weights @ jnp.log(y), 1e-3 * spread.variance)
        # Thom's approximation to the maximum-likelihood shape.
        shaped = self.started(concentration=(1 + jnp.sqrt(1 + 4 * gap / 3)) / (4 * gap))
        return shaped.started(rate=shaped.concentration / mean)

    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        return y, log(y)

    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState:
        shape = self.concentration
        normaliser = shape * self.coordinates("rate") - lax.lgamma(shape)
        return weight * normaliser + (shape - 1) * totals[1] - self.rate * totals[0]

    def width(self) -> PerState:
        return jnp.exp(-self.coordinates("concentration") / 2)

    def collapsed(self, spread: Spread) -> Flags:
        is_noise = self.width() < narrowest_concentrated()
        return self.can_narrow() & is_noise | super().collapsed(spread)
