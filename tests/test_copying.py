"""pickle, deepcopy and joblib give whole objects."""

import copy
import io
import pickle
import subprocess
import sys

import cloudpickle
import equinox as eqx
import jax
import joblib
import numpy as np
import optax
import pandas as pd
import pytest

import copulahmm_jax as ch
from tests.test_released_files import NAMES, expected, load, model_of, panel

TRUTH = ch.HMM(ch.Joint({"y": ch.Normal([0, 3], 1)}), 2, [0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]])


def through_joblib(thing):
    joblib.dump(thing, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


COPIERS = {
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "deepcopy": copy.deepcopy,
    "joblib": through_joblib,
}


@pytest.fixture(params=COPIERS)
def copied(request):
    return COPIERS[request.param]


@pytest.mark.parametrize("name", sorted({*NAMES, "incomplete"} - {"networks"}))
def test_a_copy_of_a_model_is_identical(name, copied):
    model = model_of(load(name))
    assert eqx.tree_equal(copied(model), model, typematch=True)


def test_a_copy_of_a_network_keeps_its_activation(copied):
    found = ch.log_likelihood(copied(load("networks")), panel("networks"))
    np.testing.assert_allclose(found, expected("networks")["log_likelihood"], rtol=1e-12)


def test_a_class_that_arrives_without_its_fields_is_refused():
    class Local(ch.Exponential):
        factor: jax.Array = ch.parameter(ch.positive)

    receiver = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    sent = cloudpickle.dumps(Local(1.0, 2.0))
    ended = subprocess.run([sys.executable, "-c", receiver], input=sent, capture_output=True)
    assert b"Local lost its fields" in ended.stderr


@pytest.fixture(scope="module")
def data():
    return ch.Panel.from_frame(ch.simulate(TRUTH, [10] * 20), id="id", time="time")


@pytest.fixture(scope="module")
def fit(data):
    return ch.fit(TRUTH, data)


def assert_same_fit(found, fit):
    assert (found.model, found.icl, found.summary()) == (fit.model, fit.icl, fit.summary())
    pd.testing.assert_frame_equal(found.parameters(), fit.parameters())


def test_a_copy_of_a_fit_is_whole_before_and_after_its_first_use(data, copied, tmp_path):
    fit = ch.fit(TRUTH, data)
    for _ in range(2):
        found = copied(fit)
        assert_same_fit(found, fit)
        ch.save(found, tmp_path / "fit.json")
        assert copied(ch.load(tmp_path / "fit.json")).icl == fit.icl


def test_a_copy_of_a_selection_or_a_bootstrap_is_whole(data, fit, copied):
    assert_same_fit(copied(ch.select({"two": TRUTH}, data)).best, fit)
    replicates = ch.bootstrap(fit, 20)
    pd.testing.assert_frame_equal(copied(replicates).parameters(), replicates.parameters())


def test_a_copy_of_a_panel_is_whole_and_read_only(data, copied):
    found = copied(data)
    pd.testing.assert_frame_equal(found.to_frame(), data.to_frame())
    assert found.roles == data.roles
    assert not (found.time.flags.writeable or found.lengths.flags.writeable)


@pytest.mark.parametrize("options", [{}, {"devices": 2}, {"devices": 2, "memory": 1}])
def test_a_copy_of_prepared_data_scores_alike(data, options, copied):
    found = ch.log_likelihood(TRUTH, copied(ch.prepare(TRUTH, data, **options)))
    np.testing.assert_allclose(found, ch.log_likelihood(TRUTH, data), rtol=1e-13)


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_of_prepared_data_suits_every_kind_of_part(name):
    model = model_of(load(name))
    found = COPIERS["pickle"](ch.prepare(model, panel(name)))
    for group in found.objective.groups:
        group.check_suits(model)
    assert found.ids.tolist() == panel(name).ids.tolist()


def test_a_copy_of_a_solver_keeps_its_optimizer(copied):
    optimizer = copied(ch.Direct(optax.sgd(0.25))).optimizer
    assert optimizer.update(2.0, optimizer.init(0.0))[0] == -0.5


@pytest.mark.slow
def test_fits_come_back_from_other_processes(data, fit):
    jobs = [joblib.delayed(ch.fit)(TRUTH, data), joblib.delayed(ch.Fit.parameters)(fit)]
    found, table = joblib.Parallel(2)(jobs)
    assert found.icl == pytest.approx(fit.icl)
    pd.testing.assert_frame_equal(found.parameters(), table, rtol=1e-6)
