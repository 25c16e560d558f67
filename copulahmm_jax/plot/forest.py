"""The effects of covariates, as a forest plot."""

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from copulahmm_jax.analysis.curves import Observed
from copulahmm_jax.analysis.effects import effects
from copulahmm_jax.analysis.entries import Regressed, regressed_in
from copulahmm_jax.analysis.posterior import Estimated
from copulahmm_jax.analysis.ratios import Per, contrasts_of
from copulahmm_jax.analysis.summaries import model_of
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import TIME
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Method
from copulahmm_jax.margins import Poisson
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.plot import style

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_EFFECTS = 60
# The axis of ratios reaches no further from 1, so that one vast interval does not flatten the rest.
_WIDEST_RATIO = 50
_LINE = 0.24
_LEVEL = re.compile(r"(.*)\[T\.(.*)\]", re.DOTALL)
_LOG, _DOUBLING = re.compile(r"log\((\w+|lag\([^()]+\))\)"), float(np.log(2))
_CUT = re.compile(rf"I\({TIME} >= ([^()]+)\)")


def forest(
    source: Estimated | HMM,
    *,
    per: Per = None,
    method: Method = "auto",
    level: float = 0.95,
    labels: style.Labels = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot every row of `effects` with its interval: ratios on a log axis, and then differences.

    An arrow says that an interval runs on, and a hollow dot that the data do not fix the effect.

    Args:
        source: A fit, a posterior or a complete model, with a formula.
        per: As in `effects`. By default a number's effect is for the power of ten that is nearest
            to its standard deviation, such as 10 years of age, and a logarithm's for a doubling.
        method: As in `Fit.parameters`.
        level: The intervals' confidence.
        labels: What to write in place of a column's name.
        ax: The axes to draw on: one for all ratios, and one for each parameter with differences.
    """
    per = handy_steps(Observed(source, None)) if per is None else per
    table = effects(source, per, method=method, level=level)
    return draw_forest(described(table, model_of(source), per, labels), level, ax)


def handy_steps(observed: Observed) -> dict[str, float]:
    """Return, for each term that is a column of numbers, the power of ten nearest its spread.

    The step of a logarithm is a doubling.
    """
    steps = {}
    for contrast in contrasts_of(observed.model) if observed.panel is not None else ():
        if contrast.term in contrast.source.regression.design.columns:
            steps[contrast.term] = 1.0
    for column in steps:
        if (values := observed.values(column)).dtype != object and values.std() > 0:
            power = np.round(np.log10(values.std()))
            steps[column] = 10.0 ** (power if (values % 1).any() else max(power, 0))
    logs = {c.term: _DOUBLING for c in contrasts_of(observed.model) if _LOG.fullmatch(c.term)}
    return {column: step for column, step in steps.items() if step != 1} | logs


def described(table: "pd.DataFrame", model: HMM, per: Per, labels: style.Labels) -> "pd.DataFrame":
    """Return the table of `effects` with words for each row's `cause`, `target` and `axis`."""
    sources = {source.name: source for source in regressed_in(model)}
    names = dict(zip(model.state_names, style.state_labels(model, labels), strict=True))
    causes, targets, axes = [], [], []
    for row in table.to_dict("records"):
        source = sources[row["parameter"]]
        causes.append(_cause(row["term"], source.regression.design, model, per or {}, labels))
        targets.append(_target(row, source, names, labels))
        subject = " ".join(style.named(word, labels) for word in source.subject)
        axes.append("" if row["kind"].endswith("ratio") else f"{row['kind']} of {subject}")
    return table.assign(cause=causes, target=targets, axis=axes)


def _cause(
    term: str, design: Design, model: HMM, per: Mapping[str, float], labels: style.Labels
) -> str:
    """Return what a term compares, such as "sex: M against F" or "age, per 10"."""
    if (level := _LEVEL.fullmatch(term)) and (levels := dict(design.levels).get(level[1])):
        others = [known for known in levels if f"{level[1]}[T.{known}]" not in (design.names or ())]
        against = f" against {others[0]}" if len(others) == 1 else ""
        column = re.sub(r"^C\((\w+)[,)].*", r"\1", level[1])
        return f"{style.named(column, labels)}: {level[2]}{against}"
    if cut := _CUT.fullmatch(term):
        is_date = model.time_unit == "days" and float(cut[1]) > 3650
        moment = np.datetime64(int(float(cut[1])), "D") if is_date else f"time {cut[1]}"
        return f"from {moment}, against the period before"
    if (log := _LOG.fullmatch(term)) and per.get(term) == _DOUBLING:
        return f"{style.named(log[1], labels)}, per doubling"
    return style.named(term, labels) + (f", per {per[term]:,.10g}" if term in per else "")


def _target(
    row: Mapping[Hashable, Any], source: Regressed, names: Mapping[str, str], labels: style.Labels
) -> str:
    """Return what an effect is on, such as "state 0 → died" or "stay in state 1"."""
    states, outcomes, others = (row[key].split(", ") for key in ("state", "outcome", "against"))

    def named(keys: list[str]) -> str:
        return ", ".join(names.get(key, key) for key in keys)

    subject = " ".join(style.named(word, labels) for word in source.subject)
    against = f", against {named(others)}" * (others not in ([""], ["no"], states))
    if source.is_chain:
        starts = ["any state"] if states == ["all"] else [names.get(s, s) for s in states]
        ends = [names.get(outcome, outcome) for outcome in outcomes]
        if len(starts) == len(ends) > 1:
            moves = ", ".join(f"{a} → {b}" for a, b in zip(starts, ends, strict=True))
        else:
            moves = f"{', '.join(starts)} → {', '.join(ends)}"
        return f"{subject}: " * bool(subject) + moves + against
    if source.keys[0] in ("initial", "membership"):
        verb = "starting in" if source.keys[0] == "initial" else "being in"
        return f"{subject}: " * bool(subject) + f"{verb} {named(outcomes)}{against}"
    subject = subject or source.name
    if source.field == "probs":
        subject += f" = {row['outcome']}, against {row['against']}" * (outcomes != ["yes"])
    elif (columns := getattr(source.parts[-1], "columns", ())) and source.field == "loc":
        subject = ", ".join(style.named(columns[int(o.strip("[]"))], labels) for o in outcomes)
    else:
        is_mean = source.field in ("loc", "mean") or isinstance(source.parts[-1], Poisson)
        subject += f" {source.field}" * (not is_mean) + row["outcome"]
    has_one_state = states in ([""], ["all"]) or source.parts[0].n_states == 1
    return subject + f" in {named(states)}" * (not has_one_state)


def draw_forest(table: "pd.DataFrame", level: float, ax: style.Panels = None) -> "Figure":
    """Draw a table from `described`."""
    if len(table) > MAX_EFFECTS:
        raise ModelError(
            f"A forest plot can show {MAX_EFFECTS} effects, and this model has {len(table)}. Draw "
            "some from the table of effects()."
        )
    groups = [rows for _, rows in table.groupby("axis")]
    heights = [len(rows) + len({*rows["cause"]}) + 0.5 for rows in groups]
    size = 7.4, (_LINE * sum(heights) + 0.55 * len(groups)) / len(groups)
    axes = style.panels(ax, len(groups), size, per_row=1)
    if ax is None:
        axes[0].get_gridspec().set_height_ratios(heights)  # pyright: ignore[reportOptionalMemberAccess]
    for panel, rows in zip(axes, groups, strict=True):
        _draw(panel, rows, level)
    return style.figure_of(axes[0])


def _draw(ax: "Axes", rows: "pd.DataFrame", level: float) -> None:
    """Draw effects that share an axis, under a heading for each cause."""
    is_ratio, has_intervals = rows["axis"].iloc[0] == "", "lower" in rows
    if not has_intervals:
        rows = rows.assign(lower=rows["estimate"], upper=rows["estimate"])
        rows = rows.assign(identified=True, boundary=False)
    texts, records, kinds = [], [], [*{*rows["kind"]}]
    for cause, own in rows.groupby("cause", sort=False):
        texts.append(str(cause))
        for record in own.to_dict("records"):
            records.append((len(texts), record))
            texts.append(record["target"] + f" ({record['kind']})" * (len(kinds) > 1))
    low, high = _limits(rows, is_ratio)
    ax.axvline(float(is_ratio), color="black", linewidth=0.8)
    for y, record in records:
        is_fixed = record["identified"] and not record["boundary"]
        is_clear = has_intervals and not record["lower"] <= float(is_ratio) <= record["upper"]
        colour = style.COLOURS[0] if is_clear or not has_intervals else style.MUTED
        lower, estimate, upper = np.clip(
            [record[k] for k in ("lower", "estimate", "upper")], low, high
        )
        ax.plot([lower, upper], [y, y], color=colour, linewidth=1.4)
        for end, marker, runs_on in (lower, "<", lower == low), (upper, ">", upper == high):
            if runs_on:
                ax.plot(end, y, marker, color=colour, markersize=4, clip_on=False)
        fill = colour if is_fixed else "white"
        ax.plot(estimate, y, "o", color=colour, markerfacecolor=fill, markersize=5, clip_on=False)
    if is_ratio:
        ax.set_xscale("log")
        span = np.log10(high / low)
        ticks = np.outer([0.01, 0.1, 1, 10], (1, 2, 5) if span < 2.2 else (1,)).ravel()
        ticks = ticks if span > 0.7 else [0.3, 0.4, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4]
        ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        ax.minorticks_off()
    ax.set_yticks(range(len(texts)), [style.wrapped(t, 56) for t in texts], **style.VERBATIM)
    headings = {*range(len(texts))} - {y for y, _ in records}
    for y, text in enumerate(ax.get_yticklabels()):
        text.set(fontweight="bold" if y in headings else "normal", fontsize="small")
    ax.set(xlim=(low, high), ylim=(len(texts) - 0.4, -0.6))
    name = rows["axis"].iloc[0] or (kinds[0] if len(kinds) == 1 else "ratio")
    name = name[0].upper() + name[1:] + f", with its {100 * level:g}% interval" * has_intervals
    style.dress(ax, style.wrapped(name, 60), "", grid=False)
    ax.spines["left"].set_visible(False)
    ax.tick_params("y", length=0, pad=8)


def _limits(rows: "pd.DataFrame", is_ratio: bool) -> tuple[float, float]:
    """Return an axis that holds no effect, and the intervals that have ends."""
    ends = (
        rows.loc[rows["identified"] & ~rows["boundary"], ["lower", "upper"]].to_numpy(float).ravel()
    )
    if is_ratio:
        ends = np.log(np.r_[ends.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO), 0.8, 1.25])
    ends = np.append(ends[np.isfinite(ends)], 0)
    limits = np.array([ends.min(), ends.max()]) + 0.08 * (np.ptp(ends) or 1) * np.array([-1, 1])
    low, high = np.exp(limits) if is_ratio else limits
    return low, high
