import ast
import gc
import inspect
import os
import subprocess
import sys

import pytest

import copulahmm_jax as ch


def _output(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"}
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=environment | variables, text=True).split()


@pytest.mark.parametrize("modules", ["copulahmm_jax, jax.numpy", "jax.numpy, copulahmm_jax"])
def test_floats_have_64_bits_in_either_order_and_children_inherit_no_variable(modules):
    code = f"import os, {modules}; print(jax.numpy.asarray(1.0).dtype, os.getenv('JAX_ENABLE_X64'))"
    assert _output(code) == ["float64", "None"]


def test_the_variable_can_ask_for_32_bits():
    code = "import copulahmm_jax, jax; print(jax.numpy.asarray(1.0).dtype)"
    assert _output(code, JAX_ENABLE_X64="0") == ["float32"]


def test_a_star_import_as_the_first_use_gives_every_public_name():
    names = _output("from copulahmm_jax import *; print(*dir())")
    assert {name for name in names if not name.startswith("_")} == set(ch.__all__)


def test_a_fit_loads_neither_optax_nor_the_analyses():
    code = "import sys, copulahmm_jax as ch; ch.HMM, ch.Panel, ch.fit; print(*sys.modules)"
    assert not {"optax", "pandas", "copulahmm_jax.analysis"} & set(_output(code))


def test_dir_lists_the_public_names_and_others_are_missing():
    assert {name for name in dir(ch) if not name.startswith("_")} == set(ch.__all__)
    assert not any(hasattr(ch, name) for name in ("Hmm", "_hidden", "a.b"))


def test_type_checkers_are_shown_the_public_names():
    lines = {ast.unparse(node) for node in ast.walk(ast.parse(inspect.getsource(ch)))}
    assert "from copulahmm_jax.api import *" in lines


@pytest.mark.parametrize("setting", ["enable", "disable"])
def test_loading_leaves_the_garbage_collector_as_it_was(setting):
    state = "(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count())"
    code = f"import gc; gc.{setting}(); before = {state}; import copulahmm_jax as ch; ch.fit"
    assert _output(f"{code}; print(before == {state})") == ["True"]


def test_a_thread_that_finds_the_collector_paused_by_another_does_not_pause_it_again(monkeypatch):
    # The other thread resumes it just after this one has looked.
    monkeypatch.setattr(gc, "isenabled", lambda: False)
    ch._load("copulahmm_jax.errors")
    monkeypatch.undo()
    assert gc.isenabled()
