"""Dependence between the columns of a `Joint`."""

from copulahmm_jax.copulas.base import AbstractCopula
from copulahmm_jax.copulas.families import (
    ClaytonCopula,
    FrankCopula,
    GumbelCopula,
    JoeCopula,
    PositiveFrankCopula,
)
from copulahmm_jax.copulas.gaussian import GaussianCopula
from copulahmm_jax.copulas.rotated import Rotated
from copulahmm_jax.copulas.student import StudentTCopula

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
