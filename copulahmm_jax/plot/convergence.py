"""How solvers approach the maximum."""

from typing import TYPE_CHECKING

import numpy as np

from copulahmm_jax.analysis.comparison import REACHED, Comparison
from copulahmm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_X_LABELS = {"passes": "Passes over the data", "seconds": "Seconds, without compiling"}
_DASHES = ("-", "--", ":", "-.")
# Below this many nats the axis is linear, so that it can show a gap of 0.
_SMALL_GAP = 1e-6


def convergence(
    comparison: Comparison, ax: "Axes | None" = None, *, x: str = "passes", start: int | None = None
) -> "Figure":
    """Plot how far each solver's objective lies from the best log-likelihood of the comparison.

    `x` is "passes" or "seconds". `start` picks the runs, by default those from the start that led
    to the best maximum. A run ends in a dot if it converged, and in a cross if not.
    """
    runs = comparison.runs
    if x not in _X_LABELS or start not in (None, *range(len(comparison.starts))):
        raise ValueError(
            f'x must be "passes" or "seconds", and start from 0 to {len(comparison.starts) - 1}.'
        )
    best = np.nanmax(runs["log_likelihood"])
    if start is None:
        # Of the starts that reach it, the one from which most solvers do.
        start = int(np.bincount(runs["start"], runs["gap"] < REACHED).argmax())
    ax = ax or style.new_panels(size=(8, 4.2))[0]
    for place, (name, fits) in enumerate(comparison.fits.items()):
        if (fit := fits[start]) is None:
            continue
        dashes, colour = divmod(place, len(style.COLOURS))
        ax.plot(
            fit.trace_columns[x],
            abs(best - fit.history),
            color=style.COLOURS[colour],
            linestyle=_DASHES[dashes % len(_DASHES)],
            marker="o" if fit.converged else "x",
            markevery=[-1],
            clip_on=False,
            label=str(name),
        )
    ax.set_xscale("log")
    ax.set_yscale("symlog", linthresh=_SMALL_GAP)
    ax.set_ylim(bottom=0)
    legend = ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    for text in legend.get_texts():
        text.set(**style.VERBATIM)
    style.dress(ax, _X_LABELS[x], "Nats from the best maximum")
    return style.figure_of(ax)
