"""A parameter that depends on covariates: an intercept, and a shift on its unconstrained scale."""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Scalar

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.parameters.layout import Layout, Rearrangement
from copulahmm_jax.parameters.parameter import Expanded, Parameter, log_prior_of

Tree = TypeVar("Tree")
# A design's terms in the user's units.
Terms = Float[Array, " terms"]


class AbstractRegression(eqx.Module):
    """A parameter that depends on covariates, whose coordinates are `intercept + shift(terms)`.

    It stands where a `Parameter` would, and has the same methods to change shape and structure.
    """

    intercept: Parameter
    design: Design = eqx.field(static=True)

    @abc.abstractmethod
    def shift(self, terms: Terms) -> Float[Array, "*shape"]:
        """Return what the covariates add to the coordinates at these terms."""

    @abc.abstractmethod
    def around(self, intercept: Parameter) -> Self:
        """Return a copy with this intercept, and with its shape and zeros throughout."""

    @abc.abstractmethod
    def learn(self, panel: Panel, rows: np.ndarray) -> Design:
        """Return its design, with the levels, knots and centres of these rows if it has none."""

    @abc.abstractmethod
    def with_design(self, design: Design) -> Self:
        """Return the same function of the covariates under a design that `learn` gave."""

    @abc.abstractmethod
    def without_effect(self) -> Self:
        """Return a copy in which each effect that has no value is 0."""

    @abc.abstractmethod
    def terms_at(self, values: Mapping[str, object]) -> Float[np.ndarray, " terms"]:
        """Return the design's terms at these values of the covariates."""

    @abc.abstractmethod
    def baseline_parameter(self) -> Parameter:
        """Return the plain parameter behind the attribute `baseline`."""

    @abc.abstractmethod
    def with_baseline(self, baseline: Parameter) -> Self:
        """Return a copy with this baseline and the same effects."""

    @abc.abstractmethod
    def reported(self) -> dict[str, tuple[Array | None, Layout]]:
        """Return the value, in the user's units, and the layout of each attribute for tables."""

    def log_prior(self) -> Scalar | float:
        """Return the log density of its priors, in the user's units. It may be expanded."""
        return log_prior_of(self.intercept)

    def started(self, unit: Float[Array, "*#shape"] | float = 1.0) -> Self:
        """Return a copy with starting values for its effects, given a row's spread on its scale."""
        return self.without_effect()

    @property
    def n_effects(self) -> int:
        """The number of hidden, standard normal covariates that it reads of each subject."""
        return 0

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
        self, fixed: np.ndarray, ties: tuple[int, ...], name: str, move: Rearrangement = lambda a: a
    ) -> Self:
        return self.around(self.intercept.restructured(fixed, ties, name, move))

    def suits(self, design: Design) -> bool:
        """Return whether terms made by `design` mean what this regression takes them to."""
        if not self.design.is_learned:
            return (self.design.formula, self.design.columns) == (design.formula, design.columns)
        return self.design == replace(
            design,
            centres=self.design.centres,
            scales=self.design.scales,
            first_values=self.design.first_values,
        )

    def standardised(self, terms: Float[Array, "*rows terms"]) -> Float[Array, "*rows terms"]:
        """Return the terms less their centres, over their scales."""
        if not self.design.is_learned:
            return terms
        shape = (1,) * (terms.ndim - 1) + (-1,)
        centres, scales = (np.reshape(x, shape) for x in (self.design.centres, self.design.scales))
        return (terms - centres) * (1 / scales)

    def base(self) -> Float[Array, "*shape"]:
        """Return the intercept on the scale of `predictors`."""
        return jnp.where(structure(self.layout).is_free, self.intercept.coordinates, 0)

    def at(self, terms: Terms) -> Expanded:
        """Return the parameter at these terms, with every entry spelled out."""
        layout = structure(self.layout)
        predictor = self.base() + self.shift(terms)
        return Expanded.of(layout.complete(predictor), layout)

    def predictors(self, terms: Float[Array, "terms rows"]) -> Float[Array, "*shape rows"]:
        """Return each row's coordinates, before probabilities are made to sum to 1."""
        return self.base()[..., None] + self.shifts(terms)

    def shifts(self, terms: Float[Array, "terms rows"]) -> Float[Array, "*shape rows"]:
        """Return the `shift` of each row."""
        return jax.vmap(self.shift, -1, -1)(terms)

    def parameter_at(self, terms: Terms | np.ndarray) -> Parameter:
        """Return the plain parameter at these terms."""
        here = self.at(jnp.asarray(terms, float))
        return Parameter(None, here.layout).with_coordinates(here.coordinates)

    def replace(self, **fields: object) -> Self:
        return replace(self, **fields)


def structure(layout: Layout) -> Layout:
    """Return the layout that fixes only what no covariate can move: zeros, and certain outcomes."""
    constraint, fixed = layout.constraint, layout.pattern
    zeros = Layout.of(constraint, np.where(constraint.structural(fixed), fixed, np.nan))
    is_certain = zeros.shape and zeros.references & (zeros.is_free.sum(-1, keepdims=True) == 1)
    return Layout.of(constraint, np.where(is_certain, 1, zeros.fixed)) if zeros.shape else zeros


def is_regression(node: object) -> bool:
    return isinstance(node, AbstractRegression)


def regressions_of(tree: PyTree) -> list[AbstractRegression]:
    """Return the regressions in `tree`, in the order of its leaves."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_regression) if is_regression(node)]


def has_random_effects(tree: PyTree) -> bool:
    """Return whether any regression within a part or a model has a random effect."""
    return any(regression.n_effects for regression in regressions_of(tree))


def map_regressions(function: Callable[..., object], tree: Tree, *arguments: Iterable) -> Tree:
    """Return `tree` with `function` applied to each regression, and one item of each argument."""
    items = [iter(argument) for argument in arguments]
    return jax.tree.map(
        lambda node: function(node, *map(next, items)) if is_regression(node) else node,
        tree,
        is_leaf=is_regression,
    )


def at_centre(tree: Tree) -> Tree:
    """Return `tree` with each regression's intercept in its place."""
    return map_regressions(lambda regression: regression.intercept, tree)


def at_baseline(tree: Tree) -> Tree:
    """Return `tree` with each regression's baseline in its place."""
    return map_regressions(lambda regression: regression.baseline_parameter(), tree)


class AwaitingEffects(NamedTuple):
    """The terms of a regression that also reads random effects, which the engine appends."""

    terms: Float[Array, "*blocks terms rows"]
    subjects: Int[Array, "*blocks rows"] | None
    """Whose effects each row reads. None stands for the block's cells, which a gate repeats."""


def is_awaiting(node: object) -> bool:
    return isinstance(node, AwaitingEffects)


def awaiting_effects(
    regression: AbstractRegression,
    terms: Float[Array, "*blocks terms rows"],
    subjects: Int[Array, "*blocks rows"] | None = None,
) -> Float[Array, "*blocks terms rows"] | AwaitingEffects:
    """Return a regression's terms as a block holds them."""
    return AwaitingEffects(terms, subjects) if regression.n_effects else terms


def encode_terms(
    regression: AbstractRegression, panel: Panel, index: Int[np.ndarray, "blocks rows"]
) -> Float[Array, "blocks terms rows"] | AwaitingEffects:
    """Return the terms of the panel's rows at `index`.

    Padding, at -1, takes the terms of a real row, so that nothing overflows there.
    """
    is_read = np.zeros(panel.n_rows, bool)
    is_read[index[index >= 0]] = True
    matrix = regression.design.matrix(panel, is_read)
    if not is_read.any():
        matrix = matrix + regression.design.centres
    terms = cast(Array, matrix[np.where(index >= 0, index, is_read.argmax())].swapaxes(1, 2))
    subjects = np.where(index >= 0, panel.subject[index], -1) if regression.n_effects else None
    return awaiting_effects(regression, terms, cast(Array, subjects))


def with_intercepts(tree: Tree, centre: PyTree) -> Tree:
    """Return `centre`, a changed `at_centre(tree)`, with the regressions of `tree` put back."""

    def is_slot(node: object) -> bool:
        return isinstance(node, AbstractRegression | Parameter)

    originals = filter(is_slot, jax.tree.leaves(tree, is_leaf=is_slot))

    def restore(node: Any) -> Any:
        original = next(originals) if is_slot(node) else None
        return original.around(node) if isinstance(original, AbstractRegression) else node

    return jax.tree.map(restore, centre, is_leaf=is_slot)
