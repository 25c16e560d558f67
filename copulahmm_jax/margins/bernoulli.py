"""Yes or no."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.margins.base import Fault, PerState, Values
from copulahmm_jax.margins.exponential_family import AbstractExponentialFamily
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.sums import ratio
from copulahmm_jax.parameters.constraints import smallest_probability, unit_interval
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import Prior, no_data


class Bernoulli(AbstractExponentialFamily):
    """1 with probability `probs`, else 0. The column may also hold true/false or yes/no."""

    support = (0, 1)

    probs: Learned[PerState] = parameter(unit_interval)

    @property
    def spacing(self) -> float:
        return 1.0

    def log_prob(self, y: Scalar) -> Scalar:
        no, yes = log_masses(self.coordinates("probs"))
        return jnp.where(y == 0, no, jnp.where(y == 1, yes, -jnp.inf))

    def log_tails(self, y: Scalar) -> tuple[Scalar, Scalar]:
        no, yes = log_masses(self.coordinates("probs"))
        log_cdf = jnp.where(y < 0, -jnp.inf, jnp.where(y < 1, no, 0))
        return log_cdf, jnp.where(y < 0, 0, jnp.where(y < 1, yes, -jnp.inf))

    def quantile(self, u: Scalar) -> Scalar:
        return jnp.where(u > 1 - self.probs, 1.0, 0.0)

    def read(self, panel: Panel, column: str) -> Float[np.ndarray, " rows"]:
        return panel.flags(column)

    def faults(self, values: Float[np.ndarray, " rows"], in_copula: bool) -> Sequence[Fault]:
        return []

    def location(self) -> PerState:
        return self.probs

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        # A cluster is often pure, and EM would not leave a probability of 0 or 1.
        return self.started(probs=0.7 * weights @ y + 0.28 * spread.quantiles.mean() + 0.01)

    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        return 1 - y, y

    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState:
        return expected_log_mass(self.coordinates("probs"), *totals)

    def maximise(self, weight: PerState, totals: Sequence[PerState], prior: Prior) -> Self:
        return self.replace(probs=fit_odds(self.stored("probs"), *totals))


def log_masses(logit: Values) -> tuple[Values, Values]:
    """Of a no and of a yes. An infinite logit is a structural zero."""
    is_certain = jnp.isinf(logit)
    finite = jnp.where(is_certain, 0, logit)
    no = jnp.where(is_certain, jnp.minimum(-logit, 0), jax.nn.log_sigmoid(-finite))
    return no, jnp.where(is_certain, jnp.minimum(logit, 0), jax.nn.log_sigmoid(finite))


def expected_log_mass(logit: Values, n_no: Values, n_yes: Values) -> Values:
    no, yes = (jnp.where(mass > -jnp.inf, mass, 0) for mass in log_masses(logit))
    return n_no * no + n_yes * yes


def fit_odds(probs: Parameter, n_no: Values, n_yes: Values) -> Parameter:
    """The share of yeses; a probability without counts stays."""
    rows = probs.pool(n_no + n_yes)
    no, yes = (
        jnp.maximum(ratio(probs.pool(n), rows), smallest_probability()) for n in (n_no, n_yes)
    )
    return probs.with_coordinates(
        jnp.where(rows > no_data(), jnp.log(yes) - jnp.log(no), probs.coordinates)
    )
