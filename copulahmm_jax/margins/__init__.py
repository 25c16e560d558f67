"""One-dimensional families, and wrappers around them."""

from copulahmm_jax.margins.base import AbstractMargin
from copulahmm_jax.margins.bernoulli import Bernoulli
from copulahmm_jax.margins.beta import Beta
from copulahmm_jax.margins.categorical import Categorical
from copulahmm_jax.margins.censored import Censored
from copulahmm_jax.margins.counts import NegativeBinomial, Poisson
from copulahmm_jax.margins.from_tfp import FromTFP
from copulahmm_jax.margins.gamma import Exponential, Gamma
from copulahmm_jax.margins.inflated import ZeroInflated
from copulahmm_jax.margins.normal import LogNormal, Normal
from copulahmm_jax.margins.rounded import Rounded
from copulahmm_jax.margins.student import StudentT
from copulahmm_jax.margins.weibull import Weibull

__all__ = [
    "AbstractMargin",
    "Bernoulli",
    "Beta",
    "Categorical",
    "Censored",
    "Exponential",
    "FromTFP",
    "Gamma",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Rounded",
    "StudentT",
    "Weibull",
    "ZeroInflated",
]
