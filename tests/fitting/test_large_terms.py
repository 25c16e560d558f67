"""Flows and networks: redundant weights, and too many of them for an information matrix."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy import stats

import copulahmm_jax as ch
from copulahmm_jax.fitting.solvers.lbfgs import affordable

CHAIN = {"initial": [0.5, 0.5], "transitions": [[0.8, 0.2], [0.2, 0.8]]}


class Coupling(ch.AbstractEmission):
    """y is normal, with a mean and a log scale that are functions of x."""

    columns = ("x", "y")
    loc: jax.Array = ch.parameter(ch.real)

    def log_prob(self, y):
        mean, log_scale = self.conditional(y[:1])
        x_density = stats.norm.logpdf(y[0], self.loc, 1.5)
        return x_density + stats.norm.logpdf(y[1], mean, jnp.exp(log_scale))


class ByFields(Coupling):
    weights: jax.Array = ch.parameter(ch.real_vector)

    def conditional(self, x):
        layers = self.weights.reshape(4, -1)
        return layers[2:] @ jnp.tanh(layers[0] * x + layers[1])


class ByModule(Coupling):
    conditional: eqx.nn.MLP = ch.module()


def mlp(width, n_outputs=2):
    return eqx.nn.MLP(1, n_outputs, width, 2, jnp.tanh, key=jax.random.key(0))


def by_fields(width):
    weights = np.random.default_rng(0).normal(0, 0.1, (2, 4 * width))
    return ch.HMM(ByFields([-0.5, 0.5], weights), **CHAIN)


def by_module(width):
    return ch.HMM(ByModule([-0.5, 0.5], mlp(width)), **CHAIN)


def in_margin(width):
    return ch.HMM(ch.Joint({"y": ch.Normal(ch.network(mlp(width), "x", [-1, 1]), 2)}), **CHAIN)


def in_chain(width):
    moves = ch.Transitions(ch.network(mlp(width), "x", CHAIN["transitions"]))
    return ch.HMM(ch.Joint({"y": ch.Normal([-1, 1], 2)}), initial=[0.5, 0.5], transitions=moves)


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    states = (rng.integers(2, size=(20, 1)) + (rng.random((20, 20)) < 0.1).cumsum(1)) % 2
    x = rng.normal(0, 1.5, states.shape)
    y = (0.5 - states) * x**2 + rng.normal(states, 0.4)
    return ch.Panel.from_arrays(list(np.stack([x + 2 * states, y], -1)), columns=["x", "y"])


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 40])
def test_the_default_fits_a_flow_as_well_as_direct_ascent(width, panel):
    default, direct = (
        ch.fit(by_fields(width), panel, solver=solver, max_iter=300)
        for solver in (None, ch.Direct())
    )
    start = float(ch.log_likelihood(by_fields(width), panel))
    assert direct.log_likelihood > start + 500
    assert default.log_likelihood - start > 0.9 * (direct.log_likelihood - start)


@pytest.mark.slow
def test_a_module_is_fitted_by_direct_ascent_by_default(panel):
    fit = ch.fit(by_module(4), panel, max_iter=30)
    assert fit.solver == "Direct" and fit.log_likelihood > ch.log_likelihood(by_module(4), panel)


@pytest.mark.slow
@pytest.mark.parametrize("make", [by_module, in_margin, in_chain])
def test_statistics_are_linear_in_the_weights_and_give_the_gradient(make, panel):
    model = ch.initialize(make(40), panel, jax.random.key(0))
    data = ch.prepare(model, panel)
    statistics, level = ch.e_step(model, data)
    assert ravel_pytree(statistics)[0].size < 3 * model.n_parameters

    flat, unravel = ravel_pytree(model)
    step = 1e-6 * np.random.default_rng(0).normal(size=flat.size)
    above, below = (data.objective.value(unravel(flat + s)) for s in (step, -step))
    gradient = ravel_pytree(data.objective.value_and_grad(model)[1])[0]
    assert gradient @ step == pytest.approx(float(above - below) / 2, rel=1e-5)
    assert ch.log_likelihood(ch.m_step(model, statistics, data), data) > level + 1


def test_the_memory_of_lbfgs_is_limited_by_the_size_of_the_model():
    assert [affordable(48, size) for size in (100, 10**6, 10**8)] == [48, 10, 5]


class Cusp(ch.AbstractEmission):
    """The density is all but vertical in `width` on the row at 0."""

    columns = ("y",)
    width: jax.Array = ch.parameter(ch.real)

    def log_prob(self, y):
        return stats.norm.logpdf(y[0]) - 1 + jnp.tanh(1e30 * (self.width - 1)) * (y[0] == 0)


class Satisfied(ch.AbstractSolver):
    is_monotone = True

    def step(self, model, state, data):
        return model, state, ch.StepInfo(ch.log_likelihood(model, data), remaining=0.0)


def test_a_point_with_a_vast_gradient_is_not_called_converged():
    data = ch.Panel.from_frame({"y": np.linspace(-2, 2, 41).round(9)})
    fits = [ch.fit(ch.HMM(Cusp(w), 1, [1], [[1]]), data, solver=Satisfied()) for w in (1.0, 2.0)]
    assert [fit.converged for fit in fits] == [False, True]
