import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from copulahmm_jax.numerics.gamma import gamma_log_tails, gamma_quantile


def by_mpmath(a, x):
    a, x = mpmath.mpf(a), mpmath.mpf(x)
    if x > 2 * a + 20:
        log_upper = mpmath.log(mpmath.gammainc(a, x, regularized=True))
        return mpmath.log1p(-mpmath.exp(log_upper)), log_upper
    series = mpmath.hyp1f1(1, a + 1, x, maxterms=10**6)
    log_lower = a * mpmath.log(x) - x - mpmath.loggamma(a + 1) + mpmath.log(series)
    return log_lower, mpmath.log1p(-mpmath.exp(log_lower))


@pytest.mark.parametrize("a", [1e-3, 0.4, 1.0, 3.0, 9.9, 10.0, 250.0, 1e6])
def test_tails_match_mpmath(a):
    points = [1e-300, 1e-4, 0.55 * a, a, a + 0.999, a + 1, a + 1 + 4 * a**0.5, 3 * a + 25, 1e6]
    with mpmath.workdps(50):
        exact = np.array([by_mpmath(a, x) for x in points], float)
    # One at a time, so that no point borrows the depth that another needs.
    assert_allclose([gamma_log_tails(a, float(x)) for x in points], exact, rtol=2e-12, atol=1e-300)


def test_tails_at_the_ends():
    lower, upper = gamma_log_tails(2.0, np.array([0, np.inf, np.nan]))
    assert_array_equal(lower, [-np.inf, 0, np.nan])
    assert_array_equal(upper, [0, -np.inf, np.nan])


def test_derivatives_match_mpmath():
    points = np.array([(1e-3, 0.5), (0.5, 1e-100), (1, 2), (3, 4), (10, 9), (400, 430), (2.5, 1e6)])

    def tails(point):
        return jnp.stack(gamma_log_tails(*point))

    first = jax.jit(jax.vmap(jax.jacrev(tails)))(points)
    second = jax.jit(jax.vmap(jax.hessian(tails)))(points)
    found = np.concatenate([first, second.reshape(-1, 2, 4)], axis=-1)
    for (a, x), derivatives in zip(points, found, strict=True):
        tail = int(x > a)

        def exact(a_step, x_step, a=a, x=x, tail=tail):
            return by_mpmath(a + a_step, x * (1 + x_step))[tail]

        with mpmath.workdps(30):
            orders = (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)
            expected = [float(mpmath.diff(exact, (0, 0), n)) / x ** n[1] for n in orders]
        assert_allclose(derivatives[tail], expected, rtol=1e-9, atol=1e-15)


def test_second_derivative_in_x_alone():
    x = np.array([0.1, 3.0, 50.0])
    # For a = 2, log Q = log(1 + x) - x.
    curvature = jax.jit(jax.vmap(jax.hessian(lambda x: gamma_log_tails(2.0, x)[1])))(x)
    assert_allclose(curvature, -1 / (1 + x) ** 2, rtol=1e-11)


def test_derivatives_in_log_x_survive_where_those_in_x_overflow():
    curvature = jax.hessian(lambda log_x: gamma_log_tails(2.0, jnp.exp(log_x))[0])
    assert_allclose(jax.jit(curvature)(-690.0), 0, atol=1e-12)


def test_quantile_and_its_derivatives():
    a, u = np.array([0.3, 2, 2, 50, 2, 2]), np.array([0.2, 0.4, 0.99, 0.01, 0, 1])
    assert_allclose(gamma_quantile(a, u), special.gammaincinv(a, u), rtol=1e-12)

    def round_trip(point):
        quantile = gamma_quantile(*point)
        return jnp.exp(gamma_log_tails(point[0], quantile)[0])

    def slopes_twice(point):
        slopes = jax.grad(round_trip)(point)
        return slopes, slopes

    hessian, slopes = jax.jit(jax.vmap(jax.jacfwd(slopes_twice, has_aux=True)))(np.c_[a, u])
    assert_allclose(slopes, [[0, 1]] * 4 + [[0, 0]] * 2, atol=1e-11)
    assert_allclose(hessian, 0, atol=1e-9)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 2e-13), (np.float32, 1e-5)])
def test_quantiles_match_scipy_in_both_tails(dtype, rtol):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    a = dtype(10 ** rng.uniform(-3, 4, 3000))
    tails = [info.tiny ** rng.random(1000), rng.random(1000), 1 - info.eps ** rng.random(1000)]
    u = dtype(np.concatenate(tails))
    exact = special.gammaincinv(np.float64(a), np.float64(u))
    # Below a concentration of 1, the quantile magnifies an error in u by 1 / a.
    allowed = rtol * exact / np.minimum(a, 1) + info.tiny
    found = gamma_quantile(a, u)
    assert found.dtype == dtype
    assert (abs(np.float64(found) - exact) <= allowed).all()
