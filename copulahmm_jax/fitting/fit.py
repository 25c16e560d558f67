"""Fitting one model by maximum likelihood, or for its posterior mode."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray, ScalarLike

from copulahmm_jax.engine.decoding import closing_weights, decode
from copulahmm_jax.engine.executor import Devices
from copulahmm_jax.engine.prepared import Data, Prepared, for_fitting, prepare
from copulahmm_jax.engine.rows import MarginalViterbi, Viterbi
from copulahmm_jax.errors import Message, ModelError
from copulahmm_jax.fitting.accuracy import within_tolerance
from copulahmm_jax.fitting.moves import make_moves
from copulahmm_jax.fitting.multistart import (
    MultiStart,
    check_restarts,
    for_starts,
    new_search,
    run_starts,
)
from copulahmm_jax.fitting.notes import describe
from copulahmm_jax.fitting.priors import check_priors_met, keeps_prior
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.ranges import ranges_of
from copulahmm_jax.fitting.result import Cell, Fit
from copulahmm_jax.fitting.run import NOT_FINITE, Run, Settings, Status, settings_seed
from copulahmm_jax.fitting.smoothing import smoothed
from copulahmm_jax.fitting.solvers.base import AbstractSolver
from copulahmm_jax.fitting.standard_form import (
    in_order,
    in_standard_form,
    unlabelled_states,
)
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import in_standard_order
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.parameters.log_prior import PriorFunction


def fit(
    model: HMM,
    data: Data,
    *,
    solver: AbstractSolver | None = None,
    restarts: int | Sequence[HMM] | None = None,
    seed: int | PRNGKeyArray = 0,
    penalty: float | None = None,
    prior: Callable[[HMM], ScalarLike] | None = None,
    tol: float = Settings.tol,
    max_iter: int = Settings.max_iter,
    devices: Devices = None,
    progress: bool | Report | None = None,
) -> Fit:
    """Estimate the model's parameters by maximum likelihood or, under priors, the posterior mode.

    Args:
        model: What is left out is started from the data; what is given is the start. If
            closing rows hold an open `gap`, its margins are censored there, and an endpoint whose
            rows hold one gets a margin for it.
        data: A `Panel`, or the result of `prepare`.
        solver: By default `QuasiNewton()`, or `Direct()` for an emission with a `module`.
        restarts: A number of starts, of which the most promising are run to the end, or a list of
            models, which all are. By default a complete model is one start; an incomplete one gets
            8, and up to 64 until enough agree. With a count, a complete model is the first start.
            Where starts disagree, the best goes on by dropping a state and splitting another.
        seed: A whole number or a JAX key. The same seed gives the same fit.
        penalty: Pseudo-rows for every state, 0 for none. By default the result is the best interior
            maximum, and only a state or branch without one keeps a single pseudo-row.
        prior: A function of the model that gives a log density, in natural units. It adds to any
            `prior` of a parameter. JAX must be able to trace it, and a saved fit does not hold it.
        tol: A monotone solver stops when less than this many nats remain to be gained, and any
            other when its parameters move by less.
        max_iter: The most steps of one start.
        devices: A count or a list of devices, among which the subjects are shared. Under
            `jax.distributed`, every process passes its own subjects and `jax.devices()`.
        progress: Whether to show a bar (by default, on a terminal), or a function of the share of
            the work done and a line of status.
    """
    instead = "To fit inside a trace, loop over em_step, or over a solver's init and step."
    check_not_traced("fit", model, data, restarts, seed, penalty, tol, instead=instead)
    check_restarts(restarts)
    settings = Settings(
        solver, settings_seed(seed), penalty, tol, max_iter, prior=PriorFunction.of(prior)
    )
    model = for_fitting(model, data)
    if isinstance(restarts, Sequence):
        restarts = [for_fitting(start, data) for start in restarts]
    data = prepare(model, data, devices=devices)
    search = new_search(model, model, for_starts(model, data, restarts), settings)
    with reporting(progress, "Fitting") as report:
        search = run_starts(search, restarts, report)
        if not isinstance(restarts, Sequence):
            search = make_moves(search, report)
    return to_fit(search)


def to_fit(search: MultiStart) -> Fit:
    """Return the search's best run as a `Fit`, or raise the reason why every run failed."""
    search = within_tolerance(search)
    run, data = search.best, search.data
    check_priors_met(run)
    if run.status is Status.FAILED and run.error != NOT_FINITE:
        raise ModelError(run.error)
    if run.status is Status.FAILED or run.statistics is None or run.diagnostics is None:
        raise ModelError(
            "Every start ran into a log-likelihood that is not finite. Rescale columns "
            "of extreme size, "
            + Message(
                "give other starting values, or use the default solver.", "or try another --seed."
            )
        )
    search = in_standard_form(search)
    search, order, spline_columns, unsmoothed = smoothed(search, _standard_order(search))
    run, panel, totals = search.best, data.source.panel, data.source.totals
    assert run.statistics is not None and run.diagnostics is not None
    notes = describe(search, order)
    visits = (np.asarray(run.statistics.visits) - closing_weights(run.model, data)).clip(0)
    objective, passes, seconds = map(list, zip(*run.history, strict=True))
    log_joint = functools.partial(_viterbi_log_joint, run.model, data)
    if data.executor.spans_hosts:  # It takes every process, and later one alone might ask for it.
        log_joint = functools.partial(float, log_joint())
    return Fit(
        model=in_order(run.model, order),
        log_likelihood=float(run.statistics.log_likelihood),
        n=totals.weight_scale * totals.visits,
        n_subjects=totals.weight_scale * totals.subjects,
        weight_scale=totals.weight_scale,
        converged=run.status is Status.CONVERGED,
        passes=sum(run.passes for run in search.runs),
        warnings=[*notes, *unsmoothed],
        solver=type(run.solver).__name__,
        visits=[*visits[order].tolist(), *visits[run.model.n_states :].tolist()],
        trace_columns={"objective": objective, "passes": passes, "seconds": seconds},
        restart_columns=_restart_columns(search),
        spline_columns=spline_columns,
        data=data if search.padded is search.model else prepare(search.model, panel),
        settings=search.settings,
        pseudo_rows=_pseudo_rows(run, order),
        roles=panel.roles,
        reading=panel.reading,
        ranges=ranges_of(run.model, data),
        viterbi_log_joint=log_joint,
    )


def _standard_order(search: MultiStart) -> Int[np.ndarray, " states"]:
    """Return the order that sorts the states which the model and the data leave unlabelled."""
    order = in_standard_order(search.best.model, unlabelled_states(search, search.as_written))
    return order if keeps_prior(search.best.model, order, search.data) else np.sort(order)


def _restart_columns(search: MultiStart) -> dict[str, list[Cell]]:
    runs = search.runs
    return {
        "objective": [run.objective for run in runs],
        "status": ["dropped" if run.status is Status.RUNNING else run.status.value for run in runs],
        "converged": [run.status is Status.CONVERGED for run in runs],
        "penalised": [bool(run.penalised.any()) for run in runs],
        "steps": [run.steps for run in runs],
        "passes": [run.passes for run in runs],
        "chosen": [run is search.best for run in runs],
        "error": [run.error for run in runs],
    }


def _pseudo_rows(
    run: Run, order: Int[np.ndarray, " states"]
) -> list[Float[np.ndarray, " states"]] | None:
    """Return each factor's pseudo-rows, with the hidden states in `order`, or None if all are 0."""
    by_factor = [np.asarray(prior.rows) for prior in run.data.objective.priors.emission]
    if not any(rows.any() for rows in by_factor):
        return None
    n_hidden = len(by_factor) - sum(e.emission.n_factors for e in run.model.endpoints if e.emission)
    return [rows[order] for rows in by_factor[:n_hidden]] + by_factor[n_hidden:]


def _viterbi_log_joint(model: HMM, data: Prepared) -> float:
    """Return log p(data, Viterbi paths), conditional on any `given` rows."""
    task = MarginalViterbi() if model.n_effects else Viterbi()
    joint = float(np.asarray(decode(task, model, data)[1], float).sum())
    joint = float(data.executor.over_hosts(np.array(joint)))
    given = data.objective.e_step(model).given if data.objective.given else None
    return joint if given is None else joint - float(given.log_likelihood)
