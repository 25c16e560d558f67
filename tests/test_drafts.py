"""Files are replaced all together or not at all, and a killed run leaves nothing hidden."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from copulahmm_jax.storage.files import drafts, whole_file

OLD = {"model.json": "old", "states.csv": "old", "forecast.csv": "old"}
NEW = {"model.json": "new", "states.csv": "new", "report.html": "new"}
N_MOVES = len(OLD) + len(NEW)
WRITER = """
import sys
from pathlib import Path
from copulahmm_jax.storage.files import drafts

with drafts([Path(sys.argv[1], "states.csv")]) as (draft,):
    draft.write_text("patients")
    print(flush=True)
    input()
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX permissions or links")


@pytest.fixture
def folder(tmp_path):
    for name, text in OLD.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


def write_new(folder):
    with drafts([folder / name for name in NEW], superseded=[folder / "forecast.csv"]) as paths:
        for path in paths:
            path.write_text("new")


def before_each_move(monkeypatch, action):
    moves, replace = [], Path.replace

    def watched(source, destination):
        moves.append(source)
        action(len(moves))
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", watched)


def test_outputs_replace_older_ones_and_those_that_they_supersede(folder):
    write_new(folder)
    assert contents(folder) == NEW


def test_a_superseded_name_may_be_absent_a_folder_or_an_output(folder):
    (folder / "plots").mkdir()
    names = ["absent.csv", "plots", "plots/../states.csv", "forecast.csv", "forecast.csv"]
    with drafts([folder / "states.csv"], [folder / name for name in names]) as (draft,):
        draft.write_text("new")
    assert contents(folder) == {"model.json": "old", "states.csv": "new", "plots": False}


def test_an_error_while_writing_changes_nothing(folder):
    with pytest.raises(KeyError), drafts([folder / "a"], [folder / "forecast.csv"]) as (draft,):
        draft.write_text("new")
        raise KeyError
    assert contents(folder) == OLD


@pytest.mark.parametrize("failing", range(1, N_MOVES + 1))
def test_a_file_in_use_leaves_all_the_old_files_and_keeps_the_new(failing, folder, monkeypatch):
    def refuse(count):
        if count == failing:
            raise PermissionError(errno.EACCES, "In use")

    before_each_move(monkeypatch, refuse)
    with pytest.raises(PermissionError, match="Nothing was replaced") as raised:
        write_new(folder)
    (kept,) = folder.glob("unsaved-*")
    assert str(kept) in raised.value.strerror
    assert Path(raised.value.filename).parent == folder
    assert (contents(folder), contents(kept)) == (OLD | {kept.name: False}, NEW)


@pytest.mark.parametrize("moves_made", range(N_MOVES))
def test_a_kill_among_the_moves_mixes_nothing_and_loses_nothing(
    moves_made, folder, tmp_path_factory, monkeypatch
):
    left = tmp_path_factory.mktemp("killed") / "results"
    before_each_move(monkeypatch, lambda n: n == moves_made + 1 and shutil.copytree(folder, left))
    write_new(folder)
    assert len({path.read_text() for path in left.glob("[!.]*")}) <= 1
    with whole_file(left / "next") as draft:
        draft.write_text("next")
    assert list(left.glob(".*")) == []
    found = [(path.name, path.read_text()) for path in left.rglob("*.*")]
    assert sorted(found) == sorted([*OLD.items(), *NEW.items()])


def test_the_next_run_removes_the_drafts_of_a_killed_run_but_not_of_a_live_one(folder):
    (folder / ".draft-notes").mkdir()
    command = [sys.executable, "-c", WRITER, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_new(folder)
        assert [path.read_text() for path in folder.glob(".*/*/states.csv")] == ["patients"]
        writer.kill()
    write_new(folder)
    assert contents(folder) == NEW | {".draft-notes": False}


def test_drafts_in_one_folder_and_inside_each_other_do_not_interfere(folder):
    with drafts([folder / "states.csv"]) as (outer,):
        with whole_file(outer) as inner:
            inner.write_text("outer")
        write_new(folder)
    assert contents(folder) == NEW | {"states.csv": "outer"}


@posix_only
def test_drafts_have_ordinary_permissions_unless_their_file_is_private(folder):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    (folder / "plain").mkdir()
    with whole_file(folder / "fresh") as draft:
        draft.write_text("new")
        assert mode(draft.parent) == mode(draft.parents[1]) == mode(folder / "plain")
    (folder / "states.csv").chmod(0o640)
    with whole_file(folder / "states.csv") as draft:
        draft.write_text("new")
        assert mode(draft.parent) & 0o777 == 0o700
    assert mode(folder / "fresh") == mode(folder / "model.json")
    assert mode(folder / "states.csv") == 0o640


@posix_only
def test_a_link_is_written_through_and_a_superseded_link_is_only_unlinked(folder):
    links = folder / "links"
    links.mkdir()
    for name in ("states.csv", "forecast.csv"):
        (links / name).symlink_to(folder / name)
    with drafts([links / "states.csv"], [links / "forecast.csv"]) as (draft,):
        draft.write_text("new")
    assert contents(links) == {"states.csv": "new"}
    assert contents(folder) == OLD | {"states.csv": "new", "links": False}
