"""How long the stays of a semi-Markov chain may have lasted, given the data."""

from dataclasses import dataclass
from typing import cast

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from copulahmm_jax.engine.blocks import Block, Group, log_densities
from copulahmm_jax.engine.executor import Executor, Task
from copulahmm_jax.engine.semi_markov import SemiMarkovChain, chain_of
from copulahmm_jax.inference import semi_markov
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.unrolling import NEGLIGIBLE


@dataclass(frozen=True)
class _Lasted(Task):
    """For each state, the most rows that some stay has a real chance to have lasted."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> Int[Array, " states"]:
        chain = cast(SemiMarkovChain, chain_of(model, group, block))
        problem = chain.problem(chain.lanes(log_densities(model, tables, block.encoded)))
        counts = semi_markov.smooth(problem, block.is_present).counts
        return 1 + (counts.stay > NEGLIGIBLE).sum(1)


def longest_stays(
    model: HMM, groups: list[Group], executor: Executor
) -> Int[np.ndarray, " states"]:
    """Return the most rows that a stay in each state may have lasted, given the data."""
    return np.concatenate(jax.device_get(executor.stack(_Lasted(), model, groups, None))).max(0)
