"""Hidden Markov models for multivariate patient histories."""

import os

import jax

from copulahmm_jax import datasets, inference, plot
from copulahmm_jax.analysis.forecasting import forecast
from copulahmm_jax.analysis.hoeffding import hoeffding_test
from copulahmm_jax.analysis.occupancy import prevalence
from copulahmm_jax.analysis.ratios import hazard_ratios, odds_ratios
from copulahmm_jax.analysis.summaries import (
    endpoint_probabilities,
    sojourn,
    time_in_states,
    time_to_endpoint,
    transition_probabilities,
)
from copulahmm_jax.analysis.selection import Selection, select
from copulahmm_jax.chains import (
    AbstractInitial,
    AbstractTransitions,
    ContinuousTime,
    Initial,
    Transitions,
)
from copulahmm_jax.copulas import *  # noqa: F403
from copulahmm_jax.data.episodes import episodes
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import (
    AbstractEmission,
    Gated,
    Joint,
    Missingness,
    MultivariateNormal,
    Product,
)
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting import *  # noqa: F403
from copulahmm_jax.analysis import *  # noqa: F403
from copulahmm_jax.data import *  # noqa: F403
from copulahmm_jax.fitting.fit import fit
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.starts import initialize
from copulahmm_jax.margins import *  # noqa: F403
from copulahmm_jax.parameters.constraints import (
    correlation,
    positive,
    positive_vector,
    real,
    real_vector,
    simplex,
    unit_interval,
)
from copulahmm_jax.parameters.jacobian import log_jacobian
from copulahmm_jax.analysis.comparison import Comparison, compare_solvers
from copulahmm_jax.parameters.linear import linear
from copulahmm_jax.parameters.network import network
from copulahmm_jax.parameters.part import parameter
from copulahmm_jax.model.batches import batches
from copulahmm_jax.model.decoding import filtered, sample_states, smoothed, viterbi
from copulahmm_jax.model.em import e_step, em_step, m_step
from copulahmm_jax.model.hmm import HMM, Endpoint
from copulahmm_jax.model.likelihood import log_likelihood
from copulahmm_jax.model.prepared import prepare
from copulahmm_jax.model.reorder import reorder_states
from copulahmm_jax.model.simulation import simulate
from copulahmm_jax.parameters.specs import fixed, shared
from copulahmm_jax.reports import report
from copulahmm_jax.storage import load, save

# No module makes an array when it is imported, so this comes in time.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

__all__ = [
    "EM",
    "HMM",
    "IFM",
    "AbstractSolver",
    "Bernoulli",
    "DataError",
    "Endpoint",
    "Exponential",
    "Fit",
    "Gamma",
    "Gated",
    "GaussianCopula",
    "Initial",
    "Joint",
    "LogNormal",
    "Missingness",
    "ModelError",
    "MultivariateNormal",
    "Normal",
    "Panel",
    "Product",
    "QuasiNewton",
    "Rounded",
    "Selection",
    "StepInfo",
    "Transitions",
    "batches",
    "datasets",
    "e_step",
    "em_step",
    "endpoint_probabilities",
    "episodes",
    "filtered",
    "fit",
    "fixed",
    "forecast",
    "hazard_ratios",
    "hoeffding_test",
    "inference",
    "initialize",
    "load",
    "log_likelihood",
    "m_step",
    "odds_ratios",
    "plot",
    "prepare",
    "prevalence",
    "reorder_states",
    "report",
    "sample_states",
    "save",
    "select",
    "shared",
    "simulate",
    "smoothed",
    "sojourn",
    "time_in_states",
    "time_to_endpoint",
    "transition_probabilities",
    "viterbi",
]
