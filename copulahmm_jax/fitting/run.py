"""One start, taken step by step to a maximum."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Scalar

from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting import degeneracy, lockstep
from copulahmm_jax.fitting.degeneracy import Health
from copulahmm_jax.fitting.solvers.base import (
    AbstractSolver,
    StepInfo,
    check_solver,
    is_monotone,
    take_step,
)
from copulahmm_jax.fitting.solvers.plain import EM
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton
from copulahmm_jax.model import metric, search_space
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.maximisation import rounding_noise
from copulahmm_jax.model.prepared import Prepared
from copulahmm_jax.model.rows import check_possible
from copulahmm_jax.model.threads import stop_if_cancelled
from copulahmm_jax.numerics.compiling import compiled

# So many quiet steps in a row are convergence, and so many without gain are a stall.
QUIET_STEPS = 3
STALLED_STEPS = 40
# A solver that has stopped moving while it expects more nats than this has not converged.
CLEAR_GAIN = 1e-3


@dataclass(frozen=True)
class Settings:
    """The options of `fit` that every run shares."""

    solver: AbstractSolver | None = None
    seed: int = 0
    penalty: float | None = None
    tol: float = 1e-6
    max_iter: int = 5000

    def __post_init__(self) -> None:
        if self.solver is not None:
            check_solver(self.solver)
        if not (isinstance(self.seed, int | np.integer) and 0 <= self.seed < 2**31):
            raise ModelError(f"seed must be a whole number from 0 to 2**31 - 1: {self.seed!r}.")
        if not (0 <= (self.penalty or 0) < np.inf and self.tol >= 0 and self.max_iter >= 1):
            raise ModelError("penalty and tol cannot be negative, and max_iter must be at least 1.")


@dataclass
class Run:
    """`status` is "running", "converged", "max_iter", "stalled", "collapsed" or "failed".

    Under the default penalty a unit that collapses gets one pseudo-row, and the run goes on.
    `history` then starts again, since the objective has changed. So it does when a rate is revived.
    """

    model: HMM
    plain_data: Prepared
    settings: Settings
    status: str = "running"
    steps: int = 0
    passes: int = 0
    seconds: float = 0.0
    history: list[tuple[float, int, float]] = field(default_factory=list)
    statistics: Statistics | None = None
    health: Health | None = None

    def __post_init__(self) -> None:
        is_open, states = self.plain_data.objective.is_open, degeneracy.unit_states(self.model)
        self.open_units = (
            np.ones(len(states), bool) if is_open is None else np.asarray(is_open)[states]
        )
        self.start, self.penalised = self.model, np.zeros(len(states), bool)
        self._begin()

    def _begin(self) -> None:
        rows = self.penalised if self.settings.penalty is None else self.settings.penalty
        rows = rows * self.open_units
        self.data = self.plain_data
        if rows.any():
            self.data = self.data.with_penalty(degeneracy.by_factor(self.model, rows))
        self.solver: AbstractSolver = self.settings.solver or QuasiNewton()
        self.state: Any = None
        self.history, self.quiet_steps, self.status = [], 0, "running"
        self.remaining, self.stall_from = np.inf, 0

    @property
    def objective(self) -> float:
        return self.history[-1][0] if self.history else -np.inf

    @property
    def recent_gain(self) -> float:
        """Over the latter half of its steps; infinite just after a change of the objective."""
        if len(self.history) < QUIET_STEPS:
            return np.inf
        return self.objective - self.history[-min(self.steps // 2 + 1, len(self.history))][0]

    @property
    def collapsed(self) -> np.ndarray:
        if self.health is None or self.status != "collapsed":
            return np.zeros_like(self.penalised)
        return np.asarray(self.health.collapsed)

    def rank(self) -> tuple[int, int, float]:
        """Smaller is better: sound runs first, then the fewest lost states, then the highest."""
        if self.status == "failed" or self.health is None:
            return 2, 0, 0.0
        if self.settings.penalty is not None:
            return self.status == "collapsed", 0, -self.objective
        lost, handicap = 0, float(np.asarray(self.health.handicap)[self.open_units].sum())
        if self.statistics is not None:
            lost = degeneracy.lost_states(self.model, self.statistics, self.health, self.penalised)
        return self.status == "collapsed", lost, handicap - self.objective

    def is_due(self, until: int, near: float) -> bool:
        """A run pauses after `until` steps, or once its solver expects to gain less than `near`."""
        return self.status == "running" and self.steps < until and not self.remaining < near

    def advance(self, until: int, near: float = 0) -> None:
        advance_together([self], until, near)

    def finish(self) -> "Run":
        """Run to the end. The result is this run, or one that has shed its penalty."""
        self.advance(self.settings.max_iter)
        if self.status != "converged" or not self.penalised.any():
            return self._scored()
        # The collapse may have been a passing phase, or only some of the units' fate.
        freed = Run(self.model, self.plain_data, self.settings)
        freed.passes, freed.seconds = self.passes, self.seconds
        while freed.status == "running" and not (freed.penalised >= self.penalised).all():
            freed.advance(freed.steps + 1)
        self.passes = freed.passes
        is_freer = freed.status == "converged" and freed.penalised.sum() < self.penalised.sum()
        freed.steps += self.steps
        return (freed if is_freer else self)._scored()

    def _scored(self) -> "Run":
        """With the statistics and the objective of the very model that it ends on."""
        is_scored = isinstance(self.solver, QuasiNewton) and self.history
        if self.status != "failed" and not is_scored:
            self.statistics = self.data.objective.e_step(self.model)
            self.health = degeneracy.examine(
                self.model, self.statistics, self.data.objective.priors
            )
            self.passes += 1
            objective = self.data.objective.value_from(self.model, self.statistics)
            self.history.append((float(objective), self.passes, self.seconds))
            if not np.isfinite(self.objective):
                self.status = "failed"
        return self

    @property
    def width(self) -> int:
        """How many runs like this one share a call of the device; 0 if the host steps each."""
        return lockstep.width(self.model, self.data, self.solver)

    def request(self, until: int, near: float) -> lockstep.Request:
        """Return the state to step from, and the events that `record` would act on."""
        assert isinstance(self.solver, QuasiNewton)
        if not self.history:
            self.state = lockstep.blank_search(self.solver, self.model, self.data)
        level_steps = sum(step[0] >= self.objective for step in self.history[-STALLED_STEPS:])
        to_stall = STALLED_STEPS + 1 - level_steps if self.settings.tol else np.inf
        steps = min(min(until, self.settings.max_iter) - self.steps, to_stall, lockstep.MOST_STEPS)
        watched = self.open_units & ~self.penalised & (not self.settings.penalty)
        least_gain = float(max(near, self.settings.tol))
        return lockstep.Request(
            self.state, self.data.objective.priors, int(steps), least_gain, watched
        )

    def record_steps(self, outcome: lockstep.Outcome, seconds: float) -> None:
        """Take in several steps, of which only the last can call for a decision."""
        *routine, last = outcome.objectives[: outcome.steps].tolist()
        seconds /= len(routine) + 1
        self.passes += not self.history  # The pass that scored the start.
        for objective in routine:
            self.steps, self.passes, self.quiet_steps = self.steps + 1, self.passes + 1, 0
            self.seconds += seconds
            self.history.append((objective, self.passes, self.seconds))
        self.model, best = outcome.before, outcome.search.best
        info = StepInfo(last, 1, outcome.remaining, best.statistics)
        self.record(best.model, outcome.search, info, outcome.health, seconds)

    def step(self) -> None:
        began = time.perf_counter()
        if not self.history:  # `init` may pass over the data, so it is timed and runs on any core.
            self.state = self.solver.init(self.model, self.data, jax.random.key(self.settings.seed))
        model, state, info = take_step(self.solver, self.model, self.state, self.data)
        health = degeneracy.examine(model, info.statistics, self.data.objective.priors)
        jax.block_until_ready(info.objective)
        self.record(model, state, info, health, time.perf_counter() - began)

    def record(
        self, model: HMM, state: Any, info: StepInfo, health: Health, seconds: float
    ) -> None:
        """Take in what a step of the solver gave."""
        before, self.model, self.state, objective = self.model, model, state, float(info.objective)
        self.steps, self.passes = self.steps + 1, self.passes + int(info.passes)
        self.seconds += seconds
        if not np.isfinite(objective):
            self._fail(before)
            return
        self.statistics, self.health = info.statistics, health
        self.remaining = np.inf if info.remaining is None else abs(float(info.remaining))
        self.history.append((objective, self.passes, self.seconds))
        self.quiet_steps = self.quiet_steps + 1 if self._is_quiet(before, info) else 0
        self._judge(before, health)
        if self.status == "running" and self.steps >= self.settings.max_iter:
            self.status = "max_iter"

    def _fail(self, before: HMM) -> None:
        if self.steps == 1:
            check_possible(before, self.data, self.data.objective.e_step(before).log_likelihood)
        self.model, self.status = before, "failed"

    def _judge(self, before: HMM, health: Health) -> None:
        """After a step: end the run, or let it go on under a penalty or with EM."""
        is_stalled = self._is_stalled()
        spiked = np.asarray(health.narrow if is_stalled else health.collapsed)
        spiked = spiked & self.open_units & ~self.penalised
        if spiked.any() and self.settings.penalty is None:
            units = degeneracy.by_factor(before, spiked)
            self.model = degeneracy.rewound(
                before, self.start, units, has_given=bool(self.data.objective.given)
            )
            self.penalised = self.penalised | spiked
            self._begin()
        elif spiked.any() and not self.settings.penalty and not is_stalled:
            self.status = "collapsed"
        elif self.quiet_steps >= QUIET_STEPS:
            self._converge()
        elif is_stalled and self.settings.solver is None and not isinstance(self.solver, EM):
            # A line search can fail at a kink on the boundary. EM needs none, so it has the say.
            self.solver, self.state, self.remaining = EM(), None, np.inf
            self.stall_from = len(self.history)
        elif is_stalled:
            self.status = "stalled"

    def _converge(self) -> None:
        """Unless a rate is stuck near 0, and the solver is one that climbs the likelihood."""
        self.status = "converged"
        if not (self.model.transitions.is_timed and is_monotone(self.solver)):
            return
        statistics = self.data.objective.e_step(self.model)
        self.passes += 1
        revived, was_stuck = metric.revived(self.model, statistics, self.data.objective.priors)
        offset = float(self.data.objective.value_from(self.model, statistics)) - self.objective
        if was_stuck and abs(offset) < CLEAR_GAIN:
            self.model = revived
            self._begin()

    def _is_stalled(self) -> bool:
        is_due = len(self.history) > self.stall_from + STALLED_STEPS
        if not (is_due and is_monotone(self.solver) and self.settings.tol > 0):
            return False
        return self.objective <= self.history[-STALLED_STEPS - 1][0]

    def _is_quiet(self, before: HMM, info: StepInfo) -> bool:
        tol = self.settings.tol
        if info.is_stuck or not tol:
            return False
        noise = float(rounding_noise(self.objective))
        if not is_monotone(self.solver):
            if info.remaining is not None and not self.remaining < max(tol, noise, CLEAR_GAIN):
                return False
            return float(_change(before, self.model)) < max(tol, rounding_noise(10))
        if info.remaining is not None:
            return self.remaining < max(tol, noise)
        if len(self.history) < 3:
            return False
        earlier, latest = np.diff([objective for objective, _, _ in self.history[-3:]]).tolist()
        # Aitken's estimate of all the gains to come. A fall is never quiet.
        return abs(latest) <= noise or (
            0 < latest < earlier and latest / (1 - latest / earlier) < tol
        )


def advance_together(runs: Sequence[Run], until: int, near: float = 0) -> None:
    """Step each run for as long as it is due; on an accelerator, many runs in each call.

    The runs have one kind of model and solver, and their data differ at most in the weights.
    """
    while due := [run for run in runs if run.is_due(until, near)]:
        stop_if_cancelled()
        first, began = due[0], time.perf_counter()
        if not (width := first.width):
            first.step()
            continue
        assert isinstance(first.solver, QuasiNewton)
        batch = [run for run in due if isinstance(run.solver, QuasiNewton)][:width]
        requests = [run.request(until, near) for run in batch]
        outcomes = lockstep.take_steps(first.solver, requests, [run.data for run in batch], width)
        seconds = (time.perf_counter() - began) / len(batch)
        for run, outcome in zip(batch, outcomes, strict=True):
            run.record_steps(outcome, seconds)


def in_batches(runs: Sequence[Run]) -> list[Sequence[Run]]:
    """Split `runs` into the groups that share calls of the device. On a CPU each is alone."""
    size = max(runs[0].width, 1)
    return [runs[start : start + size] for start in range(0, len(runs), size)]


@compiled
def _change(before: HMM, after: HMM) -> Scalar:
    old, new = search_space.to_point(before), search_space.to_point(after)
    return (abs(new - old) / (1 + abs(old))).max()
