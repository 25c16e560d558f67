"""One iteration of EM, as pure functions."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Int, Scalar, ScalarLike

from copulahmm_jax.engine.blocks import Group
from copulahmm_jax.engine.executor import Executor
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.maximisation import improve, propose
from copulahmm_jax.engine.objective import Objective
from copulahmm_jax.engine.prepared import Data, Prepared, RowIndex, for_scoring, prepare
from copulahmm_jax.engine.rows import check_possible
from copulahmm_jax.engine.tallies import e_step_and_score
from copulahmm_jax.engine.threads import stop_if_cancelled
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled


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
    data = for_scoring(model, data)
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
    if (
        not isinstance(states, Tracer)
        and not -1 <= int(np.min(states)) <= int(np.max(states)) < size
    ):
        raise DataError(f"states must be from 0 to {size - 1}, or -1 where one is left open.")
    objective = data.objective
    allowed = _allowing(objective.groups, data.rows, states.astype(np.int32), size)
    pairs = zip(objective.groups, allowed, strict=True)
    groups = [replace(group, blocks=group.blocks._replace(allowed=mask)) for group, mask in pairs]
    return replace(objective, groups=groups)


@functools.partial(compiled, static_argnames="size")
def _allowing(
    groups: list[Group], rows: RowIndex, states: Int[Array, "*rows"], size: int
) -> list[Bool[Array, "blocks states rows"]]:
    """Return each group's `allowed`, narrowed to the path."""
    ends = np.cumsum([group.blocks.starts.size for group in groups])
    # A leading row has no cell of its own.
    cells = rows.cells if rows.leading is None else rows.cells + ends[-1] * rows.leading.is_leading
    by_cell, masks = jnp.full(ends[-1], -1, states.dtype).at[cells].set(states, mode="drop"), []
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
    return improve(model, statistics, objective, is_scored=False)[0]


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
    statistics, score = e_step_and_score(model, objective)
    following, passes = improve(model, statistics, objective, score=score)
    return following, statistics, 1 + passes


def _em_step(model: HMM, objective: Objective) -> tuple[HMM, Scalar]:
    # On small data, handing back the statistics too would add a tenth to the time.
    following, statistics, _ = _iterate(model, objective)
    return following, statistics.log_likelihood


def _in_fewest_calls(step: Callable, executor: Executor) -> Callable:
    """Return `step`, as one compiled call unless the executor needs the host between passes."""
    stop_if_cancelled()
    return _as_one_call(step) if executor.suits_one_call else step


@functools.cache
def _as_one_call(step: Callable) -> Callable:
    return compiled(step, by_block=True)
