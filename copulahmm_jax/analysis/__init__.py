"""What comes after a fit."""

from copulahmm_jax.analysis.resampling import Bootstrap, bootstrap

__all__ = ["Bootstrap", "bootstrap"]
