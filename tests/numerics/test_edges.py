"""What all the numerical functions promise: no NaN at the edges, and float32."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from copulahmm_jax.numerics import gamma, logspace, normal, rectangle

inf = np.inf
LOGS = [-inf, -1e30, -800, -0.7, -1e-9, 0]
ENDS = [-inf, -1e9, -45, 0, 1e-6, 45, inf]
GRIDS = {
    "log1mexp": (logspace.log1mexp, [LOGS]),
    "log_diff_exp": (logspace.log_diff_exp, [LOGS, LOGS]),
    "logsumexp": (lambda *x: logspace.logsumexp(jnp.stack(x), 0), [LOGS, LOGS]),
    "safe_log": (logspace.safe_log, [[0, 1e-15, 1, inf]]),
    "tails": (normal.normal_log_tails, [ENDS]),
    "score": (normal.normal_score, [LOGS, LOGS]),
    "interval": (normal.log_normal_interval, [ENDS, ENDS]),
    "rectangle": (rectangle.log_normal_rectangle, [ENDS] * 4 + [[-0.99, 0, 0.5]]),
    "gamma": (gamma.gamma_log_tails, [[1e-3, 1, 1e4], [0, 1e-12, 1, 1e6, 1e15, inf]]),
}


def grid(name):
    function, axes = GRIDS[name]
    points = np.array(list(itertools.product(*axes)), float)
    return lambda point: jnp.asarray(function(*point)).reshape(-1), points


@pytest.mark.parametrize("name", GRIDS)
def test_derivatives_are_finite_and_vanish_at_infinity(name):
    function, points = grid(name)

    def slopes_twice(point):
        slopes = jax.jacrev(function)(point)
        return slopes, slopes

    with jax.numpy_rank_promotion("raise"):
        second, first = jax.jit(jax.vmap(jax.jacrev(slopes_twice, has_aux=True)))(points)
    assert np.isfinite(first).all() and np.isfinite(second).all()
    assert not np.any(np.isinf(points)[:, None] & (first != 0))


@pytest.mark.parametrize("name", GRIDS)
def test_float32_agrees_with_float64(name):
    function, points = grid(name)
    points = points.astype(np.float32)
    with jax.enable_x64(False):
        single = np.asarray(jax.jit(jax.vmap(function))(points))
    assert single.dtype == np.float32
    double = jax.jit(jax.vmap(function))(points.astype(float))
    assert_allclose(single, double, rtol=2e-4, atol=2e-5)
