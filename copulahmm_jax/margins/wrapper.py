"""A margin that changes a few things about another."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float, Int, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import (
    AbstractMargin,
    Column,
    Fault,
    Flags,
    PerState,
    Sides,
    Tails,
    Values,
)
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.part import parameters_of


class AbstractWrapper(AbstractMargin):
    """Passes everything on to `margin`. Its `log_tails` take any value."""

    margin: AbstractMargin

    def layers(self) -> list[AbstractMargin]:
        """This wrapper, those inside it, and last the family."""
        inner = self.margin
        return [self, *(inner.layers() if isinstance(inner, AbstractWrapper) else [inner])]

    def __check_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.margin, AbstractMargin):
            raise ModelError(f"{name} wraps a margin such as Gamma(), not {self.margin!r}.")
        if any(type(layer) is type(self) for layer in self.layers()[1:]):
            raise ModelError(f"This margin is {name} twice. Use one {name}.")

    def log_prob(self, y: Scalar) -> Scalar:
        return self.margin.log_prob(y)

    def log_tails(self, y: Scalar) -> Tails:
        return self.margin.log_tails_anywhere(y)

    def log_tails_anywhere(self, y: Scalar) -> Tails:
        return self.log_tails(y)

    def log_masses(self, edges: Float[Array, " n+1"]) -> Float[Array, " n"]:
        return self.margin.log_masses(edges)

    def log_probs_at(self, levels: Float[Array, " levels"]) -> Float[Array, " levels"]:
        return self.margin.log_probs_at(levels)

    def quantile(self, u: Scalar) -> Scalar:
        return self.margin.quantile(u)

    @property
    def support(self) -> tuple[float, float]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.margin.support

    @property
    def spacing(self) -> float | None:
        return self.margin.spacing

    @property
    def has_intervals(self) -> bool:
        return True

    @property
    def has_zero_mass(self) -> bool:
        return self.margin.has_zero_mass

    @property
    def is_censored(self) -> bool:
        return self.margin.is_censored

    @property
    def is_rounded(self) -> bool:
        return self.margin.is_rounded

    @property
    def has_thin_masses(self) -> bool:
        return self.margin.has_thin_masses

    @property
    def interior(self) -> float:
        return self.margin.interior

    def events(self, column: str) -> list[str]:
        """What this wrapper scores by a probability where a plain margin would not."""
        return []

    def measures(self, column: str) -> dict[str, float | None]:
        events = [
            e for w in self.layers() if isinstance(w, AbstractWrapper) for e in w.events(column)
        ]
        if self.has_zero_mass and self.has_points:
            events.append(f"whether {column} is 0")
        return {column: self.spacing} | dict.fromkeys(events, 1.0)

    def estimates(self, column: str) -> Iterator[tuple[str, np.ndarray]]:
        return self.margin.estimates(column)

    def with_levels(self, panel: Panel, column: str, needs_order: bool = False) -> Self:
        return self.replace(margin=self.margin.with_levels(panel, column, needs_order=True))

    def read(self, panel: Panel, column: str) -> Column:
        return self.margin.read(panel, column)

    def sides(self, panel: Panel, column: str) -> Int[np.ndarray, " rows"] | None:
        return self.margin.sides(panel, column)

    def write(self, values: Column, column: str) -> dict[str, Any]:
        return self.margin.write(values, column)

    def from_arrays(self, columns: Mapping[str, Array], column: str) -> tuple[Values, Sides | None]:
        return self.margin.from_arrays(columns, column)

    def to_arrays(self, value: Values, column: str) -> dict[str, Array]:
        return self.margin.to_arrays(value, column)

    def faults(self, values: Column, in_copula: bool) -> Sequence[Fault]:
        return self.margin.faults(values, in_copula)

    def working_scale(self, values: AnyArray) -> AnyArray:
        return self.margin.working_scale(values)

    def location(self) -> PerState:
        return self.margin.location()

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        if all(p.free is not None for p in parameters_of(self.margin)):
            return self
        return self.replace(margin=self.margin.start(y, weights, spread))

    def damping(self) -> list[Any]:
        return self.margin.damping()

    def penalty(self, spread: Spread) -> PerState | float:
        return self.margin.penalty(spread)

    def collapsed(self, spread: Spread) -> Flags:
        return self.margin.collapsed(spread)
