"""Data as the engine reads them: arrays, in blocks of sequences that lie end to end in lanes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, PyTree

from copulahmm_jax.chains.changing import Gaps
from copulahmm_jax.chains.course import LEFT_OUT
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.packing import round_up
from copulahmm_jax.emissions.base import OnRows, combine_each, distribute_each
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.advancing import within_gaps
from copulahmm_jax.model.hmm import HMM, on_template
from copulahmm_jax.parameters.regression import regressions_of


class Encoded(NamedTuple):
    """By block: the routing of each emission, and the cells of each factor."""

    routings: list[PyTree]
    cells: list[PyTree]


class Several(NamedTuple):
    """What several terms of EM's objective have, where a plain model has one such term."""

    items: list[PyTree]


def items_of(node: PyTree) -> list[PyTree]:
    """Return the items of `Several`, or else the node alone."""
    return node.items if isinstance(node, Several) else [node]


class Block(NamedTuple):
    """Sequences end to end in lanes. `rows` is steps times lanes; padding has weight 0."""

    # Kept flat, since a loop over rows that reads steps and lanes divides for each index.
    starts: Bool[Array, "*blocks rows"]
    weight: Float[Array, "*blocks steps lanes"]
    encoded: Encoded
    # What the initial distribution and the transitions read: covariates and times.
    initial: PyTree = None
    transitions: PyTree = None
    # These four are the fields of `StateMasks`.
    allowed: Bool[Array, "*blocks states rows"] | None = None
    exits: Int[Array, "*blocks steps lanes"] | None = None
    records: Bool[Array, "*blocks steps 2 lanes"] | None = None
    unfinished: Bool[Array, "*blocks steps lanes"] | None = None
    # Where a row may have weight 0 and be no padding, the cells that hold a row.
    is_row: Bool[Array, "*blocks steps lanes"] | None = None
    # For pieces of long sequences, the log messages that enter from before and from after.
    ends: Float[Array, "*blocks 2 states lanes"] | None = None
    # The block's place among all, which the executor fills in.
    number: Int[Array, ""] | None = None
    # For a model with members, the place of each cell's sequence. Padding has the last.
    sequence: Int[Array, "*blocks steps lanes"] | None = None
    # The covariates of latent classes, which are read on first rows.
    membership: PyTree = None

    @property
    def first(self) -> Bool[Array, "*blocks steps lanes"]:
        return self.starts.reshape(self.weight.shape)

    @property
    def is_present(self) -> Bool[Array, "*blocks steps lanes"]:
        """The cells that are no padding."""
        return self.weight > 0 if self.is_row is None else self.is_row


@register_dataclass
@dataclass(frozen=True, eq=False)
class Group:
    """Blocks of one shape, and what they share."""

    blocks: Block
    # For each factor, what its `encode` gave for all blocks, such as a column's distinct values.
    shared: list[PyTree]
    leaving: Bool[Array, "kinds states"] | None
    signature: Hashable = field(metadata={"static": True})
    designs: tuple[Design, ...] = field(metadata={"static": True})
    is_cut: bool = field(default=False, metadata={"static": True})
    # Which states the chain may enter; None for all. See `Objective.with_open_states`.
    is_open: Bool[Array, " states"] | None = None
    # The column of times, if it advances within gaps.
    time_column: str | None = field(default=None, metadata={"static": True})
    # For a chain that counts the rows of a stay, at least the length of the longest sequence.
    n_ages: int | None = field(default=None, metadata={"static": True})
    # The number of places in `Block.sequence`, with that of the padding.
    n_places: int = field(default=0, metadata={"static": True})

    def timed_by(self, model: HMM, column: str | None) -> "Group":
        """Return the group with the name of its column of times, if that bears on the rates."""
        matters = within_gaps(model, column) != within_gaps(model, None)
        return replace(self, time_column=column) if matters else self

    def has_paces_of(self, model: HMM) -> bool:
        """Return whether the same covariates advance within these gaps as the model says."""
        gaps, model = self.blocks.transitions, model.template
        paces = dict(gaps.course.paces) if isinstance(gaps, Gaps) else {}
        return model.transitions.paces == LEFT_OUT or paces == within_gaps(model, self.time_column)

    def check_suits(self, model: HMM) -> None:
        """Raise if these blocks were encoded for a model of another structure."""
        designs = zip(regressions_of(model), self.designs, strict=False)
        has_designs = all(r.design == design or r.suits(design) for r, design in designs)
        if self.signature != signature(model) or not (has_designs and self.has_paces_of(model)):
            raise ModelError(
                "These data were prepared for a model with other columns, parts, covariates or "
                "states. Call prepare() with this model."
            )


def combine(model: HMM, encoded: Encoded, log_probs: Sequence[OnRows]) -> tuple[OnRows, PyTree]:
    """Return every state's log density, given each factor's, and what `distribute` needs.

    An endpoint without an emission has a log density of 0.
    """
    (hidden, *scored), saved = combine_each(model.emissions(), encoded.routings, log_probs)
    hidden = jnp.broadcast_to(hidden, (model.n_states, hidden.shape[1]))
    silent = jnp.zeros_like(hidden[:1])
    endpoints = [silent if e.emission is None else scored.pop(0) for e in model.endpoints]
    return jnp.concatenate([hidden, *endpoints]), saved


def distribute(model: HMM, encoded: Encoded, saved: PyTree, weights: OnRows) -> list[OnRows]:
    """Return the posterior weights of each factor's rows, given those of every state and row."""
    by_emission = [weights[states] for states in model.emitting_states()]
    return distribute_each(model.emissions(), encoded.routings, saved, by_emission)


def density_tables(model: HMM, group: Group) -> list[PyTree]:
    """Return what each factor's log density needs, for all blocks of the group."""
    factors = zip(model.factors(), group.shared, strict=True)
    return [factor.precompute(shared) for factor, shared in factors]


def log_densities(model: HMM, tables: list[PyTree], encoded: Encoded) -> OnRows:
    """Return the log density of one block's rows in every state."""
    factors = zip(model.factors(), tables, encoded.cells, strict=True)
    return combine(model, encoded, [f.log_density(table, cells) for f, table, cells in factors])[0]


def signature(model: HMM) -> Hashable:
    """Return a value that is equal for models that can use each other's blocks."""
    endpoints = tuple((e.column, e.after_visit, e.emission is None) for e in model.endpoints)
    factors = tuple(factor.signature() for factor in model.factors())
    varying = tuple(len(regressions_of(term)) for term in model.terms())
    contexts, moves = tuple(model.template.emission.contexts()), model.template.transitions
    chain = moves.is_timed, moves.counts_ages, model.has_members
    return model.n_states, endpoints, factors, contexts, chain, varying


@on_template
def ages_for(model: HMM, longest: int) -> int | None:
    """Return `Group.n_ages` for sequences of up to so many rows."""
    return round_up(max(longest, 2)) if model.transitions.counts_ages else None
