"""Blank covariates that take the subject's last value, against pandas."""

import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch

COLUMNS = ["dose", "arm", "grade"]


@pytest.fixture
def table():
    rng, size = np.random.default_rng(0), 120
    table = pd.DataFrame({"id": rng.integers(15, size=size), "day": rng.permutation(size)})
    grade = pd.Categorical(rng.choice(["low", "high"], size), ["low", "high"])
    table = table.assign(
        dose=rng.integers(99, size=size) / 4, arm=rng.choice(["a", "b"], size), grade=grade
    )
    return table.assign(**{name: table[name].where(rng.random(size) < 0.5) for name in COLUMNS})


def assert_filled(panel, table):
    expected = table.sort_values("day").groupby("id")[COLUMNS].ffill().sort_index()
    found = panel.to_frame(COLUMNS).astype(object).fillna("")
    assert found.to_numpy().tolist() == expected.astype(object).fillna("").to_numpy().tolist()


@pytest.mark.parametrize("kind", ["pandas", "polars", "pyarrow", "dict", "file"])
def test_blanks_are_filled_within_subjects_in_order_of_time(kind, table, tmp_path):
    if kind == "file":
        table.to_csv(tmp_path / "a.csv", index=False)
        table = pd.read_csv(tmp_path / "a.csv")
        panel = ch.read_panel(tmp_path / "a.csv", id="id", time="day")
    else:
        convert = {
            "pandas": lambda: table,
            "polars": lambda: pytest.importorskip("polars").from_pandas(table),
            "pyarrow": lambda: pytest.importorskip("pyarrow").table(table),
            "dict": lambda: {name: column.to_numpy() for name, column in table.items()},
        }
        panel = ch.Panel.from_frame(convert[kind](), id="id", time="day")
    filled = panel.carry_forward("dose").carry_forward(COLUMNS)
    assert_filled(filled, table)
    assert filled.reading["carry_forward"] == COLUMNS
    assert panel.is_blank("dose").sum() == table["dose"].isna().sum()
    assert_filled(panel.subset([3, 7]).carry_forward(COLUMNS), table[table["id"].isin([3, 7])])
    assert_filled(panel.hold_back(1).carry_forward(COLUMNS), table)


def test_a_filled_column_is_not_scored(table):
    panel = ch.Panel.from_frame(table, id="id", time="day").carry_forward("dose")
    with pytest.raises(ch.DataError, match="scores 'dose'"):
        ch.prepare(ch.HMM(ch.Joint({"dose": ch.Normal()}), 1), panel)
