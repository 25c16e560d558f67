"""Starts as a batch axis, for an accelerator that one start on small data would leave idle."""

import time
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from copulahmm_jax.data.packing import round_up
from copulahmm_jax.fitting import degeneracy
from copulahmm_jax.fitting.run import Run
from copulahmm_jax.fitting.solvers.quasi_newton import QuasiNewton
from copulahmm_jax.model.layout import ACCELERATOR_BLOCK_SIZE, Group
from copulahmm_jax.model.prepared import Prepared
from copulahmm_jax.numerics.compiling import compiled


def is_worthwhile(runs: Sequence[Run]) -> bool:
    if len(runs) < 2 or jax.default_backend() == "cpu" or runs[0].settings.solver is not None:
        return False
    data, size = runs[0].data, len(runs) * len(runs[0].model.state_names)
    is_plain = data.placement.can_trace and not data.placement.is_spread
    return is_plain and data.n_cells * size <= ACCELERATOR_BLOCK_SIZE


@compiled
def _steps(stacked: tuple, groups: list[Group]) -> tuple:
    def one(model: Any, state: Any, priors: Any) -> tuple:
        model, state, info = QuasiNewton().step(model, state, Prepared.of_blocks(groups, priors))
        return model, state, info, degeneracy.examine(model, info.statistics, priors)

    return jax.vmap(one)(*stacked)


def advance(runs: Sequence[Run], until: int, near: float) -> None:
    """What each run's own `advance` does, with one call of the device for a step of them all."""
    width = round_up(len(runs), 1)
    while due := [run for run in runs if run.is_due(until, near)]:
        together = [run for run in due if run.history and isinstance(run.solver, QuasiNewton)]
        for run in due:
            if not any(run is other for other in together):
                run.step()
        if not together:
            continue
        began = time.perf_counter()
        each = [(run.model, run.state, run.data.priors) for run in together]
        each += each[:1] * (width - len(each))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        results = jax.device_get(_steps(stacked, together[0].data.groups))
        seconds = (time.perf_counter() - began) / len(together)
        for number, run in enumerate(together):
            model, state, info, health = jax.tree.map(itemgetter(number), results)
            run.record(model, state, info, health, seconds)
