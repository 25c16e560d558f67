"""Preparing data once: checking them, and laying them out as the objective of a model."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from copulahmm_jax.data.closing import CENSORED
from copulahmm_jax.data.cores import aligned, in_slices
from copulahmm_jax.data.deferred import Deferred, Later
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.held_back import HeldBack, leading_count, whole_of
from copulahmm_jax.data.known_states import states_in_use
from copulahmm_jax.data.lags import deepest
from copulahmm_jax.data.packing import pack
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.engine import hosts
from copulahmm_jax.engine.batch import Batch, coded_columns, padded
from copulahmm_jax.engine.batch_encoding import (
    batch_priors,
    batch_sample,
    cells_of,
    check_columns,
    columns_read,
    lay_out_batch,
)
from copulahmm_jax.engine.blocks import Group
from copulahmm_jax.engine.executor import Devices, Executor
from copulahmm_jax.engine.leading import Leading, after_leading_rows, cells_shown
from copulahmm_jax.engine.objective import Objective
from copulahmm_jax.engine.panel_encoding import (
    Sample,
    block_cells,
    checked,
    cutting,
    flat_priors,
    lay_out,
    row_work,
    take_sample,
)
from copulahmm_jax.engine.threads import Item, Result
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.advancing import learn_paces
from copulahmm_jax.model.covariates import FromTable, covariate_codes, with_designs
from copulahmm_jax.model.hmm import HMM, check_model, on_template
from copulahmm_jax.model.open_gaps import (
    censoring_open_gaps,
    holds_visit,
    with_open_gaps,
)
from copulahmm_jax.model.state_masks import StateMasks, allowed_states, optional_flags
from copulahmm_jax.numerics.compiling import compiled, is_tracing

NEEDS_TABLE = "This needs a table, and a Batch holds only arrays. Pass batch.to_panel(model)."
# Up to so many subjects with up to so many rows each are padded to a fixed shape for prediction,
# so that a new patient does not cause a new compilation.
FEW_SUBJECTS, FEW_STEPS = 4, 64
# Larger data are not laid out a second time for a search.
MOST_ROWS_REORDERED = 200_000


class Totals(NamedTuple):
    """Counts over the subjects of every process. `subjects` and `visits` are weighted."""

    rows: int
    subjects: float
    visits: float
    known_states: list[int]
    squared_weights: float
    has_sampling_weights: bool
    """Whether some weight is not a whole number, and so cannot count subjects."""

    @property
    def weight_scale(self) -> float:
        """The factor that makes sampling weights add up to Kish's effective size; otherwise 1."""
        return self.subjects / self.squared_weights if self.has_sampling_weights else 1.0


@dataclass(frozen=True, eq=False)
class Source:
    """What stays on the host: the table, and the rows of it that each factor scores."""

    panel: Panel
    factor_rows: list[np.ndarray] = field(repr=False)
    totals: Totals
    layout_keys: np.ndarray | None = field(default=None, repr=False)
    """The keys by which the subjects were sorted into blocks, if not by their ids."""


class RowIndex(NamedTuple):
    """For each row of the user's table, its place among all blocks' cells, and its subject."""

    cells: Int[Array, "*rows"]
    subjects: Int[Array, "*rows"]
    is_given: Bool[Array, "*rows"] | None = None
    # In a `Batch`, whose rows are [sequences, steps], the cells within the lengths.
    is_row: Bool[Array, "*rows"] | None = None
    leading: Leading | None = None
    # For a model with members, the place of each given row among the cells of the given rows.
    given_cells: Int[Array, "*rows"] | None = None


@dataclass(frozen=True)
class _Unsummarised(Later[Objective]):
    """An objective whose priors are yet to be found, and the same with priors that know nothing."""

    meanwhile: Objective


@functools.partial(
    register_dataclass,
    data_fields=["objective", "sample", "rows", "index"],
    meta_fields=["from_table", "is_minibatch"],
    drop_fields=["host", "batch"],
)
@dataclass(frozen=True, eq=False, kw_only=True)
class Prepared:
    """Data laid out for one model structure. It is a pytree, so it passes through `jit`.

    Only its arrays do. The table and the ids stay behind, so that no compiled function can keep
    them alive, or take them for those of other data. What only a fit reads, the `sample` and the
    priors of the `objective`, is found when it is first needed.
    """

    objective: Deferred[Objective] = Deferred()  # noqa: RUF009
    sample: Deferred[Sample | None] = Deferred()  # noqa: RUF009
    rows: RowIndex
    index: Int[Array, " subjects"]
    """Each subject's position in the `ids` of the whole data. A minibatch is padded with -1."""
    from_table: FromTable
    is_minibatch: bool = False
    host: Source | None = None
    batch: Batch | None = None
    """The batch that the data came from or, for a few new subjects, their padded rows."""

    def __getstate__(self) -> dict[str, object]:
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @property
    def likelihood(self) -> Objective:
        """The objective, for work that does not read its priors."""
        held = vars(self)["objective"]
        return held.meanwhile if isinstance(held, _Unsummarised) else held

    @property
    def source(self) -> Source:
        """The table behind the data."""
        if self.host is None and self.batch is not None:
            raise DataError(NEEDS_TABLE)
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
        return self.likelihood.executor

    @property
    def designs(self) -> tuple[Design, ...]:
        """The levels, knots and scales under which the covariates were encoded."""
        return self.likelihood.groups[0].designs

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
        """Return the data with the objective of `Objective.with_open_states`."""
        return replace(self, objective=self.objective.with_open_states(is_open))

    def with_penalty(self, rows: Sequence[Float[ArrayLike, "*states"]]) -> "Prepared":
        """Return the data with the objective of `Objective.with_penalty`."""
        return replace(self, objective=self.objective.with_penalty(rows))


Data = Panel | Prepared | Batch


def panel_of(data: Data) -> Panel:
    """Return the table behind the data, or raise if they have none."""
    if isinstance(data, Batch):
        raise DataError(NEEDS_TABLE)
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
    """Raise if the data span hosts, since `work` reads a table and each has only its own."""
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
        # A fit may have found covariates that advance, since these data were prepared.
        may_redo = data.host is not None and not data.is_minibatch and not is_tracing()
        if not may_redo or data.likelihood.groups[0].has_paces_of(model):
            return data
    if isinstance(data, Batch) and devices is None and memory is None:
        return from_batch(model, data, for_fitting=True)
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
        local = _prepare(model, panel, executor, memory) if jax.process_index() == 0 else None
    designs = hosts.exchange(local and [design.to_json() for design in local.designs])[0]
    model = with_designs(model, [Design.from_json(design) for design in designs])
    with hosts.together():
        local = local or _prepare(model, panel, executor, memory)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(local.objective.priors.terms)]
    measures = [[*factor.measures()] for factor in model.factors()]
    hosts.check_agreed([local.from_table, bool(local.objective.given), shapes, measures])
    by_host = zip(*hosts.exchange(local.source.totals), strict=True)
    rows, subjects, visits, known, squares, are_sampled = by_host
    known = sorted(set().union(*known))
    totals = Totals(sum(rows), sum(subjects), sum(visits), known, sum(squares), any(are_sampled))
    priors = hosts.from_first(local.objective.priors.against(1)).against(totals.weight_scale)
    objective = replace(local.objective, priors=priors)
    return replace(local, objective=objective, host=replace(local.source, totals=totals))


def for_fitting(model: HMM, data: Data) -> HMM:
    """Return the model with its advancing covariates, and with the parts that open gaps need."""
    check_model(model)
    model = learn_paces(model, panel_of(data))
    is_followed = isinstance(data, Panel) and data.closing is not None
    return with_open_gaps(model, panel_of(data)) if is_followed else model


def in_content_order(model: HMM, data: Prepared) -> Prepared:
    """Return the same data, with the subjects in their blocks in an order that ids do not change.

    A search magnifies rounding errors, so the order of its sums can decide between two maxima.
    """
    panel = panel_of(data)
    if panel.n_rows > MOST_ROWS_REORDERED or not data.executor.can_trace:
        return data
    keys = panel.content_keys(columns_read(data.from_table.given_to(model)))
    ordered = _prepare(model, panel.sorted_by(keys), data.executor, None)
    host = replace(data.source, totals=ordered.source.totals, layout_keys=keys)
    return replace(ordered, rows=ordered.rows._replace(subjects=data.rows.subjects), host=host)


def for_scoring(model: HMM, data: Data) -> Prepared:
    """Return `prepare(model, data)`, but of a batch without what only starts and M-steps read."""
    return from_batch(model, data) if isinstance(data, Batch) else prepare(model, data)


def for_prediction(model: HMM, data: Data) -> tuple[HMM, Prepared]:
    """Return the model and the prepared data of subjects whom it need not have been fitted to.

    An absent column of `optional_flags` says no throughout, unless it is there in another letter
    case. An open gap is scored as one, even if the model's own data had none.
    """
    check_model(model)
    if isinstance(data, Batch):
        has_role = data.censored is not None
        absent = [c for c in optional_flags(model) if not (has_role and c == CENSORED)]
        zeros = dict.fromkeys(absent, np.zeros(data.shape))
        return model, from_batch(model, data.replace(columns=zeros | data.columns))
    if not isinstance(data, Panel):
        return model, prepare(model, data)
    known = {*map(folded, data.columns)}
    if absent := [name for name in optional_flags(model) if folded(name) not in known]:
        data = data.with_zeros(absent)
    model = censoring_open_gaps(model, data)
    is_few = data.n_subjects <= FEW_SUBJECTS and data.lengths.max() <= FEW_STEPS
    if not (is_few and model.is_complete) or leading_count(data):
        return model, prepare(model, data)
    prepared = _prepare(model, data, Executor(), None, standardise=False)
    model = with_designs(model, prepared.designs)
    # A covariate on a row that nothing reads may hold what no array can.
    with contextlib.suppress(ModelError, DataError):
        lanes = 1 if data.n_subjects == 1 else FEW_SUBJECTS
        columns = coded_columns(model, whole_of(prepared.source.panel), covariate_codes(model))
        prepared = replace(prepared, batch=padded(model, data, columns, (lanes, FEW_STEPS)))
    return model, prepared


def from_batch(model: HMM, batch: Batch, for_fitting: bool = False) -> Prepared:
    """Return the batch laid out for the model. Outside a trace it gets the checks of a panel."""
    check_model(model)
    check_columns(model, {*batch.columns, *[CENSORED] * (batch.censored is not None)})
    if (
        not is_tracing()
        and np.any(batch.lengths)
        and (batch.weights is None or np.any(batch.weights))
    ):
        checked(model, batch.to_panel(model))
    return replace(_encode_batch(model, batch, for_fitting), batch=batch)


@functools.partial(compiled, static_argnames="for_fitting")
def _encode_batch(model: HMM, batch: Batch, for_fitting: bool) -> Prepared:
    whole, batch = batch, after_leading_rows(model, batch)
    (group, flat), given = lay_out_batch(model, batch), []
    (n_sequences, steps), is_row = batch.shape, flat.rows.is_read.reshape(batch.shape)
    subjects = jnp.broadcast_to(jnp.arange(n_sequences)[:, None], (n_sequences, steps))
    rows = RowIndex(cells_of(model, batch), subjects, is_row=is_row)
    if batch.given is not None:
        is_given = jnp.cumprod(batch.given & is_row, 1) > 0
        rows = rows._replace(
            is_given=is_given, given_cells=rows.cells if model.has_members else None
        )
        given = [lay_out_batch(model, batch.replace(lengths=is_given.sum(1)))[0]]
    if n_leading := deepest(model.lags):
        rows = _with_leading_steps(rows, whole, n_leading)
    priors = flat_priors(model)
    objective = Objective(
        [group], given, batch_priors(model, flat) if for_fitting else priors, Executor()
    )
    sample = batch_sample(model, batch) if for_fitting else None
    index, from_table = jnp.arange(n_sequences), FromTable.of(model)
    return Prepared(
        objective=objective, sample=sample, rows=rows, index=index, from_table=from_table
    )


def _with_leading_steps(rows: RowIndex, batch: Batch, n_leading: int) -> RowIndex:
    """Return the index of a batch's rows, given that of its scored ones."""
    steps, lengths = jnp.arange(batch.shape[1]), batch.lengths[:, None]
    rows = jax.tree.map(lambda by_step: by_step[:, jnp.maximum(steps - n_leading, 0)], rows)
    is_row = steps[None] < lengths
    is_leading, is_alone = is_row & (steps[None] < n_leading), is_row & (lengths <= n_leading)
    leading = Leading(is_leading, is_alone, rows.subjects)
    return rows._replace(is_row=is_row, leading=leading)


def _prepare(
    model: HMM, panel: Panel, executor: Executor, memory: float | None, standardise: bool = True
) -> Prepared:
    model, panel, masks, factor_rows, priors = checked(model, panel, standardise)
    executor = executor.for_work(panel.n_rows * row_work(model))
    groups, placed = _groups(model, panel, masks, executor)
    rows, totals = _row_index(panel, placed), _totals(model, panel, masks, factor_rows)
    given = []
    if (leading := given_rows(panel)) is not None:
        given, placed = _groups(model, leading, allowed_states(model, leading), executor)
        if model.has_members:
            placed = np.where(placed < 0, -1, np.flatnonzero(cast(np.ndarray, panel.given))[placed])
            rows = rows._replace(given_cells=_row_index(panel, placed).cells)
    del placed  # Placing the blocks may copy them, which is the peak of memory.
    objective = Objective(groups, given, flat_priors(model), executor)
    blocks = objective.blocks
    executor = executor.for_size(sum(leaf.nbytes for leaf in jax.tree.leaves(blocks)), memory)
    objective = replace(objective, executor=executor).with_blocks([None] * len(blocks))
    index = np.arange(panel.n_subjects, dtype=np.int32)
    objective, rows, index = jax.device_put((objective, rows, index))
    objective = objective.with_blocks(executor.place(blocks))

    def summarised() -> Objective:
        return replace(objective, priors=_on_device(lambda: priors().against(totals.weight_scale)))

    return Prepared(
        objective=_Unsummarised(summarised, objective),
        sample=Later(lambda: _on_device(lambda: take_sample(model, panel, masks))),
        rows=rows,
        index=index,
        from_table=FromTable.of(model),
        host=Source(panel, factor_rows, totals),
    )


def _on_device(compute: Callable[[], Result]) -> Result:
    """Return the result as arrays that may be kept, even if it is first needed under a trace."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(compute())


def _row_index(panel: Panel, placed: Int[np.ndarray, " cells"]) -> RowIndex:
    """Return the index of the table's rows, given the sorted row that each cell holds."""
    shown, leading = cells_shown(panel) if isinstance(panel, HeldBack) else (None, None)

    def in_table_order(by_row: np.ndarray) -> Array:
        if shown is not None:
            return cast(Array, by_row[shown])
        if panel.is_in_order:
            return cast(Array, by_row)
        reordered = np.empty_like(by_row)
        reordered[panel.order] = by_row
        return cast(Array, reordered)

    # Padding, at -1, lands in a spare place at the end.
    cells = aligned(panel.n_rows + 1, dtype=np.int32)
    numbers = np.arange(len(placed), dtype=np.int32)
    in_slices(lambda part: cells.put(placed[part], numbers[part]), len(placed), len(placed))
    rows = RowIndex(in_table_order(cells[:-1]), in_table_order(panel.subject.astype(np.int32)))
    if panel.given is not None and panel.given.any():
        rows = rows._replace(is_given=in_table_order(panel.given))
    return rows._replace(leading=leading)


@on_template
def _totals(model: HMM, panel: Panel, masks: StateMasks, factor_rows: list[np.ndarray]) -> Totals:
    """Return the counts of rows, subjects and scored visits, and the states that are known."""
    is_counted = True if masks.allowed is None else masks.allowed[:, : model.n_states].any(1)
    if panel.is_closing.any():
        is_counted = is_counted & (~panel.is_closing | holds_visit(model, panel))
    if panel.given is not None:
        is_counted = is_counted & ~panel.given
    if not (has_record := _has_record(model, panel, factor_rows)).all():
        is_counted = is_counted & has_record
    counts = (
        panel.lengths
        if is_counted is True
        else np.add.reduceat(is_counted, panel.starts, dtype=int)
    )
    visits = float((panel.weight * counts).sum())
    if not model.factors():  # A subject counts even if all it has is a blank row and an entry.
        visits = max(visits, float(panel.weight.sum()))
    known = [] if panel.state is None else states_in_use(panel.state, panel.state_sets)
    squares, are_sampled = float((panel.weight**2).sum()), bool((panel.weight % 1).any())
    return Totals(panel.n_rows, float(panel.weight.sum()), visits, known, squares, are_sampled)


def _has_record(
    model: HMM, panel: Panel, factor_rows: list[np.ndarray]
) -> Bool[np.ndarray, " rows"]:
    """Return which rows hold something that the model scores: a value, a state or a flag."""
    has_record = panel.has_state
    for endpoint in model.endpoints:
        has_record |= ~np.isnan(panel.flags(endpoint.column))
    for factor, rows in zip(model.emission.factors(), factor_rows, strict=False):
        if has_record.all():
            break
        scored = slice(None) if len(rows) == panel.n_rows else rows
        for values in factor.features(panel).values():
            has_record[scored] |= ~np.isnan(values[scored])
    return has_record


def given_rows(panel: Panel) -> Panel | None:
    """Return the panel of the leading rows that are conditioned on, if there are any."""
    return None if panel.given is None or not panel.given.any() else panel.keeping(panel.given)


def _groups(
    model: HMM, panel: Panel, masks: StateMasks, executor: Executor
) -> tuple[list[Group], Int[np.ndarray, " cells"]]:
    """Return the groups, on the host, and the sorted row that each of their cells holds."""
    workers = executor.threads * executor.n_devices
    cells, cut = block_cells(model, panel), cutting(model, panel, masks)
    packings = pack(panel.lengths, cells=cells, workers=workers, cut=cut)
    packings = [packing.padded(executor.n_devices) for packing in packings]
    groups = [lay_out(model, panel, masks, packing) for packing in packings]
    return groups, np.concatenate([packing.index.ravel() for packing in packings])
