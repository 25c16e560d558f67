"""Arrow's arrays of text, in which a file's cells are held until they are read as values."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute
from jaxtyping import Bool

Texts: TypeAlias = pa.Array | pa.ChunkedArray
compute: Any = pyarrow.compute  # Its functions are made at import, unseen by a type checker.


def matches(texts: Texts, pattern: str) -> Bool[np.ndarray, " texts"]:
    """Return where the whole text has this pattern. A null has none."""
    return np.asarray(compute.match_substring_regex(texts, f"^(?:{pattern})$").fill_null(False))
