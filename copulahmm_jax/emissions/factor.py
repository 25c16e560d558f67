"""The leaves of an emission, and the M-step that serves any of them."""

import abc
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import (
    AbstractOnColumns,
    ArrayRows,
    Coding,
    Index,
    Mask,
    OnRows,
)
from copulahmm_jax.margins.base import Flags, PerState
from copulahmm_jax.parameters.part import (
    map_parameters,
    named_parameters,
    parameters_of,
)
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.parameters.term import AbstractTerm
from copulahmm_jax.parameters.treedef import TreeDef
from copulahmm_jax.parameters.vectors import (
    no_damping,
)

Positions = Int[np.ndarray, " rows"]


class Collector(Protocol):
    """What an E-step runs for one factor: log densities first, and then sums under the posterior.

    A factor is the collector of its own sufficient statistics.
    """

    def precompute_forward(self, shared: PyTree) -> PyTree:
        """Return the tables that `forward` needs, computed once for all blocks."""
        ...

    def forward(self, tables: PyTree, cells: PyTree) -> tuple[OnRows, PyTree]:
        """Return one block's log densities, and whatever `statistics` will need."""
        ...

    def statistics(self, saved: PyTree, weights: OnRows) -> PyTree:
        """Return sums over the block's rows under the posterior `weights`. They add over blocks."""
        ...


class AbstractFactor(AbstractOnColumns, AbstractTerm):
    """Scores its columns. `cells` hold one block's values, and `shared` what all blocks use."""

    is_gate: ClassVar[bool] = False

    @abc.abstractmethod
    def survey(self, panel: Panel, rows: Positions) -> Any:
        """Check the values on `rows`, and summarise them for starts and the penalty."""

    @abc.abstractmethod
    def encode(self, panel: Panel, index: Index) -> tuple[Any, Any]:
        """`cells`, with blocks on their first axis, and `shared`."""

    def accepts(self, rows: ArrayRows) -> Mask:
        """Return the rows whose cells it can score, where a table would raise for the others."""
        return jnp.ones_like(rows.is_read)

    @abc.abstractmethod
    def encode_arrays(self, rows: ArrayRows) -> tuple[PyTree, PyTree]:
        """Return what `encode` does for one block, of which it `accepts` every row that is read."""

    def survey_arrays(self, rows: ArrayRows, everywhere: ArrayRows) -> PyTree:
        """Return what `survey` does. A column without spread on `rows` is taken `everywhere`."""
        return None

    def codings(self) -> list[tuple[str, Coding]]:
        """Return each column that it reads, covariates aside, and how an array holds it."""
        return [(column, "number") for column in self.columns]

    @abc.abstractmethod
    def precompute(self, shared: Any) -> Any:
        """All that `log_density` needs of the parameters, computed once for all blocks."""

    @abc.abstractmethod
    def log_density(self, tables: Any, cells: Any) -> OnRows: ...

    def precompute_forward(self, shared: PyTree) -> PyTree:
        """Return the tables that `forward` needs, computed once for all blocks."""
        return self.precompute(shared)

    def forward(self, tables: PyTree, cells: PyTree) -> tuple[OnRows, PyTree]:
        """Return one block's log densities, and whatever `statistics` will need."""
        return self.log_density(tables, cells), cells

    @abc.abstractmethod
    def statistics(self, saved: PyTree, weights: OnRows) -> PyTree:
        """Return the block's sufficient statistics under the posterior `weights`."""

    def gradient_collector(self, shared: PyTree) -> Collector:
        """Return the collector whose statistic is the gradient of the weighted log density."""
        return Gradient(self)

    @abc.abstractmethod
    def start(self, cells: Any, shared: Any, weights: OnRows, spread: Any) -> Self:
        """Fill in what was left out, from one block of weighted rows."""

    @property
    def n_states(self) -> int:
        return parameters_of(self)[0].layout.shape[0]

    @property
    def varies_by_row(self) -> bool:
        """Whether each row has its own parameters, so that no table can serve several rows."""
        return bool(regressions_of(self))

    @property
    def has_cdf(self) -> bool:
        return type(self).turns is not AbstractFactor.turns

    def turns(self, shared: Any, cells: Any, order: Sequence[str]) -> ConditionalCDFs:
        """For residuals: these of its columns, each given those before it. It needs a CDF."""
        raise NotImplementedError

    def estimates(self) -> Iterator[tuple[str, np.ndarray]]:
        """A label and a value in each state, for every entry that a reader would want."""
        return labelled_entries(self, self.columns)

    def measures(self) -> dict[str, float | None]:
        """For each column, the unit whose mass is scored, or None for a density."""
        return dict.fromkeys(self.columns)

    def sized_for(self, spread: Any) -> Self:
        """The factor with any size that only the data can tell."""
        return self

    def row_size(self, panel: Panel) -> int:
        """About how many numbers it holds for each row and state while it reads a block."""
        size = len(self.columns)
        has_many_gaps = size > 10 and any(panel.is_blank(column).any() for column in self.columns)
        return size**2 if has_many_gaps else size

    def n_rows(self, cells: Any) -> int:
        return jax.tree.leaves(cells)[0].shape[-1]

    def signature(self) -> Hashable:
        """Equal for factors that can use each other's encoded data."""
        return TreeDef.of(map_parameters(lambda _: None, self))

    def occupancy(self, statistics: Any) -> PerState:
        """The expected number of rows behind each state's parameters."""
        return statistics.weight

    def features(self, panel: Panel) -> dict[str, Float[np.ndarray, " rows"]]:
        """The columns as numbers, for clustering."""
        return {column: panel.numbers(column) for column in self.columns}

    def check_estimable(self, panel: Panel, rows: Positions) -> None:
        """Raise if these rows could not determine the parameters even with one state."""

    def penalty(self, spread: Any) -> PerState | float:
        """What one pseudo-row adds to the objective; at most 0."""
        return 0.0

    def collapsed(self, spread: Any) -> Flags:
        """Whether a state has run into a spike of the likelihood."""
        return False

    def seen(self, cells: Any) -> Bool[Array, " rows"] | bool:
        """The rows that say anything about the parameters."""
        return True

    def damping(self) -> list[Any]:
        """For each parameter in the data's units, about one row's information; else zeros."""
        return no_damping(self)

    def stages(self) -> tuple[Any, Any | None]:
        """What the two-stage M-step maximises first and second. Each holds all the parameters."""
        return self, None


def labelled_entries(part: Any, columns: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    """The entries of a part whose vectors and matrices run over `columns`."""
    for path, stored in named_parameters(part).items():
        name, value = path.rpartition(".")[2], np.asarray(stored.value)
        for place in np.argwhere(stored.layout.constraint.used(value.shape)[0]):
            about = [columns[i] for i in place[::-1]] or columns
            yield f"{', '.join(about)} {name}", value[:, *place]


class Density(NamedTuple):
    """Collects a factor's log densities, and no statistics."""

    factor: AbstractFactor

    def precompute_forward(self, shared: PyTree) -> PyTree:
        return self.factor.precompute(shared)

    def forward(self, tables: PyTree, cells: PyTree) -> tuple[OnRows, None]:
        return self.factor.log_density(tables, cells), None

    def statistics(self, saved: None, weights: OnRows) -> None:
        return None


class Gradient(NamedTuple):
    """Collects the gradient of a factor's weighted log density, by reverse mode."""

    factor: AbstractFactor

    def precompute_forward(self, shared: PyTree) -> tuple[PyTree, Callable]:
        return jax.vjp(lambda factor: factor.precompute(shared), self.factor)

    def forward(self, tables: tuple[PyTree, Callable], cells: PyTree) -> tuple[OnRows, PyTree]:
        values, to_parameters = tables
        log_density, to_tables = jax.vjp(lambda at: self.factor.log_density(at, cells), values)
        return log_density, (to_tables, to_parameters)

    def statistics(self, saved: tuple[Callable, Callable], weights: OnRows) -> AbstractFactor:
        to_tables, to_parameters = saved
        return to_parameters(*to_tables(weights))[0]
