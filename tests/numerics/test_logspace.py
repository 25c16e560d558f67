import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from copulahmm_jax.numerics import elementary
from copulahmm_jax.numerics.logspace import (
    log1mexp,
    log_diff_exp,
    log_interval,
    logsumexp,
    safe_log,
)


def test_log1mexp_and_its_derivatives():
    x = -np.array([1e-100, 1e-9, 0.3, 0.7, 0.9, 5, 40, 600])
    with mpmath.workdps(300):
        exact = [float(mpmath.log(1 - mpmath.exp(value))) for value in x]
    assert_allclose(log1mexp(x), exact, rtol=5e-14)
    assert_allclose(jax.jit(jax.vmap(jax.grad(log1mexp)))(x), -1 / np.expm1(-x), rtol=1e-13)
    assert_allclose(
        jax.jit(jax.vmap(jax.hessian(log1mexp)))(x), -0.25 / np.sinh(x / 2) ** 2, rtol=1e-13
    )


def test_log_diff_exp():
    assert_allclose(log_diff_exp(-1000 + np.log(5), -1000 + np.log(3)), -1000 + np.log(2))
    assert_array_equal(
        log_diff_exp(np.array([2, 2, -np.inf, np.nan]), np.array([-np.inf, 2, -np.inf, 0])),
        [2, -np.inf, -np.inf, np.nan],
    )


def test_logsumexp():
    x = np.array([[-1e3, -1001, -np.inf], [-np.inf] * 3, [1, 2, 3]])
    assert_allclose(logsumexp(x, 1), special.logsumexp(x, 1))
    weights = jax.jit(jax.grad(lambda x: logsumexp(x, -1).sum()))(x)
    assert_allclose(weights, [special.softmax(x[0]), np.zeros(3), special.softmax(x[2])])
    assert logsumexp(jnp.zeros((0,)), 0) == -np.inf


def test_safe_log():
    assert_array_equal(safe_log(np.array([0, 1, np.inf, -1])), [-np.inf, 0, np.inf, np.nan])
    assert jax.grad(safe_log)(0.0) == 0
    assert_allclose(jax.jit(jax.hessian(safe_log))(0.5), -4)


def test_log_interval_uses_the_nearer_tail():
    lower, upper = np.array([0, 1e-30, 0.5, 900, 900]), np.array([1e-30, 3e-30, 2, 901, np.inf])
    tails = [(stats.expon.logcdf(end), stats.expon.logsf(end)) for end in (lower, upper)]
    assert_allclose(
        jax.jit(log_interval)(*tails), np.log(-np.expm1(lower - upper)) - lower, rtol=1e-14
    )


def test_the_fast_logarithm_has_a_hessian_through_a_scan():
    def total(x):
        return jax.lax.scan(lambda y, _: (y + elementary.log(x * y) ** 2, None), 2.0, length=1)[0]

    x = 3.7
    expected = 2 * (1 - np.log(2 * x)) / x**2
    np.testing.assert_allclose(jax.hessian(total)(x), expected, rtol=1e-12)
    for x in (1e-300, 0.3, 1.0, 1.7e308):
        np.testing.assert_allclose(elementary._log(np.float64(x)), np.log(x), rtol=4e-16)
    np.testing.assert_allclose(jax.hessian(elementary._log)(0.3), -1 / 0.09, rtol=1e-12)
