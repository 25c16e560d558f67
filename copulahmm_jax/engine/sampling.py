"""Drawing batches of sequences from a model, in JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PRNGKeyArray

from copulahmm_jax.chains.base import AbstractChainPart, log_tables
from copulahmm_jax.chains.course import Course
from copulahmm_jax.data.lags import deepest
from copulahmm_jax.data.panel import EFFECTS, TIME
from copulahmm_jax.emissions import Missingness
from copulahmm_jax.emissions.arrays import sample_row
from copulahmm_jax.emissions.base import ArrayRows
from copulahmm_jax.emissions.rows import with_missing_cells
from copulahmm_jax.engine.batch import Batch
from copulahmm_jax.engine.batch_encoding import array_course, columns_read, finite_terms
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.advancing import in_time, within_gaps
from copulahmm_jax.model.classes import CLASS, LatentClasses
from copulahmm_jax.model.covariates import covariate_codes
from copulahmm_jax.model.feedback import UNSOUND, draw_sequences
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.model.random_effects import given_effects
from copulahmm_jax.model.stepping import Step, first_row, in_model_states, stepper
from copulahmm_jax.numerics.compiling import compiled, is_traced
from copulahmm_jax.parameters.regression import at_centre


def sample(
    model: HMM, key: PRNGKeyArray, design: tuple[int, int] | Batch
) -> tuple[Int[Array, "sequences steps"], Batch]:
    """Return hidden states and a `Batch` drawn from the model. It can be traced and vmapped.

    A sequence that reaches an endpoint is shorter; past its length, states are -1 and columns NaN.
    An entry takes one of the planned rows, and under `after_visit` it is the flag on the last
    living row. In continuous time that row falls at the very time of the entry.

    Args:
        model: A complete model.
        key: A JAX key.
        design: `(sequences, steps)`, or a `Batch` that supplies lengths, times and covariates. It
            may also supply a lagged measurement's values on the leading rows.
    """
    check_complete(model)
    if not isinstance(design, Batch):
        sizes = np.asarray(design, object) if isinstance(design, tuple | list) else np.zeros(0)
        if sizes.shape != (2,) or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
            raise DataError(
                f"design must be (sequences, steps), such as (250, 20), or a Batch of times and "
                f"covariates, but is {design!r}."
            )
        design = Batch({}, time=np.tile(np.arange(design[1]), (design[0], 1)))
    drawn = {*model.measured_columns, *(endpoint.column for endpoint in model.endpoints)}
    if clashes := sorted(drawn & {*model.covariates}):
        raise ModelError(f"sample() draws {clashes}, so it cannot also take them as covariates.")
    if absent := [name for name in model.covariates if name not in design.columns]:
        raise DataError(f"design must be a Batch with the covariates {absent}.")
    if design.censored is not None and (is_traced(design.censored) or np.any(design.censored)):
        raise DataError("sample() does not draw closing rows. For this design, use simulate().")
    if design.exact is not None:
        raise DataError(
            "sample() draws a fixed number of rows, and `exact` needs one for every move. For this "
            "design, use simulate()."
        )
    if design.time is None and model.template.transitions.is_timed:
        raise DataError("In continuous time, design must have times: Batch(covariates, time=time).")
    longest = design.shape[1]
    if not isinstance(design.lengths, Tracer):
        longest = int(np.asarray(design.lengths).max())
    for part in jax.tree.leaves(at_centre(model), lambda node: isinstance(node, Missingness)):
        if isinstance(part, Missingness) and 1 < (n := part.is_free("chances").shape[-1]) < longest:
            raise ModelError(f"Missingness covers only {n} visits a subject.")
    if not isinstance(key, jax.Array | np.ndarray):
        raise ModelError(f"key must be a JAX key, such as jax.random.key(0), but is {key!r}.")
    states, batch, is_sound = _sampler(model)(model, key, design)
    if not isinstance(is_sound, Tracer) and not np.all(is_sound):
        sequence, step = np.argwhere(~np.asarray(is_sound))[0]
        raise DataError(
            f"Sequence {sequence}, row {step} of the design has a covariate that is missing or no "
            "level of its column, or a time that is not later than the one before. Correct it."
            + UNSOUND
            * bool(model.lags)
        )
    return states, batch


def _sampler(model: HMM) -> Callable[..., tuple[Array, Batch, Array]]:
    if isinstance(model, LatentClasses):
        return _sample_classes
    if model.n_effects:
        return _sample_effects
    return _sample_with_lags if model.lags else _sample


@compiled
def _sample_effects(model: HMM, key: PRNGKeyArray, design: Batch) -> tuple[Array, Batch, Array]:
    """Return what `_sample` does, with random effects that each sequence draws first."""
    (for_effects, for_rows), given = jax.random.split(key), given_effects(model)
    z = jax.random.normal(for_effects, (model.n_effects, design.shape[0], 1))
    effects = dict(zip(EFFECTS, z.repeat(design.shape[1], 2), strict=False))
    design = design.replace(columns=design.columns | effects)
    states, batch, is_sound = _sampler(given)(given, for_rows, design)
    shown = {name: values for name, values in batch.columns.items() if name not in effects}
    return states, batch.replace(columns=shown), is_sound


@compiled
def _sample_classes(
    model: LatentClasses, key: PRNGKeyArray, design: Batch
) -> tuple[Array, Batch, Array]:
    """Return what `_sample` does, with each sequence from its own class, which is a column."""
    if CLASS in columns_read(model):
        raise ModelError(f"sample() writes its own column {CLASS!r}. Rename the model's.")
    (n_sequences, steps), (for_classes, for_rows) = design.shape, jax.random.split(key)
    step = min(deepest(model.lags), steps - 1)  # A class goes by the first scored row.
    first = {name: design.columns[name][:, step] for name in model.covariates}
    zeros, is_read = jnp.zeros(n_sequences), design.lengths > step
    rows = ArrayRows(first, is_read, zeros, zeros, zeros > 0, covariate_codes(model))
    terms = finite_terms(model.membership, rows)
    log_probs = log_tables(model.membership, terms).T if terms else model.membership.log_initial()
    log_probs = jnp.broadcast_to(log_probs, (n_sequences, model.n_classes))
    classes = jax.random.categorical(for_classes, log_probs)
    by_class = lax.map(lambda one: _sampler(one)(one, for_rows, design), model.stacked())
    states, batch, is_sound = jax.tree.map(lambda x: x[classes, np.arange(n_sequences)], by_class)
    added = {name: design.columns[name] for name in model.covariates} | {CLASS: classes[:, None]}
    is_row = np.arange(steps)[None] < batch.lengths[:, None]
    added = {name: jnp.where(is_row, values, jnp.nan) for name, values in added.items()}
    is_sound = is_sound.at[:, step].min(rows.has_covariates_for(model.membership))
    return states, batch.replace(columns=added | batch.columns), is_sound


@compiled
def _sample(model: HMM, key: PRNGKeyArray, design: Batch) -> tuple[Array, Batch, Array]:
    """Return the states, the batch, and the planned rows whose covariates and times are sound."""
    (n_sequences, steps), codes = design.shape, covariate_codes(model)
    number = jnp.broadcast_to(jnp.arange(steps)[None], design.shape)
    is_planned = number < design.lengths[:, None]
    planned = number.astype(float) if design.time is None else design.time
    covariates = {name: design.columns[name] for name in model.covariates}
    is_sound = ~is_planned | (number == 0) | (planned > jnp.roll(planned, 1, 1))

    def reading(is_read: Array) -> ArrayRows:
        rows = ArrayRows(
            covariates | {TIME: planned}, is_read, number, planned, jnp.zeros_like(is_read)
        )
        return jax.tree.map(jnp.ravel, rows)._replace(codes=codes)

    def at_covariates(part: AbstractChainPart, is_read: Array) -> tuple[Array | None, Array]:
        """Return any log probabilities or rates by row, and the rows that have their covariates."""
        rows, by_row = reading(is_read), None
        if terms := finite_terms(part, rows):
            by_row = jnp.moveaxis(log_tables(part, terms), -1, 0)
            by_row = by_row.reshape(*design.shape, *by_row.shape[1:])
        return by_row, rows.has_covariates_for(part).reshape(design.shape)

    ends_visits = any(e.after_visit for e in model.endpoints) and not model.transitions.is_timed
    is_left = is_planned if ends_visits else number + 1 < design.lengths[:, None]
    initial, has_initial = at_covariates(model.stored_initial, is_planned & (number == 0))
    moves, has_moves = at_covariates(model.transitions, is_left)
    if paces := within_gaps(model, design.time_column):
        course = array_course(model, reading(is_left).columns, (is_left & has_moves).ravel(), paces)
        moves = jax.tree.map(lambda column: column.reshape(design.shape), course)
    for_paths, for_rows = jax.random.split(key)
    chain = lax.stop_gradient((model, initial, moves))
    keys = jax.random.split(for_paths, n_sequences)
    path = jax.vmap(_path, (None, 0, 0, 0, 0, 0))(*chain, keys, planned, design.lengths)

    # An entry between two planned rows takes its covariates from the earlier one.
    is_early = path.time < planned
    paces, since = in_time(model, design.time_column), path.time - jnp.roll(planned, 1, 1)
    covariates = {
        name: jnp.where(is_early, jnp.roll(values, 1, 1) + paces.get(name, 0) * since, values)
        for name, values in covariates.items()
    }
    keys, elapsed = jax.random.split(for_rows, design.shape), path.time - planned[:, :1]
    columns = {name: jnp.full(design.shape, jnp.nan) for name in columns_read(model)}
    for emission, states in zip(model.emissions(), model.emitting_states(), strict=True):
        first = states.start or 0
        emits = (first <= path.state) & (path.state < states.stop)
        is_sound &= reading(emits).has_covariates_for(emission).reshape(design.shape)
        draw = functools.partial(sample_row, emission, codes=codes)
        state = jnp.where(emits, path.state - first, 0)
        drawn = jax.vmap(jax.vmap(draw))(keys, state, covariates, number, elapsed)
        columns |= {name: jnp.where(emits, values, columns[name]) for name, values in drawn.items()}
    batch = _as_batch(model, design, path, columns, covariates)
    return path.state, batch, is_sound & has_initial & has_moves


@compiled
def _sample_with_lags(model: HMM, key: PRNGKeyArray, design: Batch) -> tuple[Array, Batch, Array]:
    """Return what `_sample` does, with each row drawn given the values of those before it."""
    number = jnp.broadcast_to(jnp.arange(design.shape[1], dtype=float)[None], design.shape)
    planned = number if design.time is None else design.time
    rows = draw_sequences(model, key, design.columns, planned, design.lengths, design.time_column)
    columns = {name: jnp.full(design.shape, jnp.nan) for name in columns_read(model)}
    columns |= with_missing_cells(rows.drawn)
    covariates = {name: rows.values[name] for name in model.covariates}
    is_in_order = (number == 0) | (number >= design.lengths[:, None])
    is_in_order |= planned > jnp.roll(planned, 1, 1)
    batch = _as_batch(model, design, rows.path, columns, covariates)
    return rows.path.state, batch, rows.is_sound & is_in_order


def _as_batch(
    model: HMM, design: Batch, path: Step, columns: dict[str, Array], covariates: dict[str, Array]
) -> Batch:
    """Return the rows that took place, with their endpoints' flags."""
    is_row, columns = path.state >= 0, dict(columns)
    for state, endpoint in enumerate(model.endpoints, model.n_states):
        is_flagged = (path.ending if endpoint.after_visit else path.state) == state
        columns[endpoint.column] = is_flagged.astype(float)
    columns = {name: jnp.where(is_row, v, jnp.nan) for name, v in (columns | covariates).items()}
    time = None if design.time is None else jnp.where(is_row, path.time, jnp.nan)
    batch = Batch(columns, lengths=is_row.sum(1), time=time, weights=design.weights, censored=False)
    batch.time_column = design.time_column if design.time_column in covariates else None
    return batch


def _path(
    model: HMM,
    initial: Float[Array, "steps hidden"] | None,
    moves: Float[Array, "steps states states"] | Course | None,
    key: PRNGKeyArray,
    planned: Float[Array, " steps"],
    length: Int[Array, ""],
) -> Step:
    """Return one sequence's rows. `initial` and `moves` are None if they have no covariates."""
    keys = jax.random.split(key, len(planned) + 1)
    log_initial = model.initial.log_initial() if initial is None else initial[0]
    first = first_row(model, log_initial, keys[0], planned[0], length > 0)
    inputs = keys[1:], moves, jnp.roll(planned, -1), jnp.arange(len(planned)) + 1 < length
    return in_model_states(model, lax.scan(stepper(model, len(planned)), first, inputs)[1])
