"""A parameter that depends on covariates: an intercept, and a shift on its unconstrained scale."""

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Expanded, Parameter

# A design's terms in the user's units.
Terms = Float[Array, " terms"]


class AbstractRegression(eqx.Module):
    """It stands where a `Parameter` would, and takes the same changes of shape and structure."""

    intercept: Parameter
    design: Design = eqx.field(static=True)

    @abc.abstractmethod
    def shift(self, terms: Terms) -> Float[Array, "*shape"]: ...

    @abc.abstractmethod
    def around(self, intercept: Parameter) -> Self:
        """The same dependence, at the shape and with the zeros of this intercept."""

    @abc.abstractmethod
    def learn(self, panel: Panel, rows: np.ndarray) -> Design:
        """Its design, with the levels, knots and centring of these rows unless it has its own."""

    @abc.abstractmethod
    def with_design(self, design: Design) -> Self: ...

    @abc.abstractmethod
    def without_effect(self) -> Self:
        """With no effect wherever one was left out."""

    @abc.abstractmethod
    def terms_at(self, values: dict[str, Any]) -> np.ndarray: ...

    @abc.abstractmethod
    def baseline_parameter(self) -> Parameter: ...

    @abc.abstractmethod
    def reported(self) -> dict[str, tuple[Array, Layout]]:
        """What a reader wants to see of it, in the user's units, by attribute."""

    @property
    def layout(self) -> Layout:
        return self.intercept.layout

    @property
    def free(self) -> Float[Array, " free"] | None:
        return self.intercept.free

    @property
    def n_states(self) -> int | None:
        parameters = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Parameter))
        shaped = (p.n_states for p in parameters if p.layout.shape == self.layout.shape)
        is_tied = any(p.layout.ties for p in parameters)
        return next((n for n in shaped if n and not (is_tied and n == 1)), None)

    def broadcast(self, shape: tuple[int, ...], name: str) -> Self:
        return self.around(self.intercept.broadcast(shape, name))

    def sized(self, event: tuple[int, ...], name: str) -> Self:
        return self.around(self.intercept.sized(event, name))

    def for_states(self, n_states: int, name: str) -> Self:
        return self.around(self.intercept.for_states(n_states, name))

    def restructured(
        self, held: np.ndarray, ties: tuple[int, ...], name: str, move: Callable = lambda a: a
    ) -> Self:
        return self.around(self.intercept.restructured(held, ties, name, move))

    def suits(self, design: Design) -> bool:
        """Whether terms made by `design` mean what this regression takes them to."""
        if not self.design.is_learned:
            return (self.design.formula, self.design.columns) == (design.formula, design.columns)
        return self.design == replace(
            design, centres=self.design.centres, scales=self.design.scales
        )

    def standardised(self, terms: Terms) -> Terms:
        if not self.design.is_learned:
            return terms
        return (terms - np.array(self.design.centres)) * (1 / np.array(self.design.scales))

    def _base(self) -> Float[Array, "*shape"]:
        return jnp.where(structure(self.layout).live, self.intercept.coordinates, 0)

    def at(self, terms: Terms) -> Expanded:
        layout = structure(self.layout)
        predictor = self._base() + self.shift(terms)
        return Expanded.of(layout.constraint.complete(predictor, layout.held), layout)

    def predictors(self, terms: Float[Array, "terms rows"]) -> Float[Array, "*shape rows"]:
        """Each row's coordinates, before probabilities are made to sum to 1."""
        return self._base()[..., None] + self.shifts(terms)

    def shifts(self, terms: Float[Array, "terms rows"]) -> Float[Array, "*shape rows"]:
        return jax.vmap(self.shift, -1, -1)(terms)

    def at_rows(self, terms: Float[Array, "terms rows"]) -> Float[Array, "*shape rows"]:
        return jax.vmap(lambda own: self.at(own).coordinates, -1, -1)(terms)

    def parameter_at(self, terms: Terms | np.ndarray) -> Parameter:
        """The plain parameter at these terms."""
        here = self.at(jnp.asarray(terms, float))
        return Parameter(None, here.layout).with_coordinates(here.coordinates)

    def replace(self, **fields: Any) -> Self:
        return replace(self, **fields)


def structure(layout: Layout) -> Layout:
    """The layout that holds only what no covariate can move: the zeros."""
    constraint, held = layout.constraint, layout.held
    zeros = Layout.of(constraint, np.where(constraint.structural(held), held, np.nan))
    is_certain = zeros.shape and zeros.references & (zeros.live.sum(-1, keepdims=True) == 1)
    return Layout.of(constraint, np.where(is_certain, 1, zeros.held)) if zeros.shape else zeros


def is_regression(node: Any) -> bool:
    return isinstance(node, AbstractRegression)


def regressions_of(tree: Any) -> list[AbstractRegression]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_regression) if is_regression(node)]


def map_regressions(function: Callable[..., Any], tree: Any, *arguments: Any) -> Any:
    """`function(regression, *one item of each of arguments)` in place of each regression."""
    items = [iter(argument) for argument in arguments]
    return jax.tree.map(
        lambda node: function(node, *map(next, items)) if is_regression(node) else node,
        tree,
        is_leaf=is_regression,
    )


def at_centre(tree: Any) -> Any:
    """`tree` with its intercepts as plain parameters."""
    return map_regressions(lambda regression: regression.intercept, tree)


def at_baseline(tree: Any) -> Any:
    return map_regressions(lambda regression: regression.baseline_parameter(), tree)


def encode_terms(regression: AbstractRegression, panel: Panel, index: np.ndarray) -> Any:
    """[blocks, terms, rows]. Cells at -1 take a row that is read, so that nothing overflows."""
    is_read = np.zeros(panel.n_rows, bool)
    is_read[index[index >= 0]] = True
    matrix = regression.design.matrix(panel, is_read)
    if not is_read.any():
        matrix = matrix + regression.design.centres
    return matrix[np.where(index >= 0, index, is_read.argmax())].swapaxes(1, 2)


def with_intercepts(tree: Any, centre: Any) -> Any:
    """The inverse of `at_centre`, after a change to `centre`."""

    def is_slot(node: Any) -> bool:
        return isinstance(node, AbstractRegression | Parameter)

    originals = filter(is_slot, jax.tree.leaves(tree, is_leaf=is_slot))

    def restore(node: Any) -> Any:
        original: Any = next(originals) if is_slot(node) else None
        return original.around(node) if is_regression(original) else node

    return jax.tree.map(restore, centre, is_leaf=is_slot)
