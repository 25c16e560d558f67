"""Ids, times and levels mean what the user meant, or are refused."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import copulahmm_jax as ch
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.times import time_unit

GRADES = ["low", "medium", "high"]


def panel_of(**columns):
    return ch.Panel.from_frame(columns, id="id" if "id" in columns else None)


def design(formula, panel, rows=None):
    return Design.of(formula).learn(panel, np.arange(len(panel)) if rows is None else rows)


@pytest.mark.parametrize(
    "ids",
    [
        ["A", "A ", "B"],
        ["\u00a0A", "A\u200b", "B"],
        [1, "1", "2"],
        [1, 1.0, "B"],
        ["é", unicodedata.normalize("NFD", "é"), "ü"],
    ],
)
def test_padding_and_type_split_no_subject(ids):
    assert sorted(panel_of(id=ids).lengths) == [1, 2]


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7"],
        ["1.1", "1.10"],
        pd.Series(["NA", "a", "A"], dtype="category"),
        [2.0**53 - 1, 1],
    ],
)
def test_ids_that_differ_stay_apart(ids):
    assert sorted(panel_of(id=ids).ids) == sorted(ids)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        *((["7", word], "stands for a blank") for word in ("NA", "NULL", "nan", "None", "#N/A")),
        (["alice", "NA"], "stands for a blank"),
        (["A", "NA"], "stands for a blank"),
        (["DE", "NULL"], "stands for a blank"),
        (["1", "1.0"], "also written as '1'"),
        (["1", 1.0], "also written as '1'"),
        (["p01", "P01"], "also written as 'p01'"),
        (["1", "ID"], "repeats the header"),
        (["1", "2.021e+17"], "rounded this id"),
        ([1.0, 2.0**53], "too large to be exact"),
        (["a", -(2.0**60)], "too large to be exact"),
        (np.array([1, 2**24], np.float32), "too large to be exact"),
    ],
)
def test_ids_that_would_invent_or_split_a_subject_are_refused(ids, message):
    with pytest.raises(ch.DataError, match=f"Row 1, column 'id'.*{message}"):
        panel_of(id=ids)


def test_long_integers_stay_exact():
    assert panel_of(id=pl.Series([2**70, 2**70 + 1], dtype=pl.Int128)).n_subjects == 2
    for codes in ([2**60, 2**60 + 1], pl.Series([2**60, 2**60 + 1, None])):
        panel = panel_of(code=codes)
        levels = ch.Categorical().with_levels(panel, "code").levels
        assert levels == (2**60, 2**60 + 1)
        assert panel.codes("code", levels)[:2].tolist() == [0, 1]


def test_series_in_different_orders_are_refused():
    x = pd.Series([1, 2, 3])
    with pytest.raises(ch.DataError, match="'x' and 'y' have their rows in different orders"):
        panel_of(x=x, y=x[::-1])


@pytest.mark.parametrize(
    "times",
    [
        [20201231, 20210101],
        [20201231.0, 20210101.0],
        ["20201231", "20210101"],
        [202012311430, 202101011430],
        [20201231143059, 20210101143059],
    ],
)
def test_dates_written_as_numbers_are_dates(times):
    panel = ch.Panel.from_frame({"t": times}, time="t")
    assert np.diff(panel.time) == pytest.approx(1)
    assert len(panel.until(times[0])) == len(panel.until("2020-12-31 23:00")) == 1


def test_episodes_reads_dates_written_as_numbers():
    admissions = {"id": [1, 2], "in": [20201230, 20210227], "out": [20210101, 20210301]}
    admissions["dead"] = [20210111, None]
    table = ch.episodes(admissions, id="id", start="in", stop="out", death="dead", end=20210401)
    assert_array_equal(table.stay[::2], [2, 2])
    assert_array_equal(table.gap[1::2], [10, 31])


@pytest.mark.parametrize(
    "dated", [["2021-01-01"], [20210101], pd.to_datetime(["2021"]), pd.to_timedelta([3], "D")]
)
def test_days_do_not_suit_rates_fitted_in_another_unit(dated):
    days, numbers = (panel_of(t=cells).cells("t", np.arange(1)) for cells in (dated, ["1.5"]))
    assert time_unit(days) == time_unit(days, "days") == "days"
    assert time_unit(numbers, "numbers") == time_unit(numbers, "days") == "numbers"
    with pytest.raises(ch.DataError, match="count in days, but the model's rates were fitted"):
        time_unit(days, "numbers")


def test_a_mistyped_date_does_not_turn_the_others_into_numbers():
    for typo in (20210230, 2021011, 99999999):
        with pytest.raises(ch.DataError, match=f"Row 2.*{typo}.*not a valid date"):
            ch.Panel.from_frame({"t": [20201231, 20210101, typo]}, time="t")
    seconds = 20_000_000 + 977 * np.arange(100)
    assert_array_equal(ch.Panel.from_frame({"t": seconds}, time="t").time, seconds)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pd.Series(GRADES, dtype=pd.CategoricalDtype(GRADES, True)), tuple(GRADES)),
        (pd.Series([1, 2, 3], dtype=pd.CategoricalDtype([3, 1, 2], True)), (3, 1, 2)),
        (["10", "2", "1"], ("1", "2", "10")),
        (["Yes", "no"], ("no", "Yes")),
        ([True, False], (0, 1)),
        (GRADES, None),
        (["M", "F"], None),
        (pd.Series(GRADES, dtype="category"), None),
    ],
)
def test_levels_whose_order_matters_must_have_one(cells, expected):
    panel = panel_of(y=cells)
    if expected is None:
        assert ch.Categorical().with_levels(panel, "y").levels == tuple(sorted(cells))
        with pytest.raises(ch.DataError, match=r"no declared order.*Categorical\(levels="):
            ch.Categorical().with_levels(panel, "y", needs_order=True)
    else:
        assert ch.Categorical().with_levels(panel, "y", needs_order=True).levels == expected


@pytest.mark.parametrize(
    "joint",
    [
        ch.Joint({"x": ch.Normal(), "grade": ch.Categorical()}, ch.GaussianCopula()),
        ch.Joint({"grade": ch.Censored(ch.Categorical(), "open")}),
    ],
)
def test_a_model_that_needs_an_order_refuses_text_without_one(joint):
    with pytest.raises(ch.DataError, match="no declared order"):
        ch.fit(ch.HMM(joint, 1), panel_of(x=[1, 2, 4], grade=GRADES, open=[0, 0, 1]))


def test_a_copula_sees_an_ordered_categorical_in_its_order():
    x, z = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 500).T
    grade = pd.cut(pd.Series(z), [-9, -0.43, 0.43, 9], labels=GRADES)
    joint = ch.Joint({"x": ch.Normal(), "grade": ch.Categorical()}, ch.GaussianCopula())
    fit = ch.fit(ch.HMM(joint, 1), panel_of(x=x, grade=grade), restarts=1)
    assert fit.model.emission.copula.correlation[0, 0, 1] == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize(
    ("cells", "spellings"),
    [
        (["M", "F", "M", "F", "m", "f"], "'F', 'f'; 'M', 'm'"),
        (["day care", "day  care", "ward"], "'day  care', 'day care'"),
        (["é", unicodedata.normalize("NFD", "é"), "a"], "'e\u0301', 'é'"),
        (["1", "1.0", "2"], "'1', '1.0'"),
    ],
)
def test_two_spellings_of_a_level_are_refused_unless_declared(cells, spellings):
    panel, declared = panel_of(x=cells), sorted(set(cells))
    for learn in (
        lambda: design("C(x)", panel),
        lambda: design(f"I(x == {cells[0]!r})", panel),
        lambda: ch.Categorical().with_levels(panel, "x"),
    ):
        with pytest.raises(ch.DataError, match=rf"spelled in several ways \({spellings}\)"):
            learn()
    assert len(design(f"C(x, levels={declared})", panel).names) == len(declared) - 1
    assert (
        len(design("x", panel_of(x=pd.Series(cells, dtype="category"))).names) == len(declared) - 1
    )
    assert panel.codes("x", declared).tolist() == [*map(declared.index, cells)]


def test_numerals_in_text_are_a_factor():
    cells = ["10", "2", "1", "2"]
    for column in (cells, pd.Series(cells, dtype="string"), pl.Series(cells)):
        assert design("x", panel_of(x=column)).names == ("x[T.2]", "x[T.10]")
    assert design("I(x)", panel_of(x=cells)).at({"x": "10"}) == 10
    assert design("x", panel_of(x=[10, "2", 1])).names == ("x",)


@pytest.mark.parametrize("cells", [list(map(str, range(40, 90))), ["2.5", "2.50", "7.5"]])
def test_text_that_may_be_amounts_is_not_made_a_factor(cells):
    with pytest.raises(ch.DataError, match=r"write C\(x\) for a level each, or I\(x\) for one"):
        design("x", panel_of(x=cells))


def test_a_stray_word_in_an_unread_row_makes_no_factor():
    panel = panel_of(id=[1, 1, 1, 2], age=["61", "62", "64", "unknown"])
    assert design("age", panel, [0, 1, 2]).names == ("age",)
    assert design("age", panel.subset([1])).names == ("age",)


def test_dates_are_no_factor_as_text_either():
    for cells in (["2021-01-01", "2021-02-01"], np.array([1, 2], "datetime64[D]")):
        with pytest.raises(ch.DataError, match="not a number"):
            design("x", panel_of(x=cells))


def test_a_stored_slope_still_reads_text_as_numbers():
    stored = {"formula": "x", "columns": ["x"], "names": ["x"], "centres": [2.0], "scales": [1.0]}
    loaded = Design.from_json(stored | {"levels": [], "states": [], "first_values": []})
    assert loaded.matrix(panel_of(x=["1", "2", "3"]), [0, 1, 2]).T.tolist() == [[1, 2, 3]]


def test_a_number_cannot_choose_between_two_codes():
    with pytest.raises(ch.DataError, match=r"level '250.1' or '250.10'.*text=\['code'\]"):
        panel_of(code=[250.1]).codes("code", ["250.1", "250.10"])
    assert panel_of(y=[True, False]).codes("y", ["False", "True"]).tolist() == [1, 0]
    with pytest.raises(ch.DataError, match="not a number"):
        panel_of(y=["1_2"]).numbers("y")
