"""`stepwell run --out` and the text of `stepwell show`. Its pictures are tested in integration/."""

import json
import re
import sys
from functools import partial

import pytest

import stepwell
from tests.support.envs import Counter
from tests.support.stores import assert_same, command, file_of, play, store_as_agents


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


def test_show_on_a_store_with_no_episode_yet(tmp_path, capsys):
    play(tmp_path, episodes=1)
    file_of(tmp_path, 0).unlink()
    assert "0 episodes" in command(capsys, "show", tmp_path)[1]
    assert json.loads(command(capsys, "show", tmp_path, "--json")[1])["episodes"] == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run CartPole-v1 --resume", "--resume needs --out"),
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


def test_to_minari_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(stepwell.UsageError, match=r"stepwell\[minari\]"):
        play(tmp_path).to_minari("walk-v0")
