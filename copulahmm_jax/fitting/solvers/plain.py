"""EM, on the posterior or on the best path."""

from jaxtyping import Scalar

from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo, penalised, without_given
from copulahmm_jax.model import em
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data, prepare


class EM(AbstractSolver):
    """Monotone, generalised EM: closed forms where they are exact, and scoring steps elsewhere."""

    is_monotone = True

    def step(self, model: HMM, state: None, data: Data) -> tuple[HMM, None, StepInfo]:
        data = prepare(model, data)
        following, statistics, passes = em.iterate(model, data)
        objective, is_stuck = penalised(model, statistics, data), passes > 1 + em.MAX_SHORTENINGS
        return following, None, StepInfo(objective, passes, None, statistics, is_stuck)


class ViterbiEM(AbstractSolver):
    """EM on hard assignments: each subject is taken to have followed its Viterbi path.

    The objective is the log joint probability of the data and those paths, which never falls. Its
    maximum is not the likelihood's, and is biased where states overlap.
    """

    is_monotone = True

    def step(self, model: HMM, state: None, data: Data) -> tuple[HMM, None, StepInfo]:
        data = without_given(self, model, data)

        def score(trial: HMM) -> Scalar:
            return penalised(trial, em.expect(trial, data, hard=True), data)

        statistics = em.expect(model, data, hard=True)
        objective, trials = penalised(model, statistics, data), 0
        following, doubts = em.propose(model, statistics, data.priors)
        if doubts is not None:
            following, trials = em.shorten(model, following, objective, score)
        is_stuck = trials > em.MAX_SHORTENINGS
        return following, None, StepInfo(objective, 1 + trials, None, statistics, is_stuck)
