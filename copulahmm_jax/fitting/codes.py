"""The columns of a model that a new file must give as text."""

from collections.abc import Hashable, Iterable, Iterator

import jax
from jaxtyping import PyTree

from copulahmm_jax.data.levels import are_codes
from copulahmm_jax.emissions import Gated, Joint
from copulahmm_jax.margins.levels import AbstractOverLevels
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import regressions_of

Levels = tuple[str, Iterable[Hashable]]


def coded_columns(model: HMM) -> set[str]:
    """Return the columns whose levels cannot be told apart as numbers, such as 250.1 and 250.10."""
    of_formulas = [pair for part in regressions_of(model) for pair in part.design.column_levels()]
    return {
        column for column, levels in (*measured_levels(model), *of_formulas) if are_codes(levels)
    }


def measured_levels(tree: PyTree) -> Iterator[Levels]:
    """Yield each gate and each categorical column, with its levels."""
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, Gated | Joint)):
        if isinstance(node, Gated):
            yield node.column, node.branches
            yield from measured_levels(node.branches)
        elif isinstance(node, Joint):
            for column, margin in node.margins.items():
                for inner in jax.tree.leaves(
                    margin, lambda part: isinstance(part, AbstractOverLevels)
                ):
                    if isinstance(inner, AbstractOverLevels):
                        yield column, inner.levels or ()
