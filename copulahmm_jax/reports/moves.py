"""The moves between states: how many there were, how fast they come and where they lead."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from copulahmm_jax import plot
from copulahmm_jax.analysis.summaries import PROBABILITY, sojourn, transition_probabilities
from copulahmm_jax.data.panel import TIME
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.advancing import on_chain
from copulahmm_jax.model.at_covariates import transition_matrices
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.follow_up import gap_note
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.stays import Stays
from copulahmm_jax.model.unrolling import memoryless
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.reports.blocks import (
    NOT_IDENTIFIED,
    Block,
    Cell,
    Finding,
    Record,
    Text,
    Verdict,
    image,
    interval_cell,
    listed,
    percent_cell,
    table,
    transformed,
)
from copulahmm_jax.reports.events import events
from copulahmm_jax.reports.parameters import Entries
from copulahmm_jax.reports.study import Study, Version

# With fewer events than this, a rate is known only to within a factor of three or so.
FEW_EVENTS = 5


def moves(study: Study, entries: Sequence[Entries]) -> Iterator[Block]:
    """Yield the diagram, the table of moves and what lies ahead of each state."""
    if note := gap_note(study.model, study.fitted.panel):
        yield Text(note)
    if len(study.states) == 1:
        return
    rare = []
    for version in study.versions("transitions"):
        read = {c for r in regressions_of(version.model.transitions) for c in r.design.columns}
        at = {column: value for column, value in study.typical.items() if column in read}
        yield image(
            f"Moves between states{version.where}",
            "A wider arrow is a more frequent move.",
            lambda model=version.model, at=at: plot.transitions(
                model, at=at, unit=study.step.name, labels=study.labels
            ),
        )
        counts, how = events(study, version)
        heading, cells = _sizes(study, version, entries)
        rows = []
        for (i, j), cell in cells.items():
            name = f"{study.states[i].text} → {study.states[j].text}"
            rows.append([study.states[i]._replace(text=name), f"{counts[i, j]:,.0f}", cell])
            rare += [name + version.where] * bool(counts[i, j].round() < FEW_EVENTS)
        note = f"{how} {study.for_whom(version.model.transitions, 'Rates and probabilities')}"
        yield table(f"Each move{version.where}", ["Move", "Events", heading], rows, note)
    if rare:
        evidence = (
            f"There are fewer than {FEW_EVENTS} for {listed(rare)}. Little is known of such a "
            "move, and less of any effect on it. Rule out those that cannot happen, with allowed=."
        )
        yield Verdict(False, "Some moves rest on few events.", evidence)
    else:
        yield Verdict(True, "Every move rests on enough events.", f"Each has {FEW_EVENTS} or more.")
    try:
        yield from _outlook(study)
    except ModelError as error:
        yield Text(f"What lies ahead of each state is not shown. {error}")


def _sizes(
    study: Study, version: Version, entries: Sequence[Entries]
) -> tuple[str, dict[tuple[int, int], Cell]]:
    """Return what to call the size of a move, and that of each move that is allowed."""
    model, chain, states = version.model, version.model.transitions, version.model.state_map
    allowed = np.asarray(states.summed(states.summed(1.0 * np.asarray(chain.allowed)).T).T)
    pairs = [(i, j) for i, j in np.argwhere(allowed[: model.n_states]).tolist() if i != j]
    if chain.has_state_axes and states.is_identity and not chain.counts_ages:
        matrix = next(each for each in entries if each.path.startswith(version.path))
        if not chain.is_timed:
            return "Probability at each visit", {
                pair: matrix.cell(pair, show=percent_cell) for pair in pairs
            }
        factor, per = study.step.for_rates(matrix.values)
        return f"Rate {per}", {pair: matrix.cell(pair, lambda x: factor * x) for pair in pairs}
    terms = [r.terms_at(study.typical)[None] for r in regressions_of(chain)]
    uncertain = [(i, j) for i, j in pairs if sum(start == i for start, _ in pairs) > 1]

    def following(whole: HMM) -> np.ndarray:
        is_plain = not isinstance(whole, LatentClasses)
        one = whole if is_plain else whole.classes[version.number or 0]
        (matrix,) = transition_matrices(memoryless(one), terms)
        return np.asarray(Stays.of(matrix, states).following)[tuple(np.transpose(uncertain))]

    rows = study.estimate(following, *PROBABILITY) if uncertain else []
    cells = dict(zip(uncertain, map(percent_cell, rows), strict=True))
    return "Share of stays that end so", dict.fromkeys(pairs, Cell("100%")) | cells


def _summary(
    study: Study, function: Callable[..., Any], *arguments: object, is_alone: bool = False
) -> np.ndarray:
    """Return a summary's rows at the typical covariates, in an array whose first axis is class.

    Under `is_alone` the estimates get no intervals.
    """
    covariates = {column: value for column, value in study.typical.items() if column != TIME}
    options = {"covariates": covariates, "start": study.typical.get(TIME)}
    values = function(study.model, *arguments, **options)
    rows = [{"estimate": value} for value in values.ravel()]
    if study.method is not None and not is_alone:
        rows = function(study.fit, *arguments, **options, method=study.method).to_dict("records")
    by_class = np.array(rows).reshape(values.shape)
    return by_class if isinstance(study.model, LatentClasses) else by_class[None]


def _outlook(study: Study) -> Iterator[Block]:
    """Yield each state's mean stay, and the chance of being in each other one later."""
    model, panel, hidden = study.model.template, study.fitted.panel, study.model.n_states
    is_timed = model.transitions.is_timed
    follow_up = (
        panel.time[panel.lasts] - panel.time[panel.starts] if is_timed else panel.lengths - 1
    )
    horizons = study.horizons(follow_up, study.step) if model.endpoints or is_timed else []
    horizons = horizons if model.endpoints else horizons[-1:]
    ends = range(hidden, len(study.states)) if model.endpoints else range(hidden)
    # Where covariates advance, an interval would follow extreme models for ever.
    stays = _summary(study, sojourn, is_alone=bool(on_chain(model)))
    later = _summary(study, transition_probabilities, horizons) if horizons else stays[:, :0]
    for version in study.versions("transitions"):
        number, words = version.number or 0, ("In {} after {}", "Risk of {} within {}")
        own = stays[number]
        rows = [["Mean length of one stay", *(_length_cell(study, row) for row in own)]]
        for end in ends:
            for horizon, matrix in zip(horizons, later[number], strict=True):
                label = words[end >= hidden].format(study.quoted(end), study.step.counted(horizon))
                rows.append([label, *map(percent_cell, matrix[:hidden, end])])
            if end >= hidden > 1 and horizons:
                risks = [
                    f"{cell.text} from {state.text}"
                    for cell, state in zip(rows[-1][1:], study.states, strict=False)
                ]
                whose = "A typical subject's" if regressions_of(model.transitions) else "The"
                span = study.step.counted(horizons[-1])
                yield Finding(
                    f"{whose} risk of {study.quoted(end)} within {span}{version.where} is "
                    f"{listed(risks, 8)}."
                )
        notes = [
            "Each column is for a subject who has just entered that state.",
            study.for_whom(version.model.transitions),
        ]
        if advancing := [study.named(name) for name in on_chain(model) if name != TIME]:
            fate = "Held still" if model.clock else "Advancing with time"
            notes.append(f"{fate} from there: {listed(advancing)}.")
        if any(follow_up.max() < row["estimate"] < np.inf for row in own):
            notes.append("A stay that is longer than any follow-up is an extrapolation.")
        header = ["", *study.states[:hidden]]
        yield table(
            f"What lies ahead of each state{version.where}",
            header,
            rows,
            " ".join(filter(None, notes)),
        )


def _length_cell(study: Study, row: Record) -> Cell:
    """Return a length of time with its interval, in a unit that suits it."""
    if row["estimate"] == np.inf:
        return Cell("never left")
    unit = study.step.suited(row["estimate"])
    cell = interval_cell(transformed(row, lambda length: length / unit.size))
    return cell if cell == NOT_IDENTIFIED else cell._replace(text=f"{cell.text} {unit.name}")
