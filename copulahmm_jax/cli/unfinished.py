"""The finished fits of a search, kept on disk until its results are written."""

import hashlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from copulahmm_jax.cli.output import drafts
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.storage.parameters import precision

_PREFIX = ".unfinished-"


class Unfinished:
    """A `Checkpoint` in a folder that is named after the table's values and the options."""

    def __init__(self, out: Path, panel: Panel, options: Any):
        import pandas as pd

        # As text, ids and dates would take ten times as long to hash as all the rest.
        others = [
            name for name in panel.columns if name not in (panel.id_column, panel.time_column)
        ]
        cells = pd.util.hash_pandas_object(panel.to_frame(others)).to_numpy()  # pyright: ignore[reportAttributeAccessIssue]
        values = b"".join(a.tobytes() for a in (cells, panel.order, panel.subject, panel.time))
        about = (options, panel.columns, version("copulahmm_jax"), precision())
        self.folder = out / f"{_PREFIX}{_digest(repr(about).encode() + values)}"

    @property
    def exists(self) -> bool:
        return any(self.folder.glob("*.json"))

    @property
    def others_exist(self) -> bool:
        return any(other != self.folder for other in self.folder.parent.glob(f"{_PREFIX}*"))

    def get(self, key: str) -> Any:
        """None for a stage that is not there, or whose file is damaged."""
        try:
            digest, content = json.loads(self._path(key).read_bytes())
        except (OSError, ValueError, TypeError):
            return None
        return content if digest == self._seal(key, content) else None

    def __setitem__(self, key: str, content: Any) -> None:
        with drafts([self._path(key)]) as (draft,):
            draft.write_text(json.dumps([self._seal(key, content), content]))

    def remove(self) -> None:
        """Delete this search's folder, and those of the searches that its results supersede."""
        for folder in self.folder.parent.glob(f"{_PREFIX}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(key.encode())}.json"

    def _seal(self, key: str, content: Any) -> str:
        return _digest(json.dumps([self.folder.name, key, content]).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
