"""The sweep operator, which lives with the other linear algebra."""

from copulahmm_jax.numerics.triangular import sweep

__all__ = ["sweep"]
