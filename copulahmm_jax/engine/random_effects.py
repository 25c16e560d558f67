"""Random effects as members: the model at each node of a subject's lattice."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PyTree

from copulahmm_jax.engine.blocks import Block, Group, log_densities
from copulahmm_jax.engine.members import (
    AbstractMembers,
    ByPlace,
    Carry,
    Member,
    log_add,
    log_ratio,
    running_sums,
    sequence_likelihood,
    spread,
    sum_by_sequence,
)
from copulahmm_jax.engine.semi_markov import chain_of
from copulahmm_jax.engine.sharpness import row_curvatures
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.random_effects import first_effects
from copulahmm_jax.numerics.lattice import (
    CAPACITY,
    Count,
    Integrand,
    Lattice,
    Nodes,
    Values,
    integrate,
    log_normal,
    refine,
)
from copulahmm_jax.numerics.loops import fold_up_to
from copulahmm_jax.numerics.sums import largest_of_batch
from copulahmm_jax.parameters.regression import (
    AwaitingEffects,
    has_random_effects,
    is_awaiting,
    regressions_of,
)


def with_effects(model: HMM, block: Block, z: Nodes) -> Block:
    """Return the block in which every regression's terms are followed by its subjects' z."""
    pairs = zip(regressions_of(model), first_effects(model), strict=True)
    own = iter([z[first : first + r.n_effects] for r, first in pairs if r.n_effects])

    def filled(node: PyTree) -> PyTree:
        if not isinstance(node, AwaitingEffects):
            return node
        assert block.sequence is not None
        cells, copies = block.sequence.ravel(), node.terms.shape[-1] // block.sequence.size
        places = jnp.tile(cells, copies) if node.subjects is None else node.subjects
        by_row = next(own).at[:, places].get(mode="clip", wrap_negative_indices=False)
        # Loops over rows that have a gather fused into them are not vectorised.
        return lax.optimization_barrier(jnp.concatenate([node.terms, by_row]))

    parts = block.initial, block.transitions, block.encoded
    initial, transitions, encoded = jax.tree.map(filled, parts, is_leaf=is_awaiting)
    return block._replace(initial=initial, transitions=transitions, encoded=encoded)


@jax.custom_jvp
def _known(values: ByPlace, model: HMM, group: Group, tables: PyTree, block: Block) -> ByPlace:
    """Return `values`, which differ from `sequence_likelihood` by a constant, with its slope."""
    return values


@_known.defjvp
def _(primals: PyTree, tangents: PyTree) -> tuple[ByPlace, ByPlace]:
    in_log_space = functools.partial(sequence_likelihood, in_log_space=True)
    slope = jax.jvp(in_log_space, primals[1:], tangents[1:])[1]
    return _known(*primals), jnp.where(primals[0] > -jnp.inf, slope, 0)


@dataclass(frozen=True, eq=False)
class EffectMembers(AbstractMembers):
    """The members of a model with random effects, which differ in the block's hidden covariates."""

    # Nodes are at least as close as a mode of this curvature needs.
    least_curvature: float = 0.0

    @property
    def have_one_emission(self) -> bool:
        return not has_random_effects(self.model.factors())

    @functools.cached_property
    def _constant(self) -> tuple[HMM, Group, PyTree, Block]:
        """The inputs of the search for nodes, which have no derivative."""
        group = replace(self.group, blocks=None)
        return lax.stop_gradient((self.model, group, self.tables.densities, self.block))

    @functools.cached_property
    def lattice(self) -> Lattice:
        """The nodes at which each sequence's whole likelihood is integrated."""
        return integrate(self.integrand)

    @functools.cached_property
    def integrand(self) -> Integrand:
        model, group, tables, block = self._constant

        def log_values(z: Nodes) -> Values:
            return sequence_likelihood(model, group, tables, with_effects(model, block, z))[None]

        by_row = row_curvatures(model, group, tables, block)
        sharpest = jax.vmap(jax.vmap(lambda rows: sum_by_sequence(rows, block, group)))(by_row)
        is_subject = sum_by_sequence(jnp.ones_like(block.weight), block, group)[None] > 0
        sharpest = sharpest.max(1, initial=self.least_curvature)[:, None]
        return Integrand(log_values, group.n_places, is_subject, sharpest)

    def _member(self, slot: Count) -> tuple[Member, ByPlace]:
        """Return the member in a slot, and the log of its term in each sequence's likelihood."""
        lattice = self.lattice
        z, (values,) = lattice.at(slot, self.integrand)
        block, is_node = with_effects(self.model, self.block, z), values > -jnp.inf
        log_weight = jnp.where(is_node, log_normal(z) + lattice.log_volume, -jnp.inf)
        term = jnp.where(lattice.has_failed, -jnp.inf, values + lattice.log_volume)
        term = _known(
            term, self.model, replace(self.group, blocks=None), self.tables.densities, block
        )
        return Member(self.model, self.tables.task, block, log_weight, slot), term

    def _over_slots(self, step: Callable[[Carry, Count], Carry], start: Carry) -> Carry:
        return fold_up_to(step, start, self.lattice.size, CAPACITY[self.model.n_effects])

    @functools.cached_property
    def log_likelihood(self) -> ByPlace:
        nothing = jnp.full(self.group.n_places, -jnp.inf)
        return self._over_slots(lambda total, slot: log_add(total, self._member(slot)[1]), nothing)

    def fold(self, step: Callable[[Carry, Member], Carry], start: Carry) -> Carry:
        total = self.log_likelihood

        def on_slot(carry: Carry, slot: Count) -> Carry:
            member, term = self._member(slot)
            return step(carry, member._replace(log_posterior=log_ratio(term, total)))

        return self._over_slots(on_slot, start)

    def example(self) -> Member:
        zeros = jnp.zeros(self.group.n_places)
        block = with_effects(self.model, self.block, jnp.stack([zeros] * self.model.n_effects))
        return Member(self.model, self.tables.task, block, zeros, jnp.zeros((), np.int32), zeros)

    def fold_by_row(self, step: Callable[[Carry, Member], Carry], start: Carry) -> Carry:
        """Give each row the nodes that suit the sequence up to it, both without it and with it."""
        model, group, tables, block = self._constant
        assert block.sequence is not None

        def log_values(z: Nodes) -> Values:
            own = with_effects(model, block, z)
            chain = chain_of(model, group, own)
            lanes = chain.lanes(log_densities(model, tables, own.encoded))
            return jnp.stack(running_sums(chain.evidence(lanes), block)).reshape(2, -1)

        def use(carry: Carry, lattice: Lattice, is_due: Bool[Array, " cells"]) -> Carry:
            def on_slot(slot: Count, carry: Carry) -> Carry:
                z, values = lattice.at(slot, integrand)
                is_node = (is_due & (values > -jnp.inf).any(0)).reshape(block.weight.shape)
                log_weight = spread(log_normal(z) + lattice.log_volume, block)
                log_weight = jnp.where(is_node, log_weight, -jnp.inf)
                own = with_effects(self.model, self.block, z)
                return step(carry, Member(self.model, self.tables.task, own, log_weight, slot))

            size = largest_of_batch(lattice.size * is_due.any())
            return lax.fori_loop(np.int32(0), size, on_slot, carry)

        by_row = row_curvatures(model, group, tables, block)
        so_far = jax.vmap(jax.vmap(lambda rows: running_sums(rows, block)[1]))(by_row)
        sharpest = so_far.max(1).reshape(model.n_effects, 1, -1)
        is_row, owners = jnp.stack([block.is_present.ravel()] * 2), block.sequence.ravel()
        integrand = Integrand(log_values, group.n_places, is_row, sharpest, owners)
        return refine(integrand, use, start)[1]
