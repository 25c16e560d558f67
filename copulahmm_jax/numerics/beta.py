r"""The beta distribution's tails, with derivatives of any order.

A point $x$ is given by its logit, which resolves both ends. Below $x = (a + 1) / (a + b + 2)$ a
continued fraction gives $I_x(a, b)$, and above it the same one gives $I_{1 - x}(b, a)$. The one
that it gives is the *direct* tail, and the other is its complement.
"""

import jax
import jax.numpy as jnp

from copulahmm_jax.numerics.derivatives import differentiated_forwards
from copulahmm_jax.numerics.elementary import floats, same_rank
from copulahmm_jax.numerics.logspace import Mask, Values, ValuesLike, log1mexp
from copulahmm_jax.numerics.stirling import beta_remainder

# Enough for two concentrations of 1e9; an optimiser's wild step must not stall the loop.
_MAX_TERMS = 12_000


@jax.jit
def beta_log_tails(a: ValuesLike, b: ValuesLike, logit: ValuesLike) -> tuple[Values, Values]:
    r"""Return $\log I_x(a, b)$ and $\log(1 - I_x(a, b))$, each accurate in its own tail.

    The cost grows as the cube root of the smaller concentration.
    """
    a, b, logit = floats(a, b, logit)
    at_end = jnp.isinf(logit)
    direct, lower = _log_direct_tail(a, b, jnp.where(at_end, 0.0, logit))
    direct, lower = jnp.where(at_end, -jnp.inf, direct), jnp.where(at_end, logit < 0, lower > 0)
    complement = log1mexp(direct)
    return jnp.where(lower, direct, complement), jnp.where(lower, complement, direct)


@jax.jit
def log_beta_kernel(a: Values, b: Values, logit: Values) -> Values:
    r"""Return $\log(x^a (1 - x)^b / B(a, b))$, the logit's log density, also at huge a and b."""
    a, b, logit = same_rank(a, b, logit)
    log_x, log_y = jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit)
    excess = b * jnp.exp(log_x) - a * jnp.exp(log_y)

    def against_mean(
        shape: Values, other_shape: Values, excess: Values, log_share: Values
    ) -> Values:
        """Return a log(x / mean) for a = `shape` and b = `other_shape`, without cancellation."""
        close = jnp.abs(excess) < 0.4 * shape
        near = jnp.log1p(jnp.where(close, excess, 0.0) / shape)
        return shape * jnp.where(close, near, log_share + jnp.log1p(other_shape / shape))

    kernel = against_mean(a, b, excess, log_x) + against_mean(b, a, -excess, log_y)
    return kernel - beta_remainder(a, b)


def direct_fraction(a: Values, b: Values, x: Values, y: Values) -> tuple[Values, Mask]:
    r"""Return the $F$ for which $x^a y^b / (B(a, b) F)$ is a tail, and whether it is the lower.

    Here $y = 1 - x$. The form is DiDonato and Morris's (1992, ACM TOMS Algorithm 708), which does
    not cancel at a large $a$ or $b$. Its depth is set beforehand: at a whole $b$ the fraction ends,
    but its derivative does not.
    """
    lower = x * (b + 1) < y * (a + 1)
    a, b = jnp.where(lower, a, b), jnp.where(lower, b, a)
    x, y = jnp.where(lower, x, y), jnp.where(lower, y, x)
    lead = a * y - b * x + 1

    def level(m: Values | float, inner: Values) -> Values:
        return (a + m) / (a + 2 * m + 1) * (lead + m * (1 + y) + (a + b + m) * x * inner)

    def add_term(state: tuple[Values, Values]) -> tuple[Values, Values]:
        m, inner = state
        term = m * (b - m) * x / (a + 2 * m - 1)
        return m - 1, term / (m + term + level(m, inner))

    start = _depth(*jax.lax.stop_gradient((a, b, y))), jnp.zeros_like(lead)
    return level(0.0, jax.lax.while_loop(lambda state: state[0] > 0, add_term, start)[1]), lower


def _depth(a: Values, b: Values, y: Values) -> Values:
    """Return the number of terms that the slowest of the fractions needs."""
    # After n terms the error is about exp(-4 sqrt(y n (n + a))), once n is past the bulk.
    depth = 2 + 200 / (a * y + jnp.sqrt((a * y) ** 2 + 400 * y))
    depth += 10 * jnp.cbrt(jnp.maximum(jnp.minimum(a, b) - 0.5, 0))
    if jnp.finfo(y.dtype).bits < 64:
        depth = 0.6 * depth
    return jnp.ceil(jnp.minimum(jnp.max(jnp.where(depth > 0, depth, 0.0), initial=1.0), _MAX_TERMS))


@differentiated_forwards
@jax.jit
def _log_direct_tail(a: Values, b: Values, logit: Values) -> tuple[Values, Values]:
    """Return the log of the direct tail, and 1 if that is the lower one or else 0."""
    x, y = jnp.exp(jax.nn.log_sigmoid(logit)), jnp.exp(jax.nn.log_sigmoid(-logit))
    fraction, lower = direct_fraction(a, b, x, y)
    # At a concentration near 0, rounding alone could carry the tail past 1.
    direct = jnp.minimum(log_beta_kernel(a, b, logit) - jnp.log(fraction), -jnp.finfo(x.dtype).eps)
    return direct, lower.astype(x.dtype)
