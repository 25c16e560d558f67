"""What an initial distribution and the transitions provide, and the defaults for one's own."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PyTree, Scalar

from copulahmm_jax.chains.course import Paces
from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.sums import ratio, row_totals
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.layout import Rearrangement
from copulahmm_jax.parameters.linear import with_moves_named
from copulahmm_jax.parameters.network import weight_penalty
from copulahmm_jax.parameters.parameter import Expanded, Parameter
from copulahmm_jax.parameters.part import layouts_of, map_parameters, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import at_centre, map_regressions, regressions_of
from copulahmm_jax.parameters.term import AbstractTerm, Preconditioner, PseudoRows, ascend, no_data

# The information of a user's part with covariates is a square matrix over its entries.
MAX_REGRESSED_ENTRIES = 500
# The coordinates at which a user's part is tried, to check it and to find its zeros.
_PROBES = (0.0, -1.5, 1.5, -4.0, 4.0)
# The expected steps out of each state on each row. A sequence's start counts as one state.
Leaving = Float[Array, "states rows"]
Terms = Float[Array, "terms rows"]


class Exact(NamedTuple):
    """The steps that are known to be spent in one state, and those that may end with a move."""

    is_stay: Bool[AnyArray, "*rows"]
    may_move: Bool[AnyArray, "*rows"]


class Steps(NamedTuple):
    """For each row, the step of the chain that leaves it."""

    is_taken: Bool[AnyArray, "*rows"]
    gap: Float[AnyArray, "*rows"]
    is_entry: Bool[AnyArray, "*rows"]
    """Whether it enters an endpoint at a known time."""
    n_hidden: int
    exact: Exact | None = None

    def at(self, index: Int[np.ndarray, "blocks rows"]) -> "Steps":
        """Return the steps out of the rows at `index`. None leaves the padding, which is at -1."""
        is_row = index >= 0
        is_taken, is_entry = self.is_taken[index] & is_row, self.is_entry[index] & is_row
        exact = self.exact and Exact(*(mask[index] & is_row for mask in self.exact))
        return Steps(is_taken, np.where(is_row, self.gap[index], 0), is_entry, self.n_hidden, exact)


class WithCovariates(NamedTuple):
    """What a part encoded for one block, and the terms of each of its regressions."""

    encoded: PyTree
    # Those of a regression with random effects are `AwaitingEffects`, until the engine adds them.
    terms: list[PyTree]


class AbstractChainPart(AbstractTerm):
    """A part of the hidden chain. By default its sufficient statistics are expected counts."""

    # Whether its parameters have one axis (initial) or two (transitions) over the states.
    has_state_axes: ClassVar[bool] = False

    @abc.abstractmethod
    def log_table(self) -> Float[Array, "*states outcomes"]:
        """Return `log_initial()` or `log_matrix()`."""

    def m_step(self, counts: Float[Array, "*states outcomes"]) -> Mapping[str, Array] | None:
        """Return each parameter's value at the maximum, by name, given the expected counts.

        These are of first rows in each state, or of moves from each state to each. The default,
        None, leaves the maximum to Newton's method, and so does any fixed or tied parameter.
        """
        return None

    def term(self) -> PyTree:
        """Return the term of EM's objective that reads the part."""
        return CustomRegression(self) if regressions_of(self) else self

    def objective(self, statistics: PyTree, prior: PseudoRows) -> Scalar:
        table = self.log_table()
        return jnp.where(jnp.isnan(table).any(), -jnp.inf, expected_log(statistics, table))

    def maximise(self, statistics: PyTree, prior: PseudoRows) -> Self:
        is_plain = all(p.layout.is_free.all() and not p.layout.is_tied for p in parameters_of(self))
        if not is_plain or (values := self.m_step(statistics)) is None:
            return ascend(self, lambda part: part.objective(statistics, prior))
        if unknown := sorted(values.keys() - self.own_parameters().keys()):
            raise ModelError(f"{self.label('m_step')} returns {unknown}, which are no parameters.")

        def moved(stored: Parameter, value: Array) -> Parameter:
            value = jnp.broadcast_to(jnp.asarray(value, float), stored.layout.shape)
            # Without counts a closed form divides 0 by 0, and on a boundary it has no coordinates.
            return stored.with_value(
                value, jnp.isfinite(stored.layout.constraint.coordinates(value))
            )

        best = self.replace(**{name: moved(self.stored(name), v) for name, v in values.items()})
        has_fallen = best.objective(statistics, prior) < self.objective(statistics, prior)
        return jax.tree.map(functools.partial(jnp.where, has_fallen), self, best)

    def preconditioner(self, statistics: PyTree, prior: PseudoRows) -> Preconditioner:
        """Divide by a quarter of the counts, which is the most that they say of a log odds."""
        information, parameters = 1 + statistics.sum() / 4, parameters_of(self)
        return lambda arrays: [
            p.pool(array) / information for p, array in zip(parameters, arrays, strict=True)
        ]

    def _near(self, coordinate: float) -> Self:
        """Return the part at the covariates' centre, with missing values near this coordinate."""

        def filled(p: Parameter) -> Parameter:
            if p.free is not None:
                return p
            uneven = coordinate * (1 + np.sin(1 + np.arange(p.layout.n_free)) / 8)
            return Parameter(jnp.asarray(uneven, float), p.layout)

        return map_parameters(filled, at_centre(self))

    def _probed(self) -> dict[float, Float[np.ndarray, "*states outcomes"]]:
        """Return `log_table` at each of `_PROBES` where it is defined, or raise if it is wrong."""
        blank = map_parameters(lambda p: p.reset(), self)
        method = self.label("log_initial" if isinstance(self, AbstractInitial) else "log_matrix")
        with jax.ensure_compile_time_eval():
            tables = {x: np.asarray(blank._near(x).log_table()) for x in _PROBES}
            is_known = not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(self))
            has_values = is_known and all(p.free is not None for p in parameters_of(self))
            given = [np.asarray(at_centre(self).log_table())] if has_values else []
        tables = {x: table for x, table in tables.items() if not np.isnan(table).any()}
        tables |= {} if tables else dict(zip(_PROBES, given, strict=False))
        for table in [*given, *tables.values()] or [np.full(1, np.nan)]:
            if not np.allclose(totals := np.exp(table).sum(-1), 1, rtol=0, atol=1e-5):
                raise ModelError(
                    f"{method} must give the logs of probabilities that sum to 1, but they sum to "
                    f"{totals.round(5).tolist()}. Use jax.nn.log_softmax, or parameter(ch.simplex)."
                )
        return tables

    def _started(self) -> Self:
        """Return the part with missing values at 0, or elsewhere if that rules an outcome out."""
        tables = self._probed()
        return self._near(max(tables, key=lambda x: (tables[x] > -np.inf).sum()))


def defined(log_table: Array) -> Array:
    """Return a user's table or, if some probability in it is negative, one that allows nothing."""
    return jnp.where(jnp.isnan(log_table).any(), -jnp.inf, log_table)


def expected_log(counts: Array, log_probs: Array) -> Scalar:
    """Return Σ n log p, in which an outcome of probability 0 counts for nothing."""
    return (counts * jnp.where(log_probs > -jnp.inf, log_probs, 0)).sum()


def log_tables(part: AbstractChainPart, terms: Sequence[Terms]) -> Float[Array, "... rows"]:
    """Return the part's `log_table` on each row, given the terms of each of its regressions."""

    def on_row(terms: Sequence[Array]) -> Array:
        return map_regressions(lambda regression, x: regression.at(x), part, terms).log_table()

    return jax.vmap(on_row, -1, -1)(list(terms))


class AbstractTransitions(AbstractChainPart):
    """The distribution of the next state. One of your own needs only `log_matrix`."""

    # Whether a step takes the time between its rows, and not one tick.
    is_timed: ClassVar[bool] = False
    # Whether a step depends on how many rows the stay has lasted, so that there is no one matrix.
    counts_ages: ClassVar[bool] = False

    @abc.abstractmethod
    def log_matrix(self) -> Float[Array, "states states"]:
        """Return the log probabilities of a step, over the hidden states and then endpoints."""

    def log_table(self) -> Float[Array, "states states"]:
        return self.log_matrix()

    @property
    def paces(self) -> Paces | str | None:
        """What is stored of the argument `advancing`, for a chain that takes one."""
        return None

    @property
    def advancing(self) -> dict[str, float] | None:
        """How much each advancing covariate grows in a unit of time; None if that is not said."""
        return dict(self.paces) if isinstance(self.paces, tuple) else None

    @property
    def cuts(self) -> tuple[float, ...]:
        """The times at which all rates change."""
        return ()

    @property
    def emission_states(self) -> tuple[int, ...] | None:
        """For each state of the chain, the model's state whose emission it has.

        A chain with phases or counters has more states than the model. None means the same ones.
        `log_matrix` and `allowed` are over the chain's states, whose last are the endpoints. A stay
        begins at its state's first; an initial distribution may be over either kind of state.
        """
        return None

    def state_moves(self, order: Int[np.ndarray, " states"]) -> list[Rearrangement]:
        """Return, for each parameter, the function that puts an array of its shape in this order.

        `order` lists some of the model's hidden states, and then the endpoints.
        """
        if (states := self.emission_states) is not None:
            order = np.concatenate([np.flatnonzero(np.equal(states, state)) for state in order])
        return [lambda matrix: matrix[order][:, order]] * len(parameters_of(self))

    def renumbered(self, order: Int[np.ndarray, " hidden"]) -> Self:
        """Return the part with its static fields for these of the hidden states, in this order."""
        return self

    @property
    def allowed(self) -> Bool[np.ndarray, "states states"] | None:
        """The moves that are possible, or None until the number of states is known."""
        return np.max([*self._probed().values()], 0) > -np.inf

    def implied_states(self) -> int | None:
        """Return the number of hidden states and endpoints together, if the part says it."""
        return None if self.allowed is None else self.allowed.shape[-1]

    def implied_hidden_states(self) -> int | None:
        """Return the number of hidden states, if the part says that without the endpoints."""
        return None

    def for_states(self, n_states: int, n_endpoints: int) -> Self:
        """Return the part as it stands in a model of this size, or raise if it cannot."""
        allowed, size = np.asarray(self.allowed), n_states + n_endpoints
        if allowed.shape != (size, size) or (allowed != np.eye(size))[n_states:].any():
            raise ModelError(
                f"{self.label('log_matrix')} must have shape ({size}, {size}), for {n_states} "
                f"hidden states and {n_endpoints} endpoints, and keep each endpoint in place."
            )
        return self

    def with_moves_named(self, names: Sequence[str]) -> Self:
        """Return the part with any formulas by move applied, given the model's `state_names`."""
        states = self.emission_states or range(len(names))
        return with_moves_named(self, [names[state] for state in states])

    def summarise(self, steps: Steps) -> PyTree:
        """Return the summary of the data that `start` needs."""
        return None

    def start(self, is_open: Bool[Array, " hidden"], uniforms: Array, spread: PyTree) -> Self:
        """Return the part with starting values for what was left out, given a uniform a move."""
        return self._started()

    def encode(self, steps: Steps) -> PyTree:
        """Return the arrays that `forward` reads, given steps of shape [blocks, rows]."""
        return None

    def forward(self, cells: PyTree) -> tuple[Float[Array, "states states *rows"], PyTree]:
        """Return one block's transitions, and whatever `statistics` will need.

        They are one matrix of logs or, for each row, the probabilities of the step out of it.
        """
        return self.log_matrix() if self.has_state_axes else defined(self.log_matrix()), None

    def statistics(
        self, saved: PyTree, gradient: Float[Array, "states states *rows"], leaving: Leaving
    ) -> PyTree:
        """Return the sufficient statistics, given the log-likelihood's gradient in `forward`.

        The gradient in a matrix of logs is the expected number of each move.
        """
        return gradient

    def departures(self, statistics: PyTree) -> Float[Array, " states"]:
        """Return about how many steps leave each state."""
        return statistics.sum(1)


class AbstractInitial(AbstractChainPart):
    """The distribution of the first hidden state. One of your own needs only `log_initial`."""

    @abc.abstractmethod
    def log_initial(self) -> Float[Array, " hidden"]:
        """Return the log probability of each hidden state."""

    def log_table(self) -> Float[Array, " hidden"]:
        return self.log_initial()

    def implied_states(self) -> int | None:
        """Return the number of hidden states, if the part says it."""
        return len(next(iter(self._probed().values())))

    def for_chain(self, transitions: AbstractTransitions, n_states: int) -> Self:
        """Return the part as it stands beside these transitions, or raise if it cannot."""
        if self.implied_states() != n_states:
            raise ModelError(f"{self.label('log_initial')} must have {n_states} entries.")
        return self

    def start(self) -> Self:
        """Return the part with starting values for what was left out."""
        return self._started()

    def forward(
        self, cells: PyTree, transitions: AbstractTransitions
    ) -> tuple[Float[Array, "hidden *rows"], PyTree]:
        """Return a block's log initial probabilities, and whatever `statistics` will need."""
        return self.log_initial() if self.has_state_axes else defined(self.log_initial()), None

    def statistics(
        self, saved: PyTree, weights: Float[Array, "hidden rows"], leaving: Leaving
    ) -> PyTree:
        """Return the sufficient statistics, given the posterior weights of the first rows."""
        return row_totals(weights)

    def chain_term(self, transitions: AbstractTransitions) -> PyTree:
        """Return the term of EM's objective that holds the transitions' parameters."""
        return transitions.term()

    def chain_statistics(self, first: PyTree, moves: PyTree) -> PyTree:
        """Return the statistics of `chain_term`, given this part's and the transitions'."""
        return moves


class Quadratic(NamedTuple):
    """Σ n by state left, and Σ n θ, Σ n s and Σ n s s', for s the score of an outcome at θ."""

    departures: Float[Array, " states"]
    anchor: Float[Array, " entries"]
    gradient: Float[Array, " entries"]
    information: Float[Array, "entries entries"]


class CustomRegression(AbstractTerm):
    """A user's part whose parameters depend on covariates. Its M-step is one of Fisher scoring."""

    part: AbstractChainPart

    @property
    def is_exact(self) -> bool:
        return False

    def _position(self) -> Float[Array, " entries"]:
        entries = jnp.concatenate([p.coordinates.ravel() for p in parameters_of(self)])
        return jnp.where(jnp.isinf(entries), 0, entries)

    def _split(self, entries: Float[Array, " entries"]) -> list[Array]:
        shapes = [layout.shape for layout in layouts_of(self)]
        pieces = jnp.split(entries, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def forward(self, cells: WithCovariates, *_: object) -> tuple[Array, list[Terms]]:
        table = jax.vmap(defined, -1, -1)(log_tables(self.part, cells.terms))
        return jnp.exp(table) if table.ndim > 2 else table, cells.terms

    def statistics(
        self, saved: list[Terms], gradient: Float[Array, "... rows"], leaving: Leaving
    ) -> Quadratic:
        position = self._position()
        if len(position) > MAX_REGRESSED_ENTRIES:
            raise ModelError(
                f"With covariates, {type(self.part).__name__} may have {MAX_REGRESSED_ENTRIES} "
                f"parameters, but has {len(position):,}. Use network() in a built-in chain."
            )

        def at(step: Array) -> Array:
            pairs = zip(parameters_of(self), self._split(step), strict=True)
            moved = [Expanded.of(p.layout.complete(p.coordinates + s), p.layout) for p, s in pairs]
            return log_tables(with_parameters(self.part, moved), saved)

        table, scores = at(0 * position), jax.jacfwd(at)(0 * position)
        counts = gradient * jnp.exp(table) if table.ndim > 2 else gradient
        scores = jnp.where(table[..., None] > -jnp.inf, scores, 0).reshape(-1, len(position))
        weighted = counts.reshape(-1, 1) * scores
        departures = counts.reshape(len(counts), -1).sum(1)
        return Quadratic(departures, counts.sum() * position, weighted.sum(0), weighted.T @ scores)

    def objective(self, statistics: Quadratic, prior: PseudoRows | None) -> Scalar:
        weight = statistics.departures.sum()
        shift = (self._position() - ratio(statistics.anchor, weight)) * (weight > no_data())
        # A unit of information on every entry bounds the step where the data say nothing.
        gain = shift @ (statistics.gradient - (statistics.information @ shift + shift) / 2)
        return gain if prior is None else gain + weight_penalty(self)

    def maximise(self, statistics: Quadratic, prior: PseudoRows) -> Self:
        return ascend(self, lambda term: term.objective(statistics, prior))

    def preconditioner(self, statistics: Quadratic, prior: PseudoRows) -> Preconditioner:
        parameters = parameters_of(self)
        diagonal = self._split(jnp.diagonal(statistics.information))
        return lambda arrays: [
            p.pool(array) / (1 + p.pool(information))
            for p, array, information in zip(parameters, arrays, diagonal, strict=True)
        ]

    def departures(self, statistics: Quadratic) -> Float[Array, " states"]:
        return statistics.departures
