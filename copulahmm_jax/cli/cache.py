"""Compiled code, kept between commands in a folder that only this user can open."""

import glob
import os
import re
import stat
import warnings
from pathlib import Path

import platformdirs

MAX_BYTES = 2**30
_ENTRIES = "*-cache"


def keep_compiled_code() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has chosen a folder for it."""
    import jax  # --help imports this module, and must not wait for JAX.

    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = cache_folder()
    try:
        problem = open_cache(folder)
    except OSError as error:
        problem = error.strerror
    if problem:
        message = f"Compiled code is not kept in {folder}: {problem}. --no-cache hides this."
        warnings.warn(message, stacklevel=1)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def cache_folder() -> Path:
    return Path(os.path.realpath(platformdirs.user_cache_path("copulahmm", appauthor=False)))


def open_cache(folder: Path) -> str | None:
    """Make the folder ready and return None, or return why it is unsafe.

    Whoever can write to the folder can run code as this user.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if os.name == "posix":
        if (status := folder.stat()).st_uid != os.getuid() or status.st_mode & 0o077:
            return "other users have access to it; remove it, and it is made anew"
        for parent in folder.parents:
            if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
                return f"any user could replace it, since all can write to {parent}"
    _trim(folder)
    return None


def _trim(folder: Path) -> None:
    """Drop the oldest entries. JAX's own limit would scan the folder at each new entry."""
    entries = [(path.stat(), path) for path in folder.glob(_ENTRIES)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (total := total + status.st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)


def is_cache_fault(warning: str) -> bool:
    """Return whether a warning is about a cache entry, and remove that entry if so.

    A damaged entry or a full disk only means compiling again, which is not worth a warning. JAX
    never replaces an entry, such as one that an interrupt cut short.
    """
    match = re.match(r"Error \w+ persistent compilation cache entry for '([^'/]+)'", warning)
    if match:
        for path in cache_folder().glob(f"{glob.escape(match[1])}-{_ENTRIES}"):
            path.unlink(missing_ok=True)
    return bool(match)
