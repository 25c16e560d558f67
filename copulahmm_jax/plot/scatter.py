"""Two columns against each other, with their marginal histograms and fitted contours."""

from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import Float

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import counted
from copulahmm_jax.data.table import Frame
from copulahmm_jax.engine.prepared import Data, Prepared, panel_of
from copulahmm_jax.errors import DataError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Draws, Fitted, Mask, Source
from copulahmm_jax.plot.margins import draw_curves, entries, histogram
from copulahmm_jax.plot.variables import Log, Scale, Variable, level_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_POINTS = 10_000
# Up to so many states, each has room for a second contour.
FEW_STATES = 3
# A state gets a contour if it has this share of a panel's rows, and enough draws to trace one.
_MIN_SHARE, _MIN_DRAWS = 0.005, 100


def scatter(
    frame: object,
    x: str,
    y: str,
    *,
    model: "Source | None" = None,
    by: str | None = None,
    labels: style.Labels = None,
    log: Log = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot column `y` against column `x`, with a histogram of each along its edge.

    With a model, a dot has the colour of its state on the Viterbi path, and a contour holds half
    of a state's distribution; with up to three states, a dashed one holds 90%. Past 10,000 rows the
    dots are a random sample, while the histograms count every row.

    Args:
        frame: A fit, a panel or a table. Rows with a missing value in these columns are left out.
        x: The column on the horizontal axis.
        y: The column on the vertical axis.
        model: A model or a fit, to draw over a panel.
        by: A gate or other column. Each of its levels gets a panel, and all have the same scales.
        labels: What to write in place of a column's name.
        log: Whether axes are logarithmic, or the columns whose are. By default those that are very
            skewed, if there is a model.
        ax: The axes to draw on; with `by`, one for each level, in ascending order.
    """
    if isinstance(frame, Fit | Fitted) or model is not None:
        source, data = (frame, None) if model is None else (model, frame)
        fitted = Fitted.of(cast(Source, source), cast(Data | None, data))
        panel, variables, shown = fitted.panel, fitted.chosen([x, y], 2), fitted.weights.any(1)
    else:
        is_data = isinstance(frame, Panel | Prepared)
        panel = panel_of(frame) if is_data else Panel.from_frame(cast(Frame, frame))
        variables, shown = [Variable.of_numbers(x), Variable.of_numbers(y)], True
        fitted, log = None, log or False
    names = {x: x, y: y, by: by, **(labels or {})}
    points = np.stack([variable.read(panel) for variable in variables])
    shown = np.asarray(shown & ~np.isnan(points).any(0) & (by is None or ~panel.is_blank(by)))
    if not shown.any():
        raise DataError(
            f"No row has a value in each of {[c for c in (x, y, by) if c is not None]}."
        )
    groups = [("", shown)] if by is None else _levels(panel, by, shown, str(names[by]))
    axes = style.panels(ax, len(groups), (5.2, 4.8))
    draws = [] if fitted is None else [fitted.draws(rows, by) for _, rows in groups]
    scales = [
        Scale.of(variable, values[shown], log, np.ravel([sample.of(variable) for sample in draws]))
        for variable, values in zip(variables, points, strict=True)
    ]
    sides = [s != 0 for variable in variables if (s := variable.sides(panel)) is not None]
    is_censored, rng = np.any([np.zeros_like(shown), *sides], 0), np.random.default_rng(0)
    for place, (main, (level, rows)) in enumerate(zip(axes, groups, strict=True)):
        top = main.inset_axes((0, 1.02, 1, 0.2), sharex=main)
        side = main.inset_axes((1.02, 0, 0.2, 1), sharey=main)
        dots = np.flatnonzero(rows)
        title = f"{level}{counted(len(dots), 'row')}"
        if len(dots) > MAX_POINTS:
            dots, title = rng.choice(dots, MAX_POINTS, False), f"{title}, {MAX_POINTS:,} as dots"
        opacity = float(np.clip(20 / np.sqrt(len(dots)), 0.1, 0.8))
        look: style.Keywords = {"s": 9, "alpha": opacity, "linewidths": 0, "rasterized": True}
        if fitted is None:
            colour = style.COLOURS[place % len(style.COLOURS)]
            main.scatter(*points[:, dots], color=colour, **look)
            for edge, scale, values in zip((top, side), scales, points[:, rows], strict=True):
                orientation = "vertical" if edge is top else "horizontal"
                edge.stairs(
                    scale.heights(values),
                    scale.edges,
                    orientation=orientation,
                    fill=True,
                    color=colour,
                )
        else:
            colours = np.array(style.state_colours(fitted.model))[fitted.path[dots]]
            spots = np.stack(
                [s.jittered(v, rng) for s, v in zip(scales, points[:, dots], strict=True)]
            )
            is_cross = is_censored[dots]
            main.scatter(*spots[:, ~is_cross], c=colours[~is_cross], **look)
            main.scatter(
                *spots[:, is_cross],
                c=colours[is_cross],
                marker="+",
                **look | {"s": 16, "linewidths": 0.7},
            )
            _draw_contours(main, fitted, variables, scales, rows, draws[place])
            for edge, variable, scale in zip((top, side), variables, scales, strict=True):
                heights = histogram(fitted, variable, scale, rows, draws[place])
                draw_curves(edge, scale, heights, fitted.model, edge is side)
        scales[0].apply(main, "x")
        scales[1].apply(main, "y")
        top.set_axis_off()
        side.set_axis_off()
        style.title(top, title)
        style.dress(main, style.wrapped(str(names[x]), 44), style.wrapped(str(names[y]), 44))
    if fitted is not None:
        style.legend(
            axes if ax is None else [cast("Axes", axes[-1].child_axes[-1])],
            entries(fitted.model, bool(is_censored[shown].any())),
            ax is None,
        )
    return style.figure_of(axes[0])


def _levels(panel: Panel, by: str, shown: Mask, name: str) -> list[tuple[str, Mask]]:
    """Return the title and the rows of each level of `by` that is shown."""
    import pandas as pd

    codes, levels = pd.factorize(panel.cells(by, np.arange(panel.n_rows)).values, sort=True)
    if len(present := np.unique(codes[shown])) > style.MAX_PANELS:
        raise DataError(
            f"Column {by!r} has {len(present)} levels, and at most {style.MAX_PANELS} panels fit. "
            "Group its values first."
        )
    return [(f"{name} = {level_text(levels[c])}: ", shown & (codes == c)) for c in present]


def _draw_contours(
    ax: "Axes",
    fitted: Fitted,
    variables: list[Variable],
    scales: list[Scale],
    rows: Mask,
    draws: Draws,
) -> None:
    """Draw each state's highest-density regions, estimated from the model's draws."""
    from matplotlib.patheffects import withStroke

    rng, model = np.random.default_rng(0), fitted.model
    values = [s.jittered(draws.of(v), rng) for v, s in zip(variables, scales, strict=True)]
    drawn = np.stack([s.forward(v) for v, s in zip(values, scales, strict=True)])
    # The density of a count is a staircase, whose contours would follow its steps.
    blurred = np.stack([s.forward(s.blurred(v, rng)) for v, s in zip(values, scales, strict=True)])
    shares = fitted.weights[rows].sum(0) / fitted.weights[rows].sum()
    masses = {0.5: "solid", 0.9: "dashed"} if model.n_states <= FEW_STATES else {0.5: "solid"}
    for state, (share, colour) in enumerate(zip(shares, style.state_colours(model), strict=False)):
        in_state = (draws.states == state) & np.isfinite(drawn).all(0)
        if share < _MIN_SHARE or in_state.sum() < _MIN_DRAWS:
            continue
        grid, density, at_draws = _kernel_density(drawn[:, in_state], blurred[:, in_state])
        for mass, dashes in masses.items():
            if (level := np.quantile(at_draws, 1 - mass)) > 0:
                ax.contour(
                    *(scale.inverse(g) for scale, g in zip(scales, grid, strict=True)),
                    density,
                    [level],
                    colors=[colour],
                    linestyles=dashes,
                    linewidths=1.8 if dashes == "solid" else 1.1,
                ).set_path_effects(
                    [withStroke(linewidth=3.2 if dashes == "solid" else 2.2, foreground="white")]
                )


def _kernel_density(
    points: Float[np.ndarray, "2 draws"], blurred: Float[np.ndarray, "2 draws"], size: int = 128
) -> tuple[Float[np.ndarray, "2 n n"], Float[np.ndarray, "n n"], Float[np.ndarray, " draws"]]:
    """Return a grid, and the `blurred` points' estimated density on it and at the `points`.

    The grid follows the points' own axes, or a strong correlation would be smoothed away.
    """
    from scipy.ndimage import gaussian_filter, map_coordinates

    centre = np.median(points, 1, keepdims=True)
    spreads = np.ptp(np.quantile(points, [0.03, 0.97], 1), axis=0)[:, None] / 3.76 + 1e-300
    scores = (points - centre) / spreads
    root = np.linalg.cholesky(np.cov(scores.clip(-3, 3)) + 1e-9 * np.eye(2))
    reach = 6
    cells, sources = (
        (np.linalg.solve(root, (sample - centre) / spreads) + reach) * size / (2 * reach) - 0.5
        for sample in (points, blurred)
    )
    counts = np.histogram2d(sources[0], sources[1], size, [[-0.5, size - 0.5]] * 2)[0]
    density = gaussian_filter(counts, 1.3 * points.shape[1] ** (-1 / 6) * size / (2 * reach))
    whitened = (np.indices((size, size)).reshape(2, -1) + 0.5) * 2 * reach / size - reach
    grid = (centre + spreads * (root @ whitened)).reshape(2, size, size)
    return grid, density, map_coordinates(density, cells, order=1)
