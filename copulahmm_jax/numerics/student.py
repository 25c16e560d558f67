r"""Student's t distribution in log space, with derivatives of any order.

The work is done on the *angle* $u$, with $t = \sqrt\nu \sinh u$. Its density is
$\cosh^{-\nu} u / B(\nu / 2, 1 / 2)$, which is log-concave, and it stays finite where $t$ overflows.
"""

import math

import jax
import jax.numpy as jnp

from copulahmm_jax.numerics.beta import direct_fraction
from copulahmm_jax.numerics.derivatives import chain_rule, differentiated_forwards
from copulahmm_jax.numerics.elementary import floats, log1p, same_rank
from copulahmm_jax.numerics.logspace import Values, ValuesLike, log1mexp, safe_log
from copulahmm_jax.numerics.normal import normal_score
from copulahmm_jax.numerics.stirling import log_beta

_MAX_STEPS = 30


@jax.jit
def student_log_tails(df: ValuesLike, t: ValuesLike) -> tuple[Values, Values]:
    r"""Return $\log F(t)$ and $\log(1 - F(t))$, each accurate in its own tail."""
    df, t = floats(df, t)
    at_end = jnp.isinf(t)
    angle = _angle_of(df, jnp.where(at_end, 0.0, t))
    return angle_log_tails(df, jnp.where(at_end, t, angle))


@jax.jit
def student_quantile(df: ValuesLike, log_cdf: ValuesLike, log_survival: ValuesLike) -> Values:
    """Invert `student_log_tails`. Past the largest float t is infinite, with zero derivatives."""
    df, log_cdf, log_survival = floats(df, log_cdf, log_survival)
    angle = student_angle(df, log_cdf, log_survival)
    overflows = jnp.abs(angle) + jnp.log1p(df) / 2 > math.log(jnp.finfo(df.dtype).max)
    t = jnp.sqrt(df) * jnp.sinh(jnp.where(overflows, 0.0, angle))
    return jnp.where(overflows, jnp.where(angle < 0, -jnp.inf, jnp.inf), t)


def student_log_density(df: Values, t: Values) -> Values:
    """Return the log density at t, also where t² overflows."""
    df, t = same_rank(df, t)
    ratio = jnp.abs(t) * jax.lax.rsqrt(df)
    is_far = ratio > 1e8  # Its square could overflow.
    near = log1p(jnp.where(is_far, 0.0, t) ** 2 * (1 / df)) / 2
    log_cosh = jnp.where(is_far, safe_log(jnp.where(is_far, ratio, 1.0)), near)
    return -(df + 1) * log_cosh - jnp.log(df) / 2 - _log_normaliser(df)


def _angle_of(df: Values, t: Values) -> Values:
    """Return arcsinh(t / √df)."""
    ratio = t * jax.lax.rsqrt(df)
    # The derivative of arcsinh squares its argument.
    is_far = jnp.abs(ratio) > 1e8
    far = jnp.sign(ratio) * (safe_log(jnp.abs(jnp.where(is_far, ratio, 1.0))) + math.log(2))
    return jnp.where(is_far, far, jnp.arcsinh(jnp.where(is_far, 0.0, ratio)))


def log_cosh(u: Values) -> Values:
    r"""Return $\log \cosh u$, which for an angle is $\frac12 \log(1 + t^2 / \nu)$."""
    return _hyperbolic(jnp.where(u < 0, -u, u))[0]


@jax.jit
def angle_log_tails(df: Values, angle: Values) -> tuple[Values, Values]:
    """Return `student_log_tails` at the t that has this angle."""
    df, angle = same_rank(df, angle)
    below, at_end = angle < 0, jnp.isinf(angle)
    smaller, _ = _upper_tail(df, jnp.where(at_end, 0.0, jnp.where(below, -angle, angle)))
    smaller = jnp.where(at_end, -jnp.inf, smaller)
    larger = log1mexp(smaller)
    return jnp.where(below, smaller, larger), jnp.where(below, larger, smaller)


@jax.jit
def student_angle(df: Values, log_cdf: Values, log_survival: Values) -> Values:
    """Invert `angle_log_tails`. The angle is finite wherever both log tails are."""
    df, log_cdf, log_survival = same_rank(df, log_cdf, log_survival)
    above = log_survival <= log_cdf
    # No smaller tail exceeds 1/2. The bound only keeps a masked cell's placeholder finite.
    smaller = jnp.where(above, log_survival, log_cdf)
    at_end = smaller == -jnp.inf
    angle = _distance(df, jnp.where(at_end | (smaller > -0.69), -math.log(2), smaller))
    angle = jnp.where(at_end, jnp.inf, angle)
    return jnp.where(above, angle, -angle)


def _log_normaliser(df: Values) -> Values:
    return log_beta(df / 2, jnp.full_like(df, 0.5))


def _hyperbolic(u: Values) -> tuple[Values, Values, Values]:
    """Return log cosh, tanh and sech², for u that is not far below 0."""
    less_one = jnp.expm1(-2 * u)
    tanh, is_small = -less_one / (2 + less_one), u < 1
    logged = jnp.log1p(jnp.where(is_small, -tanh * tanh, less_one / 2))
    return jnp.where(is_small, -logged / 2, u + logged), tanh, (1 - tanh) * (1 + tanh)


@differentiated_forwards
@jax.jit
def _upper_tail(df: Values, u: Values) -> tuple[Values, Values]:
    """Return the log probability beyond the angle u, and the hazard there."""
    logged, tanh, sech_squared = _hyperbolic(u)
    log_density = -df * logged - _log_normaliser(df)
    fraction, is_tail = direct_fraction(df / 2, jnp.full_like(df, 0.5), sech_squared, tanh * tanh)
    ratio = tanh / (2 * fraction)
    density = jnp.exp(jnp.where(is_tail, 0.0, log_density))
    scaled = jnp.where(is_tail, ratio, 0.5 - ratio * density)
    return jnp.log(scaled) + jnp.where(is_tail, log_density, 0.0), density / scaled


@jax.custom_jvp
def _distance(df: Values, log_tail: Values) -> Values:
    """Return the angle beyond which the log probability is `log_tail`, by Halley's method."""
    # Wallace's (1959) normal approximation, solved for the angle.
    logged = (normal_score(0.0, log_tail) * (8 * df + 3) / (8 * df + 1)) ** 2 / (2 * df)
    start = logged + jnp.log1p(jnp.sqrt(-jnp.expm1(-2 * logged)))
    # The error after a step is about the cube of the step.
    close = jnp.finfo(start.dtype).eps ** (1 / 3) / 2

    def improve(state: tuple[Values, Values, int]) -> tuple[Values, Values, int]:
        u, _, count = state
        value, hazard = _upper_tail(df, u)
        newton = (value - log_tail) / hazard
        curvature = jnp.maximum(hazard - df * jnp.tanh(u), 0)
        step = newton / jnp.clip(1 + newton * curvature / 2, 0.5, 2)
        moving = jnp.abs(step) > close * jnp.minimum(u + 1 / hazard, 1 + 100 * close**2 * u)
        return jnp.maximum(u + step, u / 4), jnp.any(moving), count + 1

    state = start, jnp.array(True), 0
    return jax.lax.while_loop(lambda s: s[1] & (s[2] < _MAX_STEPS), improve, state)[0]


@_distance.defjvp
def _distance_jvp(primals, tangents):
    df, u = primals[0], _distance(*primals)
    (_, hazard), (in_df, _) = jax.jvp(lambda df: _upper_tail(df, u), (df,), (jnp.ones_like(df),))
    return chain_rule(u, [in_df / hazard, -1 / hazard], tangents)
