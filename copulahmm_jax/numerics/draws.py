"""Seeds, and categorical draws with NumPy, on the host."""

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray


def draw_categories(
    rng: np.random.Generator,
    probs: Float[np.ndarray, "distributions outcomes"],
    which: Int[np.ndarray, " rows"],
) -> Int[np.ndarray, " rows"]:
    """Draw for each row an outcome from `probs[which[row]]`, never one of probability 0."""
    edges = probs[which].cumsum(1, dtype=np.float64)
    return (rng.random((len(which), 1)) >= edges / edges[:, -1:]).sum(1)


def as_seed(seed: int | PRNGKeyArray) -> int:
    """Return a whole number as it is, and a JAX key as the number that its bits spell."""
    if not isinstance(seed, jax.Array) or (seed.ndim == 0 and seed.dtype.name[:3] != "key"):
        return int(seed) if isinstance(seed, jax.Array) else seed
    words = np.asarray(jax.random.key_data(seed)).ravel()
    return int.from_bytes(words.astype(">u4").tobytes()) % 2**63
