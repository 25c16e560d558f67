"""How a panel was observed, for simulated data to copy: follow-up, censoring, missing cells."""

from collections.abc import Hashable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from copulahmm_jax.data.closing import GAP
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import Gated, Joint, Missingness
from copulahmm_jax.margins.wrappers import Censored
from copulahmm_jax.model.closing import Ends
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import follows_at_once
from copulahmm_jax.model.state_masks import allowed_states, flags_visits

Rows = Int[np.ndarray, " rows"]
Mask = Bool[np.ndarray, " rows"]
Kind = TypeVar("Kind")


class CensoringLimits:
    """The limit at which each observation would have been censored, which only some show.

    The others draw a limit, at or past their value, from the reverse Kaplan-Meier estimate.
    """

    def __init__(
        self, values: Float[np.ndarray, " items"], is_censored: Bool[np.ndarray, " items"]
    ):
        self.values, self.is_censored = values, is_censored
        limits, counts = np.unique(values[is_censored], return_counts=True)
        seen = np.sort(values[~np.isnan(values)])
        beyond = len(seen) - seen.searchsorted(limits, "right")
        self.limits = np.append(limits, np.inf)
        self.survival = np.cumprod(np.append(1, beyond / (beyond + counts)))

    def probability_of_reaching(self, values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Return the probability that a limit is no less than each value."""
        return self.survival[self.limits[:-1].searchsorted(values)]

    def draw(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return each item's limit: its value if it is censored, and otherwise a draw."""
        values = self.values[items]
        first = self.limits[:-1].searchsorted(values)
        survival = self.survival[first] * (1 - rng.random(len(values)))
        drawn = self.limits[
            np.maximum((-self.survival[1:]).searchsorted(-survival, "right"), first)
        ]
        return np.where(self.is_censored[items], values, drawn)

    def draw_in_range(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the limits of `draw`, cut back to the largest value that was observed."""
        return np.minimum(self.draw(items, rng), self.values.max())


class _Plan(NamedTuple):
    """The rows on which a replicate is simulated."""

    subject: Rows
    time: Float[np.ndarray, " rows"]
    source: Rows
    """The row of the data whose covariates it has."""
    pattern: Rows
    """The row of the data whose missing cells and censoring it has."""


class FollowUp:
    """Draws the rows on which each subject would have been seen, had they reached no endpoint.

    Ending at the real endpoint would leave a replicate fewer rows than the data, and errors too
    wide.
    """

    def __init__(self, model: HMM, panel: Panel):
        model = model.template
        has_ended, is_entry, is_at_once = np.zeros((3, panel.n_rows), bool)
        for endpoint, is_after in zip(model.endpoints, flags_visits(model, panel), strict=True):
            has_ended |= (is_flagged := panel.flags(endpoint.column) == 1)
            is_entry |= is_flagged & (not is_after)
            is_at_once |= is_flagged & follows_at_once(model, endpoint, panel)
        lasts, lengths = panel.lasts, panel.lengths.astype(float)
        self.ends, self.closes = Ends.of(model, panel), np.zeros(panel.n_subjects, bool)
        if self.ends is not None:
            is_entry[lasts] |= self.ends.closes
            self.closes = self.ends.closes | has_ended[lasts]
            # Had they lived, a closing row would have come after the visit or the finished step.
            is_finished = ~is_at_once[lasts] & (not model.transitions.is_timed)
            lengths += has_ended[lasts] & (is_finished | ~is_entry[lasts])
            self.budgets = CensoringLimits(self.ends.budget, ~has_ended[lasts])
            self.elapsed = panel.time - panel.time[panel.starts][panel.subject]
            self.durations = CensoringLimits(self.elapsed[lasts], ~has_ended[lasts])
        self.panel, self.n_living = panel, panel.lengths - is_entry[lasts]
        self.lengths = CensoringLimits(lengths, ~has_ended[lasts])
        self.gaps = np.diff(panel.time, prepend=np.nan)
        self.gaps[panel.starts] = np.nan
        # Added rows borrow from ordinary ones, in the middle of a history if there are any.
        is_later = ~np.isnan(self.gaps)
        is_middle = is_later & panel.goes_on
        choices = is_middle, is_later & ~is_entry, ~is_entry
        self.donors = np.flatnonzero(next(choice for choice in choices if choice.any()))

    def plan(self, subjects: np.ndarray, rng: np.random.Generator) -> _Plan:
        """Return the rows of these subjects, extended past any endpoint that they reached."""
        panel = self.panel
        lengths = self.lengths.draw_in_range(subjects, rng).astype(int)
        subject, starts = np.repeat(np.arange(len(subjects)), lengths), lengths.cumsum() - lengths
        visit, original = np.arange(len(subject)) - starts[subject], subjects[subject]
        source = panel.starts[original] + np.minimum(visit, self.n_living[original] - 1)
        is_added = visit >= self.n_living[original]
        pattern = np.where(is_added, rng.choice(self.donors, len(subject)), source)
        gaps = np.nan_to_num(self.gaps[pattern]) * is_added
        # The visit that an entry forestalled was due no earlier than the entry.
        is_entry = is_added & (visit < panel.lengths[original])
        gaps[is_entry] = np.maximum(gaps[is_entry], self.gaps[source[is_entry] + 1])
        elapsed = np.where(is_added & (gaps == 0), 1, gaps).cumsum()
        elapsed -= elapsed[starts][subject]
        if self.ends is not None:
            # The added rows fill the time until follow-up closes.
            lasts = starts + lengths - 1
            left = self.durations.draw_in_range(subjects, rng) - self.elapsed[source[lasts]]
            is_scaled = (elapsed[lasts] > 0) & (left > 0)
            elapsed *= np.divide(left, elapsed[lasts], np.ones(len(left)), where=is_scaled)[subject]
        return _Plan(subject, panel.time[source] + elapsed, source, pattern)

    def closing_columns(
        self, subjects: np.ndarray, plan: _Plan, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return the columns, if any, with which a design closes these subjects' follow-up."""
        if self.ends is None:
            return {}
        closes = (np.diff(plan.subject, append=-1) != 0) & self.closes[subjects][plan.subject]
        columns: dict[str, np.ndarray] = {self.panel.roles["censored"]: closes}
        if self.ends.column is not None:
            budgets = self.budgets.draw_in_range(subjects, rng)
            columns[self.ends.column] = closes * budgets[plan.subject]
        return columns


class _Censoring(NamedTuple):
    """How a column was censored: from above if `side` is 1, and from below if it is -1."""

    column: str
    flag: str
    side: int
    limits: CensoringLimits

    def apply(
        self, columns: dict[Hashable, np.ndarray], pattern: Rows, rng: np.random.Generator
    ) -> None:
        """Censor simulated `columns` in place, at the limits of the data's rows `pattern`."""
        values, limits = self.side * columns[self.column], self.limits.draw(pattern, rng)
        # Above a bound excludes it, and at most a bound includes it.
        is_censored = values > limits if self.side > 0 else values >= limits
        is_censored &= ~np.isnan(columns[self.flag].astype(float))
        columns[self.column] = self.side * np.where(is_censored, limits, values)
        columns[self.flag] = np.where(is_censored, 1, columns[self.flag])


def censorings_of(model: HMM, panel: Panel) -> list[_Censoring]:
    """Return the censoring of each column and side for which the model has a flag."""
    flagged = {
        (column, flag, side): None
        for joint in _parts(model, Joint)
        for column, margin in joint.margins.items()
        for censored in _parts(margin, Censored)
        for flag, side in ((censored.right_flag, 1), (censored.left_flag, -1))
        if flag is not None
    }
    return [
        _Censoring(
            column,
            flag,
            side,
            CensoringLimits(values, (panel.flags(flag) == 1) & (values < np.inf)),
        )
        for column, flag, side in flagged
        for values in [side * panel.numbers(column)]
    ]


def missing_cells_of(model: HMM, panel: Panel) -> dict[str, Mask]:
    """Return, by column, the cells that are missing for a reason outside the model."""
    modelled = {column for part in _parts(model, Missingness) for column in part.columns}
    missing = {
        name: panel.is_blank(name) for name in model.measured_columns if name not in modelled
    }
    if GAP in modelled & {*model.measured_columns} and panel.is_blank(GAP)[panel.starts].all():
        missing[GAP] = ~np.roll(panel.goes_on, 1)
    for gated in _parts(model, Gated):
        codes = panel.codes(gated.column, list(gated.branches))
        for code, branch in enumerate(gated.branches.values()):
            for name in missing.keys() & {*gated.columns} - {gated.column, *branch.columns}:
                missing[name] = missing[name] & (codes != code)
    # A missing flag that later rows or the row's own values contradict stands for a no.
    allowed, is_last = allowed_states(model, panel).allowed, ~panel.goes_on
    for state, endpoint in enumerate(model.endpoints, model.n_states):
        assert allowed is not None
        is_open = allowed[:, state] | endpoint.after_visit
        missing[endpoint.column] = panel.is_blank(endpoint.column) & is_last & is_open
    return {name: cells for name, cells in missing.items() if cells.any()}


def _parts(tree: PyTree, kind: type[Kind]) -> list[Kind]:
    """Return every part of this kind, including those inside one another."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    parts = [node for node in nodes if isinstance(node, kind)]
    return parts + [inner for node in parts for inner in _parts([*vars(node).values()], kind)]
