"""Hidden Markov models for multivariate patient histories."""

# The public names are listed in api.py. Each loads on first use, since importing JAX takes seconds
# and `copulahmm --help` must not wait for it.

import ast
import functools
import gc
import importlib.util
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt


@wrapt.when_imported("jax")
def _enable_float64(jax: ModuleType) -> None:
    """Turn on 64-bit floats: now if JAX is loaded, and otherwise at the end of its import."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", True)


def _load(name: str) -> ModuleType:
    """Import a module with the garbage collector paused, which saves a fifth of the time."""
    # Only the thread that finds it running touches it, so none can leave it paused.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if was_enabled:
            # Modules last, so this makes their objects old without two searches among them.
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@functools.cache
def _homes() -> dict[str, str]:
    """Return the module from which api.py takes each name, or nothing if it has no source."""
    source = Path(__file__).with_name("api.py")
    statements = ast.parse(source.read_bytes()).body if source.exists() else []
    imports = (statement for statement in statements if isinstance(statement, ast.ImportFrom))
    return {alias.name: str(each.module) for each in imports for alias in each.names}


if TYPE_CHECKING:
    from copulahmm_jax import api
    from copulahmm_jax.api import *  # noqa: F403

    __all__ = []
    __all__ += api.__all__
else:

    def __getattr__(name: str) -> object:
        if name.isidentifier() and (name == "__all__" or not name.startswith("_")):
            if importlib.util.find_spec(f"{__name__}.{name}"):
                return _load(f"{__name__}.{name}")
            home = _load(_homes().get(name, f"{__name__}.api"))
            if name == "__all__" or name in _homes() or name in home.__all__:
                return globals().setdefault(name, getattr(home, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *(name for name in globals() if name[:2] == "__")})
