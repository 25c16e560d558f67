"""A solver for replicates, which starts out knowing the curvature of the fit's likelihood."""

import math
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.analysis.information import Information, Precision
from copulahmm_jax.fitting.solvers.lbfgs import History
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton
from copulahmm_jax.numerics.compiling import compiled

# With more regular directions than this, the memory would cost more than the passes it saves.
MAX_DIRECTIONS = 256


def primed(information: Information) -> QuasiNewton | None:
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
    return replace(solver, history=_history_of(jax.device_put(pairs)))


@compiled
def _history_of(pairs: Float[Array, "memory 2 entries"]) -> History:
    def add(history: History, pair: Array) -> tuple[History, None]:
        return history.with_pair(pair[0], pair[1], True), None

    return jax.lax.scan(add, History.empty(len(pairs), pairs.shape[2]), pairs)[0]
