"""Forecasts at horizons whose lags are yet to be seen, from paths that feed their values back."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray, PyTree

from copulahmm_jax.analysis.landmark import Landmark
from copulahmm_jax.analysis.marginals import Level
from copulahmm_jax.analysis.measurements import FEW_PATTERNS, FEWER_DRAWS, MANY_DRAWS, by_column
from copulahmm_jax.data.held_back import HeldBack
from copulahmm_jax.data.lags import deepest
from copulahmm_jax.emissions.rows import level_numbers
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.circular import VonMises
from copulahmm_jax.model.feedback import (
    UNSOUND,
    Rows,
    coded_covariate,
    coded_sources,
    coding_of,
    draw_scored_rows,
)
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.lags import lags_of, last_visits
from copulahmm_jax.numerics.compiling import compiled

Horizons = Float[np.ndarray, " horizons"]
Flags = Bool[np.ndarray, " horizons"]
MAX_STEPS = 1000
# One compiled call draws about so many rows.
_ROWS_A_CALL = 2**21


class Simulated(NamedTuple):
    """A forecast's columns for the states and endpoints, and for the measurements."""

    states: Float[np.ndarray, "states subjects horizons"]
    measurements: Float[np.ndarray, "columns subjects horizons"]


def drawn_horizons(landmark: Landmark, horizons: Horizons) -> tuple[Flags, Flags]:
    """Return the horizons at which anything needs simulation, and those at which the states do."""
    model = landmark.model

    def reach(part: PyTree, in_steps: int) -> float:
        """Return the last horizon at which all the lags that the part reads are known."""
        if model.transitions.is_timed:
            return _visit_times(landmark, horizons)[:1].sum() if lags_of(part) else np.inf
        measured = (lag for lag in lags_of(part) if lag.source in model.measured_columns)
        return min((lag.order + in_steps for lag in measured), default=np.inf)

    is_chain_drawn = horizons > reach(model.transitions, 1)
    return is_chain_drawn | (horizons > reach(model.emission, 0)), is_chain_drawn


def check_options(is_drawn: Flags, is_chain_drawn: Flags, is_posterior: bool, asks: bool) -> None:
    """Raise for what simulated paths do not give. `asks` is for intervals or expected visits."""
    if is_posterior and is_drawn.any():
        raise ModelError(
            "A Posterior's forecast does not feed lags back. Forecast only the next visit, or "
            "pass the Fit."
        )
    if asks and is_chain_drawn.any():
        raise ModelError(
            "The moves read lags that are yet to be seen, so this forecast comes from random "
            "paths, which give neither `level` nor `visits`. Leave those out, or look less far."
        )


def _visit_times(landmark: Landmark, horizons: Horizons) -> Horizons:
    """Return the horizons of the rows to come."""
    if not landmark.model.transitions.is_timed:
        return np.arange(1, horizons.max() + 1)
    return np.unique(horizons[horizons > 0])


def by_simulation(
    landmark: Landmark, horizons: Horizons, is_drawn: Flags, levels: np.ndarray, seed: int
) -> Simulated:
    """Return the forecast at the horizons that are drawn.

    The state at the next row has its exact distribution, and the paths go on from its living part.
    """
    model, panel, future = landmark.model, landmark.panel, landmark.future
    assert isinstance(panel, HeldBack)
    _check_can_draw(landmark, horizons)
    ahead, subjects = _visit_times(landmark, horizons), np.arange(panel.n_subjects)
    if model.transitions.is_timed:
        spans = np.full(len(subjects), ahead[0])
        first = landmark.chains.advance(landmark.now, landmark.chain, spans, 0 * spans)
    else:
        first = np.concatenate([landmark.pairs(s).sum(1) for s in landmark.batches(subjects)])
    living = first[:, : landmark.states.n_hidden]
    is_alive = living.any(1)
    rows = panel.in_whole[last_visits(model, panel), None] + np.arange(1 - deepest(model.lags), 1)
    sources = coded_sources(model, panel.whole)
    covariates = {
        name: np.stack(
            [coded_covariate(model, name, future.cells(name, subjects, h)) for h in ahead], 1
        )
        for name in model.covariates
    }
    start = (panel.time[panel.lasts] + future.waited) * bool(model.transitions.cuts)
    with np.errstate(divide="ignore"):
        log_first = np.log(np.where(is_alive[:, None], living, 1))
    earlier = {lag.source: sources[lag.source][rows] for lag in model.lags}
    plans = earlier, covariates, start[:, None] + ahead[None], is_alive * len(ahead), log_first

    n_draws = MANY_DRAWS if len(subjects) <= FEW_PATTERNS and len(ahead) <= 100 else FEWER_DRAWS
    size = int(np.clip(_ROWS_A_CALL // (n_draws * len(ahead)), 1, len(subjects)))
    wanted, parts = ahead.searchsorted(horizons[is_drawn]), []
    for begin in range(0, len(subjects), size):
        some = np.arange(begin, begin + size).clip(max=len(subjects) - 1)
        own = jax.tree.map(lambda by_subject, some=some: by_subject[some], plans)
        drawn = jax.device_get(_paths(model, jax.random.key(seed), own, n_draws, panel.time_column))
        if (faulty := some[~drawn.is_sound.all((1, 2))]).size:
            problem = "a value that a later lag reads is missing. Fill it in." + UNSOUND
            raise panel.error(panel.lasts[np.unique(faulty)], None, problem)
        states = _states_reached(model, drawn)[..., wanted]
        shares = [(states == state).mean(1) for state in range(len(model.state_names))]
        values = {name: x[..., wanted] for name, x in drawn.values.items()}
        is_seen = (states >= 0) & (states < model.n_states)
        parts.append((np.array(shares), _described(landmark, values, is_seen, levels)))
    shares, measured = (np.concatenate(x, 1)[:, : len(subjects)] for x in zip(*parts, strict=True))
    shares *= living.sum(1)[:, None]
    shares[model.n_states :] += first[:, living.shape[1] :].T[..., None]
    return Simulated(shares, measured)


def _check_can_draw(landmark: Landmark, horizons: Horizons) -> None:
    model = landmark.model
    if names := sorted({*model.measured_columns} & {*model.covariates}):
        raise ModelError(
            f"Feeding lags back draws {names}, so it cannot also take them as covariates. Forecast "
            "only the next visit."
        )
    if not model.transitions.is_timed and horizons.max() > MAX_STEPS:
        raise ModelError(f"While lags are fed back, steps may be at most {MAX_STEPS:,}.")
    changes = landmark.future.changes(model.transitions)
    if model.transitions.is_timed and changes.size:
        raise ModelError(
            "While lags are fed back in continuous time, a covariate of the rates cannot follow a "
            "path. Give it one value, or forecast only the next visit."
        )


@functools.partial(compiled, static_argnums=(3, 4))
def _paths(
    model: HMM, key: PRNGKeyArray, plans: PyTree, n_draws: int, time_column: str | None
) -> Rows:
    """Return [subjects, draws, steps] rows. All subjects get the same random numbers."""

    def path(key: PRNGKeyArray, plan: PyTree) -> Rows:
        earlier, covariates, times, length, first = plan
        return draw_scored_rows(model, key, earlier, covariates, times, length, time_column, first)

    return jax.vmap(jax.vmap(path, (0, None)), (None, 0))(jax.random.split(key, n_draws), plans)


def _states_reached(model: HMM, rows: Rows) -> np.ndarray:
    """Return the state on each row, where an endpoint lasts from its entry on."""
    states, endings = np.asarray(rows.path.state), np.asarray(rows.path.ending)
    if not model.transitions.is_timed:  # A visit's ending shows at the next step.
        endings = np.pad(endings[..., :-1], [(0, 0), (0, 0), (1, 0)], constant_values=-1)
    entered = np.maximum.accumulate(np.maximum(states, endings), -1)
    return np.where(entered >= model.n_states, entered, states)


@np.errstate(invalid="ignore")
def _described(
    landmark: Landmark, values: dict[str, np.ndarray], is_alive: np.ndarray, levels: np.ndarray
) -> Float[np.ndarray, "columns subjects horizons"]:
    """Return the columns of `measurements.names`, over the living draws that have a value."""
    table = []
    for (name, is_level), mixture in by_column(landmark.compiled.components).items():
        draws = np.where(is_alive, values[name], np.nan).astype(float)
        count = (~np.isnan(draws)).sum(1)
        if is_level:
            coding = coding_of(landmark.model, name)
            known = coding if isinstance(coding, tuple) else (0, 1)
            codes = dict(zip(known, level_numbers(known), strict=True))
            shown = {str(part.value): part.value for _, part in mixture if isinstance(part, Level)}
            table += [(draws == codes[level]).sum(1) / count for level in shown.values()]
            continue
        is_angle = any(isinstance(part, VonMises) for _, part in mixture)
        mean = np.nansum(np.exp(1j * draws) if is_angle else draws, 1) / count
        table.append(np.angle(mean) if is_angle else mean)
        ordered = np.sort(draws, 1)
        for level in levels:
            place = (np.ceil(level * count).astype(int) - 1).clip(0)
            table.append(np.take_along_axis(ordered, place[:, None], 1)[:, 0])
    return np.reshape(table, (len(table), len(is_alive), is_alive.shape[2]))
