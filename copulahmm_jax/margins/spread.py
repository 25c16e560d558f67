"""What starting values and the penalty need to know of a column."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Number = Float[Array | np.ndarray, ""]
N_QUANTILES = 32
# A state this much narrower than the gaps between distinct values sits on one value.
COLLAPSED_WIDTH = 1e-3
# An M-step stops a width here, well past the point at which the collapse is reported.
SMALLEST_WIDTH = 1e-4


class Spread(NamedTuple):
    """`variance` and `resolution`, the smallest gap between values, are on the working scale."""

    variance: Number
    resolution: Number
    smallest_positive: Number
    quantiles: Float[Array | np.ndarray, " quantiles"]


def survey(values: Float[np.ndarray, " rows"], working: Float[np.ndarray, " rows"]) -> Spread:
    """Summarise a non-empty column, given in ascending order on its own and its working scale."""
    gaps, size = np.diff(working), abs(working[[0, -1]]).max()
    with np.errstate(over="ignore"):
        variance = working.var() if gaps.any() else 1.0
    # A finer gap is rounding noise beside the largest value.
    resolution = max(gaps[gaps > 0].min(), 1e-11 * size) if gaps.any() else 1.0
    places = (np.arange(N_QUANTILES) * (len(values) - 1)) // (N_QUANTILES - 1)
    smallest = values[values > 0][0] if values[-1] > 0 else 1.0
    return Spread(np.array(variance), np.array(resolution), np.array(smallest), values[places])


def variance_penalty(
    precision_ratio: Float[Array | np.ndarray, " states"],
) -> Float[Array, " states"]:
    """One pseudo-row at the overall variance, given that variance over the state's."""
    return (jnp.log(precision_ratio) - precision_ratio + 1) / 2


def narrowest_concentrated() -> float:
    """Below this width, rounding in a gamma or beta log density outweighs the data."""
    return float(jnp.finfo(float).eps) ** 0.275
