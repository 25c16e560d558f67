"""Replicates of a fit's data: its subjects resampled, or new values simulated on its design."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from copulahmm_jax.analysis.observation import FollowUp, censorings_of, missing_cells_of
from copulahmm_jax.analysis.units import Units
from copulahmm_jax.data.lags import deepest
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.prepared import Prepared, prepare
from copulahmm_jax.errors import DataError
from copulahmm_jax.fitting.surface import Surface
from copulahmm_jax.model.advancing import in_time
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.lags import fed_back, with_leading_rows
from copulahmm_jax.model.simulation import simulate

Draw = Callable[[np.random.Generator], Prepared]
# The most rows that whole weights may stand for in a simulated replicate.
MAX_COPIED_ROWS = 10_000_000
# Names that no column of the user's has.
_ID, _TIME, _WEIGHT, _GIVEN = "\0id", "\0time", "\0weight", "\0given"


def resampler(model: HMM, data: Prepared) -> Draw:
    """Return a function that draws the subjects with replacement.

    A resample is the same blocks under other weights, so nothing is laid out or compiled again.
    """
    panel = data.source.panel
    copies = copies_of(panel)
    if copies.sum() < 2:
        raise DataError('One subject cannot be resampled. Use bootstrap(fit, kind="parametric").')
    # Laid out with each subject's number for its weight, the blocks say whose each cell is.
    numbers = replace(panel, weight=np.arange(1.0, panel.n_subjects + 1))
    keys = data.source.layout_keys
    numbered = prepare(model, numbers if keys is None else numbers.sorted_by(keys))
    if data.executor != numbered.executor:
        data, numbered = prepare(model, panel), prepare(model, numbers)
    owners = [np.asarray(blocks.weight).astype(np.int32) for blocks in numbered.objective.blocks]
    # They are drawn in the order of their log-likelihoods, so that their names play no part.
    surface = Surface(model, data)
    order = Units(surface, panel.starts).terms(surface.centre[None])[0].argsort(kind="stable")

    def draw(rng: np.random.Generator) -> Prepared:
        counts = np.empty(panel.n_subjects)
        counts[order] = rng.multinomial(copies.sum(), copies[order] / copies.sum())
        by_number = np.append(0.0, counts * panel.weight / copies)
        by_cell = data.executor.place([by_number[owner] for owner in owners])
        return replace(data, objective=data.objective.with_weights(by_cell))

    return draw


def simulator(model: HMM, data: Prepared) -> Draw:
    """Return a function that simulates new values from `model` on the design of `data`.

    The design is the follow-up, times, covariates, missing cells, censoring, known states and
    given rows, and the leading values of lagged columns.
    """
    panel, n_leading = data.source.panel, deepest(model.lags)
    if n_leading:  # Subjects without a scored row are left out, as they are of the likelihood.
        panel = with_leading_rows(model, panel.keeping(np.ones(panel.n_rows, bool)))
    if panel.exact is not None:
        raise DataError(
            "Rows at `exact` times are outcomes, and no design on which to simulate replicates. "
            'Use bootstrap(fit, kind="subject"), or compare fits by their criteria.'
        )
    if panel.state is not None and (rows := np.flatnonzero(panel.state < -1)).size:
        problem = (
            "the model does not say which set of states would be recorded for another state, so "
            'replicates cannot be simulated. Use bootstrap(fit, kind="subject").'
        )
        raise panel.error(rows, panel.state_column, problem)
    copies = copies_of(panel)
    if (n_rows := copies @ panel.lengths) > max(MAX_COPIED_ROWS, panel.n_rows):
        raise DataError(
            f"The weights stand for {n_rows:,} rows; at most {MAX_COPIED_ROWS:,} are simulated. "
            'Use kind="subject".'
        )
    subjects = np.repeat(np.arange(panel.n_subjects), copies)
    follow_up, missing = FollowUp(model, panel), missing_cells_of(model, panel)
    flag = follow_up.ends is not None and panel.roles["censored"]
    censorings = [part for part in censorings_of(model, panel) if part.flag != flag]
    covariates = panel.to_frame(model.covariates).iloc[panel.order] if model.covariates else None
    lagged = {name: panel.to_frame([name])[name].iloc[panel.order] for name in fed_back(model)}
    bounded = {part.column for part in censorings if np.isfinite(part.limits.limits).any()}
    if names := sorted(lagged.keys() & {*bounded, follow_up.ends and follow_up.ends.column}):
        raise DataError(
            f"The lags of {names} are censored values, which replicates cannot feed back. Use "
            'bootstrap(fit, kind="subject").'
        )

    paces = in_time(model, panel.time_column)

    def draw(rng: np.random.Generator) -> Prepared:
        subject, time, source, pattern = rows_planned = follow_up.plan(subjects, rng)
        planned = {} if covariates is None else {k: v.iloc[source] for k, v in covariates.items()}
        is_leading = np.arange(len(subject)) - subject.searchsorted(subject) < n_leading
        planned |= {name: values.iloc[source].where(is_leading) for name, values in lagged.items()}
        for name in planned.keys() & paces.keys():
            planned[name] = panel.numbers(name)[source] + paces[name] * (time - panel.time[source])
        if panel.time_column in planned:
            planned[panel.time_column] = time
        planned |= follow_up.closing_columns(subjects, rows_planned, rng)
        planned |= {_ID: subject, _TIME: time}
        plan = Panel.from_frame(planned, id=_ID, time=_TIME, censored=flag)
        if flag:
            plan = replace(plan, closing=panel.closing)
        table = simulate(model, plan, seed=int(rng.integers(2**63)))
        columns = {name: column.to_numpy() for name, column in table.items()}
        ids = columns["id"]
        visit = np.arange(len(ids)) - ids.searchsorted(ids)
        # Drawn gaps may leave room for more rows than were planned.
        rows = plan.starts[ids] + np.minimum(visit, plan.lengths[ids] - 1)
        source, pattern = source[rows], pattern[rows]
        is_drawn = columns[flag] == 0 if flag else True
        for censoring in censorings:
            censoring.apply(columns, pattern, rng)
        for name, is_missing in missing.items():
            empty = np.nan if columns[name].dtype.kind in "iuf" else np.array(None)
            columns[name] = np.where(is_missing[pattern] & is_drawn, empty, columns[name])
        if panel.state is not None:
            is_known = (panel.state[pattern] >= 0) & is_drawn
            columns["state"] = np.where(is_known, columns["state"], np.nan)
        if panel.weight_column is not None:
            columns[_WEIGHT] = (panel.weight / copies)[subjects[ids]]
        if panel.given is not None:
            is_original = visit == source - panel.starts[subjects[ids]]
            columns[_GIVEN] = panel.given[source] & is_original
        replicate = Panel.from_frame(
            {str(name): values for name, values in columns.items()},
            id="id",
            time="time",
            censored=flag,
            state=None if panel.state is None else "state",
            weight=None if panel.weight_column is None else _WEIGHT,
            given=None if panel.given is None else _GIVEN,
        )
        return prepare(model, replicate)

    return draw


def copies_of(panel: Panel) -> Int[np.ndarray, " subjects"]:
    """Return how many subjects each stands for: its weight if all are whole, and otherwise 1."""
    are_counts = (panel.weight % 1 == 0).all()
    return panel.weight.astype(np.int64) if are_counts else np.ones(panel.n_subjects, np.int64)
