"""How often the subjects made each move."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from copulahmm_jax.chains.continuous import Jumps
from copulahmm_jax.chains.regressed import Counted, RegressedChain
from copulahmm_jax.chains.semi_markov import StayStatistics
from copulahmm_jax.chains.stationary import Counts
from copulahmm_jax.engine.blocks import items_of
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.reports.study import Study, Version

ByMove = Float[np.ndarray, "hidden states"]


class Events(NamedTuple):
    """The number of moves from each hidden state to each state, by the subjects' weights."""

    counts: ByMove
    how: str
    """A sentence on how they were counted."""


def events(study: Study, version: Version) -> Events:
    """Return the expected moves given the data or, failing that, those of the Viterbi paths."""
    data, model = study.fitted.data, version.model
    # A step that is under way when follow-up closes would count with the move that may end it.
    if model.transitions.is_timed or not data.objective.has_unfinished_rows:
        statistics = data.objective.e_step(study.model)
        counts = _expected(model, statistics.transitions, version.number)
        if counts is not None and statistics.given is not None:
            counts = counts - _expected(model, statistics.given.transitions, version.number)
        if counts is not None:
            states = model.state_map
            counts = np.asarray(states.summed(states.summed(counts).T).T)[: model.n_states]
            how = "Events are the moves that the subjects made, as estimated from all their visits."
            return Events(counts.clip(0), how)
    return Events(_on_paths(study, version), "Events are the moves on the most probable paths.")


def _expected(model: HMM, statistics: PyTree, in_class: int | None) -> np.ndarray | None:
    """Return the moves between the chain's states, if its sufficient statistics hold them."""
    statistics = items_of(statistics)[in_class or 0]
    if isinstance(statistics, Counts):
        statistics = statistics.moves
    if isinstance(statistics, Counted):
        term = model.transitions.term()
        return term.observed(statistics) if isinstance(term, RegressedChain) else None
    if isinstance(statistics, Jumps | StayStatistics):
        statistics = statistics[0]
    is_square = getattr(statistics, "shape", ()) == (model.state_map.size,) * 2
    return np.asarray(statistics, float) if is_square else None


def _on_paths(study: Study, version: Version) -> ByMove:
    fitted, hidden = study.fitted, study.model.n_states
    panel, path, weight = fitted.panel, fitted.path, fitted.panel.weight
    if version.number is not None:
        weight = weight * study.class_probabilities[:, version.number]
    is_scored = ~panel.is_closing & (True if panel.given is None else ~panel.given)
    rows = np.flatnonzero(panel.goes_on & np.roll(is_scored, -1))
    counts = np.zeros((len(study.states),) * 2)
    np.add.at(counts, (path[rows], path[rows + 1]), weight[panel.subject[rows]])
    # An endpoint that is flagged on a visit has no row of its own.
    ended = np.flatnonzero(fitted.endings >= 0)
    np.add.at(counts, (path[panel.lasts[ended]], fitted.endings[ended]), weight[ended])
    return counts[:hidden]
