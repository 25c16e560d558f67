"""Several solvers on one model, from the same starts."""

import math
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.contest import check_restarts
from copulahmm_jax.fitting.fit import fit
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Settings
from copulahmm_jax.fitting.solvers.base import AbstractSolver
from copulahmm_jax.fitting.starts import forgotten, initialize
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data, Prepared, for_fitting, prepare

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Solver = AbstractSolver | None
DEFAULT_STARTS = 3
# A run has reached the best maximum when it is within this many nats of it.
REACHED = 1e-3


class Outcome(NamedTuple):
    found: Fit | ModelError
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """`table` has a row for each solver, and `runs` one for each solver and start.

    `gap` is how far the log-likelihood lies below the best of all runs. In `table` it is that of
    the solver's best run, `reached` counts the runs with a gap under 0.001, and `passes`,
    `seconds` and `cpu_seconds` (of all cores) add up all its runs. Compiling is not timed there,
    but under `first_call`.
    """

    table: "pd.DataFrame"
    runs: "pd.DataFrame"
    fits: dict[Hashable, list[Fit | None]]
    """By solver and start; None where the run failed."""
    starts: list[HMM]

    def plot(
        self, ax: "Axes | None" = None, *, x: str = "passes", start: int | None = None
    ) -> "Figure":
        """The gap against "passes" or "seconds", by default from the start that did best."""
        from copulahmm_jax.plot.convergence import convergence

        return convergence(self, ax=ax, x=x, start=start)

    def __repr__(self) -> str:
        return self.table.to_string()


def compare_solvers(
    model: HMM,
    data: Data,
    solvers: Mapping[Any, Solver] | Sequence[Solver],
    *,
    restarts: int | Sequence[HMM] | None = None,
    progress: bool | Report | None = None,
    **fit_options: Any,
) -> Comparison:
    """Run every solver to its end from each of the same starts, one run at a time.

    `solvers` is a list, or a dict by name; None stands for the default. `restarts` is a count or a
    list of models: by default 1 for a complete model, and otherwise 3. Other options are those of
    `fit`. A run that fails is reported in the `error` column of `runs`.
    """
    check_restarts(restarts)
    named = _named(solvers)
    settings = [Settings(solver, **fit_options) for solver in named.values()]
    model = for_fitting(model, data)
    if isinstance(restarts, Sequence):
        restarts = [for_fitting(start, data) for start in restarts]
    data = prepare(model, data)
    starts = _starts(model, data, restarts, settings[0].seed)
    outcomes: dict[Hashable, list[Outcome]] = {}
    with reporting(progress, "Comparing") as report:
        for place, (name, solver) in enumerate(named.items()):
            report(place / len(named), str(name))
            options = fit_options | {"solver": solver}
            outcomes[name] = [_timed(model, data, starts[0], options | {"max_iter": 2})]
            outcomes[name] += [_timed(model, data, start, options) for start in starts]

    first_calls = [each.pop(0).seconds for each in outcomes.values()]
    fits = {
        name: [found if isinstance(found, Fit) else None for found, *_ in each]
        for name, each in outcomes.items()
    }
    if not any(map(any, fits.values())):
        raise next(iter(outcomes.values()))[0][0]  # pyright: ignore[reportGeneralTypeIssues]
    runs = _runs(outcomes)
    return Comparison(_by_solver(runs).assign(first_call=first_calls), runs, fits, starts)


def _named(solvers: Mapping[Any, Solver] | Sequence[Solver]) -> dict[Hashable, Solver]:
    if not isinstance(solvers, Mapping | list | tuple) or not solvers:
        raise ModelError("compare_solvers() takes a list or dict of solvers, with at least one.")
    if isinstance(solvers, Mapping):
        return dict(solvers)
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
    if not isinstance(restarts, Sequence):
        count = restarts or (1 if model.is_complete else DEFAULT_STARTS)
        restarts = [model] + [forgotten(model) if model.is_complete else model] * (count - 1)
    keys = jax.random.split(jax.random.key(seed), len(restarts))
    return [initialize(each, data, key) for each, key in zip(restarts, keys, strict=True)]


def _timed(model: HMM, data: Prepared, start: HMM, options: dict[str, Any]) -> Outcome:
    began, cpu_began = time.perf_counter(), time.process_time()
    try:
        outcome = fit(model, data, restarts=[start], progress=False, **options)
    except ModelError as error:
        outcome = error
    return Outcome(outcome, time.perf_counter() - began, time.process_time() - cpu_began)


def _runs(outcomes: dict[Hashable, list[Outcome]]) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for name, each in outcomes.items():
        for start, (found, seconds, cpu_seconds) in enumerate(each):
            is_fit = isinstance(found, Fit)
            rows.append(
                {
                    "solver": name,
                    "start": start,
                    "log_likelihood": found.log_likelihood if is_fit else math.nan,
                    "passes": found.passes if is_fit else math.nan,
                    "seconds": seconds,
                    "cpu_seconds": cpu_seconds,
                    "converged": is_fit and found.converged,
                    "error": "" if is_fit else str(found),
                }
            )
    runs = pd.DataFrame(rows)
    runs.insert(3, "gap", runs["log_likelihood"].max() - runs["log_likelihood"])
    return runs


def _by_solver(runs: "pd.DataFrame") -> "pd.DataFrame":
    table: Any = runs.groupby("solver", sort=False, dropna=False).agg(
        log_likelihood=("log_likelihood", "max"),
        gap=("gap", "min"),
        reached=("gap", lambda gaps: int((gaps < REACHED).sum())),
        passes=("passes", "sum"),
        seconds=("seconds", "sum"),
        cpu_seconds=("cpu_seconds", "sum"),
        converged=("converged", "all"),
    )
    return table
