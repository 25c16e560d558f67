"""The change of variables from a model's leaves to its parameters in natural units."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Scalar

from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import (
    Constraint,
    Correlation,
    Increasing,
    Positive,
    Simplex,
    UnitInterval,
)
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import check_is_tree, parameters_of
from copulahmm_jax.parameters.regression import at_baseline, regressions_of

Entries = Float[Array, "*shape"]


def log_jacobian(model: PyTree) -> Scalar:
    """Return log |det ∂(free parameters in natural units) / ∂(leaves)|, of a model or any part.

    Added to a log prior density in natural units, it gives the density of the leaves. A tied value
    counts once. Probabilities that sum to 1 count without one of them, as a Dirichlet density
    expects, and a correlation matrix by its lower triangle. A covariance counts as its `t_factor`
    and `d_factor`, and a `linear` as its `baseline` and `coefficients`.
    """
    check_is_tree(model)
    return _log_jacobian(model)


@compiled
def _log_jacobian(model: PyTree) -> Scalar:
    total = jnp.zeros(())
    # The baseline is the stored intercept less a multiple of the slopes, which keeps volumes.
    for linear in regressions_of(model):
        if isinstance(linear, Linear) and linear.design.is_learned:
            sizes = [slope.layout.n_free for slope in linear.slopes.values()]
            total -= np.log(linear.design.scales) @ sizes
    random = [linear.random for linear in regressions_of(model) if isinstance(linear, Linear)]
    for p in parameters_of([at_baseline(model), random]):
        if p.layout.n_free and not p.holds_weights:
            total += log_jacobian_terms(p).sum()
    return total


def log_jacobian_terms(parameter: Parameter) -> Float[Array, " free"]:
    """Return each free coordinate's share of the `log_jacobian` of one plain parameter."""
    layout = parameter.layout
    return _terms(layout.constraint, parameter.coordinates, layout).ravel()[layout.sources]


@functools.singledispatch
def _terms(constraint: Constraint, coordinates: Entries, layout: Layout) -> Entries:
    """Return each free entry's share of the log determinant. By default it is diagonal."""
    coordinates = jnp.where(layout.is_free, coordinates, 0)
    _, slopes = jax.jvp(constraint.value, (coordinates,), (jnp.ones_like(coordinates),))
    return jnp.log(abs(jnp.where(layout.is_free, slopes, 1)))


@_terms.register(Positive)
def _(constraint: Positive, coordinates: Entries, layout: Layout) -> Entries:
    return jnp.where(layout.is_free, coordinates, 0)


@_terms.register(Increasing)
def _(constraint: Increasing, coordinates: Entries, layout: Layout) -> Entries:
    return jnp.where(layout.is_free & (np.arange(layout.shape[-1]) > 0), coordinates, 0)


@_terms.register(UnitInterval)
def _(constraint: UnitInterval, coordinates: Entries, layout: Layout) -> Entries:
    logits = jnp.where(layout.is_free, coordinates, 0)
    return jax.nn.log_sigmoid(logits) + jax.nn.log_sigmoid(-logits)


@_terms.register(Simplex)
def _(constraint: Simplex, coordinates: Entries, layout: Layout) -> Entries:
    # The product of a row's free probabilities, over the mass that they share. Ties count once.
    mass = np.where(layout.is_free.any(-1), 1 - np.nansum(layout.fixed, -1), 1)
    logs = jnp.where(layout.is_free, coordinates, 0) / layout.repeats
    return _spread(logs.sum(-1) - np.log(mass), layout) * layout.repeats


@_terms.register(Correlation)
def _(constraint: Correlation, coordinates: Entries, layout: Layout) -> Entries:
    _, squares = constraint.unscaled(coordinates)
    by_row = -(layout.shape[-1] + 1) / 2 * jnp.log(squares)
    return jnp.log(jnp.cosh(coordinates)) + _spread(by_row, layout)


def _spread(by_row: Float[Array, "*rows"], layout: Layout) -> Entries:
    """Return each row's term, in equal shares for its free entries."""
    n_free = np.maximum((layout.slots >= 0).sum(-1), 1)
    return jnp.broadcast_to((by_row / n_free)[..., None], layout.shape)
