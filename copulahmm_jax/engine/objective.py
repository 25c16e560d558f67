"""What a fit maximises: the log-likelihood of blocks of data, and the log of the priors."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import register_dataclass
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Scalar

from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.engine.blocks import Block, Group, Several, items_of
from copulahmm_jax.engine.executor import Executor
from copulahmm_jax.engine.expectation import (
    Collect,
    EStep,
    Likelihood,
    Options,
    Statistics,
    gradients,
    sufficient,
    with_ends,
)
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled, is_tracing
from copulahmm_jax.numerics.hardware import tuning
from copulahmm_jax.parameters.log_prior import PriorFunction, has_prior, parameter_log_prior
from copulahmm_jax.parameters.network import weight_penalty
from copulahmm_jax.parameters.term import AbstractTerm, PseudoRows

Number = TypeVar("Number", bound=Array | float)
Result = TypeVar("Result")
# On so few, a whole fit spends longer compiling its pass than making it.
FEW_CELLS = 30_000


class Priors(NamedTuple):
    """The priors that a fit adds to those that the model's parameters carry.

    They are the pseudo-rows of each term of EM's objective, at first none, and the user's function.
    """

    initial: PseudoRows | Several
    transitions: PseudoRows | Several
    emission: list[PseudoRows]
    function: PriorFunction | None = None
    # Sampling weights may claim more subjects than there are, and the user's priors grow alike.
    strength: Scalar | None = None

    def against(self, weight_scale: float) -> "Priors":
        """Return the priors for data whose weights, times `weight_scale`, count subjects."""
        strength = None if weight_scale == 1 else np.array(1 / weight_scale)
        return self._replace(strength=strength)

    def scaled(self, value: Number) -> Number:
        """Return a log density of the user's priors, or their counts, as the objective has it."""
        return value if self.strength is None else cast(Number, self.strength * value)

    @property
    def terms(self) -> list[PseudoRows]:
        """The pseudo-rows of each of `model.terms()`."""
        return [*items_of(self.initial), *items_of(self.transitions), *self.emission]

    @property
    def of_steps(self) -> PyTree:
        """The transitions' summary of the data."""
        return items_of(self.transitions)[0].spread


@register_dataclass
@dataclass(frozen=True, eq=False)
class Objective:
    """Data, priors and an executor. It holds only arrays, so it passes through `jit`.

    Nothing here is checked: impossible data have a log-likelihood of -inf.
    """

    groups: list[Group]
    # The leading rows that are conditioned on, as sequences of their own. Their log-likelihood is
    # taken off that of all rows.
    given: list[Group]
    priors: Priors
    executor: Executor = field(metadata={"static": True})

    def e_step(
        self,
        model: HMM,
        collect: Collect = sufficient,
        *,
        hard: bool = False,
        temperature: Scalar | None = None,
        other: HMM | None = None,
    ) -> Statistics:
        """Return the expected statistics that `collect` asks for, and the log-likelihood.

        With `hard`, they are those of the Viterbi paths. With a `temperature` T, the log joint
        density is divided by T, and the log-likelihood is T times the log of its normaliser.
        """
        if collect is sufficient and not hard and temperature is None and other is None:
            return self.after_e_step(model, lambda statistics: statistics)
        return self._statistics(model, EStep(collect, hard), Options(temperature, other))

    @property
    def defers_fallback(self) -> bool:
        """Whether a pass goes without log space, and is made again if its error bound needs that.

        That recursion is over a third of the compiling, and most data never need it.
        """
        is_small = self.executor.suits_one_call and self.n_cells <= FEW_CELLS
        return is_small and tuning().has_cpu_forms and not is_tracing()

    def after_e_step(self, model: HMM, use: Callable[[Statistics], Result]) -> Result:
        """Return `use(e_step(model))`, for a pure function that may be called twice."""
        if self.defers_fallback:
            statistics = self._statistics(model, EStep(falls_back=False), Options())
            result = use(statistics)  # It sets off before the host waits for the pass.
            passes = filter(None, (statistics, statistics.given))
            if not any(np.isnan(np.asarray(each.visits)).any() for each in passes):
                return result
        return use(self._statistics(model, EStep(), Options()))

    def _statistics(self, model: HMM, task: EStep, options: Options) -> Statistics:
        executor, hard, (temperature, other) = self.executor, task.hard, options
        groups = with_ends(model, self.groups, executor, hard, temperature=temperature)
        whole: Statistics = executor.sum(task, model, groups, options)
        if temperature is not None:
            whole = whole._replace(log_likelihood=temperature * whole.log_likelihood)
        if not self.given:
            return whole
        groups = with_ends(model, self.given, executor, hard)
        given: Statistics = executor.sum(task, model, groups, Options(None, other))
        difference = whole.log_likelihood - given.log_likelihood
        return whole._replace(log_likelihood=difference, given=given)

    def log_likelihood(self, model: HMM) -> Scalar:
        """Return the log-likelihood. Its gradient in the model costs one E-step."""
        # A function with a custom derivative takes a millisecond, even if none is asked for.
        return (_differentiable_likelihood if is_tracing() else _likelihood)(model, self)

    def log_prior(self, model: HMM) -> Scalar:
        """Return the log density of the priors, which is up to a constant for a penalty."""
        return log_prior(model, self.priors)

    def value(self, model: HMM) -> Scalar:
        """Return the log-likelihood plus the log prior."""
        return self.log_likelihood(model) + self.log_prior(model)

    def value_from(self, model: HMM, statistics: Statistics) -> Scalar:
        """Return `value(model)` without a pass over the data, given the model's statistics."""
        return statistics.log_likelihood + self.log_prior(model)

    def value_and_grad(self, model: HMM) -> tuple[Scalar, HMM]:
        """Return `value` and its gradient, from the same compiled E-step that a fit uses."""
        return self.after_e_step(model, lambda sums: _value_and_grad(model, sums, self.priors))

    @property
    def blocks(self) -> list[Block]:
        """The blocks of every group, those of the given rows last."""
        return [group.blocks for group in (*self.groups, *self.given)]

    @property
    def n_cells(self) -> int:
        """The number of rows that a pass reads, padding included."""
        return sum(blocks.weight.size for blocks in self.blocks)

    @property
    def has_unfinished_rows(self) -> bool:
        """Whether some closing row may leave a step of the chain under way."""
        return self.groups[0].blocks.unfinished is not None

    @property
    def is_open(self) -> Bool[Array, " states"] | None:
        """The states that the chain may enter, or None for all."""
        return self.groups[0].is_open

    def with_blocks(self, blocks: Sequence[Block | None]) -> "Objective":
        """Return the objective on other `blocks`, which were encoded along with its own."""
        pairs = zip((*self.groups, *self.given), blocks, strict=True)
        groups, split = [replace(group, blocks=new) for group, new in pairs], len(self.groups)
        return replace(self, groups=groups[:split], given=groups[split:])

    def with_weights(
        self, weights: Sequence[Float[ArrayLike, "blocks steps lanes"]]
    ) -> "Objective":
        """Return the objective with these weights on the rows of each of `blocks`."""
        pairs = zip(self.blocks, weights, strict=True)
        return self.with_blocks([blocks._replace(weight=weight) for blocks, weight in pairs])

    def with_open_states(self, is_open: Bool[ArrayLike, " states"] | None) -> "Objective":
        """Return the objective in which only these states can be entered.

        A model then behaves as a smaller one, so that several sizes share one compiled graph.
        """
        mask = jax.device_put(is_open)
        groups, given = (
            [replace(group, is_open=mask) for group in some] for some in (self.groups, self.given)
        )
        return replace(self, groups=groups, given=given)

    def with_penalty(self, rows: Sequence[Float[ArrayLike, "*states"]]) -> "Objective":
        """Return the objective with these pseudo-rows for each factor: a number, or one a state."""
        emission = [
            prior._replace(rows=np.broadcast_to(count, prior.rows.shape).astype(float))
            for prior, count in zip(self.priors.emission, rows, strict=True)
        ]
        return replace(self, priors=self.priors._replace(emission=jax.device_put(emission)))

    def with_function(self, function: PriorFunction | None) -> "Objective":
        """Return the objective with this prior on the whole model, in place of any other."""
        return replace(self, priors=self.priors._replace(function=function))


def stated_log_prior(model: PyTree, priors: Priors) -> Scalar | float:
    """Return the log density of the user's priors: those on parameters, and any function."""
    of_function = 0 if priors.function is None else priors.function(model)
    return priors.scaled(parameter_log_prior(model) + of_function)


@compiled
def log_prior(model: HMM, priors: Priors) -> Scalar:
    """Return the log density of the pseudo-rows, of any network's weights and of stated priors."""
    factors = zip(model.factors(), priors.emission, strict=True)
    terms = (jnp.where(p.rows > 0, p.rows * f.penalty(p.spread), 0).sum() for f, p in factors)
    return jnp.asarray(sum(terms) + (weight_penalty(model) + stated_log_prior(model, priors)))


def expected(model: HMM, statistics: Statistics, priors: Priors | None) -> Scalar:
    """Return EM's objective Q: the expected complete-data log-likelihood, plus any log prior.

    At the model that gave the statistics, its gradient is that of the log-likelihood plus the log
    prior (Fisher's identity). Every gradient in the library comes from here.
    """
    total = jnp.asarray(sum(expected_by_term(model.terms(), statistics, priors)))
    if priors is not None and priors.function is not None:
        total += priors.scaled(priors.function(model))
    # With given rows, the prior on a network's weights has cancelled, but is to count once.
    return total if statistics.given is None or priors is None else total + weight_penalty(model)


def expected_by_term(
    terms: Sequence[AbstractTerm], statistics: Statistics, priors: Priors | None
) -> list[Scalar]:
    """Return each term's part of `expected`, up to a constant and any function of them all."""
    pairs = zip(terms, _without_stated_priors(terms, statistics, priors), strict=True)
    return [
        value + priors.scaled(parameter_log_prior(term)) if priors and has_prior(term) else value
        for term, value in pairs
    ]


def _without_stated_priors(
    terms: Sequence[AbstractTerm], statistics: Statistics, priors: Priors | None
) -> list[Scalar]:
    def of_term(term: AbstractTerm, sums: PyTree, prior: PseudoRows | None) -> Scalar:
        if not isinstance(sums, AbstractFactor):
            return term.objective(sums, cast(PseudoRows, prior))
        # The statistic is the gradient itself, so the objective is taken to first order.
        return jnp.asarray(sum(map(jnp.vdot, jax.tree.leaves(sums), jax.tree.leaves(term))), float)

    by_term = [None] * len(terms) if priors is None else priors.terms
    whole = [of_term(*row) for row in zip(terms, statistics.terms, by_term, strict=True)]
    if statistics.given is None:
        return whole
    if priors is not None:
        priors = priors._replace(emission=[p._replace(rows=0 * p.rows) for p in priors.emission])
    return [*map(operator.sub, whole, _without_stated_priors(terms, statistics.given, priors))]


@compiled
def _value_and_grad(model: HMM, statistics: Statistics, priors: Priors) -> tuple[Scalar, HMM]:
    value = statistics.log_likelihood + log_prior(model, priors)
    return value, jax.grad(expected)(model, statistics, priors)


def _likelihood(model: HMM, objective: Objective, in_log_space: bool = False) -> Scalar:
    def total(groups: list[Group]) -> Scalar:
        groups = with_ends(model, groups, objective.executor)
        return objective.executor.sum(Likelihood(in_log_space), model, groups)

    whole = total(objective.groups)
    return whole - total(objective.given) if objective.given else whole


@jax.custom_jvp
def _differentiable_likelihood(model: HMM, objective: Objective) -> Scalar:
    return _likelihood(model, objective)


def _likelihood_jvp(
    primals: tuple[HMM, Objective], tangents: tuple[HMM, Objective]
) -> tuple[Scalar, Scalar]:
    """Differentiate in the model by Fisher's identity, and in the data through the recursion."""
    (model, objective), leaves = primals, jax.tree.leaves(tangents[1])
    if all(isinstance(leaf, SymbolicZero) for leaf in leaves):
        statistics = objective.e_step(model, gradients)
        return statistics.log_likelihood, _slope(model, statistics, _dense(tangents[0]))
    inputs, structure = jax.tree.flatten(primals)
    moving = {
        place: tangent
        for place, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def at(moved: dict[int, Array]) -> Scalar:
        arguments = structure.unflatten(moved.get(*item) for item in enumerate(inputs))
        return _likelihood(*arguments, in_log_space=True)

    return jax.jvp(at, ({place: inputs[place] for place in moving},), (moving,))


_differentiable_likelihood.defjvp(_likelihood_jvp, symbolic_zeros=True)


def _dense(tangent: HMM) -> HMM:
    def dense(leaf: Array | SymbolicZero) -> Array | np.ndarray:
        return (
            np.zeros(np.shape(leaf), jnp.result_type(leaf))
            if isinstance(leaf, SymbolicZero)
            else leaf
        )

    return jax.tree.map(dense, tangent)


@compiled
def _slope(model: HMM, statistics: Statistics, direction: HMM) -> Scalar:
    gradient = jax.grad(expected)(model, statistics, None)
    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction))), float)
