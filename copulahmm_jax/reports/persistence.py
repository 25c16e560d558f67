"""Whether a subject's residuals are alike throughout, or only from one visit to the next.

The residuals are fitted by maximum likelihood as a subject's level plus a first-order
autoregression, so that rows k apart have the correlation a + (1 - a) φᵏ. A level shows at every
distance and an autoregression fades, which is what tells them apart.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# A smaller memory, and a smaller level, are too small to matter however clear they are.
_NOTABLE = 0.15, 0.1
MIN_SUBJECTS, MIN_PAIRS = 5, 20
# The gain in log-likelihood that a second explanation needs: a one-sided p-value of 0.001.
_SECOND_GAIN = 4.8
# This many residuals fix both numbers to about 0.01.
_MAX_ROWS = 20_000
_GRID = np.arange(0, 1, 0.02)


class Likeness(NamedTuple):
    """What one column's residuals have in common within subjects. What is not found is 0."""

    level: float | None
    """The share of their variance that lies between subjects, or None if those are too few."""
    memory: float
    """The correlation of neighbouring rows about the subject's level."""
    neighbours: float
    """The plain correlation of each residual with the subject's next."""


def likeness(
    residuals: Float[np.ndarray, " rows"], subject: Int[np.ndarray, " rows"], significance: float
) -> Likeness | None:
    """Return the likeness of residuals in the panel's order, or None if too few have a neighbour.

    Independent residuals show some with a probability of less than `significance`.
    """
    from scipy.special import ndtri

    rows = _sampled(np.flatnonzero(~np.isnan(residuals)), subject)
    is_later = np.diff(subject[rows], prepend=-1) == 0
    if is_later.sum() < MIN_PAIRS:
        return None
    # Scores from ranks, so that a wrong margin or an outlier does not pass for dependence.
    scores = ndtri((residuals[rows].argsort().argsort() + 0.5) / len(rows))
    owner = (~is_later).cumsum() - 1
    apart, before = np.diff(rows, prepend=0), np.roll(scores, 1)
    carried = (np.where(is_later, memory**apart, 0) for memory in _GRID)
    surface = np.array([_log_likelihoods(scores, before, owner, each) for each in carried])
    has_levels = (np.bincount(owner) > 1).sum() >= MIN_SUBJECTS
    memory, level = _explanation(surface if has_levels else surface[:, :1], significance)
    neighbours = float(np.corrcoef(scores[is_later], before[is_later])[0, 1])
    return Likeness(level if has_levels else None, memory, neighbours)


def _explanation(surface: Float[np.ndarray, "memories levels"], significance: float) -> list[float]:
    """Return the memory and the level of the simplest model that the log-likelihoods allow."""
    # Twice the gain is at most chi-squared on two degrees of freedom.
    if surface.max() - surface[0, 0] < -np.log(significance):
        return [0.0, 0.0]
    # With two rows a subject the two fit alike, and a level wins: a lag would cost half the rows.
    single = surface[:1] if surface[0].max() > surface[:, 0].max() - 1e-6 else surface[:, :1]
    chosen = surface if surface.max() - single.max() > _SECOND_GAIN else single
    sizes = _GRID[[*np.unravel_index(chosen.argmax(), chosen.shape)]]
    return np.where(sizes >= _NOTABLE, sizes, 0).tolist()


def _sampled(rows: Int[np.ndarray, " seen"], subject: Int[np.ndarray, " rows"]) -> np.ndarray:
    """Return up to `_MAX_ROWS` of the rows: the first ones of subjects from all over the panel."""
    if len(rows) <= _MAX_ROWS:
        return rows
    owner = np.unique(subject[rows], return_inverse=True)[1]
    number = np.arange(len(rows)) - np.searchsorted(owner, owner)
    is_early = number < _MAX_ROWS // min(owner[-1] + 1, 100)
    return rows[is_early & (owner % -(-is_early.sum() // _MAX_ROWS) == 0)]


def _log_likelihoods(
    scores: Float[np.ndarray, " rows"],
    before: Float[np.ndarray, " rows"],
    owner: Int[np.ndarray, " rows"],
    carried: Float[np.ndarray, " rows"],
) -> Float[np.ndarray, " levels"]:
    """Return the log-likelihood at each level of `_GRID`, with the variance at its best.

    `carried` is each row's correlation with the row before, about the subject's level.
    """
    variance = 1 - carried**2
    innovation, loading = scores - carried * before, 1 - carried
    precision = np.bincount(owner, loading**2 / variance)
    total = np.bincount(owner, loading * innovation / variance)
    odds = (_GRID / (1 - _GRID))[:, None]
    shrinkage = 1 + odds * precision
    squares = (innovation**2 / variance).sum() - (odds * total**2 / shrinkage).sum(1)
    log_determinant = np.log(variance).sum() + np.log(shrinkage).sum(1)
    return -(len(scores) * np.log(squares) + log_determinant) / 2
