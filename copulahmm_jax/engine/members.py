"""Models in which a subject's likelihood is a weighted sum over *members*, each a plain HMM.

A member is a latent class, or a node of the quadrature over random effects. There may be very many,
so every reduction over them is kept in the carry of a loop. Results by *place* have an entry for
each sequence of a block, and a last one for the padding.
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from copulahmm_jax.engine.blocks import Block, Group, density_tables, log_densities
from copulahmm_jax.engine.semi_markov import chain_of
from copulahmm_jax.inference.log_space import finite
from copulahmm_jax.inference.smoothing import weighted
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.logspace import logsumexp

ByPlace = Float[Array, " places"]
ByCell = Float[Array, "steps lanes"]
Carry = TypeVar("Carry")
# A task's `precompute`, as a function of a plain model and the task's argument for it.
Precompute = Callable[[HMM, PyTree], PyTree]


class Member(NamedTuple):
    """A plain model, the task's tables for it, and the block that it reads."""

    model: HMM
    tables: PyTree
    block: Block
    # The log prior weight: by place in `fold`, and by cell in `fold_by_row`.
    log_weight: ByPlace | ByCell
    # Its place among the members.
    number: Int[Array, ""]
    # The log of its share of each sequence's likelihood; None in `fold_by_row`.
    log_posterior: ByPlace | None = None


class Tables(NamedTuple):
    """What the blocks of a group share: the tables of the log densities, and those of the task."""

    densities: PyTree
    task: PyTree


def sum_by_sequence(terms: ByCell, block: Block, group: Group) -> ByPlace:
    """Return the sum of each sequence's terms. The padding's is 0."""
    assert block.sequence is not None
    terms = jnp.where(block.is_present, terms, 0)
    return jax.ops.segment_sum(terms.ravel(), block.sequence.ravel(), group.n_places)


def spread(by_place: Shaped[Array, "*rest places"], block: Block) -> Shaped[Array, "*rest _ _"]:
    """Return in each cell the value of its sequence."""
    return by_place.at[..., block.sequence].get(mode="clip", wrap_negative_indices=False)


def first_cells(block: Block, group: Group) -> Int[Array, " places"]:
    """Return the flat position of each sequence's first cell, and 0 for a place without one."""
    cells = jnp.arange(block.weight.size).reshape(block.weight.shape)
    return sum_by_sequence(jnp.where(block.first, cells, 0), block, group)


def on_first_rows(by_place: ByPlace, block: Block) -> ByCell:
    """Return terms by cell that add up to each sequence's value times its weight."""
    is_first = block.first & block.is_present
    return weighted(jnp.where(is_first, spread(by_place, block), 0), block.weight)


def running_sums(terms: ByCell, block: Block) -> tuple[ByCell, ByCell]:
    """Return the sums of each sequence's terms before each row, and up to and with it."""

    def step(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        term, is_first = row
        before = jnp.where(is_first, 0, total)
        return before + term, before

    terms = jnp.where(block.is_present, terms, 0)
    before = lax.scan(step, jnp.zeros_like(terms[0]), (terms, block.first))[1]
    return before, before + terms


def sequence_likelihood(
    model: HMM, group: Group, tables: PyTree, block: Block, in_log_space: bool = False
) -> ByPlace:
    """Return each sequence's log-likelihood under a plain model, without its weight.

    `tables` are the model's `density_tables`. `in_log_space`, the result can be differentiated in
    reverse mode, and in all its inputs.
    """
    chain = chain_of(model, group, block)
    lanes = chain.lanes(log_densities(model, tables, block.encoded))
    return sum_by_sequence(chain.evidence(lanes, in_log_space), block, group)


def log_add(a: Array, b: Array) -> Array:
    """Return log(eᵃ + eᵇ), with derivatives of 0 where both are -inf."""
    return logsumexp(jnp.stack(jnp.broadcast_arrays(a, b)), 0)


def log_ratio(log_part: Array, log_whole: Array) -> Array:
    """Return the log of a share, which is -inf if the whole is."""
    return log_part - finite(log_whole)


class Average(NamedTuple):
    """A running weighted mean of values by cell, and the log of its total weight."""

    mean: Float[Array, "steps *rest lanes"]
    log_total: ByCell

    def adding(self, values: Float[Array, "steps *rest lanes"], log_weight: ByCell) -> "Average":
        """Return the mean with these values too. Those of weight 0 may be NaN."""
        log_total = log_add(self.log_total, log_weight)
        old, new = (
            _like(jnp.exp(log_ratio(part, log_total)), values)
            for part in (self.log_total, log_weight)
        )
        return Average(old * self.mean + new * jnp.where(new == 0, 0, values), log_total)


def unweighted(member: Member) -> Member:
    """Return the member on its block with a weight of 1 on every row."""
    block = member.block
    ones = block.is_present.astype(block.weight.dtype)
    return member._replace(block=block._replace(weight=ones, is_row=block.is_present))


def _like(by_cell: Array, values: Array) -> Array:
    return jnp.expand_dims(by_cell, range(1, values.ndim - 1))


def _nothing(block: Block) -> ByCell:
    return jnp.full(block.weight.shape, -jnp.inf)


def _only_where(is_kept: Bool[Array, "steps lanes"], block: Block) -> Block:
    """Return the block in which the other rows are padding, and so cannot be impossible."""
    return block._replace(
        weight=jnp.where(is_kept, block.weight, 0), is_row=block.is_present & is_kept
    )


@dataclass(frozen=True, eq=False)
class AbstractMembers(abc.ABC):
    """The members of a model on one block, and the ways in which tasks pool their results.

    A kind of member provides `log_likelihood`, `fold` and `example`.
    """

    model: HMM
    group: Group
    tables: Tables
    block: Block
    # As in `sequence_likelihood`.
    in_log_space: bool = False

    @classmethod
    def precompute(cls, model: HMM, group: Group, of_task: Precompute, argument: PyTree) -> Tables:
        """Return the `tables`. By default all members have the model's parameters."""
        return Tables(density_tables(model, group), of_task(model, argument))

    @functools.cached_property
    @abc.abstractmethod
    def log_likelihood(self) -> ByPlace:
        """Each sequence's log-likelihood, summed over the members and without its weight."""

    @abc.abstractmethod
    def fold(self, step: Callable[[Carry, Member], Carry], start: Carry) -> Carry:
        """Return the carry after `step` has run on every member, with its log posterior."""

    @abc.abstractmethod
    def example(self) -> Member:
        """Return something with the shapes of a member of `fold`, whose weights are not read."""

    @property
    @abc.abstractmethod
    def have_one_emission(self) -> bool:
        """Whether all members have the log densities of the `example`."""

    @abc.abstractmethod
    def fold_by_row(self, step: Callable[[Carry, Member], Carry], start: Carry) -> Carry:
        """Return `fold` for results that may use earlier rows only, with log weights by cell.

        A weight is -inf where the member does not count for that row.
        """

    def as_total(self, statistics: PyTree, member: Member) -> PyTree:
        """Return what a member's E-step statistics add to those of the model."""
        return statistics

    def _by_row(self, member: Member) -> Member:
        log_weight = spread(member.log_weight, self.block)
        return member._replace(log_weight=log_weight, log_posterior=None)

    def _traced(
        self, function: Callable[[Member], PyTree], by_row: bool = False
    ) -> tuple[Callable[[Member], PyTree], PyTree]:
        """Return a function of a member that is traced only once, and zeros like its result."""
        function, example = eqx.filter_jit(function), self.example()
        shapes = eqx.filter_eval_shape(function, self._by_row(example) if by_row else example)
        return function, jax.tree.map(jnp.zeros_like, shapes)

    def log_terms(self) -> ByCell:
        """Return weighted terms by cell that add up to each sequence's log-likelihood."""
        return on_first_rows(self.log_likelihood, self.block)

    def posterior_of(self, member: Member) -> ByCell:
        """Return in each cell the member's probability, given all rows of the sequence."""
        assert member.log_posterior is not None
        return spread(jnp.exp(member.log_posterior), self.block)

    def summed(self, statistics_of: Callable[[Member], PyTree]) -> PyTree:
        """Return the sum of statistics, in which each row's weight is times the posterior."""

        def share(member: Member) -> PyTree:
            posterior = self.posterior_of(member)
            block = _only_where(posterior > 0, member.block)
            block = block._replace(weight=block.weight * posterior)
            return self.as_total(statistics_of(member._replace(block=block)), member)

        traced, zeros = self._traced(share)
        return self.fold(lambda total, member: jax.tree.map(jnp.add, total, traced(member)), zeros)

    def averaged(self, values_of: Callable[[Member], Array]) -> Float[Array, "steps *rest lanes"]:
        """Return the mean of results by cell, under the posterior given all rows."""

        def share(member: Member) -> Array:
            posterior = self.posterior_of(member)
            values = values_of(member._replace(block=_only_where(posterior > 0, member.block)))
            return _like(posterior, values) * jnp.where(_like(posterior, values) > 0, values, 0)

        traced, zeros = self._traced(share)
        return self.fold(lambda total, member: total + traced(member), zeros)

    def chosen(
        self, result_of: Callable[[Member], tuple[Array, ByPlace]]
    ) -> tuple[Shaped[Array, "steps *rest lanes"], ByPlace]:
        """Return for each sequence the result of the member with the best score, and that score."""
        result_of, (zeros, scores) = self._traced(result_of)

        def step(best: tuple[Array, ByPlace], member: Member) -> tuple[Array, ByPlace]:
            result, score = result_of(member)
            is_better = _like(spread(score > best[1], self.block), result)
            return jnp.where(is_better, result, best[0]), jnp.maximum(score, best[1])

        return self.fold(step, (zeros, scores - jnp.inf))

    def drawn(
        self, result_of: Callable[[Member], Array], key: PRNGKeyArray
    ) -> Shaped[Array, "steps *rest lanes"]:
        """Return for each sequence the result of a member drawn from its posterior."""

        def with_score(member: Member) -> tuple[Array, ByPlace]:
            assert member.log_posterior is not None
            noise = jax.random.gumbel(
                jax.random.fold_in(key, member.number), (self.group.n_places,)
            )
            return result_of(member), member.log_posterior + noise

        return self.chosen(with_score)[0]

    def filtered(
        self,
        result_of: Callable[[Member], tuple[PyTree, ByCell]],
        add: Callable[[PyTree, PyTree, ByCell], PyTree],
        start: Callable[[PyTree], PyTree],
    ) -> tuple[PyTree, ByCell]:
        """Return results that use no later row, and each row's weighted log evidence.

        Args:
            result_of: Gives a member's result, and its rows' log evidence without their weights.
            add: Adds a result to the total, given the member's log prior weight by cell.
            start: Gives the empty total, from zeros like a result.
        """
        result_of, (zeros, _) = self._traced(result_of, by_row=True)

        def step(carry: PyTree, member: Member) -> PyTree:
            (total, *joint), (result, evidence) = carry, result_of(member)
            sums = running_sums(evidence, self.block)
            joint = [log_add(a, member.log_weight + b) for a, b in zip(joint, sums, strict=True)]
            return add(total, result, member.log_weight), *joint

        nothing = _nothing(self.block)
        total, before, after = self.fold_by_row(step, (start(zeros), nothing, nothing))
        evidence = jnp.where(self.block.is_present, log_ratio(after, before), 0)
        return total, weighted(evidence, self.block.weight)
