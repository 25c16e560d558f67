"""What comes after a fit."""

from copulahmm_jax.analysis.goodness import GoodnessOfFit, goodness_of_fit
from copulahmm_jax.analysis.resampling import Bootstrap, bootstrap
from copulahmm_jax.analysis.residuals import residuals

__all__ = ["Bootstrap", "GoodnessOfFit", "bootstrap", "goodness_of_fit", "residuals"]
