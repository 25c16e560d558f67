"""The leaves of an emission, and the M-step that serves any of them."""

import abc
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Scalar

from copulahmm_jax.copulas.turns import Turns
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import AbstractEmission, AbstractOnColumns, Index, OnRows, Reading
from copulahmm_jax.margins.base import Flags, PerState
from copulahmm_jax.numerics.sums import ratio, weighted_moments
from copulahmm_jax.parameters.network import weight_curvature
from copulahmm_jax.parameters.part import (
    expand,
    map_parameters,
    named_parameters,
    parameters_of,
)
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.parameters.scoring import AbstractScoredTerm, Scores
from copulahmm_jax.parameters.term import AbstractTerm, Prior
from copulahmm_jax.parameters.treedef import TreeDef
from copulahmm_jax.parameters.vectors import (
    along_coordinates,
    dimensionless,
    moved,
    no_damping,
    stack,
)

Positions = Int[np.ndarray, " rows"]
Reader = Callable[[Any], Reading]
# From a block's cells to their log density, and its slope along each coordinate.
Scorer = Callable[[Any], tuple[OnRows, Float[Array, "p states rows"]]]


class AbstractFactor(AbstractOnColumns, AbstractTerm):
    """Scores its columns. `cells` hold one block's values, and `shared` what all blocks use."""

    is_gate: ClassVar[bool] = False

    @abc.abstractmethod
    def survey(self, panel: Panel, rows: Positions) -> Any:
        """Check the values on `rows`, and summarise them for starts and the penalty."""

    @abc.abstractmethod
    def encode(self, panel: Panel, index: Index) -> tuple[Any, Any]:
        """`cells`, with blocks on their first axis, and `shared`."""

    @abc.abstractmethod
    def tabulate(self, shared: Any) -> Any:
        """All that `log_density` needs of the parameters, computed once for all blocks."""

    @abc.abstractmethod
    def log_density(self, tables: Any, cells: Any) -> OnRows: ...

    @abc.abstractmethod
    def reader(self, shared: Any) -> Reader:
        """The function that reads one block's cells. Its statistics add over blocks."""

    def gradient_reader(self, shared: Any) -> Reader:
        """Its statistic is the gradient of the weighted log density, in the factor's own form."""
        tables, to_parameters = jax.vjp(lambda factor: factor.tabulate(shared), self)

        def read(cells: Any) -> Reading:
            log_density, to_tables = jax.vjp(lambda tables: self.log_density(tables, cells), tables)
            return log_density, lambda weights: to_parameters(*to_tables(weights))[0]

        return read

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

    def turns(self, shared: Any, cells: Any, order: Sequence[str]) -> Turns:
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


class AbstractLeaf(AbstractEmission):
    """An emission that is its own one factor."""

    def factors(self) -> list[Any]:
        return [self]


class AbstractScoredFactor(AbstractScoredTerm, AbstractFactor):
    """A factor without a closed form. Its M-step is a scoring step, which the caller checks."""

    def scorer(self, shared: Any) -> Scorer:
        expanded = expand(self)
        tables, slopes = along_coordinates(
            lambda step: moved(expanded, step).tabulate(shared), jnp.zeros_like(expanded.position())
        )

        def score(cells: Any) -> tuple[OnRows, Float[Array, "p states rows"]]:
            def push(slope: Any) -> tuple[OnRows, OnRows]:
                return jax.jvp(lambda t: self.log_density(t, cells), (tables,), (slope,))

            return jax.vmap(push, out_axes=(None, 0))(slopes)

        return score

    def reader(self, shared: Any) -> Reader:
        position, score = expand(self).position(), self.scorer(shared)

        def read(cells: Any) -> Reading:
            log_density, scores = score(cells)

            def summarise(weights: OnRows) -> Scores:
                weights = weights * self.seen(cells)
                sums = weighted_moments(weights, jnp.where(weights > 0, scores, 0))
                return Scores(sums[0], sums[0][:, None] * position, sums[1], sums[2])

            return log_density, summarise

        return read

    def objective(self, statistics: Scores, prior: Prior) -> Scalar:
        penalty = (prior.rows * self.penalty(prior.spread)).sum()
        return super().objective(statistics, prior) + penalty

    def information(self, statistics: Scores, prior: Prior) -> Float[Array, "states p p"]:
        weight, _, gradient, information = statistics
        is_bounded = dimensionless(self)
        # Far from the maximum the scores share a large mean m, and their squares overstate the
        # curvature by about m. The factor tends to 1 as the gradient vanishes.
        mean = abs(ratio(gradient, weight[:, None])) * is_bounded
        shared = ratio(mean * abs(gradient), jnp.diagonal(information, axis1=1, axis2=2))
        overstated = 1 + (shared * mean).max(1, keepdims=True, initial=0)
        # A penalty is about exponential in twice a coordinate, which bounds its curvature.
        penalty = (prior.rows * (2 - 4 * self.penalty(prior.spread)))[:, None] * is_bounded
        ridge = penalty + stack(self, self.damping()) / overstated + weight_curvature(self)
        return information / overstated[..., None] + ridge[..., None] * np.eye(ridge.shape[1])
