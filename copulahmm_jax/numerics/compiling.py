"""`jax.jit` with the compiler options that suit this package's graphs, and a bounded cache."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, ParamSpec, TypeVar, cast

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, PyTree

from copulahmm_jax.numerics import retention
from copulahmm_jax.numerics.hardware import HAS_OLD_EMITTERS, platform
from copulahmm_jax.numerics.lifting import Lifted, ResultStructure, call_filled, lift

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Options = dict[str, str | int | bool]
# A function remembers so many of its latest calls that differ only in their static parts.
_RECENT_CALLS = 16
CompileLater = Callable[[Callable[[], object]], object]


class _Thread(threading.local):
    compile_later: CompileLater | None = None


_thread = _Thread()

with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Return whether this thread is inside `jit`, `grad`, `vmap` or a JAX loop."""
    return get_opaque_trace_state() != _UNTRACED


_probe = jax.jit(lambda: False)


def is_traced(*trees: object) -> bool:
    """Return whether a computation on `trees` would be traced.

    Under a plain `grad`, one that reads no tracer still runs at once.
    """
    return is_tracing() and any(isinstance(x, Tracer) for x in (_probe(), *jax.tree.leaves(trees)))


@contextlib.contextmanager
def rehearsal(compile_later: CompileLater | None) -> Iterator[None]:
    """Make this thread's `compiled` functions return zeros, and hand over what they would compile.

    Tracing holds Python's lock and compiling does not, so other threads can compile meanwhile.
    Nothing that is computed inside may be kept. None suspends a rehearsal.
    """
    before, _thread.compile_later = _thread.compile_later, compile_later
    try:
        yield
    finally:
        _thread.compile_later = before


def _rehearsed(jitted: jax.stages.Wrapped, later: CompileLater, *arguments: PyTree) -> PyTree:
    with rehearsal(None):  # What is evaluated while tracing becomes a constant of the program.
        traced = jitted.trace(*arguments)
        later(traced.lower().compile)
    return jax.tree.map(lambda result: np.zeros(result.shape, result.dtype), traced.out_info)


def compiler_options(platform: str, is_light: bool = False, by_block: bool = False) -> Options:
    """Return the XLA options for a platform. See `compiled` for the two switches."""
    if platform == "gpu":
        # Atomic additions round differently from run to run. Without them, jax 0.11 can fail to
        # find a Triton kernel for a small matrix product, so products go to cuBLAS.
        return {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
    if platform != "cpu":
        return {}
    emitters = {"xla_cpu_use_fusion_emitters": False} if HAS_OLD_EMITTERS else {}
    # Kernels then run one after another. They are too short to be worth waking a thread for.
    order = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    level = {"xla_backend_optimization_level": 0} if is_light else {}
    whole = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if by_block else {}
    return {"xla_cpu_prefer_vector_width": 512, **emitters, **order, **level, **whole}


@functools.cache
def _is_known(platform: str, name: str, value: str | int | bool) -> bool:
    """Return whether XLA accepts an option on the current `platform`, by a trivial compilation."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compiled(
    function: Callable[Parameters, Result],
    is_light: bool = False,
    by_block: bool = False,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[Parameters, Result]:
    """Return `jax.jit(function)`, with this package's compiler options and full-precision products.

    New fixed values and learning rates reuse a program (see `lifting`), and programs that have
    long been out of use are freed (see `retention`).

    Args:
        function: What to compile. Its matrix products never use TF32.
        is_light: Whether to compile in half the time to slower code, because the arrays are so
            small that thousands of calls would not win that time back.
        by_block: Whether it works on blocks that fit one core's cache, so that no kernel should be
            split between threads.
        static_argnums: As in `jax.jit`.
        static_argnames: As in `jax.jit`.
    """
    static: set[int | str] = set()
    for given in (static_argnums, static_argnames):
        static.update([given] if isinstance(given, int | str) else given)
    for both in enumerate(inspect.signature(function).parameters if static else ()):
        static.update(both if static.intersection(both) else ())
    programs = _Programs(function, is_light, by_block)

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        if not static:
            return programs.call((arguments, named))
        by_place = [_Static(type(a), a) if i in static else a for i, a in enumerate(arguments)]
        by_name = {k: _Static(type(a), a) if k in static else a for k, a in named.items()}
        return programs.call((by_place, by_name))

    return call


@jax.tree_util.register_static
class _Static(NamedTuple):
    """A static argument. Its type keeps 1 apart from 1.0 and True."""

    kind: type
    value: Hashable


class _Call(NamedTuple):
    """What serves the arguments of one structure and one set of shapes."""

    structure: Hashable
    lifted: Lifted
    entry: retention.Entry
    results: dict[ResultStructure, Hashable]


class _Programs:
    """The compiled forms of a function. Each is a `jit` of its own, so that it can be freed."""

    def __init__(self, function: Callable, is_light: bool, by_block: bool):
        self.function, self.switches = function, (is_light, by_block)
        # A structure's hash leaves out its static parts, so calls are told apart by comparing them.
        self.recent: dict[Hashable, tuple[_Call, ...]] = {}
        self.shelf = retention.Shelf(self.recent.clear)
        self.options: dict[str | None, Options] = {}
        # The lifted structures for which the function must know the numbers while it is traced.
        self.needs_numbers: set[Hashable] = set()

    def call(self, arguments: PyTree) -> PyTree:
        """Return the function's result for a pair of positional and named arguments."""
        leaves, structure = jax.tree_util.tree_flatten(arguments)
        device = None if is_traced(leaves) else platform()
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        key = hash(structure), shapes, device
        for call in (recent := self.recent.get(key, ())):
            if call.structure == structure:
                break
        else:
            call = self._new_call(structure, shapes, device)
        is_lifted = bool(call.lifted.objects)
        # Numbers that were lifted under a trace are tracers, which must not outlive it.
        if (not recent or call is not recent[0]) and (device or not is_lifted):
            others = (other for other in recent if other is not call)
            self.recent[key] = (call, *others)[:_RECENT_CALLS]
        try:
            return self._run(call, leaves, device)
        except Exception as error:
            if not (device and is_lifted) or isinstance(error, jax.errors.JaxRuntimeError):
                raise
        # Either the function reads the numbers on the host, or it fails with them too.
        constant = _Call(structure, Lifted(structure), self.shelf.entry(structure, shapes), {})
        self.recent.pop(key, None)
        result = self._run(constant, leaves, device)
        self.needs_numbers.add(call.lifted.structure)
        return result

    def _new_call(self, structure: Hashable, shapes: Hashable, device: str | None) -> _Call:
        # Under the user's own transforms a failure could come too late to be caught, in the rule
        # for a derivative. So there the numbers stay constants.
        lifted = lift(structure, only_traced=device is None)
        if not lifted.objects or lifted.structure in self.needs_numbers:
            lifted = Lifted(structure)
        return _Call(structure, lifted, self.shelf.entry(lifted.structure, shapes), {})

    def _run(self, call: _Call, leaves: list[Array], device: str | None) -> PyTree:
        """Run the program for a platform, or without one as a part of the present trace."""
        entry, (structure, objects, numbers) = call.entry, call.lifted
        entry.last_used, functions = next(retention.clock), entry.functions
        is_new = device not in functions
        jitted = self._jit(functions, structure, device) if is_new else functions[device]
        options = self.options.get(device)
        try:
            if later := _thread.compile_later:
                result = _rehearsed(cast(jax.stages.Wrapped, jitted), later, leaves, numbers)
            else:
                result = jitted(leaves, numbers)
        except jax.errors.JaxRuntimeError:
            if device is None or self._keep_known_options(device) == options:
                raise
            functions.pop(device, None)
            return self._run(call, leaves, device)
        if (is_new or not entry.operations) and not jax.config.jax_disable_jit:
            # Inside another program it has no kernels of its own, and only its trace is kept.
            jaxpr = cast(jax.stages.Wrapped, jitted).trace(leaves, numbers).jaxpr.jaxpr
            is_inside = device is None and is_traced()
            size = len(jaxpr.eqns) if is_inside else retention.count_operations(jaxpr)
            self.shelf.record(entry, size)
        if not objects:
            return result
        results, with_slots = result
        if with_slots not in call.results:
            call.results[with_slots] = with_slots.holding(objects)
        return jax.tree_util.tree_unflatten(call.results[with_slots], results)

    def _jit(
        self, functions: dict[Hashable, Callable], structure: Hashable, device: str | None
    ) -> jax.stages.Wrapped:
        """Add the `jit` for a platform to `functions`. They all share one trace."""
        flat = functions.setdefault("flat", _on_leaves(self.function, structure))
        # JAX takes compiler options on the outermost `jit` only.
        options = device and self.options.setdefault(
            device, compiler_options(device, *self.switches)
        )
        jitted = functions.setdefault(device, jax.jit(flat, compiler_options=options or None))
        return cast(jax.stages.Wrapped, jitted)

    def _keep_known_options(self, device: str) -> Options:
        """Drop any options that XLA does not know, since they may change, and return the others."""
        options = self.options[device].items()
        self.options[device] = {k: value for k, value in options if _is_known(device, k, value)}
        return self.options[device]


def _on_leaves(function: Callable, structure: Hashable) -> Callable:
    """Return `function` as one of the leaves of its arguments and of their lifted numbers."""

    def on_tree(arguments: PyTree) -> PyTree:
        by_place, by_name = arguments
        by_place = [a.value if type(a) is _Static else a for a in by_place]
        by_name = {k: a.value if type(a) is _Static else a for k, a in by_name.items()}
        with jax.default_matmul_precision("highest"):
            return function(*by_place, **by_name)

    def flat(leaves: list[Array], numbers: list[Array]) -> PyTree:
        if numbers:
            return call_filled(on_tree, structure, leaves, numbers)
        return on_tree(jax.tree.unflatten(structure, leaves))

    flat.__name__ = flat.__qualname__ = getattr(function, "__name__", "program")
    return flat
