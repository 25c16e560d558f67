"""A user's emission, known only by its log density, as a factor."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import AbstractEmission, ArrayRows, Index, Mask, OnRows
from copulahmm_jax.emissions.factor import Positions
from copulahmm_jax.emissions.scored import AbstractScoredFactor
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.part import expand, map_parameters, named_parameters, parameters_of
from copulahmm_jax.parameters.term import ascend


class Rows(NamedTuple):
    values: Float[Array, "*blocks columns rows"]
    seen: Bool[Array, "*blocks columns rows"]


class OwnFactor(AbstractScoredFactor):
    emission: AbstractEmission

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.emission.columns)

    def _values(self, panel: Panel) -> Float[np.ndarray, "columns rows"]:
        return np.stack([panel.numbers(column) for column in self.columns])

    def survey(self, panel: Panel, rows: Positions) -> None:
        if type(self.emission).marginal_log_prob is not AbstractEmission.marginal_log_prob:
            return
        is_blank = np.isnan(self._values(panel)[:, rows])
        for column, is_gap in zip(self.columns, is_blank & ~is_blank.all(0), strict=True):
            if is_gap.any():
                problem = (
                    f"this cell is blank, and {type(self.emission).__name__} cannot integrate it "
                    "out. Give it a method marginal_log_prob(y, seen), or fill the cell in."
                )
                raise panel.error(rows[is_gap], column, problem)

    def encode(self, panel: Panel, index: Index) -> tuple[Rows, None]:
        values = self._values(panel)
        seen = ~np.isnan(values)
        # Cells that are not read take the fullest row's values, so that every density is finite.
        read = np.pad(index[index >= 0], (0, 1))
        filler = np.nan_to_num(values[:, read[seen[:, read].sum(0).argmax()]], nan=1)
        seen = seen[:, index] & (index >= 0)
        cells: Any = np.where(seen, values[:, index], filler[:, None, None]), seen
        return Rows(*(array.swapaxes(0, 1) for array in cells)), None

    def accepts(self, rows: ArrayRows) -> Mask:
        values = jnp.stack([rows.columns[column] for column in self.columns])
        is_missing, is_finite = jnp.isnan(values), ~jnp.isinf(values).any(0)
        if type(self.emission).marginal_log_prob is not AbstractEmission.marginal_log_prob:
            return is_finite
        return is_finite & (is_missing.all(0) | ~is_missing.any(0))

    def encode_arrays(self, rows: ArrayRows) -> tuple[Rows, None]:
        values = jnp.stack([rows.columns[column] for column in self.columns])
        seen = rows.is_read[None] & ~jnp.isnan(values)
        filler = jnp.where(seen, values, 1.0)[:, seen.sum(0).argmax(), None]
        return Rows(jnp.where(seen, values, jax.lax.stop_gradient(filler)), seen), None

    def precompute(self, shared: None) -> AbstractEmission:
        return expand(self.emission)

    def log_density(self, tables: AbstractEmission, cells: Rows) -> OnRows:
        by_row = jax.vmap(lambda one, y, seen: one.marginal_log_prob(y, seen), (None, 1, 1))
        return jnp.where(
            self.seen(cells)[None], jax.vmap(by_row, (0, None, None))(tables, *cells), 0
        )

    def seen(self, cells: Rows) -> Bool[Array, " rows"]:
        return cells.seen.any(0)

    def start(self, cells: Rows, shared: None, weights: OnRows, spread: None) -> Self:
        """What was left out is fitted to the weighted rows, from coordinates of 0."""
        is_blank = [p.free is None for p in parameters_of(self)]
        if not any(is_blank):
            return self
        for name, stored in named_parameters(self.emission).items():
            if len(stored.layout.shape) <= stored.layout.constraint.event_ndim:
                raise ModelError(f"Give {self.emission.label(name)} a value, to set its shape.")
        origin = map_parameters(lambda p: p.forgotten().at_origin(), self)

        def objective(factor: Self) -> Array:
            return (weights * factor.log_density(factor.precompute(None), cells)).sum()

        found = iter(parameters_of(ascend(origin, objective)))
        return map_parameters(lambda p: (p, next(found))[p.free is None], self)

    def estimates(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, stored in named_parameters(self.emission).items():
            value = np.asarray(stored.value)
            for place in np.ndindex(value.shape[1:]):
                yield f"{name}{list(place) or ''}", value[:, *place]
