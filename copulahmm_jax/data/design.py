"""Covariates as numbers: a formula with the levels, knots and scales that it has learned."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.covariates import LEVELS_OF, Covariates
from copulahmm_jax.data.formula import MAX_TERMS, columns_of, parse
from copulahmm_jax.data.levels import Level
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import Places, show_some
from copulahmm_jax.data.transforms import State
from copulahmm_jax.errors import DataError, ModelError

_COLLINEAR = 1e-12
"""The share of a term's variance that the terms before it must leave unexplained."""


@dataclass(frozen=True)
class Design:
    """How rows of a table become terms. It is hashable, to be a static field of a model.

    `centres` and `scales` are coarse, so that similar cohorts give equal designs and share
    compiled code. They are for the model to use: `matrix` and `at` give raw values.
    """

    formula: str | None
    """None for plain columns."""
    columns: tuple[str, ...]
    names: tuple[str, ...] | None = None
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    levels: tuple[tuple[str, tuple[Level, ...]], ...] = ()
    states: tuple[tuple[str, State], ...] = ()

    @classmethod
    def of(cls, formula: str) -> "Design":
        """An unlearned design from a formula such as "age + sex + bs(bmi, df=4)"."""
        if not isinstance(formula, str):
            raise ModelError(
                f"A formula must be text such as 'age + sex', not {type(formula).__name__}."
            )
        return cls(formula, parse(formula).columns)

    @classmethod
    def of_columns(cls, columns: str | Iterable[str]) -> "Design":
        """An unlearned design of numeric or yes/no columns, which may be constant or collinear."""
        names = (columns,) if isinstance(columns, str) else tuple(map(str, columns))
        if not 0 < len(names) <= MAX_TERMS or len(set(names)) < len(names):
            raise ModelError(
                f"Give 1 to {MAX_TERMS} different covariate columns, not [{show_some(names)}]."
            )
        return cls(None, names)

    @property
    def is_learned(self) -> bool:
        return self.names is not None

    def column_levels(self) -> list[tuple[str, tuple[Level, ...]]]:
        """Return the column behind each factor that has been learned, with its levels."""
        factors = {} if self.formula is None else parse(self.formula).factors
        columns = {text: next(columns_of(factor), None) for text, factor in factors.items()}
        return [(columns.get(t) or t.removeprefix(LEVELS_OF), levels) for t, levels in self.levels]

    def learn(
        self, panel: Panel, rows: Int[np.ndarray, " read"], names: Sequence[str] | None = None
    ) -> "Design":
        """The design with its levels, knots and scales taken from these sorted positions.

        `names` are the terms that the user wrote coefficients for. They become the design's
        names, and the data need not tell them apart.
        """
        if self.is_learned:
            return self
        rows = _positions(panel, rows)
        if not len(rows) and names is not None:
            # Written coefficients need no estimate, as in a forecast from first visits alone.
            rows = np.flatnonzero(~np.any([panel.is_blank(name) for name in self.columns], 0))
        if not len(rows) and self.columns:
            raise DataError(
                f"No row reads the covariates {show_some(self.columns)}, so nothing can be "
                "learned about them. Transitions need a subject with at least two rows."
            )
        design, matrix = self._learn(lambda name: panel.cells(name, rows), len(rows), names)
        if names is None and self.formula is not None:
            design._check_rank(matrix)
        return design

    def matrix(
        self, panel: Panel, rows: Int[np.ndarray, " read"]
    ) -> Float[np.ndarray, "rows terms"]:
        """The raw terms of every row in sorted order, with 0 off `rows`. It is read-only."""
        rows = _positions(panel, rows)

        def build() -> np.ndarray:
            values = self.of_cells(lambda name: panel.cells(name, rows), len(rows))
            matrix = np.zeros((panel.n_rows, values.shape[1]))
            matrix[rows] = values
            return matrix

        return panel.cached((self, hashlib.sha256(rows.tobytes()).digest()), build)

    def at(
        self, values: Mapping[str, Any], names: Sequence[str] | None = None
    ) -> Float[np.ndarray, " terms"]:
        """The raw terms for one value of each of `columns`. Other keys are ignored."""
        if missing := [name for name in self.columns if name not in values]:
            raise DataError(f"Give a value for every covariate. Missing: {show_some(missing)}.")

        def cell(name: str) -> Column:
            value = np.asarray(values[name])
            if value.ndim:
                raise DataError(f"Give one value for {name!r}, not {value.size}.")
            array = value.reshape(1) if value.dtype.kind in "biufmM" else value.astype(object)[None]
            return Column(name, array, None, Places(np.arange(1), None))

        try:
            if self.is_learned:
                return self.of_cells(cell, 1)[0]
            return self._learn(cell, 1, names)[1][0]
        except DataError as error:
            raise DataError(str(error).replace("Row 0, column", "Covariate", 1)) from None

    def of_cells(
        self, cells: Callable[[str], Column], n_rows: int
    ) -> Float[np.ndarray, "rows terms"]:
        """The raw terms of the rows that `cells` gives for each column."""
        if self.names is None:
            raise ModelError("These covariates have not met data yet. Fit the model first.")
        return _stack(self._terms(cells, n_rows)[1], self.names, n_rows)

    def to_json(self) -> dict[str, Any]:
        """Lists, text and numbers from which `from_json` makes an equal design."""
        return {key: _nested(list, value) for key, value in asdict(self).items()}

    @classmethod
    def from_json(cls, node: Any) -> "Design":
        """The design of `to_json`. Its formula is checked, and nothing in it is run."""
        try:
            if not isinstance(node, dict) or node.keys() != {field.name for field in fields(cls)}:
                raise ModelError("its fields are not those of a design")
            design = cls(**{key: _nested(tuple, value) for key, value in node.items()})
            design._check_stored()
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise ModelError(f"The stored covariates are damaged: {error}") from error
        return design

    def _terms(
        self, cells: Callable[[str], Column], n_rows: int, **learning: Any
    ) -> tuple["Design", dict[str, np.ndarray]]:
        """The terms by name, and the design with any levels and states that they added."""
        covariates = Covariates(
            cache(cells), n_rows, dict(self.levels), dict(self.states), **learning
        )
        if self.formula is None:
            return self, {name: covariates.numbers(name) for name in self.columns}
        terms = covariates.terms(parse(self.formula))
        levels, states = tuple(covariates.levels.items()), tuple(covariates.states.items())
        return replace(self, levels=levels, states=states), terms

    def _learn(
        self, cells: Callable[[str], Column], n_rows: int, names: Sequence[str] | None
    ) -> tuple["Design", np.ndarray]:
        design, terms = self._terms(cells, n_rows, learning=True, named=names or ())
        names = tuple(terms if names is None else names)
        if sorted(names) != sorted(terms):
            raise ModelError(
                f"The coefficients are for [{show_some(names, MAX_TERMS)}], but the terms of "
                f"{self.formula or self.columns!r} are [{show_some(terms, MAX_TERMS)}]. Give one "
                "coefficient for each term."
            )
        scalings = [_coarse_scaling(terms[name]) for name in names]
        centres, scales = (tuple(pair[i] for pair in scalings) for i in (0, 1))
        design = replace(design, names=names, centres=centres, scales=scales)
        return design, _stack(terms, names, n_rows)

    def _check_rank(self, matrix: Float[np.ndarray, "read terms"]) -> None:
        names = np.array(self.names, object)
        constant = [text for text, levels in self.levels if len(levels) < 2]
        if constant := constant or [
            name for name, x in zip(names, matrix.T, strict=True) if _is_constant(x)
        ]:
            raise DataError(
                f"The term {constant[0]!r} of {self.formula!r} is the same on every row that "
                "reads it, so its effect cannot be told from the baseline. Remove the term, or "
                "add rows on which it differs."
            )
        if len(names) < 2:
            return
        correlation = np.asarray(np.corrcoef((matrix - self.centres) / self.scales, rowvar=False))
        for i in range(1, len(names)):
            slopes = np.linalg.solve(correlation[:i, :i], correlation[:i, i])
            if 1 - slopes @ correlation[:i, i] < _COLLINEAR * (1 + slopes @ slopes):
                raise DataError(
                    f"The term {names[i]!r} of {self.formula!r} is collinear with "
                    f"{show_some(names[:i][np.abs(slopes) > 1e-5])}, so their effects cannot be "
                    "told apart. Remove one of them."
                )

    def _check_stored(self) -> None:
        bare = Design.of_columns(self.columns) if self.formula is None else Design.of(self.formula)
        if self.names is None or self.columns != bare.columns:
            if self != bare:
                raise ModelError("its columns and what it has learned do not fit its formula")
            return
        levels, states = dict(self.levels), dict(self.states)
        numbers = [x for state in states.values() for part in state for x in part]
        if not (
            all(type(x) is tuple for x in (self.names, self.levels, self.states, *levels.values()))
            and len(self.names) == len(self.centres) == len(self.scales)
            and all(_is_finite(x) for x in (*self.centres, *self.scales, *numbers))
            and all(scale > 0 for scale in self.scales)
            and all(type(x) in (str, bool) or _is_finite(x) for v in levels.values() for x in v)
        ):
            raise ModelError("its centres, scales, levels or knots are not valid")
        no_cells = Column("", np.empty(0), None, Places(np.arange(0), None))
        if sorted(self._terms(lambda _: no_cells, 0)[1]) != sorted(self.names):
            raise ModelError("its terms are not those of its formula and levels")


def _positions(panel: Panel, rows: Any) -> Int[np.ndarray, " read"]:
    return np.arange(panel.n_rows)[rows]


def _stack(terms: dict[str, np.ndarray], names: Sequence[str], n_rows: int) -> np.ndarray:
    return np.array([terms[name] for name in names]).reshape(len(names), n_rows).T


def _is_constant(x: Float[np.ndarray, " read"]) -> bool:
    return bool(np.ptp(x) <= 1e-13 * np.abs(x).max())


def _coarse_scaling(x: Float[np.ndarray, " read"]) -> tuple[float, float]:
    """A centre and a scale: the scale is a power of two, and the centre a multiple of it."""
    size = np.abs(x).max() or 1.0
    spread = size if _is_constant(x) else size * (x / size).std()
    scale = 2.0 ** min(round(math.log2(spread)), 1023)
    return round((x / scale).mean()) * scale, scale


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _nested(kind: type, value: Any) -> Any:
    return kind(_nested(kind, v) for v in value) if isinstance(value, list | tuple) else value
