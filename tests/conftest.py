import os
from pathlib import Path

import jax
import pytest

from copulahmm_jax.numerics import hardware
from copulahmm_jax.numerics.compiling import compiler_options

# Nearly all the suite's time is compiling, so only these run the optimised code that users get.
OPTIMISED = {"test_large", "test_long", "test_scaled", "test_reference", "test_demo", "test_normal"}
OPTIMISED |= {"test_reference_time", "test_reference_classes"}
OPTIMISED |= {"test_reference_effects"}
# These files are marked slow as a whole.
SLOW = {"test_docs", "test_notebooks", "test_variants", "test_reference", "test_reference_clinical"}
SLOW |= {"test_transforms", "test_structures", "test_devices", "test_selection", "test_demo"}
SLOW |= {"test_batch", "test_batches", "test_tracing", "test_custom", "test_one_row", "test_loop"}
SLOW |= {"test_precision", "test_arrays", "test_commands", "test_outputs", "test_ways_out"}
SLOW |= {"test_routes", "test_varying", "test_missingness", "test_residuals", "test_split_merge"}
SLOW |= {"test_solvers", "test_own", "test_given", "test_stationary", "test_uncertainty"}
# The longest files start first, so that the workers finish together.
LONGEST = {"test_variants", "test_docs", "test_families", "test_transforms", "test_structures"}


def pytest_addoption(parser):
    parser.addoption(
        "--as-accelerator", action="store_true", help="use an accelerator's sizes and forms"
    )


def pytest_configure(config):
    os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"  # For the processes that tests start.
    jax.config.update("jax_numpy_rank_promotion", "raise")
    if config.getoption("--as-accelerator"):
        hardware.CPU = hardware.ACCELERATOR
    # The tests' own uses of jit then compile as quickly as the package's.
    flags = [f"--{name}={value}" for name, value in compiler_options("cpu").items()]
    flags.append("--xla_force_host_platform_device_count=2")
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    for item in items:
        if item.path.stem in SLOW:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def optimisation(request):
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in OPTIMISED)
    # Linux allows a process 65,530 memory maps, and each compiled kernel takes a few.
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture
def optimised():
    """For a test whose time goes to running, in a file whose time goes to compiling."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference data are under other licences and are not beside this checkout")
    return folder


@pytest.fixture
def compilations():
    """The names of the programs that XLA has compiled during the test."""
    names = []

    def record(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)
