"""Recursions on raw arrays. Nothing here knows a model."""

from copulahmm_jax.inference.sequence import Posterior, forward_backward, viterbi

__all__ = ["Posterior", "forward_backward", "viterbi"]
