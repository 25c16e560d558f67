"""Which of a model's covariates advance with time, and their course on a panel's rows."""

import itertools
import re
import warnings
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Int

from copulahmm_jax.chains.course import LEFT_OUT, checked_paces
from copulahmm_jax.chains.matrix import AbstractMatrixTransitions
from copulahmm_jax.data.advancing import Growth
from copulahmm_jax.data.panel import TIME, Panel
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.hmm import HMM, for_each_class, on_template
from copulahmm_jax.parameters.regression import regressions_of

# Without data, only its name can suggest that a covariate should not be held.
_NAME_OF_A_TIME = re.compile(r"(^|[^a-z])(age|t|time|(year|month|week|day)s?)($|[^a-z])")
# Where a gap is read to learn a design. Its very end belongs to the next gap.
_SHARES = np.array([0, 0.5, 1 - 1e-6])


@on_template
def paces_of(model: HMM, time_column: str | None = None) -> dict[str, float]:
    """Return how much each advancing covariate grows, in data with this column of times.

    The time itself advances unless the model holds it, with a pace of 0 or with `advancing={}`.
    """
    chain, paces = model.transitions, {}
    if chain.paces and chain.is_timed and time_column is not None:
        named = (name for name in model.covariates if folded(name) == folded(time_column))
        paces = {name: 1.0 for name in named if not model.why_held(name)}
    paces |= chain.advancing or {}
    paces = {name: pace for name, pace in paces.items() if pace and name in model.covariates}
    return paces | {TIME: 1.0} if chain.cuts else paces


@on_template
def on_chain(model: HMM, time_column: str | None = None) -> dict[str, float]:
    """Return the `paces_of` the covariates that the chain reads."""
    read = {name for r in regressions_of(model.transitions) for name in r.design.columns}
    paces = paces_of(model, time_column) if read else {}
    return {name: pace for name, pace in paces.items() if name in read}


@on_template
def within_gaps(model: HMM, time_column: str | None) -> dict[str, float]:
    """Return the paces of the covariates that change the chain's rates between two rows."""
    return on_chain(model, time_column) if model.transitions.is_timed else {}


@on_template
def in_time(model: HMM, time_column: str | None) -> dict[str, float]:
    """Return the `paces_of` a model in continuous time, and none of a chain in steps."""
    return paces_of(model, time_column) if model.transitions.is_timed else {}


@on_template
def describe_paces(model: HMM) -> list[str]:
    """Return a sentence on any covariates that advance, on ages that do not, and on cuts."""
    chain, lines = model.transitions, []
    if paces := {name: pace for name, pace in paces_of(model).items() if name != TIME}:
        unit = "unit of time" if chain.is_timed else "unit of the clock" if model.clock else "step"
        listed = ", ".join(f"{name} by {pace:.6g}" for name, pace in paces.items())
        lines.append(f"Advancing in each {unit}: {listed}")
    if held := [
        n for n in model.covariates if n not in paces and _NAME_OF_A_TIME.search(n.lower())
    ]:
        lines.append(f"Held at each row's value, in forecasts too: {', '.join(held)}")
    if chain.cuts:
        lines.append(f"All rates change at the times {', '.join(f'{c:g}' for c in chain.cuts)}")
    return lines


@for_each_class
def with_paces(model: HMM, paces: Mapping[str, float]) -> HMM:
    """Return the model in which these covariates advance, and all others are held."""
    stated = checked_paces({name: pace for name, pace in paces.items() if name != TIME})
    return model.replace(transitions=model.transitions.replace(paces=stated))


@for_each_class
def reopened(model: HMM) -> HMM:
    """Return a model from an earlier release with `advancing` left out, for a fit to settle."""
    chain = model.transitions
    if (
        chain.paces is None
        and isinstance(chain, AbstractMatrixTransitions)
        and regressions_of(chain)
    ):
        return model.replace(transitions=chain.replace(paces=LEFT_OUT))
    return model


def learn_paces(model: HMM, panel: Panel) -> HMM:
    """Return the model that says which covariates advance, to be fitted to this panel.

    If it left that out, they are those that follow the time. Otherwise its paces are checked.
    """
    whole = reopened(model)
    model = whole.template
    chain, paces = model.transitions, paces_of(model, panel.time_column)
    if not isinstance(chain, AbstractMatrixTransitions):
        return whole
    if chain.advancing is not None:
        _check_paces(model, panel)
        return with_paces(whole, chain.advancing | paces)
    paces = followers(model, panel) | paces
    for name in _numeric_covariates(model, panel) if chain.is_timed or model.clock else ():
        if name not in paces and (pace := _growth(panel, name, panel.time).rough_pace()):
            warnings.warn(
                f"{name!r} grows with time, but not in step with it, so it is held between rows "
                f"and in forecasts. Write advancing={{{name!r}: {pace}}} in the chain to let it "
                "advance, or advancing={} to hold it.",
                stacklevel=4,
            )
    return with_paces(whole, paces) if paces or regressions_of(chain) else whole


def _check_paces(model: HMM, panel: Panel) -> None:
    """Raise if the panel's rows show that a covariate does not grow as the model says."""
    found = followers(model, panel) if paces_of(model).keys() - {TIME} else {}
    for name in paces_of(model).keys() & _numeric_covariates(model, panel):
        stated, growth = paces_of(model)[name], _growth(panel, name, panel.time, panel.goes_on)
        if name in found and not 0.8 < found[name] / stated < 1.25:
            raise DataError(
                f"advancing lets {name!r} grow by {stated:g}, but in these data it grows by "
                f"{found[name]:.6g}. Write advancing={{{name!r}: {found[name]:.6g}}}."
            )
        if not growth.amount.any() and (abs(stated) * growth.elapsed > 1).sum() > 1:
            raise DataError(
                f"advancing lets {name!r} grow, but it is the same on all of a subject's rows, so "
                "it would fall back at each. Add to it its growth since the subject's first row."
            )


def followers(model: HMM, panel: Panel) -> dict[str, float]:
    """Return the pace of each covariate that follows the time within the panel's subjects.

    In a chain of steps it is by the `clock`, or without one the mean growth in a step.
    """
    paces, is_timed = {}, model.transitions.is_timed
    if not (names := [*_numeric_covariates(model, panel)]):
        return paces
    lengths = [np.nan_to_num(panel.numbers(column)) for column in model.clock]
    steps = np.sum(lengths, 0) if lengths else np.ones(panel.n_rows)
    times = [panel.time] * (panel.time_column is not None) + [steps.cumsum()] * (not is_timed)
    for name in names:
        # A last row, such as a death, often just repeats the values of the visit before.
        growths = (_growth(panel, name, t, rows) for t in times for rows in (True, panel.goes_on))
        if not (pace := next(filter(None, map(Growth.pace, growths)), None)):
            continue
        if not is_timed:
            growth = np.diff(panel.numbers(name), prepend=np.nan)
            is_step = np.roll(panel.goes_on, 1) & ~np.isnan(growth) & ~panel.is_closing
            mean = growth[is_step].sum() / max(steps[is_step].sum(), 1e-300)
            # A clock in the panel's own unit of time differs from it by the first and last stays.
            pace = pace if model.clock and abs(mean / pace - 1) < 0.2 else float(f"{mean:.4g}")
        paces[name] = pace
    return paces


def _growth(panel: Panel, name: str, time: np.ndarray, rows: np.ndarray | bool = True) -> Growth:
    return Growth.of(np.where(rows, panel.numbers(name), np.nan), time, panel.subject)


def _numeric_covariates(model: HMM, panel: Panel) -> Iterable[str]:
    """Yield the covariates that hold plain numbers, and that no emission scores."""
    for name in model.covariates:
        if name not in model.measured_columns and not model.why_held(name):
            try:
                panel.numbers(name)
            except DataError:
                continue
            yield name


def for_looking_ahead(model: HMM, panel: Panel | None, stacklevel: int) -> HMM:
    """Return the model with its paces, and warn if it may be holding an age without saying so.

    An earlier release fitted its models without a look at which covariates follow the time. For
    such a model, those that do so in the panel advance.
    """
    whole, model = model, model.template
    chain = model.transitions
    if reopened(model).transitions.paces != LEFT_OUT:
        return whole
    paces, is_old = (
        paces_of(model, None if panel is None else panel.time_column),
        chain.paces is None,
    )
    found = {} if panel is None else followers(model, panel)
    found = {name: pace for name, pace in found.items() if name not in paces}
    is_unsure = is_old and (panel is None or not panel.goes_on.any())
    names = (name for name in model.covariates if name not in paces and not model.why_held(name))
    held = found or {name: 1 for name in names if is_unsure or _NAME_OF_A_TIME.search(name.lower())}
    if is_old and found:
        paces |= found
        problem = f"{[*found]} follow the time in these data, so they advance here. Write"
    else:
        problem = f"{[*held]} are held still. If they grow with time, write their paces, as in"
    if held:
        stated = {name: pace for name, pace in (paces | held).items() if name != TIME}
        warnings.warn(
            f"The model does not say which covariates advance. {problem} advancing={stated} in the "
            "chain, or fit the model. advancing={} holds them all.",
            stacklevel=stacklevel + 1,
        )
    return with_paces(whole, paces)


def moments_read(
    panel: Panel,
    rows: Int[np.ndarray, " read"],
    paces: Mapping[str, float],
) -> tuple[Panel, Int[np.ndarray, " moments"]]:
    """Return a panel and its rows that stand for the gaps after `rows`, for a design to learn."""
    if not (paces and len(rows)):
        return panel, rows
    gaps = (np.diff(panel.time, append=0) * panel.goes_on)[rows]
    times = panel.time[rows, None] + np.outer(gaps, _SHARES)
    moments = panel.repeating(rows.repeat(len(_SHARES)), times.ravel(), None, paces)
    return moments, np.arange(moments.n_rows)


def check_periods(model: HMM, panel: Panel) -> None:
    """Raise if the rates of some period between cuts are to be estimated without any follow-up."""
    cuts, designs = model.transitions.cuts, regressions_of(model.transitions)
    if not cuts or model.is_complete or designs[0].design.is_learned:
        return
    bounds, begins, ends = (
        [-np.inf, *cuts, np.inf],
        panel.time[panel.starts],
        panel.time[panel.lasts],
    )
    for place, (low, high) in enumerate(itertools.pairwise(bounds)):
        if not (np.minimum(ends, high) > np.maximum(begins, low)).any():
            side, cut = ("after", low) if place else ("before", high)
            raise DataError(
                f"Nobody is followed in the period {side} the cut at {cut:g}, so its rates cannot "
                f"be estimated. The times run from {begins.min():g} to {ends.max():g}. Remove it."
            )
