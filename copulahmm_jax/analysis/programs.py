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
# One call takes this many rows, or fewer if they would not fit into a buffer of the usual size.
_ROWS, _BUFFER = 512, 8192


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

    def rows_per_call(self, buffer_size: int) -> int:
        return min(_ROWS, buffer_size // max(self.row.size, self.result.size, 1))


@functools.lru_cache(256)
def traced_task(function: RowFunction, parameters: RowType, row: RowType) -> Task:
    """Return the task of `function`, whose result's type is found by tracing it."""
    vectors = (jax.ShapeDtypeStruct((t.size,), jnp.result_type(float)) for t in (parameters, row))
    result = jax.eval_shape(lambda p, r: function(parameters.unpack(p), row.unpack(r)), *vectors)
    return Task(function, row, RowType.of(result, 0))


class Program:
    """Evaluates any of its tasks on NumPy rows.

    The tasks are branches of one XLA program, which reads its rows from a buffer of fixed size.
    So only the structure of `parameters` and the list of tasks cause a compilation.
    """

    def __init__(self, parameters: PyTree, tasks: Iterable[Task]):
        self._tasks = tuple(dict.fromkeys(tasks))
        self._size = max([_BUFFER, *(max(t.row.size, t.result.size) for t in self._tasks)])
        self._run = _program(RowType.of(parameters, 0), self._tasks)
        leaves = [np.asarray(leaf).ravel() for leaf in jax.tree.leaves(parameters)]
        self._parameters = jax.device_put(np.concatenate([np.zeros(0), *leaves]))

    def map(self, function: RowFunction, rows: PyTree) -> PyTree:
        """Return the function's result for each row along the first axis of the leaves."""
        leaves = jax.tree.leaves(rows)
        branch = [task[:2] for task in self._tasks].index((function, RowType.of(rows)))
        task, n_rows = self._tasks[branch], len(leaves[0])
        step = task.rows_per_call(self._size)
        columns = np.vstack([leaf.reshape(n_rows, math.prod(leaf.shape[1:])).T for leaf in leaves])
        outputs = []
        for first in range(0, n_rows, step):
            buffer, chunk = np.zeros(self._size), columns[:, first : first + step]
            filled = buffer[: len(columns) * step].reshape(len(columns), step)
            # Spare rows repeat the last one, since zeros might keep a search from ending.
            filled[:, : chunk.shape[1]], filled[:, chunk.shape[1] :] = chunk, chunk[:, -1:]
            outputs.append(self._run(branch, self._parameters, buffer))
        chunks = [np.asarray(out)[: task.result.size * step].reshape(-1, step) for out in outputs]
        return task.result.unpack(np.hstack([np.zeros((task.result.size, 0)), *chunks]).T[:n_rows])


@functools.lru_cache(256)
def _program(parameters: RowType, tasks: tuple[Task, ...]) -> Callable[..., Array]:
    """Return the compiled function of a branch's number, the flat parameters and a buffer."""

    def run_task(task: Task, vector: Array, buffer: Array) -> Array:
        def one(row: Array) -> Array:
            result = task.function(parameters.unpack(vector), task.row.unpack(row))
            return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result)], dtype=float)

        step = task.rows_per_call(len(buffer))
        results = jax.vmap(one, 1, 1)(buffer[: task.row.size * step].reshape(task.row.size, step))
        return jnp.pad(results.ravel(), (0, len(buffer) - results.size))

    def run(branch: Array, vector: Array, buffer: Array) -> Array:
        branches = [functools.partial(run_task, task) for task in tasks]
        return jax.lax.switch(branch, branches, vector, buffer)

    return compiled(run, is_brief=True)
