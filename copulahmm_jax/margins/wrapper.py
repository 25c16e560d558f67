"""Moved to `wrappers`."""

from copulahmm_jax.margins.wrappers import AbstractWrapper as AbstractWrapper
