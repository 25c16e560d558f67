"""The default solver: a few EM steps, then L-BFGS on top of EM's own metric."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar

from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo, check_count, select
from copulahmm_jax.model import em, metric, search_space
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data, prepare
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.part import parameters_of
from copulahmm_jax.parameters.term import Prior

FAILURES_BEFORE_RESET = 3
# A promised gain, in nats, below which only the last digits remain.
NEAR_THE_END = 1e-2


class Accepted(NamedTuple):
    """The best point so far, and the line along which the next one is sought."""

    model: HMM
    statistics: Statistics
    objective: Scalar
    point: Point
    gradient: Point
    direction: Point
    # The gain that the direction promises.
    promise: Scalar
    # The latest moves, oldest first, and the falls in the gradient along them.
    moves: Float[Array, "memory entries"]
    falls: Float[Array, "memory entries"]
    steps: Int[Array, ""]


class Search(NamedTuple):
    best: Accepted
    trial: HMM
    length: Scalar
    failures: Int[Array, ""]
    # What the next step will report: its own pass and, at first, that of `init`.
    passes: Int[Array, ""]


class QuasiNewton(AbstractSolver):
    """Monotone ascent of the full likelihood, with one pass over the data a step.

    After `em_steps` steps of EM it switches to L-BFGS with this much `memory`. L-BFGS starts from
    the complete-data information of the current point, so a unit step is about an EM step and only
    the missing information is left to learn. A trial that would lower the objective is not taken:
    that step returns the model unchanged, and the next tries a shorter move.
    """

    is_monotone = True

    em_steps: int = eqx.field(static=True, default=5)
    memory: int = eqx.field(static=True, default=48)

    def __check_init__(self) -> None:
        check_count(self, "em_steps", 0)
        check_count(self, "memory")

    def init(self, model: HMM, data: Data, key: PRNGKeyArray) -> Search:
        data = prepare(model, data)
        statistics = em.expect(model, data)
        # The start is a trial too, which is always taken.
        blank = _blank(model, statistics, self.memory)
        return _advance(blank, statistics, data.priors, self.em_steps)[0]

    def step(self, model: HMM, state: Search, data: Data) -> tuple[HMM, Search, StepInfo]:
        data = prepare(model, data)
        statistics = em.expect(state.trial, data)
        search, remaining = _advance(state, statistics, data.priors, self.em_steps)
        best = search.best
        info = StepInfo(best.objective, state.passes, remaining, best.statistics)
        return best.model, search, info


def _blank(model: HMM, statistics: Statistics, memory: int) -> Search:
    def full(value: float, *shape: int) -> Any:
        return np.full(shape, value, jnp.result_type(type(value)))

    size = sum(p.layout.live.size for p in parameters_of(model))
    vector, history = full(0.0, size), full(0.0, memory, size)
    line = (vector, vector, vector, full(0.0))
    best = Accepted(model, statistics, full(-np.inf), *line, history, history, full(0))
    return jax.device_put(Search(best, model, full(0.0), full(0), full(0)))


@compiled
def _advance(
    state: Search, statistics: Statistics, priors: list[Prior], em_steps: int
) -> tuple[Search, Scalar]:
    """Judge the trial by its statistics and choose the next; also estimate the remaining gain."""
    best, trial, length, failures, _ = state
    objective = statistics.log_likelihood + em.penalty(trial, priors)
    gain, is_first = objective - best.objective, best.steps == 0
    is_better = (gain >= 0) | is_first
    # Where a direction fails time and again, forget the history that gave it.
    is_reset = (failures == FAILURES_BEFORE_RESET) & ~is_better
    point = jnp.where(is_first, search_space.to_point(trial), best.point + length * best.direction)
    arrived = select(
        is_better,
        best._replace(model=trial, statistics=statistics, objective=objective, point=point),
        best._replace(moves=0 * best.moves),
    )
    with jax.default_matmul_precision("highest"):
        arrived, longest = _aim(arrived, best, priors, em_steps)

    slope = best.gradient @ best.direction
    # A move that gained nearly all that its slope promised is on a ridge or near a saddle.
    is_straight = gain > 0.8 * slope * length
    full_length = jnp.minimum(jnp.where(is_straight, jnp.maximum(2 * length, 1), 1), longest)
    vertex = slope * length**2 / (2 * (slope * length - gain))
    shorter = jnp.clip(jnp.nan_to_num(vertex), 0.1 * length, 0.5 * length)
    best = select(is_better | is_reset, arrived, best)
    length = jnp.where(is_better | is_reset, full_length, shorter)
    trial = search_space.at_point(trial, best.point + length * best.direction)
    failures = jnp.where(is_better, 0, failures + 1)
    state = Search(best, trial, length, failures, 1 + is_first.astype(int))
    return state, jnp.maximum(best.promise, jnp.where(gain > 0, gain, 0))


def _aim(
    here: Accepted, previous: Accepted, priors: list[Prior], em_steps: int
) -> tuple[Accepted, Scalar]:
    """`here` with its gradient, history and direction, and the longest move to try along it."""
    model, point = here.model, here.point
    gradient = metric.gradient(model, point, here.statistics, priors)
    move, fall = point - previous.point, previous.gradient - gradient
    is_curved = (move @ fall > 0) & (previous.steps > 0) & (previous.steps >= em_steps - 2)
    moves, falls = (
        jnp.where(is_curved, jnp.concatenate([history[1:], latest[None]]), history)
        for history, latest in ((here.moves, move), (here.falls, fall))
    )

    maximised, precondition = metric.at_maximum(model, here.statistics, priors)
    is_warm_up = here.steps < em_steps
    direction, plain = _two_loop(gradient, moves * ~is_warm_up, falls, precondition)
    # A stale history may hide a gain that EM alone would make.
    promise = jnp.maximum(abs(gradient @ direction), gradient @ plain / 2)
    revival, revived_gain = _revival(model, point, gradient, here.statistics.visits.sum())
    is_near = ~is_warm_up & (promise < NEAR_THE_END)
    direction += is_near * revival

    # Closed forms maximise the likelihood of all rows, and not that given the first.
    has_given = here.statistics.given is not None
    is_exact = np.array([t.is_exact and not has_given for t in maximised])
    is_exact = is_exact[search_space.owners(model)]
    closed_form = search_space.to_point(model.with_terms(maximised)) - point
    em_step = jnp.where(is_exact, closed_form, search_space.bounded(model, direction * ~is_exact))
    aimed = here._replace(
        gradient=gradient,
        direction=jnp.where(is_warm_up, em_step, direction),
        promise=promise + revived_gain,
        moves=moves,
        falls=falls,
        steps=jnp.maximum(here.steps + 1, em_steps * (promise < NEAR_THE_END)),
    )
    return aimed, jnp.where(is_warm_up, 1, 1 / search_space.extent(model, direction))


def _revival(model: HMM, point: Point, gradient: Point, n_rows: Scalar) -> tuple[Point, Scalar]:
    """A push off the boundary for probabilities that are all but 0 and should grow, and its gain.

    There the gradient in a square root vanishes, although that in the probability does not.
    """
    offset = point - jnp.round(point / (np.pi / 2)) * (np.pi / 2)
    slope = gradient / (2 * jnp.where(offset == 0, jnp.inf, offset))
    # The Newton step in the probability, if each row gave some hundred units of information.
    wanted = jnp.clip(slope / (100 * n_rows), 0, 1e-3)
    is_stuck = search_space.mask(model, lambda layout: layout.constraint.has_boundary)
    wanted = jnp.where(is_stuck & (offset**2 < wanted / 100), wanted, 0)
    return jnp.sign(offset) * jnp.sqrt(wanted), slope @ wanted


def _two_loop(
    gradient: Point, moves: Array, falls: Array, precondition: Callable[[Point], Point]
) -> tuple[Point, Point]:
    """The L-BFGS direction, and EM's. optax's takes no initial matrix, which is the gain here."""
    products = (moves * falls).sum(1)
    inverses = jnp.where(products > 0, 1 / jnp.where(products > 0, products, 1), 0)

    def strip(vector: Point, pair: tuple[Array, ...]) -> tuple[Point, Scalar]:
        move, fall, inverse = pair
        share = inverse * (move @ vector)
        return vector - share * fall, share

    def restore(vector: Point, pair: tuple[Array, ...]) -> tuple[Point, None]:
        move, fall, inverse, share = pair
        return vector + (share - inverse * (fall @ vector)) * move, None

    stripped, shares = lax.scan(strip, gradient, (moves, falls, inverses), reverse=True)
    divided, fall, plain = jax.vmap(precondition)(jnp.stack([stripped, falls[-1], gradient]))
    # EM's steps are too short by about the same factor as along the latest move.
    stretch = jnp.clip(jnp.nan_to_num(products[-1] / (falls[-1] @ fall)), 1, 30)
    return lax.scan(restore, stretch * divided, (moves, falls, inverses, shares))[0], plain
