"""`jax.jit` with the compiler options that suit this package's graphs."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from copulahmm_jax.numerics.hardware import HAS_OLD_EMITTERS, platform

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Options = dict[str, str | int | bool]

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


def compiler_options(platform: str, is_brief: bool = False) -> Options:
    """Return the XLA options for a platform. See `compiled` for `is_brief`."""
    if platform == "gpu":
        # Atomic additions round differently from run to run. Without them, jax 0.11 can fail to
        # find a Triton kernel for a small matrix product, so products go to cuBLAS.
        return {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
    if platform != "cpu":
        return {}
    emitters = {"xla_cpu_use_fusion_emitters": False} if HAS_OLD_EMITTERS else {}
    order = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_brief else {}
    return {"xla_cpu_prefer_vector_width": 512, **emitters, **order}


@functools.cache
def _is_known(platform: str, name: str, value: str | int | bool) -> bool:
    """Return whether XLA accepts an option on the current `platform`, by a trivial compilation."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compiled(
    function: Callable[Parameters, Result], is_brief: bool = False, **jit_options: object
) -> Callable[Parameters, Result]:
    """Return `jax.jit(function)`, with this package's compiler options and full-precision products.

    JAX takes compiler options on the outermost `jit` only. They are XLA's own and may change, so
    when a call fails, any that XLA does not know are dropped and the call is made again.

    Args:
        function: What to compile. Its matrix products never use TF32.
        is_brief: Whether to run the kernels one after another, because the call is so short that
            waking threads would cost more than they save.
        **jit_options: Passed to `jax.jit`.
    """

    @functools.wraps(function)
    def precise(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **named)

    jit: Callable[..., Callable[Parameters, Result]] = functools.partial(jax.jit, **jit_options)
    nested = jit(precise)
    outermost: dict[str, tuple[Options, Callable[Parameters, Result]]] = {}

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        if is_traced(arguments, named):
            return nested(*arguments, **named)
        if (device := platform()) not in outermost:
            options = compiler_options(device, is_brief)
            outermost[device] = options, jit(precise, compiler_options=options)
        options, jitted = outermost[device]
        try:
            return jitted(*arguments, **named)
        except jax.errors.JaxRuntimeError:
            known = {key: value for key, value in options.items() if _is_known(device, key, value)}
            if known == options:
                raise
        outermost[device] = known, jit(precise, compiler_options=known)
        return call(*arguments, **named)

    return call
