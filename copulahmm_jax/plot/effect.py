"""The effect of one covariate on each parameter that reads it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.curves import FEW_VALUES, Observed, effect_curve
from copulahmm_jax.analysis.entries import HAZARD_RATIO, ODDS_RATIO, Regressed, regressed_in
from copulahmm_jax.analysis.posterior import Posterior
from copulahmm_jax.engine.prepared import Data
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Fitted, Source

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

_BAND = 0.22
_RUG_TICKS = 300
# An axis reaches so many times the curves' own span beyond them, and cuts off a wider band.
_REACH = 2


def effect(
    source: "Source | Posterior",
    covariate: str,
    values: ArrayLike | None = None,
    *,
    at: Mapping[str, ArrayLike] | None = None,
    parameter: str | None = None,
    data: Data | None = None,
    method: Method = "auto",
    level: float | None = 0.95,
    labels: style.Labels = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot each parameter that reads `covariate` against it, with a pointwise band.

    Each move of the chain has a panel, and so has each other parameter, with a curve for each
    state. Ticks along the axis show where the data lie. The arguments are those of `effect_curve`,
    and `level=None` leaves out the band.
    """
    if isinstance(source, Fitted):
        source, data, method = source.fit or source.model, source.data, source.method
    if isinstance(source, Fit) and (level is None or source.data is None):
        source, data = source.model, source.data if data is None else data
    options = {"at": at, "parameter": parameter, "data": data, "method": method}
    table = effect_curve(source, covariate, values, **options, level=level or 0.95)
    observed = Observed(source, data)
    model, sources = observed.model, {s.name: s for s in regressed_in(observed.model)}
    keys = table["state"].where([sources[name].is_chain for name in table["parameter"]], "")
    groups = [rows for _, rows in table.groupby(["parameter", keys, "outcome"], sort=False)]
    if len(groups) > style.MAX_PANELS:
        raise ModelError(
            f"{covariate!r} needs {len(groups)} panels, and a figure holds {style.MAX_PANELS}. "
            f"Choose a parameter among {list(table['parameter'].unique())}, or draw the table of "
            "effect_curve()."
        )
    seen = np.zeros(0) if observed.panel is None else observed.values(covariate)
    are_levels = seen.dtype == object or table["value"].dtype.kind not in "iuf"
    colours = dict(zip(model.state_names, style.state_colours(model), strict=True))
    names = dict(zip(model.state_names, style.state_labels(model, labels), strict=True))
    phases = model.state_map
    shown = zip(phases.names(model.state_names), phases.names([*names.values()]), strict=True)
    for (phase, label), state in zip(shown, phases.emission_states, strict=True):
        colours[phase], names[phase] = colours[model.state_names[state]], label
    axes, states = style.grid(ax, len(groups), (3.2, 2.5), per_row=3), {}
    for panel, rows in zip(axes, groups, strict=True):
        entry, outcome = sources[rows["parameter"].iloc[0]], rows["outcome"].iloc[0]
        curves = [*rows.groupby("state", sort=False)]
        for place, (state, curve) in enumerate(curves):
            colour = colours.get(str(state) or outcome, style.COLOURS[0])
            _draw(panel, curve, colour, are_levels, (place + 0.5) / len(curves) - 0.5)
            states |= {state: colour} if len(curves) > 1 else {}
        if not are_levels:
            _draw_rug(panel, seen, rows["value"].to_numpy(float))
        _limit(panel, rows, entry.kind == HAZARD_RATIO)
        title, y_label = _words(entry, str(curves[0][0]), outcome, names, labels)
        style.title(panel, style.wrapped(title, 34))
        style.dress(panel, style.named(covariate, labels), y_label)
    entries = [style.key(names[state], colour, linewidth=2) for state, colour in states.items()]
    if level is not None and "lower" in table:
        entries.append(style.patch(f"{100 * level:g}% interval", style.MUTED, alpha=_BAND))
    for name, value in table.attrs["at"].items():
        shown = f"{value:.5g}" if isinstance(value, float) else value
        entries.append(style.key(f"at {style.named(name, labels)} = {shown}", linestyle="none"))
    if entries:
        style.legend(axes, entries, ax is None)
    return style.figure_of(axes[0])


def _draw(
    ax: "Axes", curve: "pd.DataFrame", colour: "ColorType", are_levels: bool, offset: float
) -> None:
    """Draw one entry as a line in its band or, at a few values, as dots on their intervals."""
    curve = curve if are_levels else curve.sort_values("value")
    band = [curve[end].to_numpy(float) for end in ("lower", "upper") if end in curve]
    # An infinite limit is drawn off the panel.
    far = 1e3 * np.abs(curve["estimate"].to_numpy(float)).max()
    band = [np.nan_to_num(end, posinf=far, neginf=-far) for end in band]
    if not are_levels and len(curve) > FEW_VALUES:
        if band:
            ax.fill_between(
                curve["value"], band[0], band[1], color=colour, alpha=_BAND, linewidth=0
            )
        ax.plot(curve["value"], curve["estimate"], color=colour, linewidth=2)
        ax.margins(x=0.02)
        return
    ticks = np.arange(len(curve), dtype=float) if are_levels else curve["value"].to_numpy(float)
    x = ticks + 0.3 * offset * np.diff(ticks).min(initial=np.ptp(ticks) or 1)
    if band:
        ax.vlines(x, band[0], band[1], color=colour, alpha=2 * _BAND, linewidth=5)
    ax.plot(x, curve["estimate"], "o", color=colour)
    texts = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in curve["value"]]
    ax.set_xticks(ticks, texts, **style.VERBATIM)
    ax.margins(x=0.25)


def _draw_rug(ax: "Axes", seen: np.ndarray, grid: np.ndarray) -> None:
    """Mark an even sample of the sorted values that lie within the grid."""
    seen = np.sort(seen[(seen >= grid.min()) & (seen <= grid.max())])
    if len(seen) and len(np.unique(grid)) > FEW_VALUES:
        ticks = seen[np.linspace(0, len(seen) - 1, _RUG_TICKS).astype(int)]
        look: style.Keywords = {"color": style.MUTED, "linewidth": 0.5, "alpha": 0.6}
        ax.vlines(np.unique(ticks), 0, 0.03, transform=ax.get_xaxis_transform(), **look)


def _limit(ax: "Axes", rows: "pd.DataFrame", is_rate: bool) -> None:
    """Set the y axis, so that the curves stay readable where a band grows vast."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    ends = rows[["estimate", "lower", "upper"] if "lower" in rows else ["estimate"] * 3]
    estimate, lower, upper = ends.to_numpy(float).T
    if is_log := is_rate and estimate.min() > 0:
        with np.errstate(divide="ignore"):
            estimate, lower, upper = np.log([estimate, lower, upper])
    widths = np.extract(np.isfinite(upper - lower), upper - lower)
    reach = _REACH * max(np.ptp(estimate), np.median(widths) if len(widths) else 1)
    low, high = max(lower.min(), estimate.min() - reach), min(upper.max(), estimate.max() + reach)
    if not low < high:
        return
    limits = np.array([low, high]) + np.array([-0.07, 0.05]) * (high - low)
    if is_log and high - low > np.log(5):
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high - low < np.log(300) else (1,)))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    ax.set_ylim(*(np.exp(limits) if is_log else limits))


def _words(
    entry: Regressed,
    state: str,
    outcome: str,
    names: Mapping[str, str],
    labels: style.Labels,
) -> tuple[str, str]:
    """Return a panel's title, and what its y axis shows."""
    where = "" if entry.in_class is None else f", class {entry.in_class}"
    if entry.is_chain:
        unit = "Rate per unit of time" if entry.kind == HAZARD_RATIO else "Probability at a step"
        return f"{names[state]} → {names[outcome]}{where}", unit
    if entry.is_membership:
        return f"Being in {outcome}", "Probability"
    if entry.keys[0] == "initial" and outcome in names:
        return f"Starting in {names[outcome]}{where}", "Probability"
    subject = " ".join(style.named(word, labels) for word in entry.subject) or entry.name
    if entry.kind == ODDS_RATIO:
        return subject + f" = {outcome}" * (outcome != "yes"), "Probability"
    return subject, entry.field + outcome
