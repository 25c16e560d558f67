"""Information criteria, candidate by candidate."""

import re
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.analysis.selection import Selection
from copulahmm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STATES = "Hidden states"


def selection(selection: Selection, ax: "Axes | None" = None) -> "Figure":
    """Plot AIC and BIC against the number of hidden states, with the best candidate marked.

    If several candidates have the same number of states, this is a heat map of families by
    states, of the chosen criterion's distance from the best. A family is a candidate's name
    without its number of states: "EEA" for `("EEA", 3)` or "EEA-3".
    """
    states = selection.table["n_states"].to_numpy(int)
    best = list(selection.table.index).index(selection.best_name)
    draw = _curves if len(set(states)) == len(states) else _heat_map
    return style.figure_of(draw(selection, states, best, ax))


def _curves(
    selection: Selection, states: Int[np.ndarray, " candidates"], best: int, ax: "Axes | None"
) -> "Axes":
    ax = ax or style.new_panels()[0]
    order, chosen = np.argsort(states), selection.criterion
    for place, criterion in enumerate(dict.fromkeys(["aic", "bic", chosen])):
        values = selection.table[criterion].to_numpy(float)
        colour, marker = style.COLOURS[place], style.MARKERS[place]
        ax.plot(states[order], values[order], color=colour, marker=marker, label=criterion.upper())
    scores = selection.table[chosen].to_numpy(float)
    label = f"best by {chosen.upper()}"
    ax.scatter(states[best], scores[best], 220, facecolors="none", edgecolors="black", label=label)
    ticks = [
        f"{count}\nfailed" if np.isnan(score) else str(count)
        for count, score in zip(states[order], scores[order], strict=True)
    ]
    ax.set_xticks(states[order], ticks)
    ax.set_xlim(states.min() - 0.4, states.max() + 0.4)
    ax.margins(y=0.08)
    ax.ticklabel_format(axis="y", style="plain", useOffset=False)
    ax.legend(frameon=False)
    style.dress(ax, _STATES, f"Criterion, counting {selection.n} (smaller is better)")
    return ax


def _heat_map(
    selection: Selection, states: Int[np.ndarray, " candidates"], best: int, ax: "Axes | None"
) -> "Axes":
    from matplotlib.colors import SymLogNorm
    from matplotlib.patches import Rectangle

    families = _families(list(selection.table.index), states.tolist())
    labels = list(dict.fromkeys(families))
    rows = np.array([labels.index(family) for family in families])
    counts, columns = np.unique(states, return_inverse=True)
    scores = selection.table[selection.criterion].to_numpy(float)
    distances = scores - scores[best]
    grid = np.full((len(labels), len(counts)), np.nan)
    grid[rows, columns] = distances

    width = 2.8 + 0.75 * len(counts) + 0.08 * max(map(len, labels))
    ax = ax or style.new_panels(size=(width, max(1.2 + 0.42 * len(labels), 3)))[0]
    # Differences of a few units decide, while a poor candidate is thousands away.
    scale = SymLogNorm(linthresh=10, vmin=0, vmax=max(np.nanmax(distances), 10))
    image = ax.imshow(grid, style.COLOUR_MAP, scale, aspect="auto", origin="upper")
    for place, (row, column, distance) in enumerate(zip(rows, columns, distances, strict=True)):
        corner, is_dark = (column - 0.5, row - 0.5), np.asarray(scale(distance)) > 0.45
        if np.isnan(distance):
            ax.add_patch(Rectangle(corner, 1, 1, facecolor=style.FAINT, linewidth=0))
            text, colour = "failed", style.MUTED
        else:
            text, colour = _distance_text(distance), "white" if is_dark else "black"
        if place == best:
            ax.add_patch(Rectangle(corner, 1, 1, fill=False, linewidth=2, clip_on=False, zorder=3))
            text = "best"
        weight = "bold" if place == best else "normal"
        at = float(column), float(row)
        ax.text(*at, text, color=colour, weight=weight, ha="center", va="center", size=9)
    ax.set_xticks(range(len(counts)), map(str, counts))
    ax.set_yticks(range(len(labels)), labels, **style.VERBATIM)
    legend = f"{selection.criterion.upper()} above the best"
    ax.figure.colorbar(image, ax=ax, label=legend, format="{x:,.0f}")
    style.dress(ax, _STATES, "", grid=False)
    return ax


def _distance_text(distance: Float[np.ndarray, ""]) -> str:
    return f"{distance:,.{int(distance < 100)}f}"


def _families(names: list[Hashable], states: list[int]) -> list[str]:
    """Return each candidate's row label, in the shortest form that gives it a cell of its own."""
    ways = (
        [_without_count(name, count) for name, count in zip(names, states, strict=True)],
        [str(name) for name in names],
        [f"{place}: {name!r}" for place, name in enumerate(names)],
    )
    return next(way for way in ways if len(set(zip(way, states, strict=True))) == len(names))


def _without_count(name: Hashable, count: int) -> str:
    """Return a name without its number of states, taken as the last occurrence of `count`."""
    if isinstance(name, tuple):
        words = [str(item) for item in reversed(name)]
        if str(count) in words:
            words.remove(str(count))
        return ", ".join(reversed(words)) or str(name)
    number = rf"(?:\b(?:k|n|states) ?= ?)?(?<!\d)(?<!\d\.){count}(?!\.?\d)(?:[ -]states?\b)?"
    if match := re.fullmatch(rf"(.*?){number}(?!.*{number})(.*)", str(name), re.I | re.S):
        pieces = (piece.strip(" -_,:;/=") for piece in match.groups())
        return " ".join(filter(None, pieces)).replace("( )", "").strip() or str(name)
    return str(name)
