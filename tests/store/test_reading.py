"""A store as a sequence, among stray files, damaged, or made to mislead."""

import gc
import io
import json
import os
import pickle
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest

from stepwell import EpisodeStore, StoreError, UsageError
from tests.support.envs import Counter
from tests.support.stores import assert_same, contents, exactly, file_of, play, rewrite_member
from tests.support.system import WINDOWS


def test_it_is_a_lazy_sequence(tmp_path):
    store = play(tmp_path, episodes=6)
    assert [store[i].index for i in (0, -1, np.int64(2))] == [0, 5, 2]
    assert [episode.index for episode in reversed(store[1::2])] == [5, 3, 1]
    assert isinstance(store[:2], EpisodeStore)
    assert not store[6:]
    assert_same(pickle.loads(pickle.dumps(store)), store)
    for position in (6, -7):
        with pytest.raises(IndexError, match="a store of 6 episodes"):
            store[position]
    with pytest.raises(TypeError):
        store["0"]


def test_opening_reads_no_episode(tmp_path, monkeypatch):
    play(tmp_path)
    monkeypatch.setattr(zipfile, "ZipFile", None)
    assert len(EpisodeStore(tmp_path)) == 4


def test_memory_does_not_grow_while_collecting(tmp_path):
    counts, calls = [], iter(range(1000))

    def policy(batch):
        if next(calls) in (20, 219):
            gc.collect()
            counts.append(len(gc.get_objects()))
        return [0]

    play(tmp_path, lambda: Counter(1), 220, policy=policy, num_envs=1)
    assert counts[1] - counts[0] < 100


def test_an_odd_path_a_move_and_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = play("mes épisodes/[run] 1" + "*" * (not WINDOWS), seed=0)
    monkeypatch.chdir("mes épisodes")
    assert len(list(store)) == 4
    moved = shutil.move(store.path, tmp_path / "données")
    assert_same(play(moved, episodes=6, resume=True), play(None, episodes=6, seed=0))
    with pytest.raises(StoreError, match=r"cannot read .*00000000\.npz: No such file"):
        store[0]


def test_stray_files_are_ignored_and_kept(tmp_path):
    play(tmp_path, seed=0)
    names = ["._00000001.npz", "00000001 copy.npz", "00000001-1.npz", "000000001.npz", "5.npz"]
    names += ["00000005.npz.bak", "0000000\N{ARABIC-INDIC DIGIT FIVE}.npz"]
    names += ["\udcff"] * (sys.platform == "linux")  # Only there may a name be any bytes.
    strays = [tmp_path / "notes.txt", *(tmp_path / "episodes" / name for name in names)]
    for stray in strays:
        stray.write_text("stray")
    file_of(tmp_path, 9).mkdir()
    assert_same(play(tmp_path, episodes=6, resume=True), play(None, episodes=6, seed=0))
    assert all(stray.read_text() == "stray" for stray in strays)


def test_what_is_no_store_is_refused(tmp_path):
    (tmp_path / "file").touch()
    cases = {"none": "does not exist", "file": "is not a folder", ".": "is not an episode store"}
    for name, words in cases.items():
        with pytest.raises(UsageError, match=words):
            EpisodeStore(tmp_path / name)
    for path in (None, 3, ""):
        with pytest.raises(UsageError, match="the path of a folder"):
            EpisodeStore(path)


def test_no_damaged_byte_is_read_as_data(tmp_path):
    store, path = play(tmp_path, seed=0), file_of(tmp_path, 1)
    expected, whole, messages = exactly(store[1]), path.read_bytes(), []
    flipped = [whole[:n] + bytes([whole[n] ^ 0x11]) + whole[n + 1 :] for n in range(len(whole))]
    cut = [whole[:n] for n in range(0, len(whole), 50)]
    for content in flipped + cut:
        path.write_bytes(content)
        try:
            assert exactly(store[1]) == expected  # A zip has fields that nobody reads.
        except StoreError as error:
            messages.append(str(error))
    assert len(messages) > 0.7 * len(whole)
    assert all(str(path) in message for message in messages)


def test_a_damaged_episode_spares_the_others_and_can_be_played_again(tmp_path):
    expected = list(play(tmp_path, seed=0))
    file_of(tmp_path, 0).write_bytes(b"")
    store = play(tmp_path, resume=True)
    with pytest.raises(StoreError, match=r"00000000\.npz is damaged .* Delete it and resume"):
        store[0]
    assert_same(store[1:], expected[1:])
    file_of(tmp_path, 0).unlink()
    assert_same(play(tmp_path, resume=True), expected)


def test_a_renamed_file_is_noticed(tmp_path):
    play(tmp_path)
    shutil.copy(file_of(tmp_path, 1), file_of(tmp_path, 4))
    with pytest.raises(StoreError, match=r"00000004\.npz .* the content of 00000001\.npz"):
        EpisodeStore(tmp_path)[4]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"Box"', '"Bux"'),
        lambda text: text.replace('"kwargs"', '"kwergs"'),
        lambda text: re.sub(r'"envs": .*', '"envs": [],', text),
        lambda text: text.replace('"seed": 0', '"seed": "0"'),
        lambda text: text.replace('"format": 2', '"format": "2"'),
        None,
    ],
)
def test_episodes_outlive_their_manifest(tmp_path, change):
    expected, path = list(play(tmp_path, seed=0)), tmp_path / "store.json"
    if change:
        path.write_text(change(path.read_text()))
    else:
        path.unlink()
    with pytest.warns(RuntimeWarning, match=r"store\.json"):
        assert_same(EpisodeStore(tmp_path), expected)
    before = contents(tmp_path)
    with pytest.raises(StoreError, match=r"store\.json"):
        play(tmp_path, episodes=5, resume=True)
    assert contents(tmp_path) == before


def test_a_newer_format_is_named(tmp_path):
    store = play(tmp_path)
    newer = json.dumps({"format": 4, "episodes": {"$new": 0}})
    rewrite_member(file_of(tmp_path, 1), "header.json", lambda _: newer)
    with pytest.raises(StoreError, match=r"00000001\.npz is in format 4.*upgrade"):
        store[1]
    assert store[2].index == 2
    (tmp_path / "store.json").write_text(newer)
    for use in (EpisodeStore, lambda folder: play(folder, resume=True)):
        with pytest.raises(StoreError, match=r"store\.json is in format 4"):
            use(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_loaded(tmp_path):
    store, content = play(tmp_path), io.BytesIO()
    np.save(content, np.array([MakesFolder(tmp_path / "ran")]))
    rewrite_member(file_of(tmp_path, 0), "obs.npy", lambda _: content.getvalue())
    with pytest.raises(StoreError, match="allow_pickle"):
        store[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "obs",
    [
        {"$import": "os"},
        {"$array": ["|O", [1], "AAAAAAAAAAA="]},
        {"$frames": ["|O", [6, 1], "obs", "obs"]},
        {"$member": "../../store.json"},
    ],
)
def test_a_tag_builds_only_data(tmp_path, obs):
    store = play(tmp_path)
    path = file_of(tmp_path, 0)
    rewrite_member(path, "data.json", lambda text: json.dumps(json.loads(text) | {"obs": obs}))
    with pytest.raises(StoreError, match="is damaged"):
        store[0]
