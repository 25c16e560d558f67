"""Columns joined by a copula, as one factor: under a copula no margin has a closed form."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.copulas.base import MAX_CDF_COLUMNS, AbstractCopula, AbstractSufficientCopula
from copulahmm_jax.copulas.ranks import Ranks
from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import cells as columns
from copulahmm_jax.emissions import repeats, terms
from copulahmm_jax.emissions.base import ArrayRows, Coding, Drawn, Index, Mask, OnRows, Visits
from copulahmm_jax.emissions.built_in import AbstractBuiltInEmission
from copulahmm_jax.emissions.cells import ABOVE, AT_MOST, ZERO, Cells, ColumnTable, Levels
from copulahmm_jax.emissions.column import AbstractColumn
from copulahmm_jax.emissions.factor import (
    AbstractFactor,
    Collector,
    Gradient,
    Positions,
    labelled_entries,
)
from copulahmm_jax.emissions.regressed import RegressedRows, as_term
from copulahmm_jax.emissions.scored import AbstractScoredFactor, ForwardGradient, RowScores
from copulahmm_jax.margins.base import AbstractMargin, Flags, PerState, inside_unit_interval
from copulahmm_jax.margins.scales import margin_damping, working_scale
from copulahmm_jax.margins.summary import ColumnSummary
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.parameters.part import Part, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import regressions_of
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
    kinds = kinds[None]
    has_own = kinds == (ZERO if margin.has_points else 0)
    lower = -jnp.inf if lower is None else jnp.where(has_own, lower, -jnp.inf)
    upper = jnp.where(has_own | (kinds == AT_MOST), rank, jnp.inf)
    return jnp.where(kinds == ABOVE, rank, lower), upper


class Coupled(AbstractBuiltInEmission, AbstractScoredFactor):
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

    def survey(self, panel: Panel, rows: Positions) -> list[ColumnSummary]:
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
            own = {m.column: working_scale(m.margin, values[m.column][rows]) for m in self.members}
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

    @property
    def _needs_whole_rows(self) -> bool:
        """Whether the copula is a custom one from which no column can be integrated out."""
        kind, size = type(self.copula), len(self.members)
        has_cdf = kind.cdf is not AbstractCopula.cdf and size <= MAX_CDF_COLUMNS
        is_custom = kind.log_density is AbstractCopula.log_density
        return is_custom and self.is_continuous and size > 2 and not has_cdf

    def accepts(self, rows: ArrayRows) -> Mask:
        masks = [columns.margin_accepts(m.margin, m.column, rows, True) for m in self.members]
        if self._needs_whole_rows:
            is_missing = jnp.isnan(jnp.stack([rows.columns[column] for column in self.columns]))
            masks.append(is_missing.all(0) | ~is_missing.any(0))
        return functools.reduce(operator.and_, masks)

    def encode_arrays(self, rows: ArrayRows) -> tuple[Rows, Shared]:
        cells = [member.encode_arrays(rows)[0] for member in self.members]
        is_point = [_is_point(m.margin, c) for m, c in zip(self.members, cells, strict=True)]
        gaps = None if self._needs_whole_rows else Gaps(None, jnp.stack(is_point, -1))
        return Rows(cells, gaps), Shared([None] * len(cells), None, None)

    def survey_arrays(self, rows: ArrayRows, everywhere: ArrayRows) -> list[ColumnSummary]:
        return [
            columns.survey_array(member.margin, member.column, rows, everywhere, in_copula=True)
            for member in self.members
        ]

    def codings(self) -> list[tuple[str, Coding]]:
        return [coding for member in self.members for coding in member.codings()]

    def sample_columns(self, key: PRNGKeyArray, number: Scalar, elapsed: Scalar) -> Drawn:
        ranks, drawn = inside_unit_interval(self.copula.sample(key, len(self.members))), {}
        for member, u in zip(self.members, ranks, strict=True):
            drawn |= member.margin.to_arrays(member.margin.quantile(u), member.column)
        return drawn

    def tables(self, shared: Shared) -> Tables:
        expanded = columns.by_state(self)
        tables = [
            columns.tabulate_column(terms.ranked, (member.margin, expanded.copula), levels)
            for member, levels in zip(expanded.members, shared.levels, strict=True)
        ]
        return Tables(tables, expanded.copula, expanded.copula.tabulate(shared.patterns))

    def precompute(self, shared: Shared) -> Tables | Float[Array, "distinct states"]:
        tables = self.tables(shared)
        if shared.distinct is None:
            return tables
        return repeats.score_distinct(lambda rows: self.log_density(tables, rows), shared.distinct)

    def precompute_forward(self, shared: Shared) -> PyTree:
        """Where rows repeat, return the log density and the scores of each distinct row."""
        tables = super().precompute_forward(shared._replace(distinct=None))
        if shared.distinct is None:
            return tables

        def stacked(rows: Rows) -> Float[Array, "1+p states rows"]:
            log_density, scores = self.scores(tables, rows)
            return jnp.concatenate([log_density[None], scores])

        return repeats.score_distinct(stacked, shared.distinct)

    def scores(self, tables: PyTree, cells: Rows | Cells) -> tuple[OnRows, RowScores]:
        if isinstance(cells, Rows):
            return super().scores(tables, cells)
        stacked = repeats.look_up(tables, cells)
        return stacked[0], stacked[1:]

    def gradient_collector(self, shared: Shared) -> Collector:
        # Reverse mode would go back through all the distinct rows for every block.
        return Gradient(self) if shared.distinct is None else ForwardGradient(self)

    def margins_and_ranks(self, tables: Tables, cells: Rows) -> tuple[Any, Ranks]:
        """What the margins add to the copula's log density, and every column's ranks."""
        log_density, ranks = 0, Ranks({}, {}, cells.gaps)
        for j, (table, column) in enumerate(zip(tables.columns, cells.columns, strict=True)):
            margin, kinds = self.members[j].margin, column.kinds
            log_factor, rank, lower = columns.look_up(terms.ranked, table, column)
            if log_factor is not None:
                is_bound = False if kinds is None else ((kinds == ABOVE) | (kinds == AT_MOST))[None]
                log_density += column.masked(jnp.where(is_bound, 0, log_factor))
            if margin.has_points:
                ranks.points[j] = jnp.where(jnp.atleast_2d(_is_point(margin, column)), rank, 0)
            if margin.has_intervals:
                lower, upper = _interval(margin, kinds, lower, rank)
                ranks.intervals[j] = column.masked(lower, -jnp.inf), column.masked(upper, jnp.inf)
        return log_density, ranks

    def log_density(self, tables: Any, cells: Rows | Cells) -> OnRows:
        if isinstance(cells, Cells):
            return repeats.look_up(tables, cells)
        margins, ranks = self.margins_and_ranks(tables, cells)
        log_density = margins + tables.copula.log_density(tables.copula_tables, ranks)
        if cells.gaps is None:  # Then a row is either whole or missing altogether.
            return cells.columns[0].masked(log_density)
        return log_density

    def turns(self, shared: Shared, cells: Rows | Cells, order: Sequence[str]) -> ConditionalCDFs:
        tables, rows = self.tables(shared), shared.spelled_out(cells)
        places, ranks = [*map(self.columns.index, order)], self.margins_and_ranks(tables, rows)[1]
        turns = tables.copula.conditional_cdfs(shared.patterns, ranks, places)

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
        margins = [each for member in self.members for each in margin_damping(member.margin)]
        return margins + no_damping(self.copula)

    def start(
        self, cells: Rows | Cells, shared: Shared, weights: OnRows, spread: list[ColumnSummary]
    ) -> Self:
        each = zip(
            self.members, shared.spelled_out(cells).columns, shared.levels, spread, strict=True
        )
        members = [member.start(c, levels, weights, own) for member, c, levels, own in each]
        return self.replace(members=members, copula=self.copula.with_starts())

    def penalty(self, spread: list[ColumnSummary]) -> PerState | float:
        margins = (member.penalty(own) for member, own in zip(self.members, spread, strict=True))
        return sum(margins, self.copula.collapse_penalty())

    def collapsed(self, spread: list[ColumnSummary]) -> Flags:
        margins = (member.collapsed(own) for member, own in zip(self.members, spread, strict=True))
        return functools.reduce(operator.or_, margins, self.copula.is_collapsed())

    def draw(self, rng: np.random.Generator, visits: Visits) -> dict[Any, Any]:
        states = visits.states
        ranks = zip(
            self.members, self.copula.draw_ranks(rng, states, len(self.members)).T, strict=True
        )
        return functools.reduce(operator.or_, (member.draw_at(u, states) for member, u in ranks))

    def location(self) -> PerState:
        return self.members[0].location()

    def stages(self) -> tuple["MarginStage", "CopulaStage"]:
        return MarginStage(self), CopulaStage(self)


class MarginStage(Part):
    """The first stage of inference functions for margins: each margin as if it were alone."""

    factor: Coupled

    @property
    def _margins(self) -> list[AbstractFactor]:
        return [*map(as_term, self.factor.members)]

    def _by_margin(self, cells: Rows | Cells | RegressedRows, shared: Shared) -> list[PyTree]:
        """Return each margin's column, with the terms of any regressions that are its own."""
        if not isinstance(cells, RegressedRows):
            return shared.spelled_out(cells).columns
        terms = iter(cells.terms)
        return [
            RegressedRows(column, [next(terms) for _ in regressions_of(m)])
            if m.varies_by_row
            else column
            for m, column in zip(self.factor.members, cells.own.columns, strict=True)
        ]

    def precompute_forward(self, shared: Shared) -> tuple[list[PyTree], Shared]:
        margins = zip(self._margins, shared.levels, strict=True)
        return [margin.precompute_forward(levels) for margin, levels in margins], shared

    def forward(self, tables: tuple[list[PyTree], Shared], cells: PyTree) -> tuple[OnRows, PyTree]:
        by_margin, shared = tables
        margins = zip(self._margins, by_margin, self._by_margin(cells, shared), strict=True)
        log_probs, saved = zip(*(m.forward(table, c) for m, table, c in margins), strict=True)
        return jnp.asarray(sum(log_probs)), list(saved)

    def statistics(self, saved: list[PyTree], weights: OnRows) -> list[PyTree]:
        margins = zip(self._margins, saved, strict=True)
        return [margin.statistics(column, weights) for margin, column in margins]

    def maximise(self, statistics: list[PyTree], prior: Prior) -> Coupled:
        margins = zip(self._margins, statistics, prior.spread, strict=True)
        fitted = [m.maximise(sums, Prior(prior.rows, summary)) for m, sums, summary in margins]
        return with_parameters(self.factor, parameters_of([fitted, self.factor.copula]))


class CopulaStage(Part):
    """The second stage: the copula, with the margins fixed."""

    factor: Coupled

    def _sufficient(self) -> AbstractSufficientCopula | None:
        """Return the copula if sums over the ranks can fit it, and None if it needs scoring."""
        copula, is_plain = self.factor.copula, not self.factor.varies_by_row
        is_enough = is_plain and self.factor.is_continuous
        return copula if is_enough and isinstance(copula, AbstractSufficientCopula) else None

    def precompute_forward(self, shared: Shared) -> PyTree:
        if self._sufficient() is None:
            return as_term(self.factor).precompute_forward(shared)
        return self.factor.tables(shared), shared

    def forward(self, tables: PyTree, cells: PyTree) -> tuple[OnRows, PyTree]:
        if self._sufficient() is None:
            return as_term(self.factor).forward(tables, cells)
        tables, shared = tables
        margins, ranks = self.factor.margins_and_ranks(tables, shared.spelled_out(cells))
        return margins, (tables.copula_tables, ranks)

    def statistics(self, saved: PyTree, weights: OnRows) -> PyTree:
        if (copula := self._sufficient()) is None:
            return as_term(self.factor).statistics(saved, weights)
        tables, ranks = saved
        return copula.statistics(tables, ranks, weights)

    def maximise(self, statistics: PyTree, prior: Prior) -> Coupled:
        factor, copula = self.factor, self._sufficient()
        if copula is not None:
            return factor.replace(copula=copula.maximise(statistics, prior))
        gradient = as_term(factor).gradient(statistics, prior)
        information = as_term(factor).information(statistics, prior)
        last = slice(stack(factor.members).shape[1], None)
        stepped = scoring_step(factor.copula, gradient[:, last], information[:, last, last])
        return factor.replace(copula=stepped)
