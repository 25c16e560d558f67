"""Data that need several blocks and threads."""

import queue
import threading
from concurrent.futures import CancelledError

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import copulahmm_jax as ch
from copulahmm_jax.engine import executor, threads
from tests import oracle


@pytest.fixture(scope="module")
def large():
    branches = {b: ch.Joint({"y": ch.Normal([b, 3], [1, 2])}) for b in (0, 1)}
    model = ch.HMM(
        ch.Gated("icu", branches, [[0.8, 0.2], [0.4, 0.6]]),
        initial=[0.6, 0.4],
        transitions=[[0.7, 0.29, 0.01], [0.2, 0.77, 0.03]],
        endpoints=["died"],
    )
    rng = np.random.default_rng(0)
    table = ch.simulate(model, rng.integers(1, 25, 2600))
    table.loc[rng.random(len(table)) < 0.1, "y"] = np.nan
    table.loc[rng.random(len(table)) < 0.001, "icu"] = np.nan
    table = table.assign(w=1 + table.id % 3).sample(frac=1, random_state=0).reset_index(drop=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "WORK_FOR_A_THREAD", 40_000)
        patch.setattr(executor, "n_workers", lambda: 2)
        data = ch.prepare(model, oracle.panel(table))
    assert (
        sum(len(group.blocks.weight) for group in data.objective.groups)
        > 2
        == data.executor.threads
    )
    return model, table, data


def test_many_blocks_equal_a_plain_forward_pass(large):
    model, table, data = large
    y, icu = table.y.to_numpy()[:, None], table.icu.to_numpy()[:, None]
    density = sum(
        (icu != 1 - b) * np.array(p) * np.where(np.isnan(y), 1, stats.norm.pdf(y, [b, 3], [1, 2]))
        for b, p in enumerate([[0.8, 0.4], [0.2, 0.6]])
    )
    died = table.died.to_numpy()[:, None]
    density = np.hstack([density * (1 - died), died])
    predicted, matrix = np.tile([0.6, 0.4, 0], (2600, 1)), np.asarray(model.transitions.matrix)
    terms, filtered = np.zeros(len(table)), np.zeros((len(table), 3))
    for _, rows in table.groupby("time"):
        joint = predicted[rows.id] * density[rows.index]
        terms[rows.index] = rows.w * np.log(joint.sum(1))
        filtered[rows.index] = special.softmax(oracle.log(joint), 1)
        predicted[rows.id] = filtered[rows.index] @ matrix
    assert_allclose(ch.log_likelihood(model, data), terms.sum(), rtol=1e-12)
    assert_allclose(ch.log_likelihood(model, data, per="row"), terms, atol=1e-10)
    assert_allclose(ch.filtered(model, data), filtered, atol=1e-10)


def test_threads_equal_jit_and_the_sum_over_subsets(large):
    model, table, data = large
    whole, panel = ch.e_step(model, data)[0], oracle.panel(table)
    halves = [ch.e_step(model, panel.subset(panel.ids[k::2]))[0] for k in range(2)]
    for other in (jax.jit(ch.e_step)(model, data)[0], jax.tree.map(np.add, *halves)):
        for got, expected in zip(jax.tree.leaves(other), jax.tree.leaves(whole), strict=True):
            assert_allclose(got, expected, rtol=1e-10)


def test_paths_come_back_to_their_own_rows(large):
    model, table, data = large
    few = table[table.id % 200 == 7]
    path = np.asarray(ch.viterbi(model, data))
    assert_array_equal(path[few.index], ch.viterbi(model, oracle.panel(few)))
    assert_array_equal(path == 2, table.died == 1)


@pytest.mark.parametrize("call", [ch.log_likelihood, ch.em_step])
def test_an_error_on_one_thread_stops_the_small_jobs_of_the_others(call, monkeypatch):
    monkeypatch.setattr(threads, "n_workers", lambda: 2)
    model, outcomes = oracle.model_m(), queue.Queue()
    data, has_begun = ch.prepare(model, oracle.sequences([0, 1, 3])), threading.Event()

    def job(_):
        if threading.current_thread() is threading.main_thread():
            has_begun.wait(60)
            raise KeyboardInterrupt
        has_begun.set()
        try:
            for _ in range(100_000):
                call(model, data)
            outcomes.put("ran to the end")
        except CancelledError:
            outcomes.put("stopped")

    with pytest.raises(KeyboardInterrupt):
        threads.in_parallel(job, [0, 1])
    assert outcomes.get(timeout=120) == "stopped"
