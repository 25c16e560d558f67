"""A parameter's entries in the words of the user's table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax

from copulahmm_jax.emissions import AbstractEmission, Gated, Missingness
from copulahmm_jax.margins import ZeroInflated
from copulahmm_jax.model.hmm import HMM, Endpoint
from copulahmm_jax.parameters.part import is_stored
from copulahmm_jax.plot.variables import level_text


@dataclass(frozen=True)
class Place:
    """Where in a model a parameter sits."""

    part: Any
    """The one that has it as its attribute `field`."""
    field: str = ""
    endpoint: str | None = None
    branches: tuple[str, ...] = ()
    column: str | None = None
    """The one of which it describes the margin."""
    columns: tuple[str, ...] = ()
    """Those of the emission around it."""
    is_copula: bool = False

    def label(self, index: Sequence[str], labels: Mapping[str, str]) -> str:
        """For the entry at `index`, which is without the state, and has ":" for a tie."""
        own = self._entry(index, labels)
        return f"{' and '.join(self.branches)}: {own}" if self.branches else own

    def _entry(self, index: Sequence[str], labels: Mapping[str, str]) -> str:
        def named(column: str) -> str:
            return labels.get(column, column)

        part = self.part
        column = part.column if isinstance(part, Gated) else self.column
        levels = list(part.branches) if isinstance(part, Gated) else getattr(part, "levels", None)
        if column is not None and levels is not None and index and index[0] != ":":
            return f"P({named(column)} = {level_text(levels[int(index[0])])})"
        if isinstance(part, Missingness):
            columns = part.columns if index[0] == ":" else part.groups[int(index[0])]
            what = f"P(blank {', '.join(map(named, columns))})"
            if self.field == "slopes":
                return f"{what}, probit slope"
            return what + f" at visit {index[1]}" * (part.time == "visit")
        if column is not None:
            field = "share of extra zeros" if isinstance(part, ZeroInflated) else self.field
            return f"{named(column)} {field}" + f"[{', '.join(index)}]" * bool(index)
        shape = part.stored(self.field).layout.shape[1:]
        if index and set(shape) == {len(self.columns)}:
            names = ("all" if i == ":" else named(self.columns[int(i)]) for i in index)
            return f"{'copula ' * self.is_copula}{self.field} of {' and '.join(names)}"
        return f"{'copula ' * self.is_copula}{self.field}" + f"[{', '.join(index)}]" * bool(index)


def places(model: HMM, labels: Mapping[str, str]) -> dict[str, Place]:
    """By the attribute path that reads the parameter."""
    found = {}
    for path, stored in jax.tree.leaves_with_path(model, is_leaf=is_stored):
        if not is_stored(stored):
            continue
        node, place = model, Place(model)
        for key in path:
            if isinstance(key, jax.tree_util.GetAttrKey):
                place = _within(place, node, key.name)
                node = vars(node)[key.name]
            elif isinstance(key, jax.tree_util.SequenceKey):
                node = cast(Any, node)[key.idx]
            else:
                place, node = _under(place, key.key, labels), cast(Any, node)[key.key]
        found[jax.tree_util.keystr(path).lstrip(".")] = place
    return found


def _within(place: Place, part: Any, field: str) -> Place:
    return replace(
        place,
        part=part,
        field=field,
        endpoint=part.column if isinstance(part, Endpoint) else place.endpoint,
        columns=tuple(part.columns) if isinstance(part, AbstractEmission) else place.columns,
        is_copula=place.is_copula or field == "copula",
    )


def _under(place: Place, key: Any, labels: Mapping[str, str]) -> Place:
    if isinstance(place.part, Gated):
        gate = labels.get(place.part.column, place.part.column)
        return replace(place, branches=(*place.branches, f"{gate} = {level_text(key)}"))
    return replace(place, column=key) if place.field == "margins" else place
