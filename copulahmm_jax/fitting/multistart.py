"""Multi-start search: many runs of one model, of which the less promising are dropped early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from jaxtyping import PRNGKeyArray

from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.progress import Report, silent
from copulahmm_jax.fitting.run import (
    Rank,
    Run,
    Settings,
    Status,
    advance_in_parallel,
    begin,
    finish,
)
from copulahmm_jax.fitting.starts import check_estimable, forgotten, sized_for, start_from
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.reorder import interchangeable, take_states
from copulahmm_jax.parameters.part import named_parameters, parameters_of

# The steps after which runs are dropped. On small data steps are cheap, so all runs go further.
ROUNDS = (12, 30, 60, 120)
ROUNDS_ON_SMALL_DATA = (30, 60, 120)
SMALL_DATA_ROWS = 8192
# How many runs survive every round.
SURVIVORS = 3
# Any other run stays only if it may end this many nats above the best.
WORTHWHILE_GAIN = 1.0
# Only the best run goes nearer to its maximum than this many nats.
PAUSE_GAIN = 1e-3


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

    def with_best(self, run: Run) -> "MultiStart":
        """Return the search with `run` in place of its best."""
        runs = (run if place == self.chosen else old for place, old in enumerate(self.runs))
        return replace(self, runs=tuple(runs))


def check_restarts(restarts: object) -> None:
    """Raise unless `restarts` is None, a positive count or a list that is not empty."""
    count = len(restarts) if isinstance(restarts, Sequence) else restarts
    if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
        raise ModelError(f"restarts must be a positive count or a list of models: {restarts!r}.")


def default_restarts(model: HMM, data: Prepared) -> int:
    """Return the number of starts: 1 if all would be alike, and otherwise 10 to 40."""
    if model.is_complete or model.n_states == 1:
        return 1
    # Starts differ by their clusters, which an emission that is given in full has no use for.
    is_given = all(parameter.free is not None for parameter in parameters_of(model.emission))
    if is_given and all(len(states) == 1 for states in interchangeable(model)):
        return 1
    return int(np.clip(100_000 // data.source.totals.rows, 10, 40))


def new_search(model: HMM, padded: HMM, data: Prepared, settings: Settings) -> MultiStart:
    """Return a search without runs, after checking that the data can estimate the model."""
    data.check_has_rows()
    check_estimable(padded, data)
    padded = sized_for(padded, data)
    is_smaller = model.n_states < padded.n_states
    model = take_states(padded, np.arange(model.n_states)) if is_smaller else padded
    return MultiStart(model, padded, data, settings)


def run_starts(search: MultiStart, restarts: int | Sequence[HMM], report: Report) -> MultiStart:
    """Return a new search after the starts that `restarts`, as `fit` takes it, stands for."""
    if isinstance(restarts, Sequence):
        guides = models = [_checked_start(start, search) for start in restarts]
        search, survivors = replace(search, listed=tuple(models)), len(models)
    else:
        first, survivors = search.padded, SURVIVORS
        guides = [first] * restarts
        models = [first] + [forgotten(first) if first.is_complete else first] * (restarts - 1)
    rng = np.random.default_rng(search.settings.seed)
    # Raw keys from NumPy, since splitting a JAX key would be one more compilation.
    keys = cast(PRNGKeyArray, rng.integers(2**32, size=(len(models), 2), dtype=np.uint32))
    starts = [
        model if model.is_complete else start_from(model, search.data, key, guide)
        for model, guide, key in zip(models, guides, keys, strict=True)
    ]
    return successive_halving(search, starts, survivors, report)


def _checked_start(start: HMM, search: MultiStart) -> HMM:
    """Return a start that the user listed, sized for the data, if it has the model's structure."""
    check_model(start)
    start = sized_for(start, search.data)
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

    The better half of the new runs survive the first round, and `survivors` of them the later ones.
    Any other stays while it gains fast enough to overtake. Those left go on to their maxima.
    """
    runs = [*search.runs, *(begin(start, search.data, search.settings) for start in starts)]
    active = list(range(len(search.runs), len(runs)))
    finished = [] if search.chosen is None else [search.chosen]
    is_small = search.data.source.totals.rows <= SMALL_DATA_ROWS
    rounds = () if len(active) <= survivors else ROUNDS_ON_SMALL_DATA if is_small else ROUNDS
    half = max(len(active) // 2, survivors)
    sizes = [len(active), half, *[survivors] * len(rounds)]
    shares_done = iter(np.linspace(0, 1, sum(sizes[: len(rounds) + 1]) + 2)[1:-1].tolist())

    def rank(number: int) -> Rank:
        return runs[number].rank()

    def advance(numbers: list[int], until: int) -> None:
        def keep(place: int, run: Run) -> None:
            number = numbers[place]
            runs[number] = run
            best = max(run.objective for run in runs)
            report(next(shares_done, 0.99), f"start {number + 1}, best so far {best:,.2f}")

        advance_in_parallel([runs[number] for number in numbers], until, PAUSE_GAIN, keep)

    reserve = []
    for size, until in zip(sizes[1:], rounds, strict=False):
        advance(active, until)
        ranked = sorted(active, key=rank)
        best = min(map(rank, [ranked[0], *finished]))
        active = ranked[:size] + [n for n in ranked[size:] if _may_overtake(runs[n], best)]
        reserve += [n for n in ranked[:half] if n not in active]
    candidates = list(finished)
    while active:
        advance(active, search.settings.max_iter)
        candidates += active
        # A dropped run returns only if it has fewer flaws, such as a collapse, than all of these.
        flaws = min(rank(number).flaws for number in candidates)
        reserve = [number for number in reserve if rank(number).flaws < flaws]
        active, reserve = reserve[:survivors], reserve[survivors:]
    if not finished and not rounds:
        runs, finished = search.data.map(finish, runs), candidates
    # Finishing a run can change its rank.
    while (chosen := min(candidates, key=rank)) not in finished:
        runs[chosen] = finish(runs[chosen])
        finished.append(chosen)
    return replace(search, runs=tuple(runs), chosen=chosen)


def _may_overtake(run: Run, best: Rank) -> bool:
    """Return whether the run would pass the best one by repeating its recent gain.

    Where states overlap, an early rank says little, since a run may still be climbing fast.
    """
    flaws, loss = run.rank()
    is_eligible = run.status is Status.RUNNING and flaws <= best.flaws
    return is_eligible and run.recent_gain >= loss - best.loss + WORTHWHILE_GAIN
