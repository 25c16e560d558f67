"""The probability of each latent class, for each subject."""

from dataclasses import dataclass
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.chains.discrete import Initial
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.classes import ClassMembers
from copulahmm_jax.engine.decoding import decode
from copulahmm_jax.engine.executor import PooledTask
from copulahmm_jax.engine.members import AbstractMembers, spread
from copulahmm_jax.engine.prepared import Data, for_prediction
from copulahmm_jax.engine.rows import ByRow, RowIndex
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.at_covariates import first_probabilities
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.covariates import terms_on, with_designs
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.logspace import safe_log
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.regression import at_centre

BySubject = Float[Array, "subjects classes"]


@dataclass(frozen=True)
class _Classes(PooledTask):
    """On each row, the log probability of each class: given all rows, or `before` any."""

    before: bool

    def pooled(self, members: AbstractMembers, argument: None) -> ByRow:
        classes, block = cast(ClassMembers, members), members.block
        if self.before:
            return spread(classes.log_prior, block).swapaxes(0, 1), jnp.zeros_like(block.weight)
        return spread(classes.log_posterior, block).swapaxes(0, 1), members.log_terms()


def class_probabilities(model: HMM, data: Data) -> BySubject:
    """Return the probability of each class for each of `data.ids`, given all the subject's rows.

    The most probable class is `class_probabilities(model, data).argmax(1)`.
    """
    return _exp(log_class_probabilities(model, data))


_exp = compiled(jnp.exp)


def log_class_probabilities(model: HMM, data: Data, before: bool = False) -> BySubject:
    """Return the logs of `class_probabilities` or, `before` any row, those from the covariates."""
    check_complete(model)
    if not isinstance(model, LatentClasses):
        raise ModelError(
            "class_probabilities() needs a model with classes, such as LatentClasses(model, 2)."
        )
    membership, (model, prepared) = model.membership, for_prediction(model, data)
    by_row, rows = decode(_Classes(before), model, prepared)[0], prepared.rows
    if isinstance(data, Panel):  # It may have subjects with only leading rows.
        firsts = data.order[data.starts]
    elif rows.is_row is None:
        firsts = _row_of_each(rows.subjects, prepared.index)
    else:
        firsts = jnp.arange(len(by_row)) * by_row.shape[1]
    found = _on_rows(membership, by_row, rows, firsts)
    if not isinstance(data, Panel) or len(prepared.ids) == data.n_subjects:
        return found
    # Those subjects have their covariates, which are read on the last of their rows.
    alone = np.flatnonzero(~np.isin(data.ids, prepared.ids))
    membership = with_designs(model, prepared.designs).membership  # pyright: ignore[reportAttributeAccessIssue]
    probs = first_probabilities(membership, terms_on(membership, data, data.lasts[alone]))
    return found.at[alone].set(safe_log(jnp.asarray(probs)))


@compiled
def _row_of_each(subjects: Array, index: Array) -> Array:
    return jnp.zeros_like(index).at[subjects].max(jnp.arange(len(subjects), dtype=index.dtype))


@compiled
def _on_rows(membership: Initial, by_row: Array, rows: RowIndex, chosen: AnyArray) -> BySubject:
    """Return the results of these rows. A subject without a scored one is at the centre."""
    is_unscored = False if rows.leading is None else rows.leading.is_alone
    is_unscored |= jnp.zeros(by_row.shape[:-1], bool) if rows.is_row is None else ~rows.is_row
    at_start = jnp.broadcast_to(at_centre(membership).log_initial(), by_row.shape)
    return jnp.where(is_unscored[..., None], at_start, by_row).reshape(-1, by_row.shape[-1])[chosen]
