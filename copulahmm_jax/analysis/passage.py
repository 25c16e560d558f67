"""Where a chain goes and how long it takes, in NumPy, so that nothing has to compile.

Nothing here subtracts, so even the smallest entry of a result keeps its relative accuracy.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.laws import Terms, transition_laws

Square = Float[np.ndarray, "states states"]
Squares = Float[np.ndarray, "laws states states"]
Probabilities = Float[np.ndarray, "rows states"]
MAX_HORIZONS = 10_000
# Entries of the matrices that are held at one time.
BATCH = 200_000
_LONGEST_SERIES = 0.25


class Dynamics(NamedTuple):
    """`laws` hold the probabilities of a step, or if `is_timed` the rates."""

    laws: Squares
    is_timed: bool

    @staticmethod
    def of(model: HMM, terms: Terms) -> "Dynamics":
        return Dynamics(transition_laws(model, terms), model.transitions.is_timed)

    @property
    def exits(self) -> Squares:
        return self.laws * (1 - np.eye(self.laws.shape[-1]))

    def over(
        self,
        which: Int[np.ndarray, " rows"],
        spans: Float[np.ndarray, " rows"],
        counts_time: bool = False,
    ) -> tuple[Squares, Squares]:
        """The matrix over each span, and if asked the expected time in each state during it."""
        if self.is_timed:
            return _exponential(self.laws[which], spans, counts_time)
        return _power(self.laws[which], spans.astype(np.int64), counts_time)

    def advance(self, start: Probabilities, which: Int[np.ndarray, " rows"], spans: Any) -> Any:
        """Each row of `start`, moved on by its span under its own law."""
        spans, moved = np.broadcast_to(spans, len(start)), np.empty_like(start)
        size = max(BATCH // self.laws[0].size, 1)
        for rows in (slice(first, first + size) for first in range(0, len(start), size)):
            laws, lengths, places = distinct_pairs(which[rows], spans[rows])
            matrices = self.over(laws, lengths)[0]
            moved[rows] = np.einsum("ri,rij->rj", start[rows], matrices[places])
        return moved


def distinct_pairs(numbers: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The whole number and the value of each different pair, and each pair's place among those."""
    # As complex numbers they sort many times faster than as rows.
    pairs, places = np.unique(numbers + 1j * values, return_inverse=True)
    return np.real(pairs).astype(int), np.imag(pairs), places


def read_horizons(values: Any, name: str, are_steps: bool) -> Float[np.ndarray, "*horizons"]:
    """The number, or list of numbers, that the user passed as `name`. Durations count in days."""
    wanted = "whole numbers of steps" if are_steps else "lengths of time"
    problem = f"{name} must be 1 to {MAX_HORIZONS:,} finite {wanted} from 0, not {values!r:.80}."
    if isinstance(values, range) and len(values) > MAX_HORIZONS:
        raise ModelError(problem)
    found = np.asarray(values)
    if found.dtype.kind in "mO" and not are_steps:
        try:
            found = found.astype("timedelta64[us]") / np.timedelta64(1, "D")
        except (TypeError, ValueError):
            raise ModelError(problem) from None
    is_valid = found.dtype.kind in "iuf" and found.ndim < 2 and 0 < found.size <= MAX_HORIZONS
    if not (is_valid and (np.isfinite(found) & (found >= 0)).all()):
        raise ModelError(problem)
    if are_steps and ((found % 1 != 0) | (found > 2**53)).any():
        raise ModelError(problem)
    return found.astype(np.int64 if are_steps else float)


def time_ever(exits: Square) -> Square:
    """The expected time in each state from each start, without end: infinite if it recurs."""
    from scipy.sparse.csgraph import shortest_path

    reaches = np.isfinite(shortest_path(exits > 0, unweighted=True))
    passes = (reaches & ~reaches.T).any(1)
    times = np.where(reaches & ~passes, np.inf, 0)
    times[np.ix_(passes, passes)] = _fundamental(
        exits[np.ix_(passes, passes)], exits[np.ix_(passes, ~passes)].sum(1)
    )
    return times


def _fundamental(moves: Square, leaks: Float[np.ndarray, " states"]) -> Square:
    """The inverse of diag(all exits) - moves, by Grassmann, Taksar and Heyman's elimination."""
    times, pivots = np.eye(len(moves)), np.empty(len(moves))
    for k in range(len(moves)):
        rest = slice(k + 1, None)
        pivots[k] = moves[k, rest].sum() + leaks[k]
        shares = moves[rest, k] / pivots[k]
        moves[rest, rest] += np.outer(shares, moves[k, rest])
        leaks[rest] += shares * leaks[k]
        times[rest] += np.outer(shares, times[k])
    for k in reversed(range(len(moves))):
        times[k] = (times[k] + moves[k, k + 1 :] @ times[k + 1 :]) / pivots[k]
    return times


def _followed_by(
    first: tuple[Squares, Squares], second: tuple[Squares, Squares], where: np.ndarray
) -> tuple[Squares, Squares]:
    matrices, times = first[0] @ second[0], first[1] + first[0] @ second[1]
    where = where[:, None, None]
    # A row's rounding error would otherwise double with each squaring.
    matrices /= matrices.sum(-1, keepdims=True)
    return np.where(where, matrices, first[0]), np.where(where, times, first[1])


def _power(
    laws: Squares, steps: Int[np.ndarray, " laws"], counts_time: bool
) -> tuple[Squares, Squares]:
    identity = np.broadcast_to(np.eye(laws.shape[-1]), laws.shape)
    one_visit = identity if counts_time else identity[..., :0]
    total, doubled = (identity, 0 * one_visit), (laws, one_visit)
    while steps.any():
        total, steps = _followed_by(total, doubled, steps % 2 == 1), steps // 2
        doubled = _followed_by(doubled, doubled, steps > 0)
    return total


def _exponential(
    rates: Squares, spans: Float[np.ndarray, " laws"], counts_time: bool
) -> tuple[Squares, Squares]:
    """By uniformisation over a short span, which is then doubled."""
    from scipy.special import gammainc

    identity, exits = np.eye(rates.shape[-1]), rates.sum(2, keepdims=True)
    pace = np.maximum(1.01 * exits.max(1, keepdims=True), 1e-150)
    jumps = (rates + (pace - exits) * identity) / pace
    with np.errstate(divide="ignore"):
        halvings = np.log2(pace.ravel() / _LONGEST_SERIES) + np.log2(spans)
    halvings = np.ceil(halvings).clip(0).astype(int)
    mean = pace * np.ldexp(spans, -halvings)[:, None, None]

    power, mass = np.broadcast_to(identity, rates.shape), np.exp(-mean)
    matrices, times = 0 * power, 0 * (power if counts_time else power[..., :0])
    # A state that lies many jumps away needs as many terms more.
    for count in range(1, 12 + min(len(identity), 40)):
        matrices += mass * power
        if counts_time:
            times += gammainc(count, mean) / pace * power
        power, mass = power @ jumps, mass * mean / count
    total = matrices, times
    for done in range(halvings.max(initial=0)):
        total = _followed_by(total, total, done < halvings)
    return total
