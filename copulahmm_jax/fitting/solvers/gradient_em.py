"""EM whose M-step takes optax steps on the dependence between columns."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree, Scalar

from copulahmm_jax.copulas.base import AbstractCopula
from copulahmm_jax.emissions.base import OnRows
from copulahmm_jax.emissions.factor import AbstractFactor, Collector, Density
from copulahmm_jax.fitting.solvers import descent
from copulahmm_jax.fitting.solvers.base import (
    AbstractSolver,
    StepInfo,
    check_count,
    check_resident,
    select,
    without_given,
)
from copulahmm_jax.fitting.solvers.descent import Chart, Loss, Optimizer, Position
from copulahmm_jax.fitting.solvers.ifm import Staged, first_stage, last_stage
from copulahmm_jax.model import metric, search_space
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.maximisation import MAX_SHORTENINGS, rounding_noise, shorten
from copulahmm_jax.model.objective import Objective, Priors
from copulahmm_jax.model.prepared import Data
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.model.threads import while_loop
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import Real, UnitLower
from copulahmm_jax.parameters.part import is_parameter, parameters_of, with_parameters

LBFGS = optax.lbfgs(memory_size=5, linesearch=None)
# A move is cut to this share of its length until it gains enough, at most so many times.
SHORTER, MAX_TRIALS = 0.3, 12


class Climb(NamedTuple):
    """The best position, and the `move` from it that is tried next."""

    here: Position
    move: Point
    optimizer_state: Any
    steps_left: Int[Array, ""]
    trials: Int[Array, ""]
    evaluations: Int[Array, ""]
    goes_on: Bool[Array, ""]


class GradientEM(AbstractSolver):
    """Closed forms for the chain and the margins, then `steps` of an optax `optimizer`.

    The steps climb EM's objective in the copulas' unconstrained parameters and in a
    `MultivariateNormal`'s T and D. The optimizer, by default L-BFGS, starts afresh in each M-step,
    and a move that would not rise is shortened.

    Under a copula a margin's closed form is not exact. With `refine_margins` it is kept only if it
    raises the objective, and the steps move the margins too, which makes the solver monotone.
    Without, it ends where `IFM` does. Each evaluation of a part without sufficient statistics is a
    pass over the data.
    """

    optimizer: Optimizer | None = eqx.field(static=True, default=None)
    steps: int = eqx.field(static=True, default=3)
    refine_margins: bool = eqx.field(static=True, default=True)

    def __check_init__(self) -> None:
        descent.check_optimizer(self.optimizer)
        check_count(self, "steps")

    @property
    def is_monotone(self) -> bool:
        return self.refine_margins

    def step(self, model: HMM, state: None, data: Data) -> tuple[HMM, None, StepInfo]:
        data, optimizer = without_given(self, model, data), self.optimizer or LBFGS
        check_resident(self, data)
        both = data.objective.e_step(model, _with_closed_forms)
        statistics, chart, starts = _lay_out(
            model, both, data.objective.priors, self.refine_margins
        )
        objective = data.objective.value_from(model, statistics)

        loss = Loss(chart, _expected, (model, statistics, data.objective))
        starts = [descent.evaluate(loss, offset) for offset in starts[: 1 + self.refine_margins]]
        climb = first = _aimed(
            optimizer, loss, _begin(optimizer, starts[0], starts[-1], self.steps)
        )

        def try_move(climb: Climb) -> Climb:
            there = descent.evaluate(loss, climb.here.offset + climb.move)
            return _aimed(optimizer, loss, _judged(climb, there))

        climb = while_loop(lambda climb: climb.goes_on, try_move, climb)
        following, is_stuck = _finish(chart, first.here, climb.here)
        passes = 1
        if not all(factor.is_exact for factor in model.factors()):
            passes += len(starts) + climb.evaluations
        if self.refine_margins and not all(term.is_exact for term in model.chain_terms()):

            def score(trial: HMM) -> Scalar:
                return data.objective.value(trial)

            following, trials = shorten(model, following, objective, score)
            passes, is_stuck = passes + trials, is_stuck | (trials > MAX_SHORTENINGS)
        return following, None, StepInfo(objective, passes, None, statistics, is_stuck)


def _with_closed_forms(
    factor: AbstractFactor, shared: PyTree, other: AbstractFactor | None
) -> Collector:
    """Collect the factor's own statistics, and those of its closed forms."""
    stage = factor.stages()[0]
    return Staged(factor, () if stage is factor else (stage,))


def _is_dependence(term: Any) -> list[bool]:
    """For each parameter: whether it is a copula's, or one of a Cholesky decomposition's."""
    if term.is_exact:
        ranges = [p.layout.constraint for p in parameters_of(term)]
        has_triangle = any(isinstance(each, UnitLower) for each in ranges)
        return [has_triangle and not isinstance(each, Real) for each in ranges]
    nodes = jax.tree.leaves(term, lambda n: is_parameter(n) or isinstance(n, AbstractCopula))
    return [isinstance(node, AbstractCopula) for node in nodes for _ in parameters_of(node)]


@compiled
def _lay_out(
    model: HMM, both: Statistics, priors: Priors, refines: Bool[Array, ""] | bool
) -> tuple[Statistics, Chart, list[Point]]:
    """The model's own statistics, a chart about its closed forms, and the steps' two starts.

    The second start has the margins back where they were.
    """
    own, staged = both._replace(emission=[stages[0] for stages in both.emission]), last_stage(both)
    is_dependence = [flag for term in model.terms() for flag in _is_dependence(term)]
    is_inexact = [False] * len(parameters_of(model.chain_terms()))
    is_inexact += [not factor.is_exact for factor in model.factors() for _ in parameters_of(factor)]
    old, new = parameters_of(model), parameters_of(first_stage(model, staged, priors))
    each = zip(is_dependence, old, new, strict=True)
    closed = with_parameters(model, [before if flag else after for flag, before, after in each])

    sizes = [p.layout.live.size for p in old]
    is_moved = np.repeat(is_dependence, sizes) | (refines & np.repeat(is_inexact, sizes))
    units = metric.units(model, own, priors) * is_moved
    origin = search_space.to_point(closed)
    back = jnp.where(units > 0, (search_space.to_point(model) - origin) / units, 0)
    return own, Chart(closed, origin, units, own.visits.sum()), [jnp.zeros_like(back), back]


class Trial(NamedTuple):
    """Collects the expected log density of `trial`, and its gradient, under `factor`'s model."""

    factor: AbstractFactor
    trial: AbstractFactor

    def precompute_forward(self, shared: PyTree) -> tuple[PyTree, PyTree]:
        return self.factor.precompute(shared), shared

    def forward(self, tables: tuple[PyTree, PyTree], cells: PyTree) -> tuple[OnRows, PyTree]:
        table, shared = tables
        return self.factor.log_density(table, cells), (shared, cells)

    def statistics(self, saved: PyTree, weights: OnRows) -> tuple[Scalar, AbstractFactor]:
        shared, cells = saved

        def total(trial: AbstractFactor) -> Scalar:
            log_density = trial.log_density(trial.precompute(shared), cells)
            return (weights * jnp.where(weights > 0, log_density, 0)).sum()

        return jax.value_and_grad(total)(self.trial)


def _trials(factor: AbstractFactor, shared: PyTree, other: AbstractFactor | None) -> Collector:
    return Density(factor) if factor.is_exact or other is None else Trial(factor, other)


def _expected(trial: HMM, model: HMM, statistics: Statistics, objective: Objective) -> Scalar:
    """Return the emission's part of EM's objective at `trial`. It is right to first order."""
    factors, still = trial.factors(), lax.stop_gradient(trial)
    trials = statistics.emission
    if not all(factor.is_exact for factor in factors):
        trials = objective.e_step(model, _trials, other=still).emission
    total = jnp.zeros(())
    by_factor = zip(
        factors,
        still.factors(),
        statistics.emission,
        trials,
        objective.priors.emission,
        strict=True,
    )
    for factor, fixed, sums, at_trial, prior in by_factor:
        if factor.is_exact:
            total += factor.objective(sums, prior)
            continue
        value, gradient = at_trial
        tangent = jax.tree.map(lambda g, a, b: (g * (a - b)).sum(), gradient, factor, fixed)
        total += value + sum(jax.tree.leaves(tangent))
        total += (prior.rows * factor.penalty(prior.spread)).sum()
    return total


@functools.partial(compiled, static_argnums=0)
def _begin(optimizer: Optimizer, closed: Position, old: Position, steps: int) -> Climb:
    here, zero = select(closed.loss < old.loss, closed, old), jnp.zeros((), int)
    state = descent.begin(optimizer, here.offset)
    return Climb(here, 0 * here.offset, state, zero + steps, zero, zero, jnp.array(True))


@functools.partial(compiled, static_argnums=0)
def _aimed(optimizer: Optimizer, loss: Loss, climb: Climb) -> Climb:
    """`climb` with the optimizer's next move, unless its last is still being shortened."""

    def aim() -> Climb:
        move, state = descent.update(optimizer, loss, climb.here, climb.optimizer_state)
        searches = descent.line_search_steps(state)
        evaluations = climb.evaluations + (0 if searches is None else searches)
        return climb._replace(move=move, optimizer_state=state, evaluations=evaluations)

    has_room = (climb.steps_left > 0) & (climb.trials < MAX_TRIALS)
    climb = lax.cond(has_room & (climb.trials == 0), aim, lambda: climb)
    slope = (climb.here.gradient * climb.move).sum()
    return climb._replace(goes_on=has_room & (-slope > rounding_noise(climb.here.loss)))


@compiled
def _judged(climb: Climb, there: Position) -> Climb:
    slope = (climb.here.gradient * climb.move).sum()
    is_enough = (there.loss <= climb.here.loss + slope / 10) & jnp.isfinite(there.gradient).all()
    return climb._replace(
        here=select(is_enough, there, climb.here),
        move=SHORTER * climb.move,
        steps_left=climb.steps_left - is_enough.astype(int),
        trials=jnp.where(is_enough, 0, climb.trials + 1),
        evaluations=climb.evaluations + 1,
    )


@compiled
def _finish(chart: Chart, first: Position, last: Position) -> tuple[HMM, Bool[Array, ""]]:
    """The model, and whether the optimizer gained next to nothing on a clear slope."""
    gain, promise = chart.n_rows * (first.loss - last.loss), first.promise(chart)
    is_clear = promise > 1e-3 + 100 * rounding_noise(chart.n_rows * first.loss)
    return chart.model_at(last.offset), is_clear & (gain < 1e-4 * promise)
