"""The first pass over sequences that were cut in time, which tells each piece its ends."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from copulahmm_jax.inference import in_time
from copulahmm_jax.model.blocks import Task, map_blocks
from copulahmm_jax.model.chain import lane_reader
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.layout import Block, Group
from copulahmm_jax.numerics.compiling import compiled


@functools.cache
def _task(find: Callable[..., in_time.Transfers]) -> Task:
    def task(model: HMM, group: Group):
        read = lane_reader(model, group)

        def one(block: Block, _: Array) -> tuple[in_time.Transfers, Array]:
            chain, lanes = read(block)
            return find(lanes, chain.matrices), block.first[0]

        return one

    return task


@functools.partial(compiled, static_argnames="best")
def _join(shares: list, key: PRNGKeyArray | None, number: int, best: bool) -> Array:
    def by_piece(*results: Array) -> Array:
        return jnp.concatenate(
            [jnp.moveaxis(r, -1, 1).reshape(-1, *r.shape[1:-1]) for r in results]
        )

    pieces, starts = jax.tree.map(by_piece, *shares)
    # The blocks' own streams count up from 0, so the groups' count down.
    key = None if key is None else jax.random.fold_in(key, ~jnp.uint32(number))
    is_path = best or key is not None
    ends = in_time.pinned(pieces, starts, key) if is_path else in_time.informed(pieces, starts)
    return jnp.moveaxis(ends.reshape(-1, shares[0][1].shape[-1], *ends.shape[1:]), 1, -1)


def with_ends(
    model: HMM, groups: list[Group], best: bool = False, key: PRNGKeyArray | None = None
) -> list[Group]:
    """Groups whose lanes stand alone: for posteriors, the `best` path, or a path drawn by `key`."""

    def informed(group: Group, number: int) -> Group:
        find = in_time.best_transfers if best else in_time.transfers
        ends = _join(map_blocks(_task(find), model, [group]), key, number, best)
        return replace(group, blocks=group.blocks._replace(ends=ends))

    return [informed(group, n) if group.is_cut else group for n, group in enumerate(groups)]
