"""Results by row, from the log-space recursions, and the error for a row that cannot happen."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray

from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.inference import log_space
from copulahmm_jax.inference.blocks import best_path, smooth
from copulahmm_jax.inference.log_space import over_lanes
from copulahmm_jax.model.blocks import Task, map_blocks
from copulahmm_jax.model.chain import lane_reader
from copulahmm_jax.model.encoding import route
from copulahmm_jax.model.fates import read_fates
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.layout import Block, Group
from copulahmm_jax.model.pieces import with_ends
from copulahmm_jax.model.prepared import Prepared, prepare
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.logspace import logsumexp
from copulahmm_jax.parameters.regression import at_centre


def _forward_task(model: HMM, group: Group, predicts: bool):
    read = lane_reader(model, group, hindsight=False)

    def one(block: Block, _: Array) -> tuple[Array, Array]:
        chain, lanes = read(block)
        # A row that records something shows that the one before it was no entry.
        barred = None if block.records is None else chain.barring_endpoints(block.records[:, 0])
        seen = over_lanes(log_space.forward, lanes, barred)
        terms = seen.log_evidence
        if block.exits is not None:
            # A row's flag is its own evidence, although the next row's prediction implies it.
            flags = logsumexp(seen.log_filtered + chain.exit_terms(), axis=1)
            flags = jnp.where(lanes.last | (not model.transitions.is_timed), flags, 0)
            earlier = jnp.roll(flags, 1, 0)
            terms += flags - jnp.where(block.first | (earlier == -jnp.inf), 0, earlier)
        if predicts:
            return jax.nn.softmax(
                seen.log_predicted + chain.initial_terms(), 1
            ), terms * block.weight
        return jnp.exp(seen.log_filtered), terms * block.weight

    return one


# State probabilities, and each row's weighted log probability given the earlier rows.
filter_task = functools.partial(_forward_task, predicts=False)
predict_task = functools.partial(_forward_task, predicts=True)


def smooth_task(model: HMM, group: Group):
    read = lane_reader(model, group)

    def one(block: Block, _: Array) -> tuple[Array, Array]:
        chain, lanes = read(block)
        result = smooth(lanes, block.weight, chain.matrices)
        return result.smoothed, jnp.full(block.weight.shape, result.log_likelihood)

    return one


def viterbi_task(model: HMM, group: Group):
    """The best path, and weighted terms that sum to its log joint probability."""
    read = lane_reader(model, group)

    def one(block: Block, _: Array) -> tuple[Array, Array]:
        chain, lanes = read(block)
        path, terms = best_path(chain.summing_unfinished(lanes))
        return path, terms * block.weight

    return one


def sample_task(model: HMM, group: Group, key: PRNGKeyArray):
    read = lane_reader(model, group)

    def one(block: Block, number: Array) -> tuple[Array, Array]:
        _, lanes = read(block)
        noise = jax.random.gumbel(jax.random.fold_in(key, number), lanes.log_emissions.shape)
        return over_lanes(log_space.sample_path, lanes, noise)

    return one


@compiled
def _in_table_order(shares: list[Any], row_cells: Array) -> Any:
    def join(*results: Array) -> Array:
        by_cell = [jnp.moveaxis(r, -1, 2).reshape(-1, *r.shape[2:-1]) for r in results]
        return jnp.concatenate(by_cell)[row_cells]

    return jax.tree.map(join, *shares)


def map_rows(task: Task, model: HMM, data: Prepared, *key: PRNGKeyArray) -> Any:
    """A task's results, [steps, ..., lanes] for each block, as [rows, ...] in the user's order."""
    data.check_has_rows()
    groups = [group for group in data.groups if not group.is_given]
    groups = with_ends(model, groups, task is viterbi_task, *key)
    return _in_table_order(map_blocks(task, model, groups, *key), data.row_cells)


def check_possible(model: HMM, data: Prepared, log_terms: Any) -> None:
    """Outside a trace, raise if some of `log_terms` is not finite, naming the row to blame."""
    if not isinstance(log_terms, Tracer) and not _is_finite(log_terms):
        if data.row_cells is None:
            data = prepare(model, data.source.panel)
        raise _impossible(model, data, np.asarray(map_rows(filter_task, model, data)[1]))


def _is_finite(values: Array) -> bool:
    # Results by row are reduced where they lie, so that they need not leave an accelerator.
    return bool(_all_finite(values)) if values.ndim else math.isfinite(values)


_all_finite = compiled(lambda values: jnp.isfinite(values).all())


def _impossible(model: HMM, data: Prepared, terms: Float[np.ndarray, " rows"]) -> ValueError:
    panel = data.source.panel
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        return ModelError("Some parameter of the model is not finite. Take smaller steps.")
    rows = np.flatnonzero(~np.isfinite(terms[panel.order]))
    if not rows.size and data.placement.spans_hosts:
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
        log_density = factor.log_density(factor.tabulate(jax.device_put(shared)), cells)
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
