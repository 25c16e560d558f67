"""One iteration of EM, as pure functions."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Int, Scalar, ScalarLike

from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model import metric, search_space
from copulahmm_jax.model.blocks import Group
from copulahmm_jax.model.executor import Executor
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.objective import Objective, Priors
from copulahmm_jax.model.prepared import Data, Prepared, RowIndex, prepare
from copulahmm_jax.model.rows import check_possible
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.model.threads import stop_if_cancelled, while_loop
from copulahmm_jax.numerics.compiling import Function, compiled

MAX_SHORTENINGS = 12


class Surrogate(Statistics):
    """Statistics that are not under the posterior, so their M-step may lower the likelihood."""


def e_step(
    model: HMM,
    data: Data,
    *,
    temperature: ScalarLike | None = None,
    states: Int[ArrayLike, "*rows"] | None = None,
) -> tuple[Statistics, Scalar]:
    """Return the expected statistics, which add over subjects, and the log-likelihood.

    Args:
        model: A complete model.
        data: A `Panel`, a `Batch` or the result of `prepare`.
        temperature: T divides the log joint density before smoothing, as in deterministic
            annealing. The second result is then T log Σ p(data, path)^(1/T).
        states: A path, by row as `viterbi` and `sample_states` give it, whose counts replace the
            posterior, as in stochastic EM; -1 leaves a row's state open. The second result is then
            log p(data, path).
    """
    data = prepare(model, data)
    objective = data.objective if states is None else on_path(model, data, states)
    is_known = temperature is not None and not isinstance(temperature, Tracer)
    if is_known and (np.ndim(temperature) or not 0 < np.asarray(temperature) < np.inf):
        raise ModelError(f"temperature must be one positive number, but is {temperature!r}.")
    heat = None if temperature is None else jnp.asarray(temperature, float)
    statistics = objective.e_step(model, temperature=heat)
    total = statistics.log_likelihood
    if states is not None and not isinstance(total, Tracer) and not math.isfinite(total):
        check_possible(model, data, data.objective.log_likelihood(model))
        check_possible(model, replace(data, objective=objective), total)
    check_possible(model, data, total)
    return statistics if states is None and heat is None else Surrogate(*statistics), total


def on_path(model: HMM, data: Prepared, states: Int[ArrayLike, "*rows"]) -> Objective:
    """Return the objective in which each row is known to be in its state of `states`."""
    data.check_has_rows()
    states, size = jnp.asarray(states), len(model.state_names)
    if states.shape != data.rows.cells.shape or not jnp.issubdtype(states.dtype, jnp.integer):
        raise DataError(
            f"states must hold a whole number for each row, in an array of shape "
            f"{data.rows.cells.shape}, but holds {states.dtype} in one of shape {states.shape}."
        )
    if not isinstance(states, Tracer) and not -1 <= np.min(states) <= np.max(states) < size:
        raise DataError(f"states must be from 0 to {size - 1}, or -1 where one is left open.")
    objective = data.objective
    allowed = _allowing(objective.groups, data.rows, states, size)
    pairs = zip(objective.groups, allowed, strict=True)
    groups = [replace(group, blocks=group.blocks._replace(allowed=mask)) for group, mask in pairs]
    return replace(objective, groups=groups)


@functools.partial(compiled, static_argnames="size")
def _allowing(
    groups: list[Group], rows: RowIndex, states: Int[Array, "*rows"], size: int
) -> list[Bool[Array, "blocks states rows"]]:
    """Return each group's `allowed`, narrowed to the path."""
    ends = np.cumsum([group.blocks.starts.size for group in groups])
    by_cell, masks = jnp.full(ends[-1], -1, states.dtype).at[rows.cells].set(states), []
    for group, path in zip(groups, jnp.split(by_cell, ends[:-1]), strict=True):
        blocks = group.blocks
        path = path.reshape(blocks.weight.shape)
        # An unfinished row shows the state before it, and the end of its step stays unknown.
        is_open = (path < 0) | ~blocks.is_present
        is_open |= False if blocks.unfinished is None else blocks.unfinished
        path, is_open = (array.reshape(len(array), 1, -1) for array in (path, is_open))
        mask = is_open | (path == jnp.arange(size)[None, :, None])
        masks.append(mask if blocks.allowed is None else mask & blocks.allowed)
    return masks


def m_step(model: HMM, statistics: Statistics, data: Data) -> HMM:
    """Return the next model, given the statistics of `model`.

    Parts with closed forms are maximised. The others, such as margins under a copula, take one
    scoring step, shortened until the likelihood of `data` does not fall. Where rows are `given`, no
    closed form is exact, and all parts take that step. It is not shortened if the statistics came
    from a `temperature` or from `states`, whose purpose is to let the likelihood fall.
    """
    objective = prepare(model, data).objective
    if isinstance(statistics, Surrogate):
        return propose(model, statistics, objective.priors)[0]
    return _improve(model, statistics, objective, is_scored=False)[0]


def em_step(model: HMM, data: Data) -> tuple[HMM, Scalar]:
    """Return the model after one step of `EM()`, and the log-likelihood of the one passed in."""
    data = prepare(model, data)
    following, log_likelihood = _in_fewest_calls(_em_step, data.executor)(model, data.objective)
    check_possible(model, data, log_likelihood)
    return following, log_likelihood


def iterate(model: HMM, data: Prepared) -> tuple[HMM, Statistics, int | Int[Array, ""]]:
    """Return the next model, the statistics of this one, and the number of passes taken."""
    result = _in_fewest_calls(_iterate, data.executor)(model, data.objective)
    check_possible(model, data, result[1].log_likelihood)
    return result


def _iterate(model: HMM, objective: Objective) -> tuple[HMM, Statistics, int | Int[Array, ""]]:
    statistics = objective.e_step(model)
    following, passes = _improve(model, statistics, objective)
    return following, statistics, 1 + passes


def _em_step(model: HMM, objective: Objective) -> tuple[HMM, Scalar]:
    # On small data, handing back the statistics too would add a tenth to the time.
    statistics = objective.e_step(model)
    return _improve(model, statistics, objective)[0], statistics.log_likelihood


def _in_fewest_calls(step: Function, executor: Executor) -> Function:
    """Return `step`, as one compiled call unless the executor needs the host between passes."""
    stop_if_cancelled()
    return _as_one_call(step) if executor.suits_one_call else step


@functools.cache
def _as_one_call(step: Function) -> Function:
    return compiled(step, is_brief=True)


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


def _improve(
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
