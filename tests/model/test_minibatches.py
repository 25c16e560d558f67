"""Prepared data under JAX's transforms: minibatches, ids, and derivatives in the data."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import copulahmm_jax as ch

MODEL = ch.HMM(ch.Joint({"y": ch.Normal([0, 2], 1)}), 2, [0.6, 0.4], [[0.7, 0.3], [0.2, 0.8]])


def panel(seed=0, **roles):
    table = ch.simulate(MODEL, [3, 5, 2, 4, 4, 3, 5], seed=seed)
    table = table.assign(id=10 * table.id + seed, w=1 + table.id / 2, first=table.time == 0)
    return ch.Panel.from_frame(table, id="id", time="time", **roles)


@pytest.mark.parametrize("roles", [{}, {"weight": "w", "given": "first"}], ids=["plain", "roles"])
def test_one_trace_gives_each_minibatch_its_own_subjects(roles):
    data, traces = ch.prepare(MODEL, panel(**roles)), []
    by_subject = ch.log_likelihood(MODEL, data, per="subject")

    @jax.jit
    def score(batch):
        traces.append(1)
        return batch.index, ch.log_likelihood(MODEL, batch, per="subject")

    batches = ch.batches(MODEL, data, 4, jax.random.key(0))
    for batch in batches:
        index, terms = score(batch)
        assert_array_equal(data.ids[index[index >= 0]], batch.ids)
        assert_allclose(terms, np.where(index >= 0, by_subject[index], 0), rtol=1e-12)
        assert_allclose(terms.sum(), ch.log_likelihood(MODEL, batch), rtol=1e-12)
    assert len(traces) == 1
    assert sorted(np.concatenate([batch.index for batch in batches])) == [-1, *range(7)]


def test_ids_do_not_pass_through_jit():
    data = ch.prepare(MODEL, panel())
    with pytest.raises(ch.DataError, match="`index`"):
        jax.jit(lambda batch: len(batch.ids))(data)
    returned = jax.jit(lambda data: data)(data)
    with pytest.raises(ch.DataError, match="leaves their table and ids"):
        ch.forecast(MODEL, returned, steps=[1])
    assert_allclose(ch.smoothed(MODEL, returned), ch.smoothed(MODEL, data))


def test_a_compiled_function_does_not_keep_a_table_alive():
    data, score = ch.prepare(MODEL, panel(1)), jax.jit(ch.log_likelihood)
    score(MODEL, data), ch.em_step(MODEL, data)
    table = weakref.ref(data.source.panel)
    del data
    gc.collect()
    assert table() is None


@pytest.mark.parametrize("per", [None, "subject"])
def test_the_derivative_in_prepared_data_is_the_true_one(per):
    data = ch.prepare(MODEL, panel())

    def values(data):
        return data.objective.groups[0].blocks.encoded.cells[0].values

    def shifted(shift):
        moved = eqx.tree_at(values, data, values(data) + shift)
        return jnp.sum(ch.log_likelihood(MODEL, moved, per=per))

    assert_allclose(jax.grad(shifted)(0.0), (shifted(1e-5) - shifted(-1e-5)) / 2e-5, rtol=1e-6)


def test_levels_that_the_data_decide_pass_through_jit():
    blank = ch.HMM(ch.Joint({"grade": ch.Categorical()}), 2)
    data = ch.prepare(blank, ch.Panel.from_frame({"grade": [*"abcabbca"]}))
    start = jax.jit(ch.initialize)(blank, data, jax.random.key(0))
    assert start.emission.margins["grade"].levels == ("a", "b", "c")
    assert np.isfinite(ch.log_likelihood(start, data))
