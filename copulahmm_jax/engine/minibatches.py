"""Minibatches of subjects."""

import numbers
from dataclasses import replace
from operator import itemgetter

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from copulahmm_jax.data.packing import pack_batches
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.blocks import Group
from copulahmm_jax.engine.executor import Executor
from copulahmm_jax.engine.objective import Objective
from copulahmm_jax.engine.panel_encoding import block_cells, lay_out, row_work
from copulahmm_jax.engine.prepared import Data, Prepared, RowIndex, given_rows, prepare
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.covariates import with_designs, with_levels
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.state_masks import allowed_states


def batches(model: HMM, data: Data, size: int, key: PRNGKeyArray) -> list[Prepared]:
    """Return the subjects, shuffled and dealt evenly into prepared minibatches of at most `size`.

    All have one shape, so one compiled step serves them, and their log-likelihoods and statistics
    add up to those of `data`. `batch.ids` lists a batch's subjects, and the array `batch.index`
    their positions in `data.ids`, padded with -1.
    """
    if not isinstance(size, numbers.Integral) or size < 1:
        raise DataError(f"size must be a positive number of subjects, but is {size!r}.")
    data = prepare(model, data)
    if data.executor.spans_hosts:
        raise DataError("Minibatches are not available across hosts. Use the default solver.")
    panel = data.source.panel
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    subjects = rng.permutation((index := np.asarray(data.index))[index >= 0])
    members = [np.sort(dealt) for dealt in np.array_split(subjects, -(-len(subjects) // size))]

    model = with_designs(with_levels(model, panel), data.designs)
    groups, placed = _split(model, panel, members)
    given_groups = []
    if (given := given_rows(panel)) is not None:
        has_given = np.isin(panel.ids, given.ids)
        places = has_given.cumsum() - 1
        given_groups = _split(model, given, [places[m[has_given[m]]] for m in members])[0]
    executor = Executor().for_work(panel.n_rows // len(members) * row_work(model))
    width = len(members[0])

    def batch(number: int, subjects: np.ndarray) -> Prepared:
        chosen, rows = slice(number, number + 1), placed[number]
        objective = Objective(groups[chosen], given_groups[chosen], data.objective.priors, executor)
        # Every cell stands for a row. Those of the padding belong to no subject.
        owners = np.where(rows >= 0, subjects.searchsorted(panel.subject[rows]), width)
        is_given = None if given is None or panel.given is None else panel.given[rows]
        cells, owners = np.arange(len(rows), dtype=np.int32), owners.astype(np.int32)
        index = np.pad(subjects, (0, width - len(subjects)), constant_values=-1).astype(np.int32)
        *rows, index = jax.device_put([cells, owners, is_given, index])
        objective = objective.with_open_states(data.objective.is_open)
        return replace(
            data, objective=objective, rows=RowIndex(*rows), index=index, is_minibatch=True
        )

    return [batch(number, subjects) for number, subjects in enumerate(members)]


def _split(
    model: HMM, panel: Panel, members: list[np.ndarray]
) -> tuple[list[Group], Int[np.ndarray, "batches cells"]]:
    """Return a group for each batch, and the sorted row that each of its cells holds.

    Encoding all batches together gives them the same tables and masks.
    """
    packing = pack_batches(panel.lengths, members, cells=block_cells(model, panel))
    group = lay_out(model, panel, allowed_states(model, panel), packing)
    shape = len(members), len(group.blocks.weight) // len(members)  # A leaf may be empty.
    by_batch = jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), group.blocks)
    common = jax.device_put(replace(group, blocks=None))
    blocks = [jax.tree.map(itemgetter(number), by_batch) for number in range(len(members))]
    groups = [replace(common, blocks=on_device) for on_device in jax.device_put(blocks)]
    return groups, packing.index.reshape(len(members), -1)
