"""Lags, which a formula reads as columns with names such as "lag(y)" and "lag(y, 2)"."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from copulahmm_jax.data.levels import Level

MAX_LAG = 100
FirstValues = tuple[tuple[str, tuple[tuple[Level, ...], ...]], ...]
"""For each lagged column, quantiles of its values 1, 2, ... rows before the first scored row."""

_NAME = re.compile(r"lag\((?:(\w+)|`([^`]*)`)(?:, ([1-9]\d*))?\)")


class Lag(NamedTuple):
    """The value of the column `source` so many rows earlier in the same subject."""

    source: str
    order: int

    @property
    def name(self) -> str:
        source = self.source if self.source.isidentifier() else f"`{self.source}`"
        return f"lag({source})" if self.order == 1 else f"lag({source}, {self.order})"

    @staticmethod
    def named(name: str) -> "Lag | None":
        """Return the lag that has this `name`, or None for any other column."""
        match = _NAME.fullmatch(name)
        return Lag(match[1] or match[2], int(match[3] or 1)) if match else None


def lags_among(columns: Iterable[str]) -> tuple[Lag, ...]:
    """Return the lags among these columns, each once."""
    return tuple(dict.fromkeys(filter(None, map(Lag.named, columns))))


def source_of(column: str) -> str:
    """Return the column of the table from which a formula's column is read."""
    return lag.source if (lag := Lag.named(column)) else column


def deepest(lags: Iterable[Lag]) -> int:
    """Return the number of leading rows that these lags need."""
    return max((lag.order for lag in lags), default=0)
