"""The hidden states, given the data. Results follow the row order of the user's table."""

from typing import Any

from jaxtyping import Array, Float, Int, PRNGKeyArray

from copulahmm_jax.model import rows
from copulahmm_jax.model.blocks import Task
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data, prepare


def decode(task: Task, model: HMM, data: Data, *arguments: Any) -> tuple[Array, Array]:
    """A task's result and its log terms, which have been checked to be possible."""
    data = prepare(model, data)
    result, log_terms = rows.map_rows(task, model, data, *arguments)
    rows.check_possible(model, data, log_terms)
    return result, log_terms


def smoothed(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """Each row's state probabilities given all of its subject's rows."""
    return decode(rows.smooth_task, model, data)[0]


def filtered(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """State probabilities given a row and the earlier ones, but not its `after_visit` flag."""
    return decode(rows.filter_task, model, data)[0]


def predicted(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """State probabilities given the earlier rows. Only their ratios among hidden states count."""
    return decode(rows.predict_task, model, data)[0]


def viterbi(model: HMM, data: Data) -> Int[Array, " rows"]:
    """Each subject's most probable path of states."""
    return decode(rows.viterbi_task, model, data)[0]


def sample_states(model: HMM, data: Data, key: PRNGKeyArray) -> Int[Array, " rows"]:
    """A path for each subject, drawn from the joint posterior."""
    return decode(rows.sample_task, model, data, key)[0]
