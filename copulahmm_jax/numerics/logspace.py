"""Arithmetic on logarithms of probabilities, with safe derivatives.

A result of -inf is an ordinary value here: every derivative of it is 0, never NaN.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from copulahmm_jax.numerics.derivatives import chain_rule
from copulahmm_jax.numerics.elementary import Values, broadcast_floats, log, log_or_log1p

ValuesLike = Float[ArrayLike, "..."]
Mask = Bool[Array, "*shape"]


def exp_where(condition: Mask, exponent: Values) -> Values:
    """Return `exp(exponent)` where `condition` holds, and elsewhere 0 with zero derivatives.

    Derivatives are written this way because a quotient's own derivative squares the divisor,
    which overflows in the tails and turns a zero tangent into NaN.
    """
    return jnp.exp(jnp.where(condition, exponent, -jnp.inf))


def safe_log(x: ValuesLike) -> Values:
    r"""Return $\log x$, which at 0 is -inf with zero derivatives."""
    return _safe_log(*broadcast_floats(x))


@jax.custom_jvp
def _safe_log(x: Values) -> Values:
    return log(x)


@_safe_log.defjvp
def _safe_log_jvp(primals, tangents):
    # A CPU reads a subnormal number as 0. A GPU does not, and its reciprocal overflows.
    value = _safe_log(*primals)
    is_normal = primals[0] >= jnp.finfo(value.dtype).tiny
    return chain_rule(value, [exp_where(is_normal, -value)], tangents)


def log1mexp(x: ValuesLike) -> Values:
    r"""Return $\log(1 - e^x)$ for $x \le 0$.

    It switches between `expm1` and `log1p` at $-\log 2$ (Mächler, 2012, "Accurately computing
    log(1 - exp(-|a|))").
    """
    return _log1mexp(*broadcast_floats(x))


@jax.custom_jvp
def _log1mexp(x: Values) -> Values:
    return log_or_log1p(x < -math.log(2), -jnp.expm1(x), -jnp.exp(x))


@_log1mexp.defjvp
def _log1mexp_jvp(primals, tangents):
    (x,) = primals
    value = _log1mexp(x)
    return chain_rule(value, [-exp_where(value > -jnp.inf, x - value)], tangents)


def log_diff_exp(a: ValuesLike, b: ValuesLike) -> Values:
    r"""Return $\log(e^a - e^b)$, and -inf where $a \le b$: an empty interval has no mass."""
    a, b = broadcast_floats(a, b)
    empty = a <= b
    return jnp.where(empty, -jnp.inf, a + _log1mexp(jnp.where(empty, -1.0, b - a)))


def logsumexp(
    x: Float[Array, "..."], axis: int | tuple[int, ...] | None = None
) -> Float[Array, "..."]:
    r"""Return $\log \sum e^x$ along `axis`, and -inf with zero derivatives if all are -inf."""
    (x,) = broadcast_floats(x)
    largest = jnp.max(jax.lax.stop_gradient(x), axis, keepdims=True, initial=-jnp.inf)
    shifted = jnp.where(jnp.isfinite(largest), x - largest, 0.0)
    return jnp.squeeze(largest, axis) + jnp.log(jnp.sum(jnp.exp(shifted), axis))


def log_interval(
    lower_tails: tuple[ValuesLike, ValuesLike], upper_tails: tuple[ValuesLike, ValuesLike]
) -> Values:
    r"""Return $\log(F_{upper} - F_{lower})$ from each end's $(\log F, \log(1 - F))$.

    The difference is taken in the nearer tail, where it does not cancel.
    """
    lower_cdf, lower_survival, upper_cdf, upper_survival = broadcast_floats(
        *lower_tails, *upper_tails
    )
    from_below = upper_cdf < lower_survival
    return log_diff_exp(
        jnp.where(from_below, upper_cdf, lower_survival),
        jnp.where(from_below, lower_cdf, upper_survival),
    )
