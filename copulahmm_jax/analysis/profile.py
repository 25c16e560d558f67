"""Profile-likelihood limits for estimates on a boundary."""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from copulahmm_jax.analysis.information import Information, Precision
from copulahmm_jax.analysis.quantities import Points
from copulahmm_jax.analysis.surface import Vector

# In unconstrained coordinates, this is past the other end of any range.
FARTHEST = 200.0
MAX_STEPS = 40
# In nats, and in nats a standard error: a gain and a slope that are not worth another step.
TOLERANCE, UNCOUPLED = 2e-3, 0.02


def edge(information: Information, inward: Vector, fall: float) -> float:
    """How far along `inward` the objective has fallen by `fall`, with all else held."""

    def fallen(distance: float) -> tuple[float, float]:
        value, gradient = information.surface(information.surface.centre + distance * inward)
        return information.peak - value, -float(gradient @ inward)

    return _solve(fallen, fall)


def limit(
    information: Information,
    quantity: Callable[[Points], Float[np.ndarray, " points"]],
    start: Vector,
    inward: Vector,
    fall: float,
) -> Vector:
    """The point, within `fall` of the peak, at which a quantity is farthest from its boundary.

    The search begins at the quantity's `edge`, and moves along `inward` and every regular
    direction. The estimates that are on other boundaries stay there.
    """
    from scipy.optimize import minimize

    surface, directions = information.surface, np.vstack([inward, information.regular])
    step = Precision.of(surface.dtype).step

    @functools.cache
    def spare(shift: tuple[float, ...]) -> tuple[float, Vector]:
        value, gradient = surface(start + shift @ directions)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return -1e6, np.zeros(len(shift))
        return value - information.peak + fall, directions @ gradient

    @functools.cache
    def slopes(shift: tuple[float, ...]) -> Vector:
        values = quantity(start + shift @ directions + step * np.vstack([0 * inward, directions]))
        return (values[1:] - values[0]) / step

    # In nats at the start, where the Lagrangian then has about a unit Hessian, as SLSQP assumes.
    origin, first = (0.0,) * len(directions), quantity(start[None])[0]
    scale = spare(origin)[1][0] / slopes(origin)[0]
    if not np.linalg.norm(spare(origin)[1] - scale * slopes(origin)) > UNCOUPLED:
        return start
    room = {"fun": lambda x: spare((*x,))[0], "jac": lambda x: spare((*x,))[1]}
    best = minimize(
        lambda x: scale * (quantity((start + x @ directions)[None])[0] - first),
        origin,
        jac=lambda x: scale * slopes((*x,)),
        method="SLSQP",
        constraints={"type": "ineq", **room},
        options={"ftol": TOLERANCE, "maxiter": MAX_STEPS},
    )
    point, (left, gradient) = start + best.x @ directions, spare((*best.x,))
    if abs(left) < 0.03 * fall:
        point -= left / gradient[0] * inward
    elif left < 0:  # It ended outside, so it goes back along the line to the peak.
        outward = point - surface.centre
        outward /= np.abs(outward).max()
        point = surface.centre + edge(information, outward, fall) * outward
    return point if scale * (quantity(point[None])[0] - first) < 0 else start


def _solve(fallen: Callable[[float], tuple[float, float]], target: float) -> float:
    """Newton's method on the log of the fall, which off a boundary grows exponentially."""
    distance, low, high, stride = 0.0, 0.0, np.inf, 4.0
    for _ in range(MAX_STEPS):
        fall, slope = fallen(distance)
        low, high = (distance, high) if fall < target else (low, distance)
        step = np.inf
        if 1e-4 < fall < np.inf and slope > 0:
            step = np.log(target / fall) * fall / slope
            if abs(fall - target) < 0.03 * target:
                return distance + step
        if low >= FARTHEST or high - low < 1e-4:
            break
        if high == np.inf:
            distance, stride = min(distance + min(step, stride), FARTHEST), 2 * stride
        else:
            distance = distance + step if low < distance + step < high else (low + high) / 2
    return distance
