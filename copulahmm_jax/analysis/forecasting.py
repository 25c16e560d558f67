"""What happens to each subject next, given their own past."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike

from copulahmm_jax.analysis import feedback, measurements, renewal
from copulahmm_jax.analysis.first_passage import (
    MAX_HORIZONS,
    read_horizons,
)
from copulahmm_jax.analysis.posterior import Posterior
from copulahmm_jax.analysis.prognosis import Ahead, Prognosis, Share
from copulahmm_jax.analysis.summaries import Covariates, model_of
from copulahmm_jax.analysis.uncertainty import check_level, check_method
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.times import TimeLike
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.prepared import Data, panel_of
from copulahmm_jax.errors import DataError, Message, ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.model.hmm import HMM, on_template
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.draws import as_seed

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS, MAX_CELLS = 10_000_000, 200_000_000
# A posterior's forecast mixes so many of its draws, evenly spaced.
N_DRAWS = 200


def forecast(
    model: HMM | Fit | Posterior,
    data: Data,
    *,
    steps: ArrayLike | None = None,
    times: ArrayLike | None = None,
    covariates: "Covariates | pd.DataFrame" = None,
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    since: TimeLike | None = None,
    visits: bool = False,
    level: float | None = None,
    method: Method = "auto",
    seed: int | PRNGKeyArray = 0,
) -> "pd.DataFrame":
    """A table with a row for each subject and `horizon`, counted from the subject's last row.

    `state_0`, `state_1`, ... and the cumulative `risk_<endpoint>` sum to 1. Given that the subject
    is alive, a numeric column y has `y_mean` and `y_q5`, `y_q50`, ..., and a gate or categorical
    column has `y=level`. These are NaN for a subject who has reached an endpoint.

    Latent classes are weighted by their probabilities given the subject's past.

    Where a lag lies in the future, the forecast is over simulated paths that feed their values
    back. In continuous time the subject's next visits are then at the `times`.

    Args:
        model: A complete model, or a `Fit`. It need not have seen these subjects. With a
            `Posterior` the forecast is the posterior predictive one, from 200 of its draws.
        data: Their past, such as `panel.until(landmark)`. Without an endpoint's column, nobody
            has reached it.
        steps: A count n for 1 to n steps, or a list of steps. By default 1. The first finishes a
            step that a closing row leaves open.
        times: A length of time or a list of them. It needs `ContinuousTime` or a `clock`.
        covariates: Values from now on, by column: one, or one for each subject. A path such as
            `{0: "on", 2: "off"}` has those from each horizon on. Any other covariate keeps the
            subject's last known value. One that advances goes on from its value.
        quantiles: The probabilities of the quantiles.
        since: Under `ContinuousTime`, the time or date from which `times` count, and until which
            every subject without an endpoint or a closing row is known to have been alive.
        visits: Whether to add `expected_visits`, the mean number of further visits by the horizon.
            It needs a chain in steps.
        level: For a `Fit` or a `Posterior`, the confidence of an interval for each risk and for
            the visits, such as 0.95. It adds `risk_<endpoint>_lower`, and so on.
        method: How a `Fit` finds those intervals, as in `Fit.parameters`. Times by a `clock` always
            take the bootstrap.
        seed: A whole number or a JAX key, for the draws behind a `clock`, lags or your emission.
    """
    import pandas as pd

    source, (model, *others) = model, models_of(model)
    instead = "filtered() and transition_probabilities() can be traced."
    check_not_traced(
        "forecast", model, data, steps, times, covariates, since, seed, instead=instead
    )
    if not (isinstance(seed := as_seed(seed), int | np.integer) and seed >= 0):
        raise ModelError(f"seed must be a whole number from 0, or a JAX key: {seed!r}.")
    horizons, levels = _horizons(model, steps, times, since), np.ravel(quantiles)
    if levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ModelError(f"quantiles must lie between 0 and 1, as (0.05, 0.95): {quantiles!r}.")
    check_reads_states(source, panel_of(data))
    ids = panel_of(data).ids
    _check_size(len(ids) * len(horizons), 1)
    is_timed = model.template.transitions.is_timed
    by_clock = times is not None and not is_timed
    if visits and is_timed:
        raise ModelError(
            "ContinuousTime does not model when visits happen, so it cannot count them. Leave out "
            'visits, or model the gaps in a chain of steps, as in HMM(..., clock="gap").'
        )
    if level is not None:
        _check_intervals(source, level, method, by_clock, bool(model.endpoints) or visits)
    prognosis = Prognosis(model, data, covariates, by_clock, horizons.max())
    landmark, levels = prognosis.landmarks[0], np.unique(levels)
    is_drawn, is_chain_drawn = feedback.drawn_horizons(landmark, horizons)
    if model.has_members and is_drawn.any():
        raise ModelError(
            "Under latent classes or random effects, a forecast does not feed lags back. Forecast "
            "only the next visit, or use simulate()."
        )
    feedback.check_options(is_drawn, is_chain_drawn, bool(others), level is not None or visits)
    # Where the states are drawn, the exact work stops at the last horizon before.
    exact = np.where(is_chain_drawn, horizons[~is_chain_drawn].max(initial=0), horizons)
    states = [f"state_{state}" for state in range(model.n_states)]
    states += [f"risk_{endpoint.column}" for endpoint in model.endpoints]
    states += ["expected_visits"] * bool(visits)
    uncertain = states[model.n_states :] * (level is not None)
    limits = [f"{name}_{end}" for name in uncertain for end in ("lower", "upper")]
    names = [*states, *limits, *measurements.names(landmark, levels)]
    keys = [prognosis.panel.id_column or "id", "horizon"]
    if len({*keys, *names}) < len(keys + names):
        raise ModelError(f"The forecast's columns {keys + names} clash. Rename one.")
    n_held = 2 * len(others) * len(states) + len(uncertain) * max(N_DRAWS, 2 * model.n_parameters)
    _check_size(len(ids) * len(horizons), len(keys + names) + n_held)

    # Everything is computed in batches, straight into the table's own memory.
    values = np.empty((len(names), len(ids), len(horizons)))
    ahead, ends, measured = np.split(values, [len(states), len(states + limits)])

    def fill(prognosis: Prognosis, ahead: Ahead) -> list[Share]:
        if since is not None:
            prognosis.alive_at(since)
        return prognosis.fill(exact, seed, ahead)

    def prognosis_of(draw: HMM) -> Prognosis:
        return Prognosis(draw, data, covariates, by_clock, horizons.max())

    by_draw = np.empty((1 + len(others), *ahead.shape)) if others else ahead[None]
    shares = fill(prognosis, by_draw[0])
    for draw, own in zip(others, by_draw[1:], strict=True):
        added = fill(prognosis_of(draw), own)
        if not model.has_members:  # All draws read the covariates alike.
            added = [added[0]._replace(future=shares[0].future, elapsed=shares[0].elapsed)]
        shares += added
    if others:
        ahead[:] = by_draw.mean(0)

    def outcomes_of(draw: HMM) -> Ahead:
        fill(prognosis_of(draw), own := np.empty_like(ahead))
        return own[model.n_states :]

    if level is not None:
        drawn = by_draw[:, model.n_states :]
        if isinstance(source, Fit) and not by_clock:
            highest = np.ones_like(drawn[0])
            highest[len(model.endpoints) :] = np.inf
            found = source.estimate(outcomes_of, method, level=level, bounds=(0, highest.ravel()))
            ends[::2], ends[1::2] = (
                found[["lower", "upper"]].to_numpy().T.reshape(2, *highest.shape)
            )
        else:
            # The draws behind a clock leave a risk too rough for derivatives.
            if isinstance(source, Fit):
                drawn = np.array([outcomes_of(draw) for draw in source.default_bootstrap.models])
            ends[::2], ends[1::2] = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2], axis=0)
    is_moving = landmark.future.moves(landmark.model.emission)
    for some in (
        [slice(h, h + 1) for h in np.flatnonzero(~is_drawn)] if is_moving else [slice(None)]
    ):
        measurements.describe(_living(shares, some), levels, seed, measured[..., some])
    if is_drawn.any():
        drawn = feedback.by_simulation(landmark, horizons, is_drawn, levels, seed)
        measured[..., is_drawn] = drawn.measurements
        if is_chain_drawn.any():
            ahead[..., is_chain_drawn] = drawn.states[..., is_chain_drawn[is_drawn]]
    del landmark, prognosis, shares
    table = pd.DataFrame(values.reshape(len(names), -1).T, columns=pd.Index(names), copy=False)
    table.insert(0, keys[0], ids.repeat(len(horizons)))
    table.insert(1, keys[1], np.tile(horizons, len(ids)))
    return table


def _living(shares: list[Share], horizons: slice) -> list[measurements.Living]:
    """Return the hidden states' part of the shares, at horizons with the same covariates."""
    terms, living = {}, []
    for compiled, future, subjects, probs, elapsed in shares:
        if future not in terms:
            terms[future] = future.terms(future.model.emission, elapsed[:, horizons][:, 0])
        hidden = probs[: future.model.n_states, :, horizons]
        living.append(measurements.Living(compiled, terms[future], subjects, hidden))
    return living


def _check_intervals(
    source: HMM | Fit | Posterior, level: float, method: str, by_clock: bool, has_outcome: bool
) -> None:
    """Raise unless the forecast can have intervals by this method."""
    check_level(level)
    check_method(method)
    if isinstance(source, HMM):
        raise ModelError("A model's parameters are known, so level needs a Fit or a Posterior.")
    if not has_outcome:
        raise ModelError("level gives intervals for risks, and this model has no endpoint.")
    if isinstance(source, Posterior) and method != "auto":
        raise ModelError("A Posterior's intervals come from its draws. Leave out method.")
    if by_clock and method not in ("auto", "bootstrap"):
        raise ModelError(
            f'Times by a clock come from random draws, which method="{method}" cannot '
            'differentiate. Use method="bootstrap", or forecast by steps.'
        )
    if isinstance(source, Fit):
        source.own_data()


def check_reads_states(source: HMM | Fit | Posterior, panel: Panel) -> None:
    """Raise if a fit has only known states to go by, and the panel leaves their column unread."""
    if not isinstance(source, Fit) or source.model.factors() or panel.state is not None:
        return
    if (column := (source.roles or {}).get("state")) and panel.has_column(column):
        raise DataError(
            f"This fit has no measurements and read its states from {column!r}, which this panel "
            f"does not name as its `state`. Write Panel.from_frame(..., state={column!r}), or drop "
            "the column to forecast without it."
        )


def models_of(source: HMM | Fit | Posterior) -> list[HMM]:
    """Return the models whose forecasts are averaged: a posterior's draws, or the only one."""
    if not isinstance(source, Posterior):
        return [model_of(source)]
    free = source.free.reshape(-1, source.free.shape[-1])
    places = np.linspace(0, len(free) - 1, min(N_DRAWS, len(free))).round().astype(int)
    return [Coordinates(source.model).at(free[place]) for place in places]


def _check_size(n_rows: int, n_columns: int) -> None:
    if n_rows > MAX_ROWS or n_rows * n_columns > MAX_CELLS:
        raise ModelError(
            f"A forecast has at most {MAX_ROWS:,} rows and {MAX_CELLS:,} cells, but this one would "
            f"have {n_rows:,} rows{f' of {n_columns} columns' * (n_columns > 1)}. Split the "
            "subjects, or ask for fewer horizons or quantiles."
        )


@on_template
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
        check_has_time(model, "times", " Otherwise give steps.")
        return read_horizons(times, "times", are_steps=False).ravel()
    counts = read_horizons(1 if steps is None else steps, "steps", are_steps=True)
    if not counts.ndim and counts > MAX_HORIZONS:
        raise ModelError(f"steps={steps} means every step up to it. For that one, give [{steps}].")
    return counts if counts.ndim else np.arange(min(int(counts), 1), int(counts) + 1)


@on_template
def check_has_time(model: HMM, work: str, otherwise: str = "") -> None:
    """Raise unless the model can forecast by time, which `work` needs."""
    if model.transitions.is_timed:
        return
    if not model.clock:
        raise ModelError(
            f"{work} needs ContinuousTime, or the columns that add up to the time between rows, "
            'as in HMM(..., clock=["gap", "stay"]). '
            f"{type(model.transitions).__name__} alone counts steps.{otherwise}"
        )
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
