import os
from pathlib import Path

import pytest

from copulahmm_jax.numerics.compiling import compiler_options


def pytest_configure():
    # The tests' own uses of jit then compile as quickly as the package's.
    flags = [f"--{name}={str(value).lower()}" for name, value in compiler_options("cpu").items()]
    flags.append("--xla_force_host_platform_device_count=2")
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


@pytest.fixture(scope="session")
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference data are under other licences and are not beside this checkout")
    return folder
