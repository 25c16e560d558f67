"""A fit remembers how its data were read, and reads a new file alike unless that differs."""

import dataclasses
import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

import copulahmm_jax as ch

ROLES = {"id": "id", "time": "t"}
SAVED = Path(__file__).parents[1] / "fixtures" / "fit_format_1.json"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content, name="new.csv"):
    if isinstance(content, dict):
        with pd.ExcelWriter(name := Path(name).with_suffix(".xlsx")) as book:
            for sheet, values in content.items():
                table = pd.DataFrame({"id": 1, "t": range(len(values)), "x": values})
                table.to_excel(book, sheet_name=sheet, index=False)
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def fit_to(panel):
    """A fit that was made on this panel, after a trip through a file."""
    fit = dataclasses.replace(ch.load(SAVED), roles=panel.roles, reading=panel.reading)
    ch.save(fit, "fit.json")
    return ch.load("fit.json")


def fit_after(content, **options):
    return fit_to(ch.read_panel(write(content, "old.csv"), **ROLES, **options))


def test_a_saved_fit_reads_its_own_file_again():
    path = write("id,t,x,w\n1,0,1.5,2\n1,1,-999,2\n2,0,4,1\n2,1,-999.00,1\n2,2,3,1\n")
    table = ch.read_table(path, missing=[-999]).query("t < 5")
    data = ch.Panel.from_frame(table, **ROLES, weight="w").subset([1, 2])
    ch.save(ch.fit(ch.HMM(ch.Joint({"x": ch.Normal()}), 1), data), "fit.json")
    fit = ch.load("fit.json")
    assert fit.reading == {"missing": ["-999"]}
    assert fit.with_data(fit.read_panel(path)).reading == fit.reading
    with pytest.raises(ch.DataError, match=r"fit\.read_panel\(path\)"):
        fit.with_data(ch.read_panel(path, **fit.roles))
    assert fit.read_panel(write("id,t,x\n7,0,1\n")).roles == ROLES


def test_what_the_cells_mean_holds_for_any_file_unless_told_otherwise():
    fit = fit_after("id,t,x,Code\n1,0,-9,1.10\n", missing=["-9", "?"], text=["code"])
    path = write("ID;T;X;CODE\n1;0;-9,0;2.50\n1;1;?;2.7\n1;2;0,5;2.7\n")
    assert_array_equal(fit.read_panel(path).numbers("x"), [np.nan, np.nan, 0.5])
    assert fit.read_panel(path).to_frame().CODE[0] == "2.50"
    assert fit.read_panel(path, missing=["?"]).numbers("x")[0] == -9
    assert fit.read_panel(path, text=False).to_frame().CODE[0] == 2.5
    pd.DataFrame({"id": 1, "t": [0, 1], "x": [-9, 1]}).to_parquet("new.parquet")
    assert_array_equal(fit.read_panel("new.parquet").numbers("x"), [np.nan, 1])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id\tt\tx\n1\t0\t1,250\n", 1.25),
        ("id\tt\tx\n1\t0\t1.250\n", 1250),
        ("id\tt\tx\n1\t0\t1.250\n1\t1\t0.5\n", 1.25),
        ("id,t,x\n1,0,1.255\n", 1.255),
        ({"a": [1.25]}, 1.25),
        ("id\tt\tx\ty\n1\t0\t1,250\t0.5\n", None),
        ('id,t,x\n1,0,"1,250"\n', None),
        ({"a": ["1,250"]}, None),
    ],
)
def test_the_decimal_mark_holds_only_for_a_file_that_is_saved_alike(content, expected):
    fit = fit_after("id\tt\tx\n1\t0\t1,234\n", decimal=",")
    if expected is None:
        with pytest.raises(ch.DataError, match="decimal="):
            fit.read_panel(write(content))
    else:
        assert fit.read_panel(write(content)).numbers("x")[0] == expected


@pytest.mark.parametrize(
    ("content", "days"),
    [
        ("id,t\n1,01.02.2021\n1,02.02.2021\n", 1),
        ("id,t\n1,01.02.2021\n1,01.13.2021\n", 11),
        ("id,t\n1,2021-01-02\n1,2021-02-02\n", 31),
        ("id,t\n1,01/02/2021\n1,02/02/2021\n", None),
        ("id;t\n1;01.02.2021\n1;02.02.2021\n", None),
        ("id,t,left\n1,01.02.2021,12.31.2021\n1,02.02.2021,\n", None),
    ],
)
def test_the_date_order_holds_only_for_a_file_that_is_saved_alike(content, days):
    fit = fit_after("id,t\n1,03.04.2021\n", date_order="dmy")
    if days is None:
        with pytest.raises(ch.DataError, match="date_order="):
            fit.read_panel(write(content))
    else:
        assert np.diff(fit.read_panel(write(content)).time) == days


@pytest.mark.parametrize(
    ("name", "fitted", "new"),
    [
        *(("Иван", "cp1251", new) for new in ("cp1251", "utf-8", "utf-8-sig", "utf-16")),
        ("山田太郎", "shift_jis", "shift_jis"),
        ("Zoë", "utf-32-le", "utf-32-le"),
        ("Zoës", "utf-16", "cp1252"),
        ("Zoë", "utf-8", "cp1252"),
    ],
)
def test_the_encoding_holds_only_for_a_file_that_is_not_unicode(name, fitted, new):
    content = f"id,t\n{name},0\n"
    fit = fit_after(content.encode(fitted), encoding=fitted)
    assert fit.read_panel(write(content.encode(new))).ids.tolist() == [name]


def test_a_file_in_two_encodings_is_still_refused():
    fit = fit_after("id,t\nИван,0\n".encode("cp1251"), encoding="cp1251")
    with pytest.raises(ch.DataError, match="row 3 is not in UTF-8"):
        fit.read_panel(write("id,t\nИван,0\n".encode() + "Иван,1\n".encode("cp1251")))


def test_stata_s_encoding_is_remembered_in_the_same_way():
    garbled = "Иван".encode("cp1251").decode("latin-1")
    pd.DataFrame({"id": [garbled], "t": 0}).to_stata("old.dta", version=114)
    pd.DataFrame({"id": ["Иван"], "t": 0}).to_stata("new.dta", version=118)
    fit = fit_to(ch.read_panel("old.dta", **ROLES, encoding="cp1251"))
    assert [fit.read_panel(name).ids[0] for name in ("old.dta", "new.dta")] == ["Иван"] * 2


def test_a_workbook_s_sheet_and_mark_settle_only_what_is_open():
    fit = fit_after({"a": [1], "b": ["1,234"]}, sheet="b", decimal=",")
    assert fit.read_panel("old.xlsx").numbers("x") == 1.234
    assert fit.read_panel("old.xlsx", sheet="a").numbers("x") == 1
    for content in ({"c": [5]}, "id,t,x\n1,0,5\n"):
        assert fit.read_panel(write(content)).numbers("x") == 5
    with pytest.raises(ch.DataError, match="sheet="):
        fit.read_panel(write({"c": [5], "d": [6]}))


def test_the_numbers_behind_labels_are_read_again():
    table, labels = pd.DataFrame({"id": 1, "t": [0, 1], "x": [1, 2]}), {"x": {1: "a", 2: "b"}}
    pyreadstat.write_sav(table, "old.sav", variable_value_labels=labels)
    with pytest.raises(ch.DataError, match="value_labels=False"):
        ch.read_panel("old.sav").numbers("x")
    fit = fit_to(ch.read_panel("old.sav", **ROLES, value_labels=False))
    assert fit.read_panel("old.sav").numbers("x").tolist() == [1, 2]


@pytest.mark.parametrize(
    "end", ["last", "2021-01-11", datetime.date(2021, 1, 11), pd.Timestamp("2021-01-11"), 20210111]
)
def test_follow_up_is_closed_again_if_the_file_has_its_columns(end):
    path = write("id,t,dead,last\n1,2021-01-01,2021-01-05,2021-01-11\n2,2021-01-01,,2021-01-11\n")
    table = ch.follow_up(ch.read_table(path), **ROLES, death="dead", end=end)
    fit = fit_to(fitted := ch.Panel.from_frame(table, **ROLES))
    table.to_csv("followed.csv", index=False)
    for panel in (fit.read_panel(path, columns=[]), fit.read_panel("followed.csv")):
        assert_array_equal(panel.time - panel.time[0], [0, 4, 0, 10])
        assert_array_equal(panel.censored, fitted.censored)
    assert fit.read_panel(path, end="2021-01-21").waits[-1] == 20
    assert len(fit.read_panel(path, death=None, end=None)) == 2
    assert len(fit.read_panel(write("id,t\n1,2022-01-01\n"))) == 1


def test_deaths_without_their_column_of_ends_are_refused():
    visits = {"id": [1, 2], "t": [0, 0], "dead": [1, 0], "last": [3, 3]}
    fit = fit_to(
        ch.Panel.from_frame(ch.follow_up(visits, **ROLES, death="dead", end="last"), **ROLES)
    )
    with pytest.raises(ch.DataError, match="no column 'last'"):
        fit.read_panel(write("id,t,dead\n1,0,0\n"))


def test_declined_closing_rows_stay_declined():
    content = "id,t,died,censored\n1,0,0,0\n1,1,0,1\n"
    assert fit_after(content, censored=False).read_panel("old.csv").closing is None
    assert fit_after(content).read_panel("old.csv").closing is not None


@pytest.mark.parametrize(
    "reading",
    [[], {"colour": "red"}, {"missing": "-9"}, {"decimal": ";"}, {"sheet": 1}, {"censored": 0}],
)
def test_a_damaged_record_of_the_reading_is_refused(reading):
    document = json.loads(SAVED.read_text("utf-8"))
    document["fit"]["reading"] = reading
    with pytest.raises(ch.ModelError, match=r"fit\.reading"):
        ch.load(write(json.dumps(document), "fit.json"))
