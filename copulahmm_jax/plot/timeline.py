"""One subject's past visits, and a forecast of those to come."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from copulahmm_jax.analysis import forecasting
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show, show_some
from copulahmm_jax.engine.prepared import Data, panel_of
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Fitted, Source, data_of, model_of
from copulahmm_jax.plot.variables import Log, Scale, Values, Variable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Rows = Int[np.ndarray, " rows"]
MAX_DOTS = 5000
_COLUMNS = 4
_PIXELS = 1000
_DEFAULT_STEPS, _N_HORIZONS = 10, 24
_FAN = {"90%": (0.05, 0.95, "#E3E3E3"), "50%": (0.25, 0.75, "#BDBDBD")}


def timeline(
    source: Source,
    data: Data | None = None,
    *,
    subject: Hashable | None = None,
    columns: Sequence[str] | None = None,
    labels: style.Labels = None,
    log: Log = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot one subject's measurements, coloured by Viterbi state, over its state probabilities.

    A triangle is a censored value, and points to where the true one lies. Past 5,000 visits the
    dots are an even sample.

    Args:
        source: A fit, or a complete model.
        data: By default, the fit's own.
        subject: One of the panel's `ids`, if it has several.
        columns: By default the first four that the states emit. With none, only the probabilities.
        labels: What to write in place of a column's name.
        log: Whether axes are logarithmic, or the columns whose are. By default, very skewed ones.
        ax: The axes to draw on: one for each column, and one for the probabilities.
    """
    fitted = Fitted.of(source, data)
    panel, model = fitted.panel, fitted.model
    position = _position(panel, subject)
    rows = panel.starts[position] + np.arange(panel.lengths[position])
    is_bare = not len(fitted.measured if columns is None else columns)
    variables = [] if is_bare else fitted.chosen(columns, _COLUMNS)
    axes = _panels(ax, len(variables))
    time, ends = fitted.times[0][rows], fitted.endings[position]
    for subplot, variable in zip(axes, variables, strict=False):
        _draw_values(subplot, fitted, variable, rows, time)
        _set_y_axis(subplot, variable, panel, variable.read(panel)[rows], labels, log)
    edges = _draw_probabilities(axes[-1], fitted, time, fitted.probabilities[rows])
    if ends >= 0 and model.endpoints[ends - model.n_states].after_visit:
        # The visit itself was a living one, so its ending is a band after it.
        edges = np.append(edges, edges[-1] + 0.025 * np.ptp(edges))
        axes[-1].axvspan(*edges[-2:], color=style.state_colours(model)[ends], linewidth=0)
    _finish(axes, edges, time, fitted.times[1], _title(panel, position), ax is None)
    style.legend(axes, style.state_patches(model, labels), ax is None)
    return style.figure_of(axes[0])


def forecast(
    source: Source,
    data: Data | None = None,
    *,
    subject: Hashable | None = None,
    steps: int | None = None,
    times: float | Sequence[float] | None = None,
    covariates: Mapping[str, ArrayLike] | None = None,
    columns: Sequence[str] | None = None,
    labels: style.Labels = None,
    log: Log = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot a subject's timeline with a forecast of the states and of each measurement's range.

    The ranges are those of a subject who is still alive, and take the parameters as known.

    Args:
        source: A fit, or a complete model.
        data: The past, such as `panel.until(landmark)`. By default, the fit's own.
        subject: One of the panel's `ids`, if it has several.
        steps: How many to look ahead; by default 10.
        times: How long to look ahead, or a list of times; for `ContinuousTime` or a `clock`. Under
            `ContinuousTime` the default is half of the longest follow-up.
        covariates: Their values from now on, as for `forecast`.
        columns: By default the first four numeric ones that the states emit.
        labels: What to write in place of a column's name.
        log: Whether axes are logarithmic, or the columns whose are. By default, very skewed ones.
        ax: The axes to draw on: one for each column, and one for the probabilities.
    """
    cohort, model = panel_of(data_of(source, data)), model_of(source)
    position = _position(cohort, subject)
    fitted = Fitted.of(model, cohort.subset([cohort.ids[position]]))
    panel, rows = fitted.panel, np.arange(fitted.panel.n_rows)
    if fitted.endings[0] >= 0:
        raise DataError(
            f"Subject {show(panel.ids[0])} has reached {model.state_names[fitted.endings[0]]!r}, "
            "so there is nothing to forecast. Choose another, or pass data.until(time)."
        )
    numeric = [v for v in fitted.variables.values() if not v.levels]
    variables = numeric[:_COLUMNS] if columns is None else []
    if columns is not None and len(columns):
        variables = fitted.chosen(columns, _COLUMNS)
    if categories := [variable.name for variable in variables if variable.levels]:
        raise ModelError(f"{categories} have levels, and no median. Leave them out of `columns`.")
    past, steps, horizons, x_label = _horizons(fitted, cohort, steps, times)
    table = forecasting.forecast(
        model,
        fitted.data,
        covariates=covariates,
        quantiles=(0.05, 0.25, 0.5, 0.75, 0.95),
        steps=steps,
        times=horizons,
    ).sort_values("horizon")
    table = table.query("horizon > 0")
    if table.empty:
        raise ModelError("A forecast needs steps or times above 0.")
    ahead, axes = table["horizon"].to_numpy(float), _panels(ax, len(variables))
    for subplot, variable in zip(axes, variables, strict=False):
        fan = _draw_fan(subplot, ahead, table, variable.name)
        _draw_values(subplot, fitted, variable, rows, past)
        _set_y_axis(subplot, variable, cohort, np.r_[variable.read(panel), fan], labels, log)
    shares = np.vstack([fitted.probabilities, table.iloc[:, 2 : 2 + len(model.state_names)]])
    time = np.r_[past, ahead]
    edges = _draw_probabilities(axes[-1], fitted, time, shares)
    for subplot in axes:
        subplot.axvline(ahead[0] / 2, color="black", linewidth=0.9, linestyle="dashed")
    _finish(axes, edges, time, x_label, _title(cohort, position), ax is None)
    fan = [style.patch(f"{name} range", colour) for name, (*_, colour) in _FAN.items()]
    entries = [style.key("median", linewidth=1.2), *fan] * bool(variables)
    style.legend(axes, style.state_patches(model, labels) + entries, ax is None)
    return style.figure_of(axes[0])


def _horizons(
    fitted: Fitted, cohort: Panel, steps: int | None, times: float | Sequence[float] | None
) -> tuple[Values, int | None, Values | None, str]:
    """Return where the past visits lie, the forecast's steps and times, and the axis's label."""
    is_timed, count = fitted.model.template.transitions.is_timed, fitted.panel.n_rows
    if times is None and not is_timed:
        steps = _DEFAULT_STEPS if steps is None else steps
        return np.arange(1.0 - count, 1), steps, None, "Visits after the last one"
    if is_timed and fitted.model.lags and not np.asarray(times).ndim:
        raise ModelError("Lags depend on when the next visits are. List them, as times=[1, 2, 3].")
    if times is None:
        times = (cohort.time - cohort.time[cohort.starts][cohort.subject]).max() / 2 or 1.0
    ahead = np.asarray(times)
    if not ahead.ndim:
        ahead = np.arange(1, _N_HORIZONS + 1) * ahead / _N_HORIZONS
    past = fitted.clock if fitted.model.clock else fitted.panel.time
    return past - past[-1], steps, ahead, "Time after the last visit"


def _position(panel: Panel, subject: Hashable | None) -> int:
    """Return the subject's position among the panel's ids."""
    if subject is None and panel.n_subjects > 1:
        raise DataError(f"Say which subject to draw: one of {show_some(panel.ids, 5)}.")
    return 0 if subject is None else int(np.argmax(panel.ids == panel.subset([subject]).ids[0]))


def _title(panel: Panel, position: int) -> str:
    is_named = panel.id_column is not None or panel.n_subjects > 1
    return f"{panel.id_column or 'Subject'} {panel.ids[position]}" * is_named


def _panels(ax: style.Panels, n_variables: int) -> list["Axes"]:
    return style.panels(ax, n_variables + 1, (8, 1.45 if n_variables else 2.4), per_row=1)


def _draw_values(ax: "Axes", fitted: Fitted, variable: Variable, rows: Rows, time: Values) -> None:
    values, sides = variable.read(fitted.panel)[rows], variable.sides(fitted.panel)
    sides = np.zeros(len(rows)) if sides is None else sides[rows]
    seen = np.flatnonzero(~np.isnan(values))
    seen = seen[:: -(-len(seen) // MAX_DOTS) or 1]
    colours = np.array(style.state_colours(fitted.model))[fitted.path[rows]]
    size = np.clip(3000 / len(rows), 3, 36)
    ax.plot(time[seen], values[seen], color=style.OBSERVED, linewidth=1, zorder=1)
    for side, marker in ((0, "o"), (1, "^"), (-1, "v")):
        dots = seen[sides[seen] == side]
        ax.scatter(time[dots], values[dots], size, colours[dots], marker=marker)


def _draw_fan(ax: "Axes", ahead: Values, table: "pd.DataFrame", name: str) -> Values:
    """Draw a column's forecast median and ranges, and return the ends of the widest range."""
    for *ends, colour in _FAN.values():
        low, high = (table[f"{name}_q{100 * end:g}"] for end in ends)
        ax.fill_between(ahead, low, high, color=colour, linewidth=8 * (len(ahead) == 1))
    ax.plot(ahead, table[f"{name}_q50"], "_" if len(ahead) == 1 else "-", c="black", linewidth=1.2)
    return table[[f"{name}_q5", f"{name}_q95"]].to_numpy(float).ravel()


def _set_y_axis(
    ax: "Axes", variable: Variable, cohort: Panel, values: Values, labels: style.Labels, log: Log
) -> None:
    """Scale the y axis to the subject's `values` and, for comparison, the bulk of the cohort's."""
    everyone = variable.read(cohort)
    everyone, values = everyone[~np.isnan(everyone)], values[np.isfinite(values)]
    if everyone.size:
        span = np.r_[values, np.quantile(everyone, [0.05, 0.95])]
        Scale.of(variable, np.r_[everyone, values], log).around(span).apply(ax, "y", padding=0.1)
    style.dress(ax, "", style.wrapped(style.named(variable.name, labels), 16))
    ax.tick_params(labelbottom=False)


def _draw_probabilities(
    ax: "Axes", fitted: Fitted, time: Values, shares: Float[np.ndarray, "rows states"]
) -> Float[np.ndarray, " edges"]:
    """Draw a stacked bar for each visit, or each run of a long series, and return the edges."""
    half = np.ptp(time) / (2 * len(time) - 2) if np.ptp(time) else 0.5
    edges = np.r_[time[0] - half, (time[1:] + time[:-1]) / 2, time[-1] + half]
    cuts = np.r_[np.arange(0, len(time), -(-len(time) // _PIXELS)), len(time)]
    edges, shares = edges[cuts], np.add.reduceat(shares, cuts[:-1]) / np.diff(cuts)[:, None]
    colours = style.state_colours(fitted.model)
    for share, top, colour in zip(shares.T, shares.cumsum(1).T, colours, strict=True):
        ax.stairs(top, edges, baseline=top - share, fill=True, color=colour)
    if len(time) <= 100:
        ax.vlines(edges[1:-1], 0, 1, color="white", linewidth=0.6)
    ax.set(ylim=(0, 1), yticks=[0, 0.5, 1])
    return edges


def _finish(
    axes: list["Axes"], edges: Values, time: Values, x_label: str, title: str, is_own: bool
) -> None:
    """Give the panels a common time axis, and label the figure."""
    style.dress(axes[-1], x_label, "Probability", grid=False)
    for subplot in axes:
        subplot.set_xlim(edges[0], edges[-1])
        style.whole_ticks(subplot, time)
    style.title(axes[0], title)
    if is_own:
        style.figure_of(axes[0]).align_ylabels()
