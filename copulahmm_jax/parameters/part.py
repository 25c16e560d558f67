"""The base of everything that holds parameters, and functions over trees of such parts."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PyTree

from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import Constraint
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.modules import DeclaredModuleField, ModuleField, StoredModule
from copulahmm_jax.parameters.parameter import AbstractField, Expanded, Parameter
from copulahmm_jax.parameters.regression import is_regression
from copulahmm_jax.parameters.ties import check_binds, check_tied_probabilities, rebuilding

Tree = TypeVar("Tree")
Natural = TypeVar("Natural")
# A parameter field: written as a number, array, `fixed`, `tied` or None; read in natural units.
Learned = Natural | Any


class ParameterField(AbstractField):
    """The descriptor of a field that is declared with `parameter`."""

    kinds = (Parameter, Expanded)

    def __init__(self, constraint: Constraint):
        self.constraint = constraint

    def converted(self, written: Any, name: str) -> Parameter:
        """Return what the field stores for the argument `written`."""
        return written if is_stored(written) else Parameter.of(written, self.constraint, name)


def parameter(constraint: Constraint) -> Any:
    """Declare a field of a part as a parameter in the range `constraint`."""
    field = ParameterField(constraint)
    return dataclasses.field(default=field, metadata={"constraint": constraint})


def is_parameter(node: object) -> bool:
    return isinstance(node, Parameter | Expanded)


def is_stored(node: object) -> bool:
    """Return whether `node` is what a `parameter` field holds: a parameter or a regression."""
    return is_parameter(node) or is_regression(node)


@functools.cache
def _declared_fields(kind: type) -> dict[str, ParameterField | DeclaredModuleField]:
    """Return the descriptor of each field that is declared with `parameter` or `module`."""
    fields = {f.name: inspect.getattr_static(kind, f.name, None) for f in dataclasses.fields(kind)}
    declared = ParameterField | DeclaredModuleField
    return {name: field for name, field in fields.items() if isinstance(field, declared)}


class Part(eqx.Module):
    """Stores each `parameter` field as a `Parameter`, and reads it back in natural units."""

    # Python's own lookup. That of equinox builds a module for each method, which doubles `prepare`.
    __getattribute__ = object.__getattribute__

    def __check_init__(self) -> None:
        # A `converter` would be given the attribute, which has lost its fixed entries and ties.
        stored = vars(self)
        for name, field in _declared_fields(type(self)).items():
            stored[name] = field.converted(stored.get(name), self.label(name))
        self._attach_module_fields()

    def _attach_module_fields(self) -> None:
        """Give a descriptor to each field that holds `module(value)` and was not declared so."""
        for name in (name for name, stored in vars(self).items() if type(stored) is StoredModule):
            if not isinstance(inspect.getattr_static(type(self), name, None), ModuleField):
                ModuleField().attach(type(self), name)

    def stored(self, name: str) -> Parameter:
        """Return the parameter behind the attribute `name`."""
        return vars(self)[name]

    def coordinates(self, name: str) -> Float[Array, "..."]:
        """Return the attribute `name` on its unconstrained scale, as it is stored."""
        return vars(self)[name].coordinates

    def is_free(self, name: str) -> Bool[np.ndarray, "..."]:
        """Return which entries of the attribute `name` fitting may move."""
        return vars(self)[name].layout.is_free

    def own_parameters(self) -> dict[str, Parameter]:
        """Return the parameters in its own fields, without those of the parts inside it."""
        return {name: value for name, value in vars(self).items() if is_stored(value)}

    def label(self, name: str) -> str:
        """Return what messages call the attribute `name`."""
        return f"{type(self).__name__}'s {name}"

    def replace(self, **fields: object) -> Self:
        """Return a copy with other stored fields, without any check."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy

    def sized(self, **events: tuple[int, ...]) -> Self:
        """Return a copy whose named parameters have these shapes in each state."""
        return self.replace(
            **{name: self.stored(name).sized(to, self.label(name)) for name, to in events.items()}
        )

    def started(self, **values: Float[Array, "..."]) -> Self:
        """Return a copy in which the named parameters, if left out, take these values."""
        return self.replace(**{name: self.stored(name).started(v) for name, v in values.items()})

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._attach_module_fields()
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
        """Return the constructor call as text. `texts` stand for arguments; None hides one."""
        leaves = jax.tree.leaves([p for p in parameters_of(self) if isinstance(p, Parameter)])
        if stacked := next((np.shape(leaf)[:-1] for leaf in leaves), ()):
            return f"<{type(self).__name__}, in a stack of shape {stacked}>"
        shown = []
        for name, argument in inspect.signature(type(self)).parameters.items():
            if isinstance(stored := vars(self).get(name), StoredModule):
                shown.append(f"{name}={stored!r}")
                continue
            value = getattr(self, name, None)
            if name in texts:
                shown += [] if texts[name] is None else [f"{name}={texts[name]}"]
            elif argument.kind is argument.VAR_POSITIONAL:
                shown += map(repr, value or ())
            elif value is not None and not (isinstance(value, tuple) and not value):
                shown.append(f"{name}={_show(value, len(name) + 1)}")
        return _bracket(f"{type(self).__name__}(", shown, ")")


def construct(kind: type[Tree], values: Mapping[str, Any]) -> Tree:
    """Return a new part of this class, from those of its arguments that are in `values`.

    A class whose arguments are not its fields says how they follow in `arguments_from`.
    """
    positional, named = (), {}
    values = getattr(kind, "arguments_from", dict)(values)
    for name, argument in inspect.signature(kind).parameters.items():
        if argument.kind is argument.VAR_POSITIONAL:
            positional = values[name]
        elif name in values:
            named[name] = values[name]
    with rebuilding():
        return kind(*positional, **named)


def _show(value: object, indent: int) -> str:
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


def check_is_tree(model: object) -> None:
    """Raise unless `model` could hold parameters, as a model, a part or a list of them does."""
    if jax.tree_util.all_leaves([model]):
        raise ModelError(
            f"Expected a model or a part, but got a {type(model).__name__}. A Fit's is `.model`."
        )


def parameters_of(tree: PyTree) -> list[Any]:
    """Return the parameters in `tree`, in the order of its leaves."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_parameter) if is_parameter(node)]


def layouts_of(tree: PyTree) -> list[Layout]:
    """Return the layouts of the parameters in `tree`, in the order of its leaves."""
    return [parameter.layout for parameter in parameters_of(tree)]


def stored_in(tree: PyTree) -> list[Any]:
    """Return the parameters in `tree`, with each regression as one."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_stored) if is_stored(node)]


def with_parameters(tree: Tree, parameters: list[Any]) -> Tree:
    """Return `tree` with `parameters` in place of its own."""
    remaining = iter(parameters)
    return map_parameters(lambda _: next(remaining), tree)


def map_parameters(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Return `tree` with `function` applied to each parameter."""
    return jax.tree.map(
        lambda node: function(node) if is_parameter(node) else node, tree, is_leaf=is_parameter
    )


def named_parameters(tree: PyTree) -> dict[str, Parameter]:
    """Return the parameters in `tree`, each under the attribute path that reads it."""
    return {
        jax.tree_util.keystr(path).lstrip("."): node
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_parameter)
        if is_parameter(node)
    }


def written_layouts(tree: PyTree) -> dict[str, Layout]:
    """Return the layouts in `tree`, under the names of a user's arguments. It needs no values."""
    return {written_name(name): p.layout for name, p in named_parameters(tree).items()}


def written_name(path: str) -> str:
    """Return the path of a stored parameter as the attributes by which a user reads it."""
    path = path.replace(".intercept", ".baseline").replace(".slopes[", ".coefficients[")
    return path.replace(".random.", ".random_").removesuffix("['']")


def check_ties(model: PyTree, was: PyTree = None) -> None:
    """Raise if some tie of a model or a part cannot hold, or binds nothing where there are states.

    Layouts that the model had before a change, in `was`, are let be.
    """
    old = written_layouts(was)
    for name, layout in written_layouts(model).items():
        if layout.is_tied and layout != old.get(name):
            check_tied_probabilities(layout, name)
            # A shared random effect is one for all moves that have it, which may be just one.
            is_effect = layout.tie_numbers is None and ".random_" in name
            may_be_idle = is_effect or name.startswith("endpoints")
            if (getattr(model, "n_states", None) or 1) > 1 and not may_be_idle:
                check_binds(layout, name)


def for_states(tree: Tree, n_states: int, prefix: str) -> Tree:
    """Return `tree` with a state axis of this length on every parameter.

    A part that relates its states to each other, as `Ordinal` does, says how in `across_states`.
    """

    def sized(path: jax.tree_util.KeyPath, node: Any) -> Any:
        name = prefix + jax.tree_util.keystr(path)
        return node.for_states(n_states, name) if is_stored(node) else node

    def has_rule(node: object) -> bool:
        return hasattr(type(node), "across_states")

    tree = jax.tree.map_with_path(sized, tree, is_leaf=is_stored)
    return jax.tree.map(lambda n: n.across_states() if has_rule(n) else n, tree, is_leaf=has_rule)


def expand(tree: Tree) -> Tree:
    """Return `tree` in the form that `vmap` can take state by state."""
    return map_parameters(lambda p: p.expand() if isinstance(p, Parameter) else p, tree)


def map_states(
    function: Callable[..., PyTree],
    expanded: PyTree,
    *arguments: PyTree,
    states: Int[Array, " rows"] | None = None,
) -> PyTree:
    """Return `vmap(function)(expanded, *arguments)`, but with one copy of any module's weights.

    With `states`, row i is `function` of the part in state `states[i]`. The states' copies of the
    weights must be equal, and their whole gradient goes to the first.
    """

    def take(parameter: Expanded) -> Expanded:
        index = 0 if parameter.layout.holds_weights else states
        return parameter if index is None else jax.tree.map(lambda leaf: leaf[index], parameter)

    layouts = layouts_of(expanded)
    # A part with only weights would leave `vmap` nothing to tell the number of states by.
    counter = np.arange(layouts[0].shape[0]) if states is None else states
    axes = with_parameters(expanded, [None if p.holds_weights else 0 for p in layouts])
    mapped = jax.vmap(lambda part, rest, _: function(part, *rest), (axes, 0, 0))
    return mapped(map_parameters(take, expanded), arguments, counter)


def reported(tree: PyTree) -> dict[str, tuple[Array, Layout]]:
    """Return each parameter's value and layout, under the attribute path that reads it.

    One that depends on covariates gives its baseline and coefficients, in the user's units.
    The weights of modules are left out.
    """
    values = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_stored):
        name = jax.tree_util.keystr(path).lstrip(".")
        if is_regression(node):
            values |= {f"{name}.{field}": pair for field, pair in node.reported().items()}
        elif is_stored(node) and not node.layout.holds_weights:
            values[name] = node.value, node.layout
    return values
