"""The leading rows of a model with lags: taking them off arrays, and showing them in results."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.data.held_back import HeldBack
from copulahmm_jax.data.lags import deepest
from copulahmm_jax.engine.batch import Batch
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import at_centre


class Leading(NamedTuple):
    """Which of the user's rows only supply lags."""

    is_leading: Bool[Array, "*rows"]
    is_alone: Bool[Array, "*rows"]
    """Whether the row's subject has no scored row at all."""
    subject: Int[Array, "*rows"]


def cells_shown(panel: HeldBack) -> tuple[Int[np.ndarray, " table"], Leading]:
    """Return, for each row of the table, the sorted row whose results it starts from.

    For a leading row that is its subject's first scored row, or without one any row.
    """
    whole = panel.whole
    scored = np.full(whole.n_rows, -1)
    scored[panel.in_whole] = np.arange(panel.n_rows)
    first = np.minimum(whole.starts + panel.n_leading, whole.lasts)[whole.subject]
    shown, rows = scored[np.maximum(first, np.arange(whole.n_rows))], np.argsort(whole.order)
    by_row = scored < 0, shown < 0, whole.subject.astype(np.int32)
    return shown[rows].clip(0), Leading(*(cast(Array, values[rows]) for values in by_row))


def after_leading_rows(model: HMM, batch: Batch) -> Batch:
    """Return the batch's scored rows, with a column for each of the model's lags."""
    if not (n_leading := deepest(model.lags)):
        return batch
    steps = batch.shape[1]
    later = np.arange(n_leading, max(steps, n_leading + 1))

    def at(cells: Array, places: np.ndarray) -> Array:
        return cells[:, places[0] : places[-1] + 1] if places[-1] < steps else cells[:, -1:]

    scored = jax.tree.map(lambda leaf: at(leaf, later) if leaf.ndim > 1 else leaf, batch)
    lags = {lag.name: at(batch.columns[lag.source], later - lag.order) for lag in model.lags}
    columns, lengths = scored.columns | lags, jnp.maximum(batch.lengths - n_leading, 0)
    is_leading = np.arange(steps)[None] < jnp.minimum(batch.lengths, n_leading)[:, None]
    for name in (endpoint.column for endpoint in model.endpoints):
        # A panel refuses an endpoint on a leading row. Here an invalid flag gives probability 0.
        is_lost = (is_leading & (batch.columns[name] == 1)).any(1)
        columns[name] = jnp.where(is_lost[:, None], 2, columns[name])
        lengths = jnp.maximum(lengths, is_lost)
    return scored.replace(columns=columns, lengths=lengths)


def first_state(model: HMM, of_chain: bool = False) -> Float[Array, " states"]:
    """Return the initial distribution, with any covariates at their centre, over all states."""
    if isinstance(model, LatentClasses):
        by_class = jnp.stack([first_state(one, of_chain) for one in model.classes])
        return at_centre(model).membership.probs @ by_class
    probs = jnp.exp(at_centre(model).initial.log_initial())
    probs = model.state_map.entered(probs) if of_chain else probs
    size = model.state_map.size if of_chain else len(model.state_names)
    return jnp.pad(probs, (0, size - len(probs)))
