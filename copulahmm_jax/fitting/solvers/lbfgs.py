"""The L-BFGS direction in its compact form, which is a few matrix products.

With the steps as the rows of S, the changes in the gradient as those of Y, R the upper triangle of
S Y' and D its diagonal, the two-loop recursion is a = R⁻¹ S g, r = H (g - Y' a), and
r + S' R'⁻¹ (D a - Y r). optax's version takes no initial matrix H, which is the gain here.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.model.search_space import Point


class History(NamedTuple):
    """The latest steps and the falls in the gradient along them, oldest first, and R⁻¹.

    A slot that holds no pair has zeros in its row and column of the inverse.
    """

    steps: Float[Array | np.ndarray, "memory entries"]
    falls: Float[Array | np.ndarray, "memory entries"]
    inverse: Float[Array | np.ndarray, "memory memory"]

    @staticmethod
    def empty(memory: int, entries: int) -> "History":
        pairs = np.zeros((memory, entries), jnp.result_type(float))
        return History(pairs, pairs, np.zeros((memory, memory), pairs.dtype))

    def kept_if(self, condition: Bool[Array, ""] | bool) -> "History":
        """Return this history, or one that holds no pair."""
        return self._replace(inverse=jnp.where(condition, self.inverse, 0))

    def with_pair(self, step: Point, fall: Point, is_wanted: Bool[Array, ""] | bool) -> "History":
        """Return the history with this pair in place of its oldest, if its curvature is sound."""
        curvature, kept = step @ fall, self.inverse[1:, 1:]
        column = jnp.append(-kept @ (self.steps[1:] @ fall), 1) / curvature
        added = History(
            jnp.vstack([self.steps[1:], step]),
            jnp.vstack([self.falls[1:], fall]),
            jnp.column_stack([jnp.pad(kept, ((0, 1), (0, 0))), column]),
        )
        is_added = is_wanted & (curvature > 0)
        return jax.tree.map(lambda new, old: jnp.where(is_added, new, old), added, self)

    def direction(
        self, gradient: Point, precondition: Callable[[Point], Point]
    ) -> tuple[Point, Point]:
        """Return the L-BFGS direction, and the preconditioned gradient, which is EM's."""
        steps, falls, inverse = jax.tree.map(jnp.asarray, self)
        curvatures = jnp.where(jnp.diagonal(inverse) > 0, (steps * falls).sum(1), 0)
        shares = inverse @ (steps @ gradient)
        vectors = jnp.stack([gradient - shares @ falls, falls[-1], gradient])
        divided, fall, plain = jax.vmap(precondition)(vectors)
        # EM's steps are too short by about the same factor as along the latest step.
        divided *= jnp.clip(jnp.nan_to_num(curvatures[-1] / (falls[-1] @ fall)), 1, 30)
        return divided + (curvatures * shares - falls @ divided) @ inverse @ steps, plain
