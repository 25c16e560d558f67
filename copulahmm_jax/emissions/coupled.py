"""Columns joined by a copula, as one factor: under a copula no margin has a closed form."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from copulahmm_jax.copulas.base import AbstractCopula, AbstractSufficientCopula, Ranks
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import cells as columns
from copulahmm_jax.emissions.base import Index, OnRows, Reading, Visits
from copulahmm_jax.emissions.cells import Cells, ColumnTable, Levels
from copulahmm_jax.emissions.column import AbstractColumn
from copulahmm_jax.emissions.factor import (
    AbstractLeaf,
    AbstractScoredFactor,
    Positions,
    Reader,
    labelled_entries,
    scoring_step,
)
from copulahmm_jax.margins.base import AbstractMargin, Flags, PerState
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.parameters.part import Part, expand, parameters_of
from copulahmm_jax.parameters.term import Prior
from copulahmm_jax.parameters.vectors import no_damping, stack


class Rows(NamedTuple):
    columns: list[Cells]
    gaps: Gaps | None


class Shared(NamedTuple):
    levels: list[Levels]
    patterns: Bool[Array, "patterns d"] | None


class Tables(NamedTuple):
    columns: list[ColumnTable]
    copula: AbstractCopula
    copula_tables: Any


def _terms(parts: tuple[AbstractMargin, AbstractCopula], y: Scalar) -> tuple[Any, Any]:
    """A continuous cell's log density and rank, or the ranks at a discrete cell's ends."""
    margin, copula = parts
    if margin.spacing is None:
        return margin.log_prob(y), copula.rank(margin, y)
    ends = jax.vmap(lambda y: copula.rank(margin, y))(jnp.stack([y - margin.spacing, y]))
    return ends[0], ends[1]


class Coupled(AbstractLeaf, AbstractScoredFactor):
    members: list[AbstractColumn]
    copula: AbstractCopula

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(member.column for member in self.members)

    @property
    def is_continuous(self) -> bool:
        return all(member.margin.spacing is None for member in self.members)

    def estimates(self) -> Iterator[tuple[str, np.ndarray]]:
        for member in self.members:
            yield from member.estimates()
        yield from labelled_entries(self.copula, self.columns)

    def measures(self) -> dict[str, float | None]:
        return {member.column: member.margin.spacing for member in self.members}

    def can_score(self, panel: Panel) -> Bool[np.ndarray, " rows"]:
        return np.logical_and.reduce([member.can_score(panel) for member in self.members])

    def survey(self, panel: Panel, rows: Positions) -> list[Spread]:
        return [
            columns.survey_column(member.margin, member.column, panel, rows, in_copula=True)
            for member in self.members
        ]

    def features(self, panel: Panel) -> dict[str, Float[np.ndarray, " rows"]]:
        return functools.reduce(operator.or_, (member.features(panel) for member in self.members))

    def check_estimable(self, panel: Panel, rows: Positions) -> None:
        for member in self.members:
            member.check_estimable(panel, rows)
        if any(p.layout.n_free for p in parameters_of(self.copula)):
            values = self.features(panel)
            columns.check_independent(
                {m.column: m.margin.working_scale(values[m.column][rows]) for m in self.members}
            )

    def encode(self, panel: Panel, index: Index) -> tuple[Rows, Shared]:
        tabulate = not self.varies_by_row
        encoded = [columns.encode_column(v, index, tabulate) for v in self.features(panel).values()]
        cells, levels = (list(each) for each in zip(*encoded, strict=True))
        if self.is_continuous and all(column.seen is None for column in cells):
            return Rows(cells, None), Shared(levels, None)
        is_point = [
            np.broadcast_to(True if c.seen is None else c.seen, index.shape)
            & (member.margin.spacing is None)
            for member, c in zip(self.members, cells, strict=True)
        ]
        gaps, patterns = columns.encode_gaps(is_point, tabulate)
        return Rows(cells, gaps), Shared(levels, patterns)

    def tabulate(self, shared: Shared) -> Tables:
        expanded = expand(self)
        tables = [
            columns.tabulate_column(_terms, (member.margin, expanded.copula), levels)
            for member, levels in zip(expanded.members, shared.levels, strict=True)
        ]
        return Tables(tables, expanded.copula, expanded.copula.tabulate(shared.patterns))

    def margins_and_ranks(self, tables: Tables, cells: Rows) -> tuple[Any, Ranks]:
        """The continuous margins' log density, and every column's ranks."""
        log_density, ranks = 0, Ranks({}, {}, cells.gaps)
        for j, (table, column) in enumerate(zip(tables.columns, cells.columns, strict=True)):
            first, second = columns.look_up(_terms, table, column)
            if self.members[j].margin.spacing is None:
                log_density += column.masked(first)
                ranks.points[j] = column.masked(second)
            else:
                ranks.intervals[j] = column.masked(first, -jnp.inf), column.masked(second, jnp.inf)
        return log_density, ranks

    def log_density(self, tables: Tables, cells: Rows) -> OnRows:
        margins, ranks = self.margins_and_ranks(tables, cells)
        return margins + tables.copula.log_density(tables.copula_tables, ranks)

    def seen(self, cells: Rows) -> Bool[Array, " rows"] | bool:
        masks = [True if column.seen is None else column.seen for column in cells.columns]
        return functools.reduce(operator.or_, masks)

    def damping(self) -> list[Any]:
        margins = [each for member in self.members for each in member.margin.damping()]
        return margins + no_damping(self.copula)

    def start(self, cells: Rows, shared: Shared, weights: OnRows, spread: list[Spread]) -> Self:
        each = zip(self.members, cells.columns, shared.levels, spread, strict=True)
        members = [member.start(c, levels, weights, own) for member, c, levels, own in each]
        return self.replace(members=members, copula=self.copula.start())

    def penalty(self, spread: list[Spread]) -> PerState | float:
        margins = (member.penalty(own) for member, own in zip(self.members, spread, strict=True))
        return sum(margins, self.copula.penalty())

    def collapsed(self, spread: list[Spread]) -> Flags:
        margins = (member.collapsed(own) for member, own in zip(self.members, spread, strict=True))
        return functools.reduce(operator.or_, margins, self.copula.collapsed())

    def draw(self, rng: np.random.Generator, visits: Visits) -> dict[Any, Any]:
        states = visits.states
        ranks = zip(self.members, self.copula.draw(rng, states).T, strict=True)
        return functools.reduce(operator.or_, (member.draw_at(u, states) for member, u in ranks))

    def location(self) -> PerState:
        return self.members[0].location()

    def stages(self) -> tuple["MarginStage", "CopulaStage"]:
        return MarginStage(self), CopulaStage(self)


class MarginStage(Part):
    """The first stage of inference functions for margins: each margin as if it were alone."""

    factor: Coupled

    def reader(self, shared: Shared) -> Reader:
        members = zip(self.factor.members, shared.levels, strict=True)
        readers = [member.reader(levels) for member, levels in members]

        def read(cells: Rows) -> Reading:
            readings = [read(column) for read, column in zip(readers, cells.columns, strict=True)]
            return readings[0][0], lambda weights: [each(weights) for _, each in readings]

        return read

    def maximise(self, statistics: list[Any], prior: Prior) -> Coupled:
        each = zip(self.factor.members, statistics, prior.spread, strict=True)
        members = [member.maximise(sums, Prior(prior.rows, own)) for member, sums, own in each]
        return self.factor.replace(members=members)


class CopulaStage(Part):
    """The second stage: the copula, with the margins standing still."""

    factor: Coupled

    def _sufficient(self) -> AbstractSufficientCopula | None:
        copula = self.factor.copula
        is_enough = self.factor.is_continuous and isinstance(copula, AbstractSufficientCopula)
        return copula if is_enough else None  # pyright: ignore[reportReturnType]

    def reader(self, shared: Shared) -> Reader:
        factor, copula = self.factor, self._sufficient()
        if copula is None:
            return factor.reader(shared)
        tables = factor.tabulate(shared)

        def read(cells: Rows) -> Reading:
            margins, ranks = factor.margins_and_ranks(tables, cells)
            return margins, lambda w: copula.statistics(tables.copula_tables, ranks, w)

        return read

    def maximise(self, statistics: Any, prior: Prior) -> Coupled:
        factor, copula = self.factor, self._sufficient()
        if copula is not None:
            return factor.replace(copula=copula.maximise(statistics, prior))
        gradient = factor.gradient(statistics, prior)
        information = factor.information(statistics, prior)
        own = slice(stack(factor.members).shape[1], None)
        stepped = scoring_step(factor.copula, gradient[:, own], information[:, own, own])
        return factor.replace(copula=stepped)
