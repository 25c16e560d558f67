"""The objective of a fit, as a function of one NumPy vector of free coordinates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Prepared
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import parameters_of

Vector = Float[np.ndarray, " free"]


class Axes(NamedTuple):
    """A basis of the free coordinates, in which each direction moves one entry of a parameter."""

    directions: Float[np.ndarray, "axes free"]
    dimensionless: Bool[np.ndarray, " axes"]


class Space:
    """The models that have the structure of one, whose coordinates are the `centre`."""

    def __init__(self, model: HMM):
        leaves, self._structure = jax.tree.flatten(model)
        self.model = model
        self.centre: Vector = np.concatenate([np.asarray(leaf, float) for leaf in leaves])
        self.dtype = np.dtype(jnp.result_type(float))
        ends = np.cumsum([len(leaf) for leaf in leaves]).tolist()
        self._slices = list(map(slice, [0, *ends], ends))

    def at(self, points: Float[np.ndarray, "*batch free"]) -> HMM:
        points = points.astype(self.dtype)
        return self._structure.unflatten([points[..., own] for own in self._slices])

    def axes(self) -> Axes:
        from scipy.linalg import block_diag

        parameters = [p for p in parameters_of(self.model) if p.layout.n_free]
        if not parameters:
            return Axes(np.zeros((0, 0)), np.zeros(0, bool))
        flags = [np.full(p.layout.n_free, p.layout.constraint.dimensionless) for p in parameters]
        return Axes(np.asarray(block_diag(*map(_directions, parameters))), np.concatenate(flags))


def _directions(parameter: Parameter) -> Float[np.ndarray, "free free"]:
    """Log odds are retaken against each row's largest entry, since the reference may be 0."""
    layout, free = parameter.layout, np.asarray(parameter.free)
    directions = np.eye(layout.n_free)
    if not layout.references.any() or not layout.constraint.has_boundary:
        return directions
    for row in np.unique(layout.slots.reshape(-1, layout.shape[-1]), axis=0):
        slots = row[row >= 0]
        if len(slots) and free[slots].max() > 0:
            directions[slots[free[slots].argmax()], slots] = -1
    return directions


class Surface(Space):
    """One pass of the fit's own compiled E-step gives the objective and its gradient."""

    def __init__(self, model: HMM, data: Prepared):
        super().__init__(model)
        self.data = data

    def __call__(self, point: Vector) -> tuple[float, Vector]:
        value, gradient = self.data.objective.value_and_grad(self.at(point))
        return float(value), np.concatenate(jax.device_get(jax.tree.leaves(gradient)), dtype=float)
