"""Minibatches of subjects."""

import numbers
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from copulahmm_jax.data.packing import pack_batches
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.covariates import with_designs, with_levels
from copulahmm_jax.model.fates import read_fates
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.layout import Group, block_cells, lay_out, row_work
from copulahmm_jax.model.placement import Placement
from copulahmm_jax.model.prepared import Data, Prepared, given_rows, prepare


def batches(model: HMM, data: Data, size: int, key: PRNGKeyArray) -> list[Prepared]:
    """The subjects, shuffled and dealt evenly into prepared batches of at most `size`.

    All have one shape, so one compiled step serves them, and their log-likelihoods and statistics
    add up to those of `data`. `batch.ids` lists a batch's subjects.
    """
    if not isinstance(size, numbers.Integral) or size < 1:
        raise DataError(f"size must be a positive number of subjects, but is {size!r}.")
    data = prepare(model, data)
    if data.placement.spans_hosts:
        raise DataError("Minibatches are not available across hosts. Use the default solver.")
    panel = data.source.panel
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    subjects = rng.permutation(np.arange(panel.n_subjects)[data.source.subjects])
    members = [np.sort(each) for each in np.array_split(subjects, -(-len(subjects) // size))]

    model = with_designs(with_levels(model, panel), data.designs)
    parts = [_split(model, panel, members, is_given=False)]
    if (given := given_rows(panel)) is not None:
        has_given = np.isin(panel.ids, given.ids)
        places = has_given.cumsum() - 1
        parts.append(
            _split(model, given, [places[m[has_given[m]]] for m in members], is_given=True)
        )

    def batch(number: int, own: np.ndarray) -> Prepared:
        weights = np.pad(panel.weight[own], (0, len(members[0]) - len(own)))
        return replace(
            data,
            groups=[replace(part[number], is_open=data.groups[0].is_open) for part in parts],
            row_cells=None,
            row_subjects=None,
            row_is_given=None,
            row_shown=None,
            subject_weights=jax.device_put(weights),
            source=replace(data.source, subjects=own),
        )

    return [batch(number, own) for number, own in enumerate(members)]


def _split(model: HMM, panel: Panel, members: list[np.ndarray], is_given: bool) -> list[Group]:
    """Encoding all batches together gives them the same tables and masks."""
    packing = pack_batches(panel.lengths, members, cells=block_cells(model, panel))
    group = lay_out(model, panel, read_fates(model, panel), packing, is_given)
    by_batch = jax.tree.map(lambda a: a.reshape(len(members), -1, *a.shape[1:]), group.blocks)
    placement = Placement().for_work(panel.n_rows // len(members) * row_work(model))
    common = jax.device_put(replace(group, blocks=None, placement=placement))
    return [
        replace(common, blocks=jax.device_put(jax.tree.map(lambda a, n=number: a[n], by_batch)))
        for number in range(len(members))
    ]
