"""When two texts are spellings of one name, level or id."""

import unicodedata

PADDING = " \t\n\0\u00a0\u200b\u202f\ufeff"
"""The characters around a cell that are no part of it."""


def folded(name: str) -> str:
    """Return a name without its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
