"""The report's estimates: each parameter in words, with a column for each state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from copulahmm_jax.analysis.entries import regressed_in
from copulahmm_jax.margins import ZeroInflated
from copulahmm_jax.margins.base import AbstractMargin
from copulahmm_jax.model.classes import CLASS
from copulahmm_jax.reports.blocks import MAX_ROWS, Block, Cell, Record, Text, number, table
from copulahmm_jax.reports.parameters import Entries, Index
from copulahmm_jax.reports.study import Study, Version

_SOURCES = {
    "delta": "the observed information",
    "robust": "the robust (sandwich) covariance",
    "bootstrap": "a bootstrap",
    "profile": "the profile likelihood",
}
_TERMS = {"0": " (intercept)", "1": " (slope)"}
Rows = list[list[str | Cell]]


def intervals_text(study: Study) -> Text:
    """Return a text on where the page's intervals come from."""
    estimated, reason = study.parameters
    if study.method is None:
        return Text(reason or "These are the estimates alone, without intervals.", bool(reason))
    used = [words for name, words in _SOURCES.items() if name in {*estimated["method"]}]
    words = f"In the tables an estimate has its 95% interval, from {' or '.join(used)}."
    if study.method == "auto" and {"robust", "bootstrap"} & {*estimated["method"]}:
        words += " The model's own curvature could not be trusted for these data."
    if any(estimated["boundary"]):
        words += " † marks an estimate on the boundary of its range."
    if not all(estimated["identified"]):
        words += " Where a parameter is not identified, other values fit as well."
    return Text(words)


def estimates(study: Study, entries: Sequence[Entries]) -> Iterator[Block]:
    """Yield the tables of the parameters that no earlier section has, and then of all."""

    def under(path: str) -> list[Entries]:
        return [each for each in entries if each.path.startswith(path)]

    for version in study.versions("emission"):
        yield from _emission_tables(study, under(version.path), version.where)
    yield from _emission_tables(study, under("endpoints"), "")
    for each in under("membership"):
        header = ["", *(f"{CLASS} {n}" for n in range(len(each.values)))]
        row = ["Probability", *each.by_state((), len(each.values))]
        yield table("Probabilities of the classes", header, [row], study.for_whom(each.place.part))
    for part in ("initial", "transitions"):
        for version in study.versions(part):
            for each in under(version.path):
                yield from _chain_table(study, version, each)
    if study.method is not None:
        columns = ["estimate", "std_error", "lower", "upper"]
        rows = [
            [row["name"], *(number(row[c], 5) for c in columns), row["method"], _remark(row)]
            for row in study.parameters[0].to_dict("records")
        ]
        header = ["Name", "Estimate", "Standard error", "Lower", "Upper", "Method", ""]
        note = "These have the names and units of the code. A baseline is at covariates of 0."
        yield table("Every parameter, with its standard error", header, rows, note, True)


def _remark(row: Record) -> str:
    return "not identified" if not row["identified"] else "boundary" if row["boundary"] else ""


def _role(study: Study, entries: Entries) -> str:
    """Return the words for a parameter of random effects."""
    if entries.role == ".random_correlation":
        return "correlation of a subject's intercept and slope"
    kind = next(source.kind for source in regressed_in(study.model) if source.name == entries.path)
    scale = "log odds" if "odds" in kind else "log" if "ratio" in kind else "unconstrained"
    return "SD between subjects" + f", on the {scale} scale" * (kind != "difference")


def _entry(study: Study, version: Version, entries: Entries, index: Index) -> str:
    """Return the label of an entry of a chain's parameter: its move or state, if it has one."""
    if not getattr(entries.place.part, "has_state_axes", False):
        return entries.place.label(index, {})
    names = version.model.state_map.names([state.text for state in study.states])
    n_axes = entries.place.n_axes + 1
    move = "all" if ":" in index[:n_axes] else " → ".join(names[int(i)] for i in index[:n_axes])
    return move + _TERMS.get("".join(index[n_axes:]), "")


def _chain_table(study: Study, version: Version, entries: Entries) -> Iterator[Block]:
    """Yield the table of one parameter of the initial distribution or of the transitions."""
    model, place, values, states = version.model, entries.place, entries.values, study.states
    hidden, is_initial = model.n_states, version.path.startswith("initial")
    where, note = version.where, study.for_whom(place.part)
    if not entries.rows:
        return
    if isinstance(place.part, AbstractMargin):  # The lengths of a semi-Markov chain's stays.
        caption = f"Visits of a stay after its first{where}: {type(place.part).__name__}"
        yield table(caption, ["", *states[:hidden]], _rows(study, entries), note)
    elif entries.role or not getattr(place.part, "has_state_axes", False):
        what = _role(study, entries) if entries.role else type(place.part).__name__
        rows = [[_entry(study, version, entries, i), entries.cell(i)] for i in entries.rows]
        yield table(f"{'First state' if is_initial else 'Moves'}{where}: {what}", [], rows)
    elif values.ndim == 1:
        row = ["Probability", *entries.by_state((), hidden)]
        yield table(f"The state at the first visit{where}", ["", *states[:hidden]], [row], note)
    elif not model.transitions.is_timed or len(values) > len(states):
        factor, per = 1.0, ""
        caption = f"Probabilities of the state at the next visit{where}"
        if model.transitions.is_timed:
            factor, per = study.step.for_rates(values)
            caption = f"Rates between phases{where}, {per}"
        elif model.transitions.counts_ages:
            caption = f"Probabilities of the state that follows a stay{where}"
        phases = model.state_map.names([state.text for state in states])
        pairs = zip(model.state_map.emission_states, phases, strict=True)
        names = [states[state]._replace(text=text) for state, text in pairs]
        rows = [
            [names[i], *(entries.cell((i, j), lambda x: factor * x) for j in range(len(names)))]
            for i in range(model.state_map.n_hidden)
        ]
        is_ruled_out = ((values == 0) & ~np.eye(len(values), dtype=bool))[: len(rows)].any()
        note += " A dot is a move that the model rules out." * bool(is_ruled_out)
        yield table(caption, ["From ↓ to →", *names], rows, note)


def _emission_tables(study: Study, entries: Sequence[Entries], where: str) -> Iterator[Block]:
    """Yield a table of what the hidden states emit, or one for each endpoint that emits."""
    tables: dict[str | None, Rows] = defaultdict(list)
    for each in entries:
        rows = tables[each.place.endpoint]
        rows += _rows(study, each, has_cells=len(rows) < MAX_ROWS)
    parts = [each.place.part for each in entries]
    notes = [
        study.for_whom(parts),
        "A row of t_factor holds minus the coefficients of a column on those before it, and "
        "d_factor the residual variances." * any(e.place.words[0] == "t_factor" for e in entries),
        "Two in three values lie within a factor of the geometric SD of the median."
        * any(each.place.words[0] == "geometric SD" for each in entries),
        "Where a column has extra zeros, its other rows describe the remaining values."
        * any(isinstance(part, ZeroInflated) for part in parts),
    ]
    note = " ".join(filter(None, notes))
    for endpoint, rows in tables.items():
        if endpoint is not None:
            yield table(f"What is recorded on entering {study.named(endpoint)}", [], rows, note)
        elif rows:
            header = ["", *study.states[: study.model.n_states]]
            yield table(f"The fitted distributions{where}", header, rows, note)


def _rows(study: Study, entries: Entries, has_cells: bool = True) -> Rows:
    """Return a row for each entry of a parameter whose first axis is the state."""
    place, n_states = entries.place, len(entries.values)
    transform = np.asarray if entries.role else place.words[1]
    rows: Rows = []
    for index in dict.fromkeys(index[1:] for index in entries.rows):
        if entries.role:
            label = f"{place.label(index[: place.n_axes], study.labels)}: {_role(study, entries)}"
            label += _TERMS.get("".join(index[place.n_axes :]), "")
        else:
            label = place.label(index, study.labels)
        rows.append([label, *(entries.by_state(index, n_states, transform) if has_cells else [])])
    return rows
