"""Columns joined by a copula, as one factor: under a copula no margin has a closed form."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.copulas.base import AbstractCopula, AbstractSufficientCopula, Ranks
from copulahmm_jax.copulas.turns import Turns
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import cells as columns
from copulahmm_jax.emissions import repeats, terms
from copulahmm_jax.emissions.base import Index, OnRows, Reading, Visits
from copulahmm_jax.emissions.cells import ABOVE, AT_MOST, ZERO, Cells, ColumnTable, Levels
from copulahmm_jax.emissions.column import AbstractColumn
from copulahmm_jax.emissions.factor import (
    AbstractLeaf,
    AbstractScoredFactor,
    Positions,
    Reader,
    Scorer,
    labelled_entries,
)
from copulahmm_jax.margins.base import AbstractMargin, Flags, PerState
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.parameters.part import Part, parameters_of
from copulahmm_jax.parameters.scoring import scoring_step
from copulahmm_jax.parameters.term import Prior
from copulahmm_jax.parameters.vectors import no_damping, stack


class Rows(NamedTuple):
    columns: list[Cells]
    gaps: Gaps | None


class Shared(NamedTuple):
    """If rows repeat, `distinct` has each once, in chunks, and a block holds their numbers."""

    levels: list[Levels]
    patterns: Bool[Array, "patterns d"] | None
    distinct: Rows | None

    def spelled_out(self, cells: Rows | Cells) -> Rows:
        if isinstance(cells, Rows):
            return cells
        return repeats.at_places(self.distinct, cells.values)


class Tables(NamedTuple):
    columns: list[ColumnTable]
    copula: AbstractCopula
    copula_tables: Any


def _is_point(margin: AbstractMargin, cells: Cells) -> Any:
    is_ordinary = True if cells.kinds is None else cells.kinds == 0
    return margin.has_points & is_ordinary & (True if cells.seen is None else cells.seen)


def _interval(margin: AbstractMargin, kinds: Any, lower: Any, rank: OnRows) -> tuple[Any, Any]:
    """The ranks at each cell's ends. A point spans the whole scale."""
    if kinds is None:
        return lower, rank
    has_own = kinds == (ZERO if margin.has_points else 0)
    lower = -jnp.inf if lower is None else jnp.where(has_own, lower, -jnp.inf)
    upper = jnp.where(has_own | (kinds == AT_MOST), rank, jnp.inf)
    return jnp.where(kinds == ABOVE, rank, lower), upper


class Coupled(AbstractLeaf, AbstractScoredFactor):
    members: list[AbstractColumn]
    copula: AbstractCopula

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(member.column for member in self.members)

    @property
    def is_continuous(self) -> bool:
        return not any(member.margin.has_intervals for member in self.members)

    def estimates(self) -> Iterator[tuple[str, np.ndarray]]:
        for member in self.members:
            yield from member.estimates()
        yield from labelled_entries(self.copula, self.columns)

    def measures(self) -> dict[str, float | None]:
        return functools.reduce(operator.or_, (member.measures() for member in self.members))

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
            own = {m.column: m.margin.working_scale(values[m.column][rows]) for m in self.members}
            columns.check_independent(own, np.arange(len(rows)))

    def encode(self, panel: Panel, index: Index) -> tuple[Rows | Cells, Shared]:
        tabulate = not self.varies_by_row
        encoded = [
            columns.encode_margin(member.margin, member.column, panel, index, tabulate, edges=True)
            for member in self.members
        ]
        cells, levels = (list(each) for each in zip(*encoded, strict=True))
        rows, patterns = Rows(cells, None), None
        if not self.is_continuous or any(column.seen is not None for column in cells):
            is_point = [
                np.broadcast_to(_is_point(member.margin, column), index.shape)
                for member, column in zip(self.members, cells, strict=True)
            ]
            gaps, patterns = columns.encode_gaps(is_point, tabulate)
            rows = Rows(cells, gaps)
        if all(own is not None for own in levels):
            size = self.n_states * (1 + sum(len(p.layout.active) for p in parameters_of(self)))
            found = repeats.find_repeats(cells, [*map(len, levels)], int((index >= 0).sum()), size)
            if found is not None:
                numbers: Any = found[0]
                seen: Any = None if (seen := self.seen(rows)) is True else seen
                distinct = repeats.at_places(rows, found[1])
                return Cells(numbers, seen), Shared(levels, patterns, distinct)
        return rows, Shared(levels, patterns, None)

    def tables(self, shared: Shared) -> Tables:
        expanded = columns.by_state(self)
        tables = [
            columns.tabulate_column(terms.ranked, (member.margin, expanded.copula), levels)
            for member, levels in zip(expanded.members, shared.levels, strict=True)
        ]
        return Tables(tables, expanded.copula, expanded.copula.tabulate(shared.patterns))

    def tabulate(self, shared: Shared) -> Tables | Float[Array, "distinct states"]:
        tables = self.tables(shared)
        if shared.distinct is None:
            return tables
        return repeats.score_distinct(lambda rows: self.log_density(tables, rows), shared.distinct)

    def scorer(self, shared: Shared) -> Scorer:
        score = super().scorer(shared._replace(distinct=None))
        return score if shared.distinct is None else repeats.scored_once(score, shared.distinct)

    def gradient_reader(self, shared: Shared) -> Reader:
        if shared.distinct is None:
            return super().gradient_reader(shared)
        # Reverse mode would go back through all the distinct rows for every block.
        return repeats.forward_gradient_reader(self, self.scorer(shared))

    def margins_and_ranks(self, tables: Tables, cells: Rows) -> tuple[Any, Ranks]:
        """What the margins add to the copula's log density, and every column's ranks."""
        log_density, ranks = 0, Ranks({}, {}, cells.gaps)
        for j, (table, column) in enumerate(zip(tables.columns, cells.columns, strict=True)):
            margin, kinds = self.members[j].margin, column.kinds
            log_factor, rank, lower = columns.look_up(terms.ranked, table, column)
            if log_factor is not None:
                is_bound = False if kinds is None else (kinds == ABOVE) | (kinds == AT_MOST)
                log_density += column.masked(jnp.where(is_bound, 0, log_factor))
            if margin.has_points:
                ranks.points[j] = jnp.where(_is_point(margin, column), rank, 0)
            if margin.has_intervals:
                lower, upper = _interval(margin, kinds, lower, rank)
                ranks.intervals[j] = column.masked(lower, -jnp.inf), column.masked(upper, jnp.inf)
        return log_density, ranks

    def log_density(self, tables: Any, cells: Rows | Cells) -> OnRows:
        if isinstance(cells, Cells):
            return repeats.look_up(tables, cells)
        margins, ranks = self.margins_and_ranks(tables, cells)
        return margins + tables.copula.log_density(tables.copula_tables, ranks)

    def turns(self, shared: Shared, cells: Rows | Cells, order: Sequence[str]) -> Turns:
        tables, rows = self.tables(shared), shared.spelled_out(cells)
        places, ranks = [*map(self.columns.index, order)], self.margins_and_ranks(tables, rows)[1]
        turns = tables.copula.turns(shared.patterns, ranks, places)

        def log_factor(j: int) -> OnRows:
            own = tables._replace(columns=[tables.columns[j]]), Rows([rows.columns[j]], None)
            alone = self.replace(members=[self.members[j]]).margins_and_ranks(*own)[0]
            return jnp.broadcast_to(alone, turns.through.shape[1:])

        return turns.times(jnp.stack([*map(log_factor, places)]))

    def seen(self, cells: Rows | Cells) -> Bool[Array, " rows"] | bool:
        own = cells.columns if isinstance(cells, Rows) else [cells]
        masks: list[Any] = [each.seen for each in own]
        return any(mask is None for mask in masks) or functools.reduce(operator.or_, masks)

    def damping(self) -> list[Any]:
        margins = [each for member in self.members for each in member.margin.damping()]
        return margins + no_damping(self.copula)

    def start(
        self, cells: Rows | Cells, shared: Shared, weights: OnRows, spread: list[Spread]
    ) -> Self:
        each = zip(
            self.members, shared.spelled_out(cells).columns, shared.levels, spread, strict=True
        )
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
        ranks = zip(self.members, self.copula.draw(rng, states, len(self.members)).T, strict=True)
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

        def read(cells: Rows | Cells) -> Reading:
            each = zip(readers, shared.spelled_out(cells).columns, strict=True)
            readings = [read(column) for read, column in each]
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
        tables = factor.tables(shared)

        def read(cells: Rows | Cells) -> Reading:
            margins, ranks = factor.margins_and_ranks(tables, shared.spelled_out(cells))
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
