"""Emissions that are independent given the state."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import (
    AbstractEmission,
    ArrayRows,
    Drawn,
    Index,
    OnRows,
    Visits,
    check_distinct,
    check_emission,
    combine_each,
    distribute_each,
)
from copulahmm_jax.emissions.built_in import AbstractBuiltInEmission
from copulahmm_jax.margins.base import PerState


class AbstractProduct(AbstractBuiltInEmission):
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

    def route_arrays(self, rows: ArrayRows) -> tuple[list[PyTree], list[ArrayRows]]:
        routings, by_part = zip(*(part.route_arrays(rows) for part in self.parts()), strict=True)
        return [*routings], [factor_rows for part in by_part for factor_rows in part]

    @property
    def n_factors(self) -> int:
        return sum(part.n_factors for part in self.parts())

    def combine(self, routing: list[PyTree], log_probs: Sequence[OnRows]) -> tuple[OnRows, PyTree]:
        by_part, saved = combine_each(self.parts(), routing, log_probs)
        return jnp.asarray(sum(by_part)), saved

    def distribute(self, routing: list[PyTree], saved: PyTree, weights: OnRows) -> list[OnRows]:
        return distribute_each(self.parts(), routing, saved, [weights] * len(routing))

    def sample_columns(self, key: PRNGKeyArray, number: Scalar, elapsed: Scalar) -> Drawn:
        parts, drawn = self.parts(), {}
        for part, part_key in zip(parts, jax.random.split(key, len(parts)), strict=True):
            drawn |= part.sample_columns(part_key, number, elapsed)
        return drawn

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
