"""The probability of a box under a multivariate normal distribution, or a gamma scale mixture.

Up to two dimensions it comes from quadrature. Beyond, it is the GHK estimate (separation of
variables; Genz, 1992, J. Comput. Graph. Stat. 1) at fixed quasi-random points, which makes it a
repeatable function of its arguments that can be differentiated.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from copulahmm_jax.numerics.elementary import same_rank
from copulahmm_jax.numerics.hazards import log_add
from copulahmm_jax.numerics.linalg import cholesky, invert_lower
from copulahmm_jax.numerics.logspace import exp_where
from copulahmm_jax.numerics.normal import log_normal_interval, normal_log_tails, normal_score
from copulahmm_jax.numerics.rectangle import log_normal_rectangle

OnRows = Float[Array, "states rows"]
Vectors = Float[Array, "m states rows"]
Matrices = Float[Array, "m m states rows"]
Nodes = TypeVar("Nodes")
Arguments = TypeVar("Arguments")

N_POINTS = 128
# Nodes of the trapezoid rule over the precision, for one side and for two, and how far they reach.
_PRECISION_RULES = {1: (48, 7.5), 2: (24, 6.3)}


def far_bound() -> float:
    """Return a finite stand-in for an infinite end, so that a box can be shifted and scaled."""
    return float(jnp.finfo(float).max) ** 0.2


class Box(NamedTuple):
    """A box in normal scores. Its ends are finite, and `correlation` may broadcast along rows."""

    lower: Vectors
    upper: Vectors
    correlation: Matrices

    def scaled(self, factor: OnRows) -> "Box":
        """Return the box with its ends multiplied by `factor`."""
        return self._replace(lower=_times(self.lower, factor), upper=_times(self.upper, factor))

    def densest(self) -> tuple[Vectors, Vectors]:
        """Return roughly the box's densest point z, and R⁻¹z, by coordinate descent."""
        size, precision = len(self.lower), _linear_algebra(_inverse, self.correlation)

        def descend(point: Vectors, j: Array) -> tuple[Vectors, None]:
            best = point[j] - (precision[j] * point).sum(0) / precision[j, j]
            return point.at[j].set(jnp.clip(best, self.lower[j], self.upper[j])), None

        point = jnp.clip(0.0, self.lower, self.upper)
        if size > 1:
            point, _ = lax.scan(descend, point, jnp.tile(jnp.arange(size), 2 * size))
        return point, (precision * point[None]).sum(1)


def _times(vectors: Array, factor: OnRows) -> Array:
    return jnp.multiply(*same_rank(vectors, factor))


def _inverse(matrices: Array) -> Array:
    whitener = invert_lower(cholesky(matrices))
    return whitener.mT @ whitener


def _linear_algebra(function: Callable[[Array], Array], matrices: Matrices) -> Matrices:
    """Apply a function of matrices on the last two axes to matrices on the first two."""
    return jnp.moveaxis(function(jnp.moveaxis(matrices, (0, 1), (2, 3))), (2, 3), (0, 1))


@jax.jit
def log_normal_box(box: Box) -> OnRows:
    """Return the log probability of the box under a normal distribution with unit variances."""
    if len(box.lower) <= 2:
        return _log_exact(box)
    sampler = _Sampler.of(box)
    points = _sobol_points(len(box.lower))
    total = _log_sum(lambda point, sampler: sampler.log_weight(point), points, sampler)
    return total - math.log(N_POINTS)


@jax.jit
def log_gamma_mixed_box(box: Box, shape: OnRows, growth: OnRows) -> OnRows:
    r"""Return $\log E[e^{G \cdot growth} P(\sqrt{G} \, box)]$ for a gamma G with mean 1.

    `shape` is G's. `growth` should be half the box's squared Mahalanobis distance from the origin,
    which keeps the integrand smooth.
    """
    size = len(box.lower)
    if size <= 2:
        count, reach = _PRECISION_RULES[size]
        nodes = _Node(np.linspace(-reach, reach, count), np.zeros(count), np.zeros((count, 0)))
    else:
        from scipy.special import ndtri

        points = _sobol_points(size + 1)
        nodes = _Node(ndtri(points[:, 0]), ndtri(points[:, 0]) ** 2 / 2, points[:, 1:])

    def log_weight(node: _Node, shape: OnRows) -> OnRows:
        return _log_precision(node.z, shape)[1] + node.log_weight

    def log_term(node: _Node, arguments: tuple[Box | _Sampler, OnRows, OnRows]) -> OnRows:
        region, shape, growth = arguments
        root = jnp.exp(_log_precision(node.z, shape)[0] / 2)
        region = region.scaled(root)
        log_mass = _log_exact(region) if isinstance(region, Box) else region.log_weight(node.point)
        return log_weight(node, shape) + root * root * growth + log_mass

    arguments = box if size <= 2 else _Sampler.of(box), shape, growth
    return _log_sum(log_term, nodes, arguments) - _log_sum(log_weight, nodes, shape)


class _Node(NamedTuple):
    """Nodes of the integral over the precision, each with a point for the GHK sampler."""

    z: Float[ArrayLike, "*nodes"]
    log_weight: Float[ArrayLike, "*nodes"]
    point: Float[Array | np.ndarray, "*nodes m"]


def _log_precision(z: ArrayLike, shape: OnRows) -> tuple[OnRows, OnRows]:
    """Return log G at z, and the unnormalised log density of z, which is about standard normal."""
    z = jnp.asarray(z)
    stretch = 1.2 / shape * jnp.exp(-z / 2)
    log_g = (z - stretch + 1.2 / shape) * lax.rsqrt(shape + 2)
    return log_g, shape * (log_g - jnp.expm1(log_g)) + jnp.log1p(stretch / 2)


def _log_exact(box: Box) -> OnRows:
    """Return the log probability of a box in one or two dimensions."""
    lower, upper, correlation = box
    if len(lower) == 1:
        return log_normal_interval(lower[0], upper[0])
    return log_normal_rectangle(lower[0], upper[0], lower[1], upper[1], correlation[0, 1])


class _Sampler(NamedTuple):
    """The GHK sampler, which draws each coordinate within its side, given the earlier ones.

    `tilt` shifts the mean of each draw towards the box's densest point (exponential tilting), so
    that the weights stay even for a box far in the tails.
    """

    lower: Vectors
    upper: Vectors
    factor: Matrices
    tilt: Vectors

    @staticmethod
    def of(box: Box) -> "_Sampler":
        # A side that spans everything drops out exactly once it is independent of the others.
        is_bounded = (box.lower > -far_bound() / 1e3) | (box.upper < far_bound() / 1e3)
        identity = np.eye(len(is_bounded), dtype=bool)[..., None, None]
        box = box._replace(
            correlation=jnp.where(
                is_bounded[None] & is_bounded[:, None], box.correlation, 1.0 * identity
            )
        )
        factor = _linear_algebra(cholesky, box.correlation)
        tilt = (jnp.where(identity, 0, factor) * box.densest()[1][:, None]).sum(0)
        return _Sampler(box.lower, box.upper, factor.swapaxes(0, 1), tilt)

    def scaled(self, factor: OnRows) -> "_Sampler":
        lower, upper, tilt = (_times(x, factor) for x in (self.lower, self.upper, self.tilt))
        return _Sampler(lower, upper, self.factor, tilt)

    def log_weight(self, point: Float[Array | np.ndarray, " m"]) -> OnRows:
        """Return the log importance weight of the draw from a point of the unit cube."""

        def draw(means: Vectors, side: tuple[Array, Array, _Sampler]) -> tuple[Vectors, OnRows]:
            j, u, (lower, upper, column, tilt) = side
            ends = (jnp.stack([lower, upper]) - means[j][None]) / column[j][None] - tilt[None]
            tails = jnp.stack(normal_log_tails(ends), 1)
            x = tilt + normal_score(*log_add(tails[0] + jnp.log1p(-u), tails[1] + jnp.log(u)))
            return means + column * x[None], log_normal_interval(*ends) + tilt * (tilt / 2 - x)

        sides = jnp.arange(len(point)), jnp.asarray(point), self
        return lax.scan(draw, jnp.zeros_like(self.lower), sides)[1].sum(0)


@functools.cache
def _sobol_points(size: int) -> Float[np.ndarray, "points size"]:
    """Return scrambled Sobol points, moved to the middles of their strata."""
    from scipy.stats import qmc

    sobol = qmc.Sobol(size, seed=0)  # pyright: ignore[reportCallIssue]  # `rng=0` gives others.
    return (np.floor(sobol.random(N_POINTS) * N_POINTS) + 0.5) / N_POINTS


def _log_sum(
    log_term: Callable[[Nodes, Arguments], OnRows], nodes: Nodes, arguments: Arguments
) -> OnRows:
    """Return log Σ exp(`log_term`) over the nodes, for a term that acts on each cell alone.

    Its derivatives are summed along with it, so reverse mode stores nothing for each node.
    """
    shape = jnp.broadcast_shapes(*(leaf.shape[-2:] for leaf in jax.tree.leaves(arguments)))
    arguments = jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-2], *shape)), arguments)
    lowest = -float(jnp.finfo(float).max) / 4

    def added(total: OnRows, term: OnRows) -> OnRows:
        return log_add(total, jnp.where(term > lowest, term, lowest))

    def finished(total: OnRows) -> OnRows:
        return jnp.where(total < lowest / 2, -jnp.inf, total)

    @jax.custom_jvp
    def log_sum(arguments: Arguments) -> OnRows:
        def add(total: OnRows, node: Nodes) -> tuple[OnRows, None]:
            return added(total, log_term(node, arguments)), None

        return finished(lax.scan(add, jnp.full(shape, lowest), nodes)[0])

    @log_sum.defjvp
    def _(primals: tuple[Arguments], tangents: tuple[Arguments]) -> tuple[OnRows, OnRows]:
        def add(
            carry: tuple[OnRows, Arguments], node: Nodes
        ) -> tuple[tuple[OnRows, Arguments], None]:
            term, pull = jax.vjp(functools.partial(log_term, node), *primals)
            total = added(carry[0], term)
            kept, (slopes,) = (
                jnp.exp(carry[0] - total),
                pull(exp_where(term > lowest, term - total)),
            )
            slopes = jax.tree.map(lambda old, new: _times(old, kept) + new, carry[1], slopes)
            return (total, slopes), None

        start = jnp.full(shape, lowest), jax.tree.map(jnp.zeros_like, *primals)
        (total, slopes), _ = lax.scan(add, start, nodes)
        pairs = zip(jax.tree.leaves(slopes), jax.tree.leaves(tangents), strict=True)
        changes = ((slope * step).reshape(-1, *shape).sum(0) for slope, step in pairs)
        return finished(total), jnp.asarray(sum(changes))

    return log_sum(arguments)
