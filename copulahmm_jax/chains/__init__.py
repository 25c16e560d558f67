"""The laws of the hidden chain."""

from copulahmm_jax.chains.discrete import Initial, Transitions
from copulahmm_jax.chains.stationary import Stationary

__all__ = ["Initial", "Stationary", "Transitions"]
