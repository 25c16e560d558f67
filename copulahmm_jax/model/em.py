"""One iteration of EM, as pure functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Scalar

from copulahmm_jax.emissions.factor import AbstractFactor, Reader
from copulahmm_jax.model import metric, search_space
from copulahmm_jax.model.cores import Result, stop_if_cancelled, while_loop
from copulahmm_jax.model.expectation import Statistics, collect
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.layout import Group
from copulahmm_jax.model.likelihood import total_log_likelihood
from copulahmm_jax.model.prepared import Data, Prepared, prepare
from copulahmm_jax.model.rows import check_possible
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.network import weight_penalty
from copulahmm_jax.parameters.term import Prior

MAX_SHORTENINGS = 12


def _own_reader(factor: AbstractFactor, shared: Any) -> Reader:
    return factor.reader(shared)


def expect(model: HMM, data: Prepared, hard: bool = False) -> Statistics:
    """The E-step, unchecked: the log-likelihood is -inf for impossible data."""
    return collect(_own_reader, model, data, hard=hard)


def e_step(model: HMM, data: Data) -> tuple[Statistics, Scalar]:
    """The expected statistics, which add over subjects, and the log-likelihood."""
    data = prepare(model, data)
    statistics = expect(model, data)
    check_possible(model, data, statistics.log_likelihood)
    return statistics, statistics.log_likelihood


def m_step(model: HMM, statistics: Statistics, data: Data) -> HMM:
    """The next model, given the statistics of `model`.

    Parts with closed forms are maximised. The others, such as margins under a copula, take one
    scoring step, shortened until the likelihood of `data` does not fall. Where rows are
    `given`, no closed form is exact, and all parts take that step.
    """
    return _improve(model, statistics, prepare(model, data), None)[0]


def em_step(model: HMM, data: Data) -> tuple[HMM, Scalar]:
    """One iteration of `EM()`: the next model, and the log-likelihood of the one passed in."""
    data = prepare(model, data)
    following, log_likelihood = _in_fewest_calls(_em_step, model, data)
    check_possible(model, data, log_likelihood)
    return following, log_likelihood


def iterate(model: HMM, data: Prepared) -> tuple[HMM, Statistics, Any]:
    """The next model, the statistics of this one, and the number of passes taken."""
    result = _in_fewest_calls(_iterate, model, data)
    check_possible(model, data, result[1].log_likelihood)
    return result


def _iterate(model: HMM, data: Prepared) -> tuple[HMM, Statistics, Any]:
    statistics = expect(model, data)
    following, passes = _improve(model, statistics, data, statistics.log_likelihood)
    return following, statistics, 1 + passes


def _em_step(model: HMM, data: Prepared) -> tuple[HMM, Scalar]:
    """On small data, handing back the statistics too would add a tenth to the time."""
    following, statistics, _ = _iterate(model, data)
    return following, statistics.log_likelihood


def _in_fewest_calls(step: Callable[[HMM, Prepared], Result], model: HMM, data: Prepared) -> Result:
    if data.placement.suits_one_call:
        stop_if_cancelled()
        return _as_one_call(step)(model, data.groups, data.priors)
    return step(model, data)


@functools.cache
def _as_one_call(step: Callable[[HMM, Prepared], Result]) -> Callable[..., Result]:
    def on_blocks(model: HMM, groups: list[Group], priors: list[Prior]) -> Result:
        return step(model, Prepared.of_blocks(groups, priors))

    return compiled(on_blocks, is_brief=True)


@compiled
def penalty(model: HMM, priors: list[Prior]) -> Scalar:
    each = zip(model.factors(), priors[2:], strict=True)
    terms = (jnp.where(p.rows > 0, p.rows * f.penalty(p.spread), 0).sum() for f, p in each)
    return jnp.asarray(sum(terms) + weight_penalty(model))


@compiled
def propose(model: HMM, statistics: Statistics, priors: list[Prior]) -> tuple[HMM, Any]:
    """Every term's own M-step, and whether it may lose; None if all are exact, so none can."""
    if statistics.given is not None:
        return search_space.moved(model, metric.scoring_move(model, statistics, priors)), True
    each = zip(model.terms(), statistics.terms, priors, strict=True)
    terms = [term.maximise(own, prior) for term, own, prior in each]
    each = zip(model.terms(), terms, statistics.terms, strict=True)
    is_sure = jnp.array([old.is_sure(new, own) for old, new, own in each]).all()
    return model.with_terms(terms), None if all(term.is_exact for term in terms) else ~is_sure


def rounding_noise(objective: Any) -> Any:
    """How far two evaluations of one objective can differ by rounding alone."""
    return 8 * float(jnp.finfo(float).eps) * (abs(objective) + 1)


@compiled
def _shortened(model: HMM, proposal: HMM | Point, shortenings: Int[Array, ""]) -> HMM:
    length = jnp.where(shortenings < MAX_SHORTENINGS, 0.4**shortenings, 0)

    def cut(move: Array) -> Array:
        return jnp.where(length > 0, length * move, 0)  # A move that failed may not be finite.

    if not isinstance(proposal, HMM):
        return search_space.moved(model, cut(proposal))
    terms = [
        new if new.is_exact else jax.tree.map(lambda a, b: a + cut(b - a), old, new)
        for old, new in zip(model.terms(), proposal.terms(), strict=True)
    ]
    return model.with_terms(terms)


def _improve(
    model: HMM, statistics: Statistics, data: Prepared, log_likelihood: Scalar | None
) -> tuple[HMM, Any]:
    """The monotone M-step, and the number of passes over the data that it took."""
    if statistics.given is None:
        proposal, doubts = propose(model, statistics, data.priors)
        if doubts is None:
            return proposal, 0
    else:
        proposal, doubts = metric.scoring_move(model, statistics, data.priors), np.True_

    def score(trial: HMM) -> Scalar:
        return total_log_likelihood(trial, data) + penalty(trial, data.priors)

    level = score(model) if log_likelihood is None else log_likelihood + penalty(model, data.priors)
    return shorten(model, proposal, level, score, doubts)


def shorten(
    model: HMM,
    proposal: HMM | Point,
    level: Scalar,
    score: Callable[[HMM], Scalar],
    may_lose: Any = np.True_,
) -> tuple[HMM, Any]:
    """`proposal`, cut back until it scores `level`, and the passes taken.

    Of a model only the inexact terms are cut back, and of a move all entries.
    """
    # The step's length is piecewise constant in the model, so it has no derivative.
    old, new, least = _held(model, proposal, level)

    def try_next(state: tuple[Any, Any]) -> tuple[Any, Any]:
        shortenings = state[0] + 1
        has_lost = ~(score(_shortened(old, new, shortenings)) >= least)
        return shortenings, has_lost & (shortenings < MAX_SHORTENINGS)

    shortenings, _ = while_loop(lambda state: state[1], try_next, (-1, may_lose))
    return _shortened(model, proposal, shortenings + (shortenings < 0)), shortenings + 1


@compiled
def _held(model: HMM, proposal: HMM | Point, level: Scalar) -> tuple[HMM, HMM | Point, Scalar]:
    return lax.stop_gradient((model, proposal, level - rounding_noise(level)))
