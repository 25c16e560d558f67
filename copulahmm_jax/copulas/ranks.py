"""The cells of a block of rows, as a copula sees them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.numerics.gaussian import MissingPatterns

OnRows = Float[Array, "states rows"]
RowFlags = Bool[Array, "#states #rows"] | bool
Patterns = Bool[Array, "patterns d"] | None


class Ranks(NamedTuple):
    """A block's cells on a copula's own scale, by column number.

    A continuous column has `points`, with any finite value where it is missing. A discrete one has
    `intervals`, which span the whole scale where it is missing. `gaps` says which continuous
    columns each row has seen; it is None when every row has all columns, all continuous.

    A censored or zero-inflated column has both. On the rows where `gaps` has seen it as a point,
    its interval spans the whole scale.
    """

    points: dict[int, OnRows]
    intervals: dict[int, tuple[OnRows, OnRows]]
    gaps: MissingPatterns | None

    def n_columns(self, patterns: Patterns) -> int:
        """Return the number of columns, with those that are integrated out."""
        return len(self.points if self.gaps is None else self.gaps.by_column(patterns))

    def seen(self, patterns: Patterns) -> dict[int, RowFlags]:
        """Return, for each column of `points`, the rows on which it is seen as a point."""
        if self.gaps is None:
            return dict.fromkeys(self.points, True)
        by_column = self.gaps.by_column(patterns)
        return {j: by_column[j][None] for j in self.points}

    def restricted(self, patterns: Patterns, kept: Sequence[int]) -> tuple[Patterns, "Ranks"]:
        """Return the patterns and ranks with all other columns integrated out."""
        is_kept = np.isin(np.arange(self.n_columns(patterns)), kept)
        gaps = self.gaps
        if gaps is None:
            gaps, patterns = (
                MissingPatterns(jnp.zeros(self.points[0].shape[-1], int), None),
                jnp.ones(1, bool),
            )
        if gaps.seen is None:
            patterns = jnp.atleast_2d(jnp.asarray(patterns)) & is_kept[None]
        else:
            gaps = MissingPatterns(None, gaps.seen & is_kept[None])
        points = {j: point for j, point in self.points.items() if j in kept}
        intervals = {j: ends for j, ends in self.intervals.items() if j in kept}
        return patterns, Ranks(points, intervals, gaps)

    def flipped(self, flips: dict[int, RowFlags]) -> "Ranks":
        """Return the ranks of 1 - u where a column's flag is set. The scale must be symmetric."""
        points, intervals = dict(self.points), dict(self.intervals)
        for j, flip in flips.items():
            if j in points:
                points[j] = jnp.where(flip, -points[j], points[j])
            if j in intervals:
                lower, upper = intervals[j]
                intervals[j] = jnp.where(flip, -upper, lower), jnp.where(flip, -lower, upper)
        return Ranks(points, intervals, self.gaps)

    def rescaled(self, rescale: Callable[[OnRows], OnRows]) -> "Ranks":
        """Return the ranks on another scale, given an increasing map that keeps infinities."""
        points = {j: rescale(point) for j, point in self.points.items()}
        intervals = {j: (rescale(low), rescale(high)) for j, (low, high) in self.intervals.items()}
        return Ranks(points, intervals, self.gaps)
