"""Renumbering latent classes, and the states within each."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.model.at_covariates import first_probabilities
from copulahmm_jax.model.classes import LatentClasses, are_equal
from copulahmm_jax.model.covariates import terms_on
from copulahmm_jax.model.reorder import alike_sets, description, state_moves
from copulahmm_jax.parameters.part import map_parameters, parameters_of, with_parameters

Order = Int[np.ndarray, " classes"]


def take_classes(model: LatentClasses, order: Order) -> LatentClasses:
    """Return the model whose class i is the one that was `order[i]`, with renormalised odds."""
    membership = map_parameters(
        lambda p: p.rearranged(lambda values: values[order], "The classes' probabilities"),
        model.membership,
    )
    classes = model.classes
    taken = model.with_classes([classes[number] for number in order])
    return taken.replace(membership=membership, n_classes=len(order))


def interchangeable_classes(model: LatentClasses) -> list[list[int]]:
    """Return the sets of classes that nothing in `model`, as the user wrote it, tells apart."""
    membership, classes = parameters_of(model.membership), model.classes
    is_tied = any(p.layout.tie_numbers is not None for p in membership)
    written = np.concatenate([description(p) for p in membership], -1)

    def are_alike(first: int, second: int) -> bool:
        is_even = np.allclose(written[first], written[second], 1e-12, 0, equal_nan=True)
        return is_even and not is_tied and are_equal(classes[first], classes[second])

    return alike_sets(model.n_classes, are_alike)


def class_sizes(model: LatentClasses, panel: Panel) -> Float[np.ndarray, " classes"]:
    """Return the number of the panel's subjects that each class expects, from their covariates."""
    probs = first_probabilities(model.membership, terms_on(model.membership, panel, panel.starts))
    return panel.weight @ np.broadcast_to(probs, (panel.n_subjects, model.n_classes))


class Labels(NamedTuple):
    """New numbers: class i is the one that was `classes[i]`, with its states in `states[i]`."""

    classes: Order
    states: Int[np.ndarray, "classes states"]

    @staticmethod
    def swaps(
        model: LatentClasses, classes: Sequence[Sequence[int]], states: Sequence[Sequence[int]]
    ) -> Iterator["Labels"]:
        """Yield each swap within these sets: of two classes, or of two states of one class."""

        def same() -> Labels:
            by_class = np.tile(np.arange(model.n_states), (model.n_classes, 1))
            return Labels(np.arange(model.n_classes), by_class)

        for pair in (pair for alike in classes for pair in itertools.combinations(alike, 2)):
            (labels := same()).classes[[*pair]] = pair[::-1]
            yield labels
        pairs = [pair for alike in states for pair in itertools.combinations(alike, 2)]
        for number, pair in itertools.product(range(model.n_classes * model.has_own_states), pairs):
            (labels := same()).states[number, [*pair]] = pair[::-1]
            yield labels

    def moved(self, model: LatentClasses, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Return arrays in the shapes of the model's parameters, under these labels."""
        filled, classes = with_parameters(model, arrays), []
        for number, order in zip(self.classes, self.states, strict=True):
            leaves, structure = jax.tree.flatten(filled.classes[number])
            pairs = zip(state_moves(model.template, order), leaves, strict=True)
            classes.append(structure.unflatten([np.asarray(move(leaf)) for move, leaf in pairs]))
        membership = jax.tree.map(lambda values: values[self.classes], filled.membership)
        return jax.tree.leaves(filled.with_classes(classes).replace(membership=membership))
