"""The accelerator's path compiles for each kind of card, to few launches. No card is needed."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("ptxas") and importlib.util.find_spec("jax_cuda13_plugin")),
        reason="compiling for a GPU needs ptxas, and jax-cuda13-plugin at jax's version",
    ),
]


def launches(card, model, *jobs):
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), card, model, *jobs]
    no_card = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "XLA_FLAGS": ""}
    result = subprocess.run(command, env=os.environ | no_card, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("card", "model"),
    [("a100", "whole_days"), ("ada", "whole_days"), ("h100", "whole_days"), ("a100", "rounded")],
)
def test_a_gated_copula_on_whole_days_fits_in_shared_memory(card, model):
    assert launches(card, model, "e_step")["e_step"] > 0


@pytest.mark.parametrize(
    ("model", "most"),
    [
        ("cohort", {"e_step": 160, "gradient": 180, "viterbi": 130, "solver": 250}),
        # A scatter without atomics must not become a loop over the rows.
        ("scattered", {"e_step": 120, "gradient": 200}),
        ("long", {"e_step": 600}),
    ],
)
def test_a_pass_takes_few_launches(model, most):
    counts = launches("h100", model, *most)
    assert all(20 < counts[job] <= limit for job, limit in most.items()), counts
