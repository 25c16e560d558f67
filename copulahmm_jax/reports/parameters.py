"""The estimates by parameter, with those that depend on covariates at a typical subject's."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.analysis.curves import values_at_terms
from copulahmm_jax.analysis.entries import places_of, regressed_in
from copulahmm_jax.analysis.quantities import range_of
from copulahmm_jax.emissions import MultivariateNormal
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.part import reported
from copulahmm_jax.parameters.regression import regressions_of, structure
from copulahmm_jax.parameters.ties import tied_places
from copulahmm_jax.reports.blocks import Cell, Record, interval_cell, transformed
from copulahmm_jax.reports.naming import Place, Transform, places
from copulahmm_jax.reports.study import Study

Index = tuple[str, ...]
_FEW_COLUMNS = 8


class Entries(NamedTuple):
    """An attribute of the model, or the spread of its random effects."""

    path: str
    place: Place
    role: str
    """What follows the attribute's path in its name."""
    values: np.ndarray
    rows: dict[Index, Record]
    """The estimated entries, by index. A tie over an axis has ":" there."""

    def cell(
        self,
        index: tuple[int | str, ...],
        transform: Transform = np.asarray,
        show: Callable[[Record], Cell] = interval_cell,
    ) -> Cell:
        """Return the cell of an entry: its estimate, that of its tie, or else its fixed value."""
        entry = tuple(map(str, index))
        ties = ((*entry[:axis], ":", *entry[axis + 1 :]) for axis in range(len(entry)))
        for key in (entry, *ties, (":",) * len(entry)):
            if key in self.rows:
                return show(transformed(self.rows[key], transform))
        value = transform(self.values[tuple(0 if i == ":" else int(i) for i in entry)])
        return Cell("·") if value == 0 else show({"estimate": value})._replace(detail="fixed")

    def by_state(
        self, index: Index, n_states: int, transform: Transform = np.asarray
    ) -> list[Cell]:
        """Return an entry's cell in each state, or one wide cell if the states share it."""
        if (":", *index) in self.rows:
            return [self.cell((":", *index), transform)._replace(span=n_states)]
        return [self.cell((state, *index), transform) for state in range(n_states)]


def all_entries(study: Study) -> list[Entries]:
    """Return the model's parameters, but for coefficients, which are shown as effects."""
    rows: dict[str, dict[Index, Record]] = defaultdict(dict)
    for row in study.parameters[0].to_dict("records"):
        parts = re.fullmatch(r"(.*)\[([\d:, ]+)\]", row["name"], re.DOTALL)
        name, index = (parts[1], parts[2].split(", ")) if parts else (row["name"], [])
        rows[name][tuple(index)] = row
    known, typical, entries = places(study.model, study.labels), _typical(study), []
    for name, (values, layout) in reported(study.model).items():
        for group in tied_places(layout) if layout.tie_numbers is not None else ():
            keys = [tuple(map(str, place)) for place in group]
            if keys[0] in rows[name]:  # The table has a row for the first alone.
                rows[name] |= dict.fromkeys(keys, rows[name][keys[0]])
        path = name if name in known else next(p for p in known if name.startswith(f"{p}."))
        role = name.removeprefix(path)
        if role == ".baseline":
            entries.append(Entries(path, known[path], "", *typical[path]))
        elif _is_factor_of_few(known[path]):
            entries.append(_spread(study, path, known[path], has_rows=bool(rows[name])))
        elif not role.startswith(".coefficients"):
            entries.append(Entries(path, known[path], role, np.asarray(values), rows[name]))
    return entries


def _is_normal(node: object) -> bool:
    return isinstance(node, MultivariateNormal)


def _is_factor_of_few(place: Place) -> bool:
    """Return whether a parameter is a factor of a covariance that is small enough to show."""
    return _is_normal(place.part) and place.field != "loc" and len(place.columns) <= _FEW_COLUMNS


@compiled
def _covariances(model: HMM) -> list[Float[Array, "states columns columns"]]:
    nodes = jax.tree.leaves(model, is_leaf=_is_normal)
    return [node.covariance for node in nodes if _is_normal(node)]


def _spread(study: Study, path: str, place: Place, has_rows: bool) -> Entries:
    """Return the standard deviations in place of `d_factor`, or the correlations for `t_factor`."""
    normals = filter(_is_normal, jax.tree.leaves(study.model, is_leaf=_is_normal))
    number = [normal is place.part for normal in normals].index(True)
    is_scale = place.field == "d_factor"

    def array(model: HMM) -> np.ndarray:
        covariance = np.asarray(_covariances(model)[number], float)
        scales = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
        return scales if is_scale else covariance / scales[:, :, None] / scales[:, None]

    values = array(study.model)
    is_shown = np.full(values.shape, has_rows) & (is_scale or np.tri(len(place.columns), k=-1) > 0)
    bounds = (0, np.inf) if is_scale else (-1, 1)
    found = study.estimate(lambda model: array(model)[is_shown], *bounds) if has_rows else []
    rows = {tuple(map(str, p)): row for p, row in zip(places_of(is_shown), found, strict=True)}
    return Entries(
        path, replace(place, called="SD" if is_scale else "correlation"), "", values, rows
    )


def _typical(study: Study) -> dict[str, tuple[np.ndarray, dict[Index, Record]]]:
    """Return the values and the estimates of each regression at the typical covariates."""
    if not (sources := regressed_in(study.model)):
        return {}
    terms = [source.regression.terms_at(study.typical)[None] for source in sources]
    layouts = [structure(source.regression.layout) for source in sources]

    def arrays(model: HMM) -> list[np.ndarray]:
        return [a[..., 0] for a in jax.device_get(values_at_terms(regressions_of(model), terms))]

    def free(by_source: list) -> np.ndarray:
        pairs = zip(by_source, layouts, strict=True)
        return np.concatenate([np.broadcast_to(a, x.shape)[x.is_free] for a, x in pairs])

    low, high = (free([range_of(layout)[end] for layout in layouts]) for end in (0, 1))
    rows = iter(study.estimate(lambda model: free(arrays(model)), low, high))
    return {
        source.name: (values, {tuple(map(str, p)): next(rows) for p in places_of(layout.is_free)})
        for source, values, layout in zip(sources, arrays(study.model), layouts, strict=True)
    }
