"""Derivatives of any order, in any mode, for elementwise functions that loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike


def floats(*arguments: ArrayLike) -> list[Array]:
    """Arrays of one floating type. They keep their shapes, so work on a small one stays small."""
    dtype = jnp.result_type(*arguments, float)
    return [jnp.asarray(argument, dtype) for argument in arguments]


def differentiated_forwards(function: Callable[..., Any]) -> Callable[..., Any]:
    """Find the partial derivatives of an elementwise `function` in forward mode.

    They are found once for all tangents, and only in the arguments that move, so reverse mode
    never meets the loop.
    """

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_partials(*arguments: Any) -> tuple[Any, Any]:
            def of_moving(*own: Any) -> Any:
                replaced = dict(zip(moving, own, strict=True))
                return function(*(replaced.get(i, each) for i, each in enumerate(arguments)))

            def push(direction: Any) -> tuple[Any, Any]:
                at = [arguments[i] for i in moving]
                steps = [jnp.full_like(each, direction[k]) for k, each in enumerate(at)]
                return jax.jvp(of_moving, at, steps)

            return jax.vmap(push, out_axes=(None, 0))(np.eye(len(moving)))

        # Without the barrier XLA's CPU back end recomputes the partials for every tangent.
        values, partials = jax.lax.optimization_barrier(
            differentiated_forwards(with_partials)(*primals)
        )

        def combine(partial: Any) -> Any:
            first, *rest = (partial[k] * tangents[i] for k, i in enumerate(moving))
            return sum(rest, first)

        return values, jax.tree.map(combine, partials)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
