"""What `fit` returns."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from copulahmm_jax.fitting.summary import summarise
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Prepared

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """A fitted model and the record of its fit. All criteria are smaller-is-better."""

    model: HMM
    log_likelihood: float
    """Always the plain one, without any penalty."""
    n: float
    """The number of living visits, by weight."""
    n_subjects: float
    converged: bool
    passes: int
    """Over the data, all starts together."""
    warnings: list[str]
    solver: str
    visits: list[float]
    """The expected number of rows in each state."""
    trace_columns: dict[str, list[Any]]
    restart_columns: dict[str, list[Any]]
    data: Prepared | None = None
    """None in a fit that was loaded from a file, which holds no patient data."""
    viterbi_log_joint: Callable[[], float]
    """Called only when `icl` is wanted, since it compiles the decoder."""

    @property
    def n_parameters(self) -> int:
        return self.model.n_parameters

    @property
    def aic(self) -> float:
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.n) * self.n_parameters - 2 * self.log_likelihood

    @functools.cached_property
    def icl(self) -> float:
        """BIC minus twice the log posterior probability of the Viterbi paths."""
        return self.bic - 2 * (self.viterbi_log_joint() - self.log_likelihood)

    @property
    def history(self) -> Float[np.ndarray, " steps"]:
        """The chosen start's objective, step by step, since the penalty in force last changed."""
        return np.array(self.trace_columns["objective"])

    @property
    def trace(self) -> "pd.DataFrame":
        """`history` with the passes and seconds that the chosen start had used."""
        return _table(self.trace_columns, "iteration")

    @property
    def restarts(self) -> "pd.DataFrame":
        """How every start ended. One that was "dropped" fell behind early."""
        return _table(self.restart_columns, "start")

    def summary(self) -> str:
        """The criteria, every estimate and any warnings, as text."""
        return summarise(self)

    def __repr__(self) -> str:
        return (
            f"Fit(n_states={self.model.n_states}, log_likelihood={self.log_likelihood:.3f}, "
            f"bic={self.bic:.1f}, converged={self.converged}, warnings={len(self.warnings)})"
        )


def _table(columns: dict[str, list[Any]], index: str) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns).rename_axis(index)
