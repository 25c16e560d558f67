"""Columns as blocks of numbers that are safe to compute with, and the checks on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.data.packing import round_up
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import Index, OnRows
from copulahmm_jax.emissions.factor import Positions
from copulahmm_jax.errors import DataError
from copulahmm_jax.margins.base import AbstractMargin
from copulahmm_jax.margins.spread import N_QUANTILES, Spread, survey
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.numerics.sums import gather

# A table over a column's distinct values pays off when there are this many rows to each.
ROWS_PER_LEVEL = 4
MAX_LEVELS = 1 << 14


class Cells(NamedTuple):
    """A column's values, or their places among its levels. `seen` is None if all are."""

    values: Float[Array, "*blocks rows"] | Int[Array, "*blocks rows"]
    seen: Bool[Array, "*blocks rows"] | None

    def masked(self, terms: Any, otherwise: Any = 0) -> Any:
        return terms if self.seen is None else jnp.where(self.seen, terms, otherwise)


Levels = Float[Array, " levels"] | None


def encode_column(values: np.ndarray, index: Index, tabulate: bool) -> tuple[Cells, Any]:
    """Missing and unread cells get a value from the column, so that every density is finite."""
    cells, is_read = values[index], index >= 0
    seen = is_read & ~np.isnan(cells)
    present = cells[seen]
    cells = np.where(seen, cells, present[0] if present.size else 1.0)
    mask: Any = None if present.size == is_read.sum() else seen
    if tabulate and len(np.unique(present[: 2 * MAX_LEVELS])) <= MAX_LEVELS:
        levels = np.unique(cells)
        if len(levels) <= min(present.size / ROWS_PER_LEVEL, MAX_LEVELS):
            codes: Any = np.searchsorted(levels, cells).astype(np.int32)
            return Cells(codes, mask), _padded(levels)
    return Cells(cells, mask), None  # pyright: ignore[reportArgumentType]


def _padded(table: np.ndarray) -> np.ndarray:
    """Repeat entries up to a round length, so that similar data compile to the same shapes."""
    return table[np.arange(round_up(len(table), 1)) % len(table)]


def encode_gaps(
    seen: Sequence[Bool[np.ndarray, "blocks rows"]], tabulate: bool
) -> tuple[Gaps, Any]:
    """The rows' gaps and, if they are few, the distinct patterns of seen columns."""
    stacked: Any = np.stack(seen, -1)
    if tabulate and len(seen) <= 64:
        keys = np.sum([column.astype(np.uint64) << j for j, column in enumerate(seen)], 0)
        _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
        if len(first) <= max(stacked.shape[1] // 2, 16):
            pattern: Any = numbers.reshape(keys.shape).astype(np.int32)
            return Gaps(pattern, None), _padded(stacked.reshape(-1, len(seen))[first])
    return Gaps(None, stacked), None


class ColumnTable(NamedTuple):
    """Parts, or the values of some function of them at a column's levels, if it has any."""

    parts: Any
    at_levels: Any


def tabulate_column(function: Callable, parts: Any, levels: Levels) -> ColumnTable:
    if levels is None:
        return ColumnTable(parts, None)
    return ColumnTable(None, _on_rows(function, parts, levels))


def look_up(function: Callable, table: ColumnTable, cells: Cells) -> Any:
    """`function(parts, y)` for each state and row, evaluated once for each distinct y if few."""
    if table.parts is None:
        return jax.tree.map(lambda values: gather(values, cells.values), table.at_levels)
    return _on_rows(function, table.parts, cells.values)


def _on_rows(function: Callable, parts: Any, y: Float[Array, " rows"]) -> Any:
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(parts, y)


def survey_column(
    margin: AbstractMargin, column: str, panel: Panel, rows: Positions, in_copula: bool
) -> Spread:
    column_values = margin.read(panel, column)
    values = column_values[rows]
    for is_faulty, problem in margin.faults(values, in_copula):
        if is_faulty.any():
            raise panel.error(rows[is_faulty], column, problem)
    values = values[~np.isnan(values)]
    if not values.size or values.min() == values.max():
        # Too few to set a scale, as in a rare branch, so borrow from the whole column.
        faults = [is_faulty for is_faulty, _ in margin.faults(column_values, in_copula)]
        values = column_values[~np.any([np.isnan(column_values), *faults], 0)]
    values = np.sort(values) if values.size else np.ones(1)
    return survey(values, margin.working_scale(values))


def with_fallback(
    cells: Cells, levels: Levels, weights: OnRows, spread: Spread
) -> tuple[Float[Array, " rows"], OnRows]:
    """Values and weights for a start. A state that has no cell gets the whole column's."""
    y = cells.values if levels is None else levels[cells.values]
    fallback = jnp.full((len(weights), N_QUANTILES), 1e-12)
    weights = jnp.concatenate([cells.masked(weights), fallback], 1)
    return jnp.concatenate([y, spread.quantiles]), weights / weights.sum(1, keepdims=True)


def check_varies(values: np.ndarray, column: str, needs_spread: bool) -> None:
    values = values[~np.isnan(values)]
    if not values.size:
        raise DataError(
            f"Column {column!r} is blank on every row, so its parameters cannot be estimated. "
            "Take it out of the model."
        )
    if needs_spread and values.min() == values.max():
        raise DataError(
            f"Column {column!r} is constant (always {values[0]:g}), so its spread cannot be "
            "estimated. Take it out of the model, or hold the spread with fixed()."
        )


def check_independent(columns: dict[str, Float[np.ndarray, " rows"]]) -> None:
    """Raise if, on the rows that have them all, some column is linear in the others."""
    table = np.stack(list(columns.values()), 1)
    table = table[~np.isnan(table).any(1)]
    if len(table) <= 2 * len(columns) or len(columns) < 2 or not np.ptp(table, axis=0).all():
        return
    sizes, axes = np.linalg.eigh(np.corrcoef(table.T))
    if sizes[0] < 1e-12:
        names = [name for name, part in zip(columns, axes[:, 0], strict=True) if abs(part) > 1e-4]
        raise DataError(
            f"Columns {names} are linear functions of each other, so their correlation matrix is "
            "singular. Take one of them out of the model."
        )
