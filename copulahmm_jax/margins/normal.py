"""Moved to `continuous`."""

from copulahmm_jax.margins.continuous import Normal as Normal
