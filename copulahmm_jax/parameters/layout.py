"""Which entries of a parameter are held, tied or free."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.parameters.constraints import Constraint


def _number(groups: Int[np.ndarray, "*shape"], chosen: Bool[np.ndarray, "*shape"]) -> np.ndarray:
    """Consecutive numbers for the groups of the chosen entries, and -1 elsewhere."""
    numbers = np.full(groups.shape, -1)
    numbers[chosen] = np.unique(groups[chosen], return_inverse=True)[1]
    return numbers


@dataclass(frozen=True)
class Layout:
    """The static half of a parameter. It is hashable, so `jit` specialises on it."""

    constraint: Constraint
    shape: tuple[int, ...]
    held_bytes: bytes
    ties: tuple[int, ...]

    @staticmethod
    def of(
        constraint: Constraint, held: Float[np.ndarray, "*shape"], ties: tuple[int, ...] = ()
    ) -> "Layout":
        # One bit pattern for NaN and one for zero, so that equal layouts have equal bytes.
        held = np.where(np.isnan(held), np.nan, held + 0.0).astype(np.float64)
        return Layout(constraint, held.shape, held.tobytes(), tuple(sorted(set(ties))))

    @property
    def held(self) -> Float[np.ndarray, "*shape"]:
        """The held values in natural units, and NaN elsewhere."""
        return np.frombuffer(self.held_bytes).reshape(self.shape)

    @functools.cached_property
    def live(self) -> Bool[np.ndarray, "*shape"]:
        """Entries that fitting may move."""
        return np.asarray(np.isnan(self.held) & self.constraint.used(self.shape))

    @functools.cached_property
    def references(self) -> Bool[np.ndarray, "*shape"]:
        return np.asarray(self.constraint.references(self.live, bool(self.ties)))

    @functools.cached_property
    def groups(self) -> Int[np.ndarray, "*shape"]:
        """A number for each set of tied live entries, and -1 for the other entries."""
        untied = [1 if axis in self.ties else size for axis, size in enumerate(self.shape)]
        entries = np.arange(np.prod(untied, dtype=int)).reshape(untied)
        return _number(np.broadcast_to(entries, self.shape), self.live)

    @functools.cached_property
    def slots(self) -> Int[np.ndarray, "*shape"]:
        """Each entry's place in the vector of free coordinates, or -1."""
        return _number(self.groups, self.live & ~self.references)

    @functools.cached_property
    def sources(self) -> Int[np.ndarray, " free"]:
        """For each free coordinate, the flat index of one entry that holds it."""
        slots, entries = np.unique(self.slots, return_index=True)
        return entries[slots >= 0]

    @property
    def n_free(self) -> int:
        return len(self.sources)

    @functools.cached_property
    def active(self) -> Int[np.ndarray, " active"]:
        """Flat positions within one state's entries that are live in some state."""
        return np.flatnonzero(self.live.any(0))
