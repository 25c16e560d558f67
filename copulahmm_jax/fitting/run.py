"""One start on its way to a maximum: an immutable record, and the host's decisions about it."""

import enum
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from copulahmm_jax.engine import metric
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.engine.rows import check_possible
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting import degeneracy, loop, ridges
from copulahmm_jax.fitting.degeneracy import Diagnostics
from copulahmm_jax.fitting.loop import Criteria, Monitor, Outcome, State
from copulahmm_jax.fitting.priors import under_function
from copulahmm_jax.fitting.solvers.base import AbstractSolver, check_solver, is_monotone
from copulahmm_jax.fitting.solvers.plain import EM
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.draws import as_seed
from copulahmm_jax.numerics.packed import fetched
from copulahmm_jax.parameters.log_prior import PriorFunction
from copulahmm_jax.parameters.modules import StoredModule
from copulahmm_jax.parameters.regression import at_centre
from copulahmm_jax.parameters.scoring import AbstractScoredTerm

# Only the best run goes nearer to its maximum than this many nats.
PAUSE_GAIN = 1e-3
# It pauses at these too, to see how far it moves for the last gains.
LATER_PAUSES = (1e-4, 1e-5)
NOT_FINITE = "The log-likelihood is not finite."
_IMPOSSIBLE = (
    "The solver moved to a model under which the data have probability 0. Take smaller steps, or "
    "use the default solver."
)


@dataclass(frozen=True)
class Settings:
    """The options of `fit` that every run shares."""

    solver: AbstractSolver | None = None
    seed: int = 0
    penalty: float | None = None
    tol: float = 1e-6
    max_iter: int = 5000
    prior: PriorFunction | None = None

    def __post_init__(self) -> None:
        if self.solver is not None:
            check_solver(self.solver)
        if not (isinstance(self.seed, int | np.integer) and 0 <= self.seed < 2**31):
            raise ModelError(f"seed must be a whole number from 0 to 2**31 - 1: {self.seed!r}.")
        if not (0 <= (self.penalty or 0) < np.inf and self.tol >= 0 and self.max_iter >= 1):
            raise ModelError("penalty and tol cannot be negative, and max_iter must be at least 1.")


def settings_seed(seed: int | PRNGKeyArray) -> int:
    """Return a whole number as it is, and for a JAX key a number that `Settings` accepts."""
    is_key = isinstance(seed, jax.Array) and (seed.ndim > 0 or seed.dtype.name.startswith("key"))
    return as_seed(seed) % 2**31 if is_key else as_seed(seed)


class Status(enum.Enum):
    """Whether a run can go on and, if not, how it ended."""

    RUNNING = "running"
    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    STALLED = "stalled"
    COLLAPSED = "collapsed"
    FAILED = "failed"


class Entry(NamedTuple):
    """The objective after a step, and the passes and seconds that the run had used by then."""

    objective: float
    passes: int
    seconds: float


class Rank(NamedTuple):
    """The key that sorts runs, best first."""

    # 2 if the run failed, 1 if it stopped at a collapse, and otherwise 0, followed by the number
    # of its states that are empty or collapsed.
    flaws: tuple[int, int]
    # Minus the objective, plus a charge for states that rest on few rows.
    loss: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """The record of one start. The functions of this module return it changed.

    Under the default penalty, a unit that collapses gets one pseudo-row and the run goes on.
    `history` then begins again, as it does when a rate is moved off 0.
    """

    start: HMM
    settings: Settings
    # Without any penalty, and with the penalty in force.
    plain_data: Prepared
    data: Prepared
    # The units that the chain can enter, and those that have a pseudo-row because they collapsed.
    open_units: Bool[np.ndarray, " units"]
    penalised: Bool[np.ndarray, " units"]
    solver: AbstractSolver
    state: State
    status: Status = Status.RUNNING
    # Why it failed.
    error: str = ""
    steps: int = 0
    passes: int = 0
    seconds: float = 0.0
    history: tuple[Entry, ...] = ()
    statistics: Statistics | None = None
    diagnostics: Diagnostics | None = None
    # The free coordinates that were found to run to infinity.
    runaway: frozenset[int] = frozenset()

    @property
    def model(self) -> HMM:
        return self.state.model

    @property
    def objective(self) -> float:
        return self.history[-1].objective if self.history else -np.inf

    @property
    def weight_scale(self) -> float:
        """The factor that makes weights count as rows, and the objective as nats."""
        return self.plain_data.source.totals.weight_scale

    def is_paused(self, pause_gain: float) -> bool:
        """Return whether the solver expects to gain fewer nats than this."""
        return bool(self.state.monitor.remaining < pause_gain / self.weight_scale)

    @property
    def is_at_maximum(self) -> bool:
        """Whether it has converged, or has paused just short of that."""
        has_paused = self.status is Status.RUNNING and self.is_paused(PAUSE_GAIN)
        return has_paused or self.status is Status.CONVERGED

    @property
    def minor_units(self) -> Bool[np.ndarray, " units"]:
        """The units that hold under half of their state's rows."""
        if self.statistics is None or self.diagnostics is None:
            return np.zeros_like(self.penalised)
        visits = self.weight_scale * np.asarray(self.statistics.visits)
        return degeneracy.minor_units(self.model, visits, self.diagnostics)

    @property
    def recent_gain(self) -> float:
        """The gain over the later half of its steps, or infinity if `history` has just begun."""
        if len(self.history) < loop.SMALL_STEPS:
            return np.inf
        earlier = self.history[-min(self.steps // 2 + 1, len(self.history))]
        return self.weight_scale * (self.objective - earlier.objective)

    @property
    def collapsed(self) -> Bool[np.ndarray, " units"]:
        """The units whose collapse ended the run."""
        if self.diagnostics is None or self.status is not Status.COLLAPSED:
            return np.zeros_like(self.penalised)
        return np.asarray(self.diagnostics.collapsed)

    @property
    def batch_width(self) -> int:
        """How many runs like this one share a call of the device; 0 if the host steps each."""
        return loop.batch_width(self.model, self.data, self.solver)

    def rank(self) -> Rank:
        """Return the sort key: sound runs first, then the fewest lost states, then the highest."""
        if self.status is Status.FAILED or self.diagnostics is None:
            return Rank((2, 0), 0.0)
        has_collapsed, lost = int(self.status is Status.COLLAPSED), 0
        loss, is_minor = -self.weight_scale * self.objective, self.minor_units
        if self.settings.penalty is not None:
            return Rank((has_collapsed, 0), loss)
        if self.statistics is not None:
            visits = self.weight_scale * np.asarray(self.statistics.visits)
            lost = degeneracy.lost_states(self.model, visits, self.penalised & ~is_minor)
        # A rare branch takes no state away from the data, so only a spike in it is charged.
        _, is_narrow, _, rows, cost = map(np.asarray, self.diagnostics)
        is_charged = self.open_units & (~is_minor | (is_narrow & (rows > degeneracy.EMPTY)))
        return Rank((has_collapsed, lost), loss + float(cost[is_charged].sum()))


def begin(start: HMM, data: Prepared, settings: Settings) -> Run:
    """Return a run from `start` that has taken no step."""
    data = data if settings.prior is None else under_function(data, settings.prior)
    is_open, states = data.objective.is_open, degeneracy.unit_states(start)
    run = Run(
        start=start,
        settings=settings,
        plain_data=data,
        data=data,
        open_units=np.ones(len(states), bool) if is_open is None else np.asarray(is_open)[states],
        penalised=np.zeros(len(states), bool),
        solver=settings.solver or default_solver(start, data),
        state=State(start, None, Monitor.empty()),
    )
    return run if not settings.penalty else restart(run, start, run.penalised)


def default_solver(model: HMM, data: Prepared) -> AbstractSolver:
    """Return `QuasiNewton()`, or `Direct()` if an emission holds a module.

    EM's information, which the first builds on, says little about a network's weights.
    """
    parts = jax.tree.leaves(model.emissions(), is_leaf=lambda node: isinstance(node, StoredModule))
    has_module = any(isinstance(part, StoredModule) for part in parts)
    if not (has_module and data.executor.can_trace):
        return QuasiNewton()
    from copulahmm_jax.fitting.solvers.direct import Direct  # Other fits need not import optax.

    return Direct()


def restart(run: Run, model: HMM, penalised: Bool[np.ndarray, " units"]) -> Run:
    """Return the run at `model` with these units penalised, a new solver state and no history."""
    rows = (penalised if run.settings.penalty is None else run.settings.penalty) * run.open_units
    data, rows = run.plain_data, rows / run.weight_scale
    return replace(
        run,
        data=data.with_penalty(degeneracy.by_factor(model, rows)) if rows.any() else data,
        penalised=penalised,
        solver=run.settings.solver or default_solver(model, data),
        state=State(model, None, Monitor.empty()),
        status=Status.RUNNING,
        history=(),
    )


def advance(runs: Sequence[Run], until: int, pause_gain: float = 0) -> list[Run]:
    """Return each run once it has ended, taken `until` steps, or expects under `pause_gain` nats.

    The runs have one kind of model and solver, and their data differ at most in the weights.
    """

    def is_due(run: Run) -> bool:
        return run.status is Status.RUNNING and run.steps < until and not run.is_paused(pause_gain)

    runs = list(runs)
    while due := [place for place, run in enumerate(runs) if is_due(run)]:
        if width := runs[due[0]].batch_width:
            due = [place for place in due if isinstance(runs[place].solver, QuasiNewton)]
        due = due[: max(width, 1)]
        stepped = _to_next_decision([runs[place] for place in due], until, pause_gain)
        for place, run in zip(due, stepped, strict=True):
            runs[place] = run
    return runs


def advance_in_parallel(
    runs: Sequence[Run],
    until: int,
    pause_gain: float = 0,
    on_done: Callable[[int, Run], None] = lambda place, run: None,
) -> list[Run]:
    """Return what `advance` does, using every core. `on_done` is told of each run and its place."""
    size = max(runs[0].batch_width, 1)

    def advance_batch(first: int) -> list[Run]:
        batch = advance(runs[first : first + size], until, pause_gain)
        for place, run in enumerate(batch, first):
            on_done(place, run)
        return batch

    batches = runs[0].data.map(advance_batch, range(0, len(runs), size))
    return [run for batch in batches for run in batch]


def finish(run: Run) -> Run:
    """Return the run at its end, with any default penalty lifted where it is no longer needed."""
    run = _to_end(run)
    if run.status is Status.CONVERGED and run.penalised.any():
        run = _to_end(lift(run))
    return score(run)


def _to_end(run: Run) -> Run:
    """Return the run at its end. How it moved after a pause shows what runs to infinity."""
    pauses = [run] if run.status is Status.RUNNING and run.is_paused(PAUSE_GAIN) else []
    # On a ridge the solver expects less than it goes on to gain, so the first pause may be early.
    for pause_gain in LATER_PAUSES if pauses else ():
        pauses += advance(pauses[-1:], run.settings.max_iter, pause_gain)
    (end,) = advance(pauses[-1:] or [run], run.settings.max_iter)
    for pause in pauses if end.status is Status.CONVERGED else ():
        if end.weight_scale * abs(end.objective - pause.objective) < ridges.LEVEL:
            return with_runaways(end, pause)
    return end


def with_runaways(run: Run, other: Run) -> Run:
    """Return the run, marked where it lies far beyond `other` for next to no gain."""
    gain = run.weight_scale * abs(run.objective - other.objective)
    found, passes = ridges.runaways(run.model, other.model, gain, run.objective, run.data)
    return replace(run, runaway=run.runaway | found, passes=run.passes + passes)


def lift(run: Run) -> Run:
    """Return the run near a maximum with fewer penalised units, or as it is if there is none.

    The collapse may have been temporary, in all of the penalised units or in some.
    """
    lifted = begin(run.model, run.plain_data, run.settings)
    lifted = replace(lifted, steps=run.steps, passes=run.passes, seconds=run.seconds)
    while lifted.status is Status.RUNNING and lifted.steps < run.settings.max_iter:
        (lifted,) = _to_next_decision([lifted], run.settings.max_iter, PAUSE_GAIN)
        if lifted.is_at_maximum or (lifted.penalised >= run.penalised).all():
            break
    is_lifted = lifted.is_at_maximum and lifted.penalised.sum() < run.penalised.sum()
    return lifted if is_lifted else replace(run, passes=lifted.passes)


def score(run: Run) -> Run:
    """Return the run with the statistics and objective of its model.

    Most solvers report those of the model before their last step, so this costs them one pass.
    """
    if run.status is Status.FAILED or (isinstance(run.solver, QuasiNewton) and run.history):
        return run
    objective = run.data.objective
    statistics = objective.e_step(run.model)
    value, passes = float(objective.value_from(run.model, statistics)), run.passes + 1
    run = replace(
        run,
        passes=passes,
        history=(*run.history, Entry(value, passes, run.seconds)),
        statistics=statistics,
        diagnostics=degeneracy.diagnose(run.model, statistics, objective.priors, run.weight_scale),
    )
    return run if math.isfinite(value) else replace(run, status=Status.FAILED, error=NOT_FINITE)


def _to_next_decision(runs: Sequence[Run], until: int, pause_gain: float) -> list[Run]:
    """Step one batch of runs until each needs the host, and return them with its decisions made."""
    settings, width = runs[0].settings, runs[0].batch_width

    def limits(run: Run) -> tuple[Criteria, int]:
        watched = run.open_units & ~run.penalised & (not settings.penalty)
        scale = run.weight_scale
        criteria = Criteria(settings.tol / scale, pause_gain / scale, watched, scale)
        return criteria, int(min(until, settings.max_iter) - run.steps)

    if not width:
        return [_on_host(run, *limits(run)) for run in runs]
    began, solver, jobs = time.perf_counter(), cast(QuasiNewton, runs[0].solver), []
    models = [run.model for run in runs]
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(models)):
        # At the batch's full width, so that the transfer is compiled once.
        models = fetched(models + models[:1] * (width - len(runs)))
    for run, model in zip(runs, models, strict=False):
        state, is_new = run.state._replace(model=model), not run.history
        if is_new:
            state = state._replace(solver_state=loop.unscored(solver, model, run.data))
        jobs.append(loop.Job(state, *limits(run), is_new))
    results = loop.steps_on_device(jobs, solver, [run.data for run in runs], width)
    seconds = (time.perf_counter() - began) / len(runs)

    def decided(run: Run, steps: loop.Steps) -> Run:
        count = int(steps.taken)
        objectives, passes = steps.objectives[:count].tolist(), steps.passes[:count].cumsum()
        times = np.linspace(0, seconds, count + 1)[1:] + run.seconds
        entries = [*map(Entry, objectives, (run.passes + passes).tolist(), times.tolist())]
        return _decide(_with_steps(run, entries), steps.state, steps.outcome)

    return [*map(decided, runs, results)]


def _on_host(run: Run, criteria: Criteria, max_steps: int) -> Run:
    """Return the run after the Python loop and the decision that ended it."""
    origin, passes, entries = time.perf_counter() - run.seconds, run.passes, []
    state, outcome = run.state, None
    if not run.history:
        # The default solver takes no key, and making one compiles.
        key = None if type(run.solver) is QuasiNewton else jax.random.key(run.settings.seed)
        first = run.solver.init(run.model, run.data, cast(PRNGKeyArray, key))
        state = state._replace(solver_state=first)
    steps = loop.steps_on_host(state, run.solver, run.data, criteria, max_steps)
    try:
        for state, outcome in steps:  # noqa: B007 (the last state is used below)
            passes += int(outcome.passes)
            entries.append(Entry(float(outcome.objective), passes, time.perf_counter() - origin))
    except (DataError, ModelError) as error:
        # `prepare` has checked the data, so it is the model that makes a row impossible.
        entries.append(Entry(math.nan, passes + 1, time.perf_counter() - origin))
        reason = _IMPOSSIBLE if isinstance(error, DataError) else str(error)
        return _fail(_with_steps(run, entries), state.model, reason)
    return _decide(_with_steps(run, entries), state, cast(Outcome, outcome))


def _with_steps(run: Run, entries: Sequence[Entry]) -> Run:
    """Return the run with these steps counted, and those that are finite added to its history."""
    finite = (entry for entry in entries if math.isfinite(entry.objective))
    return replace(
        run,
        steps=run.steps + len(entries),
        passes=entries[-1].passes,
        seconds=entries[-1].seconds,
        history=(*run.history, *finite),
    )


def _decide(run: Run, state: State, outcome: Outcome) -> Run:
    """Return the run after its latest step: ended, changed so that it can go on, or as it is."""
    if not math.isfinite(outcome.objective):
        return _fail(run, outcome.previous, NOT_FINITE)
    diagnostics, settings, has_stalled = outcome.diagnostics, run.settings, outcome.has_stalled
    run = replace(run, state=state, statistics=outcome.statistics, diagnostics=diagnostics)
    singular = np.asarray(diagnostics.narrow if has_stalled else diagnostics.collapsed)
    singular = singular & run.open_units & ~run.penalised
    if singular.any() and settings.penalty is None:
        run = _penalise(run, outcome.previous, singular)
    elif singular.any() and not settings.penalty and not has_stalled:
        run = replace(run, status=Status.COLLAPSED)
    elif outcome.has_converged and _is_too_steep(run):
        run = replace(run, status=Status.STALLED)
    elif outcome.has_converged:
        run = _leave_boundary(replace(run, status=Status.CONVERGED))
    elif has_stalled and settings.solver is None and not isinstance(run.solver, EM):
        run = _polish_with_em(run)
    elif has_stalled:
        run = replace(run, status=Status.STALLED)
    is_spent = run.status is Status.RUNNING and run.steps >= settings.max_iter
    return replace(run, status=Status.MAX_ITER) if is_spent else run


def _is_too_steep(run: Run) -> bool:
    """Return whether merely rounding the parameters could move the objective by a nat.

    An emission of one's own can run onto such a ridge, where a solver expects no gain although the
    gradient is vast. The built-in parts are guarded by their own checks for collapse.
    """
    factors = at_centre(run.model).factors()
    if not any(isinstance(factor, AbstractScoredTerm) and factor.is_custom for factor in factors):
        return False
    gradient = run.data.objective.value_and_grad(run.model)[1]
    slopes, values = (
        np.concatenate(jax.device_get(jax.tree.leaves(t))) for t in (gradient, run.model)
    )
    return not np.finfo(values.dtype).eps * (abs(slopes) @ abs(values)) < 1


def _fail(run: Run, model: HMM, reason: str) -> Run:
    """Return the run ended at `model`. If the start itself rules out a row, raise and name it."""
    if run.steps == 1:
        check_possible(run.start, run.data, run.data.objective.e_step(run.start).log_likelihood)
    return replace(run, state=run.state._replace(model=model), status=Status.FAILED, error=reason)


def _penalise(run: Run, previous: HMM, units: Bool[np.ndarray, " units"]) -> Run:
    """Return the run restarted from before these units collapsed, with a pseudo-row in each."""
    by_factor, has_given = degeneracy.by_factor(previous, units), bool(run.data.objective.given)
    model = degeneracy.reset_scales(previous, run.start, by_factor, has_given=has_given)
    return restart(run, model, run.penalised | units)


def _polish_with_em(run: Run) -> Run:
    """Return the run with EM as its solver, which passes kinks that stall a line search."""
    monitor = run.state.monitor._replace(remaining=np.array(np.inf), solver_steps=np.array(0))
    return replace(run, solver=EM(), state=State(run.model, None, monitor))


def _leave_boundary(run: Run) -> Run:
    """Return a converged run as it is, or restarted if a rate is stuck near 0 and should grow."""
    if not (run.model.template.transitions.is_timed and is_monotone(run.solver)):
        return run
    objective, run = run.data.objective, replace(run, passes=run.passes + 1)
    statistics = objective.e_step(run.model)
    moved, was_stuck = metric.revived(run.model, statistics, objective.priors)
    # A solver such as ViterbiEM climbs another objective, to which this gradient does not apply.
    offset = float(objective.value_from(run.model, statistics)) - run.objective
    is_restarted = was_stuck and abs(offset) < loop.CLEAR_GAIN
    return restart(run, moved, run.penalised) if is_restarted else run
