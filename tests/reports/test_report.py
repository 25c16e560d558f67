import base64
import dataclasses
import io
import os
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import copulahmm_jax as ch
from copulahmm_jax.reports import blocks, checks, residuals, sections
from copulahmm_jax.reports.naming import places
from tests.plot.cohort import END, IDS, LEVEL, X, Y, fit, table

TITLE = "</title><img src=x> é"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.words, self.tables = Counter(), [], [], {}
        self.place = None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes
        self.place = self.place if tag in ("small", "i") else tag
        if tag == "table":
            self.rows = self.tables[self.caption] = []
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.place = self.place if tag in ("small", "i") else None

    def handle_data(self, text):
        self.words.append(text)
        if self.place in ("h3", "summary"):
            self.caption = text
        elif self.place in ("th", "td"):
            self.rows[-1][-1] += text

    def table(self, caption):
        return {label: cells for label, *cells in self.tables[caption]}


def numbers(cell):
    words = cell.replace("−", "-").replace(",", "").split()
    return [float(word) for word in words if word != "to"]


def selection():
    best = fit()
    scores = {
        name: [getattr(best, name), np.nan] for name in ("log_likelihood", "aic", "bic", "icl")
    }
    columns = {"n_states": [2, 3], "n_parameters": [12, 20], **scores, "delta": [0, np.nan]}
    columns |= {"converged": [True, False], "warnings": 0, "error": ["", "<script> is blank"]}
    return ch.Selection(pd.DataFrame(columns, IDS[:2]), {IDS[0]: best}, "bic", "visits", IDS[0])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    ch.report(selection(), path, title=TITLE, subjects=IDS[:1])
    return path


@pytest.fixture(scope="module")
def page(path):
    return Page(path.read_text(encoding="utf-8"))


@pytest.fixture
def without_figures(monkeypatch):
    for module in (sections, checks, residuals):
        monkeypatch.setattr(module, "image", lambda caption, *_: blocks.Text(caption))


def check_that_names_stay_text(page):
    assert not {"script", "b"} & set(page.tags)
    assert page.tags["img"] == 10
    assert page.words.count(TITLE) == 2
    assert {X, Y, f"{LEVEL} = <b>", END, f"Subject {IDS[0]}"} <= set(page.words)


def test_the_page_is_whole_and_stands_alone(page, path):
    check_that_names_stay_text(page)
    sections = ["data", "model", "selection", "estimates", "figures", "checks", "versions"]
    assert [value for name, value in page.attributes if name == "id"] == sections
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert all(link.startswith(("#", "data:")) for link in links)
    for link in (link for link in links if link.startswith("data:image/png")):
        assert np.std(Image.open(io.BytesIO(base64.b64decode(link.partition(",")[2])))) > 10
    assert os.listdir(path.parent) == [path.name]


def test_the_tables_hold_the_data_and_the_estimates(page):
    living = table()[table()[END] == 0]
    missing, mean, spread, median, *_ = page.table("Measurements")[Y]
    assert missing.startswith(f"{living[Y].isna().sum()} (")
    found = numbers(f"{mean} {spread} {median}")
    np.testing.assert_allclose(found, living[Y].agg(["mean", "std", "median"]), rtol=5e-3)
    assert page.table("The cohort")[f"Subjects who end in {END}"][0].startswith(
        f"{table()[END].sum()} ("
    )

    known = fit().parameters().set_index("name")[["estimate", "lower", "upper"]]
    emitted, moves = page.table("What each state emits"), page.table("Transition probabilities")
    for cell, name in [
        (emitted[f"{X} loc"][1], f"emission.margins[{X!r}].loc[1]"),
        (*emitted[f"{X} scale"], f"emission.margins[{X!r}].scale[:]"),
        (emitted[f"P({LEVEL} = <b>)"][0], f"emission.margins[{LEVEL!r}].probs[0, 1]"),
        (moves["state 1"][0], "transitions.matrix[1, 0]"),
        (moves["state 0"][2], "transitions.matrix[0, 2]"),
    ]:
        np.testing.assert_allclose(numbers(cell), known.loc[name], rtol=5e-3)
    stay = numbers(page.table("Mean length of one stay in a state")["Visits"][1])
    np.testing.assert_allclose(stay, 1 / (1 - known.loc["transitions.matrix[1, 1]"]), rtol=0.01)


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on the PATH")
def test_chromium_shows_every_figure_and_runs_nothing(path, tmp_path):
    # A page of the test's own holds the report in a frame, and says what the browser made of it.
    probe = tmp_path / "probe.html"
    probe.write_text(
        f"""<iframe src="{path.as_uri()}" width="400" onload="
            const page = this.contentDocument, root = page.documentElement;
            document.body.dataset.found = [
                [...page.images].filter(image => image.naturalWidth > 0).length,
                root.scrollWidth <= root.clientWidth,
                getComputedStyle(page.querySelector('table')).borderCollapse,
            ];
            document.body.replaceChildren(page.querySelector('title'), ...page.body.children);
        "></iframe>""",
        encoding="utf-8",
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", probe.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    page = Page(done.stdout)
    assert ("data-found", "10,true,collapse") in page.attributes
    check_that_names_stay_text(page)


def test_an_unconverged_fit_says_so_and_names_no_subject(tmp_path, without_figures):
    stopped = dataclasses.replace(fit(), converged=False, warnings=["It <i>stopped."])
    ch.report(stopped, tmp_path / "report.html", labels={X: "FEV1"})
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    text = " ".join(page.words)
    assert "NOT CONVERGED" in text and "It <i>stopped." in text and "no standard errors" in text
    found = numbers(" ".join(page.table("What each state emits")["FEV1 loc"]))
    np.testing.assert_allclose(found, fit().model.emission.margins[X].loc, rtol=1e-3)
    assert "One subject" in text and not any(name in text for name in (IDS[0], "p1"))


def test_a_report_that_fails_leaves_the_old_one(tmp_path, monkeypatch):
    path = tmp_path / "report.html"
    path.write_text("old")
    for arguments, options, error, message in [
        ((fit().model, path), {}, ch.ModelError, "result of fit"),
        ((dataclasses.replace(fit(), data=None), path), {}, ch.DataError, "with_data"),
        ((fit(), path), {"subjects": ["nobody"]}, ch.DataError, "no subject"),
        ((fit(), path), {"intervals": "exact"}, ch.ModelError, "intervals must"),
        ((fit(), tmp_path), {}, ch.ModelError, "folder"),
        ((fit(), tmp_path / "no" / "report.html"), {}, FileNotFoundError, "report.html"),
    ]:
        with pytest.raises(error, match=message):
            ch.report(*arguments, **options)
    monkeypatch.setattr(ch.plot, "transitions", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ch.report(fit(), path)
    assert path.read_text() == "old" and os.listdir(tmp_path) == [path.name]


def test_a_figure_that_cannot_be_drawn_is_explained():
    block = blocks.image("Margins", "", lambda: ch.plot.margins(fit().model))
    assert block.text.startswith("Margins: not drawn. This needs data")


def test_parameters_are_named_in_the_users_words():
    pair = ch.Joint({"gap": ch.Rounded(ch.Gamma()), "stay": ch.Gamma()}, ch.GaussianCopula())
    emission = ch.Product(
        ch.Gated("icu", {"no": pair, "yes": pair}),
        ch.MultivariateNormal(["a", "b"], "EEI"),
        ch.Missingness(["a", "b"], by="column"),
    )
    found, first = places(ch.HMM(emission, 2), {"icu": "ICU"}), "emission.emissions[0]"
    for path, index, label in [
        (f"{first}.probs", ["1"], "P(ICU = yes)"),
        (f"{first}.branches['no'].margins['gap'].margin.rate", [], "ICU = no: gap rate"),
        (
            f"{first}.branches['yes'].copula.correlation",
            ["1", "0"],
            "ICU = yes: copula correlation of stay and gap",
        ),
        ("emission.emissions[1].loc", ["1"], "loc of b"),
        ("emission.emissions[1].d_factor", [":"], "d_factor of all"),
        ("emission.emissions[2].chances", ["1", "0"], "P(missing b)"),
    ]:
        assert found[path].label(index, {"icu": "ICU"}) == label


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.09996, "0.100"),
        (-12345.6, "−12,346"),
        (1.234e-7, "1.23e−07"),
        (np.inf, "∞"),
        (np.nan, ""),
    ],
)
def test_numbers_keep_three_digits(value, text):
    assert blocks.number(value) == text
