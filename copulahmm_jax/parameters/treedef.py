"""The structure of a pytree, in a form that can be pickled and copied."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
from jaxtyping import PyTree


class TreeDef(NamedTuple):
    """Store this in place of a `PyTreeDef` of equinox modules.

    Such a `PyTreeDef` holds a sentinel that equinox compares by identity, so a copy of it equals
    nothing and cannot be unflattened. This one is pickled as a tree of placeholders.
    """

    definition: jax.tree_util.PyTreeDef  # pyright: ignore[reportInvalidTypeForm]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        return cls(jax.tree.structure(tree))

    def __reduce__(self) -> tuple[Callable[[PyTree], "TreeDef"], tuple[PyTree]]:
        return TreeDef.of, (self.definition.unflatten([0] * self.definition.num_leaves),)
