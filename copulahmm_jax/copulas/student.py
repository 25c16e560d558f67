r"""The t copula.

A rank is the angle $a$ with $t = \sqrt\nu \sinh a$, which stays finite where t overflows.
"""

import functools
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int, Scalar

from copulahmm_jax.copulas.base import TailDependence, spike_penalty
from copulahmm_jax.copulas.constraints import degrees_of_freedom
from copulahmm_jax.copulas.elliptical import AbstractElliptical, Sides, Tables, interval_ends
from copulahmm_jax.copulas.ranks import OnRows, Ranks
from copulahmm_jax.copulas.sampling import (
    Random,
    array_module,
    student_cdf,
)
from copulahmm_jax.margins.base import Flags, PerState
from copulahmm_jax.numerics.box import Vectors, log_gamma_mixed_box
from copulahmm_jax.numerics.elementary import log1p
from copulahmm_jax.numerics.logspace import Values
from copulahmm_jax.numerics.stirling import stirling_remainder
from copulahmm_jax.numerics.student import angle_log_tails, log_cosh, student_angle
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.part import Learned, parameter

STARTING_DF = 8.0
# As df nears 0, all the mass moves to the diagonals of the unit square.
COLLAPSED_DF = 0.01


class StudentTCopula(AbstractElliptical):
    """The copula of a multivariate t law with this `correlation` and `df` degrees of freedom.

    Columns tend to be extreme together, in any direction, the more so the smaller `df` is. As `df`
    grows it becomes the Gaussian copula.
    """

    df: Learned[PerState] = parameter(degrees_of_freedom)

    @property
    def tail_dependence(self) -> TailDependence:
        """For each pair of columns."""
        is_pair = ~np.eye(self.correlation.shape[-1], dtype=bool)
        correlation, df = self.correlation * is_pair, self.df[..., None, None]

        def coefficient(correlation: Values) -> Values:
            angle = jnp.arcsinh(jnp.sqrt((1 - correlation) / (1 + correlation)))
            return 2 * jnp.exp(angle_log_tails(df + 1, angle)[1])

        alike, opposite = jnp.where(is_pair, coefficient(correlation), 1), coefficient(-correlation)
        return TailDependence(alike, alike, opposite * is_pair, opposite * is_pair)

    def rank_of(self, log_cdf: Scalar, log_survival: Scalar) -> Scalar:
        return student_angle(self.df, log_cdf, log_survival)

    def log_density(self, tables: Tables, ranks: Ranks) -> OnRows:
        df, seen = self.df[:, None], ranks.seen(tables.patterns)
        angles = {j: jnp.where(seen[j], angle, 0) for j, angle in ranks.points.items()}
        # Far out the law is a power of the scale, so scores that would overflow can be shrunk.
        nearest = [*angles.values(), *(jnp.clip(0, *ends) for ends in ranks.intervals.values())]
        farthest = functools.reduce(jnp.maximum, map(jnp.abs, nearest))
        shrink = lax.stop_gradient(jnp.clip(jnp.nan_to_num(farthest, posinf=0) - _reach(), 0))
        scores = {j: _shrunk_sinh(angle, shrink) for j, angle in angles.items()}
        distance, log_det, sides = self.regression(tables, ranks._replace(points=scores))

        count = sum(seen.values())
        constants = ((count > k) * _log_constant_step(df, k) for k in range(1, len(seen)))
        alone = sum((df + 1) * log_cosh(angle) for angle in angles.values())
        log_density = sum(constants) + alone - log_det / 2 - (df + count) * shrink
        if sides is None:
            return log_density - (df + count) / 2 * log1p(distance)
        return log_density + _log_box(sides, *interval_ends(ranks), shrink, distance, df + count)

    def start(self) -> Self:
        return super().start().started(df=jnp.asarray(STARTING_DF))

    def draw(self, rng: Random, states: Int[np.ndarray, " rows"], d: int) -> AnyArray:
        xp = array_module(rng)
        df = xp.asarray(self.df, float)[states, None]
        chi_squared = 2 * rng.standard_gamma(df / 2)
        scale = xp.sqrt(df / xp.maximum(chi_squared, xp.finfo(float).tiny ** 0.5))
        return student_cdf(df, self.draw_scores(rng, states) * scale)

    def penalty(self) -> PerState:
        return super().penalty() + self.is_live("df") * spike_penalty(1 / self.df)

    def collapsed(self) -> Flags:
        return super().collapsed() | (self.is_live("df") & (self.df < COLLAPSED_DF))


def _reach() -> float:
    """The angle past which 1 + sinh² rounds to sinh²."""
    return 2 - math.log(jnp.finfo(float).eps) / 2


def _shrunk_sinh(angle: Values, shrink: Values) -> Values:
    """sinh(angle) / exp(shrink)."""
    size = jnp.where(angle < 0, -angle, angle)
    return jnp.where(angle < 0, 0.5, -0.5) * jnp.exp(size - shrink) * jnp.expm1(-2 * size)


def _log_constant_step(df: Values, k: int) -> Values:
    """What the (k + 1)th column adds to the log constant: g(df + k) - g(df).

    g(n) is log Γ((n + 1)/2) - log Γ(n/2), in a form that does not cancel at a large n.
    """
    n = jnp.stack([df, df + k])
    remainders = stirling_remainder(jnp.stack([n + 1, n]) / 2)
    excess = n / 2 * jnp.log1p(1 / n) + remainders[0] - remainders[1]
    return excess[1] - excess[0] + jnp.log1p(k / df) / 2


def _log_box(
    sides: Sides, lower: Vectors, upper: Vectors, shrink: OnRows, distance: OnRows, df: OnRows
) -> OnRows:
    """The box's log probability given the points, less df/2 log(1 + `distance`).

    The scores are normal over the root of a gamma precision, which is integrated out around the
    value that the points and the box make likeliest.
    """
    ends = jnp.stack([lower, upper])
    is_open = jnp.abs(ends) - shrink > 2.5 * _reach()
    scores = _shrunk_sinh(jnp.where(is_open, 0, ends), shrink)
    box = sides.box(*jnp.where(is_open, jnp.where(ends > 0, jnp.inf, -jnp.inf), scores))
    point, pull = box.densest()
    remoteness = (point * pull).sum(0)
    scale = jnp.sqrt(df / (1 + distance + remoteness))
    box = box.scaled(scale)

    # Beside an outlier an ordinary side is too narrow to tell its ends apart. It is widened to a
    # width over which the density is still flat, and the probability is scaled back.
    is_sound = ~is_open.any(0) & (lower < upper)
    lower, upper = jnp.where(is_sound, lower, 0), jnp.where(is_sound, upper, 1)
    half = (upper - lower) / 2
    log_width = log_cosh(lower + half) + half + jnp.log(-jnp.expm1(-2 * half))
    least = float(jnp.finfo(float).eps) ** (1 / 3)
    log_share = log_width - shrink + jnp.log(sides.precision * scale / least)
    is_narrow, middle = is_sound & (log_share < 0), (box.lower + box.upper) / 2
    box = box._replace(
        lower=jnp.where(is_narrow, middle - least / 2, box.lower),
        upper=jnp.where(is_narrow, middle + least / 2, box.upper),
    )
    log_mass = log_gamma_mixed_box(box, df / 2, remoteness * scale**2 / 2)
    log_mass += jnp.where(is_narrow, log_share, 0).sum(0) - df / 2 * log1p(distance + remoteness)
    return jnp.where((ends[0] < ends[1]).all(0), log_mass, -jnp.inf)
