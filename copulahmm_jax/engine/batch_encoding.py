"""Encoding a `Batch` as blocks, in JAX, with a structure that depends on its shapes alone.

Nothing can be raised about a traced value. A row that a panel would refuse is allowed no state, and
so has probability 0.
"""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Scalar

from copulahmm_jax.chains.base import WithCovariates
from copulahmm_jax.chains.changing import Gaps
from copulahmm_jax.chains.course import Course
from copulahmm_jax.data.closing import CENSORED, DIED, GAP, SECOND, STAY, instant
from copulahmm_jax.data.packing import share_lanes
from copulahmm_jax.data.panel import TIME
from copulahmm_jax.emissions.arrays import encode_arrays, summarise_arrays
from copulahmm_jax.emissions.base import AbstractEmission, ArrayRows
from copulahmm_jax.engine.batch import Batch, FollowUp
from copulahmm_jax.engine.blocks import Block, Encoded, Group, ages_for, signature
from copulahmm_jax.engine.objective import Priors
from copulahmm_jax.engine.panel_encoding import SAMPLE_ROWS, Sample, block_cells, flat_priors
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.advancing import within_gaps
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.covariates import covariate_codes
from copulahmm_jax.model.exact_times import check_takes_exact
from copulahmm_jax.model.hmm import HMM, Endpoint
from copulahmm_jax.model.lags import lags_for_values
from copulahmm_jax.model.open_gaps import right_flags, time_columns
from copulahmm_jax.model.state_masks import (
    Evidence,
    Inferred,
    infer_states,
    leaving_states,
    names_only_endpoints,
)
from copulahmm_jax.numerics.sums import once
from copulahmm_jax.parameters.part import Part
from copulahmm_jax.parameters.regression import awaiting_effects, regressions_of

Flat = Float[Array, " rows"]


class Origin(NamedTuple):
    """Where a batch holds the later rows of its sequences: the rows before, and the first time."""

    number: Int[Array, ""]
    time: Scalar


class Flattened(NamedTuple):
    """A batch's cells, one sequence after another, and what follows from them."""

    rows: ArrayRows
    inferred: Inferred
    weight: Flat
    is_first: Bool[Array, " rows"]

    def emitted_by(self, model: HMM) -> list[ArrayRows]:
        """Return the rows as each of the model's emissions reads them."""
        rows, allowed = self.rows, self.inferred.allowed
        emitted = (allowed[:, states].any(1) for states in model.emitting_states())
        return [rows._replace(is_read=rows.is_read & mask) for mask in emitted]


def check_columns(model: HMM, names: Collection[str], holder: str = "The Batch") -> None:
    """Raise if a column that the model reads is not among `names`."""
    if absent := [name for name in columns_read(model) if name not in names]:
        raise DataError(
            f"{holder} has no {', '.join(map(repr, absent))}, which the model reads; it has "
            f"{sorted(names)}. Give NaN where a value is missing, and 0 where a flag says no."
        )


def columns_read(model: HMM) -> list[str]:
    """Return the names of the model's measurements, gates, flags and covariates."""
    factors = [factor for emission in model.emissions() for factor in emission.factors()]
    names = [name for factor in factors for name, _ in factor.codings()]
    return [*dict.fromkeys([*names, *(e.column for e in model.endpoints), *model.covariates])]


def flatten(model: HMM, batch: Batch, origin: Origin | None = None) -> Flattened:
    """Return the batch's rows with their state masks. Cells past the lengths become missing."""
    (n_sequences, steps), whole, model = batch.shape, model, model.template
    number, lengths = jnp.tile(jnp.arange(steps), n_sequences), jnp.repeat(batch.lengths, steps)
    is_row, goes_on = number < lengths, number + 1 < jnp.minimum(lengths, steps)
    is_first = is_row & (number == 0)

    def flat(cells: Array, padding: float) -> Array:
        return jnp.where(is_row, jnp.ravel(cells), padding)

    given = batch.columns
    if batch.censored is not None:
        given = {CENSORED: batch.censored.astype(float)} | given
    check_columns(whole, given)
    if batch.exact is not None:
        check_takes_exact(model)
    if batch.time is None and model.transitions.is_timed and steps > 1:
        raise DataError(
            f"{type(model.transitions).__name__} needs the time of each row, and this batch has "
            "none. Give it, as in Batch(columns, time=time)."
        )
    columns = {name: flat(jnp.asarray(cells, float), np.nan) for name, cells in given.items()}
    time, is_valid = number.astype(float), lengths <= steps
    if batch.time is not None:
        time = flat(jnp.asarray(batch.time, float), 0)
        is_valid &= jnp.isfinite(time)
        time = jnp.where(is_valid, time, 0)
        is_valid &= is_first | (time > jnp.roll(time, 1))
        time = jnp.where(is_valid, time, jnp.roll(time, 1))

    is_closing = _closing_rows(batch, columns, goes_on, is_row)
    has_role = batch.censored is not None or {DIED, CENSORED} <= columns.keys()
    named = None
    if batch.state is not None:
        named, is_state = _named_states(model, batch.state, is_row)
        is_valid &= is_state
    measured = {name: ~jnp.isnan(columns[name]) for name in model.measured_columns}
    flags = jnp.array([columns[e.column] for e in model.endpoints]).reshape(-1, len(time)).T
    is_open, times = {}, time_columns(model)
    for name, flag in right_flags(model).items():
        is_open[name] = (columns[flag] == 1) & measured[name]
        is_open[name] &= ~goes_on if name in times else is_closing
    values = [seen & ~is_open[name] if name in is_open else seen for name, seen in measured.items()]
    follow_up = batch.follow_up or FollowUp({})
    if batch.follow_up is None and has_role:
        at_once = _follow_at_once(model, batch, columns, measured, time)
    else:
        no = jnp.zeros(n_sequences, bool)
        at_once = [
            jnp.repeat(follow_up.follows_at_once.get(e.column, no), steps) for e in model.endpoints
        ]
    evidence = Evidence(
        flags=flags,
        measured=measured,
        named=named,
        goes_on=goes_on,
        last_row=jnp.arange(len(time)) + jnp.clip(lengths - 1 - number, 0, steps - 1 - number),
        time=time,
        is_closing=is_closing,
        has_open_value=_any(is_open.values(), is_row),
        holds_visit=_any(values if named is None else [*values, named.any(1)], is_row),
        follows_at_once=jnp.array(at_once, bool).reshape(-1, len(time)).T,
        outlived=None if follow_up.outlived is None else flat(follow_up.outlived, False),
        is_exact=None if batch.exact is None else flat(batch.exact, False),
    )
    inferred = infer_states(model, evidence)

    ends_follow_up = is_closing | (inferred.allowed[:, model.n_states :].any(1) & ~goes_on)
    for name in model.predictors:
        if name not in measured:
            columns[name] = _carried(columns[name], ends_follow_up & is_row, is_first)
    for name in lags_for_values(model):
        is_unread = is_row & ~_any(measured.values(), is_row)
        columns[name] = _carried(columns[name], is_unread, is_first)
    columns[TIME] = time
    first_time = jnp.repeat(time[::steps], steps) if origin is None else origin.time
    number += 0 if origin is None else origin.number
    elapsed = jnp.where(is_row, time - first_time, 0)
    rows = ArrayRows(columns, is_row, number, elapsed, is_closing, covariate_codes(whole))
    membership = whole.membership if isinstance(whole, LatentClasses) else None
    is_sound = rows.where(is_first).has_covariates_for([model.stored_initial, membership])
    may_leave = rows.where(inferred.steps.is_taken).has_covariates_for(model.transitions)
    if paces := within_gaps(model, batch.time_column):
        gap = inferred.steps.gap * (1 - 1e-6)
        ends = columns | {name: columns[name] + pace * gap for name, pace in paces.items()}
        may_leave &= (
            rows._replace(columns=ends).where(goes_on).has_covariates_for(model.transitions)
        )
    is_valid &= is_sound & jnp.roll(may_leave | ~goes_on, 1) & (may_leave | goes_on)
    weight = jnp.ones(n_sequences) if batch.weights is None else jnp.asarray(batch.weights, float)
    weight = jnp.where(is_row, jnp.repeat(weight, steps), 0)
    is_valid &= (weight >= 0) & _agree(model, evidence, inferred, has_role)
    weight = jnp.where(weight >= 0, weight, 1)

    in_padding = jnp.arange(len(model.state_names))[None] < model.n_states
    allowed = jnp.where(is_row[:, None], inferred.allowed & is_valid[:, None], in_padding)
    inferred = inferred._replace(allowed=allowed, unfinished=inferred.unfinished & is_row)
    return Flattened(rows, inferred, weight, is_first)


def _any(masks: Iterable[Array], like: Array) -> Bool[Array, " rows"]:
    return functools.reduce(operator.or_, masks, jnp.zeros(like.shape, bool))


def _named_states(
    model: HMM, state: Array, is_row: Array
) -> tuple[Bool[Array, "rows states"], Bool[Array, " rows"]]:
    """Return the states that each row names, and the rows that a panel would accept."""
    size = len(model.state_names)
    if state.dtype != bool:
        known = jnp.where(is_row, state.ravel(), -1)
        return known[:, None] == np.arange(size)[None], known < size
    if state.shape[-1] not in (model.n_states, size):
        raise DataError(
            f"The last axis of the Batch's state has length {state.shape[-1]}, but the model's "
            f"states are {model.state_names}. Give it an entry for each, or each hidden one."
        )
    named = state.reshape(len(is_row), -1) & is_row[:, None]
    named = jnp.pad(named, ((0, 0), (0, size - named.shape[1])))
    return named, ~names_only_endpoints(model, named)


def _closing_rows(
    batch: Batch, columns: dict[str, Flat], goes_on: Array, is_row: Array
) -> Bool[Array, " rows"]:
    """Return the rows with the `censored` role, which a column takes by the rule of a panel."""
    if batch.censored is not None:
        return is_row & batch.censored.ravel()
    if not {DIED, CENSORED} <= columns.keys():
        return jnp.zeros_like(is_row)
    marked = columns[CENSORED] == 1
    return marked & ~(marked & (goes_on | (columns[DIED] == 1))).any()


def _follow_at_once(
    model: HMM, batch: Batch, columns: dict[str, Flat], measured: dict[str, Array], time: Flat
) -> list[Bool[Array, " rows"]]:
    """Return, for each endpoint, whether all its entries come without a wait after a visit."""
    if GAP in columns:
        has_wait = columns[GAP] > 0
    else:
        stay = jnp.nan_to_num(columns[STAY]) if STAY in columns else 0
        least = 2 * jnp.maximum(SECOND, instant(np.ones(1)) * abs(time).max())
        has_wait = time - jnp.roll(time + stay, 1) >= least
    is_visit = _any((seen for name, seen in measured.items() if name != GAP), time)

    def at_once(endpoint: Endpoint) -> Array:
        flagged = columns[endpoint.column] == 1
        is_known = GAP in columns or batch.time is not None
        if endpoint.after_visit:
            return flagged.any() & ~(flagged & (is_visit | (has_wait & is_known))).any()
        return flagged.any() & ~(flagged & has_wait).any() & is_known

    return [jnp.broadcast_to(at_once(endpoint), time.shape) for endpoint in model.endpoints]


def _agree(model: HMM, rows: Evidence, inferred: Inferred, has_role: bool) -> Bool[Array, " rows"]:
    """Return the rows whose flags are yes, no or missing, and agree with their values."""
    is_flagged = rows.flags == 1
    is_valid = (is_flagged | (rows.flags == 0) | jnp.isnan(rows.flags)).all(1)
    is_valid &= is_flagged.sum(1) + rows.is_closing <= 1
    is_valid &= ~((is_flagged.any(1) | rows.is_closing) & rows.goes_on)
    for flagged, endpoint in zip(is_flagged.T, model.endpoints, strict=True):
        scored = () if endpoint.emission is None else endpoint.emission.columns
        # An entry without a margin for its gap follows the visit at once.
        scored = (*scored, GAP) if has_role else scored
        unscored = (seen for name, seen in rows.measured.items() if name not in scored)
        is_valid &= ~(flagged & inferred.is_entry & _any(unscored, flagged))
    if GAP in rows.measured and GAP not in right_flags(model):
        # An open gap would be scored as a finished one.
        others = _any((seen for name, seen in rows.measured.items() if name != GAP), is_valid)
        is_valid &= ~(rows.is_closing & rows.measured[GAP] & ~others)
    return is_valid


def _carried(values: Flat, where: Array, is_first: Array) -> Flat:
    """Return `values`, in which a missing cell under `where` takes its sequence's last value."""
    positions = jnp.arange(len(values))
    last = lax.cummax(jnp.where(is_first | ~jnp.isnan(values), positions, 0))
    return values[jnp.where(where, last, positions)]


def finite_terms(part: Part, rows: ArrayRows) -> list[Float[Array, "terms rows"]]:
    """Return the terms of each of the part's regressions, with 0 on the rows that lack one."""
    rows = rows.where(rows.has_covariates_for(part))
    return [rows.design_terms(regression) for regression in regressions_of(part)]


def array_course(
    model: HMM, columns: Mapping[str, Flat], is_read: Array, paces: Mapping[str, float]
) -> Course:
    """Return the course of the chain's covariates. Rows that are not read borrow another's."""
    (regression,) = regressions_of(model.transitions)
    course = Course.of(regression, columns, paces, covariate_codes(model))
    return jax.tree.map(
        lambda x: jnp.where(is_read, x, jnp.nan_to_num(x[is_read.argmax()])), course
    )


def lay_out_batch(
    model: HMM, batch: Batch, origin: Origin | None = None
) -> tuple[Group, Flattened]:
    """Return the batch as blocks with one sequence in each lane, and its flattened rows."""
    flat, (n_blocks, steps, lanes) = flatten(model, batch, origin), block_shape(model, batch)
    whole, model = model, model.template

    def in_blocks(array: Array) -> Array:
        """Lay [rows, ...] out as [blocks, ..., steps times lanes], with zeros in spare lanes."""
        by_sequence = array.reshape(len(array) // steps, steps, *array.shape[1:])
        spare = [(0, n_blocks * lanes - len(by_sequence))] + [(0, 0)] * array.ndim
        by_lane = jnp.pad(by_sequence, spare).reshape(n_blocks, lanes, *by_sequence.shape[1:])
        # A loop over rows that had the transposition fused into it would divide for each index.
        return once(lax.collapse(jnp.moveaxis(by_lane, (2, 1), (-2, -1)), array.ndim))

    def by_cell(array: Array) -> Array:
        return in_blocks(array).reshape(n_blocks, *array.shape[1:], steps, lanes)

    routings, cells, shared = [], [], []
    for emission, rows in zip(model.emissions(), flat.emitted_by(model), strict=True):

        def encoded(arrays: ArrayRows, emission: AbstractEmission = emission) -> PyTree:
            return encode_arrays(emission, arrays._replace(codes=flat.rows.codes))

        arrays = jax.tree.map(in_blocks, rows._replace(codes=None))
        routing, by_factor, common = jax.vmap(encoded, out_axes=(0, 0, None))(arrays)
        routings.append(routing)
        cells += by_factor
        shared += common

    def with_terms(part: Part, cells: PyTree, is_read: Array) -> PyTree:
        pairs = zip(regressions_of(part), finite_terms(part, flat.rows.where(is_read)), strict=True)
        terms = [awaiting_effects(regression, in_blocks(matrix.T)) for regression, matrix in pairs]
        return WithCovariates(cells, terms) if terms else cells

    inferred, is_row = flat.inferred, flat.rows.is_read
    # Unless a row can name its state, it allows all states or none.
    allowed = (
        inferred.allowed if model.endpoints or batch.state is not None else inferred.allowed[:, :1]
    )
    by_row = inferred.steps._replace(n_hidden=None)
    taken = jax.tree.map(lambda array: in_blocks(jnp.where(is_row, array, False)), by_row)
    taken = taken._replace(n_hidden=model.n_states)
    transitions = model.transitions.encode(taken)
    if paces := within_gaps(model, batch.time_column):
        is_read = inferred.steps.is_taken & flat.rows.has_covariates_for(model.transitions)
        course = array_course(model, flat.rows.columns, is_read, paces)
        # Spare lanes hold zeros, at which a term may be undefined.
        is_spare = ~in_blocks(jnp.ones_like(is_row))
        course = jax.tree.map(lambda x: jnp.where(is_spare, x[0], in_blocks(x)), course)
        transitions = Gaps(course.awaiting(*regressions_of(model.transitions), None), *transitions)
    else:
        transitions = with_terms(model.transitions, transitions, inferred.steps.is_taken)
    blocks = Block(
        starts=~in_blocks(is_row & ~flat.is_first),
        weight=by_cell(flat.weight),
        encoded=Encoded(routings, cells),
        initial=with_terms(model.stored_initial, None, flat.is_first),
        transitions=transitions,
        allowed=in_blocks(allowed),
        is_row=by_cell(is_row),
    )
    leaving = None
    if model.endpoints:
        blocks = blocks._replace(records=by_cell(inferred.records).swapaxes(1, 2))
    if any(endpoint.after_visit for endpoint in model.endpoints):
        leaving = leaving_states(inferred.endings, model.n_states)
        blocks = blocks._replace(exits=by_cell(jnp.where(is_row, 1 + jnp.arange(len(is_row)), 0)))
    may_close = batch.censored is not None or CENSORED in batch.columns or right_flags(model)
    if may_close and not model.transitions.is_timed:
        blocks = blocks._replace(unfinished=by_cell(inferred.unfinished))
    if isinstance(whole, LatentClasses):
        blocks = blocks._replace(membership=with_terms(whole.membership, None, flat.is_first))
    designs = tuple(regression.design for regression in regressions_of(whole))
    n_ages = ages_for(model, steps)
    group = Group(blocks, shared, leaving, signature(whole), designs, n_ages=n_ages)
    if whole.has_members:
        sequence = jnp.where(blocks.is_present, jnp.arange(lanes)[None, None], lanes)
        group = replace(group, blocks=blocks._replace(sequence=sequence), n_places=lanes + 1)
    return group.timed_by(model, batch.time_column), flat


def block_shape(model: HMM, batch: Batch) -> tuple[int, int, int]:
    """Return the numbers of blocks, steps and lanes in which the batch is laid out."""
    n_sequences, steps = batch.shape
    n_blocks, lanes = share_lanes(n_sequences, max(block_cells(model, None) // steps, 32), 1)
    return n_blocks, steps, lanes


def cells_of(model: HMM, batch: Batch) -> Int[Array, "sequences steps"]:
    """Return the place of each of the batch's cells among those of its blocks."""
    _, steps, lanes = block_shape(model, batch)
    block, lane = jnp.divmod(jnp.arange(len(batch))[:, None], lanes)
    return (block * steps + jnp.arange(steps)[None]) * lanes + lane


def batch_priors(model: HMM, flat: Flattened) -> Priors:
    """Return priors without pseudo-rows, with the summaries of the data that an M-step reads."""
    whole, model = model, model.template
    emitted = zip(model.emissions(), flat.emitted_by(model), strict=True)
    summaries = [
        summary for emission, rows in emitted for summary in summarise_arrays(emission, rows)
    ]
    steps = lax.stop_gradient(flat.inferred.steps)
    return flat_priors(whole, model.transitions.summarise(steps), summaries)


def batch_sample(model: HMM, batch: Batch) -> Sample:
    """Return the rows from which starting values are found: those of evenly spaced sequences."""
    n_sequences, steps = batch.shape
    batch = batch[:: -(-n_sequences * steps // SAMPLE_ROWS)]
    flat, model = flatten(model, lax.stop_gradient(batch)), model.template
    rows, goes_on = flat.rows, flat.rows.is_read & jnp.roll(flat.rows.is_read & ~flat.is_first, -1)
    columns = [rows.columns[name] for name in model.emission.value_columns]
    for endpoint in model.endpoints:  # States can differ in nothing but what follows them.
        flags = rows.columns[endpoint.column]
        flags = jnp.nan_to_num(flags if endpoint.after_visit else jnp.roll(flags, -1))
        columns.append(jnp.where(rows.is_read, flags, np.nan))

    def normal_scores(values: Flat) -> Flat:
        ranked, is_missing = jnp.sort(values), jnp.isnan(values)
        rank = (ranked.searchsorted(values, "left") + ranked.searchsorted(values, "right") + 1) / 2
        return jnp.where(is_missing, 0, jax.scipy.special.ndtri(rank / ((~is_missing).sum() + 1)))

    scores = jax.vmap(normal_scores)(jnp.stack(columns or [jnp.zeros(len(goes_on))]))
    before = jnp.where(jnp.roll(goes_on, 1)[None], jnp.roll(scores, 1, 1), scores)
    after = jnp.where(goes_on[None], jnp.roll(scores, -1, 1), scores)
    encoded = [
        encode_arrays(*pair) for pair in zip(model.emissions(), flat.emitted_by(model), strict=True)
    ]
    routings = [routing for routing, _, _ in encoded]
    cells = [cell for _, by_factor, _ in encoded for cell in by_factor]
    return Sample(
        scores=scores,
        nearby=(before + scores + after) / 3,
        visit=rows.number.astype(float),
        allowed=flat.inferred.allowed.T & rows.is_read[None],
        encoded=jax.tree.map(lambda array: array[None], Encoded(routings, cells)),
        shared=[table for _, _, common in encoded for table in common],
    )
