"""The values of parameters for tables: by attribute, in natural units."""

import jax
from jaxtyping import Array, PyTree

from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.part import is_stored
from copulahmm_jax.parameters.regression import is_regression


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
