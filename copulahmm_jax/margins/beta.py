"""Shares."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.margins.base import Flags, PerState, Tails, weighted_mean_and_variance
from copulahmm_jax.margins.exponential_family import AbstractExponentialFamily
from copulahmm_jax.margins.spread import Spread, narrowest_concentrated
from copulahmm_jax.numerics.beta import beta_log_tails
from copulahmm_jax.numerics.elementary import log, log1p
from copulahmm_jax.numerics.stirling import log_beta
from copulahmm_jax.parameters.constraints import positive
from copulahmm_jax.parameters.part import Learned, parameter


class Beta(AbstractExponentialFamily):
    r"""Density $\propto y^{a-1} (1 - y)^{b-1}$, with `concentration1` a and `concentration0` b."""

    support = (0, 1)
    width_parameter = "concentration1"

    concentration1: Learned[PerState] = parameter(positive)
    concentration0: Learned[PerState] = parameter(positive)

    def log_prob(self, y: Scalar) -> Scalar:
        return self.expected_log_prob(jnp.ones(()), self.features(y))

    def log_tails(self, y: Scalar) -> Tails:
        log_y, log_rest = self.features(y)
        return beta_log_tails(self.concentration1, self.concentration0, log_y - log_rest)

    def location(self) -> PerState:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    def width(self) -> PerState:
        return jnp.sqrt(1 / self.concentration1 + 1 / self.concentration0)

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        mean, rest = weights @ y, weights @ (1 - y)
        _, variance = weighted_mean_and_variance(self.working_scale(y), weights, spread)
        # The logit's variance is about the sum of 1/c + 1/c² over the two concentrations c.
        first, second = 1 / mean + 1 / rest, 1 / mean**2 + 1 / rest**2
        total = (first + jnp.sqrt(first**2 + 4 * variance * second)) / (2 * variance)
        return self.started(concentration1=total * mean, concentration0=total * rest)

    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        return log(y), log1p(-y)

    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState:
        a, b = self.concentration1, self.concentration0
        return (a - 1) * totals[0] + (b - 1) * totals[1] - weight * log_beta(a, b)

    def collapsed(self, spread: Spread) -> Flags:
        is_noise = self.width() < narrowest_concentrated()
        return self.can_narrow() & is_noise | super().collapsed(spread)
