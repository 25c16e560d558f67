"""The two sources of a formula's covariates: a table's cells, and arrays that may be traced."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.data.column import Column
from copulahmm_jax.data.formula import (
    MAX_TERMS,
    Apply,
    Equals,
    Expression,
    Factor,
    Formula,
    Name,
    Transform,
    columns_of,
    walk,
)
from copulahmm_jax.data.lags import Lag
from copulahmm_jax.data.levels import Level, in_declared_order, levels_seen, plain
from copulahmm_jax.data.places import Places, show, show_some
from copulahmm_jax.data.terms import (
    COMPARISONS,
    AbstractCovariates,
    FactorValues,
    indicator,
    multiply_out,
    term_products,
)
from copulahmm_jax.data.transforms import TRANSFORMS, State, Values, namespace
from copulahmm_jax.errors import DataError, Message, ModelError, argument

_MOST_NUMERALS = 20
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
LEVELS_OF = "levels of "
"""With a column's name after it, the key of the levels that a term like I(sex == "M") has seen."""
UNKNOWN_REFERENCE = ""
"""Stands for a reference level that neither the data nor the coefficients name. No cell has it."""


LevelCodes = Mapping[str, Mapping[Level, float]]
"""For each categorical column, the number that stands for each of its levels in an array."""


@dataclass
class TableCovariates(AbstractCovariates):
    """Covariates from a table's cells. A cell that gives no finite term is refused by its place."""

    cells: Callable[[str], Column]
    n_rows: int
    learning: bool = False
    """Whether to add to `levels` and `states` what they lack, from the cells."""
    named: Sequence[str] = ()
    """Terms that the user wrote coefficients for. Their levels count as seen."""

    def terms(self, formula: Formula) -> dict[str, Values]:
        """Return the columns of the design matrix by name."""
        with np.errstate(all="ignore"):
            factors = self.factors(formula)
            _check_width(formula, factors)
            terms = multiply_out(formula, factors)
        for name, values in terms.items():
            if len(faulty := np.flatnonzero(~np.isfinite(np.asarray(values)))):
                raise self.cells(formula.columns[0]).places.error(
                    faulty, f"the term {name!r} overflows. Rescale its columns."
                )
        return terms

    def numbers(self, name: str) -> Float[np.ndarray, " rows"]:
        """Return a column of numbers, or of yes/no values as 1 and 0."""
        column = self._complete_column(name)
        has_words = (np.isnan(column.parsed) & column.is_flag).any()
        return column.flags() if has_words else column.numbers()

    def codes(self, text: str, factor: Expression) -> Int[np.ndarray, " rows"] | None:
        if isinstance(factor, Name) and self._holds_levels(text, factor.column):
            factor = Factor(factor.column)
        if not isinstance(factor, Factor):
            return None
        if text not in self.levels:
            column = self._complete_column(factor.column)
            if not self.learning:
                raise ModelError(f"The stored formula has no levels for {text!r}.")
            self.levels[text] = _learn_levels(column, factor, _named_levels(text, self.named))
        return self.positions(factor.column, self.levels[text])

    def positions(self, name: str, levels: tuple[Level, ...]) -> Int[np.ndarray, " rows"]:
        """Return the position of each cell of a column in `levels`, which must hold them all."""
        column = self._complete_column(name)
        codes = column.match(levels)
        column.refuse(
            codes < 0,
            f"the model has not seen this level. It knows {show_some(filter(str, levels))}. "
            "Correct it, or fit the model to data that have this level.",
        )
        return codes

    def equals(self, name: str, level: str) -> Float[np.ndarray, " rows"]:
        self.codes(LEVELS_OF + name, Factor(name))  # Refuses a new level.
        return (self.cells(name).match((level,)) == 0).astype(float)

    def evaluate(self, text: str, expression: Expression) -> Values:
        values = np.asarray(super().evaluate(text, expression))
        if isinstance(expression, Apply | Transform) and not np.isfinite(values).all():
            name = next(columns_of(expression), None)
            if name is None:
                raise ModelError(f"The term {text} holds a number that is not finite.")
            self.cells(name).refuse(
                ~np.asarray(np.isfinite(values).reshape(self.n_rows, -1).all(axis=1)),
                f"{text} is infinite or undefined here. Correct the cell, or change the term.",
            )
        return values

    def transform(self, text: str, call: Transform, x: Values) -> Values:
        recipe, x = TRANSFORMS[call.name], np.broadcast_to(x, self.n_rows)
        learning = self.learning and call.key not in self.states
        if learning and self.n_rows < 2 and recipe.needs_data(**call.options):
            raise ModelError(
                f"The term {text} is learned from data, and one row is too few. Fit the model "
                "first, or write the numbers into the term, as in I(age - 60)."
            )
        with _naming_term(text):
            if learning:
                self.states[call.key] = recipe.learn(x, **call.options)
            return super().transform(text, call, x)

    def _complete_column(self, name: str) -> Column:
        column = self.cells(name)
        if lag := Lag.named(name):
            last = f"last_{lag.source}"
            column.refuse(
                column.blank,
                f"a later row reads this missing value as {name}, and lags are not integrated out. "
                + Message(
                    f"For the last known value, write table[{last!r}] = table.groupby(id_column)"
                    f"[{lag.source!r}].ffill() and use {Lag(last, lag.order).name}. Or remove the "
                    f"row, with table.dropna(subset=[{lag.source!r}]).",
                    f"For the last known value, copy the column to {last!r}, give "
                    f"{argument('carry_forward', last).command} and use "
                    f"{Lag(last, lag.order).name}. Or remove the row.",
                ),
            )
        column.refuse(
            column.blank,
            "this covariate is missing, and covariates are not integrated out. Fill it in, or "
            "remove the subject. A blank after the subject's first value can take the last known "
            "one, with "
            + Message(f"panel.carry_forward({name!r})", argument("carry_forward", name).command)
            + ".",
        )
        return column

    def _holds_levels(self, name: str, column: str) -> bool:
        if not self.learning or name in self.levels:
            return name in self.levels
        if name in self.named or _named_levels(name, self.named):
            return name not in self.named
        return _is_factor(self._complete_column(column))


@dataclass
class ArrayCovariates(AbstractCovariates):
    """Covariates from float arrays. Their values cannot be checked, so a bad one gives NaN."""

    columns: Mapping[str, Values]
    level_codes: LevelCodes
    compared: "ArrayCovariates | None" = None
    """The covariates on which comparisons are made, if not these."""

    def evaluate(self, text: str, expression: Expression) -> Values:
        if self.compared and isinstance(expression, Apply) and expression.function in COMPARISONS:
            return self.compared.evaluate(text, expression)
        return super().evaluate(text, expression)

    def numbers(self, name: str) -> Values:
        values, codes = self.columns[name], self.level_codes.get(name)
        if not codes:
            return values
        # Words such as "yes" are numbers to a formula, but may be coded as the levels of a gate.
        meanings = column_of(name, [*codes]).parsed_with_words
        if np.array_equal(meanings, [*codes.values()]):
            return values
        matches = [values == code for code in codes.values()]
        return namespace(values).select(matches, meanings.tolist(), np.nan)

    def codes(self, text: str, factor: Expression) -> Values | None:
        if text not in self.levels:
            return None
        return self._positions(next(columns_of(factor)), self.levels[text])

    def equals(self, name: str, level: str) -> Values:
        levels = self.levels[LEVELS_OF + name]
        codes = self._positions(name, levels)
        matches = np.flatnonzero(column_of(name, levels).match((level,)) == 0)
        return indicator(namespace(codes).isin(codes, matches), codes)

    def _positions(self, name: str, levels: tuple[Level, ...]) -> Values:
        """Return the position of each value of a column in `levels`, and NaN if it has none."""
        values = self.columns[name]
        xp = namespace(values)
        numbers = np.array([self.level_codes[name][level] for level in levels], values.dtype)
        if len(np.unique(numbers)) < len(numbers):
            raise ModelError(
                f"The levels of {name!r} ({show_some(levels)}) cannot be told apart in an array "
                f"of {values.dtype}. Recode the column as small whole numbers, or use a Panel."
            )
        matches = values[..., None] == numbers.reshape(*[1] * values.ndim, -1)
        return xp.where(matches.any(-1), xp.asarray(matches.argmax(-1), float), np.nan)


def column_of(name: str, values: Sequence[Level] | np.ndarray) -> Column:
    """Return these values as a column of no table."""
    array = np.asarray(values)
    array = array if array.dtype.kind in "biufmM" else np.array(values, object)
    return Column(name, array, None, Places(np.arange(len(array)), None))


def written_in(
    formula: Formula, named: Sequence[str]
) -> tuple[dict[str, tuple[Level, ...]], dict[str, State]]:
    """Return the levels and knots that a formula spells out. Refuse a term that needs data.

    `named` are the terms that have coefficients, which tell a categorical column from a number.
    """
    levels, states = {}, {}
    for text, factor in formula.factors.items():
        for part in walk(factor):
            match part:
                case Factor(column, tuple()):
                    levels[text] = _learn_levels(column_of(column, []), part, {})
                case Transform(name, _, options, key) if not TRANSFORMS[name].needs_data(**options):
                    with _naming_term(text):
                        states[key] = TRANSFORMS[name].learn(np.zeros(1), **options)
                case Transform():
                    raise _not_learned(
                        text,
                        "knots or scales",
                        "I(age - 60) or bs(age, knots=[60], lower_bound=20, upper_bound=90)",
                    )
                case Factor(column) | Name(column) if part is factor and _names_text(text, named):
                    written = part if isinstance(part, Factor) else Factor(column)
                    contrasts = _named_levels(text, named)
                    levels[text] = _learn_levels(column_of(column, []), written, contrasts)
                case Factor(column) | Equals(column):
                    raise _not_learned(text, "levels", f"C({_quoted(column)}, levels=[...])")
                case Name(column) if part is factor and _named_levels(text, named):
                    raise _not_learned(text, "levels", f"C({_quoted(column)}, levels=[...])")
    return levels, states


def _not_learned(text: str, needs: str, example: str) -> ModelError:
    return ModelError(
        f"The term {text} takes its {needs} from a table, and the model has not met one. Fit the "
        "model first, or write `model = initialize(model, panel, key)`, or spell them out in the "
        f"formula, as in {example}."
    )


@contextmanager
def _naming_term(text: str) -> Iterator[None]:
    """Turn the failure of a transform into an error that names its term."""
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"The term {text} cannot be built: {str(error).rstrip('.')}. Give it fewer degrees "
            "of freedom or other knots, or remove it."
        ) from error


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _check_width(formula: Formula, factors: Mapping[str, FactorValues]) -> None:
    """Refuse a design that is too wide before any of it is built."""
    widths = {text: factor.labels.width for text, factor in factors.items()}
    bound = sum(math.prod(widths[text] for text in term) for term in formula.terms)
    if bound > 10 * MAX_TERMS or len(term_products(formula, factors)) > MAX_TERMS:
        widest = max(widths, key=widths.__getitem__)
        raise DataError(
            f"The formula makes more than {MAX_TERMS} terms: {widest!r} alone has "
            f"{widths[widest]:,} levels or columns. Group rare levels, or drop interactions."
        )


def _is_factor(column: Column) -> bool:
    """Return whether a column named without `C()` holds levels, and not numbers or yes and no."""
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
        name = _quoted(column.name)
        raise DataError(
            f"Column {column.name!r} holds numbers as text ({show_some(numerals, 5)}), which may "
            f"be codes or amounts. In the formula write C({name}) for a level each, or I({name}) "
            "for one slope."
        )
    return True


def _named_levels(text: str, names: Sequence[str]) -> dict[str, bool]:
    """Return a factor's levels in names like "sex[T.M]:age", and whether each is a contrast."""
    pattern = re.compile(rf"(?:^|:){re.escape(text)}\[(T\.)?(.*?)\](?=:|$)")
    matches = sorted(pair for name in names for pair in pattern.findall(name))
    return {level: bool(is_contrast) for is_contrast, level in matches}


def _names_text(text: str, names: Sequence[str]) -> bool:
    """Return whether the terms name text levels of the factor, which then need no table."""
    return any(isinstance(_as_level(level), str) for level in _named_levels(text, names))


def _learn_levels(column: Column, factor: Factor, named: dict[str, bool]) -> tuple[Level, ...]:
    """Return the levels of a factor, with the reference first."""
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
    """Return the bool or number that prints as `name`, or else the text itself."""
    if name in ("True", "False"):
        return name == "True"
    try:
        level = plain(float(name))
    except ValueError:
        return name
    return level if str(level) == name else name
