"""The gap that is still open when follow-up closes, and the parts of a model that score it."""

from collections import OrderedDict
from collections.abc import Collection, Iterator

import jax
import numpy as np
from jaxtyping import Bool

from copulahmm_jax.data.closing import GAP, STAY
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import AbstractEmission, Gated, Joint, Product
from copulahmm_jax.emissions.mixture import EmissionMixture
from copulahmm_jax.margins import AbstractMargin, Censored, ZeroInflated
from copulahmm_jax.margins.base import is_off_grid
from copulahmm_jax.margins.wrappers import AbstractWrapper, layers_of
from copulahmm_jax.model.hmm import HMM, Endpoint, for_each_class
from copulahmm_jax.model.reorder import take_states
from copulahmm_jax.parameters.part import map_parameters

Mask = Bool[np.ndarray, " rows"]


def margins_of(emission: AbstractEmission | None, column: str) -> Iterator[AbstractMargin | None]:
    """Yield the margin of each part that scores the column, and None for a part that has none."""
    if emission is None or column not in emission.value_columns:
        return
    if isinstance(emission, Joint):
        yield emission.margins[column]
    elif isinstance(emission, Product):
        for part in emission.emissions:
            yield from margins_of(part, column)
    elif isinstance(emission, EmissionMixture):
        for part in emission.components:
            yield from margins_of(part, column)
    elif isinstance(emission, Gated) and column != emission.column:
        for branch in emission.branches.values():
            yield from margins_of(branch, column)
    else:
        yield None


def right_flag(margin: AbstractMargin | None) -> str | None:
    """Return the column that marks the margin's right-censored cells, if it has one."""
    layers = layers_of(margin) if isinstance(margin, AbstractWrapper) else []
    return next((layer.right_flag for layer in layers if isinstance(layer, Censored)), None)


def right_flags(model: HMM) -> dict[str, str]:
    """Return the flag of each column that some part of the model takes to be right-censored."""
    return {
        column: flag
        for emission in model.emissions()
        for column in emission.value_columns
        for flag in map(right_flag, margins_of(emission, column))
        if flag is not None
    }


def time_columns(model: HMM) -> list[str]:
    """Return the measured columns that are known to hold time between rows."""
    return [column for column in model.measured_columns if column == GAP or column in model.clock]


def open_cells(model: HMM, panel: Panel) -> dict[str, Mask]:
    """Return, by column, the last rows on which follow-up ended before the value was reached.

    These are the right-censored cells of closing rows, and of `time_columns` on any last row.
    """
    times = time_columns(model)
    return {
        column: (panel.flags(flag) == 1)
        & ~panel.is_blank(column)
        & (~panel.goes_on if column in times else panel.is_closing)
        for column, flag in right_flags(model).items()
        if column in times or panel.closing
    }


def holds_visit(model: HMM, panel: Panel) -> Mask:
    """Return the rows with a known state, or with a measurement that is not an open cell."""
    is_visit = panel.has_state
    is_open = open_cells(model, panel)
    for column in model.measured_columns:
        is_visit |= ~(panel.is_blank(column) | is_open.get(column, False))
    return is_visit


def has_bare_closing_rows(panel: Panel) -> bool:
    """Return whether some column that every first visit fills is blank on every closing row."""
    blanks = map(panel.is_blank, panel.columns)
    return any(blank[panel.is_closing].all() and not blank[panel.starts].any() for blank in blanks)


def visit_columns(model: HMM, panel: Panel) -> set[str]:
    """Return the columns in which a value shows that the row's visit took place."""
    columns = {*model.measured_columns} - {*time_columns(model), *open_cells(model, panel)}
    return columns.union([STAY] * panel.has_column(STAY))


def closing_visits(model: HMM, panel: Panel) -> Mask:
    """Return the closing rows that are a subject's last visit, so that their gap is finished."""
    is_visit = np.zeros(panel.n_rows, bool)
    for column in visit_columns(model, panel):
        is_visit |= panel.is_closing & ~panel.is_blank(column)
    return is_visit & (is_visit.any() and not has_bare_closing_rows(panel))


def open_columns(model: HMM, panel: Panel) -> set[str]:
    """Return `gap`, and the other columns that the model censors on closing rows."""
    flag = panel.roles.get("censored")
    return {
        GAP,
        *(
            column
            for column, marker in right_flags(model).items()
            if marker == flag and column != STAY
        ),
    }


def are_entries(model: HMM, panel: Panel, flagged: Mask, scored: Collection[str] = ()) -> bool:
    """Return whether the `flagged` rows are entries to an endpoint, and not visits.

    Such a row is its subject's last but not its first, and has no values but a gap and the `scored`
    columns.
    """
    if not flagged.any() or (flagged & (panel.goes_on | ~np.roll(panel.goes_on, 1))).any():
        return False
    columns = {*model.measured_columns, *[STAY] * panel.has_column(STAY)}
    columns -= {*open_columns(model, panel), *scored}
    return all(panel.is_blank(column)[flagged].all() for column in columns)


def follows_at_once(model: HMM, endpoint: Endpoint, panel: Panel) -> bool:
    """Return whether the endpoint has rows of its own that only say how a visit ended.

    Where the table does not say how long after the visit they come, `after_visit` declares it.
    """
    if panel.closing is None:
        return False
    if panel.closing.follows_at_once(endpoint.column):
        return True
    if not (endpoint.after_visit and panel.has_column(endpoint.column)):
        return False
    flagged = panel.flags(endpoint.column) == 1
    return are_entries(model, panel, flagged) and not (panel.waits[flagged] > 0).any()


@for_each_class
def with_open_gaps(model: HMM, panel: Panel) -> HMM:
    """Return the model with the parts that the gaps of closing rows and of entries need.

    An endpoint whose rows hold a gap gets a margin for it, of the hidden states' family. Every
    margin of `gap` is then right-censored on the closing rows. Other parameters are unchanged.
    """
    template = next(margins_of(model.emission, GAP), None)
    if template is None:
        return model
    endpoints = tuple(_with_entry_gap(e, template, model, panel) for e in model.endpoints)
    return censoring_open_gaps(model.replace(endpoints=endpoints), panel)


def censoring_open_gaps(model: HMM, panel: Panel) -> HMM:
    """Return the model with every margin of `gap` right-censored, if closing rows leave it open."""
    if panel.closing is None or GAP not in model.measured_columns:
        return model
    has_gap, flag = panel.is_closing & ~panel.is_blank(GAP), panel.closing.column
    # Where another cell is open, the gap is a finished part of the same step.
    finished = [cells for column, cells in open_cells(model, panel).items() if column != GAP]
    if not has_gap.any() or (has_gap & np.any([closing_visits(model, panel), *finished], 0)).any():
        return model

    def censored(node: object) -> object:
        if not isinstance(node, Joint):
            return node
        margin = node.margins.get(GAP)
        if isinstance(margin, Censored):
            margin = margin.replace(right_flag=margin.right_flag or flag)
        elif margin is None or margin.is_censored:
            return node
        else:
            margin = Censored(margin, flag)
        # A copula checks the number of its censored columns.
        return Joint(OrderedDict(node.margins, **{GAP: margin}), node.copula)

    return jax.tree.map(censored, model, is_leaf=lambda node: isinstance(node, Joint))


def _with_entry_gap(
    endpoint: Endpoint, template: AbstractMargin, model: HMM, panel: Panel
) -> Endpoint:
    """Return the endpoint with a margin for `gap` like `template`, if its rows hold gaps."""
    scored = () if endpoint.emission is None else endpoint.emission.value_columns
    if endpoint.after_visit or GAP in scored:
        return endpoint
    flagged = panel.flags(endpoint.column) == 1
    gaps = panel.numbers(GAP)[flagged]
    if not ((gaps > 0).any() and are_entries(model, panel, flagged, scored)):
        return endpoint
    one_state = take_states(HMM(Joint({GAP: template}), model.n_states), np.arange(1)).emission
    assert isinstance(one_state, Joint)
    margin = map_parameters(lambda p: p.reset(), one_state.margins[GAP])
    # A death in hospital has a gap of exactly 0.
    if (gaps == 0).any() and not margin.has_zero_mass:
        step = margin.spacing if margin.is_rounded else None
        if step and isinstance(margin, AbstractWrapper) and is_off_grid(gaps, step).any():
            margin = layers_of(margin)[-1]
        if isinstance(margin, Censored):
            margin = margin.replace(margin=ZeroInflated(margin.margin))
        else:
            margin = ZeroInflated(margin)
    gap_emission = Joint({GAP: margin})
    emission = (
        gap_emission if endpoint.emission is None else Product(endpoint.emission, gap_emission)
    )
    return Endpoint(endpoint.column, emission=emission)
