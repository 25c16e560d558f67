"""The moves that follow the starts, each of which leaves one kind of local maximum."""

import contextlib

import numpy as np

from copulahmm_jax.errors import DataError
from copulahmm_jax.fitting.class_moves import restart_classes
from copulahmm_jax.fitting.multistart import SURVIVORS, MultiStart, best_of_trials, is_higher
from copulahmm_jax.fitting.progress import Report
from copulahmm_jax.fitting.rare_branches import restart_rare_branches
from copulahmm_jax.fitting.split_merge import MAX_MOVES, split_and_merge, warm_start
from copulahmm_jax.model.reorder import can_reorder, interchangeable, twin_states

# The most pairs of states that one round swaps.
MAX_SWAPS = 10


def make_moves(search: MultiStart, report: Report, may_split: bool = True) -> MultiStart:
    """Return the search after every move that suits it. A few starts are left as they are."""
    if len(search.runs) <= SURVIVORS:
        return search
    search = restart_classes(swap_states(search, report), report)
    search = split_and_merge(search, report) if may_split else search
    return restart_rare_branches(search, report)


def swap_states(search: MultiStart, report: Report) -> MultiStart:
    """Return the search after runs from its best with two states swapped, while they gain.

    If only the chain tells states apart, by its zeros or fixed values, a start has to guess which
    rows go with which. All starts may make one wrong guess, and agree.
    """
    model, labelled = search.model, search.data.source.totals.known_states
    if not can_reorder(model):
        return search
    kinds = {state: alike[0] for alike in interchangeable(model) for state in alike}
    phases = np.bincount(model.state_map.states)
    pairs = [
        [first, second]
        for first, second in twin_states(model)
        if kinds[first] != kinds[second] and first not in labelled and second not in labelled
        if phases[first] == phases[second]
    ]
    # Neighbours go first, since a start is likeliest to have confused those.
    pairs = sorted(pairs, key=lambda pair: pair[1] - pair[0])[:MAX_SWAPS]
    rng = np.random.default_rng(search.settings.seed)
    for _ in range(MAX_MOVES):
        if not (pairs and search.can_go_on):
            break
        best, starts = search.best, []
        report(0.99, f"swapping states, best so far {best.objective:,.2f}")
        for pair in pairs:
            order = np.arange(model.n_states)
            order[pair] = pair[::-1]
            starts.append(warm_start(best.model, best.model, order, rng))
        with contextlib.suppress(DataError):  # Under the other's zeros, a row may be impossible.
            search = best_of_trials(search, starts, survivors=1)
        if not is_higher(search.best, best):
            break
    return search
