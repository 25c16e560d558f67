"""Waiting times whose hazard is a power of time."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.margins.base import AbstractMargin, PerState, Tails, weighted_mean_and_variance
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.logspace import log1mexp
from copulahmm_jax.parameters.constraints import positive
from copulahmm_jax.parameters.part import Learned, parameter

# The standard deviation of log y at a concentration of 1.
_LOG_WIDTH = math.pi / math.sqrt(6)


class Weibull(AbstractMargin):
    r"""$F(y) = 1 - e^{-H}$ with $H = (y / \lambda)^k$; k is `concentration` and λ `scale`."""

    support = (0, np.inf)
    width_parameter = "concentration"

    concentration: Learned[PerState] = parameter(positive)
    scale: Learned[PerState] = parameter(positive)

    def _hazard(self, y: Scalar) -> tuple[Scalar, Scalar]:
        """log H and H. Past 1e102, H goes on along its tangent, since its square must be finite."""
        log_h = self.concentration * (log(y) - self.coordinates("scale"))
        bounded = jnp.minimum(log_h, math.log(jnp.finfo(float).max) / 3)
        return log_h, jnp.exp(bounded) * (1 + (log_h - bounded))

    def log_prob(self, y: Scalar) -> Scalar:
        log_h, h = self._hazard(y)
        return self.coordinates("concentration") - log(y) + log_h - h

    def log_tails(self, y: Scalar) -> Tails:
        log_h, h = self._hazard(y)
        is_tiny = h < jnp.finfo(float).eps ** 0.5
        return jnp.where(is_tiny, log_h - h / 2, log1mexp(-jnp.where(is_tiny, 1, h))), -h

    def quantile(self, u: Scalar) -> Scalar:
        return self.scale * (-jnp.log1p(-u)) ** (1 / self.concentration)

    def location(self) -> PerState:
        return self.scale

    def width(self) -> PerState:
        return _LOG_WIDTH / self.concentration

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        mean, variance = weighted_mean_and_variance(jnp.log(y), weights, spread)
        shaped = self.started(concentration=_LOG_WIDTH / jnp.sqrt(variance))
        return shaped.started(scale=jnp.exp(mean + np.euler_gamma / shaped.concentration))
