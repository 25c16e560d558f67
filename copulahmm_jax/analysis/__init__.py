"""What comes after a fit."""

from copulahmm_jax.analysis.resampling import Bootstrap, bootstrap
from copulahmm_jax.analysis.residuals import residuals

__all__ = ["Bootstrap", "bootstrap", "residuals"]
