"""Equinox modules whose floating arrays are parameters of a model."""

import hashlib
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, PyTree

from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import Weights
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import AbstractField, Expanded, Parameter, check_is_array
from copulahmm_jax.parameters.treedef import TreeDef

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ConstantArray:
    """A module's array of integers or flags, such as a mask. It is compared by its digest."""

    array: np.ndarray = field(compare=False)
    digest: str


@dataclass(frozen=True)
class Skeleton:
    """A module without its weights."""

    tree: TreeDef
    shapes: tuple[Shape | None, ...]
    """For each leaf, the shape of its weights, or None if it is the next of `constants`."""
    constants: tuple[object, ...]

    def filled(self, weights: Float[Array, "*stack weights"]) -> PyTree:
        """Return the module with these weights, which lie end to end."""
        shapes = tuple(shape for shape in self.shapes if shape is not None)
        arrays = iter(_split(weights, shapes))
        constants = (
            jnp.asarray(leaf.array) if isinstance(leaf, ConstantArray) else leaf
            for leaf in self.constants
        )
        leaves = [next(constants if shape is None else arrays) for shape in self.shapes]
        return self.tree.definition.unflatten(leaves)

    def __getstate__(self) -> dict[str, Any]:
        # pickle cannot find a jitted activation, such as jax.nn.relu, by its name.
        return vars(self) | {"constants": cloudpickle.dumps(self.constants)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, constants=cloudpickle.loads(state["constants"]))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # A copied activation would differ from its original, and compile again.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class StoredModule:
    """A module as a model stores it: one vector of weights, which is tied across the states."""

    weights: Parameter
    skeleton: Skeleton = field(metadata={"static": True})

    @property
    def value(self) -> PyTree:
        """The module, which is the same in every state."""
        if isinstance(self.weights, Expanded):
            copies = self.weights.coordinates
            return self.skeleton.filled(copies.reshape(-1, copies.shape[-1])[0])
        if self.weights.free is None:
            return None
        check_is_array(self.weights.free)
        return self.skeleton.filled(self.weights.free)

    def __set_name__(self, owner: type, name: str) -> None:
        # It stands in a class's body, so it declares a field and is that field's default.
        DeclaredModuleField(self).attach(owner, name)

    def __repr__(self) -> str:
        return f"module({self.weights.layout.n_free} weights)"


class ModuleField(AbstractField):
    """The descriptor of a field that holds a module."""

    kinds = (StoredModule,)

    def attach(self, owner: type, name: str) -> None:
        """Make this the descriptor of the field `name` of the class `owner`."""
        self.__set_name__(owner, name)
        setattr(owner, name, self)


class DeclaredModuleField(ModuleField):
    """The descriptor of a field that is declared with `module`, and so takes a plain module."""

    def __init__(self, default: StoredModule | None):
        self.default = default

    def converted(self, written: PyTree, name: str) -> StoredModule:
        """Return what the field stores for the argument `written`."""
        written = self.default if written is None else written
        is_stored = isinstance(written, StoredModule)
        return written if is_stored else StoredModule(*split_module(written, name))


def module(value: PyTree = None) -> Any:
    """Make the floating arrays of an equinox module parameters of a part of your own.

    Declare a field with `net: eqx.nn.MLP = module()`, or with `module(default)`; or give any field
    the value `module(net)`. The attribute reads back as the module, which is common to all states.
    Its weights are the start of a fit, and together are one leaf of the model.
    """
    if value is None:
        return DeclaredModuleField(None)
    return StoredModule(*split_module(value, "The argument of module()"))


def split_module(module: PyTree, name: str) -> tuple[Parameter, Skeleton]:
    """Check the module that messages call `name`, and return its weights and its skeleton."""
    leaves, tree = jax.tree.flatten(module)
    arrays = [leaf for leaf in leaves if _is_weight(leaf)]
    if not sum(array.size for array in arrays):
        raise ModelError(
            f"{name} must be an equinox module with floating arrays, but is {module!r:.60}."
        )
    skeleton = Skeleton(
        TreeDef(tree),
        tuple(leaf.shape if _is_weight(leaf) else None for leaf in leaves),
        tuple(_constant(leaf, name) for leaf in leaves if not _is_weight(leaf)),
    )
    free = _joined(arrays)
    if not isinstance(free, Tracer) and not np.isfinite(np.asarray(free)).all():
        raise ModelError(f"{name} must have finite weights.")
    return Parameter(free, Layout(Weights(), (1, free.size), (0,))), skeleton


def _is_weight(leaf: Any) -> bool:
    return eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _constant(leaf: Any, name: str) -> object:
    """Return a leaf that holds no weights in a form that can be static."""
    try:
        if not eqx.is_array(leaf):
            hash(leaf)
            return leaf
        if not jnp.iscomplexobj(leaf):
            array = np.array(leaf)
            content = repr(array.shape).encode() + array.astype("<i8").tobytes()
            return ConstantArray(array, hashlib.sha256(content).hexdigest())
    except TypeError:
        pass
    raise ModelError(
        f"{name} holds {leaf!r:.60}. Beside real weights, a module can hold concrete arrays of "
        "integers or flags, and hashable values such as functions."
    )


@compiled
def _joined(arrays: list[Array]) -> Float[Array, " weights"]:
    return jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])


def _pieces(weights: Float[Array, "*stack weights"], shapes: tuple[Shape, ...]) -> list[Array]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    pieces = zip(jnp.split(weights, ends[:-1], -1), shapes, strict=True)
    return [piece.reshape((*weights.shape[:-1], *shape)) for piece, shape in pieces]


_split = compiled(_pieces, static_argnums=1)
