"""Fitting related models to one table, sharing compiled code and warm-starting each other."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from jaxtyping import Int, PRNGKeyArray

from copulahmm_jax.chains import Stationary, Transitions
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.executor import Devices, Executor
from copulahmm_jax.engine.prepared import Prepared, prepare
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.checkpoint import Checkpoint, run_or_restore
from copulahmm_jax.fitting.fit import to_fit
from copulahmm_jax.fitting.moves import make_moves
from copulahmm_jax.fitting.multistart import (
    MultiStart,
    check_restarts,
    for_starts,
    new_search,
    run_starts,
    successive_halving,
)
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import PAUSE_GAIN, Settings, Status, begin, finish, settings_seed
from copulahmm_jax.fitting.solvers.base import AbstractSolver
from copulahmm_jax.fitting.split_merge import warm_start
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import can_reorder, take_states
from copulahmm_jax.parameters.log_prior import PriorFunction, has_prior
from copulahmm_jax.parameters.part import layouts_of, parameters_of
from copulahmm_jax.parameters.regression import regressions_of

# Closed states cost time on every pass, which on more rows than this outweighs compiling again.
MAX_ROWS_TO_PAD = 50_000
WARM_START_ROUNDS = 2
# The share of the progress bar that the models' own starts fill.
STARTS_SHARE = 0.8
Result = TypeVar("Result")


def fit_together(
    models: Mapping[Hashable, HMM],
    panel: Panel,
    *,
    solver: AbstractSolver | None = None,
    restarts: int | Sequence[HMM] | None = None,
    seed: int | PRNGKeyArray = 0,
    penalty: float | None = None,
    prior: Callable[[HMM], object] | None = None,
    tol: float = Settings.tol,
    max_iter: int = Settings.max_iter,
    devices: Devices = None,
    progress: bool | Report | None = None,
    checkpoint: Checkpoint | None = None,
) -> dict[Hashable, Fit | ValueError]:
    """Return each model's fit, or the error that it raised. The options are those of `fit`.

    `checkpoint` keeps each finished stage. Given it again, the search skips those stages and ends
    where it would have ended without a break.
    """
    check_restarts(restarts)
    is_listed = isinstance(restarts, Sequence)
    if checkpoint is not None and is_listed:
        raise ModelError("A search with a checkpoint takes a count as restarts, not a list.")
    settings = Settings(
        solver, settings_seed(seed), penalty, tol, max_iter, prior=PriorFunction.of(prior)
    )
    executor = Executor.of(devices)
    if executor.spans_hosts:
        raise ModelError("select does not run across hosts. Call fit on each model, and compare.")
    # Priors would count on the closed states of a padded model too.
    is_alone = is_listed or prior is not None or has_prior([*models.values()])
    padded_names = {name: name if is_alone else _padded(name, models, panel) for name in models}
    families = {name: (_family(model), model.n_states) for name, model in models.items()}

    @functools.cache
    def prepared(name: Hashable) -> Prepared:
        return for_starts(models[name], prepare(models[name], panel, devices=devices), restarts)

    shares_done = dict.fromkeys(models, 0.0)
    errors: dict[Hashable, ValueError] = {}

    def from_starts(name: Hashable) -> MultiStart:
        def report_on_model(done: float, text: str) -> None:
            shares_done[name] = done
            share = STARTS_SHARE * sum(shares_done.values()) / len(models)
            report(share, f"model {name!r}: {text}")

        model, padded, data = models[name], models[padded_names[name]], prepared(padded_names[name])
        if list(padded_names.values()).count(padded_names[name]) > 1:
            states = np.arange(len(padded.state_names))
            data = data.with_open_states((states < model.n_states) | (states >= padded.n_states))
        # Related models of one size pool their maxima, so the richest moves states for them all.
        peers = [models[other] for other in models if families[other] == families[name]]
        richest = max(peers, key=lambda peer: sum(layout.n_free for layout in layouts_of(peer)))

        def stage(search: MultiStart) -> MultiStart:
            search = run_starts(search, restarts, report_on_model, len(peers))
            return search if is_listed else make_moves(search, report_on_model, model is richest)

        search = new_search(model, padded, data, settings)
        search = run_or_restore(stage, search, checkpoint, f"starts of {name!r}")
        report_on_model(1, "fitted")
        return search

    def attempt(job: Callable[[Hashable], Result], names: list[Hashable]) -> dict[Hashable, Result]:
        """Return the result of `job` on each name for which it raises nothing."""
        results = {}

        def keep(name: Hashable) -> None:
            try:
                results[name] = job(name)
            except (DataError, ModelError) as error:
                errors[name] = error

        executor.map(keep, names)
        return {name: results[name] for name in names if name in results}

    with reporting(progress, "Selecting") as report:
        # The slowest go first, so that the cores finish together.
        searches = attempt(from_starts, sorted(models, key=lambda name: -models[name].n_states))
        searches |= _exchange_maxima(searches, executor, report, checkpoint)
        fits = attempt(lambda name: _with_icl(to_fit(searches[name])), list(searches))
    return {name: fits[name] if name in fits else errors[name] for name in models}


def _with_icl(fit: Fit) -> Fit:
    _ = fit.icl  # It is cached now, while each fit has a core.
    return fit


def _padded(name: Hashable, models: Mapping[Hashable, HMM], panel: Panel) -> Hashable:
    """Return the name of the largest model whose compiled code can fit this one too."""
    model = models[name]
    if model.has_members:
        return name
    is_plain = isinstance(model.transitions, Transitions) and not model.predictors
    # A stationary distribution would spread over the closed states too.
    is_plain = is_plain and not isinstance(model.stored_initial, Stationary)
    # So would a probability that is tied to one of theirs.
    is_plain = is_plain and all(x.tie_numbers is None for x in layouts_of(model.chain_terms()))
    may_pad = is_plain and panel.n_rows <= MAX_ROWS_TO_PAD and panel.state is None
    return next(
        other
        for other in sorted(models, key=lambda other: -models[other].n_states)
        if models[other] is model or (may_pad and _is_truncation(model, models[other]))
    )


def _exchange_maxima(
    searches: Mapping[Hashable, MultiStart],
    executor: Executor,
    report: Report,
    checkpoint: Checkpoint | None,
) -> dict[Hashable, MultiStart]:
    """Return the searches that have not failed, after warm starts from each other's best runs."""
    searches = {name: s for name, s in searches.items() if s.best.status is not Status.FAILED}
    improved = searches
    for number in range(WARM_START_ROUNDS):
        done = STARTS_SHARE + (1 - STARTS_SHARE) * number / WARM_START_ROUNDS
        report(done, "starting from neighbours")
        jobs = [
            (
                search,
                [source for other, source in improved.items() if other != name],
                f"exchange {number} of {name!r}",
            )
            for name, search in searches.items()
        ]
        results = executor.map(lambda job: _warm_started(*job, checkpoint), jobs)
        before, searches = searches, dict(zip(searches, results, strict=True))
        improved = {
            name: search
            for name, search in searches.items()
            if search.best.objective - before[name].best.objective
            > 10 * PAUSE_GAIN / search.best.weight_scale
        }
    for name in sorted(searches, key=lambda name: searches[name].model.n_parameters):
        searches[name] = _above_nested(searches[name], searches.values())
    return searches


def _warm_started(
    search: MultiStart, sources: Sequence[MultiStart], key: str, checkpoint: Checkpoint | None
) -> MultiStart:
    """Return the search after warm starts from the best runs of any related `sources`."""
    is_labelled = search.data.source.panel.state is not None
    rng = np.random.default_rng([search.settings.seed, len(search.runs)])
    starts = [
        warm_start(source.best.model, search.padded, states, rng)
        for source in sources
        for states in _state_lists(search.model, source.model)
        # Known states tie each number to its meaning.
        if not is_labelled or source.model.n_states == len(states)
    ]

    def stage(search: MultiStart) -> MultiStart:
        try:
            return successive_halving(search, starts, survivors=1)
        except DataError:  # With a bounded support, a row may be possible in a dropped state alone.
            return search

    return run_or_restore(stage, search, checkpoint, key) if starts else search


def _state_lists(model: HMM, source: HMM) -> list[Int[np.ndarray, " states"]]:
    """Return the lists of states of `source`, with one split or dropped, that `model` can take."""
    states = np.arange(source.n_states)
    if _family(model) != _family(source) or model.is_complete:
        return []
    if model.n_states == source.n_states:
        return [states]
    if model.n_states == source.n_states + 1 and _is_truncation(source, model):
        return [np.append(states, split) for split in states]
    if 1 < model.n_states == source.n_states - 1 and _is_truncation(model, source):
        return [np.delete(states, dropped) for dropped in states]
    return []


def _above_nested(search: MultiStart, searches: Iterable[MultiStart]) -> MultiStart:
    """Return the search, continued from the maximum of any nested model that scores higher."""
    nested = [other.best for other in searches if _is_nested(other.model, search.model)]
    highest = max(nested, key=lambda run: run.objective)
    if not highest.objective > search.best.objective:
        return search
    start = warm_start(highest.model, search.padded, np.arange(search.model.n_states), None)
    run = finish(begin(start, search.data, search.settings))
    is_better = run.status is not Status.FAILED and run.objective > search.best.objective
    chosen = len(search.runs) if is_better else search.chosen
    return replace(search, runs=(*search.runs, run), chosen=chosen)


def _family(model: HMM) -> tuple[object, ...]:
    """Return a value that is equal for models that differ only in their size and constraints."""
    if isinstance(model, LatentClasses):
        designs = [regression.design for regression in regressions_of(model.membership)]
        return model.n_classes, model.varying, designs, _family(model.template)
    return (
        type(model.stored_initial),
        type(model.transitions),
        model.transitions.emission_states,
        [(endpoint.column, endpoint.after_visit) for endpoint in model.endpoints],
        [(type(regression), regression.design) for regression in regressions_of(model)],
        [factor.signature() for factor in model.factors()],
        model.emission.contexts(),
    )


def _is_truncation(smaller: HMM, larger: HMM) -> bool:
    """Return whether `smaller` is `larger` without its last states, with no start in either."""
    has_start = any(p.free is not None and p.free.size for p in parameters_of([smaller, larger]))
    if has_start or smaller.n_states > larger.n_states:
        return False
    if _family(smaller) != _family(larger) or not can_reorder(larger):
        return False
    return layouts_of(take_states(larger, np.arange(smaller.n_states))) == layouts_of(smaller)


def _is_nested(simpler: HMM, richer: HMM) -> bool:
    """Return whether `simpler` has all the fixed values and ties of `richer`, and maybe more."""
    is_alike = _family(simpler) == _family(richer) and simpler.n_states == richer.n_states
    return is_alike and all(
        np.array_equal(tight.fixed[~np.isnan(loose.fixed)], loose.fixed[~np.isnan(loose.fixed)])
        and (set(loose.ties) <= set(tight.ties) or not tight.n_free)
        for tight, loose in zip(layouts_of(simpler), layouts_of(richer), strict=True)
    )
