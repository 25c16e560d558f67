r"""What the Archimedean families share.

With $t_j = \psi^{-1}(u_j)$, the density is $|\psi^{(d)}(\sum_j t_j)| / \prod_j |\psi'(t_j)|$, and a
missing column only lowers d. A rank is the logit of u.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from copulahmm_jax.copulas.base import AbstractBlockCopula, TailDependence, spike_penalty
from copulahmm_jax.copulas.corners import log_box
from copulahmm_jax.copulas.generators import nothing
from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.copulas.sampling import (
    Random,
    array_module,
)
from copulahmm_jax.data.packing import round_up
from copulahmm_jax.margins.base import Flags, PerState
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.forwards import differentiated_forwards
from copulahmm_jax.numerics.gaussian import singular_share
from copulahmm_jax.numerics.hazards import log_add, logit_tails
from copulahmm_jax.numerics.logspace import Values, log_diff_exp
from copulahmm_jax.parameters.constraints import AnyArray


class AbstractArchimedean(AbstractBlockCopula):
    """A family with one parameter, `theta`, for all pairs of columns."""

    generator: ClassVar[Any]
    at_points: ClassVar[Callable[..., Values]]
    # About the generator's strength at a Kendall's tau of 1/2.
    moderate: ClassVar[float]

    @property
    @abc.abstractmethod
    def kendall_tau(self) -> PerState: ...

    @property
    def tail_dependence(self) -> TailDependence:
        return TailDependence(*[jnp.zeros_like(self.strength)] * 4)

    @property
    def strength(self) -> PerState:
        """How far `theta` is from independence."""
        return jnp.exp(self.coordinates("theta"))

    @staticmethod
    @abc.abstractmethod
    def draw_log_frailty(rng: Random, strength: AnyArray) -> AnyArray:
        """The logarithm of a draw from the law whose Laplace transform is the generator."""

    def log_density(self, tables: Patterns, ranks: Ranks) -> OnRows:
        strength, seen = self.strength[:, None], [*ranks.seen(tables).values()]
        points, count = [*ranks.points.values()], sum(seen)
        if ranks.intervals:
            return _with_box(self.generator, strength, ranks, seen)
        if ranks.gaps is None:
            return type(self).at_points(strength, points, seen, count)
        # A row with nothing to join is scored as if it were complete, and then dropped.
        is_joint = jnp.asarray(count > 1)
        seen, count = [each | ~is_joint for each in seen], jnp.where(is_joint, count, len(seen))
        return jnp.where(is_joint, type(self).at_points(strength, points, seen, count), 0)

    def row_size(self, n_intervals: int) -> int:
        return (n_intervals + 1) * 2**n_intervals

    def start(self) -> Self:
        # At independence itself the slope in the coordinate vanishes.
        constraint = self.stored("theta").layout.constraint
        return self.started(theta=constraint.value(jnp.log(self.moderate / 4)))

    def draw(self, rng: Random, states: Int[np.ndarray, " rows"], d: int) -> AnyArray:
        xp = array_module(rng)
        strength = xp.asarray(_strength(self), float)[states]
        log_frailty = self.draw_log_frailty(rng, xp.maximum(strength, xp.finfo(float).eps))
        log_t = xp.log(rng.standard_exponential((len(states), d))) - log_frailty[:, None]
        # Tables of about one size share a compiled function.
        padding = (0, round_up(max(len(states), 1), 1) - len(states)), (0, 0)
        padded = (xp.pad(each, padding) for each in (strength[:, None], log_t))
        return xp.exp(xp.asarray(_log_cdf(self.generator, *padded), float)[: len(states)])

    def penalty(self) -> PerState:
        return spike_penalty(self.strength / self.moderate) * self.is_live("theta")

    def collapsed(self) -> Flags:
        return self.is_live("theta") & ((self.strength / self.moderate) ** 2 > 1 / singular_share())


def _with_box(family: Any, strength: Values, ranks: Ranks, seen: list[Any]) -> OnRows:
    n_points, n_sides = len(seen), len(ranks.intervals)

    # Taken so, the slopes in the few arguments serve every tangent of the E-step.
    @differentiated_forwards
    def inverse(strength: Values, logit: Values) -> Values:
        return family(strength).log_inverse(*logit_tails(logit))

    @differentiated_forwards
    def first(strength: Values, log_t: Values) -> Values:
        return family(strength).log_derivative(log_t, 1, 1)

    @differentiated_forwards
    def box(strength: Values, log_t: Values, order: Any, *widths: Values) -> Values:
        return log_box(family(strength), log_t, order, widths, len(ranks.points | ranks.intervals))

    lowers, uppers = zip(*ranks.intervals.values(), strict=True)
    # All in one array, so that the inverse is compiled once.
    logits = jnp.stack(jnp.broadcast_arrays(*ranks.points.values(), *uppers, *lowers))
    is_end = jnp.isinf(logits)
    at_ends = jnp.where(logits > 0, nothing(), -nothing())
    log_ts = jnp.where(is_end, at_ends, inverse(strength, jnp.where(is_end, 0, logits)))
    points, starts, ends = jnp.split(log_ts, [n_points, n_points + n_sides])
    alone = 0
    if seen:
        is_seen = jnp.stack(seen)[:, None]
        alone = jnp.where(is_seen, first(strength, points), 0).sum(0)
        points = jnp.where(is_seen, points, nothing())
    widths = jnp.maximum(log_diff_exp(ends, starts), nothing())
    log_t = functools.reduce(log_add, [*points, *starts])
    log_mass = box(strength, log_t, jnp.asarray(sum(seen)), *widths)
    return jnp.where(widths.min(0) <= nothing(), -jnp.inf, log_mass - alone)


@compiled
def _strength(copula: AbstractArchimedean) -> PerState:
    return copula.strength


@functools.partial(compiled, static_argnames="family")
def _log_cdf(family: Any, strength: Any, log_t: Any) -> Array:
    return family(strength).log_tails(log_t)[0]
