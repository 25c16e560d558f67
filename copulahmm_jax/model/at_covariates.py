"""A model's probabilities and emissions at given covariates, for work on the host."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.chains.base import (
    AbstractChainPart,
    AbstractInitial,
    AbstractTransitions,
    log_tables,
)
from copulahmm_jax.data.packing import round_up
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.part import expand
from copulahmm_jax.parameters.regression import map_regressions

# One matrix for each regression of a part.
Terms = Sequence[Float[np.ndarray, "rows terms"]]


def distinct(terms: Terms, n_rows: int) -> tuple[Terms, Int[np.ndarray, " rows"]]:
    """Return the distinct rows of `terms`, and each row's place among them."""
    if not terms:
        return terms, np.zeros(n_rows, int)
    # `np.unique` sorts rows as records, which is ten times slower.
    columns = np.vstack([np.zeros(n_rows), *(matrix.T for matrix in terms)])
    order, places = np.lexsort(columns[::-1]), np.empty(n_rows, int)
    columns = columns.take(order, 1)
    is_first = np.append(True, (columns[:, 1:] != columns[:, :-1]).any(0))[:n_rows]
    places[order] = is_first.cumsum() - 1
    return [matrix[order[is_first]] for matrix in terms], places


def initial_probabilities(model: HMM, terms: Terms) -> Float[np.ndarray, "rows hidden"]:
    """Return the initial distribution over the chain's hidden states, for each row of `terms`.

    Without covariates there is just one.
    """
    return np.asarray(model.state_map.entered(first_probabilities(model.initial, terms)))


def first_probabilities(initial: AbstractInitial, terms: Terms) -> Float[np.ndarray, "rows _"]:
    """Return the part's probabilities for each row of `terms`, or without covariates its one."""
    if terms:
        return _regressed(initial, terms)
    return np.exp(np.asarray(_log_initial(initial), float))[None]


def transition_matrices(model: HMM, terms: Terms) -> Float[np.ndarray, "rows states states"]:
    """Return the transition matrix, or in continuous time the rates, for each row of `terms`.

    It is over the chain's states. Without covariates there is just one.
    """
    if terms:
        return _regressed(model.transitions, terms)
    return np.exp(np.asarray(_log_matrix(model.transitions), float))[None]


def padded_emission_by_row(
    emission: AbstractEmission, states: Int[np.ndarray, " rows"], terms: Terms
) -> AbstractEmission:
    """Return `emission_by_row` with spare states at the end, so that compiled code is shared."""
    return emission_by_row(emission, _padded(states), [*map(_padded, terms)])


@compiled
def emission_by_row(
    emission: AbstractEmission, states: Int[AnyArray, " rows"], terms: Terms
) -> AbstractEmission:
    """Return the emission that has one state for each row: that row's state at its covariates."""

    def at_row(state: Array, terms: Sequence[Array]) -> AbstractEmission:
        here = map_regressions(lambda regression, x: regression.at(x), expand(emission), terms)
        return jax.tree.map(lambda leaf: leaf[state], here)

    return jax.vmap(at_row)(jnp.asarray(states), [*map(jnp.asarray, terms)])


def _padded(rows: np.ndarray) -> np.ndarray:
    """Return the rows, repeated up to a round number, so that compiled code is shared."""
    return np.resize(rows, (round_up(max(len(rows), 16), 1), *rows.shape[1:]))


def _regressed(part: AbstractChainPart, terms: Terms) -> np.ndarray:
    values = np.asarray(_at_rows(part, [*map(_padded, terms)]), float)[: len(terms[0])]
    if not (values < np.log(np.finfo(float).max) / 2).all():
        raise ModelError("A rate overflows at these covariates. Check their values and units.")
    return np.exp(values)


@compiled
def _at_rows(part: AbstractChainPart, terms: Sequence[AnyArray]) -> Float[Array, "rows ..."]:
    return jnp.moveaxis(log_tables(part, [jnp.transpose(rows) for rows in terms]), -1, 0)


@compiled
def _log_initial(initial: AbstractInitial) -> Float[Array, " hidden"]:
    return initial.log_initial()


@compiled
def _log_matrix(transitions: AbstractTransitions) -> Float[Array, "states states"]:
    return transitions.log_matrix()
