"""What a chain means for a patient: where to, how soon and how likely.

Each function returns an array for a model, and for a `Fit` a table with intervals. A chain that
depends on covariates needs their values at the start, from which those that advance go on. Under
`cuts`, `start` is the panel's time then, by default 0. For a model, all can be traced and
differentiated in the parameters, the horizon and numeric covariates. Where stays are
not memoryless, a result from a state is from the moment at which it is entered. Under
`LatentClasses` every result is by class, which is a first axis or the column `class`. Under random
effects it is for a typical subject, whose effects are 0, as the column `subject` says.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypedDict, Unpack, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.first_passage import read_horizons
from copulahmm_jax.analysis.outlook import Advancing, Outlook, Steady
from copulahmm_jax.analysis.posterior import Estimated, Posterior
from copulahmm_jax.chains.base import AbstractTransitions
from copulahmm_jax.chains.course import Course
from copulahmm_jax.chains.state_map import StateMap
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import TIME, Panel
from copulahmm_jax.data.times import TimeLike, read_time
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.model.advancing import for_looking_ahead, on_chain
from copulahmm_jax.model.at_covariates import transition_matrices
from copulahmm_jax.model.classes import CLASS, LatentClasses
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.model.unrolling import memoryless, unrolled
from copulahmm_jax.numerics.compiling import compiled, is_traced
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.linear import term_names
from copulahmm_jax.parameters.regression import (
    AbstractRegression,
    has_random_effects,
    map_regressions,
    regressions_of,
)

if TYPE_CHECKING:
    import pandas as pd

Covariates = Mapping[str, ArrayLike] | None
ArrayOrTable: TypeAlias = "np.ndarray | Array | pd.DataFrame"
PROBABILITY, POSITIVE = (0.0, 1.0), (0.0, np.inf)
# A cut at a larger number than this may be a date, in days since 1970.
_LEAST_DATE = 3650


class _Options(TypedDict, total=False):
    covariates: Covariates
    start: TimeLike | None
    method: Method
    level: float


class _Summary(NamedTuple):
    """`compute` takes an `Outlook` and any horizons. `axes` labels its result, after those."""

    name: str
    compute: Callable[..., AnyArray]
    axes: dict[str, list[str]]
    bounds: tuple[float, float]


@overload
def transition_probabilities(
    model: HMM, horizon: ArrayLike, **options: Unpack[_Options]
) -> AnyArray: ...
@overload
def transition_probabilities(
    model: Estimated, horizon: ArrayLike, **options: Unpack[_Options]
) -> "pd.DataFrame": ...
def transition_probabilities(
    model: HMM | Estimated,
    horizon: ArrayLike,
    *,
    covariates: Covariates = None,
    start: TimeLike | None = None,
    method: Method = "auto",
    level: float = 0.95,
) -> ArrayOrTable:
    """The probability of being in each state after `horizon`, from each state: `[from, to]`.

    `horizon` counts steps, or under `ContinuousTime` the panel's units of time. A list of
    horizons adds a first axis. An endpoint's column is the risk of having reached it. A traced
    horizon cannot be checked, so one that is negative, infinite or part of a step gives NaN.
    """
    names = model_of(model).state_names
    axes = {"from": names, "to": names}
    summary = _Summary("transition_probabilities", Outlook.probabilities, axes, PROBABILITY)
    return _evaluate(summary, model, covariates, start, method, level, horizon)


@overload
def sojourn(model: HMM, **options: Unpack[_Options]) -> AnyArray: ...
@overload
def sojourn(model: Estimated, **options: Unpack[_Options]) -> "pd.DataFrame": ...
def sojourn(
    model: HMM | Estimated,
    *,
    covariates: Covariates = None,
    start: TimeLike | None = None,
    method: Method = "auto",
    level: float = 0.95,
) -> ArrayOrTable:
    """The mean length of one stay in each hidden state, in steps or in time: `[hidden]`."""
    summary = _Summary("sojourn", Outlook.sojourn, {"state": _hidden_names(model)}, POSITIVE)
    return _evaluate(summary, model, covariates, start, method, level)


@overload
def time_in_states(
    model: HMM, horizon: ArrayLike | None = None, **options: Unpack[_Options]
) -> AnyArray: ...
@overload
def time_in_states(
    model: Estimated, horizon: ArrayLike | None = None, **options: Unpack[_Options]
) -> "pd.DataFrame": ...
def time_in_states(
    model: HMM | Estimated,
    horizon: ArrayLike | None = None,
    *,
    covariates: Covariates = None,
    start: TimeLike | None = None,
    method: Method = "auto",
    level: float = 0.95,
) -> ArrayOrTable:
    """The expected time in each hidden state over all stays, from each one: `[from, state]`.

    It counts up to `horizon`, or without one for good, so a row adds up to a (restricted) life
    expectancy. In steps, the present visit is the first that counts.
    """
    hidden, horizons = _hidden_names(model), [] if horizon is None else [horizon]
    summary = _Summary(
        "time_in_states", Outlook.occupation, {"from": hidden, "state": hidden}, POSITIVE
    )
    return _evaluate(summary, model, covariates, start, method, level, *horizons)


@overload
def endpoint_probabilities(model: HMM, **options: Unpack[_Options]) -> AnyArray: ...
@overload
def endpoint_probabilities(model: Estimated, **options: Unpack[_Options]) -> "pd.DataFrame": ...
def endpoint_probabilities(
    model: HMM | Estimated,
    *,
    covariates: Covariates = None,
    start: TimeLike | None = None,
    method: Method = "auto",
    level: float = 0.95,
) -> ArrayOrTable:
    """The probability of ever reaching each endpoint, from each hidden state: `[from, to]`."""
    summary = _Summary(
        "endpoint_probabilities", Outlook.absorption, _endpoint_axes(model), PROBABILITY
    )
    return _evaluate(summary, model, covariates, start, method, level)


@overload
def time_to_endpoint(model: HMM, **options: Unpack[_Options]) -> AnyArray: ...
@overload
def time_to_endpoint(model: Estimated, **options: Unpack[_Options]) -> "pd.DataFrame": ...
def time_to_endpoint(
    model: HMM | Estimated,
    *,
    covariates: Covariates = None,
    start: TimeLike | None = None,
    method: Method = "auto",
    level: float = 0.95,
) -> ArrayOrTable:
    """The mean steps or time to each endpoint among those who reach it: `[from, to]`.

    It is infinite where the endpoint cannot be reached.
    """
    summary = _Summary("time_to_endpoint", Outlook.absorption_time, _endpoint_axes(model), POSITIVE)
    return _evaluate(summary, model, covariates, start, method, level)


def model_of(source: HMM | Estimated) -> HMM:
    """Return the model of a fit, or the model itself, which must be complete."""
    model = source.model if isinstance(source, Estimated) else source
    check_complete(model)
    return model


def checked_covariates(model: HMM, covariates: object) -> Mapping[str, ArrayLike]:
    """Return the argument `covariates` as a mapping, all of whose names the model reads."""
    if covariates is None:
        return {}
    if not isinstance(covariates, Mapping):
        raise ModelError(f'covariates must be a dict such as {{"age": 70}}: {covariates!r:.80}.')
    if unknown := [name for name in covariates if name not in model.predictors]:
        raise ModelError(f"The model's covariates are {list(model.predictors)}, not {unknown}.")
    return covariates


def with_intervals(
    fit: Estimated,
    labels: "pd.DataFrame",
    function: Callable[[HMM], AnyArray],
    bounds: tuple[AnyArray | float, AnyArray | float],
    method: Method,
    level: float,
    are_effects: bool = False,
) -> "pd.DataFrame":
    """Return `labels`, which has a row for each entry of `function`, beside their estimates.

    A posterior gives the medians of effects, so that recoding a term inverts its ratio.
    """
    names = [
        ", ".join(f"{axis} {label}" for axis, label in row.items())
        for row in labels.to_dict("records")
    ]

    def named(model: HMM) -> dict[str, float]:
        return dict(zip(names, np.clip(function(model), *bounds).ravel(), strict=True))

    if isinstance(fit, Posterior):
        estimates = fit.estimate(named, method, level=level, bounds=bounds, median=are_effects)
    else:
        estimates = fit.estimate(named, method, level=level, bounds=bounds)
    return labels.join(estimates.drop(columns="name"))


def _evaluate(
    summary: _Summary,
    source: HMM | Estimated,
    covariates: Covariates,
    start: TimeLike | None,
    method: Method,
    level: float,
    *horizon: ArrayLike,
) -> ArrayOrTable:
    """Return a table for a fit, a JAX array under a trace, and otherwise a NumPy array.

    `horizon` is one argument, or none for a summary without a horizon.
    """
    whole = model_of(source)
    model = whole.template
    values, is_timed = checked_covariates(whole, covariates), model.transitions.is_timed
    if isinstance(source, Estimated):
        instead = "For an array that can be traced, pass fit.model."
        check_not_traced(f"{summary.name} of a Fit", model, horizon, values, instead=instead)
    values = {**values, **_start_time(source, values, start)}
    terms, spans = _terms_at(model, values), [_read_horizon(h, is_timed) for h in horizon]

    def as_markov(model: HMM) -> HMM:
        if not spans:
            return memoryless(model)
        return unrolled(model, np.inf if is_traced(spans) else spans[0].max())

    course = _course(for_looking_ahead(model, None, stacklevel=3), values)
    is_under_trace = is_traced(whole.transitions, terms, spans)

    def of_plain(model: HMM) -> AnyArray:
        if course is not None:
            outlook = Outlook(Advancing(model.transitions, course), model.state_map)
            return summary.compute(outlook, *spans)
        model = as_markov(model)
        if is_under_trace:
            return _traced(summary.compute, model.state_map, model.transitions, terms, *spans)
        (matrix,) = transition_matrices(model, [np.asarray(row)[None] for row in terms])
        return summary.compute(Outlook(Steady(matrix, is_timed), model.state_map), *spans)

    def of_whole(model: HMM) -> AnyArray:
        if not isinstance(model, LatentClasses):
            return of_plain(model)
        return (jnp if is_under_trace else np).stack([*map(of_plain, model.classes)])

    if not isinstance(source, Estimated):
        return of_whole(whole)
    import pandas as pd

    axes = ({"horizon": spans[0].tolist()} if spans and spans[0].ndim else {}) | summary.axes
    axes = {CLASS: [*range(whole.n_classes)]} | axes if isinstance(whole, LatentClasses) else axes
    labels = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(False)
    if has_random_effects(model.transitions):
        labels.insert(0, "subject", "typical")
    if labels.duplicated().any():
        raise ModelError("horizon repeats a value. Give each one once.")
    return with_intervals(source, labels, of_whole, summary.bounds, method, level)


@functools.partial(compiled, static_argnums=(0, 1))
def _traced(
    compute: Callable[..., AnyArray],
    states: StateMap,
    transitions: AbstractTransitions,
    terms: Sequence[Float[AnyArray, " terms"]],
    *spans: AnyArray,
) -> AnyArray:
    chain = Outlook(Steady(matrix_at(transitions, terms), transitions.is_timed), states)
    return compute(chain, *spans)


def matrix_at(
    transitions: AbstractTransitions, terms: Sequence[Float[AnyArray, " terms"]]
) -> Float[Array, "states states"]:
    """Return the probabilities of one step, or the rates, at one row of each regression's terms."""
    here = map_regressions(lambda regression, row: regression.at(row), transitions, terms)
    return jnp.exp(here.log_matrix())


def _terms_at(model: HMM, values: Mapping[str, ArrayLike]) -> list[Float[AnyArray, " terms"]]:
    """Return the terms of each of the chain's regressions at these covariates."""
    regressions = regressions_of(model.transitions)
    if missing := [c for r in regressions for c in r.design.columns if c not in values]:
        example = ", ".join(f"{name!r}: ..." for name in missing)
        raise ModelError(f"The chain depends on {missing}. Pass covariates={{{example}}}.")
    return [
        _traced_terms(regression, values)
        if _has_tracer([values[column] for column in regression.design.columns])
        else regression.terms_at(dict(values))
        for regression in regressions
    ]


def _start_time(
    source: HMM | Estimated, values: Mapping[str, ArrayLike], start: TimeLike | None
) -> dict[str, ArrayLike]:
    """Return the panel's time at the start, under the name by which cuts read it."""
    model = model_of(source).template
    if not (cuts := model.transitions.cuts):
        if start is not None:
            raise ModelError("start places a summary among the `cuts`, and this chain has none.")
        return {}
    if start is None and isinstance(source, Fit):
        start = cast(TimeLike | None, values.get((source.roles or {}).get("time") or TIME))
    if start is None and (model.time_unit == "days" or cuts[0] > _LEAST_DATE):
        raise ModelError(
            'The cuts may be dates, so say when to start, as in start="2020-01-01" or start=0.'
        )
    if start is None or _has_tracer(start):
        return {TIME: cast(ArrayLike, 0.0 if start is None else start)}
    return {TIME: read_time(start, "start").days[0]}


def _course(model: HMM, values: Mapping[str, ArrayLike]) -> Course | None:
    """Return the course of the chain's covariates from these values, or None if all are held."""
    if not (paces := on_chain(model)):
        return None
    if model.clock:
        warnings.warn(
            f"A summary counts steps, and {[*paces]} advance by the clock, so they are held still "
            "here. forecast() lets them advance.",
            stacklevel=4,
        )
        return None
    (regression,) = regressions_of(model.transitions)
    design, columns = _coded(regression, values)
    return Course.of(regression.replace(design=design), columns, paces, {})


def _traced_terms(
    regression: AbstractRegression, values: Mapping[str, ArrayLike]
) -> Float[AnyArray, " terms"]:
    design, columns = _coded(regression, values)
    return design.evaluate(columns, term_names(regression))[0]


def _coded(
    regression: AbstractRegression, values: Mapping[str, ArrayLike]
) -> tuple[Design, dict[str, Float[AnyArray, "1"]]]:
    """Return the design and its columns as numbers. Those that are not traced are checked."""
    design, traced, concrete = regression.design, {}, {}
    for name in design.columns:
        is_tracer = _has_tracer(values[name])
        value = jnp.asarray(values[name], float) if is_tracer else np.asarray(values[name])
        if value.ndim:
            raise DataError(f"Give one value for {name!r}, not {value.size}.")
        (traced if is_tracer or name == TIME else concrete)[name] = value[None]

    def table(placeholder: float) -> Panel:
        return Panel.from_frame(concrete | {name: [placeholder] for name in traced})

    if any(value.dtype.kind in "UO" for value in concrete.values()):
        design = regression.learn(table(1.0), np.arange(1))  # Written coefficients name the levels.
    return design, design.coded_columns(table(np.nan), None, term_names(regression)) | traced


def _has_tracer(tree: object) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def _read_horizon(horizon: ArrayLike, is_timed: bool) -> Float[AnyArray, "*horizons"]:
    if not _has_tracer(horizon):
        return read_horizons(horizon, "horizon", not is_timed)
    spans = jnp.asarray(horizon, float)
    if spans.ndim > 1:
        raise ModelError(f"horizon must be a number or a list, but has the shape {spans.shape}.")
    return spans if is_timed else _as_steps(spans)


@jax.custom_jvp
def _as_steps(spans: Array) -> Array:
    """Return `spans` unchanged, but refuse their derivative, which would silently be 0."""
    return spans


@_as_steps.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise ModelError(
        "This chain moves in whole steps, so there is no derivative in the horizon. Take the "
        "difference between two horizons, or use ContinuousTime."
    )


def _hidden_names(source: HMM | Estimated) -> list[str]:
    model = model_of(source)
    return model.state_names[: model.n_states]


def _endpoint_axes(source: HMM | Estimated) -> dict[str, list[str]]:
    if not (endpoints := model_of(source).endpoints):
        raise ModelError('The model has no endpoints. Name them, as in HMM(..., endpoints="died").')
    return {"from": _hidden_names(source), "to": [endpoint.column for endpoint in endpoints]}
