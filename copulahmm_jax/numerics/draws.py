"""Categorical draws with NumPy, on the host."""

import numpy as np
from jaxtyping import Float, Int


def draw_categories(
    rng: np.random.Generator,
    probs: Float[np.ndarray, "distributions outcomes"],
    which: Int[np.ndarray, " rows"],
) -> Int[np.ndarray, " rows"]:
    """Draw for each row an outcome from `probs[which[row]]`, never one of probability 0."""
    edges = probs[which].cumsum(1, dtype=np.float64)
    return (rng.random((len(which), 1)) >= edges / edges[:, -1:]).sum(1)
