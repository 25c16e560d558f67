import io
import subprocess
import sys

import matplotlib as mpl
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure

import copulahmm_jax as ch

# Parsed as maths, this would raise when it is drawn.
AWKWARD = "$x_$"


def selection_of(names, states, bic, criterion="bic"):
    bic = np.array(bic, float)
    columns = {"n_states": states, "aic": bic - 5, "bic": bic, "icl": bic + 5}
    table = pd.DataFrame(columns, pd.Index(names, tupleize_cols=False))
    return ch.Selection(table, {}, criterion, "visits", names[np.nanargmin(bic)])


def drawn(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes[0]


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_criteria_are_drawn_in_order_of_states():
    ax = drawn(selection_of(["c", "a", "b"], [4, 2, 3], [np.nan, 30, 20], "icl").plot())
    assert texts(ax.get_legend().get_texts()) == ["AIC", "BIC", "ICL", "best by ICL"]
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[2, 30], [3, 20], [4, np.nan]])
    assert ax.collections[0].get_offsets().tolist() == [[3, 25]]
    assert texts(ax.get_xticklabels()) == ["2", "3", "4\nfailed"]


def test_families_by_states_make_a_heat_map():
    names = [("EEA", 2), ("EEA", 3), (AWKWARD, 2), (AWKWARD, 3)]
    ax = drawn(selection_of(names, [2, 3, 2, 3], [1510, 10, 12.5, np.nan]).plot())
    assert texts(ax.get_yticklabels()) == ["EEA", AWKWARD]
    assert texts(ax.texts) == ["1,500", "best", "2.5", "failed"]
    np.testing.assert_array_equal(ax.images[0].get_array().data, [[1500, 0], [2.5, np.nan]])


@pytest.mark.parametrize(
    ("names", "families"),
    [
        (["EEA-3", "3_VVA"], ["EEA", "VVA"]),
        (["gamma, k=3", "normal (3 states)"], ["gamma", "normal"]),
        (["AR3-3", "t13 df 3.5"], ["AR3", "t13 df 3.5"]),
        ([("VVA", 3, 3), (3, "EEA", 1)], ["VVA, 3", "EEA, 1"]),
        (["EEA-3", "EEA_3"], ["EEA-3", "EEA_3"]),
        ([3, "3"], ["0: 3", "1: '3'"]),
    ],
)
def test_a_family_is_a_name_without_its_state_count(names, families):
    ax = selection_of(names, [3, 3], [1, 2]).plot().axes[0]
    assert texts(ax.get_yticklabels()) == families


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_scatter_has_a_panel_for_each_level_and_leaves_missing_values_out(table):
    frame = table({AWKWARD: [1, 2, None, 4, 5], "y": [5, 6, 7, 8, 9], "$_$": [1, 0, 0, 1, None]})
    figure = ch.plot.scatter(frame, AWKWARD, "y", by="$_$", labels={"y": "Stay"})
    drawn(figure)
    first, second = figure.axes
    assert second.collections[0].get_offsets().tolist() == [[1, 5], [4, 8]]
    assert (first.get_xlabel(), first.get_ylabel()) == (AWKWARD, "Stay")
    assert first.get_xlim() == second.get_xlim()
    top, side = second.child_axes
    assert top.get_title() == "$_$ = 1: 2 rows"
    assert top.patches[0].get_data().values.sum() == 2
    assert side.patches[0].get_data().values.sum() == 2


def test_scatter_names_what_is_wrong():
    frame = pd.DataFrame({"x": range(20), "text": "a", "blank": np.nan})
    for y, by, message in [
        ("y", None, "no column 'y'"),
        ("text", None, "not a number"),
        ("blank", None, "No row has a value"),
        ("x", "x", "20 levels"),
    ]:
        with pytest.raises(ch.DataError, match=message):
            ch.plot.scatter(frame, "x", y, by=by)
    with pytest.raises(ValueError, match="2 panels"):
        ch.plot.scatter(frame[:2], "x", "x", by="x", ax=Figure().subplots())


def test_given_axes_are_used_and_no_setting_changes():
    before, figure = mpl.rcParams.copy(), Figure()
    axes = figure.subfigures(1, 2)[0].subplots(1, 3)
    assert ch.plot.scatter({"x": [1.5], "y": [2]}, "x", "y", ax=axes[0]) is figure
    assert selection_of([2], [2], [1]).plot(axes[1]) is figure
    assert selection_of(["a", "b"], [2, 2], [1, 1]).plot(axes[2]) is figure
    drawn(figure)
    assert all(ax.has_data() for ax in axes)
    assert dict.__eq__(mpl.rcParams, before)


def test_heavy_libraries_load_late_and_pyplot_never():
    script = """
import sys, copulahmm_jax as ch
assert not {"matplotlib", "pandas", "cyclopts", "jinja2"} & set(sys.modules)
assert ch.plot.scatter({"x": [1, 2]}, "x", "x")._repr_png_().startswith(b"\\x89PNG")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
