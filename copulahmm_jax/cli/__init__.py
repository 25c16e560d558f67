"""The `copulahmm` command. Help and usage errors need only modules that do not import JAX."""

from copulahmm_jax.cli.app import main

__all__ = ["main"]
