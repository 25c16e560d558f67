import runpy
from pathlib import Path

import pytest

import copulahmm_jax as ch

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.py")), ids=lambda n: n.name)
def test_a_notebook_passes_its_own_checks_and_its_fits_converge(notebook, request):
    if notebook.stem in ("simulation_study", "heart_failure"):
        request.getfixturevalue("optimised")
    fits = [each for each in runpy.run_path(str(notebook)).values() if isinstance(each, ch.Fit)]
    assert fits or "\nassert " in notebook.read_text(encoding="utf-8")
    assert all(fit.converged for fit in fits)
