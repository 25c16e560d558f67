"""Values recorded to a unit, such as whole days."""

import numbers
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import AbstractMargin, Fault, PerState, outside_support
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.logspace import log_interval

# How far above the recorded value its interval ends, in steps.
_REACH = {"nearest": 0.5, "up": 0.0, "down": 1.0}


class Rounded(AbstractMargin):
    """A value stands for its interval of `margin`, cut to the support.

    With a `step` of 1, a recorded 3 is 2.5 to 3.5 under `how="nearest"`, 2 to 3 under `"up"` and
    3 to 4 under `"down"`. The likelihood is that interval's probability, so ties do no harm.
    """

    margin: AbstractMargin
    step: float = eqx.field(static=True)
    how: str = eqx.field(static=True)

    def __init__(self, margin: AbstractMargin, step: float = 1, how: str = "nearest"):
        if not isinstance(margin, AbstractMargin) or margin.spacing is not None:
            raise ModelError(f"Rounded wraps a continuous margin such as Gamma(), not {margin!r}.")
        if not (isinstance(step, numbers.Real) and 0 < float(step) < np.inf):
            raise ModelError(f"Rounded's step must be a positive number, but is {step!r}.")
        if how not in _REACH:
            raise ModelError(f"Rounded's how must be one of {list(_REACH)}, but is {how!r}.")
        self.margin, self.step, self.how = margin, float(step), how

    @property
    def spacing(self) -> float:
        return self.step

    @property
    def _reach(self) -> float:
        return _REACH[self.how] * self.step

    def log_tails(self, y: Scalar) -> tuple[Scalar, Scalar]:
        (low, high), edge = self.margin.support, y + self._reach
        below, above = edge <= low, edge >= high
        inside = float(np.clip(1, np.nextafter(low, high), (max(low, 0) + high) / 2))
        log_cdf, log_survival = self.margin.log_tails(jnp.where(below | above, inside, edge))
        return (
            jnp.where(below, -jnp.inf, jnp.where(above, 0, log_cdf)),
            jnp.where(below, 0, jnp.where(above, -jnp.inf, log_survival)),
        )

    def log_prob(self, y: Scalar) -> Scalar:
        return log_interval(self.log_tails(y - self.step), self.log_tails(y))

    def quantile(self, u: Scalar) -> Scalar:
        return self.step * jnp.ceil((self.margin.quantile(u) - self._reach) / self.step) + 0.0

    def faults(self, values: Float[np.ndarray, " rows"], in_copula: bool) -> Sequence[Fault]:
        (low, high), upper = self.margin.support, values + self._reach
        return [
            outside_support(values, self.margin),
            (
                (upper <= low) | (upper - self.step >= high),
                f"No value of {type(self.margin).__name__} rounds {self.how} to this. Use "
                'how="nearest", or the direction in which the column was rounded.',
            ),
        ]

    def location(self) -> PerState:
        return self.margin.location()

    def damping(self) -> list[Any]:
        return self.margin.damping()

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        # Two points in each interval keep a cluster of ties from starting without width.
        upper = jnp.minimum(y + self._reach, self.margin.support[1])
        lower = jnp.maximum(y + self._reach - self.step, self.margin.support[0])
        points = jnp.concatenate([0.8 * lower + 0.2 * upper, 0.2 * lower + 0.8 * upper])
        negligible = jnp.asarray(1e-3 * min(self.step, 1))
        unlimited = Spread(negligible, negligible, negligible, spread.quantiles)
        started = self.margin.start(points, jnp.tile(weights / 2, 2), unlimited)
        return self.replace(margin=started)
