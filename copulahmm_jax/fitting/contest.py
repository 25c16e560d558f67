"""All the starts of one model, and the choice among their maxima."""

import copy
import functools
from collections.abc import Sequence

import numpy as np

from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting import degeneracy
from copulahmm_jax.fitting.progress import Report
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Run, Settings, advance_together, in_batches
from copulahmm_jax.fitting.starts import check_estimable, forgotten, sized_for, start_from
from copulahmm_jax.model.decoding import closing_weights, decode
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.prepared import Prepared, prepare
from copulahmm_jax.model.reorder import in_standard_order, interchangeable, take_states
from copulahmm_jax.model.rows import Viterbi
from copulahmm_jax.parameters.part import named_parameters, parameters_of

# The steps after which starts are dropped. On small data steps are cheap, so they all go further.
HEATS = (12, 30, 60, 120)
HEATS_ON_SMALL_DATA = (30, 60, 120)
FEW_ROWS = 8192
# A start that is behind stays in the race only for a lead of at least this many nats.
WORTHWHILE = 1.0
# Only the leader goes nearer to its maximum than this many nats.
NEAR = 1e-3
FINALISTS = 3

_UNFINISHED = {
    "max_iter": "The fit did not converge in {steps} steps. Raise max_iter, or refit its model.",
    "stalled": "The fit did not converge: it stalled before a maximum. Try more starts, or fewer "
    "states.",
}


def check_restarts(restarts: object) -> None:
    count = len(restarts) if isinstance(restarts, Sequence) else restarts
    if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
        raise ModelError(f"restarts must be a positive count or a list of models: {restarts!r}.")


def default_restarts(model: HMM, data: Prepared) -> int:
    if model.is_complete or model.n_states == 1:
        return 1
    # Starts differ by their clusters, which an emission that is given in full has no use for.
    is_given = all(parameter.free is not None for parameter in parameters_of(model.emission))
    if is_given and all(len(states) == 1 for states in interchangeable(model)):
        return 1
    return int(np.clip(100_000 // data.source.totals.rows, 10, 40))


class Contest:
    """The runs use `stand_in`: the model, or a larger one whose extra states `data` closes."""

    def __init__(self, model: HMM, stand_in: HMM, data: Prepared, settings: Settings):
        data.check_has_rows()
        check_estimable(stand_in, data)
        self.data, self.settings = data, settings
        self.model = self.stand_in = sized_for(stand_in, data)
        if model.n_states < stand_in.n_states:
            self.model = take_states(self.stand_in, np.arange(model.n_states))
        self.runs: list[Run] = []
        # For each run, the model as the user wrote it, which decides the order of the states.
        self.templates: list[HMM] = []
        self.finished: list[int] = []
        self.winner = 0

    @property
    def leader(self) -> Run:
        return self.runs[self.winner]

    def from_leader(self) -> "Contest":
        """Another contest, in which this one's leader is the only run so far."""
        other = copy.copy(self)
        other.runs, other.templates = [self.leader], [self.templates[self.winner]]
        other.finished, other.winner = [0], 0
        return other

    def open_with(self, restarts: int | Sequence[HMM], report: Report) -> None:
        """Run the starts that `fit`'s `restarts` stands for."""
        if isinstance(restarts, Sequence):
            templates = guides = blanks = [self._checked(start) for start in restarts]
        else:
            first = self.stand_in
            templates, guides = [self.model] * restarts, [first] * restarts
            blanks = [first] + [forgotten(first) if first.is_complete else first] * (restarts - 1)
        keys = np.random.default_rng(self.settings.seed).integers(
            2**32, size=(len(blanks), 2), dtype=np.uint32
        )
        starts = [
            blank if blank.is_complete else start_from(blank, self.data, key, guide)
            for blank, guide, key in zip(blanks, guides, keys, strict=True)
        ]
        numbers = self.add(starts, templates)
        self.race(numbers, report, len(starts) if isinstance(restarts, Sequence) else FINALISTS)

    def _checked(self, start: HMM) -> HMM:
        check_model(start)
        start = sized_for(start, self.data)
        mine, theirs = (named_parameters(each) for each in (self.model, start))
        for name in mine | theirs:
            if name not in mine or name not in theirs or mine[name].layout != theirs[name].layout:
                raise ModelError(
                    f"A start differs from the model in {name}. Give them the same parts, states, "
                    "zeros, ties and fixed values."
                )
        return start

    def add(self, starts: list[HMM], templates: list[HMM] | None = None) -> list[int]:
        self.runs += [Run(start, self.data, self.settings) for start in starts]
        self.templates += templates or [self.model] * len(starts)
        return list(range(len(self.runs) - len(starts), len(self.runs)))

    def race(self, alive: list[int], report: Report, n_finalists: int) -> None:
        """Take the most promising of these runs to their maxima, and update the winner."""
        heats = HEATS_ON_SMALL_DATA if self.data.source.totals.rows <= FEW_ROWS else HEATS
        heats = heats if len(alive) > n_finalists else ()
        half = max(len(alive) // 2, n_finalists)
        sizes = [len(alive), half, *[n_finalists] * len(heats)]
        done = iter(np.linspace(0, 1, sum(sizes[: len(heats) + 1]) + 2)[1:-1])

        def advance(batch: Sequence[Run], steps: int) -> None:
            advance_together(batch, steps, NEAR)
            best = max(run.objective for run in self.runs)
            for number, run in enumerate(self.runs):
                if any(run is other for other in batch):
                    report(float(next(done, 0.99)), f"start {number + 1}, best so far {best:,.2f}")

        def advance_all(numbers: list[int], steps: int) -> None:
            batches = in_batches([self.runs[number] for number in numbers])
            self.data.map(functools.partial(advance, steps=steps), batches)

        reserve = []
        for size, steps in zip(sizes[1:], heats, strict=False):
            advance_all(alive, steps)
            ranked = sorted(alive, key=self._rank)
            lead = min(map(self._rank, [ranked[0], *self.finished]))
            alive = ranked[:size] + [n for n in ranked[size:] if self._may_overtake(n, lead)]
            reserve += [n for n in ranked[:half] if n not in alive]
        finalists = [self.winner] if self.finished else []
        while alive:
            advance_all(alive, self.settings.max_iter)
            finalists += alive
            # Go on only for a start that might avoid the best one's collapse.
            flaws = min(self._rank(number)[:2] for number in finalists)
            reserve = [number for number in reserve if self._rank(number)[:2] < flaws]
            alive, reserve = reserve[:n_finalists], reserve[n_finalists:]
        if not self.finished and not heats:
            self.data.map(self.finish, finalists)
        while (best := min(finalists, key=self._rank)) not in self.finished:
            self.finish(best)
        self.winner = best

    def finish(self, number: int) -> None:
        if number not in self.finished:
            self.runs[number] = self.runs[number].finish()
            self.finished.append(number)

    def _may_overtake(self, number: int, lead: tuple[int, int, float]) -> bool:
        """Where states overlap, an early rank says little: a start may still be climbing fast."""
        run, rank = self.runs[number], self._rank(number)
        is_open = run.status == "running" and rank[:2] <= lead[:2]
        return is_open and run.recent_gain >= rank[2] - lead[2] + WORTHWHILE

    def _rank(self, number: int) -> tuple[int, int, float]:
        return self.runs[number].rank()

    def result(self) -> Fit:
        run, panel, size = self.leader, self.data.source.panel, self.model.n_states
        if run.status == "failed" or run.statistics is None or run.health is None:
            raise ModelError(
                "Every start ran into a log-likelihood that is not finite. Rescale columns of "
                "extreme size, give other starting values, or use the default solver."
            )
        totals = self.data.source.totals
        labelled = totals.known_states
        sets = interchangeable(self.templates[self.winner])
        sets = [[state for state in members if state not in labelled] for members in sets]
        sets += [[state] for state in range(size) if state in labelled]
        order = in_standard_order(run.model, sets)
        notes = degeneracy.describe(
            run.model, run.statistics, run.health, run.penalised, run.collapsed, order
        )
        if run.status in _UNFINISHED:
            unfinished = _UNFINISHED[run.status].format(steps=run.steps)
            notes = [unfinished, *degeneracy.describe_runaways(run.model), *notes]
        visits = (np.asarray(run.statistics.visits) - closing_weights(run.model, self.data)).clip(0)
        objective, passes, seconds = map(list, zip(*run.history, strict=True))
        log_joint = functools.partial(_viterbi_log_joint, run.model, self.data)
        if self.data.executor.spans_hosts:  # Later, one process alone might ask for it.
            log_joint = functools.partial(float, log_joint())
        return Fit(
            model=take_states(run.model, order),
            log_likelihood=float(run.statistics.log_likelihood),
            n=totals.visits,
            n_subjects=totals.subjects,
            converged=run.status == "converged",
            passes=sum(each.passes for each in self.runs),
            warnings=notes,
            solver=type(run.solver).__name__,
            visits=[*visits[order].tolist(), *visits[run.model.n_states :].tolist()],
            trace_columns={"objective": objective, "passes": passes, "seconds": seconds},
            restart_columns=self._restart_columns(),
            data=self.data if self.stand_in is self.model else prepare(self.model, panel),
            settings=self.settings,
            pseudo_rows=_pseudo_rows(run, order),
            roles=panel.roles,
            reading=panel.reading,
            viterbi_log_joint=log_joint,
        )

    def _restart_columns(self) -> dict[str, list]:
        return {
            "objective": [run.objective for run in self.runs],
            "status": ["dropped" if run.status == "running" else run.status for run in self.runs],
            "converged": [run.status == "converged" for run in self.runs],
            "penalised": [bool(run.penalised.any()) for run in self.runs],
            "steps": [run.steps for run in self.runs],
            "passes": [run.passes for run in self.runs],
            "chosen": [run is self.leader for run in self.runs],
        }


def _pseudo_rows(run: Run, order: np.ndarray) -> list[np.ndarray] | None:
    """The penalty in force at the end, with the hidden states in this order."""
    rows = [np.asarray(prior.rows) for prior in run.data.objective.priors.emission]
    if not any(own.any() for own in rows):
        return None
    hidden = len(run.model.emission.factors())
    return [own[order] for own in rows[:hidden]] + rows[hidden:]


def _viterbi_log_joint(model: HMM, data: Prepared) -> float:
    """Given the rows that are conditioned on, if any."""
    joint = float(np.asarray(decode(Viterbi(), model, data)[1], float).sum())
    joint = float(data.executor.over_hosts(np.array(joint)))
    given = data.objective.e_step(model).given if data.objective.given else None
    return joint if given is None else joint - float(given.log_likelihood)
