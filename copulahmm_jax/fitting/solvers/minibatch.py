"""EM with an M-step after each minibatch of subjects."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.engine.blocks import Block
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.maximisation import propose
from copulahmm_jax.engine.minibatches import batches
from copulahmm_jax.engine.objective import Objective, Priors, log_prior
from copulahmm_jax.engine.prepared import Data, prepare
from copulahmm_jax.fitting.solvers.base import (
    AbstractSolver,
    StepInfo,
    check_count,
    check_resident,
    select,
)
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled

DEFAULT_BATCHES = 16
# The first average spans this many rows for each parameter, and each epoch's this many times more.
ROWS_PER_PARAMETER, WIDENING = 50, 4
# The model, the running sum of the statistics, and the number of batches that this spans.
Carry = tuple[HMM, Statistics, Scalar]


class Epochs(NamedTuple):
    """The state of `MinibatchEM`. The arrays of `blocks` and `table` have the batches first."""

    blocks: list[Block]
    # The objective of a batch, without its blocks.
    common: Objective
    # Each batch's latest statistics.
    table: Statistics
    # The share of the batches that the running average spans.
    span: Float[Array | np.ndarray, ""]
    is_first: Bool[Array | np.ndarray, ""]


class MinibatchEM(AbstractSolver):
    """EM with an M-step after every `batch_size` subjects; by default, a sixteenth of them.

    A step is one epoch. The first epochs use a running average of the statistics, which spans more
    rows each time. Once it would span them all, each batch's new statistics replace its old ones in
    the total (Neal and Hinton's incremental EM), which leaves no noise: the end point is that of
    `EM()`. The objective that a step reports adds up the batches, each under the model of its time.
    """

    batch_size: int | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        if self.batch_size is not None:
            check_count(self, "batch_size")

    def init(self, model: HMM, data: Data, key: PRNGKeyArray) -> Epochs:
        """Return the first state. This lays the batches out on the host, so it cannot be traced."""
        data = prepare(model, data)
        check_resident(self, data)
        size = self.batch_size or -(-len(data.ids) // DEFAULT_BATCHES)
        objectives = [batch.objective for batch in batches(model, data, size, key)]
        blocks = [objective.blocks for objective in objectives]
        blocks = jax.tree.map(lambda *arrays: np.stack(arrays), *blocks)
        table = _zero_table(model, objectives[0], len(objectives))
        span = ROWS_PER_PARAMETER * max(model.n_parameters, 1) / data.source.panel.n_rows
        common = objectives[0].with_blocks([None] * len(blocks))
        return jax.device_put(Epochs(blocks, common, table, np.array(span), np.array(True)))

    def step(self, model: HMM, state: Epochs, data: Data) -> tuple[HMM, Epochs, StepInfo]:
        model, changes, info = _epoch(model, state, prepare(model, data).objective.priors)
        return model, state._replace(**changes), info


@functools.partial(compiled, static_argnums=2)
def _zero_table(model: HMM, batch: Objective, n_batches: int) -> Statistics:
    # Only the shapes are used, so the compiler drops the pass.
    return jax.tree.map(lambda a: jnp.zeros((n_batches, *a.shape), a.dtype), batch.e_step(model))


@compiled
def _epoch(model: HMM, state: Epochs, priors: Priors) -> tuple[HMM, dict[str, PyTree], StepInfo]:
    """Return the model after an M-step for each batch, the state's new fields, and a report."""
    n_batches = len(state.table.log_likelihood)
    is_incremental = ~state.is_first & (state.span >= 1)
    window = jnp.clip(state.span * n_batches, 1, n_batches)
    decay = jnp.where(state.span >= 1, 1, 1 - 1 / window)

    def sum_of_later(table: Array) -> Array:
        # Summed afresh, since subtracting a batch's old statistics could leave a negative count.
        sums = lax.cumsum(table, reverse=True)
        return jnp.concatenate([sums[1:], jnp.zeros_like(sums[:1])]) * is_incremental

    def visit(
        carry: Carry, batch: tuple[Array, list[Block], Statistics]
    ) -> tuple[Carry, Statistics]:
        (model, running, count), (number, blocks, stale) = carry, batch
        fresh = state.common.with_blocks(blocks).e_step(model)
        running = jax.tree.map(lambda old, new: decay * old + new, running, fresh)
        count = decay * count + 1
        # Scaled to all the data, so that the penalty keeps its weight.
        scale = jnp.where(is_incremental, 1, n_batches / count)
        total = jax.tree.map(lambda new, old: scale * new + old, running, stale)
        # On a few rows a rare move would get probability 0, and never come back.
        has_enough = is_incremental | (number + 1 >= window)
        model = select(has_enough, propose(model, total, priors)[0], model)
        return (model, running, count), fresh

    nothing = jax.tree.map(lambda table: jnp.zeros_like(table[0]), state.table)
    by_batch = jnp.arange(n_batches), state.blocks, jax.tree.map(sum_of_later, state.table)
    (model, *_), table = lax.scan(visit, (model, nothing, jnp.zeros(())), by_batch)
    total = jax.tree.map(lambda sums: sums.sum(0), table)
    span = jnp.minimum(WIDENING * state.span, 1)
    changes = {"table": table, "span": span, "is_first": jnp.array(False)}
    info = StepInfo(total.log_likelihood + log_prior(model, priors), statistics=total)
    return model, changes, info
