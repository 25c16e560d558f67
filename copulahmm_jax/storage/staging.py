"""A hidden folder in which a run writes its files before it moves them into place."""

import contextlib
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

_PREFIX = ".copulahmm-draft-"


class Stage:
    """The folder holds `lock`, the drafts in `new` and, while they move, older files in `old`.

    Its run holds the lock, which the operating system releases however that run ends. `new` is
    made only once the lock is held, so a folder with `new` and a free lock is abandoned.
    """

    def __init__(self, folder: Path):
        self.folder = folder
        self.lock, self.new, self.old = folder / "lock", folder / "new", folder / "old"
        self.rescue = folder.with_name(folder.name.replace(_PREFIX, "unsaved-"))

    def draft(self, target: Path) -> Path:
        """Return the path to write in place of `target`."""
        if target.exists() and not target.stat().st_mode & stat.S_IROTH:
            # The draft of a private file is private too.
            self.new.chmod(self.new.stat().st_mode & ~(stat.S_IRWXG | stat.S_IRWXO))
        return self.new / target.name

    def remove(self) -> None:
        """Delete the folder. Whole drafts that failed to move into place go to `rescue` first."""
        if self.old.exists() and any(self.new.iterdir()):
            if any(self.old.iterdir()):
                self.old.rename(self.new / "previous")
            self.new.rename(self.rescue)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def stage_in(parent: Path) -> Iterator[Stage]:
    """Yield a new stage in `parent`, after removing those that killed runs have left there."""
    stage = Stage(parent / f"{_PREFIX}{secrets.token_hex(6)}")
    # On Windows, files from a folder of `tempfile` would stay readable by their owner alone.
    stage.folder.mkdir()
    with stage.lock.open("wb") as lock:
        try:
            # Where the file system has no locks, no other run can take this one either.
            with contextlib.suppress(OSError):
                _take(lock)
            _remove_abandoned(parent, owner=stage.folder.stat().st_uid)
            stage.new.mkdir()
            yield stage
        finally:
            lock.close()
            with contextlib.suppress(OSError):  # The next run tries again.
                stage.remove()


def _remove_abandoned(parent: Path, owner: int) -> None:
    """Remove this user's stages whose runs have ended. Another user's could link anywhere."""
    for drafts in parent.glob(f"{_PREFIX}*/new"):
        stage = Stage(drafts.parent)
        with contextlib.suppress(OSError):  # Its run is alive, or has just removed it.
            if stage.folder.lstat().st_uid == owner:
                with stage.lock.open("ab") as lock:
                    _take(lock)
                stage.remove()


def _take(lock: BinaryIO) -> None:
    """Lock the file until it is closed, or raise an `OSError` if it is locked already."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def move_into_place(
    targets: Sequence[Path], superseded: Sequence[Path], stages: dict[Path, Stage]
) -> None:
    """Replace the targets by their drafts and remove the superseded files, or else change nothing.

    All older files leave before any draft arrives, so that even a kill leaves no mix of the two.
    `stages` has the stage in each file's folder.
    """
    arrivals = [(stages[path.parent].new / path.name, path, path) for path in targets]
    for draft, target, _ in arrivals:
        with draft.open("r+b") as file:
            os.fsync(file)
        if target.exists():
            draft.chmod(target.stat().st_mode)
    # A single file is replaced in one step, and so is never absent.
    older = [*targets, *superseded] if len(targets) + len(superseded) > 1 else []
    departures = [
        (path, stages[path.parent].old / path.name, path) for path in older if path.exists()
    ]
    for stage in stages.values():
        stage.old.mkdir()
    with contextlib.ExitStack() as undo:
        for source, destination, path in (*departures, *arrivals):
            try:
                source.replace(destination)
            except OSError as error:
                kept = dict.fromkeys(str(stages[target.parent].rescue) for target in targets)
                advice = (
                    f"{error.strerror}. If a program has it open, close it. Nothing was replaced, "
                    f"and what this run wrote is in {' and '.join(kept)}"
                )
                raise OSError(error.errno, advice, str(path)) from None
            undo.callback(destination.replace, source)
        undo.pop_all()
