"""Restarts, and the choice among their maxima."""

import functools
import numbers
from collections.abc import Sequence

import jax
import numpy as np

from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting import degeneracy
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.quasi_newton import QuasiNewton
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Run, Settings
from copulahmm_jax.fitting.solvers import AbstractSolver
from copulahmm_jax.fitting.starts import check_estimable, forgotten, start_from
from copulahmm_jax.model.cores import in_parallel
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.prepared import SMALL, Data, Prepared, prepare
from copulahmm_jax.model.reorder import in_standard_order, interchangeable, reorder_states

# All starts take the first number of steps, and the better half the second. A start that is behind
# early can still win, so on small data, where steps are cheap, they all go further.
HEATS = (12, 30)
HEATS_ON_SMALL_DATA = (30, 60)
# In a heat, a start pauses this many nats from its maximum.
NEAR = 1e-3
FINALISTS = 3


def fit(
    model: HMM,
    data: Data,
    *,
    solver: AbstractSolver | None = None,
    restarts: int | Sequence[HMM] | None = None,
    seed: int = 0,
    penalty: float | None = None,
    tol: float = 1e-6,
    max_iter: int = 5000,
    progress: bool | Report | None = None,
) -> Fit:
    """Estimate the model's parameters by maximum likelihood.

    Args:
        model: What is left out is started from the data; what is given is the start.
        data: A `Panel`, or the result of `prepare`.
        solver: By default `QuasiNewton()`.
        restarts: A number of starts, of which the most promising are run to the end, or a list of
            models, which all are. By default a complete model is one start; an incomplete one gets
            10, and up to 40 on small data. With a count, a complete model is the first start.
        seed: The same seed gives the same fit.
        penalty: Pseudo-rows for every state, 0 for none. By default the result is the best interior
            maximum, and only a state or branch without one keeps a single pseudo-row.
        tol: A monotone solver stops when less than this many nats remain to be gained, and any
            other when its parameters move by less.
        max_iter: The most steps of one start.
        progress: Whether to show a bar (by default, on a terminal), or a function of the share of
            the work done and a line of status.
    """
    _check_options(solver, restarts, penalty, tol, max_iter)
    data = prepare(model, data)
    check_estimable(model, data)
    settings = Settings(solver or QuasiNewton(), penalty, tol, max_iter, jax.random.key(seed))
    with reporting(progress, "Fitting") as report:
        templates, starts = _starts(model, data, restarts, seed)
        no_units = np.zeros(len(degeneracy.unit_states(model)), bool)
        runs = [Run(start, data, settings, no_units) for start in starts]
        heats = HEATS_ON_SMALL_DATA if data.n_cells <= SMALL else HEATS
        is_screened = len(runs) > FINALISTS and not isinstance(restarts, Sequence)
        finished = _race(runs, heats if is_screened else (), report)
    winner = min(finished, key=lambda number: runs[number].rank())
    return _result(runs, winner, templates[winner], data, settings)


def _check_options(
    solver: object, restarts: object, penalty: float | None, tol: float, max_iter: int
) -> None:
    if solver is not None and not isinstance(solver, AbstractSolver):
        raise ModelError(f"solver must be a solver such as EM(), but is {solver!r}.")
    count = len(restarts) if isinstance(restarts, Sequence) else restarts
    if count is not None and not (isinstance(count, numbers.Integral) and int(count) >= 1):
        raise ModelError(f"restarts must be a positive count or a list of models: {restarts!r}.")
    if not (0 <= (penalty or 0) < np.inf and tol >= 0 and max_iter >= 1):
        raise ModelError("penalty and tol cannot be negative, and max_iter must be at least 1.")


def _starts(
    model: HMM, data: Prepared, restarts: int | Sequence[HMM] | None, seed: int
) -> tuple[list[HMM], list[HMM]]:
    """Each start as the user wrote it, and completed."""
    if isinstance(restarts, Sequence):
        templates = blanks = list(restarts)
        for start in templates:
            check_model(start)
            if start.n_parameters != model.n_parameters:
                raise ModelError(
                    f"A start has {start.n_parameters} parameters and the model {model.n_parameters}"
                    ". Give them the same parts, zeros and fixed values."
                )
    else:
        if restarts is None:
            is_unique = model.is_complete or model.n_states == 1
            restarts = 1 if is_unique else int(np.clip(100_000 // data.source.panel.n_rows, 10, 40))
        blank = forgotten(model) if model.is_complete else model
        templates, blanks = [model] * restarts, [model] + [blank] * (restarts - 1)
    keys = np.random.default_rng(seed).integers(2**32, size=(len(blanks), 2), dtype=np.uint32)
    starts = [
        blank if blank.is_complete else start_from(blank, data, key, guide=template)
        for blank, template, key in zip(blanks, templates, keys, strict=True)
    ]
    return templates, starts


def _race(runs: list[Run], heats: tuple[int, ...], report: Report) -> list[int]:
    """Advance the runs in place, and return the numbers of those that were taken to the end."""
    alive = list(range(len(runs)))
    done = iter(np.linspace(0, 1, len(runs) + bool(heats) * (len(runs) // 2 + FINALISTS + 1) + 1)[1:])

    def tell(number: int) -> None:
        best = max(run.objective for run in runs)
        report(float(next(done, 1)), f"start {number + 1} of {len(runs)}, best so far {best:,.2f}")

    def finish(number: int) -> None:
        runs[number] = runs[number].finish()
        tell(number)

    def advance(number: int, steps: int) -> None:
        runs[number].advance(steps, NEAR)
        tell(number)

    for heat, steps in enumerate(heats):
        alive = alive[: max(len(runs) >> heat, FINALISTS)]
        in_parallel(functools.partial(advance, steps=steps), alive)
        alive.sort(key=lambda number: runs[number].rank())

    if not heats:
        in_parallel(finish, alive)
        return alive
    finalists: list[int] = []
    while alive:
        in_parallel(functools.partial(advance, steps=runs[0].settings.max_iter), alive[:FINALISTS])
        finalists, alive = finalists + alive[:FINALISTS], alive[FINALISTS:]
        # Go on only for a start that might avoid the best one's collapse.
        flaws = min(runs[number].rank()[:2] for number in finalists)
        alive = [number for number in alive if runs[number].rank()[:2] < flaws]
    # Only the leader needs its last digits, unless it loses the lead on the way.
    finished: list[int] = []
    while (leader := min(finalists, key=lambda number: runs[number].rank())) not in finished:
        finish(leader)
        finished.append(leader)
    return finished


_UNFINISHED = {
    "max_iter": "The fit did not converge in {steps} steps. Raise max_iter, or go on from `.model`.",
    "stalled": "The fit did not converge: it stalled before reaching a maximum. Try other starts, "
    "or fewer states.",
}


def _result(runs: list[Run], winner: int, template: HMM, data: Prepared, settings: Settings) -> Fit:
    run = runs[winner]
    if run.status == "failed" or run.statistics is None or run.health is None:
        raise ModelError(
            "Every start ran into a log-likelihood that is not finite. Rescale columns of extreme "
            "size, give other starting values, or use the default solver."
        )
    is_labelled = data.source.panel.state is not None
    order = in_standard_order(run.model, [] if is_labelled else interchangeable(template))
    notes = [_UNFINISHED[run.status].format(steps=run.steps)] if run.status in _UNFINISHED else []
    notes += degeneracy.describe(
        run.model, run.statistics, run.health, run.penalised, run.collapsed, order
    )
    is_sorted, visits = (np.diff(order) > 0).all(), np.asarray(run.statistics.visits)
    objective, passes, seconds = map(list, zip(*run.history, strict=True))
    return Fit(
        model=run.model if is_sorted else reorder_states(run.model, order),
        log_likelihood=float(run.statistics.log_likelihood),
        n=data.source.n_visits,
        n_subjects=float(data.source.panel.weight.sum()),
        converged=run.status == "converged",
        passes=sum(each.passes for each in runs),
        warnings=notes,
        solver=type(settings.solver).__name__,
        visits=[*visits[order].tolist(), *visits[len(order) :].tolist()],
        trace_columns={"objective": objective, "passes": passes, "seconds": seconds},
        restart_columns={
            "objective": [each.objective for each in runs],
            "status": ["dropped" if each.status == "running" else each.status for each in runs],
            "converged": [each.status == "converged" for each in runs],
            "penalised": [bool(each.penalised.any()) for each in runs],
            "steps": [each.steps for each in runs],
            "passes": [each.passes for each in runs],
            "chosen": [number == winner for number in range(len(runs))],
        },
        data=data,
    )
