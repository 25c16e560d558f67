"""Helpers for the derivative rules of elementwise functions."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from copulahmm_jax.numerics.elementary import Values, same_rank

Result = TypeVar("Result")


def chain_rule(
    value: Values, partials: Sequence[Values], tangents: Sequence[Values]
) -> tuple[Values, Values]:
    """Return what a `custom_jvp` rule returns: `value`, and Σ partial derivative * tangent."""
    # Without the barrier XLA's CPU back end recomputes the partials for every tangent.
    value, partials = jax.lax.optimization_barrier((value, partials))
    return value, _dot(partials, tangents)


def _dot(partials: Sequence[Values], tangents: Sequence[Values]) -> Values:
    pairs = zip(partials, tangents, strict=True)
    first, *rest = (jnp.multiply(*same_rank(*pair)) for pair in pairs)
    return sum(rest, first)


def differentiated_forwards(function: Callable[..., Result]) -> Callable[..., Result]:
    """Return an elementwise `function`, with derivatives of any order found in forward mode.

    Its partial derivatives are computed once for all tangents, and only in the arguments that have
    one. So reverse mode works even if the function holds a `while_loop`.
    """

    def rule(
        primals: Sequence[Array], tangents: Sequence[Array | SymbolicZero]
    ) -> tuple[Result, Result]:
        active = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def with_partials(*arguments: Array) -> tuple[Result, Result]:
            def of_active(*values: Array) -> Result:
                replaced = dict(zip(active, values, strict=True))
                return function(*(replaced.get(i, x) for i, x in enumerate(arguments)))

            def along(direction: Array | np.ndarray) -> tuple[Result, Result]:
                point = [arguments[i] for i in active]
                steps = [jnp.full_like(x, direction[k]) for k, x in enumerate(point)]
                return jax.jvp(of_active, point, steps)

            return jax.vmap(along, out_axes=(None, 0))(np.eye(len(active)))

        # The barrier is there for the reason in `chain_rule`.
        values, partials = jax.lax.optimization_barrier(
            differentiated_forwards(with_partials)(*primals)
        )

        def combine(stacked: Array) -> Array:
            return _dot([stacked[k] for k in range(len(active))], list(active.values()))

        return values, jax.tree.map(combine, partials)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
