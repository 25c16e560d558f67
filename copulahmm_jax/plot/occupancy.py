"""The cohort over time, as observed and as the model expects."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from copulahmm_jax.analysis.prevalence import prevalence as prevalence_table
from copulahmm_jax.data.held_back import leading_count
from copulahmm_jax.engine.prepared import Data
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.plot import style
from copulahmm_jax.plot.durations import UNKNOWN, Unit
from copulahmm_jax.plot.fitted import Fitted, Source

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

# The columns of `prevalence`, by time and state.
Curves = dict[str, Float[np.ndarray, "times states"]]
Groups = dict[Hashable, Curves]
# In a larger cohort the curves are smooth, and each time point is costly.
_SMALL_COHORT = 5000
_BAND = 0.22


def prevalence(
    source: Source,
    data: Data | None = None,
    *,
    by: str | None = None,
    until: float | None = None,
    level: float | None = 0.95,
    labels: style.Labels = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot the share of subjects in each state over time, as observed and as the chain expects.

    Args:
        source: A fit, or a complete model.
        data: By default, the fit's own.
        by: A column with one value a subject, each of whose levels gets curves in its own colour.
        until: The last time or step, as `prevalence` counts it. By default the longest follow-up.
        level: Of the pointwise band that a fit with standard errors gets, or None for no band.
        labels: What to write in place of the name of an endpoint, or of `by`.
        ax: The axes to draw on, one for each state and endpoint.
    """
    fitted = Fitted.of(source, data)
    colours, names = style.state_colours(fitted.model), style.state_labels(fitted.model, labels)
    groups, count = cohort_curves(fitted, until, level, by), len(names)
    axes = style.grid(ax, count, (2.9, 2.3), per_row=4)
    end = next(iter(groups.values()))["time"].max()
    unit, ticks = _unit(end, fitted), _ticks(end, fitted)
    for state, (panel, colour, name) in enumerate(zip(axes, colours, names, strict=True)):
        for curves, own in zip(groups.values(), style.COLOURS, strict=False):
            in_state = {key: curve[:, state] for key, curve in curves.items()}
            _draw(panel, fitted, in_state, *(colour, "black") if by is None else (own, own))
        panel.set_ylim(bottom=0)
        if unit.is_known:
            panel.set_xticks(ticks, [f"{tick / unit.size:,.10g}" for tick in ticks])
        style.title(panel, style.wrapped(name, 28))
        style.dress(panel, "", "")
    style.shared_labels(axes, _time_label(fitted, unit), "Share of subjects", ax is None)
    entries = _entries(fitted, groups, level, "observed") + _group_entries(groups, by, labels)
    style.legend(axes, entries, ax is None)
    return style.figure_of(axes[0])


def survival(
    source: Source,
    data: Data | None = None,
    *,
    by: str | None = None,
    until: float | None = None,
    level: float | None = 0.95,
    labels: style.Labels = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot the model's share without an endpoint against the Kaplan-Meier estimate.

    With several endpoints, each gets a panel, with its cumulative incidence against Aalen and
    Johansen's. Under each tick is the number of subjects still followed. The arguments are those
    of `prevalence`, and `ax` has one axes for each endpoint.
    """
    fitted = Fitted.of(source, data)
    model, hidden = fitted.model, fitted.model.n_states
    if not model.endpoints:
        raise ModelError('Survival needs an endpoint. Name one, as in HMM(..., endpoints="died").')
    groups, names = cohort_curves(fitted, until, level, by), style.state_labels(model, labels)
    is_single = len(model.endpoints) == 1
    axes = style.grid(ax, len(model.endpoints), (4.1, 2.8), per_row=2)
    time = next(iter(groups.values()))["time"][:, 0]
    followed = np.sum([curves["followed"][:, 0] for curves in groups.values()], 0)
    unit = _unit(time[-1], fitted)
    is_tick = np.isin(time, _ticks(time[-1], fitted))
    at_ticks = zip(time[is_tick], followed[is_tick], strict=True)
    ticks = [f"{moment / unit.size:,.10g}\n({count:,.0f})" for moment, count in at_ticks]
    for state, panel in enumerate(axes, hidden):
        for curves, colour in zip(groups.values(), style.COLOURS, strict=False):
            own = {key: 1 - c[:, state] if is_single else c[:, state] for key, c in curves.items()}
            ink = "black" if by is None else colour
            _draw(panel, fitted, own | {"time": time}, colour, ink, is_stepped=True)
        panel.set_ylim(*(None, 1.01) if is_single else (0, None))
        panel.set_xticks(time[is_tick], ticks)
        style.title(panel, style.wrapped(names[state], 44))
        style.dress(panel, "", "")
    y_label = "Share without the endpoint" if is_single else "Cumulative incidence"
    style.shared_labels(
        axes, f"{_time_label(fitted, unit)} (subjects followed)", y_label, ax is None
    )
    observed = "Kaplan–Meier" if is_single else "Aalen–Johansen"
    colour = style.COLOURS[0] if by is None else style.MUTED
    entries = _entries(fitted, groups, level, observed, colour, True)
    style.legend(axes, entries + _group_entries(groups, by, labels), ax is None)
    return style.figure_of(axes[0])


def cohort_curves(
    fitted: Fitted, until: float | None, level: float | None, by: str | None
) -> Groups:
    """Return the table of `prevalence` on a grid of times, with an entry for each level of `by`."""
    if (key := ("prevalence", until, level, by)) not in fitted.tables:
        fitted.tables[key] = _table(fitted, until, level, by)
    table = fitted.tables[key]
    parts = [(None, table)] if by is None else [*table.groupby(by, sort=False, observed=True)]
    if len(parts) > len(style.COLOURS):
        raise ModelError(
            f"A plot can show {len(style.COLOURS)} groups, and {by!r} has {len(parts)} levels. "
            "Merge some, or draw from the table of prevalence()."
        )
    names = [name for name in table if name not in (by, "state", "std_error", "method")]
    shape = (-1, len(fitted.model.state_names))
    return {
        value: {"time" if n == "step" else n: part[n].to_numpy(float).reshape(shape) for n in names}
        for value, part in parts
    }


def _table(
    fitted: Fitted, until: float | None, level: float | None, by: str | None
) -> "pd.DataFrame":
    panel, model, fit = fitted.panel, fitted.model, fitted.fit
    is_timed, end = fitted.cohort.has_time, until
    if end is None and (end := fitted.cohort.elapsed.max()) == 0:
        raise DataError("No subject has a second row, so nothing happens over time.")
    if not 0 < end < np.inf:
        raise ModelError(f"until must be a positive time, but is {until!r}.")
    times = np.linspace(0, end, 101 if panel.n_subjects <= _SMALL_COHORT else 26)
    times = np.union1d(times if is_timed else times.round(), _ticks(end, fitted))
    if fit is None or level is None or fit.data is None or isinstance(fit.information, str):
        return prevalence_table(model, fitted.data, times=times, by=by)
    return prevalence_table(fit, fitted.data, times=times, by=by, method=fitted.method, level=level)


def _unit(end: float, fitted: Fitted) -> Unit:
    """Return the unit in which to mark an axis of this length."""
    return fitted.unit().suited(end / 2) if fitted.cohort.has_time else UNKNOWN


def _ticks(end: float, fitted: Fitted) -> Float[np.ndarray, " ticks"]:
    from matplotlib.ticker import MaxNLocator

    is_whole, size = not fitted.cohort.has_time, _unit(end, fitted).size
    locator = MaxNLocator(7, steps=[1, 2, 5, 10], integer=is_whole)
    ticks = size * np.array(locator.tick_values(0, end / size))
    return ticks[(ticks >= 0) & (ticks <= end) & ~(is_whole & (ticks % 1 > 0))]


def _time_label(fitted: Fitted, unit: Unit) -> str:
    is_given = fitted.panel.given is not None and fitted.panel.given.any()
    first = "the first scored visit" if leading_count(fitted.panel) else "the first visit"
    origin = "the last given visit" if is_given else first
    time = unit.name.capitalize() if unit.is_known else "Time"
    return f"{time if fitted.cohort.has_time else 'Steps'} since {origin}"


def _observed_look(fitted: Fitted, n_times: int, is_stepped: bool) -> style.Keywords:
    """Return the line style of the observed curve: steps, a thin line or dots."""
    is_timed = fitted.cohort.has_time
    if is_stepped and not (is_timed and fitted.panel.n_subjects > _SMALL_COHORT):
        return {"drawstyle": "steps-post", "linewidth": 1}
    if is_timed or n_times > 40:
        return {"linewidth": 0.9}
    return {"marker": "o", "markersize": 2.8, "linestyle": "none"}


def _draw(
    ax: "Axes",
    fitted: Fitted,
    curves: dict[str, Float[np.ndarray, " times"]],
    colour: "ColorType",
    observed_colour: "ColorType",
    is_stepped: bool = False,
) -> None:
    """Draw one state's expected curve, its band and the observed curve."""
    time = curves["time"]
    # A chain that moves in steps has a staircase too, and a slope would look biased beside it.
    step = "post" if is_stepped and not fitted.cohort.has_time else None
    if "lower" in curves:
        band = curves["lower"], curves["upper"]
        ax.fill_between(time, *band, step=step, color=colour, alpha=_BAND, linewidth=0)
    drawstyle = "default" if step is None else "steps-post"
    ax.plot(time, curves["expected"], color=colour, linewidth=2, drawstyle=drawstyle)
    look = _observed_look(fitted, len(time), is_stepped)
    ax.plot(time, curves["observed"], color=observed_colour, **look)
    ax.margins(x=0.02)
    style.whole_ticks(ax, time)


def _entries(
    fitted: Fitted,
    groups: Groups,
    level: float | None,
    observed: str,
    colour: "ColorType" = style.MUTED,
    is_stepped: bool = False,
) -> list["Artist"]:
    curves = next(iter(groups.values()))
    look = _observed_look(fitted, len(curves["time"]), is_stepped) | {"drawstyle": "default"}
    entries = [style.key(observed, **look), style.key("model", colour, linewidth=2)]
    if level is not None and "lower" in curves:
        entries.append(style.patch(f"its {100 * level:g}% interval", colour, alpha=_BAND))
    return entries


def _group_entries(groups: Groups, by: str | None, labels: style.Labels) -> list["Artist"]:
    if by is None:
        return []
    by_colour = zip(groups, style.COLOURS, strict=False)
    return [style.patch(f"{style.named(by, labels)} = {value}", c) for value, c in by_colour]
