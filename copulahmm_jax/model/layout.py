"""A panel's rows in blocks, as one model structure reads them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.chains.regressed import LawCells
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.packing import Cutting, Packing
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.encoding import Encoded, encode
from copulahmm_jax.model.fates import Fates
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.placement import Placement
from copulahmm_jax.numerics.hardware import tuning
from copulahmm_jax.parameters.part import layouts_of
from copulahmm_jax.parameters.regression import encode_terms, regressions_of

# The work on a block takes up to about this many bytes for each row and state.
BYTES_A_CELL = 2000
# No array of a block is to be larger than this many times its log densities.
WIDEST_ARRAY = 16


class Block(NamedTuple):
    """Sequences end to end in lanes. `rows` is steps times lanes; padding has weight 0."""

    # Kept flat, since a loop over rows that reads steps and lanes divides for each index.
    starts: Bool[Array, "*blocks rows"]
    weight: Float[Array, "*blocks steps lanes"]
    allowed: Bool[Array, "*blocks states rows"] | None
    exits: Int[Array, "*blocks steps lanes"] | None
    records: Bool[Array, "*blocks steps 2 lanes"] | None
    unfinished: Bool[Array, "*blocks steps lanes"] | None
    # The cells of the initial law and of the transitions.
    chain: tuple[Any, Any]
    encoded: Encoded
    # For pieces of long sequences, what `pieces.with_ends` found.
    ends: Float[Array, "*blocks 2 states lanes"] | None = None

    @property
    def first(self) -> Bool[Array, "*blocks steps lanes"]:
        return self.starts.reshape(self.weight.shape)


class Group(eqx.Module):
    """Blocks of one shape, and what they share."""

    blocks: Block
    shared: list[Any]
    leaving: Bool[Array, "kinds states"] | None
    signature: Any = eqx.field(static=True)
    designs: tuple[Design, ...] = eqx.field(static=True)
    # Whether it holds the leading rows that are conditioned on, as sequences of their own.
    is_given: bool = eqx.field(static=True, default=False)
    is_cut: bool = eqx.field(static=True, default=False)
    placement: Placement = eqx.field(static=True, default=Placement())
    # Which states the chain may enter; None for all. See `Prepared.with_open_states`.
    is_open: Bool[Array, " states"] | None = None

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__

    def placed(self, placement: Placement) -> "Group":
        blocks = placement.put(self.blocks) if placement.chunk is None else self.blocks
        rest = jax.device_put(replace(self, blocks=None))
        return replace(rest, blocks=blocks, placement=placement)

    def check_suits(self, model: HMM) -> None:
        each = zip(regressions_of(model), self.designs, strict=False)
        if self.signature != signature(model) or not all(r.suits(design) for r, design in each):
            raise ModelError(
                "These data were prepared for a model with other columns, parts, covariates or "
                "states. Call prepare() with this model."
            )


def block_cells(model: HMM, panel: Panel) -> int:
    size = int(min(tuning().block_size, Placement().memory / BYTES_A_CELL))
    states = len(model.state_names)
    cells = max(size // max(states, 4), 2048)
    widest = max(factor.row_size(panel) * factor.n_states for factor in model.factors())
    if model.transitions.is_timed or regressions_of(model.transitions):
        widest = max(widest, 10 * states**2)
    return min(cells, max(WIDEST_ARRAY * size // widest, 256))


def row_work(model: HMM) -> int:
    """About what a row costs: a unit for each state, and for each parameter scored row by row."""
    by_row = [term for term in model.terms() if not term.is_exact]
    by_row += [model.transitions] if model.transitions.is_timed else []
    return len(model.state_names) + sum(layout.n_free for layout in layouts_of(by_row))


def cutting(model: HMM, fates: Fates) -> Cutting | None:
    """When cutting in time pays. A row whose evidence reads the one before cannot be cut off."""
    tuned = tuning()
    rule = Cutting(tuned.cut_from_rows, tuned.cut_below_lanes, tuned.longest_piece)
    looks_back = any(each is not None for each in (fates.exits, fates.records, fates.unfinished))
    return None if looks_back or len(model.state_names) > tuned.cut_up_to_states else rule


def lay_out(model: HMM, panel: Panel, fates: Fates, packing: Packing, is_given: bool) -> Group:
    index, starts = packing.index, packing.first.reshape(len(packing.first), -1)
    flat, is_row = index.reshape(len(index), -1), index >= 0
    encoded, shared = encode(model, panel, fates, flat)
    allowed = exits = records = None
    if fates.allowed is not None:
        padding = np.arange(len(model.state_names)) < model.n_states
        allowed = np.where(flat[..., None] >= 0, fates.allowed[flat], padding).swapaxes(1, 2)
    if fates.exits is not None:
        exits = np.where(is_row, fates.exits[index], 0).astype(np.int32)
    if fates.records is not None:
        records = (fates.records[index] & is_row[..., None]).swapaxes(2, 3)

    def with_terms(law: Any, cells: Any, is_read: np.ndarray) -> Any:
        for regression in regressions_of(law):
            return LawCells(cells, encode_terms(regression, panel, np.where(is_read, flat, -1)))
        return cells

    steps = fates.steps
    chain = (
        with_terms(model.initial_law, None, starts),
        with_terms(model.transitions, model.transitions.encode(steps, flat), steps.is_taken[flat]),
    )
    weight = panel.weight[panel.subject[index]] * is_row
    unfinished = None if fates.unfinished is None else fates.unfinished[index] & is_row
    fields: Any = starts, weight, allowed, exits, records, unfinished, chain, encoded
    designs = tuple(regression.design for regression in regressions_of(model))
    leaving: Any = fates.leaving
    return Group(
        Block(*fields), shared, leaving, signature(model), designs, is_given, packing.is_cut
    )


def signature(model: HMM) -> Any:
    """Equal for models that can use each other's blocks, if their covariates agree."""
    endpoints = tuple((e.column, e.after_visit, e.emission is None) for e in model.endpoints)
    factors = tuple(factor.signature() for factor in model.factors())
    varying = tuple(len(regressions_of(term)) for term in model.terms())
    contexts = tuple(model.emission.contexts())
    return model.n_states, endpoints, factors, contexts, model.transitions.is_timed, varying
