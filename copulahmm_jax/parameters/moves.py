"""Formulas by move, such as `{"0->1": "age", "*->died": "age + sex"}`.

They become one formula with all their terms, whose coefficients are 0 on the moves that lack them.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.formula import Expression, Name, parse
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.layout import Layout

# Pairs of a move and its formula, as the user wrote them.
Moves = tuple[tuple[str, str], ...]
Mask = Bool[np.ndarray, "states states"]
ANY = "*"


def checked_moves(formulas: Mapping[str, str]) -> Moves:
    """Return the formulas by move, or raise if a key or a formula could suit no model."""
    moves, seen = [], {}
    for move, formula in formulas.items():
        if not isinstance(move, str) or "->" not in move or not all(_ends(move)):
            raise ModelError(
                f'{move!r:.60} is no move. Write it as "0->1", or as "*->died" with * for any '
                "state."
            )
        if (other := seen.setdefault(_ends(move), move)) != move:
            raise ModelError(f"{other!r} and {move!r} are the same move. Give it one formula.")
        moves.append((move, text := str(Design.of(formula).formula)))
        terms = _terms([text])
        for term in (term for term in terms if len(term) > 1):
            # Otherwise the coding of a factor in it would depend on the other moves' formulas.
            if any(term - {factor} not in terms for factor in term):
                raise ModelError(
                    f"The formula of {move!r} has the interaction {terms[term]} without all its "
                    f"parts. Write {terms[term].replace(':', ' * ')} or, for numbers, I(a * b)."
                )
    if len(random := {parse(formula).random for _, formula in moves} - {None}) > 1:
        raise ModelError(f"The moves have the random terms {sorted(map(str, random))}. Choose one.")
    if not _terms(formula for _, formula in moves):
        raise ModelError("No move's formula has a term. Leave `formula` out.")
    return tuple(moves)


def with_other_moves(moves: Moves) -> dict[str, str]:
    """Return the formulas by move, with an empty one for the moves that no key names."""
    has_any = any(_ends(move) == (ANY, ANY) for move, _ in moves)
    return dict(moves) | ({} if has_any else {f"{ANY}->{ANY}": "1"})


def joined_formula(moves: Moves) -> str:
    """Return the formula that has each term of the moves' formulas once."""
    return " + ".join(_terms(formula for _, formula in moves).values())


def moves_by_term(moves: Moves, names: Sequence[str], zeros: Layout) -> dict[str, Mask]:
    """Return, for each term of `joined_formula`, the moves that have it.

    `names` are the states', repeated for each phase, and `zeros` is the `structure` of the matrix.
    A move that several keys match takes the formula of the one with the fewest `*`.
    """
    if zeros.shape != (len(names), len(names)):
        raise ModelError("Formulas by move need a matrix with a row and a column for each state.")
    matched = [_matched(move, names, zeros) for move, _ in moves]
    ranks = np.array([3 - _ends(move).count(ANY) for move, _ in moves])[:, None, None] * matched
    is_chosen = (ranks > 0) & (ranks == ranks.max(0))
    for first, second in itertools.combinations(range(len(moves)), 2):
        clashes = np.argwhere(is_chosen[first] & is_chosen[second])
        if clashes.size and _terms([moves[first][1]]).keys() != _terms([moves[second][1]]).keys():
            raise ModelError(
                f"Both {moves[first][0]!r} and {moves[second][0]!r} give a formula to the move "
                f"{move_name(clashes[0], names)!r}. Add a key of that name, to say which it has."
            )
    for (move, _), is_own in zip(moves, is_chosen, strict=True):
        if not is_own.any() and _ends(move) != (ANY, ANY):
            raise ModelError(f"Every move of {move!r} has a formula of its own. Leave it out.")
    own_terms = [_terms([formula]) for _, formula in moves]
    return {
        text: is_chosen[[term in terms for terms in own_terms]].any(0)
        for term, text in _terms(formula for _, formula in moves).items()
    }


def move_name(place: Iterable[int], names: Sequence[str]) -> str:
    """Return the name of the move at this row and column, such as "0->died"."""
    return "->".join(names[state] for state in place)


def term_of(column: str, terms: Iterable[str]) -> str | None:
    """Return the term, such as `age:sex`, that gives a column, such as `age:sex[T.M]`, if any."""
    factors = {term: parse(term).terms[0] for term in terms if not term.startswith("(")}
    for term in sorted(factors, key=lambda term: -len(factors[term])):
        pattern = ":".join(re.escape(factor) + r"(\[.*\])?" for factor in factors[term])
        if re.fullmatch(pattern, column, re.DOTALL):
            return term
    return None


def may_read(column: str, formula: str, covariate: str) -> bool:
    """Return whether a column of the formula's design matrix may depend on `covariate`."""
    term = term_of(column, _terms([formula]).values())
    return term is None or covariate in parse(term).columns


def _ends(move: str) -> tuple[str, str]:
    origin, _, destination = move.partition("->")
    return origin.strip(), destination.strip()


def named_moves(move: str, names: Sequence[str]) -> Mask:
    """Return the entries of a matrix over these states that a name such as "*->died" stands for."""
    ends = _ends(move)
    if unknown := [end for end in ends if end not in (ANY, *names)]:
        raise ModelError(
            f"There is no move {move!r}, since there is no state {unknown[0]!r}. The states are "
            f"{[*dict.fromkeys(names)]}."
        )
    origin, destination = (np.array([end in (ANY, name) for name in names]) for end in ends)
    return origin[:, None] & destination[None]


def _matched(move: str, names: Sequence[str], zeros: Layout) -> Mask:
    """Return the moves that a key names and that a covariate can change, or raise if none."""
    ends, is_staying = _ends(move), np.equal.outer(np.array(names), np.array(names))
    exists = (zeros.pattern != 0) & ~is_staying
    is_named = named_moves(move, names) & exists
    if not is_named.any():
        known = ", ".join(dict.fromkeys(move_name(p, names) for p in np.argwhere(exists))) or "none"
        raise ModelError(f"There is no move {move!r} in this model. Its moves are: {known}.")
    is_reference = is_named & zeros.references
    is_movable = is_named & zeros.is_free & ~zeros.references
    if (is_reference.any() and ends[1] != ANY) or not is_movable.any():
        place = np.argwhere(is_reference if is_reference.any() else is_named)[0]
        raise ModelError(
            f"The move {move_name(place, names)!r} takes no formula. Staying is ruled out there, "
            "so it is certain, or the odds of the state's other moves are against it."
        )
    return is_movable


def _terms(formulas: Iterable[str]) -> dict[frozenset[str], str]:
    """Return each term of the formulas once, as its factors and as text that parses to it."""
    terms = {}
    for parsed in map(parse, formulas):
        for term in parsed.terms:
            text = ":".join(_quoted(factor, parsed.factors[factor]) for factor in term)
            terms.setdefault(frozenset(term), text)
        if parsed.random:
            terms.setdefault(frozenset([str(parsed.random)]), str(parsed.random))
    return terms


def _quoted(text: str, factor: Expression) -> str:
    """Return a factor's text, with the quotes or braces that parsing took off it."""
    with contextlib.suppress(ModelError):
        if parse(text).factors == {text: factor}:
            return text
    return f"`{text}`" if isinstance(factor, Name) else f"{{{text}}}"
