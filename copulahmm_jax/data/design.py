"""Covariates as numbers: a formula with the levels, knots and scales that it has learned."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import TypeVar, cast

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.covariates import (
    LEVELS_OF,
    UNKNOWN_REFERENCE,
    ArrayCovariates,
    LevelCodes,
    TableCovariates,
    column_of,
    written_in,
)
from copulahmm_jax.data.formula import MAX_TERMS, Name, columns_of, parse, walk
from copulahmm_jax.data.lags import FirstValues, lags_among, source_of
from copulahmm_jax.data.levels import Level
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show_some
from copulahmm_jax.data.smooths import Smooth, smooths_in
from copulahmm_jax.data.terms import multiply_out
from copulahmm_jax.data.transforms import Basis, State, Values, is_number, namespace
from copulahmm_jax.errors import DataError, ModelError

Json = TypeVar("Json")

_COLLINEAR = 1e-12
"""The share of a term's variance that the terms before it must leave unexplained."""


@dataclass(frozen=True)
class Design:
    """How covariates become *terms*, the columns of a design matrix.

    A design is hashable, to be a static field of a model. Its `centres` and `scales` are coarse,
    so that similar cohorts give equal designs and share compiled code. They are for the model to
    use: `matrix`, `at` and `evaluate` give the terms in the user's units.
    """

    formula: str | None
    """None for plain columns."""
    columns: tuple[str, ...]
    names: tuple[str, ...] | None = None
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    levels: tuple[tuple[str, tuple[Level, ...]], ...] = ()
    states: tuple[tuple[str, State], ...] = ()
    first_values: FirstValues = ()
    """The values from which its lags start in a simulation."""

    @classmethod
    def of(cls, formula: str) -> "Design":
        """Return an unlearned design from a formula such as "age + sex + bs(bmi, df=4)"."""
        if not isinstance(formula, str):
            raise ModelError(
                f"A formula must be text such as 'age + sex', not {type(formula).__name__}."
            )
        return cls(formula, parse(formula).columns)

    @classmethod
    def of_columns(cls, columns: str | Iterable[str]) -> "Design":
        """Return an unlearned design of numeric or yes/no columns, with no check of their rank."""
        names = (columns,) if isinstance(columns, str) else tuple(map(str, columns))
        if not 0 < len(names) <= MAX_TERMS or len(set(names)) < len(names):
            raise ModelError(
                f"Give 1 to {MAX_TERMS} different covariate columns, not [{show_some(names)}]."
            )
        return cls(None, names)

    @property
    def is_learned(self) -> bool:
        return self.names is not None

    @property
    def smooths(self) -> tuple[Smooth, ...]:
        """The penalised splines among its terms, once it is learned."""
        if self.formula is None or not self.is_learned:
            return ()
        return smooths_in(self.formula, self.levels, self.states)

    def column_levels(self) -> list[tuple[str, tuple[Level, ...]]]:
        """Return the column behind each factor that has been learned, with its levels."""
        factors = {} if self.formula is None else parse(self.formula).factors
        columns = {text: next(columns_of(factor), None) for text, factor in factors.items()}
        return [(columns.get(t) or t.removeprefix(LEVELS_OF), levels) for t, levels in self.levels]

    def learn(
        self, panel: Panel, rows: Int[np.ndarray, " read"], names: Sequence[str] | None = None
    ) -> "Design":
        """Return the design with its levels, knots and scales taken from these sorted rows.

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
        """Return the read-only design matrix in sorted row order, with 0 outside `rows`."""
        rows = _positions(panel, rows)

        def build() -> np.ndarray:
            values = self.of_cells(lambda name: panel.cells(name, rows), len(rows))
            matrix = np.zeros((panel.n_rows, values.shape[1]))
            matrix[rows] = values
            return matrix

        return panel.cached((self, hashlib.sha256(rows.tobytes()).digest()), build)

    def at(
        self, values: Mapping[str, ArrayLike], names: Sequence[str] | None = None
    ) -> Float[np.ndarray, " terms"]:
        """Return the terms for one value of each of `columns`. Other keys are ignored."""
        self._check_present(values)

        def cell(name: str) -> Column:
            value = np.asarray(values[name])
            if value.ndim:
                raise DataError(f"Give one value for {name!r}, not {value.size}.")
            return column_of(name, value[None])

        try:
            if self.is_learned:
                return self.of_cells(cell, 1)[0]
            return self._learn(cell, 1, names)[1][0]
        except DataError as error:
            raise DataError(str(error).replace("Row 0, column", "Covariate", 1)) from None

    def evaluate(
        self,
        columns: Mapping[str, Values],
        names: Sequence[str] | None = None,
        codes: LevelCodes | None = None,
        compared: Mapping[str, Values] | None = None,
    ) -> Basis:
        """Return the terms of arrays of covariates, along a new last axis.

        JAX arrays may be traced and differentiated. A value that `matrix` would refuse, such as
        NaN or an unknown level, gives terms that are not finite.

        Args:
            columns: Arrays of one shape, coded as by `coded_columns`. Other keys are ignored.
            names: For a design that is not learned, the terms that the coefficients name.
            codes: The `level_codes` of all the designs that read these arrays, if there are others.
            compared: Other columns, on which the formula's comparisons are made.
        """
        covariates = self.array_covariates(columns, names, codes)
        terms = covariates.columns
        xp = namespace(*terms.values())
        if self.formula is not None:
            formula = parse(self.formula)
            covariates.compared = (
                self.array_covariates(compared, names, codes) if compared else None
            )
            with np.errstate(all="ignore"):
                terms = multiply_out(formula, covariates.factors(formula))
        ordered = [terms[name] for name in self.names or self._checked_names(terms, names)]
        return xp.stack(xp.broadcast_arrays(*ordered), -1) if ordered else xp.zeros(0)

    def array_covariates(
        self, columns: Mapping[str, Values], names: Sequence[str] | None, codes: LevelCodes | None
    ) -> ArrayCovariates:
        """Return what evaluates the formula's expressions, given the arguments of `evaluate`."""
        self._check_present(columns)
        design = self._as_written(names)
        xp = namespace(*(columns[name] for name in self.columns))
        arrays = xp.broadcast_arrays(*(xp.asarray(columns[name], float) for name in self.columns))
        read, codes = dict(zip(self.columns, arrays, strict=True)), codes or level_codes([design])
        return ArrayCovariates(dict(design.levels), dict(design.states), read, codes)

    def coded_columns(
        self,
        panel: Panel,
        rows: Int[np.ndarray, " read"] | None = None,
        names: Sequence[str] | None = None,
        codes: LevelCodes | None = None,
    ) -> dict[str, Float[np.ndarray, " rows"]]:
        """Return the design's columns in sorted row order, as the floats that `evaluate` reads.

        Levels become their `level_codes`. The cells at `rows` must be present and valid, and the
        others become NaN. Without `rows`, only the missing cells become NaN, and in place of a lag
        there is the column that it is read from.
        """

        def column(name: str, source: str) -> np.ndarray:
            read = _positions(panel, slice(None) if rows is None else rows)
            if rows is None:
                read = read[~panel.cells(source, read).blank]
            values = np.full(panel.n_rows, np.nan)
            values[read] = self.coded(name, panel.cells(source, read), names, codes)
            return values

        sources = {name: source_of(name) if rows is None else name for name in self.columns}
        return {source: column(name, source) for name, source in sources.items()}

    def coded(
        self, name: str, cells: Column, names: Sequence[str] | None, codes: LevelCodes | None
    ) -> Float[np.ndarray, " cells"]:
        """Return some cells of one column as `coded_columns` does. They must all be valid."""
        design = self._as_written(names)
        codes, values = codes or level_codes([design]), None
        table = TableCovariates({}, {}, lambda _: cells, len(cells.values))
        for column, levels in design.column_levels():
            if column == name:
                numbers = np.array([codes[name][level] for level in levels])
                values = numbers[table.positions(name, levels)]
        is_numeric = values is None or name in design.numeric_columns()
        return table.numbers(name) if is_numeric else np.asarray(values)

    def of_cells(
        self, cells: Callable[[str], Column], n_rows: int
    ) -> Float[np.ndarray, "rows terms"]:
        """Return the terms of the rows that `cells` gives for each column."""
        if self.names is None:
            raise ModelError("These covariates have not met data yet. Fit the model first.")
        return _stack(self._terms(cells, n_rows)[1], self.names, n_rows)

    def to_json(self) -> dict[str, object]:
        """Return the lists, text and numbers from which `from_json` makes an equal design."""
        return {key: _nested(list, value) for key, value in asdict(self).items()}

    @classmethod
    def from_json(cls, node: object) -> "Design":
        """Return the design that `to_json` wrote. Its formula is checked, and never run."""
        try:
            if not isinstance(node, dict) or node.keys() != {field.name for field in fields(cls)}:
                raise ModelError("its fields are not those of a design")
            design = cls(**{key: _nested(tuple, value) for key, value in node.items()})
            design._check_stored()
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise ModelError(f"The stored covariates are damaged: {error}") from error
        return design

    def _check_present(self, values: Mapping[str, object]) -> None:
        if missing := [name for name in self.columns if name not in values]:
            raise DataError(f"Give a value for every covariate. Missing: {show_some(missing)}.")

    def _as_written(self, names: Sequence[str] | None) -> "Design":
        """Return the design if it is learned, and else with what its formula spells out."""
        if self.is_learned or self.formula is None:
            return self
        levels, states = written_in(parse(self.formula), names or ())
        return replace(self, levels=tuple(levels.items()), states=tuple(states.items()))

    def numeric_columns(self) -> set[str]:
        """Return the columns that some term reads as numbers."""
        if self.formula is None:
            return set(self.columns)
        levels, factors = dict(self.levels), parse(self.formula).factors
        parts = (part for text in factors.keys() - levels.keys() for part in walk(factors[text]))
        return {part.column for part in parts if isinstance(part, Name)}

    def _checked_names(self, terms: Iterable[str], names: Sequence[str] | None) -> tuple[str, ...]:
        """Return the names of the terms, in the order of the coefficients if those have `names`."""
        if names is not None and sorted(names) != sorted(terms):
            raise ModelError(
                f"The coefficients are for [{show_some(names, MAX_TERMS)}], but the terms of "
                f"{self.formula or self.columns!r} are [{show_some(terms, MAX_TERMS)}]. Give one "
                "coefficient for each term."
            )
        return tuple(terms if names is None else names)

    def _terms(
        self,
        cells: Callable[[str], Column],
        n_rows: int,
        learning: bool = False,
        named: Sequence[str] = (),
    ) -> tuple["Design", dict[str, Values]]:
        """Return the design with any levels and states that it has learned, and the terms."""
        covariates = TableCovariates(
            dict(self.levels), dict(self.states), cache(cells), n_rows, learning, named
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
        names = self._checked_names(terms, names)
        scalings = [_coarse_scaling(np.asarray(terms[name])) for name in names]
        centres, scales = (tuple(pair[i] for pair in scalings) for i in (0, 1))
        design = replace(design, names=names, centres=centres, scales=scales)
        return design, _stack(terms, names, n_rows)

    def _check_rank(self, matrix: Float[np.ndarray, "read terms"]) -> None:
        """Refuse a term that is constant, or a linear function of the terms before it."""
        # The penalty settles whatever the data leave open about a spline's curves.
        curves = {name for smooth in self.smooths for name in smooth.names[1:]}
        checked = [place for place, name in enumerate(self.names or ()) if name not in curves]
        standardised = ((matrix - self.centres) / self.scales)[:, checked]
        names, matrix = np.array(self.names, object)[checked], matrix[:, checked]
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
        correlation = np.asarray(np.corrcoef(standardised, rowvar=False))
        for i in range(1, len(names)):
            slopes = np.linalg.solve(correlation[:i, :i], correlation[:i, i])
            if 1 - slopes @ correlation[:i, i] < _COLLINEAR * (1 + slopes @ slopes):
                raise DataError(
                    f"The term {names[i]!r} of {self.formula!r} is collinear with "
                    f"{show_some(names[:i][np.abs(slopes) > 1e-5])}, so their effects cannot be "
                    "told apart. Remove one of them."
                )

    def _check_stored(self) -> None:
        """Refuse a design from a file if its fields do not agree with its formula."""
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
            and all(is_number(x) for x in (*self.centres, *self.scales, *numbers))
            and all(scale > 0 for scale in self.scales)
            and all(type(x) in (str, bool) or is_number(x) for v in levels.values() for x in v)
        ):
            raise ModelError("its centres, scales, levels or knots are not valid")
        firsts = [x for _, by_order in self.first_values for values in by_order for x in values]
        is_lagged = dict(self.first_values).keys() <= {
            lag.source for lag in lags_among(self.columns)
        }
        if not (is_lagged and all(type(x) is str or is_number(x) for x in firsts)):
            raise ModelError("the first values of its lags are not valid")
        if sorted(self._terms(lambda name: column_of(name, []), 0)[1]) != sorted(self.names):
            raise ModelError("its terms are not those of its formula and levels")


def level_codes(designs: Iterable[Design]) -> LevelCodes:
    """Return, for each categorical column of the designs, the number that stands for each level.

    Numeric levels stand for themselves, and so does text that some term reads as a number. Other
    text is coded 0, 1, ... in the order in which the designs learned it. A lag has the codes of
    its column.
    """
    levels_of: dict[str, dict[Level, None]] = {}
    numeric: set[str] = set()
    names: dict[str, None] = {}
    for design in designs:
        numeric |= {*map(source_of, design.numeric_columns())}
        for name, levels in design.column_levels():
            levels_of.setdefault(source_of(name), {}).update(dict.fromkeys(levels))
            names |= dict.fromkeys([source_of(name), name])

    def numbers(name: str, levels: list[Level]) -> Iterable[float]:
        has_text = any(isinstance(level, str) and level != UNKNOWN_REFERENCE for level in levels)
        if has_text and name not in numeric:
            return map(float, range(len(levels)))
        return column_of(name, levels).parsed_with_words.tolist()

    codes = {
        name: dict(zip(levels, numbers(name, list(levels)), strict=True))
        for name, levels in levels_of.items()
    }
    return {name: codes[source_of(name)] for name in names}


def _positions(panel: Panel, rows: np.ndarray | slice) -> Int[np.ndarray, " read"]:
    return np.arange(panel.n_rows)[rows]


def _stack(terms: dict[str, Values], names: Sequence[str], n_rows: int) -> np.ndarray:
    return np.array([terms[name] for name in names]).reshape(len(names), n_rows).T


def _is_constant(x: Float[np.ndarray, " read"]) -> bool:
    return bool(np.ptp(x) <= 1e-13 * np.abs(x).max())


def _coarse_scaling(x: Float[np.ndarray, " read"]) -> tuple[float, float]:
    """Return a centre and a scale. The scale is a power of two, and the centre its multiple."""
    size = np.abs(x).max() or 1.0
    spread = size if _is_constant(x) else size * (x / size).std()
    scale = 2.0 ** min(round(math.log2(spread)), 1023)
    return round((x / scale).mean()) * scale, scale


def _nested(kind: type, value: Json) -> Json:
    """Return the value with all its lists and tuples, at any depth, turned into this `kind`."""
    if not isinstance(value, list | tuple):
        return value
    return cast(Json, kind(_nested(kind, item) for item in value))
