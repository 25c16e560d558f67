"""The one import of TensorFlow Probability, which only `FromTFP` needs."""

import functools
from types import ModuleType

import jax


@functools.cache
def tfp() -> ModuleType:
    """Return TensorFlow Probability's JAX substrate. Give it arrays: it reads floats as float32."""
    try:
        # First use may be inside `jit`, and arrays made by the import must outlive that trace.
        with jax.ensure_compile_time_eval():
            from tensorflow_probability.substrates import jax as substrate

            _ = substrate.math  # The substrate loads lazily, so this is where a clash shows.
    except Exception as error:  # A clash with jax can raise any kind of error.
        raise ImportError(
            f"TensorFlow Probability could not be imported ({error}). FromTFP needs "
            "`tfp-nightly`. The `tensorflow-probability` release does not work with current jax, "
            "and the two overwrite each other's files. Run `pip uninstall -y "
            "tensorflow-probability`, then `pip install --force-reinstall --no-deps tfp-nightly`."
        ) from error
    return substrate
