"""The objective of a fit, as a function of one NumPy vector of free coordinates."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import parameters_of

Vector = Float[np.ndarray, " free"]


class Axes(NamedTuple):
    """A basis of the free coordinates, in which each direction moves one entry of a parameter."""

    directions: Float[np.ndarray, "axes free"]
    dimensionless: Bool[np.ndarray, " axes"]


@dataclass(frozen=True, eq=False)
class Surface(Coordinates):
    """The objective on `data`, in the free coordinates of `model`."""

    data: Prepared

    def __call__(self, point: Vector) -> tuple[float, Vector]:
        """Return the objective and its gradient, by one pass of the fit's own compiled E-step."""
        value, gradient = self.data.objective.value_and_grad(self.at(point))
        return float(value), np.concatenate(jax.device_get(jax.tree.leaves(gradient)), dtype=float)

    def axes(self) -> Axes:
        """Return the directions along which to take differences."""
        from scipy.linalg import block_diag

        parameters = [p for p in parameters_of(self.model) if p.layout.n_free]
        if not parameters:
            return Axes(np.zeros((0, 0)), np.zeros(0, bool))
        flags = [np.full(p.layout.n_free, p.layout.constraint.dimensionless) for p in parameters]
        return Axes(np.asarray(block_diag(*map(_directions, parameters))), np.concatenate(flags))


def _directions(parameter: Parameter) -> Float[np.ndarray, "free free"]:
    """Return a parameter's axes. Log odds are against each row's largest entry, which is not 0."""
    layout, free = parameter.layout, np.asarray(parameter.free)
    directions = np.eye(layout.n_free)
    if not layout.references.any() or not layout.constraint.has_boundary:
        return directions
    for row in np.unique(layout.slots.reshape(-1, layout.shape[-1]), axis=0):
        slots = row[row >= 0]
        if len(slots) and free[slots].max() > 0:
            directions[slots[free[slots].argmax()], slots] = -1
    return directions
