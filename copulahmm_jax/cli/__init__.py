"""The work behind the `copulahmm` command, whose options are in `copulahmm_cli`."""

from copulahmm_cli import main

__all__ = ["main"]
