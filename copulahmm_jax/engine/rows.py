"""Tasks that give a result for each row, and the error for a row that cannot happen.

Each task returns its result, as [steps, ..., lanes], and weighted log terms that are finite if the
rows are possible.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from copulahmm_jax.engine.blocks import Block, Group, log_densities
from copulahmm_jax.engine.chain import ByStep, Chain, by_step, onward_terms
from copulahmm_jax.engine.executor import PooledTask, Task
from copulahmm_jax.engine.expectation import with_ends
from copulahmm_jax.engine.leading import Leading, first_state
from copulahmm_jax.engine.members import (
    AbstractMembers,
    Average,
    ByCell,
    Member,
    log_add,
    on_first_rows,
    running_sums,
    sum_by_sequence,
    unweighted,
)
from copulahmm_jax.engine.panel_encoding import route
from copulahmm_jax.engine.prepared import Prepared, RowIndex, prepare
from copulahmm_jax.engine.semi_markov import chain_of
from copulahmm_jax.errors import DataError, Message, ModelError
from copulahmm_jax.inference import log_space
from copulahmm_jax.inference.log_space import Lane, finite, over_lanes
from copulahmm_jax.inference.smoothing import weighted
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.random_effects import given_effects
from copulahmm_jax.model.state_masks import allowed_states
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.hardware import tuning
from copulahmm_jax.numerics.lattice import CAPACITY
from copulahmm_jax.numerics.logspace import logsumexp
from copulahmm_jax.parameters.regression import at_centre

ByRow = tuple[Array, Float[Array, "steps lanes"]]


def forward_lanes(chain: Chain, lanes: Lane) -> log_space.Filter:
    """Return the forward recursion, in which a row's flags are in the next row's evidence."""
    block = chain.block
    # A row that records something shows that the one before it was no entry.
    barred = None if block.records is None else chain.barring_endpoints(block.records[:, 0])
    return over_lanes(log_space.forward, lanes, barred)


def with_flags(
    model: HMM, chain: Chain, lanes: Lane, forward: log_space.Filter
) -> log_space.Filter:
    """Return `forward_lanes` with each row's `after_visit` flags in its own evidence."""
    block = chain.block
    if block.exits is None:
        return forward
    # A row's flag is its own evidence, although the next row's prediction implies it.
    flags = logsumexp(forward.log_filtered + chain.exit_terms(), axis=1)
    flags = jnp.where(lanes.last | (not model.transitions.is_timed), flags, 0)
    earlier = jnp.roll(flags, 1, 0)
    flags -= jnp.where(block.first | (earlier == -jnp.inf), 0, earlier)
    return forward._replace(log_evidence=forward.log_evidence + flags)


def filtered_as_shown(chain: Chain, lanes: Lane, log_filtered: ByStep) -> ByStep:
    """Return the filtered probabilities of the states that the rows show."""
    if chain.block.unfinished is None:
        return jnp.exp(log_filtered)
    # An unfinished row is its subject's last, so one step of smoothing gives the state before it.
    joint = log_filtered + logsumexp(onward_terms(lanes), axis=2)
    joint = jnp.where(chain.is_endpoint[None, :, None], -jnp.inf, joint)
    smoothed = jnp.exp(joint - finite(logsumexp(joint, axis=1))[:, None])
    return chain.as_shown(jnp.exp(log_filtered), smoothed)


class Filtered(NamedTuple):
    """State probabilities, and the log probability of all that they are conditioned on."""

    probs: ByStep
    log_condition: ByCell


@dataclass(frozen=True)
class Filter(Task):
    """State probabilities, and each row's log probability, given the earlier rows.

    The probabilities are also given the row itself, unless the task `predicts`. On an unfinished
    row they are of the state in which its step will end, unless they are wanted `as_shown`. They
    are of the model's states, unless they are wanted `of_chain`.
    """

    predicts: bool = False
    as_shown: bool = False
    of_chain: bool = False

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        filtered, evidence = self.run(model, group, tables, block)
        return filtered.probs, weighted(evidence, block.weight)

    def pooled(self, members: AbstractMembers, argument: None) -> ByRow:
        average, terms = members.filtered(
            lambda member: self.run(member.model, members.group, member.tables, member.block),
            lambda total, own, prior: total.adding(own.probs, prior + own.log_condition),
            lambda zeros: Average(zeros.probs, zeros.log_condition - jnp.inf),
        )
        return average.mean, terms

    def run(
        self, model: HMM, group: Group, tables: PyTree, block: Block
    ) -> tuple[Filtered, ByCell]:
        """Return the probabilities under a plain model, and the evidence without its weights."""
        chain = chain_of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded), hindsight=False)
        chain, lanes = chain.as_markov(lanes)
        forward = forward_lanes(chain, lanes)
        before, log_condition = running_sums(forward.log_evidence, block)
        if self.predicts:
            log_predicted = forward.log_predicted + chain.initial_terms()
            probs, log_condition = (
                jax.nn.softmax(log_predicted, 1),
                before + logsumexp(log_predicted, 1),
            )
        elif self.as_shown:
            probs = filtered_as_shown(chain, lanes, forward.log_filtered)
        else:
            probs = jnp.exp(forward.log_filtered)
        probs = probs if self.of_chain else chain.by_emission_state(probs, 1)
        return Filtered(probs, log_condition), with_flags(model, chain, lanes, forward).log_evidence


@dataclass(frozen=True)
class Smooth(Task):
    """State probabilities given all rows; `as_shown` and `of_chain` are as in `Filter`.

    Unless it `falls_back` to log space, they are NaN if the scaled recursion is not exact.
    """

    as_shown: bool = False
    of_chain: bool = False
    falls_back: bool = True

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        chain = chain_of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        probs, terms = chain.smoothed(lanes, self.falls_back)
        probs = chain.as_shown(probs) if self.as_shown else probs
        return probs if self.of_chain else chain.by_emission_state(probs, 1), terms

    def pooled(self, members: AbstractMembers, argument: None) -> ByRow:
        probs = members.averaged(lambda member: self.on_member(members, member, None)[0])
        return probs, members.log_terms()


@dataclass(frozen=True)
class Viterbi(Task):
    """The best path, and terms that sum to its log joint probability."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        chain = chain_of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        path, terms = chain.best_path(lanes)
        return chain.as_emission_states(chain.as_shown(path)), weighted(terms, block.weight)

    def pooled(self, members: AbstractMembers, argument: None) -> ByRow:
        """Return the path of the most probable pair of a member and a path."""

        def with_score(member: Member) -> tuple[Array, Array]:
            path, terms = self.on_member(members, unweighted(member), None)
            return path, member.log_weight + sum_by_sequence(terms, members.block, members.group)

        path, log_joint = members.chosen(with_score)
        return path, on_first_rows(log_joint, members.block)


@dataclass(frozen=True)
class MarginalViterbi(Viterbi):
    """The same path, with its probability summed over the members.

    That of a pair with one node would depend on how closely the nodes lie.
    """

    def pooled(self, members: AbstractMembers, argument: None) -> ByRow:
        path, _ = super().pooled(members, argument)

        def add(total: Array, member: Member) -> Array:
            block = unweighted(member).block
            log_density = log_densities(member.model, member.tables, block.encoded)
            is_on_path = np.arange(len(log_density))[:, None] == path.ravel()[None]
            if block.unfinished is not None:  # The best path sums over the ends of such a step.
                is_on_path |= block.unfinished.ravel()[None]
            chain = chain_of(member.model, members.group, block)
            terms = chain.best_path(chain.lanes(jnp.where(is_on_path, log_density, -jnp.inf)))[1]
            return log_add(total, member.log_weight + sum_by_sequence(terms, block, members.group))

        log_joint = members.fold(add, jnp.full(members.group.n_places, -jnp.inf))
        return path, on_first_rows(log_joint, members.block)


@dataclass(frozen=True)
class SamplePath(Task):
    """A path drawn from the joint posterior, by forward filtering and backward sampling."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: PRNGKeyArray
    ) -> ByRow:
        assert block.number is not None
        chain = chain_of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        path, terms = chain.sample_path(lanes, jax.random.fold_in(argument, block.number))
        return chain.as_emission_states(chain.as_shown(path)), terms

    def pooled(self, members: AbstractMembers, argument: PRNGKeyArray) -> ByRow:
        assert members.block.number is not None
        for_paths, for_members = jax.random.split(argument)
        path = members.drawn(
            lambda member: self.on_member(members, member, for_paths)[0],
            jax.random.fold_in(for_members, members.block.number),
        )
        return path, members.log_terms()


@dataclass(frozen=True)
class _BySequence(PooledTask):
    """Under a model with members, each sequence's log-likelihood as the term of its first row."""

    in_log_space: bool

    def pooled(self, members: AbstractMembers, argument: None) -> tuple[None, ByCell]:
        return None, replace(members, in_log_space=self.in_log_space).log_terms()


@dataclass(frozen=True)
class Emit(Task):
    """Log densities, which are -inf in the states that a row's flags or known state rule out."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> ByRow:
        log_density = log_densities(model, tables, block.encoded)
        if block.allowed is not None:
            log_density = jnp.where(block.allowed, log_density, -jnp.inf)
        return by_step(log_density, block), jnp.zeros_like(block.weight)

    def pooled(self, members: AbstractMembers, argument: None) -> ByRow:
        if not members.have_one_emission:
            raise ModelError(
                "log_emissions() needs one emission for all subjects, and under these latent "
                "classes or random effects they differ. For a class, pass one of `model.classes`."
            )
        return self.on_member(members, members.example(), None)


@dataclass(frozen=True)
class _ByCell(Task):
    """Another task's result and log terms, with one cell after another on their first axis.

    Unless the terms are wanted `by_row`, they are added up within each lane.
    """

    task: Task
    by_row: bool

    def precompute(self, model: HMM, group: Group, argument: PyTree) -> PyTree:
        return self.task.precompute(model, group, argument)

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: PyTree
    ) -> tuple[Array | None, Array]:
        return self._laid_out(block, *self.task.on_block(model, group, tables, block, argument))

    def pooled(self, members: AbstractMembers, argument: PyTree) -> tuple[Array | None, Array]:
        return self._laid_out(members.block, *self.task.pooled(members, argument))

    def _laid_out(self, block: Block, result: Array, terms: ByCell) -> tuple[Array | None, Array]:
        if self.by_row:
            return None, terms.ravel()
        # The block is in the cache now, so this is the time to transpose it.
        result = jnp.moveaxis(result, -1, 1).reshape(terms.size, *result.shape[1:-1])
        return result, jnp.where(block.is_present, terms, 0).sum(0)


def map_rows(
    task: Task, model: HMM, data: Prepared, key: PRNGKeyArray | None = None
) -> tuple[Array, Float[Array, " lanes"]]:
    """Return a task's result as [rows, ...] in the user's order, and sums of its log terms."""
    if isinstance(task, Smooth) and task.falls_back and data.likelihood.defers_fallback:
        result, log_terms = map_rows(replace(task, falls_back=False), model, data)
        if not any(np.isnan(np.asarray(each)).any() for each in (result, log_terms)):
            return result, log_terms
    shares, rows = _shares(_ByCell(task, by_row=False), model, data, key), data.rows
    result, log_terms = _joined(shares, rows.cells, rows.is_row)
    if rows.leading is not None:
        result = _on_leading_rows(task, model, result, rows.leading, key)
    return result, log_terms


@functools.partial(compiled, static_argnums=0)
def _on_leading_rows(
    task: Task, model: HMM, result: Array, leading: Leading, key: PRNGKeyArray | None
) -> Array:
    """Return `result`, whose leading rows hold those of the first scored rows, as it is shown.

    A leading row has no state of its own. It shows that of its subject's first scored row, given
    the rows that the task may see.
    """
    if isinstance(task, Filter | Smooth):
        rows = leading.is_leading if isinstance(task, Filter) else leading.is_alone
        shown = first_state(model, task.of_chain)
        return jnp.where(rows[..., None], jnp.broadcast_to(shown, result.shape), result)
    if isinstance(task, Viterbi | SamplePath):
        probs = first_state(model)
        state = probs.argmax()
        if key is not None:  # All of a subject's leading rows show one state.
            draws = jax.random.choice(key, len(probs), (result.size,), p=probs)
            state = draws[leading.subject]
        return jnp.where(leading.is_alone, state.astype(result.dtype), result)
    return jnp.where(leading.is_leading[..., None], 0, result) if isinstance(task, Emit) else result


def log_evidence(model: HMM, data: Prepared) -> Float[Array, "*rows"]:
    """Return each row's weighted log probability given the earlier ones, in the user's order."""
    return _terms_in_order(_shares(_ByCell(Filter(), True), model, data, None), data.rows)


def scored_terms(
    model: HMM, data: Prepared, by_row: bool = False, in_log_space: bool = False
) -> Float[Array, "*rows"]:
    """Return terms that add up to each subject's weighted log-likelihood, given any `given` rows.

    `by_row`, each is its own row's. Otherwise a model with members has a subject's whole on the
    first row, which costs far less, and which `in_log_space` can be differentiated in all inputs.
    """
    rows, objective = data.rows, data.likelihood
    if by_row or not model.has_members or (objective.given and rows.given_cells is None):
        terms = log_evidence(model, data)
        if rows.is_given is None:
            return terms
        return jnp.where(rows.is_given & jnp.isfinite(terms), 0, terms)  # An error must still show.
    task = _ByCell(_BySequence(in_log_space), by_row=True)
    terms = _terms_in_order(data.executor.stack(task, model, objective.groups), rows)
    if rows.is_given is None:
        return terms
    shares = data.executor.stack(task, model, objective.given)
    given = _terms_in_order(shares, rows._replace(cells=rows.given_cells))
    return terms - jnp.where(rows.is_given, finite(given), 0)


def _terms_in_order(shares: list[PyTree], rows: RowIndex) -> Float[Array, "*rows"]:
    terms = _in_table_order([terms for _, terms in shares], rows.cells, rows.is_row)
    return terms if rows.leading is None else jnp.where(rows.leading.is_leading, 0, terms)


def _shares(by_cell: _ByCell, model: HMM, data: Prepared, key: PRNGKeyArray | None) -> list[PyTree]:
    task, groups, executor = by_cell.task, data.likelihood.groups, data.executor
    if not isinstance(task, Emit):
        groups = with_ends(model, groups, executor, isinstance(task, Viterbi), key)
    return executor.stack(by_cell, model, groups, key)


@compiled
def _in_table_order(
    shares: list[Array], cells: Int[Array, "*rows"], is_row: Bool[Array, "*rows"] | None
) -> Array:
    by_cell = jnp.concatenate([lax.collapse(share, 0, 2) for share in shares])
    by_row = by_cell.at[cells].get(mode="clip", wrap_negative_indices=False)
    if is_row is None:
        return by_row
    is_row = jnp.expand_dims(is_row, range(2, by_row.ndim))
    return jnp.where(is_row, by_row, -1 if jnp.issubdtype(by_row.dtype, jnp.integer) else 0)


@compiled
def _joined(
    shares: list[tuple[Array, Array]],
    cells: Int[Array, "*rows"],
    is_row: Bool[Array, "*rows"] | None,
) -> tuple[Array, Array]:
    by_row = _in_table_order([result for result, _ in shares], cells, is_row)
    return by_row, jnp.concatenate([terms.ravel() for _, terms in shares])


def check_possible(model: HMM, data: Prepared, log_terms: Float[Array, "*rows"]) -> None:
    """Outside a trace, raise if some of `log_terms` is not finite, naming the row to blame."""
    if not isinstance(log_terms, Tracer) and not _is_finite(log_terms):
        if data.host is None and data.batch is not None:
            data = prepare(model, data.batch.to_panel(model))
        elif data.host is None:
            raise DataError(
                "Some row has probability 0. Pass the Panel for an error that names it."
            )
        elif data.is_minibatch:
            data = prepare(model, data.source.panel)
        if model.n_effects:
            _check_integrated(model, data)
        raise _impossible(model, data, np.asarray(log_evidence(model, data)))


def _check_integrated(model: HMM, data: Prepared) -> None:
    """Raise if the rows are possible for a typical subject, so that the quadrature is to blame."""
    panel, given = data.source.panel, given_effects(model)
    typical = prepare(given, panel.with_effects(np.zeros((panel.n_subjects, model.n_effects))))
    check_possible(given, typical, typical.likelihood.log_likelihood(given))
    terms = np.asarray(scored_terms(model, data))[panel.order]
    if np.isfinite(terms).all():
        terms = np.asarray(log_evidence(model, data))[panel.order]
    raise panel.error(
        np.flatnonzero(~np.isfinite(terms)),
        None,
        f"this subject's random effects cannot be integrated with {CAPACITY[model.n_effects]:,} "
        "nodes. Its rows pin them down very closely, or lie very far from the model. Use fewer "
        "effects"
        + Message(", as with random=shared()", "")
        + ", and centre the term of a random slope.",
    )


def _is_finite(values: Array) -> bool:
    # Results by row are reduced where they lie, so that they need not leave an accelerator.
    if not values.ndim:
        return math.isfinite(values)
    if tuning().has_cpu_forms:
        return bool(np.isfinite(np.asarray(values)).all())
    return bool(_all_finite(values))


_all_finite = compiled(lambda values: jnp.isfinite(values).all())


def _impossible(model: HMM, data: Prepared, terms: Float[np.ndarray, " rows"]) -> ValueError:
    """Return the error that names the first row of probability 0, and its likeliest column."""
    panel = data.source.panel
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        return ModelError("Some parameter of the model is not finite. Take smaller steps.")
    rows = np.flatnonzero(~np.isfinite(terms[panel.order]))
    if not rows.size and data.executor.spans_hosts:
        return DataError("A row on another process has probability 0. Its error names it.")
    if not rows.size:
        return DataError("The log-likelihood overflows. Rescale the columns, or the model.")
    # Within a subject, the first impossible row makes the later ones so.
    rows = rows[np.unique(panel.subject[rows], return_index=True)[1]]
    row = rows[np.argmin(panel.order[rows])]

    suspects, model = [], model.template
    _, indices = route(at_centre(model), panel, allowed_states(model, panel), np.array([[row]]))
    for factor, index in zip(at_centre(model).factors(), indices, strict=True):
        cells, shared = factor.encode(panel, index)
        cells = jax.tree.map(lambda array: jnp.asarray(array[0]), cells)
        log_density = factor.log_density(factor.precompute(jax.device_put(shared)), cells)
        if (index >= 0).any() and not np.isfinite(np.asarray(log_density)).all():
            suspects += factor.columns
    suspects += [e.column for e in model.endpoints if panel.flags(e.column)[row] == 1]
    return panel.error(
        rows,
        next(iter(suspects), panel.state_column),
        "this row has probability 0 under the model, given the subject's earlier rows"
        + (f" (see the columns {suspects})" if len(suspects) > 1 else "")
        + ". Correct the row, or replace the zeros in the model that rule it out.",
    )
