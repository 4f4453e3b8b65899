"""`stepwell run` on multi-agent envs."""

import json
import subprocess
import sys

import stepwell
from tests.support.processes import ROOT

GAMES = "tests.agents.games"


def run(*arguments):
    command = [sys.executable, "-m", "stepwell", "run", "--backend=inline", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)


def test_it_reports_returns_per_role_and_stores_each_role(tmp_path):
    roles = '--roles={"stayer": ["a"], "../[b]": ["b", "c"]}'
    result = run(f"{GAMES}:Comings", "--episodes=3", roles, f"--out={tmp_path}")
    lines = [line.split()[:3] for line in result.stdout.splitlines() if line.startswith("R")]
    assert lines == [
        ["Role", "stayer", "(a)"],
        ["Return", "mean", "5"],
        ["Role", "../[b]", "(b,"],
        ["Return", "mean", "2"],
    ]
    assert [len(stepwell.EpisodeStore(path)) for path in sorted(tmp_path.iterdir())] == [6, 3]


def test_it_recognises_a_multi_agent_env():
    result = run(f"{GAMES}:Nim", "--episodes=2", f"--policy={GAMES}:zeros", "--json")
    facts = json.loads(result.stdout)["roles"]["x"]
    assert (facts["agents"], facts["episodes"]) == (["x", "o"], 4)


def test_the_policys_own_error_is_shown_and_not_the_other_seats():
    roles = '--roles={"x": ["x"], "o": ["o"]}'
    result = run(f"{GAMES}:Nim", roles, "--role=o", "--policy=builtins:len")
    assert result.returncode
    assert "actions has shape" in result.stderr
    assert "needs the" not in result.stderr
