"""What a copula must provide, and what it may."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, Scalar

from copulahmm_jax.copulas.plain import Vector, log_mixed_derivative, on_rows
from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.copulas.sampling import (
    KeyGenerator,
    Random,
    array_module,
)
from copulahmm_jax.copulas.turns import Turns, turns_from_boxes
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import AbstractMargin, Flags, PerState, inside_unit_interval
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.hazards import logit_tails
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.part import Part, expand
from copulahmm_jax.parameters.term import Prior

MAX_INTERVAL_COLUMNS = 8
# The work of differentiating and differencing a CDF grows fourfold with each column.
MAX_CDF_COLUMNS = 4


class TailDependence(NamedTuple):
    """The limit of P(one column is in its tail | the other is as far in its own), by corner."""

    lower: Array
    upper: Array
    lower_upper: Array
    upper_lower: Array


class AbstractCopula(Part):
    """The joint law of the columns' ranks u.

    A family needs only `log_prob`. With `cdf` it also takes missing and discrete cells, and with
    `sample` it simulates. These three are written for one row in one state; `jax.vmap` adds the
    rest. The other methods work on all states at once.
    """

    @abc.abstractmethod
    def log_prob(self, log_cdf: Vector, log_survival: Vector) -> Scalar:
        """The log density at u, given log u and log(1 - u), since u itself can round to 1."""

    def cdf(self, u: Vector) -> Scalar:
        """C(u), for u above 0 and at most 1."""
        raise ModelError(
            f"{type(self).__name__} needs a cdf method for discrete, rounded or censored cells, "
            "for missing cells among three or more columns, and for residuals."
        )

    def sample(self, key: PRNGKeyArray, d: int) -> Vector:
        """One draw of u."""
        raise ModelError(f"{type(self).__name__} has no sample method, so it cannot simulate.")

    def joining(self, margins: dict[str, AbstractMargin]) -> Self:
        """The copula at the size of these margins, or a `ModelError` if it cannot join them."""
        discrete = [name for name, margin in margins.items() if margin.has_intervals]
        if len(discrete) > MAX_INTERVAL_COLUMNS:
            raise ModelError(
                f"A copula takes at most {MAX_INTERVAL_COLUMNS} discrete, rounded, censored or "
                f"zero-inflated columns, but {len(discrete)} are: {discrete}. Put some in a second "
                "Joint, under a Product."
            )
        return self

    def rank_of(self, log_cdf: Scalar, log_survival: Scalar) -> Scalar:
        """F on this copula's own scale, which runs from -inf to inf, in one state."""
        return log_cdf - log_survival

    def rank(self, margin: AbstractMargin, y: Scalar) -> Scalar:
        return self.rank_of(*margin.log_tails(y))

    def tabulate(self, patterns: Patterns) -> Any:
        """Whatever `log_density` needs that does not depend on the row."""
        return patterns

    def log_density(self, tables: Any, ranks: Ranks) -> OnRows:
        """The points' log copula density, plus the intervals' log probability given the points."""
        size, seen = ranks.n_columns(tables), ranks.seen(tables)
        if not ranks.intervals and (ranks.gaps is None or size == len(ranks.points) == 2):
            tails = logit_tails(jnp.stack([ranks.points[j] for j in range(size)]))
            log_density = on_rows(type(self).log_prob, expand(self), *tails)
            return jnp.where(seen[0] & seen[1], log_density, 0)
        if size > MAX_CDF_COLUMNS:
            raise ModelError(
                f"{type(self).__name__} takes missing or discrete cells in at most "
                f"{MAX_CDF_COLUMNS} columns, but joins {size}. Use a built-in family, or fewer."
            )
        is_point = [seen.get(j, False) for j in range(size)]
        ends = [ranks.intervals.get(j, (-jnp.inf, jnp.inf)) for j in range(size)]
        uppers = [jnp.where(is_point[j], ranks.points.get(j, 0), ends[j][1]) for j in range(size)]
        stacked = jnp.stack(jnp.broadcast_arrays(*is_point, *(end[0] for end in ends), *uppers))
        return on_rows(_from_cdf, expand(self), *jnp.split(stacked, 3))

    def turns(self, patterns: Patterns, ranks: Ranks, order: Sequence[int]) -> Turns:
        """These columns, each given those before it, with uniform margins."""
        return turns_from_boxes(
            lambda own, kept: self.log_density(self.tabulate(own), kept), patterns, ranks, order
        )

    def row_size(self, n_intervals: int) -> int:
        """About how many numbers it holds for each row and state, with this many such columns."""
        return 2**n_intervals

    def start(self) -> Self:
        """Fill in what was left out, near independence. By default every coordinate is 0."""
        layouts = {name: stored.layout for name, stored in self.own_parameters().items()}
        return self.started(
            **{name: own.constraint.value(jnp.zeros(own.shape)) for name, own in layouts.items()}
        )

    def draw(self, rng: Random, states: Int[np.ndarray, " rows"], d: int) -> AnyArray:
        """Return `[rows, d]` uniform ranks, for rows in these states."""
        return array_module(rng).asarray(_samples(self, states, rng.integers(2**31), d), float)

    def penalty(self) -> PerState | float:
        """What one pseudo-row adds to the objective; at most 0."""
        return 0.0

    def collapsed(self) -> Flags:
        """Whether, in a state, some column has become a function of the others."""
        return False


def spike_penalty(sharpness: PerState) -> PerState:
    """That of a Gaussian copula whose ridge is this many times narrower than its margins."""
    return jnp.log1p(sharpness**2) / 2 - sharpness**2


def _from_cdf(copula: AbstractCopula, is_point: Vector, lower: Vector, upper: Vector) -> Scalar:
    ends = jax.nn.sigmoid(lower), jax.nn.sigmoid(upper)
    return log_mixed_derivative(copula.cdf, is_point > 0, *ends)


@functools.partial(compiled, static_argnames="d")
def _samples(copula: AbstractCopula, states: Int[np.ndarray, " rows"], seed: Any, d: int) -> Array:
    by_row = jax.tree.map(lambda leaf: leaf[states], expand(copula))
    keys = jax.random.split(jax.random.key(seed), len(states))
    return jax.vmap(lambda one, key: one.sample(key, d))(by_row, keys)


class AbstractBlockCopula(AbstractCopula):
    """A family that scores a whole block itself, with missing cells and intervals."""

    @abc.abstractmethod
    def log_density(self, tables: Any, ranks: Ranks) -> OnRows: ...

    def log_prob(self, log_cdf: Vector, log_survival: Vector) -> Scalar:
        points = jax.vmap(self.rank_of)(log_cdf, log_survival)[:, None, None]
        alone = jax.tree.map(lambda leaf: leaf[None], self)
        ranks = Ranks(dict(enumerate(points)), {}, None)
        return alone.log_density(alone.tabulate(None), ranks)[0, 0]

    @abc.abstractmethod
    def draw(self, rng: Random, states: Int[np.ndarray, " rows"], d: int) -> AnyArray:
        """Return `[rows, d]` uniform ranks, as arrays of the kind that `rng` draws."""

    def sample(self, key: PRNGKeyArray, d: int) -> Vector:
        alone = jax.tree.map(lambda leaf: leaf[None], self)
        u = alone.draw(KeyGenerator(key), np.zeros(1, int), d)
        return inside_unit_interval(jnp.asarray(u[0]))


class AbstractSufficientCopula(AbstractBlockCopula):
    """A copula with sufficient statistics for continuous ranks, as long as the margins stand."""

    @abc.abstractmethod
    def statistics(self, tables: Any, ranks: Ranks, weights: OnRows) -> Sequence[Array]: ...

    @abc.abstractmethod
    def maximise(self, statistics: Sequence[Array], prior: Prior) -> Self: ...
