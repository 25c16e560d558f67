"""Dependence between the columns of a `Joint`."""

from copulahmm_jax.copulas.archimedean import (
    ClaytonCopula,
    FrankCopula,
    GumbelCopula,
    JoeCopula,
    PositiveFrankCopula,
)
from copulahmm_jax.copulas.base import AbstractCopula
from copulahmm_jax.copulas.elliptical import GaussianCopula, StudentTCopula
from copulahmm_jax.copulas.rotated import Rotated

__all__ = [
    "AbstractCopula",
    "ClaytonCopula",
    "FrankCopula",
    "GaussianCopula",
    "GumbelCopula",
    "JoeCopula",
    "PositiveFrankCopula",
    "Rotated",
    "StudentTCopula",
]
