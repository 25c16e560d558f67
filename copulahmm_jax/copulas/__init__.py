"""Dependence between the columns of a `Joint`."""

from copulahmm_jax.copulas.base import AbstractCopula
from copulahmm_jax.copulas.gaussian import GaussianCopula

__all__ = ["AbstractCopula", "GaussianCopula"]
