"""Fitting several models to one table, sharing compiled code and good maxima."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from copulahmm_jax.chains import Stationary, Transitions
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.checkpoint import Checkpoint, do_once
from copulahmm_jax.fitting.contest import NEAR, Contest, check_restarts, default_restarts
from copulahmm_jax.fitting.progress import Report, reporting, silent
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Run, Settings
from copulahmm_jax.fitting.transplant import is_cut_from, is_nested, kind, transplant
from copulahmm_jax.model.executor import Devices, Executor
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import prepare

# Closed states cost time on every pass, which on more rows than this outweighs compiling again.
MAX_ROWS_TO_SHARE = 50_000
EXCHANGES = 2
MIN_RESTARTS = 10
# Of the work, for the progress bar.
OPENING_SHARE = 0.6


def fit_together(
    models: Mapping[Hashable, HMM],
    panel: Panel,
    *,
    restarts: int | Sequence[HMM] | None = None,
    devices: Devices = None,
    progress: bool | Report | None = None,
    checkpoint: Checkpoint | None = None,
    **options: Any,
) -> dict[Hashable, Fit | ValueError]:
    """Each model's fit, or the error that it raised.

    `checkpoint` keeps each finished stage. Given it again, the search skips those stages and ends
    where it would have ended without a break.
    """
    check_restarts(restarts)
    if checkpoint is not None and isinstance(restarts, Sequence):
        raise ModelError("A search with a checkpoint takes a count as restarts, not a list.")
    settings, placement = Settings(**options), Executor.of(devices)
    if placement.spans_hosts:
        raise ModelError("select does not run across hosts. Call fit on each model, and compare.")
    outcomes: dict[Hashable, Any] = {}
    stand_ins = {name: _stand_in(model, models, panel, restarts) for name, model in models.items()}
    families = {name: (kind(model), model.n_states) for name, model in models.items()}
    prepared = functools.cache(lambda name: prepare(models[name], panel, devices=devices))

    with reporting(progress, "Selecting") as report:
        shares = dict.fromkeys(models, 0.0)

        def report_on(name: Hashable, done: float, text: str) -> None:
            shares[name] = done
            report(OPENING_SHARE * sum(shares.values()) / len(models), f"model {name!r}: {text}")

        def open_contest(name: Hashable) -> Contest:
            model, stand_in = models[name], models[stand_ins[name]]
            data = prepared(stand_ins[name])
            if list(stand_ins.values()).count(stand_ins[name]) > 1:
                states = np.arange(len(stand_in.state_names))
                data = data.with_open_states(
                    (states < model.n_states) | (states >= stand_in.n_states)
                )
            contest = Contest(model, stand_in, data, settings)
            # Same-sized relatives pool their starts, so each needs fewer of its own.
            peers = list(families.values()).count(families[name])
            own = default_restarts(model, data)
            starts = restarts or max(own // peers, min(own, MIN_RESTARTS))
            opening = functools.partial(
                contest.open_with, starts, functools.partial(report_on, name)
            )
            do_once(opening, contest, checkpoint, f"starts of {name!r}")
            report_on(name, 1, "fitted")
            return contest

        def attempt(action: Any, name: Hashable) -> None:
            try:
                outcomes[name] = action(name)
            except (DataError, ModelError) as error:
                outcomes[name] = error

        # The slowest go first, so that the cores finish together.
        names = sorted(models, key=lambda name: -models[name].n_states)
        placement.map(functools.partial(attempt, open_contest), names)
        names = [name for name in names if isinstance(outcomes[name], Contest)]
        _exchange({name: outcomes[name] for name in names}, placement, report, checkpoint)
        placement.map(functools.partial(attempt, lambda name: _with_icl(outcomes[name])), names)
    return {name: outcomes[name] for name in models}


def _with_icl(contest: Contest) -> Fit:
    result = contest.result()
    _ = result.icl  # Cached now, on all cores.
    return result


def _stand_in(model: HMM, models: Mapping[Hashable, HMM], panel: Panel, restarts: Any) -> Hashable:
    """The name of the largest candidate whose compiled code can fit `model` too."""
    may_share = panel.n_rows <= MAX_ROWS_TO_SHARE and panel.state is None
    may_share = may_share and not isinstance(restarts, Sequence)
    # A stationary law would spread over the closed states too.
    may_share = may_share and not isinstance(model.initial_law, Stationary)
    is_plain = isinstance(model.transitions, Transitions) and not model.covariates
    may_share = may_share and is_plain
    by_size = sorted(models, key=lambda name: -models[name].n_states)
    return next(
        name
        for name in by_size
        if models[name] is model or (may_share and is_cut_from(model, models[name]))
    )


def _exchange(
    by_name: dict[Hashable, Contest],
    placement: Executor,
    report: Report,
    checkpoint: Checkpoint | None,
) -> None:
    """Start each model from its neighbours' latest winners, until nestings are respected."""
    names = {id(contest): name for name, contest in by_name.items()}
    contests = [contest for contest in by_name.values() if contest.leader.status != "failed"]
    news = {id(contest): contest.leader for contest in contests}
    for exchange in range(EXCHANGES):
        before = [contest.leader for contest in contests]

        def borrow(contest: Contest, news: dict[int, Run] = news, exchange: int = exchange) -> None:
            is_labelled = contest.data.source.panel.state is not None
            rng = np.random.default_rng([contest.settings.seed, len(contest.runs)])
            starts = [
                transplant(news[id(other)].model, contest.stand_in, states, rng)
                for other in contests
                if other is not contest and id(other) in news
                for states in _borrowings(contest.model, other.model)
                # Known states tie each number to its meaning.
                if not is_labelled or other.model.n_states == len(states)
            ]
            if starts:
                do_once(
                    lambda: contest.race(contest.add(starts), silent, n_finalists=1),
                    contest,
                    checkpoint,
                    f"exchange {exchange} of {names[id(contest)]!r}",
                )

        done = OPENING_SHARE + (1 - OPENING_SHARE) * exchange / EXCHANGES
        report(done, "starting from neighbours")
        placement.map(borrow, contests)
        news = {
            id(contest): contest.leader
            for contest, old in zip(contests, before, strict=True)
            if contest.leader.objective > old.objective + 10 * NEAR
        }
    for contest in sorted(contests, key=lambda contest: contest.model.n_parameters):
        _respect_nesting(contest, contests)


def _borrowings(model: HMM, other: HMM) -> list[np.ndarray]:
    """The lists of `other`'s states from which `model` may start."""
    states = np.arange(other.n_states)
    if kind(model) != kind(other) or model.is_complete:
        return []
    if model.n_states == other.n_states:
        return [states]
    if model.n_states == other.n_states + 1 and is_cut_from(other, model):
        return [np.append(states, split) for split in states]
    if 1 < model.n_states == other.n_states - 1 and is_cut_from(model, other):
        return [np.delete(states, dropped) for dropped in states]
    return []


def _respect_nesting(contest: Contest, contests: list[Contest]) -> None:
    """If a model nested in this one scores higher, go on from its very maximum."""
    model = contest.model
    nested = [
        c.leader for c in contests if kind(c.model) == kind(model) and is_nested(c.model, model)
    ]
    best = max(nested, key=lambda run: run.objective)
    if best.objective > contest.leader.objective:
        start = transplant(best.model, contest.stand_in, np.arange(model.n_states), None)
        (number,) = contest.add([start])
        contest.finish(number)
        if contest.runs[number].objective > contest.leader.objective:
            contest.winner = number
