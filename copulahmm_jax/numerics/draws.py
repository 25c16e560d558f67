"""Random categories, on the host."""

import numpy as np
from jaxtyping import Float, Int


def draw_categories(
    rng: np.random.Generator,
    probs: Float[np.ndarray, "laws outcomes"],
    laws: Int[np.ndarray, " rows"],
) -> Int[np.ndarray, " rows"]:
    """One outcome for each row, under that row's law. An outcome of probability 0 never comes."""
    edges = probs[laws].cumsum(1, dtype=np.float64)
    return (rng.random((len(laws), 1)) >= edges / edges[:, -1:]).sum(1)
