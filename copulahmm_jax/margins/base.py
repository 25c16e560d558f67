"""What a margin must provide, and what it may."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.margins.roots import continuous_quantile, discrete_quantile
from copulahmm_jax.margins.search import searched_start
from copulahmm_jax.margins.spread import COLLAPSED_WIDTH, Spread, variance_penalty
from copulahmm_jax.numerics.logspace import log_interval
from copulahmm_jax.numerics.normal import normal_score
from copulahmm_jax.parameters.constraints import AnyArray, namespace
from copulahmm_jax.parameters.parameter import Expanded
from copulahmm_jax.parameters.part import Part, expand, parameters_of, with_parameters
from copulahmm_jax.parameters.vectors import no_damping

Flags = Bool[Array | np.ndarray, " states"] | bool
PerState = Float[Array, " states"]
Column = Float[np.ndarray, " rows"]
Tails = tuple[Scalar, Scalar]
Values = Float[Array, "*shape"]
# 1 where the true value is above the cell's, -1 where it is at most the cell's, and else 0.
Sides = Int[Array, "*shape"]
# Cells that a margin cannot score, and what to tell the user about them.
Fault = tuple[Bool[np.ndarray, " rows"], str]
_NORMAL_QUARTILE_RANGE = 1.349


class AbstractMargin(Part):
    """One column's law.

    Methods on a `Scalar` are written for one value in one state; `jax.vmap` adds the rest.
    A family needs only `log_prob` and `log_tails`, its `support` unless that is the whole line,
    and a `spacing` if it is discrete. The other methods have defaults that hold for any family.
    """

    support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    # The parameter that runs to a limit on a constant column, if there is just one.
    width_parameter: ClassVar[str | None] = None

    @abc.abstractmethod
    def log_prob(self, y: Scalar) -> Scalar:
        """Log density or mass at `y`, which the caller has checked is in the support."""

    @abc.abstractmethod
    def log_tails(self, y: Scalar) -> Tails:
        r"""$\log F(y)$ and $\log(1 - F(y))$, each accurate in its own tail."""

    def quantile(self, u: Scalar) -> Scalar:
        """The least y with F(y) ≥ u; by default, found from the tails."""
        if self.spacing is not None:
            return discrete_quantile(self.log_tails, self.support, self.spacing, u)
        return continuous_quantile(self.log_prob, self.log_tails, self.support, u)

    def sample(self, key: PRNGKeyArray) -> Scalar:
        """Return one random value."""
        return self.from_uniform(inside_unit_interval(jax.random.uniform(key)))

    def from_uniform(self, u: Scalar) -> Scalar:
        """Return a random value, given a uniform one."""
        return self.quantile(u)

    def normal_score(self, y: Scalar) -> Scalar:
        r"""$\Phi^{-1}(F(y))$."""
        return normal_score(*self.log_tails(y))

    def log_tails_anywhere(self, y: Scalar) -> Tails:
        """`log_tails` for any `y`, in the support or not."""
        low, high = self.support
        below, above = y <= low if self.spacing is None else y < low, y >= high
        log_cdf, log_survival = self.log_tails(jnp.where(below | above, self.interior, y))
        return (
            jnp.where(below, -jnp.inf, jnp.where(above, 0, log_cdf)),
            jnp.where(below, 0, jnp.where(above, -jnp.inf, log_survival)),
        )

    def log_masses(self, edges: Float[Array, " n+1"]) -> Float[Array, " n"]:
        """The log probability between each edge and the next, the upper one included."""
        log_cdf, log_survival = jax.vmap(lambda y: self.log_tails_anywhere(y))(edges)
        return log_interval((log_cdf[:-1], log_survival[:-1]), (log_cdf[1:], log_survival[1:]))

    def log_probs_at(self, levels: Float[Array, " levels"]) -> Float[Array, " levels"]:
        """`log_prob` on a table. If `is_rounded`, each value follows the one a step lower."""
        return jax.vmap(lambda y: self.log_prob(y))(jnp.clip(levels, *self.support))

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

    @property
    def has_zero_mass(self) -> bool:
        """Whether a zero has a mass of its own, whatever other values have."""
        return False

    @property
    def is_censored(self) -> bool:
        return False

    @property
    def is_rounded(self) -> bool:
        """Whether a mass is found as a difference of tails."""
        return False

    @property
    def has_thin_masses(self) -> bool:
        """Whether a mass can be too small to show as a difference of tails."""
        return False

    @property
    def interior(self) -> float:
        """Some value at which the law is safe to evaluate."""
        low, high = self.support
        if self.spacing is not None:
            return float(np.clip(0, low, high))
        return (
            1.0 if low < 1 < high else (max(low, min(high, 1) - 2) + min(high, max(low, 1) + 2)) / 2
        )

    def measures(self, column: str) -> dict[str, float | None]:
        """For the column and any event that it is split by: the unit of its mass, or None."""
        return {column: self.spacing}

    def estimates(self, column: str) -> Iterator[tuple[str, np.ndarray]]:
        """A label and a value in each state, for every entry of its parameters."""
        for name in self.own_parameters():
            value = np.asarray(getattr(self, name))
            for place in np.ndindex(value.shape[1:]):
                yield f"{column} {name}{list(place) or ''}", value[:, *place]

    def with_levels(self, panel: Panel, column: str, needs_order: bool = False) -> Self:
        """The margin with any levels that it leaves to the data, which may need an order."""
        return self

    def read(self, panel: Panel, column: str) -> Column:
        return panel.numbers(column)

    def sides(self, panel: Panel, column: str) -> Int[np.ndarray, " rows"] | None:
        """If cells can be censored: 1 where the value is above the cell's, -1 where at most it."""
        return None

    def write(self, values: Column, column: str) -> dict[str, Any]:
        """The columns of a table that reads back as `values`."""
        return {column: values}

    def from_arrays(self, columns: Mapping[str, Array], column: str) -> tuple[Values, Sides | None]:
        """Return what `read` and `sides` do, from float arrays that may be traced.

        NaN is missing. Nothing is checked: a value need not lie in the support.
        """
        return jnp.asarray(columns[column], float), None

    def to_arrays(self, value: Values, column: str) -> dict[str, Array]:
        """Return the arrays that `from_arrays` reads back as `value`."""
        return {column: value}

    def faults(self, values: Column, in_copula: bool) -> Sequence[Fault]:
        """The cells that it cannot score: first those outside the support, then any others."""
        name, (low, high) = type(self).__name__, self.support
        if self.spacing is not None:
            problem = (
                f"{name} scores only multiples of {self.spacing:g}. Correct this value, or choose "
                "a continuous margin."
            )
            return [outside_support(values, self), (is_off_grid(values, self.spacing), problem)]
        problem = f"{name} cannot score a value at the edge of its range"
        problem += " inside a copula" if in_copula else ""
        if 0 in self.support and (n_zeros := (values == 0).sum()):
            problem += (
                f", and this column has {n_zeros} zero{'s' if n_zeros > 1 else ''}. If they are "
                f"small values that were rounded, use Rounded({name}()); if they are true zeros, "
                f"use ZeroInflated({name}()); if they mean 'not measured', leave them blank."
            )
        else:
            problem += f". If it was rounded, use Rounded({name}()) with the step of the rounding."
        return [outside_support(values, self), ((values == low) | (values == high), problem)]

    def working_scale(self, values: AnyArray) -> AnyArray:
        """An increasing transform under which the family is about normal."""
        (low, high), log = self.support, namespace(values).log
        if self.spacing is not None or (low, high) == (-np.inf, np.inf):
            return values
        from_below = log(values - low) if low > -np.inf else 0
        return from_below - (log(high - values) if high < np.inf else 0)

    def quartiles(self) -> Float[Array, "states 2"]:
        return _quantiles(expand(self), jnp.array([0.25, 0.75]))

    def location(self) -> PerState:
        """A typical value in each state, by which states are put in order."""
        return _quantiles(expand(self), jnp.linspace(0.02, 0.98, 25)).mean(1)

    def width(self) -> PerState:
        """About the standard deviation of a continuous margin, on the working scale."""
        lower, upper = self.working_scale(self.quartiles()).T
        info = jnp.finfo(float)
        least = info.eps * abs(upper) + info.tiny**0.3
        return jnp.maximum((upper - lower) / _NORMAL_QUARTILE_RANGE, least)

    def start(
        self, y: Float[Array, " rows"], weights: Float[Array, "states rows"], spread: Spread
    ) -> Self:
        """Fill in what was left out, given weights that sum to 1 in each state."""
        return searched_start(self, y, weights, spread)

    def damping(self) -> list[Any]:
        """For each parameter in the data's units, about one row's information; else zeros."""
        parameters = parameters_of(expand(self))
        has_units = [
            not p.layout.constraint.dimensionless and p.layout.live.any() for p in parameters
        ]
        if not any(has_units):
            return no_damping(self)

        def squared_scores(own: list[Expanded], points: Float[Array, " 2"]) -> list[Array]:
            def log_probs(values: list[Array]) -> Array:
                each = zip(values, own, has_units, strict=True)
                moved = [Expanded(x, x, p.layout) if moves else p for x, p, moves in each]
                return jax.vmap(lambda y: with_parameters(self, moved).log_prob(y))(points)

            return [(s**2).sum(0) for s in jax.jacfwd(log_probs)([p.value for p in own])]

        points = jax.lax.stop_gradient(self).quartiles()
        return jax.vmap(squared_scores)(parameters, points)

    def can_narrow(self) -> Bool[np.ndarray, " states"]:
        """Whether fitting can shrink a state onto one value, where its density has no bound."""
        if self.width_parameter is not None:
            return self.is_live(self.width_parameter)
        live = [p.layout.live.reshape(p.layout.shape[0], -1) for p in parameters_of(self)]
        return np.logical_and(np.concatenate(live, 1).any(1), self.has_points)

    def penalty(self, spread: Spread) -> PerState | float:
        """What one pseudo-row adds to the objective; at most 0."""
        if not (can_narrow := self.can_narrow()).any():
            return 0.0
        return jnp.where(can_narrow, variance_penalty(spread.variance / self.width() ** 2), 0)

    def collapsed(self, spread: Spread) -> Flags:
        """Whether a state has shrunk onto one value."""
        if not (can_narrow := self.can_narrow()).any():
            return False
        return can_narrow & (self.width() < COLLAPSED_WIDTH * spread.resolution)


@jax.jit  # One trace serves the penalty, its gradient and the checks.
def _quantiles(margin: AbstractMargin, u: Float[Array, " n"]) -> Float[Array, "states n"]:
    return jax.vmap(jax.vmap(lambda one, u: one.quantile(u), (None, 0)), (0, None))(margin, u)


def inside_unit_interval(u: Array) -> Array:
    """Return uniform draws moved off 0 and 1, to which they can round and where quantiles fail."""
    eps = jnp.finfo(u.dtype).epsneg
    return jnp.clip(u, eps / 2, 1 - eps)


def is_off_grid(values: Column, step: float) -> Bool[np.ndarray, " rows"]:
    steps = values / step
    return abs(steps - steps.round()) > 1e-9


def outside_support(values: Column, margin: AbstractMargin) -> Fault:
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
