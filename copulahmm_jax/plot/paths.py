"""The cohort's states over time."""

from typing import TYPE_CHECKING

import numpy as np

from copulahmm_jax.data.places import counted
from copulahmm_jax.engine.prepared import Data
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Fitted, Source

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_SUBJECTS = 300
_PIXELS = 1000


def paths(
    source: Source,
    data: Data | None = None,
    *,
    labels: style.Labels = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Plot the Viterbi paths, one line a subject, sorted by how and when follow-up ends.

    A visit's state lasts until the next visit, and an endpoint is a mark at the line's end. Past
    300 subjects the lines are an even sample of that order. No ids are shown.
    """
    fitted = Fitted.of(source, data)
    panel, (time, time_label), endings = fitted.panel, fitted.times, fitted.endings
    lasts, path = panel.lasts, fitted.path
    # Similar paths lie together: by their first state, and then by how soon they leave it.
    has_left = path != path[panel.starts][panel.subject]
    departures = np.minimum.reduceat(np.where(has_left, time, np.inf), panel.starts)
    order = np.lexsort((departures, path[panel.starts], time[lasts], -endings))
    shown = order[np.linspace(0, len(order) - 1, min(len(order), MAX_SUBJECTS)).round().astype(int)]
    gaps, span = np.diff(time), time[lasts[shown]].max()
    # The last visit has no next one, so it gets a usual gap, or a sliver if those are uneven.
    gaps = gaps[gaps > 0]
    tail = 1 if not gaps.size else gaps[0] if np.ptp(gaps) == 0 else span / 80
    mark = (span + tail) / 70
    # An entry's own row is the mark; after a living visit, the mark follows it.
    ends = time[lasts] + tail * ((endings < 0) | (path[lasts] != endings))
    width = (ends + mark * (endings >= 0))[shown].max()
    moments = (np.arange(_PIXELS) + 0.5) * width / _PIXELS
    grid = np.empty((len(shown), _PIXELS), int)
    for line, subject in zip(grid, shown, strict=True):
        rows = slice(panel.starts[subject], lasts[subject] + 1)
        line[:] = path[rows][np.searchsorted(time[rows], moments, "right") - 1]
        line[moments > ends[subject]] = endings[subject]
        line[moments > ends[subject] + mark] = -1

    is_own = ax is None
    ax = ax or style.new_panels(size=(8, float(np.clip(1.2 + 0.2 * len(shown), 1.8, 5))))[0]
    colours = np.array([*style.state_colours(fitted.model), (1, 1, 1)])
    extent = (0, width, len(shown), 0)
    pixels = (255 * colours).round().astype(np.uint8)[grid]
    ax.imshow(pixels, aspect="auto", extent=extent, origin="upper", interpolation="nearest")
    ax.set_yticks([])
    style.whole_ticks(ax, time)
    count = f"{len(shown):,} of " * (len(shown) < len(order)) + counted(len(order), "subject")
    style.dress(ax, time_label, count, grid=False)
    style.legend([ax], style.state_patches(fitted.model, labels), is_own)
    return style.figure_of(ax)
