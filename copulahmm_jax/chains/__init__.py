"""The laws of the hidden chain."""

from copulahmm_jax.chains.discrete import Initial, Transitions

__all__ = ["Initial", "Transitions"]
