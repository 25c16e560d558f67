"""Keeping a contest between the stages of a search, so that an interrupted one can go on."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from copulahmm_jax.fitting.contest import Contest
from copulahmm_jax.fitting.run import Run
from copulahmm_jax.fitting.solvers.plain import EM
from copulahmm_jax.model.maximisation import rounding_noise
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import layouts_of, parameters_of, with_parameters

_FIELDS = ("status", "steps", "passes", "seconds")


class Checkpoint(Protocol):
    """The finished stages of one search, as values that JSON can hold. A dict will do.

    It belongs to one table, one set of candidates and one set of options.
    """

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


class _Section:
    def __init__(self, whole: Checkpoint, name: str):
        self.whole, self.name = whole, name

    def get(self, key: str, /) -> Any:
        return self.whole.get(f"{self.name}: {key}")

    def __setitem__(self, key: str, value: Any, /) -> None:
        self.whole[f"{self.name}: {key}"] = value


def section(checkpoint: Checkpoint | None, name: str) -> Checkpoint | None:
    """The part of a checkpoint that belongs to one of several searches, such as a fold's."""
    return None if checkpoint is None else _Section(checkpoint, name)


def do_once(
    stage: Callable[[], None], contest: Contest, checkpoint: Checkpoint | None, key: str
) -> None:
    """Take `contest` through `stage`, or to where that stage left it before."""
    if checkpoint is not None and (kept := checkpoint.get(key)) and _restore(contest, kept):
        return
    stage()
    if checkpoint is not None and contest.leader.status != "failed":
        checkpoint[key] = _describe(contest)


def _describe(contest: Contest) -> dict[str, Any]:
    """Between stages only the leader's model is still needed, and the others' results."""
    leader = contest.leader
    return {
        "free": [np.asarray(p.free).tolist() for p in parameters_of(leader.model)],
        "winner": contest.winner,
        "ended_with_em": contest.settings.solver is None and isinstance(leader.solver, EM),
        "runs": [
            {name: getattr(run, name) for name in _FIELDS}
            | {"penalised": run.penalised.tolist()}
            | {"history": list(run.history) if run is leader else run.history[-1:]}
            for run in contest.runs
        ],
    }


def _restore(contest: Contest, kept: dict[str, Any]) -> bool:
    """Whether it could: the kept model must suit the contest, and score what it did."""
    layouts = layouts_of(contest.stand_in)
    if [layout.n_free for layout in layouts] != [len(free) for free in kept["free"]]:
        return False
    leaves = jax.device_put([np.array(free, float) for free in kept["free"]])
    model = with_parameters(contest.stand_in, [*map(Parameter, leaves, layouts)])
    leader, its_record = Run(model, contest.data, contest.settings), kept["runs"][kept["winner"]]
    leader.penalised = np.array(its_record["penalised"], bool)
    leader._begin()
    objective = its_record["history"][-1][0]
    if not abs(leader._scored().objective - objective) <= rounding_noise(objective):
        return False
    if kept["ended_with_em"]:
        leader.solver = EM()
    contest.runs = [copy.copy(leader) for _ in kept["runs"]]
    for run, record in zip(contest.runs, kept["runs"], strict=True):
        vars(run).update({name: record[name] for name in _FIELDS})
        run.penalised = np.array(record["penalised"], bool)
        run.history = [*map(tuple, record["history"])]
    contest.templates = [contest.model] * len(contest.runs)
    contest.winner, contest.finished = kept["winner"], [kept["winner"]]
    return True
