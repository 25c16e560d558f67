"""The fit loop: one pure step, which a Python loop or a `lax.while_loop` repeats.

Either loop ends at the first step after which the host has something to decide. The Python loop
serves threads, several hosts and solvers that cannot be traced. The compiled loop takes many runs
on one batch axis, since one run leaves an accelerator idle and a return to the host costs as much
as a step.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Scalar

from copulahmm_jax.engine import coordinates
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.many_models import models_per_call
from copulahmm_jax.engine.maximisation import rounding_noise
from copulahmm_jax.engine.objective import Objective
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.engine.threads import compiling_ahead, n_workers, stop_if_cancelled
from copulahmm_jax.fitting.degeneracy import Diagnostics, diagnose
from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo, is_monotone, take_step
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton, Search, update
from copulahmm_jax.fitting.starts import completed_by_all_rows
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.hardware import tuning
from copulahmm_jax.numerics.packed import Packed

# A run has converged once this many steps in a row are within the tolerance.
SMALL_STEPS = 3
# A monotone solver has stalled once it has gained nothing in this many steps.
STALL_STEPS = 40
# A solver that has stopped moving while it expects more nats than this has not converged.
CLEAR_GAIN = 1e-3
# The most steps in one compiled call.
MAX_STEPS_A_CALL = 64

# NumPy's on the host, where an eager JAX operation would have to be compiled.
Values = Array | np.ndarray


class Monitor(NamedTuple):
    """What the tests of convergence and of a stall remember."""

    # The objective after each of the latest steps, oldest first, and NaN before the first.
    objectives: Float[Values, " steps"]
    # The gain that the solver still expects, or infinity if it gives no estimate.
    remaining: Float[Values, ""]
    # How many steps in a row were within the tolerance.
    small_steps: Int[Values, ""]
    # How many steps the present solver has taken.
    solver_steps: Int[Values, ""]

    @staticmethod
    def empty() -> "Monitor":
        """Return the monitor of a run that has taken no step."""
        return Monitor(np.full(STALL_STEPS + 1, np.nan), np.array(np.inf), np.array(0), np.array(0))


class State(NamedTuple):
    """All that passes from one step to the next."""

    model: HMM
    solver_state: PyTree
    monitor: Monitor


class Criteria(NamedTuple):
    """When a run returns to the host."""

    tol: float
    # It pauses once the solver expects to gain fewer nats than this.
    pause_gain: float
    # The units whose collapse calls for a decision.
    watched: Bool[Values, " units"]
    # What turns weights into numbers of rows.
    weight_scale: float = 1.0


class Outcome(NamedTuple):
    """What one step found. `previous` is the model before it."""

    previous: HMM
    objective: Float[Values, ""]
    passes: Int[Values, ""]
    statistics: Statistics | None
    diagnostics: Diagnostics
    has_converged: Bool[Values, ""]
    has_stalled: Bool[Values, ""]
    needs_host: Bool[Values, ""]


def step(
    state: State, solver: AbstractSolver, data: Prepared, criteria: Criteria
) -> tuple[State, Outcome]:
    """Take one step of the solver, and say whether the host has anything to decide.

    It is pure, and can be traced whenever the solver's own step can.
    """
    model, solver_state, info = take_step(solver, state.model, state.solver_state, data)
    diagnostics = diagnose(model, info.statistics, data.objective.priors, criteria.weight_scale)
    xp = jnp if isinstance(info.objective, Tracer) else np
    objective, before = xp.asarray(info.objective, float), state.monitor
    is_finite = abs(objective) < np.inf
    objectives = xp.concatenate(
        [before.objectives[1:], xp.where(is_finite, objective, np.nan)[None]]
    )
    remaining = abs(xp.asarray(np.inf if info.remaining is None else info.remaining, float))

    tol, noise = criteria.tol, rounding_noise(objective)
    is_small = ~xp.asarray(info.is_stuck, bool) & (tol > 0)
    if is_monotone(solver) and info.remaining is None:
        is_small &= _is_within_by_aitken(objectives[-3:], tol, noise)
    elif is_monotone(solver):
        is_small &= remaining < xp.maximum(tol, noise)
    else:
        if info.remaining is not None:
            is_small &= remaining < xp.maximum(xp.maximum(tol, noise), CLEAR_GAIN)
        if xp is jnp or is_small:  # The host can save this call of the device.
            change = xp.asarray(_relative_change(state.model, model))
            is_small &= change < xp.maximum(tol, rounding_noise(10))
    small_steps, solver_steps = (before.small_steps + 1) * is_small, before.solver_steps + 1

    has_converged = small_steps >= SMALL_STEPS
    may_stall = (solver_steps > STALL_STEPS) & (tol > 0) & bool(is_monotone(solver))
    has_stalled = may_stall & (objective <= objectives[0])
    has_collapsed = (xp.asarray(diagnostics.collapsed) & criteria.watched).any()
    is_paused = remaining < criteria.pause_gain
    outcome = Outcome(
        previous=state.model,
        objective=objective,
        passes=xp.asarray(info.passes, int),
        statistics=info.statistics,
        diagnostics=diagnostics,
        has_converged=has_converged,
        has_stalled=has_stalled,
        needs_host=~is_finite | has_collapsed | has_converged | has_stalled | is_paused,
    )
    monitor = Monitor(objectives, remaining, small_steps, solver_steps)
    return State(model, solver_state, monitor), outcome


@np.errstate(all="ignore")
def _is_within_by_aitken(
    objectives: Float[Values, "3"], tol: float, noise: Float[Values, ""]
) -> Bool[Values, ""]:
    """Return whether less than `tol` is left to gain, if the gains shrink geometrically.

    After gains of a and then b, Aitken's extrapolation puts b and all later gains at
    b / (1 - b / a). A fall of the objective passes only if it is within the rounding `noise`.
    """
    earlier, latest = objectives[1:] - objectives[:-1]
    is_within = (latest > 0) & (latest < earlier) & (latest / (1 - latest / earlier) < tol)
    return is_within | ((abs(latest) <= noise) & (abs(earlier) < np.inf))


@compiled
def _relative_change(before: HMM, after: HMM) -> Scalar:
    old, new = coordinates.to_point(before), coordinates.to_point(after)
    return (abs(new - old) / (1 + abs(old))).max()


def steps_on_host(
    state: State, solver: AbstractSolver, data: Prepared, criteria: Criteria, max_steps: int
) -> Iterator[tuple[State, Outcome]]:
    """Yield the result of each step, up to `max_steps` or the first that needs the host."""
    for _ in range(max_steps):
        stop_if_cancelled()
        state, outcome = step(state, solver, data, criteria)
        yield state, outcome
        if outcome.needs_host:
            return


class Job(NamedTuple):
    """One run's input to the compiled loop. If it `is_new`, its solver state is `unscored`."""

    state: State
    criteria: Criteria
    max_steps: int
    is_new: bool


class Steps(NamedTuple):
    """One run's output from the compiled loop. The first `taken` entries of its arrays are set."""

    state: State
    outcome: Outcome
    taken: Int[Values, ""]
    objectives: Float[Values, " steps"]
    passes: Int[Values, " steps"]


def batch_width(model: HMM, data: Prepared, solver: AbstractSolver) -> int:
    """Return how many runs share a call of the compiled loop, or 0 if they take the Python loop.

    It does not depend on how many runs there are, so that a whole fit compiles its step once.
    """
    if type(solver) is not QuasiNewton or not (width := models_per_call(model, data)):
        return 0
    history = solver.memory * Coordinates(model).size
    return max(min(width, tuning().batch_size // history), 1)


def unscored(solver: QuasiNewton, model: HMM, data: Prepared) -> Search:
    """Return the solver's state before its first pass over the data.

    The compiled loop then makes the pass of `init` as one more step, so it is compiled only once.
    """
    shapes = _e_step.eval_shape(model, data.objective)
    return solver.blank(model, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes))


def compile_ahead(solver: AbstractSolver, model: HMM, data: Prepared) -> None:
    """Compile the default solver's programs on all cores, where compiling is most of a fit.

    The first start and step would trace and compile them one after another.
    """
    objective, executor = data.objective, data.executor
    # On a chosen device the real arguments are committed to it, and would compile again.
    is_plain = executor.suits_one_call and not executor.devices and not jax.config.jax_disable_jit
    if type(solver) is not QuasiNewton or not is_plain or n_workers() == 1:
        return
    leaves, structure = jax.tree.flatten((model, objective))
    if next(_fit_counter(structure, tuple(map(np.shape, leaves)))) > 0:
        return
    with compiling_ahead():
        model = model if model.is_complete else completed_by_all_rows(model, data)
        statistics = objective.e_step(model)
        update(
            model, solver.blank(model, statistics), statistics, objective.priors, solver.em_steps
        )
        diagnose(model, statistics, objective.priors, 1.0)


@functools.lru_cache(32)
def _fit_counter(structure: Hashable, shapes: Hashable) -> Iterator[int]:
    """Return the counter of the fits that have this structure and these shapes."""
    return itertools.count()


@jax.jit
def _e_step(model: HMM, objective: Objective) -> Statistics:
    return objective.e_step(model)


class _TracedQuasiNewton(NamedTuple):
    """`QuasiNewton` with a traced `em_steps`, so that a fit and its bootstrap share one loop."""

    em_steps: int
    is_monotone = True

    def step(self, model: HMM, state: Search, data: Prepared) -> tuple[HMM, Search, StepInfo]:
        statistics = _e_step(state.trial, data.objective)
        return update(model, state, statistics, data.objective.priors, self.em_steps)


class _Weights(NamedTuple):
    """All that differs between the objectives of one batch of runs. It stays on the device."""

    rows: list[Float[Array, "blocks steps lanes"]]
    pseudo_rows: list[Float[Array, " states"]]

    @staticmethod
    def of(objective: Objective) -> "_Weights":
        pseudo_rows = [prior.rows for prior in objective.priors.emission]
        return _Weights([block.weight for block in objective.blocks], pseudo_rows)

    def applied(self, objective: Objective) -> Objective:
        pairs = zip(objective.priors.emission, self.pseudo_rows, strict=True)
        priors = objective.priors._replace(emission=[p._replace(rows=rows) for p, rows in pairs])
        return replace(objective.with_weights(self.rows), priors=priors)


def steps_on_device(
    jobs: Sequence[Job], solver: QuasiNewton, data: Sequence[Prepared], width: int
) -> list[Steps]:
    """Step up to `width` runs in one call. Their data may differ in weights and penalties."""
    stop_if_cancelled()
    idle = [jobs[0]._replace(max_steps=0)] * (width > len(jobs))
    batch = Packed.stack([*jobs, *idle], width)
    weights = [_Weights.of(data[min(place, len(data) - 1)].objective) for place in range(width)]
    traced = cast(AbstractSolver, _TracedQuasiNewton(solver.em_steps))
    return _vmapped_loop(batch, weights, traced, data[0]).unstack(len(jobs))


@compiled
def _vmapped_loop(
    jobs: Packed[Job], weights: list[_Weights], solver: AbstractSolver, data: Prepared
) -> Packed[Steps]:
    def run(job: Packed[Job], weights: _Weights) -> Packed[Steps]:
        objective = weights.applied(data.objective)
        return _while_loop(job.unpack(), solver, replace(data, objective=objective))

    return jax.vmap(run)(jobs, jax.tree.map(lambda *by_run: jnp.stack(by_run), *weights))


def _while_loop(job: Job, solver: AbstractSolver, data: Prepared) -> Packed[Steps]:
    """Step one run. The loop carries one vector, since `vmap` adds a kernel for each array."""
    traced_step = jax.jit(step)  # So that finding the outcome's shape does not trace it twice.

    def body(packed: Packed[Steps]) -> Packed[Steps]:
        steps = packed.unpack()
        state, outcome = traced_step(steps.state, solver, data, job.criteria)

        def unless_init(new: ArrayLike, old: ArrayLike) -> Array:
            return jnp.where(steps.taken < 0, old, new)

        monitor = jax.tree.map(unless_init, state.monitor, steps.state.monitor)
        is_latest = jnp.arange(MAX_STEPS_A_CALL) == steps.taken
        objectives = jnp.where(is_latest, outcome.objective, steps.objectives)
        passes = jnp.where(is_latest, outcome.passes, steps.passes)
        state = state._replace(monitor=monitor)
        return Packed.of(Steps(state, outcome, steps.taken + 1, objectives, passes))

    def goes_on(packed: Packed[Steps]) -> Bool[Array, ""]:
        steps = packed.unpack()
        has_steps_left = jnp.maximum(steps.taken, 0) < jnp.minimum(job.max_steps, MAX_STEPS_A_CALL)
        return has_steps_left & (~steps.outcome.needs_host | (steps.taken <= 0))

    _, shapes = traced_step.eval_shape(job.state, solver, data, job.criteria)
    outcome, zeros = jax.tree.map(jnp.zeros_like, shapes), jnp.zeros(MAX_STEPS_A_CALL)
    # The pass of `init` is step -1.
    taken = -jnp.asarray(job.is_new, int)
    first = Steps(job.state, outcome, taken, zeros, zeros.astype(int))
    return lax.while_loop(goes_on, body, Packed.of(first))
