"""Running a computation over all blocks of prepared data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from copulahmm_jax.emissions.base import OnRows, Reading
from copulahmm_jax.emissions.factor import AbstractFactor, Reader
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.cores import in_parallel, n_workers
from copulahmm_jax.model.encoding import Encoded
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.model.layout import Block, Group
from copulahmm_jax.model.prepared import Prepared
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


@functools.partial(compiled, static_argnames=("task", "count", "adds"))
def _run(
    model: HMM, group: Group, arguments: tuple, offset: int, task: Task, count: int, adds: bool
) -> Any:
    check_complete(model)
    group.check_suits(model)
    with jax.default_matmul_precision("highest"):
        compute = task(model, group, *arguments)

        @jax.jit  # So that finding the result's shape does not trace the block twice.
        def one(number: Array) -> Any:
            return compute(jax.tree.map(lambda array: array[number], group.blocks), number)

        numbers = offset + jnp.arange(count)
        if not adds:
            return lax.map(one, numbers)
        if count == 1:
            return one(numbers[0])
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, numbers[0]))
        return lax.scan(
            lambda total, n: (jax.tree.map(jnp.add, total, one(n)), None), zeros, numbers
        )[0]


def _shares(task: Task, model: HMM, groups: list[Group], arguments: tuple, adds: bool) -> list[Any]:
    traced = is_traced(model, groups, arguments)
    shares = []
    for group in groups:
        n_blocks = len(group.blocks.first)
        count = n_blocks if traced or n_blocks % n_workers() else n_blocks // n_workers()
        shares += [(group, offset, count) for offset in range(0, n_blocks, count)]

    def run(share: tuple[Group, int, int]) -> Any:
        group, offset, count = share
        return _run(model, group, arguments, offset, task, count, adds)

    return [*map(run, shares)] if traced else in_parallel(run, shares)


@compiled
def _add(shares: list[Any]) -> Any:
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *shares)


def sum_blocks(task: Task, model: HMM, groups: list[Group], *arguments: Any) -> Any:
    """The sum of a task's results. Memory does not grow with the number of blocks."""
    shares = _shares(task, model, groups, arguments, True)
    return shares[0] if len(shares) == 1 else _add(shares)


@compiled
def _in_table_order(shares: list[Any], row_cells: Array) -> Any:
    def join(*results: Array) -> Array:
        by_cell = [jnp.moveaxis(r, -1, 2).reshape(-1, *r.shape[2:-1]) for r in results]
        return jnp.concatenate(by_cell)[row_cells]

    return jax.tree.map(join, *shares)


def map_rows(task: Task, model: HMM, data: Prepared, *arguments: Any) -> Any:
    """A task's results, [steps, ..., lanes] for each block, as [rows, ...] in the user's order."""
    if data.row_cells is None:
        raise DataError(
            "A minibatch gives totals only. For results by row or subject, pass "
            "`panel.subset(batch.ids)`."
        )
    groups = [group for group in data.groups if not group.is_given]
    return _in_table_order(_shares(task, model, groups, arguments, False), data.row_cells)
