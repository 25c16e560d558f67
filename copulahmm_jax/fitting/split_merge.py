"""Split-and-merge moves, which leave a local maximum by dropping one state and splitting another.

A start often gives two states to one group of rows, and one state to two groups, and no small step
mends that. The idea is that of split-and-merge EM (Ueda, Nakano, Ghahramani and Hinton, 2000).
"""

import contextlib
import copy
import functools
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.errors import DataError
from copulahmm_jax.fitting.multistart import SURVIVORS, MultiStart, best_of_trials, is_higher
from copulahmm_jax.fitting.progress import Report
from copulahmm_jax.fitting.run import advance_in_parallel, begin
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import interchangeable, state_moves
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.packed import Packed
from copulahmm_jax.parameters.constraints import Rates, Simplex, smallest_probability
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Part, layouts_of, parameters_of, with_parameters

MAX_MOVES = 4
# With few states, each is split in several random directions, for this many splits in all.
MIN_SPLITS = 8
# In this many steps the other states take over the rows of one that was dropped.
MERGING_STEPS = 5
# How far the two halves of a split state are pushed apart.
SPLIT_NOISE = 0.4
# The least share of its row with which a probability or a rate starts.
MIN_SHARE = 1e-3


def split_and_merge(search: MultiStart, report: Report) -> MultiStart:
    """Return the search after moves from its best run, for as long as they gain.

    Nothing moves if the starts agree on the maximum.
    """
    if not (_can_move(search) and is_in_doubt(search)):
        return search
    rng = np.random.default_rng(search.settings.seed)
    # Under a margin of bounded support, some row may be possible in the dropped state alone.
    with contextlib.suppress(DataError):
        for _ in range(MAX_MOVES):
            report(0.99, f"moving a state, best so far {search.best.objective:,.2f}")
            search, has_gained = _move(search, rng)
            if not has_gained:
                break
    return search


def _can_move(search: MultiStart) -> bool:
    """Return whether many starts have found a maximum of three or more interchangeable states."""
    model = search.model
    is_wide = len(search.runs) > SURVIVORS and model.n_states > 2
    is_labelled = bool(search.data.source.totals.known_states)
    return is_wide and search.can_go_on and not is_labelled and len(interchangeable(model)) == 1


def is_in_doubt(search: MultiStart) -> bool:
    """Return whether few starts reach the best maximum, or another maximum is close behind it.

    Close is within about what one state would gain by fitting noise.
    """
    behind = np.array([search.best.objective - run.objective for run in search.runs])
    behind, agrees = search.best.weight_scale * behind, search.agreeing
    by_chance = 2 * search.model.n_parameters / search.model.n_states
    return bool(agrees.sum() < SURVIVORS or (behind[~agrees] < by_chance).any())


def _move(search: MultiStart, rng: np.random.Generator) -> tuple[MultiStart, bool]:
    """Return the search after one move, and whether it gained. Its best run counts the passes."""
    best, settings, states = search.best, search.settings, np.arange(search.model.n_states)
    drops = [warm_start(best.model, best.model, np.delete(states, k), rng) for k in states]
    merged = advance_in_parallel([begin(m, search.data, settings) for m in drops], MERGING_STEPS)
    smaller, kept = max(merged, key=lambda run: run.objective).model, states[:-1]
    splits = np.resize(kept, max(len(kept), MIN_SPLITS))
    starts = [warm_start(smaller, smaller, np.append(kept, split), rng) for split in splits]
    passes = best.passes + sum(run.passes for run in merged)
    search = best_of_trials(search.with_best(replace(best, passes=passes)), starts, survivors=2)
    return search, is_higher(search.best, best)


def warm_start(
    source: HMM, target: HMM, states: Int[np.ndarray, " open"], rng: np.random.Generator | None
) -> HMM:
    """Return `target` with the values that `source` has in `states`, averaged where it ties them.

    A state that is listed twice is split, and any further states of `target` cannot be entered.
    With `rng`, a split's halves are pushed apart, and probabilities and rates are lifted off 0.
    """
    if isinstance(source, LatentClasses) and isinstance(target, LatentClasses):
        # All classes draw the same numbers, so that a split state means the same in each.
        rngs = [copy.deepcopy(rng) for _ in source.classes[1:]] + [rng]
        by_class = zip(source.classes, target.classes, rngs, strict=True)
        classes = [warm_start(one, other, states, own) for one, other, own in by_class]
        pairs = parameters_of(target.membership), coordinates_of(source.membership)
        membership = with_parameters(target.membership, [*map(averaged_over_ties, *pairs)])
        return target.with_classes(classes).replace(membership=membership)
    order = np.pad(states, (0, target.n_states - len(states)))
    pairs = zip(coordinates_of(source), state_moves(source, order), strict=True)
    arrays = [np.array(reorder(array), np.float64) for array, reorder in pairs]

    copies = np.bincount(states)[states]
    shares = np.ones(len(target.state_names))
    shares[: target.n_states] = np.pad(1 / copies, (0, target.n_states - len(states)))
    least, layouts = smallest_probability(), layouts_of(target)
    n_initial = len(parameters_of(target.stored_initial))
    n_chain = len(parameters_of(target.chain_terms()))
    for place, layout in enumerate(layouts[:n_chain]):
        if not isinstance(layout.constraint, Simplex | Rates):
            continue
        values = np.exp(arrays[place])
        # A row of probabilities sums to 1, and a row of rates to a number that gives their scale.
        lowest = least if rng is None else MIN_SHARE * values.sum(-1, keepdims=True)
        columns = target.state_map.states if isinstance(layout.constraint, Rates) else slice(None)
        # After the initial distribution and the matrix, columns are lengths of stays.
        is_dwell = target.transitions.counts_ages and place > n_initial
        values = np.maximum(values, lowest) * (
            1 if is_dwell else shares[columns][: values.shape[-1]]
        )
        arrays[place] = np.log(np.maximum(values, least))
    if rng is not None and (halves := np.flatnonzero(copies > 1)).size:
        for place in range(n_chain - 1, n_chain + len(parameters_of(target.emission))):
            array = arrays[place]
            finite = np.nan_to_num(array[: len(states)], posinf=0, neginf=0)
            scale = 1 if layouts[place].constraint.dimensionless else finite.std(0)
            push = SPLIT_NOISE * scale * rng.standard_normal(array.shape[1:])
            array[halves] += np.stack([push, -push])
    return with_parameters(target, [*map(averaged_over_ties, parameters_of(target), arrays)])


def coordinates_of(model: Part) -> list[np.ndarray]:
    """Return every entry of each parameter, on its unconstrained scale, by one transfer."""
    return jax.device_get(_packed_coordinates(model)).unpack()


@functools.partial(compiled, is_light=True)
def _packed_coordinates(model: Part) -> Packed[list[Array]]:
    return Packed.of([parameter.coordinates for parameter in parameters_of(model)])


def averaged_over_ties(parameter: Parameter, coordinates: Float[np.ndarray, "*shape"]) -> Parameter:
    """Return the parameter at these coordinates, with the mean of those that it ties."""
    layout = parameter.layout
    # An entry that the source fixed at a boundary needs a finite place to start from.
    limit = -np.log(smallest_probability())
    free = np.where(layout.is_free, np.nan_to_num(coordinates, posinf=limit, neginf=-limit), 0)
    if not layout.is_tied:
        return parameter.with_coordinates(free)
    sums = np.bincount(layout.groups.ravel() + 1, free.ravel())[layout.groups + 1]
    return parameter.with_coordinates(sums / np.maximum(layout.group_sizes, 1))
