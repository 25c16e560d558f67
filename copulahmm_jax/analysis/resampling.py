"""The bootstrap: refits on resampled subjects, or on data simulated from the fit."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from copulahmm_jax.analysis.delta import NotSmooth
from copulahmm_jax.analysis.priming import primed
from copulahmm_jax.analysis.quantities import Estimates, Quantities
from copulahmm_jax.analysis.replicates import resampler, simulator
from copulahmm_jax.analysis.surface import Space
from copulahmm_jax.analysis.uncertainty import check_level, quantities_of, tabulate
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Run, Settings, advance_together
from copulahmm_jax.model.decoding import smoothed
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Prepared, check_one_host
from copulahmm_jax.model.reorder import can_reorder, take_states

if TYPE_CHECKING:
    import pandas as pd

# With this many nats left to gain, a replicate is within 2% of a standard error of its maximum.
REPLICATE_TOL = 2e-4
# Past this share of failed replicates, the rest may not stand for them.
MANY_FAILED = 0.05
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
        """The table of `Fit.parameters`, with percentile intervals."""
        quantities = quantities_of(self.fit, None, None)
        return tabulate(self.estimates(quantities, level), quantities.names)

    def estimate(self, function: Callable[[HMM], Any], level: float = 0.95) -> "pd.DataFrame":
        """The same table for the array, or dict of arrays, that `function` makes of a model."""
        quantities = quantities_of(self.fit, function, None)
        return tabulate(self.estimates(quantities, level), quantities.names)

    def estimates(self, quantities: Quantities, level: float) -> Estimates:
        check_level(level)
        points = np.array([Space(model).centre for model in (self.fit.model, *self.models)])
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
        error, no = np.nan_to_num(error, nan=np.inf, posinf=np.inf), np.zeros(len(error), bool)
        own = Estimates(estimate[0], error, lower, upper, no, ~no)
        own = own._replace(boundary=_at_an_end(own.estimate, quantities.bounds))
        if isinstance(delta := self.fit.information, str) or delta.information.is_regular:
            return own
        # What the data never show, no resample shows either: there the likelihood has the say.
        try:
            local = delta.estimates(quantities, level)
        except NotSmooth:
            return own
        is_flat = local.boundary | ~local.identified
        return local._replace(
            std_error=np.where(is_flat, np.maximum(local.std_error, error), error),
            lower=np.where(is_flat, np.minimum(local.lower, lower), lower),
            upper=np.where(is_flat, np.maximum(local.upper, upper), upper),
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
    seed: int = 0,
    progress: bool | Report | None = None,
) -> Bootstrap:
    """Refit on many replicates of the data, each from the fit's estimates and with its solver.

    Args:
        fit: A converged fit that holds its data.
        replicates: How many.
        kind: "subject" draws subjects with replacement, and holds if the model is wrong too.
            "parametric" simulates from the fit, and suits few or long sequences.
        seed: The same seed gives the same replicates.
        progress: As in `fit`.
    """
    check_refittable(fit, replicates)
    align = _aligner(fit.model, fit.own_data())
    models, failures = refit_replicates(
        fit, replicates, kind, seed, progress, lambda model, *_: align(model)
    )
    return Bootstrap(fit, kind, models, failures)


def check_refittable(fit: Fit, replicates: int) -> None:
    if not isinstance(fit, Fit):
        raise ModelError(f"Expected a Fit, but got a {type(fit).__name__}. Call fit() first.")
    if not (isinstance(replicates, int | np.integer) and replicates >= 2):
        raise ModelError(f"replicates must be a whole number from 2, but is {replicates!r}.")
    if not fit.converged:
        raise ModelError("This fit has not converged. Go on with fit(fit.model, data) first.")
    check_one_host(fit.own_data(), "Drawing replicates")


def refit_replicates(
    fit: Fit,
    replicates: int,
    kind: str,
    seed: int,
    progress: bool | Report | None,
    measure: Callable[[HMM, Prepared, np.random.Generator], Measure],
) -> tuple[list[Measure], dict[str, int]]:
    """`measure` of each refit that converges, and how many of the others ended in each way."""
    check_refittable(fit, replicates)
    if kind not in ("subject", "parametric"):
        raise ModelError(f'kind must be "subject" or "parametric", but is {kind!r}.')
    settings, done = replace(_settings(fit), seed=seed), itertools.count(1)
    draw = (resampler if kind == "subject" else simulator)(fit.model, fit.own_data())

    warm = _warm_settings(fit, settings)
    # Resamples differ only in their weights, so an accelerator takes many in one call.
    width = Run(fit.model, fit.own_data(), warm or settings).width if kind == "subject" else 0

    def refit(rngs: list[np.random.Generator]) -> list[tuple[str, Measure | None]]:
        outcomes = []
        runs = _refits(fit.model, [draw(rng) for rng in rngs], settings, warm)
        for run, rng in zip(runs, rngs, strict=True):
            result = measure(run.model, run.plain_data, rng) if run.status == "converged" else None
            outcomes.append((run.status, result))
            report(next(done) / replicates, "refitting")
        return outcomes

    with reporting(progress, "Bootstrap") as report:
        rngs, size = np.random.default_rng(seed).spawn(replicates), max(width, 1)
        first, *others = (rngs[start : start + size] for start in range(0, replicates, size))
        # The first goes alone, so that what it compiles is not compiled on every core.
        outcomes = [*refit(first), *itertools.chain(*fit.own_data().map(refit, others))]
    results = [result for status, result in outcomes if result is not None]
    failures = dict(Counter(status for status, _ in outcomes if status != "converged"))
    problem = (
        f"{replicates - len(results)} of {replicates} bootstrap replicates failed: {failures}."
    )
    if len(results) < 2:
        raise ModelError(f"{problem} Fit fewer states, or use the default solver.")
    if len(results) < (1 - MANY_FAILED) * replicates:
        warnings.warn(f"{problem} The rest may vary too little.", stacklevel=3)
    return results, failures


def _warm_settings(fit: Fit, settings: Settings) -> Settings | None:
    """Return settings whose solver knows the fit's curvature, if the likelihood is smooth there."""
    has_spike = fit.pseudo_rows is not None and settings.penalty is None
    if settings.solver is not None or has_spike or isinstance(delta := fit.information, str):
        return None
    solver = primed(delta.information)
    # With no penalty a collapse ends the run, which is then made again in the usual way.
    return solver and replace(settings, solver=solver, penalty=settings.penalty or 0)


def _refits(
    model: HMM, replicates: list[Prepared], settings: Settings, warm: Settings | None
) -> list[Run]:
    """Return a finished run on each replicate: a warm one or, where that fails, a usual one."""
    runs = [Run(model, replicate, warm or settings) for replicate in replicates]
    advance_together(runs, settings.max_iter)
    if warm is not None:
        runs = [r if r.status == "converged" else Run(model, r.plain_data, settings) for r in runs]
        advance_together(runs, settings.max_iter)
    return [run.finish() for run in runs]


def _settings(fit: Fit) -> Settings:
    settings = fit.settings or Settings()
    if settings.solver is not None:
        return settings
    if fit.solver not in ("QuasiNewton", "EM") and isinstance(fit.information, str):
        raise ModelError(f"A loaded fit does not hold its solver. Refit with {fit.solver} first.")
    return replace(settings, tol=max(settings.tol, REPLICATE_TOL))


def _aligner(fitted: HMM, data: Prepared) -> Callable[[HMM], HMM]:
    """Gives a model's states the labels of the fitted states that explain the same rows."""
    from scipy.optimize import linear_sum_assignment

    size = fitted.n_states
    if size == 1 or not can_reorder(fitted):
        return lambda model: model
    target = np.asarray(smoothed(fitted, data))[:, :size]

    def align(model: HMM) -> HMM:
        overlap = target.T @ np.asarray(smoothed(model, data))[:, :size]
        # A tie, as between empty states, keeps the labels.
        order = linear_sum_assignment(overlap + 1e-6 * np.eye(size), maximize=True)[1]
        if (order == np.arange(size)).all():
            return model
        moved = take_states(model, order)
        # States with different zeros or fixed values cannot have changed places.
        return moved if jax.tree.structure(moved) == jax.tree.structure(model) else model

    return align


def _at_an_end(estimate: Float[np.ndarray, " quantities"], bounds: np.ndarray | None) -> np.ndarray:
    """Without the likelihood's word, only a probability or a correlation shows its boundary."""
    if bounds is None:
        return np.zeros(len(estimate), bool)
    return np.isfinite(bounds).all(0) & (np.abs(estimate - bounds).min(0) < 1e-6)
