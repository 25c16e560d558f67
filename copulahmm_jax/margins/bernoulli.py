"""Moved to `discrete`."""

from copulahmm_jax.margins.discrete import expected_log_mass as expected_log_mass
from copulahmm_jax.margins.discrete import fit_odds as fit_odds
from copulahmm_jax.margins.discrete import log_masses as log_masses
