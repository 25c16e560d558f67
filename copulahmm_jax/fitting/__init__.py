"""Starting values, solvers and the fit loop."""

from copulahmm_jax.fitting.solvers.acceleration import Anderson, Squarem
from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo
from copulahmm_jax.fitting.solvers.direct import Direct
from copulahmm_jax.fitting.solvers.gradient_em import GradientEM
from copulahmm_jax.fitting.solvers.ifm import IFM
from copulahmm_jax.fitting.solvers.minibatch import MinibatchEM
from copulahmm_jax.fitting.solvers.plain import EM, ViterbiEM
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton

__all__ = [
    "EM",
    "IFM",
    "AbstractSolver",
    "Anderson",
    "Direct",
    "GradientEM",
    "MinibatchEM",
    "QuasiNewton",
    "Squarem",
    "StepInfo",
    "ViterbiEM",
]
