"""What needs no compiled code: the models that options describe, and every refusal."""

import os
import re
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch
from copulahmm_jax.cli import cache, plan

VISITS = """id,day,gap,stay,age,ward,died,open
a,0,,2,70,A,0,0
a,5,3,1.5,70,B,0,0
a,9,0,4,70,A,1,0
b,0,,7,81,B,0,0
b,30,23,3,81,B,0,1
"""


@pytest.fixture
def visits(run):
    Path("visits.csv").write_text(VISITS)


def test_every_model_in_the_manual_suits_its_data(page, export, commands, run, selected):
    recipes = re.findall(r"\| `(--margin .*)` \|", page)
    assert len(recipes) >= 10
    episodes = commands["episodes"].replace("export.csv", str(export))
    for recipe in recipes:
        assert run(episodes).code == 0
        table = pd.read_csv("visits.csv", dtype=str, keep_default_na=False)
        if "--after-visit" in recipe:
            table = table.assign(died=table["died"].shift(-1, fill_value="0")).query("stay != ''")
        if "--rounded" in recipe:
            table["stay"] = np.ceil(pd.to_numeric(table["stay"]))
        table.to_csv("visits.csv", index=False)
        models, panel, _ = selected(f"fit visits.csv --id patient --time admitted {recipe}")
        assert len(ch.prepare([*models.values()][-1], panel).ids) == table["patient"].nunique()


def _block(margin, copula=None):
    return ch.Joint({"gap": margin, "stay": ch.Gamma()}, copula)


_GAP = ch.Censored(ch.ZeroInflated(ch.Rounded(ch.Weibull(), 0.5, "up")), right_flag="open")
_PAPER = _block(ch.Exponential(), ch.GaussianCopula())
_SLOPES = ch.linear("age", coefficients=ch.shared())
_STAY = ch.Joint({"stay": ch.Gamma()})
MODELS = {
    "--margin gap=exponential --margin stay=Gamma --copula gaussian --gate ward --endpoint died": (
        ch.HMM(ch.Gated("ward", {"A": _PAPER, "B": _PAPER}), 2, endpoints=["died"])
    ),
    "--margin gap=weibull --margin stay=gamma --rounded gap=0.5:up --zero-inflated gap "
    "--right-censored gap=open --after-visit died": (
        ch.HMM(_block(_GAP), 2, endpoints=[ch.Endpoint("died", after_visit=True)])
    ),
    "--margin gap=normal --margin stay=gamma --copula clayton --flip stay --clock gap": ch.HMM(
        _block(ch.Normal(), ch.Rotated(ch.ClaytonCopula(), [False, True])), 2, clock="gap"
    ),
    "--margin stay=normal --margin ward=categorical --margin gap=normal --structure eva --bands 1 "
    "--levels ward=B,A --missingness column": ch.HMM(
        ch.Product(
            ch.Product(
                ch.MultivariateNormal(["stay", "gap"], "EVA", 1),
                ch.Joint({"ward": ch.Categorical(levels=["B", "A"])}),
            ),
            ch.Missingness(["stay", "ward", "gap"], by="column"),
        ),
        2,
    ),
    "--margin gap=exponential --endpoint died --at-entry gap --continuous-time "
    "--moves next": ch.HMM(
        ch.Joint({"gap": ch.Exponential()}),
        transitions=ch.ContinuousTime(allowed=[[1, 1, 1], [0, 1, 1], [0, 0, 1]]),
        endpoints=[ch.Endpoint("died", emission=ch.Joint({"gap": ch.Exponential()}))],
    ),
    "--margin stay=normal --margin-covariates stay=age --margin-covariates stay.scale=age "
    "--shared-effects --transition-covariates ward --initial-covariates age": ch.HMM(
        ch.Joint({"stay": ch.Normal(_SLOPES, _SLOPES)}),
        2,
        ch.Initial(formula="age"),
        ch.Transitions(formula="ward"),
    ),
    "--margin ward=ordinal --levels ward=B,A --margin-covariates 'ward=lag(stay)'": ch.HMM(
        ch.Joint({"ward": ch.Ordinal(ch.linear("lag(stay)"), levels=["B", "A"])}), 2
    ),
    "--margin stay=gamma --dwell negative-binomial": ch.HMM(
        _STAY, 2, transitions=ch.SemiMarkov(ch.NegativeBinomial())
    ),
    "--margin stay=gamma --dwell weibull --moves next": ch.HMM(
        _STAY, 2, transitions=ch.SemiMarkov(ch.Rounded(ch.Weibull()), allowed=[[0, 1], [0, 0]])
    ),
    "--margin stay=gamma --continuous-time --phases 2,1 --cuts 4,8": ch.HMM(
        _STAY, 2, transitions=ch.ContinuousTime(cuts=[4, 8], phases=[2, 1])
    ),
    "--known-state open --continuous-time --after-visit died --moves '0->1, *->died' "
    "--transition-covariates '* -> died=I(age>=75) + ward' --transition-covariates age": ch.HMM(
        None,
        2,
        transitions=ch.ContinuousTime(
            allowed=[[0, 1, 1], [0, 0, 1]], formula={"*->died": "I(age>=75) + ward", "*->*": "age"}
        ),
        endpoints=[ch.Endpoint("died", after_visit=True)],
    ),
    "--margin stay=gamma --classes 3 --varying emission,initial --class-covariates age": (
        ch.LatentClasses(ch.HMM(_STAY, 2), 3, ["initial", "emission"], "age")
    ),
    "--margin stay=normal --margin-covariates 'stay=age + (1 | id)' "
    "--transition-covariates '0->1=(1 | id)'": ch.HMM(
        ch.Joint({"stay": ch.Normal(ch.linear("age + (1 | id)", random=ch.shared()))}),
        2,
        transitions=ch.Transitions(ch.linear({"0->1": "(1 | id)"}, random=ch.shared())),
    ),
    "--margin stay=normal --margin-covariates 'stay=(1 | id)' --random-by-state": ch.HMM(
        ch.Joint({"stay": ch.Normal(ch.linear("(1 | id)"))}), 2
    ),
}


@pytest.mark.parametrize("options", MODELS)
def test_options_describe_the_model_that_python_would(options, visits, selected):
    models, _, _ = selected(f"fit visits.csv --id id --time day --states 2 {options}")
    assert eqx.tree_equal(models, {2: MODELS[options]})


def test_every_family_and_copula_can_be_named(visits, selected):
    for family, name in plan.FAMILIES.items():
        options = f"--margin stay={family} --margin-covariates stay=age"
        models, _, _ = selected(f"fit visits.csv {options} --states 1")
        assert type(models[1].emission.margins["stay"]) is getattr(ch, name)
    models, panel, options = selected(
        "fit visits.csv --id id --weight age --margin gap=t --margin stay=gamma --copula all "
        "--states 2,4:5 --criterion cv --folds 3 --count subjects --restarts 3 --penalty 0"
    )
    assert [*models] == [(copula, size) for copula in plan.COPULAS for size in (2, 4, 5)]
    assert panel.roles == {"id": "id", "weight": "age"}
    wanted = {
        "criterion": "cv",
        "folds": 3,
        "n": "subjects",
        "restarts": 3,
        "penalty": 0,
        "seed": 0,
    }
    assert options.items() >= wanted.items()


def test_classes_and_roles_reach_the_search(visits, selected):
    models, panel, _ = selected(
        f"{FIT} --classes 1:2 --continuous-time --phases 1,2 --exact all --carry-forward gap"
    )
    assert [*models] == [("1-class", 2), ("2-class", 2)]
    assert [type(model) for model in models.values()] == [ch.HMM, ch.LatentClasses]
    assert (panel.roles["exact"], panel.reading["carry_forward"]) == (True, ["gap"])
    assert selected(f"{FIT} --continuous-time --exact open")[1].roles["exact"] == "open"


FIT = "fit visits.csv --id id --time day --margin stay=gamma"


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("dmeo", 2, "dmeo"),
        ("demo --seed -1", 2, "seed"),
        ("demo --colour", 2, "colour"),
        ("demo --out visits.csv", 1, "is a file"),
        ("demo --out visits.csv/below", 1, "Cannot write"),
        ("demo --out taken", 1, "Cannot replace"),
        ("fit visits.csv", 2, "--margin stay=gamma"),
        ("fit none.csv --margin a=gamma", 1, "no file 'none.csv'"),
        ("fit taken --margin a=gamma", 1, "Is a directory"),
        (f"{FIT} --margin gap", 2, "COLUMN=FAMILY"),
        (f"{FIT} --margin gap=gama", 2, "Did you mean gamma?"),
        (f"{FIT} --margin stay=normal", 2, "twice"),
        (f"{FIT} --states 6:2", 2, "rising range"),
        (f"{FIT} --states 1:1000000", 2, "from 1 to 100"),
        (f"{FIT} --margin gap=gamma --states 1:100 --copula all", 2, "limit is 500"),
        (f"{FIT} --copula gaussian", 2, "two or more"),
        (f"{FIT} --structure VVA", 2, "COLUMN=normal"),
        (f"{FIT} --rounded stay=-1", 2, "positive"),
        (f"{FIT} --rounded gap", 2, "'stay'"),
        (f"{FIT} --at-entry stay", 2, "needs an --endpoint"),
        ("fit visits.csv --known-state open", 2, "--states 3"),
        ("fit visits.csv --endpoint died --states 2", 2, "--states 1"),
        (f"{FIT} --cuts 5", 2, "--cuts needs --continuous-time"),
        (f"{FIT} --exact all", 2, "--exact needs --continuous-time"),
        (f"{FIT} --continuous-time --cuts 5,,6", 2, "commas"),
        (f"{FIT} --continuous-time --cuts soon", 1, "--cuts is 'soon'"),
        (f"{FIT} --continuous-time --phases 2,0", 2, "as in 2,1"),
        (f"{FIT} --continuous-time --phases 2,1 --states 3", 2, "contradicts"),
        (f"{FIT} --continuous-time --dwell poisson", 2, "use --phases"),
        (f"{FIT} --dwell normal", 2, "negative-binomial"),
        (f"{FIT} --dwell poisson --transition-covariates age", 2, "takes no"),
        (f"{FIT} --moves 0->1", 2, "one number"),
        (f"{FIT} --states 2 --moves 0->1,1", 2, "not '1'"),
        (f"{FIT} --states 2 --moves 0->2", 1, "no state '2'"),
        (f"{FIT} --states 2 --moves 0->1 --after-visit died", 1, "*->died"),
        (f"{FIT} --transition-covariates 0->1:age", 2, "MOVE=FORMULA"),
        (f"{FIT} --transition-covariates age --transition-covariates ward", 2, "twice"),
        (f"{FIT} --transition-covariates gap", 1, "--carry-forward gap"),
        (f"{FIT} --transition-covariates 0->1=age", 2, "--states from 2"),
        (f"{FIT} --carry-forward agee", 1, "Did you mean 'age'?"),
        (f"{FIT} --continuous-time --moves next --phases 1,2", 1, "--phases must be 1"),
        (f"{FIT} --carry-forward stay", 1, "new observations"),
        (f"{FIT} --carry-forward day", 1, "has a role"),
        (f"{FIT} --varying emission", 2, "need --classes"),
        (f"{FIT} --random-by-state", 2, "random term"),
        (f"{FIT} --classes 2 --margin-covariates 'stay=(1 | id)'", 2, "no --classes"),
        (f"{FIT} --margin-covariates 'stay=(1 | id)' --random-by-state", 1, "leave out any --ran"),
        ("predict model.json visits.csv --forecast-steps 1 --intervals delta", 2, "--fitted-to F"),
        ("predict model.json visits.csv --fitted-to visits.csv", 2, "needs --forecast"),
        ("predict model.json visits.csv --forecast-steps 1 --fitted-to visits.csv", 1, "endpoint"),
        ("predict model.json visits.csv --time day --as-of 2021-01-01", 1, "--as-of is the date"),
        ("predict model.json visits.csv --time '' --as-of 3", 1, "with --time"),
        ("validate model.json visits.csv --landmarks 1", 2, "--horizons"),
        ("validate model.json visits.csv --landmarks 1 --horizons 0", 2, "positive"),
        ("validate model.json visits.csv --landmarks 1 --horizons 1", 1, "--death or --endpoint"),
        (f"{FIT} --tol nan", 2, "finite"),
        (f"{FIT} --margin-covariates stay.shape=age", 2, "concentration, rate"),
        (f"{FIT} --transition-covariates \"__import__('os')\"", 1, "formula"),
        (f"{FIT} --margin gapp=gamma", 1, "Did you mean 'gap'?"),
        (f"{FIT} --margin ward=normal", 1, "Subject 'a', row 2 of the file, column 'ward'"),
        (f"{FIT} --endpoint died", 1, "--after-visit 'died'; otherwise"),
        (f"{FIT} --margin gap=gamma", 1, "--zero-inflated"),
        (f"{FIT} --gate ward --levels ward=A", 1, "--levels"),
        ("fit dates.csv --time day --margin stay=gamma", 1, "--date-order dmy or --date-order mdy"),
        ("fit marks.csv --margin stay=gamma", 1, "--decimal . or --decimal ,"),
        ("predict visits.csv visits.csv", 1, "Cannot load"),
        ("predict blank.json visits.csv", 1, "not been fitted"),
        ("predict blank.json visits.csv --out a.xlsx", 2, "ends in .csv"),
        ("predict blank.json visits.csv --at age=1", 2, "needs --forecast"),
        ("predict model.json visits.csv", 1, "no column 'time'"),
        ("predict model.json visits.csv --forecast-times 30", 1, "--clock"),
        (
            "predict aged.json visits.csv --time day --forecast-steps 1 --at age=old",
            1,
            "--at age=old: this is not a number.\n",
        ),
        ("fit visits.csv --margin stay=gamma --end 40", 2, "need --id and --time"),
        ("episodes visits.csv --id id", 2, "--start"),
        ("episodes visits.csv --id id --start day --stop age --out b.csv", 1, "would clash"),
    ],
)
def test_a_fault_gets_one_line_and_leaves_nothing(command, code, message, visits, run):
    Path("taken/model.json").mkdir(parents=True)
    Path("dates.csv").write_text("day,stay\n01/02/2021,1\n01/03/2021,2\n")
    Path("marks.csv").write_text("day;stay\n1;1,234\n2;2,345\n")
    if command.startswith(("predict", "validate")):
        ch.save(ch.HMM(ch.Joint({"stay": ch.Gamma()}), 2), "blank.json")
        ch.save(ch.HMM(ch.Joint({"stay": ch.Exponential([1.0])}), 1, [1], [[1]]), "model.json")
        aged = ch.Exponential(ch.linear("age", [1.0], {"age": [0.01]}))
        ch.save(ch.HMM(ch.Joint({"stay": aged}), 1, [1], [[1]]), "aged.json")
    before = sorted(Path().rglob("*"))
    outcome = run(command)
    assert outcome.code == code and message in outcome.error
    assert outcome.error.startswith("copulahmm: ") and outcome.error.count("\n") == 1
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 1, "There is not enough memory. Use fewer rows or states."),
        (
            jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."),
            1,
            "There is not enough memory. Use fewer rows or states, or set JAX_PLATFORMS=cpu if a "
            "GPU is too full.",
        ),
        (
            KeyError("x"),
            70,
            "internal error (KeyError: 'x'). Set COPULAHMM_TRACEBACK=1 to see where.",
        ),
    ],
)
def test_no_exception_gives_a_traceback(error, code, message, run, monkeypatch):
    def fail(out, seed):
        assert (str(out), seed) == ("results", 7)
        raise error

    monkeypatch.delenv("COPULAHMM_TRACEBACK")
    monkeypatch.setattr("copulahmm_jax.cli.study.run_study", fail)
    assert run("demo --seed 7") == (code, "", f"copulahmm: {message}\n")


def test_help_does_not_load_jax():
    code = "import sys, copulahmm_jax.cli as cli; cli.main(); sys.exit('jax' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, "fit", "--help"], capture_output=True)
    assert result.returncode == 0 and b"--after-visit" in result.stdout


@pytest.mark.parametrize(("given", "used"), [(None, "false"), ("true", "true")])
def test_the_command_reserves_no_gpu_memory_unless_told_to(given, used):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    settings = {key: value for key, value in (os.environ | {name: given}).items() if value}
    code = f"import os, copulahmm_jax.cli as cli; cli.main(); print(os.environ[{name!r}])"
    output = subprocess.check_output([sys.executable, "-c", code, "--version"], env=settings)
    assert output.decode().split()[-1] == used


def test_the_module_runs_and_sets_its_exit_code():
    command = [sys.executable, "-m", "copulahmm_jax.cli", "demo", "--seed", "-1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.count("\n") == 1


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """What JAX is told, with the user's cache folder in a scratch one."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "cache" / "copulahmm")
    monkeypatch.setattr("jax.config.update", (told := {}).__setitem__)
    return told


def test_the_cache_is_private_and_bounded(settings, monkeypatch):
    cache.keep_compiled_code()
    folder = Path(settings["jax_compilation_cache_dir"])
    assert folder == cache.cache_folder() and folder.stat().st_mode & 0o777 == 0o700
    for age, name in enumerate(["new-1-cache", "cut-2-cache", "old-3-cache"]):
        (folder / name).write_bytes(b"1234")
        cache.os.utime(folder / name, (100 - age, 100 - age))
    monkeypatch.setattr(cache, "MAX_BYTES", 10)
    cache.keep_compiled_code()
    assert cache.is_cache_fault("Error reading persistent compilation cache entry for 'cut': EOF")
    assert [path.name for path in folder.iterdir()] == ["new-1-cache"]


@pytest.mark.parametrize("fault", ["mode", "parent", "owner", "file"])
def test_a_cache_that_others_could_write_is_not_used(fault, settings, monkeypatch):
    folder = cache.cache_folder()
    folder.mkdir(0o700, parents=True)
    if fault == "mode":
        folder.chmod(0o770)
    if fault == "parent":
        folder.parent.chmod(0o777)
    if fault == "owner":
        monkeypatch.setattr(cache.os, "getuid", lambda: folder.stat().st_uid + 1)
    if fault == "file":
        folder.rmdir()
        folder.touch()
    with pytest.warns(UserWarning, match="Compiled code is not kept"):
        cache.keep_compiled_code()
    assert not settings
