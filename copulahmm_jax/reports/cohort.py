"""The report's description of the data."""

from collections.abc import Iterator, Mapping

import numpy as np

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import counted
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.lags import describe_leading_rows
from copulahmm_jax.plot.durations import Unit
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.plot.variables import Values, Variable
from copulahmm_jax.reports.blocks import Block, Finding, exact, listed, number, share, table
from copulahmm_jax.reports.study import Study

_MAX_LEVELS = 12


def describe(study: Study) -> Iterator[Block]:
    """Yield the tables of the cohort, its measurements and its categories."""
    fitted, labels = study.fitted, study.labels
    panel, model = fitted.panel, fitted.model
    yield _in_brief(study)
    note = "".join(f"{line}." for line in describe_leading_rows(model, panel))
    yield table("The cohort", [], [*_facts(fitted, labels)], note)

    covariates = [_covariate(panel, c) for c in model.covariates if c not in fitted.variables]
    measured, by_level = [], []
    for variable in [*fitted.variables.values(), *covariates]:
        name = labels.get(variable.name, variable.name)
        name += " (covariate)" * (variable.name not in fitted.variables)
        values, sides = variable.read(panel), variable.sides(panel)
        rows = (
            fitted.is_visit if sides is None else fitted.is_visit | panel.is_closing & (sides != 0)
        )
        values = values[rows]
        seen = values[~np.isnan(values)]
        if variable.levels:
            by_level += _by_level(name, variable.levels, seen, len(values))
        else:
            missing = share(len(values) - len(seen), len(values))
            censored = "" if sides is None else share(np.count_nonzero(sides[rows]), len(values))
            measured.append([name, missing, censored, *_summary(seen)])
    note = "Over the visits, without weights."
    if measured:
        header = ["Column", "Missing", "Censored", "Mean", "SD", "Median", "Quartiles", "Range"]
        if not any(row[2] for row in measured):
            header, *measured = ([*row[:2], *row[3:]] for row in [header, *measured])
        else:
            note += " A censored value counts as its bound."
        yield table("Measurements", header, measured, note)
    if by_level:
        yield table("Categories", ["Column and level", "Visits"], by_level)


def _in_brief(study: Study) -> Finding:
    """Return a sentence on the size of the cohort, its follow-up and its endpoints."""
    fitted, model = study.fitted, study.model
    words = f"The data hold {counted(int(fitted.is_visit.sum()), 'visit')} of "
    words += counted(fitted.panel.n_subjects, "subject")
    spans, unit = _follow_up(fitted, study.labels)
    words += f", followed for a median of {unit.after(exact(np.median(spans)))}" * unit.is_known
    ends = [
        f"{(fitted.endings == state).sum():,} reached {study.quoted(state)}"
        for state in range(model.n_states, len(study.states))
    ]
    words += "." + f" Of those, {listed(ends)}." * bool(ends)
    if model.factors() and model.n_states > 1:
        words += f" The model sorts the visits into {model.n_states} hidden states."
    return Finding(words)


def _follow_up(fitted: Fitted, labels: Mapping[str, str]) -> tuple[np.ndarray, Unit]:
    """Return the time from each subject's first row to its last, in a unit that suits it."""
    spans = fitted.times[0][fitted.panel.lasts]
    unit = fitted.unit(labels).suited(float(np.median(spans)))
    return spans / unit.size, unit


def _facts(fitted: Fitted, labels: Mapping[str, str]) -> Iterator[list[str]]:
    """Yield the label and value of each row of the cohort's table."""
    panel, model = fitted.panel, fitted.model
    yield ["Subjects", exact(panel.n_subjects)]
    yield ["Rows", exact(panel.n_rows)]
    yield ["Rows per subject, median (range)", _median_and_range(panel.lengths)]
    if panel.time_column is not None or model.clock:
        spans, unit = _follow_up(fitted, labels)
        time = unit.name.capitalize() if unit.is_known else "Time"
        yield [f"{time} from first to last row, median (range)", _median_and_range(spans)]
    for state, endpoint in enumerate(model.endpoints, model.n_states):
        name = labels.get(endpoint.column, endpoint.column)
        yield [
            f"Subjects who end in {name}",
            share((fitted.endings == state).sum(), len(panel.ids)),
        ]
    if panel.censored is not None:
        yield ["Subjects alive when follow-up closes", share(panel.censored.sum(), len(panel.ids))]
    if panel.weight_column is not None:
        yield ["Sum of the subjects' weights", exact(panel.weight.sum())]
    if panel.state is not None:
        yield ["Rows with a known state", share((panel.state >= 0).sum(), panel.n_rows)]
        if n_sets := (panel.state < -1).sum():
            yield ["Rows with a state known to lie in a set", share(n_sets, panel.n_rows)]
    if panel.given is not None:
        yield ["Rows conditioned on, and not scored", share(panel.given.sum(), panel.n_rows)]
    if panel.exact is not None:
        yield ["Gaps known to be spent in one state", share(panel.exact.sum(), panel.goes_on.sum())]
    for role, column in panel.roles.items():
        if isinstance(column, str):
            yield [f"The {role} column", column]


def _median_and_range(values: np.ndarray) -> str:
    return f"{exact(np.median(values))} ({exact(values.min())} to {exact(values.max())})"


def _covariate(panel: Panel, name: str) -> Variable:
    """Return a covariate as numbers if it holds numbers, and else as levels."""
    try:
        panel.numbers(name)
    except DataError:
        import pandas as pd

        cells = pd.Series(panel.cells(name, np.arange(panel.n_rows)).values).astype(str)
        codes, levels = pd.factorize(cells.mask(panel.is_blank(name)), sort=True)
        return Variable(name, lambda _: np.where(codes < 0, np.nan, codes), 1, tuple(levels))
    return Variable.of_numbers(name)


def _summary(values: Values) -> list[str]:
    """Return the mean, standard deviation, median, quartiles and range, as text."""
    if not values.size:
        return [""] * 5
    least, lower, median, upper, most = map(exact, np.quantile(values, [0, 0.25, 0.5, 0.75, 1]))
    spread = number(values.std(ddof=1)) if len(values) > 1 else ""
    return [number(values.mean()), spread, median, f"{lower} to {upper}", f"{least} to {most}"]


def _by_level(name: str, levels: tuple[str, ...], codes: Values, total: int) -> list[list[str]]:
    """Return table rows that count the commonest levels, the others and the missing values."""
    counts = np.bincount(codes.astype(int), minlength=len(levels))
    shown = np.sort(np.argsort(-counts, kind="stable")[:_MAX_LEVELS])
    rows = [[f"{name} = {levels[level]}", share(counts[level], total)] for level in shown]
    if others := len(levels) - len(shown):
        rows.append([f"{name}: {others:,} more", share(len(codes) - counts[shown].sum(), total)])
    if len(codes) < total:
        rows.append([f"{name} is missing", share(total - len(codes), total)])
    return rows
