"""Only `FromTFP` needs TensorFlow Probability to import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import copulahmm_jax as ch
from copulahmm_jax.numerics._tfp import tfp

SCRIPT = """
import numpy as np
import pytest
from scipy import stats

import copulahmm_jax as ch

margins = {
    "stay": ch.Gamma([2, 9], 1),
    "share": ch.Beta([2, 6], 3),
    "sodium": ch.StudentT(ch.fixed(5), [0, 4], 1),
    "drugs": ch.Poisson([1, 6]),
    "calls": ch.NegativeBinomial([2, 8], 3),
}
truth = ch.HMM(ch.Joint(margins), 2, [0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]])
table = ch.simulate(truth, [10] * 40)
assert stats.kstest(table["stay"][table["state"] == 1], stats.gamma(9).cdf).pvalue > 0.01
data = ch.Panel.from_frame(table, id="id", time="time")
fit = ch.fit(truth, data)
assert fit.converged
assert np.allclose(ch.residuals(fit.model, data)[list(margins)].std(), 1, atol=0.15)
ch.save(fit, "fit.json")
assert ch.load("fit.json").model == fit.model
with pytest.raises(ImportError, match="a clash with jax.*FromTFP needs"):
    ch.FromTFP("Gumbel")
"""


@pytest.mark.slow
def test_built_in_margins_work_where_it_fails_to_import(tmp_path):
    (tmp_path / "tensorflow_probability.py").write_text("raise TypeError('a clash with jax')")
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda: ch.FromTFP("Gumbel"),
        lambda: ch.load(Path(__file__).parent / "fixtures/format_1/tensorflow_probability.json"),
    ],
    ids=["building", "loading"],
)
def test_a_failed_import_gives_the_remedy(use, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_probability.substrates", None)
    tfp.cache_clear()
    with pytest.raises(ImportError, match=r"FromTFP needs.*--no-deps tfp-nightly"):
        use()
