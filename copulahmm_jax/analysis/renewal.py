"""Forecasts by time for a chain that moves in steps, each of which lasts as long as its `clock`.

That is a Markov renewal process. The lengths of steps are drawn from the emissions, so any copula
or gate will do, and the renewal equation is then solved on a grid for each horizon.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.analysis.marginals import draws
from copulahmm_jax.emissions import Product
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.emissions.product import AbstractProduct
from copulahmm_jax.errors import ModelError

CELLS = 160
# A step in progress goes on like this many of the draws that lasted as long, and no fewer than
# `LONGEST` are taken to have.
RESIDUALS = 512
LONGEST = 64


class Lengths(NamedTuple):
    """Draws of the length of a step into each state, in order of their part that can be open."""

    total: Float[np.ndarray, "states draws"]
    waiting: Float[np.ndarray, "states draws"]

    def left_after(self, waited: Float[np.ndarray, " rows"]) -> Float[np.ndarray, "rows states n"]:
        """Draws of what remains of a step whose open part is known to exceed `waited`."""
        n, shares = self.total.shape[1], (np.arange(RESIDUALS) + 0.5) / RESIDUALS
        found = []
        for total, waiting in zip(self.total, self.waiting, strict=True):
            passed = np.minimum(waited, waiting[n - LONGEST - 1])[:, None]
            first = np.minimum(waiting.searchsorted(passed, "right"), n - LONGEST)
            found.append(np.maximum(total[first + (shares * (n - first)).astype(int)] - passed, 0))
        return np.stack(found, 1)


def clock_part(emission: AbstractEmission | None, clock: tuple[str, ...]) -> Any:
    """The least of `emission` from which the clock's columns can be drawn, or None."""
    if emission is None or not {*clock} & {*emission.value_columns}:
        return None
    if isinstance(emission, AbstractProduct):
        parts = (clock_part(part, clock) for part in emission.parts())
        return Product(*(part for part in parts if part is not None))
    return emission


def draw_lengths(
    parts: list[tuple[Any, int]], clock: tuple[str, ...], open_column: str, n_draws: int, seed: int
) -> Lengths:
    """`parts` are the clock's part of each emission, with its number of states."""
    cells = np.hstack(
        [
            np.zeros((len(clock), size, n_draws))
            if part is None
            else np.nan_to_num(draws(jax.device_get(part), size, clock, n_draws, seed), nan=0)
            for part, size in parts
        ]
    )
    if (cells < 0).any() or not cells[:, : parts[0][1]].any((0, 2)).all():
        raise ModelError(
            f"The clock's columns {list(clock)} are lengths of time, but a state of this model "
            "gives them negative values, or only zeros. Use a positive margin, such as Gamma()."
        )
    waiting = cells[clock.index(open_column)]
    order = np.argsort(waiting, 1)
    return Lengths(*(np.take_along_axis(each, order, 1) for each in (cells.sum(0), waiting)))


def on_grid(lengths: Float[np.ndarray, "*laws draws"], time: float) -> Any:
    """The mass at each point of a grid that ends half a cell before `time`, and then the rest.

    A draw is split between its two neighbours, which keeps the mean.
    """
    places = np.minimum(lengths, 2 * time) / time * (CELLS + 0.5)
    places = np.minimum(places, CELLS + 1).reshape(-1, lengths.shape[-1])
    below = places.astype(int)
    upper, size = (places - below).ravel(), len(places) * (CELLS + 3)
    cells = (below + np.arange(0, size, CELLS + 3)[:, None]).ravel()
    masses = np.bincount(cells, 1 - upper, size) + np.bincount(cells + 1, upper, size)
    return masses.reshape(*lengths.shape[:-1], -1)[..., :-1] / lengths.shape[-1]


def outlook(
    matrices: Float[np.ndarray, "laws states states"],
    masses: Float[np.ndarray, "#laws states cells"],
    n_hidden: int,
) -> Float[np.ndarray, "laws states cells states"]:
    """From a row that has just ended in each state, that of the last one ended at each point."""
    size, moves = matrices.shape[-1], matrices[:, :n_hidden]
    found = np.zeros((len(matrices), size, CELLS + 1, size))
    found[:, n_hidden:] = np.eye(size)[n_hidden:, None]
    unfinished = moves @ masses[..., :0:-1].cumsum(-1)[..., ::-1]
    ended = np.einsum("lie,leg->lige", moves[..., n_hidden:], masses[:, n_hidden:, :-1].cumsum(-1))
    known = np.concatenate([unfinished[..., None] * np.eye(n_hidden)[:, None], ended], -1)
    # Steps that end within the cell in which they begin.
    at_once = np.linalg.inv(
        np.eye(n_hidden) - moves[..., :n_hidden] * masses[:, None, :n_hidden, 0]
    )
    known = np.einsum("lij,ljgs->ligs", at_once, known)
    onward = at_once @ moves[..., :n_hidden]
    backwards = np.ascontiguousarray(masses[:, :n_hidden, None, CELLS:0:-1])
    for point in range(CELLS + 1):
        later = backwards[..., CELLS - point :] @ found[:, :n_hidden, :point]
        found[:, :n_hidden, point] = known[:, :, point] + onward @ later[:, :, 0]
    return found


def at_horizon(
    pairs: Float[np.ndarray, "rows states states"],
    first: Float[np.ndarray, "#rows states cells"],
    ahead: Float[np.ndarray, "laws states cells states"],
    laws: Int[np.ndarray, " rows"],
) -> Float[np.ndarray, "rows states"]:
    """`pairs` are the present and the next state, and `first` the masses of the step between."""
    if len(first) == 1:
        after = np.einsum("jg,ljgs->ljs", first[0, :, -2::-1], ahead)[laws]
    else:
        after = np.einsum("rjg,rjgs->rjs", first[..., -2::-1], ahead[laws])
    return np.einsum("rj,rjs->rs", pairs.sum(1), after) + (pairs * first[:, None, :, -1]).sum(2)
