"""Several processes, each with its own subjects, that take every step together."""

import contextlib
import json
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import PyTree

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show
from copulahmm_jax.engine.threads import is_in_parallel
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.numerics.compiling import is_traced
from copulahmm_jax.parameters.part import Tree


def _gather(vector: np.ndarray) -> np.ndarray:
    """Return every process's vector, in order, or raise if a process has died."""
    from jax.experimental.multihost_utils import process_allgather

    if is_in_parallel():
        raise ModelError("This is not available across hosts. Run it on one process's subjects.")
    with jax.ensure_compile_time_eval():
        return np.asarray(process_allgather(vector))


def _gather_bytes(local: bytes) -> list[bytes]:
    """Return every process's bytes, in order."""
    sizes = _gather(np.array([len(local)], np.int32))[:, 0]
    padded = _gather(np.pad(np.frombuffer(local, np.uint8), (0, sizes.max() - len(local))))
    return [row[:size].tobytes() for row, size in zip(padded, sizes, strict=True)]


def exchange(message: object) -> list[PyTree]:
    """Return every process's message, which travels as JSON."""
    return [*map(json.loads, _gather_bytes(json.dumps(message, default=str).encode()))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raise on all processes any error that one of them raises, so that none waits for it."""
    try:
        yield
    except Exception as error:
        exchange(str(error))
        raise
    for process, error in enumerate(exchange(None)):
        if error is not None:
            raise DataError(f"Process {process} stopped: {error}")


def _gather_tree(tree: Tree) -> Tree:
    """Return the tree with a first axis over the processes on each leaf."""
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
    """Return process 0's values of the tree."""
    return jax.device_put(jax.tree.map(lambda stacked: stacked[0], _gather_tree(tree)))


def total(terms: Tree, model: PyTree) -> Tree:
    """Return the sum of the processes' terms, bit for bit the same on all, so that they agree."""
    terms, models = _gather_tree((terms, jax.tree.leaves(model)))
    if not all(np.array_equal(leaf[:-1], leaf[1:], equal_nan=True) for leaf in models):
        raise ModelError(
            "The processes hold different parameters. Give each the same model, options and seed, "
            "on the same kind of machine."
        )
    return jax.device_put(jax.tree.map(lambda stacked: stacked.sum(0), terms))


def check_agreed(description: object) -> None:
    """Raise unless all processes give the same description."""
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
    local = hash_array(ids.astype(str).astype(object))  # pyright: ignore[reportCallIssue]
    hashes = _gather_bytes(local.tobytes())
    with together():
        for process, other in enumerate(hashes[: jax.process_index()]):
            if (common := ids[np.isin(local, np.frombuffer(other, local.dtype))]).size:
                raise DataError(
                    f"Subject {show(common[0])} is on processes {process} and "
                    f"{jax.process_index()} (ids in common: {common.size:,}). Give each process "
                    "all the rows of its subjects or, if these are different people, other ids."
                )
