import jax
import pytest

import copulahmm_jax as ch
from copulahmm_jax.model.tracing import check_not_traced


def test_the_host_check_refuses_only_what_would_meet_a_tracer():
    def on_host(x, argument):
        check_not_traced("table", argument, instead="Use array().")
        return x

    assert on_host(1.0, 2.0) == 1
    assert jax.grad(lambda x: on_host(x, 2.0))(1.0) == 1
    for traced in (jax.jit(lambda x: on_host(x, 2.0)), jax.grad(lambda x: on_host(x, {"a": x}))):
        with pytest.raises(ch.ModelError, match=r"table works on the host.* Use array\(\)\."):
            traced(1.0)
