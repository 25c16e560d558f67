"""One parameter as JSON."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import Constraint
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.storage.strict_json import check_fields, is_list_of, numbers

MAX_ENTRIES = 10_000_000
# How far `value` may be from what another machine computes from the same coordinates.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4}
_MAX_AXES = 8


def precision(tree: Any = None) -> str:
    """Return JAX's float type, or "float32" if `tree` was built while that was the type."""
    is_single = any(jnp.result_type(leaf) == jnp.float32 for leaf in jax.tree.leaves(tree))
    return "float32" if is_single else jnp.result_type(float).name


def write_parameter(parameter: Parameter, where: str) -> dict[str, Any]:
    layout, free = parameter.layout, parameter.free
    if isinstance(free, Tracer):
        raise ModelError(f"{where} is traced. Save outside jit, grad and vmap.")
    value = None
    if free is not None:
        if free.shape != (layout.n_free,):
            raise ModelError(f"{where} holds a batch of models. Save them one at a time.")
        value = np.asarray(parameter.value)
        if not (np.isfinite(value).all() and np.isfinite(np.asarray(free)).all()):
            raise ModelError(f"{where} is not finite. Fit the model again.")
    is_open = np.isnan(layout.held)
    return {
        "value": None if value is None else value.tolist(),
        "shape": list(layout.shape),
        "free": None if free is None else np.asarray(free).tolist(),
        "held": None if is_open.all() else np.where(is_open, np.array(None), layout.held).tolist(),
        "ties": list(layout.ties),
    }


class ParameterReader:
    """Keeps count of the entries, since a short file can claim enormous shapes."""

    def __init__(self, saved_precision: str):
        self.tolerance = max(TOLERANCES[saved_precision], TOLERANCES[precision()])
        self.entries = 0

    def read(self, node: Any, constraint: Constraint, where: str) -> Parameter:
        check_fields(node, ("value", "shape", "free", "held", "ties"), where)
        layout = self._layout(node, constraint, where)
        if node["free"] is None and node["value"] is None:
            return Parameter(None, layout)
        parameter = _with_free(numbers(node["free"], (layout.n_free,), f"{where}.free"), layout)
        shown = numbers(node["value"], layout.shape, f"{where}.value")
        if not np.allclose(
            shown, np.asarray(parameter.value), self.tolerance, self.tolerance / 1e3
        ):
            raise ModelError(
                f"{where}.value disagrees with the free and held numbers beside it, so one of "
                "them was edited. `value` is only for reading: change the model in Python."
            )
        return parameter

    def _layout(self, node: dict[str, Any], constraint: Constraint, where: str) -> Layout:
        shape, ties = node["shape"], node["ties"]
        has_axes = is_list_of(shape, int) and constraint.event_ndim <= len(shape) <= _MAX_AXES
        if not has_axes or min(shape, default=1) < 1:
            raise ModelError(f"{where}.shape must list the positive length of each of its axes.")
        self.entries += math.prod(shape)
        if self.entries > MAX_ENTRIES:
            raise ModelError(f"The model is too large: over {MAX_ENTRIES:,} entries at {where}.")
        if not is_list_of(ties, int) or not set(ties) <= set(range(len(shape))):
            raise ModelError(f"{where}.ties must list axes of the parameter.")
        if node["held"] is None:
            return Layout.of(constraint, np.full(shape, np.nan), tuple(ties))
        held = numbers(node["held"], tuple(shape), f"{where}.held", nullable=True)
        layout = Layout.of(constraint, held, tuple(ties))
        _check_held(layout, where)
        return layout


def _with_free(free: np.ndarray, layout: Layout) -> Parameter:
    return Parameter(jax.device_put(free.astype(precision())), layout)


def _check_held(layout: Layout, where: str) -> None:
    """With the free coordinates at 0, since a true estimate may lie on the edge of the range."""
    try:
        with np.errstate(all="ignore"):
            value = np.asarray(_with_free(np.zeros(layout.n_free), layout).value, np.float64)
        if not np.isfinite(value).all():
            raise ValueError("must leave room for the free ones")
        layout.constraint.checked(value)
    except ValueError as error:
        raise ModelError(f"The held values of {where} are out of range: {error}.") from None
