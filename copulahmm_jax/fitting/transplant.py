"""Starting one model from the fit of another with other states or constraints."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import can_reorder, state_moves, take_states
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import Rates, Simplex, smallest_probability
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import layouts_of, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import regressions_of

# How far the two halves of a split state are pushed apart.
SPLIT_NOISE = 0.4
# The least share of a row with which a move starts.
LIFT = 1e-3


def kind(model: HMM) -> Any:
    """Equal for models that have the same parameters, whatever their states and constraints."""
    endpoints = tuple((e.column, e.after_visit) for e in model.endpoints)
    chain = type(model.initial_law), type(model.transitions), endpoints
    chain += (tuple((type(each), each.design) for each in regressions_of(model)),)
    return chain, [factor.signature() for factor in model.factors()], model.emission.contexts()


def is_blank(model: HMM) -> bool:
    """Whether no starting value was given."""
    return all(p.free is None or not p.free.size for p in parameters_of(model))


def is_cut_from(smaller: HMM, larger: HMM) -> bool:
    """Whether `smaller` is `larger` without its last states, both blank."""
    if not (is_blank(smaller) and is_blank(larger)) or smaller.n_states > larger.n_states:
        return False
    if kind(smaller) != kind(larger) or not can_reorder(larger):
        return False
    cut = take_states(larger, np.arange(smaller.n_states))
    return layouts_of(cut) == layouts_of(smaller)


def is_nested(simpler: HMM, richer: HMM) -> bool:
    """Whether every model of the first form is one of the second. Both have the same kind."""
    return simpler.n_states == richer.n_states and all(
        np.array_equal(tight.held[~np.isnan(loose.held)], loose.held[~np.isnan(loose.held)])
        and (set(loose.ties) <= set(tight.ties) or not tight.n_free)
        for tight, loose in zip(layouts_of(simpler), layouts_of(richer), strict=True)
    )


@compiled
def _coordinates(model: HMM) -> list[Any]:
    return [p.coordinates for p in parameters_of(model)]


def transplant(
    source: HMM, target: HMM, states: Int[np.ndarray, " open"], rng: np.random.Generator | None
) -> HMM:
    """`target` with the values that `source` has in `states`, averaged where `target` ties them.

    A state listed twice is split. Further states of `target` cannot be entered. With `rng`, the
    halves of a split are pushed apart and probabilities and rates are lifted off 0.
    """
    order = np.pad(states, (0, target.n_states - len(states)))
    each = zip(jax.device_get(_coordinates(source)), state_moves(source, order), strict=True)
    arrays = [np.array(move(array), np.float64) for array, move in each]

    copies = np.bincount(states)[states]
    shares = np.ones(len(target.state_names))
    shares[: target.n_states] = np.pad(1 / copies, (0, target.n_states - len(states)))
    least = smallest_probability()
    n_chain = len(parameters_of(target.chain_terms()))
    for chain, layout in enumerate(layouts_of(target)[:n_chain]):
        if not isinstance(layout.constraint, Simplex | Rates):
            continue
        values = np.exp(arrays[chain])
        # A sum is 1 for probabilities, and for rates it gives their unit.
        lowest = least if rng is None else LIFT * values.sum(-1, keepdims=True)
        values = np.maximum(values, lowest) * shares[: values.shape[-1]]
        arrays[chain] = np.log(np.maximum(values, least))
    if rng is not None and (halves := np.flatnonzero(copies > 1)).size:
        for place in range(n_chain - 1, n_chain + len(parameters_of(target.emission))):
            array, layout = arrays[place], layouts_of(target)[place]
            finite = np.nan_to_num(array[: len(states)], posinf=0, neginf=0)
            scale = 1 if layout.constraint.dimensionless else finite.std(0)
            push = SPLIT_NOISE * scale * rng.standard_normal(array.shape[1:])
            array[halves] += np.stack([push, -push])
    each = zip(parameters_of(target), arrays, strict=True)
    return with_parameters(target, [_averaged(p, array) for p, array in each])


def _averaged(parameter: Parameter, coordinates: np.ndarray) -> Parameter:
    layout = parameter.layout
    # An entry that the source held at a boundary needs a finite place to start from.
    limit = -np.log(smallest_probability())
    live = np.where(layout.live, np.nan_to_num(coordinates, posinf=limit, neginf=-limit), 0)
    count = np.maximum(layout.live.sum(layout.ties, keepdims=True), 1)
    mean = live.sum(layout.ties, keepdims=True) / count
    return parameter.with_coordinates(np.broadcast_to(mean, layout.shape))
