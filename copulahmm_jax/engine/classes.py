"""Latent classes as members: one loop over the classes' parameters, on the same block."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from copulahmm_jax.engine.blocks import Group, Several, density_tables
from copulahmm_jax.engine.members import (
    AbstractMembers,
    ByPlace,
    Carry,
    Member,
    Precompute,
    Tables,
    first_cells,
    log_ratio,
    sequence_likelihood,
    sum_by_sequence,
)
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.logspace import logsumexp

ByClass = Float[Array, "classes places"]


def _taken(stack: PyTree, number: Int[Array, ""]) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[number] if eqx.is_array(leaf) else leaf, stack)


@dataclass(frozen=True, eq=False)
class ClassMembers(AbstractMembers):
    """The classes of a `LatentClasses`. Where the emission varies, the tables are stacked."""

    model: LatentClasses

    @classmethod
    def precompute(cls, model: HMM, group: Group, of_task: Precompute, argument: PyTree) -> Tables:
        assert isinstance(model, LatentClasses)

        def is_whole(node: object) -> bool:
            return isinstance(node, LatentClasses)

        # The argument may hold other models with classes.
        others, rest = eqx.partition(argument, is_whole, is_leaf=is_whole)

        def tables(one: HMM, others: PyTree) -> Tables:
            own = eqx.combine(others, rest, is_leaf=lambda node: isinstance(node, HMM))
            return Tables(density_tables(one, group), of_task(one, own))

        if not model.has_own_emissions:
            return tables(*jax.tree.map(lambda x: x.template, (model, others), is_leaf=is_whole))
        stacks = jax.tree.map(lambda x: x.stacked(), (model, others), is_leaf=is_whole)
        return eqx.filter_vmap(tables, axis_size=model.n_classes)(*stacks)

    @functools.cached_property
    def _varying(self) -> dict[str, PyTree]:
        """The parts that differ by class, each as one stack."""
        stack = self.model.stacked()
        return {name: vars(stack)[name] for name in self.model.varying}

    def _class(self, number: Int[Array, ""]) -> tuple[HMM, Tables]:
        model = self.model.template.replace(**_taken(self._varying, number))
        return model, _taken(self.tables, number) if self.model.has_own_emissions else self.tables

    @functools.cached_property
    def _membership(self) -> tuple[ByClass, PyTree]:
        """The log probability of each class, and what its statistics need."""
        cells = first_cells(self.block, self.group)
        read = jax.tree.map(lambda terms: terms[:, cells], self.block.membership)
        log_probs, saved = self.model.membership.term().forward(read, None)
        shape = self.model.n_classes, self.group.n_places
        return jnp.broadcast_to(log_probs.reshape(shape[0], -1), shape), saved

    @functools.cached_property
    def _log_joint(self) -> ByClass:
        def of_class(number: Int[Array, ""]) -> ByPlace:
            model, tables = self._class(number)
            return sequence_likelihood(
                model, self.group, tables.densities, self.block, self.in_log_space
            )

        _ = self._varying  # What is cached must not be traced within the loop.
        return self.log_prior + lax.map(of_class, jnp.arange(self.model.n_classes))

    @functools.cached_property
    def log_likelihood(self) -> ByPlace:
        return logsumexp(self._log_joint, 0)

    @property
    def log_prior(self) -> ByClass:
        """The log probability of each class, given the covariates."""
        return self._membership[0]

    @property
    def log_posterior(self) -> ByClass:
        """The log probability of each class, given all rows of the sequence."""
        return log_ratio(self._log_joint, self.log_likelihood[None])

    def _member(self, number: Int[Array, ""], log_posterior: ByPlace) -> Member:
        model, tables = self._class(number)
        log_weight = self.log_prior[number]
        return Member(model, tables.task, self.block, log_weight, number, log_posterior)

    @property
    def have_one_emission(self) -> bool:
        return not self.model.has_own_emissions

    def example(self) -> Member:
        return self._member(jnp.arange(1)[0], self.log_prior[0])

    def _scan(self, step: Callable[[Carry, Member], Carry], start: Carry, logs: ByClass) -> Carry:
        def advance(carry: Carry, inputs: tuple[Array, ByPlace]) -> tuple[Carry, None]:
            return step(carry, self._member(*inputs)), None

        _ = self._varying
        return lax.scan(advance, start, (jnp.arange(self.model.n_classes), logs))[0]

    def fold(self, step: Callable[[Carry, Member], Carry], start: Carry) -> Carry:
        return self._scan(step, start, self.log_posterior)

    def fold_by_row(self, step: Callable[[Carry, Member], Carry], start: Carry) -> Carry:
        def by_row(carry: Carry, member: Member) -> Carry:
            return step(carry, self._by_row(member))

        return self._scan(by_row, start, self.log_prior)

    def as_total(self, statistics: PyTree, member: Member) -> PyTree:
        assert member.log_posterior is not None
        model, block = self.model, self.block
        is_own = jnp.arange(model.n_classes) == member.number

        def by_class(name: str, sums: PyTree) -> list[PyTree]:
            if name not in model.varying:
                return [sums]
            return [jax.tree.map(lambda x, own=own: jnp.where(own, x, 0), sums) for own in is_own]

        subjects = sum_by_sequence(block.weight * block.first, block, self.group)
        subjects = (subjects * jnp.exp(member.log_posterior))[None]
        counts = jnp.where(is_own[:, None], subjects, 0)
        membership = model.membership.term().statistics(self._membership[1], counts, subjects)
        n_hidden = len(model.template.emission.factors())
        hidden = by_class("emission", statistics.emission[:n_hidden])
        return statistics._replace(
            initial=Several([membership, *by_class("initial", statistics.initial)]),
            transitions=Several(by_class("transitions", statistics.transitions)),
            emission=[sums for some in (*hidden, statistics.emission[n_hidden:]) for sums in some],
        )
