"""Under latent classes, every result equals the sum over all classes and paths."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import copulahmm_jax as ch
from tests import oracle
from tests.model import examples

EXACT = {"rtol": 0, "atol": 1e-10}
ALL = ("initial", "transitions", "emission")
PROBS, SLOPES = np.array([0.5, 0.2, 0.3]), np.array([0, 0.8, -0.5])


class Classes:
    """Three classes of an example, whose odds depend on the first row's `age`."""

    def __init__(self, name, varying):
        first, *others = (examples.model(name, seed) for seed in range(3))
        fields = [{"transitions": "matrix"}.get(part, part) for part in varying]
        others = [dataclasses.replace(first, **{f: getattr(o, f) for f in fields}) for o in others]
        self.classes, self.varying, self.matrix = [first, *others], varying, first.matrix
        table = examples.table(name)
        self.table = table.assign(age=np.random.default_rng(0).normal(size=len(table)))

    def build(self):
        probs = ch.linear("age", PROBS, {"age": SLOPES})
        return ch.LatentClasses([one.build() for one in self.classes], 3, self.varying, probs=probs)

    def log_evidence(self, row):
        return row["age"], [one.log_evidence(row) for one in self.classes]

    def paths(self, evidence, with_last_flag=True):
        """Every path in each class in turn, and the log joint probability of the two."""
        log_probs = special.log_softmax(np.log(PROBS) + SLOPES * evidence[0][0])
        found = [
            one.paths([row[1][number] for row in evidence], with_last_flag)
            for number, one in enumerate(self.classes)
        ]
        log_joint = [
            joint + log_prob for (_, joint), log_prob in zip(found, log_probs, strict=True)
        ]
        return np.concatenate([paths for paths, _ in found]), np.concatenate(log_joint)


@pytest.fixture(scope="module")
def endpoints():
    truth = Classes("after_visit", ALL)
    return truth, truth.build(), oracle.solve(truth, truth.table)


def test_the_likelihood_equals_enumeration(endpoints):
    truth, model, expected = endpoints
    data = ch.prepare(model, oracle.panel(truth.table))
    by_subject = [expected.by_subject[subject] for subject in data.ids]
    assert_allclose(ch.log_likelihood(model, data, per="subject"), by_subject, **EXACT)


@pytest.mark.slow
def test_results_by_row_equal_enumeration(endpoints):
    truth, model, expected = endpoints
    data = ch.prepare(model, oracle.panel(truth.table))
    assert_allclose(ch.log_likelihood(model, data, per="row"), expected.by_row, **EXACT)
    assert_allclose(ch.filtered(model, data), expected.filtered, **EXACT)
    assert_allclose(ch.smoothed(model, data), expected.smoothed, **EXACT)
    assert_array_equal(ch.viterbi(model, data), expected.viterbi)


@pytest.mark.slow
def test_one_row_at_a_time_equals_enumeration():
    truth = Classes("after_visit", ("transitions",))
    table = truth.table.drop(columns=["known", "w"])
    model, expected = truth.build(), oracle.solve(truth, table)
    for _, rows in table.sort_values("time").groupby("id"):
        belief = None
        for place, row in rows.iterrows():
            belief, term = ch.filter_step(model, belief, row.to_dict())
            assert_allclose(belief.probs, expected.filtered[place], **EXACT)
            assert_allclose(term, expected.by_row[place], **EXACT)
        _, log_joint = truth.paths([truth.log_evidence(r) for r in rows.to_dict("records")])
        assert_allclose(belief.class_probs, special.softmax(log_joint).reshape(3, -1).sum(1))


@pytest.mark.slow
def test_given_rows_inform_the_class_and_are_not_scored(endpoints):
    truth, model, expected = endpoints
    table = truth.table.assign(early=(truth.table.time == 0) & (truth.table.id > "p3"))
    panel = ch.Panel.from_frame(
        table, id="id", time="time", weight="w", state="known", given="early"
    )
    by_subject = (expected.by_row * ~table.early).groupby(table.id).sum()[panel.ids]
    batch = ch.Batch.from_panel(model, panel)
    assert_allclose(ch.log_likelihood(model, batch, per="subject"), by_subject, **EXACT)
    assert_allclose(ch.log_likelihood(model, panel, per="subject"), by_subject, **EXACT)


@pytest.mark.slow
def test_two_derivatives_equal_differences():
    truth = Classes("scored_entry", ("emission",))
    model = truth.build()
    data = ch.prepare(model, oracle.panel(truth.table))
    point, unravel = ravel_pytree(model)
    direction = np.random.default_rng(0).normal(size=len(point))
    value_and_grad = jax.value_and_grad(lambda x: ch.log_likelihood(unravel(x), data))
    both = jax.jit(lambda x: jax.jvp(value_and_grad, (x,), (direction,)))
    above, below = (both(point + step * direction)[0] for step in (1e-5, -1e-5))
    (_, gradient), (_, curvature) = both(point)
    assert_allclose(gradient @ direction, (above[0] - below[0]) / 2e-5, rtol=1e-7)
    assert_allclose(curvature, (above[1] - below[1]) / 2e-5, atol=1e-5)


@pytest.mark.slow
def test_sampled_paths_follow_the_joint_posterior(endpoints):
    (truth, model, _), n = endpoints, 4000
    data = ch.prepare(model, oracle.panel(truth.table))
    keys = jax.random.split(jax.random.key(0), n)
    draws = np.asarray(jax.vmap(lambda key: ch.sample_states(model, data, key))(keys))
    for _, rows in truth.table.sort_values("time").groupby("id"):
        _, log_joint = truth.paths([truth.log_evidence(r) for r in rows.to_dict("records")])
        posterior = special.softmax(log_joint).reshape(3, -1).sum(0)
        codes = np.ravel_multi_index(draws[:, rows.index].T, [len(truth.matrix)] * len(rows))
        low, high = stats.binom.interval(1 - 1e-6, n, posterior)
        counts = np.bincount(codes, minlength=len(posterior))
        assert ((low <= counts) & (counts <= high)).all()


@pytest.mark.slow
def test_a_subject_whose_rows_only_supply_lags_has_the_classes_of_its_covariates():
    one = ch.HMM(ch.Joint({"y": ch.Normal(ch.linear("lag(y)", 0, {"lag(y)": 0.5}), 1)}), 1)
    model = ch.LatentClasses(one, 2, probs=ch.linear("x", [0.5, 0.5], {"x": [0, 1]}))
    table = {"id": [0, 0, 1], "x": [1, 1, -2], "y": [0.3, 0.1, 0.4]}
    found = ch.class_probabilities(model, ch.Panel.from_frame(table, id="id"))
    np.testing.assert_allclose(found[:, 1], 1 / (1 + np.exp([-1, 2])))
