"""Moved to `base`."""

from copulahmm_jax.margins.base import AbstractExponentialFamily as AbstractExponentialFamily
