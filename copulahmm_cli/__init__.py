"""The grammar of the `copulahmm` command. `copulahmm_jax.cli` does its work.

Importing any part of `copulahmm_jax` loads JAX, which takes seconds. This package stands apart so
that help and usage errors do not wait for that.
"""

from copulahmm_cli.app import main

__all__ = ["main"]
