"""Where blocks of data live: on one device, shared among several, or on the host until needed."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.cores import Item, Result, in_parallel, n_workers
from copulahmm_jax.numerics.hardware import platform
from copulahmm_jax.parameters.part import Tree

Devices = int | Sequence[Any] | None
AXIS = "subjects"
BY_BLOCK = PartitionSpec(AXIS)
# The rest of a device's memory is for the work on a block, and for results.
DATA_SHARE = 0.5
# In the units of `layout.row_work`. On less, handing work to a thread costs more than it saves.
WORK_FOR_A_THREAD = 60_000


@dataclass(frozen=True)
class Placement:
    # This process's own; none for JAX's default.
    devices: tuple[Any, ...] = ()
    spans_hosts: bool = False
    # If set, the blocks stay on the host and go to the devices so many at a time.
    chunk: int | None = None
    # How many threads share one pass over the blocks.
    threads: int = 1

    @staticmethod
    def of(devices: Devices) -> "Placement":
        if devices is None:
            return Placement()
        known = jax.devices(platform())
        if isinstance(devices, numbers.Integral) and 1 <= int(devices) <= len(known):
            devices = known[: int(devices)]
        chosen = list(devices) if isinstance(devices, Sequence) else [devices]
        processes = {getattr(device, "process_index", -1) for device in chosen}
        if other := {getattr(device, "platform", platform()) for device in chosen} - {platform()}:
            raise ModelError(
                f"These devices are not of JAX's default kind, {platform()}. Make the call, and "
                f"later ones on its data, inside `with jax.default_device({other.pop()!r}):`."
            )
        own = tuple(device for device in chosen if device in jax.local_devices(backend=platform()))
        is_sound = own and -1 not in processes and len(set(chosen)) == len(chosen)
        if not is_sound or len(processes) not in (1, jax.process_count()):
            raise ModelError(
                f"devices must be a count from 1 to {len(known)}, or distinct members of "
                f"jax.devices() from this process or from every process, but is {devices!r}."
            )
        return Placement(own, len(processes) > 1)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the devices, since arrays are unpickled onto the default one."""
        if self.spans_hosts:
            raise ModelError(
                "Data that span several processes cannot be pickled. Use save() for a fit."
            )
        return Placement, ((), False, self.chunk, self.threads)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placement":
        return self  # Copied arrays stay on their devices.

    @property
    def n_devices(self) -> int:
        return max(len(self.devices), 1)

    @property
    def memory(self) -> float:
        """The bytes that JAX may use on one device; infinite on a CPU."""
        device = (self.devices or jax.local_devices(backend=platform()))[0]
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)

    @property
    def mesh(self) -> Mesh | None:
        return Mesh(np.array(self.devices), (AXIS,)) if self.n_devices > 1 else None

    @property
    def is_spread(self) -> bool:
        """Whether a pass needs the devices or the hosts to meet, and so one pass at a time."""
        return self.spans_hosts or self.n_devices > 1

    @property
    def can_trace(self) -> bool:
        """Whether a whole pass can be one compiled call."""
        return not self.spans_hosts and self.chunk is None

    @property
    def suits_one_call(self) -> bool:
        return self.can_trace and self.threads == 1

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Jobs that pass over the data: side by side, unless each takes all devices or hosts."""
        return [*map(function, items)] if self.is_spread else in_parallel(function, items)

    def for_work(self, work: int) -> "Placement":
        """With as many threads as a pass of this much `work` can keep busy."""
        threads = min(max(work // WORK_FOR_A_THREAD, 1), n_workers())
        return replace(self, threads=threads if self.mesh is None else 1)

    def within(self, memory: float | None, blocks: Any, total_bytes: int) -> "Placement":
        """The placement of `blocks`, if all data take `total_bytes` and a device has `memory`."""
        if memory is None:
            memory = DATA_SHARE * self.memory
        if total_bytes <= memory * self.n_devices:
            return self
        block_bytes = sum(leaf[0].nbytes for leaf in jax.tree.leaves(blocks))
        # One chunk is on its way while another is at work.
        return replace(self, chunk=self.n_devices * max(int(memory / 2 / block_bytes), 1))

    def put(self, blocks: Tree) -> Tree:
        if (mesh := self.mesh) is not None:
            return jax.device_put(blocks, NamedSharding(mesh, BY_BLOCK))
        return jax.device_put(blocks, *self.devices)
