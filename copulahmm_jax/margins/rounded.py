"""Values recorded to a unit, such as whole days."""

import numbers
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import (
    AbstractMargin,
    Column,
    Fault,
    Tails,
    is_off_grid,
    outside_support,
)
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.margins.wrapper import AbstractWrapper
from copulahmm_jax.parameters.constraints import AnyArray

# How far above the recorded value its interval ends, in steps.
_REACH = {"nearest": 0.5, "up": 0.0, "down": 1.0}


class Rounded(AbstractWrapper):
    """A value stands for its interval of `margin`, cut to the support.

    With a `step` of 1, a recorded 3 is 2.5 to 3.5 under `how="nearest"`, 2 to 3 under `"up"` and
    3 to 4 under `"down"`. The likelihood is that interval's probability, so ties do no harm.
    A value between multiples of `step` stands for an interval of the same width, placed likewise.
    """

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
    def is_rounded(self) -> bool:
        return True

    @property
    def _reach(self) -> float:
        return _REACH[self.how] * self.step

    def _upper_edge(self, y: AnyArray) -> AnyArray:
        edge = y + self._reach
        if self.how == "down" and self.has_zero_mass:  # Then 0 opens the next interval.
            return jnp.where(edge == 0, -jnp.finfo(float).tiny, edge)
        return edge

    def log_tails(self, y: Scalar) -> Tails:
        return super().log_tails(self._upper_edge(y))

    def log_probs_at(self, levels: Float[Array, " levels"]) -> Float[Array, " levels"]:
        masses = self.margin.log_masses(self._upper_edge(levels))
        return jnp.pad(masses, (1, 0), constant_values=-jnp.inf)

    def log_prob(self, y: Scalar) -> Scalar:
        return self.log_probs_at(jnp.stack([y - self.step, y]))[1]

    def quantile(self, u: Scalar) -> Scalar:
        value = self.margin.quantile(u)
        rounded = self.step * jnp.ceil((value - self._reach) / self.step) + 0.0
        return jnp.where((value == 0) & self.has_zero_mass, 0, rounded)

    def faults(self, values: Column, in_copula: bool) -> Sequence[Fault]:
        family = self.layers()[-1]
        values = np.where((values == 0) & self.has_zero_mass, np.nan, values)
        (low, high), upper = family.support, values + self._reach
        return [
            outside_support(values, family),
            (
                (upper <= low) | (upper - self.step >= high),
                f"No value of {type(family).__name__} rounds {self.how} to this. Use "
                'how="nearest", or the direction in which the column was rounded.',
            ),
            *([off_grid_beside_zeros(values, self.step)] if self.has_zero_mass else []),
        ]

    def working_scale(self, values: AnyArray) -> AnyArray:
        return values

    def _within(self, y: Float[Array, " rows"], share: float) -> Float[Array, " rows"]:
        """The point this far through each value's interval."""
        low, high = self.layers()[-1].support
        upper = jnp.clip(y + self._reach, low + 1e-3 * self.step, high)
        return share * upper + (1 - share) * jnp.maximum(y + self._reach - self.step, low)

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        # Two points in each interval keep a cluster of ties from starting without width.
        first = jnp.where((y == 0) & self.has_zero_mass, 0, self._within(y, 0.2))
        points = jnp.concatenate([first, self._within(y, 0.8)])
        negligible = jnp.asarray(1e-3 * min(self.step, 1))
        quantiles = self._within(jnp.asarray(spread.quantiles), 0.5)
        unlimited = Spread(negligible, negligible, negligible, quantiles)
        return super().start(points, jnp.tile(weights / 2, 2), unlimited)

    def penalty(self, spread: Spread) -> float:
        return 0.0

    def collapsed(self, spread: Spread) -> bool:
        return False


def off_grid_beside_zeros(values: Column, step: float) -> Fault:
    """Intervals off the grid overlap, so a small value would count among the extra zeros."""
    return (
        is_off_grid(values, step),
        f"Together, Rounded and ZeroInflated score only multiples of {step:g}. Round the column, "
        "give the step to which it was recorded, or drop Rounded.",
    )
