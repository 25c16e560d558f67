"""Labels for the entries of a model's parameters, in the words of the user's table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import jax
import numpy as np

from copulahmm_jax import margins
from copulahmm_jax.emissions import AbstractEmission, Gated, Missingness, MultivariateNormal
from copulahmm_jax.margins.mixture import AbstractMixture
from copulahmm_jax.model.hmm import HMM, Endpoint
from copulahmm_jax.parameters.part import Part, is_stored
from copulahmm_jax.plot.variables import level_text

Transform = Callable[[np.ndarray], np.ndarray]
# What a reader calls a parameter, and the monotone function that gives the number so called.
_WORDS: dict[tuple[type, str], tuple[str, Transform]] = {
    (margins.Normal, "loc"): ("mean", np.asarray),
    (margins.Normal, "scale"): ("SD", np.asarray),
    (margins.LogNormal, "loc"): ("median", np.exp),
    (margins.LogNormal, "scale"): ("geometric SD", np.exp),
    (margins.StudentT, "loc"): ("median", np.asarray),
    (margins.StudentT, "df"): ("degrees of freedom", np.asarray),
    (margins.Exponential, "rate"): ("mean", np.reciprocal),
    (margins.Gamma, "concentration"): ("gamma shape", np.asarray),
    (margins.Gamma, "rate"): ("gamma scale (mean / shape)", np.reciprocal),
    (margins.Weibull, "concentration"): ("Weibull shape", np.asarray),
    (margins.Weibull, "scale"): ("Weibull scale (63rd percentile)", np.asarray),
    (margins.Beta, "concentration1"): ("beta shape α", np.asarray),
    (margins.Beta, "concentration0"): ("beta shape β", np.asarray),
    (margins.Bernoulli, "probs"): ("probability", np.asarray),
    (margins.Poisson, "rate"): ("mean", np.asarray),
    (margins.NegativeBinomial, "concentration"): ("size (less is more dispersed)", np.asarray),
    (margins.Ordinal, "loc"): ("log odds of a higher grade", np.asarray),
    (margins.VonMises, "loc"): ("mean direction", np.asarray),
    (margins.ZeroInflated, "probs"): ("share of extra zeros", np.asarray),
    (MultivariateNormal, "loc"): ("mean", np.asarray),
}


@dataclass(frozen=True)
class Place:
    """Where in a model a parameter sits."""

    part: Part
    """The part that has the parameter as its attribute `field`."""
    field: str = ""
    endpoint: str | None = None
    branches: tuple[str, ...] = ()
    column: str | None = None
    """The column whose margin it belongs to, if any."""
    columns: tuple[str, ...] = ()
    """The columns of the emission that it belongs to."""
    is_copula: bool = False
    called: str = ""
    """The name of a quantity that is shown in its place, if one is."""

    @property
    def words(self) -> tuple[str, Transform]:
        """What to call the parameter, and the function of it that has that name."""
        return _WORDS.get((type(self.part), self.field), (self.called or self.field, np.asarray))

    @property
    def n_axes(self) -> int:
        """The number of the parameter's axes after that of the states."""
        return len(self.part.stored(self.field).layout.shape) - 1

    def label(self, index: Sequence[str], labels: Mapping[str, str]) -> str:
        """Return the label of the entry at `index`, which omits the state and has ":" for a tie."""
        entry = self._entry(index, labels)
        return f"{' and '.join(self.branches)}: {entry}" if self.branches else entry

    def _entry(self, index: Sequence[str], labels: Mapping[str, str]) -> str:
        def named(column: str) -> str:
            return labels.get(column, column)

        part = self.part
        column = part.column if isinstance(part, Gated) else self.column
        levels = list(part.branches) if isinstance(part, Gated) else getattr(part, "levels", None)
        if (
            self.field == "probs"
            and column is not None
            and levels is not None
            and index
            and index[0] != ":"
        ):
            return f"P({named(column)} = {level_text(levels[int(index[0])])})"
        if isinstance(part, AbstractMixture):
            mixed = ", ".join(map(named, [column] if column else self.columns))
            return f"P({mixed} from component {index[0]})"
        if isinstance(part, Missingness):
            columns = part.columns if index[0] == ":" else part.groups[int(index[0])]
            what = f"P(missing {', '.join(map(named, columns))})"
            if self.field == "slopes":
                return f"{what}, probit slope"
            return what + f" at visit {index[1]}" * (part.time == "visit")
        field = self.words[0]
        if column is not None:
            return f"{named(column)} {field}" + f"[{', '.join(index)}]" * bool(index)
        shape = part.stored(self.field).layout.shape[1:]
        if index and set(shape) == {len(self.columns)}:
            names = ("all" if i == ":" else named(self.columns[int(i)]) for i in index)
            return f"{'copula ' * self.is_copula}{field} of {' and '.join(names)}"
        return f"{'copula ' * self.is_copula}{field}" + f"[{', '.join(index)}]" * bool(index)


def places(model: HMM, labels: Mapping[str, str]) -> dict[str, Place]:
    """Return the place of each parameter, by the attribute path that reads it."""
    by_path = {}
    for path, stored in jax.tree.leaves_with_path(model, is_leaf=is_stored):
        if not is_stored(stored):
            continue
        node, place = model, Place(cast(Part, model))
        for key in path:
            if isinstance(key, jax.tree_util.GetAttrKey):
                place = _within(place, cast(Part, node), key.name)
                node = vars(node)[key.name]
            elif isinstance(key, jax.tree_util.SequenceKey):
                node = cast(Sequence[object], node)[key.idx]
                if place.field == "components":
                    place = replace(place, branches=(*place.branches, f"component {key.idx}"))
            else:
                place, node = (
                    _under(place, key.key, labels),
                    cast(Mapping[str, object], node)[key.key],
                )
        by_path[jax.tree_util.keystr(path).lstrip(".")] = place
    return by_path


def _within(place: Place, part: Part, field: str) -> Place:
    """Return the place one attribute deeper."""
    return replace(
        place,
        part=part,
        field=field,
        endpoint=part.column if isinstance(part, Endpoint) else place.endpoint,
        columns=tuple(part.columns) if isinstance(part, AbstractEmission) else place.columns,
        is_copula=place.is_copula or field == "copula",
    )


def _under(place: Place, key: str, labels: Mapping[str, str]) -> Place:
    """Return the place one dictionary key deeper: in a gate's branch, or a column's margin."""
    if isinstance(place.part, Gated):
        gate = labels.get(place.part.column, place.part.column)
        return replace(place, branches=(*place.branches, f"{gate} = {level_text(key)}"))
    return replace(place, column=key) if place.field == "margins" else place
