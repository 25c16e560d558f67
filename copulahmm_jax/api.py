"""The public names, each of which becomes an attribute of the package when it is first used."""

from copulahmm_jax import datasets, inference, plot
from copulahmm_jax.analysis.comparison import Comparison, compare_solvers
from copulahmm_jax.analysis.curves import effect_curve
from copulahmm_jax.analysis.effects import effects
from copulahmm_jax.analysis.forecasting import forecast
from copulahmm_jax.analysis.goodness import GoodnessOfFit, goodness_of_fit
from copulahmm_jax.analysis.hoeffding import hoeffding_test
from copulahmm_jax.analysis.likelihood_ratio import LikelihoodRatioTest, likelihood_ratio_test
from copulahmm_jax.analysis.posterior import Posterior, sample_posterior
from copulahmm_jax.analysis.prevalence import prevalence
from copulahmm_jax.analysis.random_effects import random_effects
from copulahmm_jax.analysis.ratios import hazard_ratios, odds_ratios
from copulahmm_jax.analysis.resampling import Bootstrap, bootstrap
from copulahmm_jax.analysis.residuals import residuals
from copulahmm_jax.analysis.selection import Selection, select
from copulahmm_jax.analysis.summaries import (
    endpoint_probabilities,
    sojourn,
    time_in_states,
    time_to_endpoint,
    transition_probabilities,
)
from copulahmm_jax.analysis.validation import Validation, validate
from copulahmm_jax.chains import (
    AbstractInitial,
    AbstractTransitions,
    ContinuousTime,
    Initial,
    SemiMarkov,
    Transitions,
)
from copulahmm_jax.copulas import (
    AbstractCopula,
    ClaytonCopula,
    FrankCopula,
    GaussianCopula,
    GumbelCopula,
    JoeCopula,
    PositiveFrankCopula,
    Rotated,
    StudentTCopula,
)
from copulahmm_jax.data import read_panel, read_table
from copulahmm_jax.data.episodes import episodes
from copulahmm_jax.data.follow_up import follow_up
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions import (
    AbstractEmission,
    Gated,
    Joint,
    Missingness,
    Mixture,
    MultivariateNormal,
    Product,
)
from copulahmm_jax.engine.batch import Batch
from copulahmm_jax.engine.decoding import (
    filtered,
    log_emissions,
    log_likelihood,
    sample_states,
    smoothed,
    viterbi,
)
from copulahmm_jax.engine.em import e_step, em_step, m_step
from copulahmm_jax.engine.membership import class_probabilities
from copulahmm_jax.engine.minibatches import batches
from copulahmm_jax.engine.online import Belief, filter_step
from copulahmm_jax.engine.prepared import prepare
from copulahmm_jax.engine.sampling import sample
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.fit import fit
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.solvers.acceleration import Anderson, Squarem
from copulahmm_jax.fitting.solvers.base import AbstractSolver, StepInfo
from copulahmm_jax.fitting.solvers.direct import Direct
from copulahmm_jax.fitting.solvers.gradient_em import GradientEM
from copulahmm_jax.fitting.solvers.ifm import IFM
from copulahmm_jax.fitting.solvers.minibatch import MinibatchEM
from copulahmm_jax.fitting.solvers.plain import EM, ViterbiEM
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton
from copulahmm_jax.fitting.starts import initialize
from copulahmm_jax.margins import (
    AbstractMargin,
    Bernoulli,
    Beta,
    Categorical,
    Censored,
    Exponential,
    FromTFP,
    Gamma,
    LogNormal,
    NegativeBinomial,
    Normal,
    Ordinal,
    Poisson,
    Rounded,
    StudentT,
    VonMises,
    Weibull,
    ZeroInflated,
)
from copulahmm_jax.margins.base import AbstractExponentialFamily
from copulahmm_jax.margins.priors import prior
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM, Endpoint
from copulahmm_jax.model.reorder import reorder_states
from copulahmm_jax.model.simulation import simulate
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
from copulahmm_jax.parameters.linear import linear
from copulahmm_jax.parameters.log_prior import log_prior
from copulahmm_jax.parameters.modules import module
from copulahmm_jax.parameters.network import network
from copulahmm_jax.parameters.part import parameter
from copulahmm_jax.parameters.replacing import replace
from copulahmm_jax.parameters.specs import fixed, shared, tied
from copulahmm_jax.reports import report
from copulahmm_jax.storage import load, save

__all__ = [
    "EM",
    "HMM",
    "IFM",
    "AbstractCopula",
    "AbstractEmission",
    "AbstractExponentialFamily",
    "AbstractInitial",
    "AbstractMargin",
    "AbstractSolver",
    "AbstractTransitions",
    "Anderson",
    "Batch",
    "Belief",
    "Bernoulli",
    "Beta",
    "Bootstrap",
    "Categorical",
    "Censored",
    "ClaytonCopula",
    "Comparison",
    "ContinuousTime",
    "DataError",
    "Direct",
    "Endpoint",
    "Exponential",
    "Fit",
    "FrankCopula",
    "FromTFP",
    "Gamma",
    "Gated",
    "GaussianCopula",
    "GoodnessOfFit",
    "GradientEM",
    "GumbelCopula",
    "Initial",
    "JoeCopula",
    "Joint",
    "LatentClasses",
    "LikelihoodRatioTest",
    "LogNormal",
    "MinibatchEM",
    "Missingness",
    "Mixture",
    "ModelError",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Panel",
    "Poisson",
    "PositiveFrankCopula",
    "Posterior",
    "Product",
    "QuasiNewton",
    "Rotated",
    "Rounded",
    "Selection",
    "SemiMarkov",
    "Squarem",
    "StepInfo",
    "StudentT",
    "StudentTCopula",
    "Transitions",
    "Validation",
    "ViterbiEM",
    "VonMises",
    "Weibull",
    "ZeroInflated",
    "batches",
    "bootstrap",
    "class_probabilities",
    "compare_solvers",
    "correlation",
    "datasets",
    "e_step",
    "effect_curve",
    "effects",
    "em_step",
    "endpoint_probabilities",
    "episodes",
    "filter_step",
    "filtered",
    "fit",
    "fixed",
    "follow_up",
    "forecast",
    "goodness_of_fit",
    "hazard_ratios",
    "hoeffding_test",
    "inference",
    "initialize",
    "likelihood_ratio_test",
    "linear",
    "load",
    "log_emissions",
    "log_jacobian",
    "log_likelihood",
    "log_prior",
    "m_step",
    "module",
    "network",
    "odds_ratios",
    "parameter",
    "plot",
    "positive",
    "positive_vector",
    "prepare",
    "prevalence",
    "prior",
    "random_effects",
    "read_panel",
    "read_table",
    "real",
    "real_vector",
    "reorder_states",
    "replace",
    "report",
    "residuals",
    "sample",
    "sample_posterior",
    "sample_states",
    "save",
    "select",
    "shared",
    "simplex",
    "simulate",
    "smoothed",
    "sojourn",
    "tied",
    "time_in_states",
    "time_to_endpoint",
    "transition_probabilities",
    "unit_interval",
    "validate",
    "viterbi",
]
