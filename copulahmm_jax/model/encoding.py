"""Rows of a panel, as each of a model's factors wants them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.data.packing import round_up
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import Index
from copulahmm_jax.model.fates import Fates, flags_visits
from copulahmm_jax.model.hmm import HMM

SAMPLE_ROWS = 4096


class Encoded(NamedTuple):
    """By block: the routing of each emission, and the cells of each factor."""

    routings: list[Any]
    cells: list[Any]


class Sample(NamedTuple):
    """One block of rows from which starting values are found.

    `scores` are the columns' normal scores, 0 where missing, and `nearby` their averages over each
    row and its neighbours. `allowed` is False throughout on padding.
    """

    scores: Float[Array, "columns rows"]
    nearby: Float[Array, "columns rows"]
    visit: Float[Array, " rows"]
    allowed: Bool[Array, "states rows"]
    encoded: Encoded
    shared: list[Any]


def route(model: HMM, panel: Panel, fates: Fates, index: Index) -> tuple[list[Any], list[Index]]:
    """Each emission's routing, and each factor's rows."""
    states = [slice(model.n_states)] + [
        slice(state, state + 1)
        for state, endpoint in enumerate(model.endpoints, model.n_states)
        if endpoint.emission is not None
    ]
    routings, indices = [], []
    for emission, own in zip(model.emissions(), states, strict=True):
        emits = True if fates.allowed is None else np.asarray(fates.allowed[:, own].any(1))[index]
        routing, by_factor = emission.route(panel, np.where(emits, index, -1))
        routings.append(routing)
        indices += by_factor
    return routings, indices


def encode(model: HMM, panel: Panel, fates: Fates, index: Index) -> tuple[Encoded, list[Any]]:
    routings, indices = route(model, panel, fates, index)
    each = [factor.encode(panel, own) for factor, own in zip(model.factors(), indices, strict=True)]
    return Encoded(routings, [cells for cells, _ in each]), [shared for _, shared in each]


def take_sample(model: HMM, panel: Panel, fates: Fates) -> Sample:
    from scipy.special import ndtri

    rows = np.arange(panel.n_rows)
    if len(rows) > SAMPLE_ROWS:
        rows = np.random.default_rng(0).choice(rows, SAMPLE_ROWS, replace=False)
    neighbours = np.clip(rows + np.array([[0], [-1], [1]]), 0, panel.n_rows - 1)
    neighbours = np.where(panel.subject[neighbours] == panel.subject[rows], neighbours, rows)

    columns = {k: v for f in model.emission.factors() for k, v in f.features(panel).items()}
    for endpoint, is_after in zip(model.endpoints, flags_visits(model, panel), strict=True):
        # States can differ in nothing but what follows them.
        flags = panel.flags(endpoint.column)
        columns[endpoint.column] = np.nan_to_num(flags if is_after else np.roll(flags, -1))
    scores = np.zeros((len(columns), *neighbours.shape))
    for j, column in enumerate(columns.values()):
        values = column[neighbours]
        ranked = np.sort(values[0][~np.isnan(values[0])])
        rank = (ranked.searchsorted(values, "left") + ranked.searchsorted(values, "right") + 1) / 2
        scores[j] = np.where(np.isnan(values), 0, ndtri(rank / (len(ranked) + 1)))

    # In order of value, so that starts do not depend on the order of the subjects.
    order = np.lexsort(np.vstack([scores.mean(1), scores[:, 0]]))
    index = np.full((1, round_up(len(rows), 1)), -1)
    index[0, : len(rows)] = rows[order]
    scores = np.pad(scores[..., order], ((0, 0), (0, 0), (0, index.size - len(rows))))
    allowed = np.ones((1, 1), bool) if fates.allowed is None else fates.allowed[index[0]].T
    allowed = np.broadcast_to(allowed & (index >= 0), (len(model.state_names), index.size))
    visit = (index - panel.starts[panel.subject[index]])[0].astype(float)
    fields: Any = (
        scores[:, 0],
        scores.mean(1),
        visit,
        allowed,
        *encode(model, panel, fates, index),
    )
    return Sample(*fields)
