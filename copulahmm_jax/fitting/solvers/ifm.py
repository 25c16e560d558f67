"""The copula paper's two-stage EM."""

from typing import Any

from copulahmm_jax.emissions.factor import AbstractFactor, Reader
from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo, penalised, without_given
from copulahmm_jax.model.blocks import density_reader
from copulahmm_jax.model.expectation import Statistics, collect
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.term import Prior


class IFM(AbstractSolver):
    """EM with the copula paper's M-step: inference functions for margins.

    Each margin is fitted as if it were alone, and then the copula given the new margins. That does
    not maximise EM's objective, so the likelihood can fall, and the end point lies below the
    maximum. A stage without a closed form takes one scoring step.
    """

    def step(self, model: HMM, state: None, data: Data) -> tuple[HMM, None, StepInfo]:
        data = without_given(self, model, data)
        first = collect(_first_stage_reader, model, data)
        following = first_stage(model, first, data.priors)
        has_second = any(factor.stages()[1] is not None for factor in model.factors())
        if has_second:
            second = collect(_second_stage_reader, model, data, following)
            following = _second_stage(following, second, data.priors)
        return following, None, StepInfo(penalised(model, first, data), 1 + has_second)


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
def first_stage(model: HMM, statistics: Statistics, priors: list[Prior]) -> HMM:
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
