"""Parameters as a reader wants them: by attribute, in natural units."""

from typing import Any

import jax
from jaxtyping import Array

from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.part import is_stored
from copulahmm_jax.parameters.regression import is_regression


def reported(tree: Any) -> dict[str, tuple[Array, Layout]]:
    """Each parameter's value and layout, under the attribute path that reads it.

    One that depends on covariates gives its baseline and coefficients, in the user's units.
    """
    found = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_stored):
        name = jax.tree_util.keystr(path).lstrip(".")
        if is_regression(node):
            found |= {f"{name}.{part}": each for part, each in node.reported().items()}
        elif is_stored(node):
            found[name] = node.value, node.layout
    return found
