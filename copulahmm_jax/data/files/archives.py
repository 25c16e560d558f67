"""The file inside a compressed file or a zip archive."""

import bz2
import gzip
import lzma
import shutil
import zipfile
import zlib
from pathlib import Path

from copulahmm_jax.data.places import show_some
from copulahmm_jax.errors import DataError

_COMPRESSED = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def unpacked(path: Path, scratch: Path) -> Path:
    """Return `path`, or an unpacked copy in `scratch` with the extension of what was packed."""
    suffix = path.suffix.lower()
    if suffix not in (*_COMPRESSED, ".zip") or not path.is_file():
        return path
    with path.open("rb") as file:
        try:
            if suffix == ".zip":
                archive = zipfile.ZipFile(file)
                source = archive.open(name := _only_file(archive))
            else:
                source, name = _COMPRESSED[suffix](file), path.stem
            with source, (copy := scratch / f"unpacked{Path(name).suffix}").open("wb") as target:
                shutil.copyfileobj(source, target)
        except (
            OSError,
            EOFError,
            RuntimeError,
            lzma.LZMAError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise DataError(f"it cannot be unpacked ({error}).") from error
    return copy


def _only_file(archive: zipfile.ZipFile) -> str:
    # macOS adds hidden files to the archives that it makes.
    files = [member.filename for member in archive.infolist() if not member.is_dir()]
    files = [name for name in files if not Path(name).name.startswith(".")]
    if len(files) != 1:
        raise DataError(
            f"it holds {len(files)} files [{show_some(files)}], not one. Unpack it, and read the "
            "one with the table."
        )
    return files[0]
