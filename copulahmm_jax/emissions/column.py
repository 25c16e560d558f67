"""One column under one margin, as a factor."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar

from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs
from copulahmm_jax.data.packing import round_up
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import cells as columns
from copulahmm_jax.emissions import terms
from copulahmm_jax.emissions.base import ArrayRows, Coding, Drawn, Index, Mask, OnRows, Visits
from copulahmm_jax.emissions.built_in import AbstractBuiltInEmission
from copulahmm_jax.emissions.cells import ABOVE, AT_MOST, Cells, ColumnTable, Levels
from copulahmm_jax.emissions.factor import AbstractFactor, Positions
from copulahmm_jax.emissions.questions import margin_turns
from copulahmm_jax.emissions.scored import AbstractScoredFactor
from copulahmm_jax.margins.base import AbstractExponentialFamily, AbstractMargin, Flags, PerState
from copulahmm_jax.margins.checks import margin_faults
from copulahmm_jax.margins.collapse import margin_collapsed, margin_penalty, width_parameter
from copulahmm_jax.margins.labels import margin_estimates, margin_measures
from copulahmm_jax.margins.m_steps import maximise_margin
from copulahmm_jax.margins.scales import margin_damping, margin_location, working_scale
from copulahmm_jax.margins.starts import start_margin
from copulahmm_jax.margins.summary import ColumnSummary
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.part import expand, parameters_of
from copulahmm_jax.parameters.term import Prior


@compiled
def quantiles(
    margin: AbstractMargin, states: Int[Array | np.ndarray, " rows"], u: AnyArray
) -> Array:
    by_row = jax.tree.map(lambda leaf: leaf[states], expand(margin))
    return jax.vmap(lambda one, u: one.quantile(u))(by_row, u)


class AbstractColumn(AbstractBuiltInEmission, AbstractFactor):
    column: str = eqx.field(static=True)
    margin: AbstractMargin

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def measures(self) -> dict[str, float | None]:
        return margin_measures(self.margin, self.column)

    def estimates(self) -> Iterator[tuple[str, np.ndarray]]:
        return margin_estimates(self.margin, self.column)

    def can_score(self, panel: Panel) -> Bool[np.ndarray, " rows"]:
        faults = margin_faults(self.margin, self.features(panel)[self.column], in_copula=False)
        return ~faults[0][0] if faults else super().can_score(panel)

    def survey(self, panel: Panel, rows: Positions) -> ColumnSummary:
        return columns.survey_column(self.margin, self.column, panel, rows, in_copula=False)

    def features(self, panel: Panel) -> dict[str, Float[np.ndarray, " rows"]]:
        return {self.column: columns.read_column(self.margin, self.column, panel)}

    def check_estimable(self, panel: Panel, rows: Positions) -> None:
        if any(p.layout.n_free for p in parameters_of(self)):
            width = width_parameter(self.margin)
            needs_spread = width is not None and bool(self.margin.is_live(width).any())
            values, located = self.features(panel)[self.column], None
            columns.check_varies(values, self.column, needs_spread)
            if not all(p.layout.constraint.dimensionless for p in parameters_of(self)):
                located = working_scale(self.margin, values[rows])
            columns.check_sizes(panel, self.column, values, located)

    def encode(self, panel: Panel, index: Index) -> tuple[Cells, Levels]:
        # A continuous density that has a closed-form M-step costs no more than looking it up.
        is_cheap = self.is_exact and self.margin.has_points
        tabulate, edges = not (is_cheap or self.varies_by_row), self.margin.is_rounded
        return columns.encode_margin(self.margin, self.column, panel, index, tabulate, edges)

    def accepts(self, rows: ArrayRows) -> Mask:
        return columns.margin_accepts(self.margin, self.column, rows, in_copula=False)

    def encode_arrays(self, rows: ArrayRows) -> tuple[Cells, None]:
        return columns.encode_array(self.margin, self.column, rows), None

    def survey_arrays(self, rows: ArrayRows, everywhere: ArrayRows) -> ColumnSummary:
        return columns.survey_array(self.margin, self.column, rows, everywhere, in_copula=False)

    def codings(self) -> list[tuple[str, Coding]]:
        return columns.margin_codings(self.margin, self.column)

    def sample_columns(self, key: PRNGKeyArray, number: Scalar, elapsed: Scalar) -> Drawn:
        return {**self.margin.to_arrays(self.margin.sample(key), self.column)}

    @property
    def _terms(self) -> Any:
        return terms.log_probs_and_tails if self.margin.is_censored else terms.log_probs

    def precompute(self, shared: Levels) -> ColumnTable:
        return columns.tabulate_column(self._terms, columns.by_state(self.margin), shared)

    def log_density(self, tables: ColumnTable, cells: Cells) -> OnRows:
        found = columns.look_up(self._terms, tables, cells)
        if cells.kinds is None or not self.margin.is_censored:
            return cells.masked(found)
        log_prob, (log_cdf, log_survival) = found
        exact_or_above = jnp.where(cells.kinds[None] == ABOVE, log_survival, log_prob)
        return cells.masked(jnp.where(cells.kinds[None] == AT_MOST, log_cdf, exact_or_above))

    def turns(self, shared: Levels, cells: Cells, order: Sequence[str]) -> ConditionalCDFs:
        through = self.log_density(self.precompute(shared), cells)
        return margin_turns(columns.by_state(self.margin), shared, cells, through)

    def start(self, cells: Cells, shared: Levels, weights: OnRows, spread: ColumnSummary) -> Self:
        if all(p.free is not None for p in parameters_of(self)):
            return self
        sample = columns.with_fallback(cells, shared, weights, spread)
        return self.replace(margin=start_margin(self.margin, *sample, spread))

    def penalty(self, spread: ColumnSummary) -> PerState | float:
        return margin_penalty(self.margin, spread)

    def collapsed(self, spread: ColumnSummary) -> Flags:
        return margin_collapsed(self.margin, spread)

    def draw(self, rng: np.random.Generator, visits: Visits) -> dict[Any, Any]:
        return self.draw_at(rng.random(len(visits.states)), visits.states)

    def draw_at(self, u: np.ndarray, states: Int[np.ndarray, " rows"]) -> dict[str, Any]:
        eps = np.finfo(jax.dtypes.canonicalize_dtype(float)).epsneg
        # A draw can round to 0 or 1, where the quantile is infinite.
        u = u.clip(eps**2, 1 - eps)
        # A rounded length, so that tables of about one size share what is compiled.
        padding = (0, round_up(len(u), 2) - len(u))
        padded = np.pad(states, padding, "edge"), np.pad(u, padding, "edge")
        values = np.asarray(quantiles(self.margin, *padded))[: len(u)]
        return self.margin.to_table(values, self.column)

    def location(self) -> PerState:
        return margin_location(self.margin)


class Sums(NamedTuple):
    weight: PerState
    totals: list[Array]


class ExactColumn(AbstractColumn):
    margin: AbstractExponentialFamily  # pyright: ignore[reportIncompatibleVariableOverride]

    def precompute_forward(self, shared: Levels) -> tuple[ColumnTable, Levels]:
        return self.precompute(shared), shared

    def forward(self, tables: tuple[ColumnTable, Levels], cells: Cells) -> tuple[OnRows, Cells]:
        table, levels = tables
        decoded = cells if levels is None else cells._replace(values=levels[cells.values])
        return self.log_density(table, cells), decoded

    def statistics(self, saved: Cells, weights: OnRows) -> Sums:
        weight, *totals = expand(self.margin).total_statistics(saved.values, saved.masked(weights))
        return Sums(weight, totals)

    def objective(self, statistics: Sums, prior: Prior) -> Scalar:
        penalty = prior.rows * self.penalty(prior.spread)
        return (self.margin.expected_log_prob(*statistics) + penalty).sum()

    def maximise(self, statistics: Sums, prior: Prior) -> Self:
        return self.replace(margin=maximise_margin(self.margin, *statistics, prior))


class ScoredColumn(AbstractColumn, AbstractScoredFactor):
    def seen(self, cells: Cells) -> Bool[Array, " rows"] | bool:
        return True if cells.seen is None else cells.seen

    def damping(self) -> list[Any]:
        return margin_damping(self.margin)


def column_factor(column: str, margin: AbstractMargin) -> AbstractColumn:
    if isinstance(margin, AbstractExponentialFamily):
        return ExactColumn(column, margin)
    return ScoredColumn(column, margin)
