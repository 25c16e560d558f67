"""The choice of the kind of members over which a model's results are pooled."""

from copulahmm_jax.engine.classes import ClassMembers
from copulahmm_jax.engine.members import AbstractMembers
from copulahmm_jax.engine.random_effects import EffectMembers
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM


def kind_of_members(model: HMM) -> type[AbstractMembers] | None:
    """Return the class that makes the model's members on a block, or None for a plain model."""
    if isinstance(model, LatentClasses):
        return ClassMembers
    return EffectMembers if model.n_effects else None
