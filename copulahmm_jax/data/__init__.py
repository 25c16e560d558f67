"""From the user's table or file to checked arrays."""

from copulahmm_jax.data.reading import read_panel, read_table

__all__ = ["read_panel", "read_table"]
