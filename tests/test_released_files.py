"""Files that a released version wrote open whole, and mean what they meant then."""

import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch
from copulahmm_jax import chains, copulas, emissions, margins
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.provenance import ReadingRecord
from copulahmm_jax.parameters.part import Part
from copulahmm_jax.storage import names, record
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
    assert [name for name in names.PARTS if f'"part": "{name}"' not in texts] == []


def test_every_public_part_and_field_has_a_name_in_files():
    packages = (ch, chains, copulas, emissions, margins)
    exported = {getattr(package, name) for package in packages for name in package.__all__}
    parts = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, Part)}
    named = dict(names.PARTS.values())
    assert {kind for kind in parts if not kind.__name__.startswith("Abstract")} == set(named)
    for kind, attributes in (named | {Design: names.DESIGN}).items():
        fields = [field.name for field in dataclasses.fields(kind)]
        assert sorted(attributes.values()) == sorted(fields), kind


def test_every_attribute_of_a_fit_has_a_name_in_files():
    kept = {field.name for field in dataclasses.fields(ch.Fit)} - {"model", "data", "settings"}
    assert kept == {*names.FIT.values()}
    assert {*names.READING.values()} == {*ReadingRecord.__annotations__}


def test_a_fit_with_renamed_attributes_reads_and_writes_the_same_record(monkeypatch):
    for name in names.FIT:
        monkeypatch.setitem(names.FIT, name, f"new_{name}")
    monkeypatch.setitem(names.ROLES, "id", "subject")
    blank = dict.fromkeys(names.FIT.values())
    monkeypatch.setattr(record, "Fit", lambda **fields: SimpleNamespace(**blank | fields))
    fit = load("penalised_fit")
    written = json.loads((FOLDER / "penalised_fit.json").read_text("utf-8"))["fit"]
    assert (fit.new_n, fit.new_roles["subject"]) == (written["n"], written["roles"]["id"])
    assert record.write_record(fit) == written


def without_values(path):
    """The model's text, less the computed values, whose last digits depend on the machine."""
    model = path.read_text("utf-8").partition('\n "fit":')[0]
    return re.sub(r'"value": [^"]*|,\s*"probe": \[.*\]', "", model)


@pytest.mark.parametrize("name", sorted({*NAMES, "incomplete"} - {"float32"}))
def test_saving_again_writes_what_the_release_wrote(name, tmp_path):
    ch.save(load(name), tmp_path / "again.json")
    assert without_values(tmp_path / "again.json") == without_values(FOLDER / f"{name}.json")


class Gaussian(ch.AbstractMargin):
    """`Normal`, with another name, other attributes in another order, and a later field."""

    deviation: jax.Array = ch.parameter(ch.positive)
    centre: jax.Array = ch.parameter(ch.real)
    unit: str = eqx.field(static=True, default="mmHg", metadata={"optional": True})

    log_prob = log_tails = None


def test_a_renamed_class_reads_and_writes_the_same_file(tmp_path, monkeypatch):
    attributes = {"loc": "centre", "scale": "deviation", "unit": "unit"}
    monkeypatch.setitem(names.PARTS, "Normal", names.Entry(Gaussian, attributes))
    model = load("margins")
    margin = model.emission.margins["normal"]
    assert (type(margin), margin.unit) == (Gaussian, "mmHg")
    np.testing.assert_allclose([margin.centre, margin.deviation], [[0, 1 / 3], [2, 2]])
    ch.save(model, tmp_path / "again.json")
    assert without_values(tmp_path / "again.json") == without_values(FOLDER / "margins.json")
