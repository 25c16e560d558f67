import jax
import numpy as np
import pytest

from copulahmm_jax.numerics import compiling


def test_options_that_xla_does_not_know_are_dropped_and_the_others_kept(monkeypatch):
    known = {"xla_cpu_enable_fast_math": False}
    unknown = {"xla_an_option_of_the_past": True, "xla_cpu_scheduler_type": "GONE"}
    monkeypatch.setattr(compiling, "compiler_options", lambda *_: known | unknown)
    jit, options = jax.jit, []

    def recording_jit(function, compiler_options=None):
        options.append(compiler_options)
        return jit(function, compiler_options=compiler_options)

    monkeypatch.setattr(jax, "jit", recording_jit)
    double = compiling.compiled(lambda x: 2 * x)
    assert double(1.5) == 3 and options[-1] == known
    options.clear()
    assert double(2.5) == 5 and not options


def test_a_failure_of_the_function_itself_is_raised():
    def fail(x):
        raise RuntimeError("from the host")

    def function(x):
        return jax.pure_callback(fail, x, x)

    with pytest.raises(Exception, match="from the host"):
        compiling.compiled(function)(np.ones(2)).block_until_ready()
