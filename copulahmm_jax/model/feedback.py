"""Drawing sequences from a model with lags, in which each row's values feed the later ones."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.chains.base import log_tables
from copulahmm_jax.chains.course import Course
from copulahmm_jax.data.column import Column
from copulahmm_jax.data.covariates import UNKNOWN_REFERENCE, column_of
from copulahmm_jax.data.lags import deepest, source_of
from copulahmm_jax.data.levels import levels_seen
from copulahmm_jax.data.packing import round_up
from copulahmm_jax.data.panel import TIME, Panel
from copulahmm_jax.emissions.arrays import column_codings, draw_row
from copulahmm_jax.emissions.rows import (
    ArrayRows,
    Coding,
    Drawn,
    DrawnColumns,
    IsMissing,
    coded,
    decoded,
    level_numbers,
)
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.advancing import in_time, within_gaps
from copulahmm_jax.model.covariates import covariate_codes
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.lags import fed_back
from copulahmm_jax.model.paths import Paths
from copulahmm_jax.model.stepping import Step, first_row, in_model_states, stepper
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.linear import term_names
from copulahmm_jax.parameters.regression import at_centre, regressions_of

Columns = dict[str, Float[Array, "*rows"]]
UNSOUND = (
    " Or a term of a lag is undefined there: the row before has no value for it, or one outside "
    "the term's range, or the values have grown without bound."
)


class Rows(NamedTuple):
    """Rows as they were drawn."""

    path: Step
    values: Columns
    """The covariates, and the measurements before `Missingness` removes any."""
    is_missing: Columns
    is_sound: Bool[Array, "*rows"]
    """Whether all the terms that the row reads are finite."""

    @property
    def drawn(self) -> Drawn:
        return {**self.values, **{IsMissing(name): x for name, x in self.is_missing.items()}}


def draw_scored_rows(
    model: HMM,
    key: PRNGKeyArray,
    earlier: Mapping[str, Float[Array, " leading"]],
    covariates: Columns,
    planned: Float[Array, " steps"],
    length: Int[Array, ""],
    time_column: str | None,
    log_first: Float[Array, " chain_hidden"] | None = None,
) -> Rows:
    """Return one sequence's rows after those whose values were `earlier`.

    `log_first` stands in for the initial distribution.
    """
    codes, chain, steps = covariate_codes(model), lax.stop_gradient(model), len(planned)
    advance, paces = stepper(chain, steps), in_time(model, time_column)
    ends_visits = any(e.after_visit for e in model.endpoints) and not model.transitions.is_timed

    def with_lags(columns: Columns, earlier: Mapping[str, Array], time: Scalar) -> Columns:
        lags = {lag.name: earlier[lag.source][-lag.order] for lag in model.lags}
        return columns | lags | {TIME: time}

    def terms(part: PyTree, columns: Columns) -> tuple[list[Array], Bool[Array, ""]]:
        yes, zero = jnp.ones(1, bool), jnp.zeros(1)
        row = ArrayRows(
            {name: x[None] for name, x in columns.items()}, yes, zero, zero, ~yes, codes
        )
        return [*map(row.design_terms, regressions_of(part))], row.has_covariates_for(part)[0]

    def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, Rows]:
        (row, age), earlier = carry
        key, number, (now, before), (time, time_before, until) = inputs
        # An entry between two planned rows takes its covariates from the earlier one.
        grown = {c: x + paces.get(c, 0) * (row.time - time_before) for c, x in before.items()}
        now = {name: jnp.where(row.time < time, grown[name], x) for name, x in now.items()}
        columns, (for_row, for_move) = with_lags(now, earlier, row.time), jax.random.split(key)
        state, has_next = in_model_states(model, row).state, number + 1 < length
        values, is_missing, is_sound = dict(now), {}, jnp.array(True)
        for emission, states in zip(model.emissions(), model.emitting_states(), strict=True):
            first, elapsed = states.start or 0, row.time - planned[0]
            emits = (first <= state) & (state < states.stop)
            is_sound &= terms(emission, columns)[1] | ~emits
            own = jnp.where(emits, state - first, 0)
            read = {name: jnp.where(emits, x, 1) for name, x in columns.items()}
            for name, x in draw_row(emission, for_row, own, read, number, elapsed, codes).items():
                into, name = (values, name) if isinstance(name, str) else (is_missing, name.column)
                into[name] = jnp.where(emits, x, into.get(name, jnp.nan))

        columns = lax.stop_gradient(columns)
        on_moves, has_moves = terms(chain.transitions, columns)
        is_left = (state >= 0) & (state < model.n_states) & (row.ending < 0)
        is_sound &= has_moves | ~(is_left & (has_next | ends_visits))
        moves = log_tables(chain.transitions, on_moves)[..., 0] if on_moves else None
        if within := within_gaps(model, time_column):
            finite = {name: jnp.where(has_moves, x, 1) for name, x in columns.items()}
            moves = Course.of(regressions_of(chain.transitions)[0], finite, within, codes)
        following, row = advance((row, age), (for_move, moves, until, has_next & has_moves))
        earlier = {name: jnp.append(x[1:], values[name]) for name, x in earlier.items()}
        return (following, earlier), Rows(row, values, is_missing, is_sound)

    keys, has_first = jax.random.split(key, steps + 1), True
    if log_first is None:
        first = with_lags({name: x[0] for name, x in covariates.items()}, earlier, planned[0])
        on_first, has_first = terms(chain.stored_initial, lax.stop_gradient(first))
        log_first = (
            log_tables(chain.stored_initial, on_first)[..., 0]
            if on_first
            else chain.initial.log_initial()
        )
    start = first_row(chain, log_first, keys[0], planned[0], length > 0), dict(earlier)
    by_row = covariates, {name: jnp.roll(x, 1) for name, x in covariates.items()}
    times = planned, jnp.roll(planned, 1), jnp.roll(planned, -1)
    rows = lax.scan(step, start, (keys[1:], jnp.arange(steps), by_row, times))[1]
    is_sound = rows.is_sound.at[0].set(rows.is_sound[0] & (has_first | (length <= 0)))
    return rows._replace(path=in_model_states(model, rows.path), is_sound=is_sound)


def _draw_leading_rows(
    model: HMM, key: PRNGKeyArray, columns: Columns, n_rows: int
) -> tuple[Int[Array, ""], Columns]:
    """Return a state, and values for one sequence's leading rows.

    A lagged measurement takes those in `columns`, or else stored first values. What is still
    blank is drawn in that state, with all terms at their centre.
    """
    centre, (for_state, for_rows, for_ranks) = at_centre(model), jax.random.split(key, 3)
    first = first_row(centre, centre.initial.log_initial(), for_state, jnp.zeros(()), True)[0]
    state = in_model_states(model, first).state

    def one(key: PRNGKeyArray) -> Columns:
        drawn = draw_row(centre.emission, key, state, {}, 0, 0, None)
        return {name: x.astype(float) for name, x in drawn.items() if isinstance(name, str)}

    values = jax.vmap(one)(jax.random.split(for_rows, n_rows))
    stored = [pair for r in regressions_of(model) for pair in r.design.first_values]
    stored.sort(key=lambda pair: len(pair[1]))  # The design with the longest lag comes last.
    ranks = jax.random.uniform(for_ranks, (len(fed_back(model)),))
    for name, rank in zip(fed_back(model), ranks, strict=True):
        own = values.get(name, jnp.full(n_rows, jnp.nan))
        for order, quantiles in enumerate(dict(stored).get(name, ()), 1):
            if quantiles:
                numbers = _first_numbers(name, quantiles, coding_of(model, name))
                own = own.at[-order].set(jnp.asarray(numbers)[(rank * len(numbers)).astype(int)])
        given = columns[name][:n_rows] if name in columns else own
        values[name] = jnp.where(jnp.isnan(given), own, given)
    return state, values | {name: columns[name][:n_rows] for name in model.covariates}


def coding_of(model: HMM, name: str) -> Coding:
    """Return how an array holds a measured column."""
    codings = (column_codings(emission) for emission in model.emissions())
    return next(own[name] for own in codings if own.get(name, "presence") != "presence")


def _first_numbers(name: str, values: tuple, coding: Coding) -> Float[np.ndarray, " values"]:
    """Return stored first values as an array holds them."""
    cells = column_of(name, values)
    if isinstance(coding, tuple):
        return level_numbers(coding)[cells.codes(coding)]
    return cells.parsed_with_words


@functools.partial(compiled, static_argnames="time_column")
def draw_sequences(
    model: HMM,
    key: PRNGKeyArray,
    columns: Mapping[str, Float[AnyArray, "sequences steps"]],
    planned: Float[AnyArray, "sequences steps"],
    lengths: Int[AnyArray, " sequences"],
    time_column: str | None,
) -> Rows:
    """Return whole sequences. Their leading rows have the state of the first scored row."""
    n_leading, steps = deepest(model.lags), planned.shape[1]

    def sequence(key: PRNGKeyArray, columns: Columns, planned: Array, length: Array) -> Rows:
        spare = (0, max(n_leading + 1 - steps, 0))
        columns, planned = jax.tree.map(lambda x: jnp.pad(x, spare, "edge"), (columns, planned))
        for_leading, for_scored = jax.random.split(key)
        state, leading = _draw_leading_rows(model, for_leading, columns, n_leading)
        earlier = {lag.source: leading[lag.source] for lag in model.lags}
        covariates = {name: columns[name][n_leading:] for name in model.covariates}
        later = planned[n_leading:], length - n_leading, time_column
        rows = draw_scored_rows(model, for_scored, earlier, covariates, *later)
        state = jnp.where(length > n_leading, rows.path.state[0], state)
        states = jnp.where(jnp.arange(n_leading) < length, state, -1).astype(rows.path.state.dtype)
        first = Rows(
            Step(states, jnp.full_like(states, -1), planned[:n_leading]),
            {name: leading.get(name, jnp.full(n_leading, jnp.nan)) for name in rows.values},
            {name: jnp.zeros(n_leading) for name in rows.is_missing},
            jnp.ones(n_leading, bool),
        )
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:steps], first, rows)

    plans = jax.tree.map(jnp.asarray, (dict(columns), planned, lengths))
    return jax.vmap(sequence)(jax.random.split(key, len(lengths)), *plans)


def coded_covariate(model: HMM, source: str, cells: Column) -> Float[np.ndarray, " cells"]:
    """Return a covariate's cells as an array holds them, with NaN where they are blank."""
    codes, values = covariate_codes(model), np.full(len(cells.values), np.nan)
    known, filled = codes.get(source, {}), cells.take(np.flatnonzero(~cells.blank))
    if UNKNOWN_REFERENCE in known:  # Written coefficients name every level but the reference.
        places = filled.match(tuple(known))
        if len(levels_seen(filled.take(np.flatnonzero(places < 0)))) > 1:
            filled.refuse(places < 0, "only one level, the reference, may lack a coefficient.")
        numbers = np.append([*known.values()], known[UNKNOWN_REFERENCE])
        values[~cells.blank] = numbers[places]
        return values
    for regression in regressions_of(model):
        for name in (name for name in regression.design.columns if source_of(name) == source):
            names = term_names(regression)
            values[~cells.blank] = regression.design.coded(name, filled, names, codes)
    return values


def coded_sources(model: HMM, panel: Panel) -> dict[str, Float[np.ndarray, " rows"]]:
    """Return the covariates, and the lagged measurements that the panel has, as arrays."""
    rows = np.arange(panel.n_rows)
    columns = {c: coded_covariate(model, c, panel.cells(c, rows)) for c in model.covariates}
    measured = filter(panel.has_column, fed_back(model))
    return columns | {name: coded(panel, name, coding_of(model, name)) for name in measured}


def draw_on_plan(model: HMM, plan: Panel, rng: np.random.Generator) -> tuple[Paths, DrawnColumns]:
    """Return the paths on a panel's planned rows, and the columns of those that take place."""
    if plan.exact is not None:
        raise DataError(
            "Under `exact` each move adds a row, which would shift the lags. Simulate on a design "
            "without that role."
        )
    places = plan.subject, np.arange(plan.n_rows) - plan.starts[plan.subject]
    # Round sizes let similar plans share their compiled code.
    shape = round_up(plan.n_subjects), round_up(int(plan.lengths.max()))

    def by_step(values: np.ndarray) -> np.ndarray:
        cells = np.ones(shape)
        cells[places] = values
        return cells

    # Without cuts only differences matter, and float32 would round a date's away.
    origin = plan.time[plan.starts][plan.subject] * (not model.transitions.cuts)
    columns = {name: by_step(values) for name, values in coded_sources(model, plan).items()}
    lengths = np.pad(plan.lengths, (0, shape[0] - plan.n_subjects))
    key, planned = jax.random.key(rng.integers(2**31)), by_step(plan.time - origin)
    rows = draw_sequences(model, key, columns, planned, lengths, plan.time_column)
    rows = jax.tree.map(lambda cells: np.asarray(cells)[places], rows)
    if not rows.is_sound.all():
        problem = "a covariate of this row of the design is missing. Fill it in." + UNSOUND
        raise plan.error(np.flatnonzero(~rows.is_sound), None, problem)
    is_early = rows.path.time < planned[places].astype(rows.path.time.dtype)
    time = np.where(is_early, rows.path.time + origin, plan.time)
    paths = Paths(rows.path.state.astype(int), rows.path.ending.astype(int), time)
    kept = paths.states >= 0
    drawn: DrawnColumns = {IsMissing(name): x[kept] == 1 for name, x in rows.is_missing.items()}
    codings: dict[str, Coding] = {}
    for emission in model.emissions():
        codings |= column_codings(emission)
    for name in (name for name in codings if name in rows.values):
        drawn[name] = decoded(cast(np.ndarray, rows.values[name][kept]), name, codings[name])
    return paths, drawn
