"""A model as one point in coordinates that suit a line search.

Probabilities enter by their square roots, so a maximum at zero is an ordinary one and not a logit
at minus infinity. The vector has a place for every entry; held ones stay 0 and ties stay equal.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Scalar

from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Expanded, against_references
from copulahmm_jax.parameters.part import layouts_of, parameters_of, with_parameters
from copulahmm_jax.parameters.scoring import LONGEST_STEP

Point = Float[Array, " entries"]


def join(arrays: Sequence[Array]) -> Point:
    return jnp.concatenate([array.ravel() for array in arrays])


def split(model: HMM, point: Point) -> list[Array]:
    shapes = [layout.shape for layout in layouts_of(model)]
    pieces = jnp.split(point, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def mask(model: HMM, test: Callable[[Layout], bool]) -> Bool[np.ndarray, " entries"]:
    """The live entries of the parameters that pass `test`."""
    return np.concatenate([(layout.live & test(layout)).ravel() for layout in layouts_of(model)])


def owners(model: HMM) -> Int[np.ndarray, " entries"]:
    """The place of each entry's term in `model.terms()`."""
    sizes = [sum(p.layout.live.size for p in parameters_of(term)) for term in model.terms()]
    return np.repeat(np.arange(len(sizes)), sizes)


def extent(model: HMM, move: Point) -> Scalar:
    """The largest change of a log, an angle or a Fisher z, as a share of the longest step."""
    is_bounded = mask(model, lambda layout: layout.constraint.dimensionless)
    return abs(move * is_bounded).max() / LONGEST_STEP


def bounded(model: HMM, move: Point) -> Point:
    """`move`, cut short if it would throw some parameter far."""
    return move / jnp.maximum(extent(model, move), 1)


def moved(model: HMM, move: Point) -> HMM:
    return at_point(model, to_point(model) + move)


def to_point(model: HMM) -> Point:
    return join(
        [
            jnp.where(p.layout.live, p.layout.constraint.to_search(p.coordinates), 0)
            for p in parameters_of(model)
        ]
    )


def _raw(model: HMM, point: Point) -> list[Array]:
    each = zip(layouts_of(model), split(model, point), strict=True)
    return [layout.constraint.from_search(own) for layout, own in each]


def at_point(model: HMM, point: Point) -> HMM:
    each = zip(parameters_of(model), _raw(model, point), strict=True)
    return with_parameters(model, [p.with_coordinates(raw) for p, raw in each])


def expanded_at_point(model: HMM, point: Point) -> HMM:
    """Like `at_point`, but tied entries stay apart, so that each has its own derivative."""
    parameters = []
    for layout, raw in zip(layouts_of(model), _raw(model, point), strict=True):
        parameters.append(
            Expanded.of(
                layout.constraint.complete(against_references(raw, layout), layout.held), layout
            )
        )
    return with_parameters(model, parameters)
