"""Matplotlib figures. Each function takes `ax=`, returns the figure and changes no global state.

Without `ax` the figure is not one of pyplot's: save it, or show it as a notebook cell's value.
"""

from copulahmm_jax.plot.convergence import convergence
from copulahmm_jax.plot.effect import effect
from copulahmm_jax.plot.forest import forest
from copulahmm_jax.plot.margins import margins
from copulahmm_jax.plot.occupancy import prevalence, survival
from copulahmm_jax.plot.paths import paths
from copulahmm_jax.plot.residuals import autocorrelation, qq
from copulahmm_jax.plot.scatter import scatter
from copulahmm_jax.plot.selection import selection
from copulahmm_jax.plot.timeline import forecast, timeline
from copulahmm_jax.plot.transitions import transitions
from copulahmm_jax.plot.validation import validation

__all__ = [
    "autocorrelation",
    "convergence",
    "effect",
    "forecast",
    "forest",
    "margins",
    "paths",
    "prevalence",
    "qq",
    "scatter",
    "selection",
    "survival",
    "timeline",
    "transitions",
    "validation",
]
