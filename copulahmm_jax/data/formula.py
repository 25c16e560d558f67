"""The grammar of formulas. formulaic expands the terms; nothing in one is ever run as Python."""

import ast
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from copulahmm_jax.data.lags import MAX_LAG, Lag
from copulahmm_jax.data.levels import Level
from copulahmm_jax.data.random_terms import RandomTerm, split_random
from copulahmm_jax.data.transforms import SMOOTH, TRANSFORMS, Option
from copulahmm_jax.errors import ModelError

if TYPE_CHECKING:
    from formulaic.parser import types as syntax

MAX_TERMS = 200
_MAX_CHARACTERS = 4000
_MAX_DEPTH = 20
_MAX_EXPANSION = 10_000
_MAX_INTERACTION = 6

FUNCTIONS = {
    "I": np.positive,
    **{
        name: getattr(np, name)
        for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tanh")
    },
}
PAIRWISE = {"minimum": np.minimum, "maximum": np.maximum}
_OPERATORS = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")


class Name(NamedTuple):
    """A column of the user's table."""

    column: str


class Factor(NamedTuple):
    """`C(column)`: a column of levels, whatever its type."""

    column: str
    levels: tuple[Level, ...] | None = None
    reference: Level | None = None


class Equals(NamedTuple):
    """The comparison `column == "level"`."""

    column: str
    level: str


class Apply(NamedTuple):
    """A NumPy function of numbers, cell by cell."""

    function: np.ufunc
    arguments: tuple["Expression", ...]


class Transform(NamedTuple):
    """One of `TRANSFORMS`, which learns a state from the data and keeps it under `key`."""

    name: str
    argument: "Expression"
    options: dict[str, Option]
    key: str


Expression = float | Name | Factor | Equals | Apply | Transform


class Formula(NamedTuple):
    """A parsed formula. Each term is a product of factors, which are known by their text."""

    terms: tuple[tuple[str, ...], ...]
    factors: dict[str, Expression]
    random: RandomTerm | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the formula reads, each once."""
        columns = (column for factor in self.factors.values() for column in columns_of(factor))
        return tuple(dict.fromkeys(columns))

    @property
    def smooths(self) -> dict[str, Transform]:
        """The factors that are penalised splines."""
        factors = self.factors.items()
        return {text: f for text, f in factors if isinstance(f, Transform) and f.name == SMOOTH}


class _Refusal(Exception):
    """Why a formula is outside the grammar."""


def walk(expression: Expression) -> Iterator[Expression]:
    """Yield an expression and all the expressions inside it."""
    yield expression
    match expression:
        case Transform():
            yield from walk(expression.argument)
        case Apply():
            for argument in expression.arguments:
                yield from walk(argument)


def columns_of(expression: Expression) -> Iterator[str]:
    """Yield the columns that an expression reads."""
    return (part.column for part in walk(expression) if isinstance(part, Name | Factor | Equals))


@lru_cache(maxsize=256)
def parse(formula: str) -> Formula:
    """Return the terms of `formula` without the intercept. Refuse anything outside the grammar."""
    from formulaic.errors import FormulaicError

    try:
        return _parse(formula)
    except _Refusal as refusal:
        problem = str(refusal)
    except (FormulaicError, SyntaxError, ValueError, ArithmeticError, RecursionError) as error:
        problem = (
            f"it cannot be read ({str(error).partition(chr(10))[0].rstrip('.')}). Write it like "
            "'age + sex + age:sex', with back quotes around a name such as `blood pressure`"
        )
    shown = formula if len(formula) <= 200 else formula[:197] + "..."
    raise ModelError(f"The formula {shown!r} is not allowed: {problem}.")


def _parse(formula: str) -> Formula:
    import formulaic
    from formulaic.parser import DefaultFormulaParser

    if len(formula) > _MAX_CHARACTERS:
        raise _Refusal(f"it is longer than {_MAX_CHARACTERS} characters")
    right_side = formula.strip().removeprefix("~")
    if not right_side.strip():
        raise _Refusal("it is empty. Write '1' for no covariates")
    try:
        right_side, random = split_random(right_side)
    except ValueError as error:
        raise _Refusal(str(error)) from None
    try:
        tree = DefaultFormulaParser().get_ast(right_side)
    except AttributeError:  # How formulaic fails on a bracket that closes one of another kind.
        raise _Refusal("its brackets do not match") from None
    if _expansion(tree) > _MAX_EXPANSION:
        raise _too_many_terms()
    terms = list(formulaic.SimpleFormula.from_spec(right_side))
    if not terms or str(terms[0]) != "1":
        raise _Refusal("the baseline is the intercept and cannot be removed. Drop '0 +' or '- 1'")
    if len(terms) > MAX_TERMS + 1 or max(len(term.factors) for term in terms) > _MAX_INTERACTION:
        raise _too_many_terms()
    parsed = Formula(
        tuple(tuple(factor.expr for factor in term.factors) for term in terms[1:]),
        {factor.expr: _factor(factor) for term in terms[1:] for factor in term.factors},
        random,
    )
    if random and random.slope:
        slope = _parse(random.slope)
        if len(slope.terms) != 1 or slope.random or slope.smooths:
            raise _Refusal(f"the slope of {random} must be one plain term, such as time")
        if slope.terms[0] not in parsed.terms:
            raise _Refusal(
                f"a random slope varies about a mean one. Write '{random.slope} + {random}'"
            )
    if any(len(parsed.smooths.keys() & term) > 1 for term in parsed.terms):
        raise _Refusal("a term may hold only one s(). Add them, or write cr(z, df=3) for one")
    return parsed


def _too_many_terms() -> _Refusal:
    return _Refusal(
        f"it has more than {MAX_TERMS} terms, or an interaction of more than {_MAX_INTERACTION} "
        "columns. Use fewer interactions"
    )


def _expansion(node: object) -> int:
    """Return a bound on the number of terms that formulaic would make, without making them."""
    from formulaic.parser.types import ASTNode

    if not isinstance(node, ASTNode):
        return 1
    arguments = list(node.args)
    sizes = [_expansion(argument) for argument in arguments]
    match node.operator.symbol:
        case "+" | "-" | "/" | "in":
            size = sum(sizes)
        case ":":
            size = math.prod(sizes)
        case "*":
            size = math.prod(sizes) + sum(sizes)
        case "**" | "^" if str(arguments[1]) in map(str, range(1, _MAX_INTERACTION + 1)):
            size = sizes[0] ** int(str(arguments[1]))
        case "**" | "^":
            raise _Refusal(f"a power of terms must be a whole number up to {_MAX_INTERACTION}")
        case "|":
            raise _Refusal("a random term is added in brackets of its own, as in 'age + (1 | id)'")
        case symbol:
            raise _Refusal(f"{symbol!r} has no meaning here. List the covariates alone")
    if size > _MAX_EXPANSION:
        raise _too_many_terms()
    return size


def _factor(factor: "syntax.Factor") -> Expression:
    if factor.eval_method.value == "lookup":
        return Name(factor.expr)
    parser = _FactorParser(factor.expr)
    expression = parser.read(parser.root, depth=0)
    if not any(columns_of(expression)):
        raise _Refusal(f"{factor.expr} names no column. Write arithmetic as I(2 * age)")
    return expression


class _FactorParser:
    """Turns the Python syntax of one factor into an `Expression`."""

    def __init__(self, text: str):
        self.text = text
        self.quoted: dict[str, str] = {}
        # How many rows back the columns now being read lie, so that lag(log(y)) is log(lag(y)).
        self.rows_back = 0
        self.root = ast.parse(_QUOTED.sub(self._alias, text).strip(), mode="eval").body

    def _alias(self, match: re.Match[str]) -> str:
        """Return an identifier that stands for a back-quoted name. A string stays as it is."""
        if match[1]:
            return match[1]
        alias = f"_{len(self.quoted)}"
        while alias in self.text:
            alias += "_"
        self.quoted[alias] = match[2]
        return alias

    def _name(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return self.quoted.get(name, name)
            case ast.Attribute(owner, name):
                return f"{self._name(owner)}.{name}"
        raise self._unknown()

    def _column(self, node: ast.expr) -> str:
        """Return the column that a name, or the lag of one, stands for."""
        if isinstance(node, ast.Call) and self._name(node.func) == "lag":
            with self._inside_lag(node) as inner:
                return self._column(inner)
        return Lag(self._name(node), self.rows_back).name if self.rows_back else self._name(node)

    @contextmanager
    def _inside_lag(self, call: ast.Call) -> Iterator[ast.expr]:
        match call.args, call.keywords:
            case [inner], []:
                order = 1
            case [inner, ast.Constant(int(order))], [] if order >= 1:
                pass
            case _:
                raise _Refusal("lag takes a column and a number of rows from 1, as in lag(y, 2)")
        self.rows_back += order
        if self.rows_back > MAX_LAG:
            raise _Refusal(f"a lag reaches back at most {MAX_LAG} rows")
        yield inner
        self.rows_back -= order

    def _unknown(self) -> _Refusal:
        known = ", ".join(["C", "lag", *TRANSFORMS, *FUNCTIONS, *PAIRWISE])
        return _Refusal(
            f"{self.text} is not a known kind of term. Use columns, numbers, + - * / **, "
            f"comparisons and the functions {known}, or compute the column in the table"
        )

    def read(self, node: ast.expr, depth: int) -> Expression:
        """Return the expression of a syntax node that lies `depth` levels below the factor."""
        if depth > _MAX_DEPTH:
            raise _Refusal(f"a term is nested more than {_MAX_DEPTH} deep")

        def apply(function: np.ufunc, *nodes: ast.expr) -> Apply:
            return Apply(function, tuple(self.read(inner, depth + 1) for inner in nodes))

        match node:
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.Name() | ast.Attribute():
                name = Name(self._column(node))
                return name if depth or self.rows_back else Apply(np.positive, (name,))
            case ast.Call(ast.Name("lag")):
                with self._inside_lag(node) as inner:
                    return self.read(inner, depth)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str(level))]):
                return Apply(_OPERATORS[type(op)], (Equals(self._column(left), level), 1.0))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return apply(_OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], operand)
            case ast.Call(function, [first, *rest], keywords):
                name = self._name(function).removeprefix("np.")
                if name in FUNCTIONS and not rest and not keywords:
                    return apply(FUNCTIONS[name], first)
                if name in PAIRWISE and len(rest) == 1 and not keywords:
                    return apply(PAIRWISE[name], first, *rest)
                if name == "C" and not depth:
                    return self._levels(self._column(first), rest, keywords)
                if name in TRANSFORMS and not (depth and TRANSFORMS[name].is_basis):
                    options = self._options(name, rest, keywords)
                    key = f"{self.text} at {node.col_offset}" if depth else self.text
                    return Transform(name, self.read(first, depth + 1), options, key)
        raise self._unknown()

    def _literal(self, node: ast.expr) -> Option:
        match node:
            case ast.Constant(str() | int() | float() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(self._literal, items))
        raise self._unknown()

    def _level(self, node: ast.expr) -> Level:
        if isinstance(level := self._literal(node), tuple):
            raise _Refusal(f"in {self.text}, a level must be a number or text")
        return level

    def _options(
        self, name: str, rest: list[ast.expr], keywords: list[ast.keyword]
    ) -> dict[str, Option]:
        checks = TRANSFORMS[name].options
        written = [*zip(checks, rest, strict=False), *((k.arg, k.value) for k in keywords)]
        nodes = {str(option): node for option, node in written}
        options = {
            option: self._literal(node)
            for option, node in nodes.items()
            if not (isinstance(node, ast.Constant) and node.value is None)
        }
        if len(nodes) != len(rest) + len(keywords) or nodes.keys() - checks.keys():
            raise _Refusal(
                f"{name} takes a column and these options: {', '.join(checks) or 'none'}"
            )
        for option, value in options.items():
            if not checks[option].holds(value):
                raise _Refusal(f"in {self.text}, {option} must be {checks[option].wanted}")
        return options

    def _levels(self, column: str, rest: list[ast.expr], keywords: list[ast.keyword]) -> Factor:
        levels = reference = None
        for option, node in [
            *(("contrasts", n) for n in rest),
            *((k.arg, k.value) for k in keywords),
        ]:
            match option, node:
                case "levels", ast.List(items) | ast.Tuple(items):
                    levels = tuple(map(self._level, items))
                case "contrasts", (
                    ast.Call(coding, [base], [])
                    | ast.Call(coding, [], [ast.keyword("base" | "reference", base)])
                ) if self._name(coding) in ("contr.treatment", "Treatment"):
                    reference = self._level(base)
                case _:
                    raise _Refusal(
                        "C takes a column, levels=[...] and contr.treatment(reference level)"
                    )
        if levels is not None and len(set(map(str, levels))) < max(len(levels), 2):
            raise _Refusal(f"{self.text} needs two or more levels, each given once")
        return Factor(column, levels, reference)
