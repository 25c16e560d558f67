"""The rows that `follow_up` adds, and the `censored` role that a panel finds in them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import copulahmm_jax as ch
from tests.follow_up.cohorts import NAMES, panel, registry, stays

NAN = np.nan
VISITS = {
    "id": ["b", "a", "a", "c"],
    "day": [2.0, 7.0, 1.0, 10.0],
    "y": [1.5, 2.5, 3.5, 4.5],
    "record": [2**60 + 1, 2, 3, 4],
    "dod": [None, None, 9.0, None],
}
CLOSED = {"id": [1, 1, 2, 2], "day": [0, 5, 0, 3], "died": [0, 0, 0, 1], "censored": [0, 1, 0, 0]}


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_each_subject_gets_a_death_or_a_closing_row(make):
    table = ch.follow_up(make(VISITS), id="id", time="day", death="dod", end=10)
    assert list(table) == ["id", "day", "y", "record", "died", "censored"]
    assert table["id"].tolist() == [*"aaabbcc"]
    assert_allclose(table["day"], [1, 7, 9, 2, 10, 10, 10], rtol=1e-9)
    assert_array_equal(table["y"], [3.5, 2.5, NAN, 1.5, NAN, 4.5, NAN])
    assert_array_equal(table["died"], [0, 0, 1, 0, NAN, 0, NAN])
    assert table["record"][3] == 2**60 + 1
    assert_array_equal(panel(table).censored, [0, 0, 0, 0, 1, 0, 1])


@pytest.mark.parametrize("zone", [None, "Europe/Rome"])
def test_dates_stay_dates_and_a_tie_comes_a_second_later(zone):
    days = pd.to_datetime(["2021-03-01 09:00", "2021-04-01 09:00", "2021-03-05 00:00"])
    visits = {"id": [1, 1, 2], "on": pd.Series(days.tz_localize(zone))}
    visits |= {"dod": [None, "2021-04-01", None], "last": [None, None, "2021-06-01"]}
    table = ch.follow_up(visits, id="id", time="on", death="dod", end="last")
    added = pd.to_datetime(["2021-04-01 09:00:01", "2021-06-01 00:00:00"]).tz_localize(zone)
    assert table["on"][[2, 4]].tolist() == added.tolist()
    assert list(table) == ["id", "on", "died", "censored"]


def test_a_column_of_gaps_goes_on_as_episodes_would_write_it():
    admissions = registry(60)
    expected = stays(admissions)
    visits = ch.episodes(admissions, **NAMES)
    visits["death"] = visits["id"].map(admissions.groupby("id").death.max())
    found = ch.follow_up(visits, id="id", time="start", death="death", end="end")
    assert_allclose(found[["gap", "died", "censored"]], expected[["gap", "died", "censored"]])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"end": None}, "'dod' holds times of death, which need `end`"),
        ({}, {"end": None, "death": None}, "`death`, `end` or both"),
        ({}, {"end": 9.5}, "Subject 'c', row 3, column 'day'.*after the end"),
        ({"dod": [None, 11, None, None]}, {}, "Subject 'a'.*died after the end"),
        ({"dod": [None, 5, None, None]}, {}, "row 1, column 'day'.*visit starts after.*death"),
        ({"dod": [0, 0, 1, 0]}, {}, "Flag only the visit"),
        ({"day": [2, 1, 1, 3]}, {}, "tied"),
        ({"censored": [0] * 4}, {}, "'censored' would clash"),
        ({"gap": [12, 14, 11, 9]}, {}, "row 1, column 'gap'.*rename it"),
    ],
)
def test_what_follow_up_cannot_settle_is_refused(changes, options, message):
    options = {"death": "dod", "end": 10} | options
    with pytest.raises(ch.DataError, match=message):
        ch.follow_up(VISITS | changes, id="id", time="day", **options)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx"])
@pytest.mark.parametrize("source", ["dates", "flags", "end alone", "visits"])
def test_the_role_survives_a_file(name, source, tmp_path):
    admissions = registry(40, in_hospital=0.5)
    table = {
        "dates": lambda: stays(admissions),
        "flags": lambda: ch.episodes(admissions, **NAMES, death="expired"),
        "end alone": lambda: ch.episodes(admissions, **NAMES, end="end"),
        "visits": lambda: ch.follow_up(admissions, id="id", time="start", death="expired"),
    }[source]().sample(frac=1, random_state=0)
    path = tmp_path / name
    getattr(table, {"csv": "to_csv", "parquet": "to_parquet"}.get(name[2:], "to_excel"))(
        path, index=False
    )
    direct, read = panel(table, time="start"), ch.read_panel(path, id="id", time="start")
    for data in (direct, read, read.subset([0])):
        assert data.roles["censored"] == "censored"
        assert data.closing.follows_at_once("died") == (source in ("flags", "visits"))
        assert data.closing.has_end == (source in ("dates", "end alone"))
    assert_array_equal(read.censored | read.deaths, ~read.goes_on)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"censored": [1, 0, 0, 0]}, "row 0, column 'censored'.*must be its subject's last"),
        ({"censored": [0, 1, 0, 1]}, "row 3, column 'censored'.*'died' is set"),
        ({"censored": [0, 2, 0, 0]}, "yes/no"),
    ],
)
def test_a_column_that_marks_other_rows_gets_no_role(changes, message):
    assert panel(CLOSED | changes).censored is None
    with pytest.raises(ch.DataError, match=message):
        panel(CLOSED | changes, censored="censored")


def test_the_role_can_be_named_or_declined():
    assert panel(CLOSED, censored=False).roles == {"id": "id", "time": "day"}
    renamed = pd.DataFrame(CLOSED).rename(columns={"died": "dead"})
    assert panel(renamed).censored is None
    named = panel(renamed.rename(columns={"censored": "lost"}), censored="lost")
    assert_array_equal(named.subset([1]).censored, [False, True])
    assert not named.until(4).censored.any()


@pytest.mark.parametrize("change", ["years", "rounded stays", "blank stays", "no stays"])
def test_a_flag_of_death_ends_its_stay_however_the_times_are_rewritten(change):
    table = ch.episodes(registry(40, in_hospital=1), **NAMES, death="expired")
    table = {
        "years": table.assign(day=table.day / 365.25),
        "rounded stays": table.assign(stay=table.stay // 1),
        "blank stays": table.assign(stay=table.stay.mask(table.died.shift(-1) == 1)),
        "no stays": table.drop(columns="stay"),
    }[change]
    assert panel(table).closing.follows_at_once("died") and not panel(table).closing.has_end


def test_the_added_rows_need_no_weight():
    table = stays(registry(20).assign(copies=lambda t: 2 + t.id % 3))
    assert_array_equal(panel(table, weight="copies").weight, 2 + np.arange(20) % 3)
    table.loc[0, "copies"] = None
    with pytest.raises(ch.DataError, match="row 0, column 'copies'"):
        panel(table, weight="copies")
