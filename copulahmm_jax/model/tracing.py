"""The error of a function that works on the host, when JAX tries to trace it."""

from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.compiling import is_traced


def check_not_traced(name: str, *arguments: object, instead: str = "") -> None:
    """Raise a `ModelError` if the function `name` is being compiled, or an argument is a tracer.

    `instead` is a sentence that names what can be traced in its place. Under `grad` or `vmap`
    alone, a call whose `arguments` are all concrete passes, since it still runs at once.
    """
    if is_traced(*arguments):
        raise ModelError(
            f"{name} works on the host, so it cannot be traced. Call it outside jit, grad, vmap "
            f"and scan. {instead}".rstrip()
        )
