"""The random part of a formula, such as `(1 + time | id)`, as text."""

import re
from typing import NamedTuple

# Text in quotes or brackets, in which a bar or a plus is not the formula's own.
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|`[^`]*`|\|\|?|.""", re.DOTALL)


class RandomTerm(NamedTuple):
    """Which of a formula's coefficients differ by subject."""

    has_intercept: bool
    slope: str | None
    """The term with a random slope, as it was written."""
    is_correlated: bool
    subject: str

    @property
    def size(self) -> int:
        """The number of coefficients that differ by subject."""
        return self.has_intercept + (self.slope is not None)

    def __str__(self) -> str:
        terms = " + ".join(filter(None, [str(int(self.has_intercept)), self.slope]))
        return f"({terms} {'|' if self.is_correlated else '||'} {self.subject})"


def split_random(formula: str) -> tuple[str, RandomTerm | None]:
    """Return the formula without its random term, and that term.

    Raises a `ValueError` that says what to write, if the term is outside the grammar.
    """
    fixed, random = [], []
    for term in _split(formula, ("+",))[::2]:
        inner = term.strip()[1:-1] if re.fullmatch(r"\s*\(.*\)\s*", term, re.DOTALL) else ""
        pieces = _split(inner, ("|", "||"))
        if len(pieces) == 3:
            random.append(_random_term(*pieces))
        else:
            fixed.append(term)
    if len(random) > 1:
        raise ValueError(
            "it has several random terms. Write one, as (1 + time | id), or as (1 + time || id) "
            "for a slope that is independent of the intercept"
        )
    return ("+".join(fixed) or "1", random[0]) if random else (formula, None)


def _random_term(effects: str, bar: str, subject: str) -> RandomTerm:
    terms = [term.strip() for term in _split(effects, ("+",))[::2]]
    slopes, subject = [term for term in terms if term not in ("0", "1")], subject.strip()
    if not re.fullmatch(r"[\w.]+|`[^`]+`", subject):
        raise ValueError("random effects are by subject, and by nothing else. Write (1 | id)")
    if len(slopes) > 1 or not all(slopes) or ("0" in terms and ("1" in terms or not slopes)):
        raise ValueError(
            "a random term has an intercept, one slope or both. Write (1 | id), (0 + time | id) "
            "or (1 + time | id)"
        )
    has_intercept, slope = "0" not in terms, next(iter(slopes), None)
    return RandomTerm(has_intercept, slope, bar == "|" or not (has_intercept and slope), subject)


def _split(text: str, separators: tuple[str, ...]) -> list[str]:
    """Return the pieces of `text` and the separators between them, outside quotes and brackets."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if depth == 0 and token in separators:
            pieces += [token, ""]
        else:
            pieces[-1] += token
    return pieces
