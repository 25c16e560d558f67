"""The M-step of a term without a closed form: one step of Fisher scoring."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.numerics.sums import ratio
from copulahmm_jax.parameters.network import weight_curvature, weight_penalty
from copulahmm_jax.parameters.part import Tree
from copulahmm_jax.parameters.term import AbstractTerm, Prior, no_data
from copulahmm_jax.parameters.vectors import dimensionless, moved, newton_solver, stack

# The longest move of a log, a logit or a Fisher z in one step.
LONGEST_STEP = 1.5


class Scores(NamedTuple):
    """Σ w, Σ w θ, Σ w s and Σ w s s', for s the gradient of a row's log density at θ."""

    weight: Float[Array, " states"]
    anchors: Float[Array, "states p"]
    gradient: Float[Array, "states p"]
    information: Float[Array, "states p p"]


class AbstractScoredTerm(AbstractTerm):
    """Its objective is a quadratic model of the true one, so the caller checks its step."""

    @property
    def is_exact(self) -> bool:
        return False

    def position(self) -> Float[Array, "states p"]:
        coordinates = stack(self)
        return jnp.where(jnp.isinf(coordinates), 0, coordinates)

    def objective(self, statistics: Scores, prior: Prior) -> Scalar:
        weight, anchors, gradient, information = statistics[:4]
        shift = (self.position() - ratio(anchors, weight[:, None])) * (weight > no_data())[:, None]
        gain = (shift * (gradient - (information * shift[:, None]).sum(-1) / 2)).sum()
        return gain if prior is None else gain + weight_penalty(self)

    def information(self, statistics: Scores, prior: Prior) -> Float[Array, "states p p"]:
        curvature = weight_curvature(self)
        return statistics.information + curvature[..., None] * np.eye(curvature.shape[1])

    def maximise(self, statistics: Scores, prior: Prior) -> Self:
        gradient, information = (
            self.gradient(statistics, prior),
            self.information(statistics, prior),
        )
        return scoring_step(self, gradient, information, self.ridge)


def scoring_step(
    part: Tree,
    gradient: Float[Array, "states p"],
    information: Float[Array, "states p p"],
    ridge: float = 1.0,
) -> Tree:
    step = newton_solver(part, information, ridge)(gradient)
    longest = abs(step * dimensionless(part)).max(initial=0)
    return moved(part, step / lax.stop_gradient(jnp.maximum(longest / LONGEST_STEP, 1)))
