"""How narrow a mode of a subject's random effects can be, from the curvature of each row.

A path of states and components gives a mode, whose curvature is the sum of its rows'. Each factor
is read alone, since in a mixture a broad component would hide a narrow one.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.emissions.gate import AbstractGate
from copulahmm_jax.emissions.rows import OnRows
from copulahmm_jax.engine.blocks import Block, Group
from copulahmm_jax.engine.members import spread, sum_by_sequence
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.sums import for_whole_batch
from copulahmm_jax.parameters.regression import has_random_effects, is_awaiting, regressions_of

ByRow = Float[Array, " rows"]
# The step in z of the differences that give a row's curvature, and the least that counts.
_STEP, _FLAT = 0.125, 1e-3
# A row's peak is sought within so much of 0, by bisection to within half a step.
_REACH, _ROUNDS = 7.0, 8


def row_curvatures(
    model: HMM, group: Group, tables: list[PyTree], block: Block
) -> Float[Array, "axes states steps lanes"]:
    """Return the curvature of each row's log density along each z, or 0 if nothing is hidden."""
    factors, shape = model.factors(), block.weight.shape
    has_gate = any(isinstance(f, AbstractGate) for e in model.emissions() for f in e.factors())
    if model.n_states == 1 and not has_gate:
        return jnp.zeros((model.n_effects, 1, *shape))
    by_axis = []
    for factor, table, cells in zip(factors, tables, block.encoded.cells, strict=True):
        if has_random_effects(factor):
            node = next(filter(is_awaiting, jax.tree.leaves(cells, is_awaiting)))
            if has_gate and node.subjects is not None:  # A panel's branches have rows of their own.
                by_row = _of_factor(factor, table, cells, node.subjects < group.n_places - 1)
                by_axis += [*_shared_out(by_row, node.subjects, block, group)]
            else:  # A gate in a batch repeats the cells.
                is_row = jnp.tile(
                    block.is_present.ravel(), node.terms.shape[-1] // block.weight.size
                )
                by_row = _of_factor(factor, table, cells, is_row)
                by_axis += [*by_row.reshape(*by_row.shape[:2], -1, block.weight.size).max(2)]
    # The chain's effects come first, and act on probabilities, which have no narrow peak.
    by_axis = [jnp.zeros((1, block.weight.size))] * (model.n_effects - len(by_axis)) + by_axis
    return jnp.stack(jnp.broadcast_arrays(*by_axis)).reshape(model.n_effects, -1, *shape)


def _shared_out(
    by_row: Float[Array, "axes states rows"],
    places: Int[Array, " rows"],
    block: Block,
    group: Group,
) -> Float[Array, "axes states cells"]:
    """Return each subject's total in equal shares over its cells."""
    totals = jnp.zeros((*by_row.shape[:2], group.n_places)).at[..., places].add(by_row)
    lengths = sum_by_sequence(jnp.ones_like(block.weight), block, group)
    return lax.collapse(spread(totals / jnp.maximum(lengths, 1)[None, None], block), 2)


def _of_factor(
    factor: AbstractFactor, table: PyTree, cells: PyTree, is_row: Bool[Array, " rows"]
) -> Float[Array, "axes states rows"]:
    sizes = [r.n_effects for r in regressions_of(factor) if r.n_effects]

    def log_density(z: Float[Array, "axes rows"]) -> OnRows:
        own = iter(jnp.split(z, np.cumsum(sizes)[:-1]))

        def filled(node: PyTree) -> PyTree:
            return jnp.concatenate([node.terms, next(own)]) if is_awaiting(node) else node

        return factor.log_density(table, jax.tree.map(filled, cells, is_leaf=is_awaiting))

    def along(place: Int[Array, "2"]) -> ByRow:
        is_axis = (np.arange(sum(sizes)) == place[0])[:, None]
        return _sharpest(lambda z: log_density(jnp.where(is_axis, z[None], 0))[place[1]], is_row)

    places = np.array([*itertools.product(range(sum(sizes)), range(factor.n_states))], np.int32)
    return lax.map(along, places).reshape(sum(sizes), factor.n_states, -1)


def _sharpest(log_density: Callable[[ByRow], ByRow], is_row: Bool[Array, " rows"]) -> ByRow:
    """Return the larger of each row's curvature at 0, and that at its own peak.

    Under heavy tails only the second shows how narrow the density is.
    """

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        number, _, z, before, sharpest = state
        steps = jnp.array([-_STEP, 0, _STEP])
        below, centre, above = lax.map(lambda step: log_density(z + step), steps)
        curvature = (2 * centre - above - below) / _STEP**2
        is_finite = is_row & jnp.isfinite(curvature)
        is_bent = is_finite & (curvature > _FLAT)
        sharpest = jnp.where(number == 0, _capped(curvature, centre, is_bent), sharpest)
        is_peak = is_bent & (centre >= jnp.maximum(above, below))
        sharpest = jnp.maximum(sharpest, jnp.where(is_peak, curvature, 0))
        # A parabola, as under a normal mean, has one curvature everywhere.
        is_parabola = is_bent & (abs(curvature - before) < 0.01 * curvature)
        is_flat = abs(above - centre) + abs(below - centre) < _FLAT
        is_done = for_whole_batch((is_parabola | is_flat | ~is_row).all())
        z += jnp.where(above > below, _REACH, -_REACH) / 2 ** (number + 1)
        return number + 1, is_done, z, curvature, sharpest

    zeros = jnp.zeros(len(is_row))
    start = jnp.zeros(()), jnp.array(False), zeros, zeros, zeros
    return lax.while_loop(lambda state: (state[0] < _ROUNDS) & ~state[1], halve, start)[-1]


def _capped(curvature: ByRow, log_density: ByRow, is_read: Bool[Array, " rows"]) -> ByRow:
    """Return at most ten times the usual curvature. In a tail it can be vast, but has no mode."""
    fall = jnp.where(is_read, log_density, -jnp.inf).max() - log_density
    weights, curvature = (jnp.where(is_read, x, 0) for x in (1 / (1 + fall) ** 2, curvature))
    return jnp.minimum(curvature, 10 * (weights * curvature).sum() / jnp.maximum(weights.sum(), 1))
