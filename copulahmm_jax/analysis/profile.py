"""Profile-likelihood limits for estimates on a boundary."""

from collections.abc import Callable

import numpy as np

from copulahmm_jax.analysis.information import Information
from copulahmm_jax.analysis.surface import Vector

# In unconstrained coordinates, this is past the other end of any range.
FARTHEST = 200.0
MAX_STEPS = 40


def edge(information: Information, inward: Vector, fall: float) -> float:
    """How far along `inward` the objective has fallen by `fall`, with all else held."""
    surface = information.surface

    def fallen(distance: float) -> tuple[float, float]:
        value, gradient = surface(surface.centre + distance * inward)
        return information.peak - value, -gradient @ inward

    return _solve(fallen, fall, 0.0)


def limit(
    information: Information, inward: Vector, fall: float, start: float, normal: Vector
) -> Vector:
    """The point at which a quantity's profile has fallen by `fall`, starting from its `edge`.

    `normal` holds the quantity's slopes along the regular directions, over its slope along
    `inward`. Those directions are tilted to keep it constant, and the objective is maximised in
    them.
    """
    from scipy.optimize import minimize

    surface = information.surface
    level = information.regular - normal[:, None] * inward
    shift, metric = np.zeros(len(level)), np.eye(len(level))

    def fallen(distance: float) -> tuple[float, float]:
        nonlocal shift, metric
        slopes = {}

        def loss(shift: Vector) -> tuple[float, Vector]:
            value, gradient = surface(surface.centre + distance * inward + shift @ level)
            slopes[shift.tobytes()] = -gradient @ inward
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                return 1e30, 0 * shift
            return information.peak - value, -level @ gradient

        options = {"gtol": 0.03, "norm": 2, "maxiter": 60, "hess_inv0": metric}
        best = minimize(loss, shift, jac=True, method="BFGS", options=options)
        shift = best.x
        if np.linalg.eigvalsh(learned := (best.hess_inv + best.hess_inv.T) / 2).min() > 1e-6:
            metric = learned
        return best.fun, slopes[shift.tobytes()]

    distance = _solve(fallen, fall, start) if len(level) and start < FARTHEST else start
    return surface.centre + distance * inward + shift @ level


def _solve(fallen: Callable[[float], tuple[float, float]], target: float, start: float) -> float:
    """Newton's method on the log of the fall, which off a boundary grows exponentially."""
    distance, low, high, stride = start, 0.0, np.inf, 4.0
    for _ in range(MAX_STEPS):
        fall, slope = fallen(distance)
        low, high = (distance, high) if fall < target else (low, distance)
        step = np.inf
        if 1e-4 < fall < np.inf and slope > 0:
            step = np.log(target / fall) * fall / slope
            if abs(fall - target) < 0.005 * target:
                return distance + step
        if low >= FARTHEST or high - low < 1e-4:
            break
        if high == np.inf:
            distance, stride = min(distance + min(step, stride), FARTHEST), 2 * stride
        else:
            distance = distance + step if low < distance + step < high else (low + high) / 2
    return distance
