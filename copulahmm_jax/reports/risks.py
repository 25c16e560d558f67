"""How well the model's risks foretell the endpoints."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from copulahmm_jax.analysis.outcomes import Outcomes
from copulahmm_jax.analysis.validation import Validation, validate
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.plot.durations import UNKNOWN, Unit
from copulahmm_jax.reports.blocks import (
    Block,
    Cell,
    Record,
    Text,
    Verdict,
    exact,
    image,
    percent,
    percent_cell,
    table,
)
from copulahmm_jax.reports.study import Study

if TYPE_CHECKING:
    import pandas as pd

# With fewer cases the AUC's interval cannot be trusted.
MIN_CASES = 10
# A risk may be off by this much. Groups are many, so one must also miss by half its margin again.
_MAX_GAP, _GROUP_MARGINS = 0.02, 1.5
_OWN_SUBJECTS = (
    "These are the subjects that the model was fitted to, so the scores flatter it. For fair ones, "
    "give the report validation=validate(fit, data, landmarks, horizons, folds=5)."
)


def risks(study: Study, result: Validation | bool) -> Iterator[Block]:
    """Yield the section on validation: of this result or, for True, on the fit's own subjects."""
    model, is_own = study.model.template, result is True
    if result is False or (is_own and not model.endpoints):
        return
    unit = study.fitted.unit(study.labels)
    if is_own and not (model.transitions.is_timed or model.clock):
        evidence = "That needs risks by time, from ContinuousTime or a chain with a clock."
        yield Verdict(None, "The risks are not validated.", evidence)
        return
    outcomes = Outcomes.of(model, study.fitted.panel) if not model.transitions.is_timed else None
    unit = unit if outcomes is None or outcomes.has_panel_scale else UNKNOWN
    if not isinstance(result, Validation):
        try:
            result = _on_own_subjects(study, unit)
        except (DataError, ModelError) as error:
            yield Verdict(None, "The risks are not validated.", str(error))
            return
    rows = result.table.to_dict("records")
    yield Text(
        "At a landmark, each subject who is still followed gets a risk from the visits so far. "
        + (
            _OWN_SUBJECTS
            if is_own
            else "These scores come from the validation given to the report."
        )
    )
    for endpoint in dict.fromkeys(row["endpoint"] for row in rows):
        name, whose = f"“{study.named(endpoint)}”", ", in the fit's own subjects" * is_own
        own = [row for row in rows if row["endpoint"] == endpoint]
        if own := [row for row in own if row["events"] >= MIN_CASES and not np.isnan(row["auc"])]:
            groups = [
                group
                for group in result.calibration.to_dict("records")
                if group["endpoint"] == endpoint
            ]
            yield _discrimination(name, own, unit, whose)
            yield _calibration(name, own, groups, unit, whose)
        else:
            evidence = f"No horizon has {MIN_CASES} cases beside some others."
            yield Verdict(None, f"The risks of {name} cannot be judged.", evidence)
    yield table(
        "The forecast risks against what happened",
        ["Endpoint", "At risk", "Cases", "Observed", "Forecast", "AUC", "Brier score"],
        [
            [
                Cell(study.named(row["endpoint"]), _when(row, unit)),
                exact(row["at_risk"]),
                exact(row["events"]),
                percent_cell(_score(row, "observed")),
                percent(row["expected"]),
                _score_cell(row, "auc", 2),
                _score_cell(row, "brier", 3),
            ]
            for row in rows
        ],
        "The AUC is the chance that a case had a higher risk than another subject: 0.5 is the toss "
        "of a coin, and 1 is perfect. The Brier score is the risks' mean squared error, so less is "
        f"better. Under each is its {result.level:.0%} interval.",
    )
    shown = unit.suited(min(row["horizon"] for row in rows))
    yield image(
        "Discrimination and calibration",
        "On the right, subjects are grouped by their forecast risk. Groups on the diagonal had the "
        f"risk that was forecast. Landmarks and horizons are in {shown.name}.",
        lambda: _in_unit(result, shown).plot(labels=study.labels),
    )


def _in_unit(result: Validation, unit: Unit) -> Validation:
    """Return the result with its landmarks and horizons in this unit, but for dates."""

    def converted(scores: "pd.DataFrame") -> "pd.DataFrame":
        times = scores[["landmark", "horizon"]].select_dtypes("number")
        return scores.assign(**{str(name): times[name] / unit.size for name in times})

    return replace(result, table=converted(result.table), calibration=converted(result.calibration))


def _on_own_subjects(study: Study, unit: Unit) -> Validation:
    """Return the scores at one landmark and two horizons that suit the follow-up."""
    panel = study.fitted.panel
    outcomes = Outcomes.of(study.model.template, panel)
    if not (horizons := study.horizons(outcomes.exits - outcomes.origins, unit)):
        raise DataError("Nobody is followed after the first visit.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* so its AUC is NaN")
        return validate(study.fit, panel, horizons[0], horizons, from_first_row=True)


def _discrimination(name: str, rows: Sequence[Record], unit: Unit, whose: str) -> Verdict:
    """Return whether those who reached an endpoint had the higher risks."""
    weakest = min(rows, key=lambda row: row["auc_lower"])
    low, high = (f"{extreme(row['auc'] for row in rows):.2f}" for extreme in (min, max))
    is_sound = bool(weakest["auc_lower"] > 0.5)
    return Verdict(
        is_sound,
        f"The risks of {name} {'beat' if is_sound else 'do not clearly beat'} chance, with an AUC "
        f"of {low}{f' to {high}' * (high != low)}{whose}.",
        f"The AUC is least certain {_when(weakest, unit)}, where its interval starts at "
        f"{weakest['auc_lower']:.2f}.",
    )


def _calibration(
    name: str, rows: Sequence[Record], groups: Sequence[Record], unit: Unit, whose: str
) -> Verdict:
    """Return whether the risks have the right size, over all subjects and within groups."""

    def gap(row: Record) -> float:
        return abs(row["expected"] - row["observed"])

    def is_off(row: Record) -> bool:
        limit = row["observed_upper" if row["expected"] > row["observed"] else "observed_lower"]
        margins = _GROUP_MARGINS if "group" in row else 1
        return gap(row) > max(margins * abs(limit - row["observed"]), _MAX_GAP)

    missed = [*filter(is_off, rows)] or [*filter(is_off, groups)]
    worst = max(missed or rows, key=gap)
    observed = percent_cell(_score(worst, "observed"))
    size = "too high" if worst["expected"] > worst["observed"] else "too low"
    size = size + " for some" * ("group" in worst) if missed else "about right"
    return Verdict(
        not missed,
        f"The risks of {name} are {size}{whose}.",
        f"{'One group is' if 'group' in worst else 'Their mean is'} furthest off "
        f"{_when(worst, unit)}: {percent(worst['expected'])} was forecast, and "
        f"{observed.text} observed ({observed.detail}).",
    )


def _when(row: Record, unit: Unit) -> str:
    landmark = row["landmark"]
    start = f"{landmark:%Y-%m-%d}" if hasattr(landmark, "year") else unit.counted(landmark)
    return f"within {unit.counted(row['horizon'])} of the landmark at {start}"


def _score(row: Record, name: str) -> Record:
    return {"estimate": row[name], "lower": row[f"{name}_lower"], "upper": row[f"{name}_upper"]}


def _score_cell(row: Record, name: str, places: int) -> Cell:
    estimate, lower, upper = (f"{value:.{places}f}" for value in _score(row, name).values())
    return (
        Cell("") if np.isnan(row[name]) else Cell(estimate, f"{lower} to\N{NO-BREAK SPACE}{upper}")
    )
