"""What a chain means for a patient: where to, how soon and how likely.

Each function gives an array for a model, and for a `Fit` a table with intervals. A chain that
depends on covariates needs their values, which are held throughout.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from copulahmm_jax.analysis.passage import Dynamics, read_horizons, time_ever
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.parameters.regression import regressions_of

if TYPE_CHECKING:
    import pandas as pd

Values = Mapping[str, Any] | None
PROBABILITY, POSITIVE = (0.0, 1.0), (0.0, np.inf)


def transition_probabilities(
    model: HMM | Fit,
    horizon: Any,
    *,
    covariates: Values = None,
    method: Method = "delta",
    level: float = 0.95,
) -> Any:
    """The probability of being in each state after `horizon`, from each state: `[from, to]`.

    `horizon` counts steps, or under `ContinuousTime` the panel's units of time. A list of
    horizons adds a first axis. An endpoint's column is the risk of having reached it.
    """
    plain = model_of(model)
    spans = read_horizons(horizon, "horizon", not plain.transitions.is_timed)

    def compute(dynamics: Dynamics) -> np.ndarray:
        matrices = dynamics.over(np.zeros(spans.size, int), spans.ravel())[0]
        return np.array(matrices).reshape(spans.shape + matrices.shape[1:])

    axes = _horizon_axis(spans) | {"from": plain.state_names, "to": plain.state_names}
    return _summary(model, covariates, compute, axes, PROBABILITY, method, level)


def sojourn(
    model: HMM | Fit, *, covariates: Values = None, method: Method = "delta", level: float = 0.95
) -> Any:
    """The mean length of one stay in each hidden state, in steps or in time: `[hidden]`."""
    hidden = _hidden(model)

    def compute(dynamics: Dynamics) -> np.ndarray:
        return 1 / dynamics.exits[0, : len(hidden)].sum(1)

    return _summary(model, covariates, compute, {"state": hidden}, POSITIVE, method, level)


def time_in_states(
    model: HMM | Fit,
    horizon: Any = None,
    *,
    covariates: Values = None,
    method: Method = "delta",
    level: float = 0.95,
) -> Any:
    """The expected time in each hidden state over all stays, from each one: `[from, state]`.

    It counts up to `horizon`, or without one for good, so a row adds up to a (restricted) life
    expectancy. In steps, the present visit is the first that counts.
    """
    hidden, is_timed = _hidden(model), model_of(model).transitions.is_timed
    spans = np.array(np.inf) if horizon is None else read_horizons(horizon, "horizon", not is_timed)

    def compute(dynamics: Dynamics) -> np.ndarray:
        if horizon is None:
            times = time_ever(dynamics.exits[0])
        else:
            times = dynamics.over(np.zeros(spans.size, int), spans.ravel(), counts_time=True)[1]
        return times.reshape(spans.shape + times.shape[-2:])[..., : len(hidden), : len(hidden)]

    axes = _horizon_axis(spans) | {"from": hidden, "state": hidden}
    return _summary(model, covariates, compute, axes, POSITIVE, method, level)


def endpoint_probabilities(
    model: HMM | Fit, *, covariates: Values = None, method: Method = "delta", level: float = 0.95
) -> Any:
    """The probability of ever reaching each endpoint, from each hidden state: `[from, to]`."""
    axes = _endpoint_axes(model)

    def compute(dynamics: Dynamics) -> np.ndarray:
        return _endings(dynamics, len(axes["from"]))[0]

    return _summary(model, covariates, compute, axes, PROBABILITY, method, level)


def time_to_endpoint(
    model: HMM | Fit, *, covariates: Values = None, method: Method = "delta", level: float = 0.95
) -> Any:
    """The mean steps or time to each endpoint among those who reach it: `[from, to]`.

    It is infinite where the endpoint cannot be reached.
    """
    axes = _endpoint_axes(model)

    def compute(dynamics: Dynamics) -> np.ndarray:
        chances, times = _endings(dynamics, len(axes["from"]))
        return np.where(chances > 0, times / chances, np.inf)

    return _summary(model, covariates, compute, axes, POSITIVE, method, level)


def model_of(source: HMM | Fit) -> HMM:
    model = source.model if isinstance(source, Fit) else source
    check_complete(model)
    return model


def checked_values(model: HMM, covariates: Any) -> Mapping[str, Any]:
    if covariates is None:
        return {}
    if not isinstance(covariates, Mapping):
        raise ModelError(f'covariates must be a dict such as {{"age": 70}}: {covariates!r:.80}.')
    if unknown := [name for name in covariates if name not in model.covariates]:
        raise ModelError(f"The model's covariates are {list(model.covariates)}, not {unknown}.")
    return covariates


def with_intervals(
    fit: Fit,
    labels: "pd.DataFrame",
    function: Callable[[HMM], np.ndarray],
    bounds: tuple[float, float],
    method: Method,
    level: float,
) -> "pd.DataFrame":
    """`labels`, which has a row for each entry that `function` gives, beside their estimates."""
    names = [
        ", ".join(f"{axis} {label}" for axis, label in row.items())
        for row in labels.to_dict("records")
    ]

    def named(model: HMM) -> dict[str, float]:
        return dict(zip(names, np.clip(function(model), *bounds).ravel(), strict=True))

    estimates = fit.estimate(named, method, level=level, bounds=bounds)
    return labels.join(estimates.drop(columns="name"))


def _summary(
    source: HMM | Fit,
    covariates: Values,
    compute: Callable[[Dynamics], np.ndarray],
    axes: dict[str, Any],
    bounds: tuple[float, float],
    method: Method,
    level: float,
) -> Any:
    model = model_of(source)
    values, regressions = checked_values(model, covariates), regressions_of(model.transitions)
    if missing := [c for each in regressions for c in each.design.columns if c not in values]:
        example = ", ".join(f"{name!r}: ..." for name in missing)
        raise ModelError(f"The chain depends on {missing}. Pass covariates={{{example}}}.")
    terms = [each.terms_at(dict(values))[None] for each in regressions]

    def function(model: HMM) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return compute(Dynamics.of(model, terms))

    if not isinstance(source, Fit):
        return function(model)
    import pandas as pd

    labels = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(False)
    if labels.duplicated().any():
        raise ModelError("horizon repeats a value. Give each one once.")
    return with_intervals(source, labels, function, bounds, method, level)


def _hidden(source: HMM | Fit) -> list[str]:
    model = model_of(source)
    return model.state_names[: model.n_states]


def _horizon_axis(spans: np.ndarray) -> dict[str, Any]:
    return {"horizon": spans} if spans.ndim else {}


def _endpoint_axes(source: HMM | Fit) -> dict[str, Any]:
    if not (endpoints := model_of(source).endpoints):
        raise ModelError('The model has no endpoints. Name them, as in HMM(..., endpoints="died").')
    return {"from": _hidden(source), "to": [endpoint.column for endpoint in endpoints]}


def _endings(dynamics: Dynamics, n_hidden: int) -> tuple[np.ndarray, np.ndarray]:
    """Each endpoint's probability, and the mean of the time to it that counts other fates as 0."""
    exits = dynamics.exits[0]
    # From a state that recurs, no endpoint is ever reached.
    times = np.nan_to_num(time_ever(exits)[:n_hidden, :n_hidden], posinf=0)
    chances = times @ exits[:n_hidden, n_hidden:]
    return np.minimum(chances, 1), times @ chances
