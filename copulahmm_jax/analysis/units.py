"""The parts of the data that are taken to be independent, and their terms of the log-likelihood.

A *unit* is a subject, or a stretch of a long sequence. Its term is the sum of its rows' log
probabilities, each given the earlier rows.
"""

import functools
import math
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine import hosts
from copulahmm_jax.engine.many_models import models_per_call, over_models
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.engine.rows import log_evidence, scored_terms
from copulahmm_jax.fitting.surface import Points, Surface
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled

# With fewer units than this behind an estimate, their spread is itself uncertain.
FEW_UNITS = 30
# Rows that belong to fewer subjects than this are cut into about so many stretches.
FEW_SEQUENCES, STRETCHES, SHORTEST_STRETCH = 4.5, 20, 10
# More subjects than this are pooled with their neighbours, which bounds the memory.
MAX_UNITS = 100_000
# The most log probabilities of rows that are held at once.
_NUMBERS_AT_ONCE = 2**24
# On small data a call costs a third as much as a pass, so several passes share one.
_POINTS_A_CALL = 4


@dataclass(frozen=True, eq=False)
class Units:
    """The units of the data of `surface`, which begin at the sorted rows `starts`.

    A subject with a whole weight stands for so many copies. Its terms are divided by the root of
    that number, so that a sum of squares counts each copy once.
    """

    surface: Surface
    starts: Int[np.ndarray, " units"]

    @staticmethod
    def of(surface: Surface) -> "Units":
        """Return subjects, or stretches if a few sequences hold most of the rows."""
        panel = surface.data.source.panel
        n_sequences = panel.n_rows**2 / (panel.lengths.astype(float) ** 2).sum()
        may_cut = not (surface.data.executor.spans_hosts or surface.model.has_members)
        if n_sequences < FEW_SEQUENCES and may_cut:
            return Units(surface, _stretches(panel))
        return Units(surface, panel.starts[:: math.ceil(panel.n_subjects / MAX_UNITS)])

    @property
    def panel(self) -> Panel:
        return self.surface.data.source.panel

    @property
    def is_cut(self) -> bool:
        """Whether the units are stretches of sequences."""
        return len(self.starts) > self.panel.n_subjects

    @functools.cached_property
    def own_copies(self) -> Float[np.ndarray, " units"]:
        """How many times each of this process's units counts."""
        return np.maximum.reduceat(self._row_copies, self.starts)

    @functools.cached_property
    def copies(self) -> Float[np.ndarray, " all_units"]:
        return self._gathered(self.own_copies)

    @property
    def count(self) -> float:
        return float(self.copies.sum())

    def terms(self, points: Points) -> Float[np.ndarray, "points units"]:
        """Return each unit's term at each point."""
        sums = [self.sums(self.row_terms(some)) for some in self.in_chunks(points)]
        return np.concatenate([np.zeros((0, len(self.starts))), *sums])

    def row_terms(self, points: Points) -> Float[np.ndarray, "points rows"]:
        """Return each sorted row's term at each point.

        Under a model with members, a subject's last row stands for all of them.
        """
        surface, data = self.surface, self.surface.data
        if data.executor.suits_one_call and not models_per_call(surface.model, data):
            padded = np.pad(points, ((0, -len(points) % _POINTS_A_CALL), (0, 0)), "edge")
            stacks = map(surface.at, np.split(padded, len(padded) // _POINTS_A_CALL))
            # The sample's shapes differ from one data set to the next, and would compile again.
            rows = replace(data, sample=None)
            terms = np.concatenate(data.map(lambda some: _evidence(some, rows), [*stacks]))
        else:
            terms = np.array(over_models(_terms, [*map(surface.at, points)], data))
        terms = terms[: len(points)].take(self.panel.order, 1)
        if surface.model.has_members:
            sums, terms = np.add.reduceat(terms, self.panel.starts, 1), np.zeros_like(terms)
            terms[:, self.panel.lasts] = sums
        return terms * self._row_factors

    def sums(self, by_row: Float[np.ndarray, "points rows"]) -> Float[np.ndarray, "points units"]:
        return np.add.reduceat(by_row, self.starts, 1)

    def in_chunks(self, points: Points) -> list[Points]:
        """Return the points in groups whose `row_terms` take little memory."""
        size = max(_NUMBERS_AT_ONCE // self.surface.data.source.totals.rows, 2)
        return [points[first : first + size] for first in range(0, len(points), size)]

    def centred(
        self, scores: Float[np.ndarray, "units k"]
    ) -> tuple[Float[np.ndarray, "all_units k"], Float[np.ndarray, " k"]]:
        """Return the scores of every process's units about their mean, and their totals."""
        scores, roots = self._gathered(scores), np.sqrt(self.copies)
        return scores - np.outer(roots, roots @ scores / self.count), roots @ scores

    @functools.cached_property
    def _row_copies(self) -> Float[np.ndarray, " rows"]:
        is_sampled = self.surface.data.source.totals.has_sampling_weights
        return np.ones(self.panel.n_rows) if is_sampled else self.panel.weight[self.panel.subject]

    @functools.cached_property
    def _row_factors(self) -> Float[np.ndarray, " rows"]:
        is_scored = True if self.panel.given is None else ~self.panel.given
        return self.surface.scale / np.sqrt(self._row_copies) * is_scored

    def _gathered(self, by_unit: np.ndarray) -> np.ndarray:
        if not self.surface.data.executor.spans_hosts:
            return by_unit
        return np.concatenate(hosts.exchange(by_unit.tolist()))


@functools.partial(compiled, by_block=True)
def _evidence(models: HMM, data: Prepared) -> Float[Array, "models rows"]:
    return jax.lax.map(lambda model: _terms(model, data), models)


def _terms(model: HMM, data: Prepared) -> Float[Array, " rows"]:
    return (scored_terms if model.has_members else log_evidence)(model, data)


def _stretches(panel: Panel) -> Int[np.ndarray, " units"]:
    """Return the first row of each stretch. A sequence is cut into stretches of even length."""
    lengths, n_rows = panel.lengths.astype(float), panel.n_rows
    # They grow with the sequence, so as to hold whatever dependence the model has missed.
    length = max(SHORTEST_STRETCH, min(n_rows / STRETCHES, 4 * math.sqrt(n_rows)))
    counts = np.maximum(lengths // length, 1)[panel.subject]
    visit = np.arange(n_rows) - panel.starts[panel.subject]
    stretch = visit * counts // lengths[panel.subject]
    return np.flatnonzero((visit == 0) | (np.diff(stretch, prepend=0) != 0))
