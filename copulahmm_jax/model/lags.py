"""The rows that a model with lags scores, and the values from which its lags start."""

from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jaxtyping import Int, PyTree

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.held_back import HeldBack, first_rows, leading_count, whole_of
from copulahmm_jax.data.lags import Lag, deepest, lags_among
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import counted
from copulahmm_jax.emissions.missingness import Missingness
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.hmm import HMM, on_template
from copulahmm_jax.model.open_gaps import follows_at_once, holds_visit
from copulahmm_jax.model.state_masks import flags_visits
from copulahmm_jax.parameters.regression import regressions_of


def lags_of(part: PyTree) -> tuple[Lag, ...]:
    """Return the lags that the formulas of a model's part read."""
    return lags_among(column for r in regressions_of(part) for column in r.design.columns)


def fed_back(model: HMM) -> tuple[str, ...]:
    """Return the measured columns whose lags the model reads."""
    sources = (lag.source for lag in model.lags)
    return tuple(dict.fromkeys(name for name in sources if name in model.measured_columns))


def lags_for_values(model: HMM) -> list[str]:
    """Return the lags that only the measured values read, and a row without any does not need."""
    parts = jax.tree.leaves(model.emissions(), lambda node: isinstance(node, Missingness))
    others = (
        model.stored_initial,
        model.transitions,
        [p for p in parts if isinstance(p, Missingness)],
    )
    return [lag.name for lag in model.lags if lag not in lags_of(others)]


def n_leading_rows(model: HMM, panel: Panel) -> int:
    """Return how many of each subject's rows the model does not score in this panel."""
    return max(deepest(model.lags), leading_count(panel))


def scored_rows(model: HMM, panel: Panel) -> Panel:
    """Return the panel without the leading rows, or raise if an endpoint would be lost there."""
    if not (n_leading := n_leading_rows(model, panel)):
        return panel
    whole = whole_of(panel)
    for lag in model.lags:
        if whole.has_column(lag.name):
            raise DataError(
                f"The table has a column {lag.name!r}, which in a formula means an earlier value "
                f"of {lag.source!r}. Rename the column."
            )
    number = np.arange(whole.n_rows) - whole.starts[whole.subject]
    for endpoint, on_visit in zip(model.endpoints, flags_visits(model, whole), strict=True):
        least = n_leading + (not on_visit)
        if (rows := np.flatnonzero((whole.flags(endpoint.column) == 1) & (number < least))).size:
            problem = (
                f"the {first_rows(n_leading)} can only supply lags, and this subject "
                "reached the endpoint without a scored visit. The model is of those who live to "
                f"have one. Keep them with panel.subset(panel.ids[panel.lengths > {least}])."
            )
            raise whole.error(rows, endpoint.column, problem)
    held = cast(HeldBack, HeldBack.of(panel, n_leading))
    scored_with = tuple((name, model.measured_columns) for name in lags_for_values(model))
    is_same = held.scored_with == scored_with
    return held if is_same else replace(held, scored_with=scored_with, _cache={})


def last_visits(model: HMM, panel: Panel) -> Int[np.ndarray, " subjects"]:
    """Return each subject's last row that is neither an entry nor just the close of follow-up."""
    is_end = panel.is_closing & ~holds_visit(model, panel)
    for endpoint in (e for e in model.endpoints if panel.has_column(e.column)):
        if not endpoint.after_visit or follows_at_once(model, endpoint, panel):
            is_end |= panel.flags(endpoint.column) == 1
    return panel.lasts - is_end[panel.lasts]


def check_has_scored_visits(model: HMM, panel: Panel) -> None:
    """Raise if some subject has no visit after its leading rows, and so no state to go on from."""
    if not (n_leading := n_leading_rows(model, panel)):
        return
    is_short = last_visits(model, panel) - panel.starts + leading_count(panel) < n_leading
    if is_short.any():
        least = panel.lengths[is_short].max()
        problem = (
            f"the {first_rows(n_leading)} can only supply lags, and this subject has no "
            "later visit to look ahead from. Leave such subjects out, with "
            f"panel.subset(panel.ids[panel.lengths > {least}])."
        )
        raise panel.error(panel.lasts[is_short], None, problem)


@on_template
def check_chain_has_no_lags(model: HMM, work: str) -> None:
    """Raise if the moves read a lag, which `work` would have to hold fixed."""
    if lags := [lag.name for lag in lags_of(model.transitions)]:
        raise ModelError(
            f"{work} follows the chain beyond the rows, where it would have to hold {lags} fixed. "
            "Use forecast() or simulate(), which feed values back."
        )


def with_leading_rows(model: HMM, scored: Panel) -> Panel:
    """Return the panel of the `scored_rows` and of those leading rows that the lags read."""
    return HeldBack.of(whole_of(scored), leading_count(scored) - deepest(model.lags))


def with_first_values(design: Design, panel: Panel) -> Design:
    """Return the design with quantiles of the leading values that its lags read in the panel."""
    if not isinstance(panel, HeldBack):
        return design
    orders = {lag.source: lag.order for lag in sorted(lags_among(design.columns))}
    first_values = (
        (source, tuple(panel.first_values(source, order + 1) for order in range(highest)))
        for source, highest in orders.items()
    )
    return replace(design, first_values=tuple(first_values))


def describe_leading_rows(model: HMM, panel: Panel | None) -> list[str]:
    """Return a sentence on any rows and subjects that the likelihood leaves out."""
    if not (count := deepest(model.lags) if panel is None else n_leading_rows(model, panel)):
        return []
    line = f"Not scored, and read only as lags: each subject's {first_rows(count)}"
    if panel is not None and (n_short := int((whole_of(panel).lengths <= count).sum())):
        line += f", and so {counted(n_short, 'subject')} with no later row"
    return [line]
