"""Running a computation over all blocks of prepared data."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from copulahmm_jax.emissions.base import OnRows, Reading
from copulahmm_jax.emissions.factor import AbstractFactor, Reader
from copulahmm_jax.model.cores import in_parallel, stop_if_cancelled
from copulahmm_jax.model.encoding import Encoded
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.model.layout import Block, Group
from copulahmm_jax.model.placement import AXIS, BY_BLOCK
from copulahmm_jax.numerics.compiling import compiled, is_traced

# Given the model, a group and any further arguments, the function of one block and its number.
Task = Callable[..., Callable[[Block, Array], Any]]


def density_reader(factor: AbstractFactor, shared: Any) -> Reader:
    """Reads densities, and no statistics."""
    tables = factor.tabulate(shared)
    return lambda cells: (factor.log_density(tables, cells), lambda _: None)


def read_emissions(model: HMM, readers: list[Reader], encoded: Encoded) -> Reading:
    """The log density of every state, endpoints included, and the list of factors' statistics."""
    readings = (read(cells) for read, cells in zip(readers, encoded.cells, strict=True))
    routings = iter(encoded.routings)
    hidden, summarise_hidden = model.emission.combine(next(routings), readings)
    silent: Reading = jnp.zeros_like(hidden[:1]), lambda _: []
    ends = [
        silent if e.emission is None else e.emission.combine(next(routings), readings)
        for e in model.endpoints
    ]

    def summarise(weights: OnRows) -> list[Any]:
        statistics = summarise_hidden(weights[: model.n_states])
        for state, (_, summarise_end) in enumerate(ends, model.n_states):
            statistics += summarise_end(weights[state : state + 1])
        return statistics

    return jnp.concatenate([hidden, *(density for density, _ in ends)]), summarise


class Share(NamedTuple):
    """`size` blocks from `offset`, for one call. The group's blocks are numbered from `number`."""

    group: Group
    offset: int
    size: int
    number: int


def _over_blocks(
    model: HMM, group: Group, arguments: tuple, places: Array, task: Task, count: int, adds: bool
) -> Any:
    """`places` holds the first block's position in the group, and the group's number."""
    compute = task(model, group, *arguments)

    @jax.jit  # So that finding the result's shape does not trace the block twice.
    def one(position: Array) -> Any:
        def own(array: Array) -> Array:
            return lax.dynamic_index_in_dim(array, position, 0, False, allow_negative_indices=False)

        # A loop that has the slicing fused into it is not vectorised.
        block = lax.optimization_barrier(jax.tree.map(own, group.blocks))
        return compute(block, places[1] + position)

    positions = places[0] + jnp.arange(count)
    if not adds:
        return lax.map(one, positions)
    if count == 1:
        return one(positions[0])
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, positions[0]))

    def add(sums: Any, position: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, one(position)), None

    return lax.scan(add, zeros, positions)[0]


@functools.partial(compiled, static_argnames=("task", "count", "adds"))
def _run(
    model: HMM, group: Group, arguments: tuple, places: Any, task: Task, count: int, adds: bool
) -> Any:
    check_complete(model)
    group.check_suits(model)
    mesh, each = group.placement.mesh, count // group.placement.n_devices

    def on_device(blocks: Block, rest: tuple[HMM, Group, tuple, Array]) -> Any:
        model, group, arguments, places = rest
        places += jnp.array([0, each * lax.axis_index(AXIS)])
        own = _over_blocks(
            model, replace(group, blocks=blocks), arguments, places, task, each, adds
        )
        return lax.psum(own, AXIS) if adds else own

    if mesh is None:
        return _over_blocks(model, group, arguments, jnp.asarray(places), task, count, adds)
    whole = PartitionSpec()
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(BY_BLOCK, whole),
        out_specs=whole if adds else BY_BLOCK,
        check_vma=False,
    )(group.blocks, (model, replace(group, blocks=None), arguments, jnp.asarray(places)))


def _streamed(group: Group, number: int) -> Iterator[Share]:
    chunk = group.placement.chunk or 1
    for start in range(0, len(group.blocks.weight), chunk):
        blocks = group.placement.put(
            jax.tree.map(itemgetter(slice(start, start + chunk)), group.blocks)
        )
        yield Share(replace(group, blocks=blocks), 0, len(blocks.weight), number + start)


def _shares(task: Task, model: HMM, groups: list[Group], arguments: tuple, adds: bool) -> list[Any]:
    def run(share: Share) -> Any:
        group, offset, count, number = share
        return _run(model, group, arguments, np.array([offset, number]), task, count, adds)

    stop_if_cancelled()
    traced = is_traced(model, groups, arguments)
    numbers = itertools.accumulate((len(group.blocks.weight) for group in groups), initial=0)
    numbered = zip(groups, numbers, strict=False)
    if groups[0].placement.chunk is not None and not traced:
        results = []
        for share in (s for group, number in numbered for s in _streamed(group, number)):
            # The next chunk has set off by now, but a third would not fit.
            jax.block_until_ready(results[-1:])
            results.append(run(share))
        return results
    workers = 1 if traced else groups[0].placement.threads
    shares = []
    for group, number in numbered:
        n_blocks = len(group.blocks.weight)
        count = n_blocks if n_blocks % workers else n_blocks // workers
        shares += [Share(group, offset, count, number) for offset in range(0, n_blocks, count)]
    return [*map(run, shares)] if workers == 1 else in_parallel(run, shares)


@compiled
def _add(shares: list[Any]) -> Any:
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *shares)


def sum_blocks(task: Task, model: HMM, groups: list[Group], *arguments: Any) -> Any:
    """The sum of a task's results. Memory does not grow with the number of blocks."""
    shares = _shares(task, model, groups, arguments, True)
    return shares[0] if len(shares) == 1 else _add(shares)


def map_blocks(task: Task, model: HMM, groups: list[Group], *arguments: Any) -> list[Any]:
    """A task's results, in consecutive stacks of blocks."""
    return _shares(task, model, groups, arguments, False)
