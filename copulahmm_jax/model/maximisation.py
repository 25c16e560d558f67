"""The M-step, and the line search that keeps it from lowering the objective."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, Scalar

from copulahmm_jax.model import metric, search_space
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.objective import Objective, Priors
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.model.threads import while_loop
from copulahmm_jax.numerics.compiling import compiled

MAX_SHORTENINGS = 12


@compiled
def propose(
    model: HMM, statistics: Statistics, priors: Priors
) -> tuple[HMM, Bool[ArrayLike, ""] | None]:
    """Return the model after every term's M-step, and whether the likelihood may have fallen.

    The second result is None if all the steps are exact, so that it cannot.
    """
    if statistics.given is not None:
        return search_space.moved(model, metric.scoring_move(model, statistics, priors)), True
    before = list(zip(model.terms(), statistics.terms, priors.terms, strict=True))
    terms = [term.maximise(sums, prior) for term, sums, prior in before]
    pairs = zip(before, terms, strict=True)
    is_sure = jnp.array([old.is_sure(new, sums) for (old, sums, _), new in pairs]).all()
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


def improve(
    model: HMM, statistics: Statistics, objective: Objective, is_scored: bool = True
) -> tuple[HMM, int | Int[Array, ""]]:
    """Return the model after the monotone M-step, and the number of passes that this took.

    `is_scored` says that the statistics are of exactly these data, and so hold their likelihood.
    """
    if statistics.given is None:
        proposal, may_lose = propose(model, statistics, objective.priors)
        if may_lose is None:
            return proposal, 0
    else:
        proposal, may_lose = metric.scoring_move(model, statistics, objective.priors), np.True_
    level = objective.value_from(model, statistics) if is_scored else objective.value(model)
    return shorten(model, proposal, level, objective.value, may_lose)


def shorten(
    model: HMM,
    proposal: HMM | Point,
    level: Scalar,
    score: Callable[[HMM], Scalar],
    may_lose: Any = np.True_,
) -> tuple[HMM, Any]:
    """Backtrack from `proposal` towards `model` until `score` is at least `level`.

    If `proposal` is a model, its terms with an exact M-step are not shortened. Returns the model
    that was reached, and the number of passes over the data.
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
