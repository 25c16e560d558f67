"""More zeros than a family gives."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import Column, Fault, PerState, Tails
from copulahmm_jax.margins.bernoulli import Bernoulli, log_masses
from copulahmm_jax.margins.categorical import Categorical
from copulahmm_jax.margins.rounded import off_grid_beside_zeros
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.margins.wrapper import AbstractWrapper
from copulahmm_jax.numerics.logspace import Values, log1mexp, logsumexp
from copulahmm_jax.parameters.constraints import AnyArray, unit_interval
from copulahmm_jax.parameters.part import Learned, parameter


class ZeroInflated(AbstractWrapper):
    """Exactly 0 with probability `probs`, and otherwise a draw from `margin`.

    A discrete or rounded `margin` keeps its own zeros, which add to these.
    """

    probs: Learned[PerState] = parameter(unit_interval)

    def __check_init__(self) -> None:
        if isinstance(self.margin, Bernoulli | Categorical):
            name = type(self.margin).__name__
            raise ModelError(f"{name} already gives each value its own probability. Use it alone.")

    @property
    def has_zero_mass(self) -> bool:
        return True

    @property
    def has_thin_masses(self) -> bool:
        return True

    def _inflated(self, log_mass: Values, holds_zero: Any) -> Values:
        """The log probability of an event, from that under `margin`."""
        log_rest, log_zero = log_masses(self.coordinates("probs"))
        terms = jnp.broadcast_arrays(log_rest + log_mass, jnp.where(holds_zero, log_zero, -jnp.inf))
        return logsumexp(jnp.stack(terms), 0)

    @property
    def _has_own_zero(self) -> bool:
        return self.spacing is not None and self.support[0] <= 0 <= self.support[1]

    def _holds_zero(self, y: Values) -> Any:
        return y == 0 if self.spacing is None else (y >= 0) & (y < self.spacing)

    def log_prob(self, y: Scalar) -> Scalar:
        if self._has_own_zero:
            return self._inflated(self.margin.log_prob(y), self._holds_zero(y))
        log_rest, log_zero = log_masses(self.coordinates("probs"))
        log_prob = self.margin.log_prob(jnp.where(y == 0, self.interior, y))
        return jnp.where(y == 0, log_zero, log_rest + log_prob)

    def log_probs_at(self, levels: Float[Array, " levels"]) -> Float[Array, " levels"]:
        if self._has_own_zero:
            return self._inflated(self.margin.log_probs_at(levels), self._holds_zero(levels))
        return jnp.vectorize(lambda y: self.log_prob(y))(levels)

    def log_masses(self, edges: Float[Array, " n+1"]) -> Float[Array, " n"]:
        return self._inflated(self.margin.log_masses(edges), (edges[:-1] < 0) & (edges[1:] >= 0))

    def log_tails(self, y: Scalar) -> Tails:
        tails = self._inflated(jnp.stack(super().log_tails(y)), jnp.stack([y >= 0, y < 0]))
        # A sum that is near 1 has lost the digits of its logarithm.
        is_larger = tails > tails[::-1]
        tails = jnp.where(is_larger, log1mexp(tails.min()), tails)
        return tails[0], tails[1]

    def quantile(self, u: Scalar) -> Scalar:
        rest = 1 - self.probs
        below = 0.0
        if self.support[0] < 0:
            below = rest * jnp.exp(super().log_tails(jnp.zeros(()))[0])
        is_zero = (u >= below) & (u <= below + self.probs)
        share = jnp.where(u < below, u, u - self.probs) / jnp.where(is_zero, 1, rest)
        share = jnp.where(is_zero, 0.5, jnp.minimum(share, 1 - jnp.finfo(float).epsneg))
        return jnp.where(is_zero, 0, self.margin.quantile(share))

    def estimates(self, column: str) -> Iterator[tuple[str, np.ndarray]]:
        yield from super().estimates(column)
        yield f"P({column} is an extra 0)", np.asarray(self.probs)

    def faults(self, values: Column, in_copula: bool) -> Sequence[Fault]:
        others = np.where(values == 0, np.nan, values)
        (is_outside, problem), *rest = self.margin.faults(others, in_copula)
        if (self.stored("probs").layout.held == 1).all():
            is_outside = ~np.isnan(others)
            problem = (
                "ZeroInflated has probs of exactly 1, which fitting never moves, so only zeros are "
                "possible. Start from less than 1, or leave probs out."
            )
        if self.is_rounded:
            rest.append(off_grid_beside_zeros(values, self.spacing or 1))
        return [(is_outside, problem), *rest]

    def working_scale(self, values: AnyArray) -> AnyArray:
        """NaN for the zeros, which say nothing of a continuous margin's spread."""
        return super().working_scale(np.where((values == 0) & self.has_points, np.nan, values))

    def location(self) -> PerState:
        return (1 - self.probs) * super().location()

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        # Where the margin has zeros of its own, half of them go to each part.
        extra = (y == 0) * (0.5 if self._has_own_zero else 1.0)
        rest = weights * (1 - extra) + jnp.finfo(float).tiny ** 0.5
        values = y if self._has_own_zero else jnp.where(y == 0, spread.quantiles[-1], y)
        started = super().start(values, rest / rest.sum(1, keepdims=True), spread)
        return started.started(probs=0.05 + 0.85 * weights @ extra)

    def damping(self) -> list[Any]:
        return [*super().damping(), np.zeros(self.stored("probs").layout.shape)]
