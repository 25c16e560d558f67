"""Logarithms in plain arithmetic, for the inner loops.

In float64 on a CPU, XLA calls the C library once for each logarithm, which also keeps the loop
around the call from vectorising. These agree with it to a unit or two in the last place.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from copulahmm_jax.numerics.hardware import tuning

Values = Float[Array, "*shape"]

# log 2 in two pieces, the first short enough that its multiples are exact.
_LOG_2_HIGH = float.fromhex("0x1.62e42feep-1")
_LOG_2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
# A small whole number in the low bits of this one adds to its value.
_SHIFTER = np.float64(1.5 * 2.0**52)
_ROOT_HALF_BITS = np.float64(0.5**0.5).view(np.int64)
_ATANH_SERIES = [2 / k for k in range(21, 1, -2)]


def polynomial(coefficients: Sequence[float], x: Values) -> Values:
    """Horner's rule, highest power first. `jnp.polyval` makes a loop, which does not fuse."""
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _is_slow(x: Values) -> bool:
    return x.dtype == jnp.float64 and tuning().has_cpu_forms


def _power_of_two(n: Array) -> Values:
    return lax.bitcast_convert_type((n + 1023) << 52, jnp.float64)


def _log(x: Values, excess_near_one: Values | None = None) -> Values:
    # x = 2ⁿ m with m between √½ and √2, and log m = 2 atanh((m - 1) / (m + 1)).
    bits = lax.bitcast_convert_type(x, jnp.int64)
    n = (bits - _ROOT_HALF_BITS) >> 52
    # A product keeps its derivative where JAX drops a custom rule, as in a Hessian through a scan.
    excess = x * _power_of_two(-(n >> 1)) * _power_of_two((n >> 1) - n) - 1
    if excess_near_one is not None:
        excess = jnp.where(n == 0, excess_near_one, excess)
    power = lax.bitcast_convert_type(n + _SHIFTER.view(np.int64), jnp.float64) - _SHIFTER
    s = excess / (2 + excess)
    small = power * _LOG_2_LOW - s * (excess - s * s * polynomial(_ATANH_SERIES, s * s))
    value = power * _LOG_2_HIGH + (excess + small)
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), value, special)


@jax.custom_jvp
def log(x: Values) -> Values:
    x = jnp.asarray(x, float)
    return _log(x) if _is_slow(x) else jnp.log(x)


log.defjvps(lambda tangent, _, x: tangent / x)


@jax.custom_jvp
def log1p(x: Values) -> Values:
    x = jnp.asarray(x, float)
    return _log(1 + x, x) if _is_slow(x) else jnp.log1p(x)


log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def log_or_log1p(near_one: Array, x: Values, excess: Values) -> Values:
    """log1p(excess) where `near_one`, else log(x), for the price of one."""
    if _is_slow(x):
        return _log(jnp.where(near_one, 1 + excess, x), jnp.where(near_one, excess, x - 1))
    return jnp.where(near_one, jnp.log1p(excess), jnp.log(x))
