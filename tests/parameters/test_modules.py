"""Equinox modules as fields of a user's part, and inside `network`."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy.stats import norm

import copulahmm_jax as ch
from copulahmm_jax.parameters.modules import module
from copulahmm_jax.parameters.part import expand, map_states, parameters_of
from copulahmm_jax.parameters.replacing import replace

CHAIN = {"initial": [0.6, 0.4], "transitions": [[0.8, 0.2], [0.3, 0.7]]}
Y = np.array([0.3, -1.0, 2.0])


def mlp(seed=0, width=3, activation=jnp.tanh, outputs="scalar", depth=1):
    return eqx.nn.MLP(1, outputs, width, depth, activation, key=jax.random.key(seed))


class Warped(ch.AbstractEmission):
    columns = ("y",)
    loc: jax.Array = ch.parameter(ch.real)

    def log_prob(self, y):
        return stats.norm.logpdf(self.net(y), self.loc)


class Declared(Warped):
    net: eqx.nn.MLP = module()


class WithDefault(Warped):
    net: eqx.nn.MLP = module(mlp())


class Assigned(Warped):
    net: eqx.nn.MLP = eqx.field(kw_only=True)

    def __init__(self, loc, net):
        self.loc, self.net = loc, module(net)


def build(net=None):
    return ch.HMM(Declared([0.0, 1.0], mlp() if net is None else net), **CHAIN)


def log_likelihood(model):
    return ch.log_likelihood(model, ch.Panel.from_arrays([Y[:, None]], columns=["y"]))


def by_hand(net):
    densities = norm.pdf(np.asarray(jax.vmap(net)(Y[:, None]))[:, None], [0, 1])
    forward = CHAIN["initial"] * densities[0]
    for row in densities[1:]:
        forward = forward @ CHAIN["transitions"] * row
    return np.log(forward.sum())


@pytest.mark.parametrize(
    "emission",
    [
        lambda: Declared([0.0, 1.0], mlp()),
        lambda: Declared([0.0, 1.0], module(mlp())),
        lambda: WithDefault([0.0, 1.0]),
        lambda: Assigned([0.0, 1.0], mlp()),
    ],
)
def test_every_spelling_reads_back_as_the_module_and_counts_its_weights(emission):
    model = ch.HMM(emission(), **CHAIN)
    # The default was drawn at import, under other compiler settings, which round differently.
    assert eqx.tree_equal(model.emission.net, mlp(), rtol=1e-14)
    assert model.n_parameters == 5 + 10 == sum(leaf.size for leaf in jax.tree.leaves(model))
    assert [p.holds_weights for p in parameters_of(model.emission)] == [False, True]
    assert "net=module(10 weights)" in repr(model)


def test_the_likelihood_and_its_gradient_are_those_of_the_module():
    def with_bias(bias):
        return replace(build(), lambda m: m.emission.net.layers[0].bias, bias)

    bias, step = np.array([0.1, 0.2, 0.3]), np.array([1e-6, 0, 0])
    value, gradient = jax.value_and_grad(lambda b: log_likelihood(with_bias(b)))(bias)
    above, below = (eqx.tree_at(lambda n: n.layers[0].bias, mlp(), bias + s) for s in (step, -step))
    assert value == pytest.approx((by_hand(above) + by_hand(below)) / 2, rel=1e-10)
    assert gradient[0] == pytest.approx((by_hand(above) - by_hand(below)) / 2e-6, rel=1e-5)


def test_states_can_be_mapped_over_with_one_copy_of_the_weights():
    def log_prob(emission, y):
        return emission.log_prob(y)

    expanded, states = expand(build().emission), np.array([1, 0, 1])
    wanted = norm.logpdf(jax.vmap(mlp())(Y[:, None]), states)
    np.testing.assert_allclose(map_states(log_prob, expanded, Y[:, None], states=states), wanted)
    np.testing.assert_allclose(map_states(log_prob, expanded, Y[1::-1, None]), wanted[1::-1])


def test_a_module_survives_reordering_pickling_and_replacing():
    model = build()
    reordered = ch.reorder_states(model, [1, 0])
    assert reordered.emission.loc.tolist() == [1, 0]
    assert eqx.tree_equal(reordered.emission.net, mlp())
    assert pickle.loads(pickle.dumps(model)).emission.net(Y[:1]) == mlp()(Y[:1])
    assert eqx.tree_equal(replace(model, lambda m: m.emission.net, mlp(1)), build(mlp(1)))
    wider = mlp(width=4)
    assert eqx.tree_equal(replace(model, lambda m: m.emission.net, module(wider)), build(wider))
    with pytest.raises(ch.ModelError, match="must keep its layers"):
        replace(model, lambda m: m.emission.net, wider)


def test_a_file_loads_only_into_a_module_of_the_same_form(tmp_path):
    path, order = tmp_path / "model.json", np.array([2, 0, 1])
    ch.save(build((mlp(), order)), path)
    loaded = ch.load(path, like=build((mlp(1), order)))
    assert eqx.tree_equal(loaded, build((mlp(), order)))
    assert loaded.emission.net[1].tolist() == [2, 0, 1]
    for other in [
        (mlp(activation=jax.nn.relu), order),
        (mlp(width=4), order),
        (mlp(), order[::-1]),
    ]:
        with pytest.raises(ch.ModelError, match="that in `like` differs"):
            ch.load(path, like=build(other))


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (None, "Declared's net must be an equinox module"),
        (jnp.tanh, "with floating arrays"),
        (np.array([np.nan]), "finite weights"),
        ((np.ones(2), np.ones(2, complex)), "Beside real weights"),
    ],
)
def test_what_is_no_module_is_refused(net, message):
    with pytest.raises(ch.ModelError, match=message):
        Declared([0.0, 1.0], net)


def with_network(net):
    return ch.HMM(ch.Joint({"y": ch.Normal(ch.network(net, ["age"], [0, 1]), 1.0)}), **CHAIN)


def test_the_outputs_of_a_network_move_with_the_states():
    def loc(model):
        return model.emission.margins["y"].loc

    model = ch.reorder_states(with_network(mlp(outputs=2)), [1, 0])
    model = replace(model, lambda m: loc(m).baseline, ch.fixed([5.0, 7.0]))
    model = replace(model, lambda m: loc(m).module, mlp(1, outputs=2))
    wanted = mlp(1, outputs=2)(jnp.array([0.5]))[::-1] + np.array([5, 7])
    np.testing.assert_allclose(loc(model.at(age=0.5)), wanted)


@pytest.mark.parametrize("make", [build, with_network])
def test_the_static_part_of_a_model_does_not_grow_with_its_weights(make):
    model = ch.reorder_states(make(mlp(width=300, depth=2)), [1, 0])
    assert model.n_parameters > 90_000
    (weights,) = (p for p in parameters_of(model) if p.holds_weights)
    assert not weights.layout.fixed_bytes
    assert not {"groups", "slots", "sources", "active"} & vars(weights.layout).keys()
