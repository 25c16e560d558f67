"""The bootstrap: refits on resampled subjects, or on data simulated from the fit."""

import functools
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from copulahmm_jax.analysis.quantities import Estimates, Quantities
from copulahmm_jax.analysis.replicates import copies_of, resampler, simulator
from copulahmm_jax.analysis.uncertainty import check_level, quantities_of, tabulate
from copulahmm_jax.engine.coordinates import Coordinates, Point
from copulahmm_jax.engine.decoding import smoothed
from copulahmm_jax.engine.many_models import over_models
from copulahmm_jax.engine.membership import class_probabilities
from copulahmm_jax.engine.prepared import Prepared, check_one_host, panel_of, prepare
from copulahmm_jax.errors import Message, ModelError
from copulahmm_jax.fitting.information import Information
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Run, Settings, Status, advance, begin, finish, settings_seed
from copulahmm_jax.fitting.solvers.lbfgs import History
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton
from copulahmm_jax.fitting.surface import Points, Surface
from copulahmm_jax.model.class_order import take_classes
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import can_reorder, take_states
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.compiling import compiled

if TYPE_CHECKING:
    import pandas as pd

# With this many nats left to gain, a replicate is within 2% of a standard error of its maximum.
REPLICATE_TOL = 2e-4
# A warm refit that takes more steps than this has left the maximum whose curvature it was given.
MAX_WARM_STEPS = 100
# Past this share of failed replicates, the rest may not stand for them.
MANY_FAILED = 0.05
# With more directions than this, a warm start's L-BFGS memory would cost more than it saves.
MAX_DIRECTIONS = 256
# So many refits show whether the sandwich describes them.
PILOT_REPLICATES = 20
# Fewer subjects than this are not resampled by default.
FEWEST_SUBJECTS = 5
Measure = TypeVar("Measure")


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """The refits of a `bootstrap`. `models` are those that converged, with the fit's labels."""

    fit: Fit
    kind: str
    models: list[HMM]
    failures: dict[str, int]
    """How many of the others ended in each way."""

    @property
    def n_failed(self) -> int:
        return sum(self.failures.values())

    def parameters(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the table of `Fit.parameters`, with percentile intervals."""
        quantities = quantities_of(self.fit, None, None)
        return tabulate(self.fit, self.estimates(quantities, level), quantities.names)

    def estimate(self, function: Callable[[HMM], object], level: float = 0.95) -> "pd.DataFrame":
        """Return that table for the array, or dict of arrays, that `function` makes of a model."""
        quantities = quantities_of(self.fit, function, None)
        return tabulate(self.fit, self.estimates(quantities, level), quantities.names)

    def estimates(self, quantities: Quantities, level: float) -> Estimates:
        """Return percentile intervals, widened where resampling cannot show the uncertainty."""
        check_level(level)
        points = np.array([Coordinates(model).centre for model in (self.fit.model, *self.models)])
        estimate, values = np.split(quantities.evaluate(points), [1])
        if np.isnan(values).any():
            name = quantities.names[np.isnan(values).any(0).argmax()]
            raise ModelError(f"The function gives NaN for {name} on some of the replicates.")
        # These quantiles are order statistics, which suit infinite values too.
        shares = [(1 - level) / 2, (1 + level) / 2]
        lower = np.quantile(values, shares[0], axis=0, method="lower")
        upper = np.quantile(values, shares[1], axis=0, method="higher")
        with np.errstate(all="ignore"):
            error = np.where(values.min(0) == values.max(0), 0, values.std(0, ddof=1))
        error = np.nan_to_num(error, nan=np.inf, posinf=np.inf)
        boundary, identified = (
            _is_at_bound(estimate[0], quantities.bounds),
            np.ones(len(error), bool),
        )
        method = np.full(len(error), "bootstrap")
        percentiles = Estimates(estimate[0], error, lower, upper, boundary, identified, method)
        has_hessian = not isinstance(self.fit.information, str)
        floor = self.fit.intervals.floor(quantities, level) if has_hessian else None
        if floor is None:
            return percentiles
        is_widened = (floor.lower < lower) | (floor.upper > upper)
        return floor._replace(
            std_error=np.fmax(floor.std_error, error),
            lower=np.fmin(floor.lower, lower),
            upper=np.fmax(floor.upper, upper),
            method=np.where(is_widened & (floor.method != "delta"), floor.method, method),
        )

    def __repr__(self) -> str:
        return (
            f"Bootstrap(kind={self.kind!r}, replicates={len(self.models) + self.n_failed}, "
            f"failed={self.failures or 0})"
        )


def bootstrap(
    fit: Fit,
    replicates: int = 200,
    *,
    kind: Literal["subject", "parametric"] = "subject",
    seed: int | PRNGKeyArray = 0,
    progress: bool | Report | None = None,
) -> Bootstrap:
    """Refit on many replicates of the data, each from the fit's estimates and with its solver.

    Args:
        fit: A converged fit that holds its data.
        replicates: How many.
        kind: "subject" draws subjects with replacement, and holds if the model is wrong too.
            "parametric" simulates from the fit, and suits few or long sequences.
        seed: A whole number or a JAX key. The same seed gives the same replicates.
        progress: As in `fit`.
    """
    check_not_traced("bootstrap", seed)
    check_refittable(fit, replicates)
    models, failures = refit_replicates(
        fit, replicates, kind, seed, progress, lambda model, *_: model
    )
    return Bootstrap(fit, kind, _aligned(models, fit.model, fit.own_data()), failures)


def default_kind(fit: Fit) -> Literal["subject", "parametric"]:
    """Return the kind of bootstrap behind `method="bootstrap"`."""
    is_few = copies_of(fit.own_data().source.panel).sum() < FEWEST_SUBJECTS
    return "parametric" if is_few else "subject"


def pilot_refits(fit: Fit) -> tuple[Points, Points]:
    """Return a few refits on resampled subjects, and the gradient of each resample at the fit."""

    def measure(model: HMM, data: Prepared, _: object) -> tuple[HMM, np.ndarray]:
        data = data if fit.pseudo_rows is None else data.with_penalty(fit.pseudo_rows)
        surface = Surface(fit.model, data)
        return model, surface(surface.centre)[1]

    results, _ = refit_replicates(fit, PILOT_REPLICATES, "subject", 0, False, measure, True)
    models = _aligned([model for model, _ in results], fit.model, fit.own_data())
    # A refit that failed counts as one that went anywhere.
    failed = [np.full(len(Coordinates(fit.model).centre), np.nan)] * (
        PILOT_REPLICATES - len(models)
    )
    points = [Coordinates(model).centre for model in models]
    return np.array(points + failed), np.array([gradient for _, gradient in results] + failed)


def check_refittable(fit: Fit, replicates: int) -> None:
    """Raise unless `fit` has converged and holds its data, and `replicates` is at least 2."""
    if not isinstance(fit, Fit):
        raise ModelError(f"Expected a Fit, but got a {type(fit).__name__}. Call fit() first.")
    if not (isinstance(replicates, int | np.integer) and replicates >= 2):
        raise ModelError(f"replicates must be a whole number from 2, but is {replicates!r}.")
    if not fit.converged:
        raise ModelError(
            "This fit has not converged. "
            + Message("Go on with fit(fit.model, data)", "Raise --max-iter or --restarts")
            + " first."
        )
    check_one_host(fit.own_data(), "Drawing replicates")


def refit_replicates(
    fit: Fit,
    replicates: int,
    kind: str,
    seed: int | PRNGKeyArray,
    progress: bool | Report | None,
    measure: Callable[[HMM, Prepared, np.random.Generator], Measure],
    may_fail: bool = False,
) -> tuple[list[Measure], dict[str, int]]:
    """Return `measure` of each refit that converges, and how many others ended in each way."""
    check_refittable(fit, replicates)
    if kind not in ("subject", "parametric"):
        raise ModelError(f'kind must be "subject" or "parametric", but is {kind!r}.')
    settings, done = replace(_settings(fit), seed=settings_seed(seed)), itertools.count(1)
    draw = (resampler if kind == "subject" else simulator)(fit.model, fit.own_data())

    warm = _warm_settings(fit, settings)
    # Resamples differ only in their weights, so an accelerator takes many in one call.
    width = begin(fit.model, fit.own_data(), warm or settings).batch_width * (kind == "subject")

    def refit(rngs: list[np.random.Generator]) -> list[tuple[Status, Measure | None]]:
        outcomes = []
        runs = _refits(fit.model, [draw(rng) for rng in rngs], settings, warm)
        for run, rng in zip(runs, rngs, strict=True):
            has_converged = run.status is Status.CONVERGED
            result = measure(run.model, run.plain_data, rng) if has_converged else None
            outcomes.append((run.status, result))
            report(next(done) / replicates, "refitting")
        return outcomes

    with reporting(progress, "Bootstrap") as report:
        rngs, size = np.random.default_rng(settings.seed).spawn(replicates), max(width, 1)
        first, *others = (rngs[start : start + size] for start in range(0, replicates, size))
        # The first goes alone, so that what it compiles is not compiled on every core.
        outcomes = [*refit(first), *itertools.chain(*fit.own_data().map(refit, others))]
    results = [result for status, result in outcomes if result is not None]
    failures = dict(Counter(s.value for s, _ in outcomes if s is not Status.CONVERGED))
    problem = (
        f"{replicates - len(results)} of {replicates} bootstrap replicates failed: {failures}."
    )
    if may_fail:
        return results, failures
    if len(results) < 2:
        raise ModelError(f"{problem} Fit fewer states, or use the default solver.")
    if len(results) < (1 - MANY_FAILED) * replicates:
        warnings.warn(f"{problem} The rest may vary too little.", stacklevel=3)
    return results, failures


def _warm_settings(fit: Fit, settings: Settings) -> Settings | None:
    """Return settings whose solver knows the fit's curvature, if the likelihood is smooth there."""
    has_collapsed = fit.pseudo_rows is not None and settings.penalty is None
    if settings.solver is not None or has_collapsed or isinstance(delta := fit.information, str):
        return None
    solver = _solver_with_curvature(delta.information)
    # With no penalty a collapse ends the run, which is then made again in the usual way.
    return solver and replace(settings, solver=solver, penalty=settings.penalty or 0)


def _solver_with_curvature(information: Information) -> QuasiNewton | None:
    """Return a solver whose L-BFGS history holds the fit's Hessian, or None if that is too large.

    The history has a step and its change in the gradient along each regular direction. These are
    conjugate, so the BFGS updates reproduce the Hessian on their span.
    """
    surface, size, usual = information.surface, len(information.regular), QuasiNewton().memory
    if not 0 < size <= MAX_DIRECTIONS:
        return None
    # A multiple of the usual memory, so that a small model compiles nothing new.
    solver = QuasiNewton(em_steps=0, memory=usual * math.ceil(1.5 * size / usual))
    step = math.sqrt(information.step)
    # The directions of greatest curvature come first, and so are the first to be forgotten.
    directions = [0 * surface.centre, *information.regular[::-1]]
    models = [surface.at(surface.centre + step * direction) for direction in directions]
    ends = np.array(over_models(_point_and_gradient, models, surface.data, solver))
    # A history holds the changes in the gradient of minus the objective.
    pairs = (ends[1:] - ends[0]) / np.array([[step], [-step]], ends.dtype)
    pairs = np.pad(pairs, ((solver.memory - size, 0), (0, 0), (0, 0)))
    return replace(solver, history=jax.device_get(_history_of(jax.device_put(pairs))))


def _point_and_gradient(model: HMM, data: Prepared, solver: QuasiNewton) -> tuple[Point, Point]:
    best = solver.init(jax.device_put(model), data, None).line.best
    return best.point, best.gradient


@compiled
def _history_of(pairs: Float[Array, "memory 2 entries"]) -> History:
    def add(history: History, pair: Array) -> tuple[History, None]:
        return history.with_pair(pair[0], pair[1], True), None

    return jax.lax.scan(add, History.empty(len(pairs), pairs.shape[2]), pairs)[0]


def _refits(
    model: HMM, replicates: list[Prepared], settings: Settings, warm: Settings | None
) -> list[Run]:
    """Return a finished run on each replicate: a warm one or, where that fails, a usual one."""
    runs = [begin(model, data, warm or settings) for data in replicates]
    if warm is not None:
        runs = [
            run if run.status is Status.CONVERGED else begin(model, run.plain_data, settings)
            for run in advance(runs, min(settings.max_iter, MAX_WARM_STEPS))
        ]
    return [*map(finish, advance(runs, settings.max_iter))]


def _settings(fit: Fit) -> Settings:
    """Return the fit's settings, with a looser tolerance if its solver is the default."""
    settings = fit.settings or Settings()
    if settings.solver is not None:
        return settings
    if fit.solver not in ("QuasiNewton", "EM") and isinstance(fit.information, str):
        raise ModelError(f"A loaded fit does not hold its solver. Refit with {fit.solver} first.")
    return replace(settings, tol=max(settings.tol, REPLICATE_TOL / fit.weight_scale))


def _aligned(models: list[HMM], fitted: HMM, data: Prepared) -> list[HMM]:
    """Return the models with classes and states relabelled to overlap most with the fitted ones.

    This undoes label switching. The overlap is that of the posterior probabilities on `data`.
    """
    if isinstance(fitted, LatentClasses):
        models = _relabelled(models, fitted, data, class_probabilities, take_classes, None)
        if fitted.has_own_states:
            wholes, plain = (
                cast(list[LatentClasses], models),
                prepare(fitted.template, panel_of(data)),
            )
            by_class = [
                _aligned([model.classes[number] for model in wholes], one, plain)
                for number, one in enumerate(fitted.classes)
            ]
            return [*map(LatentClasses.with_classes, wholes, zip(*by_class, strict=True))]
    if fitted.n_states == 1 or not can_reorder(fitted):
        return models
    return _relabelled(models, fitted, data, smoothed, take_states, fitted.n_states)


def _relabelled(
    models: list[HMM],
    fitted: HMM,
    data: Prepared,
    posterior: Callable[[HMM, Prepared], Array],
    take: Callable[[Any, np.ndarray], HMM],
    size: int | None,
) -> list[HMM]:
    """Return the models in the order whose first `size` posteriors overlap most with the fit's."""
    from scipy.optimize import linear_sum_assignment

    def align(model: HMM, overlap: Float[Array, "labels labels"]) -> HMM:
        overlap = overlap[:size, :size]
        # A tie, as between empty states, keeps the labels.
        order = linear_sum_assignment(overlap + 1e-6 * np.eye(len(overlap)), maximize=True)[1]
        if (order == np.arange(len(order))).all():
            return model
        moved = take(model, order)
        # Labels with different zeros or fixed values cannot have changed places.
        return moved if jax.tree.structure(moved) == jax.tree.structure(model) else model

    return [
        *map(align, models, over_models(_overlap(posterior), models, data, posterior(fitted, data)))
    ]


@functools.cache
def _overlap(posterior: Callable[[HMM, Prepared], Array]) -> Callable[..., Array]:
    return lambda model, data, target: _cross_product(target, posterior(model, data))


_cross_product = compiled(lambda left, right: left.T @ right)


def _is_at_bound(
    estimate: Float[np.ndarray, " quantities"], bounds: Float[np.ndarray, "2 quantities"] | None
) -> Bool[np.ndarray, " quantities"]:
    """Return which estimates are at an end of a finite range, as a probability of 0 is."""
    if bounds is None:
        return np.zeros(len(estimate), bool)
    return np.isfinite(bounds).all(0) & (np.abs(estimate - bounds).min(0) < 1e-6)
