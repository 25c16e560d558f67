"""Several functions of one row, compiled together and only once, whatever the number of rows."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from copulahmm_jax.numerics.compiling import compiled

RowFunction = Callable[[PyTree, PyTree], PyTree]
# The buffers of a call hold this many numbers for each of its rows. Wider rows go fewer at a time.
_INPUTS_PER_ROW, _RESULTS_PER_ROW = 8, 2


class RowType(NamedTuple):
    """The structure of a pytree and the shapes of its leaves. As floats, they form one vector."""

    structure: Hashable
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(tree: PyTree, n_batch_axes: int = 1) -> "RowType":
        """Return the type of one row of `tree`, whose leaves begin with these batch axes."""
        leaves, structure = jax.tree.flatten(tree)
        return RowType(structure, tuple(leaf.shape[n_batch_axes:] for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unpack(self, vectors: Float[np.ndarray | Array, "*rows size"]) -> PyTree:
        """Return the pytree of these vectors, whose leading axes then lead each leaf."""
        leaves, end = [], 0
        for shape in self.shapes:
            start, end = end, end + math.prod(shape)
            leaves.append(vectors[..., start:end].reshape(vectors.shape[:-1] + shape))
        return jax.tree.unflatten(self.structure, leaves)


class Task(NamedTuple):
    """`function(parameters, row)`, with the types of its row and of its result."""

    function: RowFunction
    row: RowType
    result: RowType


@functools.lru_cache(256)
def traced_task(function: RowFunction, parameters: RowType, row: RowType) -> Task:
    """Return the task of `function`, whose result's type is found by tracing it."""
    vectors = (jax.ShapeDtypeStruct((t.size,), jnp.result_type(float)) for t in (parameters, row))
    result = jax.eval_shape(lambda p, r: function(parameters.unpack(p), row.unpack(r)), *vectors)
    return Task(function, row, RowType.of(result, 0))


class Program:
    """Evaluates any of its tasks on NumPy rows, up to `rows_per_call` at a time.

    The tasks are branches of one XLA program, which reads and writes buffers of fixed sizes. So
    neither the number of rows nor the values of `parameters` cause a compilation.
    """

    def __init__(self, parameters: PyTree, tasks: Iterable[Task], rows_per_call: int = 4096):
        self._tasks = tuple(dict.fromkeys(tasks))
        self._run, self._steps, self._size = _build(
            RowType.of(parameters, 0), self._tasks, rows_per_call
        )
        leaves = [np.asarray(leaf).ravel() for leaf in jax.tree.leaves(parameters)]
        self._parameters = jax.device_put(np.concatenate([np.zeros(0), *leaves]))

    def map(self, function: RowFunction, rows: PyTree) -> PyTree:
        """Return the function's result for each row along the first axis of the leaves."""
        leaves = jax.tree.leaves(rows)
        branch = [task[:2] for task in self._tasks].index((function, RowType.of(rows)))
        result, step, n_rows = self._tasks[branch].result, self._steps[branch], len(leaves[0])
        columns = np.vstack([leaf.reshape(n_rows, math.prod(leaf.shape[1:])).T for leaf in leaves])
        outputs = []
        for first in range(0, n_rows, step):
            buffer, chunk = np.zeros(self._size), columns[:, first : first + step]
            filled = buffer[: len(columns) * step].reshape(len(columns), step)
            # Spare rows repeat the last one, since other values might keep a search from ending.
            filled[:, : chunk.shape[1]], filled[:, chunk.shape[1] :] = chunk, chunk[:, -1:]
            outputs.append(self._run(branch, self._parameters, buffer))
        chunks = [np.asarray(o)[: result.size * step].reshape(result.size, step) for o in outputs]
        return result.unpack(np.hstack([np.zeros((result.size, 0)), *chunks]).T[:n_rows])


@functools.lru_cache(256)
def _build(
    parameters: RowType, tasks: tuple[Task, ...], rows_per_call: int
) -> tuple[Callable[..., Array], list[int], int]:
    """Return the compiled function, each task's rows in one call, and the size of the input."""
    n_inputs = max([_INPUTS_PER_ROW * rows_per_call, *(task.row.size for task in tasks)])
    n_results = max([_RESULTS_PER_ROW * rows_per_call, *(task.result.size for task in tasks)])
    steps = [
        min(rows_per_call, n_inputs // max(row.size, 1), n_results // max(result.size, 1))
        for _, row, result in tasks
    ]

    def run_task(task: Task, step: int, vector: Array, buffer: Array) -> Array:
        def one(row: Array) -> Array:
            result = task.function(parameters.unpack(vector), task.row.unpack(row))
            return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, jax.tree.leaves(result))])

        results = jax.vmap(one, 1, 1)(buffer[: task.row.size * step].reshape(task.row.size, step))
        return jnp.pad(results.ravel(), (0, n_results - results.size))

    def run_program(branch: Array, vector: Array, buffer: Array) -> Array:
        branches = [functools.partial(run_task, *pair) for pair in zip(tasks, steps, strict=True)]
        return jax.lax.switch(branch, branches, vector, buffer)

    return compiled(run_program, is_brief=True), steps, n_inputs
