"""States over time: one subject's, and the cohort's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from copulahmm_jax.model.prepared import Data
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Fitted, Source
from copulahmm_jax.plot.variables import Log, Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_SUBJECTS = 300
_COLUMNS = 4
_PIXELS = 1000


def timeline(
    source: Source,
    data: Data | None = None,
    *,
    subject: Any,
    columns: Sequence[str] | None = None,
    labels: style.Labels = None,
    log: Log = None,
    ax: style.Panels = None,
) -> "Figure":
    """One subject's measurements, in the colours of its Viterbi path, over its state probabilities.

    A triangle is a censored value, and points to where the true one lies.

    Args:
        source: A fit, or a complete model.
        data: By default, the fit's own.
        subject: One of the panel's `ids`.
        columns: By default the first four that the states emit. With none, only the probabilities.
        labels: What to write in place of a column's name.
        log: Whether axes are logarithmic, or the columns whose are. By default, very skewed ones.
        ax: The axes to draw on: one for each column, and one for the probabilities.
    """
    fitted = Fitted.of(source, data)
    panel, model = fitted.panel, fitted.model
    name = panel.subset([subject]).ids[0]
    rows = np.flatnonzero(panel.subject == np.flatnonzero(panel.ids == name)[0])
    is_bare = not (fitted.variables if columns is None else len(columns))
    variables = [] if is_bare else fitted.chosen(columns, _COLUMNS)
    axes = style.panels(ax, len(variables) + 1, (8, 1.45 if variables else 2.4), per_row=1)
    time, time_label = fitted.times[0][rows], fitted.times[1]
    ends = fitted.endings[panel.subject[rows[0]]]
    colours = np.array(style.state_colours(model))

    for each, variable in zip(axes, variables, strict=False):
        cohort, sides = variable.read(panel), variable.sides(panel)
        values, sides = cohort[rows], np.zeros(len(rows)) if sides is None else sides[rows]
        is_seen = ~np.isnan(values)
        each.plot(time[is_seen], values[is_seen], color=style.OBSERVED, linewidth=1, zorder=1)
        for side, marker in ((0, "o"), (1, "^"), (-1, "v")):
            own, size = is_seen & (sides == side), np.clip(3000 / len(rows), 3, 36)
            tints = colours[fitted.path[rows[own]]]
            each.scatter(time[own], values[own], size, tints, marker=marker, clip_on=False)
        if not np.isnan(cohort).all():
            Scale.of(variable, cohort, log).apply(each, "y")
        style.dress(each, "", style.named(variable.name, labels))
        each.tick_params(labelbottom=False)

    edges, shares = _columns(time, fitted.probabilities[rows])
    for share, top, colour in zip(shares.T, shares.cumsum(1).T, colours, strict=True):
        axes[-1].stairs(top, edges, baseline=top - share, fill=True, color=colour)
    if len(rows) <= 100:
        axes[-1].vlines(edges[1:-1], 0, 1, color="white", linewidth=0.6)
    if ends >= 0 and model.endpoints[ends - model.n_states].after_visit:
        # The visit itself was a living one, so its ending is a band after it.
        edges = np.append(edges, edges[-1] + 0.025 * np.ptp(edges))
        axes[-1].axvspan(edges[-2], edges[-1], color=colours[ends], linewidth=0)
    axes[-1].set(ylim=(0, 1), yticks=[0, 0.5, 1])
    style.dress(axes[-1], time_label, "Probability", grid=False)
    for each in axes:
        each.set_xlim(edges[0], edges[-1])
        style.whole_ticks(each, time)
    style.title(axes[0], f"{panel.id_column or 'Subject'} {name}")
    style.legend(axes, style.state_patches(model, labels), ax is None)
    if ax is None:
        style.figure_of(axes[0]).align_ylabels()
    return style.figure_of(axes[0])


def _columns(
    time: Float[np.ndarray, " rows"], shares: Float[np.ndarray, "rows states"]
) -> tuple[Float[np.ndarray, " edges"], Float[np.ndarray, "columns states"]]:
    """A column around each visit; in a long series, the mean of several visits."""
    half = np.ptp(time) / (2 * len(time) - 2) if np.ptp(time) else 0.5
    edges = np.r_[time[0] - half, (time[1:] + time[:-1]) / 2, time[-1] + half]
    cuts = np.r_[np.arange(0, len(time), -(-len(time) // _PIXELS)), len(time)]
    return edges[cuts], np.add.reduceat(shares, cuts[:-1]) / np.diff(cuts)[:, None]


def paths(
    source: Source,
    data: Data | None = None,
    *,
    labels: style.Labels = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """The Viterbi paths, one line a subject, sorted by how and when follow-up ends.

    A visit's state lasts until the next visit, and an endpoint for ever. Past 300 subjects the
    lines are an even sample of that order. No ids are shown.
    """
    fitted = Fitted.of(source, data)
    panel, (time, time_label) = fitted.panel, fitted.times
    lasts, endings = panel.starts + panel.lengths - 1, fitted.endings
    order = np.lexsort((fitted.path[panel.starts], time[lasts], -endings))
    shown = order[np.linspace(0, len(order) - 1, min(len(order), MAX_SUBJECTS)).round().astype(int)]
    gaps, span = np.diff(time), time[lasts[shown]].max()
    # The last visit has no next one, so it gets a usual gap, or a sliver if those are uneven.
    gaps = gaps[gaps > 0]
    tail = 1 if not gaps.size else gaps[0] if np.ptp(gaps) == 0 else span / 80
    width = span + tail * (1 + (endings >= 0).any())
    moments = (np.arange(_PIXELS) + 0.5) * width / _PIXELS
    grid = np.empty((len(shown), _PIXELS), int)
    for line, subject in zip(grid, shown, strict=True):
        rows = slice(panel.starts[subject], lasts[subject] + 1)
        line[:] = fitted.path[rows][np.searchsorted(time[rows], moments, "right") - 1]
        line[moments > time[lasts[subject]] + tail] = endings[subject]

    is_own = ax is None
    ax = ax or style.new_panels(size=(8, float(np.clip(1.2 + 0.2 * len(shown), 1.8, 5))))[0]
    colours = np.array([*style.state_colours(fitted.model), (1, 1, 1)])
    extent = (0, width, len(shown), 0)
    ax.imshow(colours[grid], aspect="auto", extent=extent, origin="upper", interpolation="nearest")
    ax.set_yticks([])
    style.whole_ticks(ax, time)
    count = f"{len(shown):,} of " * (len(shown) < len(order)) + f"{len(order):,}"
    style.dress(ax, time_label, f"{count} subject{'s' * (len(order) > 1)}", grid=False)
    style.legend([ax], style.state_patches(fitted.model, labels), is_own)
    return style.figure_of(ax)
