"""The law of a row's measurements in each state."""

from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.emissions.gated import Gated
from copulahmm_jax.emissions.joint import Joint
from copulahmm_jax.emissions.missingness import Missingness
from copulahmm_jax.emissions.multivariate_normal import MultivariateNormal
from copulahmm_jax.emissions.product import Product

__all__ = ["AbstractEmission", "Gated", "Joint", "Missingness", "MultivariateNormal", "Product"]
