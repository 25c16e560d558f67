"""Awkward tables give the right answer, a warning that says what they cannot tell, or an error."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import copulahmm_jax as ch

ROWS = np.arange(48)
TABLE = pd.DataFrame(
    np.random.default_rng(0).gamma(9, 1 + 3 * (ROWS[:, None] // 6 % 2), (48, 2)), columns=["a", "b"]
).assign(id=ROWS // 12)
EMISSIONS = {
    "normal": ch.Joint({"a": ch.Normal()}),
    "exponential": ch.Joint({"a": ch.Exponential()}),
    "t": ch.Joint({"a": ch.StudentT()}),
    "regressed": ch.Joint({"a": ch.Normal(ch.linear("b"))}),
    "multivariate": ch.MultivariateNormal(["a", "b"]),
    "copula": ch.Joint({"a": ch.Normal(), "b": ch.Gamma()}, ch.ClaytonCopula()),
}


def fit(emission, table, n_states=2, **parts):
    data = ch.Panel.from_frame(table, id="id")
    emission = EMISSIONS[emission] if isinstance(emission, str) else emission
    return ch.fit(ch.HMM(emission, n_states, **parts), data, restarts=1)


def with_cell(value):
    return TABLE.assign(a=TABLE.a.mask(ROWS == 7, value))


@pytest.mark.parametrize("units", [1e-300, 1e300])
def test_a_rate_is_fitted_in_any_units(units):
    plain, scaled = fit("exponential", TABLE), fit("exponential", TABLE.assign(a=TABLE.a * units))
    assert scaled.converged
    assert_allclose(scaled.log_likelihood + 48 * np.log(units), plain.log_likelihood, atol=1e-5)


@pytest.mark.parametrize("emission", [name for name in EMISSIONS if name != "exponential"])
@pytest.mark.parametrize("units", [1e-300, 1e-100, 1e100, 1e300])
def test_a_location_in_extreme_units_is_refused(emission, units):
    with pytest.raises(ch.DataError, match=r"Column 'a'.*1e-60 to 1e\+60.*units"):
        fit(emission, TABLE.assign(a=TABLE.a * units))


@pytest.mark.parametrize("emission", EMISSIONS)
@pytest.mark.parametrize(("value", "problem"), [(1e300, "too far out"), (np.inf, "infinite")])
def test_one_vast_value_is_named(emission, value, problem):
    with pytest.raises(ch.DataError, match=f"Subject 0, row 7, column 'a'.*{problem}"):
        fit(emission, with_cell(value))


def test_one_minute_value_is_as_good_as_zero():
    minute, zero = (fit("exponential", with_cell(value)) for value in (1e-300, 0))
    assert_allclose(minute.log_likelihood, zero.log_likelihood)


@pytest.mark.parametrize("emission", EMISSIONS)
def test_a_column_without_spread_is_refused(emission):
    with pytest.raises(ch.DataError, match="'a' is blank on every row"):
        fit(emission, TABLE.assign(a=np.nan))
    if emission != "exponential":
        with pytest.raises(ch.DataError, match="'a' is constant"):
            fit(emission, TABLE.assign(a=3))


@pytest.mark.parametrize("units", [1e-300, 1, 1e300])
def test_duplicated_columns_are_named(units):
    emission = ch.Joint(dict.fromkeys("ab", ch.Exponential()), ch.GaussianCopula())
    with pytest.raises(ch.DataError, match=r"\['a', 'b'\] are linear"):
        fit(emission, TABLE.assign(a=TABLE.b * units))


def test_one_row_of_one_subject_and_more_states_than_rows():
    result = fit("exponential", TABLE[:1], n_states=3)
    assert_allclose(result.log_likelihood, stats.expon.logpdf(TABLE.a[0], scale=TABLE.a[0]))
    assert sum("is empty" in note for note in result.warnings) >= 2


def test_parts_that_the_data_never_reach_are_named_and_change_nothing():
    rate = EMISSIONS["exponential"]
    emission, death = ch.Gated("icu", {0: rate, 1: rate}), ch.Endpoint("died", emission=rate)
    moves = [[0.9, 0, 0.1], [0.4, 0.5, 0.1]]
    table = TABLE.assign(icu=0, died=0)
    result = fit(emission, table, initial=[1, 0], transitions=moves, endpoints=[death])
    expected = stats.expon.logpdf(TABLE.a, scale=TABLE.a.mean()).sum()
    assert_allclose(result.log_likelihood, expected, atol=1e-5)
    for start in [
        "State 0 has no rows of 'a' where icu = 1",
        "State 1 is empty",
        "Endpoint 'died'",
    ]:
        assert any(note.startswith(start) for note in result.warnings), result.warnings
