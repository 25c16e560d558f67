"""JSON that any parser reads alike, and checks on what was read."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
from jaxtyping import Float

from copulahmm_jax.errors import ModelError

# A node of a file that has not been checked yet may be anything.
Json = Any
JsonObject = dict[str, Json]

# Text holds no raw line break, so this matches only real lists.
_LIST_OF_NUMBERS = re.compile(r"\[\n([-+.,\de\snul]+)\]")


def dumps(document: Json) -> bytes:
    """Return indented JSON in UTF-8, with each list of numbers on one line."""
    text = json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False)
    return (_LIST_OF_NUMBERS.sub(lambda m: f"[{' '.join(m[1].split())}]", text) + "\n").encode()


def loads(content: bytes) -> Json:
    """Parse JSON, and refuse repeated fields and numbers that are not finite."""
    try:
        return json.loads(
            content.decode("utf-8-sig"),
            parse_float=_finite,
            parse_int=_whole,
            parse_constant=_finite,
            object_pairs_hook=_without_repeats,
        )
    except ModelError:
        raise
    except (ValueError, RecursionError) as error:
        raise ModelError(f"It is damaged, cut short or not JSON in UTF-8 ({error}).") from None


def _finite(token: str) -> float:
    if not math.isfinite(number := float(token)):
        raise ModelError(f"It holds {token:.30}, which is not a finite number.")
    return number


def _whole(token: str) -> int:
    _finite(token)
    return int(token)


def _without_repeats(pairs: list[tuple[str, Json]]) -> JsonObject:
    if len(members := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ModelError(f"It gives the field {name!r:.60} twice.")
    return members


def check_fields(
    node: Json, names: Collection[str], where: str, optional: Collection[str] = ()
) -> None:
    """Refuse a node that is not an object with all of `names`, and at most `optional` besides."""
    if not isinstance(node, dict):
        raise ModelError(f"{where} must be an object with the fields {list(names)}.")
    if unknown := [name for name in node if name not in names and name not in optional]:
        raise ModelError(f"{where} has the unknown field {unknown[0]!r:.60}.")
    if missing := [name for name in names if name not in node]:
        raise ModelError(f"{where} lacks the field {missing[0]!r}.")


def is_list_of(node: Json, *kinds: type) -> bool:
    """Return whether `node` is a list of exactly these types, so that True is no int."""
    return isinstance(node, list) and all(type(item) in kinds for item in node)


def numbers(
    node: Json, shape: tuple[int, ...], where: str, nullable: bool = False
) -> Float[np.ndarray, "*shape"]:
    """Return nested lists of numbers as an array of this shape, with NaN for null."""
    cells = np.array(node, object)
    if cells.shape != shape:
        raise ModelError(f"{where} has shape {cells.shape}, but must have {shape}.")
    if not is_list_of(cells.ravel().tolist(), int, float, *[type(None)] * nullable):
        raise ModelError(f"{where} must hold only numbers.")
    return cells.astype(np.float64)
