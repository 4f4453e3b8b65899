"""`stepwell run --out` and the text of `stepwell show`. Its pictures are tested in integration/."""

import dataclasses
import json
import os
import re
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from tests.store import test_format_2
from tests.support.envs import Counter
from tests.support.marks import needs_symlinks, only_windows, windows_lacks
from tests.support.stores import Scripted, assert_same, command, file_of, play, store_as_agents
from tests.support.system import WINDOWS


def test_run_stores_and_resumes(tmp_path, capsys):
    def run(*more):
        fixed = "run", "CartPole-v1", "--backend", "inline", "--out", tmp_path
        return command(capsys, *fixed, "--episodes", *more)

    first = json.loads(run(3, "--json")[1])
    code, _, error = run(5)
    assert (code, "--resume" in error) == (2, True)
    code, _, error = run(5, "--resume", "--seed", first["seed"] + 1)
    assert (code, "seed was" in error) == (2, True)
    second = json.loads(run(5, "--resume", "--json")[1])
    expected = play(None, "CartPole-v1", 5, seed=first["seed"])
    assert_same(stepwell.EpisodeStore(tmp_path), expected)
    assert (second["seed"], second["episodes"]) == (first["seed"], 5)
    assert second["steps"] == sum(map(len, expected))
    assert second["steps_played"] == sum(map(len, expected[3:]))
    code, out, _ = run(5, "--resume")
    assert (code, "(0 steps in" in out, str(tmp_path) in out) == (0, True, True)


def test_show_prints_a_summary(tmp_path, capsys):
    play(tmp_path, [partial(Counter, 2), partial(Counter, 4, truncates=True)], 21, seed=7)
    file_of(tmp_path, 10).unlink()
    code, out, error = command(capsys, "show", tmp_path)
    assert (code, error) == (0, "")
    assert out.startswith("Counter: 20 episodes, seed 7")
    for line in ["0 +2 +2 +terminated", "19 +4 +4 +truncated", "Return +mean 3 ", "Missing 1 "]:
        assert re.search(f"^ *{line}", out, re.MULTILINE), line
    facts = json.loads(command(capsys, "show", tmp_path, "--json")[1])
    assert (facts["episodes"], facts["steps"], facts["mean_return"]) == (20, 60, 3)
    assert json.loads(command(capsys, "show", tmp_path, "--episode", 11, "--json")[1])["steps"] == 4


def test_show_names_damage_and_sums_up_the_rest(tmp_path, capsys):
    play(tmp_path)
    content = bytearray(file_of(tmp_path, 2).read_bytes())
    content[180] ^= 1  # Among the observations, which the summary has no use for.
    file_of(tmp_path, 2).write_bytes(content)
    (tmp_path / "store.json").write_text("")
    code, out, error = command(capsys, "show", tmp_path)
    assert (code, "3 episodes" in out) == (1, True)
    assert re.fullmatch(
        r"error: .*store\.json is damaged.*\nerror: .*02\.npz is damaged.*\n", error
    )


def test_show_keeps_the_names_of_agents_as_text(tmp_path, capsys):
    short, long = play(None, [partial(Counter, 1), partial(Counter, 3)], 2)
    store_as_agents(tmp_path, [[("[/red]:smile:", short), ("é", long)], [("é", short)]])
    out = command(capsys, "show", tmp_path)[1]
    assert "2 episodes of 2 agents" in out
    assert re.search(r"\[/red\]:smile: +1 +1 +1 +1 +1 *\n *é +2 +2 +1 +3 +2", out)


def test_show_counts_the_agents_of_an_episode_as_one_sample(tmp_path, capsys):
    played = play(None, [partial(Counter, n) for n in (1, 2, 6)], 3)
    store_as_agents(tmp_path, [[(agent, each) for agent in range(8)] for each in played])
    facts = json.loads(command(capsys, "show", tmp_path, "--json")[1])
    margin = 4.30265 * np.std([1, 2, 6], ddof=1) / 3**0.5
    assert facts["return_interval"] == pytest.approx([3 - margin, 3 + margin])


def test_show_gives_a_figure_for_each_objective(tmp_path, capsys):
    [episode] = play(None, partial(Counter, 1), 1)
    played = [dataclasses.replace(episode, rewards=np.array([[k, -2.0 * k]])) for k in range(3)]
    store_as_agents(tmp_path, [[(None, each)] for each in played])
    assert "Return  mean [1  -2]" in command(capsys, "show", tmp_path)[1]
    facts = json.loads(command(capsys, "show", tmp_path, "--json")[1])
    assert (facts["mean_return"], facts["min_return"]) == ([1, -2], [0, -4])


def test_show_names_groups_and_failed_episodes(capsys):
    code, out, _ = command(capsys, "show", test_format_2.FIXTURE)
    assert (code, out.splitlines()[0]) == (0, "Scripted: 4 episodes, 2 seeds")
    assert re.search(r"^ +2 +1 +0.5 +2 +failed", out, re.MULTILINE)
    assert re.search(r"Failed +2 episodes.*\n +2: ValueError: no step 2\n", out)
    out = command(capsys, "show", test_format_2.FIXTURE, "--episode", 3)[1]
    assert re.search(r"Task +question:\n.*\n\nError +ValueError: no step 0", out)
    facts = json.loads(command(capsys, "show", test_format_2.FIXTURE, "--json")[1])
    assert (facts["errors"], list(facts["failed_episodes"])) == ([], ["2", "3"])


def test_show_prints_text_as_a_transcript(tmp_path, capsys):
    said = ["Add:\n2 + 2", "[b]No[/b] é" + " x" * 99, [{"role": "tool", "content": "a\nb"}], "Yes."]
    env = partial(Scripted, stepwell.ObjectSpace(), said.__getitem__)
    play(tmp_path, env, 1, policy=lambda batch: ["4"], pool={"action_space": spaces.Text(1)})
    transcript = f"""
        env     Add:
                2 + 2
        policy  4
        reward  0.5
        env     {said[1]}
        policy  4
        reward  1
        env     - role: tool
                  content:
                    a
                    b
        policy  4
        reward  1.5
        env     Yes.
    """
    assert textwrap.dedent(transcript) in command(capsys, "show", tmp_path, "--episode", 0)[1]


def test_numbers_get_no_transcript(tmp_path, capsys):
    play(tmp_path)
    assert "policy" not in command(capsys, "show", tmp_path, "--episode", 0)[1]


def test_stored_text_cannot_steer_the_terminal(tmp_path, capsys):
    odd = "a\x1b[2J\x9b\r\u202e\ud800z"
    [episode] = play(None, partial(Counter, 1), 1)
    told = dataclasses.replace(episode, obs=(odd, odd), task={odd: odd}, error=odd)
    store_as_agents(tmp_path, [[(odd, told)], [(odd, told)]])
    manifest = json.loads((tmp_path / "store.json").read_text())
    manifest["envs"][0]["id"], manifest["observation_space"] = odd, {"type": "Object"}
    (tmp_path / "store.json").write_text(json.dumps(manifest))
    for more in [[], ["--episode", 0], ["--episode", 0, "--agent", "b"]]:
        text = "".join(command(capsys, "show", tmp_path, *more)[1:])
        assert r"a\x1b[2J\x9b" in text
        assert not set(text) & set(odd[1] + odd[5:-1])


def test_show_on_a_store_with_no_episode_yet(tmp_path, capsys):
    play(tmp_path, episodes=1)
    file_of(tmp_path, 0).unlink()
    assert "0 episodes" in command(capsys, "show", tmp_path)[1]
    assert json.loads(command(capsys, "show", tmp_path, "--json")[1])["episodes"] == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run CartPole-v1 --resume", "--resume needs --out"),
        (f"run CartPole-v1 --episodes {10**20}", "'--episodes': 100000000000000000000 is more"),
        (f"run CartPole-v1 --num-envs {10**20}", "'--num-envs': 100000000000000000000 is more"),
        pytest.param(
            "run CartPole-v1 --out ~nobody-here/x",
            "no such home folder",
            marks=windows_lacks("a list of home folders"),
        ),
        pytest.param(
            "run CartPole-v1 --out what?",
            "cannot use the path",
            marks=only_windows("forbids such names"),
        ),
        (f"run CartPole-v1 --out {'x' * 300}", "File name too long"),
        (f"run CartPole-v1 --out new/{'x' * 300}/y", "File name too long"),
        (f"run {'x' * 300}", "there is no env"),
        (f"run {'x' * 300}:make", "there is no module"),
        (f"show {'x' * 300}", "File name too long"),
        ("show a\0b", "embedded null"),
        (f"show store --episode {10**20}", "there is no episode"),
        ("show store --agent a", "Add --episode"),
        ("show nowhere", "nowhere does not exist"),
        ("show store/episodes", "is not an episode store"),
        ("show store --episode 4", "the store has 4, from 0 to 3"),
        ("show store --video a.gif", "needs --episode"),
        ("show store --env CartPole-v1", "Add --video"),
        ("show store --plot a.png", "stepwell[plot]"),
        ("show store --episode 0 --video a.gif", "stepwell[plot]"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    for module in ("matplotlib", "PIL"):
        monkeypatch.setitem(sys.modules, module, None)
    play("store")
    code, out, error = command(capsys, *arguments.split())
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert words in error


@only_windows("has drives")
def test_a_drive_that_does_not_exist_is_named():
    drive = next(f"{letter}:" for letter in "QRSTUVW" if not os.path.exists(f"{letter}:/"))
    with pytest.raises(stepwell.UsageError, match=f"there is no drive {drive}"):
        stepwell.EpisodeStore(f"{drive}/runs/store")


def test_to_parquet_names_its_extra_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(stepwell.UsageError, match=r"stepwell\[parquet\]"):
        play(tmp_path / "store").to_parquet(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@needs_symlinks
def test_an_export_goes_through_a_link(tmp_path):
    store = play(tmp_path / "store", partial(Counter, 1), 2)
    (tmp_path / "link").symlink_to("file")
    store.to_jsonl(tmp_path / "link")
    lines = (tmp_path / "file").read_text().splitlines()
    assert [json.loads(line)["rewards"] for line in lines] == [[1], [1]]


def test_an_export_takes_the_place_of_a_file_and_of_nothing_else(tmp_path):
    store = play(tmp_path / "store", partial(Counter, 1), 2)
    (tmp_path / "file").touch()
    store.to_jsonl(tmp_path / "file")
    assert [*map((tmp_path / "file").read_bytes().count, b"\r\n")] == [0, 2]
    if not WINDOWS:
        os.mkfifo(tmp_path / "pipe")
    for name in ["store"] if WINDOWS else ["store", "pipe"]:
        with pytest.raises(stepwell.UsageError, match="not a regular file"):
            store.to_jsonl(tmp_path / name)
    with pytest.raises(stepwell.StoreError, match="cannot write"):
        store.to_jsonl(tmp_path / "file" / "below")


def test_to_minari_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(stepwell.UsageError, match=r"stepwell\[minari\]"):
        play(tmp_path).to_minari("walk-v0")
