"""Files of a store that another program has open, such as a reader or a virus scanner."""

import contextlib
import os
import time
import zipfile
from types import SimpleNamespace

import pytest

from stepwell import EpisodeStore, StoreError
from stepwell._system import filesystem
from tests.support.marks import only_windows
from tests.support.stores import assert_same, command, contents, file_of, play

on_windows = only_windows("lets an open file stand in the way")


def held(path, shares=0):
    """Windows does not care whether the holder is this process or another."""
    import win32file as win

    handle = win.CreateFile(str(path), win.GENERIC_READ, shares, None, win.OPEN_EXISTING, 0, None)
    return contextlib.closing(handle)


@on_windows
def test_a_scanner_that_opens_every_file_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    expected, folder = play(tmp_path / "alone", seed=0), tmp_path / "scanned"
    scanned, when_free = set(), filesystem.when_free

    def scan_first(action, *paths):
        with contextlib.ExitStack() as scanner:
            for path in filter(os.path.exists, paths):
                scanner.enter_context(held(path))
            until_the_wait = SimpleNamespace(
                monotonic=time.monotonic,
                sleep=lambda _: scanned.add(paths[-1].name) or scanner.close(),
            )
            monkeypatch.setattr(filesystem, "time", until_the_wait)
            return when_free(action, *paths)

    monkeypatch.setattr(filesystem, "when_free", scan_first)
    play(folder, episodes=2, seed=0)
    (folder / "episodes" / ".unfinished").touch()
    store = play(folder, resume=True)
    assert_same(store, expected)
    assert contents(folder) == contents(expected.path)
    assert scanned >= {".lock", ".unfinished", "store.json", "00000003.npz"}


@on_windows
def test_a_file_that_stays_open_is_named_and_nothing_is_lost(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(filesystem, "_PATIENCE", 0.01)
    store, export = play(tmp_path / "store"), tmp_path / "報告 1.jsonl"
    export.write_bytes(b"earlier")
    for shares in (0, 1, 7):  # With nobody; with readers, as a spreadsheet does; with everybody.
        with held(export, shares), pytest.raises(StoreError, match="another program has 報告 1"):
            store.to_jsonl(export)
    assert (export.read_bytes(), len(os.listdir(tmp_path))) == (b"earlier", 2)
    with held(export):
        assert "another program has" in command(capsys, "run", "CartPole-v1", "--tasks", export)[2]
    with held(file_of(store.path, 1)):
        with pytest.raises(StoreError, match=r"cannot read .*another program has 00000001\.npz"):
            store[1]
        assert store[2].index == 2
    assert store[1].index == 1


@on_windows
def test_a_file_that_is_forbidden_is_not_blamed_on_a_program(tmp_path):
    with pytest.raises(PermissionError, match="Permission denied"):
        filesystem.when_free(tmp_path.read_bytes, tmp_path)


def test_readers_of_all_its_files_do_not_hold_up_a_resume(tmp_path):
    play(tmp_path, episodes=2)
    with contextlib.ExitStack() as readers:
        for name in contents(tmp_path):
            readers.enter_context(open(tmp_path / name, "rb"))
        play(tmp_path, resume=True)
    assert len(list(EpisodeStore(tmp_path))) == 4


def test_the_bytes_do_not_tell_which_system_wrote_them(tmp_path):
    play(tmp_path, episodes=1)
    assert b"\r" not in (tmp_path / "store.json").read_bytes()
    with zipfile.ZipFile(file_of(tmp_path, 0)) as archive:
        assert {member.create_system for member in archive.infolist()} == {3}
