"""Maximum likelihood."""

from collections.abc import Sequence

from copulahmm_jax.fitting.contest import Contest, check_restarts, default_restarts
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.relocation import relocate
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Settings
from copulahmm_jax.fitting.solvers.base import AbstractSolver
from copulahmm_jax.model.executor import Devices
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data, for_fitting, prepare


def fit(
    model: HMM,
    data: Data,
    *,
    solver: AbstractSolver | None = None,
    restarts: int | Sequence[HMM] | None = None,
    seed: int = 0,
    penalty: float | None = None,
    tol: float = Settings.tol,
    max_iter: int = Settings.max_iter,
    devices: Devices = None,
    progress: bool | Report | None = None,
) -> Fit:
    """Estimate the model's parameters by maximum likelihood.

    Args:
        model: What is left out is started from the data; what is given is the start. If
            closing rows hold an open `gap`, its margins are censored there, and an endpoint whose
            rows hold one gets a margin for it.
        data: A `Panel`, or the result of `prepare`.
        solver: By default `QuasiNewton()`.
        restarts: A number of starts, of which the most promising are run to the end, or a list of
            models, which all are. By default a complete model is one start; an incomplete one gets
            10, and up to 40 on small data. With a count, a complete model is the first start.
            Where starts disagree, the best goes on by dropping a state and splitting another.
        seed: The same seed gives the same fit.
        penalty: Pseudo-rows for every state, 0 for none. By default the result is the best interior
            maximum, and only a state or branch without one keeps a single pseudo-row.
        tol: A monotone solver stops when less than this many nats remain to be gained, and any
            other when its parameters move by less.
        max_iter: The most steps of one start.
        devices: A count or a list of devices, among which the subjects are shared. Under
            `jax.distributed`, every process passes its own subjects and `jax.devices()`.
        progress: Whether to show a bar (by default, on a terminal), or a function of the share of
            the work done and a line of status.
    """
    check_restarts(restarts)
    settings = Settings(solver, seed, penalty, tol, max_iter)
    model = for_fitting(model, data)
    if isinstance(restarts, Sequence):
        restarts = [for_fitting(start, data) for start in restarts]
    data = prepare(model, data, devices=devices)
    contest = Contest(model, model, data, settings)
    with reporting(progress, "Fitting") as report:
        contest.open_with(restarts or default_restarts(model, data), report)
        if not isinstance(restarts, Sequence):
            relocate(contest, report)
    return contest.result()
