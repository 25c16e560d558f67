"""Errors name the place and the way out, and importing the package changes only what it says."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch
from tests import oracle

NAN = np.nan


def admissions(**last_of_bob):
    """Bob's last visit is row 1 of the table, although it sorts last."""
    rows = [
        {"id": "ann", "time": 5, "icu": 1, "gap": 2.0, "stay": 3.0, "died": 0},
        {"id": "bob", "time": 9, "icu": 0, "gap": 4.0, "stay": 1.0, "died": 0} | last_of_bob,
        {"id": "bob", "time": 2, "icu": 0, "gap": NAN, "stay": 2.0, "died": 0},
        {"id": "ann", "time": 0, "icu": 1, "gap": NAN, "stay": 1.5, "died": 0},
        {"id": "bob", "time": 4, "icu": 1, "gap": 1.0, "stay": 0.5, "died": 0},
    ]
    return pd.DataFrame(rows)


def hospital(days=None, endpoint="died"):
    days = days or ch.Exponential()
    block = ch.Joint({"gap": days, "stay": days}, ch.GaussianCopula())
    return ch.HMM(ch.Gated("icu", {0: block, 1: block}), 2, endpoints=[endpoint])


def check_message(error, *fragments):
    assert all(fragment in str(error.value) for fragment in fragments), str(error.value)


@pytest.mark.parametrize(
    ("cells", "column", "way_out"),
    [
        ({"stay": -1.0}, "stay", "leave it blank"),
        ({"gap": 0.0}, "gap", "Rounded(Exponential())"),
        ({"stay": "three"}, "stay", "blank"),
        ({"stay": np.inf}, "stay", "blank"),
        ({"icu": 2}, "icu", "0, 1"),
        ({"icu": "maybe"}, "icu", "0, 1"),
        ({"died": 2}, "died", "0"),
        ({"died": 1}, "icu", "after_visit=True"),
        ({"time": NAN}, "time", "time"),
    ],
)
def test_a_bad_cell_is_named(cells, column, way_out):
    with pytest.raises(ch.DataError) as error:
        ch.fit(hospital(), oracle.panel(admissions(**cells)))
    check_message(error, "Subject 'bob', row 1", f"column {column!r}", way_out)


@pytest.mark.parametrize(("how", "stay"), [("up", 0.0), ("nearest", -1.0)])
def test_a_value_that_rounding_cannot_give(how, stay):
    model = hospital(ch.Rounded(ch.Exponential(), how=how))
    with pytest.raises(ch.DataError, match="Subject 'bob', row 1, column 'stay'"):
        ch.fit(model, oracle.panel(admissions(stay=stay)))


def test_tied_times_name_both_rows():
    with pytest.raises(ch.DataError) as error:
        oracle.panel(admissions(time=4))
    check_message(error, "'bob'", "row 1", "row 4", "column 'time'", "Merge")


@pytest.mark.parametrize("after_visit", [False, True])
def test_a_row_after_death(after_visit):
    table = admissions()
    table.loc[4, ["icu", "gap", "stay", "died"]] = NAN, NAN, NAN, 1
    with pytest.raises(ch.DataError) as error:
        ch.fit(hospital(endpoint=ch.Endpoint("died", after_visit)), oracle.panel(table))
    check_message(error, "Subject 'bob', row 1", "'died'", "after", "Remove")


def test_a_known_state_that_the_model_lacks():
    with pytest.raises(ch.DataError, match=r"'bob', row 1, column 'known'.*0 to 2"):
        ch.fit(hospital(), oracle.panel(admissions(known=7)))


def test_tables_without_the_data():
    with pytest.raises(ch.DataError, match="empty"):
        oracle.panel(admissions().iloc[:0])
    with pytest.raises(ch.DataError, match="'stay'"):
        ch.fit(hospital(), oracle.panel(admissions().drop(columns="stay")))
    with pytest.raises(ch.DataError, match="'gap' is blank on every row"):
        ch.fit(hospital(), oracle.panel(admissions().assign(gap=NAN)))
    with pytest.raises(ch.DataError, match=r"Panel\.from_frame"):
        ch.fit(hospital(), admissions())


@pytest.mark.parametrize(
    "function", [ch.log_likelihood, ch.smoothed, ch.viterbi, ch.em_step, ch.fit]
)
def test_an_impossible_row_is_named(function):
    model = ch.HMM(ch.Joint({"icu": ch.Bernoulli([0, 0.5])}), 2, [1, 0], [[0, 1], [1, 0]])
    table = admissions().assign(icu=[1, 1, 0, 0, 1])
    with pytest.raises(ch.DataError, match=r"'bob', row 1, column 'icu'.*probability 0.*Correct"):
        function(model, oracle.panel(table))


@pytest.mark.parametrize("function", [ch.log_likelihood, ch.filtered, ch.e_step, ch.em_step])
def test_an_incomplete_model_says_what_it_lacks(function):
    with pytest.raises(ch.ModelError, match=r"rate.*initialize"):
        function(hospital(), oracle.panel(admissions()))


def test_data_prepared_for_another_model():
    data = ch.prepare(hospital(), oracle.panel(admissions()))
    with pytest.raises(ch.ModelError, match="prepare"):
        ch.log_likelihood(oracle.model_m(), data)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ch.Normal(0, 1), ch.LogNormal(0, 1)),
        (ch.Rounded(ch.Normal(0, 1)), ch.Rounded(ch.Exponential(1))),
    ],
)
def test_data_checked_for_one_margin_do_not_pass_for_another(first, second):
    models = [ch.HMM(ch.Joint({"y": margin}), 1, [1], [[1]]) for margin in (first, second)]
    with pytest.raises(ch.ModelError, match="prepare"):
        ch.log_likelihood(models[1], ch.prepare(models[0], oracle.sequences([-1, 2])))


def normal(**arguments):
    return ch.Joint({"y": ch.Normal(**arguments)})


def three(copula):
    return ch.Joint({name: ch.Normal() for name in "abc"}, copula)


def wide(n_columns, copula=None, margin=ch.Normal):
    return ch.Joint(dict.fromkeys(map(str, range(n_columns)), margin()), copula)


NOT_DEFINITE = [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ch.Normal(0, -1), "scale.*positive"),
        (lambda: ch.Exponential(0), "rate.*positive"),
        (lambda: ch.Normal(NAN), "loc.*finite"),
        (lambda: ch.Normal("zero"), "loc.*number"),
        (lambda: ch.Bernoulli(1.5), "probs"),
        (lambda: ch.GaussianCopula([1.0]), "correlation"),
        (lambda: three(ch.GaussianCopula([NOT_DEFINITE])), "definite"),
        (lambda: three(ch.GaussianCopula([0.5, 0.5])), "correlation"),
        (lambda: wide(9, ch.GaussianCopula(), ch.Bernoulli), "at most 8.*Product"),
        (lambda: ch.Joint({"y": ch.Normal()}, ch.GaussianCopula()), "two or more"),
        (lambda: ch.Joint({"y": ch.Normal}), "'y'.*margin"),
        (lambda: ch.Joint({}), "column"),
        (lambda: ch.Rounded(ch.Normal(), how="ceil"), "nearest"),
        (lambda: ch.Rounded(ch.Normal(), step=0), "positive"),
        (lambda: ch.Rounded(ch.Bernoulli()), "continuous"),
        (lambda: ch.Product(normal(), normal()), "'y'"),
        (lambda: ch.Gated("y", {0: normal()}), "'y'"),
        (lambda: ch.Gated("g", {0: normal(), 1: normal()}, [0.2, 0.3, 0.5]), "probs.*shape"),
        (lambda: ch.HMM(ch.Normal(), 2), "Joint"),
        (lambda: ch.HMM(normal()), "n_states"),
        (lambda: ch.HMM(normal(), 0), "n_states"),
        (lambda: ch.HMM(normal(), 2.5), "n_states"),
        (lambda: ch.HMM(normal(), 1001), "n_states.*1000"),
        (lambda: wide(10**5), "at most 200 columns, but has 100,000"),
        (lambda: ch.Product(wide(200), normal()), "at most 200 columns"),
        (lambda: wide(31, ch.ClaytonCopula()), "at most 30 columns.*Product"),
        (lambda: ch.MultivariateNormal([*map(str, range(101))]), "at most 100 columns.*Product"),
        (lambda: ch.HMM(normal(loc=[0, 1, 2]), 2), "loc.*shape"),
        (lambda: ch.HMM(normal(), 2, [0.5, 0.6]), "sum to 1"),
        (lambda: ch.HMM(normal(), 2, [1.5, -0.5]), "probs"),
        (lambda: ch.HMM(normal(), 2, None, [[0.5, 0.4], [0.5, 0.5]]), "sum to 1"),
        (lambda: ch.HMM(normal(), 2, None, np.eye(2), ["died"]), r"\(3, 3\)"),
        (lambda: ch.HMM(normal(), 1, None, [[0.5, 0.5], [0.5, 0.5]], ["died"]), "endpoint"),
        (lambda: ch.HMM(normal(), 1, None, [[1, 0], [1, 0]], ["died"]), "endpoint"),
        (lambda: ch.HMM(normal(), 2, endpoints=["died", "died"]), "'died'"),
        (lambda: ch.HMM(normal(), 2, endpoints=["y"]), "'y'"),
        (lambda: ch.HMM(normal(), 2, endpoints=[3]), "names as text"),
        (lambda: ch.HMM(normal(), 2, None, ch.Transitions(allowed=[[1, 1], [0, 0]])), "State 1"),
        (lambda: ch.Transitions([[0.5, 0.5], [0.5, 0.5]], [[1, 0], [1, 1]]), "0 to 1"),
        (lambda: ch.Endpoint("died", True, normal()), "after_visit"),
        (lambda: ch.HMM(normal(loc=ch.shared([0, 1])), 2), "tied"),
        (lambda: ch.Normal(ch.fixed([0, 1], [True] * 3)), "mask"),
        (lambda: ch.reorder_states(oracle.model_m(), [0, 0]), "once"),
    ],
)
def test_a_bad_model_is_refused_when_it_is_built(build, message):
    with pytest.raises(ch.ModelError, match=message):
        build()


SINGLE_PRECISION = """
import sys
import copulahmm_jax as ch

heavy = {"pandas", "matplotlib", "tensorflow_probability", "formulaic", "jinja2", "duckdb"}
heavy &= set(sys.modules)
assert not heavy, heavy

import json
import jax
import numpy as np

y = np.array(json.load(sys.stdin))
fit = ch.fit(ch.HMM(ch.Joint({"y": ch.Normal()}), 2), ch.Panel.from_arrays(y, [100] * 4, ["y"]))
assert fit.converged, fit.warnings
assert "pandas" not in sys.modules
assert {leaf.dtype.name for leaf in jax.tree.leaves(fit.model)} == {"float32"}
print([fit.log_likelihood, *fit.model.emission.margins["y"].loc.tolist()])
"""


def test_importing_is_light_and_single_precision_fits_as_double_does():
    y = np.random.default_rng(0).normal(4 * (np.arange(400) // 20 % 2) + 1)[:, None]
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", SINGLE_PRECISION],
        env=os.environ | {"JAX_ENABLE_X64": "0"},
        input=json.dumps(y.tolist()),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    fit = ch.fit(ch.HMM(ch.Joint({"y": ch.Normal()}), 2), ch.Panel.from_arrays(y, [100] * 4, ["y"]))
    log_likelihood, *loc = json.loads(done.stdout)
    np.testing.assert_allclose(log_likelihood, fit.log_likelihood, rtol=2e-6)
    np.testing.assert_allclose(loc, fit.model.emission.margins["y"].loc, atol=5e-3)
