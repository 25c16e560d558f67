import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from copulahmm_jax.numerics.normal import log_normal_interval
from copulahmm_jax.numerics.rectangle import log_normal_rectangle, log_strip

inf = np.inf
BOXES = np.array(
    [
        (-1, 0.5, 0.2, inf, 0.6),
        (-3, 3, -2, 4, -0.95),
        (1, 1 + 2**-20, -2, -2 + 2**-20, 0.5),
        (1, 1 + 2**-20, -inf, 2, -0.3),
        (40, inf, -inf, -0.4, 0.0),
        (-inf, 1.5, -48, -42, -0.1),
        (40, 41, -inf, -40, 0.95),
        (-45, -44, -inf, -40, 0.9),
        (0.5, 2, 0.4, 1.9, 0.9999),
    ]
)
# Every batch has this shape, so that each function compiles once.
SHAPE = BOXES.shape


def of_box(box):
    return log_normal_rectangle(*box)


value = jax.jit(jax.vmap(of_box))
gradient = jax.jit(jax.vmap(jax.grad(of_box)))


def by_mpmath(lower1, upper1, lower2, upper2, correlation):
    """Integrates over X, in pieces that shrink towards the ends, where a far box has its mass."""
    lower1, upper1, lower2, upper2, correlation = map(
        mpmath.mpf, (max(lower1, min(upper1, 0) - 12), upper1, lower2, upper2, correlation)
    )
    upper1 = min(upper1, max(lower1, 0) + 12)
    spread = mpmath.sqrt(1 - correlation**2)

    def density(x):
        low, high = ((end - correlation * x) / spread for end in (lower2, upper2))
        low, high = (-high, -low) if low > -high else (low, high)
        return mpmath.npdf(x) * (mpmath.ncdf(high) - mpmath.ncdf(low))

    cuts = [lower1 + (upper1 - lower1) * t for t in (0, 0.004, 0.03, 0.2, 0.5, 0.8, 0.9, 0.97, 1)]
    scale = max(map(density, cuts))
    integral = mpmath.quad(lambda x: density(x) / scale, cuts, method="gauss-legendre", maxdegree=5)
    return mpmath.log(scale * integral)


def test_matches_mpmath():
    with mpmath.workdps(24):
        exact = [float(by_mpmath(*box)) for box in BOXES]
    assert_allclose(value(BOXES), exact, rtol=1e-14, atol=1e-11)


def random_intervals(rng, count):
    centre = rng.normal(size=count) * rng.choice([0.5, 2, 20], count)
    half = 10 ** rng.uniform(-6, 1, count)
    is_open = rng.random((2, count)) < 0.25
    return np.where(is_open[0], -inf, centre - half), np.where(is_open[1], inf, centre + half)


@pytest.mark.parametrize("correlation", [0.0, -0.4, 0.95, -0.9999])
def test_boxes_that_tile_a_strip_add_up_to_it(correlation):
    rng = np.random.default_rng(0)
    first, (lower, upper) = random_intervals(rng, 2000), random_intervals(rng, 2000)
    cuts = np.stack([np.full_like(lower, -inf), lower, upper, np.full_like(lower, inf)])
    parts = log_normal_rectangle(*first, cuts[:-1], cuts[1:], correlation)
    assert_allclose(np.logaddexp.reduce(parts), log_normal_interval(*first), 1e-14, 1e-11)


def test_derivatives_match_differences():
    boxes = BOXES.copy()
    boxes[-1, -1] = 0.99  # Room for a step.
    hessian = jax.jit(jax.vmap(jax.hessian(of_box)))(boxes)
    # Whole sides move together, so that the narrow boxes keep their width.
    for direction in np.array([[1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1]]):
        step = 2.0**-16
        ahead, behind = boxes + step * direction, boxes - step * direction
        slope = (value(ahead) - value(behind)) / (2 * step)
        assert_allclose(gradient(boxes) @ direction, slope, rtol=1e-6, atol=1e-6)
        curvature = (gradient(ahead) - gradient(behind)) / (2 * step)
        assert_allclose(hessian @ direction, curvature, rtol=1e-4, atol=2e-2)


def test_each_end_has_its_own_slope():
    box = np.array([-1, 0.5, 0.2, 1.4, -0.6])
    steps = 1e-5 * np.eye(5)
    slopes = (value(np.resize(box + steps, SHAPE)) - value(np.resize(box - steps, SHAPE)))[
        :5
    ] / 2e-5
    assert_allclose(gradient(np.resize(box, SHAPE))[0], slopes, rtol=1e-7)


def test_a_remote_box_follows_the_density_at_its_corner():
    x = np.geomspace(1e4, 1e100, len(BOXES))
    boxes = np.stack(np.broadcast_arrays(x, inf, -inf, -x, 0.5), axis=1)
    assert_allclose(value(boxes), -2 * x**2, rtol=1e-6)
    assert_allclose(gradient(boxes).T, [-2 * x, 0 * x, 0 * x, 2 * x, -4 * x**2], rtol=1e-3)


def test_many_boxes_by_series_equal_few_by_quadrature():
    rng, count = np.random.default_rng(1), 450 * len(BOXES)
    correlation = np.tanh(rng.normal(0, 1.5, count))
    boxes = np.stack([*random_intervals(rng, count), *random_intervals(rng, count), correlation], 1)
    assert 0.4 < np.mean(jax.jit(lambda box: log_strip(box)[0])(boxes.T.clip(-70, 70))) < 0.9
    found, slopes = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(of_box)))(boxes))
    exact, expected = (np.concatenate([*map(f, np.split(boxes, 450))]) for f in (value, gradient))
    assert_allclose(found, exact, rtol=1e-13, atol=1e-11)
    # Far out, rounding in the value limits the slopes that are found from it.
    error = abs(slopes - expected) / (1 + abs(expected).max(1, keepdims=True))
    assert error[exact > -1e4].max() < 1e-7
