"""Yes or no."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.margins.base import AbstractExponentialFamily, Fault, PerState
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.sums import ratio
from copulahmm_jax.parameters.constraints import smallest_probability, unit_interval
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import Prior, no_data


class Bernoulli(AbstractExponentialFamily):
    """1 with probability `probs`, else 0. The column may also hold true/false or yes/no."""

    support = (0, 1)

    probs: Learned[PerState] = parameter(unit_interval)

    @property
    def spacing(self) -> float:
        return 1.0

    def _log_masses(self) -> tuple[Array, Array]:
        """Of a 0 and of a 1."""
        logit = self.coordinates("probs")
        finite = jnp.where(jnp.isinf(logit), 0, logit)
        no, yes = (
            jnp.where(
                jnp.isinf(logit), jnp.minimum(sign * logit, 0), jax.nn.log_sigmoid(sign * finite)
            )
            for sign in (-1, 1)
        )
        return no, yes

    def log_prob(self, y: Scalar) -> Scalar:
        return jnp.where(y == 0, *self._log_masses())

    def log_tails(self, y: Scalar) -> tuple[Scalar, Scalar]:
        no, yes = self._log_masses()
        log_cdf = jnp.where(y < 0, -jnp.inf, jnp.where(y < 1, no, 0))
        return log_cdf, jnp.where(y < 0, 0, jnp.where(y < 1, yes, -jnp.inf))

    def quantile(self, u: Scalar) -> Scalar:
        return jnp.where(u > 1 - self.probs, 1.0, 0.0)

    def read(self, panel: Panel, column: str) -> Float[np.ndarray, " rows"]:
        return panel.flags(column)

    def faults(self, values: Float[np.ndarray, " rows"], in_copula: bool) -> Sequence[Fault]:
        return []

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        # A cluster is often pure, and EM would not leave a probability of 0 or 1.
        return self.started(probs=0.7 * weights @ y + 0.28 * spread.quantiles.mean() + 0.01)

    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        return 1 - y, y

    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState:
        no, yes = (jnp.where(mass > -jnp.inf, mass, 0) for mass in self._log_masses())
        return totals[0] * no + totals[1] * yes

    def maximise(self, weight: PerState, totals: Sequence[PerState], prior: Prior) -> Self:
        probs = self.stored("probs")
        rows = probs.pool(weight)
        no, yes = (jnp.maximum(ratio(probs.pool(t), rows), smallest_probability()) for t in totals)
        logit = jnp.where(rows > no_data(), jnp.log(yes / no), probs.coordinates)
        return self.replace(probs=probs.with_coordinates(logit))
