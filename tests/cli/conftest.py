import contextlib
import functools
import io
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from copulahmm_jax.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "command-line.md"
ODD_IDS = ["007", "7", "Zoë", "=1+1", "<script>", "$x_$", "-5", 'a,"b"']


class Outcome(NamedTuple):
    code: int
    out: str
    error: str


def _run(command):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as error,
    ):
        code = main(shlex.split(command))
    return Outcome(code, " ".join(out.getvalue().split()), error.getvalue())


@pytest.fixture(scope="package", autouse=True)
def no_cache():
    """It would stay on for all later tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COPULAHMM_NO_CACHE", "1")
        patch.setenv("COPULAHMM_TRACEBACK", "1")
        yield


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return _run


class Reached(BaseException):
    """Carries the arguments of a call out of the command."""


@pytest.fixture
def arguments_of(run, monkeypatch):
    """Runs a command until it calls the named function, and gives that call's arguments."""

    def reach(*arguments, **options):
        raise Reached(*arguments, options)

    def run_until(function, command):
        with monkeypatch.context() as patch, pytest.raises(Reached) as reached:
            patch.setattr(function, reach)
            pytest.fail(run(command).error)
        return reached.value.args

    return run_until


@pytest.fixture
def selected(arguments_of):
    return functools.partial(arguments_of, "copulahmm_jax.select")


@pytest.fixture(scope="package")
def page():
    return PAGE.read_text(encoding="utf-8")


@pytest.fixture(scope="package")
def export(tmp_path_factory):
    """Admissions until the end of 2022, with mean gaps of 200 and 10 days, stays near 3 and 12."""
    rng, rows = np.random.default_rng(0), []
    for patient in [*ODD_IDS, *(f"p{number}" for number in range(71))]:
        state, day, age = rng.integers(2), rng.uniform(0, 365), rng.integers(50, 90)
        while day + (stay := rng.lognormal(np.log([3, 12][state]), 0.3)) < 729:
            rows.append([patient, day, day + stay, rng.choice(["no", "yes"]), age, np.nan])
            if dies := rng.random() < [0.05, 0.15][state]:
                rows[-1][-1] = day + stay + rng.exponential(100)
            state = state if rng.random() < 0.8 else 1 - state
            day += stay + 0.1 + rng.exponential([200, 10][state])
            if dies:
                break
    columns = ["patient", "admitted", "discharged", "icu", "age", "death_date"]
    table = pd.DataFrame(rows, columns=columns)
    table["death_date"] = table["death_date"].where(table["death_date"] < 729)
    for name in ("admitted", "discharged", "death_date"):
        table[name] = pd.to_datetime(table[name], unit="D", origin="2021-01-01").dt.round("min")
    path = tmp_path_factory.mktemp("manual") / "export.csv"
    table.to_csv(path, index=False, date_format="%Y-%m-%d %H:%M")
    return path


@pytest.fixture(scope="package")
def commands(page):
    """The manual's, by name."""
    text = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "")
    return {line.split()[1]: line.removeprefix("copulahmm ") for line in text.splitlines()}


@pytest.fixture(scope="package")
def manual(export, commands):
    """The folder in which the manual's commands have run."""
    with contextlib.chdir(export.parent):
        for name, command in commands.items():
            outcome = _run(command)
            assert (outcome.code, outcome.error) == (0, "")
            Path(f"{name}.log").write_text(outcome.out)
    return export.parent
