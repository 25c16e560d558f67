"""`jax.jit` with the compiler options that suit this package's graphs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from copulahmm_jax.numerics.hardware import HAS_OLD_EMITTERS, platform

Function = TypeVar("Function", bound=Callable[..., Any])

with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether this thread is inside `jit`, `grad`, `vmap` or a JAX loop."""
    return get_opaque_trace_state() != _UNTRACED


_probe = jax.jit(lambda: False)


def is_traced(*trees: Any) -> bool:
    """Whether a computation on `trees` would be traced. Under a plain `grad`, it may still run."""
    return is_tracing() and any(isinstance(x, Tracer) for x in (_probe(), *jax.tree.leaves(trees)))


def compiler_options(platform: str, is_brief: bool = False) -> dict[str, Any]:
    if platform == "gpu":
        # Atomic additions round differently from run to run. Without them, jax 0.11 can fail to
        # find a Triton kernel for a small matrix product, so products go to cuBLAS.
        return {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
    if platform != "cpu":
        return {}
    emitters = {"xla_cpu_use_fusion_emitters": False} if HAS_OLD_EMITTERS else {}
    order = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_brief else {}
    return {"xla_cpu_prefer_vector_width": 512, **emitters, **order}


def compiled(function: Function, is_brief: bool = False, **options: Any) -> Function:
    """Return `jax.jit(function)`, with matrix products at full precision, and never in TF32.

    JAX takes compiler options on the outermost `jit` only. The kernels of a brief call run one
    after another, since waking threads would cost it more.
    """

    @functools.wraps(function)
    def precise(*arguments: Any, **named: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **named)

    nested = jax.jit(precise, **options)

    @functools.cache
    def outermost(platform: str) -> Callable[..., Any]:
        return jax.jit(precise, compiler_options=compiler_options(platform, is_brief), **options)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        jitted = nested if is_traced(arguments, named) else outermost(platform())
        return jitted(*arguments, **named)

    return call  # pyright: ignore[reportReturnType]
