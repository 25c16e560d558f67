"""Measurements with outliers."""

from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.margins.base import AbstractMargin, PerState, Tails, weighted_mean_and_variance
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.student import student_log_density, student_log_tails, student_quantile
from copulahmm_jax.parameters.constraints import positive, real
from copulahmm_jax.parameters.part import Learned, parameter

START_DF = 5.0
START_ROUNDS = 12


class StudentT(AbstractMargin):
    """The law of `loc + scale * T`, for T Student's t with `df` degrees of freedom."""

    width_parameter = "scale"

    df: Learned[PerState] = parameter(positive)
    loc: Learned[PerState] = parameter(real)
    scale: Learned[PerState] = parameter(positive)

    def log_prob(self, y: Scalar) -> Scalar:
        return student_log_density(self.df, (y - self.loc) / self.scale) - self.coordinates("scale")

    def log_tails(self, y: Scalar) -> Tails:
        return student_log_tails(self.df, (y - self.loc) / self.scale)

    def quantile(self, u: Scalar) -> Scalar:
        return self.loc + self.scale * student_quantile(self.df, jnp.log(u), jnp.log1p(-u))

    def location(self) -> PerState:
        return self.loc

    def width(self) -> PerState:
        return self.scale

    def damping(self) -> list[Any]:
        return [0 * self.df, self.scale**-2, 0 * self.scale]

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        # A few rounds of reweighting take the outliers out of the moments.
        def reweight(_: Any, moments: tuple[PerState, PerState]) -> tuple[PerState, PerState]:
            mean, variance = moments
            own = weights / (START_DF + (y - mean[:, None]) ** 2 / variance[:, None])
            return weighted_mean_and_variance(y, own / own.sum(1, keepdims=True), spread)

        moments = weighted_mean_and_variance(y, weights, spread)
        mean, variance = lax.fori_loop(0, START_ROUNDS, reweight, moments)
        located = self.started(df=jnp.array(START_DF), loc=mean)
        return located.started(scale=jnp.sqrt(variance + (mean - located.loc) ** 2))
