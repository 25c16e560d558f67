"""The solver interface, plain EM, and the copula paper's two-stage EM."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import PRNGKeyArray, Scalar

from copulahmm_jax.emissions.factor import AbstractFactor, Reader
from copulahmm_jax.model import em
from copulahmm_jax.model.blocks import density_reader
from copulahmm_jax.model.expectation import Statistics, collect
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Prepared
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.term import Prior


class StepInfo(NamedTuple):
    """What a step reports.

    `objective` is the log-likelihood, with any penalty in force, of the latest model that the
    solver has accepted and scored; for EM that is the model passed in. `passes` counts this step's
    passes over the data. `remaining` is the solver's own estimate of the gain still to come, if it
    has one, and `statistics` are that model's, if the step computed them. A step that `is_stuck`
    gained nothing because it found no way up, which is not convergence.
    """

    objective: Scalar
    passes: Any = 1
    remaining: Scalar | None = None
    statistics: Statistics | None = None
    is_stuck: Any = False


class AbstractSolver(eqx.Module):
    """A pure `init` and `step`; `fit` is a loop around them."""

    # A monotone solver has converged when little gain remains; any other, when it stops moving.
    is_monotone: ClassVar[bool] = False

    def init(self, model: HMM, data: Prepared, key: PRNGKeyArray) -> Any:
        """The solver's own state."""
        return None

    @abc.abstractmethod
    def step(self, model: HMM, state: Any, data: Prepared) -> tuple[HMM, Any, StepInfo]: ...


class EM(AbstractSolver):
    """Monotone, generalised EM: closed forms where they are exact, and scoring steps elsewhere."""

    is_monotone = True

    def step(self, model: HMM, state: None, data: Prepared) -> tuple[HMM, None, StepInfo]:
        following, statistics, passes = em.iterate(model, data)
        objective = statistics.log_likelihood + em.penalty(model, data.priors)
        is_stuck = passes > 1 + em.MAX_SHORTENINGS
        return following, None, StepInfo(objective, passes, None, statistics, is_stuck)


class IFM(AbstractSolver):
    """EM with the copula paper's M-step: inference functions for margins.

    Each margin is fitted as if it were alone, and then the copula given the new margins. That does
    not maximise EM's objective, so the likelihood can fall, and the end point lies below the
    maximum. A stage without a closed form takes one scoring step.
    """

    def step(self, model: HMM, state: None, data: Prepared) -> tuple[HMM, None, StepInfo]:
        first = collect(_first_stage_reader, model, data)
        following = _first_stage(model, first, data.priors)
        has_second = any(factor.stages()[1] is not None for factor in model.factors())
        if has_second:
            second = collect(_second_stage_reader, model, data, following)
            following = _second_stage(following, second, data.priors)
        objective = first.log_likelihood + em.penalty(model, data.priors)
        return following, None, StepInfo(objective, 1 + has_second)


def _staged(factor: AbstractFactor, stage: Any, shared: Any) -> Reader:
    """The posterior of `factor`'s model, with the statistics of `stage`."""
    read_density = density_reader(factor, shared)
    if stage is None:
        return read_density
    read_stage = stage.reader(shared)
    return lambda cells: (read_density(cells)[0], read_stage(cells)[1])


def _first_stage_reader(factor: AbstractFactor, shared: Any) -> Reader:
    return _staged(factor, factor.stages()[0], shared)


def _second_stage_reader(factor: AbstractFactor, shared: Any, updated: AbstractFactor) -> Reader:
    return _staged(factor, updated.stages()[1], shared)


@compiled
def _first_stage(model: HMM, statistics: Statistics, priors: list[Prior]) -> HMM:
    stages = [*model.terms()[:2], *(factor.stages()[0] for factor in model.factors())]
    each = zip(stages, statistics.terms, priors, strict=True)
    return model.with_terms([stage.maximise(own, prior) for stage, own, prior in each])


@compiled
def _second_stage(model: HMM, statistics: Statistics, priors: list[Prior]) -> HMM:
    terms: list[Any] = model.terms()
    for place, factor in enumerate(model.factors(), 2):
        if (stage := factor.stages()[1]) is not None:
            terms[place] = stage.maximise(statistics.terms[place], priors[place])
    return model.with_terms(terms)
