"""A forecast's columns about the measurements, given the probabilities of the hidden states."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.analysis.first_passage import batches
from copulahmm_jax.analysis.landmark import CompiledModel, Landmark
from copulahmm_jax.analysis.marginals import AbstractMarginal, ByState, Level, marginals
from copulahmm_jax.analysis.mixtures import Mixtures
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.model.at_covariates import Terms, distinct

Source = TypeVar("Source")
Levels = Float[np.ndarray, " levels"]
# A model, and for each subject the terms of so many members, side by side.
Slots = tuple[CompiledModel, Terms, int]
# The draws for each state and pattern of covariates: many, unless there are many patterns.
FEW_PATTERNS = 32
MANY_DRAWS, FEWER_DRAWS, LEAST_DRAWS = 2**16, 2**12, 2**6
# The emission is evaluated for as many patterns at a time as have so many parameters and draws.
_NUMBERS_AT_A_TIME = 2**21


def n_draws_for(patterns: Int[np.ndarray, " subjects"]) -> int:
    """Return how many draws each state gets under each of these patterns of covariates."""
    return MANY_DRAWS if patterns.max() < FEW_PATTERNS else FEWER_DRAWS


def names(landmark: Landmark, levels: Levels) -> list[str]:
    """Return the names of the columns that `describe` fills in."""
    listed = []
    for (column, is_level), mixture in by_column(landmark.compiled.components).items():
        if is_level:
            values = (part.value for _, part in mixture if isinstance(part, Level))
            listed += dict.fromkeys(f"{column}={value}" for value in values)
        else:
            listed += [f"{column}_mean", *(f"{column}_q{100 * u:g}" for u in levels)]
    return listed


def by_column(
    parts: Iterable[tuple[str, ByState, Source]],
) -> dict[tuple[str, bool], list[tuple[ByState, Source]]]:
    """Return the components of each column, with those that are levels apart from the others."""
    mixtures = {}
    for column, probs, part in parts:
        mixtures.setdefault((column, isinstance(part, Level)), []).append((probs, part))
    return mixtures


class Living(NamedTuple):
    """Some members of the subjects, under one plain model, at some horizons."""

    compiled: CompiledModel
    terms: Terms
    """Those of the emission, for each member."""
    subjects: Int[np.ndarray, " members"]
    probs: Float[np.ndarray, "hidden members horizons"]
    """The probability of being that member and in each hidden state, up to a common factor."""


def describe(
    living: Sequence[Living],
    levels: Levels,
    seed: int,
    table: Float[np.ndarray, "columns subjects horizons"],
) -> None:
    """Fill in the table's columns, which are those of `names`, for each subject.

    They describe the mixture of the hidden states of all the subject's members.
    """
    n_subjects = table.shape[1]
    if all(np.array_equal(each.subjects, np.arange(n_subjects)) for each in living):
        probs = living[0].probs if len(living) == 1 else np.concatenate([x.probs for x in living])
        _describe([(each.compiled, each.terms, 1) for each in living], probs, levels, seed, table)
        return
    # Subjects with about as many members go together, so that little is padding.
    counts = sum(np.bincount(each.subjects, minlength=n_subjects) for each in living)
    sizes = np.ceil(np.log2(counts))
    for size in np.unique(sizes):
        subjects = np.flatnonzero(sizes == size)
        for some in batches(subjects, int(2**size) * living[0].probs[:, 0].size):
            slots, probs = zip(*(_in_slots(each, some) for each in living), strict=True)
            described = np.empty((len(table), len(some), table.shape[2]))
            _describe(slots, np.concatenate(probs), levels, seed, described)
            table[:, some] = described


def _in_slots(
    living: Living, subjects: Int[np.ndarray, " some"]
) -> tuple[Slots, Float[np.ndarray, "slots*hidden some horizons"]]:
    """Return as many members for each of these subjects, of which the added have probability 0."""
    order = np.argsort(living.subjects, stable=True)
    first, end = (living.subjects[order].searchsorted(subjects, s) for s in ("left", "right"))
    places = first[:, None] + np.arange(max((end - first).max(), 1))[None]
    members = order[np.minimum(places, end[:, None] - 1).clip(0)]
    probs = living.probs[:, members] * (places < end[:, None])[None, ..., None]
    if not living.terms:  # The members have one emission.
        return (living.compiled, [], 1), probs.sum(2)
    terms = [matrix[members].reshape(len(subjects), -1) for matrix in living.terms]
    by_slot = np.moveaxis(probs, 2, 0).reshape(-1, len(subjects), probs.shape[3])
    return (living.compiled, terms, places.shape[1]), by_slot


def _describe(
    slots: Sequence[Slots],
    living: Float[np.ndarray, "hidden subjects horizons"],
    levels: Levels,
    seed: int,
    table: Float[np.ndarray, "columns subjects horizons"],
) -> None:
    """Fill in the table for the mixture of the states of all slots, which `living` has in turn."""
    (hidden, n_subjects, n_horizons), compiled = living.shape, slots[0][0]
    matrices = {id(matrix): matrix for _, terms, _ in slots for matrix in terms}
    terms, patterns = distinct([*matrices.values()], n_subjects)
    at_patterns, n_slots = dict(zip(matrices, terms, strict=True)), sum(n for *_, n in slots)
    order, counts = np.argsort(patterns, stable=True), np.bincount(patterns)
    ends, n_draws = np.append(0, counts.cumsum()), n_draws_for(patterns)
    n_draws = max(n_draws >> (n_slots - 1).bit_length(), LEAST_DRAWS)
    sources = [part.source for part in compiled.components]
    numbers = sum(n_draws if isinstance(source, AbstractEmission) else 8 for source in sources)
    step = max(_NUMBERS_AT_A_TIME // (hidden * numbers + 1), 1)
    for first in range(0, len(counts) if sources else 0, step):
        n_rows = counts[first : first + step] * n_horizons
        some = {key: matrix[first : first + step] for key, matrix in at_patterns.items()}
        emissions = [
            model.emission([some[id(x)].reshape(len(n_rows) * n, x.shape[1] // n) for x in own])
            for model, own, n in slots
        ]
        emission = _side_by_side(emissions, len(n_rows))
        parts = marginals(emission, len(n_rows) * hidden, compiled.program, n_draws, seed)
        columns = [_Column(mixture, n_rows, levels) for mixture in by_column(parts).values()]
        members = order[ends[first] : ends[first + len(n_rows)]]
        for subjects in batches(members, n_horizons * max(16, 2 * hidden)):
            probs = living.take(subjects, 1)
            own = (patterns[subjects] - first).repeat(n_horizons)
            values = np.vstack([c.describe(probs.reshape(hidden, -1), own) for c in columns])
            table[:, subjects] = values.reshape(len(table), -1, n_horizons)


def _side_by_side(emissions: list[AbstractEmission], n_patterns: int) -> AbstractEmission:
    """Return one emission that has, at each pattern of covariates, the states of them all."""

    def joined(*arrays: np.ndarray) -> np.ndarray:
        by_pattern = [a.reshape(n_patterns, len(a) // n_patterns, *a.shape[1:]) for a in arrays]
        return np.concatenate(by_pattern, 1).reshape(sum(map(len, arrays)), *arrays[0].shape[1:])

    return emissions[0] if len(emissions) == 1 else jax.tree.map(joined, *emissions)


class _Column:
    """The components of one column at some patterns of covariates, which have `n_rows` rows."""

    def __init__(
        self,
        mixture: list[tuple[ByState, Level | AbstractMarginal]],
        n_rows: Int[np.ndarray, " patterns"],
        levels: Levels,
    ):
        def by_pattern(arrays: list[ByState]) -> Float[np.ndarray, "parts hidden patterns"]:
            return np.reshape(arrays, (len(arrays), len(n_rows), -1)).swapaxes(1, 2).copy()

        self.probs, self.mixtures = by_pattern([probs for probs, _ in mixture]), None
        if labels := [str(part.value) for _, part in mixture if isinstance(part, Level)]:
            self.values = np.array([[a == b for b in labels] for a in dict.fromkeys(labels)], float)
            self.means = None
            return
        parts = [part for _, part in mixture if not isinstance(part, Level)]
        self.means = by_pattern([part.means() for part in parts])
        # A column that reads no covariate has one pattern, whatever the other columns read.
        arrays = (a.reshape(len(n_rows), -1) for part in parts for a in part.parameters())
        self.is_constant = all((array == array[:1]).all() for array in arrays)
        if levels.size:
            n_rows = n_rows.sum(keepdims=True) if self.is_constant else n_rows
            self.mixtures = Mixtures(parts, self.probs.shape[1], n_rows, levels)

    @np.errstate(invalid="ignore")
    def describe(
        self, living: Float[np.ndarray, "hidden rows"], patterns: Int[np.ndarray, " rows"]
    ) -> Float[np.ndarray, "columns rows"]:
        """Return the probability of each level, or else the mean and the quantiles.

        They are NaN on a row that cannot have a value.
        """
        own = patterns[:1] if patterns[0] == patterns[-1] else patterns
        weights = self.probs.take(own, 2) * living[None]
        totals = weights.sum((0, 1))
        weights /= totals[None, None]
        if self.means is None:
            return self.values @ weights.sum(1)
        terms = weights * self.means.take(own, 2)
        if not np.isfinite(self.means).all():
            terms[weights == 0] = 0
        means = terms.sum((0, 1))[None]
        means = np.angle(means) if np.iscomplexobj(means) else means
        if self.mixtures is None:
            return means
        quantiles = np.full((len(self.mixtures.levels), len(totals)), np.nan)
        if (rows := np.flatnonzero(totals > 0)).size:
            weights = weights.reshape(-1, len(totals)).take(rows, 1)
            patterns = patterns[rows] * (not self.is_constant)
            quantiles[:, rows] = self.mixtures.quantiles(weights, patterns)
        return np.vstack([means, quantiles])
