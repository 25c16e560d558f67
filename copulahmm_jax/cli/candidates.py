"""The candidate models that a plan describes, completed from the file."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool

import copulahmm_jax as ch
from copulahmm_jax.cli.options import Chain
from copulahmm_jax.cli.plan import COPULAS, DISCRETE, FAMILIES, REACH, Margin, Plan
from copulahmm_jax.cli.terminal import Exit, Misuse
from copulahmm_jax.data.closing import DIED
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.formula import parse
from copulahmm_jax.data.lags import source_of
from copulahmm_jax.data.panel import TIME
from copulahmm_jax.margins import AbstractMargin
from copulahmm_jax.model.follow_up import unread_deaths
from copulahmm_jax.model.open_gaps import with_open_gaps
from copulahmm_jax.parameters.moves import named_moves

Allowed = Bool[np.ndarray, "hidden states"] | None
Emission = ch.AbstractEmission | None
MAX_BRANCHES = 20
# A family's location is the first of these that it has.
_LOCATIONS = ("loc", "mean", "rate", "probs", "scale", "concentration1")


def columns_of(plan: Plan) -> list[str]:
    """Return the columns that the models read, beside those with a role."""
    margins = plan.margins.values()
    read = [column for text in _formulas(plan) for column in Design.of(text).columns]
    return [
        *plan.margins,
        *filter(None, [plan.measures.gate]),
        *plan.chain.endpoint,
        *plan.chain.after_visit,
        *(flag for margin in margins for flag in margin.flags.values()),
        *(source_of(column) for column in read if column != TIME),
    ]


def _formulas(plan: Plan) -> list[str]:
    formulas = [*_texts(plan.move_formulas), *_texts(plan.covariates.initial_covariates)]
    formulas += _texts(plan.subjects.class_covariates)
    return formulas + [
        text for margin in plan.margins.values() for text in margin.formulas.values()
    ]


def _texts(formulas: str | dict[str, str] | None) -> list[str]:
    return [formulas] if isinstance(formulas, str) else [*(formulas or {}).values()]


def candidates(plan: Plan, panel: ch.Panel) -> dict[Hashable, ch.HMM]:
    """Return the models by number of states, or by (what else varies, number) if anything does."""
    has_random = any(parse(text).random for text in _formulas(plan))
    if plan.subjects.random_by_state and not has_random:
        raise Misuse("--random-by-state needs a formula with a random term, such as (1 | id).")
    if has_random and (plan.class_counts != [1] or not plan.roles.id):
        raise Misuse("A random term such as (1 | id) needs --id, and takes no --classes.")
    levels = _gate_levels(plan, panel)
    models: dict[Hashable, ch.HMM] = {}
    for structure, copula in itertools.product(plan.structures or [""], plan.copulas):
        emission = _emission(plan, structure, copula, levels)
        varied = [structure] * (len(plan.structures) > 1) + [copula] * (len(plan.copulas) > 1)
        plain = {size: _with_follow_up(plan, emission, size, panel) for size in plan.state_counts}
        for n_classes, (n_states, model) in itertools.product(plan.class_counts, plain.items()):
            words = varied + [f"{n_classes}-class"] * (len(plan.class_counts) > 1)
            if n_classes > 1:
                formula = plan.subjects.class_covariates
                model = ch.LatentClasses(model, n_classes, plan.varying, formula)
            models[(" ".join(words), n_states) if words else n_states] = model
    return models


def _with_follow_up(plan: Plan, emission: Emission, n_states: int, panel: ch.Panel) -> ch.HMM:
    """Return the model of the options, with what the table's deaths and open gaps need."""
    chain = plan.chain
    # The formulas and moves may name the endpoint, so the model that asks for it has none.
    plain = dataclasses.replace(plan, moves="any", move_formulas=None)
    is_named = DIED in (*chain.endpoint, *chain.after_visit)
    if not is_named and unread_deaths(_model(plain, chain, emission, n_states), panel).any():
        if panel.closing and panel.closing.follows_at_once(DIED):
            chain = dataclasses.replace(chain, after_visit=(*chain.after_visit, DIED))
        else:
            chain = dataclasses.replace(chain, endpoint=(*chain.endpoint, DIED))
    return with_open_gaps(_model(plan, chain, emission, n_states), panel)


def _model(plan: Plan, chain: Chain, emission: Emission, n_states: int) -> ch.HMM:
    covariates = plan.covariates
    entry = ch.Joint({c: _margin(plan, c) for c in chain.at_entry}) if chain.at_entry else None
    ends = {column: ch.Endpoint(column, emission=entry) for column in chain.endpoint}
    ends |= {column: ch.Endpoint(column, after_visit=True) for column in chain.after_visit}
    return ch.HMM(
        emission,
        n_states,
        initial=ch.Initial(formula=covariates.initial_covariates),
        transitions=_transitions(plan, _allowed(plan.moves, n_states, [*ends])),
        endpoints=list(ends.values()),
        clock=chain.clock,
    )


def _allowed(moves: str | list[str], n_states: int, endpoints: list[str]) -> Allowed:
    if moves == "any":
        return None
    if isinstance(moves, str):
        least, most = REACH[moves]
        rise = np.arange(n_states) - np.arange(n_states)[:, None]
        return np.pad((least <= rise) & (rise <= most), ((0, 0), (0, len(endpoints))), "maximum")
    names = [*map(str, range(n_states)), *endpoints]
    allowed = np.any([named_moves(move, names) for move in moves], 0)[:n_states]
    if unreached := [name for name in endpoints if not allowed[:, names.index(name)].any()]:
        raise Exit(f"No move leads to {unreached[0]!r}. Add one to --moves: *->{unreached[0]}.")
    return allowed | np.eye(*allowed.shape, dtype=bool)


def _transitions(plan: Plan, allowed: Allowed) -> ch.AbstractTransitions:
    if plan.dwell:
        dwell = getattr(ch, FAMILIES[plan.dwell])()
        return ch.SemiMarkov(dwell if plan.dwell in DISCRETE else ch.Rounded(dwell), None, allowed)
    matrix = None if plan.move_formulas is None else _linear(plan, plan.move_formulas)
    if plan.chain.continuous_time:
        return ch.ContinuousTime(matrix, allowed, cuts=plan.cuts, phases=plan.phases)
    return ch.Transitions(matrix, allowed)


def _emission(plan: Plan, structure: str, copula: str, levels: Iterable) -> Emission:
    if not plan.margins:
        return None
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
    arguments = _regressions(plan, column, written, [n for n in names if n != "cutpoints"])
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
    return {name: _linear(plan, formula, ties) for name, formula in formulas.items()}


def _linear(plan: Plan, formulas: str | dict[str, str], coefficients: object = None) -> Any:
    """Return a regression whose random effect, if it has one, is by default one for all states."""
    has_random = any(parse(text).random for text in _texts(formulas))
    random = ch.shared() if has_random and not plan.subjects.random_by_state else None
    return ch.linear(formulas, coefficients=coefficients, random=random)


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
