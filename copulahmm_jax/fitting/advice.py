"""The line of code that puts a weak prior on parameters which the data leave open."""

from collections.abc import Iterable

import numpy as np

from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.fitting.starts import mean_gap
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.constraints import (
    Correlation,
    Positive,
    Rates,
    Real,
    Simplex,
    UnitInterval,
)
from copulahmm_jax.parameters.linear import Slope
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import parameters_of, reported, stored_in

# Standard deviations: of an effect per standard deviation of its term, and of a log.
EFFECT_SPREAD, LOG_SPREAD = 1.25, 1.5
# The median rate times the mean gap.
USUAL_JUMPS = 0.3
# A solver leaves a ridge about this many times as far out as the data reach.
OVERSHOOT = 8
_TFP = "from tensorflow_probability.substrates.jax import distributions as tfd"


def prior_advice(model: HMM, paths: Iterable[str], data: Prepared, start: HMM | None = None) -> str:
    """Return the end of a sentence, with the line that fits `model` again under weak priors.

    `paths` name the parameters, as the keys of `reported` do. If these ran to infinity, `start` is
    a model from before that, on which their priors are centred.
    """
    if any(p.holds_weights for p in parameters_of(model)):
        return "."
    scales = [
        stored.design.scales[number - 1] if isinstance(p.layout.constraint, Slope) else 1.0
        for stored in stored_in(model)
        for number, p in enumerate(parameters_of(stored))
    ]
    origins = parameters_of(model if start is None else start)
    by_path = zip(reported(model), parameters_of(model), origins, scales, strict=True)
    wanted, lines = {*paths}, []
    for path, parameter, origin, scale in by_path:
        if path in wanted and (prior := _weak_prior(parameter, origin, scale, data)):
            source = "model" if lines else "fit.model"
            lines.append(f"model = ch.replace({source}, lambda m: m.{path}, ch.prior({prior}))")
    if not lines:
        return "."
    imports = [_TFP] * any("tfd." in line for line in lines)
    return ", or give it a prior: " + "; ".join([*imports, *lines, "fit = ch.fit(model, data)"])


def _weak_prior(parameter: Parameter, origin: Parameter, scale: float, data: Prepared) -> str:
    """Return a distribution for the parameter as code, or nothing if no usual one suits it."""
    layout, constraint = parameter.layout, parameter.layout.constraint
    if not layout.n_free:
        return ""
    is_slope = isinstance(constraint, Slope)
    centre = 0.0 if is_slope else float(np.median(np.asarray(origin.free)))
    if is_slope and constraint.dimensionless:
        return f"ch.Normal(0, {EFFECT_SPREAD / scale:.2g})"
    if is_slope or isinstance(constraint, Real):
        distance = abs(np.asarray(parameter.free) - centre).max() or abs(centre) or 1
        spread = distance / scale / (1 if origin is parameter else OVERSHOOT)
        return f"ch.Normal({centre:.3g}, {spread:.2g})"
    if isinstance(constraint, Positive):
        centre = np.log(USUAL_JUMPS / mean_gap(data)) if isinstance(constraint, Rates) else centre
        return f"ch.LogNormal({round(centre, 1):g}, {LOG_SPREAD})"
    if isinstance(constraint, Simplex):
        return f"tfd.Dirichlet([2.0] * {layout.shape[-1]})"
    if isinstance(constraint, Correlation):
        return f"tfd.LKJ({layout.shape[-1]}, 2.0)"
    return "ch.Beta(2, 2)" if isinstance(constraint, UnitInterval) else ""
