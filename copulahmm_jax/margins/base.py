"""What a margin must provide, and what it may."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.spread import Spread
from copulahmm_jax.numerics.normal import normal_score
from copulahmm_jax.parameters.part import Part, parameters_of
from copulahmm_jax.parameters.term import Prior
from copulahmm_jax.parameters.vectors import no_damping

Flags = Bool[Array | np.ndarray, " states"] | bool
PerState = Float[Array, " states"]
# Cells that a margin cannot score, and what to tell the user about them.
Fault = tuple[Bool[np.ndarray, " rows"], str]


class AbstractMargin(Part):
    """One column's law.

    Methods on a `Scalar` are written for one value in one state; `jax.vmap` adds the rest.
    A family needs only `log_prob` and `log_tails`.
    """

    support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    # The parameter that runs to a limit on a constant column, if there is one.
    width_parameter: ClassVar[str | None] = None

    @abc.abstractmethod
    def log_prob(self, y: Scalar) -> Scalar:
        """Log density or mass at `y`, which the caller has checked is in the support."""

    @abc.abstractmethod
    def log_tails(self, y: Scalar) -> tuple[Scalar, Scalar]:
        r"""$\log F(y)$ and $\log(1 - F(y))$, each accurate in its own tail."""

    def quantile(self, u: Scalar) -> Scalar:
        raise ModelError(f"{type(self).__name__} has no quantile method, so it cannot simulate.")

    def normal_score(self, y: Scalar) -> Scalar:
        r"""$\Phi^{-1}(F(y))$."""
        return normal_score(*self.log_tails(y))

    @property
    def spacing(self) -> float | None:
        """For a discrete margin, the h for which `y` has the mass F(y) - F(y - h)."""
        return None

    @property
    def has_intervals(self) -> bool:
        """Whether a cell can stand for an interval: a count, a rounded, censored or zero value."""
        return self.spacing is not None

    @property
    def has_points(self) -> bool:
        """Whether a cell can be scored by a density."""
        return self.spacing is None

    def read(self, panel: Panel, column: str) -> Float[np.ndarray, " rows"]:
        return panel.numbers(column)

    def faults(self, values: Float[np.ndarray, " rows"], in_copula: bool) -> Sequence[Fault]:
        """The cells that it cannot score: first those outside the support, then any others."""
        name, (low, high) = type(self).__name__, self.support
        return [
            outside_support(values, self),
            (
                (values == low) | (values == high),
                f"{name} cannot score a value at the edge of its range"
                f"{' inside a copula' if in_copula else ''}, and this column has "
                f"{(values == 0).sum()} zeros. If they are small values that were rounded, use "
                f"Rounded({name}()); if they mean 'not measured', leave them blank.",
            ),
        ]

    def working_scale(self, values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        """An increasing transform under which the family is about normal."""
        return values

    def location(self) -> PerState:
        """A typical value in each state, by which states are put in order."""
        return parameters_of(self)[0].value

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        """Fill in what was left out, given weights that sum to 1 in each state."""
        raise ModelError(f"{type(self).__name__} finds no starting values. Give its parameters.")

    def damping(self) -> list[Any]:
        """For each parameter in the data's units, about one row's information; else zeros."""
        return no_damping(self)

    def penalty(self, spread: Spread) -> PerState | float:
        """What one pseudo-row adds to the objective; at most 0."""
        return 0.0

    def collapsed(self, spread: Spread) -> Flags:
        """Whether a state has shrunk onto one value."""
        return False


class AbstractExponentialFamily(AbstractMargin):
    """A margin whose M-step needs only weighted sums of a few features."""

    @abc.abstractmethod
    def features(self, y: Float[Array, " rows"]) -> Sequence[Any]:
        """Arrays that broadcast to [states, rows]."""

    @abc.abstractmethod
    def expected_log_prob(self, weight: PerState, totals: Sequence[PerState]) -> PerState: ...

    @abc.abstractmethod
    def maximise(self, weight: PerState, totals: Sequence[PerState], prior: Prior) -> Self: ...


def outside_support(values: Float[np.ndarray, " rows"], margin: AbstractMargin) -> Fault:
    low, high = margin.support
    problem = (
        "a negative value" if (low, high) == (0, np.inf) else f"values outside {low} to {high}"
    )
    return (
        (values < low) | (values > high),
        f"{type(margin).__name__} cannot score {problem}. Correct it, leave it blank, or choose a "
        "margin whose range holds it.",
    )


def weighted_mean_and_variance(
    y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
) -> tuple[PerState, PerState]:
    """Moments for a start. The variance is kept from 0, where a state would never recover."""
    mean = weights @ y
    variance = (weights * (y - mean[:, None]) ** 2).sum(1)
    return mean, jnp.maximum(variance, jnp.minimum(spread.resolution**2, spread.variance) / 12)
