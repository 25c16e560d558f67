"""Encoding a panel's rows as the blocks that one model structure reads."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from copulahmm_jax.chains.base import WithCovariates
from copulahmm_jax.chains.changing import Gaps
from copulahmm_jax.data.cores import aligned, at_index, side_by_side
from copulahmm_jax.data.packing import Chunking, Packing, round_up
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.emissions.base import Index
from copulahmm_jax.emissions.scorable import check_cells
from copulahmm_jax.engine.blocks import Block, Encoded, Group, Several, ages_for, signature
from copulahmm_jax.engine.executor import Executor
from copulahmm_jax.engine.objective import Priors
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.advancing import check_periods, moments_read, within_gaps
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.covariates import course_on, learn_designs, terms_on, with_levels
from copulahmm_jax.model.follow_up import check_rows
from copulahmm_jax.model.hmm import HMM, on_template
from copulahmm_jax.model.lags import scored_rows
from copulahmm_jax.model.state_masks import StateMasks, allowed_states, flags_visits
from copulahmm_jax.numerics.hardware import tuning
from copulahmm_jax.numerics.lattice import CAPACITY
from copulahmm_jax.parameters.part import Part, layouts_of
from copulahmm_jax.parameters.regression import encode_terms, is_awaiting, regressions_of
from copulahmm_jax.parameters.term import PseudoRows

# The work on a block takes up to about this many bytes for each row and state.
BYTES_A_CELL = 2000
# No array of a block is to be larger than this many times its log densities.
WIDEST_ARRAY = 16
# The room for nodes of random effects that all subjects of a block have together.
NODES_A_BLOCK = 2**20

SAMPLE_ROWS = 4096


class Sample(NamedTuple):
    """One block of rows from which starting values are found.

    `scores` are the columns' normal scores, 0 where missing, and `nearby` their averages over each
    row and its neighbours. `allowed` is False throughout on padding.
    """

    scores: Float[Array, "columns rows"]
    nearby: Float[Array, "columns rows"]
    visit: Float[Array, " rows"]
    allowed: Bool[Array, "states rows"]
    encoded: Encoded
    shared: list[PyTree]
    # For a model with members, whose each row is.
    subject: Int[Array, " rows"] | None = None


def _check_none_carried(model: HMM, panel: Panel) -> None:
    """Raise if the panel has filled in a column that the model would score as if it were seen."""
    if carried := {*map(folded, panel.reading.get("carry_forward", ()))}:
        scored = [*model.measured_columns, *(endpoint.column for endpoint in model.endpoints)]
        if column := next((name for name in scored if folded(name) in carried), None):
            raise DataError(
                f"The model scores {column!r}, so values that are carried forward would count as "
                "new observations. Leave its blanks as they are. To use it as a covariate too, "
                "carry forward a copy of the column.",
                column=column,
            )


def checked(
    model: HMM, panel: Panel, standardise: bool = True
) -> tuple[HMM, Panel, StateMasks, list[np.ndarray], Callable[[], Priors]]:
    """Check every row against the model, and learn what the model leaves to the data.

    Returns the model with its levels and designs, the panel as the model reads it, the states that
    each row may be in, the rows that each factor scores, and a function that summarises them as
    priors without pseudo-rows.
    """
    panel = scored_rows(model, panel)
    whole = with_levels(model, panel)
    model = whole.template
    _check_none_carried(model, panel)
    check_rows(model, panel)
    masks = allowed_states(model, panel)
    if masks.allowed is not None and regressions_of(model.endpoints):
        panel = panel.ending_at(masks.allowed[:, model.n_states :].any(1) & ~panel.goes_on)
    _, indices = route(model, panel, masks, np.arange(panel.n_rows, dtype=np.int32)[None])
    factor_rows = [index[0] if index.min() >= 0 else index[index >= 0] for index in indices]
    if regressions_of(whole):
        rows = [panel.starts, np.flatnonzero(masks.steps.is_taken), *factor_rows]
        check_periods(model, panel)
        whole = learn_designs(whole, panel, rows, standardise)
        model = whole.template
        if paces := within_gaps(model, panel.time_column):
            # These raise if a term is undefined within a gap, or switches at an unknown time.
            terms_on(model.transitions, *moments_read(panel, rows[1], paces))
            course_on(model, panel, rows[1][:1], paces).breaks()
    factors = zip(model.factors(), factor_rows, strict=True)
    summaries = [check_cells(factor, panel, rows) for factor, rows in factors]
    for_transitions = model.transitions.summarise(masks.steps)

    def priors() -> Priors:
        spreads = side_by_side(operator.call, summaries, sum(map(len, factor_rows)))
        return flat_priors(whole, for_transitions, spreads)

    return whole, panel, masks, whole.by_factor(factor_rows), priors


def flat_priors(
    model: HMM, for_transitions: PyTree = None, for_factors: Sequence[PyTree] | None = None
) -> Priors:
    """Return priors without pseudo-rows, given any summaries of the data by the template."""

    def flat(n_states: int, summary: PyTree) -> PseudoRows:
        return PseudoRows(cast(Array, np.zeros(n_states)), summary)

    factors = model.template.factors()
    pairs = zip(factors, for_factors or [None] * len(factors), strict=True)
    emission = model.by_factor([flat(factor.n_states, summary) for factor, summary in pairs])
    chain = flat(0, None), flat(0, for_transitions)
    first, moves = chain if model is model.template else map(Several, model.by_chain_term(*chain))
    return Priors(first, moves, emission)


@on_template
def block_cells(model: HMM, panel: Panel | None, is_cut: bool = False) -> int:
    """Return about how many rows a block should hold: of this panel, or of any data."""
    size = int(min(tuning().block_size, Executor().memory / BYTES_A_CELL))
    states = model.state_map.size
    cells = max(size // max(states, 4), 2048)
    # Larger blocks of cut sequences hold longer chunks, and so leave fewer to join.
    cells = cells if is_cut else min(cells, tuning().block_rows)
    widest = max(
        (
            (len(f.columns) ** 2 if panel is None else f.row_size(panel)) * f.n_states
            for f in model.factors()
        ),
        default=states,
    )
    if model.transitions.is_timed or regressions_of(model.transitions):
        widest = max(widest, 10 * states**2)
    large = [term.score_size * states for term in model.terms() if term.is_large]
    widest = max([widest, *large])
    if model.n_effects:
        slots, length = CAPACITY[model.n_effects], 4 if panel is None else panel.lengths.mean()
        cells = min(cells, max(int(NODES_A_BLOCK * min(length, 8) / slots), 64))
    return min(cells, max(WIDEST_ARRAY * size // widest, 256))


def row_work(model: HMM) -> int:
    """Return about what a row costs: 1 for each state, and for each parameter scored by row."""
    by_row = [term for term in model.terms() if not term.is_exact]
    by_row += [model.transitions] if model.template.transitions.is_timed else []
    work = model.state_map.size + sum(layout.n_free for layout in layouts_of(by_row))
    return work * 30**model.n_effects  # A subject has about so many nodes.


def cutting(model: HMM, panel: Panel, masks: StateMasks) -> Chunking | None:
    """Return the rule for cutting sequences in time, or None if they must stay whole.

    They must if the evidence of some row reads the row before, or if the model has members.
    """
    if model.has_members:
        return None
    tuned, cells = tuning(), block_cells(model, panel, is_cut=True)
    rule = Chunking(tuned.cut_from_rows, tuned.cut_below_lanes, tuned.longest_chunk, cells)
    looks_back = any(mask is not None for mask in (masks.exits, masks.records, masks.unfinished))
    looks_back |= model.transitions.counts_ages
    return None if looks_back or model.state_map.size > tuned.cut_up_to_states else rule


def lay_out(model: HMM, panel: Panel, masks: StateMasks, packing: Packing) -> Group:
    """Return the panel's rows, encoded and in the places that `packing` gives them, on the host."""
    whole, model = model, model.template
    index, starts = packing.index, packing.first.reshape(len(packing.first), -1)
    flat, is_row = index.reshape(len(index), -1), index >= 0
    encoded, shared = encode(model, panel, masks, flat)
    is_even = (panel.weight == panel.weight[0]).all()
    weight = panel.weight[0] if is_even else at_index(panel.weight[panel.subject], index)
    arrays = {"starts": starts, "weight": np.multiply(weight, is_row, out=aligned(*index.shape))}
    if masks.allowed is not None:
        padding = np.arange(len(model.state_names)) < model.n_states
        allowed = np.where(flat[..., None] >= 0, masks.allowed[flat], padding)
        arrays["allowed"] = allowed.swapaxes(1, 2)
    if masks.exits is not None:
        arrays["exits"] = np.where(is_row, masks.exits[index], 0).astype(np.int32)
    if masks.records is not None:
        arrays["records"] = (masks.records[index] & is_row[..., None]).swapaxes(2, 3)
    if masks.unfinished is not None:
        arrays["unfinished"] = masks.unfinished[index] & is_row

    def with_terms(part: Part, cells: PyTree, is_read: np.ndarray) -> PyTree:
        terms = [encode_terms(r, panel, np.where(is_read, flat, -1)) for r in regressions_of(part)]
        return WithCovariates(cells, cast(list[Array], terms)) if terms else cells

    transitions, paces = None, within_gaps(model, panel.time_column)
    if model.transitions.is_timed or regressions_of(model.transitions):
        steps = masks.steps.at(flat)
        transitions = model.transitions.encode(steps)
        if paces:
            read = np.flatnonzero(masks.steps.is_taken)
            course = jax.tree.map(lambda x: x[flat], course_on(model, panel, read, paces))
            subjects = np.where(flat >= 0, panel.subject[flat], -1)
            course = course.awaiting(*regressions_of(model.transitions), subjects)
            transitions = Gaps(course, *transitions)
        else:
            transitions = with_terms(model.transitions, transitions, steps.is_taken)
    blocks = Block(
        encoded=encoded,
        initial=with_terms(model.stored_initial, None, starts),
        transitions=transitions,
        **cast(dict[str, Array], arrays),
    )
    if isinstance(whole, LatentClasses):
        blocks = blocks._replace(membership=with_terms(whole.membership, None, starts))
    designs = tuple(regression.design for regression in regressions_of(whole))
    leaving = cast(Array | None, masks.leaving)
    n_ages = ages_for(model, min(int(panel.lengths.max()), index.shape[1]))
    group = Group(blocks, shared, leaving, signature(whole), designs, packing.is_cut, n_ages=n_ages)
    if whole.has_members:
        sequence, n_places = packing.sequences()
        # The last entry is for the padding, whose subject is -1.
        places = np.full(panel.n_subjects + 1, n_places - 1, np.int32)
        places[panel.subject[index[is_row]]] = sequence[is_row]
        blocks = jax.tree.map(
            lambda node: (
                node._replace(subjects=places[node.subjects]) if is_awaiting(node) else node
            ),
            blocks._replace(sequence=sequence),
            is_leaf=is_awaiting,
        )
        group = replace(group, blocks=blocks, n_places=n_places)
    return group.timed_by(model, panel.time_column)


@on_template
def route(
    model: HMM, panel: Panel, masks: StateMasks, index: Index
) -> tuple[list[PyTree], list[Index]]:
    """Return each emission's routing, and the rows that each factor scores."""
    routings, indices = [], []
    for emission, states in zip(model.emissions(), model.emitting_states(), strict=True):
        emitted = index
        if masks.allowed is not None:
            emitted = np.where(np.asarray(masks.allowed[:, states].any(1))[index], index, -1)
        routing, by_factor = emission.route(panel, emitted)
        routings.append(routing)
        indices += by_factor
    return routings, indices


@on_template
def encode(
    model: HMM, panel: Panel, masks: StateMasks, index: Index
) -> tuple[Encoded, list[PyTree]]:
    """Return the rows at `index` as the factors read them, and what each factor's blocks share."""
    routings, indices = route(model, panel, masks, index)
    factors = zip(model.factors(), indices, strict=True)
    encoded = [factor.encode(panel, rows) for factor, rows in factors]
    return Encoded(routings, [cells for cells, _ in encoded]), [shared for _, shared in encoded]


def take_sample(model: HMM, panel: Panel, masks: StateMasks) -> Sample:
    """Return the rows from which starting values are found: all, or a fixed random sample."""
    has_members, model = model.has_members, model.template
    columns = {k: v for f in model.emission.factors() for k, v in f.features(panel).items()}
    for endpoint, is_after in zip(model.endpoints, flags_visits(model, panel), strict=True):
        # States can differ in nothing but what follows them.
        flags = panel.flags(endpoint.column)
        columns[endpoint.column] = np.nan_to_num(flags if is_after else np.roll(flags, -1))
    columns = columns or {"": np.zeros(panel.n_rows)}  # Clustering needs something to read.
    rows = _sampled_rows(panel, [*columns.values()])
    neighbours = np.clip(rows + np.array([[0], [-1], [1]]), 0, panel.n_rows - 1)
    neighbours = np.where(panel.subject[neighbours] == panel.subject[rows], neighbours, rows)
    scores = np.zeros((len(columns), *neighbours.shape))
    for j, column in enumerate(columns.values()):
        values = column[neighbours]
        ranked = np.sort(values[0][~np.isnan(values[0])])
        ranks = ranked.searchsorted(values, "left") + ranked.searchsorted(values, "right")
        scores[j] = np.where(np.isnan(values), 0, _normal_scores(len(ranked))[ranks])

    index = np.full((1, round_up(len(rows), 1)), -1)
    index[0, : len(rows)] = rows
    scores = np.pad(scores, ((0, 0), (0, 0), (0, index.size - len(rows))))
    allowed = np.ones((1, 1), bool) if masks.allowed is None else masks.allowed[index[0]].T
    allowed = np.broadcast_to(allowed & (index >= 0), (len(model.state_names), index.size))
    visit = (index - panel.starts[panel.subject[index]])[0].astype(float)
    arrays = cast(list[Array], [scores[:, 0], scores.mean(1), visit, allowed])
    encoded, shared = encode(model, panel, masks, index)
    subject = cast(Array, panel.subject[index[0]]) if has_members else None
    return Sample(arrays[0], arrays[1], arrays[2], arrays[3], encoded, shared, subject)


def _sampled_rows(panel: Panel, columns: Sequence[np.ndarray]) -> Int[np.ndarray, " rows"]:
    """Return up to `SAMPLE_ROWS` rows, which do not depend on the subjects' names or order.

    The subjects are sorted by a weighted sum of their cells, so only subjects that are alike tie.
    """
    rng, key = np.random.default_rng(0), np.zeros(panel.n_rows)
    # Times in nanoseconds would round the other cells away.
    time = panel.time / max(abs(panel.time).max() / 1e6, 1)
    for column in (*columns, time, *([] if panel.state is None else [panel.state])):
        key += rng.uniform(1, 2) * np.where(np.isfinite(column), column, -1)
    key *= rng.uniform(1, 2, panel.lengths.max())[np.arange(len(key)) - panel.starts[panel.subject]]
    subjects = np.argsort(np.add.reduceat(key, panel.starts))
    ends = panel.lengths[subjects].cumsum()
    places = rng.choice(panel.n_rows, min(panel.n_rows, SAMPLE_ROWS), replace=False)
    chosen = ends.searchsorted(places, "right")
    return panel.lasts[subjects[chosen]] + 1 + places - ends[chosen]


@functools.lru_cache(1)
def _normal_scores(count: int) -> Float[np.ndarray, " ranks"]:
    """Return the normal scores of the ranks 1/2, 1, 3/2 and so on, among `count` values."""
    # SciPy's faster function would take longer to import.
    shares = np.arange(1, 2 * count + 2) / (2 * count + 2)
    return np.fromiter(map(NormalDist().inv_cdf, shares.tolist()), float)
