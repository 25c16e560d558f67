"""The statistics and M-step of a factor that has no closed form: Fisher scoring."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Scalar

from copulahmm_jax.emissions.base import OnRows
from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.numerics.sums import ratio, weighted_moments, weighted_sums
from copulahmm_jax.parameters.network import weight_curvature
from copulahmm_jax.parameters.part import expand
from copulahmm_jax.parameters.scoring import AbstractScoredTerm, Scores
from copulahmm_jax.parameters.term import Prior
from copulahmm_jax.parameters.vectors import along_coordinates, dimensionless, moved, stack

RowScores = Float[Array, "p states rows"]


class AbstractScoredFactor(AbstractScoredTerm, AbstractFactor):
    """A factor without a closed form. Its M-step is a scoring step, which the caller checks."""

    def precompute_forward(self, shared: PyTree) -> PyTree:
        """Return the factor's tables, and their derivatives along each coordinate."""
        expanded = expand(self)
        return along_coordinates(
            lambda step: moved(expanded, step).precompute(shared),
            jnp.zeros_like(expanded.position()),
        )

    def scores(self, tables: PyTree, cells: PyTree) -> tuple[OnRows, RowScores]:
        """Return each row's log density, and its derivative along each coordinate."""
        values, tangents = tables

        def push(tangent: PyTree) -> tuple[OnRows, OnRows]:
            return jax.jvp(lambda at: self.log_density(at, cells), (values,), (tangent,))

        return jax.vmap(push, out_axes=(None, 0))(tangents)

    def forward(self, tables: PyTree, cells: PyTree) -> tuple[OnRows, PyTree]:
        log_density, scores = self.scores(tables, cells)
        return log_density, (scores, self.seen(cells))

    def statistics(self, saved: PyTree, weights: OnRows) -> Scores:
        scores, seen = saved
        weights = weights if seen is True else weights * seen[None]
        weight, gradient, information = weighted_moments(
            weights, jnp.where(weights[None] > 0, scores, 0)
        )
        return Scores(weight, weight[:, None] * expand(self).position(), gradient, information)

    def objective(self, statistics: Scores, prior: Prior) -> Scalar:
        penalty = (prior.rows * self.penalty(prior.spread)).sum()
        return super().objective(statistics, prior) + penalty

    def information(self, statistics: Scores, prior: Prior) -> Float[Array, "states p p"]:
        weight, _, gradient, information = statistics
        is_bounded = dimensionless(self)
        # Far from the maximum the scores share a large mean m, and their squares overstate the
        # curvature by about m. The factor tends to 1 as the gradient vanishes.
        mean = abs(ratio(gradient, weight[:, None])) * is_bounded
        shared = ratio(mean * abs(gradient), jnp.diagonal(information, axis1=1, axis2=2))
        overstated = 1 + (shared * mean).max(1, keepdims=True, initial=0)
        # A penalty is about exponential in twice a coordinate, which bounds its curvature.
        penalty = (prior.rows * (2 - 4 * self.penalty(prior.spread)))[:, None] * is_bounded
        ridge = penalty + stack(self, self.damping()) / overstated + weight_curvature(self)
        return information / overstated[..., None] + ridge[..., None] * np.eye(ridge.shape[1])


class ForwardGradient(NamedTuple):
    """Collects the gradient of a factor's weighted log density from the scores of its rows."""

    factor: AbstractScoredFactor

    def precompute_forward(self, shared: PyTree) -> PyTree:
        return self.factor.precompute_forward(shared)

    def forward(self, tables: PyTree, cells: PyTree) -> tuple[OnRows, RowScores]:
        log_density, scores = self.factor.scores(tables, cells)
        # Where a state cannot emit a row its weight is 0, and its score need not be finite.
        return log_density, jnp.where(log_density[None] > -jnp.inf, scores, 0)

    def statistics(self, saved: RowScores, weights: OnRows) -> AbstractScoredFactor:
        _, to_parameters = jax.vjp(lambda factor: factor.position(), self.factor)
        sums = weighted_sums(weights, [*saved]) if len(saved) else jnp.zeros((len(weights), 0))
        return to_parameters(sums)[0]
