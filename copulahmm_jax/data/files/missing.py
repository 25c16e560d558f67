"""The words and the numbers that stand for a blank in a file."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from copulahmm_jax.data.column import parse_numbers
from copulahmm_jax.data.files.numbers import CODE

DEFAULT = ("NA", "N/A", "#N/A", "NaN", "NULL")


class Missing:
    """What the user gave as `missing`, or the default words for None."""

    def __init__(self, given: Iterable[str] | None):
        self.is_given = given is not None
        self.words = [word.strip() for word in (DEFAULT if given is None else given)]
        numbers = _as_numbers([word.replace(",", ".") for word in self.words])
        self.numbers = numbers[np.isfinite(numbers)]
        # 99 may stand for a blank score, and still be a subject.
        self.words_in_ids = [
            word for word in self.words if self.is_given and not word[:1].isdigit()
        ]

    def blank_out(self, values: Shaped[np.ndarray, " rows"]) -> Shaped[np.ndarray, " rows"]:
        """Return the values with a blank for each missing number, however that is spelled."""
        if not len(self.numbers):
            return values
        if values.dtype != object:
            is_missing = np.isin(values, self.numbers)
            return np.where(is_missing, np.nan, values) if is_missing.any() else values
        of_row, texts = pd.factorize(values)
        is_missing = np.append(np.isin(_as_numbers(texts), self.numbers), False)
        return np.where(is_missing[of_row], np.array(None), values)


def _as_numbers(texts: Iterable[str]) -> np.ndarray:
    """Return NaN for a word, and for a code such as 099, which is not 99."""
    return parse_numbers(np.array([None if re.fullmatch(CODE, t) else t for t in texts], object))
