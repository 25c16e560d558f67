"""A fixture for modules whose graphs are large and whose data are small. Import it to use it."""

import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def unoptimised():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
