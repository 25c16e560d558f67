"""The accelerator's path compiles for each kind of card, to few launches. No card is needed."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(
    not (shutil.which("ptxas") and importlib.util.find_spec("jax_cuda13_plugin")),
    reason="compiling for a GPU needs ptxas, and jax-cuda13-plugin at jax's version",
)
CARDS = ("a100", "ada", "h100")
# Between them these hold the margins, copulas and emissions. The slowest come first.
FAMILIES = ("elliptical", "archimedean", "margins", "regressions", "structures")
FAMILIES += ("continuous_covariates",)


def output_of(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    # A program that came from a cache would leave no PTX to read.
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


def launches(model, *jobs):
    """Each job's launches, if it compiles without floating-point atomics."""
    counts = output_of("cross_compile.py", model, *jobs)
    assert [counts[job]["atomics"] for job in jobs] == [0] * len(jobs)
    return [counts[job]["launches"] for job in jobs]


@needs_compiler
@pytest.mark.parametrize("model", FAMILIES)
def test_every_family_compiles_without_atomics(model):
    # The solver's step holds an E-step. For lack of time the cards and the other jobs take turns.
    place = FAMILIES.index(model)
    jobs = enumerate(("solver", ("viterbi", "gradient")[place % 2]), place)
    assert min(launches(model, *(f"{CARDS[turn % 3]}:{job}" for turn, job in jobs))) > 5


@needs_compiler
@pytest.mark.parametrize(
    ("model", "jobs"),
    [
        ("whole_days", ["a100:loop", "ada:e_step", "h100:e_step"]),
        ("rounded", ["a100:e_step"]),
    ],
)
def test_a_gated_copula_on_whole_days_fits_in_shared_memory(model, jobs):
    assert min(launches(model, *jobs)) > 5


@needs_compiler
@pytest.mark.parametrize(
    ("model", "most"),
    [
        ("cohort", {"e_step": 120, "update": 62}),
        ("registry", {"e_step": 120}),
        ("long", {"e_step": 600}),
    ],
)
def test_a_pass_takes_few_launches(model, most):
    counts = dict(zip(most, launches(model, *(f"h100:{job}" for job in most)), strict=True))
    assert all(10 < counts[job] <= limit for job, limit in most.items()), counts


@needs_compiler
def test_the_compiler_options_remove_atomics_at_the_cost_of_few_launches():
    jobs = "h100:e_step:bare", "h100:e_step"
    bare, ours = output_of("cross_compile.py", "scattered", *jobs).values()
    assert bare["atomics"] > 0 == ours["atomics"]
    # A scatter without atomics must not become a loop over the rows.
    assert ours["launches"] < 2 * bare["launches"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="reads are counted by Python 3.12's buffers")
def test_a_default_fit_seldom_reads_the_device():
    counts = output_of("host_reads.py", "cohort")
    assert 2 < counts["transfers"] <= 50 and counts["reads"] <= 200
