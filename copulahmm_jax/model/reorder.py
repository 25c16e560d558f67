"""Renumbering hidden states."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.at_covariates import transition_matrices
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM, for_each_class, on_template
from copulahmm_jax.model.unrolling import memoryless
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.layout import Layout, Rearrangement, in_order_of_appearance
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import layouts_of, map_parameters, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import at_centre, regressions_of, structure

# Values tie if they differ by less than this share of their range, as two on one boundary do.
TIE = 1e-9


def state_moves(
    model: HMM, order: Int[np.ndarray, " states"]
) -> list[Callable[[AnyArray], AnyArray]]:
    """Return, for each parameter, the function that puts an array of its shape in this order."""
    if isinstance(model, LatentClasses):
        by_class = [with_parameters(one, state_moves(one, order)) for one in model.classes]
        membership = map_parameters(lambda _: lambda same: same, model.membership)
        return jax.tree.leaves(model.with_classes(by_class).replace(membership=membership))
    full = np.concatenate([order, model.n_states + np.arange(len(model.endpoints))])
    by_state = itertools.repeat(lambda values: values[order])
    moves = [
        (model.stored_initial, model.stored_initial.has_state_axes, by_state),
        (model.transitions, model.transitions.has_state_axes, model.transitions.state_moves(full)),
        (model.emission, True, by_state),
        (model.endpoints, False, by_state),
    ]
    return [
        move if has_axes and not p.holds_weights else lambda same: same
        for part, has_axes, of_part in moves
        for p, move in zip(parameters_of(part), of_part, strict=False)
    ]


@on_template
def can_reorder(model: HMM) -> bool:
    """Return whether it is known how the chain's parameters depend on the states."""
    return model.stored_initial.has_state_axes and model.transitions.has_state_axes


@for_each_class
def take_states(model: HMM, order: Int[np.ndarray, " states"]) -> HMM:
    """Return the model on these hidden states alone, with its probabilities renormalised."""
    pairs = zip(parameters_of(model), state_moves(model, order), strict=True)
    taken = with_parameters(model, [p.rearranged(move, "A parameter") for p, move in pairs])
    return taken.replace(n_states=len(order), transitions=taken.transitions.renumbered(order))


def reorder_states(model: HMM, order: Sequence[int] | np.ndarray) -> HMM:
    """Return the same model, in which state i is the one that was `order[i]`."""
    if sorted(np.ravel(order).tolist()) != list(range(model.n_states)):
        raise ModelError(f"order must list each of the {model.n_states} hidden states once.")
    if not can_reorder(model) and list(order) != sorted(order):
        raise ModelError("Only you know how your own chain's parameters depend on the states.")
    reordered = take_states(model, np.asarray(order, int))
    for regression in regressions_of(reordered):
        references = structure(regression.layout).references
        slopes = (x for x in layouts_of(regression)[1:] if x.tie_numbers is not None)
        if any(slope.is_free[references].any() for slope in slopes):
            raise ModelError(
                "Tied coefficients are log odds against a state that this order would displace. "
                "Keep that state ahead of the others."
            )
    return reordered


def description(parameter: Parameter) -> np.ndarray:
    """Return a parameter's fixed and starting values and its prior, on a new last axis."""
    fixed_values = parameter.layout.fixed
    given = np.zeros(fixed_values.shape) if parameter.free is None else np.asarray(parameter.value)
    values = np.stack([fixed_values, given], -1)
    return np.concatenate([values, parameter.layout.prior_features()], -1)


def _keeps_groups(layout: Layout, move: Rearrangement) -> bool:
    """Return whether the same entries are tied to each other after `move`."""
    if layout.tie_numbers is None:
        return True
    groups = layout.groups + 1
    return np.array_equal(in_order_of_appearance(groups), in_order_of_appearance(move(groups)))


def interchangeable(model: HMM) -> list[list[int]]:
    """Return the sets of states that nothing in `model`, as the user wrote it, tells apart."""
    described = [description(p) for p in parameters_of(model)]

    def can_swap(first: int, second: int) -> bool:
        order = np.arange(model.n_states)
        order[[first, second]] = second, first
        chain = model.template.transitions
        if chain.renumbered(order).emission_states != chain.emission_states:
            return False
        rows = zip(described, layouts_of(model), state_moves(model, order), strict=True)
        return can_reorder(model) and all(
            np.allclose(written, move(written), 1e-12, 0, equal_nan=True)
            and _keeps_groups(layout, move)
            for written, layout, move in rows
        )

    return alike_sets(model.n_states, can_swap)


def alike_sets(count: int, are_alike: Callable[[int, int], bool]) -> list[list[int]]:
    """Group the numbers below `count` into sets whose members are like the set's first."""
    sets: list[list[int]] = []
    for number in range(count):
        if match := next((members for members in sets if are_alike(members[0], number)), None):
            match.append(number)
        else:
            sets.append([number])
    return sets


def twin_states(model: HMM) -> list[tuple[int, int]]:
    """Return the pairs of states in which the emission, as the user wrote it, is the same."""
    by_state = [description(p) for p in parameters_of(model.emission) if not p.holds_weights]
    return [
        (first, second)
        for first, second in itertools.combinations(range(model.n_states), 2)
        if all(np.array_equal(d[first], d[second], equal_nan=True) for d in by_state)
    ]


@compiled
def _location(model: HMM) -> Float[Array, " states"]:
    return jnp.broadcast_to(at_centre(model.emission).typical_values(), model.n_states)


@on_template
def in_standard_order(model: HMM, sets: list[list[int]]) -> Int[np.ndarray, " states"]:
    """Return the order that sorts each set of states by the first measured column.

    States that tie there go by the emission's parameters, in turn, and last by the chain's.
    """
    order = np.arange(sum(map(len, sets)))
    for members in (members for members in sets if len(members) > 1):
        ranks = np.zeros(len(members), int)
        for key in _sort_keys(model):
            both = ranks * len(members) + _ranks(key[members])
            distinct, ranks = np.unique(both, return_inverse=True)
            if len(distinct) == len(members):
                break
        order[members] = np.array(members)[np.argsort(ranks, kind="stable")]
    return order


def _sort_keys(model: HMM) -> Iterator[Float[np.ndarray, " states"]]:
    """Yield numbers by state that do not depend on how the states are numbered."""
    size = model.n_states
    yield np.asarray(_location(model))
    for parameter in parameters_of(model.emission):
        if not parameter.holds_weights:
            yield from np.asarray(parameter.value).reshape(size, -1).T
    matrix, states = np.asarray(parameters_of(model.transitions)[0].value), model.state_map
    if not states.is_identity:
        (matrix,) = transition_matrices(at_centre(model), [])
        matrix = states.summed(matrix[states.entries])
    matrix = matrix[:size]
    # The moves to each endpoint, and then how quickly the state is left.
    yield from matrix[:, size:].T
    if model.transitions.counts_ages:
        matrix = transition_matrices(memoryless(model), [])[0, :size]
    yield matrix.sum(1) - matrix.diagonal()


def _ranks(values: Float[np.ndarray, " states"]) -> Int[np.ndarray, " states"]:
    """Return ranks that are equal for values which a fit does not tell apart."""
    values = np.nan_to_num(values, posinf=np.finfo(values.dtype).max / 4)
    ordered = np.sort(values)
    noise = np.maximum(TIE * np.ptp(values), 8 * np.finfo(values.dtype).eps * abs(ordered[1:]))
    return np.cumsum([0, *(np.diff(ordered) > noise)])[ordered.searchsorted(values)]
