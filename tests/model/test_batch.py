"""Batches of arrays: their checks, their transforms, and new patients without new compilations."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import copulahmm_jax as ch

MATRIX = np.array([[0.7, 0.2, 0.1], [0.2, 0.6, 0.2], [0, 0, 1]])
RATES = np.array([[0, 0.4, 0.1], [0.3, 0, 0.3], [0, 0, 0]])
EMISSION = ch.Joint({"y": ch.Gamma([2, 6], 1)})
MODEL = ch.HMM(EMISSION, 2, [0.6, 0.4], MATRIX, ["died"])
Y = np.array([[1.0, 4.0, np.nan, 2.0], [5.0, 7.0, np.nan, np.inf], [3.0, -1.0, 0.0, np.nan]])
DIED = np.array([[0, 0, 0, 0], [0, 0, 1, 7], [0, 1, 1, 1]])
LENGTHS = np.array([4, 3, 1])
IS_ROW = np.arange(4) < LENGTHS[:, None]


def batch(**changes):
    return ch.Batch({"y": Y, "died": DIED} | changes.pop("columns", {}), lengths=LENGTHS, **changes)


def panel():
    rows = {"id": np.nonzero(IS_ROW)[0], "y": Y[IS_ROW], "died": DIED[IS_ROW]}
    return ch.Panel.from_frame(rows, id="id")


def test_cells_past_the_lengths_are_ignored():
    expected = ch.log_likelihood(MODEL, ch.prepare(MODEL, panel()), per="subject")
    assert_allclose(ch.log_likelihood(MODEL, batch(), per="subject"), expected, rtol=1e-12)
    path, probs = ch.viterbi(MODEL, batch()), ch.smoothed(MODEL, batch())
    assert (path[~IS_ROW] == -1).all() and (probs[~IS_ROW] == 0).all() and path[1, 2] == 2
    slopes = jax.grad(lambda y: ch.log_likelihood(MODEL, batch(columns={"y": y})))(Y)
    assert np.isfinite(slopes).all() and (slopes[~IS_ROW | np.isnan(Y)] == 0).all()


def test_log_emissions_are_the_densities_and_rule_out_what_the_flags_do():
    found = ch.log_emissions(MODEL, batch())
    assert_allclose(found[1, :2, :2], stats.gamma.logpdf(Y[1, :2, None], [2, 6]), rtol=1e-12)
    assert_array_equal(found[1, 2], [-np.inf, -np.inf, 0])
    assert_array_equal(found[0, 2], [0, 0, -np.inf])
    assert_allclose(ch.log_emissions(MODEL, panel()), found[IS_ROW], rtol=1e-12)


def test_the_derivative_in_a_weight_is_that_sequence_s_log_likelihood():
    slopes = jax.grad(lambda w: ch.log_likelihood(MODEL, batch(weights=w)))(np.array([0, 1, 2.0]))
    assert_allclose(slopes, ch.log_likelihood(MODEL, batch(), per="subject"), rtol=1e-12)


def test_sequences_in_several_blocks_keep_their_order():
    many = batch()[np.arange(4001) % 3]
    assert len(ch.prepare(MODEL, many).objective.groups[0].blocks.weight) > 1
    expected = np.asarray(ch.log_likelihood(MODEL, batch(), per="subject"))[np.arange(4001) % 3]
    assert_allclose(ch.log_likelihood(MODEL, many, per="subject"), expected, rtol=1e-12)
    assert_allclose(ch.log_likelihood(MODEL, many), expected.sum(), rtol=1e-12)


FAULTS = {
    "outside the support": {"columns": {"y": np.where(Y == 4, -4, Y)}},
    "a flag of 2": {"columns": {"died": np.where(Y == 4, 2, DIED)}},
    "a row after death": {"columns": {"died": np.where(np.isnan(Y), 1, DIED)}},
    "a value on an entry": {"columns": {"died": np.where(Y == 2, 1, DIED)}},
    "a repeated time": {"time": np.tile([0, 1, 1, 2], (3, 1))},
    "a missing time": {"time": np.tile([0, 1, np.nan, 2], (3, 1))},
    "time running backwards": {"time": np.tile([0, 2, 1, 3], (3, 1))},
    "an unknown state": {"state": np.where(Y == 4, 3, -1)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_row_is_named_and_under_a_trace_has_probability_0(fault):
    roles = {"time": np.tile(np.arange(4), (3, 1)), "state": np.full((3, 4), -1)}
    bad = batch(**roles | FAULTS[fault])
    with pytest.raises(ch.DataError, match=r"(?i)(subject|sequence) 0"):
        ch.log_likelihood(MODEL, bad)
    assert jax.jit(ch.log_likelihood)(MODEL, bad) == -np.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ch.Batch({"y": Y[0]}), r"values\[None\]"),
        (lambda: ch.Batch({"y": Y, "x": Y[:2]}), r"'x' has shape \(2, 4\)"),
        (lambda: ch.Batch({"y": [["a"]]}), "array of numbers"),
        (lambda: ch.Batch({"y": Y}, lengths=[1, 5, 1]), "sequence 1 is 5"),
        (lambda: ch.Batch({"y": Y}, weights=[1, -1, 1]), "not negative"),
        (lambda: ch.log_likelihood(MODEL, ch.Batch({"y": Y})), "has no 'died'"),
        (lambda: ch.Batch.from_panel(MODEL, panel(), steps=3), "at least 4"),
        (lambda: ch.fit(MODEL, batch()), r"to_panel\(model\)"),
        (lambda: ch.forecast(MODEL, batch(), steps=[1]), r"to_panel\(model\)"),
        (lambda: ch.log_likelihood(MODEL, jax.tree.map(lambda a: a[None], batch())), "jax.vmap"),
        (lambda: ch.sample(MODEL, jax.random.key(0), [3, 4, 5]), r"\(sequences, steps\)"),
        (lambda: ch.filter_step(MODEL, None, {"x": 1.0}), "has no 'y'"),
        (lambda: ch.filter_step(MODEL, None, {"y": -1.0}), "probability 0"),
        (lambda: jax.jit(lambda: ch.simulate(MODEL, [3]))(), r"sample\(\) can be traced"),
    ],
)
def test_misuse_is_refused_in_plain_words(call, message):
    with pytest.raises((ch.DataError, ch.ModelError), match=message):
        call()


@pytest.mark.parametrize("after_visit", [False, True])
def test_sampled_steps_follow_the_matrix(after_visit):
    model = ch.HMM(EMISSION, 2, [0.6, 0.4], MATRIX, [ch.Endpoint("died", after_visit)])
    states, drawn = jax.device_get(ch.sample(model, jax.random.key(0), (20_000, 3)))
    assert_array_equal(states >= 0, np.arange(3) < drawn.lengths[:, None])
    dead = np.nansum(drawn.columns["died"], 1).mean()
    expected = [0.6, 0.4, 0] @ np.linalg.matrix_power(MATRIX, 2 + after_visit)
    assert_allclose(dead, expected[2], atol=0.01)
    assert_allclose((states[:, 1] == 1).mean(), ([0.6, 0.4, 0] @ MATRIX)[1], atol=0.01)
    assert stats.kstest(drawn.columns["y"][states == 1], stats.gamma(6).cdf).pvalue > 1e-3
    assert np.isfinite(ch.log_likelihood(model, drawn))


@pytest.mark.parametrize("after_visit", [False, True])
def test_sampled_times_of_entry_follow_the_rates(after_visit):
    endpoint = ch.Endpoint("died", after_visit)
    model = ch.HMM(EMISSION, 2, [1, 0], ch.ContinuousTime(RATES), [endpoint])
    design = ch.Batch({}, time=np.tile([0, 1, 4.0], (20_000, 1)))
    states, drawn = jax.device_get(ch.sample(model, jax.random.key(1), design))
    generator, times = RATES - np.diag(RATES.sum(1)), drawn.time[drawn.columns["died"] == 1]
    for time in (0.5, 2, 4):
        assert_allclose(
            (times <= time).sum() / 20_000, linalg.expm(generator * time)[0, 2], 0, 0.01
        )
    is_second = (states[:, 1] == 1) & (drawn.time[:, 1] == 1)
    assert_allclose(is_second.mean(), linalg.expm(generator)[0, 1], atol=0.01)
    assert np.isfinite(ch.log_likelihood(model, drawn))


def test_studies_are_drawn_started_and_fitted_under_vmap():
    truth = ch.HMM(ch.Joint({"y": ch.Normal([0, 4], 1)}), 2, [0.6, 0.4], MATRIX, ["died"])
    blank = ch.HMM(ch.Joint({"y": ch.Normal()}), 2, endpoints=["died"])

    def study(key):
        data = ch.prepare(blank, ch.sample(truth, key, (200, 5))[1])
        start = ch.initialize(blank, data, key)
        fitted, values = jax.lax.scan(lambda model, _: ch.em_step(model, data), start, length=20)
        return jnp.sort(fitted.emission.margins["y"].loc), values

    locs, values = jax.jit(jax.vmap(study))(jax.random.split(jax.random.key(0), 4))
    assert (np.diff(values) > -1e-8).all()
    assert_allclose(locs, np.tile([0, 4], (4, 1)), atol=0.25)


def test_a_scoring_function_survives_export():
    def score(y, died, lengths):
        return ch.log_likelihood(MODEL, ch.Batch({"y": y, "died": died}, lengths=lengths))

    exported = jax.export.export(jax.jit(score))(Y, DIED, LENGTHS)
    loaded = jax.export.deserialize(exported.serialize())
    assert_allclose(loaded.call(Y, DIED, LENGTHS), ch.log_likelihood(MODEL, panel()), rtol=1e-12)


@contextlib.contextmanager
def compilations():
    """The list of what XLA compiles, or fetches from a cache on disk, inside the block."""
    seen = []

    def listen(event, _, **details):
        seen.extend([details.get("fun_name")] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def ward_model(is_timed):
    ward = ch.Joint({"stay": ch.Gamma([2, 5], 1), "n": ch.Poisson([1, 3])})
    slopes = {"age": np.array([[0, 0.01, 0.02], [0.01, 0, 0.02], [0, 0, 0]])}
    chain = ch.ContinuousTime if is_timed else ch.Transitions
    moves = chain(ch.linear("age", RATES if is_timed else MATRIX, slopes))
    branches = {"ward": ward, "icu": ch.Joint({"stay": ch.LogNormal([0, 1], 1)})}
    return ch.HMM(
        ch.Gated("unit", branches, [[0.8, 0.2], [0.5, 0.5]]), 2, [0.6, 0.4], moves, "died"
    )


def new_patient(n_visits):
    rng = np.random.default_rng(n_visits)
    unit = rng.choice(["ward", "icu"], n_visits)
    columns = {
        "t": rng.uniform(0.1, 1, n_visits).cumsum(),
        "unit": unit,
        "stay": np.where(rng.random(n_visits) < 0.1, np.nan, rng.gamma(3, size=n_visits)),
        "n": np.where(unit == "ward", rng.poisson(2, n_visits), np.nan),
        "age": rng.uniform(0, 9),
    }
    return ch.Panel.from_frame(pd.DataFrame(columns).sample(frac=1, random_state=0), time="t")


@pytest.mark.parametrize("is_timed", [False, True], ids=["steps", "timed"])
@pytest.mark.parametrize("name", ["filtered", "viterbi", "forecast"])
def test_new_patients_cause_at_most_two_compilations(name, is_timed):
    model, function = ward_model(is_timed), getattr(ch, name)
    options = {} if name != "forecast" else {"times" if is_timed else "steps": [1, 3]}
    jax.clear_caches()
    with compilations() as seen:
        for n_visits in range(1, 65):
            function(model, new_patient(n_visits), **options)
    assert 1 <= len(seen) <= 2, seen


class Uniform(ch.AbstractEmission):
    columns = ("n",)
    top: jax.Array = ch.parameter(ch.positive)

    def log_prob(self, y):
        return -jnp.log(self.top)

    def sample(self, key):
        return self.top * jax.random.uniform(key, (1,))


@pytest.mark.parametrize(
    ("emission", "options"),
    [
        (ch.MultivariateNormal(["stay"], loc=[[1], [4]], covariance=[[2]]), {"steps": 1}),
        (ch.Joint({"stay": ch.Exponential([1, 2])}), {"times": [1, 3]}),
        (Uniform([30, 40]), {"steps": 1}),
    ],
    ids=["normal", "clock", "custom"],
)
def test_a_forecast_compiles_twice_whatever_it_draws(emission, options):
    clock = "stay" if "times" in options else None
    model = ch.HMM(emission, 2, [0.6, 0.4], [[0.7, 0.3], [0.2, 0.8]], clock=clock)
    jax.clear_caches()
    with compilations() as seen:
        for n_visits in (1, 7, 64):
            ch.forecast(model, new_patient(n_visits), **options)
    assert len(seen) == 2, seen


def test_padding_a_new_patient_changes_nothing():
    model, patient = ward_model(False), new_patient(9).with_zeros(["died"])
    prepared = ch.prepare(model, patient)
    assert_allclose(ch.filtered(model, patient), ch.filtered(model, prepared), atol=1e-13)
    assert_array_equal(ch.viterbi(model, patient), ch.viterbi(model, prepared))


YES_NO = ["yes", "no", "no", "yes", "no"]
NORMAL = ch.Joint({"y": ch.Normal([0, 2], 1)})
BOTH_ROLES = {
    "a gate": (ch.Gated("z", {"yes": NORMAL, "no": NORMAL}, [[0.8, 0.2], [0.4, 0.6]]), "z", YES_NO),
    "a flag as levels": (
        ch.Joint({"z": ch.Bernoulli([0.2, 0.7])}),
        "C(z, levels=['yes', 'no'])",
        YES_NO,
    ),
    "missingness": (
        ch.Product(NORMAL, ch.Missingness(["z"], probs=[0.2, 0.4])),
        "z",
        [-1, 0, 2, 0.5, np.nan],
    ),
}


@pytest.mark.parametrize("case", BOTH_ROLES)
def test_a_column_may_be_both_measured_and_a_covariate(case):
    emission, formula, values = BOTH_ROLES[case]
    term = formula + "[T.no]" * (formula != "z")
    moves = ch.linear(formula, [[0.7, 0.3], [0.2, 0.8]], {term: [[0, 2], [-1, 0]]})
    model = ch.HMM(emission, 2, [0.6, 0.4], moves)
    table = ch.Panel.from_frame({"y": [0.3, 1.5, 2.0, -0.2, 1.0], "z": values})
    expected = ch.filtered(model, ch.prepare(model, table))
    assert_allclose(ch.filtered(model, table), expected, atol=1e-12)
    assert_allclose(ch.filtered(model, ch.Batch.from_panel(model, table))[0], expected, atol=1e-12)


def test_single_precision_keeps_the_gaps_between_large_times():
    with jax.enable_x64(False):
        model = ch.HMM(NORMAL, 2, [0.9, 0.1], ch.ContinuousTime([[0, 0.004], [0.001, 0]]))
        rows = {"y": [1.0, 1.0, 1.0], "t": 1.7e9 + np.array([0, 190, 450])}
        table = ch.Panel.from_frame(rows, time="t")
        expected = ch.filtered(model, ch.prepare(model, table))
        assert_allclose(ch.filtered(model, table), expected, atol=1e-5)


def test_a_closing_row_tells_a_belief_nothing_whatever_the_endpoint_is_called():
    model = ch.HMM(EMISSION, 2, [0.6, 0.4], MATRIX, ["dead"])
    before, _ = ch.filter_step(model, None, {"y": 3.0})
    after, log_likelihood = ch.filter_step(model, before, {"y": None, "censored": 1})
    assert_allclose([*after.probs, log_likelihood], [*before.probs, 0], atol=1e-12)


def test_no_more_visits_are_drawn_than_missingness_covers():
    missing = ch.Missingness(["y"], time="visit", probs=np.full((2, 3), 0.2))
    model = ch.HMM(ch.Product(NORMAL, missing), 2, [0.6, 0.4], [[0.7, 0.3], [0.2, 0.8]])
    with pytest.raises(ch.ModelError, match="only 3 visits"):
        ch.sample(model, jax.random.key(0), (5, 4))
