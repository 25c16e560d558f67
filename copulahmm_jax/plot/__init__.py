"""Matplotlib figures. Each function takes `ax=`, returns the figure and changes no global state.

Without `ax` the figure is not one of pyplot's: save it, or show it as a notebook cell's value.
"""

from copulahmm_jax.plot.convergence import convergence
from copulahmm_jax.plot.scatter import scatter
from copulahmm_jax.plot.selection import selection

__all__ = ["convergence", "scatter", "selection"]
