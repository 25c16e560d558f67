"""One pass of forward-backward over the data, collecting whatever the factors' readers ask for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.emissions.factor import Reader
from copulahmm_jax.inference.scaled import follow_best_path, smooth
from copulahmm_jax.model.blocks import Chain, Task, log_exits, read_emissions, sum_blocks
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Block, Group, Prepared
from copulahmm_jax.numerics.sums import weighted_sums


class Statistics(NamedTuple):
    """Sums over subjects, so they add over any split of the data.

    `terms` follows `model.terms()`: first-row counts, transition counts, then each factor's own.
    """

    log_likelihood: Scalar
    visits: Float[Array, " states"]
    terms: list[Any]


@functools.cache
def _task(make_reader: Callable[..., Reader], hard: bool) -> Task:
    def task(model: HMM, group: Group, *others: HMM):
        chain = Chain.of(model, group)
        each = zip(model.factors(), group.shared, *(o.factors() for o in others), strict=True)
        readers = [make_reader(*arguments) for arguments in each]

        def one(block: Block, _: Array) -> Statistics:
            log_density, summarise = read_emissions(model, readers, block.encoded)
            lanes = chain.in_hindsight(block, chain.lanes(block, log_density))
            log_likelihood, smoothed, moves = (follow_best_path if hard else smooth)(
                lanes, block.weight
            )
            weights = (smoothed * block.weight[:, None]).swapaxes(0, 1).reshape(log_density.shape)
            sums = weighted_sums(weights, [1, block.first.ravel()])
            if group.leaving is not None and block.exits is not None:
                kinds = jnp.where(lanes.last, block.exits, 0).ravel()
                exits = weighted_sums(weights, [kinds == k for k in range(len(group.leaving))])
                # The expected moves behind the flags are the gradient of their log probability.
                moves += jax.vjp(lambda m: log_exits(m, group), chain.log_matrix)[1](exits.T)[0]
            first = sums[: model.n_states, 1]
            terms = [first, model.initial_law.chain_counts(first, moves), *summarise(weights)]
            return Statistics(log_likelihood, sums[:, 0], terms)

        return one

    return task


def collect(
    make_reader: Callable[..., Reader], model: HMM, data: Prepared, *others: HMM, hard: bool = False
) -> Statistics:
    """`make_reader(factor, shared, *the other models' factors)` picks each one's statistics.

    With `hard`, they and the log-likelihood are those of the Viterbi paths.
    """
    return sum_blocks(_task(make_reader, hard), model, data, *others)
