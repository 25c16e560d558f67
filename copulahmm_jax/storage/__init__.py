"""Models and fits as versioned JSON files."""

from copulahmm_jax.storage.files import load, save

__all__ = ["load", "save"]
