"""The host-side work, done once: checks, codes and packing."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.data.packing import Packing, pack
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.cores import n_workers
from copulahmm_jax.model.encoding import Encoded, Sample, encode, route, take_sample
from copulahmm_jax.model.fates import Fates, read_fates
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.parameters.term import Prior

# Rows times states in a block: on a CPU, so that its arrays stay in the cache.
BLOCK_SIZE = {"cpu": 24_000}
ACCELERATOR_BLOCK_SIZE = 4_000_000
# No array of a block is to be larger than this many times its log densities.
WIDEST_ARRAY = 16
# On fewer rows than this, handing work to threads costs more than it saves.
SMALL = 8192


class Block(NamedTuple):
    """Sequences end to end in lanes. `rows` is steps times lanes; padding has weight 0."""

    first: Bool[Array, "*blocks steps lanes"]
    weight: Float[Array, "*blocks steps lanes"]
    allowed: Bool[Array, "*blocks states rows"] | None
    exits: Int[Array, "*blocks steps lanes"] | None
    records: Bool[Array, "*blocks steps 2 lanes"] | None
    encoded: Encoded


class Group(eqx.Module):
    """Blocks of one shape, and what they share."""

    blocks: Block
    shared: list[Any]
    leaving: Bool[Array, "kinds states"] | None
    signature: Any = eqx.field(static=True)
    # Which states the chain may enter; None for all. See `Prepared.with_open_states`.
    is_open: Bool[Array, " states"] | None = None

    def check_suits(self, model: HMM) -> None:
        if self.signature != _signature(model):
            raise ModelError(
                "These data were prepared for a model with other columns, parts or states. "
                "Call prepare() with this model."
            )


@dataclass(frozen=True)
class Source:
    """What stays on the host. All sources are equal, so that `jit` does not specialise on one."""

    panel: Panel = field(compare=False)
    factor_rows: list[np.ndarray] = field(compare=False, repr=False)
    n_visits: float = field(compare=False)
    # In a minibatch, its subjects' places in the panel.
    subjects: np.ndarray | slice = field(compare=False, default_factory=lambda: slice(None))


class Prepared(eqx.Module):
    """Data laid out for one model structure. It is a pytree, so it passes through `jit`."""

    groups: list[Group]
    # For each of the model's terms, the penalty in force: none unless `fit` sets one.
    priors: list[Prior]
    sample: Sample
    # For each row of the user's table, its place among all blocks' cells, and its subject.
    row_cells: Int[Array, " rows"]
    row_subjects: Int[Array, " rows"]
    subject_weights: Float[Array, " subjects"]
    source: Source = eqx.field(static=True)

    @property
    def ids(self) -> np.ndarray:
        return self.source.panel.ids[self.source.subjects]

    @property
    def n_cells(self) -> int:
        return sum(group.blocks.first.size for group in self.groups)

    @staticmethod
    def of_blocks(groups: list[Group], priors: list[Prior]) -> "Prepared":
        """All that an iteration needs. Its shapes are rounded, and it keeps no table alive."""
        unused: Any = None
        return Prepared(groups, priors, unused, unused, unused, unused, unused)

    def with_open_states(self, is_open: Bool[np.ndarray, " states"]) -> "Prepared":
        """The same data, on which only these states can be entered.

        A model then behaves as a smaller one, so that several sizes share one compiled graph.
        """
        mask = jax.device_put(is_open)
        return replace(self, groups=[replace(group, is_open=mask) for group in self.groups])

    def with_penalty(self, rows: list[Any]) -> "Prepared":
        """The same data, with these pseudo-rows for each factor: a number, or one a state."""
        each = zip(self.priors[2:], rows, strict=True)
        priors = [
            p._replace(rows=np.broadcast_to(own, p.rows.shape).astype(float)) for p, own in each
        ]
        return replace(self, priors=self.priors[:2] + jax.device_put(priors))


Data = Panel | Prepared


def panel_of(data: Data) -> Panel:
    if not isinstance(data, Panel | Prepared):
        raise DataError(
            f"Expected a Panel, but got a {type(data).__name__}. Use Panel.from_frame(table, "
            "id=..., time=...) or Panel.from_arrays(x, lengths)."
        )
    return data.source.panel if isinstance(data, Prepared) else data


def prepare(model: HMM, data: Data) -> Prepared:
    """Check `data` against `model`, and lay it out for any model of the same structure.

    Every function takes a `Panel` or this. Pass this under `jit`, `grad` or `vmap`, and wherever
    the same data are used again.
    """
    check_model(model)
    if isinstance(data, Prepared):
        return data
    panel, factors = panel_of(data), model.factors()
    fates = read_fates(model, panel)
    _, indices = route(model, panel, fates, np.arange(panel.n_rows)[None])
    factor_rows = [index[index >= 0] for index in indices]
    priors: list[Any] = [Prior(np.zeros(0), None)] * 2  # pyright: ignore[reportArgumentType]
    for factor, rows in zip(factors, factor_rows, strict=True):
        priors.append(Prior(np.zeros(factor.n_states), factor.survey(panel, rows)))  # pyright: ignore[reportArgumentType]

    workers = 1 if panel.n_rows < SMALL else n_workers()
    packings = pack(panel.lengths, cells=block_cells(model, panel), workers=workers)
    groups = [jax.device_put(lay_out(model, panel, fates, packing)) for packing in packings]

    placed = np.concatenate([packing.index.ravel() for packing in packings])
    row_cells, row_subjects = np.empty((2, panel.n_rows), np.int32)
    row_cells[panel.order[placed[placed >= 0]]] = np.flatnonzero(placed >= 0)
    row_subjects[panel.order] = panel.subject
    is_living = True if fates.allowed is None else fates.allowed[:, : model.n_states].any(1)
    n_visits = float((panel.weight[panel.subject] * is_living).sum())
    sample = take_sample(model, panel, fates)
    priors, sample, *rows = jax.device_put((priors, sample, row_cells, row_subjects, panel.weight))
    return Prepared(groups, priors, sample, *rows, source=Source(panel, factor_rows, n_visits))


def block_cells(model: HMM, panel: Panel) -> int:
    size = BLOCK_SIZE.get(jax.default_backend(), ACCELERATOR_BLOCK_SIZE)
    cells = max(size // max(len(model.state_names), 4), 2048)
    widest = max(factor.row_size(panel) * factor.n_states for factor in model.factors())
    return min(cells, max(WIDEST_ARRAY * size // widest, 256))


def lay_out(model: HMM, panel: Panel, fates: Fates, packing: Packing) -> Group:
    index, first = packing.index, packing.first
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
    fields: Any = (
        first,
        panel.weight[panel.subject[index]] * is_row,
        allowed,
        exits,
        records,
        encoded,
    )
    return Group(Block(*fields), shared, fates.leaving, _signature(model))  # pyright: ignore[reportArgumentType]


def _signature(model: HMM) -> Any:
    endpoints = tuple((e.column, e.after_visit, e.emission is None) for e in model.endpoints)
    factors = tuple(factor.signature() for factor in model.factors())
    return model.n_states, endpoints, factors, tuple(model.emission.contexts())
