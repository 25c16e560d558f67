"""Moved to `wrappers`."""

from copulahmm_jax.margins.wrappers import Censored as Censored
