"""Far tails from the density alone, where a distribution function has run out of digits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.numerics.logspace import log1mexp, logsumexp

LogProbs = Callable[[Float[Array, "*shape"]], Float[Array, "*shape"]]
N_NODES = 20
N_TERMS = 64


def integrated_tail(log_probs: LogProbs, y: Scalar, end: Scalar, size: Scalar) -> Scalar:
    """The log probability between `y` and `end`, by Gauss-Laguerre quadrature.

    A far tail is about exponential in the log of the distance to a finite end, or else in the log
    of the distance from a centre that lies `size` behind `y`.
    """
    is_open = jnp.isinf(end)
    reach = jnp.where(is_open, jnp.sign(end) * size, y - end)

    def log_integrand(w: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        points = jnp.where(is_open, y + reach * jnp.expm1(w), end + reach * jnp.exp(-w))
        return log_probs(points) + jnp.log(abs(reach)) + jnp.where(is_open, w, -w)

    zero = jnp.zeros_like(y)
    rate = -lax.stop_gradient(jax.jvp(log_integrand, (zero,), (zero + 1,))[1])
    nodes, weights = np.polynomial.laguerre.laggauss(N_NODES)
    terms = log_integrand(nodes / rate) + nodes + np.log(weights)
    return logsumexp(jnp.where(jnp.isfinite(terms), terms, -jnp.inf)) - jnp.log(rate)


def summed_tail(
    log_probs: LogProbs, first: Scalar, direction: Scalar, low: float
) -> tuple[Scalar, Scalar]:
    """The log of the masses from `first` outwards, and of the part that was taken as geometric."""
    points = first + direction * np.arange(N_TERMS)
    terms = log_probs(jnp.maximum(points, low))
    terms = jnp.where((points >= low) & jnp.isfinite(terms), terms, -jnp.inf)
    decay = terms[-1] - terms[-2]
    rest = jnp.where(terms[-1] > -jnp.inf, terms[-1] + decay - log1mexp(decay), -jnp.inf)
    return logsumexp(jnp.append(terms, rest)), rest
