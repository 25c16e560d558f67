"""The levels that a column holds, and their order."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from decimal import Decimal
from typing import cast

import numpy as np

from copulahmm_jax.data.column import FLAG_WORDS, Column, parse_numbers
from copulahmm_jax.data.places import show_some
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.errors import Message

Level = str | int | float | bool


def levels_seen(column: Column, declared: Collection[str] = ()) -> list[Level]:
    """Return the levels of cells that are not blank: by value if all are numbers, else as text.

    Two spellings of one level are refused, unless levels are `declared` or the column has its own.
    """
    if not column.holds_objects:
        numbers = column.numbers()
        seen = np.unique(column.values if column.values.dtype.kind in "biu" else numbers)
        return list(map(plain, seen))
    values, text, _ = column.distinct
    if all(isinstance(v, int | float | Decimal | np.number | np.bool_) for v in values[:-1]):
        return sorted(set(map(plain, values[:-1])))
    levels = sorted(set(text[:-1].tolist()))
    numbers = parse_numbers(np.array(levels, object))
    if not declared and column.categories is None:
        # 1 and 1.0 are one level, but among codes with decimals 250.0 is not 250.00.
        are_whole = (numbers == np.floor(numbers)).all()
        keys = [level.partition(".")[0] if are_whole else folded(level) for level in levels]
        _refuse_spellings(column, levels, keys)
    if np.isfinite(numbers).all():
        return [levels[i] for i in np.argsort(numbers, stable=True)]
    if _are_flags(levels):
        levels.sort(key=lambda level: FLAG_WORDS[level.lower()])
    return [*levels]


def in_declared_order(levels: Sequence[Level], column: Column) -> list[Level]:
    """Return the levels in the order of the column's categories, if it has any."""
    declared = {str(plain(level)).strip(): i for i, level in enumerate(column.categories or ())}
    return sorted(levels, key=lambda level: declared.get(str(level), 0))


def have_own_order(levels: Sequence[Level]) -> bool:
    """Return whether the levels have a natural order: they are numbers, or no and yes."""
    return _are_flags(levels) or bool(np.isfinite(parse_numbers(np.array(levels, object))).all())


def are_codes(levels: Iterable[Hashable]) -> bool:
    """Return whether the levels must stay text, as 250.1 must beside 250.10 or V10."""
    texts = [level for level in levels if isinstance(level, str) and level]
    numbers = parse_numbers(np.array(texts, object))
    return not _are_flags(texts) and len({*numbers[np.isfinite(numbers)]}) < len(texts)


def plain(value: Hashable) -> Level:
    """Return a Python scalar. 2.0 becomes 2, so that a blank elsewhere renames no level."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float | Decimal):
        return int(value) if float(value).is_integer() else float(value)
    return cast(Level, value)


def _are_flags(levels: Sequence[Level]) -> bool:
    return all(str(level).lower() in FLAG_WORDS for level in levels)


def _refuse_spellings(column: Column, levels: list[str], keys: list[str]) -> None:
    """Raise if two levels have the same key, and point to the rarer spelling."""
    spellings: dict[str, list[str]] = {}
    for level, key in zip(levels, keys, strict=True):
        spellings.setdefault(key, []).append(level)
    if not (clashes := [group for group in spellings.values() if len(group) > 1]):
        return
    texts = column.distinct.text.astype(object)[column.distinct.of_row]
    rarest = min(clashes[0], key=lambda level: np.sum(texts == level))
    column.refuse(
        texts == rarest,
        f"a level is spelled in several ways ({'; '.join(map(show_some, clashes[:10]))}). Spell "
        "each in one way. If they are different levels, list them all, as in "
        f"C({column.name}, levels=[...]) or "
        + Message("Categorical(levels=[...]).", "with --levels."),
    )
