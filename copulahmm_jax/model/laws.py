"""A model's laws on the host, at given terms of its covariates."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.chains.base import AbstractChainPart, AbstractTransitions, log_tables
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
    """The different rows of `terms`, and each row's place among them."""
    if not terms:
        return terms, np.zeros(n_rows, int)
    _, first, places = np.unique(np.hstack(terms), True, True, axis=0)
    return [each[first] for each in terms], places.ravel()


def initial_laws(model: HMM, terms: Terms) -> Float[np.ndarray, "laws hidden"]:
    """One law for each row of `terms`, or without covariates a single one."""
    if terms:
        return _regressed(model.initial_law, terms)
    return np.exp(np.asarray(_log_initial(model.initial), float))[None]


def transition_laws(model: HMM, terms: Terms) -> Float[np.ndarray, "laws states states"]:
    """Likewise the probabilities of a step, or in continuous time the rates."""
    if terms:
        return _regressed(model.transitions, terms)
    return np.exp(np.asarray(_log_matrix(model.transitions), float))[None]


def padded_emission_by_row(
    emission: AbstractEmission, states: Int[np.ndarray, " rows"], terms: Terms
) -> AbstractEmission:
    """With spare states at the end, so that similar numbers of rows share compiled code."""
    return emission_by_row(emission, _padded(states), [*map(_padded, terms)])


@compiled
def emission_by_row(emission: AbstractEmission, states: Any, terms: Terms) -> AbstractEmission:
    """The emission with one state for each row."""

    def one(state: Any, terms: Any) -> AbstractEmission:
        here = map_regressions(lambda regression, x: regression.at(x), expand(emission), terms)
        return jax.tree.map(lambda leaf: leaf[state], here)

    return jax.vmap(one)(states, terms)


def _padded(rows: np.ndarray) -> np.ndarray:
    """Rounded up, similar numbers of rows share compiled code."""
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
def _log_initial(initial: Any) -> Float[Array, " hidden"]:
    return initial.log_initial()


@compiled
def _log_matrix(transitions: AbstractTransitions) -> Float[Array, "states states"]:
    return transitions.log_matrix()
