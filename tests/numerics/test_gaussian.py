import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from copulahmm_jax.numerics import gaussian

SEEN = np.array([[1, 1, 1, 1], [1, 0, 1, 0], [0, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
LOWER = np.tril_indices(4)


def unpacked(x):
    whitener = jnp.eye(4).at[LOWER].add(x[:10])
    return whitener, jnp.linalg.inv(whitener.T @ whitener), x[10:].reshape(4, len(SEEN))


def by_conditioning(x):
    whitener, covariance, rows = unpacked(x)
    given, gaps = gaussian.condition(covariance[None], SEEN), gaussian.MissingPatterns(None, SEEN)
    values = [column[None] for column in rows]
    completed = gaussian.complete(values, given, gaps)
    return (gaussian.completed_distance(values, completed, whitener[None]) + given.log_det).sum()


def by_leaving_out(x):
    _, covariance, rows = unpacked(x)
    own = [(covariance[o][:, o], row[o]) for row, o in zip(rows.T, SEEN[:-1], strict=False)]
    return sum(y @ jnp.linalg.solve(c, y) + jnp.linalg.slogdet(c)[1] for c, y in own)


def test_the_shortcuts_for_derivatives_hold_to_second_order():
    x = np.random.default_rng(0).normal(0, 0.3, 30)

    def derivatives(function):
        return jax.jit(lambda x: (function(x), jax.grad(function)(x), jax.hessian(function)(x)))(x)

    for got, expected in zip(*map(derivatives, (by_conditioning, by_leaving_out)), strict=True):
        assert_allclose(got, expected, rtol=1e-10, atol=1e-11)
