"""The default solver: a few EM steps, then L-BFGS on top of EM's own metric."""

import functools
from typing import ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Scalar

from copulahmm_jax.engine import metric
from copulahmm_jax.engine.coordinates import Coordinates, Point
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.objective import Priors, log_prior
from copulahmm_jax.engine.prepared import Data, prepare
from copulahmm_jax.engine.priors import is_exact
from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo, check_count, select
from copulahmm_jax.fitting.solvers.lbfgs import History, affordable
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.part import parameters_of

FAILURES_BEFORE_RESET = 3
# A predicted gain, in nats, below which only the last digits remain.
NEAR_THE_END = 1e-2
# With up to so many, compiling the update takes longer than all the updates of a fit.
FEW_COORDINATES = 200


class Accepted(NamedTuple):
    """The best point so far, in search coordinates, and what its statistics say of the way up."""

    objective: Scalar
    n_rows: Scalar
    point: Point
    gradient: Point
    # The gradient over the complete-data information, and the move to the closed-form M-steps.
    scoring: Point
    closed_form: Point


class Line(NamedTuple):
    """Where the next trial lies: at `length` times the `direction` from the best point."""

    best: Accepted
    history: History
    direction: Point
    length: Scalar
    predicted_gain: Scalar
    # The directions so far, and the trials in a row that were not taken.
    steps: Int[Array, ""]
    failures: Int[Array, ""]
    # What the next step will report: its own pass and, at first, that of `init`.
    passes: Int[Array, ""]


class Search(NamedTuple):
    """The state of `QuasiNewton`: the statistics of the best model so far, and the next trial."""

    statistics: Statistics
    trial: HMM
    line: Line


class QuasiNewton(AbstractSolver):
    """Monotone ascent of the full likelihood, with one pass over the data a step.

    After `em_steps` steps of EM it switches to L-BFGS with this much `memory`, or less for a model
    with over 200,000 parameters. L-BFGS starts from the complete-data information of the current
    point, so a unit step is about an EM step and only the missing information is left to learn. A
    trial that would lower the objective is not taken: that step returns the model unchanged, and
    the next tries a shorter move.
    """

    is_monotone = True
    reads_model: ClassVar[bool] = False

    em_steps: int = eqx.field(static=True, default=5)
    memory: int = eqx.field(static=True, default=48)
    # What is known of the curvature before the first step, as from a fit to similar data.
    history: History | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_count(self, "em_steps", 0)
        check_count(self, "memory")

    def blank(self, model: HMM, statistics: Statistics) -> Search:
        """Return a state whose trial is the start, which is always accepted."""

        def full(value: float, *shape: int) -> Array:
            return cast(Array, np.full(shape, value, jnp.result_type(type(value))))

        size = Coordinates(model).size
        vector = full(0.0, size)
        history = self.history or History.empty(affordable(self.memory, size), size)
        best, zero = Accepted(full(-np.inf), full(0.0), *[vector] * 4), full(0.0)
        return Search(statistics, model, Line(best, history, vector, zero, zero, *[full(0)] * 3))

    def init(self, model: HMM, data: Data, key: PRNGKeyArray | None) -> Search:
        data = prepare(model, data)
        statistics = data.objective.e_step(model)
        start = jax.device_put(self.blank(model, statistics))
        return update(model, start, statistics, data.objective.priors, self.em_steps)[1]

    def step(self, model: HMM, state: Search, data: Data) -> tuple[HMM, Search, StepInfo]:
        objective = prepare(model, data).objective
        return objective.after_e_step(
            state.trial, lambda sums: update(model, state, sums, objective.priors, self.em_steps)
        )


def update(
    model: HMM, state: Search, statistics: Statistics, priors: Priors, em_steps: int
) -> tuple[HMM, Search, StepInfo]:
    """Return the result of a step, given the statistics of the trial."""
    judge = _judge_few if len(state.line.direction) <= FEW_COORDINATES else _judge_many
    trial, line, is_better, remaining = judge(state.trial, state.line, statistics, priors, em_steps)
    model, statistics = select(is_better, (state.trial, statistics), (model, state.statistics))
    info = StepInfo(line.best.objective, state.line.passes, remaining, statistics)
    return model, Search(statistics, trial, line), info


def _judge(
    trial: HMM, line: Line, statistics: Statistics, priors: Priors, em_steps: int
) -> tuple[HMM, Line, Bool[Array, ""], Scalar]:
    """Return the next trial and its line, whether this trial is accepted, and the gain left."""
    before, length, coordinates = line.best, line.length, Coordinates(trial)
    objective = statistics.log_likelihood + log_prior(trial, priors)
    gain, is_first = objective - before.objective, line.steps == 0
    is_better = (gain >= 0) | is_first
    # Where a direction fails time and again, forget the history that gave it.
    is_reset = (line.failures == FAILURES_BEFORE_RESET) & ~is_better

    point = jnp.where(is_first, coordinates.point, before.point + length * line.direction)
    gradient = metric.gradient(trial, point, statistics, priors)
    is_wanted = is_better & ~is_first & (line.steps >= em_steps - 2)
    history = line.history.with_pair(point - before.point, before.gradient - gradient, is_wanted)
    maximised, precondition = metric.at_maximum(trial, statistics, priors)
    quasi_newton, scoring = history.direction(gradient, precondition)
    closed_form = Coordinates(trial.with_terms(maximised)).point - point
    here = Accepted(objective, statistics.visits.sum(), point, gradient, scoring, closed_form)
    best = jax.tree.map(functools.partial(jnp.where, is_better), here, before)

    is_warm_up = line.steps < em_steps
    direction = jnp.where(is_better & ~is_warm_up, quasi_newton, best.scoring)
    direction, predicted_gain, is_near = _completed(
        direction, best, trial, statistics, priors, is_warm_up
    )
    longest = jnp.where(is_warm_up, 1, 1 / coordinates.extent(direction))

    slope = before.gradient @ line.direction
    # A move that gained nearly all that its slope promised is on a ridge or near a saddle.
    is_straight = gain > 0.8 * slope * length
    full_length = jnp.minimum(jnp.where(is_straight, jnp.maximum(2 * length, 1), 1), longest)
    # Unlike `backtrack`, this knows the slope, so it goes to the top of a parabola.
    vertex = slope * length**2 / (2 * (slope * length - gain))
    shorter = jnp.clip(jnp.nan_to_num(vertex), 0.1 * length, 0.5 * length)
    direction, length, predicted_gain, steps = jax.tree.map(
        functools.partial(jnp.where, is_better | is_reset),
        (direction, full_length, predicted_gain, jnp.maximum(line.steps + 1, em_steps * is_near)),
        (line.direction, shorter, line.predicted_gain, line.steps),
    )
    line = Line(
        best=best,
        history=history.kept_if(~is_reset),
        direction=direction,
        length=length,
        predicted_gain=predicted_gain,
        steps=steps,
        failures=jnp.where(is_better, 0, line.failures + 1),
        passes=1 + is_first.astype(int),
    )
    remaining = jnp.maximum(predicted_gain, jnp.where(gain > 0, gain, 0))
    return coordinates.at_point(best.point + length * direction), line, is_better, remaining


_judge_few, _judge_many = compiled(_judge, is_light=True), compiled(_judge)


def _completed(
    direction: Point,
    best: Accepted,
    model: HMM,
    statistics: Statistics,
    priors: Priors,
    is_warm_up: Bool[Array, ""],
) -> tuple[Point, Scalar, Bool[Array, ""]]:
    """Return the direction to take, the gain that it predicts, and whether the end is near.

    In the warm-up it is EM's step. Near the end it also lifts probabilities that are stuck at 0.
    """
    slope, scoring_slope = jnp.stack([direction, best.scoring]) @ best.gradient
    # A stale history may hide a gain that EM alone would make.
    gain = jnp.maximum(abs(slope), scoring_slope / 2)
    is_near = gain < NEAR_THE_END
    escape, escape_gain = metric.boundary_escape(model, best.point, best.gradient, best.n_rows)

    # Closed forms maximise the likelihood of all rows, and not that given the first.
    coordinates, has_given = Coordinates(model), statistics.given is not None
    is_closed = coordinates.by_entry(
        [is_exact(t, priors) and not has_given for t in model.terms() for _ in parameters_of(t)]
    )
    em_step = jnp.where(is_closed, best.closed_form, coordinates.bounded(direction * ~is_closed))
    direction = jnp.where(is_warm_up, em_step, direction + is_near * escape)
    return direction, gain + escape_gain, is_near
