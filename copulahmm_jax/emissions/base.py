"""What an emission provides.

An emission is a tree whose leaves are *factors*. A factor scores some columns on some rows and has
its own statistics and M-step; the tree only routes rows to factors and combines their densities.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import PerState
from copulahmm_jax.parameters.part import Part, expand, parameters_of

# Every column adds to the graph, and so to the time to compile it.
MAX_COLUMNS = 200

OnRows = Float[Array, "states rows"]
# Positions in a panel, block by block; -1 marks a cell whose density nobody reads.
Index = Int[np.ndarray, "blocks rows"]


class Visits(NamedTuple):
    """Rows to draw: the state, the number within the subject and the time since the first."""

    states: Int[np.ndarray, " rows"]
    number: Int[np.ndarray, " rows"]
    elapsed: Float[np.ndarray, " rows"]


@dataclass(frozen=True)
class Blank:
    """The key under which `draw` says which cells of `column` go missing."""

    column: str


class AbstractOnColumns(Part):
    """`columns` may be a field or a property."""

    if TYPE_CHECKING:
        # Unannotated, so that a subclass may override it with either.
        columns = cast(Any, ())

    else:
        columns: eqx.AbstractVar[tuple[str, ...]]


class AbstractEmission(AbstractOnColumns):
    """The law of a row's `columns` in each state.

    One of your own needs only `columns` and `log_prob`, which is written for one row in one state.
    """

    def log_prob(self, y: Float[Array, " columns"]) -> Scalar:
        raise ModelError(f"{type(self).__name__} has no method log_prob(y).")

    def marginal_log_prob(
        self, y: Float[Array, " columns"], seen: Bool[Array, " columns"]
    ) -> Scalar:
        """Of the `seen` cells alone; the others hold any finite value. For missing cells."""
        return self.log_prob(y)

    def sample(self, key: PRNGKeyArray) -> Float[Array, " columns"]:
        """One row, for `simulate`."""
        raise ModelError(f"{type(self).__name__} has no method sample(key), so it cannot simulate.")

    @property
    def value_columns(self) -> tuple[str, ...]:
        """The columns whose values it scores, and not only whether they are there."""
        return tuple(self.columns)

    def factors(self) -> list[Any]:
        """The factors, which between them hold this emission's parameters, in their order."""
        from copulahmm_jax.emissions.own import OwnFactor

        return [OwnFactor(self)]

    def route(self, panel: Panel, index: Index) -> tuple[Any, list[Index]]:
        """What `combine` needs, by block, and the rows of each factor."""
        return None, [index]

    @property
    def n_factors(self) -> int:
        """The length of `factors()`."""
        return 1

    def combine(self, routing: PyTree, log_probs: Sequence[OnRows]) -> tuple[OnRows, PyTree]:
        """Return a block's log densities, given its factors', and what `distribute` needs."""
        return log_probs[0], None

    def distribute(self, routing: PyTree, saved: PyTree, weights: OnRows) -> list[OnRows]:
        """Return the posterior weights of each factor's rows, given those of the block's rows."""
        return [weights]

    def draw(self, rng: np.random.Generator, visits: Visits) -> dict[Any, Any]:
        """One array for each column."""
        keys = jax.random.split(jax.random.key(rng.integers(2**31)), len(visits.states))
        by_row = jax.tree.map(lambda leaf: leaf[visits.states], expand(self))
        rows = jax.vmap(lambda one, key: jnp.ravel(one.sample(key)))(by_row, keys)
        return dict(zip(self.columns, np.asarray(rows).T, strict=True))

    def location(self) -> PerState:
        """A typical value of the first measured column, by which states are put in order."""
        value = parameters_of(self)[0].value
        return value.reshape(len(value), -1)[:, 0]

    def can_score(self, panel: Panel) -> Bool[np.ndarray, " rows"]:
        """The rows whose values all lie in the support."""
        return np.ones(panel.n_rows, bool)

    def contexts(self) -> list[str]:
        """For each factor, the rows that it is restricted to, in words; empty for all rows."""
        return [""] * len(self.factors())


def combine_each(
    emissions: Sequence[AbstractEmission], routings: Sequence[PyTree], log_probs: Sequence[OnRows]
) -> tuple[list[OnRows], list[PyTree]]:
    """Return the results of `combine` for each emission, given all their factors' log densities."""
    combined, saved, start = [], [], 0
    for emission, routing in zip(emissions, routings, strict=True):
        stop = start + emission.n_factors
        log_density, for_distribute = emission.combine(routing, log_probs[start:stop])
        combined.append(log_density)
        saved.append(for_distribute)
        start = stop
    return combined, saved


def distribute_each(
    emissions: Sequence[AbstractEmission],
    routings: Sequence[PyTree],
    saved: Sequence[PyTree],
    weights: Sequence[OnRows],
) -> list[OnRows]:
    """Return the weights of all the emissions' factors, given each emission's."""
    arguments = zip(emissions, routings, saved, weights, strict=True)
    return [share for emission, *rest in arguments for share in emission.distribute(*rest)]


def check_emission(candidate: Any, role: str) -> None:
    if not isinstance(candidate, AbstractEmission):
        raise ModelError(
            f"{role} must be an emission, but is {candidate!r}. A margin needs its column: "
            'Joint({"stay": Gamma()}).'
        )


def check_distinct(
    columns: tuple[str, ...], owner: str, may_be_empty: bool = False, most: int = MAX_COLUMNS
) -> None:
    if len(columns) > most:
        raise ModelError(
            f"{owner} takes at most {most} columns, but has {len(columns):,}. Leave some out"
            + (", or split them among the parts of a Product." if most < MAX_COLUMNS else ".")
        )
    if not (columns or may_be_empty) or not all(isinstance(column, str) for column in columns):
        raise ModelError(f"{owner} needs one or more column names as text, but has {columns}.")
    if repeated := sorted({column for column in columns if columns.count(column) > 1}):
        raise ModelError(f"{owner} uses {repeated} more than once. Give each column one role.")
