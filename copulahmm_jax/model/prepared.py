"""The host-side work, done once: checks, codes and packing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from copulahmm_jax.data.closing import CENSORED
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.packing import pack
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model import hosts
from copulahmm_jax.model.blocks import Group
from copulahmm_jax.model.covariates import learn_designs, with_designs, with_levels
from copulahmm_jax.model.encoding import (
    Sample,
    block_cells,
    cutting,
    lay_out,
    route,
    row_work,
    take_sample,
)
from copulahmm_jax.model.executor import Devices, Executor
from copulahmm_jax.model.fates import Fates, read_fates
from copulahmm_jax.model.follow_up import check_rows
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.objective import Objective, Priors
from copulahmm_jax.model.open_gaps import (
    censoring_open_gaps,
    holds_visit,
    right_flags,
    time_columns,
    with_open_gaps,
)
from copulahmm_jax.model.threads import Item, Result
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.parameters.term import Prior


class Totals(NamedTuple):
    """Over the subjects of every process. `subjects` and `visits` are weighted."""

    rows: int
    subjects: float
    visits: float
    known_states: list[int]


@dataclass(frozen=True, eq=False)
class Source:
    """What stays on the host: the table, and the rows of it that each factor scores."""

    panel: Panel
    factor_rows: list[np.ndarray] = field(repr=False)
    totals: Totals


class RowIndex(NamedTuple):
    """For each row of the user's table, its place among all blocks' cells, and its subject."""

    cells: Int[Array, " rows"]
    subjects: Int[Array, " rows"]
    is_given: Bool[Array, " rows"] | None = None
    # The row whose state each row shows: its own, or for an unfinished one that of the row before.
    shown: Int[Array, " rows"] | None = None


@functools.partial(
    register_dataclass,
    data_fields=["objective", "sample", "rows", "index"],
    meta_fields=["is_minibatch"],
    drop_fields=["host"],
)
@dataclass(frozen=True, eq=False)
class Prepared:
    """Data laid out for one model structure. It is a pytree, so it passes through `jit`.

    Only its arrays do. The table and the ids stay behind, so that no compiled function can keep
    them alive, or take them for those of other data.
    """

    objective: Objective
    sample: Sample
    rows: RowIndex
    index: Int[Array, " subjects"]
    """Each subject's position in the `ids` of the whole data. A minibatch is padded with -1."""
    is_minibatch: bool = False
    host: Source | None = None

    @property
    def source(self) -> Source:
        if self.host is None:
            raise DataError(
                "These data have passed through jit or another JAX transform, which takes their "
                "arrays and leaves their table and ids. Use the data as `prepare` returned them "
                "or, for the subjects' positions in `ids`, the array `index`."
            )
        return self.host

    @property
    def ids(self) -> np.ndarray:
        """The subjects' ids, in the order of results by subject."""
        ids = self.source.panel.ids
        return ids[(index := np.asarray(self.index))[index >= 0]] if self.is_minibatch else ids

    @property
    def executor(self) -> Executor:
        return self.objective.executor

    @property
    def designs(self) -> tuple[Design, ...]:
        """The levels, knots and scales under which the covariates were encoded."""
        return self.objective.groups[0].designs

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run jobs that pass over these data, side by side where the executor allows it."""
        return self.executor.map(function, items)

    def check_has_rows(self) -> None:
        """Raise for a minibatch, which keeps its parent's table and totals."""
        if self.is_minibatch:
            raise DataError(
                "A minibatch gives totals, and the log-likelihood of each subject. To fit it, or "
                "for results by row, pass `panel.subset(batch.ids)`."
            )

    def with_open_states(self, is_open: Bool[np.ndarray, " states"]) -> "Prepared":
        return replace(self, objective=self.objective.with_open_states(is_open))

    def with_penalty(self, rows: Sequence[Float[ArrayLike, "*states"]]) -> "Prepared":
        return replace(self, objective=self.objective.with_penalty(rows))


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
    if isinstance(data, Prepared) and data.executor.spans_hosts:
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
    panel, executor = panel_of(data), Executor.of(devices)
    if isinstance(data, Prepared) and devices is None:
        executor = data.executor
    if not executor.spans_hosts:
        return _prepare(model, panel, executor, memory)

    hosts.check_subjects_apart(panel)
    # Process 0 learns the formulas' knots and scales, and the columns' spreads, for all.
    with hosts.together():
        own = _prepare(model, panel, executor, memory) if jax.process_index() == 0 else None
    designs = hosts.exchange(own and [design.to_json() for design in own.designs])[0]
    model = with_designs(model, [Design.from_json(design) for design in designs])
    with hosts.together():
        own = own or _prepare(model, panel, executor, memory)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(own.objective.priors)]
    measures = [[*factor.measures()] for factor in model.factors()]
    hosts.check_agreed(
        [_levels(with_levels(model, panel)), bool(own.objective.given), shapes, measures]
    )
    rows, subjects, visits, known = zip(*hosts.exchange(own.source.totals), strict=True)
    totals = Totals(sum(rows), sum(subjects), sum(visits), sorted(set().union(*known)))
    objective = replace(own.objective, priors=hosts.from_first(own.objective.priors))
    return replace(own, objective=objective, host=replace(own.source, totals=totals))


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


def checked(model: HMM, panel: Panel) -> tuple[HMM, Panel, Fates, list[np.ndarray], Priors]:
    """Check every row against the model, and learn what the model leaves to the data.

    Returns the model with its levels and designs, the panel as the model reads it, the states that
    each row may be in, the rows that each factor scores, and priors that have no pseudo-rows yet.
    """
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
    factors = zip(model.factors(), factor_rows, strict=True)
    spreads = [factor.survey(panel, rows) for factor, rows in factors]
    priors = flat_priors(model, model.transitions.survey(fates.steps), spreads)
    return model, panel, fates, factor_rows, priors


def flat_priors(model: HMM, for_transitions: PyTree, for_factors: Sequence[PyTree]) -> Priors:
    """Return priors without pseudo-rows, given the summaries of the data that those imitate."""

    def flat(n_states: int, summary: PyTree) -> Prior:
        return Prior(cast(Array, np.zeros(n_states)), summary)

    factors = zip(model.factors(), for_factors, strict=True)
    emission = [flat(factor.n_states, summary) for factor, summary in factors]
    return Priors(flat(0, None), flat(0, for_transitions), emission)


def _prepare(model: HMM, panel: Panel, executor: Executor, memory: float | None) -> Prepared:
    model, panel, fates, factor_rows, priors = checked(model, panel)
    executor = executor.for_work(panel.n_rows * row_work(model))
    sample = take_sample(model, panel, fates)
    groups, placed = _groups(model, panel, fates, executor)
    given = given_rows(panel)
    given = [] if given is None else _groups(model, given, read_fates(model, given), executor)[0]
    rows, totals = _row_index(panel, fates, placed), _totals(model, panel, fates)
    del fates, placed  # Placing the blocks copies them, which is the peak of memory.
    objective = Objective(groups, given, priors, executor)
    blocks = objective.blocks
    executor = executor.for_size(sum(leaf.nbytes for leaf in jax.tree.leaves(blocks)), memory)
    objective = replace(objective, executor=executor).with_blocks([None] * len(blocks))
    index = np.arange(panel.n_subjects, dtype=np.int32)
    objective, *arrays = jax.device_put((objective, sample, rows, index))
    objective = objective.with_blocks(executor.place(blocks))
    return Prepared(objective, *arrays, host=Source(panel, factor_rows, totals))


def _row_index(panel: Panel, fates: Fates, placed: Int[np.ndarray, " cells"]) -> RowIndex:
    """Return the index of the table's rows, given the sorted row that each cell holds."""

    def in_table_order(by_row: np.ndarray) -> Array:
        reordered = np.empty_like(by_row)
        reordered[panel.order] = by_row
        return cast(Array, reordered)

    cells = np.empty(panel.n_rows, np.int32)
    cells[panel.order[placed[placed >= 0]]] = np.flatnonzero(placed >= 0)
    rows = RowIndex(cast(Array, cells), in_table_order(panel.subject.astype(np.int32, copy=False)))
    if panel.given is not None and panel.given.any():
        rows = rows._replace(is_given=in_table_order(panel.given))
    if fates.unfinished is not None:
        shown = panel.order[np.arange(panel.n_rows) - fates.unfinished]
        rows = rows._replace(shown=in_table_order(shown.astype(np.int32)))
    return rows


def _totals(model: HMM, panel: Panel, fates: Fates) -> Totals:
    is_counted = True if fates.allowed is None else fates.allowed[:, : model.n_states].any(1)
    if panel.is_closing.any():
        is_counted = is_counted & (~panel.is_closing | holds_visit(model, panel))
    if panel.given is not None:
        is_counted = is_counted & ~panel.given
    visits = float((panel.weight[panel.subject] * is_counted).sum())
    known = [] if panel.state is None else np.unique(panel.state[panel.state >= 0]).tolist()
    return Totals(panel.n_rows, float(panel.weight.sum()), visits, known)


def given_rows(panel: Panel) -> Panel | None:
    """The leading rows that are conditioned on. Their likelihood is taken off that of all rows."""
    return None if panel.given is None or not panel.given.any() else panel.keeping(panel.given)


def _groups(
    model: HMM, panel: Panel, fates: Fates, executor: Executor
) -> tuple[list[Group], Int[np.ndarray, " cells"]]:
    """Return the groups, on the host, and the sorted row that each of their cells holds."""
    workers = executor.threads * executor.n_devices
    cells, cut = block_cells(model, panel), cutting(model, fates)
    packings = pack(panel.lengths, cells=cells, workers=workers, cut=cut)
    packings = [packing.padded(executor.n_devices) for packing in packings]
    groups = [lay_out(model, panel, fates, packing) for packing in packings]
    return groups, np.concatenate([packing.index.ravel() for packing in packings])
