"""Emissions that are independent given the state."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import (
    AbstractEmission,
    Index,
    Reading,
    Visits,
    check_distinct,
    check_emission,
)
from copulahmm_jax.margins.base import PerState


class AbstractProduct(AbstractEmission):
    @abc.abstractmethod
    def parts(self) -> Sequence[AbstractEmission]: ...

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for part in self.parts() for column in part.value_columns)

    def factors(self) -> list[Any]:
        return [factor for part in self.parts() for factor in part.factors()]

    def can_score(self, panel: Panel) -> Bool[np.ndarray, " rows"]:
        return np.logical_and.reduce([part.can_score(panel) for part in self.parts()])

    def contexts(self) -> list[str]:
        return [context for part in self.parts() for context in part.contexts()]

    def route(self, panel: Panel, index: Index) -> tuple[list[Any], list[Index]]:
        routes = [part.route(panel, index) for part in self.parts()]
        return [routing for routing, _ in routes], [own for _, each in routes for own in each]

    def combine(self, routing: list[Any], readings: Iterator[Reading]) -> Reading:
        parts = [p.combine(own, readings) for p, own in zip(self.parts(), routing, strict=True)]
        log_density = jnp.asarray(sum(density for density, _ in parts))
        return log_density, lambda weights: [
            s for _, summarise in parts for s in summarise(weights)
        ]

    def draw(self, rng: np.random.Generator, visits: Visits) -> dict[Any, Any]:
        return {k: v for part in self.parts() for k, v in part.draw(rng, visits).items()}

    def location(self) -> PerState:
        return self.parts()[0].location()


class Product(AbstractProduct):
    """Emissions on different columns, independent of each other given the state."""

    emissions: tuple[AbstractEmission, ...]

    def __init__(self, *emissions: AbstractEmission):
        for emission in emissions:
            check_emission(emission, "Each part of a Product")
        self.emissions = emissions
        check_distinct(self.columns, "This Product", may_be_empty=bool(emissions))

    def parts(self) -> Sequence[AbstractEmission]:
        return self.emissions
