"""A factor whose parameters depend on covariates: the same factor, evaluated row by row."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.factor import AbstractFactor, Stage
from copulahmm_jax.emissions.rows import ArrayRows, Index, OnRows, Positions
from copulahmm_jax.emissions.scored import AbstractScoredFactor
from copulahmm_jax.margins.base import Flags, PerState
from copulahmm_jax.numerics.gaussian import MissingPatterns
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.part import expand, layouts_of, parameters_of, stored_in
from copulahmm_jax.parameters.regression import (
    AwaitingEffects,
    at_centre,
    awaiting_effects,
    encode_terms,
    is_regression,
    map_regressions,
    regressions_of,
    with_intercepts,
)
from copulahmm_jax.parameters.vectors import along_coordinates, moved, stack, unstack


class RegressedRows(NamedTuple):
    """The encoded observations of a factor, and the terms of each of its regressions."""

    cells: PyTree
    terms: list[Float[Array, "*blocks terms rows"] | AwaitingEffects]


class Regressed(AbstractScoredFactor):
    """A factor with covariates. Its starts, penalties and checks are those at their centre."""

    factor: AbstractFactor

    @property
    def centre(self) -> AbstractFactor:
        return at_centre(self.factor)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.factor.columns

    def encode(self, panel: Panel, index: Index) -> tuple[RegressedRows, PyTree]:
        cells, shared = self.factor.encode(panel, index)
        terms = [encode_terms(r, panel, index) for r in regressions_of(self)]
        return RegressedRows(cells, terms), shared

    def encode_arrays(self, rows: ArrayRows) -> tuple[RegressedRows, PyTree]:
        cells, shared = self.factor.encode_arrays(rows)
        terms = [awaiting_effects(r, rows.design_terms(r)) for r in regressions_of(self)]
        return RegressedRows(cells, terms), shared

    def summarise_arrays(self, rows: ArrayRows, everywhere: ArrayRows) -> PyTree:
        return self.centre.summarise_arrays(rows, everywhere)

    def precompute(self, shared: PyTree) -> tuple[AbstractFactor, PyTree]:
        return expand(self.factor), shared

    def log_density(self, tables: tuple[AbstractFactor, PyTree], cells: RegressedRows) -> OnRows:
        factor, shared = tables
        return self._by_row(lambda f, row: f.log_density(f.precompute(shared), row), factor, cells)

    @property
    def has_cdf(self) -> bool:
        return self.factor.has_cdf

    def conditional_cdfs(
        self, shared: PyTree, cells: RegressedRows, order: Sequence[str]
    ) -> ConditionalCDFs:
        return self._by_row(
            lambda f, row: f.conditional_cdfs(shared, row, order), expand(self.factor), cells
        )

    @staticmethod
    def _by_row(
        function: Callable[[PyTree, PyTree], PyTree], factor: AbstractFactor, cells: RegressedRows
    ) -> PyTree:
        """Return `function` of each row as a block of its own, at that row's parameters."""

        def one(row: PyTree, terms: list[PyTree]) -> PyTree:
            here = map_regressions(lambda regression, x: regression.at(x), factor, terms)
            block = jax.tree.map(lambda cell, axis: jnp.expand_dims(cell, axis), row, axes)
            return jax.tree.map(lambda by_row: by_row[..., 0], function(here, block))

        # RegressedRows lie on the last axis, but for the masks of seen cells.
        axes = jax.tree.map(
            lambda node: (
                jax.tree.map(lambda _: 0, node) if isinstance(node, MissingPatterns) else -1
            ),
            cells.cells,
            is_leaf=lambda node: isinstance(node, MissingPatterns),
        )
        return jax.vmap(one, (axes, -1), -1)(*cells)

    def start(self, cells: RegressedRows, shared: PyTree, weights: OnRows, summary: PyTree) -> Self:
        centre = self.centre.start(cells.cells, shared, weights, summary)
        started, regressions = with_intercepts(self.factor, centre), regressions_of(self)
        units = [1.0] * len(regressions)
        if any(r.n_effects and not r.layout.constraint.dimensionless for r in regressions):
            pairs = zip(
                stored_in(started), _units(centre, cells.cells, shared, weights), strict=True
            )
            units = [unit for stored, unit in pairs if is_regression(stored)]
        return self.replace(factor=map_regressions(lambda r, x: r.started(x), started, units))

    def sized_for(self, summary: PyTree) -> Self:
        return self.replace(factor=with_intercepts(self.factor, self.centre.sized_for(summary)))

    def damping(self) -> list[AnyArray]:
        by_id = dict(zip(map(id, parameters_of(self.centre)), self.centre.damping(), strict=True))
        return [by_id.get(id(p), np.zeros(p.layout.shape)) for p in parameters_of(self)]

    def stages(self) -> tuple[Stage, Stage | None]:
        first, second = self.factor.stages()
        return (self, None) if second is None else (first, second)

    def n_rows(self, cells: RegressedRows) -> int:
        return jax.tree.leaves(cells.terms)[0].shape[-1]

    def row_size(self, panel: Panel) -> int:
        return self.centre.row_size(panel) + self.score_size

    def seen(self, cells: RegressedRows) -> Bool[Array, " rows"] | bool:
        return self.centre.seen(cells.cells)

    def signature(self) -> Hashable:
        return Regressed, self.centre.signature()

    def measures(self) -> dict[str, float | None]:
        return self.centre.measures()

    def summarise(self, panel: Panel, rows: Positions) -> PyTree:
        return self.centre.summarise(panel, rows)

    def check_estimable(self, panel: Panel, rows: Positions) -> None:
        self.centre.check_estimable(panel, rows)

    def penalty(self, summary: PyTree) -> PerState | float:
        return self.centre.penalty(summary)

    def collapsed(self, summary: PyTree) -> Flags:
        return self.centre.collapsed(summary)


@functools.singledispatch
def regressed(factor: AbstractFactor) -> AbstractFactor:
    """Return the term for a factor with covariates. One with a closed form registers its own."""
    return Regressed(factor)


def _units(
    factor: AbstractFactor, cells: PyTree, shared: PyTree, weights: OnRows
) -> list[Array | float]:
    """Return each parameter's standard error from one row, or 1 if it has no units."""

    def log_density(step: Array) -> OnRows:
        here = moved(expand(factor), step)
        return here.log_density(here.precompute(shared), cells)

    scores = along_coordinates(log_density, jnp.zeros_like(stack(factor)))[1]
    squares = jnp.where(weights[None] > 0, weights[None] * scores**2, 0).sum(-1)
    units = jnp.sqrt(weights.sum(-1)[None] / squares).T
    layouts = layouts_of(factor)
    ones = [np.ones(layout.shape) for layout in layouts]
    by_parameter = unstack(factor, jnp.where(jnp.isfinite(units) & (units > 0), units, 1), ones)
    pairs = zip(layouts, by_parameter, strict=True)
    return [1.0 if layout.constraint.dimensionless else unit for layout, unit in pairs]


def as_term(factor: AbstractFactor) -> AbstractFactor:
    """Return the factor as the engine runs it, which is row by row if it has covariates."""
    return regressed(factor) if factor.varies_by_row else factor
