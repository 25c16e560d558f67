"""What happens to each subject next, given their own past."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from copulahmm_jax.analysis import renewal
from copulahmm_jax.analysis.first_passage import MAX_HORIZONS, batches, read_horizons
from copulahmm_jax.analysis.landmark import Landmark
from copulahmm_jax.analysis.marginals import (
    AbstractMarginal,
    Level,
    marginals,
    mixture_quantiles,
)
from copulahmm_jax.analysis.summaries import Covariates, model_of
from copulahmm_jax.data.times import TimeLike
from copulahmm_jax.engine.prepared import Data, panel_of
from copulahmm_jax.errors import Message, ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.at_covariates import distinct
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import margins_of
from copulahmm_jax.model.tracing import check_not_traced

if TYPE_CHECKING:
    import pandas as pd

Ahead = Float[np.ndarray, "subjects horizons states"]
MAX_ROWS = 20_000_000
# The draws for each state and pattern of covariates: many, unless there are many patterns.
FEW_PATTERNS = 32
MANY_DRAWS, FEWER_DRAWS = 2**16, 2**12


def forecast(
    model: HMM | Fit,
    data: Data,
    *,
    steps: ArrayLike | None = None,
    times: ArrayLike | None = None,
    covariates: "Covariates | pd.DataFrame" = None,
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    since: TimeLike | None = None,
    seed: int = 0,
) -> "pd.DataFrame":
    """A table with a row for each subject and `horizon`, counted from the subject's last row.

    `state_0`, `state_1`, ... and the cumulative `risk_<endpoint>` sum to 1. Given that the subject
    is alive, a numeric column y has `y_mean` and `y_q5`, `y_q50`, ..., and a gate or categorical
    column has `y=level`. These are NaN for a subject who has reached an endpoint.

    Args:
        model: A complete model, or a `Fit`. It need not have seen these subjects.
        data: Their past, such as `panel.until(landmark)`. Without an endpoint's column, nobody
            has reached it.
        steps: A count n for 1 to n steps, or a list of steps. By default 1. The first finishes a
            step that a closing row leaves open.
        times: A length of time or a list of them. It needs `ContinuousTime` or a `clock`.
        covariates: Values from now on, by column: one, or one for each subject. Any other
            covariate keeps the subject's last known value.
        quantiles: The probabilities of the quantiles.
        since: Under `ContinuousTime`, the time or date from which `times` count, and until which
            every subject without an endpoint or a closing row is known to have been alive.
        seed: For the draws behind a `clock`, and behind an emission of your own.
    """
    import pandas as pd

    model = model_of(model)
    instead = "filtered() and transition_probabilities() can be traced."
    check_not_traced("forecast", model, data, steps, times, covariates, since, instead=instead)
    horizons, levels = _horizons(model, steps, times, since), np.ravel(quantiles)
    if levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ModelError(f"quantiles must lie between 0 and 1, as (0.05, 0.95): {quantiles!r}.")
    ids = panel_of(data).ids
    if len(ids) * len(horizons) > MAX_ROWS:
        raise ModelError(f"A forecast has at most {MAX_ROWS:,} rows. Split the subjects.")
    by_clock = times is not None and not model.transitions.is_timed
    landmark = Landmark(model, data, covariates, by_clock)
    if since is not None:
        landmark.alive_at(since)
    ahead = _by_clock(landmark, horizons, seed) if by_clock else _by_chain(landmark, horizons)

    names = [f"state_{state}" for state in range(model.n_states)]
    names += [f"risk_{endpoint.column}" for endpoint in model.endpoints]
    columns = [
        (landmark.panel.id_column or "id", ids.repeat(len(horizons))),
        ("horizon", np.tile(horizons, len(ids))),
        *zip(names, ahead.reshape(-1, len(names)).T, strict=True),
        *_measurements(landmark, ahead, np.unique(levels), seed),
    ]
    if len(table := dict(columns)) < len(columns):
        raise ModelError(
            f"The forecast's columns {[name for name, _ in columns]} clash. Rename one."
        )
    return pd.DataFrame(table)


def _horizons(
    model: HMM, steps: ArrayLike | None, times: ArrayLike | None, since: TimeLike | None
) -> Float[np.ndarray, " horizons"]:
    """Return the steps or times that were asked for, if the model can answer for them."""
    is_timed = model.transitions.is_timed
    if steps is not None and times is not None:
        raise ModelError("Give steps or times, not both.")
    if is_timed and times is None:
        raise ModelError("ContinuousTime has no steps. Give times, in the units of the panel.")
    if since is not None and not is_timed:
        raise ModelError("since needs ContinuousTime. This forecast counts from each last row.")
    if times is not None:
        if not (is_timed or model.clock):
            raise ModelError(
                "times needs ContinuousTime, or the columns that add up to the time between rows, "
                'as in HMM(..., clock=["gap", "stay"]). Otherwise give steps.'
            )
        if not is_timed:
            _check_timed_endpoints(model)
        return read_horizons(times, "times", are_steps=False).ravel()
    counts = read_horizons(1 if steps is None else steps, "steps", are_steps=True)
    if not counts.ndim and counts > MAX_HORIZONS:
        raise ModelError(f"steps={steps} means every step up to it. For that one, give [{steps}].")
    return counts if counts.ndim else np.arange(min(int(counts), 1), int(counts) + 1)


def _check_timed_endpoints(model: HMM) -> None:
    for endpoint in model.endpoints:
        if not endpoint.after_visit and renewal.clock_part(endpoint.emission, model.clock) is None:
            name, column = endpoint.column, model.clock[0]
            raise ModelError(
                f"A forecast by time needs to know when {name!r} comes after the last "
                "visit. "
                + Message(
                    f"Give it a time of its own, with Endpoint({name!r}, "
                    f"emission=Joint({{{column!r}: Exponential()}})). If it comes at "
                    f"once, use Endpoint({name!r}, after_visit=True).",
                    "Fit with --at-entry, or with --after-visit.",
                )
            )


def _n_draws(patterns: np.ndarray) -> int:
    return MANY_DRAWS if patterns.max() < FEW_PATTERNS else FEWER_DRAWS


def _by_chain(landmark: Landmark, horizons: np.ndarray) -> Ahead:
    """Return the state probabilities after each number of steps, or each continuous time."""
    chains, probs, reached = landmark.chains, landmark.now, 0
    if not chains.is_timed:
        subjects = batches(np.arange(len(probs)), chains.matrices[0].size)
        probs, reached = np.vstack([landmark.pairs(batch).sum(1) for batch in subjects]), 1
    ahead = np.repeat(landmark.now[:, None], len(horizons), 1)
    for place in np.argsort(horizons):
        if horizons[place] > 0:
            probs = chains.advance(probs, landmark.chain, horizons[place] - reached)
            ahead[:, place], reached = probs, horizons[place]
    return ahead


def _by_clock(landmark: Landmark, times: np.ndarray, seed: int) -> Ahead:
    """Return the state probabilities at each time, for steps that last as long as the clock."""
    model, clock = landmark.model, landmark.model.clock
    parts, compiled = renewal.clock_parts(model), landmark.compiled
    # Where all lengths are whole units, a time lies safely between two of their sums.
    units = {
        unit
        for part in parts
        for factor in (part.factors() if part is not None else ())
        for column, unit in factor.measures().items()
        if column in clock
    }
    if None not in units:
        unit = min(filter(None, units))
        times = (np.floor(times / unit + 1e-9) + 0.5) * unit

    column, waited = landmark.open_step()
    panel, is_alive = landmark.panel, landmark.now[:, : model.n_states].any(1)
    is_open = ~np.isnan(waited) & is_alive
    if (is_later := is_open & (panel.lengths > 1)).any():
        landmark.step_back(np.flatnonzero(is_later))
    pairs, now = landmark.pairs(np.arange(len(waited))), landmark.now
    pairs[is_open & ~is_later] = now[is_open & ~is_later, None] * np.eye(now.shape[1])
    ahead = np.repeat(now[:, None], len(times), 1)
    is_to_come = [c != column and panel.is_blank(c)[panel.lasts[is_open]].any() for c in clock]
    # An entry that would have followed the last visit at once is known not to have happened.
    is_ruled_out = [False] * model.n_states + [
        any(m and m.has_zero_mass for c in clock for m in margins_of(endpoint.emission, c))
        for endpoint in model.endpoints
    ]

    terms, patterns = distinct(landmark.terms(parts), len(waited))
    n_draws = _n_draws(patterns)
    for pattern in np.unique(patterns[is_alive]):
        at_pattern = compiled.clock_parts([matrix[pattern : pattern + 1] for matrix in terms])
        cells = renewal.draw_lengths(at_pattern, clock, n_draws, seed, compiled.program)
        members = patterns == pattern
        lengths, step = cells.sum(0), None
        if (resuming := is_open & members).any():
            longest = waited[resuming].max() + 2 * times.max() + np.finfo(float).eps
            drawn = cells[clock.index(column)], cells[np.array(is_to_come)].sum(0)
            step = renewal.OpenStep.of(at_pattern, column, longest, *drawn, compiled.program)
        for place, time in enumerate(np.maximum(times, 1e-300)):
            masses = renewal.on_grid(lengths, time)[None]
            fresh = masses.copy()
            fresh[0, :, 0] -= (lengths == 0).mean(1) * is_ruled_out

            @functools.lru_cache(1)
            def solution(chains: tuple[int, ...], masses: np.ndarray = masses) -> np.ndarray:
                return renewal.solve(landmark.chains.matrices[[*chains]], masses, model.n_states)

            for resumes in (False, True):
                chosen = np.flatnonzero(is_alive & members & (is_open == resumes))
                chosen = chosen[np.argsort(landmark.chain[chosen], stable=True)]
                for rows in batches(chosen, 20 * pairs[0].size):
                    chains, chain = np.unique(landmark.chain[rows], return_inverse=True)
                    first = step.left_after(waited[rows], time) if step and resumes else fresh
                    probs = renewal.at_horizon(pairs[rows], first, solution(tuple(chains)), chain)
                    ahead[rows, place] = probs.clip(0) / probs.sum(1, keepdims=True)
    return ahead


def _measurements(
    landmark: Landmark, ahead: Ahead, levels: np.ndarray, seed: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and values of each of the table's columns about the measurements."""
    hidden, compiled = landmark.model.n_states, landmark.compiled
    terms, patterns = distinct(landmark.terms(landmark.model.emission), len(ahead))
    states = (patterns[:, None] * hidden + np.arange(hidden)).repeat(ahead.shape[1], 0)
    living = ahead[..., :hidden].reshape(-1, hidden)

    by_column: dict[tuple[str, bool], list[tuple[np.ndarray, Level | AbstractMarginal]]] = {}
    for column, probs, part in marginals(
        compiled.emission(terms), states.max() + 1, compiled.program, _n_draws(patterns), seed
    ):
        by_column.setdefault((column, isinstance(part, Level)), []).append((probs, part))
    for (column, _), mixture in by_column.items():
        weights = np.array([living * probs[states] for probs, _ in mixture])
        totals = weights.sum((0, 2))
        rows, parts = np.flatnonzero(totals > 0), [part for _, part in mixture]
        weights = weights[:, rows] / totals[rows, None]
        for name, values in _describe(column, parts, weights, states[rows], levels).items():
            on_all_rows = np.full(len(living), np.nan)
            on_all_rows[rows] = values
            yield name, on_all_rows


def _describe(
    column: str,
    parts: list[Level | AbstractMarginal],
    weights: Float[np.ndarray, "parts rows hidden"],
    states: Int[np.ndarray, "rows hidden"],
    levels: Float[np.ndarray, " levels"],
) -> dict[str, Float[np.ndarray, " rows"]]:
    """Return the probability of each level of a mixture, or else its mean and quantiles."""
    table: dict[str, np.ndarray] = {}
    for part, shares in zip(parts, weights, strict=True):
        if isinstance(part, Level):
            name, values = f"{column}={part.value}", 1.0
        else:
            name, values = f"{column}_mean", np.where(shares > 0, part.means()[states], 0)
        table[name] = table.get(name, 0) + (shares * values).sum(1)
    if levels.size and (numeric := [part for part in parts if not isinstance(part, Level)]):
        quantiles = np.empty((len(states), len(levels)))
        for rows in batches(np.arange(len(states)), states.shape[1] * len(levels)):
            quantiles[rows] = mixture_quantiles(numeric, weights[:, rows], states[rows], levels)
        table |= {f"{column}_q{100 * u:g}": q for u, q in zip(levels, quantiles.T, strict=True)}
    return table
