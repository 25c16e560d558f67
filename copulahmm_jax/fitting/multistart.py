"""Multi-start search: many runs of one model, of which the less promising are dropped early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from jaxtyping import Bool, Float

from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.maximisation import rounding_noise
from copulahmm_jax.engine.prepared import Prepared, in_content_order
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting import ridges
from copulahmm_jax.fitting.loop import compile_ahead
from copulahmm_jax.fitting.priors import labelled_by_priors, under_function
from copulahmm_jax.fitting.progress import Report, silent
from copulahmm_jax.fitting.run import (
    PAUSE_GAIN,
    Rank,
    Run,
    Settings,
    Status,
    advance,
    advance_in_parallel,
    begin,
    default_solver,
    finish,
    lift,
    with_runaways,
)
from copulahmm_jax.fitting.solvers.base import is_monotone
from copulahmm_jax.fitting.splines import with_first_weights, with_weights_of
from copulahmm_jax.fitting.starts import (
    LEAST_UNIFORM,
    check_estimable,
    forgotten,
    n_uniforms,
    on_time_scales,
    sized_for,
    start_from,
)
from copulahmm_jax.margins.mixture import mixtures_of
from copulahmm_jax.model.class_order import interchangeable_classes
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.reorder import take_states, twin_states
from copulahmm_jax.parameters.part import named_parameters, parameters_of

# The steps after which runs are dropped. On small data steps are cheap, so all runs go further.
CHECKS = (12, 30, 60, 120)
CHECKS_ON_SMALL_DATA = (30, 60, 120)
SMALL_DATA_ROWS = 8192
# A default search begins with this many starts, and doubles them until enough agree.
FIRST_ROUND = 8
# Its starts times the data's rows stay within this, but it may always take two rounds.
START_ROWS, MOST_STARTS = 200_000, 64
# How many runs pass every check: of a count of starts, and of a default search's round.
SURVIVORS, SURVIVORS_OF_A_ROUND = 3, 4
# Any other run stays only if it may end this many nats above the best.
WORTHWHILE_GAIN = 1.0
# A run within this many nats of the best may pass it once a penalty is lifted.
LIFTING_REACH = 10.0
# A run that follows the best one has this many steps, or three times as many as that took.
MIN_STEPS = 300
# Objectives that differ by less than this many nats belong to one maximum.
SAME_MAXIMUM = 50 * PAUSE_GAIN


@dataclass(frozen=True, eq=False)
class MultiStart:
    """The record of a multi-start search. The functions that extend it return a new one."""

    model: HMM
    # What the runs fit: `model`, or a larger one whose extra states `data` closes, so that several
    # sizes share compiled code.
    padded: HMM
    data: Prepared
    settings: Settings
    runs: tuple[Run, ...] = ()
    # The place in `runs` of the best one, which is finished. None while there are no runs.
    chosen: int | None = None
    # The starts that the user listed, if any. They are the first runs'.
    listed: tuple[HMM, ...] = ()

    @property
    def best(self) -> Run:
        assert self.chosen is not None
        return self.runs[self.chosen]

    @property
    def as_written(self) -> HMM:
        """The user's model behind the best run, whose given values tell which states are alike."""
        is_listed = self.chosen is not None and self.chosen < len(self.listed)
        return self.listed[self.chosen or 0] if is_listed else self.model

    @property
    def is_small(self) -> bool:
        """Whether the data are small, so that steps are cheap and many maxima arise by chance."""
        return self.data.source.totals.rows <= SMALL_DATA_ROWS

    @property
    def agreeing(self) -> Bool[np.ndarray, " runs"]:
        """Which runs reached the best one's maximum."""
        objectives = self.best.weight_scale * np.array([run.objective for run in self.runs])
        return agree(objectives, objectives[self.chosen])

    @property
    def can_go_on(self) -> bool:
        """Whether the best run is at a maximum, from which further runs may start."""
        return self.best.status is Status.CONVERGED and bool(is_monotone(self.best.solver))

    @property
    def trial_settings(self) -> Settings:
        """The settings of such runs. One on a ridge would otherwise use up all of `max_iter`."""
        most = max(MIN_STEPS, 3 * self.best.steps)
        return replace(self.settings, max_iter=min(self.settings.max_iter, most))

    def with_best(self, run: Run) -> "MultiStart":
        """Return the search with `run` in place of its best."""
        runs = (run if place == self.chosen else old for place, old in enumerate(self.runs))
        return replace(self, runs=tuple(runs))


def agree(
    objectives: Float[np.ndarray, " runs"], best: Float[np.ndarray, " runs"] | float
) -> Bool[np.ndarray, " runs"]:
    """Return which of the objectives belong to the same maximum as `best`."""
    with np.errstate(invalid="ignore"):  # A failed run's objective is not finite.
        return abs(objectives - best) < np.maximum(SAME_MAXIMUM, rounding_noise(best))


def check_restarts(restarts: object) -> None:
    """Raise unless `restarts` is None, a positive count or a list that is not empty."""
    count = len(restarts) if isinstance(restarts, Sequence) else restarts
    if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
        raise ModelError(f"restarts must be a positive count or a list of models: {restarts!r}.")


def for_starts(model: HMM, data: Prepared, restarts: int | Sequence[HMM] | None) -> Prepared:
    """Return the data `in_content_order` if a search on them will have random starts."""
    is_given = isinstance(restarts, Sequence) or (model.is_complete and restarts is None)
    is_given = is_given or (model.n_states == 1 and not _is_mixed(model))
    return data if is_given else in_content_order(model, data)


def _is_mixed(model: HMM) -> bool:
    """Return whether something besides the states is hidden, and gives several maxima."""
    return bool(mixtures_of(model)) or isinstance(model, LatentClasses)


def new_search(model: HMM, padded: HMM, data: Prepared, settings: Settings) -> MultiStart:
    """Return a search without runs, after checking that the data can estimate the model."""
    data.check_has_rows()
    check_estimable(padded, data)
    padded = with_first_weights(sized_for(padded, data), data)
    is_smaller = model.n_states < padded.n_states
    model = take_states(padded, np.arange(model.n_states)) if is_smaller else padded
    settings = replace(settings, prior=settings.prior and settings.prior.traced(padded))
    return MultiStart(model, padded, under_function(data, settings.prior), settings)


def run_starts(
    search: MultiStart, restarts: int | Sequence[HMM] | None, report: Report, n_peers: int = 1
) -> MultiStart:
    """Return a new search after the starts that `restarts`, as `fit` takes it, stands for.

    `n_peers` related models, which will pool their maxima, share the limit on default starts.
    """
    rng, data = np.random.default_rng(search.settings.seed), search.data
    listed = (
        tuple(_checked_start(s, search) for s in restarts) if isinstance(restarts, Sequence) else ()
    )
    first = listed[0] if listed else search.padded
    compile_ahead(search.settings.solver or default_solver(first, data), first, data)
    if isinstance(restarts, Sequence):
        scaled = [on_time_scales(model, data) for model in listed]
        starts = [_starts(copies, len(copies), data, rng) for copies in scaled]
        listed = tuple(model for model, some in zip(listed, starts, strict=True) for _ in some)
        starts = [start for some in starts for start in some]
        search = successive_halving(replace(search, listed=listed), starts, len(starts), report)
    elif restarts is None and not _are_starts_alike(search.model):
        most = min(START_ROWS // data.source.totals.rows, MOST_STARTS) // n_peers
        search = _until_starts_agree(search, FIRST_ROUND * max(most // FIRST_ROUND, 2), rng, report)
    else:
        scaled = on_time_scales(first, data)
        n_others = max((restarts or 1) - len(scaled), 0)
        starts = _starts(scaled, len(scaled) + n_others * (not first.is_complete), data, rng)
        if first.is_complete:
            starts += [_start(forgotten(first), first, data, rng) for _ in range(n_others)]
        search = successive_halving(search, starts, SURVIVORS, report)
    return _from_the_inside(search)


def _from_the_inside(search: MultiStart) -> MultiStart:
    """Return the search after a run from its best, with any extreme rates and effects pulled in.

    Out there the likelihood is flat, so a solver stops whether or not it is at a maximum. The new
    run either ends higher, or comes back, or shows that the data leave those values open.
    """
    best = search.best
    if not search.can_go_on or best.statistics is None:
        return search
    if (start := ridges.pulled_in(best.model, best.statistics, search.data)) is None:
        return search
    run = begin(start, search.data, search.trial_settings)
    run = finish(*advance([run], run.settings.max_iter, PAUSE_GAIN))
    passes = best.passes + run.passes
    if run.status is not Status.CONVERGED or is_higher(best, run):
        return search.with_best(replace(best, passes=passes))
    best, run = (run, best) if is_higher(run, best) else (best, run)
    best = replace(best, passes=passes)
    # The states may have changed places.
    visits = [np.asarray(cast(Statistics, each.statistics).visits) for each in (best, run)]
    if not is_higher(best, run) and np.allclose(*visits, rtol=0.01, atol=0.01):
        best = with_runaways(replace(best, runaway=best.runaway | run.runaway), run)
    return search.with_best(best)


def is_higher(run: Run, other: Run) -> bool:
    """Return whether `run` ranks above `other`, and is not at the same maximum."""
    flaws, loss = run.rank()
    return (flaws, loss + SAME_MAXIMUM) < other.rank()


def best_of_trials(search: MultiStart, trials: Sequence[HMM], survivors: int) -> MultiStart:
    """Return the search with the best of `trials` in place of its best run, if that is higher.

    Either way, the best run counts their passes.
    """
    best = search.best
    trial = replace(search, settings=search.trial_settings, runs=(best,), chosen=0)
    trial = successive_halving(trial, trials, survivors)
    has_gained = trial.best.status is Status.CONVERGED and is_higher(trial.best, best)
    passes = sum(run.passes for run in trial.runs)
    return search.with_best(replace(trial.best if has_gained else best, passes=passes))


def _until_starts_agree(
    search: MultiStart, most: int, rng: np.random.Generator, report: Report
) -> MultiStart:
    """Return the search after rounds of starts, which end when enough reach the best maximum.

    Suppose that a higher maximum is at least as easy to reach as the best one found. Then the
    chance that r starts reach the lower one before any reaches the higher is at most 2 ** -r.
    Small data can afford a larger r, and one that grows with the number of maxima seen, since the
    highest of many is often harder to reach.
    """
    while (done := len(search.runs)) < most:
        count = min(max(done, FIRST_ROUND), most - done)

        def report_on_round(share: float, text: str, done: int = done, count: int = count) -> None:
            report((done + share * count) / most, text)

        starts = _starts(on_time_scales(search.padded, search.data), count, search.data, rng)
        search = successive_halving(search, starts, SURVIVORS_OF_A_ROUND, report_on_round)
        enough = FIRST_ROUND * _n_maxima(search) if search.is_small else SURVIVORS_OF_A_ROUND
        # A run that has used up its steps is at no maximum, so others could not agree with it.
        if search.agreeing.sum() >= enough or search.best.status is Status.MAX_ITER:
            break
    return search


def _n_maxima(search: MultiStart) -> int:
    """Return how many different maxima the runs have reached, which dropped runs may not have."""
    ends = np.sort([run.weight_scale * run.objective for run in search.runs if run.is_at_maximum])
    return 1 + int((~agree(ends[:-1], ends[1:])).sum())


def _are_starts_alike(model: HMM) -> bool:
    """Return whether the model leaves nothing open that would send its starts different ways."""
    if model.is_complete or (model.state_map.n_hidden == 1 and not _is_mixed(model)):
        return True
    if isinstance(model, LatentClasses):  # Values by class settle which subjects each has.
        is_given = all(one.is_complete for one in model.classes)
        return is_given and len(interchangeable_classes(model)) == model.n_classes
    # An emission that is given in full settles which rows a state has, unless states share it.
    is_given = all(parameter.free is not None for parameter in parameters_of(model.emission))
    return is_given and not twin_states(model) and model.state_map.is_identity


def _starts(
    scaled: Sequence[HMM], count: int, data: Prepared, rng: np.random.Generator
) -> list[HMM]:
    """Return `count` starts from each of `on_time_scales` in turn, less any that underflow."""
    starts = []
    for number in range(count):
        model = scaled[number % len(scaled)]
        start = _start(model, model, data, rng)
        may_underflow = len(scaled) > 1 and model is scaled[0]
        if not may_underflow or np.isfinite(float(data.objective.e_step(start).log_likelihood)):
            starts.append(start)
    return starts


def _start(model: HMM, guide: HMM, data: Prepared, rng: np.random.Generator) -> HMM:
    """Return the model, completed at random if it lacks values."""
    if model.is_complete:
        return model
    start = start_from(model, data, rng.uniform(LEAST_UNIFORM, 1, n_uniforms(model, data)), guide)
    return labelled_by_priors(start, guide, data)


def _checked_start(start: HMM, search: MultiStart) -> HMM:
    """Return a start that the user listed, sized for the data, if it has the model's structure."""
    check_model(start)
    start = with_weights_of(sized_for(start, search.data), search.model)
    wanted, listed = named_parameters(search.model), named_parameters(start)
    for name in wanted | listed:
        if name not in wanted or name not in listed or wanted[name].layout != listed[name].layout:
            raise ModelError(
                f"A start differs from the model in {name}. Give them the same parts, states, "
                "zeros, ties and fixed values."
            )
    return start


def successive_halving(
    search: MultiStart, starts: Sequence[HMM], survivors: int, report: Report = silent
) -> MultiStart:
    """Return the search with runs from `starts` added, and the best of all its runs chosen.

    The better half of the new runs pass the first check, and `survivors` of them the later ones.
    Any other stays while it gains fast enough to overtake. Those left go on to their maxima.
    """
    runs = [*search.runs, *(begin(start, search.data, search.settings) for start in starts)]
    active = list(range(len(search.runs), len(runs)))
    finished = [] if search.chosen is None else [search.chosen]
    checks = CHECKS_ON_SMALL_DATA if search.is_small else CHECKS
    checks = checks if len(active) > survivors else ()
    half = max(len(active) // 2, survivors)
    sizes = [len(active), half, *[survivors] * len(checks)]
    shares_done = iter(np.linspace(0, 1, sum(sizes[: len(checks) + 1]) + 2)[1:-1].tolist())

    def rank(number: int) -> Rank:
        return runs[number].rank()

    def go_on(numbers: list[int], until: int) -> None:
        def keep(place: int, run: Run) -> None:
            number = numbers[place]
            runs[number] = run
            best = max(run.objective for run in runs)
            report(next(shares_done, 0.99), f"start {number + 1}, best so far {best:,.2f}")

        advance_in_parallel([runs[number] for number in numbers], until, PAUSE_GAIN, keep)

    reserve = []
    for size, until in zip(sizes[1:], checks, strict=False):
        go_on(active, until)
        ranked = sorted(active, key=rank)
        best = min(map(rank, [ranked[0], *finished]))
        active = ranked[:size] + [n for n in ranked[size:] if _may_overtake(runs[n], best)]
        reserve += [n for n in ranked[:half] if n not in active]
    candidates = list(finished)
    while active:
        go_on(active, search.settings.max_iter)
        candidates += active
        # A dropped run returns only if it has fewer flaws, such as a collapse, than all of these.
        flaws = min(rank(number).flaws for number in candidates)
        reserve = [number for number in reserve if rank(number).flaws < flaws]
        active, reserve = reserve[:survivors], reserve[survivors:]
    if not finished and not checks:
        runs, finished = search.data.map(finish, runs), candidates
    else:
        best = runs[min(candidates, key=rank)]
        due = [n for n in range(len(search.runs), len(runs)) if _may_be_lifted(runs[n], best)]
        for number, run in zip(due, search.data.map(lift, [runs[n] for n in due]), strict=True):
            runs[number] = run
        candidates += due
    # Finishing a run can change its rank.
    while (chosen := min(candidates, key=rank)) not in finished:
        runs[chosen] = finish(runs[chosen])
        finished.append(chosen)
    return replace(search, runs=tuple(runs), chosen=chosen)


def _may_be_lifted(run: Run, best: Run) -> bool:
    """Return whether the run is at a maximum under a penalty, and may reach the best without it."""
    if not (run.is_at_maximum and run.penalised.any()) or run.diagnostics is None:
        return False
    is_spared = run.minor_units | ~np.asarray(run.diagnostics.has_few_rows)
    is_near = run.weight_scale * (best.objective - run.objective) < LIFTING_REACH
    return is_near and bool(is_spared[run.penalised].all())


def _may_overtake(run: Run, best: Rank) -> bool:
    """Return whether the run would pass the best one by repeating its recent gain.

    Where states overlap, an early rank says little, since a run may still be climbing fast.
    """
    flaws, loss = run.rank()
    is_eligible = run.status is Status.RUNNING and flaws <= best.flaws
    return is_eligible and run.recent_gain >= loss - best.loss + WORTHWHILE_GAIN
