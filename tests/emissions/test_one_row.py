"""The built-in emissions' methods for one row, alone and inside a custom emission."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import copulahmm_jax as ch

COVARIANCE = np.array([[1, 0.6], [0.6, 4]])
LOCS, Y = np.array([[0.0, 1], [2, -1]]), np.array([0.5, -0.3])


def normals(loc):
    margins = {"a": ch.Normal(loc[..., 0], 1), "b": ch.Normal(loc[..., 1], 2)}
    return [
        ch.MultivariateNormal(["a", "b"], loc=loc, covariance=COVARIANCE),
        ch.Joint(margins, ch.GaussianCopula(0.3)),
    ]


@pytest.mark.parametrize("kind", [0, 1])
def test_a_row_has_a_result_for_each_state_or_a_single_one(kind):
    emission = normals(LOCS)[kind]
    expected = [stats.multivariate_normal(loc, COVARIANCE).logpdf(Y) for loc in LOCS]
    assert_allclose(emission.log_prob(Y), expected, strict=True)
    assert_allclose(normals(LOCS[1])[kind].log_prob(Y), expected[1], strict=True)
    assert_allclose(emission.marginal_log_prob(Y, [0, 1]), stats.norm(LOCS[:, 1], 2).logpdf(Y[1]))
    given_b = stats.norm(LOCS[:, 0] + 0.15 * (Y[1] - LOCS[:, 1]), np.sqrt(0.91))
    assert_allclose(emission.conditional_cdf(Y, [False, True], 0), given_b.cdf(Y[0]))

    draws = jax.vmap(emission.sample)(jax.random.split(jax.random.key(0), 20_000))
    assert_allclose(draws.mean(0), LOCS, atol=0.05)
    assert_allclose(np.cov(draws[:, 1].T), COVARIANCE, atol=0.12)


def test_gates_flags_and_missing_cells_are_scored_and_drawn():
    stay = ch.Joint({"stay": ch.Censored(ch.Exponential(2), "open")})
    gate = ch.Gated("unit", {"ward": stay, "icu": ch.Joint({"n": ch.Poisson(3)})}, [0.7, 0.3])
    emission = ch.Product(gate, ch.Missingness("unit", probs=0.1))
    assert emission.columns == ("unit", "stay", "n")
    assert_allclose(emission.log_prob([0, 1.5, np.nan]), np.log(0.9 * 0.7 * 2) - 3)
    assert_allclose(emission.log_prob([np.nan, 1.5, np.nan, 1]), np.log(0.1 * 0.7) - 3)
    assert emission.log_prob([1, np.nan, 0.5]) == -np.inf

    unit, stays, n = jax.vmap(emission.sample)(jax.random.split(jax.random.key(0), 20_000)).T
    assert_allclose([np.isnan(unit).mean(), np.nanmean(unit)], [0.1, 0.3], atol=0.01)
    assert_allclose([np.nanmean(stays), np.nanmean(n)], [0.5, 3], rtol=0.03)
    assert (np.isnan(stays) != np.isnan(n)).all() and np.isnan(n[unit == 0]).all()


def test_a_row_that_cannot_be_scored_alone_is_refused():
    with pytest.raises(ch.ModelError, match=r"holds \['a', 'b'\], but y has shape \(3,\)"):
        normals(LOCS)[0].log_prob([1, 2, 3])
    with pytest.raises(ch.ModelError, match=r"model\.at"):
        ch.Joint({"a": ch.Poisson(ch.linear("x", 1, {"x": 1}))}).log_prob([1])


class Wrapper(ch.AbstractEmission):
    inner: ch.AbstractEmission

    @property
    def columns(self):
        return self.inner.columns

    def log_prob(self, y):
        return self.inner.log_prob(y)

    def marginal_log_prob(self, y, seen):
        return self.inner.marginal_log_prob(y, seen)

    def sample(self, key):
        return self.inner.sample(key)


@pytest.mark.slow
def test_a_wrapped_emission_simulates_fits_and_saves_like_the_bare_one(tmp_path):
    def joint(loc=None, scale=None, probs=None):
        return ch.Joint({"a": ch.Normal(loc, scale), "kind": ch.Categorical(probs, ["x", "y"])})

    chain = {"initial": [0.5, 0.5], "transitions": [[0.8, 0.2], [0.3, 0.7]]}
    truth = ch.HMM(Wrapper(joint([500, 800], 60, [[0.8, 0.2], [0.3, 0.7]])), **chain)
    table = ch.simulate(truth, [10] * 30)
    assert set(table.kind) == {"x", "y"}
    table.loc[::7, "a"] = np.nan
    panel = ch.Panel.from_frame(table, id="id")
    wrapped, bare = (ch.fit(ch.HMM(e, 2), panel, restarts=1) for e in (Wrapper(joint()), joint()))
    assert wrapped.converged
    assert_allclose(wrapped.log_likelihood, bare.log_likelihood, atol=1e-4)
    ch.save(wrapped.model, tmp_path / "model.json")
    loaded = ch.load(tmp_path / "model.json", like=truth)
    assert_allclose(ch.log_likelihood(loaded, panel), wrapped.log_likelihood)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (ch.Joint({"a": ch.Censored(ch.Exponential(1), "b")}), r"does not read its flags \['b'\]"),
        (ch.Missingness("a", probs=0.1), "beside it, in a Product"),
    ],
)
def test_a_wrapper_cannot_silently_drop_what_its_part_reads(inner, message):
    model = ch.HMM(Wrapper(inner), initial=[1], transitions=[[1]])
    with pytest.raises(ch.ModelError, match=message):
        ch.log_likelihood(model, ch.Panel.from_arrays(jnp.ones((3, 2)), columns=["a", "b"]))
