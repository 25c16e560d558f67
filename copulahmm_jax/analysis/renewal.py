"""Forecasts by time for a chain that moves in steps, each of which lasts as long as its `clock`.

That is a Markov renewal process. The lengths of steps are drawn from the emissions, so any copula
or gate will do, and the Markov renewal equation is then solved on a grid for each horizon.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.analysis.drawing import draws
from copulahmm_jax.analysis.first_passage import times_each
from copulahmm_jax.analysis.marginals import log_survival
from copulahmm_jax.analysis.programs import Program
from copulahmm_jax.emissions import Joint, Product
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.errors import Message, ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import margins_of

CELLS = 160
# What is left of an open gap is represented by this many quantiles.
RESIDUALS = 512
# The rest of its step comes from draws with a gap of similar length, in strata of this size.
_STRATUM = 128
# For a gap that has outlasted nearly all draws, this share of the longest ones is used.
_LONGEST = 1 / 32
# Cumulative hazards are interpolated on a geometric grid.
_POINTS_A_DOUBLING, _DOUBLINGS = 256, 32

Draws = Float[np.ndarray, "states draws"]
Parts = list[tuple[AbstractEmission | None, int]]
"""The clock's part of each emission, or None, with its number of states."""


class OpenStep(NamedTuple):
    """The distribution of a step's length, by the state entered: its open column and the rest.

    `hazards` holds the column's cumulative hazard at `points`. Its draws, `waiting`, are sorted,
    and those of `rest` are sorted within each stratum of them. Results are for the `states`, which
    may repeat.
    """

    points: Float[np.ndarray, " points"]
    hazards: Float[np.ndarray, "states points"]
    spacing: float | None
    waiting: Draws
    rest: Draws
    states: Int[np.ndarray, " chain_states"] | slice = slice(None)

    @staticmethod
    def of(
        parts: Parts, column: str, longest: float, waiting: Draws, rest: Draws, program: Program
    ) -> "OpenStep":
        """Return the step, for a column that is followed up to the length `longest`."""
        top = np.ceil(np.log2(longest))
        points = 2 ** (top + np.arange(-_DOUBLINGS * _POINTS_A_DOUBLING, 1) / _POINTS_A_DOUBLING)
        spacings = {m and m.spacing for part, _ in parts for m in margins_of(part, column)}
        spacing = spacings.pop() if len(spacings) == 1 else None
        points = np.append(0, points if spacing is None else np.ceil(points / spacing) * spacing)
        points = np.unique(points)
        hazards = -np.vstack(
            [log_survival(part, column, size, points, program) for part, size in parts]
        )
        hazards = np.maximum.accumulate(np.minimum(hazards, 1e200), 1)
        order = np.argsort(waiting, 1)
        waiting, rest = (np.take_along_axis(drawn, order, 1) for drawn in (waiting, rest))
        rest = np.sort(rest.reshape(-1, _STRATUM)).reshape(rest.shape)
        return OpenStep(points, hazards, spacing, waiting, rest)

    def as_whole(self, lengths: Draws) -> "OpenStep":
        """Return the step whose open column is its whole length, of which these are the draws.

        The column's own tail is exact. Only the steps that the rest makes longer are counted.
        """
        lengths, added = np.sort(lengths), np.empty_like(self.hazards)
        for state, (own, whole) in enumerate(zip(self.waiting, lengths, strict=True)):
            ended = (drawn.searchsorted(self.points, "right") for drawn in (own, whole))
            added[state] = np.subtract(*ended) / len(whole)
        with np.errstate(divide="ignore"):
            hazards = np.maximum.accumulate(-np.logaddexp(-self.hazards, np.log(added)), 1)
        return self._replace(hazards=hazards, waiting=lengths, rest=0 * lengths)

    def given_lasted(
        self, pairs: Float[np.ndarray, "rows states states"], waited: Float[np.ndarray, " rows"]
    ) -> tuple[Float[np.ndarray, "rows states states"], Float[np.ndarray, " rows"]]:
        """Return the distribution of the present and next state, if the column exceeds `waited`.

        The second result is the log probability that it does.
        """
        passed = np.stack([np.interp(waited, self.points, own) for own in self.hazards], 1)
        passed = passed[:, self.states]
        passed[~pairs.any(1)] = np.inf
        joint = pairs * np.exp(passed.min(1, keepdims=True) - passed)[:, None]
        total = joint.sum((1, 2))
        return joint / total[:, None, None], np.log(total) - passed.min(1)

    def left_after(
        self, waited: Float[np.ndarray, " rows"], time: float
    ) -> Float[np.ndarray, "rows states cells"]:
        """Return, on the grid of `time`, what remains of a step whose column exceeds `waited`."""
        n, shares = self.rest.shape[1], (np.arange(RESIDUALS) + 0.5) / RESIDUALS
        # Multiples of the golden ratio cover a stratum evenly, however many of them fall in it.
        spread = (np.arange(RESIDUALS) * (5**0.5 - 1) / 2 % 1 * _STRATUM).astype(int)
        waited, by_state = waited[:, None], []
        for hazards, waiting, rest in zip(self.hazards, self.waiting, self.rest, strict=True):
            passed, reached = (
                np.interp(waited + span, self.points, hazards) for span in (0, time + time / CELLS)
            )
            # Only the quantiles that fall on the grid are needed, and their total mass is exact.
            within = -np.expm1(passed - reached)
            ends = np.interp(passed - np.log1p(-within * shares), hazards, self.points)
            if self.spacing is not None:
                ends = np.ceil(ends / self.spacing) * self.spacing
            first = np.minimum(waiting.searchsorted(waited, "right"), n - _LONGEST * n)
            strata = ((first + within * shares * (n - first)) // _STRATUM).astype(int)
            lengths = np.maximum(ends - waited, 0) + rest[strata * _STRATUM + spread]
            by_state.append(masses := on_grid(lengths, time) * within)
            masses[:, -1:] += 1 - within
        return np.stack(by_state, 1)[:, self.states]


def clock_part(
    emission: AbstractEmission | None, clock: tuple[str, ...]
) -> AbstractEmission | None:
    """Return the smallest part of `emission` that can draw the clock's columns, or None."""
    if emission is None or not {*clock} & {*emission.value_columns}:
        return None
    if isinstance(emission, Joint) and emission.copula is None:
        return Joint({name: margin for name, margin in emission.margins.items() if name in clock})
    if isinstance(emission, Product):
        parts = (clock_part(part, clock) for part in emission.emissions)
        return Product(*(part for part in parts if part is not None))
    return emission


def clock_parts(model: HMM) -> list[AbstractEmission | None]:
    """Return the `clock_part` of the hidden states' emission, and then of each endpoint's."""
    return [clock_part(owner.emission, model.clock) for owner in (model, *model.endpoints)]


def draw_lengths(
    parts: Parts, clock: tuple[str, ...], n_draws: int, seed: int, program: Program
) -> Float[np.ndarray, "columns states draws"]:
    """Return draws of the clock's columns on a step into each state."""
    cells = np.hstack(
        [
            np.zeros((len(clock), size, n_draws))
            if part is None
            else np.nan_to_num(draws(part, size, clock, n_draws, seed, program), nan=0)
            for part, size in parts
        ]
    )
    if (cells < 0).any() or not cells[:, : parts[0][1]].any((0, 2)).all():
        raise ModelError(
            f"The clock's columns {list(clock)} are lengths of time, but a state of this "
            "model gives them negative values, or only zeros. Use a "
            + Message("positive margin, such as Gamma().", "positive margin, such as gamma.")
        )
    return cells


def grid_times(time: float, count: int = CELLS + 1) -> Float[np.ndarray, " points"]:
    """Return the times of the first points of the grid that `on_grid` lays out up to `time`."""
    return np.arange(count) * time / (CELLS + 0.5)


def on_grid(
    lengths: Float[np.ndarray, "*chains draws"],
    time: float,
    weights: Float[np.ndarray, "*chains draws"] | None = None,
) -> Float[np.ndarray, "*chains cells"]:
    """Return the masses on a grid that ends half a cell before `time`, and last the mass beyond.

    A draw is split between its two neighbours, which keeps the mean.
    """
    places = np.minimum(lengths, 2 * time) / time * (CELLS + 0.5)
    places = np.minimum(places, CELLS + 1).reshape(-1, lengths.shape[-1])
    below = places.astype(int)
    mass = 1 / lengths.shape[-1] if weights is None else weights.ravel()
    upper, size = (places - below).ravel() * mass, len(places) * (CELLS + 3)
    cells = (below + np.arange(0, size, CELLS + 3)[:, None]).ravel()
    masses = np.bincount(cells, mass - upper, size) + np.bincount(cells + 1, upper, size)
    return masses.reshape(*lengths.shape[:-1], -1)[..., :-1]


def solve(
    matrices: Float[np.ndarray, "chains states states"],
    masses: Float[np.ndarray, "#chains states cells"],
    n_hidden: int,
) -> Float[np.ndarray, "chains states cells states+1"]:
    r"""Return the state probabilities at each point of the grid, from a step that has just ended.

    A subject is in the state of the last finished step. If $F_j$ is the distribution of the length
    of a step into j, the probabilities solve the Markov renewal equation

    $$\phi_{ik}(t) = \delta_{ik} \sum_j P_{ij} (1 - F_j(t))
    + \sum_j P_{ij} \int_0^t \phi_{jk}(t - s) dF_j(s).$$

    A last column has the expected number of visits, which are the steps that end in hidden states.
    It solves the same equation, with the sum of $P_{ij} F_j(t)$ over those as its first term.
    """
    size, moves = matrices.shape[-1], matrices[:, :n_hidden]
    probs = np.zeros((len(matrices), size, CELLS + 1, size + 1))
    probs[:, n_hidden:] = np.eye(size, size + 1)[n_hidden:, None]
    unfinished = moves @ masses[..., :0:-1].cumsum(-1)[..., ::-1]
    ended = np.einsum("lie,leg->lige", moves[..., n_hidden:], masses[:, n_hidden:, :-1].cumsum(-1))
    visits = moves[..., :n_hidden] @ masses[:, :n_hidden, :-1].cumsum(-1)
    staying = unfinished[..., None] * np.eye(n_hidden)[:, None]
    known = np.concatenate([staying, ended, visits[..., None]], -1)
    # Steps that end within the cell in which they begin.
    at_once = np.linalg.inv(
        np.eye(n_hidden) - moves[..., :n_hidden] * masses[:, None, :n_hidden, 0]
    )
    known = np.einsum("lij,ljgs->ligs", at_once, known)
    onward = at_once @ moves[..., :n_hidden]
    backwards = np.ascontiguousarray(masses[:, :n_hidden, None, CELLS:0:-1])
    for point in range(CELLS + 1):
        later = backwards[..., CELLS - point :] @ probs[:, :n_hidden, :point]
        probs[:, :n_hidden, point] = known[:, :, point] + onward @ later[:, :, 0]
    return probs


def solve_from(
    following: Float[np.ndarray, "rows states"],
    first: Float[np.ndarray, "#rows states cells"],
    matrices: Float[np.ndarray, "rows states states"],
    masses: Float[np.ndarray, "states cells"],
    n_hidden: int,
) -> Float[np.ndarray, "rows states+1"]:
    """Return the probability that a row's first step ends, and of each state at the grid's end.

    `solve` answers for every start and every time, which is wasted on a chain that only one row
    has. This carries each row's own mass forward instead. Its first step leads to a state with the
    probabilities `following`, and the length of that step has the masses `first`. The last column
    is the expected number of visits.
    """
    size, moves = len(masses), matrices[:, :n_hidden]
    at_once = np.linalg.inv(
        np.eye(n_hidden)[None] - moves[..., :n_hidden] * masses[None, None, :n_hidden, 0]
    )
    onward = np.moveaxis(at_once @ moves[..., :n_hidden], 0, -1).copy()
    # By hidden state, point and row: the mass that arrives from earlier points, and that sets off.
    arriving = np.multiply(
        following.T[:n_hidden, None], np.moveaxis(first[:, :n_hidden, :-1], 0, -1), order="C"
    )
    leaving, backwards = np.empty_like(arriving), masses[:n_hidden, None, CELLS:0:-1].copy()
    for point in range(CELLS + 1):
        arriving[:, point] += (backwards[..., CELLS - point :] @ leaving[:, :point])[:, 0]
        leaving[:, point] = np.einsum("ir,ijr->jr", arriving[:, point], onward)
    # From each point, the chance that a step outlasts the grid, and that one to an endpoint ends.
    chances = np.vstack([masses[:, :0:-1].cumsum(1), masses[n_hidden:, :-1].cumsum(1)[:, ::-1]])
    last_steps = at_once.mT @ np.moveaxis(chances @ arriving, -1, 0)
    ended = np.einsum("rie,rie->re", last_steps[..., size:], moves[..., n_hidden:])
    ended += following[:, n_hidden:] * first[:, n_hidden:, :-1].sum(2)
    visits = np.einsum("ir,rij->r", arriving.sum(1), at_once)[:, None]
    return np.hstack([np.einsum("rij,rij->ri", last_steps[..., :size], moves), ended, visits])


def solve_changing(
    following: Float[np.ndarray, "rows states"],
    first: Float[np.ndarray, "#rows states cells"],
    matrices: Float[np.ndarray, "rows points states states"],
    masses: Float[np.ndarray, "#rows states cells"],
    n_hidden: int,
) -> Float[np.ndarray, "rows points states+1"]:
    """Return what `solve_from` does at every point, given the matrix of a step from each."""
    from scipy.signal import fftconvolve

    moves, hidden = matrices[:, :, :n_hidden], slice(n_hidden)
    at_once = np.linalg.inv(
        np.eye(n_hidden) - moves[..., hidden] * masses[:, None, None, hidden, 0]
    )
    arriving = following[..., None] * first[..., :-1]
    leaving, backwards = np.zeros_like(arriving), masses[..., CELLS:0:-1].copy()
    for point in range(CELLS + 1):
        arrived = arriving[..., point]
        arrived += np.vecdot(backwards[..., CELLS - point :], leaving[..., :point])
        arrived[:, hidden] = times_each(arrived[:, hidden], at_once[:, point])
        leaving[..., point] = times_each(arrived[:, hidden], moves[:, point])
        arrived[:, n_hidden:] += leaving[:, n_hidden:, point] * masses[:, n_hidden:, 0]
    outlasts = masses[..., :0:-1].cumsum(-1)[..., ::-1].mT[:, :, None]
    under_way = fftconvolve(arriving[:, hidden].mT[..., None] * moves, outlasts, axes=1)
    ended = arriving.mT.cumsum(1)
    visits = ended[..., hidden].sum(2, keepdims=True)
    return np.concatenate([under_way[:, : CELLS + 1].sum(3), ended[..., n_hidden:], visits], 2)


def after_first_step(
    first: Float[np.ndarray, "#rows states cells"],
    ahead: Float[np.ndarray, "chains states cells states+1"],
    chain: Int[np.ndarray, " rows"],
) -> Float[np.ndarray, "rows states states+1"]:
    """Return, by the next state, the probability that its step ends and of each state at the end.

    `first` holds the masses of the length of that step, and `ahead` is what `solve` returns.
    """
    backwards = first[:, :, None, -2::-1].copy()
    if len(first) == 1:
        return (backwards @ ahead)[chain, :, 0]
    return (backwards @ (ahead if len(ahead) == 1 else ahead[chain]))[:, :, 0]
