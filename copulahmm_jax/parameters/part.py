"""The base of everything that holds parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import Constraint
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Expanded, Parameter
from copulahmm_jax.parameters.regression import is_regression

Tree = TypeVar("Tree")
Natural = TypeVar("Natural")
# A parameter field: written as a number, array, `fixed`, `shared` or None; read in natural units.
Learned = Natural | Any


def parameter(constraint: Constraint) -> Any:
    """Declare a field of a part as a parameter in the range `constraint`."""
    return dataclasses.field(default=None, metadata={"constraint": constraint})


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter | Expanded)


def is_stored(node: Any) -> bool:
    """Whether `node` is what a `parameter` field holds."""
    return is_parameter(node) or is_regression(node)


class Part(eqx.Module):
    """Stores each `parameter` field as a `Parameter`, and reads it back in natural units."""

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            given = vars(self).get(field.name)
            if "constraint" in field.metadata and not is_stored(given):
                stored = Parameter.of(given, field.metadata["constraint"], self.label(field.name))
                object.__setattr__(self, field.name, stored)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # equinox would build a module for each method looked up, which was half of `prepare`.
            found = object.__getattribute__(self, name)
            return found.value if type(found) in (Parameter, Expanded) else found

    def stored(self, name: str) -> Parameter:
        """The parameter behind the attribute `name`."""
        return vars(self)[name]

    def coordinates(self, name: str) -> Float[Array, "..."]:
        """The attribute `name` on its unconstrained scale, without a round trip."""
        return vars(self)[name].coordinates

    def is_live(self, name: str) -> Bool[np.ndarray, "..."]:
        """Which entries of the attribute `name` fitting may move."""
        return vars(self)[name].layout.live

    def own_parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in vars(self).items() if is_stored(value)}

    def label(self, name: str) -> str:
        return f"{type(self).__name__}'s {name}"

    def replace(self, **fields: Any) -> Self:
        """A copy with other stored fields, unchecked."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy

    def sized(self, **events: tuple[int, ...]) -> Self:
        """A copy whose named parameters have these shapes in each state."""
        return self.replace(
            **{name: self.stored(name).sized(to, self.label(name)) for name, to in events.items()}
        )

    def started(self, **values: Float[Array, "..."]) -> Self:
        """A copy in which the named parameters, if left out, take these values."""
        return self.replace(**{name: self.stored(name).started(v) for name, v in values.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # cloudpickle sends a script's class before its fields, so equinox registers it with none.
        children, tree = jax.tree.flatten(self, is_leaf=lambda node: node is not self)
        lost = state.keys() - vars(tree.unflatten(children)).keys()
        if any(field.name in lost for field in dataclasses.fields(self)):
            raise ModelError(
                f"The class {type(self).__name__} lost its fields on the way to this process. "
                "Define it in a module that you import, and not in a script or notebook."
            )

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return self.as_call()

    def as_call(self, **texts: str | None) -> str:
        """The constructor call, with the arguments that have a value, or else these `texts`."""
        leaves = jax.tree.leaves([p for p in parameters_of(self) if isinstance(p, Parameter)])
        if stacked := next((np.shape(leaf)[:-1] for leaf in leaves), ()):
            return f"<{type(self).__name__}, in a stack of shape {stacked}>"
        shown = []
        for name, argument in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, None)
            if name in texts:
                shown += [] if texts[name] is None else [f"{name}={texts[name]}"]
            elif argument.kind is argument.VAR_POSITIONAL:
                shown += map(repr, value or ())
            elif value is not None and not (isinstance(value, tuple) and not value):
                shown.append(f"{name}={_show(value, len(name) + 1)}")
        return _bracket(f"{type(self).__name__}(", shown, ")")


def _show(value: Any, indent: int) -> str:
    if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, Tracer):
        return np.array2string(np.asarray(value), 80, 4, separator=", ", prefix=" " * indent)
    if isinstance(value, Mapping):
        return _bracket("{", [f"{key!r}: {item!r}" for key, item in value.items()], "}")
    return repr(value)


def _bracket(opening: str, items: list[str], closing: str) -> str:
    line = ", ".join(items)
    if len(line) < 72 and "\n" not in line:
        return opening + line + closing
    body = "".join("\n  " + item.replace("\n", "\n  ") + "," for item in items)
    return f"{opening}{body}\n{closing}"


def parameters_of(tree: Any) -> list[Any]:
    """The parameters in `tree`, in the order of its leaves."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_parameter) if is_parameter(node)]


def layouts_of(tree: Any) -> list[Layout]:
    return [parameter.layout for parameter in parameters_of(tree)]


def stored_in(tree: Any) -> list[Any]:
    """The same, with each regression as one."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_stored) if is_stored(node)]


def with_parameters(tree: Tree, parameters: list[Any]) -> Tree:
    """`tree` with `parameters` in place of its own."""
    remaining = iter(parameters)
    return map_parameters(lambda _: next(remaining), tree)


def map_parameters(function: Callable[[Any], Any], tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: function(node) if is_parameter(node) else node, tree, is_leaf=is_parameter
    )


def named_parameters(tree: Any) -> dict[str, Parameter]:
    """The parameters in `tree`, each under the attribute path that reads it."""
    return {
        jax.tree_util.keystr(path).lstrip("."): node
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_parameter)
        if is_parameter(node)
    }


def for_states(tree: Tree, n_states: int, prefix: str) -> Tree:
    """`tree` with a state axis of this length on every parameter."""

    def sized(path: Any, node: Any) -> Any:
        name = prefix + jax.tree_util.keystr(path)
        return node.for_states(n_states, name) if is_stored(node) else node

    return jax.tree.map_with_path(sized, tree, is_leaf=is_stored)


def expand(tree: Tree) -> Tree:
    """`tree` in the form that `vmap` can take state by state."""
    return map_parameters(lambda p: p.expand() if isinstance(p, Parameter) else p, tree)
