"""A part's coordinates as one vector a state, and Newton systems on them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from copulahmm_jax.numerics.sweep import sweep
from copulahmm_jax.parameters.parameter import Expanded
from copulahmm_jax.parameters.part import Tree, parameters_of, with_parameters


def stack(part: Any, arrays: Sequence[Any] | None = None) -> Float[Array, "states p"]:
    """The active entries of one array for each parameter (by default, its coordinates)."""
    parameters = parameters_of(part)
    arrays = [p.coordinates for p in parameters] if arrays is None else arrays
    columns = []
    for parameter, array in zip(parameters, arrays, strict=True):
        flat, active = array.reshape(len(array), -1), parameter.layout.active
        columns.append(flat if len(active) == flat.shape[1] else flat[:, active])
    is_static = all(isinstance(column, np.ndarray) for column in columns)
    return (np if is_static else jnp).concatenate(columns, 1)  # pyright: ignore[reportReturnType]


def unstack(
    part: Any, vectors: Float[Array, "states p"], bases: Sequence[Any]
) -> list[Float[Array, "states ..."]]:
    """The inverse of `stack`; entries that are not active come from `bases`."""
    arrays, start = [], 0
    for parameter, base in zip(parameters_of(part), bases, strict=True):
        active, flat = parameter.layout.active, base.reshape(len(base), -1)
        own = vectors[:, start : start + len(active)]
        if len(active) < flat.shape[1]:
            place = np.full(flat.shape[1], -1)
            place[active] = np.arange(len(active))
            own = jnp.where(place >= 0, own[:, np.maximum(place, 0)], flat) if len(active) else flat
        arrays.append(own.reshape(base.shape))
        start += len(active)
    return arrays


def moved(part: Tree, step: Float[Array, "states p"]) -> Tree:
    """`part` with `step` added to its active coordinates. It stays packed or expanded."""
    parameters = parameters_of(part)
    coordinates = [p.coordinates for p in parameters]
    steps = unstack(part, step, [np.zeros(c.shape) for c in coordinates])
    return with_parameters(
        part,
        [
            Expanded.of(c + s, p.layout) if isinstance(p, Expanded) else p.with_coordinates(c + s)
            for p, c, s in zip(parameters, coordinates, steps, strict=True)
        ],
    )


def along_coordinates(function: Callable[[Array], Any], at: Float[Array, "states p"]) -> Any:
    """`function(at)`, and its p derivatives on a new first axis.

    Each direction moves one coordinate of every state at once, since the states do not interact.
    """
    basis = np.broadcast_to(np.eye(at.shape[1])[:, None], (at.shape[1], *at.shape))
    push = jax.vmap(lambda direction: jax.jvp(function, (at,), (direction,)), out_axes=(None, 0))
    return push(jnp.asarray(basis, at.dtype))


def dimensionless(part: Any) -> Bool[np.ndarray, "states p"]:
    """Which of the stacked coordinates do not depend on the data's units."""
    layouts = [p.layout for p in parameters_of(part)]
    flags = [np.full(layout.shape, layout.constraint.dimensionless) for layout in layouts]
    return np.asarray(stack(part, flags))


def no_damping(part: Any) -> list[Any]:
    return [np.zeros(p.layout.shape) for p in parameters_of(part)]


def newton_solver(
    part: Any, information: Float[Array, "states p p"], damping: float = 1.0
) -> Callable[[Float[Array, "states p"]], Float[Array, "states p"]]:
    """The map from a gradient to its Newton step, which moves no held entry and keeps all ties.

    `damping` is added to the information of the dimensionless coordinates. It bounds the step
    where the data say next to nothing.
    """
    numbered, count = [], 0
    for parameter in parameters_of(part):
        groups = parameter.layout.groups
        numbered.append(np.where(groups >= 0, groups + count, -1))
        count += groups.max() + 1
    groups = np.asarray(stack(part, numbered))
    live = groups >= 0
    if not count:
        return jnp.zeros_like
    diagonal = jnp.diagonal(information, axis1=1, axis2=2)
    ridge = damping * dimensionless(part) + jnp.finfo(float).eps ** 0.75 * diagonal
    information = information + ridge[..., None] * np.eye(groups.shape[1])

    if live.sum() == count:  # No ties, so the states do not interact.
        inverse = -sweep(information, live)[0] * (live[:, :, None] & live[:, None])
        return lambda gradient: (inverse * jnp.where(live, gradient, 0)[:, None]).sum(-1)

    place = np.where(live, groups, count)
    joined = (
        jnp.zeros((count + 1, count + 1)).at[place[:, :, None], place[:, None]].add(information)
    )
    inverse = jnp.pad(-sweep(joined[:-1, :-1], np.ones(count, bool))[0], (0, 1))
    return lambda gradient: (inverse @ jnp.zeros(count + 1).at[place].add(gradient * live))[place]
