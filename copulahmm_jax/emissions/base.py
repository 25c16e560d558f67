"""What an emission provides.

An emission is a tree whose leaves are *factors*. A factor scores some columns on some rows and has
its own statistics and M-step; the tree only routes rows to factors and combines their densities.
"""

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.data.covariates import LevelCodes
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.margins.base import PerState
from copulahmm_jax.parameters.part import Part, expand, map_states, parameters_of
from copulahmm_jax.parameters.regression import AbstractRegression, regressions_of

# Every column adds to the graph, and so to the time to compile it.
MAX_COLUMNS = 200

OnRows = Float[Array, "states rows"]
# Positions in a panel, block by block; -1 marks a cell whose density nobody reads.
Index = Int[np.ndarray, "blocks rows"]


Mask = Bool[Array, " rows"]
# How a column of a table is held in an array of floats: by its levels, or as one of these kinds.
Coding = tuple[Hashable, ...] | Literal["number", "flag", "presence"]


class ArrayRows(NamedTuple):
    """Rows held in arrays, which may be traced.

    Attributes:
        columns: Measurements, gates, censoring flags and covariates. NaN is missing. A numeric
            level stands for itself, and text levels are coded 0, 1, ...
        is_read: False on rows that the emission does not emit. Their cells may hold anything.
        number: The visit's number within its subject, from 0.
        elapsed: The time since the subject's first row.
        is_closing: Whether the row only marks the end of a follow-up.
        codes: The `level_codes` of all the designs that read `columns`, if there are others.
    """

    columns: Mapping[str, Float[Array, " rows"]]
    is_read: Mask
    number: Int[Array, " rows"]
    elapsed: Float[Array, " rows"]
    is_closing: Mask
    codes: LevelCodes | None = None

    def where(self, condition: Mask) -> "ArrayRows":
        """Return the same rows, of which only those that meet `condition` are still read."""
        return self._replace(is_read=self.is_read & condition)

    def design_terms(self, regression: AbstractRegression) -> Float[Array, "terms rows"]:
        """Return the terms of a regression. Rows that are not read lie at the centre."""
        design = regression.design
        covariates = {
            name: jnp.where(self.is_read, values, 1.0)
            for name, values in self.columns.items()
            if name in design.columns
        }
        terms = design.evaluate(covariates, getattr(regression, "_named_terms", None), self.codes)
        centre = np.reshape(design.centres if design.is_learned else 0.0, (-1, 1))
        return jnp.where(self.is_read[None], terms.T, centre)

    def has_covariates_for(self, part: PyTree) -> Mask:
        """Return the rows on which every term of the part's regressions is finite."""
        finite = (jnp.isfinite(self.design_terms(r)).all(0) for r in regressions_of(part))
        return functools.reduce(operator.and_, finite, jnp.ones_like(self.is_read))


class Visits(NamedTuple):
    """Rows to draw: the state, the number within the subject and the time since the first."""

    states: Int[np.ndarray, " rows"]
    number: Int[np.ndarray, " rows"]
    elapsed: Float[np.ndarray, " rows"]


@dataclass(frozen=True)
class Blank:
    """The key under which `draw` says which cells of `column` go missing."""

    column: str


Drawn = dict[str | Blank, Scalar]


@runtime_checkable
class HasClosedForm(Protocol):
    def statistics(self, y: Float[Array, " columns"]) -> Sequence[Array]: ...

    def m_step(self, weight: Scalar, totals: Sequence[Array]) -> dict[str, Array]: ...


@runtime_checkable
class IsExponentialFamily(Protocol):
    def statistics(self, y: Float[Array, " columns"]) -> Sequence[Array]: ...

    def expected_log_prob(self, weight: Scalar, totals: Sequence[Array]) -> Scalar: ...


class AbstractOnColumns(Part):
    """`columns` may be a field or a property."""

    if TYPE_CHECKING:
        # Unannotated, so that a subclass may override it with either.
        columns = cast(Any, ())

    else:
        columns: eqx.AbstractVar[tuple[str, ...]]


class AbstractEmission(AbstractOnColumns):
    """The distribution of a row's `columns` in each state.

    A custom one needs only `columns` and `log_prob`. Its methods are written for one row in one
    state. Besides `marginal_log_prob` and `sample`, it may define:

    - `statistics(y)`, a row's sufficient statistics, with `m_step(weight, totals)`, the parameters
      by name that fit such totals best, or `expected_log_prob(weight, totals)`, their
      log-likelihood, or both.
    - `conditional_cdf(y, seen, j)`, the CDF of column j given the `seen` cells, for residuals.
    - `precompute()`, the emission with any work done that is the same for all rows.
    """

    def log_prob(self, y: Float[Array, " columns"]) -> Scalar:
        """Return the log density of one row."""
        if isinstance(self, IsExponentialFamily):
            return self.expected_log_prob(jnp.ones(()), self.statistics(y))
        raise ModelError(f"{type(self).__name__} has no method log_prob(y).")

    def marginal_log_prob(
        self, y: Float[Array, " columns"], seen: Bool[Array, " columns"]
    ) -> Scalar:
        """Return the log density of the `seen` cells. The others hold any finite value."""
        return self.log_prob(y)

    def sample(self, key: PRNGKeyArray) -> Float[Array, " columns"]:
        """Return one random row."""
        raise ModelError(f"{type(self).__name__} has no method sample(key), so it cannot simulate.")

    @property
    def value_columns(self) -> tuple[str, ...]:
        """The columns whose values it scores, and not only whether they are there."""
        return tuple(self.columns)

    def factors(self) -> list[Any]:
        """The factors, which between them hold this emission's parameters, in their order."""
        from copulahmm_jax.emissions.custom import custom_factor

        return [custom_factor(self)]

    def route(self, panel: Panel, index: Index) -> tuple[Any, list[Index]]:
        """What `combine` needs, by block, and the rows of each factor."""
        return None, [index]

    def route_arrays(self, rows: ArrayRows) -> tuple[PyTree, list[ArrayRows]]:
        """Return what `route` does for one block of arrays.

        A single factor's routing marks the rows that it can score. The others are impossible.
        """
        (factor,) = self.factors()
        is_possible = ~rows.is_read | (factor.accepts(rows) & rows.has_covariates_for(factor))
        return is_possible, [rows.where(is_possible)]

    @property
    def n_factors(self) -> int:
        """The length of `factors()`."""
        return 1

    def combine(self, routing: PyTree, log_probs: Sequence[OnRows]) -> tuple[OnRows, PyTree]:
        """Return a block's log densities, given its factors', and what `distribute` needs."""
        (log_prob,) = log_probs
        return log_prob if routing is None else jnp.where(routing[None], log_prob, -jnp.inf), None

    def distribute(self, routing: PyTree, saved: PyTree, weights: OnRows) -> list[OnRows]:
        """Return the posterior weights of each factor's rows, given those of the block's rows."""
        return [weights if routing is None else jnp.where(routing[None], weights, 0)]

    def sample_columns(self, key: PRNGKeyArray, number: Scalar, elapsed: Scalar) -> Drawn:
        """Return one row of one state, coded as in `ArrayRows`, for a visit at this point."""
        row = jnp.ravel(precomputed(self).sample(key)).astype(float)
        return dict(zip(self.columns, row, strict=True))

    def draw(self, rng: np.random.Generator, visits: Visits) -> dict[Any, Any]:
        """One array for each column."""
        keys = jax.random.split(jax.random.key(rng.integers(2**31)), len(visits.states))
        rows = map_states(
            lambda one, key: jnp.ravel(precomputed(one).sample(key)),
            expand(self),
            keys,
            states=jnp.asarray(visits.states),
        )
        columns = zip(self.factors()[0].codings(), np.asarray(rows).T, strict=True)
        return {name: decoded(values, name, coding) for (name, coding), values in columns}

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


def precomputed(emission: AbstractEmission) -> AbstractEmission:
    """Return a custom emission of one state after its own `precompute`, if it has that method."""
    precompute = getattr(type(emission), "precompute", None)
    result = precompute(emission) if callable(precompute) else emission
    if not isinstance(result, AbstractEmission):
        raise ModelError(
            f"{type(emission).__name__}.precompute must return an emission, such as "
            "self.replace(...)."
        )
    return result


def with_missing_cells(drawn: Drawn) -> dict[str, Scalar]:
    """Return a drawn row with NaN in the cells that `Missingness` removes."""
    values = {name: value for name, value in drawn.items() if isinstance(name, str)}
    for name, is_missing in drawn.items():
        if isinstance(name, Blank):
            # A column that only Missingness knows has no distribution, so a seen cell holds 1.
            values[name.column] = jnp.where(is_missing == 1, jnp.nan, values.get(name.column, 1.0))
    return values


def has_text(coding: Coding) -> bool:
    """Return whether a column has levels that cannot stand for themselves in an array."""
    return isinstance(coding, tuple) and not all(isinstance(v, int | float) for v in coding)


def level_numbers(levels: Sequence[Hashable]) -> Float[np.ndarray, " levels"]:
    """Return the number that stands for each level in an array: itself, or else its position."""
    return np.array(range(len(levels)) if has_text(tuple(levels)) else levels, float)


def coded(panel: Panel, column: str, coding: Coding) -> Float[np.ndarray, " rows"]:
    """Return a panel's column as an array holds it."""
    if isinstance(coding, tuple):
        return np.append(level_numbers(coding), np.nan)[panel.codes(column, coding)]
    if coding == "presence":
        return np.where(panel.is_blank(column), np.nan, 1.0)
    return panel.flags(column) if coding == "flag" else panel.numbers(column)


def decoded(values: np.ndarray, column: str, coding: Coding) -> np.ndarray:
    """Return an array's column with text levels in place of their codes, and None for NaN."""
    if not has_text(coding):
        return values
    is_missing = np.isnan(values)
    if (unknown := values[~is_missing & ~np.isin(values, range(len(coding)))]).size:
        raise DataError(
            f"Column {column!r} holds {unknown[0]:g}, but its levels {list(coding)} are coded 0 to "
            f"{len(coding) - 1}."
        )
    return np.array([*coding, None], object)[np.where(is_missing, -1, values).astype(int)]
