"""The hidden states, given the data. Results follow the row order of the user's table."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from copulahmm_jax.model import hosts, rows
from copulahmm_jax.model.blocks import Task
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import holds_visit
from copulahmm_jax.model.prepared import Data, Prepared, for_prediction, prepare


def decode(task: Task, model: HMM, data: Data, *arguments: Any) -> tuple[Array, Array]:
    """A task's result and its log terms, which have been checked to be possible."""
    data = prepare(model, data)
    result, log_terms = rows.map_rows(task, model, data, *arguments)
    rows.check_possible(model, data, log_terms)
    return result, log_terms


def posteriors(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """Return `smoothed`, but on an unfinished row the state in which its step will end."""
    return decode(rows.smooth_task, model, data)[0]


def closing_weights(model: HMM, data: Prepared) -> Float[np.ndarray, " states"]:
    """Return what the rows that only close a follow-up add to each state's expected visits."""
    panel, found = data.source.panel, np.zeros(len(model.state_names))
    if panel.is_closing.any() or data.row_shown is not None:
        is_bare = panel.is_closing & ~holds_visit(model, panel)
        if data.row_shown is not None:
            is_bare |= np.asarray(data.row_shown)[panel.order] != panel.order
        states = np.asarray(posteriors(model, data), float)[panel.order[is_bare]]
        found = panel.weight[panel.subject[is_bare]] @ states
    return np.array(hosts.exchange(found.tolist())).sum(0) if data.placement.spans_hosts else found


def smoothed(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """Each row's state probabilities given all of its subject's rows."""
    return _states(rows.smooth_task, model, data)


def filtered(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """State probabilities given a row and the earlier ones, but not its `after_visit` flag."""
    model, data = for_prediction(model, data)
    found = decode(rows.filter_task, model, data)[0]
    if data.row_shown is None:
        return found
    # An unfinished row is its subject's last, so the rows so far are all the rows.
    is_unfinished = data.row_shown != jnp.arange(len(found))
    return jnp.where(is_unfinished[:, None], smoothed(model, data), found)


def viterbi(model: HMM, data: Data) -> Int[Array, " rows"]:
    """Each subject's most probable path of states."""
    return _states(rows.viterbi_task, model, data)


def sample_states(model: HMM, data: Data, key: PRNGKeyArray) -> Int[Array, " rows"]:
    """A path for each subject, drawn from the joint posterior."""
    return _states(rows.sample_task, model, data, key)


def _states(task: Task, model: HMM, data: Data, *arguments: Any) -> Array:
    """Return a task's states, with an unfinished row still in those of the row before."""
    model, data = for_prediction(model, data)
    found = decode(task, model, data, *arguments)[0]
    return found if data.row_shown is None else found[data.row_shown]
