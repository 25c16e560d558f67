"""What a copula provides."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Scalar

from copulahmm_jax.margins.base import AbstractMargin, Flags, PerState
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.parameters.part import Part
from copulahmm_jax.parameters.term import Prior

OnRows = Float[Array, "states rows"]


class Ranks(NamedTuple):
    """A block's cells on a copula's own scale, by column number.

    A continuous column has `points`, with any finite value where it is missing. A discrete one has
    `intervals`, which span the whole scale where it is missing. `gaps` says which continuous
    columns each row has seen; it is None when every row has all columns, all continuous.

    A censored or zero-inflated column has both. On the rows where `gaps` has seen it as a point,
    its interval spans the whole scale.
    """

    points: dict[int, Any]
    intervals: dict[int, tuple[Any, Any]]
    gaps: Gaps | None


class AbstractCopula(Part):
    @abc.abstractmethod
    def joining(self, margins: dict[str, AbstractMargin]) -> Self:
        """The copula at the size of these margins, or a `ModelError` if it cannot join them."""

    @abc.abstractmethod
    def rank_of(self, log_cdf: Scalar, log_survival: Scalar) -> Scalar:
        """F on this copula's own scale, which runs from -inf to inf, in one state."""

    def rank(self, margin: AbstractMargin, y: Scalar) -> Scalar:
        return self.rank_of(*margin.log_tails(y))

    @abc.abstractmethod
    def tabulate(self, patterns: Bool[Array, "patterns d"] | None) -> Any:
        """Whatever `log_density` needs that does not depend on the row."""

    @abc.abstractmethod
    def log_density(self, tables: Any, ranks: Ranks) -> OnRows:
        """The points' log copula density, plus the intervals' log probability given the points."""

    @abc.abstractmethod
    def start(self) -> Self:
        """Fill in what was left out, at or near independence."""

    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, states: Int[np.ndarray, " rows"]) -> np.ndarray:
        """Uniform ranks, [rows, d]."""

    def penalty(self) -> PerState | float:
        """What one pseudo-row adds to the objective; at most 0."""
        return 0.0

    def collapsed(self) -> Flags:
        """Whether, in a state, some column has become a function of the others."""
        return False


class AbstractSufficientCopula(AbstractCopula):
    """A copula with sufficient statistics for continuous ranks, as long as the margins stand."""

    @abc.abstractmethod
    def statistics(self, tables: Any, ranks: Ranks, weights: OnRows) -> Sequence[Array]: ...

    @abc.abstractmethod
    def maximise(self, statistics: Sequence[Array], prior: Prior) -> Self: ...
