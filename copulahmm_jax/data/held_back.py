"""A panel whose subjects' leading rows only supply lags."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.lags import Lag
from copulahmm_jax.data.levels import Level, plain
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError

N_QUANTILES = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeldBack(Panel):
    """The rows of `whole` after each subject's first `n_leading`, with their lags as columns.

    Its subjects are those who have such a row. Its `order` still leads into the whole table, so
    results by row have a place for the leading rows too.
    """

    whole: Panel
    n_leading: int
    scored_with: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Lags that only some columns need, with those columns. Where all are blank, a lag may be."""

    @staticmethod
    def of(panel: Panel, n_leading: int) -> Panel:
        """Return the panel with so many leading rows held back, unless it holds back more."""
        if n_leading <= leading_count(panel):
            return panel
        number = np.arange(panel.n_rows) - panel.starts[panel.subject] + leading_count(panel)
        if not (kept := number >= n_leading).any():
            raise DataError(
                f"Each subject's {first_rows(n_leading)} can only supply lags, and no "
                "subject has a later one. Give longer histories, or use shorter lags."
            )
        has_rows = kept[panel.lasts]
        attributes = {field.name: getattr(panel, field.name) for field in fields(Panel)}
        attributes |= panel._roles_at(kept) | {
            "ids": panel.ids[has_rows],
            "weight": panel.weight[has_rows],
            "subject": (has_rows.cumsum() - 1)[panel.subject[kept]],
            "order": panel.order[kept],
            "_cache": {},
        }
        if panel.exact is not None:
            attributes["exact"] = (panel.exact & (number > n_leading))[kept]
        return HeldBack(**attributes, whole=whole_of(panel), n_leading=n_leading)

    @property
    def in_whole(self) -> Int[np.ndarray, " rows"]:
        """Each row's sorted position in `whole`."""
        return self.cached("in whole", lambda: np.argsort(self.whole.order)[self.order])

    def is_blank(self, column: str) -> Bool[np.ndarray, " rows"]:
        if (lag := Lag.named(column)) is None:
            return super().is_blank(column)
        return self.whole.is_blank(lag.source)[self.in_whole - lag.order]

    def cells(self, column: str, positions: Int[np.ndarray, " cells"]) -> Column:
        if (lag := Lag.named(column)) is None:
            return super().cells(column, positions)
        # Where follow-up ends, or nothing needs it, a blank lag takes its last value.
        may_be_blank = np.zeros(self.n_rows, bool) if self._ends is None else self._ends
        if needing := dict(self.scored_with).get(column):
            may_be_blank = may_be_blank | np.all([*map(self.is_blank, needing)], 0)
        is_kept = ~(may_be_blank & self.is_blank(column) & np.roll(self.goes_on, 1))
        positions = np.maximum.accumulate(np.where(is_kept, np.arange(self.n_rows), 0))[positions]
        return self.whole.cells(lag.source, self.in_whole[positions] - lag.order)

    def first_values(self, column: str, order: int) -> tuple[Level, ...]:
        """Return quantiles of the column's values so many rows before each first scored row."""
        rows = self.in_whole[self.starts] - order
        cells = self.whole.cells(column, rows[~self.whole.is_blank(column)[rows]])
        values = cells.parsed
        if not np.isfinite(values).all():
            values = cells.distinct.text[cells.distinct.of_row]
        count = min(N_QUANTILES, len(values))
        places = (np.arange(count) * 2 + 1) * len(values) // max(2 * count, 1)
        return tuple(map(plain, np.sort(values)[places].tolist()))

    def with_zeros(self, columns: Iterable[str]) -> Panel:
        return HeldBack.of(self.whole.with_zeros(columns), self.n_leading)

    def with_effects(self, z: Float[np.ndarray, "subjects effects"]) -> Panel:
        whole = np.zeros((self.whole.n_subjects, z.shape[1]))
        whole[self.whole.subject[self.in_whole[self.starts]]] = z
        return HeldBack.of(self.whole.with_effects(whole), self.n_leading)

    def copying(self, subjects: Int[np.ndarray, " copies"]) -> Panel:
        in_whole = self.whole.subject[self.in_whole[self.starts[subjects]]]
        return HeldBack.of(self.whole.copying(in_whole), self.n_leading)

    def carry_forward(self, columns: str | Iterable[str]) -> Panel:
        return HeldBack.of(self.whole.carry_forward(columns), self.n_leading)

    def keeping(self, kept: Bool[np.ndarray, " rows"]) -> Panel:
        has_rows = np.bincount(self.subject[kept], minlength=self.n_subjects) > 0
        leading = self.in_whole[self.starts[has_rows], None] - np.arange(1, self.n_leading + 1)
        is_kept = np.zeros(self.whole.n_rows, bool)
        is_kept[np.append(self.in_whole[kept], leading)] = True
        whole = self.whole.keeping(is_kept)
        return replace(
            self,
            ids=self.ids[has_rows],
            subject=(has_rows.cumsum() - 1)[self.subject[kept]],
            order=whole.order[(is_kept.cumsum() - 1)[self.in_whole[kept]]],
            weight=self.weight[has_rows],
            **self._roles_at(kept),
            whole=whole,
            _table=whole._table,
            _cache={},
        )

    def __repr__(self) -> str:
        return f"{self.whole!r}.hold_back({self.n_leading})"


def first_rows(count: int) -> str:
    """Return so many leading rows in words."""
    return "first row" if count == 1 else f"first {count} rows"


def whole_of(panel: Panel) -> Panel:
    """Return the panel with any leading rows that it holds back."""
    return panel.whole if isinstance(panel, HeldBack) else panel


def leading_count(panel: Panel) -> int:
    """Return how many of each subject's rows the panel holds back."""
    return panel.n_leading if isinstance(panel, HeldBack) else 0
