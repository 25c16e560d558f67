"""The report's estimates: `fit.parameters()` with a column for each state, sojourns and ratios."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from copulahmm_jax.analysis.ratios import contrasts_of, move_ratios
from copulahmm_jax.analysis.summaries import sojourn
from copulahmm_jax.analysis.uncertainty import point_estimates
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.margins.base import AbstractMargin
from copulahmm_jax.model.classes import CLASS, PARTS, LatentClasses
from copulahmm_jax.model.covariates import at_baseline_words
from copulahmm_jax.model.follow_up import gap_note
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.part import reported
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.parameters.splines import spline_terms
from copulahmm_jax.parameters.ties import tied_places
from copulahmm_jax.reports.blocks import (
    MAX_ROWS,
    Block,
    Cell,
    Record,
    Table,
    Text,
    interval_cell,
    number,
    state_cells,
    table,
)
from copulahmm_jax.reports.naming import Place, places

if TYPE_CHECKING:
    import pandas as pd

_SOURCES = {
    "delta": "the observed information",
    "robust": "the robust (sandwich) covariance",
    "bootstrap": "a bootstrap",
    "profile": "the profile likelihood",
}


class _Parameter(NamedTuple):
    """An attribute of the model, or the baseline or one coefficient of a regression."""

    place: Place
    role: str
    """What follows the attribute's path in its name."""
    values: np.ndarray
    cells: dict[tuple[str, ...], Cell]
    """The cells of the estimated entries, by index."""

    @property
    def term(self) -> str | None:
        return self.role[len(".coefficients['") : -2] if ".coefficients" in self.role else None


def estimates(fit: Fit, intervals: Method | None, labels: Mapping[str, str]) -> Iterator[Block]:
    """Yield the section of estimates, with intervals by this method of `fit.parameters`."""
    estimated, source = _estimated(fit, intervals)
    yield source
    model = fit.model
    if note := gap_note(model, fit.own_data().source.panel):
        yield Text(note)
    if isinstance(model, LatentClasses):
        yield from _class_tables(model, estimated, labels)
    else:
        yield from _tables(model, estimated, labels)
    yield from _chain_summaries(fit, intervals if "std_error" in estimated else None, labels)
    if "std_error" in estimated:
        columns = ["estimate", "std_error", "lower", "upper"]
        rows = [
            [row["name"], *(number(row[c], 5) for c in columns), row["method"], _remark(row)]
            for row in estimated.to_dict("records")
        ]
        header = ["Name", "Estimate", "Standard error", "Lower", "Upper", "Method", ""]
        yield table("Every parameter, with its standard error", header, rows, is_folded=True)


def _tables(
    model: HMM,
    estimated: "pd.DataFrame",
    labels: Mapping[str, str],
    parts: tuple[str, ...] = (*PARTS, "endpoints"),
) -> Iterator[Block]:
    """Yield the tables of these parts of a plain model."""
    # A spline's coefficients mean nothing alone, so its curve is among the figures.
    curved, states = spline_terms(model), state_cells(model, labels)
    parameters = [p for p in _parameters(model, estimated, labels, parts) if p.term not in curved]
    yield from _chain_tables(model, parameters, states)
    yield from _emission_tables(model, parameters, states, labels)


def _class_tables(
    model: LatentClasses, estimated: "pd.DataFrame", labels: Mapping[str, str]
) -> Iterator[Block]:
    """Yield the classes' probabilities, the tables of each class, and those of the common parts."""
    rows = []
    for parameter in _parameters(model, estimated, labels, ("membership",)):
        baseline = f", {at_baseline_words(model.membership)}" * bool(parameter.role)
        term = parameter.term
        label = f"Effect of {term} on the log odds" if term else f"Probability{baseline}"
        if term not in spline_terms(model):
            rows.append([label, *_row(parameter, (), model.n_classes)])
    yield table("The classes", ["", *(f"{CLASS} {n}" for n in range(model.n_classes))], rows)
    for place, one in enumerate(model.classes):
        varying = "|".join(model.varying)
        names = estimated["name"].str.replace(rf"^({varying})\[{place}\]", r"\1", regex=True)
        for block in _tables(one, estimated.assign(name=names), labels, model.varying):
            yield replace(
                cast(Table, block), caption=f"Class {place}: {cast(Table, block).caption}"
            )
    common = tuple(name for name in (*PARTS, "endpoints") if name not in model.varying)
    yield from _tables(model.template, estimated, labels, common)


def _estimated(fit: Fit, intervals: Method | None) -> tuple["pd.DataFrame", Text]:
    """Return the table of parameters, and a text on where its intervals come from."""
    source = Text("These are the estimates alone, without intervals.")
    if intervals is not None:
        try:
            estimated = fit.parameters(intervals)
        except ModelError as error:
            source = Text(str(error), is_warning=True)
        else:
            used = [words for name, words in _SOURCES.items() if name in {*estimated["method"]}]
            words = f"Under each estimate is its 95% interval, from {' or '.join(used)}."
            if intervals == "auto" and {"robust", "bootstrap"} & {*estimated["method"]}:
                words += " The model's own curvature could not be trusted for these data."
            if any(estimated["boundary"]):
                words += " † marks an estimate on the boundary of its range."
            if not all(estimated["identified"]):
                words += " Where a parameter is not identified, other values fit as well."
            return estimated, Text(words, is_warning=not all(estimated["identified"]))
    return point_estimates(fit), source


def _remark(row: Record) -> str:
    return "not identified" if not row["identified"] else "boundary" if row["boundary"] else ""


def _parameters(
    model: HMM, estimated: "pd.DataFrame", labels: Mapping[str, str], parts: tuple[str, ...]
) -> list[_Parameter]:
    """Group the table's rows by the parameter of these `parts` that they are entries of."""
    cells: dict[str, dict[tuple[str, ...], Cell]] = defaultdict(dict)
    for row in estimated.to_dict("records"):
        found = re.fullmatch(r"(.*)\[([\d:, ]+)\]", row["name"], re.DOTALL)
        name, index = (found[1], found[2].split(", ")) if found else (row["name"], [])
        cells[name][tuple(index)] = interval_cell(row)
    known, parameters = places(model, labels), []
    for name, (values, layout) in reported(model).items():
        if not name.startswith(parts):
            continue
        for group in tied_places(layout) if layout.tie_numbers is not None else ():
            keys = [tuple(map(str, place)) for place in group]
            if keys[0] in cells[name]:  # The table has a row for the first alone.
                cells[name] |= dict.fromkeys(keys, cells[name][keys[0]])
        path = name if name in known else next(p for p in known if name.startswith(f"{p}."))
        place, role = known[path], name.removeprefix(path)
        parameters.append(_Parameter(place, role, np.asarray(values), cells[name]))
    return parameters


def _cell(parameter: _Parameter, index: tuple[int | str, ...]) -> Cell:
    """Return the cell of an entry: its estimate, that of its tie, or else its fixed value."""
    entry = tuple(map(str, index))
    ties = ((*entry[:axis], ":", *entry[axis + 1 :]) for axis in range(len(entry)))
    for key in (entry, *ties, (":",) * len(entry)):
        if key in parameter.cells:
            return parameter.cells[key]
    value = parameter.values[tuple(0 if i == ":" else int(i) for i in entry)]
    return Cell("·") if value == 0 else Cell(number(value, 4), "fixed")


def _chain_tables(model: HMM, parameters: list[_Parameter], states: list[Cell]) -> Iterator[Block]:
    """Yield the tables of the initial distribution and of the transitions."""
    hidden, is_timed = model.n_states, model.transitions.is_timed
    for parameter in parameters:
        place, values, term = parameter.place, parameter.values, parameter.term
        if place.columns or place.endpoint is not None:
            continue
        is_initial = place.part is model.stored_initial
        if isinstance(place.part, AbstractMargin):  # The lengths of a semi-Markov chain's stays.
            indices = dict.fromkeys(index[1:] for index in parameter.cells)
            rows = [[place.label(i, {}), *_row(parameter, i, hidden)] for i in indices]
            if rows:
                caption = f"Rows of a stay after its first: {type(place.part).__name__}"
                yield table(caption, ["", *states[:hidden]], rows)
            continue
        if not (model.stored_initial if is_initial else model.transitions).has_state_axes:
            rows = [[place.label(index, {}), cell] for index, cell in parameter.cells.items()]
            if rows:
                yield table(f"{type(place.part).__name__}{parameter.role}", [], rows)
            continue
        if term is not None and not is_initial:
            continue  # These are shown as ratios.
        if term is not None:
            caption = f"Effect of {term} on the log odds of the first state"
        else:
            moves = "Transition rates" if is_timed else "Transition probabilities"
            moves = "Probabilities of the next state" if model.transitions.counts_ages else moves
            caption = "Probabilities of the first state" if is_initial else moves
            caption += f", {at_baseline_words(place.part)}" * bool(parameter.role)
        if values.ndim == 1:
            yield table(caption, ["", *states[:hidden]], [["", *_row(parameter, (), hidden)]])
        else:
            names, n_left = states, hidden
            if len(values) > len(states):
                phases = model.state_map.names([state.text for state in states])
                pairs = zip(model.state_map.emission_states, phases, strict=True)
                names = [states[state]._replace(text=text) for state, text in pairs]
                n_left = model.state_map.n_hidden
            rows = [
                [names[i], *(_cell(parameter, (i, j)) for j in range(len(names)))]
                for i in range(n_left)
            ]
            note = "A dot is a move that the model rules out."
            is_ruled_out = ((values == 0) & ~np.eye(len(values), dtype=bool))[:n_left].any()
            yield table(caption, ["From ↓ to →", *names], rows, note * bool(is_ruled_out))


def _emission_tables(
    model: HMM, parameters: list[_Parameter], states: list[Cell], labels: Mapping[str, str]
) -> Iterator[Block]:
    """Yield a table of what the hidden states emit, and one for each endpoint that emits."""
    tables: dict[str | None, list[list[str | Cell]]] = defaultdict(list)
    for parameter in parameters:
        place, term = parameter.place, parameter.term
        if not place.columns:
            continue
        baseline = f", {at_baseline_words(place.part)}" * bool(parameter.role)
        suffix = f": effect of {term}" if term else baseline
        for index in dict.fromkeys(index[1:] for index in parameter.cells):
            rows = tables[place.endpoint]
            # Rows past the limit are only counted.
            cells = _row(parameter, index, len(parameter.values)) if len(rows) < MAX_ROWS else []
            rows.append([place.label(index, labels) + suffix, *cells])
    fields = {parameter.place.field for parameter in parameters if parameter.place.columns}
    notes = [
        "A row of t_factor holds minus the coefficients of a column on those before it, and "
        "d_factor the residual variances." * ("t_factor" in fields),
        "An effect is a shift on the parameter's unconstrained scale: log for a positive one, "
        "log odds for a probability." * any(p.term and p.place.columns for p in parameters),
    ]
    for endpoint, rows in tables.items():
        if endpoint is None:
            header = ["", *states[: model.n_states]]
            yield table("What each state emits", header, rows, " ".join(filter(None, notes)))
        else:
            yield table(f"What is recorded on entering {labels.get(endpoint, endpoint)}", [], rows)


def _row(parameter: _Parameter, index: tuple[str, ...], n_states: int) -> list[Cell]:
    """Return an entry's cell in each state, or one wide cell if the states share it."""
    if (shared := parameter.cells.get((":", *index))) is not None:
        return [shared._replace(span=n_states)]
    return [_cell(parameter, (state, *index)) for state in range(n_states)]


def _chain_summaries(fit: Fit, method: Method | None, labels: Mapping[str, str]) -> Iterator[Block]:
    """Yield the mean sojourns, or the ratios of a chain's covariates, with any intervals."""
    model = fit.model
    states, is_timed = state_cells(model, labels), model.template.transitions.is_timed
    regressions = regressions_of(model.template.transitions)
    if not regressions and len(states) > 1:
        if method is None:
            stays: list[Record] = [{"estimate": value} for value in sojourn(model).ravel()]
        else:
            stays = cast(list[Record], sojourn(fit, method=method).to_dict("records"))
        unit = "Units of time" if is_timed else "Visits"
        hidden, by_class = model.n_states, isinstance(model, LatentClasses)
        by_row = [
            [
                unit + f" in {CLASS} {first // hidden}" * by_class,
                *map(interval_cell, stays[first : first + hidden]),
            ]
            for first in range(0, len(stays), hidden)
        ]
        yield table("Mean length of one stay in a state", ["", *states[:hidden]], by_row)
    elif any(contrast.source.is_chain for contrast in contrasts_of(model)):
        ratios = move_ratios(model) if method is None else move_ratios(fit, method=method)
        by_name = dict(zip(model.state_names, states, strict=True))
        moves: dict[str, dict[str, Cell]] = {}
        for ratio in ratios.to_dict("records"):
            move = f"{by_name[ratio['from']].text} → {by_name[ratio['to']].text}"
            if ratio.get("against", ratio["from"]) != ratio["from"]:
                move += f", against {by_name[ratio['against']].text}"
            move += f", in {CLASS} {ratio[CLASS]}" if CLASS in ratio else ""
            moves.setdefault(move, {})[ratio["term"]] = interval_cell(ratio)
        terms = ratios["term"].unique()
        rows = [[move, *(cells.get(term, "") for term in terms)] for move, cells in moves.items()]
        header = ["Move", *(labels.get(term, term) for term in terms)]
        caption = "Hazard ratios" if is_timed else "Odds ratios of moving, against staying"
        note = "For one unit of each term, or between the two values that it names."
        note += " These are odds at a step, and not hazards over time." * (not is_timed)
        yield table(caption, header, rows, note)
