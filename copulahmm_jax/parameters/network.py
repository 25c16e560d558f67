"""Dependence on covariates through an equinox module."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Scalar

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import Constraint, Real
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.modules import Skeleton, StoredModule, split_module
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import parameters_of
from copulahmm_jax.parameters.regression import AbstractRegression, Terms, regressions_of, structure
from copulahmm_jax.parameters.specs import AbstractDependence, Spec, as_spec
from copulahmm_jax.parameters.vectors import stack

DECAY = 0.1


class Outputs(Real):
    """The range under which a model file lists the output that shifts each entry."""


class Network(AbstractRegression):
    """What `network` reads back as: `module`, `columns`, `baseline` and `decay`.

    The intercept's layout says which output shifts each entry, so that this moves with the states.
    """

    weights: Parameter
    skeleton: Skeleton = eqx.field(static=True)
    n_outputs: int = eqx.field(static=True)
    decay: float = eqx.field(static=True)

    @property
    def module(self) -> PyTree:
        """The module, whose input is the columns less `design.centres`, over `design.scales`."""
        return StoredModule(self.weights, self.skeleton).value

    @property
    def columns(self) -> tuple[str, ...]:
        return self.design.columns

    @property
    def baseline(self) -> Float[Array, "*shape"] | None:
        """The parameter, in natural units, where the module's output is 0."""
        return self.intercept.value

    def shift(self, terms: Terms) -> Float[Array, "*shape"]:
        outputs, shape = self.layout.outputs, self.layout.shape
        if outputs is None or outputs.max() != self.n_outputs - 1:
            raise ModelError(
                f"The network has {self.n_outputs} outputs, but its parameter has shape {shape}. "
                f"Give it 1, {math.prod(shape)} (each entry) or {structure(self.layout).n_free} "
                "(each free one)."
            )
        return jnp.append(jnp.ravel(self.module(self.standardised(terms))), 0)[outputs]

    def around(self, intercept: Parameter) -> Self:
        zeros, outputs = structure(intercept.layout), self.layout.outputs
        if outputs is None or zeros != structure(self.layout):
            outputs = _assign_outputs(zeros, self.n_outputs)
        return self.replace(
            intercept=Parameter(intercept.free, intercept.layout.with_outputs(outputs)),
            weights=self.weights.for_states((*zeros.shape, 1)[0], "A network"),
        )

    def learn(self, panel: Panel, rows: np.ndarray) -> Design:
        return self.design.learn(panel, rows)

    def with_design(self, design: Design) -> Self:
        return self if self.design.is_learned else self.replace(design=design)

    def without_effect(self) -> Self:
        return self.replace(weights=self.weights.at_origin())

    def terms_at(self, values: Mapping[str, object]) -> Float[np.ndarray, " terms"]:
        return self.design.at(values)

    def baseline_parameter(self) -> Parameter:
        return self.intercept

    def with_baseline(self, baseline: Parameter) -> Self:
        return self.around(baseline)

    def reported(self) -> dict[str, tuple[Array | None, Layout]]:
        return {"baseline": (self.baseline, self.layout)}

    def __repr__(self) -> str:
        return f"network({self.weights.layout.n_free} weights, {list(self.columns)})"


def _assign_outputs(zeros: Layout, n_outputs: int) -> Int[np.ndarray, "*shape"]:
    """Return the output that shifts each entry: one each, one for each free entry, or the first."""
    if n_outputs == zeros.n_free:
        return zeros.slots
    entries = np.arange(zeros.is_free.size).reshape(zeros.shape)
    # The rows of endpoints may be left out.
    is_whole_rows = n_outputs % math.prod(zeros.shape[1:]) == 0
    if is_whole_rows and entries[zeros.is_free].max(initial=0) < n_outputs <= entries.size:
        return np.where(entries < n_outputs, entries, -1)
    return np.asarray(np.minimum(zeros.slots, 0))


@dataclass(frozen=True)
class _NetworkSpec(AbstractDependence):
    design: Design
    baseline: Spec
    weights: Parameter
    skeleton: Skeleton
    n_outputs: int
    decay: float

    def map(self, change: Callable[[Spec], Spec]) -> Self:
        return replace(self, baseline=change(self.baseline))

    def stored(self, constraint: Constraint, name: str) -> Network:
        intercept = Parameter.of(self.baseline, constraint, name)
        fields = self.design, self.weights, self.skeleton, self.n_outputs, self.decay
        return Network(intercept, *fields).around(intercept)


def _networks(tree: PyTree) -> list[Network]:
    return [node for node in regressions_of(tree) if isinstance(node, Network)]


def weight_penalty(tree: PyTree) -> Scalar | float:
    """Return the weight decay of the networks in `tree`, -decay |w|² / 2, which a fit adds."""
    # The mean is over the states, which each hold a copy.
    squares = (net.decay * (net.weights.coordinates**2).mean(0).sum() for net in _networks(tree))
    return -sum(squares) / 2


def weight_curvature(part: PyTree) -> Float[np.ndarray, "states p"]:
    """Return minus the second derivative of `weight_penalty` in each stacked coordinate."""
    decays = {id(net.weights): net.decay for net in _networks(part)}
    shapes = [(p.layout.shape, decays.get(id(p), 0)) for p in parameters_of(part)]
    return np.asarray(stack(part, [np.full(shape, decay / shape[0]) for shape, decay in shapes]))


def checked_decay(decay: object) -> float:
    """Return `decay` as a float, if it is a finite number from 0."""
    if not (isinstance(decay, int | float | np.integer | np.floating) and 0 <= decay < np.inf):
        raise ModelError(f"A network's decay must be a number from 0, but is {decay!r:.40}.")
    return float(decay)


def network(
    module: Callable[[Array], Array],
    columns: Sequence[str],
    baseline: object = None,
    decay: float = DECAY,
) -> Any:
    """Add the output of an equinox `module` to a parameter, on its unconstrained scale.

    The module maps one row's standardised `columns` to one output for each of the parameter's
    entries, one for each free entry, or one for all. Its weights are estimated with the rest.
    `baseline` is the parameter, in natural units, where the output is 0.

    The likelihood alone seldom has a maximum at finite weights, so a fit takes `decay` / 2 times
    their sum of squares off it. A larger `decay` gives a smoother effect.
    """
    columns = (columns,) if isinstance(columns, str) else tuple(columns)
    if not callable(module):
        raise ModelError(f"network() takes a callable module, not a {type(module).__name__}.")
    weights, skeleton = split_module(module, "The module of network()")
    try:
        inputs = jax.ShapeDtypeStruct((len(columns),), jnp.result_type(float))
        output = jax.eval_shape(lambda x: jnp.asarray(module(x)), inputs)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The module cannot take the {len(columns)} columns: {error}") from None
    design = Design.of_columns(columns)
    return _NetworkSpec(
        design, as_spec(baseline), weights, skeleton, output.size, checked_decay(decay)
    )
