"""One description of a parameter, for counting, starting, fitting, reordering and saving."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import AnyArray, Constraint, UnitLower, namespace
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.specs import AbstractDependence, as_spec


class Expanded(eqx.Module):
    """A parameter with every entry spelled out, so that `vmap` can take it state by state."""

    coordinates: Float[Array, "*shape"]
    value: Float[Array, "*shape"]
    layout: Layout = eqx.field(static=True)

    @staticmethod
    def of(coordinates: Float[Array, "*shape"], layout: Layout) -> "Expanded":
        value, is_held = layout.constraint.value(coordinates), ~np.isnan(layout.held)
        if is_held.any():
            value = jnp.where(is_held, np.nan_to_num(layout.held), value)
        return Expanded(coordinates, value, layout)


class Parameter(eqx.Module):
    """Its one leaf is the vector of free, unconstrained coordinates: None until it has a value."""

    free: Float[Array, " free"] | None
    layout: Layout = eqx.field(static=True)

    if not TYPE_CHECKING:
        # Every compiled call flattens each parameter, and equinox's own lookup is in Python.
        __getattribute__ = object.__getattribute__

    @staticmethod
    def of(given: Any, constraint: Constraint, name: str) -> "Parameter":
        """Check what the user wrote for the parameter called `name`."""
        if isinstance(given, AbstractDependence):
            return given.stored(constraint, name)
        spec = as_spec(given)
        if spec.value is None:
            return Parameter(None, Layout.of(constraint, np.array(np.nan), spec.ties))
        value = constraint.shaped(as_array(spec.value, name))
        if isinstance(value, np.ndarray):
            try:
                value = constraint.checked(value)
            except ValueError as error:
                raise ModelError(f"{name} {error}, but is {value.tolist()}.") from None
            value, mask = with_mask(value, spec.hold, constraint, name)
            held = np.where(mask | constraint.structural(value), value, np.nan)
        elif spec.hold is False:
            held = np.full(value.shape, np.nan)
        else:
            raise ModelError(f"{name} is traced, so it cannot be fixed. Give a concrete value.")
        if spec.ties and value.ndim == constraint.event_ndim:
            value, held = value[None], held[None]  # Ties run along the state axis.
        with np.errstate(divide="ignore"):
            coordinates = constraint.coordinates(value)
        return _checked_ties(coordinates, Layout.of(constraint, held, spec.ties), name)

    @property
    def coordinates(self) -> Float[Array, "*shape"]:
        """Every entry on the unconstrained scale."""
        return self.layout.constraint.complete(self._scatter(self.free), self.layout.held)

    @property
    def value(self) -> Float[Array, "*shape"] | None:
        """Every entry in natural units, after any axes of a stack. Held ones are as given."""
        return None if self.free is None else _value(self)

    def expand(self) -> Expanded:
        return Expanded.of(self.coordinates, self.layout)

    def with_coordinates(self, coordinates: AnyArray) -> "Parameter":
        """Take the live entries of `coordinates`, which must agree where they are tied."""
        return _packed(coordinates, self.layout)

    def with_value(
        self, value: Float[Array, "*shape"], where: Bool[Array, "*#shape"]
    ) -> "Parameter":
        """Move the live entries under `where` to `value`."""
        coordinates = self.layout.constraint.coordinates(value)
        return self.with_coordinates(jnp.where(where, coordinates, self.coordinates))

    def pool(self, terms: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
        """For each live entry, the sum of `terms` over the entries tied to it; 0 elsewhere."""
        terms = jnp.where(self.layout.live, terms, 0)
        if not self.layout.ties:
            return terms
        return jnp.where(self.layout.live, terms.sum(self.layout.ties, keepdims=True), 0)

    def started(self, value: Float[Array, "*#shape"]) -> "Parameter":
        """This parameter if it has a value; else `value`, averaged over ties."""
        if self.free is not None:
            return self
        value = jnp.broadcast_to(value, self.layout.shape)
        total = self.pool(self.layout.constraint.coordinates(value))
        return self.with_coordinates(total / jnp.maximum(self.pool(jnp.ones(())), 1))

    def forgotten(self) -> "Parameter":
        """Its structure and held values, and no other."""
        return Parameter(None if self.layout.n_free else _leaf(np.zeros(0)), self.layout)

    def at_origin(self) -> "Parameter":
        """This parameter if it has a value; else with coordinates of 0."""
        is_blank = self.free is None
        return Parameter(_leaf(np.zeros(self.layout.n_free)), self.layout) if is_blank else self

    def broadcast(self, shape: tuple[int, ...], name: str) -> "Parameter":
        """The parameter at the shape that it has in a model."""
        own, event = self.layout.shape, self.layout.constraint.event_ndim
        fits = len(own) <= len(shape) and all(
            size == wanted or (size == 1 and place >= event)
            for place, (size, wanted) in enumerate(zip(own[::-1], shape[::-1], strict=False))
        )
        if not fits:
            raise ModelError(
                f"{name} has shape {own}, but this model needs {shape}. Values that differ by "
                "state have the state as their first axis."
            )
        return self.rearranged(lambda array: namespace(array).broadcast_to(array, shape), name)

    def sized(self, event: tuple[int, ...], name: str) -> "Parameter":
        """The parameter with this shape in each state, and the state axis it has so far."""
        states = self.layout.shape[: -len(event)] or ((1,) if self.layout.ties else ())
        return self.broadcast((*states[-1:], *event), name)

    def for_states(self, n_states: int, name: str) -> "Parameter":
        shape, event = self.layout.shape, self.layout.constraint.event_ndim
        return self.broadcast((n_states, *shape[len(shape) - event :]), name)

    @property
    def n_states(self) -> int | None:
        """The number of states that the given value implies, if any."""
        shape, event = self.layout.shape, self.layout.constraint.event_ndim
        return shape[0] if len(shape) > event and not (self.layout.ties and shape[0] == 1) else None

    def rearranged(self, move: Callable[[AnyArray], AnyArray], name: str) -> "Parameter":
        """Apply `move`, which only copies or reorders entries, to the values and their masks."""
        return self.restructured(move(self.layout.held), self.layout.ties, name, move)

    def restructured(
        self,
        held: Float[np.ndarray, "*shape"],
        ties: tuple[int, ...],
        name: str,
        move: Callable[[AnyArray], AnyArray] = lambda array: array,
    ) -> "Parameter":
        """The same live values under other `held` values and `ties`."""
        layout = Layout.of(self.layout.constraint, held, ties)
        if self.free is None:
            return Parameter(None, layout).forgotten()
        free = self.free if isinstance(self.free, Tracer) else np.asarray(self.free)
        return _checked_ties(move(self._scatter(free)), layout, name)

    def _scatter(self, free: AnyArray) -> AnyArray:
        """The free coordinates in their places, and zeros elsewhere."""
        if free is None:
            raise ModelError("A parameter has no value yet. Call fit() or initialize() first.")
        if free.ndim > 1:
            raise ModelError(
                f"This is a stack of {len(free)} models. Map over it with jax.vmap, or take one "
                "out with jax.tree.map(lambda leaf: leaf[0], stack)."
            )
        xp, slots = namespace(free), self.layout.slots
        if slots.size == free.size:
            return free.reshape(slots.shape)
        return xp.asarray(xp.pad(free, (1, 0))[slots + 1])


@compiled
def _value(parameter: Parameter) -> Float[Array, "*shape"]:
    is_stack = np.ndim(parameter.free) > 1  # pyright: ignore[reportArgumentType]
    return jax.vmap(_value)(parameter) if is_stack else parameter.expand().value


def as_array(value: Any, name: str) -> AnyArray:
    """A finite NumPy array, or a JAX one if anything in `value` is traced."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value, float)
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        raise ModelError(f"{name} must be a number or an array, but is {value!r}.") from None
    if not np.isfinite(array).all() or not array.size:
        raise ModelError(f"{name} must hold finite numbers, but is {array.tolist()}.")
    return array


def with_mask(
    value: np.ndarray, hold: Any, constraint: Constraint, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """`value` and the mask of `fixed`, at one shape."""
    mask, is_matrix = np.asarray(hold, bool), isinstance(constraint, UnitLower)
    if is_matrix and mask.ndim < 2:
        mask = mask[..., None, None]
    try:
        value, mask = np.broadcast_arrays(value, mask)
    except ValueError:
        raise ModelError(
            f"The mask of fixed() has shape {np.shape(hold)}, but {name} has {value.shape}."
        ) from None
    if is_matrix and (mask.any((-2, -1)) != mask.all((-2, -1))).any():
        raise ModelError(f"{name} can only be fixed by whole states. Give one flag a state.")
    return value, mask


def _leaf(free: AnyArray) -> Float[Array, " free"]:
    if not isinstance(free, np.ndarray):
        return free
    with jax.ensure_compile_time_eval():
        return jax.device_put(free.astype(jnp.result_type(float)))


def against_references(coordinates: AnyArray, layout: Layout) -> AnyArray:
    if not layout.references.any():
        return coordinates
    xp = namespace(coordinates)
    return coordinates - xp.where(layout.references, coordinates, 0).sum(-1, keepdims=True)


def _packed(coordinates: AnyArray, layout: Layout) -> Parameter:
    flat = against_references(coordinates, layout).reshape(-1)
    return Parameter(_leaf(flat if layout.n_free == flat.size else flat[layout.sources]), layout)


def _checked_ties(coordinates: AnyArray, layout: Layout, name: str) -> Parameter:
    packed = _packed(coordinates, layout)
    if layout.ties and not isinstance(coordinates, jax.Array):
        kept = packed._scatter(np.asarray(packed.free))[layout.live]
        given = np.asarray(against_references(coordinates, layout))[layout.live]
        if not np.allclose(kept, given, rtol=1e-6, atol=1e-6):
            raise ModelError(f"{name} is tied, so it takes the same value in every tied place.")
    return packed
