"""Filtering one row at a time, as new visits arrive."""

import dataclasses
import math
from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, Scalar, ScalarLike

from copulahmm_jax.chains.base import log_tables
from copulahmm_jax.chains.course import LEFT_OUT
from copulahmm_jax.data.closing import CENSORED, DIED
from copulahmm_jax.data.covariates import UNKNOWN_REFERENCE
from copulahmm_jax.data.lags import deepest
from copulahmm_jax.emissions.rows import ArrayRows
from copulahmm_jax.engine.batch import Batch, FollowUp
from copulahmm_jax.engine.batch_encoding import (
    Origin,
    check_columns,
    columns_read,
    finite_terms,
    lay_out_batch,
)
from copulahmm_jax.engine.blocks import density_tables, log_densities
from copulahmm_jax.engine.leading import first_state
from copulahmm_jax.engine.rows import filtered_as_shown, forward_lanes, with_flags
from copulahmm_jax.engine.semi_markov import SemiMarkovChain, chain_of
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.inference.log_space import finite
from copulahmm_jax.model.advancing import on_chain, with_paces
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.covariates import covariate_codes
from copulahmm_jax.model.hmm import HMM, check_complete, on_template
from copulahmm_jax.model.lags import lags_for_values
from copulahmm_jax.model.state_masks import optional_flags
from copulahmm_jax.numerics.compiling import compiled, is_traced
from copulahmm_jax.numerics.elementary import float_info
from copulahmm_jax.numerics.logspace import logsumexp
from copulahmm_jax.parameters.regression import at_centre

# A semi-Markov belief begins with room for stays of so many rows.
FIRST_AGES = 1024


class Belief(NamedTuple):
    """What `filter_step` knows of one subject after a row."""

    probs: Float[Array, " states"]
    """The state probabilities given the rows so far, as `filtered` gives them."""
    log_probs: Float[Array, " chain_states"]
    # The latest row, whose covariates and flags govern the step out of it.
    row: dict[str, Scalar]
    time: Scalar
    n_rows: Int[Array, ""]
    first_time: Scalar
    # Under `SemiMarkov`, the log probability of each number of earlier rows in the stay.
    log_ages: Float[Array, "states ages"] | None = None
    # For each lagged column, its values on the latest rows, with the newest last.
    earlier: dict[str, Float[Array, " lags"]] | None = None
    # Under `LatentClasses`, the log probability of each class given the rows so far. The fields
    # `log_probs` and `log_ages` are then given the class, which is their first axis.
    log_classes: Float[Array, " classes"] | None = None

    @property
    def class_probs(self) -> Float[Array, " classes"]:
        """The probability of each class, as `class_probabilities` gives it for the rows so far."""
        if self.log_classes is None:
            raise ModelError("This belief is of a model without latent classes.")
        return jnp.exp(self.log_classes)


class _Evidence(NamedTuple):
    """A row's log-likelihood, and the part of it that its own `after_visit` flags give."""

    total: Scalar
    of_flags: Scalar


jax.export.register_namedtuple_serialization(Belief, serialized_name="copulahmm_jax.Belief")


def filter_step(
    model: HMM,
    belief: Belief | None,
    row: Mapping[str, ScalarLike | str | None],
    time: ScalarLike | None = None,
) -> tuple[Belief, Scalar]:
    """Return the belief after one more row, and that row's log-likelihood given the earlier ones.

    Under `SemiMarkov` the belief grows with the stay. A traced one cannot, so its log-likelihood is
    NaN once a stay may have lasted over 1,024 rows. Under lags the belief keeps the earlier values,
    and a leading row has a log-likelihood of 0.

    Args:
        model: A complete model.
        belief: None before a subject's first row, and then what the last call returned.
        row: A value for each column that the model reads, coded as in a `Batch`; outside a trace a
            level may also be its text. NaN or None is missing. A flag that is left out says no.
        time: The row's own time. Without it, rows are numbered.
    """
    check_complete(model)
    if model.n_effects:
        raise ModelError(
            "filter_step() does not take random effects, whose nodes depend on all of a subject's "
            "rows. Use filtered() on the rows so far."
        )
    if not isinstance(row, Mapping) or not isinstance(belief, Belief | None):
        raise DataError(
            'filter_step takes a belief or None, and then a row by name, such as {"y": 1.5}.'
        )
    if time is None and (chain := model.template.transitions).is_timed:
        raise DataError(f"{type(chain).__name__} needs each row's time. Pass time=.")
    flags = [*optional_flags(model), CENSORED]
    row = dict.fromkeys(flags, 0.0) | dict(row)
    check_columns(model, row, "The row")
    values = {name: _number(model, name, row[name]) for name in [*columns_read(model), CENSORED]}
    time = None if time is None else _number(model, "time", time)
    _check_time_is_said(model, belief, values, time)
    following, log_likelihood = _filter_step(model, _with_room(belief), values, time)
    if not isinstance(log_likelihood, Tracer) and not math.isfinite(log_likelihood):
        number = 0 if belief is None else int(belief.n_rows)
        raise DataError(
            f"Row {number}, {row}, has probability 0 under the model, given the earlier rows. "
            "Check that each value is in its margin's support, that no covariate is missing, that "
            "the time is later than the last, and that no endpoint was reached before."
            + " A value that a lag reads must not be missing either."
            * bool(model.lags)
        )
    return following, log_likelihood


def _with_room(belief: Belief | None) -> Belief | None:
    """Return the belief with twice the ages if a stay may outlast them, unless it is traced."""
    if belief is None or belief.log_ages is None or is_traced(belief):
        return belief
    if np.asarray(belief.log_ages)[..., -1].max() == -np.inf:
        return belief
    spare = [(0, 0)] * (belief.log_ages.ndim - 1) + [(0, belief.log_ages.shape[-1])]
    return belief._replace(log_ages=jnp.pad(belief.log_ages, spare, constant_values=-jnp.inf))


@on_template
def _check_time_is_said(
    model: HMM, belief: Belief | None, row: Mapping[str, Scalar], time: Scalar | None
) -> None:
    """Raise if a covariate of the rates is the time, which in a table would advance unasked."""
    chain = model.transitions
    if (
        belief is None
        or chain.paces != LEFT_OUT
        or not chain.is_timed
        or is_traced(belief, row, time)
    ):
        return
    for name in on_chain(with_paces(model, dict.fromkeys(model.covariates, 1))).keys() & row.keys():
        if row[name] == time and belief.row[name] == belief.time and not model.why_held(name):
            raise ModelError(
                f"{name!r} equals the time, and one row at a time cannot show whether it is the "
                f"time. Write advancing={{{name!r}: 1}} in the chain, or advancing={{}} to hold it."
            )


def _number(model: HMM, name: str, value: ScalarLike | str | None) -> Scalar:
    if isinstance(value, str):
        codes = covariate_codes(model).get(name, {})
        # Written coefficients name every level but the reference.
        value = UNKNOWN_REFERENCE if value not in codes and UNKNOWN_REFERENCE in codes else value
        if value not in codes:
            raise DataError(f"{name!r} is {value!r}, which is none of its levels, {[*codes]}.")
        value = codes[value]
    if np.ndim(cast(float, value)):
        raise DataError(
            f"{name!r} must be one value, but has shape {np.shape(cast(float, value))}."
        )
    if isinstance(value, jax.Array):
        return value.astype(float)
    try:
        return cast(Array, np.array(np.nan if value is None else value, jnp.result_type(float)))
    except (TypeError, ValueError):
        raise DataError(
            f"{name!r} must be a number, or None if it is missing, but is {value!r}. Give a date "
            "as its days since 1970."
        ) from None


@compiled
def _filter_step(
    model: HMM, belief: Belief | None, row: dict[str, Scalar], time: Scalar | None
) -> tuple[Belief, Scalar]:
    if isinstance(model, LatentClasses):
        return _step_with_classes(model, belief, row, time)
    following, evidence = (_step_with_lags if model.lags else _step)(model, belief, row, time)
    return following, evidence.total


def _step_with_classes(
    model: LatentClasses, belief: Belief | None, row: dict[str, Scalar], time: Scalar | None
) -> tuple[Belief, Scalar]:
    """Filter the row in each class, and weigh the classes by how well they foretold it."""

    def in_class(inputs: tuple[HMM, tuple[Array, Array | None] | None]) -> tuple[Belief, _Evidence]:
        one, own = inputs
        before = None
        if belief is not None and own is not None:
            before = belief._replace(log_probs=own[0], log_ages=own[1], log_classes=None)
        return (_step_with_lags if one.lags else _step)(one, before, row, time)

    own = None if belief is None else (belief.log_probs, belief.log_ages)
    by_class, evidence = jax.lax.map(in_class, (model.stacked(), own))
    following = jax.tree.map(itemgetter(0), by_class)
    is_first = following.n_rows == deepest(model.lags) + 1
    log_prior = at_centre(model.membership).log_initial() if belief is None else belief.log_classes
    assert log_prior is not None
    log_joint = jnp.where(is_first, _log_classes(model, row), log_prior) + evidence.total
    log_likelihood = logsumexp(log_joint)
    # As in `filtered`, the states are not given how this visit ended.
    shares = jax.nn.softmax(log_joint - finite(evidence.of_flags))
    following = following._replace(
        probs=jnp.where(log_likelihood > -jnp.inf, shares @ by_class.probs, 0),
        log_probs=by_class.log_probs,
        log_ages=by_class.log_ages,
        log_classes=log_joint - finite(log_likelihood),
    )
    return following, log_likelihood


def _log_classes(model: LatentClasses, row: dict[str, Scalar]) -> Float[Array, " classes"]:
    """Return the log probability of each class at the row's covariates; -inf if it lacks one."""
    zero, columns = jnp.zeros(1), {name: value[None] for name, value in row.items()}
    rows = ArrayRows(columns, zero == 0, zero, zero, zero > 0, covariate_codes(model))
    if not (terms := finite_terms(model.membership, rows)):
        return model.membership.log_initial()
    log_probs = log_tables(model.membership, terms)[:, 0]
    return jnp.where(rows.has_covariates_for(model.membership), log_probs, -jnp.inf)


def _step_with_lags(
    model: HMM, belief: Belief | None, row: dict[str, Scalar], time: Scalar | None
) -> tuple[Belief, _Evidence]:
    """Return `_step` for a row that may be a leading one, the first that is scored, or later."""
    n_leading, n_rows = deepest(model.lags), jnp.zeros((), int) if belief is None else belief.n_rows
    unknown = {lag.source: jnp.full(n_leading, jnp.nan) for lag in model.lags}
    earlier = unknown if belief is None or belief.earlier is None else belief.earlier
    time = n_rows.astype(float) if time is None else time
    row = row | {lag.name: earlier[lag.source][-lag.order] for lag in model.lags}
    is_blank = jnp.isnan(jnp.array([row[name] for name in model.measured_columns])).all()
    before = row if belief is None else belief.row
    for name in lags_for_values(model):
        row[name] = jnp.where(is_blank & jnp.isnan(row[name]), before[name], row[name])

    def first() -> tuple[Belief, _Evidence]:
        return _step(model, None, row, time)

    def leading() -> tuple[Belief, _Evidence]:
        empty, zero = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(first))
        is_ended = jnp.array([row[e.column] for e in model.endpoints]) == 1
        waiting = empty._replace(probs=first_state(model), row=row, time=time)
        return waiting, zero._replace(total=jnp.where(is_ended.any(), -jnp.inf, zero.total))

    def later() -> tuple[Belief, _Evidence]:
        assert belief is not None
        return _step(model, belief._replace(n_rows=n_rows - n_leading, earlier=None), row, time)

    if belief is None:
        following, evidence = leading()
    elif belief.log_ages is not None and belief.log_ages.shape[1] > FIRST_AGES:
        following, evidence = later()
    else:
        kind = jnp.sign(n_rows - n_leading) + 1
        following, evidence = jax.lax.switch(kind, [leading, first, later])
    earlier = {name: jnp.append(values[1:], row[name]) for name, values in earlier.items()}
    return following._replace(n_rows=n_rows + 1, earlier=earlier), evidence


@compiled
def _step(
    model: HMM, belief: Belief | None, row: dict[str, Scalar], time: Scalar | None
) -> tuple[Belief, _Evidence]:
    """Filter a batch of the last row and this one, in which the belief stands in for the last."""
    n_rows = jnp.zeros((), int) if belief is None else belief.n_rows
    time = n_rows.astype(float) if time is None else time
    rows = [(row, time)] if belief is None else [(belief.row, belief.time), (row, time)]
    columns, times = jax.tree.map(lambda *values: jnp.stack(values)[None], *rows)
    # As in a panel, a margin's flag of that name marks closing rows only beside `died`.
    closes = DIED in row or CENSORED not in columns_read(model)
    batch = Batch(columns, time=times, censored=columns[CENSORED] * closes)
    origin = None if belief is None else Origin(n_rows - 1, belief.first_time)
    group, flat = lay_out_batch(model, batch.replace(follow_up=FollowUp({})), origin)
    block = jax.tree.map(itemgetter(0), group.blocks)
    log_ages = None if belief is None else belief.log_ages
    if model.transitions.counts_ages:
        n_ages = FIRST_AGES if log_ages is None else log_ages.shape[1]
        group = dataclasses.replace(group, n_ages=n_ages)
    chain = chain_of(model, group, block)
    lanes = chain.lanes(log_densities(model, density_tables(model, group), block.encoded), False)
    if belief is not None:
        # After a flagged or closing row, no other can come.
        is_over = jnp.array([belief.row[e.column] for e in model.endpoints]) == 1
        is_over = is_over.any() | flat.rows.is_closing[0]
        log_emissions = lanes.log_emissions.at[0].set(jnp.where(is_over, -jnp.inf, 0))
        lanes = lanes._replace(log_initial=belief.log_probs, log_emissions=log_emissions)
    is_outlasted = False
    if isinstance(chain, SemiMarkovChain):
        if log_ages is not None:
            lanes = lanes._replace(log_initial=lanes.log_initial[:, None] + log_ages)
            is_outlasted = lanes.log_initial[:, -1].max() > 2 * np.log(float_info().eps)
        log_ages = chain.next_ages(lanes)
    chain, lanes = chain.as_markov(lanes)
    unflagged = forward_lanes(chain, lanes)
    forward = with_flags(model, chain, lanes, unflagged)
    probs = chain.by_emission_state(filtered_as_shown(chain, lanes, forward.log_filtered), 1)
    first_time = time if belief is None else belief.first_time
    following = Belief(
        probs[-1, :, 0], forward.log_filtered[-1, :, 0], row, time, n_rows + 1, first_time, log_ages
    )
    total = jnp.where(is_outlasted, jnp.nan, forward.log_evidence[-1, 0])
    of_flags = (forward.log_evidence - finite(unflagged.log_evidence))[:, 0].sum()
    return following, _Evidence(total, of_flags)
