"""Dependence on covariates through an equinox module."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import Constraint, RealVector
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import parameters_of
from copulahmm_jax.parameters.regression import AbstractRegression, Terms, regressions_of, structure
from copulahmm_jax.parameters.specs import AbstractDependence, Spec, as_spec
from copulahmm_jax.parameters.treedef import TreeDef
from copulahmm_jax.parameters.vectors import stack

# A step of a fit solves a system in all the weights.
MAX_WEIGHTS = 2000
DECAY = 0.1


class Weights(RealVector):
    """A module's weights, which all states share."""

    dimensionless = True


class Outputs(Constraint):
    """Held numbers of a module's outputs."""

    def value(self, coordinates: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return coordinates

    def coordinates(self, value: Any) -> Any:
        return value


@dataclass(frozen=True)
class Skeleton:
    """A module without its weights: its leaves are their shapes, or whatever else it holds."""

    tree: TreeDef
    shapes: tuple[tuple[int, ...] | None, ...]
    others: tuple[Any, ...]
    n_outputs: int

    def filled(self, weights: Float[Array, " weights"]) -> Any:
        sizes = [math.prod(shape) for shape in self.shapes if shape is not None]
        pieces, others = iter(jnp.split(weights, np.cumsum(sizes)[:-1])), iter(self.others)
        leaves = [next(others) if s is None else next(pieces).reshape(s) for s in self.shapes]
        return self.tree.definition.unflatten(leaves)

    def __getstate__(self) -> dict[str, Any]:
        # pickle cannot find a jitted activation, such as jax.nn.relu, by its name.
        return vars(self) | {"others": cloudpickle.dumps(self.others)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, others=cloudpickle.loads(state["others"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A copied activation would differ from its original, and compile again.


class Network(AbstractRegression):
    """What `network` reads back as: `module`, `columns`, `baseline` and `decay`."""

    weights: Parameter
    # For each entry, the output that shifts it, or -1. As a parameter it moves with the states.
    outputs: Parameter
    skeleton: Skeleton = eqx.field(static=True)
    decay: float = eqx.field(static=True)

    @property
    def module(self) -> Any:
        """It takes the columns less `design.centres`, over `design.scales`."""
        return self.skeleton.filled(self.weights.coordinates[0])

    @property
    def columns(self) -> tuple[str, ...]:
        return self.design.columns

    @property
    def baseline(self) -> Float[Array, "*shape"] | None:
        """The parameter, in natural units, where the module's output is 0."""
        return self.intercept.value

    def shift(self, terms: Terms) -> Float[Array, "*shape"]:
        places, size = self.outputs.layout.held.astype(int), self.skeleton.n_outputs
        if places.max() != size - 1:
            raise ModelError(
                f"The network has {size} outputs, but its parameter has shape {places.shape}. Give "
                f"it 1, {places.size} (each entry) or {structure(self.layout).n_free} (each free "
                "one)."
            )
        return jnp.append(jnp.ravel(self.module(self.standardised(terms))), 0)[places]

    def around(self, intercept: Parameter) -> Self:
        if intercept.layout == self.layout and self.outputs.layout.shape == self.layout.shape:
            return self.replace(intercept=intercept)
        zeros, size = structure(intercept.layout), self.skeleton.n_outputs
        entries = np.arange(zeros.live.size).reshape(zeros.shape)
        # The rows of endpoints may be left out.
        covers_rows = size % math.prod(zeros.shape[1:]) == 0 and size > entries[zeros.live].max(
            initial=0
        )
        if covers_rows and size <= entries.size and size != zeros.n_free:
            places = np.where(entries < size, entries, -1)
        else:
            places = zeros.slots if size == zeros.n_free else np.minimum(zeros.slots, 0)
        outputs = Parameter(self.outputs.free, Layout.of(Outputs(), np.asarray(places, float)))
        held = np.full((*(zeros.shape[:1] or (1,)), self.weights.layout.n_free), np.nan)
        weights = Parameter(self.weights.free, Layout.of(Weights(), held, (0,)))
        return self.replace(intercept=intercept, weights=weights, outputs=outputs)

    def learn(self, panel: Panel, rows: np.ndarray) -> Design:
        return self.design.learn(panel, rows)

    def with_design(self, design: Design) -> Self:
        return self if self.design.is_learned else self.replace(design=design)

    def without_effect(self) -> Self:
        return self.replace(weights=self.weights.started(jnp.zeros(())))

    def terms_at(self, values: dict[str, Any]) -> np.ndarray:
        return self.design.at(values)

    def baseline_parameter(self) -> Parameter:
        return self.intercept

    def reported(self) -> dict[str, tuple[Any, Layout]]:
        return {"baseline": (self.baseline, self.layout)}

    def __repr__(self) -> str:
        return f"network({self.weights.layout.n_free} weights, {list(self.columns)})"


@dataclass(frozen=True)
class _Written(AbstractDependence):
    design: Design
    baseline: Any
    skeleton: Skeleton
    weights: Parameter
    decay: float

    def map(self, change: Callable[[Any], Spec]) -> Self:
        return replace(self, baseline=change(self.baseline))

    def stored(self, constraint: Constraint, name: str) -> Network:
        intercept = Parameter.of(self.baseline, constraint, name)
        unplaced = Parameter(self.weights.free[:0], Layout.of(Outputs(), np.zeros(0)))  # pyright: ignore[reportOptionalSubscript]
        blank = Network(intercept, self.design, self.weights, unplaced, self.skeleton, self.decay)
        return blank.around(intercept)


def _networks(tree: Any) -> list[Network]:
    return [each for each in regressions_of(tree) if isinstance(each, Network)]


def weight_penalty(tree: Any) -> Scalar | float:
    """What the networks in `tree` add to a fit's objective; at most 0."""
    # The mean is over the states, which each hold a copy.
    squares = (each.decay * (each.weights.coordinates**2).mean(0).sum() for each in _networks(tree))
    return -sum(squares) / 2


def weight_curvature(part: Any) -> Float[np.ndarray, "states p"]:
    """Minus its second derivative in each of a part's stacked coordinates."""
    decays = {id(each.weights): each.decay for each in _networks(part)}
    shapes = [(p.layout.shape, decays.get(id(p), 0)) for p in parameters_of(part)]
    return np.asarray(stack(part, [np.full(shape, decay / shape[0]) for shape, decay in shapes]))


def checked_decay(decay: Any) -> float:
    if not (isinstance(decay, int | float | np.number) and 0 <= decay < np.inf):
        raise ModelError(f"A network's decay must be a number from 0, but is {decay!r:.40}.")
    return float(decay)


def network(module: Any, columns: Sequence[str], baseline: Any = None, decay: float = DECAY) -> Any:
    """Add the output of an equinox `module` to a parameter, on its unconstrained scale.

    The module maps one row's standardised `columns` to one output for each of the parameter's
    entries, one for each free entry, or one for all. Its weights are estimated with the rest.
    `baseline` is the parameter, in natural units, where the output is 0.

    The likelihood alone seldom has a maximum at finite weights, so a fit takes `decay` / 2 times
    their sum of squares off it. A larger `decay` gives a smoother effect.
    """
    columns = (columns,) if isinstance(columns, str) else tuple(columns)
    leaves, tree = jax.tree.flatten(module)
    arrays = [leaf for leaf in leaves if eqx.is_inexact_array(leaf)]
    size = sum(array.size for array in arrays)
    if not callable(module) or not 0 < size <= MAX_WEIGHTS:
        raise ModelError(
            f"network() takes a callable module with 1 to {MAX_WEIGHTS:,} weights, not a "
            f"{type(module).__name__} with {size:,}."
        )
    if any(eqx.is_array(leaf) and not eqx.is_inexact_array(leaf) for leaf in leaves):
        raise ModelError("network() takes a module whose arrays are all weights, of float type.")
    try:
        output = jax.eval_shape(
            lambda x: jnp.ravel(jnp.asarray(module(x))), jnp.zeros(len(columns))
        )
    except (TypeError, ValueError) as error:
        raise ModelError(f"The module cannot take the {len(columns)} columns: {error}") from None
    skeleton = Skeleton(
        TreeDef(tree),
        tuple(leaf.shape if eqx.is_array(leaf) else None for leaf in leaves),
        tuple(leaf for leaf in leaves if not eqx.is_array(leaf)),
        output.size,
    )
    free = jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])
    weights = Parameter(free, Layout.of(Weights(), np.full((1, size), np.nan), (0,)))
    return _Written(
        Design.of_columns(columns), as_spec(baseline), skeleton, weights, checked_decay(decay)
    )
