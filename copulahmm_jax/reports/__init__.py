"""A fit as one self-contained HTML page."""

from copulahmm_jax.reports.page import report

__all__ = ["report"]
