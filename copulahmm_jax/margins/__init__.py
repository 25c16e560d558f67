"""One-dimensional families, and wrappers around them."""

from copulahmm_jax.margins.base import AbstractMargin
from copulahmm_jax.margins.bernoulli import Bernoulli
from copulahmm_jax.margins.gamma import Exponential, Gamma
from copulahmm_jax.margins.normal import LogNormal, Normal
from copulahmm_jax.margins.rounded import Rounded

__all__ = ["AbstractMargin", "Bernoulli", "Exponential", "Gamma", "LogNormal", "Normal", "Rounded"]
