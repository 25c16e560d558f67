"""The default solver: a few EM steps, then L-BFGS on top of EM's own metric."""

from typing import ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, Scalar

from copulahmm_jax.engine import metric
from copulahmm_jax.engine.coordinates import Coordinates, Point, to_point
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.objective import Priors, log_prior
from copulahmm_jax.engine.prepared import Data, prepare
from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo, check_count, select
from copulahmm_jax.fitting.solvers.lbfgs import History, affordable
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.part import parameters_of

FAILURES_BEFORE_RESET = 3
# A predicted gain, in nats, below which only the last digits remain.
NEAR_THE_END = 1e-2


class Accepted(NamedTuple):
    """The best point so far, and the line along which the next one is sought."""

    model: HMM
    statistics: Statistics
    objective: Scalar
    point: Point
    gradient: Point
    direction: Point
    predicted_gain: Scalar
    history: History
    steps: Int[Array, ""]


class Search(NamedTuple):
    """The state of `QuasiNewton`. `trial` is `length` times the direction from the best point."""

    best: Accepted
    trial: HMM
    length: Scalar
    # The trials in a row that were not taken.
    failures: Int[Array, ""]
    # What the next step will report: its own pass and, at first, that of `init`.
    passes: Int[Array, ""]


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
        line = (vector, vector, vector, full(0.0))
        best = Accepted(model, statistics, full(-np.inf), *line, history, full(0))
        return Search(best, model, full(0.0), full(0), full(0))

    def init(self, model: HMM, data: Data, key: PRNGKeyArray) -> Search:
        data = prepare(model, data)
        statistics = data.objective.e_step(model)
        start = jax.device_put(self.blank(model, statistics))
        return advance(start, statistics, data.objective.priors, self.em_steps)[0]

    def step(self, model: HMM, state: Search, data: Data) -> tuple[HMM, Search, StepInfo]:
        data = prepare(model, data)
        statistics = data.objective.e_step(state.trial)
        search, remaining = advance(state, statistics, data.objective.priors, self.em_steps)
        best = search.best
        info = StepInfo(best.objective, state.passes, remaining, best.statistics)
        return best.model, search, info


@compiled
def advance(
    state: Search, statistics: Statistics, priors: Priors, em_steps: int
) -> tuple[Search, Scalar]:
    """Accept or reject the trial by its statistics. Return the next state, and the gain left."""
    best, trial, length, failures, _ = state
    objective = statistics.log_likelihood + log_prior(trial, priors)
    gain, is_first = objective - best.objective, best.steps == 0
    is_better = (gain >= 0) | is_first
    # Where a direction fails time and again, forget the history that gave it.
    is_reset = (failures == FAILURES_BEFORE_RESET) & ~is_better
    point = jnp.where(is_first, to_point(trial), best.point + length * best.direction)
    arrived = select(
        is_better,
        best._replace(model=trial, statistics=statistics, objective=objective, point=point),
        best._replace(history=best.history.kept_if(False)),
    )
    arrived, longest = _aim(arrived, best, priors, em_steps)

    slope = best.gradient @ best.direction
    # A move that gained nearly all that its slope promised is on a ridge or near a saddle.
    is_straight = gain > 0.8 * slope * length
    full_length = jnp.minimum(jnp.where(is_straight, jnp.maximum(2 * length, 1), 1), longest)
    # Unlike `backtrack`, this knows the slope, so it goes to the top of a parabola.
    vertex = slope * length**2 / (2 * (slope * length - gain))
    shorter = jnp.clip(jnp.nan_to_num(vertex), 0.1 * length, 0.5 * length)
    best = select(is_better | is_reset, arrived, best)
    length = jnp.where(is_better | is_reset, full_length, shorter)
    trial = Coordinates(trial).at_point(best.point + length * best.direction)
    failures = jnp.where(is_better, 0, failures + 1)
    state = Search(best, trial, length, failures, 1 + is_first.astype(int))
    return state, jnp.maximum(best.predicted_gain, jnp.where(gain > 0, gain, 0))


def _aim(
    here: Accepted, previous: Accepted, priors: Priors, em_steps: int
) -> tuple[Accepted, Scalar]:
    """Return `here` with its gradient, history and direction, and the longest move along that."""
    model, point, coordinates = here.model, here.point, Coordinates(here.model)
    gradient = metric.gradient(model, point, here.statistics, priors)
    is_wanted = (previous.steps > 0) & (previous.steps >= em_steps - 2)
    history = here.history.with_pair(
        point - previous.point, previous.gradient - gradient, is_wanted
    )

    maximised, precondition = metric.at_maximum(model, here.statistics, priors)
    is_warm_up = here.steps < em_steps
    direction, em_direction = history.kept_if(~is_warm_up).direction(gradient, precondition)
    # A stale history may hide a gain that EM alone would make.
    gain = jnp.maximum(abs(gradient @ direction), gradient @ em_direction / 2)
    escape, escape_gain = metric.boundary_escape(
        model, point, gradient, here.statistics.visits.sum()
    )
    is_near = ~is_warm_up & (gain < NEAR_THE_END)
    direction += is_near * escape

    # Closed forms maximise the likelihood of all rows, and not that given the first.
    has_given = here.statistics.given is not None
    is_exact = coordinates.by_entry(
        [term.is_exact and not has_given for term in maximised for _ in parameters_of(term)]
    )
    closed_form = to_point(model.with_terms(maximised)) - point
    em_step = jnp.where(is_exact, closed_form, coordinates.bounded(direction * ~is_exact))
    aimed = here._replace(
        gradient=gradient,
        direction=jnp.where(is_warm_up, em_step, direction),
        predicted_gain=gain + escape_gain,
        history=history,
        steps=jnp.maximum(here.steps + 1, em_steps * (gain < NEAR_THE_END)),
    )
    return aimed, jnp.where(is_warm_up, 1, 1 / coordinates.extent(direction))
