"""Undoing label switching among posterior draws, by pivotal reordering.

Each draw takes the labels that bring it nearest to the mode, in the metric of the curvature there
(Marin, Mengersen and Robert, 2005).
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.engine.priors import is_under_prior
from copulahmm_jax.fitting.priors import is_same
from copulahmm_jax.fitting.standard_form import has_alike_components, has_one_order
from copulahmm_jax.fitting.starts import forgotten
from copulahmm_jax.margins.mixture import mixtures_of
from copulahmm_jax.model.class_order import Labels, interchangeable_classes
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import interchangeable, state_moves
from copulahmm_jax.parameters.part import layouts_of, with_parameters

Draws = Float[np.ndarray, "draws free"]
Arrays = list[np.ndarray]


def relabelled(
    draws: Draws, model: HMM, data: Prepared, whitened: Callable[[Draws], Draws]
) -> Draws:
    """Return the draws after each swap of states, classes or components that nears the mode.

    Only those that nothing tells apart change places: no fixed value, prior or known state.
    """
    known, priors = data.source.totals.known_states, data.objective.priors
    sets = [[k for k in alike if k not in known] for alike in interchangeable(forgotten(model))]
    swaps = []
    for pair in (pair for alike in sets for pair in itertools.combinations(alike, 2)):
        order = np.arange(model.n_states)
        order[[*pair]] = pair[::-1]
        swaps.append(_reordering(model, functools.partial(_in_order, model, order)))
    if isinstance(blank := forgotten(model), LatentClasses):
        for labels in Labels.swaps(blank, interchangeable_classes(blank), sets):
            swaps.append(_reordering(model, functools.partial(labels.moved, blank)))
    numbered = with_parameters(blank, [*range(len(layouts_of(blank)))])
    swaps += [_reordering(model, swap) for swap in _component_swaps(blank, numbered)]
    may_differ = is_under_prior(model, priors) or any(np.any(p.rows) for p in priors.emission)

    def keeps_prior(before: np.ndarray, after: np.ndarray) -> bool:
        models = (Coordinates(model).at(free) for free in (before, after))
        return bool(is_same(*(float(data.objective.log_prior(at)) for at in models)))

    draws, due = draws.copy(), np.arange(len(draws))
    while swaps and due.size:
        distances, has_moved = (whitened(draws[due]) ** 2).sum(1), np.zeros(len(due), bool)
        for swap in swaps:
            swapped = swap(draws[due])
            others = (whitened(swapped) ** 2).sum(1)
            for row in np.flatnonzero(others < distances * (1 - 1e-6)):
                if not may_differ or keeps_prior(draws[due[row]], swapped[row]):
                    draws[due[row]], distances[row], has_moved[row] = (
                        swapped[row],
                        others[row],
                        True,
                    )
        due = due[has_moved]
    return draws


def _in_order(model: HMM, order: Int[np.ndarray, " states"], arrays: Arrays) -> Arrays:
    pairs = zip(state_moves(model, order), arrays, strict=True)
    return [np.asarray(move(array)) for move, array in pairs]


def _component_swaps(written: PyTree, numbered: PyTree) -> Iterator[Callable[[Arrays], Arrays]]:
    """Yield each swap of two components of a mixture. `numbered` holds the parameters' places."""
    for mixture, places in zip(mixtures_of(written), mixtures_of(numbered), strict=True):
        yield from _component_swaps(mixture.components, places.components)
        if not has_alike_components(mixture):
            continue
        n_states = mixture.stored("probs").layout.shape[0]
        for states in [slice(None)] if has_one_order(mixture) else range(n_states):
            for pair in itertools.combinations(range(mixture.n_components), 2):
                yield functools.partial(_swapped, places, states, pair)


def _swapped(places: PyTree, states: int | slice, pair: tuple[int, int], arrays: Arrays) -> Arrays:
    swapped = [array.copy() for array in arrays]
    for to, source in (pair, pair[::-1]):
        for place in jax.tree.leaves(places.stored("probs")):
            swapped[place][states, to] = arrays[place][states, source]
        own, others = (jax.tree.leaves(places.components[m]) for m in (to, source))
        for place, other in zip(own, others, strict=True):
            swapped[place][states] = arrays[other][states]
    return swapped


def _reordering(model: HMM, moved: Callable[[Arrays], Arrays]) -> Callable[[Draws], Draws]:
    """Return the map of free coordinates that relabels as `moved` does arrays by parameter."""
    sources, references, layouts = [], [], layouts_of(model)
    starts = np.cumsum([0, *(layout.n_free for layout in layouts)])
    # Place 0 holds the 0 of an entry without a coordinate.
    numbers = [
        np.where(x.slots >= 0, x.slots + n + 1, 0) for x, n in zip(layouts, starts, strict=False)
    ]
    for layout, places in zip(layouts, moved(numbers), strict=True):
        # Log odds are against their row's reference, which may now be another entry.
        reference = np.zeros_like(places)
        if layout.references.any():
            reference += (places * layout.references).sum(-1, keepdims=True)
        sources.append(places.ravel()[layout.sources])
        references.append(reference.ravel()[layout.sources])
    taken, against = np.concatenate(sources), np.concatenate(references)

    def reorder(draws: Draws) -> Draws:
        padded = np.pad(draws, ((0, 0), (1, 0)))
        return padded[:, taken] - padded[:, against]

    return reorder
