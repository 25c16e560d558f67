"""A gate's own probabilities, as a factor."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import ArrayRows, Coding, Index, OnRows
from copulahmm_jax.emissions.factor import AbstractFactor, Positions
from copulahmm_jax.emissions.questions import gate_turns
from copulahmm_jax.margins.base import PerState
from copulahmm_jax.numerics.sums import gather
from copulahmm_jax.parameters.constraints import simplex
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import AbstractCounts

ByBranch = Float[Array, "states branches"]


class AbstractGate(AbstractCounts, AbstractFactor):
    is_gate = True

    column: str = eqx.field(static=True)
    levels: tuple[Hashable, ...] = eqx.field(static=True)
    probs: Learned[ByBranch] = parameter(simplex)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def survey(self, panel: Panel, rows: Positions) -> None:
        return None

    def features(self, panel: Panel) -> dict[str, Float[np.ndarray, " rows"]]:
        codes = panel.codes(self.column, self.levels)
        return {self.column: np.where(codes >= 0, codes, np.nan)}

    def codings(self) -> list[tuple[str, Coding]]:
        return [(self.column, self.levels)]

    def precompute(self, shared: None) -> ByBranch:
        return self.log_probs

    def statistics(self, saved: None, weights: ByBranch) -> ByBranch:
        return weights

    def turns(self, shared: None, cells: Any, order: Sequence[str]) -> ConditionalCDFs:
        return ConditionalCDFs(
            *(self.log_density(each, cells) for each in gate_turns(self.log_probs))
        )

    def estimates(self) -> Iterator[tuple[str, np.ndarray]]:
        labels = (f"P({self.column} = {level!r})" for level in self.levels)
        return zip(labels, np.asarray(self.probs).T, strict=True)

    def measures(self) -> dict[str, float | None]:
        return {self.column: 1.0}

    def n_rows(self, cells: None) -> int:
        return len(self.levels)

    def occupancy(self, statistics: ByBranch) -> PerState:
        return statistics.sum(1)

    def start(self, cells: Any, shared: None, weights: OnRows, spread: None) -> Self:
        # A cluster is often pure, and EM would not leave a probability of 0.
        counts = weights.reshape(len(weights), len(self.levels), -1).sum(2) + 0.5
        overall = counts.sum(0) / counts.sum()
        return self.started(probs=0.5 * counts / counts.sum(1, keepdims=True) + 0.5 * overall)


class Gate(AbstractGate):
    """Its "rows" are the branches, and their weights its counts."""

    def encode(self, panel: Panel, index: Index) -> tuple[None, None]:
        return None, None

    def encode_arrays(self, rows: ArrayRows) -> tuple[None, None]:
        return None, None

    def log_density(self, tables: ByBranch, cells: None) -> ByBranch:
        return tables


class RowGate(AbstractGate):
    """Under covariates its rows are the block's, once for each branch."""

    def encode(self, panel: Panel, index: Index) -> tuple[Any, None]:
        branches = np.arange(index.shape[1], dtype=np.int32) * len(self.levels) // index.shape[1]
        return np.broadcast_to(branches, index.shape), None

    def encode_arrays(self, rows: ArrayRows) -> tuple[Int[Array, " rows"], None]:
        size = len(rows.is_read)
        return jnp.arange(size, dtype=jnp.int32) // (size // len(self.levels)), None

    def log_density(self, tables: ByBranch, cells: Int[Array, " rows"]) -> OnRows:
        return gather(tables, cells)
