"""The host-side work, done once: checks, codes and packing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.data.closing import CENSORED
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.packing import pack
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model import hosts
from copulahmm_jax.model.cores import Item, Result
from copulahmm_jax.model.covariates import learn_designs, with_designs, with_levels
from copulahmm_jax.model.encoding import Sample, route, take_sample
from copulahmm_jax.model.fates import Fates, read_fates
from copulahmm_jax.model.follow_up import check_rows
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.layout import Group, block_cells, cutting, lay_out, row_work
from copulahmm_jax.model.open_gaps import (
    censoring_open_gaps,
    holds_visit,
    right_flags,
    time_columns,
    with_open_gaps,
)
from copulahmm_jax.model.placement import Devices, Placement
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.parameters.term import Prior


class Totals(NamedTuple):
    """Over the subjects of every process. `subjects` and `visits` are weighted."""

    rows: int
    subjects: float
    visits: float
    known_states: list[int]


@dataclass(frozen=True)
class Source:
    """What stays on the host. All sources are equal, so that `jit` does not specialise on one."""

    panel: Panel = field(compare=False)
    factor_rows: list[np.ndarray] = field(compare=False, repr=False)
    totals: Totals = field(compare=False)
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
    row_is_given: Bool[Array, " rows"] | None
    subject_weights: Float[Array, " subjects"]
    source: Source = eqx.field(static=True)
    # The row whose state each row shows: its own, or for an unfinished one that of the row before.
    row_shown: Int[Array, " rows"] | None = None

    if not TYPE_CHECKING:
        # On small data, equinox's own lookup is a tenth of an iteration.
        __getattribute__ = object.__getattribute__

    @property
    def ids(self) -> np.ndarray:
        return self.source.panel.ids[self.source.subjects]

    @property
    def n_cells(self) -> int:
        return sum(group.blocks.weight.size for group in self.groups)

    @property
    def placement(self) -> Placement:
        return self.groups[0].placement

    @property
    def designs(self) -> tuple[Design, ...]:
        """The levels, knots and scales under which the covariates were encoded."""
        return self.groups[0].designs

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.placement.map(function, items)

    @property
    def has_given(self) -> bool:
        return self.groups[-1].is_given

    def check_has_rows(self) -> None:
        """A minibatch keeps its parent's table and totals, which do not describe it."""
        if self.row_cells is None:
            raise DataError(
                "A minibatch gives totals only. To fit it, or for results by row or subject, pass "
                "`panel.subset(batch.ids)`."
            )

    @staticmethod
    def of_blocks(groups: list[Group], priors: list[Prior]) -> "Prepared":
        """All that an iteration needs. Its shapes are rounded, and it keeps no table alive."""
        unused: Any = None
        return Prepared(groups, priors, unused, unused, unused, unused, unused, unused)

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
    if isinstance(data, Panel):
        return data
    data.check_has_rows()
    return data.source.panel


def check_one_host(data: Data, work: str) -> None:
    """For `work` that reads the table, of which each process holds only its own subjects."""
    if isinstance(data, Prepared) and data.placement.spans_hosts:
        raise ModelError(
            f"{work} needs all subjects in one process, but these span several. Gather them into "
            "one Panel, and use it or fit.with_data(panel)."
        )


def prepare(
    model: HMM, data: Data, *, devices: Devices = None, memory: float | None = None
) -> Prepared:
    """Check `data` against `model`, and lay it out for any model of the same structure.

    Every function takes a `Panel` or this. Pass this under `jit`, `grad` or `vmap`, and wherever
    the same data are used again.

    Args:
        model: It may be incomplete.
        data: Under `jax.distributed`, this process's own subjects.
        devices: A count or a list of devices, among which the subjects are shared. With the
            devices of several processes, totals cover the subjects of them all.
        memory: The bytes of each device that the data may fill; by default half of an
            accelerator. Larger data stay on the host and stream through in blocks.
    """
    check_model(model)
    if isinstance(data, Prepared) and devices is None and memory is None:
        return data
    if memory is not None and not memory > 0:
        raise ModelError(f"memory must be a positive number of bytes, but is {memory!r}.")
    panel, placement = panel_of(data), Placement.of(devices)
    if isinstance(data, Prepared) and devices is None:
        placement = replace(data.placement, chunk=None)
    if not placement.spans_hosts:
        return _prepare(model, panel, placement, memory)

    hosts.check_subjects_apart(panel)
    # Process 0 learns the formulas' knots and scales, and the columns' spreads, for all.
    with hosts.together():
        own = _prepare(model, panel, placement, memory) if jax.process_index() == 0 else None
    designs = hosts.exchange(own and [design.to_json() for design in own.designs])[0]
    model = with_designs(model, [Design.from_json(design) for design in designs])
    with hosts.together():
        own = own or _prepare(model, panel, placement, memory)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(own.priors)]
    measures = [[*factor.measures()] for factor in model.factors()]
    hosts.check_agreed([_levels(with_levels(model, panel)), own.has_given, shapes, measures])
    rows, subjects, visits, known = zip(*hosts.exchange(own.source.totals), strict=True)
    totals = Totals(sum(rows), sum(subjects), sum(visits), sorted(set().union(*known)))
    return replace(
        own, priors=hosts.from_first(own.priors), source=replace(own.source, totals=totals)
    )


def for_fitting(model: HMM, data: Data) -> HMM:
    """Return the model with the parts that the gaps of a panel with closing rows need."""
    check_model(model)
    is_followed = isinstance(data, Panel) and data.closing is not None
    return with_open_gaps(model, panel_of(data)) if is_followed else model


def optional_flags(model: HMM) -> list[str]:
    """Return the yes/no columns that a table of living subjects has no need of."""
    times = time_columns(model)
    open_flags = [f for column, f in right_flags(model).items() if column in times or f == CENSORED]
    return list(dict.fromkeys([*(endpoint.column for endpoint in model.endpoints), *open_flags]))


def for_prediction(model: HMM, data: Data) -> tuple[HMM, Prepared]:
    """Return the model and the prepared data of subjects whom it need not have been fitted to.

    An absent column of `optional_flags` says no throughout, unless it is there in another letter
    case. An open gap is scored as one, even if the model's own data had none.
    """
    check_model(model)
    if isinstance(data, Panel):
        known = {*map(folded, data.columns)}
        if absent := [name for name in optional_flags(model) if folded(name) not in known]:
            data = data.with_zeros(absent)
        model = censoring_open_gaps(model, data)
    return model, prepare(model, data)


def _levels(model: HMM) -> list[Any]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: hasattr(node, "levels"))
    return [node.levels for node in nodes if hasattr(node, "levels")]


def _prepare(model: HMM, panel: Panel, placement: Placement, memory: float | None) -> Prepared:
    model = with_levels(model, panel)
    check_rows(model, panel)
    fates = read_fates(model, panel)
    if fates.allowed is not None and regressions_of(model.endpoints):
        panel = panel.ending_at(fates.allowed[:, model.n_states :].any(1) & ~panel.goes_on)
    _, indices = route(model, panel, fates, np.arange(panel.n_rows, dtype=np.int32)[None])
    factor_rows = [index[index >= 0] for index in indices]
    model = learn_designs(
        model, panel, [panel.starts, np.flatnonzero(fates.steps.is_taken), *factor_rows]
    )
    placement = placement.for_work(panel.n_rows * row_work(model))
    no_rows: Any = np.zeros(0)
    priors = [Prior(no_rows, None), Prior(no_rows, model.transitions.survey(fates.steps))]
    for factor, rows in zip(model.factors(), factor_rows, strict=True):
        priors.append(Prior(np.zeros(factor.n_states), factor.survey(panel, rows)))  # pyright: ignore[reportArgumentType]
    sample = take_sample(model, panel, fates)

    groups, placed = _groups(model, panel, fates, placement, is_given=False)
    row_cells, row_subjects = np.empty((2, panel.n_rows), np.int32)
    row_cells[panel.order[placed[placed >= 0]]] = np.flatnonzero(placed >= 0)
    row_subjects[panel.order] = panel.subject
    is_counted = True if fates.allowed is None else fates.allowed[:, : model.n_states].any(1)
    if panel.is_closing.any():
        is_counted = is_counted & (~panel.is_closing | holds_visit(model, panel))
    is_given = shown = None
    if fates.unfinished is not None:
        shown = np.empty(panel.n_rows, np.int32)
        shown[panel.order] = panel.order[np.arange(panel.n_rows) - fates.unfinished]
    if (given := given_rows(panel)) is not None and panel.given is not None:
        groups += _groups(model, given, read_fates(model, given), placement, is_given=True)[0]
        is_counted, is_given = is_counted & ~panel.given, np.empty_like(panel.given)
        is_given[panel.order] = panel.given
    del fates, indices, placed  # Placing the blocks copies them, which is the peak of memory.
    size = sum(leaf.nbytes for group in groups for leaf in jax.tree.leaves(group.blocks))
    groups = [group.placed(placement.within(memory, group.blocks, size)) for group in groups]

    visits = float((panel.weight[panel.subject] * is_counted).sum())
    known = [] if panel.state is None else np.unique(panel.state[panel.state >= 0]).tolist()
    totals = Totals(panel.n_rows, float(panel.weight.sum()), visits, known)
    arrays = priors, sample, row_cells, row_subjects, is_given, panel.weight
    source = Source(panel, factor_rows, totals)
    return Prepared(groups, *jax.device_put(arrays), source=source, row_shown=jax.device_put(shown))


def given_rows(panel: Panel) -> Panel | None:
    """The leading rows that are conditioned on. Their likelihood is taken off that of all rows."""
    return None if panel.given is None or not panel.given.any() else panel.keeping(panel.given)


def _groups(
    model: HMM, panel: Panel, fates: Fates, placement: Placement, is_given: bool
) -> tuple[list[Group], Any]:
    """The groups, on the host, and the row in each of their cells."""
    workers = placement.threads * placement.n_devices
    cells, cut = block_cells(model, panel), cutting(model, fates)
    packings = pack(panel.lengths, cells=cells, workers=workers, cut=cut)
    packings = [packing.padded(placement.n_devices) for packing in packings]
    groups = [lay_out(model, panel, fates, each, is_given) for each in packings]
    return groups, np.concatenate([packing.index.ravel() for packing in packings])
