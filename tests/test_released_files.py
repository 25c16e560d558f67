"""Files that a released version wrote open whole, and mean what they meant then."""

import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch
from copulahmm_jax.storage.parts import public_parts
from tests.fixtures.format_1 import write

FIXTURES = Path(__file__).parent / "fixtures"
FOLDER = FIXTURES / "format_1"
NAMES = sorted(path.stem for path in FOLDER.glob("*.csv"))
TEMPLATES = {"own_parts": write.with_own_parts, "networks": write.with_networks}


def load(name):
    return ch.load(FOLDER / f"{name}.json", like=TEMPLATES[name]() if name in TEMPLATES else None)


def model_of(loaded):
    return loaded.model if isinstance(loaded, ch.Fit) else loaded


def expected(name):
    return json.loads((FOLDER / f"{name}.expected.json").read_text("utf-8"))


def panel(name):
    return ch.Panel.from_frame(pd.read_csv(FOLDER / f"{name}.csv"), **expected(name)["roles"])


@pytest.mark.parametrize("name", NAMES)
def test_the_log_likelihood_is_that_of_the_release(name):
    found = ch.log_likelihood(model_of(load(name)), panel(name))
    assert float(found) == pytest.approx(expected(name)["log_likelihood"], rel=0, abs=1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_settings_read_back_under_their_public_names(name):
    loaded, values = load(name), expected(name)
    del values["log_likelihood"], values["roles"]
    for expression, value in values.items():
        found = eval(expression, {"model": model_of(loaded), "fit": loaded})
        if np.size(value) and np.asarray(value).dtype == float:
            np.testing.assert_allclose(found, value, 1e-12, 1e-14, err_msg=expression, strict=True)
        else:
            # As JSON, a tuple equals a list, but 0, 0.0 and False all differ.
            assert json.dumps(found, default=lambda a: a.tolist()) == json.dumps(value), expression


def test_a_fit_knows_its_roles_and_its_data():
    fit = load("penalised_fit")
    assert fit.roles == expected("penalised_fit")["roles"]
    assert fit.with_data(panel("penalised_fit")).data is not None


def test_an_incomplete_model_is_the_one_that_its_constructors_build():
    loaded, built = load("incomplete"), write.without_values()
    assert not loaded.is_complete
    assert jax.tree.structure(loaded) == jax.tree.structure(built)
    assert eqx.tree_equal(loaded, built, rtol=1e-12, atol=1e-12)


def test_every_part_that_can_be_saved_has_a_fixture():
    texts = "".join(path.read_text("utf-8") for path in FIXTURES.rglob("*.json"))
    assert [name for name in public_parts() if f'"part": "{name}"' not in texts] == []
