"""The log-likelihood's gradient under each copula, beside what a researcher would write.

python benchmarks/copulas.py [family ...]

The baseline is dynamax's filter around densities written with TensorFlow Probability. Times are
CPU seconds on one core. A cold time is the first call's, so run it without a compile cache.
"""

import os
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import hmm_filter
from tensorflow_probability.substrates.jax import distributions as tfd

import copulahmm_jax as ch

SUBJECTS, VISITS = 2000, 20
CORRELATION, THETA = np.array([0.3, 0.5, 0.7]), np.array([1.5, 2, 3])


def gaussian(u, correlation):
    normal = tfd.Normal(*jnp.array([0.0, 1]))
    z = normal.quantile(u)
    joint = tfd.MultivariateNormalTriL(scale_tril=_factor(correlation))
    return joint.log_prob(z) - normal.log_prob(z).sum(-1)


def student(u, correlation, df):
    margin = tfd.StudentT(df[:, None], *jnp.array([0.0, 1]))
    t, factor = margin.quantile(u), _factor(correlation)
    distance = t[..., 0] ** 2 + ((t[..., 1] - correlation * t[..., 0]) / factor[:, 1, 1]) ** 2
    joint = -jnp.log(2 * np.pi * factor[:, 1, 1]) - (df + 2) / 2 * jnp.log1p(distance / df)
    return joint - margin.log_prob(t).sum(-1)


def _factor(correlation):
    return jnp.linalg.cholesky(jnp.where(np.eye(2, dtype=bool), 1, correlation[:, None, None]))


def clayton(u, theta):
    total = (u ** -theta[:, None]).sum(-1) - 1
    return jnp.log1p(theta) - (1 + theta) * jnp.log(u).sum(-1) - (2 + 1 / theta) * jnp.log(total)


def gumbel(u, theta):
    x = -jnp.log(u)
    total = (x ** theta[:, None]).sum(-1)
    root = total ** (1 / theta)
    each = (x + (theta[:, None] - 1) * jnp.log(x)).sum(-1)
    return each - root + (1 / theta - 2) * jnp.log(total) + jnp.log(root + theta - 1)


def frank(u, theta):
    whole = -jnp.expm1(-theta)
    gap = whole - jnp.expm1(-theta[:, None] * u).prod(-1)
    return jnp.log(theta * whole) - theta * u.sum(-1) - 2 * jnp.log(gap)


def joe(u, theta):
    power = (1 - u) ** theta[:, None]
    total = power.sum(-1) - power.prod(-1)
    each = (theta - 1) * jnp.log1p(-u).sum(-1)
    return each + (1 / theta - 2) * jnp.log(total) + jnp.log(theta - 1 + total)


FAMILIES = {
    "Gaussian": (ch.GaussianCopula, gaussian, {"correlation": CORRELATION}),
    "t": (ch.StudentTCopula, student, {"correlation": CORRELATION, "df": 2 * THETA}),
    "Clayton": (ch.ClaytonCopula, clayton, {"theta": THETA}),
    "Gumbel": (ch.GumbelCopula, gumbel, {"theta": THETA}),
    "Frank": (ch.FrankCopula, frank, {"theta": 2 * THETA}),
    "Joe": (ch.JoeCopula, joe, {"theta": THETA}),
    "Rotated Clayton": (
        lambda theta: ch.Rotated(ch.ClaytonCopula(theta)),
        lambda u, theta: clayton(1 - u, theta),
        {"theta": THETA},
    ),
}


def timed(call: Callable) -> tuple[float, float, float]:
    """The log-likelihood, the first call's time, and the least of the next five."""
    times = []
    for _ in range(6):
        began = time.process_time()
        value, _ = jax.block_until_ready(call())
        times.append(time.process_time() - began)
    return float(value), times[0], min(times[1:])


def row(name: str) -> str:
    family, log_copula, values = FAMILIES[name]
    # The states are close, since the baseline gives NaN once some state's CDF rounds to 1.
    rates = np.array([[1, 0.5], [0.8, 0.4], [0.6, 0.3]])
    parameters = np.full(3, 1 / 3), 0.1 + 0.7 * np.eye(3), rates, values
    margins = {"gap": ch.Exponential(rates[:, 0]), "stay": ch.Exponential(rates[:, 1])}
    model = ch.HMM(ch.Joint(margins, family(**values)), 3, *parameters[:2])
    y = np.random.default_rng(0).exponential([1.2, 2.5], (SUBJECTS, VISITS, 2))
    data = ch.prepare(model, ch.Panel.from_arrays(y, columns=[*margins]))

    def baseline(parameters, y):
        initial, matrix, rates, values = parameters
        margin, y = tfd.Exponential(rates), y[:, :, None]
        log_densities = margin.log_prob(y).sum(-1) + log_copula(margin.cdf(y), **values)
        filters = jax.vmap(hmm_filter, (None, None, 0))(initial, matrix, log_densities)
        return filters.marginal_loglik.sum()

    ours, theirs = (jax.jit(jax.value_and_grad(f)) for f in (ch.log_likelihood, baseline))
    value, cold, warm = timed(lambda: ours(model, data))
    expected, their_cold, their_warm = timed(lambda: theirs(parameters, y))
    np.testing.assert_allclose(value, expected, rtol=1e-8)
    return (
        f"| {name} | {cold:.1f} | {their_cold:.1f} | {1e3 * warm:.1f} | {1e3 * their_warm:.1f} "
        f"| {their_warm / warm:.1f} |"
    )


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print("| Copula | Cold, s | Baseline | Warm, ms | Baseline | Times faster, warm |")
    for name in sys.argv[1:] or FAMILIES:
        print(row(name), flush=True)
