"""Integrals against a standard normal density, on a lattice that each subject refines for itself.

The midpoint rule converges faster than any power of its spacing, and assumes nothing about the
number of modes. Each round drops the cells that cannot matter and halves the others along one axis.
A cell's old centre and its two new ones give a checked error: they measure the leading term of the
rule's aliasing, and the curvature of the log integrand. Nodes stay put while the integrand changes
a little, so the weighted mean of its gradient is the exact gradient of the sum.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.numerics.sums import for_whole_batch, largest_of_batch

Carry = TypeVar("Carry")
Nodes = Float[Array, "axes subjects"]
# Each subject owns some integrals. An integral's parts are found from the same nodes.
Values = Float[Array, "parts integrals"]
Count = Int[Array, ""]

# The most cells that a subject may need, by the number of axes.
CAPACITY = {1: 512, 2: 8192, 3: 49152}
# A node counts unless its log integrand is this far below the largest.
DEPTH = 16.0
# The relative error of the rule at twice the spacing is at most twice this. Halving squares it.
ALIASING = 3e-3
# The relative error that the curvature may imply.
TOLERANCE = 1e-5
# A mode could hide between nodes that are more than so many of its standard deviations apart.
WIDEST_GAP = 2.0
# The first cells have this width and fill a ball. Mass beyond its rim doubles all three.
_WIDTH, _RADIUS, _RIM = 1.625, 7.7, 6.9
_MOST_REACH, _LEAST_SPACING = 2.0**12, 2.0**-15


class Integrand(NamedTuple):
    """The log of a function of each subject's z, for each integral."""

    log_values: Callable[[Nodes], Values]
    n_subjects: int
    is_wanted: Bool[Array, "parts integrals"]
    sharpest: Float[Array, "axes #parts integrals"]
    """The curvature of the narrowest mode that may lie under a broader one; 0 if none can."""
    owners: Int[Array, " integrals"] | None = None
    """The subject of each integral. None gives each subject one."""

    @property
    def n_axes(self) -> int:
        return len(self.sharpest)

    def by_integral(self, by_subject: Array) -> Array:
        """Return an array whose last axis is over subjects with it over parts and integrals."""
        return (by_subject if self.owners is None else by_subject[..., self.owners])[..., None, :]

    def largest(self, by_integral: Array) -> Array:
        """Return the largest over each subject's parts and integrals, which are the last axes."""
        largest = by_integral.max(-2)
        if self.owners is None:
            return largest
        zeros = jnp.zeros((*largest.shape[:-1], self.n_subjects), largest.dtype)
        return zeros.at[..., self.owners].max(largest)


class Lattice(NamedTuple):
    """Each subject's cells, in as many of the first slots as it `counts`."""

    nodes: Float[Array, "slots axes subjects"]
    """The cells' centres. Single precision holds them exactly, in half the memory."""
    values: Float[Array, "slots parts integrals"]
    """The log of the function times the normal density."""
    counts: Int[Array, " subjects"]
    spacing: Nodes
    peak: Values
    bend: Float[Array, "axes parts integrals"]
    """The largest curvature along each axis, times the squared spacing; inf until it is known."""
    is_rough: Bool[Array, "axes parts integrals"]
    """Whether the error along each axis is still too large."""
    is_cut: Bool[Array, " subjects"]
    """Whether some mass lies at the rim."""
    has_failed: Bool[Array, " subjects"]

    @property
    def log_volume(self) -> Float[Array, " subjects"]:
        return jnp.log(self.spacing).sum(0)

    @property
    def size(self) -> Count:
        return largest_of_batch(self.counts.max())

    def at(self, slot: Count, integrand: Integrand) -> tuple[Nodes, Values]:
        """Return a slot's nodes and values. Past a subject's cells, its first node and -inf."""
        is_cell = slot < self.counts
        z = jnp.where(is_cell[None], self.nodes[slot], self.nodes[0]).astype(self.values.dtype)
        values = jnp.where(integrand.by_integral(is_cell), self.values[slot], -jnp.inf)
        return lax.optimization_barrier((z, values))

    def with_cells(
        self, slots: Int[Array, " subjects"], z: Nodes, values: Values, integrand: Integrand
    ) -> "Lattice":
        """Return the lattice with a cell in one slot of each subject, unless that is too high."""
        nodes = self.nodes.at[slots[None], *np.indices(z.shape, sparse=True)]
        old = self.values.at[integrand.by_integral(slots), *np.indices(values.shape, sparse=True)]
        return self._replace(
            nodes=nodes.set(z.astype(np.float32), mode="drop", wrap_negative_indices=False),
            values=old.set(values, mode="drop", wrap_negative_indices=False),
        )


def log_normal(z: Nodes) -> Float[Array, " subjects"]:
    """Return the log of the standard normal density."""
    return -((z**2).sum(0) + len(z) * math.log(2 * math.pi)) / 2


def integrate(integrand: Integrand) -> Lattice:
    """Return the lattice on which every integral is accurate, unless its subject `has_failed`."""
    lattice, _ = refine(integrand, None, None)
    return _pruned(integrand, lattice, integrand.is_wanted, lattice.peak - DEPTH)


def refine(
    integrand: Integrand,
    use: Callable[[Carry, Lattice, Bool[Array, " integrals"]], Carry] | None,
    start: Carry,
) -> tuple[Lattice, Carry]:
    """Return the last lattice, and the carry after `use` has seen each integral become accurate.

    `use` takes the carry, a lattice, and the integrals for which that is the first to suffice. The
    cells that only they need are then dropped, so wide and narrow integrals can share a subject.
    """
    is_wanted = integrand.is_wanted

    def is_open(lattice: Lattice) -> Bool[Array, " integrals"]:
        return (lattice.is_rough & is_wanted[None]).any((0, 1))

    def is_due(lattice: Lattice) -> Bool[Array, " subjects"]:
        return integrand.largest(is_open(lattice)[None]) & ~lattice.is_cut & ~lattice.has_failed

    def with_reach(state: tuple[Lattice, Carry, Array]) -> tuple[Lattice, Carry, Array]:
        def one_round(state: tuple[Lattice, Carry]) -> tuple[Lattice, Carry]:
            lattice, carry = state
            was_open, due = is_open(lattice), is_due(lattice)
            is_read = is_wanted if use is None else is_wanted & was_open[None]
            # The top of a cell lies half a spacing from its centre, along each axis.
            floor = lattice.peak - (math.sqrt(DEPTH) + jnp.sqrt(lattice.bend.sum(0) / 8)) ** 2
            lattice = _pruned(integrand, lattice, is_read, floor)
            lattice = _halved(integrand, lattice, due, is_read, reach)
            if use is not None:
                carry = use(carry, lattice, was_open & ~is_open(lattice))
            return lattice, carry

        reach = jnp.where(state[0].is_cut, 2, 1) * state[2]
        first = _first(integrand, reach, state[0])
        lattice, carry = lax.while_loop(
            lambda state: ~for_whole_batch(~is_due(state[0]).any()), one_round, (first, start)
        )
        return lattice, carry, reach

    reach = jnp.full(integrand.n_subjects, 0.5)
    blank = _first(integrand, reach, None)._replace(is_cut=reach > 0)
    lattice, carry, _ = lax.while_loop(
        lambda state: ~for_whole_batch(~(state[0].is_cut & (state[2] < _MOST_REACH)).any()),
        with_reach,
        (blank, start, reach),
    )
    return lattice._replace(has_failed=lattice.has_failed | lattice.is_cut), carry


@functools.cache
def _ball(n_axes: int) -> Float[np.ndarray, "cells axes"]:
    """Return the centres of the cells whose halves along the first axis are the first ones."""
    others = _WIDTH * np.arange(-4.5, 5)
    cells = np.array([*itertools.product(2 * _WIDTH * np.arange(-2, 3), *[others] * (n_axes - 1))])
    nearest = abs(cells) - _WIDTH / 2 * np.eye(n_axes)[0]
    return cells[np.linalg.norm(nearest, axis=1) < _RADIUS]


def _first(integrand: Integrand, reach: Float[Array, " subjects"], old: Lattice | None) -> Lattice:
    """Return cells that cover the ball and have no values yet, in the memory of `old`."""
    n_axes, shape, ball = integrand.n_axes, integrand.is_wanted.shape, _ball(integrand.n_axes)
    slots = CAPACITY[n_axes]
    nodes = jnp.zeros((slots, n_axes, len(reach)), np.float32) if old is None else old.nodes
    values = jnp.zeros((slots, *shape)) if old is None else old.values
    no = jnp.zeros(len(reach), bool)
    return Lattice(
        nodes.at[: len(ball)].set((ball[..., None] * reach[None, None]).astype(np.float32)),
        values.at[: len(ball)].set(0),
        jnp.full(len(reach), len(ball), np.int32),
        reach[None] * _WIDTH * (1 + np.eye(n_axes)[0])[:, None],
        jnp.full(shape, -jnp.inf),
        jnp.full((n_axes, *shape), jnp.inf),
        jnp.ones((n_axes, *shape), bool),
        no,
        no,
    )


def _pruned(
    integrand: Integrand, lattice: Lattice, is_read: Bool[Array, "parts integrals"], floor: Values
) -> Lattice:
    """Return the lattice of the cells that have a value above `floor`."""

    def keep(slot: Count, state: tuple[Lattice, Array]) -> tuple[Lattice, Array]:
        lattice, kept = state
        z, values = lattice.at(slot, integrand)
        is_kept = integrand.largest(is_read & (values > floor))
        slots = jnp.where(is_kept, kept, len(lattice.nodes))
        return lattice.with_cells(slots, z, values, integrand), kept + is_kept

    start = lattice, jnp.zeros_like(lattice.counts)
    lattice, kept = lax.fori_loop(np.int32(0), lattice.size, keep, start)
    return lattice._replace(counts=kept)


class _Sums(NamedTuple):
    """Sums over the cells that are being halved, relative to the largest value so far."""

    peak: Values
    # Of the function at the old centres, below them and above them, and of its implied error.
    sums: Float[Array, "4 parts integrals"]
    bend: Values
    at_rim: Values


def _halved(
    integrand: Integrand,
    lattice: Lattice,
    is_due: Bool[Array, " subjects"],
    is_read: Bool[Array, "parts integrals"],
    reach: Float[Array, " subjects"],
) -> Lattice:
    """Return the lattice with each due subject's cells halved along its roughest axis."""
    n_axes, counts = integrand.n_axes, lattice.counts
    is_full = (2 * counts > CAPACITY[n_axes]) | (lattice.spacing.min(0) < _LEAST_SPACING * reach)
    has_failed, is_due = lattice.has_failed | (is_due & is_full), is_due & ~is_full
    roughness = integrand.largest(jnp.where(lattice.is_rough & is_read[None], 1 + lattice.bend, 0))
    is_axis = (np.arange(n_axes)[:, None] == roughness.argmax(0)[None]) & is_due[None]
    step, due = jnp.where(is_axis, lattice.spacing / 4, 0), integrand.by_integral(is_due)
    n_halved = largest_of_batch(jnp.where(is_due, counts, 0).max())

    def halve(slot: Count, state: tuple[Lattice, _Sums]) -> tuple[Lattice, _Sums]:
        lattice, sums = state
        z, old = lattice.at(slot, integrand)
        halves = jnp.stack([z - step, z + step])
        new = lax.map(
            lambda z: integrand.log_values(z) + integrand.by_integral(log_normal(z)), halves
        )
        is_cell = is_due & (slot < counts)
        new = jnp.where(integrand.by_integral(is_cell)[None] & ~jnp.isnan(new), new, -jnp.inf)
        for slots, half, values in zip((slot, counts + slot), halves, new, strict=True):
            slots = jnp.where(is_cell, slots, len(lattice.nodes))
            lattice = lattice.with_cells(slots, half, values, integrand)
        is_outer = integrand.by_integral((halves**2).sum(1) > (_RIM * reach[None]) ** 2)
        return lattice, _added(sums, old, new, is_outer)

    lowest, zeros = jnp.full_like(lattice.peak, -jnp.inf), jnp.zeros_like(lattice.peak)
    start = _Sums(lowest, jnp.stack([zeros] * 4), zeros, lowest)
    halved, (peak, sums, bend, at_rim) = lax.fori_loop(
        np.int32(0), n_halved, halve, (lattice, start)
    )
    centres, below, above, error = sums
    aliasing = jnp.hypot(2 * centres - below - above, below - above) / 2
    is_fine = (aliasing <= ALIASING * (below + above)) & (error <= TOLERANCE * (below + above))
    # The first centres have no values, so they tell nothing.
    is_told = integrand.by_integral(is_axis) & (lattice.peak > -jnp.inf)[None]
    spacing = lattice.spacing - 2 * step
    hidden = integrand.sharpest * integrand.by_integral(spacing) ** 2
    is_rough = jnp.where(is_told, ~is_fine[None] | (hidden > WIDEST_GAP**2), lattice.is_rough)
    return halved._replace(
        counts=counts * (1 + is_due),
        spacing=spacing,
        peak=jnp.where(due, peak, lattice.peak),
        bend=jnp.where(is_told, jnp.maximum(bend[None], hidden), lattice.bend),
        is_rough=is_rough & is_read[None] & ~(due & (peak == -jnp.inf))[None],
        is_cut=lattice.is_cut | integrand.largest(is_read & (at_rim > peak - DEPTH)),
        has_failed=has_failed,
    )


def _added(
    before: _Sums,
    old: Values,
    new: Float[Array, "2 parts integrals"],
    is_outer: Bool[Array, "2 1 integrals"],
) -> _Sums:
    """Return the sums with one more cell, given the values at its centre and at its halves'."""
    higher = new.max(0)
    peak = jnp.maximum(before.peak, higher)
    base = jnp.where(peak > -jnp.inf, peak, 0)
    bend = 4 * (2 * old - new.sum(0))
    bend = jnp.where(jnp.isfinite(bend) & (bend > 0), bend, 0)
    # A centre far above its halves need only fail the check, and must not overflow.
    centre, below, above = jnp.exp(jnp.minimum(jnp.stack([old, *new]) - base[None], DEPTH))
    # This is the rule's relative error on a normal density of that curvature.
    error = (below + above) * 2 * jnp.exp(-2 * math.pi**2 / bend)
    sums = before.sums * jnp.exp(before.peak - base)[None] + jnp.stack(
        [centre, below, above, error]
    )
    may_matter = higher > peak - (math.sqrt(DEPTH) + jnp.sqrt(bend / 8)) ** 2
    return _Sums(
        peak,
        sums,
        jnp.maximum(before.bend, jnp.where(may_matter, bend, 0)),
        jnp.maximum(before.at_rim, jnp.where(is_outer, new, -jnp.inf).max(0)),
    )
