"""Recursions for a chain whose chance of leaving a state depends on how long it has been there.

The hidden state is paired with its *age*, the number of earlier rows in the stay (Yu, 2010, "Hidden
semi-Markov models"). A step shifts the ages by one and moves those who leave by a small matrix, so
its cost is in proportion to the number of ages.

There is one forward recursion, in log space, and everything else is its gradient. The gradient of
a sum over paths is the posterior, that of a maximum is the best path, and that of a sum whose terms
are picked at random is a draw.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.inference.log_space import finite
from copulahmm_jax.inference.smoothing import weighted
from copulahmm_jax.numerics.logspace import logsumexp
from copulahmm_jax.numerics.sums import for_whole_batch

ByAge = Float[Array, "states ages"]
ByStep = Float[Array, "steps states lanes"]
Terms = Float[Array, "steps lanes"]
Result = TypeVar("Result")
# Adds log probabilities along an axis, or picks one of them. The last argument is a key or None.
Add = Callable[[Array, int, PRNGKeyArray | None], Array]
# Long sequences are tried with this many ages first, and then with so many times more.
FEWEST_AGES, WIDENING = 128, 4
# With more cells than this, a gradient keeps only some steps' ages, and recomputes the others.
MOST_CELLS_KEPT = 2**22


class Moves(NamedTuple):
    """The log probabilities of staying and of leaving at each age, and of the state that is next.

    Whoever stays at the last age keeps that age.
    """

    stay: ByAge
    leave: ByAge
    following: Float[Array, "states states"]

    def upper_bound(self, n_ages: int) -> "Moves":
        """Return moves over fewer ages, under which no path is less probable.

        A path that never reaches the last age keeps its probability. So the likelihood's relative
        error is at most the posterior mass of the others.
        """

        def cut(table: ByAge) -> ByAge:
            largest = lax.stop_gradient(table[:, n_ages - 1 :]).max(1, keepdims=True)
            return jnp.concatenate([table[:, : n_ages - 1], largest], 1)

        return Moves(cut(self.stay), cut(self.leave), self.following)

    def lower_bound(self, n_ages: int) -> "Moves":
        """Return `upper_bound` without the paths that reach the last age."""
        moves = self.upper_bound(n_ages)
        return moves._replace(stay=moves.stay.at[:, -2].set(-jnp.inf))


class Rows(NamedTuple):
    """What the rows of a block say, with lanes as in `log_space`."""

    log_emissions: ByStep
    first: Bool[Array, "steps lanes"]
    # The states to which a sequence's last row may lead. Other rows allow all.
    exits: Bool[Array, "steps states lanes"] | None = None
    # The last rows whose state is summed over, and not chosen, by a best path.
    unfinished: Bool[Array, "steps lanes"] | None = None


class Problem(NamedTuple):
    """A block's input. `log_initial` is over the states at age 0, or over states and ages.

    If the log probabilities have been divided by a `temperature`, the sums over how a last row ends
    are taken before that division.
    """

    log_initial: Float[Array, "states *ages"]
    moves: Moves
    rows: Rows
    temperature: Scalar | None = None


class Forward(NamedTuple):
    """Terms that add up to each sequence's log probability, and what holds after each row.

    `stay` and `leave` are log probabilities given the row's state and the rows so far. `ages` is
    the log probability of each age, given the same.
    """

    terms: Terms
    stay: ByStep
    leave: ByStep
    ages: Float[Array, "steps states ages lanes"]


class Posterior(NamedTuple):
    """A block's terms, and the weighted posteriors of its rows' states and of its moves."""

    terms: Terms
    states: ByStep
    counts: Moves


def summed(x: Array, axis: int, key: PRNGKeyArray | None = None) -> Array:
    """Return the log of the sum."""
    return logsumexp(x, axis)


def best(x: Array, axis: int, key: PRNGKeyArray | None = None) -> Array:
    """Return the maximum, whose gradient is all in the first entry that has it."""
    return _picked(x, x.argmax(axis, keepdims=True), axis)


def drawn(x: Array, axis: int, key: PRNGKeyArray | None) -> Array:
    """Return the log of the sum, whose gradient is all in one entry, drawn by its share."""
    assert key is not None
    constant = lax.stop_gradient(x)
    place = jnp.expand_dims(jax.random.categorical(key, constant, axis), axis)
    return logsumexp(constant, axis) + _picked(finite(x) - finite(constant), place, axis)


def _picked(x: Array, place: Array, axis: int) -> Array:
    return jnp.where(lax.broadcasted_iota(place.dtype, x.shape, axis) == place, x, 0).sum(axis)


def _times(log_values: Array, factor: Scalar) -> Array:
    return jnp.where(log_values == -jnp.inf, -jnp.inf, finite(log_values) * factor)


def _one_step_back(moves: Moves, onward: ByAge) -> ByAge:
    """Return the log expectation, from each state and age, of exp(`onward`) after one step."""
    staying = moves.stay + jnp.concatenate([onward[:, 1:], onward[:, -1:]], 1)
    leaving = moves.leave + logsumexp(moves.following + onward[None, :, 0], 1)[:, None]
    return logsumexp(jnp.stack([staying, leaving]), 0)


def _exit_terms(problem: Problem, exits: Bool[Array, " states"]) -> ByAge:
    """Return the log probability, from each state and age, that the step leads to `exits`."""
    moves, temperature = problem.moves, problem.temperature
    onward = jnp.broadcast_to(jnp.where(exits, 0.0, -jnp.inf)[:, None], moves.stay.shape)
    if temperature is None:
        return jnp.where(exits.all(), 0, _one_step_back(moves, onward))
    terms = _one_step_back(Moves(*(_times(table, temperature) for table in moves)), onward)
    return jnp.where(exits.all(), 0, _times(terms, 1 / temperature))


def _along_lane(problem: Problem, add: Add, key: PRNGKeyArray | None, is_large: bool) -> Forward:
    """Run the forward recursion along one lane.

    Its scales are constants, so only the total of a sequence's terms has the right derivatives.
    """
    log_initial, moves, rows, _ = problem
    n_ages = moves.stay.shape[1]
    if log_initial.ndim == 1:
        log_initial = jnp.where(jnp.arange(n_ages)[None] == 0, log_initial[:, None], -jnp.inf)

    def step(before: ByAge, inputs: tuple[Rows, Rows, PyTree]) -> tuple[ByAge, Forward]:
        row, following, key = inputs
        keys = [None] * 5 if key is None else jax.random.split(key, 5)
        predicted = jnp.where(row.first, log_initial, before)
        ending = None if row.exits is None else _exit_terms(problem, row.exits)
        log_emission, is_last = row.log_emissions, following.first
        if row.unfinished is not None and following.unfinished is not None:
            onward = jnp.broadcast_to(following.log_emissions[:, None], predicted.shape)
            onward += 0 if following.exits is None else _exit_terms(problem, following.exits)
            otherwise = 0 if ending is None else ending
            ending = jnp.where(following.unfinished, _one_step_back(moves, onward), otherwise)
            is_last |= following.unfinished

        held = add(predicted, 1, keys[0])
        closed = held if ending is None else add(predicted + ending, 1, keys[0])
        # Far outliers would otherwise round the prediction away.
        shift = lax.stop_gradient(
            finite(jnp.where(closed > -jnp.inf, log_emission, -jnp.inf).max())
        )
        evidence = add(closed + (log_emission - shift), 0, keys[1])
        scale = lax.stop_gradient(evidence)
        term = shift + jnp.where(is_last, evidence, scale)
        if row.unfinished is not None:
            term = jnp.where(row.unfinished, 0, term)

        weight = log_emission - shift - finite(scale)
        staying, left = predicted + moves.stay, add(predicted + moves.leave, 1, keys[2])
        entering = add((left + weight)[:, None] + moves.following, 0, keys[3])
        after = jnp.concatenate([entering[:, None], staying + weight[:, None]], 1)
        oldest = add(after[:, -2:], 1, keys[4])
        total = finite(held)
        return jnp.concatenate([after[:, :-2], oldest[:, None]], 1), Forward(
            term, logsumexp(staying, 1) - total, left - total, predicted - total[:, None]
        )

    keys = None if key is None else jax.random.split(key, len(rows.first))
    inputs = rows, jax.tree.map(lambda array: jnp.roll(array, -1, 0), rows), keys
    return (_scan_in_pieces if is_large else lax.scan)(step, log_initial, inputs)[1]


def _scan_in_pieces(step: Callable, start: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """Return `lax.scan`, whose gradient keeps about the square root of the steps' carries."""
    steps = len(jax.tree.leaves(inputs)[0])
    size = math.isqrt(steps)
    # The last piece is filled with the first rows again, whose results are dropped.
    places = jnp.arange(-(-steps // size) * size).reshape(-1, size) % steps
    piece = jax.checkpoint(lambda carry, some: lax.scan(step, carry, some), prevent_cse=False)
    end, results = lax.scan(piece, start, jax.tree.map(lambda array: array[places], inputs))
    return end, jax.tree.map(lambda array: lax.collapse(array, 0, 2)[:steps], results)


def forward(problem: Problem, add: Add = summed, key: PRNGKeyArray | None = None) -> Forward:
    """Run the forward recursion over all the ages. A compiled caller pays for what it reads."""
    rows = problem.rows
    keys = None if key is None else jax.random.split(key, rows.first.shape[1])
    is_large = rows.first.size * problem.moves.stay.size > MOST_CELLS_KEPT

    def along(rows: Rows, key: PRNGKeyArray | None) -> Forward:
        return _along_lane(problem._replace(rows=rows), add, key, is_large)

    return jax.vmap(along, (-1, 0), -1)(rows, keys)


def _with_enough_ages(
    problem: Problem,
    run: Callable[[Moves], Result],
    attempt: Callable[[int], tuple[Result, Bool[Array, ""]]],
) -> Result:
    """Return the first `attempt` with fewer ages that is exact, and if none is, `run` with all."""
    most = min(problem.moves.stay.shape[1], len(problem.rows.first))

    def starting_at(n_ages: int) -> Result:
        if 2 * n_ages > most:
            return run(problem.moves)
        result, is_exact = attempt(n_ages)
        is_exact = for_whole_batch(is_exact)
        return lax.cond(is_exact, lambda: result, lambda: starting_at(WIDENING * n_ages))

    return starting_at(FEWEST_AGES)


def _posterior(
    problem: Problem, weights: Terms, add: Add = summed, key: PRNGKeyArray | None = None
) -> Posterior:
    def terms_at(log_emissions: ByStep, moves: Moves) -> Terms:
        rows = problem.rows._replace(log_emissions=log_emissions)
        return forward(problem._replace(moves=moves, rows=rows), add, key).terms

    terms, pull_back = jax.vjp(terms_at, problem.rows.log_emissions, problem.moves)
    return Posterior(terms, *pull_back(weights.astype(terms.dtype)))


def _fits(counts: Moves, weights: Terms) -> Bool[Array, ""]:
    """Return whether the posterior mass of the stays that reach the last age is mere rounding."""
    return counts.stay[:, -2].sum() <= 32 * jnp.finfo(counts.stay.dtype).eps * weights.max()


def smooth(
    problem: Problem, weights: Terms, add: Add = summed, key: PRNGKeyArray | None = None
) -> Posterior:
    """Return the posteriors or, if `add` is `best` or `drawn`, those of one path.

    The weights must be constant within each sequence.
    """

    def run(moves: Moves) -> Posterior:
        return _posterior(problem._replace(moves=moves), weights, add, key)

    def attempt(n_ages: int) -> tuple[Posterior, Bool[Array, ""]]:
        bounded = problem._replace(moves=problem.moves.upper_bound(n_ages))
        result = run(bounded.moves)
        # To reject a draw for being long would favour short ones.
        (stay, leave, following), judged = result.counts, result
        judged = _posterior(bounded, weights) if add is drawn else judged
        spare = (0, 0), (0, problem.moves.stay.shape[1] - n_ages)
        counts = Moves(jnp.pad(stay, spare), jnp.pad(leave, spare), following)
        return result._replace(counts=counts), _fits(judged.counts, weights)

    return _with_enough_ages(problem, run, attempt)


def likelihood(problem: Problem, weights: Terms) -> Scalar:
    """Return the weighted log-likelihood. It can be differentiated in all its inputs."""
    return weighted(evidence(problem), weights).sum()


def evidence(problem: Problem) -> Terms:
    """Return terms that add up to each sequence's log-likelihood."""

    def run(moves: Moves) -> Terms:
        return forward(problem._replace(moves=moves)).terms

    def attempt(n_ages: int) -> tuple[Terms, Bool[Array, ""]]:
        moves, ones = problem.moves.upper_bound(n_ages), jnp.ones(problem.rows.first.shape)
        bounded = lax.stop_gradient(problem._replace(moves=moves))
        return run(moves), _fits(_posterior(bounded, ones).counts, ones)

    return _with_enough_ages(problem, run, attempt)


def filtering_moves(problem: Problem) -> Float[Array, "steps states states lanes"]:
    """Return the log probability of each move out of each row, given its state and the rows so far.

    A Markov chain with these moves has the same filtered probabilities and the same evidence.
    """

    def run(moves: Moves) -> tuple[ByStep, ByStep]:
        return forward(problem._replace(moves=moves))[1:3]

    def attempt(n_ages: int) -> tuple[tuple[ByStep, ByStep], Bool[Array, ""]]:
        bounds = problem.moves.upper_bound(n_ages), problem.moves.lower_bound(n_ages)
        terms, stay, leave, _ = jax.vmap(lambda moves: forward(problem._replace(moves=moves)))(
            jax.tree.map(lambda *tables: jnp.stack(tables), *bounds)
        )
        # Later rows may rule out a long stay, so the evidence must agree on every row.
        rounding = 32 * jnp.finfo(terms.dtype).eps * (1 + abs(finite(terms[0])))
        agree = (terms[0] == terms[1]) | (abs(terms[0] - terms[1]) <= rounding)
        return (stay[0], leave[0]), agree.all()

    stay, leave = _with_enough_ages(problem, run, attempt)
    following = problem.moves.following
    is_same = jnp.eye(len(following), dtype=bool)[None, ..., None]
    staying = jnp.where(is_same, stay[:, :, None], -jnp.inf)
    return logsumexp(jnp.stack([staying, leave[:, :, None] + following[None, ..., None]]), 0)
