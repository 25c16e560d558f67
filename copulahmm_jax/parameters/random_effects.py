"""Normal random effects by subject, on the unconstrained scale of a parameter.

A subject's effects are u = L z, for independent standard normal z and the Cholesky factor L of
their covariance. To a regression, each z is one more covariate, which happens to be hidden.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.data.random_terms import RandomTerm
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import (
    AnyArray,
    Constraint,
    Mask,
    Positive,
    Rates,
    Stochastic,
    correlation,
    namespace,
    real,
)
from copulahmm_jax.parameters.layout import Layout, Rearrangement
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.specs import Spec

_SCALE, _CORRELATION = "random_scale", "random_correlation"


@dataclass(frozen=True)
class Spread(Positive):
    """The standard deviation of a random effect. A zero is fixed: that entry has no effect."""

    is_pair: bool = False

    @property
    def event_ndim(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return int(self.is_pair)

    def shaped(self, value: AnyArray) -> AnyArray:
        return value if value.ndim or not self.is_pair else namespace(value).stack([value] * 2)

    def checked(self, value: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        if (value < 0).any():
            raise ValueError("must not be negative")
        if self.is_pair and value.shape[-1] != 2:
            raise ValueError("must end in an axis of two, for the intercept and the slope")
        return value

    def structural(self, value: Float[np.ndarray, "*shape"]) -> Mask:
        return value == 0


class RandomEffects(eqx.Module):
    """The distribution of the effects on one parameter.

    `scale` has the parameter's shape and, for an intercept with a slope, a last axis of two. Those
    have a 2 x 2 `correlation`. Entries with tied scales have the very same effect.
    """

    scale: Parameter
    correlation: Parameter | None

    @staticmethod
    def of(
        term: RandomTerm, scale: Spec, within: Spec, base: Constraint, name: str
    ) -> "RandomEffects":
        """Return the effects that the user wrote, on a parameter in the range `base`."""
        is_pair = term.size == 2
        stored = Parameter.of(scale, Spread(is_pair), f"{name}: {_SCALE}")
        if within != Spec() and not (is_pair and term.is_correlated):
            raise ModelError(f"{name}: {term} has no {_CORRELATION}. Leave it out.")
        if not is_pair:
            return RandomEffects(stored, None).tied_for(base)
        if scale.tie_numbers is not None or within.ties or within.tie_numbers is not None:
            raise ModelError(f"{name}: {term} can be tied only as a whole, by random=shared().")
        within = within if term.is_correlated else Spec(0.0, is_fixed=True)
        matrix = Parameter.of(within, correlation, f"{name}: {_CORRELATION}")
        return RandomEffects(stored, matrix).tied_for(base)

    def tied_for(self, base: Constraint) -> Self:
        """Return the effects in which `shared`, on a chain's matrix, ties all its moves."""
        scale = self.scale
        if scale.layout.ties != (0,) or not isinstance(base, Stochastic | Rates):
            return self
        return replace(self, scale=scale.restructured(scale.layout.fixed, (0, 1), _SCALE))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter, as far as the effects say it."""
        shape = self.scale.layout.shape
        if self.correlation is not None:
            shape = np.broadcast_shapes(shape[:-1], self.correlation.layout.shape[:-2])
        return () if shape == (1,) and self.scale.layout.ties else shape

    @property
    def places(self) -> Int[np.ndarray, "*shape terms"]:
        """The number of each coefficient's z, and -1 where it has no effect."""
        layout = self.scale.layout
        zeros = np.where(layout.pattern == 0, 0, np.nan)
        groups = Layout.of(real, zeros, layout.ties, layout.tie_numbers).groups
        return groups[..., None] if self.correlation is None else groups

    @property
    def size(self) -> int:
        """The number of independent normal variables that a subject has."""
        return int(self.places.max()) + 1

    def loadings(self) -> Float[Array, "*shape terms size"]:
        """Return each coefficient's row of L."""
        picks = 1.0 * (self.places[..., None] == np.arange(self.size))
        scale = jnp.exp(self.scale.coordinates).reshape(self.places.shape)
        if self.correlation is not None:
            picks = correlation.cholesky(self.correlation.coordinates) @ picks
        return scale[..., None] * picks

    def conformed(self, zeros: Layout) -> Self:
        """Return the effects on a parameter whose `structure` is `zeros`."""
        if not zeros.shape:
            return self
        terms = () if self.correlation is None else (2,)
        scale = _at_shape(self.scale, zeros.shape + terms, _SCALE)
        has_effect = (scale.layout.pattern != 0).reshape(*zeros.shape, -1).any(-1)
        # Odds are against one outcome. After states are reordered, it need not be the first.
        lacks_reference = (has_effect | ~zeros.is_free).all(-1, keepdims=True)
        is_open = zeros.is_free & ~(zeros.references & lacks_reference)
        return replace(self, scale=scale).only_on(is_open)

    def only_on(self, is_open: Mask) -> Self:
        """Return the effects without those on the entries that are not open."""
        is_open = is_open if self.correlation is None else is_open[..., None]
        scale, layout = self.scale, self.scale.layout
        if (layout.pattern * ~is_open != 0).any(where=~is_open):
            scale = scale.restructured(np.where(is_open, layout.fixed, 0), layout.ties, _SCALE)
        if self.correlation is None:
            return replace(self, scale=scale)
        within = _at_shape(self.correlation, (*layout.shape, 2), _CORRELATION)
        has_both = (scale.layout.pattern != 0).all(-1)[..., None, None]
        if within.layout.is_free.any(where=~has_both) or within.layout.ties != layout.ties:
            fixed = np.where(has_both, within.layout.fixed, np.eye(2))
            within = within.restructured(fixed, layout.ties, _CORRELATION)
        return replace(self, scale=scale, correlation=within)

    def rearranged(self, move: Rearrangement, name: str) -> Self:
        """Return the effects with `move` applied along the parameter's own axes."""
        if self.correlation is None:
            return replace(self, scale=self.scale.rearranged(move, name))
        moves = _on_each_of_last(move)
        within = self.correlation.rearranged(_on_each_of_last(moves), name)
        return replace(self, scale=self.scale.rearranged(moves, name), correlation=within)

    def started(self, scales: Float[Array, "*shape terms"]) -> Self:
        """Return the effects with these scales, and no correlation, where they have no values."""
        scale = self.scale.started(scales.reshape(self.scale.layout.shape))
        within = self.correlation and self.correlation.at_origin()
        return replace(self, scale=scale, correlation=within)

    def named(self) -> dict[str, Parameter]:
        """Return the parameters under the attributes of a `linear` that read them."""
        return {_SCALE: self.scale} | ({_CORRELATION: self.correlation} if self.correlation else {})


def _at_shape(parameter: Parameter, shape: tuple[int, ...], name: str) -> Parameter:
    """Return the parameter at this shape. One without values takes any, as new levels need."""
    layout = parameter.layout
    is_open = parameter.free is None and layout.tie_numbers is None and layout.shape != shape
    if is_open and layout.prior is None and not (layout.pattern == 0.5).any():
        parameter = Parameter(None, Layout.of(layout.constraint, np.array(np.nan), layout.ties))
    return parameter if layout.shape == shape else parameter.broadcast(shape, name)


def _on_each_of_last(move: Rearrangement) -> Callable[[AnyArray], AnyArray]:
    return lambda array: namespace(array).stack([move(array[..., i]) for i in range(2)], -1)
