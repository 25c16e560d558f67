"""Drawing each subject's member, with which a simulation of a model with members begins."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from copulahmm_jax.data.lags import deepest
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.model.at_covariates import first_probabilities
from copulahmm_jax.model.classes import CLASS, LatentClasses
from copulahmm_jax.model.covariates import terms_on
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.random_effects import given_effects
from copulahmm_jax.parameters.regression import map_regressions


class Drawn(NamedTuple):
    """A plain model, the whole design as it reads it, and the subjects who are drawn from it."""

    model: HMM
    design: Panel
    is_member: Bool[np.ndarray, " subjects"]


def draw_members(
    model: HMM, design: Panel, rng: np.random.Generator
) -> tuple[list[Drawn], dict[str, np.ndarray]]:
    """Return the members that the design's subjects drew, and columns by subject that show them."""
    if not isinstance(model, LatentClasses):
        z = rng.standard_normal((design.n_subjects, model.n_effects))
        return [Drawn(given_effects(model), design.with_effects(z), np.ones(len(z), bool))], {}
    # A class goes by the first scored row.
    rows = np.minimum(design.starts + deepest(model.lags), design.lasts)
    membership = map_regressions(lambda r: r.with_design(r.learn(design, rows)), model.membership)
    probs = first_probabilities(membership, terms_on(membership, design, rows))
    below = probs.cumsum(1)[:, :-1] / probs.sum(1, keepdims=True)
    classes = (below <= rng.random((design.n_subjects, 1))).sum(1)
    drawn = [Drawn(one, design, classes == number) for number, one in enumerate(model.classes)]
    return [each for each in drawn if each.is_member.any()], {CLASS: classes}
