"""The base class of emissions.

An emission is a tree whose leaves are *factors*. A factor scores some columns on some rows, and has
its own statistics and M-step. The tree only routes rows to factors and combines their densities.
"""

import functools
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.factor import AbstractFactor, AbstractOnColumns
from copulahmm_jax.emissions.rows import ArrayRows, Drawn, Index, IsMissing, OnRows, Visits, decoded
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import PerState, check_field_names
from copulahmm_jax.parameters.part import Part, expand, map_states, parameters_of

# Every column adds to the graph, and so to the time to compile it.
MAX_COLUMNS = 200


@runtime_checkable
class HasClosedForm(Protocol):
    """A custom emission with its own M-step."""

    def statistics(self, y: Float[Array, " columns"]) -> Sequence[Array]: ...

    def m_step(self, weight: Scalar, totals: Sequence[Array]) -> dict[str, Array]: ...


@runtime_checkable
class IsExponentialFamily(Protocol):
    """A custom emission whose log-likelihood depends on the rows only through totals."""

    def statistics(self, y: Float[Array, " columns"]) -> Sequence[Array]: ...

    def expected_log_prob(self, weight: Scalar, totals: Sequence[Array]) -> Scalar: ...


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

    def __check_init__(self) -> None:
        check_field_names(type(self), overridable=("columns",))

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
        """The columns whose values it scores, leaving out those that only `Missingness` reads."""
        return tuple(self.columns)

    def factors(self) -> list[AbstractFactor]:
        """Return the factors, which between them hold the emission's parameters, in order."""
        return [factor_for(self)]

    def route(self, panel: Panel, index: Index) -> tuple[PyTree, list[Index]]:
        """Return what `combine` needs, by block, and the rows that each factor scores."""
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

    def draw(self, rng: np.random.Generator, visits: Visits) -> dict[str | IsMissing, np.ndarray]:
        """Return a random column of a table for each that it emits, drawn on the host."""
        keys = jax.random.split(jax.random.key(rng.integers(2**31)), len(visits.states))
        rows = map_states(
            lambda one, key: jnp.ravel(precomputed(one).sample(key)),
            expand(self),
            keys,
            states=jnp.asarray(visits.states),
        )
        columns = zip(self.factors()[0].codings(), np.asarray(rows).T, strict=True)
        return {name: decoded(values, name, coding) for (name, coding), values in columns}

    def typical_values(self) -> PerState:
        """Return a typical value of the first column in each state, by which states are sorted."""
        value = parameters_of(self)[0].value
        return value.reshape(len(value), -1)[:, 0]

    def can_score(self, panel: Panel) -> Bool[np.ndarray, " rows"]:
        """Return the rows whose values all lie in the support."""
        return np.ones(panel.n_rows, bool)

    def contexts(self) -> list[str]:
        """Return the gates' levels that lead to each factor, in words, or "" if there are none."""
        return [""] * len(self.factors())


@functools.singledispatch
def factor_for(emission: Part) -> AbstractFactor:
    """Return the factor that fits a custom emission. The module `custom` registers it."""
    raise NotImplementedError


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


def check_emission(candidate: object, role: str) -> None:
    """Raise unless `candidate`, which messages call `role`, is an emission."""
    if not isinstance(candidate, AbstractEmission):
        raise ModelError(
            f"{role} must be an emission, but is {candidate!r}. A margin needs its column: "
            'Joint({"stay": Gamma()}).'
        )


def check_distinct(
    columns: tuple[str, ...], owner: str, may_be_empty: bool = False, most: int = MAX_COLUMNS
) -> None:
    """Raise unless `columns` are at most `most` different names."""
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
