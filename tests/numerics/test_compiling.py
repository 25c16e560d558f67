import gc
import weakref

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

from copulahmm_jax.numerics import compiling, retention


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


def test_a_rehearsal_compiles_for_later_and_its_zeros_enter_no_program(compilations):
    doubled, jobs = compiling.compiled(lambda x: 2 * x), []

    @compiling.compiled
    def shifted(x):
        with jax.ensure_compile_time_eval():
            shift = float(doubled(np.array(1.5)))
        return x + shift

    with compiling.rehearsal(jobs.append):
        assert shifted(np.ones(2)).tolist() == [0, 0]
    assert len(jobs) == 1 and "jit(shifted)" not in compilations
    jobs[0]()
    assert shifted(np.ones(2)).tolist() == [4, 4] and compilations.count("jit(shifted)") == 1


def test_static_arguments_are_told_apart_by_value_and_type():
    def describe(x, how, more=0):
        return x * len(repr(how)) + more

    function = compiling.compiled(describe, static_argnames="how")
    assert [function(1, 1), function(1, 1.0), function(1, how=True, more=2)] == [1, 3, 6]


def test_a_function_runs_in_python_where_jit_is_disabled():
    with jax.disable_jit():
        assert compiling.compiled(lambda x: 1 if x > 0 else 2)(3.0) == 1


def n_programs():
    gc.collect()
    return len(get_backend().live_executables())


def test_programs_for_old_shapes_are_freed_but_not_one_in_use(monkeypatch, compilations):
    monkeypatch.setattr(retention, "MAX_SHAPES", 3)
    total, users = compiling.compiled(lambda x: x.sum()), jax.jit(lambda x: x.max())
    users(np.ones(1))
    before = n_programs()
    for size in range(2, 12):
        found = total(np.ones(size)), total(np.ones(1)), users(np.ones(1))
        assert [*map(int, found)] == [size, 1, 1]
    assert n_programs() <= before + 3 and len(compilations) == 1 + 11


def test_a_loop_over_many_shapes_stops_compiling(monkeypatch, compilations):
    monkeypatch.setattr(retention, "MAX_SHAPES", 2)
    total = compiling.compiled(lambda x: x.sum())
    for _ in range(3):
        compilations.clear()
        assert [int(total(np.ones(size))) for size in range(5)] == [0, 1, 2, 3, 4]
    assert not compilations


def test_the_least_recently_used_programs_make_room(monkeypatch, compilations):
    monkeypatch.setattr(retention, "_shelves", weakref.WeakSet())
    monkeypatch.setattr(retention, "MAX_OPERATIONS", 200)
    monkeypatch.setattr(retention, "ALWAYS_KEPT", 2)
    power = compiling.compiled(lambda x, n: x**n, static_argnums=1)
    before = n_programs()
    for n in range(2, 12):
        assert (int(power(2, n)), int(power(2, 0))) == (2**n, 1)
    assert n_programs() <= before + 4 and len(compilations) == 11
    assert int(power(2, 2)) == 4 and len(compilations) == 12
