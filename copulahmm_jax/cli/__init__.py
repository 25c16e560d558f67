"""The `copulahmm` command."""

from copulahmm_jax.cli.app import main

__all__ = ["main"]
