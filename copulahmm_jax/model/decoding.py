"""The hidden states, given the data. Results follow the row order of the user's table."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from copulahmm_jax.model.executor import Task
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import holds_visit
from copulahmm_jax.model.prepared import Data, Prepared, for_prediction, prepare
from copulahmm_jax.model.rows import Filter, SamplePath, Smooth, Viterbi, check_possible, map_rows


def log_likelihood(
    model: HMM, data: Data, per: Literal["subject", "row"] | None = None
) -> Float[Array, "*units"]:
    """Return the log-likelihood of the data, with missing cells integrated out.

    `per="subject"` gives its terms in the order of `data.ids`, and `per="row"` in the order of the
    user's table, each row given the earlier ones. Subject weights multiply the terms.
    """
    if per not in (None, "subject", "row"):
        raise ValueError(f'per must be None, "subject" or "row", but is {per!r}.')
    data = prepare(model, data)
    if per is None:
        total = data.objective.log_likelihood(model)
        check_possible(model, data, total)
        return total
    if per == "row":
        data.check_has_rows()
    terms = map_rows(Filter(), model, data)[1]
    check_possible(model, data, terms)
    if data.rows.is_given is not None:
        terms = jnp.where(data.rows.is_given, 0, terms)
    if per == "row":
        return terms
    return jax.ops.segment_sum(terms, data.rows.subjects, len(data.index))


def decode(
    task: Task, model: HMM, data: Data, key: PRNGKeyArray | None = None
) -> tuple[Array, Float[Array, " rows"]]:
    """Return a task's result and its log terms, which have been checked to be possible."""
    data = prepare(model, data)
    data.check_has_rows()
    result, log_terms = map_rows(task, model, data, key)
    check_possible(model, data, log_terms)
    return result, log_terms


def posteriors(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """Return `smoothed`, but on an unfinished row the state in which its step will end."""
    return decode(Smooth(), model, data)[0]


def closing_weights(model: HMM, data: Prepared) -> Float[np.ndarray, " states"]:
    """Return what the rows that only close a follow-up add to each state's expected visits."""
    panel, found = data.source.panel, np.zeros(len(model.state_names))
    if panel.is_closing.any() or data.rows.shown is not None:
        is_bare = panel.is_closing & ~holds_visit(model, panel)
        if data.rows.shown is not None:
            is_bare |= np.asarray(data.rows.shown)[panel.order] != panel.order
        states = np.asarray(posteriors(model, data), float)[panel.order[is_bare]]
        found = panel.weight[panel.subject[is_bare]] @ states
    return data.executor.over_hosts(found)


def smoothed(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """Each row's state probabilities given all of its subject's rows."""
    return _states(Smooth(), model, data)


def filtered(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """State probabilities given a row and the earlier ones, but not its `after_visit` flag."""
    model, data = for_prediction(model, data)
    found = decode(Filter(), model, data)[0]
    if data.rows.shown is None:
        return found
    # An unfinished row is its subject's last, so the rows so far are all the rows.
    is_unfinished = data.rows.shown != jnp.arange(len(found))
    return jnp.where(is_unfinished[:, None], smoothed(model, data), found)


def viterbi(model: HMM, data: Data) -> Int[Array, " rows"]:
    """Each subject's most probable path of states."""
    return _states(Viterbi(), model, data)


def sample_states(model: HMM, data: Data, key: PRNGKeyArray) -> Int[Array, " rows"]:
    """A path for each subject, drawn from the joint posterior."""
    return _states(SamplePath(), model, data, key)


def _states(task: Task, model: HMM, data: Data, key: PRNGKeyArray | None = None) -> Array:
    """Return a task's states, with an unfinished row still in those of the row before."""
    model, data = for_prediction(model, data)
    found = decode(task, model, data, key)[0]
    return found if data.rows.shown is None else found[data.rows.shown]
