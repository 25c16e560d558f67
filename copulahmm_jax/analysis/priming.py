"""A solver for replicates, which starts out knowing the curvature of the fit's likelihood."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from copulahmm_jax.analysis.information import Information, Precision
from copulahmm_jax.fitting.solvers.base import AbstractSolver
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton, Search
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data

# With more regular directions than this, the memory would cost more than the passes it saves.
MAX_DIRECTIONS = 256


class Primed(AbstractSolver):
    """`QuasiNewton` with these moves, and the falls in the gradient along them, in its memory."""

    is_monotone = True

    solver: QuasiNewton
    moves: Float[Array, "memory entries"]
    falls: Float[Array, "memory entries"]

    def init(self, model: HMM, data: Data, key: PRNGKeyArray) -> Search:
        search = self.solver.init(model, data, key)
        return search._replace(best=search.best._replace(moves=self.moves, falls=self.falls))

    def step(self, model: HMM, state: Search, data: Data) -> tuple:
        return self.solver.step(model, state, data)


def primed(information: Information) -> Primed | None:
    """The regular directions are conjugate, so L-BFGS makes the whole Hessian of them."""
    surface, size, usual = information.surface, len(information.regular), QuasiNewton().memory
    if not 0 < size <= MAX_DIRECTIONS:
        return None
    # A multiple of the usual memory, so that a small model compiles nothing new.
    solver = QuasiNewton(em_steps=0, memory=usual * math.ceil(1.5 * size / usual))
    step, key = math.sqrt(Precision.of(surface.dtype).step), jax.random.key(0)

    def look(direction: np.ndarray) -> np.ndarray:
        model = jax.device_put(surface.at(surface.centre + step * direction))
        best = solver.init(model, surface.data, key).best
        return np.array([best.point, -np.asarray(best.gradient)])

    # The firmest directions come first, and so are the first to be forgotten.
    centre, *others = surface.data.map(look, [0 * surface.centre, *information.regular[::-1]])
    pairs = np.pad((np.array(others) - centre) / step, ((solver.memory - size, 0), (0, 0), (0, 0)))
    return Primed(solver, *jax.device_put([*pairs.swapaxes(0, 1)]))
