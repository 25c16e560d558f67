"""Several processes, each with its own subjects, that take every step together."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.threads import is_in_parallel
from copulahmm_jax.numerics.compiling import is_traced
from copulahmm_jax.parameters.part import Tree


def _gather(vector: np.ndarray) -> np.ndarray:
    """Every process's vector, in order. It raises if a process has died."""
    from jax.experimental.multihost_utils import process_allgather

    if is_in_parallel():
        raise ModelError("This is not available across hosts. Run it on one process's subjects.")
    with jax.ensure_compile_time_eval():
        return np.asarray(process_allgather(vector))


def _gather_bytes(own: bytes) -> list[bytes]:
    sizes = _gather(np.array([len(own)], np.int32))[:, 0]
    padded = _gather(np.pad(np.frombuffer(own, np.uint8), (0, sizes.max() - len(own))))
    return [each[:size].tobytes() for each, size in zip(padded, sizes, strict=True)]


def exchange(message: Any) -> list[Any]:
    """Every process's message, which travels as JSON."""
    return [*map(json.loads, _gather_bytes(json.dumps(message, default=str).encode()))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error on one process is raised on all, so that none waits for it."""
    try:
        yield
    except Exception as error:
        exchange(str(error))
        raise
    for process, error in enumerate(exchange(None)):
        if error is not None:
            raise DataError(f"Process {process} stopped: {error}")


def _gather_tree(tree: Tree) -> Tree:
    """The leaves, each with a first axis over the processes."""
    if is_traced(tree):
        raise ModelError(
            "Across hosts, a pass over the data cannot run inside jit or vmap. Call it plainly or "
            "under grad, and fit with the default solver, EM, Squarem or Anderson."
        )
    leaves, structure = jax.tree.flatten(jax.device_get(tree))
    stacked = _gather(np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float))
    parts = np.split(stacked, np.cumsum([np.size(leaf) for leaf in leaves])[:-1], 1)
    return structure.unflatten(
        part.reshape(len(stacked), *np.shape(leaf)).astype(np.result_type(leaf))
        for part, leaf in zip(parts, leaves, strict=True)
    )


def from_first(tree: Tree) -> Tree:
    """Process 0's values."""
    return jax.device_put(jax.tree.map(lambda each: each[0], _gather_tree(tree)))


def total(terms: Tree, model: Any) -> Tree:
    """The sum of the processes' terms, bit for bit the same on each, so that they decide alike."""
    terms, models = _gather_tree((terms, jax.tree.leaves(model)))
    if not all(np.array_equal(each[:-1], each[1:], equal_nan=True) for each in models):
        raise ModelError(
            "The processes hold different parameters. Give each the same model, options and seed, "
            "on the same kind of machine."
        )
    return jax.device_put(jax.tree.map(lambda each: each.sum(0), terms))


def check_agreed(description: Any) -> None:
    first, *others = exchange(description)
    for process, other in enumerate(others, 1):
        if other != first:
            raise ModelError(
                f"Processes 0 and {process} found different models in their data: {first} and "
                f"{other}. Give each the same model, and declare the levels of each Categorical."
            )


def check_subjects_apart(panel: Panel) -> None:
    """Raise if an id is on two processes, which would count its history as two subjects'."""
    from pandas.util import hash_array

    # Subjects that were only numbered, as from arrays, have no ids to compare.
    ids = panel.ids[: 0 if panel.id_column is None else None]
    own = hash_array(ids.astype(str).astype(object))  # pyright: ignore[reportCallIssue]
    hashes = _gather_bytes(own.tobytes())
    with together():
        for process, other in enumerate(hashes[: jax.process_index()]):
            if (common := ids[np.isin(own, np.frombuffer(other, own.dtype))]).size:
                raise DataError(
                    f"Subject {show(common[0])} is on processes {process} and "
                    f"{jax.process_index()} (ids in common: {common.size:,}). Give each process "
                    "all the rows of its subjects or, if these are different people, other ids."
                )
