"""Moved to `summary`."""

from copulahmm_jax.margins import summary

COLLAPSED_WIDTH = summary.COLLAPSED_WIDTH
N_QUANTILES = summary.N_QUANTILES
SMALLEST_WIDTH = summary.SMALLEST_WIDTH
Spread = summary.ColumnSummary
survey = summary.summarise_column
