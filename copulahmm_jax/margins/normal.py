"""Margins that are normal on some scale."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.margins.base import PerState, weighted_mean_and_variance
from copulahmm_jax.margins.exponential_family import AbstractExponentialFamily
from copulahmm_jax.margins.spread import SMALLEST_WIDTH, Spread
from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.normal import LOG_ROOT_TWO_PI, normal_log_tails
from copulahmm_jax.numerics.sums import ratio
from copulahmm_jax.parameters.constraints import AnyArray, positive, real
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import Prior, no_data


class AbstractNormal(AbstractExponentialFamily):
    width_parameter = "scale"

    loc: Learned[PerState] = parameter(real)
    scale: Learned[PerState] = parameter(positive)

    @abc.abstractmethod
    def working_scale(self, values: AnyArray) -> AnyArray: ...

    def normal_score(self, y: Scalar) -> Scalar:
        return (self.working_scale(jnp.asarray(y)) - self.loc) * (1 / self.scale)

    def log_tails(self, y: Scalar) -> tuple[Scalar, Scalar]:
        return normal_log_tails(self.normal_score(y))

    def _working_log_prob(self, y: Scalar) -> Scalar:
        return -(self.normal_score(y) ** 2) / 2 - self.coordinates("scale") - LOG_ROOT_TWO_PI

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        mean, variance = weighted_mean_and_variance(self.working_scale(y), weights, spread)
        located = self.started(loc=mean)
        return located.started(scale=jnp.sqrt(variance + (mean - located.loc) ** 2))

    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        # Sums about each state's own mean lose nothing, however far it is from the origin.
        residual = self.working_scale(y) - self.loc[:, None]
        return self.loc[:, None], residual, residual**2

    def _about(self, weight: PerState, totals: Sequence[PerState]) -> tuple[PerState, PerState]:
        """Σ w r and Σ w r² for r = y - loc."""
        anchors, first, second = totals
        shift = ratio(anchors, weight) - self.loc
        return first + weight * shift, second + shift * (2 * first + weight * shift)

    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState:
        squares = self._about(weight, totals)[1]
        return -weight * self.coordinates("scale") - squares / self.scale**2 / 2

    def maximise(self, weight: PerState, totals: Sequence[PerState], prior: Prior) -> Self:
        loc, scale, precision = self.stored("loc"), self.stored("scale"), self.scale**-2
        precision = precision / precision.max() if loc.layout.ties else 1
        shift = ratio(
            loc.pool(self._about(weight, totals)[0] * precision), loc.pool(weight * precision)
        )
        located = self.replace(loc=loc.with_value(self.loc + shift, loc.pool(weight) > no_data()))

        squares = located._about(weight, totals)[1] + prior.rows * prior.spread.variance
        rows = scale.pool(weight + prior.rows)
        least = (SMALLEST_WIDTH * prior.spread.resolution) ** 2
        variance = jnp.maximum(ratio(scale.pool(squares), rows), least)
        return located.replace(scale=scale.with_value(jnp.sqrt(variance), rows > no_data()))

    def damping(self) -> list[Any]:
        return [self.scale**-2, 0 * self.scale]

    def location(self) -> PerState:
        return self.loc

    def width(self) -> PerState:
        return self.scale


class Normal(AbstractNormal):
    """The normal law with mean `loc` and standard deviation `scale`."""

    def working_scale(self, values: AnyArray) -> AnyArray:
        return values

    def log_prob(self, y: Scalar) -> Scalar:
        return self._working_log_prob(y)

    def quantile(self, u: Scalar) -> Scalar:
        return self.loc + self.scale * ndtri(u)


class LogNormal(AbstractNormal):
    """The law of exp(X), for X normal with mean `loc` and standard deviation `scale`."""

    support = (0, np.inf)

    def working_scale(self, values: AnyArray) -> AnyArray:
        return np.log(values) if isinstance(values, np.ndarray) else log(values)

    def log_prob(self, y: Scalar) -> Scalar:
        return self._working_log_prob(y) - log(y)

    def quantile(self, u: Scalar) -> Scalar:
        return jnp.exp(self.loc + self.scale * ndtri(u))

    def location(self) -> PerState:
        return jnp.exp(self.loc)
