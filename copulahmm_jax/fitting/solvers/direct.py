"""Gradient ascent of the marginal likelihood, with no M-step."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray, Scalar

from copulahmm_jax.fitting.solvers import descent
from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo, check_resident, select
from copulahmm_jax.fitting.solvers.descent import Chart, Loss, Optimizer, Position
from copulahmm_jax.model import metric, search_space
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.objective import Objective, Priors, expected, log_prior
from copulahmm_jax.model.prepared import Data, prepare
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.numerics.compiling import compiled

LBFGS = optax.lbfgs(memory_size=30)


class Descent(NamedTuple):
    chart: Chart
    here: Position
    optimizer_state: Any
    # The pass of `init`, until a step has reported it.
    unreported: Int[Array, ""]


class Direct(AbstractSolver):
    """An optax `optimizer` on the log-likelihood itself; by default L-BFGS.

    It minimises minus the mean objective of a row. Each coordinate is measured in its standard
    error from one row at the start, and probabilities by their square roots. With a line search,
    whose evaluations count as passes, it is monotone.
    """

    optimizer: Optimizer | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        descent.check_optimizer(self.optimizer)

    @property
    def is_monotone(self) -> bool:
        return descent.has_line_search(self.optimizer or LBFGS)

    def init(self, model: HMM, data: Data, key: PRNGKeyArray) -> Descent:
        data = prepare(model, data)
        check_resident(self, data)
        statistics = data.objective.e_step(model)
        units = metric.units(model, statistics, data.objective.priors)
        return _begin(self.optimizer or LBFGS, model, statistics, units, data.objective.priors)

    def step(self, model: HMM, state: Descent, data: Data) -> tuple[HMM, Descent, StepInfo]:
        return _step(self.optimizer or LBFGS, state, prepare(model, data).objective)


def _objective(model: HMM, objective: Objective) -> Scalar:
    return objective.value(model)


@functools.partial(compiled, static_argnums=0)
def _begin(
    optimizer: Optimizer, model: HMM, statistics: Statistics, units: Point, priors: Priors
) -> Descent:
    chart = Chart(model, search_space.to_point(model), units, statistics.visits.sum())
    here = descent.evaluate(Loss(chart, expected, (statistics, priors)), 0 * units)
    here = here._replace(
        loss=-(statistics.log_likelihood + log_prior(model, priors)) / chart.n_rows
    )
    return Descent(chart, here, descent.begin(optimizer, here.offset), jnp.ones((), int))


@functools.partial(compiled, static_argnums=0)
def _step(
    optimizer: Optimizer, state: Descent, objective: Objective
) -> tuple[HMM, Descent, StepInfo]:
    chart, here, optimizer_state, passes = state
    loss = Loss(chart, _objective, (objective,))
    move, optimizer_state = descent.update(optimizer, loss, here, optimizer_state)
    searches = descent.line_search_steps(optimizer_state)
    value, gradient = (optax.tree.get(optimizer_state, name) for name in ("value", "grad"))
    if searches is None or gradient is None:
        there, passes = descent.evaluate(loss, here.offset + move), passes + 1
    else:
        there = Position(here.offset + move, value, gradient)
    if searches is not None:
        # A line search that fails can end higher than it began. Forget what led it there.
        is_taken = (there.loss <= here.loss) & jnp.isfinite(there.gradient).all()
        afresh = here, descent.begin(optimizer, here.offset)
        there, optimizer_state = select(is_taken, (there, optimizer_state), afresh)
        passes += searches
    remaining = jnp.maximum(chart.n_rows * abs(here.loss - there.loss), there.promise(chart))
    state = Descent(chart, there, optimizer_state, jnp.zeros((), int))
    info = StepInfo(-chart.n_rows * there.loss, passes, remaining)
    return chart.model_at(there.offset), state, info
