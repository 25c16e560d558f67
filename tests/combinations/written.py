"""A parameter as a user may write it, and its value on a row, worked out in NumPy."""

import dataclasses

import numpy as np
from scipy import special

import copulahmm_jax as ch
from tests.oracle import log

TERMS = {"x": lambda row: row["x"], "arm[T.b]": lambda row: row["arm"] == "b"}


def _shifted_correlation(matrix, shift):
    factor = np.linalg.cholesky(matrix)
    ratios = factor / np.diagonal(factor, axis1=1, axis2=2)[..., None]
    rows = np.tril(np.sinh(np.arcsinh(ratios) + shift), -1) + np.eye(matrix.shape[-1])
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows @ rows.mT


# What a shift on the unconstrained scale does to a value in each range.
SHIFTS = {
    "real": np.add,
    "positive": lambda value, shift: value * np.exp(shift),
    "above one": lambda value, shift: 1 + (value - 1) * np.exp(shift),
    "signed": lambda value, shift: np.sinh(np.arcsinh(value) + shift),
    "probability": lambda value, shift: special.expit(special.logit(value) + shift),
    "simplex": lambda value, shift: special.softmax(log(value) + shift, -1),
    "correlation": _shifted_correlation,
}
SHIFTS["stochastic"] = SHIFTS["simplex"]


@dataclasses.dataclass(frozen=True)
class Written:
    """`held` is the mask of `fixed`, and `slopes` has a `Written` for each term of `linear`."""

    value: np.ndarray
    range: str = "real"
    held: np.ndarray | None = None
    is_shared: bool = False
    slopes: dict = dataclasses.field(default_factory=dict)
    # The standard deviation of each entry's random effect.
    random: np.ndarray | None = None

    def given(self):
        value = ch.shared(self.value) if self.is_shared else self.value
        value = value if self.held is None else ch.fixed(value, self.held)
        slopes = {term: slope.given() for term, slope in self.slopes.items()}
        return (
            ch.linear(self._formula, value, slopes or None, self.random) if self._formula else value
        )

    def blank(self):
        """With no value, unless its structure needs one."""
        slopes = self.slopes.values()
        if any(each.held is not None for each in (self, *slopes)) or not self.value.all():
            return self.given()
        value = ch.shared() if self.is_shared else None
        tie = ch.shared() if any(slope.is_shared for slope in slopes) else None
        return ch.linear(self._formula, value, tie) if slopes else value

    def at(self, row):
        shift = sum(TERMS[term](row) * slope.value for term, slope in self.slopes.items())
        return SHIFTS[self.range](self.value, shift) if self.slopes else self.value

    @property
    def _formula(self):
        terms = [term.partition("[")[0] for term in self.slopes]
        return " + ".join(terms + ["(1 | id)"] * (self.random is not None))


def mapped(change, tree):
    """A copy of a tree of dataclasses, dicts and lists, with `change` applied to each `Written`."""
    if isinstance(tree, Written):
        return change(tree)
    if dataclasses.is_dataclass(tree):
        return type(tree)(**mapped(change, vars(tree)))
    if isinstance(tree, dict):
        return {key: mapped(change, item) for key, item in tree.items()}
    return [mapped(change, item) for item in tree] if isinstance(tree, list) else tree


def nodes(tree):
    """Every dataclass in such a tree."""
    if dataclasses.is_dataclass(tree):
        yield tree
        tree = vars(tree)
    if isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from nodes(item)
