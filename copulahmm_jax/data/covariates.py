"""A formula's terms on some cells, learning levels and states or using the stored ones."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.formula import (
    MAX_TERMS,
    Apply,
    Expression,
    Factor,
    Formula,
    Is,
    Name,
    Transform,
    columns_of,
)
from copulahmm_jax.data.levels import Level, in_declared_order, levels_seen, plain
from copulahmm_jax.data.places import show, show_some
from copulahmm_jax.data.transforms import TRANSFORMS, State
from copulahmm_jax.errors import DataError, ModelError

_MOST_NUMERALS = 20
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
LEVELS_OF = "levels of "
"""Before a column's name, the key of the levels that a term such as I(sex == "M") has seen."""
UNKNOWN_REFERENCE = ""
"""Stands for a reference level that neither the data nor the coefficients name. No cell has it."""


@dataclass
class Covariates:
    """With `learning`, what `levels` and `states` lack is added to them from the cells."""

    cells: Callable[[str], Column]
    n_rows: int
    levels: dict[str, tuple[Level, ...]]
    states: dict[str, State]
    learning: bool = False
    named: Sequence[str] = ()
    """Terms that the user wrote coefficients for. Their levels count as seen."""

    def terms(self, formula: Formula) -> dict[str, Float[np.ndarray, " rows"]]:
        """Every column of the design by name, coded as if there were an intercept."""
        with np.errstate(all="ignore"):
            factors = {text: self._factor(text, f) for text, f in formula.factors.items()}
            self._check_width(formula, factors)
            terms = _combine(formula, factors, self.n_rows)
        for name, values in terms.items():
            if not np.isfinite(values).all():
                faulty = np.flatnonzero(~np.isfinite(values))
                raise self.cells(formula.columns[0]).places.error(
                    faulty, f"the term {name!r} overflows. Rescale its columns."
                )
        return terms

    def numbers(self, name: str) -> Float[np.ndarray, " rows"]:
        """A column of numbers, or of yes/no values as 1 and 0."""
        column = self._column(name)
        has_words = (np.isnan(column.parsed) & column.is_flag).any()
        return column.flags() if has_words else column.numbers()

    def _column(self, name: str) -> Column:
        column = self.cells(name)
        column.refuse(
            column.blank,
            "this covariate is missing, and covariates are not integrated out. Fill it in (for "
            "example with the last known value), or remove the subject.",
        )
        return column

    def _factor(self, text: str, factor: Expression) -> Any:
        import pandas as pd

        if isinstance(factor, Name) and self._holds_levels(text):
            factor = Factor(text, None, None)
        if not isinstance(factor, Factor):
            return self._numbers(text, factor)
        codes = self._codes(text, factor)
        return pd.Series(pd.Categorical.from_codes(codes, pd.Index(map(str, self.levels[text]))))

    def _holds_levels(self, name: str) -> bool:
        if not self.learning or name in self.levels:
            return name in self.levels
        if name in self.named or _named_levels(name, self.named):
            return name not in self.named
        return _is_factor(self._column(name))

    def _codes(self, text: str, factor: Factor) -> np.ndarray:
        column = self._column(factor.column)
        if text not in self.levels:
            if not self.learning:
                raise ModelError(f"The stored formula has no levels for {text!r}.")
            self.levels[text] = _learn_levels(column, factor, _named_levels(text, self.named))
        levels = self.levels[text]
        codes = column.match(levels)
        column.refuse(
            codes < 0,
            f"the model has not seen this level. It knows {show_some(filter(str, levels))}. "
            "Correct it, or fit the model to data that have this level.",
        )
        return codes

    def _numbers(self, text: str, expression: Expression) -> Any:
        match expression:
            case Name(name):
                return self.numbers(name)
            case Is(name, level):
                self._codes(LEVELS_OF + name, Factor(name, None, None))  # Refuses a new level.
                return (self.cells(name).match((level,)) == 0).astype(float)
            case Apply(function, arguments):
                values = function(*(self._numbers(text, inner) for inner in arguments))
            case Transform():
                values = self._transform(text, expression)
            case _:
                return expression
        values = np.asarray(values, float)
        if not np.isfinite(values).all():
            name = next(columns_of(expression), None)
            if name is None:
                raise ModelError(f"The term {text} holds a number that is not finite.")
            self.cells(name).refuse(
                ~np.asarray(np.isfinite(values).reshape(self.n_rows, -1).all(axis=1)),
                f"{text} is infinite or undefined here. Correct the cell, or change the term.",
            )
        return values

    def _transform(self, text: str, call: Transform) -> np.ndarray:
        recipe = TRANSFORMS[call.name]
        x = np.broadcast_to(self._numbers(text, call.argument), self.n_rows)
        learning = self.learning and call.key not in self.states
        if learning and self.n_rows < 2 and recipe.needs_data(**call.options):
            raise ModelError(
                f"The term {text} is learned from data, and one row is too few. Fit the model "
                "first, or write the numbers into the term, as in I(age - 60)."
            )
        try:
            if learning:
                self.states[call.key] = recipe.learn(x, **call.options)
            return recipe.apply(x, self.states[call.key], **call.options)
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(
                f"The term {text} cannot be built: {str(error).rstrip('.')}. Give it fewer degrees "
                "of freedom or other knots, or remove it."
            ) from error

    def _check_width(self, formula: Formula, factors: dict[str, Any]) -> None:
        """Refuse a design that is too wide before any of it is built."""
        widths = {
            text: len(self.levels[text]) if text in self.levels else math.prod(values.shape[1:])
            for text, values in factors.items()
        }
        most = sum(math.prod(widths[text] for text in term) for term in formula.terms)
        if most <= MAX_TERMS:
            return
        if (
            most > 10 * MAX_TERMS
            or len(_combine(formula, {text: values[:0] for text, values in factors.items()}, 0))
            > MAX_TERMS
        ):
            widest = max(widths, key=widths.__getitem__)
            raise DataError(
                f"The formula makes more than {MAX_TERMS} terms: {widest!r} alone has "
                f"{widths[widest]:,} levels or columns. Group rare levels, or drop interactions."
            )


def _is_factor(column: Column) -> bool:
    """Whether a column that a formula names bare holds levels, and not numbers or yes and no."""
    if column.is_flag.all():
        return False
    if column.categories is not None or not column.holds_objects:
        return column.categories is not None
    whole = column.whole
    values, text, _ = whole.distinct
    if all(_ISO_DATE.match(cell) for cell in text[text != ""]):
        return False
    is_text = all(isinstance(value, str) for value in values)
    if not (is_text and (whole.blank | np.isfinite(whole.parsed)).all()):
        # A stray word among numbers is a fault, not a reason to make every number a level.
        return bool(np.isnan(column.parsed).mean() > 0.5 and column.has_commas.mean() < 0.5)
    numerals = np.unique(text[text != ""])
    if len(numerals) > min(_MOST_NUMERALS, len(np.unique(numerals.astype(float)))):
        name = column.name if column.name.isidentifier() else f"`{column.name}`"
        raise DataError(
            f"Column {column.name!r} holds numbers as text ({show_some(numerals, 5)}), which may "
            f"be codes or amounts. In the formula write C({name}) for a level each, or I({name}) "
            "for one slope."
        )
    return True


def _combine(formula: Formula, factors: dict[str, Any], n_rows: int) -> dict[str, np.ndarray]:
    """Contrasts and interactions by formulaic, which only looks the finished factors up."""
    import formulaic
    import pandas as pd
    from formulaic.parser.types import Factor as Lookup
    from formulaic.parser.types import Term

    def labelled(text: str, values: Any) -> Any:
        if values.ndim == 1:
            return values
        call = formula.factors[text]
        first = 0 if isinstance(call, Transform) and call.options.get("raw") else 1
        return dict(enumerate(values.T, first))

    terms = [Term(Lookup(text, eval_method="lookup") for text in term) for term in formula.terms]
    matrix: Any = formulaic.model_matrix(
        formulaic.SimpleFormula([Term([Lookup("1", eval_method="literal")]), *terms]),
        pd.DataFrame(index=pd.RangeIndex(n_rows)),
        context={text: labelled(text, values) for text, values in factors.items()},
        na_action="ignore",
        output="numpy",
    )
    names = matrix.model_spec.column_names
    return dict(zip(names[1:], np.asarray(matrix, float).T[1:], strict=True))


def _named_levels(text: str, names: Sequence[str]) -> dict[str, bool]:
    """The levels of a factor in names such as "sex[T.M]:age", and whether each is a contrast."""
    pattern = re.compile(rf"(?:^|:){re.escape(text)}\[(T\.)?(.*?)\](?=:|$)")
    found = sorted(pair for name in names for pair in pattern.findall(name))
    return {level: bool(is_contrast) for is_contrast, level in found}


def _learn_levels(column: Column, factor: Factor, named: dict[str, bool]) -> tuple[Level, ...]:
    """The levels, with the reference first."""
    levels = list(factor.levels or in_declared_order(levels_seen(column, named), column))
    if not factor.levels:
        known = set(map(str, levels))
        as_text = any(isinstance(level, str) for level in levels)
        levels += [name if as_text else _as_level(name) for name in named if name not in known]
        levels.sort(key=lambda level: named.get(str(level), False))
    if factor.reference is not None:
        if factor.reference not in levels and (factor.levels or not named):
            raise DataError(
                f"Column {column.name!r} has no level {show(factor.reference)} to serve as the "
                f"reference. Choose one of {show_some(levels)}."
            )
        return (factor.reference, *(level for level in levels if level != factor.reference))
    if named.get(str(levels[0]), False) and not factor.levels:
        return (UNKNOWN_REFERENCE, *levels)
    return tuple(levels)


def _as_level(name: str) -> Level:
    if name in ("True", "False"):
        return name == "True"
    try:
        level = plain(float(name))
    except ValueError:
        return name
    return level if str(level) == name else name
