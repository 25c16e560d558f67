"""A model with members as plain HMMs on panels, for the analyses that run on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.membership import log_class_probabilities
from copulahmm_jax.engine.prepared import Data, for_prediction, given_rows, panel_of
from copulahmm_jax.engine.subject_effects import WeightedNodes, posterior_nodes, prior_nodes
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.random_effects import given_effects

MAX_COPIED_ROWS = 10_000_000


class Members(NamedTuple):
    """A plain model and its data, each subject of which is a member of one of the original ones."""

    model: HMM
    data: Data
    subjects: Int[np.ndarray, " members"]
    """The position of each one's subject among the original `ids`. A subject may come often."""
    log_weight: Float[np.ndarray, " members"]
    """The log of each one's share of its subject, which is finite."""


def members_of(model: HMM, data: Data, given_only: bool = False) -> list[Members]:
    """Return the members of all subjects, weighted by their posterior given each one's rows.

    With `given_only`, the weights are given only the `given` rows, and without those are the prior.
    """
    panel = panel_of(data)
    if not model.has_members:
        return [Members(model, data, np.arange(panel.n_subjects), np.zeros(panel.n_subjects))]
    if isinstance(model, LatentClasses):
        return _classes(model, panel, _class_weights(model, data, given_only))
    return [_copies(model, panel, _nodes(model, data, given_only))]


def _class_weights(
    model: LatentClasses, data: Data, given_only: bool
) -> Float[np.ndarray, "subjects classes"]:
    log_weights = np.array(log_class_probabilities(model, data, before=given_only), float)
    if given_only and (given := given_rows(panel := panel_of(data))) is not None:
        log_weights[np.isin(panel.ids, given.ids)] = log_class_probabilities(model, given)
    return log_weights


def _classes(
    model: LatentClasses, panel: Panel, log_weights: Float[np.ndarray, "subjects classes"]
) -> list[Members]:
    """Return each class on the subjects who may be in it."""
    members = []
    for one, log_weight in zip(model.classes, log_weights.T, strict=True):
        if (is_in := log_weight > -np.inf).any():
            own = panel if is_in.all() else panel.keeping(is_in[panel.subject])
            members.append(Members(one, own, np.flatnonzero(is_in), log_weight[is_in]))
    return members


def _nodes(model: HMM, data: Data, given_only: bool) -> WeightedNodes:
    if not given_only:
        return posterior_nodes(*for_prediction(model, data))
    panel = panel_of(data)
    if (given := given_rows(panel)) is None:
        return prior_nodes(model, np.arange(panel.n_subjects))
    has_given, nodes = np.isin(panel.ids, given.ids), _nodes(model, given, given_only=False)
    nodes = nodes._replace(subjects=np.flatnonzero(has_given)[nodes.subjects])
    both = zip(nodes, prior_nodes(model, np.flatnonzero(~has_given)), strict=True)
    return WeightedNodes(*map(np.concatenate, both))


def _copies(model: HMM, panel: Panel, nodes: WeightedNodes) -> Members:
    """Return the model that is given the effects, on a copy of each subject for each node."""
    if (n_rows := int(panel.lengths[nodes.subjects].sum())) > MAX_COPIED_ROWS:
        raise ModelError(
            f"Looking ahead under these random effects takes {n_rows:,} rows, one for each row and "
            f"node, and {MAX_COPIED_ROWS:,} are the most. Split the subjects with panel.subset()."
        )
    copies = panel.copying(nodes.subjects).with_effects(nodes.z)
    return Members(given_effects(model), copies, nodes.subjects, nodes.log_weight)


def summed_by_subject(
    values: Float[np.ndarray, "columns members horizons"],
    subjects: Int[np.ndarray, " members"],
    total: Float[np.ndarray, "columns subjects horizons"],
) -> None:
    """Add each member's values to those of its subject."""
    order = np.argsort(subjects, stable=True)
    own, firsts = np.unique(subjects[order], return_index=True)
    total[:, own] += np.add.reduceat(values[:, order], firsts, 1)
