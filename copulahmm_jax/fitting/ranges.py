"""The ranges of the numbers that a model was fitted to, and the new values far outside them."""

import math

import numpy as np
from jaxtyping import Bool

from copulahmm_jax.data.held_back import whole_of
from copulahmm_jax.data.lags import source_of
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.prepared import Prepared, panel_of
from copulahmm_jax.fitting.codes import measured_levels
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import regressions_of

Ranges = dict[str, tuple[float, float]]
# A value is far outside a range if it passes an end by this share of the width.
FAR = 0.25


def ranges_of(model: HMM, data: Panel | Prepared) -> Ranges | None:
    """Return the range of each measurement and covariate that the model reads as a number.

    It is None if the data span hosts, each of which sees only its own.
    """
    if isinstance(data, Prepared) and data.executor.spans_hosts:
        return None
    columns = [*{*model.measured_columns} - dict(measured_levels(model)).keys()]
    columns += [source_of(c) for r in regressions_of(model) for c in r.design.numeric_columns()]
    panel, ranges = whole_of(panel_of(data)), {}
    for column in filter(panel.has_column, sorted({*columns})):
        values = panel.parsed(column)
        values = values if (is_finite := np.isfinite(values)).all() else values[is_finite]
        if values.size:
            ranges[column] = _rounded_outwards(float(values.min()), float(values.max()))
    return ranges


def is_far_outside(values: np.ndarray, low: float, high: float) -> Bool[np.ndarray, "..."]:
    """Return where the values lie far outside a range. A positive one is also judged in logs."""
    margin = FAR * (high - low)
    least = max(low - margin, low * (low / high) ** FAR) if low > 0 else low - margin
    return (values < least) | (values > high + margin)


def _rounded_outwards(low: float, high: float) -> tuple[float, float]:
    """Return the ends to two digits of the width, so that they do not give a patient's value."""

    def rounded_up(end: float) -> float:
        size = min(abs(end), high - low or math.inf)
        if not 1e-300 < size < 1e300:
            return end
        power = math.floor(math.log10(size)) - 1
        return max(float(f"{math.ceil(round(end / 10.0**power, 6))}e{power}"), end)

    return 0.0 - rounded_up(-low), rounded_up(high)
