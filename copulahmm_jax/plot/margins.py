"""Each column's histogram against its fitted distribution."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from copulahmm_jax.engine.prepared import Data
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Draws, Fitted, Mask, Source
from copulahmm_jax.plot.variables import Log, Scale, Values, Variable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HATCH: style.Keywords = {"edgecolor": "#A8A8A8", "hatch": "////"}
_CENSORED: style.Keywords = {**_HATCH, "facecolor": "white"}


class Histogram(NamedTuple):
    """Heights by bin. The `censored` cells are spread beyond their bounds as the model expects."""

    exact: Float[np.ndarray, " bins"]
    censored: Float[np.ndarray, " bins"]
    by_state: Float[np.ndarray, "states bins"]


def margins(
    source: Source,
    data: Data | None = None,
    *,
    columns: Sequence[str] | None = None,
    labels: style.Labels = None,
    log: Log = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot each column's histogram, with the part that each state emits and their sum.

    Args:
        source: A fit, or a complete model.
        data: By default, the fit's own.
        columns: By default the first twelve that the states emit.
        labels: What to write in place of a column's name.
        log: Whether axes are logarithmic, or the columns whose are. By default, very skewed ones.
        ax: The axes to draw on, one for each column.
    """
    fitted = Fitted.of(source, data)
    variables = fitted.chosen(columns, style.MAX_PANELS)
    count, is_censored = len(variables), False
    axes = style.grid(ax, count, (3.6, 2.6), per_row=3)
    for panel, variable in zip(axes, variables, strict=True):
        values = variable.read(fitted.panel)
        rows = ~np.isnan(values) & fitted.weights.any(1)
        if not rows.any():
            raise DataError(f"No scored visit has a value of {variable.name!r}. Leave it out.")
        draws = fitted.draws(rows)
        scale = Scale.of(variable, values[rows], log, draws.of(variable))
        heights = histogram(fitted, variable, scale, rows, draws)
        is_censored |= bool(heights.censored.any())
        if variable.levels:
            _draw_bars(panel, heights, fitted.weights[rows].sum(), fitted.model)
        else:
            draw_curves(panel, scale, heights, fitted.model)
            panel.set_yticks([])
        scale.apply(panel, "x")
        panel.set_ylim(bottom=0)
        name = style.wrapped(style.named(variable.name, labels), 36)
        style.dress(panel, name, "Share of visits" if variable.levels else "Density", grid=False)
    has_curves = not all(variable.levels for variable in variables)
    style.legend(axes, entries(fitted.model, is_censored, has_curves), ax is None)
    return style.figure_of(axes[0])


def histogram(
    fitted: Fitted, variable: Variable, scale: Scale, rows: Mask, draws: Draws
) -> Histogram:
    """Return the histogram of these `rows`, which have values, and of the model's `draws`."""
    values, sides = variable.read(fitted.panel), variable.sides(fitted.panel)
    sides = np.zeros(len(values)) if sides is None else sides
    weights, is_exact = fitted.weights, rows & (sides == 0)
    by_state = []
    for sample, total in zip(
        _draws_by_state(fitted, draws, variable), weights[rows].sum(0), strict=True
    ):
        counts = scale.heights(sample) if scale.step else _denoised(scale.heights(sample))
        by_state.append(counts * total / max(len(sample), 1))
    censored = np.zeros_like(by_state[0])
    for bounds, by in _by_branch(fitted, rows & ~is_exact):
        samples = _draws_by_state(fitted, fitted.draws(bounds, by), variable)
        for sample, in_state in zip(samples, weights[bounds].T, strict=True):
            censored += scale.heights(
                sample, _redistributed(values[bounds], sides[bounds], in_state, sample)
            )
    exact = scale.heights(values[is_exact], weights[is_exact].sum(1))
    return Histogram(exact, censored, np.array(by_state))


def _draws_by_state(fitted: Fitted, draws: Draws, variable: Variable) -> list[Values]:
    """Return each state's draws, sorted."""
    drawn = draws.of(variable)
    states = np.where(np.isnan(drawn), -1, draws.states)
    return [np.sort(drawn[states == state]) for state in range(fitted.model.n_states)]


def _by_branch(fitted: Fitted, rows: Mask) -> list[tuple[Mask, str | None]]:
    """Split the rows by the first gate's level, whose branch says what lies beyond a bound."""
    gate = next((variable for variable in fitted.variables.values() if variable.is_gate), None)
    groups: list[tuple[Mask, str | None]] = [(rows, None)]
    if gate is not None:
        levels = gate.read(fitted.panel)
        groups = [(rows & (levels == level), gate.name) for level in range(len(gate.levels))]
        groups.append((rows & np.isnan(levels), None))
    return [group for group in groups if group[0].any()]


def _denoised(counts: Float[np.ndarray, " bins"]) -> Float[np.ndarray, " bins"]:
    """Smooth counts by a Savitzky-Golay filter, moving none by more than its sampling error."""
    smooth = counts.copy()
    smooth[3:-3] = np.convolve(counts, np.array([-2, 3, 6, 7, 6, 3, -2]) / 21, "valid")
    return smooth.clip(np.maximum(counts - 2 * np.sqrt(counts), 0), counts + 2 * np.sqrt(counts))


def _redistributed(bounds: Values, sides: np.ndarray, weights: Values, sample: Values) -> Values:
    """Return the draws' weights, once each bound's is shared among the draws on its side."""
    at_most = np.searchsorted(sample, bounds, "right")
    first, stop = np.where(sides > 0, at_most, 0), np.where(sides > 0, len(sample), at_most)
    shares = weights / np.maximum(stop - first, 1)
    changes = np.bincount(first, shares, len(sample) + 1) - np.bincount(
        stop, shares, len(sample) + 1
    )
    return np.cumsum(changes)[:-1]


def draw_curves(
    ax: "Axes", scale: Scale, heights: Histogram, model: HMM, is_sideways: bool = False
) -> None:
    """Draw the observed histogram, each state's curve and their sum."""
    orientation: style.Keywords = {
        "orientation": "horizontal" if is_sideways else "vertical",
        "fill": True,
    }
    if heights.censored.any():
        ax.stairs(
            heights.exact + heights.censored, scale.edges, linewidth=0, **orientation, **_CENSORED
        )
    ax.stairs(heights.exact, scale.edges, color=style.OBSERVED, **orientation)
    places, by_state = scale.centres, heights.by_state
    if len(places) > 2 and not scale.has_single_values:
        from scipy.interpolate import PchipInterpolator

        # Smooth to the eye, and still the expected count at the centre of each bin.
        centres = scale.forward(places)
        fine = np.linspace(centres[0], centres[-1], 8 * len(centres))
        places, by_state = scale.inverse(fine), PchipInterpolator(centres, by_state, 1)(fine)
    look = (
        {"marker": "o", "markersize": 2.5} if len(places) <= 25 and scale.has_single_values else {}
    )
    curves = [by_state.sum(0), *by_state]
    for curve, colour in zip(curves, ["black", *style.state_colours(model)], strict=False):
        points = (curve, places) if is_sideways else (places, curve)
        is_total = curve is curves[0]
        ax.plot(
            *points, color=colour, linewidth=1 if is_total else 1.4, zorder=2 + is_total, **look
        )


def _draw_bars(ax: "Axes", heights: Histogram, total: float, model: HMM) -> None:
    """Draw for each level the observed share, beside the states' expected shares stacked."""
    places, exact = np.arange(len(heights.exact)), heights.exact / total
    ax.bar(places - 0.2, exact, 0.38, color=style.OBSERVED)
    if heights.censored.any():
        ax.bar(places - 0.2, heights.censored / total, 0.38, exact, linewidth=0, **_CENSORED)
    shares = heights.by_state / total
    for share, top, colour in zip(
        shares, shares.cumsum(0), style.state_colours(model), strict=False
    ):
        ax.bar(places + 0.2, share, 0.38, top - share, color=colour)


def entries(model: HMM, is_censored: bool, has_curves: bool = True) -> list["Artist"]:
    """Return the legend entries of a histogram."""
    return [
        style.patch("observed", style.OBSERVED),
        *[style.patch("censored", "white", **_HATCH)] * is_censored,
        *[style.key("all states", linewidth=1)] * has_curves,
        *style.state_patches(model)[: model.n_states],
    ]
