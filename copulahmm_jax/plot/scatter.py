"""Two columns against each other, with their marginal histograms."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.table import Table
from copulahmm_jax.errors import DataError
from copulahmm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 12
_BINS = 40


def scatter(
    frame: Any,
    x: str,
    y: str,
    *,
    by: str | None = None,
    labels: Mapping[str, str] | None = None,
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """Plot column `y` against column `x`, with a histogram of each along its edge.

    Args:
        frame: A pandas, polars or Arrow table. Rows with a blank in these columns are left out.
        x: The column on the horizontal axis.
        y: The column on the vertical axis.
        by: A gate column. Each of its levels gets a panel, and all have the same scales.
        labels: What to write in place of a column's name.
        ax: The axes to draw on; with `by`, one for each level, in ascending order.
    """
    table = Table.from_frame(frame, id=None)
    names = {x: x, y: y, by: by, **(labels or {})}
    points = np.stack([table[x].numbers(), table[y].numbers()])
    shown = ~np.isnan(points[0]) & ~np.isnan(points[1])
    if by is not None:
        shown &= ~table[by].blank
    if not shown.any():
        raise DataError(
            f"No row has a value in each of {[c for c in (x, y, by) if c is not None]}."
        )
    groups = [("", shown)] if by is None else _levels(table[by], shown, str(names[by]))

    axes = style.new_panels(len(groups), (5.2, 4.8)) if ax is None else np.ravel(np.array(ax))
    if len(axes) != len(groups):
        raise ValueError(f"This plot has {len(groups)} panels, but `ax` holds {len(axes)} axes.")
    edges = [_bin_edges(values) for values in points[:, shown]]
    for place, (panel, (level, rows)) in enumerate(zip(axes, groups, strict=True)):
        colour = style.COLOURS[place % len(style.COLOURS)]
        title = f"{level}{rows.sum():,} row{'s' * int(rows.sum() > 1)}"
        _draw(panel, points[:, rows], edges, colour, title)
        style.dress(panel, str(names[x]), str(names[y]))
    return style.figure_of(axes[0])


def _levels(
    gate: Column, shown: Bool[np.ndarray, " rows"], name: str
) -> list[tuple[str, Bool[np.ndarray, " rows"]]]:
    import pandas as pd

    codes, levels = pd.factorize(gate.values, sort=True)
    if len(present := np.unique(codes[shown])) > MAX_PANELS:
        raise DataError(
            f"Column {gate.name!r} has {len(present)} levels, and at most {MAX_PANELS} panels fit. "
            "Group its values first."
        )
    # Blanks turn a column of whole numbers into floats.
    texts = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels]
    return [(f"{name} = {texts[code]}: ", shown & (codes == code)) for code in present]


def _bin_edges(values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " edges"]:
    if (values % 1).any() or abs(values).max() > 1e12:
        return np.histogram_bin_edges(values, _BINS)
    # Whole numbers need whole widths, or the bins would hold unequal numbers of them.
    width = np.ceil((np.ptp(values) + 1) / _BINS)
    return np.arange(values.min() - 0.5, values.max() + width, width)


def _draw(
    ax: "Axes",
    points: Float[np.ndarray, "2 rows"],
    edges: list[np.ndarray],
    colour: str,
    title: str,
) -> None:
    opacity = float(np.clip(20 / np.sqrt(points.shape[1]), 0.1, 0.8))
    ax.scatter(*points, s=9, color=colour, alpha=opacity, linewidths=0, rasterized=True)
    top = ax.inset_axes((0, 1.02, 1, 0.2), sharex=ax)
    side = ax.inset_axes((1.02, 0, 0.2, 1), sharey=ax)
    look: dict[str, Any] = {"color": colour, "edgecolor": "white", "linewidth": 0.4}
    top.hist(points[0], edges[0].tolist(), **look)
    side.hist(points[1], edges[1].tolist(), orientation="horizontal", **look)
    for margin in (top, side):
        margin.set_axis_off()
    for set_limits, each in zip((ax.set_xlim, ax.set_ylim), edges, strict=True):
        padding = 0.02 * np.ptp(each)
        set_limits(each[0] - padding, each[-1] + padding)
    top.set_title(title, fontsize="medium", **style.VERBATIM)
