"""The E-step and the log-likelihood of one block, as tasks for an executor."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.emissions.factor import AbstractFactor, Collector
from copulahmm_jax.engine.blocks import Block, Group, combine, distribute, items_of, log_densities
from copulahmm_jax.engine.executor import Executor, Task
from copulahmm_jax.engine.members import AbstractMembers
from copulahmm_jax.engine.semi_markov import chain_of
from copulahmm_jax.errors import ModelError
from copulahmm_jax.inference import in_time
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.sums import row_totals

# Given a factor, what its blocks share and the same factor of another model, what to sum for it.
Collect = Callable[[AbstractFactor, PyTree, AbstractFactor | None], Collector]


class Statistics(NamedTuple):
    """Expected sufficient statistics. They are sums over subjects, so they add over any split.

    `initial`, `transitions` and `emission`, which has an entry for each factor, cover all rows.
    `given` is the same for the rows that are conditioned on, by themselves, whose log-likelihood
    has been taken off.
    """

    log_likelihood: Scalar
    visits: Float[Array, " states"]
    initial: PyTree
    transitions: PyTree
    emission: list[PyTree]
    given: "Statistics | None" = None

    @property
    def terms(self) -> list[PyTree]:
        """The statistics of each of `model.terms()`."""
        return [*items_of(self.initial), *items_of(self.transitions), *self.emission]


class Options(NamedTuple):
    """The arrays that an E-step takes besides the model and the data."""

    temperature: Scalar | None = None
    # The model whose factors `Collect` is also given.
    other: HMM | None = None


def sufficient(factor: AbstractFactor, shared: PyTree, other: AbstractFactor | None) -> Collector:
    """Collect what the factor's M-step needs."""
    return factor


def gradients(factor: AbstractFactor, shared: PyTree, other: AbstractFactor | None) -> Collector:
    """Collect the gradient alone."""
    return factor.gradient_collector(shared)


@dataclass(frozen=True)
class EStep(Task):
    """Forward-backward, and the statistics. With `hard`, they are those of the Viterbi paths.

    Unless it `falls_back` to log space, the visits are NaN if the scaled recursion is not exact.
    """

    collect: Collect = sufficient
    hard: bool = False
    falls_back: bool = True

    def precompute(
        self, model: HMM, group: Group, argument: Options
    ) -> list[tuple[Collector, PyTree]]:
        factors, tables = model.factors(), []
        others = [None] * len(factors) if argument.other is None else argument.other.factors()
        for factor, shared, other in zip(factors, group.shared, others, strict=True):
            collector = self.collect(factor, shared, other)
            tables.append((collector, collector.precompute_forward(shared)))
        return tables

    def on_block(
        self,
        model: HMM,
        group: Group,
        tables: list[tuple[Collector, PyTree]],
        block: Block,
        argument: Options,
    ) -> Statistics:
        log_probs, saved = [], []
        for (collector, table), cells in zip(tables, block.encoded.cells, strict=True):
            log_prob, for_statistics = collector.forward(table, cells)
            log_probs.append(log_prob)
            saved.append(for_statistics)
        log_density, routes = combine(model, block.encoded, log_probs)

        chain = chain_of(model, group, block, argument.temperature)
        posterior = chain.smooth(chain.lanes(log_density), self.hard, self.falls_back)

        weights = chain.by_emission_state(posterior.weighted, 0)
        by_factor = zip(
            tables, saved, distribute(model, block.encoded, routes, weights), strict=True
        )
        emission = [collector.statistics(kept, share) for (collector, _), kept, share in by_factor]
        initial, transitions = chain.statistics(model, posterior)
        total, visits = posterior.log_likelihood, row_totals(weights)
        visits = visits if self.falls_back else jnp.where(jnp.isnan(total), jnp.nan, visits)
        return Statistics(total, visits, initial, transitions, emission)

    def pooled(self, members: AbstractMembers, argument: Options) -> Statistics:
        if self.hard or argument.temperature is not None:
            raise ModelError(
                "ViterbiEM and a temperature do not go with latent classes or random effects. Use "
                "the default solver, or EM()."
            )
        total = members.summed(lambda member: self.on_member(members, member, Options()))
        return total._replace(log_likelihood=members.log_terms().sum())


@dataclass(frozen=True)
class Likelihood(Task):
    """The log-likelihood alone. `in_log_space`, it can be differentiated in all its inputs."""

    in_log_space: bool = False

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: Options
    ) -> Scalar:
        chain = chain_of(model, group, block)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        return chain.likelihood(lanes, self.in_log_space)

    def pooled(self, members: AbstractMembers, argument: Options) -> Scalar:
        return replace(members, in_log_space=self.in_log_space).log_terms().sum()


@dataclass(frozen=True)
class Transfer(Task):
    """The transfer matrix of each piece of a cut sequence, and whether the piece is a first one."""

    best: bool

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: Scalar | None
    ) -> tuple[in_time.Transfers, Bool[Array, " lanes"]]:
        chain = chain_of(model, group, block, argument)
        lanes = chain.lanes(log_densities(model, tables, block.encoded))
        if self.best:
            return in_time.best_transfers(lanes), block.first[0]
        if argument is not None and chain.matrices is not None:
            return in_time.transfers_in_log_space(lanes), block.first[0]
        return in_time.transfers(lanes, chain.matrices), block.first[0]


def with_ends(
    model: HMM,
    groups: list[Group],
    executor: Executor,
    best: bool = False,
    key: PRNGKeyArray | None = None,
    temperature: Scalar | None = None,
) -> list[Group]:
    """Return the groups with the messages that let each piece of a cut sequence stand alone.

    They are for posteriors, for the `best` path, or for a path that `key` draws.
    """

    def with_messages(group: Group, number: int) -> Group:
        transfers = executor.stack(Transfer(best), model, [group], temperature)
        ends = _join(transfers, key, number, best)
        return replace(group, blocks=group.blocks._replace(ends=ends))

    return [with_messages(group, n) if group.is_cut else group for n, group in enumerate(groups)]


@functools.partial(compiled, static_argnames="best")
def _join(shares: list[PyTree], key: PRNGKeyArray | None, number: int, best: bool) -> Array:
    """Return `Block.ends`, given the results of `Transfer` for one group."""

    def by_piece(*results: Array) -> Array:
        return jnp.concatenate(
            [jnp.moveaxis(r, -1, 1).reshape(-1, *r.shape[1:-1]) for r in results]
        )

    pieces, starts = jax.tree.map(by_piece, *shares)
    # The blocks' own streams count up from 0, so the groups' count down.
    key = None if key is None else jax.random.fold_in(key, ~jnp.uint32(number))
    is_path = best or key is not None
    ends = (
        in_time.path_boundaries(pieces, starts, key)
        if is_path
        else in_time.boundary_messages(pieces, starts)
    )
    return jnp.moveaxis(ends.reshape(-1, shares[0][1].shape[-1], *ends.shape[1:]), 1, -1)
