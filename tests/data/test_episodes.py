import datetime as dt
import json
import logging

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from copulahmm_jax.data.episodes import episodes
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError

NAN = np.nan
NAMES = {"id": "id", "start": "in", "stop": "out"}
ADMISSIONS = {
    "id": ["b", "a", "a", "a"],
    "in": ["2020-01-01 12:00", "2020-01-10 00:00", "2020-01-03 00:00", "2020-01-01 00:00"],
    "out": ["2020-01-02 12:00", "2020-01-11 12:00", "2020-01-05 00:00", "2020-01-03 00:00"],
    "icu": ["no", "no", "yes", "no"],
    "record": [2**60 + 1, 3, 2, 1],
    "dod": [None, None, "2020-01-20", None],
}


def assert_times_increase(result):
    for time in ("day", "in"):
        panel = Panel.from_frame(result, id="id", time=time)
        assert_array_equal(panel.order, np.arange(len(result)))


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_transfer_death_and_open_gap(make, caplog):
    with caplog.at_level(logging.INFO, "copulahmm_jax"):
        result = episodes(make(ADMISSIONS), **NAMES, death="dod", end="2020-01-31")
    expected = {
        "day": [0, 9, 19, 0, 29.5],
        "gap": [NAN, 5, 8.5, NAN, 28.5],
        "stay": [4, 1.5, NAN, 1, NAN],
        "died": [0, 0, 1, 0, NAN],
        "censored": [0, 0, 0, 0, 1],
        "icu": [1, 0, NAN, 0, NAN],
    }
    assert list(result) == ["id", "in", *expected, "record"]
    assert_array_equal(result[list(expected)].T, list(expected.values()))
    assert result["record"].tolist() == [1, 3, pd.NA, 2**60 + 1, pd.NA]
    assert result["in"][2] == pd.Timestamp("2020-01-20")
    assert result.attrs["counts"] == {
        "admissions": 4,
        "transfers_merged": 1,
        "overlaps_merged": 0,
        "episodes": 3,
        "subjects": 2,
        "deaths": 1,
        "open_gaps": 1,
        "zero_length_stays": 0,
        "last_rows_moved": 0,
    }
    assert len(caplog.messages) == 1
    assert "transfers merged 1" in caplog.text


@pytest.mark.parametrize(
    ("stop", "death", "day", "moved"),
    [
        ("2020-01-01 12:00", "2020-01-01 12:00", 1 / 86_400, 1),
        ("2020-01-01 12:00", "yes", 1 / 86_400, 1),
        ("2020-01-01 18:00", "2020-01-01 12:00", 0.25, 1),
        ("2020-01-01 18:00", "2020-01-01", 0.25, 1),
        ("2020-01-03 12:00", dt.date(2020, 1, 3), 2, 1),
        ("2020-01-03 12:00", "2020-01-03 11:40", 2, 1),
        ("2020-01-03 12:00", True, 2, 0),
    ],
)
@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_a_death_near_the_stay_comes_after_it(stop, death, day, moved, zone):
    frame = pd.DataFrame({"id": [1], "death": [death]})
    frame["in"], frame["out"] = (pd.Timestamp(t, tz=zone) for t in ("2020-01-01 12:00", stop))
    result = episodes(frame, **NAMES, death="death", end="2020-02-01")
    assert_allclose(result[["day", "gap", "died"]], [[0, NAN, 0], [day, 0, 1]])
    assert result["in"][0] == frame["in"][0]
    assert result.attrs["counts"]["last_rows_moved"] == moved
    assert_times_increase(result)


@pytest.mark.parametrize("nobody", [[NAN] * 4, [None] * 4, [0] * 4, pd.Series([pd.NaT] * 4)])
def test_nobody_dies(nobody):
    assert not episodes(ADMISSIONS | {"dod": nobody}, **NAMES, death="dod")["died"].any()


def test_end_as_a_column_may_be_blank_for_the_dead():
    frame = ADMISSIONS | {"last": ["2020-01-02", None, None, None]}
    result = episodes(frame, **NAMES, death="dod", end="last")
    assert_array_equal(result["gap"], [NAN, 5, 8.5, NAN, 0])
    assert "last" not in result


def test_a_blank_part_leaves_a_flag_unknown_unless_another_is_yes():
    frame = {"id": [1, 1, 2, 2], "in": [0, 1] * 2, "out": [1, 2] * 2, "icu": [0, None, None, 1]}
    assert_array_equal(episodes(frame, **NAMES)["icu"], [NAN, 1])


def test_without_an_end_follow_up_closes_at_the_last_discharge():
    result = episodes(ADMISSIONS | {"dod": ["no", "yes", "no", "no"]}, **NAMES, death="dod")
    expected = {
        "day": [0, 9, 10.5, 0, 1],
        "gap": [NAN, 5, NAN, NAN, NAN],
        "died": [0, 0, 1, 0, NAN],
        "censored": [0, 0, 0, 0, 1],
    }
    assert_array_equal(result[list(expected)].T, list(expected.values()))
    assert result.attrs["counts"]["open_gaps"] == 0


@pytest.mark.parametrize("zone", ["Europe/Rome", "America/Sao_Paulo", "Australia/Lord_Howe"])
@pytest.mark.parametrize("seed", range(2))
def test_a_time_zone_changes_no_length(zone, seed):
    rng, n = np.random.default_rng(seed), 600
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(365, size=n), "D")
    frame = pd.DataFrame({"id": rng.integers(10, size=n), "in": days})
    frame["out"] = frame["in"] + pd.to_timedelta(rng.integers(4, size=n), "D")
    zoned = frame.assign(**{name: frame[name].dt.tz_localize(zone) for name in ("in", "out")})
    zoned["out"] = zoned["out"].dt.tz_convert("Asia/Tokyo")
    plain, found = (episodes(f, **NAMES, end="2022-07-01", tolerance=1) for f in (frame, zoned))
    assert (found[["gap", "stay"]].fillna(0) % 1 == 0).all(axis=None)
    pd.testing.assert_frame_equal(found.assign(**{"in": found["in"].dt.tz_localize(None)}), plain)

    # Text, as in a CSV file, has offsets and no zone.
    written = frame.assign(**{n: frame[n].dt.tz_localize(zone).astype(str) for n in ("in", "out")})
    found = episodes(written, **NAMES, end="2022-07-01", tolerance=1)
    pd.testing.assert_frame_equal(found.drop(columns="in"), plain.drop(columns="in"))


def test_offsets_of_several_zones_give_elapsed_time():
    frame = {"id": [1], "in": ["2021-01-01T00:00+01:00"], "out": ["2021-01-01T00:00-05:00"]}
    assert episodes(frame, **NAMES)["stay"][0] == 0.25


def test_a_stay_within_the_hour_that_autumn_repeats_keeps_its_order():
    times = pd.to_datetime(["2021-10-31 00:50Z", "2021-10-31 01:10Z"]).tz_convert("Europe/Rome")
    frame = pd.DataFrame({"id": 1, "in": times[:1], "out": times[1:], "dead": 1})
    result = episodes(frame, **NAMES, death="dead")
    assert result["in"][0] == times[0] and result["stay"][0] == 0
    assert_times_increase(result)


@pytest.mark.parametrize("kind", [int, float, str])
def test_times_written_as_digits_are_dates(kind):
    times = {"in": [20201230, 20210101], "out": [20201231, 20210103], "dod": [20210201] * 2}
    frame = pd.DataFrame(times).astype(kind).assign(id=1)
    result = episodes(frame, **NAMES, death="dod", end=20211231)
    assert_array_equal(result["gap"], [NAN, 1, 29])


def test_other_columns_are_carried_as_they_are():
    grade = pd.Categorical(["high", "low", "low", "high"], ["low", "high"], ordered=True)
    others = {
        "dose": ["10-10-20"] * 4,
        "code": ["250.10", "250.1", "007", "250.10"],
        "grade": grade,
    }
    result = episodes(pd.DataFrame(ADMISSIONS | others), **NAMES, death="dod", end="2020-01-31")
    stays = result[result["died"] == 0]
    assert stays["code"].tolist() == ["250.10", "250.1", "250.10"]
    assert set(stays["dose"]) == {"10-10-20"}
    assert result["grade"].dtype == grade.dtype


def by_plain_loop(frame, tolerance, end):
    rows = []
    for id, own in frame.groupby("id"):
        stays = []
        for part in own.sort_values(["in", "out"], kind="stable").to_dict("records"):
            if stays and part["in"] <= stays[-1]["out"] + tolerance:
                stays[-1]["out"] = max(stays[-1]["out"], part["out"])
                stays[-1]["icu"] |= part["icu"]
            else:
                stays.append(part)
        origin, discharge = stays[0]["in"], NAN
        for stay in stays:
            times = [stay["in"] - origin, stay["in"] - discharge, stay["out"] - stay["in"]]
            rows.append([id, *times, 0, 0, stay["icu"], stay["age"]])
            discharge = stay["out"]
        death = own["death"].max()
        close, flags = (end, [NAN, 1]) if np.isnan(death) else (max(death, discharge), [1, 0])
        day = close - origin + (close == stays[-1]["in"]) / 86_400
        rows.append([id, day, close - discharge, NAN, *flags, NAN, NAN])
    return rows


@pytest.mark.parametrize("tolerance", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_against_a_plain_loop(seed, tolerance):
    rng, n = np.random.default_rng(seed), 400
    frame = pd.DataFrame({"id": rng.integers(80, size=n), "in": rng.integers(40, size=n)})
    frame["out"] = frame["in"] + rng.choice([0, 1, 2, 15], n)
    frame["icu"], frame["age"] = rng.integers(2, size=n), rng.normal(size=n)
    death = frame.groupby("id")["in"].transform("max") + frame["id"] % 4
    frame["death"] = death.where(rng.random(n) < 0.2)
    result = episodes(frame, **NAMES, death="death", end=60, tolerance=tolerance)
    assert_allclose(result.drop(columns="in"), by_plain_loop(frame, tolerance, 60), atol=1e-12)
    assert_times_increase(result)


@pytest.mark.parametrize("name", ["mimic3_demo", "mimic4_demo"])
def test_mimic(reference, name):
    facts = json.loads((reference / "admissions.json").read_text())[name]
    raw = pd.read_csv(reference / f"{name}_admissions.csv")
    result = episodes(
        raw, id="subject_id", start="admittime", stop="dischtime", death="hospital_expire_flag"
    )
    counts = result.attrs["counts"]
    assert [counts[key] for key in ("admissions", "subjects", "deaths", "transfers_merged")] == [
        facts[key] for key in ("rows", "subjects", "died", "gap_zero")
    ]
    visits = pd.read_csv(reference / f"{name}_visits.csv")
    how = {"id": "first", "day": "first", "gap": "max", "stay": "sum", "icu": "max"}
    merged = visits.groupby((visits["gap"] != 0).cumsum()).agg(how)
    living = result[result["died"] == 0].rename(columns={"subject_id": "id"})
    assert_allclose(living[list(how)], merged, rtol=0, atol=2e-6)
    assert set(result["subject_id"][result["died"] == 1]) == set(visits["id"][visits["died"] == 1])
    assert_times_increase(result.rename(columns={"subject_id": "id", "admittime": "in"}))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"out": ["2020-01-02"] * 4}, {}, "Subject 'a', row 1, column 'out'.*before.*1 other"),
        ({"out": [None] * 4}, {}, "row 0, column 'out'.*blank.*3 other"),
        ({"in": [""] * 4}, {}, "row 0, column 'in'.*blank"),
        ({"out": [1, 2, 3, 4]}, {}, "is a number, but the rows' times are dates"),
        ({"out": ["2021-01-01T00:00Z"] * 4}, {}, "has a time zone"),
        ({"dod": [None, None, "2020-01-09", None]}, {}, "row 1, column 'in'.*after.*death"),
        ({"dod": [0, 1, 1, 1]}, {}, "row 1, column 'in'.*after.*death.*Flag only"),
        ({"dod": [0, 2, 0, 0]}, {}, "row 1, column 'dod'.*yes/no"),
        ({"dod": [None, "2020-02-01", "2020-02-02", None]}, {}, "row 2, column 'dod'.*conflicts"),
        ({}, {"end": "2020-01-01"}, "Subject 'b', row 0, column 'out'.*after the end"),
        ({}, {"end": "2020-01-15"}, "Subject 'a'.*died after the end"),
        ({}, {"end": 100}, "`end` is 100: this is a number"),
        ({"last": [None] * 4}, {"end": "last"}, "Subject 'b'.*no end of study"),
        ({"last": [None] * 4}, {"end": "Last"}, "Did you mean 'last'"),
        ({"stay": [1, 2, 3, 4]}, {}, "'stay' would clash"),
        ({"died": [0] * 4}, {}, "'died' would clash.*pass it as `death`"),
        ({}, {"end": None}, "'dod' holds times of death, which need `end`"),
        ({"dod": [None, None, dt.date(2020, 2, 1), None]}, {"end": None}, "need `end`"),
        ({}, {"tolerance": -1}, "`tolerance` is -1"),
    ],
)
def test_errors(changes, options, message):
    with pytest.raises(DataError, match=message):
        episodes(ADMISSIONS | changes, **NAMES, death="dod", **{"end": "2021-01-01"} | options)
