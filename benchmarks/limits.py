"""How far a kernel is from what this machine could do."""

import collections
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from timing import side_by_side

TRANSCENDENTAL = {"exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"}
ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "max", "min", "integer_pow", "sqrt", "rsqrt"}


def count(jaxpr) -> collections.Counter:
    """Calls of exp and log, and flops. A branch counts as its cheaper side, an open loop once."""
    total = collections.Counter()
    for equation in jaxpr.eqns:
        name, size = equation.primitive.name, sum(out.aval.size for out in equation.outvars)
        if name in TRANSCENDENTAL:
            total["calls"] += size
        elif name in ARITHMETIC:
            total["flops"] += size
        elif name.startswith("reduce"):
            total["flops"] += sum(each.aval.size for each in equation.invars)
        elif name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            total["flops"] += 2 * size * math.prod(equation.invars[0].aval.shape[a] for a in summed)
        elif inner := [count(each) for each in jaxprs_in_params(equation.params)]:
            own = (
                min(inner, key=collections.Counter.total)
                if name == "cond"
                else sum(inner[1:], inner[0])
            )
            total += collections.Counter(
                {k: n * equation.params.get("length", 1) for k, n in own.items()}
            )
    return total


@functools.cache
def rates() -> dict[str, float]:
    """The device's best calls of exp, flops and bytes read, each per second."""
    x, matrix = jnp.ones(1 << 25), jnp.ones((1536, 1536))
    repeated_exp = jax.jit(
        lambda x: functools.reduce(lambda y, _: jnp.exp(-y), range(16), x[: 1 << 20])
    )
    kernels = {
        "calls": (repeated_exp, x),
        "flops": (jax.jit(lambda m: m @ m), matrix),
        "bytes": (jax.jit(jnp.sum), x),
    }
    work = {"calls": 1 << 24, "flops": 2 * len(matrix) ** 3, "bytes": x.nbytes}
    calls = {name: lambda k=k: jax.block_until_ready(k[0](k[1])) for name, k in kernels.items()}
    return {name: work[name] / timing.warm for name, timing in side_by_side(calls, 0.5).items()}


def describe(function: Callable, model, data, seconds: float) -> str:
    """Work per row, and the time taken over the time of the scarcest resource."""
    work = count(jax.make_jaxpr(function)(model, data).jaxpr)
    work["bytes"] = sum(leaf.nbytes for leaf in jax.tree.leaves(data.objective.groups))
    rows, least = data.source.panel.n_rows, max(work[name] / rate for name, rate in rates().items())
    each = ", ".join(f"{work[name] / rows:,.0f} {name}" for name in rates())
    return f"{each}; {seconds / least:.0f}x the limit"
