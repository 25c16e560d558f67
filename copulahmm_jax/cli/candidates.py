"""The candidate models that a plan describes, completed from the file."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

import copulahmm_jax as ch
from copulahmm_jax.cli.options import Chain
from copulahmm_jax.cli.plan import COPULAS, FAMILIES, Margin, Plan
from copulahmm_jax.cli.terminal import Exit, Misuse
from copulahmm_jax.data.closing import DIED
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.lags import source_of
from copulahmm_jax.margins import AbstractMargin
from copulahmm_jax.model.follow_up import unread_deaths
from copulahmm_jax.model.open_gaps import with_open_gaps

MAX_BRANCHES = 20
# A family's location is the first of these that it has.
_LOCATIONS = ("loc", "mean", "rate", "probs", "scale", "concentration1")
# The least and the most by which a move may raise the hidden state's number.
_REACH = {"forward": (0, np.inf), "adjacent": (-1, 1), "next": (0, 1)}


def columns_of(plan: Plan) -> list[str]:
    """Return the columns that the models read, beside those with a role."""
    margins, covariates = plan.margins.values(), plan.covariates
    formulas = [covariates.transition_covariates, covariates.initial_covariates]
    formulas += [formula for margin in margins for formula in margin.formulas.values()]
    return [
        *plan.margins,
        *filter(None, [plan.measures.gate]),
        *plan.chain.endpoint,
        *plan.chain.after_visit,
        *(flag for margin in margins for flag in margin.flags.values()),
        *(source_of(c) for text in formulas if text is not None for c in Design.of(text).columns),
    ]


def candidates(plan: Plan, panel: ch.Panel) -> dict[Hashable, ch.HMM]:
    """Return the models by number of states, or by (structure or copula, number) if several."""
    levels = _gate_levels(plan, panel)
    models: dict[Hashable, ch.HMM] = {}
    for structure, copula in itertools.product(plan.structures or [""], plan.copulas):
        emission = _emission(plan, structure, copula, levels)
        varied = [structure] * (len(plan.structures) > 1) + [copula] * (len(plan.copulas) > 1)
        for n_states in plan.state_counts:
            name = (" ".join(varied), n_states) if varied else n_states
            models[name] = _with_follow_up(plan, emission, n_states, panel)
    return models


def _with_follow_up(
    plan: Plan, emission: ch.AbstractEmission, n_states: int, panel: ch.Panel
) -> ch.HMM:
    """Return the model of the options, with what the table's deaths and open gaps need."""
    chain = plan.chain
    model = _model(plan, chain, emission, n_states)
    is_named = DIED in (*chain.endpoint, *chain.after_visit)
    if not is_named and unread_deaths(model, panel).any():
        if panel.closing and panel.closing.follows_at_once(DIED):
            chain = dataclasses.replace(chain, after_visit=(*chain.after_visit, DIED))
        else:
            chain = dataclasses.replace(chain, endpoint=(*chain.endpoint, DIED))
        model = _model(plan, chain, emission, n_states)
    return with_open_gaps(model, panel)


def _model(plan: Plan, chain: Chain, emission: ch.AbstractEmission, n_states: int) -> ch.HMM:
    covariates = plan.covariates
    entry = ch.Joint({c: _margin(plan, c) for c in chain.at_entry}) if chain.at_entry else None
    ends = {column: ch.Endpoint(column, emission=entry) for column in chain.endpoint}
    ends |= {column: ch.Endpoint(column, after_visit=True) for column in chain.after_visit}
    chain_type = ch.ContinuousTime if chain.continuous_time else ch.Transitions
    allowed = None
    if chain.moves != "any":
        least, most = _REACH[chain.moves]
        rise = np.arange(n_states) - np.arange(n_states)[:, None]
        allowed = np.pad((least <= rise) & (rise <= most), ((0, 0), (0, len(ends))), "maximum")
    return ch.HMM(
        emission,
        n_states,
        initial=ch.Initial(formula=covariates.initial_covariates),
        transitions=chain_type(allowed=allowed, formula=covariates.transition_covariates),
        endpoints=list(ends.values()),
        clock=chain.clock,
    )


def _emission(plan: Plan, structure: str, copula: str, levels: Iterable) -> ch.AbstractEmission:
    margins = {c: _margin(plan, c) for c in plan.margins if c not in plan.gaussian}
    parts: dict[str, ch.AbstractEmission] = {}
    if plan.gaussian:
        first = plan.gaussian[0]
        loc = _regressions(plan, first, plan.margins[first], ["loc"])
        parts[first] = ch.MultivariateNormal(plan.gaussian, structure, plan.measures.bands, **loc)
    if family := COPULAS[copula]:
        dependence = getattr(ch, family)()
        if plan.measures.flip:
            dependence = ch.Rotated(dependence, plan.measures.flip)
        parts[plan.joined[0]] = ch.Joint({c: margins.pop(c) for c in plan.joined}, dependence)
    if margins:
        parts[next(iter(margins))] = ch.Joint(margins)
    # The states are sorted by the first column, so the user's first stays first.
    emission, *others = (parts[column] for column in plan.margins if column in parts)
    if others:
        emission = ch.Product(emission, *others)
    if plan.measures.gate:
        emission = ch.Gated(plan.measures.gate, dict.fromkeys(levels, emission))
    if plan.missingness:
        emission = ch.Product(emission, ch.Missingness(list(plan.margins), *plan.missingness))
    return emission


def _margin(plan: Plan, column: str) -> AbstractMargin:
    written = plan.margins[column]
    family = getattr(ch, FAMILIES[written.family])
    names = [field.name for field in dataclasses.fields(family) if "constraint" in field.metadata]
    arguments = _regressions(plan, column, written, names)
    if column in plan.levels:
        arguments["levels"] = _typed(plan.levels[column])
    margin = family(**arguments)
    if written.rounding:
        margin = ch.Rounded(margin, *written.rounding)
    if written.is_inflated:
        margin = ch.ZeroInflated(margin)
    return ch.Censored(margin, **written.flags) if written.flags else margin


def _regressions(plan: Plan, column: str, margin: Margin, names: list[str]) -> dict[str, Any]:
    """Return a margin's regressions by parameter. `names` are the parameters that it has."""
    location = next(name for name in _LOCATIONS if name in names)
    formulas = {name or location: formula for name, formula in margin.formulas.items()}
    if len(formulas) < len(margin.formulas) or not {*formulas} <= {*names}:
        raise Misuse(
            f"--margin-covariates for {column!r} takes one formula for each of: {', '.join(names)}."
        )
    ties = ch.shared() if plan.covariates.shared_effects else None
    return {name: ch.linear(formula, coefficients=ties) for name, formula in formulas.items()}


def _gate_levels(plan: Plan, panel: ch.Panel) -> list:
    """Return the gate's levels: those of --levels, or else those in the file."""
    if not (gate := plan.measures.gate):
        return []
    if gate in plan.levels:
        return _typed(plan.levels[gate])
    cells = panel.cells(gate, np.flatnonzero(~panel.is_blank(gate)))
    n_levels = len(set(cells.values.tolist()))
    if not 1 <= n_levels <= MAX_BRANCHES:
        raise Exit(
            f"Column {gate!r} has {n_levels:,} different values, but --gate takes 1 to "
            f"{MAX_BRANCHES} levels. Group the values, or choose another column."
        )
    if cells.is_flag.all():
        return np.unique(cells.flags()).astype(int).tolist()
    return list(ch.Categorical().with_levels(panel, gate).levels or ())


def _typed(levels: list[str]) -> list:
    """Return the levels as integers if all are whole numbers, as they would be read from a file."""
    is_whole = all(level.isdecimal() and str(int(level)) == level for level in levels)
    return [*map(int, levels)] if is_whole else levels
