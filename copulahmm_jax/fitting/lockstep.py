"""Many runs of the default solver as one batch axis, for tens of steps in one call.

One run on a cohort leaves an accelerator idle, and a return to the host costs as much as a step.
Each run pauses by itself at the first step on which the host may have something to decide.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Scalar

from copulahmm_jax.fitting import degeneracy
from copulahmm_jax.fitting.degeneracy import Health
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton, Search, advance
from copulahmm_jax.model.encoding import block_cells
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.maximisation import rounding_noise
from copulahmm_jax.model.objective import Objective, Priors
from copulahmm_jax.model.prepared import Prepared
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.hardware import tuning
from copulahmm_jax.numerics.packed import Packed
from copulahmm_jax.parameters.part import layouts_of

MOST_STEPS = 64
# The most starts that a default fit has.
MOST_RUNS = 40


class Request(NamedTuple):
    """A run's state, and when it is to pause."""

    search: Search
    priors: Priors
    steps: Int[ArrayLike, ""]
    # It pauses once the solver expects to gain fewer nats than this,
    least_gain: Float[ArrayLike, ""]
    # or when one of these units collapses.
    watched: Bool[ArrayLike, " units"]


class Outcome(NamedTuple):
    """Where a run paused, the model before its last step, and the objective of each step."""

    search: Search
    before: HMM
    remaining: Scalar
    health: Health
    steps: Int[Array, ""]
    objectives: Float[Array, " steps"]


def width(model: HMM, data: Prepared, solver: object) -> int:
    """Return how many runs share a call, or 0 if they are stepped from the host.

    It does not depend on how many there are, so that a whole fit compiles its step once.
    """
    size, executor = tuning().batch_size, data.executor
    if not size or type(solver) is not QuasiNewton or executor.is_spread or executor.is_streamed:
        return 0
    cells = min(size // len(model.state_names), block_cells(model, data.source.panel))
    entries = sum(layout.live.size for layout in layouts_of(model))
    return int(
        np.clip(
            min(cells // data.objective.n_cells, size // (solver.memory * entries)), 1, MOST_RUNS
        )
    )


def blank_search(solver: QuasiNewton, model: HMM, data: Prepared) -> Search:
    """Return the state before the first pass over the data, without making that pass."""
    shapes = _statistics.eval_shape(model, data.objective)
    return solver.blank(model, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes))


@jax.jit
def _statistics(model: HMM, objective: Objective) -> Statistics:
    return objective.e_step(model)


def take_steps(
    solver: QuasiNewton, requests: Sequence[Request], data: Sequence[Prepared], width: int
) -> list[Outcome]:
    """Advance up to `width` runs, whose data may differ in their weights and in nothing else."""
    idle = [requests[0]._replace(steps=0)] * (width > len(requests))
    packed = [Packed.of(request) for request in (*requests, *idle)]
    places = [min(place, len(packed) - 1) for place in range(width)]
    batch = packed[0].holding(np.stack([each.vector for each in packed])[places])
    weights = [[b.weight for b in data[place % len(data)].objective.blocks] for place in places]
    outcomes = jax.device_get(_take_steps(batch, weights, data[0].objective, solver.em_steps))
    return [outcomes.holding(vector).unpack() for vector in outcomes.vector[: len(requests)]]


@compiled
def _take_steps(
    requests: Packed[Request], weights: list[list[Array]], objective: Objective, em_steps: int
) -> Packed[Outcome]:
    def one(packed: Packed[Request], weights: list[Array]) -> Packed[Outcome]:
        request = packed.unpack()
        return Packed.of(_until_pause(request, objective.with_weights(weights), em_steps))

    return jax.vmap(one)(requests, [jnp.stack(each) for each in zip(*weights, strict=True)])


def _until_pause(request: Request, objective: Objective, em_steps: int) -> Outcome:
    def step(outcome: Outcome) -> Outcome:
        statistics = _statistics(outcome.search.trial, objective)
        search, remaining = advance(outcome.search, statistics, request.priors, em_steps)
        best = search.best
        health = degeneracy.examine(best.model, best.statistics, request.priors)
        objectives = jnp.where(
            jnp.arange(MOST_STEPS) == outcome.steps, best.objective, outcome.objectives
        )
        before = outcome.search.best.model
        return Outcome(search, before, remaining, health, outcome.steps + 1, objectives)

    def goes_on(outcome: Outcome) -> Bool[Array, ""]:
        objective = outcome.search.best.objective
        is_near = abs(outcome.remaining) < jnp.maximum(
            request.least_gain, rounding_noise(objective)
        )
        has_collapsed = (outcome.health.collapsed & request.watched).any()
        is_routine = jnp.isfinite(objective) & ~is_near & ~has_collapsed
        return (jnp.maximum(outcome.steps, 0) < request.steps) & (is_routine | (outcome.steps <= 0))

    best = request.search.best
    health = jax.eval_shape(degeneracy.examine, best.model, best.statistics, request.priors)
    # Scoring the start is the work of `init`, and does not count as a step.
    steps = jnp.where(best.steps == 0, -1, 0).astype(int)
    remaining, health = jax.tree.map(jnp.zeros_like, (best.objective, health))
    start = Outcome(request.search, best.model, remaining, health, steps, jnp.zeros(MOST_STEPS))
    return lax.while_loop(goes_on, step, start)
