"""Whether the fit can be trusted, and whether the model suits the data."""

from collections.abc import Iterator

import numpy as np

from copulahmm_jax import plot
from copulahmm_jax.analysis.goodness import GoodnessOfFit
from copulahmm_jax.data.places import counted
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.advancing import on_chain
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.plot.durations import Unit
from copulahmm_jax.plot.occupancy import cohort_curves
from copulahmm_jax.reports.blocks import (
    Block,
    Verdict,
    decimals,
    exact,
    image,
    listed,
    number,
    percent,
    share,
    table,
)
from copulahmm_jax.reports.residuals import residual_checks
from copulahmm_jax.reports.study import Study

# With fewer, the observed shares are those of single people.
_MIN_SUBJECTS = 5
# A band runs the chain for all subjects, twice a parameter. This much takes about a second.
_MAX_BAND_WORK, _COVARIATE_COST = 100_000, 20
# States are told apart if the visits given to each are in it with this mean probability.
_CERTAIN = 0.8
# A share is off if it misses by this much, and by so many standard errors, with so many followed.
_MAX_GAP, _MAX_ERRORS, _MIN_FOLLOWED = 0.05, 3, 20


def checks(study: Study, test: GoodnessOfFit | None) -> Iterator[Block]:
    """Yield the section on convergence, separation of the states, prevalence and residuals."""
    yield from _convergence(study.fit)
    if study.method is not None:
        yield _identification(study)
    if study.model.n_states > 1 and study.fitted.probabilities.max(1).min() < 1 - 1e-9:
        yield from _separation(study)
    if study.fitted.panel.n_subjects >= _MIN_SUBJECTS and len(study.states) > 1:
        yield from _prevalence(study)
    if study.model.factors():
        yield from residual_checks(study.fitted, study.labels, test)


def _convergence(fit: Fit) -> Iterator[Block]:
    """Yield whether the fit converged, and how each start ended."""
    starts = fit.restarts.to_dict("records")
    passes = f"{fit.solver} took {fit.passes:,} passes over the data."
    if not fit.converged:
        yield Verdict(False, "The fit did not converge, so its numbers are not estimates.", passes)
    elif len(starts) == 1:
        yield Verdict(
            True,
            "The fit converged.",
            f"{passes} It had one start, so another might lead to a higher maximum.",
        )
    elif fit.n_agreeing == 1:
        evidence = f"{passes} More starts might find a higher maximum: raise restarts."
        yield Verdict(
            False, f"The fit converged, but only 1 of {len(starts)} starts found it.", evidence
        )
    else:
        yield Verdict(
            True, f"The fit converged, from {fit.n_agreeing} of {len(starts)} starts.", passes
        )
    rows = [
        [
            f"{place}{' (chosen)' * start['chosen']}",
            decimals(start["objective"], 3),
            exact(start["steps"]),
            start["status"] + ", penalised" * start["penalised"],
        ]
        for place, start in enumerate(starts)
    ]
    note = "A start that was dropped fell behind early, and was not run to its end."
    yield table("Every start", ["Start", "Objective", "Steps", "Ending"], rows, note, True)


def _identification(study: Study) -> Verdict:
    """Return whether the data fix every parameter within its range."""
    estimated = study.parameters[0]
    is_endless = np.isinf(estimated[["lower", "upper"]].to_numpy()).any(1) & estimated["boundary"]
    is_open = ~estimated["identified"] | is_endless
    if names := [*estimated["name"][is_open]]:
        evidence = (
            f"Other values of {listed(names, 3)} fit as well. Fit fewer states, moves or effects, "
            "or give them a prior."
        )
        return Verdict(False, f"The data do not fix {counted(len(names), 'parameter')}.", evidence)
    evidence = "Each has an interval."
    if count := sum(estimated["boundary"]):
        evidence += f" At the end of the range, as a probability of 0 is: {count}."
    return Verdict(True, "The data fix every parameter.", evidence)


def _separation(study: Study) -> Iterator[Block]:
    """Yield each state's visits, and how certain their assignment is."""
    fitted, hidden, path = study.fitted, study.model.n_states, study.fitted.path
    weights = fitted.weights * fitted.is_visit[:, None]
    by_row = weights.sum(1)
    certainty = np.take_along_axis(fitted.probabilities, path[:, None], 1)[:, 0]
    counts, sums = (np.bincount(path, w, hidden)[:hidden] for w in (by_row, by_row * certainty))
    means, expected = sums / np.where(counts > 0, counts, np.inf), weights.sum(0)
    if vague := [
        state.text for state, mean in zip(study.states, means, strict=False) if mean < _CERTAIN
    ]:
        evidence = (
            f"The visits given to {listed(vague)} have a mean probability under "
            f"{_CERTAIN}, or there are none. Use a visit's probabilities, not its likeliest state."
        )
        yield Verdict(False, "The states are hard to tell apart.", evidence)
    else:
        evidence = f"The visits given to each have a mean probability of {means.min():.2f} or more."
        yield Verdict(True, "The states are well told apart.", evidence)
    rows = [
        [label, share(e, expected.sum()), share(n, counts.sum()), f"{mean:.2f}" if n else ""]
        for label, e, n, mean in zip(study.states, expected, counts, means, strict=False)
    ]
    yield table(
        "How well the states are told apart",
        ["", "Expected visits", "Visits on the most probable paths", "Their mean probability"],
        rows,
        "A mean probability near 1 says that a visit's state is all but certain.",
    )


def _prevalence(study: Study) -> Iterator[Block]:
    """Yield the cohort's course over time beside the model's."""
    fitted, labels, model = study.fitted, study.labels, study.model.template
    work = fitted.panel.n_subjects * study.fit.n_parameters
    work *= _COVARIATE_COST if regressions_of(study.model.transitions) else 1
    # Steps over time, and rates that change within a gap, cost far more than a matrix a subject.
    is_slow = on_chain(model) or (fitted.cohort.has_time and not model.transitions.is_timed)
    level = 0.95 if work <= _MAX_BAND_WORK and not is_slow else None
    try:
        curves = cohort_curves(fitted, None, level, None)[None]
    except (DataError, ModelError) as error:
        yield Verdict(None, "The cohort's course over time is not checked.", str(error))
        return
    yield _course(
        study, **{key: curves[key] for key in ("time", "observed", "expected", "followed")}
    )
    yield image(
        "Prevalence of each state",
        "The model's curve runs the chain alone, without the measurements. The observed "
        "shares of hidden states use each subject's state probabilities.",
        lambda: plot.prevalence(fitted, level=level, labels=labels),
    )
    if study.model.endpoints:
        yield image(
            "Reaching an endpoint",
            "The thin line uses only the recorded endpoints and the follow-up.",
            lambda: plot.survival(fitted, level=level, labels=labels),
        )


def _course(
    study: Study, time: np.ndarray, observed: np.ndarray, expected: np.ndarray, followed: np.ndarray
) -> Verdict:
    """Return whether the shares of the states, by time and state, are as the chain expects."""
    weight = study.fitted.panel.weight
    followed = followed * study.fit.n_subjects / weight.sum()
    gaps = np.where(followed >= _MIN_FOLLOWED, np.abs(observed - expected), np.nan)
    if np.isnan(gaps[1:]).all():
        evidence = f"That needs {_MIN_FOLLOWED} subjects who are followed."
        return Verdict(None, "The cohort's course over time is not checked.", evidence)
    middle = (observed + expected) / 2
    is_off = (gaps > _MAX_GAP) & (gaps**2 * followed > _MAX_ERRORS**2 * middle * (1 - middle))
    worst = divmod(int(np.nanargmax(gaps + is_off)), gaps.shape[1])
    unit = study.fitted.unit(study.labels) if study.fitted.cohort.has_time else Unit("steps")
    unit = unit.suited(time[worst])
    count = time[worst] / unit.size
    when = unit.after(number(count, 2) if count % 1 else exact(count))
    evidence = (
        f"The largest {'clear ' * bool(is_off.any())}gap is after {when}: {study.quoted(worst[1])} "
        f"holds {percent(observed[worst])}, where the model expects {percent(expected[worst])}."
    )
    if is_off.any():
        advice = " Moves may change with time, or a covariate may be missing."
        advice += " The sickest may also have fewer visits." * (not study.model.endpoints)
        return Verdict(False, "The model misses the cohort's course over time.", evidence + advice)
    chance = " Chance can explain that." * bool(gaps[worst] > _MAX_GAP)
    return Verdict(True, "The model follows the cohort's course over time.", evidence + chance)
