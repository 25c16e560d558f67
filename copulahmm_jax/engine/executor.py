"""Running a task over blocks of data: on threads, on devices, streamed, or on several hosts."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from copulahmm_jax.engine import hosts
from copulahmm_jax.engine.blocks import Block, Group, density_tables
from copulahmm_jax.engine.members import AbstractMembers, Member
from copulahmm_jax.engine.pooling import kind_of_members
from copulahmm_jax.engine.threads import Item, Result, in_parallel, n_workers, stop_if_cancelled
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.numerics.compiling import compiled, is_traced
from copulahmm_jax.numerics.hardware import platform
from copulahmm_jax.parameters.part import Tree

Devices = int | Sequence[Hashable] | None
AXIS = "subjects"
BY_BLOCK = PartitionSpec(AXIS)
# The rest of a device's memory is for the work on a block, and for results.
DATA_SHARE = 0.5
# In the units of `blocks.row_work`. On less, handing work to a thread costs more than it saves.
WORK_FOR_A_THREAD = 60_000


@dataclass(frozen=True)
class Task(abc.ABC):
    """A computation on each block. Its fields are static; arrays come through `argument`."""

    def precompute(self, model: HMM, group: Group, argument: PyTree) -> PyTree:
        """Return what all blocks of the group share: by default, the tables of the densities."""
        return density_tables(model, group)

    @abc.abstractmethod
    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: PyTree
    ) -> PyTree:
        """Return the result of one block."""

    def pooled(self, members: AbstractMembers, argument: PyTree) -> PyTree:
        """Return the result of one block under a model with members, from theirs."""
        raise ModelError(
            f"{type(self).__name__} is not defined for latent classes or random effects."
        )

    def on_member(self, members: AbstractMembers, member: Member, argument: PyTree) -> PyTree:
        """Return the result of one block under one member."""
        return self.on_block(member.model, members.group, member.tables, member.block, argument)


@dataclass(frozen=True)
class PooledTask(Task):
    """A task that has a meaning only under a model with members."""

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: PyTree
    ) -> PyTree:
        raise ModelError(f"{type(self).__name__} needs latent classes or random effects.")


class Share(NamedTuple):
    """`size` blocks from `offset`, for one call. The group's blocks are numbered from `number`."""

    group: Group
    offset: int
    size: int
    number: int


@dataclass(frozen=True)
class Executor:
    """Where the blocks live and who works on them. `prepare` chooses it once."""

    # This process's own; none for JAX's default.
    devices: tuple[Any, ...] = ()
    spans_hosts: bool = False
    # If set, the blocks stay on the host, and stream through so many bytes of each device.
    stream_bytes: float | None = None
    # How many threads share one pass over the blocks.
    threads: int = 1

    @staticmethod
    def of(devices: Devices) -> "Executor":
        """Return the executor for the user's `devices`, or raise if they cannot be used."""
        if devices is None:
            return Executor()
        known = jax.devices(platform())
        if isinstance(devices, int | np.integer) and 1 <= int(devices) <= len(known):
            devices = known[: int(devices)]
        chosen = list(devices) if isinstance(devices, Sequence) else [devices]
        processes = {getattr(device, "process_index", -1) for device in chosen}
        if other := {getattr(device, "platform", platform()) for device in chosen} - {platform()}:
            raise ModelError(
                f"These devices are not of JAX's default kind, {platform()}. Make the call, and "
                f"later ones on its data, inside `with jax.default_device({other.pop()!r}):`."
            )
        local = tuple(
            device for device in chosen if device in jax.local_devices(backend=platform())
        )
        is_sound = local and -1 not in processes and len(set(chosen)) == len(chosen)
        if not is_sound or len(processes) not in (1, jax.process_count()):
            raise ModelError(
                f"devices must be a count from 1 to {len(known)}, or distinct members of "
                f"jax.devices() from this process or from every process, but is {devices!r}."
            )
        return Executor(local, len(processes) > 1)

    def __reduce__(self) -> tuple[object, ...]:
        """Leave out the devices, since arrays are unpickled onto the default one."""
        if self.spans_hosts:
            raise ModelError(
                "Data that span several processes cannot be pickled. Use save() for a fit."
            )
        return Executor, ((), False, self.stream_bytes, self.threads)

    def __deepcopy__(self, memo: dict[int, object]) -> "Executor":
        return self  # Copied arrays stay on their devices.

    @property
    def n_devices(self) -> int:
        """The number of this process's devices that share the blocks."""
        return max(len(self.devices), 1)

    @property
    def memory(self) -> float:
        """The bytes that JAX may use on one device; infinite on a CPU."""
        device = (self.devices or jax.local_devices(backend=platform()))[0]
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh over which the blocks are sharded, or None on one device."""
        return Mesh(np.array(self.devices), (AXIS,)) if self.n_devices > 1 else None

    @property
    def is_spread(self) -> bool:
        """Whether a pass needs the devices or the hosts to meet, and so one pass at a time."""
        return self.spans_hosts or self.n_devices > 1

    @property
    def can_trace(self) -> bool:
        """Whether a whole pass can be one compiled call."""
        return not self.spans_hosts and not self.is_streamed

    @property
    def suits_one_call(self) -> bool:
        """Whether a pass is fastest as one compiled call."""
        return self.can_trace and self.threads == 1

    @property
    def is_streamed(self) -> bool:
        """Whether the blocks stay on the host between passes."""
        return self.stream_bytes is not None

    def for_work(self, work: int) -> "Executor":
        """Return the executor with as many threads as a pass of this much `work` can keep busy."""
        threads = min(max(work // WORK_FOR_A_THREAD, 1), n_workers())
        return replace(self, threads=threads if self.mesh is None else 1)

    def for_size(self, n_bytes: int, memory: float | None) -> "Executor":
        """Return the executor for data of this size, which it streams if they exceed `memory`."""
        memory = DATA_SHARE * self.memory if memory is None else memory
        return replace(self, stream_bytes=None if n_bytes <= memory * self.n_devices else memory)

    def place(self, blocks: Tree) -> Tree:
        """Return arrays by block where this executor keeps them."""
        return blocks if self.is_streamed else self._to_devices(blocks)

    def _to_devices(self, blocks: Tree) -> Tree:
        if (mesh := self.mesh) is not None:
            return jax.device_put(blocks, NamedSharding(mesh, BY_BLOCK))
        return jax.device_put(blocks, *self.devices)

    def sum(self, task: Task, model: HMM, groups: list[Group], argument: PyTree = None) -> PyTree:
        """Return the sum of a task's results over all blocks, and over all hosts.

        Memory does not grow with the number of blocks.
        """
        if self.suits_one_call and len(groups) == 1:
            stop_if_cancelled()
            size, places = len(groups[0].blocks.weight), np.zeros(2, int)
            return _run(model, groups[0], argument, places, task, size, True, self.mesh)
        shares = self._run_shares(task, model, groups, argument, adds=True)
        total = shares[0] if len(shares) == 1 else _add(shares)
        return hosts.total(total, model) if self.spans_hosts else total

    def stack(
        self, task: Task, model: HMM, groups: list[Group], argument: PyTree = None
    ) -> list[PyTree]:
        """Return a task's results for this process's blocks, in consecutive stacks."""
        return self._run_shares(task, model, groups, argument, adds=False)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run jobs that pass over the data: side by side, unless each takes all the devices."""
        return [*map(function, items)] if self.is_spread else in_parallel(function, items)

    def over_hosts(self, local: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Return the sum of numbers that each process has found from its own subjects."""
        return np.array(hosts.exchange(local.tolist())).sum(0) if self.spans_hosts else local

    def _run_shares(
        self, task: Task, model: HMM, groups: list[Group], argument: PyTree, adds: bool
    ) -> list[PyTree]:
        def run(share: Share) -> PyTree:
            places = np.array([share.offset, share.number])
            return _run(model, share.group, argument, places, task, share.size, adds, self.mesh)

        stop_if_cancelled()
        traced = is_traced(model, groups, argument)
        firsts = itertools.accumulate((len(group.blocks.weight) for group in groups), initial=0)
        numbered = zip(groups, firsts, strict=False)
        if self.is_streamed and not traced:
            results = []
            for share in (s for group, number in numbered for s in self._streamed(group, number)):
                # The next chunk has set off by now, but a third would not fit.
                jax.block_until_ready(results[-1:])
                results.append(run(share))
            return results
        workers, shares = 1 if traced else self.threads, []
        for group, number in numbered:
            n_blocks = len(group.blocks.weight)
            size = n_blocks if n_blocks % workers else n_blocks // workers
            shares += [Share(group, offset, size, number) for offset in range(0, n_blocks, size)]
        return [*map(run, shares)] if workers == 1 else in_parallel(run, shares)

    def chunk(self, group: Group) -> int:
        """Return how many of a streamed group's blocks go to the devices at a time."""
        block_bytes = sum(leaf[0].nbytes for leaf in jax.tree.leaves(group.blocks))
        # One chunk is on its way while another is at work.
        return self.n_devices * max(int((self.stream_bytes or 0) / 2 / block_bytes), 1)

    def _streamed(self, group: Group, number: int) -> Iterator[Share]:
        chunk = self.chunk(group)
        for start in range(0, len(group.blocks.weight), chunk):
            blocks = jax.tree.map(itemgetter(slice(start, start + chunk)), group.blocks)
            on_devices = replace(group, blocks=self._to_devices(blocks))
            yield Share(on_devices, 0, len(blocks.weight), number + start)


@functools.partial(compiled, by_block=True, static_argnames=("task", "size", "adds", "mesh"))
def _run(
    model: HMM,
    group: Group,
    argument: PyTree,
    places: Int[ArrayLike, "2"],
    task: Task,
    size: int,
    adds: bool,
    mesh: Mesh | None,
) -> PyTree:
    """Run a task on `size` blocks. `places` holds their offset and the group's number."""
    check_complete(model)
    group.check_suits(model)
    if mesh is not None:
        return _on_mesh(model, group, argument, jnp.asarray(places), task, size, adds, mesh)
    first, number = jnp.unstack(jnp.asarray(places))
    if (kind := kind_of_members(model)) is None:
        tables = task.precompute(model, group, argument)
    else:
        tables = kind.precompute(
            model, group, lambda plain, own: task.precompute(plain, group, own), argument
        )

    @jax.jit  # So that finding the result's shape does not trace the block twice.
    def on_block(position: Array) -> PyTree:
        def sliced(array: Array) -> Array:
            return lax.dynamic_index_in_dim(array, position, 0, False, allow_negative_indices=False)

        # A loop that has the slicing fused into it is not vectorised.
        block = lax.optimization_barrier(jax.tree.map(sliced, group.blocks))
        block = block._replace(number=number + position)
        if kind is not None:
            return task.pooled(kind(model, group, tables, block), argument)
        return task.on_block(model, group, tables, block, argument)

    positions = first + jnp.arange(size)
    if not adds:
        return lax.map(on_block, positions)
    if size == 1:
        return on_block(positions[0])
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_block, positions[0]))

    def add(sums: PyTree, position: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, sums, on_block(position)), None

    return lax.scan(add, zeros, positions)[0]


def _on_mesh(
    model: HMM,
    group: Group,
    argument: PyTree,
    places: Int[Array, "2"],
    task: Task,
    size: int,
    adds: bool,
    mesh: Mesh,
) -> PyTree:
    """Return what `_run` does, with the blocks shared evenly among the mesh's devices."""
    per_device, whole = size // mesh.size, PartitionSpec()

    def on_device(blocks: Block, replicated: tuple[HMM, Group, PyTree, Array]) -> PyTree:
        model, group, argument, places = replicated
        places += jnp.array([0, per_device * lax.axis_index(AXIS)])
        group = replace(group, blocks=blocks)
        result = _run(model, group, argument, places, task, per_device, adds, None)
        return lax.psum(result, AXIS) if adds else result

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(BY_BLOCK, whole),
        out_specs=whole if adds else BY_BLOCK,
        check_vma=False,
    )(group.blocks, (model, replace(group, blocks=None), argument, places))


@compiled
def _add(shares: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *shares)
