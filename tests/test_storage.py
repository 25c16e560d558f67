import dataclasses
import functools
import json
import math
import operator
import os
import random
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch
from copulahmm_jax.parameters.constraints import positive
from copulahmm_jax.parameters.part import parameter
from copulahmm_jax.storage import files
from copulahmm_jax.storage.names import PARTS

FIXTURE = Path(__file__).parent / "fixtures" / "fit_format_1.json"


def stays(rate=None):
    return ch.Joint({"stay": ch.Exponential(rate)})


def every_feature():
    margins = {
        "z": ch.Normal(ch.fixed([0.0, 1 / 3], where=[True, False]), ch.shared(2.0)),
        "é $a$": ch.Rounded(ch.Gamma(2.0), step=0.5, how="up"),
        "b": ch.LogNormal(),
    }
    levels = {"1": stays(1.0), 7: stays(), False: stays([1e-30, 1e30]), 2.5: stays()}
    emission = ch.Product(
        ch.Joint(margins, ch.GaussianCopula(ch.fixed(np.eye(3)))),
        ch.Gated("ward", levels, [[0.5, 0, 0.25, 0.25], [0.1, 0.2, 0.3, 0.4]]),
        ch.Joint({"acute": ch.Bernoulli([0, 0.3])}),
    )
    endpoints = [ch.Endpoint("died", emission=stays(2.0)), ch.Endpoint("left", after_visit=True)]
    allowed = [[1, 1, 0, 1], [0, 1, 1, 1]]
    return ch.HMM(emission, 2, [1, 0], ch.Transitions(allowed=allowed), endpoints)


def with_missingness(**options):
    return ch.HMM(ch.Product(stays(), ch.Missingness(["stay"], **options)), 2)


def every_margin():
    margins = {
        "weibull": ch.Censored(ch.Weibull([1, 2], 30), right_flag="open", left_flag="below"),
        "t": ch.StudentT(ch.shared(4), 0),
        "share": ch.ZeroInflated(ch.Beta(2, 3), [0, 0.2]),
        "grade": ch.Categorical([[0.5, 0, 0.5], [0.2, 0.3, 0.5]], ["low", 2, 2.5]),
        "levels to find": ch.Categorical(),
        "count": ch.ZeroInflated(ch.Poisson(ch.linear("age"))),
        "spread": ch.NegativeBinomial(3),
        "score": ch.FromTFP("Binomial", total_count=10, probs=0.3),
        "odds": ch.FromTFP("Binomial", total_count=4, logits=None),
    }
    return ch.HMM(ch.Joint(margins), 2)


def every_copula():
    copulas = [
        (2, ch.StudentTCopula([0.3, -0.2], ch.shared(4))),
        (2, ch.FrankCopula([-2, 3])),
        (3, ch.FrankCopula(2)),
        (3, ch.GumbelCopula()),
        (2, ch.JoeCopula(1.5)),
        (3, ch.Rotated(ch.ClaytonCopula(2), [True, False, True])),
    ]
    blocks = [
        ch.Joint({f"x{i}{j}": ch.Normal() for j in range(size)}, copula)
        for i, (size, copula) in enumerate(copulas)
    ]
    return ch.HMM(ch.Product(*blocks), 2)


def angles_grades_and_mixtures():
    margins = {
        "angle": ch.VonMises([3.0, -1], ch.shared(2)),
        "grade": ch.Ordinal(ch.linear("age", [0, 2], ch.shared()), [-1, 1], ["low", "mid", "high"]),
        "grades to find": ch.Ordinal(),
        "level": ch.Rounded(ch.Mixture(ch.Normal([[0, 3], [1, 5]], ch.shared(1)), 2, [0.2, 0.8])),
    }
    mixed = ch.Mixture(ch.MultivariateNormal(["a", "b"], "EEA"), 3, ch.linear("age"))
    return ch.HMM(ch.Product(ch.Joint(margins), mixed), 2)


MODELS = {
    "angles, grades and mixtures": angles_grades_and_mixtures,
    "every margin": every_margin,
    "every copula": every_copula,
    "continuous time": lambda: ch.HMM(
        stays(), 2, None, ch.ContinuousTime([[0, 0.2, 0.1], [0, 0, 0.4]]), ["died"]
    ),
    "complete": ch.datasets.heart_failure_model,
    "blank": lambda: ch.HMM(stays(), 3),
    "classes": lambda: ch.LatentClasses(ch.HMM(stays(), 2), 2),
    "one state": lambda: ch.HMM(stays(2.0), 1),
    "no measurements": lambda: ch.HMM(None, 2, endpoints="died"),
    "dwell times": lambda: ch.HMM(stays(), 2, None, ch.SemiMarkov(ch.Poisson([1.0, 3]))),
    "changing rates": lambda: ch.HMM(
        stays(), 2, None, ch.ContinuousTime(None, None, "age", {"age": 0.5}, [2, 3.5], [2, 1])
    ),
    "every feature": every_feature,
    "shared moves": lambda: ch.HMM(stays(), 2, None, ch.shared([0.6, 0.3, 0.1]), "died"),
    "stationary": lambda: ch.HMM(stays(1.0), 2, "stationary", [[0.9, 0.1], [0.3, 0.7]]),
    "shared odds": lambda: ch.HMM(
        ch.Gated("ward", dict.fromkeys("abc", stays()), ch.linear("age", None, ch.shared())), 2
    ),
    "blank visits": lambda: with_missingness(time="visit"),
    "visits": lambda: with_missingness(time="visit", probs=[[0, 0.2, 0.3], [0.4, 0.5, 0.6]]),
    "trend": lambda: with_missingness(by="column", time="linear", probs=0.1, slope=0.2),
    "banded": lambda: ch.HMM(ch.MultivariateNormal(["c", "a", "b"], "EVI", 1, 0, np.eye(3)), 2),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert eqx.tree_equal(first, second, typematch=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_comes_back_bit_for_bit(name, path):
    model = MODELS[name]()
    ch.save(model, path)
    assert_identical(ch.load(str(path)), model)
    json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)


def test_the_round_trips_cover_every_public_part(path):
    texts = ""
    for build in MODELS.values():
        ch.save(build(), path)
        texts += path.read_text("utf-8")
    assert [name for name in PARTS if f'"part": "{name}"' not in texts] == []


def test_angles_grades_and_mixtures_open_as_they_were_first_written():
    loaded, built = (
        ch.load(FIXTURE.with_name("angles_grades_and_mixtures.json")),
        angles_grades_and_mixtures(),
    )
    assert eqx.tree_equal(loaded, built, rtol=1e-12, atol=1e-12)


def test_gate_levels_keep_their_order_and_type(path):
    ch.save(every_feature(), path)
    levels = list(ch.load(path).emission.emissions[1].branches)
    assert list(map(repr, levels)) == ["'1'", "7", "False", "2.5"]


def test_a_loaded_model_is_not_compiled_again(path):
    traces = []
    total = jax.jit(lambda model: traces.append(1) or model.transitions.matrix.sum())
    ch.save(ch.datasets.heart_failure_model(), path)
    total(ch.datasets.heart_failure_model()), total(ch.load(path))
    assert len(traces) == 1


def test_format_1_still_loads():
    fit = ch.load(FIXTURE)
    assert fit.data is None
    assert fit.model.state_names == ["0", "1", "died"]
    np.testing.assert_allclose(fit.model.emission.branches["icu"].margins["stay"].rate, [0.5, 0.1])
    assert fit.model.transitions.matrix[0, 2] == 0
    assert fit.n_parameters == 9
    assert fit.bic == pytest.approx(9 * math.log(100) + 500)
    assert fit.icl == pytest.approx(fit.bic + 20)
    assert fit.restarts["objective"].tolist() == [-250, -math.inf]


def test_a_real_fit_comes_back_without_its_data(path):
    truth = ch.HMM(stays([1.0, 0.05]), 2, [0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]])
    frame = ch.simulate(truth, [10] * 20).assign(id=lambda f: "patient-" + f["id"].astype(str))
    fit = ch.fit(truth, ch.Panel.from_frame(frame, id="id"), solver=ch.EM())
    ch.save(fit, path)
    loaded = ch.load(path)
    assert_identical(loaded.model, fit.model)
    assert (loaded.data, loaded.icl, loaded.summary()) == (None, fit.icl, fit.summary())
    pd.testing.assert_frame_equal(loaded.trace, fit.trace, check_exact=True)
    pd.testing.assert_frame_equal(loaded.restarts, fit.restarts, check_exact=True)
    assert "patient-" not in path.read_text()


class Scaled(ch.Exponential):
    unit: str = eqx.field(static=True, default="days")
    factor: object = parameter(positive)


def test_a_users_part_is_found_only_in_the_template(path):
    model = ch.HMM(ch.Joint({"stay": Scaled([1.0, 2.0], "weeks", 3.0)}))
    ch.save(model, path)
    with pytest.raises(ch.ModelError, match=r"user:Scaled.*`like`"):
        ch.load(path)
    assert_identical(ch.load(path, like=ch.HMM(ch.Joint({"other": Scaled()}), 5)), model)


def with_network(width=2, depth=1, activation=jax.nn.tanh, seed=0):
    module = eqx.nn.MLP(2, "scalar", width, depth, activation, key=jax.random.key(seed))
    return ch.HMM(stays(ch.network(module, ["age", "bmi"], 1.0)), 2)


def test_a_network_loads_only_into_a_module_that_computes_the_same(path):
    ch.save(with_network(), path)
    assert_identical(ch.load(path, like=with_network(seed=1)), with_network())
    # The second has as many weights as the saved one, in other layers.
    for other in (with_network(activation=jax.nn.relu), with_network(width=1, depth=3)):
        with pytest.raises(ch.ModelError, match="same layers and activation"):
            ch.load(path, like=other)


def test_a_float32_model_is_saved_as_one_under_float64(path):
    with jax.enable_x64(False):
        model = ch.HMM(stays([0.1, 0.7]), 2, [0.3, 0.7], [[0.8, 0.2], [0.3, 0.7]])
    ch.save(model, path)
    assert json.loads(path.read_text())["precision"] == "float32"
    np.testing.assert_allclose(ch.load(path).emission.margins["stay"].rate, [0.1, 0.7], 1e-6)


GATE = ("model", "fields", "emission", "fields")
MARGIN = (*GATE, "branches", "items", 1, 1, "fields", "margins", "items", 0, 1)
RATE = (*MARGIN, "fields", "rate")
MATRIX = ("model", "fields", "transitions", "fields", "matrix")


def blank(shape, **fields):
    return {"value": None, "shape": shape, "free": None, "held": None, "ties": []} | fields


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("type",), "other", "not a model file"),
        (("format",), 2, "format 2.*Upgrade"),
        (("format",), "1", "format number"),
        (("precision",), [], "precision"),
        (("extra",), 1, "unknown field 'extra'"),
        (("model",), 3, "not an HMM"),
        (("model", "fields", "n_states"), 3, "2 states, but n_states is 3"),
        (("model", "fields", "n_states"), 2.0, "whole number"),
        (("model", "fields", "endpoints"), [], "not a valid HMM"),
        (("model", "fields", "endpoints"), ["died"], "endpoints has a type"),
        (("model", "fields", "endpoints"), [0] * 3000, "too large"),
        (("model", "fields", "initial"), None, "initial has a type"),
        (("model", "fields", "emission"), "text", "must be an emission"),
        ((*GATE, "column"), "stay", "more than once"),
        ((*GATE, "branches", "items", 1, 0), "ward", "same key twice"),
        ((*GATE, "branches", "items", 1, 0), {"items": []}, "damaged"),
        ((*GATE, "probs"), blank([2, 3]), "probs has a type, shape"),
        ((*MARGIN, "part"), "os.system", "unknown part"),
        ((*MARGIN, "part"), "AbstractMargin", "unknown part"),
        ((*MARGIN, "part"), "Gamma", "lacks the field 'concentration'"),
        ((*RATE, "value", 0), 0.5001, "rate.value disagrees.*edited"),
        ((*RATE, "free"), [0.0], r"free has shape \(1,\)"),
        ((*RATE, "free", 0), "1", "only numbers"),
        ((*RATE, "free", 0), None, "only numbers"),
        ((*RATE, "free", 0), math.nan, "NaN.*not a finite"),
        ((*RATE, "free", 0), 10**400, "not a finite"),
        (("fit", "n"), 10**400, "not a finite"),
        ((*RATE, "held"), [-1, None], "out of range"),
        ((*RATE, "ties"), [4], "ties must list axes"),
        ((*RATE, "shape"), [10**6, 10**6], "too large"),
        ((*RATE, "shape"), [-2], "positive length"),
        (RATE, blank([2, 2]), "not a valid HMM"),
        (RATE, blank([2]), "without a value"),
        ((*MATRIX, "held", 0), [0.9, 0.9, 0], "out of range"),
        (MATRIX, blank([3, 3]), "transitions has a type"),
        (("fit", "n"), 0, "positive"),
        (("fit", "visits"), [1.0], "3 entries"),
        (("fit", "warnings"), "text", "list of texts"),
        (("fit", "trace_columns", "passes"), [], "one length"),
        (("fit", "restart_columns"), {}, "'status'"),
    ],
)
def test_an_edited_file_is_refused(place, value, message, path):
    document = json.loads(FIXTURE.read_text())
    functools.reduce(operator.getitem, place[:-1], document)[place[-1]] = value
    path.write_text(json.dumps(document))
    with pytest.raises(ch.ModelError, match=f"(?s)Cannot load .*model.json.*{message}"):
        ch.load(path)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("banded", "EVI", "VVA", "d_factor has .* ties"),
        ("banded", '"bands": 1', '"bands": 0', "t_factor has .* held"),
        ("banded", '"c",', "", "not a valid MultivariateNormal"),
        ("every margin", "(Binomial)", "(Dirichlet)", "family of scalars"),
        ("every margin", "(Binomial)", "(kl_divergence)", "takes a class"),
        ("every margin", '"below"', '"open"', "not a valid Censored"),
        ("visits", '"visit"', '"constant"', "not a valid Missingness"),
    ],
)
def test_settings_must_match_the_parameters(name, old, new, message, path):
    ch.save(MODELS[name](), path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ch.ModelError, match=message):
        ch.load(path)


@pytest.mark.parametrize(
    "content",
    [b"", b"\x80\x04K\x01.", b"[]", b"[" * 10**5, b'{"a": 1, "a": 2}', b"1e999", b"9" * 5000],
    ids=["empty", "pickle", "list", "deep", "repeated", "infinite", "long"],
)
def test_a_foreign_file_is_refused(content, path):
    path.write_bytes(content)
    with pytest.raises(ch.ModelError, match="Cannot load"):
        ch.load(path)


def places_in(node, place=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield (*place, key)
        yield from places_in(node[key], (*place, key))


def test_a_file_with_any_one_value_replaced_is_refused_or_works(path):
    rng, n_refused = random.Random(0), 0
    for place in places_in(json.loads(FIXTURE.read_text())):
        document = json.loads(FIXTURE.read_text())
        junk = rng.choice([None, True, -1, 10**9, 10**400, 0.5, "", "Normal", [], [[0]], {}])
        functools.reduce(operator.getitem, place[:-1], document)[place[-1]] = junk
        path.write_text(json.dumps(document))
        try:
            loaded = ch.load(path)
        except ch.ModelError as error:
            n_refused += "Cannot load" in str(error)
        else:
            assert loaded.summary()
    assert n_refused > 100


def test_a_truncated_or_huge_file_is_refused(path, monkeypatch):
    path.write_bytes(FIXTURE.read_bytes()[:-40])
    with pytest.raises(ch.ModelError, match="cut short"):
        ch.load(path)
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(ch.ModelError, match="too large"):
        ch.load(FIXTURE)


def test_what_cannot_be_saved_is_refused_and_leaves_no_file(path):
    fit = ch.load(FIXTURE)
    for thing, message in [
        (stays(), "Fit or an HMM"),
        (jax.tree.map(lambda leaf: np.asarray(leaf) * np.nan, fit.model), "not finite"),
        (jax.tree.map(lambda leaf: np.stack([leaf, leaf]), fit.model), "batch"),
        (ch.HMM(ch.Gated("day", {pd.Timestamp(0): stays()}), 2), "Timestamp"),
        (dataclasses.replace(fit, log_likelihood=math.nan), "log_likelihood"),
    ]:
        with pytest.raises(ch.ModelError, match=message):
            ch.save(thing, path)
    with pytest.raises(ch.ModelError, match="folder"):
        ch.save(fit, path.parent)
    assert list(path.parent.iterdir()) == []


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.json"):
        ch.save(MODELS["blank"](), path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]
