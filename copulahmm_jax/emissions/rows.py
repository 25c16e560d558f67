"""Rows as emissions read and draw them, and the coding of a table's columns as floats."""

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Scalar

from copulahmm_jax.data.covariates import LevelCodes
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError
from copulahmm_jax.parameters.linear import term_names
from copulahmm_jax.parameters.regression import AbstractRegression, regressions_of

OnRows = Float[Array, "states rows"]
# Positions in a panel, block by block; -1 marks padding, and rows that are not scored.
Index = Int[np.ndarray, "blocks rows"]


Positions = Int[np.ndarray, " rows"]
Mask = Bool[Array, " rows"]
# How a column of a table is held in an array of floats: by its levels, or as one of these kinds.
Coding = tuple[Hashable, ...] | Literal["number", "flag", "presence"]


class ArrayRows(NamedTuple):
    """Rows held in arrays, which may be traced.

    Attributes:
        columns: Measurements, gates, censoring flags and covariates. NaN is missing. A numeric
            level stands for itself, and text levels are coded 0, 1, ...
        is_read: False on rows that the emission does not emit. Their cells may hold anything.
        number: The visit's number within its subject, from 0.
        elapsed: The time since the subject's first row.
        is_closing: Whether the row only marks the end of a follow-up.
        codes: The `level_codes` of all the designs that read `columns`, if there are others.
    """

    columns: Mapping[str, Float[Array, " rows"]]
    is_read: Mask
    number: Int[Array, " rows"]
    elapsed: Float[Array, " rows"]
    is_closing: Mask
    codes: LevelCodes | None = None

    def where(self, condition: Mask) -> "ArrayRows":
        """Return the same rows, of which only those that meet `condition` are still read."""
        return self._replace(is_read=self.is_read & condition)

    def design_terms(self, regression: AbstractRegression) -> Float[Array, "terms rows"]:
        """Return the terms of a regression. Rows that are not read lie at the centre."""
        design = regression.design
        if not design.columns:
            return jnp.zeros((0, len(self.is_read)))
        covariates = {
            name: jnp.where(self.is_read, values, 1.0)
            for name, values in self.columns.items()
            if name in design.columns
        }
        terms = design.evaluate(covariates, term_names(regression), self.codes)
        centre = np.reshape(design.centres if design.is_learned else 0.0, (-1, 1))
        return jnp.where(self.is_read[None], terms.T, centre)

    def has_covariates_for(self, part: PyTree) -> Mask:
        """Return the rows on which every term of the part's regressions is finite."""
        finite = (jnp.isfinite(self.design_terms(r)).all(0) for r in regressions_of(part))
        return functools.reduce(operator.and_, finite, jnp.ones_like(self.is_read))


class Visits(NamedTuple):
    """The rows to draw: each one's state, visit number, and time since the subject's first row."""

    states: Int[np.ndarray, " rows"]
    number: Int[np.ndarray, " rows"]
    elapsed: Float[np.ndarray, " rows"]


@dataclass(frozen=True)
class IsMissing:
    """The key under which `draw` says which cells of `column` go missing."""

    column: str


Drawn = dict[str | IsMissing, Scalar]
DrawnColumns = dict[str | IsMissing, np.ndarray]


def with_missing_cells(drawn: Drawn) -> dict[str, Scalar]:
    """Return a drawn row with NaN in the cells that `Missingness` removes."""
    values = {name: value for name, value in drawn.items() if isinstance(name, str)}
    for name, is_missing in drawn.items():
        if isinstance(name, IsMissing):
            # A column that only Missingness knows has no distribution, so a seen cell holds 1.
            values[name.column] = jnp.where(is_missing == 1, jnp.nan, values.get(name.column, 1.0))
    return values


def has_text(coding: Coding) -> bool:
    """Return whether a column has levels that cannot stand for themselves in an array."""
    return isinstance(coding, tuple) and not all(isinstance(v, int | float) for v in coding)


def level_numbers(levels: Sequence[Hashable]) -> Float[np.ndarray, " levels"]:
    """Return the number that stands for each level in an array: itself, or else its position."""
    return np.array(range(len(levels)) if has_text(tuple(levels)) else levels, float)


def coded(panel: Panel, column: str, coding: Coding) -> Float[np.ndarray, " rows"]:
    """Return a panel's column as an array holds it."""
    if isinstance(coding, tuple):
        return np.append(level_numbers(coding), np.nan)[panel.codes(column, coding)]
    if coding == "presence":
        return np.where(panel.is_blank(column), np.nan, 1.0)
    return panel.flags(column) if coding == "flag" else panel.numbers(column)


def decoded(values: np.ndarray, column: str, coding: Coding) -> np.ndarray:
    """Return an array's column with text levels in place of their codes, and None for NaN."""
    if not has_text(coding):
        return values
    is_missing = np.isnan(values)
    if (unknown := values[~is_missing & ~np.isin(values, range(len(coding)))]).size:
        raise DataError(
            f"Column {column!r} holds {unknown[0]:g}, but its levels {list(coding)} are coded 0 to "
            f"{len(coding) - 1}."
        )
    return np.array([*coding, None], object)[np.where(is_missing, -1, values).astype(int)]
