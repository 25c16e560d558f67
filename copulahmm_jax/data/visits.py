"""A panel from a file of visits, with its follow-up closed, read as an earlier file was."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from copulahmm_jax.data.closing import CENSORED, DIED, GAP, STAY
from copulahmm_jax.data.follow_up import follow_up
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.provenance import Precedent
from copulahmm_jax.data.reading import read_file
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.errors import DataError, Message

if TYPE_CHECKING:
    import pandas as pd

Roles = dict[str, Any]
"""Keywords of `Panel.from_frame` and `follow_up`, and the columns to `carry_forward`."""
ROLES = ("id", "time", "state", "weight", "given", "censored", "exact", "death", "end")
ROLES += ("carry_forward",)
_FILE_ROW = "\0row of the file"


def read_with_roles(
    path: str | os.PathLike[str],
    roles: Roles,
    columns: Iterable[str] | None,
    precedent: Precedent,
    **options: Any,
) -> tuple["pd.DataFrame", Roles]:
    """Return a file's table and its roles: those given, and those of the precedent that it has.

    A role that is given as None has no column. `options` are those of `read_table`.
    """
    earlier: Roles = {**precedent.roles, **precedent.reading}
    if earlier.get("censored") == CENSORED:
        del earlier["censored"]  # A panel finds that column by itself.
    inherited = {role: earlier[role] for role in ROLES if role in earlier and role not in roles}
    chosen = {role: name for role, name in {**inherited, **roles}.items() if name is not None}
    is_followed = "death" in chosen or "end" in chosen
    if is_followed and columns is not None:
        columns = [name for name in columns if name not in (DIED, CENSORED)]
    given = {role: name for role, name in chosen.items() if role not in inherited}
    optional = named_columns(inherited) + [STAY] * is_followed
    optional += inherited.get("carry_forward", [])
    optional += [GAP, STAY] if isinstance(chosen.get("censored"), str) else []
    id, time = chosen.get("id"), chosen.get("time")
    carried = given.get("carry_forward", [])
    named = named_columns(given) + ([] if isinstance(carried, str) else [*carried])
    file = read_file(path, id, time, named, columns, optional, precedent, **options)
    table = file.frame()

    if "carry_forward" in inherited:
        present = {*map(folded, table)}
        chosen["carry_forward"] = [c for c in chosen["carry_forward"] if folded(c) in present]
    absent = {role for role in inherited if not {*named_columns({role: chosen[role]})} <= {*table}}
    if "death" in chosen and "death" not in absent:
        absent.discard("end")  # These deaths need it, so its absence is an error.
    if "death" in absent or CENSORED in map(folded, table):
        absent |= inherited.keys() & {"death", "end"}
    return table, {role: name for role, name in chosen.items() if role not in absent}


def named_columns(roles: Mapping[str, object]) -> list[str]:
    """Return the columns that the roles name. An `end` that begins with a digit is a time."""
    return [
        name
        for role, name in roles.items()
        if isinstance(name, str) and not (role == "end" and name.strip()[:1].isdigit())
    ]


def panel_with_roles(
    table: "pd.DataFrame", roles: Roles
) -> tuple[Panel, Int[np.ndarray, " file"] | slice]:
    """Return the panel, and the place of each of the table's rows among those of the panel."""
    roles = dict(roles)
    death, end = roles.pop("death", None), roles.pop("end", None)
    carried = roles.pop("carry_forward", [])
    if death is None and end is None:
        return Panel.from_frame(table, **roles).carry_forward(carried), slice(None)
    if not {"id", "time"} <= roles.keys():
        raise DataError(
            Message(
                "`death` and `end` need `id` and `time`.", "--death and --end need --id and --time."
            )
        )
    numbered = table.assign(**{_FILE_ROW: np.arange(len(table))})
    followed = follow_up(numbered, id=roles["id"], time=roles["time"], death=death, end=end)
    source = followed.pop(_FILE_ROW)
    rows = np.argsort(source.to_numpy(float, na_value=np.nan))[: len(table)]
    # Errors then name the file's rows, and for an added row the visit before it.
    followed.index = table.index[source.ffill().to_numpy(int)]
    followed.attrs = {**table.attrs, **followed.attrs}
    return Panel.from_frame(followed, **roles).carry_forward(carried), rows
