"""The two models of the copula paper (Martino, Guatteri and Paganoni)."""

from copulahmm_jax.datasets.paper import heart_failure_model, paper_model

__all__ = ["heart_failure_model", "paper_model"]
