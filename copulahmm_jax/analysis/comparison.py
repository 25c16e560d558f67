"""Several solvers on one model, from the same starts."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import jax
from jaxtyping import PRNGKeyArray

from copulahmm_jax.engine.executor import Devices
from copulahmm_jax.engine.prepared import Data, Prepared, for_fitting, prepare
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.fit import fit
from copulahmm_jax.fitting.multistart import check_restarts
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Settings, settings_seed
from copulahmm_jax.fitting.solvers.base import AbstractSolver
from copulahmm_jax.fitting.starts import forgotten, initialize
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.tracing import check_not_traced

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Solver = AbstractSolver | None
Name = TypeVar("Name", bound=Hashable)
DEFAULT_STARTS = 3
# A run has reached the best maximum when it is within this many nats of it.
REACHED = 1e-3


class Outcome(NamedTuple):
    """One run's fit or error, and the time that it took."""

    result: Fit | ModelError
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare_solvers`.

    `table` has a row for each solver, and `runs` one for each solver and start.
    `gap` is how far the log-likelihood lies below the best of all runs. In `table` it is that of
    the solver's best run, `reached` counts the runs with a gap under 0.001, and `passes`,
    `seconds` and `cpu_seconds` (of all cores) add up all its runs. Compiling is not timed there,
    but under `first_call`.
    """

    table: "pd.DataFrame"
    runs: "pd.DataFrame"
    fits: dict[Hashable, list[Fit | None]]
    """The fits by solver and start, with None where the run failed."""
    starts: list[HMM]

    def plot(
        self, ax: "Axes | None" = None, *, x: str = "passes", start: int | None = None
    ) -> "Figure":
        """Draw the gap against "passes" or "seconds", by default from the start that did best."""
        from copulahmm_jax.plot.convergence import convergence

        return convergence(self, ax=ax, x=x, start=start)

    def __repr__(self) -> str:
        return self.table.to_string()


def compare_solvers(
    model: HMM,
    data: Data,
    solvers: Mapping[Name, Solver] | Sequence[Solver],
    *,
    restarts: int | Sequence[HMM] | None = None,
    seed: int | PRNGKeyArray = 0,
    penalty: float | None = None,
    tol: float = Settings.tol,
    max_iter: int = Settings.max_iter,
    devices: Devices = None,
    progress: bool | Report | None = None,
) -> Comparison:
    """Run every solver to its end from each of the same starts, one run at a time.

    `solvers` is a list, or a dict by name; None stands for the default. `restarts` is a count or a
    list of models: by default 1 for a complete model, and otherwise 3. Other options are those of
    `fit`. A run that fails is reported in the `error` column of `runs`.
    """
    check_not_traced("compare_solvers", model, data, restarts, seed)
    check_restarts(restarts)
    named, seed = _named(solvers), settings_seed(seed)
    for solver in named.values():
        Settings(solver, seed, penalty, tol, max_iter)  # A bad option is refused before any run.
    model = for_fitting(model, data)
    if isinstance(restarts, Sequence):
        restarts = [for_fitting(start, data) for start in restarts]
    data = prepare(model, data, devices=devices)
    starts = _starts(model, data, restarts, seed)
    run = functools.partial(fit, model, data, seed=seed, penalty=penalty, tol=tol, progress=False)
    outcomes: dict[Hashable, list[Outcome]] = {}
    first_calls = []

    def timed(solver: Solver, start: HMM, steps: int) -> Outcome:
        return _timed(lambda: run(solver=solver, restarts=[start], max_iter=steps))

    with reporting(progress, "Comparing") as report:
        for place, (name, solver) in enumerate(named.items()):
            report(place / len(named), str(name))
            first_calls.append(timed(solver, starts[0], 2).seconds)
            outcomes[name] = [timed(solver, start, max_iter) for start in starts]

    fits = {
        name: [result if isinstance(result, Fit) else None for result, *_ in by_start]
        for name, by_start in outcomes.items()
    }
    if not any(map(any, fits.values())):
        raise cast(ModelError, next(iter(outcomes.values()))[0].result)
    runs = _runs(outcomes)
    return Comparison(_by_solver(runs).assign(first_call=first_calls), runs, fits, starts)


def _named(solvers: Mapping[Name, Solver] | Sequence[Solver]) -> dict[Hashable, Solver]:
    """Return the solvers by name. Those of a list are named after their constructor calls."""
    if not isinstance(solvers, Mapping | list | tuple) or not solvers:
        raise ModelError("compare_solvers() takes a list or dict of solvers, with at least one.")
    if isinstance(solvers, Mapping):
        return {**solvers}
    names = [
        "default" if s is None else repr(s) if isinstance(s, AbstractSolver) else type(s).__name__
        for s in solvers
    ]
    return {
        f"{name} #{names[: place + 1].count(name)}" if names.count(name) > 1 else name: solver
        for place, (name, solver) in enumerate(zip(names, solvers, strict=True))
    }


def _starts(
    model: HMM, data: Prepared, restarts: int | Sequence[HMM] | None, seed: int
) -> list[HMM]:
    """Return the complete models that every solver starts from."""
    if not isinstance(restarts, Sequence):
        count = restarts or (1 if model.is_complete else DEFAULT_STARTS)
        restarts = [model] + [forgotten(model) if model.is_complete else model] * (count - 1)
    keys = jax.random.split(jax.random.key(seed), len(restarts))
    return [initialize(start, data, key) for start, key in zip(restarts, keys, strict=True)]


def _timed(run: Callable[[], Fit]) -> Outcome:
    began, cpu_began = time.perf_counter(), time.process_time()
    try:
        result = run()
    except ModelError as error:
        result = error
    return Outcome(result, time.perf_counter() - began, time.process_time() - cpu_began)


def _runs(outcomes: dict[Hashable, list[Outcome]]) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for name, by_start in outcomes.items():
        for start, (result, seconds, cpu_seconds) in enumerate(by_start):
            is_fit = isinstance(result, Fit)
            rows.append(
                {
                    "solver": name,
                    "start": start,
                    "log_likelihood": result.log_likelihood if is_fit else math.nan,
                    "passes": result.passes if is_fit else math.nan,
                    "seconds": seconds,
                    "cpu_seconds": cpu_seconds,
                    "converged": is_fit and result.converged,
                    "error": "" if is_fit else str(result),
                }
            )
    runs = pd.DataFrame(rows)
    runs.insert(3, "gap", runs["log_likelihood"].max() - runs["log_likelihood"])
    return runs


def _by_solver(runs: "pd.DataFrame") -> "pd.DataFrame":
    table = runs.groupby("solver", sort=False, dropna=False).agg(
        log_likelihood=("log_likelihood", "max"),
        gap=("gap", "min"),
        reached=("gap", lambda gaps: int((gaps < REACHED).sum())),
        passes=("passes", "sum"),
        seconds=("seconds", "sum"),
        cpu_seconds=("cpu_seconds", "sum"),
        converged=("converged", "all"),
    )
    return cast("pd.DataFrame", table)
