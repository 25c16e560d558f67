"""The distribution of a row's measurements in each state."""

from copulahmm_jax.emissions import custom as custom  # Registers custom emissions' factors.
from copulahmm_jax.emissions import linear_normal as linear_normal  # Registers its closed form.
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.emissions.gated import Gated
from copulahmm_jax.emissions.joint import Joint, Product
from copulahmm_jax.emissions.missingness import Missingness
from copulahmm_jax.emissions.mixture import EmissionMixture, Mixture
from copulahmm_jax.emissions.multivariate_normal import MultivariateNormal
from copulahmm_jax.emissions.unmeasured import Unmeasured

__all__ = [
    "AbstractEmission",
    "EmissionMixture",
    "Gated",
    "Joint",
    "Missingness",
    "Mixture",
    "MultivariateNormal",
    "Product",
    "Unmeasured",
]
