"""The likelihood and the hidden states. Results by row follow the user's table or batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from copulahmm_jax.chains.unrolled import Unrolled
from copulahmm_jax.data.held_back import whole_of
from copulahmm_jax.data.packing import round_up
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.batch import Batch
from copulahmm_jax.engine.executor import Task
from copulahmm_jax.engine.prepared import (
    Data,
    Prepared,
    for_prediction,
    for_scoring,
    from_batch,
    panel_of,
)
from copulahmm_jax.engine.rows import (
    Emit,
    Filter,
    SamplePath,
    Smooth,
    Viterbi,
    check_possible,
    map_rows,
    scored_terms,
)
from copulahmm_jax.engine.stays import longest_stays
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import holds_visit
from copulahmm_jax.model.state_masks import allowed_states
from copulahmm_jax.model.unrolling import unrolled
from copulahmm_jax.numerics.compiling import compiled, is_tracing


def log_likelihood(
    model: HMM, data: Data, per: Literal["subject", "row"] | None = None
) -> Float[Array, "*units"]:
    """Return the log-likelihood of the data, with missing cells integrated out.

    `per="subject"` gives its terms in the order of `data.ids`, and `per="row"` in the order of the
    user's table, each row given the earlier ones. Subject weights multiply the terms.
    Derivatives flow into the model, and into a `Batch`'s values, covariates, times and weights.
    """
    if per not in (None, "subject", "row"):
        raise ValueError(f'per must be None, "subject" or "row", but is {per!r}.')
    passed, data = data, for_scoring(model, data)
    if per is None:
        total = data.likelihood.log_likelihood(model)
        check_possible(model, data, total)
        return total
    if per == "row":
        data.check_has_rows()
    terms = scored_terms(model, data, by_row=per == "row", in_log_space=is_tracing())
    check_possible(model, data, terms)
    if per == "row":
        return terms
    if isinstance(passed, Panel) and data.rows.leading is not None:
        # Unlike the prepared data, the panel may have subjects with only leading rows.
        return jax.ops.segment_sum(terms[passed.order], passed.subject, passed.n_subjects)
    return jax.ops.segment_sum(terms.ravel(), data.rows.subjects.ravel(), len(data.index))


def decode(
    task: Task, model: HMM, data: Data, key: PRNGKeyArray | None = None
) -> tuple[Array, Float[Array, " lanes"]]:
    """Return a task's result and sums of its log terms, which have been checked to be possible."""
    data = for_scoring(model, data)
    data.check_has_rows()
    if data.host is not None and data.batch is not None and not is_tracing():
        padded = _on_padded_rows(task, model, data.batch, whole_of(data.host.panel), key)
        # Where a term is not finite, the table itself says what is wrong.
        if np.isfinite(np.asarray(padded[1])).all():
            return jax.device_put(padded)
    if isinstance(task, Filter | Smooth) and not data.likelihood.has_unfinished_rows:
        task = dataclasses.replace(task, as_shown=False)  # The two then share their compiled code.
    result, log_terms = map_rows(task, model, data, key)
    check_possible(model, data, log_terms)
    return result, log_terms


def _on_padded_rows(
    task: Task, model: HMM, batch: Batch, panel: Panel, key: PRNGKeyArray | None
) -> tuple[Array, Array]:
    """Return `map_rows` for a small panel, by one compiled call that serves any number of rows."""
    rows = np.argsort(panel.order)
    places = panel.subject[rows], rows - panel.starts[panel.subject[rows]]
    result, log_terms = jax.device_get(_map_batch(task, model, batch, key))
    return result[places], log_terms


@functools.partial(compiled, static_argnums=0)
def _map_batch(
    task: Task, model: HMM, batch: Batch, key: PRNGKeyArray | None
) -> tuple[Array, Array]:
    return map_rows(task, model, from_batch(model, batch.replace(given=None)), key)


def posteriors(model: HMM, data: Data) -> Float[Array, "rows states"]:
    """Return `smoothed`, but on an unfinished row the state in which its step will end."""
    return decode(Smooth(), model, data)[0]


def in_chain_states(task: Filter | Smooth, model: HMM, data: Data) -> Float[np.ndarray, "rows _"]:
    """Return the task's probabilities on the host, over the chain's states and not the model's."""
    if isinstance(chain := model.transitions, Unrolled):
        # The rows cannot reach the ages that are there for what comes after them.
        reach = round_up(panel_of(data).lengths.max() + 1)
        if max(chain.ages) > reach:
            shorter = chain.replace(ages=tuple(min(count, reach) for count in chain.ages))
            probs = in_chain_states(task, model.replace(transitions=shorter), data)
            padded = np.zeros((len(probs), sum(chain.ages)))
            padded[:, chain.places()[1] < reach] = probs
            return padded
    # Where the two are the same, so is the compiled code.
    task = dataclasses.replace(task, of_chain=not model.state_map.is_identity)
    return np.asarray(decode(task, model, data)[0], float)


def unrolling(model: HMM, data: Data, steps: float | None) -> Callable[[HMM], HMM]:
    """Return the map from a model near this one to a Markov model that stands for it.

    That holds on these data and for so many further `steps`, as in `unrolled`.
    """
    if not model.transitions.counts_ages:
        return lambda same: same
    model, data = for_prediction(model, data)
    lasted = longest_stays(model, data.likelihood.groups, data.executor)
    if data.likelihood.given:  # Later rows may rule out a stay that the given ones leave open.
        lasted = np.maximum(lasted, longest_stays(model, data.likelihood.given, data.executor))
    return lambda near: unrolled(near, steps, lasted)


def closing_weights(model: HMM, data: Prepared) -> Float[np.ndarray, " states"]:
    """Return what the rows that only close a follow-up add to each state's expected visits."""
    panel, weights = data.source.panel, np.zeros(len(model.state_names))
    if panel.is_closing.any() or data.objective.has_unfinished_rows:
        is_bare = panel.is_closing & ~holds_visit(model, panel)
        if (unfinished := allowed_states(model, panel).unfinished) is not None:
            is_bare |= unfinished
        states = np.asarray(posteriors(model, data), float)[panel.order[is_bare]]
        weights = panel.weight[panel.subject[is_bare]] @ states
    return data.executor.over_hosts(weights)


def log_emissions(model: HMM, data: Data) -> Float[Array, "*rows states"]:
    """Return the log density of each row in each state, with missing cells integrated out.

    It is -inf in the states that the row's entry flags or known state rule out.
    """
    return decode(Emit(), *for_prediction(model, data))[0]


def smoothed(model: HMM, data: Data) -> Float[Array, "*rows states"]:
    """Return each row's state probabilities given all of its subject's rows."""
    return decode(Smooth(as_shown=True), *for_prediction(model, data))[0]


def filtered(model: HMM, data: Data) -> Float[Array, "*rows states"]:
    """Return state probabilities given the rows so far, but not the last `after_visit` flag."""
    return decode(Filter(as_shown=True), *for_prediction(model, data))[0]


def viterbi(model: HMM, data: Data) -> Int[Array, "*rows"]:
    """Return each subject's most probable path of states."""
    return decode(Viterbi(), *for_prediction(model, data))[0]


def sample_states(model: HMM, data: Data, key: PRNGKeyArray) -> Int[Array, "*rows"]:
    """Return a path for each subject, drawn from the joint posterior."""
    return decode(SamplePath(), *for_prediction(model, data), key)[0]
