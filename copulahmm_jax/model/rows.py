"""Tasks that give a result for each row, and the error for a row that cannot happen.

Each task returns its result, as [steps, ..., lanes], and weighted log terms that are finite if the
rows are possible.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.inference import log_space
from copulahmm_jax.inference.blocks import best_path, smooth, weighted
from copulahmm_jax.inference.log_space import over_lanes
from copulahmm_jax.model.blocks import Block, Group, log_densities
from copulahmm_jax.model.chain import Chain, by_step
from copulahmm_jax.model.encoding import route
from copulahmm_jax.model.executor import Task
from copulahmm_jax.model.expectation import with_ends
from copulahmm_jax.model.fates import read_fates
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Prepared, prepare
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.logspace import logsumexp
from copulahmm_jax.parameters.regression import at_centre

ByRow = tuple[Array, Float[Array, "steps lanes"]]


@dataclass(frozen=True)
class Filter(Task):
    """State probabilities, and each row's log probability, given the earlier rows.

    The probabilities are also given the row itself, unless the task `predicts`.
    """

    predicts: bool = False

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        chain = Chain.of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded), hindsight=False)
        # A row that records something shows that the one before it was no entry.
        barred = None if block.records is None else chain.barring_endpoints(block.records[:, 0])
        forward = over_lanes(log_space.forward, lanes, barred)
        terms = forward.log_evidence
        if block.exits is not None:
            # A row's flag is its own evidence, although the next row's prediction implies it.
            flags = logsumexp(forward.log_filtered + chain.exit_terms(), axis=1)
            flags = jnp.where(lanes.last | (not model.transitions.is_timed), flags, 0)
            earlier = jnp.roll(flags, 1, 0)
            terms += flags - jnp.where(block.first | (earlier == -jnp.inf), 0, earlier)
        if self.predicts:
            probs = jax.nn.softmax(forward.log_predicted + chain.initial_terms(), 1)
        else:
            probs = jnp.exp(forward.log_filtered)
        return chain.by_emission_state(probs, 1), weighted(terms, block.weight)


@dataclass(frozen=True)
class Smooth(Task):
    """State probabilities given all rows."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        chain = Chain.of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        posterior = smooth(lanes, block.weight, chain.matrices)
        terms = jnp.full(block.weight.shape, posterior.log_likelihood)
        return chain.by_emission_state(posterior.smoothed, 1), terms


@dataclass(frozen=True)
class Viterbi(Task):
    """The best path, and terms that sum to its log joint probability."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        chain = Chain.of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        path, terms = best_path(chain.summing_unfinished(lanes))
        return chain.as_emission_states(path), weighted(terms, block.weight)


@dataclass(frozen=True)
class SamplePath(Task):
    """A path drawn from the joint posterior, by forward filtering and backward sampling."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: PRNGKeyArray
    ) -> ByRow:
        assert block.number is not None
        chain = Chain.of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        key = jax.random.fold_in(argument, block.number)
        noise = jax.random.gumbel(key, lanes.log_emissions.shape)
        path, terms = over_lanes(log_space.sample_path, lanes, noise)
        return chain.as_emission_states(path), terms


@dataclass(frozen=True)
class Emit(Task):
    """Log densities, which are -inf in the states that a row's flags or known state rule out."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        log_density = log_densities(model, tables, block.encoded)
        if block.allowed is not None:
            log_density = jnp.where(block.allowed, log_density, -jnp.inf)
        return by_step(log_density, block), jnp.zeros_like(block.weight)


def map_rows(
    task: Task, model: HMM, data: Prepared, key: PRNGKeyArray | None = None
) -> tuple[Array, Float[Array, " rows"]]:
    """Return a task's result and its log terms, each as [rows, ...] in the user's order."""
    groups, executor = data.objective.groups, data.executor
    if not isinstance(task, Emit):
        groups = with_ends(model, groups, executor, isinstance(task, Viterbi), key)
    return _in_table_order(executor.stack(task, model, groups, key), data.rows.cells)


@compiled
def _in_table_order(shares: list[PyTree], cells: Int[Array, " rows"]) -> PyTree:
    def join(*results: Array) -> Array:
        by_cell = [jnp.moveaxis(r, -1, 2).reshape(-1, *r.shape[2:-1]) for r in results]
        return jnp.concatenate(by_cell)[cells]

    return jax.tree.map(join, *shares)


def check_possible(model: HMM, data: Prepared, log_terms: Float[Array, "*rows"]) -> None:
    """Outside a trace, raise if some of `log_terms` is not finite, naming the row to blame."""
    if not isinstance(log_terms, Tracer) and not _is_finite(log_terms):
        if data.is_minibatch:
            data = prepare(model, data.source.panel)
        raise _impossible(model, data, np.asarray(map_rows(Filter(), model, data)[1]))


def _is_finite(values: Array) -> bool:
    # Results by row are reduced where they lie, so that they need not leave an accelerator.
    return bool(_all_finite(values)) if values.ndim else math.isfinite(values)


_all_finite = compiled(lambda values: jnp.isfinite(values).all())


def _impossible(model: HMM, data: Prepared, terms: Float[np.ndarray, " rows"]) -> ValueError:
    panel = data.source.panel
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        return ModelError("Some parameter of the model is not finite. Take smaller steps.")
    rows = np.flatnonzero(~np.isfinite(terms[panel.order]))
    if not rows.size and data.executor.spans_hosts:
        return DataError("A row on another process has probability 0. Its error names it.")
    if not rows.size:
        return DataError("The log-likelihood overflows. Rescale the columns, or the model.")
    # Within a subject, the first impossible row makes the later ones so.
    rows = rows[np.unique(panel.subject[rows], return_index=True)[1]]
    row = rows[np.argmin(panel.order[rows])]

    suspects = []
    _, indices = route(at_centre(model), panel, read_fates(model, panel), np.array([[row]]))
    for factor, index in zip(at_centre(model).factors(), indices, strict=True):
        cells, shared = factor.encode(panel, index)
        cells = jax.tree.map(lambda array: jnp.asarray(array[0]), cells)
        log_density = factor.log_density(factor.precompute(jax.device_put(shared)), cells)
        if (index >= 0).any() and not np.isfinite(log_density).all():
            suspects += factor.columns
    suspects += [e.column for e in model.endpoints if panel.flags(e.column)[row] == 1]
    return panel.error(
        rows,
        next(iter(suspects), panel.state_column),
        "this row has probability 0 under the model, given the subject's earlier rows"
        + (f" (see the columns {suspects})" if len(suspects) > 1 else "")
        + ". Correct the row, or replace the zeros in the model that rule it out.",
    )
