"""pickle and deepcopy give whole objects."""

import copy
import pickle
import subprocess
import sys

import cloudpickle
import equinox as eqx
import jax
import numpy as np
import pytest

import copulahmm_jax as ch
from tests.test_released_files import NAMES, expected, load, model_of, panel

COPIERS = {"pickle": lambda thing: pickle.loads(pickle.dumps(thing)), "deepcopy": copy.deepcopy}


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
