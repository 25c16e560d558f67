"""Drawing a hidden path row by row, in JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.chains import changing
from copulahmm_jax.chains.course import Course
from copulahmm_jax.chains.semi_markov import SemiMarkov
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.part import expand
from copulahmm_jax.parameters.regression import regressions_of

# Given a key, a state and the time, the next state and its time, or the same state and the end.
NextMove = Callable[[PRNGKeyArray, Array, Scalar], tuple[Array, Scalar]]


class Step(NamedTuple):
    """One planned row of one sequence, as it turned out."""

    # -1 if the row never takes place.
    state: Int[Array, ""]
    # The `after_visit` endpoint in which the visit ends, or -1.
    ending: Int[Array, ""]
    time: Scalar


def first_row(
    model: HMM,
    log_initial: Float[Array, " hidden"],
    key: PRNGKeyArray,
    time: Scalar,
    exists: ArrayLike,
) -> tuple[Step, Int[Array, ""]]:
    """Return a sequence's first row, and the age of its stay, which is what `stepper` carries."""
    state = jax.random.categorical(key, model.state_map.entered(log_initial, -np.inf))
    state = jnp.where(exists, state, -1).astype(jnp.int32)
    return Step(state, jnp.full_like(state, -1), time), jnp.zeros_like(state)


def in_model_states(model: HMM, rows: Step) -> Step:
    """Return the rows with the model's states in place of the chain's."""
    states = jnp.array([*model.state_map.emission_states, -1], rows.state.dtype)
    return Step(states[rows.state], states[rows.ending], rows.time)


def stepper(model: HMM, steps: int) -> Callable:
    """Return the step of a scan that draws the next row, and gives out the present one.

    Its inputs are a key, the log probabilities or rates or their `Course` (None without
    covariates), the next row's time, and whether one is planned.
    """
    is_timed, hidden = model.transitions.is_timed, model.state_map.n_hidden
    ends_visit = jnp.array([False] * hidden + [e.after_visit for e in model.endpoints])

    def advance(row: Step, inputs: PyTree) -> tuple[Step, Step]:
        key, log_moves, until, has_next = inputs
        log_moves = model.transitions.log_matrix() if log_moves is None else log_moves
        is_living = (row.state >= 0) & (row.state < hidden) & (row.ending < 0)
        goes_on, none = is_living & has_next, jnp.full_like(row.state, -1)
        if is_timed:
            until = jnp.where(goes_on, until, row.time)
            if isinstance(log_moves, Course):
                next_move = _at_changing_rates(model, log_moves, row.time, until)
            else:
                next_move = _at_constant_rates(log_moves, until)
            last, state, time = _jump(
                key, next_move, jnp.maximum(row.state, 0), row.time, until, hidden
            )
            ending = jnp.where(goes_on & ends_visit[state], state, none)
            state = jnp.where(ends_visit[state], last, state)
            return Step(jnp.where(goes_on, state, none), ending, time), row
        state = jax.random.categorical(key, log_moves[row.state]).astype(row.state.dtype)
        ended = row._replace(ending=jnp.where(is_living & ends_visit[state], state, none))
        return Step(jnp.where(goes_on & ~ends_visit[state], state, none), none, until), ended

    def without_age(carry: tuple[Step, Array], inputs: PyTree) -> tuple[PyTree, Step]:
        after, ended = advance(carry[0], inputs)
        return (after, carry[1]), ended

    chain = model.transitions
    return _with_ages(advance, chain, steps) if isinstance(chain, SemiMarkov) else without_age


def _with_ages(advance: Callable, chain: SemiMarkov, steps: int) -> Callable:
    """Return the step of a scan that also counts each stay's rows, which set its matrix."""
    stay, leave, following = chain.log_moves(steps)

    def with_age(carry: tuple[Step, Array], inputs: PyTree) -> tuple[PyTree, Step]:
        (row, age), (key, _, *rest) = carry, inputs
        leaving = leave[:, age, None] + following
        log_moves = jnp.where(np.diag(~chain.is_final), stay[:, age, None], leaving)
        after, ended = advance(row, (key, log_moves, *rest))
        return (after, jnp.where(after.state == row.state, age + 1, 0)), ended

    return with_age


def _jump(
    key: PRNGKeyArray,
    next_move: NextMove,
    state: Int[Array, ""],
    time: Scalar,
    until: Scalar,
    n_hidden: int,
) -> tuple[Int[Array, ""], Int[Array, ""], Scalar]:
    """Return the last hidden state, and the state and time at `until` or at an entry before it."""

    def stay(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        key, _, state, time = carry
        key, draw = jax.random.split(key)
        return key, state, *next_move(draw, state, time)

    start, limit = lax.stop_gradient((time, until))
    _, last, state, reached = lax.while_loop(
        lambda carry: (carry[2] < n_hidden) & (carry[3] < limit), stay, (key, state, state, start)
    )
    return last, state, jnp.where(reached < limit, reached, until)


def _at_constant_rates(log_rates: Float[Array, "states states"], until: Scalar) -> NextMove:
    """Return the draw in which a stay ends with the first of an exponential time for each move."""
    until = lax.stop_gradient(until)

    def next_move(key: PRNGKeyArray, state: Array, time: Scalar) -> tuple[Array, Scalar]:
        waits = jnp.exp(-jax.random.gumbel(key, log_rates.shape[:1]) - log_rates[state])
        arrival = time + waits.min()
        following = jnp.where(arrival < until, waits.argmin().astype(state.dtype), state)
        return following, jnp.where(arrival < until, arrival, until)

    return next_move


def _at_changing_rates(model: HMM, course: Course, begin: Scalar, until: Scalar) -> NextMove:
    """Return the draw for a gap in which the covariates follow this course from `begin`."""
    begin, until = lax.stop_gradient((begin, until))
    course, span = jax.tree.map(lambda value: value[None], (course, until - begin))
    (regression,) = regressions_of(expand(model.transitions))
    rates = changing.ChangingRates.of(regression, course, span)

    def next_move(key: PRNGKeyArray, state: Array, time: Scalar) -> tuple[Array, Scalar]:
        (following,), (after,) = changing.next_move(key, rates, state[None], (time - begin)[None])
        return following, jnp.where(following == state, until, jnp.minimum(begin + after, until))

    return next_move
