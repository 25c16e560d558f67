"""The entries of a model's parameters that covariates move: their labels, and their usual scale."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Int, PyTree

from copulahmm_jax.emissions import Gated
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.margins import LogNormal, NegativeBinomial, Ordinal
from copulahmm_jax.model.classes import CLASS, LatentClasses
from copulahmm_jax.model.hmm import HMM, Endpoint
from copulahmm_jax.model.state_masks import allowed_states
from copulahmm_jax.parameters.constraints import (
    Correlation,
    Positive,
    PositiveVector,
    Rates,
    Real,
    Simplex,
    UnitInterval,
)
from copulahmm_jax.parameters.regression import AbstractRegression, is_regression, regressions_of

Place = tuple[int, ...]
HAZARD_RATIO, ODDS_RATIO = "hazard ratio", "odds ratio"


class Regressed(NamedTuple):
    """A parameter that depends on covariates, and where it sits in its model."""

    number: int
    """Its place among `regressions_of(model)`."""
    regression: AbstractRegression
    name: str
    """The attribute path that reads it."""
    parts: list[PyTree]
    """The nodes on that path, from the model to the part that holds it."""
    keys: list[str | int]
    """The attribute, key or index that leads on from each of them."""
    in_class: int | None = None
    """The latent class that it belongs to, if it is not common. That is then the first part."""

    @property
    def is_membership(self) -> bool:
        """Whether it gives the probabilities of latent classes."""
        return self.keys[0] == "membership"

    @property
    def field(self) -> str:
        return str(self.keys[-1])

    @property
    def subject(self) -> list[str]:
        """The words for what it describes: any endpoint and branches, and its column or copula."""
        words = [] if self.in_class is None else [f"{CLASS} {self.in_class}"]
        for part, key, previous in zip(self.parts, self.keys, [None, *self.keys], strict=False):
            if isinstance(part, Endpoint | Gated):
                words.append(part.column)
            elif previous in ("margins", "branches") or key == "copula":
                words.append(str(key))
            elif previous == "components":
                words.append(f"component {key}")
        return words

    @property
    def is_chain(self) -> bool:
        """Whether it is the parameter of a built-in chain, whose entries are moves."""
        return self.keys[0] == "transitions" and self.parts[1].has_state_axes

    @property
    def kind(self) -> str:
        """What one of its coefficients is called, on its usual scale."""
        constraint, part = self.regression.layout.constraint, self.parts[-1]
        if isinstance(constraint, Rates):
            return HAZARD_RATIO
        if isinstance(constraint, Simplex | UnitInterval):
            return ODDS_RATIO
        if type(constraint) in (Positive, PositiveVector):
            is_count = isinstance(part, NegativeBinomial) and self.field == "mean"
            return "rate ratio" if self.field == "rate" or is_count else "ratio"
        if isinstance(part, Ordinal):
            return "cumulative odds ratio"
        if isinstance(constraint, Real):
            return "geometric mean ratio" if isinstance(part, LogNormal) else "difference"
        if isinstance(constraint, Correlation) and self.regression.layout.shape[-1] == 2:
            return "difference in Fisher's z"
        return "difference on the unconstrained scale"

    def labels(
        self, place: Place, reference: Place | None = None, by_phase: bool = False
    ) -> dict[str, str]:
        """Return the `state` and `outcome` of an entry, and what its odds are `against`.

        A phase has the name of its state, unless the labels are wanted `by_phase`.
        """
        if self.is_membership:
            against = "" if reference is None else f"{CLASS} {reference[0]}"
            return {"state": "", "outcome": f"{CLASS} {place[0]}", "against": against}
        (model, top), part = self.parts[:2], self.parts[-1]
        names, phases = model.state_names, model.state_map
        if self.is_chain:
            names = phases.names(names) if by_phase else [names[i] for i in phases.states]
        is_odds = self.kind == ODDS_RATIO
        if not getattr(top, "has_state_axes", True):
            against = "no" * is_odds if reference is None else str(list(reference))
            return {"state": "", "outcome": str(list(place) or "yes" * is_odds), "against": against}
        states = [self.parts[2].column] if top is model.endpoints else names
        if not isinstance(self.regression.layout.constraint, Simplex | Rates):
            outcome = f"{'yes' * is_odds}{list(place[1:]) or ''}"
            return {"state": states[place[0]], "outcome": outcome, "against": "no" * is_odds}
        levels = getattr(part, "branches", None) or getattr(part, "levels", None)
        outcomes = [*map(str, levels or names)]
        if not levels and not (self.is_chain or top is model.stored_initial):
            outcomes = [*map(str, range(self.regression.layout.shape[-1]))]
        return {
            "state": states[place[0]] if place[1:] else "",
            "outcome": outcomes[place[-1]],
            "against": "" if reference is None else outcomes[reference[-1]],
        }


def regressed_in(model: HMM) -> list[Regressed]:
    """Return the parameters of the model that depend on covariates."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=is_regression)
    found = []
    for number, (path, node) in enumerate(pair for pair in nodes if is_regression(pair[1])):
        name, owner, in_class = jax.tree_util.keystr(path)[1:], model, None
        if isinstance(model, LatentClasses) and _key(path[0]) in model.varying:
            in_class, path = _key(path[1]), (path[0], *path[2:])
            owner = model.classes[in_class]
        found.append(
            Regressed(number, node, name, _parts(owner, path), [*map(_key, path)], in_class)
        )
    return found


def rows_read(model: HMM, data: Prepared) -> list[Int[np.ndarray, " read"]]:
    """Return, for each regression of the model, the sorted rows of the panel that it reads."""
    panel = data.source.panel
    steps = np.flatnonzero(allowed_states(model, panel).steps.is_taken)
    first, moves = model.by_chain_term(panel.starts, steps)
    by_term = zip(model.terms(), [*first, *moves, *data.source.factor_rows], strict=True)
    return [np.unique(rows) for term, rows in by_term for _ in regressions_of(term)]


def places_of(is_chosen: np.ndarray) -> Iterator[Place]:
    """Yield the index of each chosen entry."""
    return map(tuple, np.argwhere(is_chosen).tolist())


def _key(key: PyTree) -> PyTree:
    return key.name if hasattr(key, "name") else key.key if hasattr(key, "key") else key.idx


def _parts(model: HMM, path: KeyPath) -> list[PyTree]:
    parts: list[PyTree] = [model]
    for key in path[:-1]:
        parts.append((vars(parts[-1]) if hasattr(key, "name") else parts[-1])[_key(key)])
    return parts
