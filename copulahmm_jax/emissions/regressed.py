"""A factor whose parameters depend on covariates: the same factor, evaluated row by row."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import ArrayRows, Index, OnRows
from copulahmm_jax.emissions.factor import AbstractFactor, Positions
from copulahmm_jax.emissions.scored import AbstractScoredFactor
from copulahmm_jax.margins.base import Flags, PerState
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.parameters.part import expand, parameters_of
from copulahmm_jax.parameters.regression import (
    at_centre,
    encode_terms,
    map_regressions,
    regressions_of,
    with_intercepts,
)


class RegressedRows(NamedTuple):
    own: Any
    terms: list[Float[Array, "*blocks terms rows"]]


class Regressed(AbstractScoredFactor):
    """Starts, penalties and checks are those of the factor at the covariates' centre."""

    factor: AbstractFactor

    @property
    def centre(self) -> AbstractFactor:
        return at_centre(self.factor)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.factor.columns

    def encode(self, panel: Panel, index: Index) -> tuple[RegressedRows, Any]:
        cells, shared = self.factor.encode(panel, index)
        terms = [encode_terms(each, panel, index) for each in regressions_of(self)]
        return RegressedRows(cells, terms), shared

    def encode_arrays(self, rows: ArrayRows) -> tuple[RegressedRows, PyTree]:
        cells, shared = self.factor.encode_arrays(rows)
        return RegressedRows(cells, [*map(rows.design_terms, regressions_of(self))]), shared

    def survey_arrays(self, rows: ArrayRows, everywhere: ArrayRows) -> PyTree:
        return self.centre.survey_arrays(rows, everywhere)

    def precompute(self, shared: Any) -> tuple[AbstractFactor, Any]:
        return expand(self.factor), shared

    def log_density(self, tables: tuple[AbstractFactor, Any], cells: RegressedRows) -> OnRows:
        factor, shared = tables
        return self._by_row(lambda f, own: f.log_density(f.precompute(shared), own), factor, cells)

    @property
    def has_cdf(self) -> bool:
        return self.factor.has_cdf

    def turns(self, shared: Any, cells: RegressedRows, order: Sequence[str]) -> ConditionalCDFs:
        return self._by_row(lambda f, own: f.turns(shared, own, order), expand(self.factor), cells)

    @staticmethod
    def _by_row(
        function: Callable[[Any, Any], Any], factor: AbstractFactor, cells: RegressedRows
    ) -> Any:
        def one(own: Any, terms: list[Array]) -> Any:
            here = map_regressions(lambda regression, x: regression.at(x), factor, terms)
            block = jax.tree.map(lambda cell, axis: jnp.expand_dims(cell, axis), own, axes)
            return jax.tree.map(lambda by_row: by_row[..., 0], function(here, block))

        # RegressedRows lie on the last axis, but for the masks of seen cells.
        axes = jax.tree.map(
            lambda node: jax.tree.map(lambda _: 0, node) if isinstance(node, Gaps) else -1,
            cells.own,
            is_leaf=lambda node: isinstance(node, Gaps),
        )
        return jax.vmap(one, (axes, -1), -1)(*cells)

    def start(self, cells: RegressedRows, shared: Any, weights: OnRows, spread: Any) -> Self:
        started = with_intercepts(
            self.factor, self.centre.start(cells.own, shared, weights, spread)
        )
        return self.replace(factor=map_regressions(lambda each: each.without_effect(), started))

    def sized_for(self, spread: Any) -> Self:
        return self.replace(factor=with_intercepts(self.factor, self.centre.sized_for(spread)))

    def damping(self) -> list[Any]:
        own = dict(zip(map(id, parameters_of(self.centre)), self.centre.damping(), strict=True))
        return [own.get(id(p), np.zeros(p.layout.shape)) for p in parameters_of(self)]

    def stages(self) -> tuple[Any, Any | None]:
        first, second = self.factor.stages()
        return (self, None) if second is None else (first, second)

    def n_rows(self, cells: RegressedRows) -> int:
        return cells.terms[0].shape[-1]

    def row_size(self, panel: Panel) -> int:
        return self.centre.row_size(panel) + sum(len(p.layout.active) for p in parameters_of(self))

    def seen(self, cells: RegressedRows) -> Bool[Array, " rows"] | bool:
        return self.centre.seen(cells.own)

    def signature(self) -> Hashable:
        return Regressed, self.centre.signature()

    def measures(self) -> dict[str, float | None]:
        return self.centre.measures()

    def survey(self, panel: Panel, rows: Positions) -> Any:
        return self.centre.survey(panel, rows)

    def check_estimable(self, panel: Panel, rows: Positions) -> None:
        self.centre.check_estimable(panel, rows)

    def penalty(self, spread: Any) -> PerState | float:
        return self.centre.penalty(spread)

    def collapsed(self, spread: Any) -> Flags:
        return self.centre.collapsed(spread)


def as_term(factor: AbstractFactor) -> AbstractFactor:
    return Regressed(factor) if factor.varies_by_row else factor
