r"""What the Archimedean families share.

With $t_j = \psi^{-1}(u_j)$, the density is $|\psi^{(d)}(\sum_j t_j)| / \prod_j |\psi'(t_j)|$, and a
missing column only lowers d. A rank is $-\log t_j$.
"""

import abc
import functools
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Scalar

from copulahmm_jax.copulas.base import AbstractBlockCopula, TailDependence, spike_penalty
from copulahmm_jax.copulas.corners import log_box
from copulahmm_jax.copulas.generators import nothing
from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.data.packing import round_up
from copulahmm_jax.margins.base import Flags, PerState
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.forwards import differentiated_forwards
from copulahmm_jax.numerics.gaussian import singular_share
from copulahmm_jax.numerics.hazards import log_add
from copulahmm_jax.numerics.logspace import Values, log_diff_exp

HostValues = Float[np.ndarray, " rows"]


class AbstractArchimedean(AbstractBlockCopula):
    """A family with one parameter, `theta`, for all pairs of columns."""

    generator: ClassVar[Any]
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
    def draw_log_frailty(rng: np.random.Generator, strength: HostValues) -> HostValues:
        """The logarithm of a draw from the law whose Laplace transform is the generator."""

    def rank_of(self, log_cdf: Scalar, log_survival: Scalar) -> Scalar:
        return generated_rank(self.generator, self.strength, log_cdf, log_survival)

    def log_density(self, tables: Patterns, ranks: Ranks) -> OnRows:
        family, strength, seen = self.generator, self.strength[:, None], ranks.seen(tables)
        size, count = len(ranks.points | ranks.intervals), sum(seen.values())

        # Taken so, the slopes in the few arguments serve every tangent of the E-step.
        @differentiated_forwards
        def first(strength: Values, log_t: Values) -> Values:
            return family(strength).log_derivative(log_t, 1, 1)

        @differentiated_forwards
        def joint(strength: Values, log_t: Values, *order_and_widths: Any) -> Values:
            order, *widths = order_and_widths or [size]
            if widths:
                return log_box(family(strength), log_t, order, widths, size)
            return family(strength).log_derivative(log_t, order, size)

        alone = sum(jnp.where(seen[j], first(strength, -x), 0) for j, x in ranks.points.items())
        starts = [jnp.where(seen[j], -x, nothing()) for j, x in ranks.points.items()]
        ends = [[_log_t(end) for end in each] for each in ranks.intervals.values()]
        log_t = functools.reduce(log_add, starts + [start for _, start in ends])
        if ranks.gaps is None:
            return joint(strength, log_t) - alone
        if not ends:
            log_t, order = jnp.where(count > 1, log_t, 0), jnp.maximum(count, 1)
            return jnp.where(count > 1, joint(strength, log_t, order) - alone, 0)
        widths = [jnp.maximum(log_diff_exp(*each), nothing()) for each in ends]
        is_empty = functools.reduce(jnp.minimum, widths) <= nothing()
        log_mass = joint(strength, log_t, jnp.asarray(count), *widths)
        return jnp.where(is_empty, -jnp.inf, log_mass - alone)

    def row_size(self, n_intervals: int) -> int:
        return (n_intervals + 1) * 2**n_intervals

    def start(self) -> Self:
        # At independence itself the slope in the coordinate vanishes.
        constraint = self.stored("theta").layout.constraint
        return self.started(theta=constraint.value(jnp.log(self.moderate / 4)))

    def draw(
        self, rng: np.random.Generator, states: Int[np.ndarray, " rows"], d: int
    ) -> Float[np.ndarray, "rows d"]:
        strength = np.asarray(_strength(self), float)[states]
        log_frailty = self.draw_log_frailty(rng, np.maximum(strength, np.finfo(float).eps))
        log_t = np.log(rng.standard_exponential((len(states), d))) - log_frailty[:, None]
        # Tables of about one size share a compiled function.
        padding = (0, round_up(max(len(states), 1), 1) - len(states)), (0, 0)
        padded = (np.pad(each, padding) for each in (strength[:, None], log_t))
        return np.exp(np.asarray(_log_cdf(self.generator, *padded), float)[: len(states)])

    def penalty(self) -> PerState:
        return self.is_live("theta") * spike_penalty(self.strength / self.moderate)

    def collapsed(self) -> Flags:
        return self.is_live("theta") & ((self.strength / self.moderate) ** 2 > 1 / singular_share())


def generated_rank(family: Any, strength: Values, log_cdf: Values, log_survival: Values) -> Values:
    at_bottom, at_top = log_cdf == -jnp.inf, log_survival == -jnp.inf
    tails = (jnp.where(at_bottom | at_top, -0.7, tail) for tail in (log_cdf, log_survival))
    log_t = differentiated_forwards(lambda own, *u: family(own).log_inverse(*u))(strength, *tails)
    return jnp.where(at_bottom, -jnp.inf, jnp.where(at_top, jnp.inf, -log_t))


def _log_t(rank: Values) -> Values:
    return jnp.where(jnp.isinf(rank), jnp.where(rank > 0, nothing(), -nothing()), -rank)


@compiled
def _strength(copula: AbstractArchimedean) -> PerState:
    return copula.strength


@functools.partial(compiled, static_argnames="family")
def _log_cdf(family: Any, strength: Array, log_t: Array) -> Array:
    return family(strength).log_tails(log_t)[0]
